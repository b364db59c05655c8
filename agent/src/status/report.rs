//! Builds the statuses of NATMaps, and parts of the NATNode's, from the outcome of a reconcile.

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use itertools::Itertools;
use jiff::Timestamp;
use kube::ResourceExt;
use mooring_api::{
    condition::{self, Verdict},
    nat::{
        Entry, Failure, FailureReason, NATConfigSpec, NATMap, NATMapSpec, NATMapStatus, NATNode, Outcome,
        PROGRAMMED, Reserved, Role,
    },
};

use super::writer::MapStatus;
use crate::{
    datapath::{Confirmation, flows::Fetched},
    desired::{SharedMap, Unreadable},
    host::Host,
    plan::{self, Dad, Plan, Uplink},
};

/// Keeps a NATNode small beside a host that answers for everything.
const MAX_RESERVED: usize = 1024;

/// The NATMap's next status, if it lacks the one that `confirmation` gives of `plan`.
pub(crate) fn outdated<'a>(
    map: &'a Result<Arc<NATMap>, Arc<Unreadable>>,
    plan: &Plan,
    confirmation: &Confirmation,
    fetched: &Fetched,
    now: Timestamp,
) -> Option<MapStatus> {
    // A migration's target is ready only once it knows the open flows. A withdrawal never waits for that.
    let has_fetched = |map, peer| fetched.get(peer).is_some_and(|maps| maps.contains(&SharedMap::of(map)));
    let awaits_flows = |map @ NATMap { spec, .. }: &'a NATMap| {
        spec.role == Role::Standby
            && !spec.peers.is_empty()
            && spec.withdrawing.is_empty()
            && spec.addresses.iter().any(|entry| plan.bindings.contains_key(&entry.address))
            && !spec.peers.iter().any(|peer| has_fetched(map, peer))
    };
    let awaits_dad = |spec: &NATMapSpec| spec.addresses.iter().any(|entry| plan.is_tentative(entry.address));
    match map {
        Ok(map) if awaits_flows(map) || awaits_dad(&map.spec) => None,
        Ok(map) => {
            let peers = map.spec.peers.iter().filter(|_| map.spec.role == Role::Active);
            let has_flows_of = peers.filter(|&peer| has_fetched(map, peer)).cloned().collect();
            new_status(map, plan, confirmation, has_flows_of, now)
                .map(|status| MapStatus::new(&map.metadata, status))
        }
        Err(unreadable) => Some(MapStatus::new(&unreadable.metadata, unreadable_status(unreadable))),
    }
}

/// Leaves out link-local addresses, and those that kube-proxy's IPVS mode puts on a dummy.
pub(crate) fn other_addresses(config: &NATConfigSpec, host: &Host) -> Vec<IpAddr> {
    let is_other = |&ip: &IpAddr| {
        !config.routed_ranges.is_empty()
            && plan::why_not_public(ip.into(), config).is_none()
            && host.has_address(ip)
    };
    host.addresses()
        .map(IpNet::addr)
        .filter(is_other)
        .sorted()
        .dedup()
        .take(NATNode::MAX_OTHER_ADDRESSES)
        .collect()
}

/// `None` if the NATMap has that status already.
fn new_status(
    map: &NATMap,
    plan: &Plan,
    confirmation: &Confirmation,
    has_flows_of: Vec<String>,
    now: Timestamp,
) -> Option<NATMapStatus> {
    let outcomes =
        map.spec.addresses.iter().map(|entry| outcome(map, entry, plan, confirmation)).collect_vec();
    let mut withdrawn = map.spec.withdrawing.iter().map(|withdrawal| withdrawal.address);
    let remnant = withdrawn.find(|address| confirmation.remnants.contains(address));
    // Most NATMaps of a full node end here, before any status is built.
    let says_programmed = |status: &NATMapStatus| {
        status.observed_generation == map.metadata.generation
            && status.addresses == outcomes
            && status.has_flows_of == has_flows_of
            && condition::is_true(&status.conditions, PROGRAMMED)
    };
    let failure = outcomes.iter().find_map(|outcome| outcome.failure.as_ref());
    if remnant.is_none() && failure.is_none() && map.status.as_ref().is_some_and(says_programmed) {
        return None;
    }
    let verdict = match (remnant, failure) {
        (Some(address), _) => {
            let message = format!("the kernel still holds {address}: {}", cause(address, confirmation));
            Verdict::fails(PROGRAMMED, FailureReason::NodeError, message)
        }
        (None, Some(failure)) => Verdict::fails(PROGRAMMED, failure.reason, &failure.message),
        (None, None) => Verdict::holds(
            PROGRAMMED,
            PROGRAMMED,
            format!("the kernel of {} holds this map", map.spec.node_name),
        ),
    };
    let mut status = map.status.clone().unwrap_or_default();
    verdict.record(&mut status.conditions, map.metadata.generation, now);
    // With a remnant the old generation stays, since a new one would confirm the withdrawal.
    if remnant.is_none() {
        status.observed_generation = map.metadata.generation;
        status.addresses = outcomes;
        status.has_flows_of = has_flows_of;
    }
    (map.status.as_ref() != Some(&status)).then_some(status)
}

