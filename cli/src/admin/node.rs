//! `node`: what one node's kernel holds, and how that differs from what is asked of it.

use std::collections::HashMap;

use anyhow::{Result, bail};
use itertools::Itertools;
use kube::ResourceExt;
use mooring_api::{
    inspect::{Mapping, NodeMap},
    nat::{NATMap, NATNode, NATNodeStatus},
};
use serde_json::json;

use super::{
    agents::{Agents, Reply},
    count, drift,
    finding::{self, Finding},
    traffic, workload_path,
};
use crate::{
    cluster::{self, Cluster},
    output::{self, Output},
};

#[derive(clap::Args)]
pub(crate) struct Node {
    /// The node's name
    #[arg(value_parser = cluster::name)]
    node: String,
}

pub(super) fn named(nodes: Vec<NATNode>, name: &str) -> Result<NATNode> {
    match nodes.into_iter().find(|node| node.name_any() == name) {
        Some(node) => Ok(node),
        None => bail!(
            "no agent has reported from a node named {name}; `kubectl get natnodes` lists those that have"
        ),
    }
}

/// What is asked of a node, what its kernel holds, and what is wrong with either.
pub(super) struct Inspection {
    pub(super) maps: Vec<NATMap>,
    pub(super) reply: Reply<NodeMap>,
    pub(super) findings: Vec<Finding>,
}

pub(super) async fn inspect(cluster: &Cluster, agents: &Agents<'_>, node: &NATNode) -> Result<Inspection> {
    let name = &node.name_any();
    let maps: Vec<NATMap> = cluster.list_by("spec.nodeName", name).await?;
    let reply = agents.get::<NodeMap>(node, "/map").await?;

    let mut findings = node.status.iter().flat_map(|report| drift::problems(name, report)).collect_vec();
    let differences = match &reply {
        Ok(kernel) => drift::of_node(name, &maps.iter().collect_vec(), &kernel.addresses),
        Err(failure) => vec![failure.clone()],
    };
    if differences.is_empty() {
        findings.push(Finding::ok(name, format!("no drift from {}", count(maps.len(), "NATMap"))));
    }
    findings.extend(differences);
    Ok(Inspection { maps, reply, findings })
}

impl Node {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        let name = &self.node;
        let node = named(cluster.list().await?, &self.node)?;
        let Inspection { maps, reply, findings } = inspect(cluster, &Agents::new(cluster), &node).await?;
        let actual = reply.as_ref().ok().map(|kernel| &kernel.addresses);
        let data = json!({ "node": name, "report": node.status, "addresses": actual, "findings": findings });
        output.show(&data, || {
            node.status.iter().try_for_each(print_report)?;
            if let Some(actual) = actual.filter(|actual| !actual.is_empty()) {
                print_kernel(actual, &maps, output.is_wide())?;
                output::line("")?;
            }
            finding::print(&findings)
        })?;
        finding::conclude(&findings)
    }
}

fn print_report(report: &NATNodeStatus) -> Result<()> {
    output::line(&format!("Agent:      {}", report.version))?;
    output::line(&format!("Datapath:   {} ({})", report.datapath, report.datapath_reason))?;
    output::line(&format!("Uplinks:    {}", report.uplinks.join(", ")))?;
    output::line(&format!("Addresses:  {} of {}", report.addresses, report.max_addresses))?;
    output::line("")
}

fn print_kernel(actual: &[Mapping], maps: &[NATMap], wide: bool) -> Result<()> {
    let specs: HashMap<_, _> = drift::desired(maps).map(|it| (it.entry.address, &it.map.spec)).collect();
    let spec = |actual: &Mapping| specs.get(&actual.address);
    output::table(
        actual,
        &[
            ("ADDRESS", true, &|it| it.allocation().to_string()),
            ("WORKLOAD", true, &|it| spec(it).map(|spec| workload_path(&spec.workload)).unwrap_or_default()),
            ("BACKEND", true, &|it| it.describe_backend()),
            ("EGRESS", true, &|it| it.describe_egress()),
            ("ADMITS", true, &|it| {
                if it.suspended { "suspended".into() } else { it.filter.describe_ports() }
            }),
            ("FROM", wide, &|it| it.filter.describe_sources()),
            ("BLOCKED", wide, &|it| it.blocked_outbound_ports.iter().join(",")),
            ("LIMITS", wide, &|it| it.limits.to_string()),
            ("ROLE", wide, &|it| spec(it).map(|spec| spec.role.to_string()).unwrap_or_default()),
            ("ROUTE", wide, &|it| it.routed_to.clone().unwrap_or_default()),
            ("ANNOUNCED", wide, &|it| it.announced_on.join(",")),
            ("IN", true, &|it| traffic::volume(&it.counters.inbound)),
            ("OUT", true, &|it| traffic::volume(&it.counters.outbound)),
            ("DROPPED", true, &|it| traffic::drops(&it.counters)),
        ],
    )
}
