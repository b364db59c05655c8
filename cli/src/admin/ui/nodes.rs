//! The nodes' NAT maps: what `node` and `top` print, joined by address.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    ops::Add,
    slice,
    time::Instant,
};

use futures::future::try_join_all;
use itertools::Itertools;
use kube::ResourceExt;
use mooring_api::{
    inspect::{Counters, Mapping},
    nat::{NATNode, NATNodeStatus, Role},
    routed::Allocation,
};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    meter::Meter,
    query::{Page, Query},
    refusal::Refusal,
    search::Search,
};
use crate::{
    admin::{
        agents::Agents,
        drift,
        finding::Finding,
        node::{self, Inspection},
        top::Rates,
        workload_path,
    },
    cluster::{self, Cluster},
    holding::if_installed,
};

/// Each is asked for its whole map at every refresh.
const NODES_ON_A_PAGE: usize = 12;
const LINES_ON_A_CARD: usize = 5;
const LINES_ON_A_PAGE: usize = 50;

/// What a kernel holds for one address, in words.
#[derive(Serialize)]
pub(super) struct Programmed {
    backend: String,
    egress: String,
    admits: String,
    sources: String,
    counters: Counters,
}

impl From<&Mapping> for Programmed {
    fn from(actual: &Mapping) -> Self {
        Self {
            backend: actual.describe_backend(),
            egress: actual.describe_egress(),
            admits: if actual.suspended { "suspended".into() } else { actual.filter.describe_ports() },
            sources: actual.filter.describe_sources(),
            counters: actual.counters.clone(),
        }
    }
}

/// An address that a NATMap asks for, or that the kernel holds, or both.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Line {
    address: Allocation,
    workload: Option<String>,
    role: Option<Role>,
    kernel: Option<Programmed>,
    per_second: Option<Rates>,
    drift: Option<Finding>,
}

impl Line {
    fn new(address: Allocation) -> Self {
        Self { address, workload: None, role: None, kernel: None, per_second: None, drift: None }
    }

    fn matches(&self, search: &Search) -> bool {
        let backend = self.kernel.as_ref().map(|it| &it.backend);
        let reason = self.drift.as_ref().and_then(|it| it.reason.as_ref());
        let words = [self.workload.as_ref(), backend, reason].into_iter().flatten().join(" ");
        search.matches(&[self.address], &format!("{} {words}", self.address).to_lowercase())
    }
}

/// The lines by address, and the findings that are about none of them.
fn join(inspection: Inspection, rates: &HashMap<IpAddr, Rates>) -> (Vec<Line>, Vec<Finding>) {
    let Inspection { maps, reply, findings } = inspection;
    let mut lines = BTreeMap::new();
    for desired in drift::desired(&maps) {
        let spec = &desired.map.spec;
        let line = Line {
            workload: Some(workload_path(&spec.workload)),
            role: Some(spec.role),
            ..Line::new(desired.entry.allocation())
        };
        lines.insert(desired.entry.address, line);
    }
    for actual in reply.iter().flat_map(|kernel| &kernel.addresses) {
        let line = lines.entry(actual.address).or_insert_with(|| Line::new(actual.allocation()));
        line.kernel = Some(actual.into());
        line.per_second = rates.get(&actual.address).copied();
    }
    let mut of_node = Vec::new();
    for finding in findings {
        match finding.subject.parse().ok().and_then(|it: Allocation| lines.get_mut(&it.first())) {
            Some(line) => line.drift = Some(finding),
            None => of_node.push(finding),
        }
    }
    (lines.into_values().collect(), of_node)
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct View {
    name: String,
    report: Option<NATNodeStatus>,
    answers: bool,
    findings: Vec<Finding>,
    addresses: usize,
    drifted: usize,
    per_second: Option<Rates>,
    table: Page<Line>,
}

#[derive(Clone, Copy, PartialEq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
enum Sort {
    Address,
    Traffic,
}

/// The way to the nodes' kernels.
pub(super) struct Kernels<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) agents: &'a Agents<'a>,
    pub(super) meter: &'a RefCell<Meter>,
}

