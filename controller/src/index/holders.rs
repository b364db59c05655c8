//! The claims and workloads that have an address now, for the history.

use std::net::IpAddr;

use jiff::Timestamp;
use mooring_api::{
    Reason,
    address::BOUND,
    condition,
    history::{Holder, HolderKind},
};

use super::{Address, Index, Link, NatMap};

/// A holder that was found with its address, and not seen to get it.
pub(crate) struct Sighting {
    pub holder: Holder,
    pub not_before: Option<Timestamp>,
}

fn claim(address: &Address) -> Option<Sighting> {
    let is_bound = address.ledger_reason() == Some(Reason::Bound) && !address.claim_uid.is_empty();
    let key = address.claim.as_ref().filter(|_| is_bound)?;
    let holder = Holder {
        address: address.allocation()?,
        namespace: key.namespace().into(),
        kind: HolderKind::IPAddressClaim,
        name: key.name().into(),
        uid: address.claim_uid.clone(),
    };
    // Only a bound, as the condition stays true when an admin points `claimRef` at another claim.
    let bound = condition::find(&address.status.conditions, BOUND);
    Some(Sighting { holder, not_before: bound.map(|it| it.last_transition_time.0) })
}

fn workloads(map: &NatMap) -> impl Iterator<Item = Holder> {
    let workload = &map.spec.workload;
    map.spec.addresses.iter().map(|entry| Holder {
        address: entry.allocation(),
        namespace: workload.namespace.clone(),
        kind: workload.kind.into(),
        name: workload.name.clone(),
        uid: workload.uid.clone(),
    })
}

impl Index {
    /// A workload that is migrating appears twice.
    pub(crate) fn holders_of(&self, ip: IpAddr) -> Vec<Holder> {
        let link = Link::Ip(ip);
        let claims = self.addresses.linked(&link).filter_map(|address| Some(claim(address)?.holder));
        let placed = self.nat_maps.linked(&link).flat_map(|map| workloads(map));
        claims.chain(placed.filter(|holder| holder.address.first() == ip)).collect()
    }

    /// The holders of every address.
    pub(crate) fn sightings(&self) -> Vec<Sighting> {
        let claims = self.addresses.peek_all().filter_map(|address| claim(address));
        let placed = self.nat_maps.peek_all().flat_map(|map| workloads(map));
        claims.chain(placed.map(|holder| Sighting { holder, not_before: None })).collect()
    }
}
