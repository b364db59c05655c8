//! One working address, as each object and the kernel show it.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::Service;
use mooring_api::{
    inspect::Mapping,
    nat::{NATMap, NATNodeStatus},
};
use serde_json::{from_value, json};

pub(super) fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub(super) fn service() -> Service {
    let programmed = json!({
        "type": "Programmed", "status": "True", "reason": "Programmed", "message": "",
        "lastTransitionTime": "2026-01-01T00:00:00Z",
    });
    let labels = json!({ "service.kubernetes.io/service-proxy-name": "cozy-proxy" });
    from_value(json!({
        "metadata": { "namespace": "t", "name": "web", "uid": "service", "labels": labels },
        "spec": { "type": "LoadBalancer", "externalTrafficPolicy": "Local", "ports": [{ "port": 80 }] },
        "status": { "loadBalancer": { "ingress": [{ "ip": "203.0.113.1" }] }, "conditions": [programmed] },
    }))
    .unwrap()
}

pub(super) fn nat_map() -> NATMap {
    let filter = json!({ "ports": [{ "port": 81 }, { "port": 80 }], "sourceRanges": ["192.0.2.0/24", "2001:db8::/32"] });
    let entry = json!({
        "address": "203.0.113.1", "service": { "name": "web", "uid": "service" }, "digest": "d",
        "filter": filter, "egress": true, "announce": "L2",
    });
    from_value(json!({
        "metadata": { "name": "t-web" },
        "spec": {
            "nodeName": "node-1",
            "workload": { "kind": "Pod", "namespace": "t", "name": "web", "uid": "pod" },
            "backends": ["10.244.1.2"],
            "addresses": [entry],
        },
    }))
    .unwrap()
}

pub(super) fn report() -> NATNodeStatus {
    from_value(json!({
        "version": "0.1.0", "datapath": "ebpf", "datapathReason": "", "uplinks": ["eth0"],
        "addresses": 1, "maxAddresses": 16,
    }))
    .unwrap()
}

pub(super) fn mapping() -> Mapping {
    from_value(json!({
        "address": "203.0.113.1", "backend": "10.244.1.2", "egress": true, "suspended": false,
        "filter": { "ports": [{ "port": 80, "endPort": 81 }], "sourceRanges": ["192.0.2.0/24"] },
        "routedTo": "ovn0", "announcedOn": ["eth0"], "leavesBy": "eth0",
        "counters": mooring_api::inspect::Counters::default(),
    }))
    .unwrap()
}

/// The same workload, with a routed prefix in place of its address.
pub(super) fn routed_map() -> NATMap {
    let mut map = nat_map();
    let entry = json!({
        "address": "2001:db8:7::", "prefixLength": 64, "delivery": "Routed", "announce": "Route",
        "service": { "name": "web", "uid": "service" }, "digest": "d", "filter": routed_mapping().filter,
    });
    map.spec.addresses = vec![from_value(entry).unwrap()];
    map
}

pub(super) fn routed_mapping() -> Mapping {
    let address = ip("2001:db8:7::");
    let filter = from_value(json!({ "ports": [{ "port": 80 }] })).unwrap();
    let announced_on = Vec::new();
    Mapping {
        address,
        prefix_length: Some(64),
        backend: address,
        egress: false,
        filter,
        announced_on,
        ..mapping()
    }
}
