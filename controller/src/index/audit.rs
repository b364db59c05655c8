//! The record of who held each address: one line of JSON for each change.
//!
//! Records come from changes in the index, not from our own writes, so a lost
//! reply or an admin's edit leaves one too.

use std::net::IpAddr;

use jiff::Timestamp;
use mooring_api::{
    Reason,
    nat::{NATMapSpec, Workload},
    routed::Allocation,
};
use serde::Serialize;

use super::{Address, Index, Key};

#[derive(Clone, Debug, PartialEq, Serialize)]
struct Named {
    name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    uid: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Relation {
    Bound,
    Associated,
    Attached,
    Primary,
}

/// Something that is true of an address for a time.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Fact {
    #[serde(skip)]
    relation: Relation,
    address: IpAddr,
    #[serde(rename = "prefixLength", skip_serializing_if = "Option::is_none")]
    prefix_length: Option<u8>,
    namespace: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    claim: Option<Named>,
    #[serde(skip_serializing_if = "Option::is_none")]
    service: Option<Named>,
    #[serde(skip_serializing_if = "Option::is_none")]
    gateway: Option<Named>,
    #[serde(skip_serializing_if = "Option::is_none")]
    workload: Option<Workload>,
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Edge {
    Begin,
    End,
}

/// A fact's beginning or end.
#[derive(Serialize)]
pub(crate) struct AuditRecord {
    record: &'static str,
    time: Timestamp,
    event: &'static str,
    #[serde(flatten)]
    fact: Fact,
}

impl AuditRecord {
    /// The address, if the record is of its claim or its workload.
    pub(crate) fn changed_holder(&self) -> Option<IpAddr> {
        matches!(self.fact.relation, Relation::Bound | Relation::Attached).then_some(self.fact.address)
    }
}

fn claim_of(address: &Address) -> Option<Named> {
    address.claim.as_ref().map(|claim| Named { name: claim.name().into(), uid: address.claim_uid.clone() })
}

impl Fact {
    fn new(relation: Relation, held: Allocation, namespace: &str) -> Self {
        let namespace = namespace.into();
        Self {
            relation,
            address: held.first(),
            prefix_length: held.prefix_length(),
            namespace,
            claim: None,
            service: None,
            gateway: None,
            workload: None,
            node: None,
        }
    }

    pub(crate) fn of_address(address: &Address) -> Vec<Self> {
        let Some(held) = address.allocation() else { return Vec::new() };
        let bound = address.claim.as_ref().filter(|_| address.ledger_reason() == Some(Reason::Bound));
        let bound = bound.map(|claim| Self {
            claim: claim_of(address),
            ..Self::new(Relation::Bound, held, claim.namespace())
        });
        let associated = address.user().map(|user| {
            let named = Some(Named { name: user.name().into(), uid: String::new() });
            let (service, gateway) = if address.is_for_gateway() { (None, named) } else { (named, None) };
            Self { service, gateway, ..Self::new(Relation::Associated, held, user.namespace()) }
        });
        bound.into_iter().chain(associated).collect()
    }

    pub(crate) fn of_map(map: &NATMapSpec) -> Vec<Self> {
        let mut facts = Vec::new();
        for entry in &map.addresses {
            let attached = Self {
                service: Some(Named { name: entry.service.name.clone(), uid: entry.service.uid.clone() }),
                workload: Some(map.workload.clone()),
                node: Some(map.node_name.clone()),
                ..Self::new(Relation::Attached, entry.allocation(), &map.workload.namespace)
            };
            let primary = entry.egress.then(|| Self { relation: Relation::Primary, ..attached.clone() });
            facts.extend([attached].into_iter().chain(primary));
        }
        facts
    }

    /// A controller that starts has missed changes, so it says who holds each address now.
    pub(crate) fn record_at_start(self, edge: Edge, index: &Index, time: Timestamp) -> Option<AuditRecord> {
        let record = (self.relation == Relation::Bound).then(|| self.record(edge, index, time))?;
        Some(if edge == Edge::Begin { AuditRecord { event: "hold", ..record } } else { record })
    }

    /// Fills in what other objects know of the fact.
    pub(crate) fn record(mut self, edge: Edge, index: &Index, time: Timestamp) -> AuditRecord {
        let address = index.address_of(self.address).filter(|address| address.is_of(&self.namespace));
        self.claim = self.claim.or(address.and_then(|address| claim_of(address)));
        if let Some(service) = self.service.as_mut().filter(|service| service.uid.is_empty()) {
            let row = index.services.get(&Key::new(&self.namespace, &service.name));
            service.uid = row.map(|row| row.meta.uid.clone()).unwrap_or_default();
        }
        if let Some(gateway) = &mut self.gateway {
            let row = index.gateways.get(&Key::new(&self.namespace, &gateway.name));
            gateway.uid = row.map(|row| row.meta.uid.clone()).unwrap_or_default();
        }
        let (begin, end) = match self.relation {
            Relation::Bound => ("bind", "release"),
            Relation::Associated => ("associate", "disassociate"),
            Relation::Attached => ("attach", "detach"),
            Relation::Primary => ("primary", "unprimary"),
        };
        AuditRecord {
            record: "mooring.address/v1",
            time,
            event: if edge == Edge::Begin { begin } else { end },
            fact: self,
        }
    }
}
