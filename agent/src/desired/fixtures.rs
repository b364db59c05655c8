//! NATMaps for tests.

use std::net::IpAddr;

use mooring_api::{class::Delivery, filter::Filter, nat::*};

pub(crate) fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub(crate) fn entry(address: &str) -> Entry {
    Entry {
        address: ip(address),
        delivery: Delivery::Translated,
        prefix_length: None,
        service: ServiceRef { name: "public".into(), uid: address.into() },
        digest: String::new(),
        filter: Filter::default(),
        egress: false,
        egress_for: Vec::new(),
        egress_rank: None,
        suspended: false,
        blocked_outbound_ports: Vec::new(),
        limits: Default::default(),
        announce: Announce::L2,
        contested: false,
        interfaces: Vec::new(),
    }
}

pub(crate) fn map<const N: usize>(name: &str, backend: &str, addresses: [Entry; N]) -> NATMap {
    let spec = NATMapSpec {
        node_name: "node".into(),
        workload: Workload {
            kind: WorkloadKind::Pod,
            namespace: name.into(),
            name: name.into(),
            uid: name.into(),
        },
        backends: vec![ip(backend)],
        sandbox: String::new(),
        running_since: None,
        ended_at: None,
        role: Role::Active,
        peers: Vec::new(),
        addresses: addresses.into(),
        withdrawing: Vec::new(),
        summary: Summary::default(),
    };
    let mut map = NATMap::new(name, spec);
    map.metadata.generation = Some(1);
    map
}
