//! `top`: the busiest addresses, from two samples of every node's counters.

use std::{
    cmp::Reverse,
    collections::HashMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use kube::ResourceExt;
use mooring_api::routed::Allocation;
use mooring_api::{
    inspect::{Counters, NodeMap},
    nat::{NATMap, NATNode, Workload},
};
use serde::Serialize;

use super::{
    agents::{Agents, Reply},
    drift, finding, traffic, workload_path,
};
use crate::{
    change::duration,
    cluster::Cluster,
    output::{self, Output},
};

const NODES_AT_ONCE: usize = 256;

#[derive(clap::Args)]
pub(crate) struct Top {
    /// How long to measure for
    #[arg(long, default_value = "2s", value_parser = duration, value_name = "DURATION")]
    interval: Duration,
    /// How many addresses to show
    #[arg(long, default_value_t = 20, value_name = "N")]
    limit: usize,
}

/// Each for one second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, derive_more::Add)]
#[serde(rename_all = "camelCase")]
pub(super) struct Rates {
    bytes_in: u64,
    bytes_out: u64,
    packets_in: u64,
    packets_out: u64,
    drops: u64,
}

impl Rates {
    /// Orders the busiest first.
    pub(super) fn rank(self) -> Reverse<(u64, u64)> {
        Reverse((self.bytes_in + self.bytes_out, self.drops))
    }

    /// Rounds up, so that a trickle is not shown as silence. A new holder's counters start again.
    pub(super) fn between(earlier: &Counters, later: &Counters, time: Duration) -> Self {
        let rate = |count: &dyn Fn(&Counters) -> u64| {
            let grown = count(later).checked_sub(count(earlier)).unwrap_or(count(later));
            (grown as f64 / time.as_secs_f64()).ceil() as u64
        };
        Self {
            bytes_in: rate(&|it| it.inbound.total().bytes),
            bytes_out: rate(&|it| it.outbound.total().bytes),
            packets_in: rate(&|it| it.inbound.total().packets),
            packets_out: rate(&|it| it.outbound.total().packets),
            drops: rate(&|it| it.drops.values().sum()),
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row<'a> {
    address: Allocation,
    workload: &'a Workload,
    node: &'a str,
    per_second: Rates,
}

impl Top {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        let (mut nodes, mut maps) = tokio::try_join!(cluster.list::<NATNode>(), cluster.list::<NATMap>())?;
        maps.retain(|map| cluster.covers(&map.spec.workload.namespace));
        let by_node = maps.iter().into_group_map_by(|map| &map.spec.node_name);
        nodes.retain(|node| by_node.contains_key(&node.name_any()));

        let agents = Agents::new(cluster);
        let measured = stream::iter(&nodes).map(|node| self.measure(&agents, node)).buffered(NODES_AT_ONCE);
        let mut rows = Vec::new();
        let mut failures = Vec::new();
        for (node, reply) in nodes.iter().zip(measured.try_collect::<Vec<_>>().await?) {
            let mut rates = reply.map_err(|failure| failures.push(failure)).unwrap_or_default();
            rows.extend(drift::desired(by_node[&node.name_any()].iter().copied()).filter_map(|desired| {
                let address = desired.entry.allocation();
                let spec = &desired.map.spec;
                let per_second = rates.remove(&address.first())?;
                Some(Row { address, workload: &spec.workload, node: &spec.node_name, per_second })
            }));
        }
        rows.sort_by_key(|row| (row.per_second.rank(), row.address));
        rows.truncate(self.limit);
        failures.iter().for_each(|failure| output::note(&format!("Warning: {}", failure.message)));
        output.show(&rows, || print(&rows))?;
        finding::conclude(&failures)
    }

    async fn measure(&self, agents: &Agents<'_>, node: &NATNode) -> Result<Reply<HashMap<IpAddr, Rates>>> {
        let earlier = match agents.get::<NodeMap>(node, "/map").await? {
            Ok(kernel) => kernel.addresses,
            Err(failure) => return Ok(Err(failure)),
        };
        let start = Instant::now();
        tokio::time::sleep(self.interval).await;
        let later = agents.get::<NodeMap>(node, "/map").await?;
        let time = start.elapsed();
        let earlier: HashMap<_, _> = earlier.into_iter().map(|it| (it.address, it.counters)).collect();
        Ok(later.map(|later| {
            let both = later.addresses.iter().filter_map(|it| Some((it, earlier.get(&it.address)?)));
            both.map(|(it, earlier)| (it.address, Rates::between(earlier, &it.counters, time))).collect()
        }))
    }
}

fn print(rows: &[Row]) -> Result<()> {
    if rows.is_empty() {
        output::note("No node translates any address.");
        return Ok(());
    }
    output::table(
        rows,
        &[
            ("ADDRESS", true, &|row| row.address.to_string()),
            ("WORKLOAD", true, &|row| workload_path(row.workload)),
            ("NODE", true, &|row| row.node.into()),
            ("IN/s", true, &|row| traffic::bytes(row.per_second.bytes_in)),
            ("OUT/s", true, &|row| traffic::bytes(row.per_second.bytes_out)),
            ("PACKETS/s", true, &|row| (row.per_second.packets_in + row.per_second.packets_out).to_string()),
            ("DROPS/s", true, &|row| row.per_second.drops.to_string()),
        ],
    )
}

#[cfg(test)]
mod tests {
    use mooring_api::inspect::Traffic;

    use super::*;

    #[test]
    fn a_rate_sums_the_paths_and_survives_a_reset() {
        let mut earlier = Counters::default();
        let mut later = Counters::default();
        earlier.inbound.stack = Traffic { packets: 1, bytes: 100 };
        later.inbound.stack = Traffic { packets: 3, bytes: 300 };
        later.inbound.shortcut = Traffic { packets: 2, bytes: 800 };
        earlier.outbound.stack = Traffic { packets: 90, bytes: 9000 };
        later.outbound.stack = Traffic { packets: 1, bytes: 60 };
        let expected = Rates { bytes_in: 500, bytes_out: 30, packets_in: 2, packets_out: 1, drops: 0 };
        assert_eq!(Rates::between(&earlier, &later, Duration::from_secs(2)), expected);
    }
}