impl Kernels<'_> {
    /// A page of nodes, each with its first few lines.
    pub(super) async fn all(&self, query: &Query) -> Result<Value, Refusal> {
        let nodes: Vec<NATNode> = if_installed(self.cluster.list().await)?;
        let wanted = query.text("q").to_lowercase();
        let found = nodes.iter().filter(|node| node.name_any().contains(&wanted));
        let page = query.page(found.collect(), NODES_ON_A_PAGE)?;
        let first_few = |lines| Ok(Page::of(lines, 1, LINES_ON_A_CARD));
        let views =
            try_join_all(page.rows.iter().map(|node| self.view(node, Sort::Traffic, first_few))).await?;
        Ok(json!({ "all": nodes.len(), "nodes": page.with_rows(views) }))
    }

    pub(super) async fn one(&self, query: &Query) -> Result<Value, Refusal> {
        let node = self.node(&query.require("name", cluster::name)?).await?;
        let search = Search::parse(query.text("q"));
        let choose = |mut lines: Vec<Line>| {
            lines.retain(|line| line.matches(&search));
            query.page(lines, LINES_ON_A_PAGE)
        };
        Ok(json!(self.view(&node, query.choice("sort")?.unwrap_or(Sort::Address), choose).await?))
    }

    pub(super) async fn node(&self, name: &str) -> Result<NATNode, Refusal> {
        node::named(self.cluster.list_by("metadata.name", name).await?, name).map_err(Refusal::not_found)
    }

    pub(super) fn rates(&self, node: &str, actual: &Mapping) -> Option<Rates> {
        self.meter.borrow_mut().measure(node, slice::from_ref(actual), Instant::now()).into_values().next()
    }

    /// Drift comes first in any order.
    async fn view(
        &self,
        node: &NATNode,
        sort: Sort,
        choose: impl FnOnce(Vec<Line>) -> Result<Page<Line>, Refusal>,
    ) -> Result<View, Refusal> {
        let name = node.name_any();
        let inspection = node::inspect(self.cluster, self.agents, node).await?;
        let answers = inspection.reply.is_ok();
        let kernel = inspection.reply.as_ref().map_or(&[][..], |kernel| &kernel.addresses);
        let rates = self.meter.borrow_mut().measure(&name, kernel, Instant::now());
        let (mut lines, findings) = join(inspection, &rates);
        lines.sort_by_key(|line| {
            let rank = line.per_second.filter(|_| sort == Sort::Traffic).map(Rates::rank);
            (line.drift.is_none(), rank.is_none(), rank)
        });
        Ok(View {
            name,
            report: node.status.clone(),
            answers,
            findings,
            addresses: lines.len(),
            drifted: lines.iter().filter(|line| line.drift.is_some()).count(),
            per_second: rates.into_values().reduce(Add::add),
            table: choose(lines)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use mooring_api::{inspect::NodeMap, nat::Datapath};

    use super::*;
    use crate::admin::fixtures::{ip, mapping, nat_map};

    #[test]
    fn what_is_missing_and_what_is_left_over_each_have_a_line_with_its_drift() {
        let addresses = vec![Mapping { address: ip("203.0.113.9"), ..mapping() }];
        let mut findings = drift::of_node("node-1", &[&nat_map()], &addresses);
        findings.push(Finding::warning("node-1", "ForwardPolicyDrops", ""));
        let reply = Ok(NodeMap { datapath: Datapath::Ebpf, addresses });
        let (lines, of_node) = join(Inspection { maps: vec![nat_map()], reply, findings }, &HashMap::new());
        let shown =
            lines.into_iter().map(|it| json!([it.workload, it.kernel.is_some(), it.drift.unwrap().reason]));
        assert_eq!(
            shown.collect::<Value>(),
            json!([["t/web", false, "NotProgrammed"], [null, true, "Leftover"]])
        );
        assert_eq!(of_node.len(), 1);
    }
}
