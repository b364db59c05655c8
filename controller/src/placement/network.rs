//! Whether a backend's packets would meet its node's translation, and be told from the cluster's own.

use std::net::IpAddr;

use ipnet::IpNet;
use kube::core::{Selector, SelectorExt};
use mooring_api::{
    Reason,
    network::{
        self, cilium,
        kube_ovn::{EgressPolicy, EgressSelector, JOIN_SUBNET},
    },
    range::overlap,
};

use crate::{
    decision::{Context, Problem},
    index::{Key, Link, Pod, Row, Subnet},
};

/// What the pod network's settings do to every backend. The NATConfig passes it on to each Service,
/// so that a restart of Cilium's agents does not keep them all busy.
pub(super) fn host_routing(cx: &Context) -> Option<Problem> {
    cx.settings.cilium_namespaces.iter().find(|namespace| {
        let config = cx.index.cilium_configs.get(&Key::new(namespace, cilium::CONFIG_MAP));
        config.is_some_and(|config| config.uses_bpf_host_routing)
            && cx.index.pods_labelled(namespace, cilium::AGENT_LABEL).any(|pod| pod.host_network)
    })?;
    Some(Problem::new(Reason::UnsupportedNetwork, cilium::BPF_HOST_ROUTING))
}

pub(super) fn check(cx: &Context, pod: &Row<Pod>) -> Result<(), Problem> {
    let subnet = subnet_of(cx, pod);
    let of_cluster = cx.index.nat_configs.linked(&Link::Obstacle).find_map(|it| it.network_obstacle());
    let of_subnet = subnet.and_then(|subnet| {
        let join = cx.index.subnets.named(JOIN_SUBNET);
        subnet.spec.obstacle(subnet.meta.key.name(), join.map(|join| &join.spec))
    });
    let obstacle = of_cluster.map(String::from).or(pod.obstacle.clone()).or(of_subnet);
    match obstacle.or_else(|| egress_gateway(cx, pod, subnet?)) {
        Some(message) => Err(Problem::new(Reason::UnsupportedNetwork, message)),
        None => Ok(()),
    }
}

/// Fails if `ip` lies in no known range, since the cluster's addresses around it would then count as outside.
/// `what` is `pod` or `Service`.
pub(super) fn check_range(cx: &Context, what: &str, ip: IpAddr) -> Result<(), Problem> {
    if cx.is_internal(ip) {
        return Ok(());
    }
    cx.index.await_pod_range(ip);
    Err(Problem::new(Reason::RangeUnknown, network::unknown_range(what, ip)))
}

/// Whether the Subnet of the backend `own` lets in any outside client. No `source_ranges` means anyone.
pub(super) fn check_clients(cx: &Context, own: IpAddr, source_ranges: &[IpNet]) -> Result<(), Problem> {
    let mut subnets = cx.index.subnets.linked(&Link::Routed);
    let subnet = subnets.find(|subnet| subnet.nets.iter().any(|net| net.contains(&own)));
    let has_clients = |net: &IpNet| {
        net.addr().is_ipv4() == own.is_ipv4()
            && !(cx.is_internal(net.network()) && cx.is_internal(net.broadcast()))
            && (source_ranges.is_empty() || source_ranges.iter().any(|range| overlap(range, net)))
    };
    match subnet.and_then(|subnet| subnet.spec.isolation(subnet.meta.key.name(), has_clients)) {
        Some(message) => Err(Problem::new(Reason::UnsupportedNetwork, message)),
        None => Ok(()),
    }
}

/// The annotation comes first, as the ranges of VPCs may overlap.
fn subnet_of<'a>(cx: &Context<'a>, pod: &Pod) -> Option<&'a Row<Subnet>> {
    let named = pod.subnet.as_ref().and_then(|name| cx.index.subnets.named(name));
    let holds =
        |subnet: &&Row<Subnet>| subnet.nets.iter().any(|net| pod.ips.iter().any(|ip| net.contains(ip)));
    named.or_else(|| cx.index.subnets.linked(&Link::Routed).find(holds))
}

fn egress_gateway(cx: &Context, pod: &Row<Pod>, subnet: &Row<Subnet>) -> Option<String> {
    let takes = |policy: &EgressPolicy| {
        let blocks = network::blocks(&policy.ip_blocks);
        policy.subnets.iter().any(|name| name == subnet.meta.key.name())
            || blocks.iter().any(|block| pod.ips.iter().any(|ip| block.contains(ip)))
    };
    let selects = |selector: &EgressSelector| {
        let namespace = cx.index.namespaces.named(pod.meta.key.namespace());
        let wanted = Selector::try_from(selector.namespace_selector.clone()).ok();
        namespace.zip(wanted).is_some_and(|(namespace, wanted)| wanted.matches(&namespace.labels))
            && pod.matches(&selector.pod_selector)
    };
    let mut gateways = cx.index.egress_gateways.linked(&Link::Routed);
    let gateway =
        gateways.find(|it| it.spec.policies.iter().any(takes) || it.spec.selectors.iter().any(selects))?;
    Some(format!(
        "VpcEgressGateway {} takes the backend's outside traffic past its node; an admin must leave the \
         backend out of its policies and selectors",
        gateway.meta.key
    ))
}
