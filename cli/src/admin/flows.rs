//! `flows`: the connections that cross an address or a node.

use anyhow::{Result, ensure};
use clap::ArgGroup;
use itertools::Itertools;
use kube::ResourceExt;
use mooring_api::{
    filter::Protocol,
    inspect::{Flow, Opener},
    nat::{NATMap, NATNode},
    routed::Allocation,
};
use serde::Serialize;

use super::{agents::Agents, drift, finding, node};
use crate::{
    cluster::{self, Cluster},
    holding::Inventory,
    output::{self, Output},
    selector::Selector,
};

#[derive(clap::Args)]
#[command(group = ArgGroup::new("scope").args(["address", "node"]).required(true).multiple(true))]
pub(crate) struct Flows {
    /// The address, or its name
    address: Option<Selector>,
    /// Only on this node; without ADDRESS, all of the node's flows
    #[arg(long, value_parser = cluster::name)]
    node: Option<String>,
    /// The most flows to ask each node for
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..), value_name = "N")]
    limit: u32,
}

#[derive(Serialize)]
struct Row {
    node: String,
    #[serde(flatten)]
    flow: Flow,
}

impl Flows {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        let mut nodes: Vec<NATNode> = cluster.list().await?;
        let mut path = format!("/flows?limit={}", self.limit);
        if let Some(name) = &self.node {
            nodes = vec![node::named(nodes, name)?];
        }
        if let Some(selector) = &self.address {
            let addresses = addresses(cluster, selector).await?;
            let maps = cluster.list::<NATMap>().await?;
            let is_asked = |served: Allocation| addresses.iter().any(|&asked| served.holds(asked));
            let serving = drift::desired(&maps).filter(|it| is_asked(it.entry.allocation())).collect_vec();
            nodes.retain(|node| serving.iter().any(|it| it.node() == node.name_any()));
            ensure!(
                !nodes.is_empty(),
                "{selector} is not served on {}; `kubectl mooring explain {selector}` says why",
                self.node.as_deref().unwrap_or("any node")
            );
            path += &format!("&addresses={}", serving.iter().map(|it| it.entry.address).unique().join(","));
        }

        let mut rows = Vec::new();
        let mut failures = Vec::new();
        for (node, reply) in nodes.iter().zip(Agents::new(cluster).get_all::<Vec<Flow>>(&nodes, &path).await?)
        {
            let flows = reply.map_err(|failure| failures.push(failure)).unwrap_or_default();
            if flows.len() >= self.limit as usize {
                output::note(&format!("{} may have more flows; raise --limit to see them.", node.name_any()));
            }
            rows.extend(flows.into_iter().map(|flow| Row { node: node.name_any(), flow }));
        }
        rows.sort_by_key(|Row { flow, .. }| (flow.public, flow.protocol, flow.peer));
        failures.iter().for_each(|failure| output::note(&format!("Warning: {}", failure.message)));
        output.show(&rows, || print(&rows, nodes.len() > 1, output.is_wide()))?;
        finding::conclude(&failures)
    }
}

pub(super) async fn addresses(cluster: &Cluster, selector: &Selector) -> Result<Vec<Allocation>> {
    if let Selector::Address(address) = selector {
        return Ok(vec![*address]);
    }
    let inventory = Inventory::read(cluster, Some(cluster.namespace())).await?;
    let holding = inventory.find(selector, cluster.namespace())?;
    holding.check_has_address("`kubectl mooring explain` shows the Gateway's, which others share")?;
    Ok(holding.addresses())
}

pub(super) fn protocol(number: u8) -> String {
    match (Protocol::from_number(number), number) {
        (Some(protocol), _) => protocol.to_string(),
        (None, 1 | 58) => "icmp".into(),
        (None, _) => number.to_string(),
    }
}

fn print(rows: &[Row], has_several_nodes: bool, wide: bool) -> Result<()> {
    if rows.is_empty() {
        output::note("No flows found.");
        return Ok(());
    }
    output::table(
        rows,
        &[
            ("PROTOCOL", true, &|row| protocol(row.flow.protocol)),
            ("PUBLIC", true, &|row| row.flow.public.to_string()),
            ("DIRECTION", true, &|row| if row.flow.opened_by == Opener::Peer { "in" } else { "out" }.into()),
            ("PEER", true, &|row| row.flow.peer.to_string()),
            ("STATE", true, &|row| row.flow.state.to_string()),
            ("EXPIRES", true, &|row| output::duration(row.flow.expires_in.into())),
            ("BACKEND", wide, &|row| row.flow.backend.to_string()),
            ("PEER SHOWN AS", wide, &|row| row.flow.shown_as.to_string()),
            ("NODE", wide || has_several_nodes, &|row| row.node.clone()),
        ],
    )
}
