//! Thousands of mappings whose pods exist only as IPs. No traffic goes to them.

use std::{net::IpAddr, ops::Range};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use jiff::Timestamp;
use kube::{Api, api::PostParams};
use lab::{
    Guest, Lab, Node, PATIENCE, Part, eventually_within,
    fakes::placement,
    network::addresses::{BULK, Dual, PODS},
};
use mooring_api::nat::{Announce, Entry, NATMap};
use serde_json::Value;

/// The public addresses with this number, and their backends, which lie past the nodes' own pod ranges.
pub(crate) fn addresses(number: u32) -> [Dual<IpAddr>; 2] {
    [BULK.host(number), PODS.host(0x8000 + number)]
}

/// NATMaps like `neighbour`'s, for the IPv4 addresses with these numbers.
pub(crate) fn natmaps(neighbour: &Guest, numbers: Range<u32>, per_workload: usize) -> Vec<NATMap> {
    let natmap = |numbers: &[u32]| {
        let mut entries = numbers.iter().map(|&it| placement::secondary(BULK.host(it).v4)).collect_vec();
        entries[0].egress = true;
        let (mut map, name) = (placement::natmap(neighbour, &entries), format!("bulk-{}", numbers[0]));
        map.spec.backends = vec![addresses(numbers[0])[1].v4];
        (map.spec.workload.uid, map.spec.workload.name) = (name.clone(), name.clone());
        map.metadata.name = Some(name);
        map
    };
    numbers.collect_vec().chunks(per_workload).map(natmap).collect()
}

/// NATMaps like `neighbour`'s, each with the primaries of both families that have its number. Nobody announces them.
pub(crate) fn dual_stack_natmaps(neighbour: &Guest, numbers: Range<u32>) -> Vec<NATMap> {
    let dual_stack = |(number, mut map): (u32, NATMap)| {
        let [public, backends] = addresses(number);
        map.spec.addresses =
            public.both().map(|it| Entry { announce: Announce::None, ..placement::primary(it) }).into();
        map.spec.backends = backends.both().into();
        map
    };
    numbers.clone().zip(natmaps(neighbour, numbers, 1)).map(dual_stack).collect()
}

pub(crate) async fn create(lab: &Lab, maps: Vec<NATMap>) -> Result<()> {
    let (api, params) = (Api::all(lab.admin.client()), PostParams::default());
    let created = stream::iter(&maps).map(|map| api.create(&params, map)).buffer_unordered(16);
    Ok(created.try_for_each(async |_| Ok(())).await?)
}

/// Waits until the agent's last change left this many addresses, and returns when it had made sure of that.
pub(crate) async fn programmed(lab: &Lab, node: &Node, addresses: usize) -> Result<Timestamp> {
    eventually_within(4 * PATIENCE, &format!("{} holds {addresses} addresses", node.name()), async || {
        let logs = lab.logs(&Part::agent(node.name()))?;
        let records = logs.lines().rev().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let mut since_start = records.take_while(|record| record["fields"]["message"] != "starting");
        let last = since_start.find(|record| record["fields"]["message"] == "changed the kernel");
        let last = last.filter(|record| record["fields"]["addresses"] == addresses).context("not yet")?;
        Ok(serde_json::from_value(last["timestamp"].clone())?)
    })
    .await
}
