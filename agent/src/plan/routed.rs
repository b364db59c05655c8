//! Routed addresses, which a guest holds itself. Their packets go by the pod's veth, round the pod network.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use mooring_api::{
    limits::PREFIXES_PER_WORKLOAD,
    nat::{Entry, Failure, FailureReason, NATConfigSpec, NATMap, Role},
    range::overlap,
};

use super::{Binding, Inputs, Plan, Routed, ranges::aggregate, refuse};
use crate::host::{Hop, Host, Index};

/// A route with a gateway needs one neighbour entry for a whole prefix. Nothing answers for this one.
const IPV6_NEXT_HOP: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0x6d);
/// With less, the kernel would take IPv6 off the router link.
const LEAST_MTU: u32 = 1280;

/// A pod that holds routed addresses.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Guest {
    pub(crate) pod_ips: Vec<IpAddr>,
    pub(crate) mtu: u32,
    /// The keys of its bindings.
    pub(crate) addresses: Vec<IpAddr>,
    /// False on the node that a migrating guest has yet to reach, or has left.
    pub(crate) is_present: bool,
}

pub(super) fn binding(
    map: &NATMap,
    entry: &Entry,
    host: &Host,
    pod: Option<Index>,
) -> Result<Binding, Failure> {
    if host.lacks_tcx {
        let message = "a routed address needs Linux 6.6; upgrade the node, move the workload, or use a translated class";
        return refuse(FailureReason::NodeError, message.into());
    }
    let Some(veth) = pod else {
        let message = "a routed address needs the pod's veth, and the node has none or several with its pod IP; \
                       use a translated class on a pod network without veths";
        return refuse(FailureReason::NodeError, message.into());
    };
    Ok(Binding {
        routed: Some(Routed { prefix_length: entry.allocation().prefix_length(), veth }),
        egress: false,
        egress_for: Default::default(),
        migrating: !map.spec.peers.is_empty(),
        ..Binding::new(&map.spec, entry, entry.address)
    })
}

/// Only the node that the guest runs on leads inwards: the pod network cannot carry these packets to it.
pub(super) fn hop_inwards(map: &NATMap, entry: &Entry, host: &Host) -> Result<Option<Hop>, Failure> {
    let Some([interface, _]) = host.router_link() else {
        let message = "the node could not get ready for routed addresses; see the problems of its NATNode";
        return refuse(FailureReason::NodeError, message.into());
    };
    let gateway = if entry.address.is_ipv4() { entry.address } else { IPV6_NEXT_HOP.into() };
    Ok((map.spec.role == Role::Active).then_some(Hop { interface, gateway: Some(gateway) }))
}

/// Counts one more prefix of a workload.
pub(super) fn take_prefix(count: &mut usize) -> Result<(), Failure> {
    *count += 1;
    if *count > PREFIXES_PER_WORKLOAD {
        let message =
            format!("a workload holds {PREFIXES_PER_WORKLOAD} prefixes at most; detach another first");
        return refuse(FailureReason::LimitExceeded, message);
    }
    Ok(())
}

/// Adds what follows from the plan's routed bindings.
pub(super) fn add_guests(plan: &mut Plan, Inputs { desired, host, veths, .. }: Inputs) {
    let mtu = |veth: &Index| host.links.get(veth).map(|link| link.mtu);
    for (binding, Routed { veth, .. }) in plan.bindings.values().filter_map(|it| Some((it, it.routed?))) {
        let guest = plan.guests.entry(veth).or_default();
        guest.addresses.push(binding.address);
        guest.mtu = mtu(&veth).unwrap_or(LEAST_MTU);
        guest.is_present |= plan.routing.hop_to(binding.address).is_some();
    }
    let mut wanting: Vec<_> = plan.guests.keys().copied().collect();
    for spec in desired.maps.values().map(|map| &map.spec) {
        if spec.addresses.iter().any(|entry| entry.delivery.is_routed())
            && let Some(veth) = veths.veth_of(spec)
        {
            wanting.push(veth);
            plan.guests.entry(veth).and_modify(|guest| guest.pod_ips.clone_from(&spec.backends));
        }
    }
    let least = wanting.iter().filter_map(mtu).min().filter(|_| !host.lacks_tcx);
    plan.router_mtu = least.map(|mtu| mtu.max(LEAST_MTU));
    if !plan.guests.is_empty() {
        plan.ranges.closed = closed(plan, host, &desired.node.config);
    }
}

/// The cluster with all its nodes' addresses, this node's subnets, and whatever it routes by something other than an uplink.
/// A subnet or route that has public addresses in it is part of the outside.
fn closed(plan: &Plan, host: &Host, config: &NATConfigSpec) -> Vec<IpNet> {
    let served = &config.served_ranges;
    let has_public = |net: &IpNet| served.iter().chain(&plan.ranges.routed).any(|range| overlap(range, net));
    let subnets = host.addresses().map(IpNet::trunc);
    let inwards = host.narrow_routes().filter(|(_, route)| !plan.uplinks.contains(&route.hop.interface));
    let others = subnets.chain(inwards.map(|(net, _)| net)).filter(|net| !has_public(net));
    aggregate(plan.ranges.cluster.iter().chain(&config.node_addresses).copied().chain(others))
}

