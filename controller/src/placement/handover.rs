//! What a node must wait for, or contend with, before an address is its alone.

use std::net::IpAddr;

use jiff::{SignedDuration, Timestamp};
use mooring_api::nat::{NATMap, Role, Workload, WorkloadKind};

use super::{Backend, Site};
use crate::{
    decision::{Context, Plan},
    index::{Link, NatMap, Row},
};

/// How long a node's silence keeps an address from another workload of the same namespace.
const PATIENCE: SignedDuration = SignedDuration::from_secs(10);

/// How long a node keeps the flows of a VM that has migrated away, if the other does not fetch them.
const KEEPS_FLOWS_FOR: SignedDuration = SignedDuration::from_secs(60);

/// Adds the nodes whose pod has ended, and whose flows the active node has yet to fetch. An agent or this
/// controller may have been down for the whole migration. Flows are of no use once the pod IP has changed.
pub(super) fn with_flow_keepers(
    cx: &Context,
    backend: &Backend,
    maps: &[&Row<NatMap>],
    plan: &mut Plan,
) -> Backend {
    let active = maps.iter().find(|map| map.spec.node_name == backend.active.node);
    let mut with_keepers = backend.clone();
    for spec in maps.iter().map(|map| &map.spec) {
        let ended_at = spec.ended_at.as_ref().map_or(cx.now, |time| time.0);
        let gives_up_at = ended_at.saturating_add(KEEPS_FLOWS_FOR).unwrap_or(cx.now);
        if backend.workload.kind == WorkloadKind::VirtualMachineInstance
            && backend.sites().all(|site| site.node != spec.node_name)
            && spec.backends == backend.active.ips
            && !spec.addresses.is_empty()
            && cx.now < gives_up_at
            && with_keepers.others.len() < NATMap::MAX_PEERS
            && !active.is_some_and(|map| map.has_flows_of(&spec.node_name))
            && cx.index.nodes.named(&spec.node_name).is_some_and(|node| !node.is_unreachable)
        {
            plan.revisit_at(gives_up_at);
            with_keepers.others.push(Site {
                node: spec.node_name.clone(),
                ips: spec.backends.clone(),
                sandbox: spec.sandbox.clone(),
                running_since: spec.running_since.as_ref().map(|time| time.0),
                ended_at: Some(ended_at),
                role: Role::Draining,
            });
        }
    }
    with_keepers
}

/// The other workloads' maps that still list an address.
pub(super) fn predecessors<'a>(cx: &Context<'a>, workload: &Workload, ip: IpAddr) -> Vec<&'a Row<NatMap>> {
    cx.index.nat_maps.linked(&Link::Ip(ip)).filter(|map| map.spec.workload != *workload).collect()
}

/// When to stop waiting for a predecessor. Never, if it is another namespace's or has not been told to let go.
pub(super) fn patience_ends(predecessor: &NatMap, workload: &Workload, ip: IpAddr) -> Option<Timestamp> {
    let spec = &predecessor.spec;
    let withdrawal = spec.withdrawing.iter().find(|withdrawal| withdrawal.address == ip)?;
    withdrawal.since.0.checked_add(PATIENCE).ok().filter(|_| spec.workload.namespace == workload.namespace)
}

/// Whether another node may still answer for an address that `own` is to announce.
///
/// A contest begins when another map has the address as its announcer. It ends once that map's
/// node has confirmed its new role, and this one has too.
pub(super) fn is_contested(cx: &Context, workload: &Workload, ip: IpAddr, own: Option<&Row<NatMap>>) -> bool {
    let has_begun = own.and_then(|own| own.entry(ip)).is_some_and(|entry| entry.contested);
    cx.index.nat_maps.linked(&Link::Ip(ip)).any(|map| {
        let is_own = own.is_some_and(|own| own.meta.uid == map.meta.uid);
        let competes = map.spec.workload != *workload || map.spec.role == Role::Active;
        (competes && !is_own) || (has_begun && !map.is_confirmed && map.spec.role != Role::Standby)
    })
}

/// A node that was told to give up a contested address, and has not confirmed it.
pub(super) fn silent_node<'a>(cx: &Context<'a>, workload: &Workload, ip: IpAddr) -> Option<&'a str> {
    let maps = || cx.index.nat_maps.linked(&Link::Ip(ip));
    maps().find(|map| map.spec.workload == *workload && map.entry(ip).is_some_and(|it| it.contested))?;
    maps().find(|map| map.entry(ip).is_none() && !map.is_confirmed).map(|map| map.spec.node_name.as_str())
}