fn outcome(map: &NATMap, entry: &Entry, plan: &Plan, confirmation: &Confirmation) -> Outcome {
    let address = entry.address;
    let node_error = |message| Failure { reason: FailureReason::NodeError, message };
    let unconfirmed = || {
        (!plan.serves(address) || confirmation.unconfirmed.contains(&address)).then(|| {
            node_error(format!(
                "the kernel does not hold {address} as asked: {}",
                cause(address, confirmation)
            ))
        })
    };
    let obstructed = || {
        Some(node_error(format!("{address} would get no traffic: {}", confirmation.obstacles.get(&address)?)))
    };
    let refused = plan.failures.get(&(map.name_any(), address)).cloned();
    let failure = refused.or_else(unconfirmed).or_else(obstructed);
    let egress = failure.is_none() && plan.bindings.get(&address).is_some_and(|binding| binding.egress);
    Outcome {
        address,
        service_uid: entry.service.uid.clone(),
        digest: entry.digest.clone(),
        egress,
        over_share: plan.over_share.contains(&address),
        unconfigured: confirmation.unconfigured.contains(&address),
        failure,
    }
}

/// Tenants read this, so errors that may name others' addresses stay on the NATNode.
fn cause(address: IpAddr, confirmation: &Confirmation) -> &str {
    let text = address.to_string();
    let is_address = |word: &str| word == text || word.strip_suffix(':') == Some(text.as_str());
    let names_it = |error: &&String| error.split([' ', '/']).any(is_address);
    confirmation.errors.iter().find(names_it).map_or("see the problems of the node's NATNode", String::as_str)
}

fn unreadable_status(map: &Unreadable) -> NATMapStatus {
    let message = format!(
        "the agent cannot read this map, and keeps its addresses as they were; run the same version as the controller: {}",
        map.error
    );
    let mut status = NATMapStatus::default();
    // Its present status is unreadable too, and a fixed time keeps this from being written again and again.
    let since = map.metadata.creation_timestamp.as_ref().map_or(Timestamp::UNIX_EPOCH, |time| time.0);
    Verdict::fails(PROGRAMMED, "Unreadable", message).record(
        &mut status.conditions,
        map.metadata.generation,
        since,
    );
    status
}

/// The addresses of the served ranges that the node's network uses, for the allocator to pass over.
pub(crate) fn reserved(served: &[IpNet], host: &Host, uplinks: &[Uplink], dad: &Dad) -> Vec<Reserved> {
    let answered =
        dad.duplicates().map(|(it, mac)| (it.address, plan::in_use_by(mac, &host.name_of(it.interface))));
    let all = plan::reserved(host, uplinks).into_iter().chain(answered).unique_by(|&(address, _)| address);
    let in_classes = all.filter(|(address, _)| served.iter().any(|range| range.contains(address)));
    in_classes.take(MAX_RESERVED).map(|(address, reason)| Reserved { address, reason }).collect()
}

#[cfg(test)]
mod tests {
    use mooring_api::nat::Withdrawal;

    use super::*;
    use crate::plan::fixtures::{Node, entry, ip, map};

    fn status(map: &NATMap, programmed: &[&str], remnants: &[&str], errors: &[String]) -> NATMapStatus {
        let plan = Node::new().plan(&[map]);
        let is_missing = |address: &IpAddr| !programmed.iter().any(|text| ip(text) == *address);
        let confirmation = Confirmation {
            unconfirmed: plan.addresses().filter(is_missing).collect(),
            remnants: remnants.iter().map(|text| ip(text)).collect(),
            errors: errors.into(),
            ..Confirmation::default()
        };
        new_status(map, &plan, &confirmation, Vec::new(), Timestamp::UNIX_EPOCH).unwrap()
    }

    #[test]
    fn only_what_the_kernel_confirmed_is_programmed() {
        let map = map("a", "10.244.0.5", [entry("203.0.113.1"), entry("203.0.113.10")]);
        let errors = ["cannot add the route to 203.0.113.100/32: no", "cannot answer for 203.0.113.10: full"]
            .map(String::from);
        let status = status(&map, &["203.0.113.1"], &[], &errors);
        assert_eq!(status.addresses[0].failure, None);
        assert!(status.addresses[1].failure.as_ref().unwrap().message.ends_with("203.0.113.10: full"));
        assert!(!condition::is_true(&status.conditions, PROGRAMMED));
    }

    #[test]
    fn an_error_is_found_for_an_address_that_ends_in_colons() {
        for error in ["cannot add the route to 2001:db8:7::/48: no", "cannot answer for 2001:db8:7::: full"] {
            let confirmation = Confirmation { errors: vec![error.into()], ..Confirmation::default() };
            assert_eq!(cause(ip("2001:db8:7::"), &confirmation), error);
        }
    }

    #[test]
    fn a_withdrawal_is_confirmed_only_once_the_kernel_is_clean() {
        let mut map = map("a", "10.244.0.5", []);
        let since = k8s_openapi::apimachinery::pkg::apis::meta::v1::Time(Timestamp::UNIX_EPOCH);
        map.spec.withdrawing.push(Withdrawal { address: ip("203.0.113.1"), since });
        assert_eq!(status(&map, &[], &["203.0.113.1"], &[]).observed_generation, None);
        assert_eq!(status(&map, &[], &["203.0.113.2"], &[]).observed_generation, Some(1));
    }
}