#[cfg(test)]
mod tests {
    use mooring_api::class::Delivery;

    use super::*;
    use crate::{
        host::ROUTER_LINK,
        plan::fixtures::{ETH0, Node, entry, ip, map},
    };

    const VETH: Index = 7;
    const ROUTER: Index = 8;

    fn routed(address: &str, prefix_length: Option<u8>) -> Entry {
        let announce = mooring_api::nat::Announce::Route;
        Entry { delivery: Delivery::Routed, prefix_length, announce, ..entry(address) }
    }

    fn node_for(map: &NATMap) -> Node {
        let mut node = Node::new();
        for (index, name) in [(VETH, "pod"), (ROUTER, ROUTER_LINK[0]), (9, ROUTER_LINK[1])] {
            node.link(index, name, "fe80::7/64");
        }
        node.veths.insert(&map.spec, VETH);
        node
    }

    fn messages(plan: &Plan) -> Vec<&str> {
        plan.failures.values().map(|failure| failure.message.as_str()).collect()
    }

    #[test]
    fn a_prefix_is_one_route_and_needs_no_ipv6_pod_ip() {
        let vm = map("a", "10.244.0.5", [routed("2001:db8:7::", Some(48))]);
        let plan = node_for(&vm).plan(&[&vm]);
        assert_eq!(messages(&plan), [""; 0]);
        let routes: Vec<_> = plan
            .routing
            .routes
            .iter()
            .map(|it| (it.destination.to_string(), it.hop.unwrap().interface))
            .collect();
        assert_eq!(routes, vec![("2001:db8:7::/48".into(), ROUTER); 2]);
        assert_eq!(
            (plan.guests[&VETH].pod_ips.clone(), plan.router_mtu),
            (vec![ip("10.244.0.5")], Some(1500))
        );
        assert!(plan.backend_interfaces().is_empty());
    }

    #[test]
    fn a_migrations_target_holds_the_address_and_attracts_nothing() {
        let mut vm = map("a", "10.244.0.5", [routed("203.0.113.1", None)]);
        vm.spec.role = Role::Standby;
        let plan = node_for(&vm).plan(&[&vm]);
        assert_eq!(
            (plan.bindings.len(), plan.routing.routes.len(), plan.guests[&VETH].is_present),
            (1, 0, false)
        );
    }

    #[test]
    fn what_cannot_carry_a_routed_address_is_named_with_its_fix() {
        let vm = map("a", "10.244.0.5", [routed("2001:db8:7::", Some(64))]);
        type Change = fn(&mut Node);
        let changes: [(Change, &str); 3] = [
            (|node| node.host.lacks_tcx = true, "needs Linux 6.6; upgrade"),
            (|node| node.veths = Default::default(), "use a translated class"),
            (|node| node.link(ETH0, "eth0", "2001:db8:7::2/64"), "use another address"),
        ];
        for (change, fix) in changes {
            let mut node = node_for(&vm);
            change(&mut node);
            let plan = node.plan(&[&vm]);
            assert!(plan.bindings.is_empty() && messages(&plan)[0].contains(fix), "{:?}", plan.failures);
        }
    }

    #[test]
    fn a_fifth_prefix_is_refused_and_displaces_none() {
        let prefix = |n| routed(&format!("2001:db8:7:{n}::"), Some(64));
        let four = map("a", "10.244.0.5", [2, 3, 4, 5].map(prefix));
        let five = map("a", "10.244.0.5", [1, 2, 3, 4, 5].map(prefix));
        let mut node = node_for(&four);
        node.program(&[&four]);
        let plan = node.plan(&[&five]);
        assert_eq!(plan.failures.keys().map(|it| it.1).collect::<Vec<_>>(), [ip("2001:db8:7:1::")]);
    }

    #[test]
    fn every_network_of_the_node_is_closed_but_the_public_one() {
        let vm = map("a", "10.244.0.5", [routed("198.51.100.77", None)]);
        let mut node = node_for(&vm);
        node.link(4, "storage", "172.16.0.11/24");
        node.route("172.20.0.0/16", 4, Some("172.16.0.1"));
        node.route("192.0.2.0/24", ETH0, Some("198.51.100.2"));
        let closed = node.plan(&[&vm]).ranges.closed;
        let is_closed = |address| closed.iter().any(|range| range.contains(&ip(address)));
        assert!(
            ["10.244.3.3", "100.64.0.1", "172.16.0.9", "172.20.1.1", "198.51.100.11", "169.254.169.254"]
                .into_iter()
                .all(is_closed)
        );
        assert!(!["198.51.100.1", "198.51.100.78", "192.0.2.9"].into_iter().any(is_closed));
    }
}
