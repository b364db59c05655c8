//! One address has one holder. Decides whether a Service that shows an address is it.

use std::net::IpAddr;

use itertools::Itertools;
use mooring_api::{
    Reason,
    condition::{self, Verdict},
};

use crate::{
    association::Applicant,
    decision::{Context, Problem},
    index::{Link, Row, Service},
    provisioners,
};

/// The type of the condition whose message lists the addresses that a Service holds without a claim.
/// A NATMap says so only while the workload runs.
pub(super) const HOLDS_ADDRESSES: &str = "HoldsAddresses";

pub(super) fn record(cx: &Context, service: &Row<Service>) -> Option<Verdict> {
    let is_unclaimed = |ip| cx.index.address_of(ip).is_none_or(|address| address.user().is_none());
    let held =
        service.ingress.iter().filter(|&&ip| is_unclaimed(ip) && check(cx, service, ip).is_ok()).join(",");
    (!held.is_empty()).then(|| Verdict::holds(HOLDS_ADDRESSES, HOLDS_ADDRESSES, held))
}

fn has_recorded(service: &Service, ip: IpAddr) -> bool {
    let record = condition::find(&service.conditions, HOLDS_ADDRESSES);
    record.is_some_and(|record| record.message.split(',').any(|held| held.parse() == Ok(ip)))
}

pub(super) fn check(cx: &Context, service: &Row<Service>, ip: IpAddr) -> Result<(), Problem> {
    let refused = |why: &str| Err(Problem::new(Reason::AddressConflict, format!("{ip} {why}")));
    let address = cx.index.address_of(ip);
    if cx.is_internal(ip) {
        return refused("belongs to the cluster's pods, Services or nodes; use a public address");
    }
    if let Some(address) = address.filter(|address| address.user().is_some()) {
        let is_own = cx.index.is_user(address, service);
        return if is_own { Ok(()) } else { refused("is reserved, and another Service holds its claim") };
    }
    if cx.index.prefixes_over(ip).any(|prefix| !prefix.is_unaccepted()) {
        return refused("lies in a routed prefix; use another address");
    }
    if address.is_none() && !cx.settings.allows_foreign(ip) {
        return refused("is outside placement.foreignRanges; use a claim, or ask an admin to add its range");
    }

    let showing = || cx.index.services.linked(&Link::Ip(ip)).filter(|other| other.is_live_load_balancer());
    let is_programmed = |other: &&Row<Service>| {
        cx.index.nat_maps.linked(&Link::Ip(ip)).any(|map| map.entry_for(ip, &other.meta).is_some())
    };
    // An allocator gives any address to a Service that has no pin yet.
    if let Some(claim) = Applicant::of(cx, service).claim()
        && !is_programmed(&service)
        && !has_recorded(service, ip)
    {
        let message =
            format!("{ip} is not served, as claim {} has not given it to the Service", claim.name());
        return Err(Problem::new(Reason::WaitingForAddress, message));
    }
    let holding = showing().filter(|other| is_programmed(other) || has_recorded(other, ip));
    let holder = match holding.min_by_key(|other| (!is_programmed(other), other.meta.seniority())) {
        None if address.is_some() || provisioners::is_built_in(cx, ip) => {
            return refused("is reserved or is a class's to give; name a claim that holds it");
        }
        None => showing().min_by_key(|other| other.meta.seniority()),
        present => present,
    };
    match holder {
        Some(other) if other.meta.key != service.meta.key => {
            refused("is held by another Service; use another address")
        }
        _ => Ok(()),
    }
}
