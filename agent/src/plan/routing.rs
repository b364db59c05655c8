//! The routes, rules and proxy neighbours that bring an address's traffic in and out.

use std::{collections::BTreeSet, net::IpAddr};

use itertools::Itertools;
use mooring_api::{
    Family,
    nat::{Announce, Entry, Failure, FailureReason::NodeError, Role},
    range::overlap,
};

use super::{Inputs, Plan, Uplink, refuse};
use crate::host::{
    EXPORT_TABLE, HOST_TABLE, Hop, Host, Index, LOOPBACK, MAIN_TABLE, POD_TABLE, Proxy, Route, Routing, Rule,
    UPLINK_PRIORITIES, everything,
};

/// The tables of the configured uplinks, one each.
const FIRST_UPLINK_TABLE: u32 = 1091;
/// Rules take this priority plus twice the bits that their range leaves free, so the narrowest wins.
const FIRST_PRIORITY: u32 = *UPLINK_PRIORITIES.start();

/// Has each family that the node forwards look up our host routes, ahead of any rule that could send
/// their traffic elsewhere. The kernel routes an ARP request too, and answers only if it leads inwards.
pub(super) fn add_host_rules(routing: &mut Routing, host: &Host) {
    for &family in &host.forwarding {
        let others = host.rules.iter().filter(|rule| Family::of(rule.source.addr()) == family);
        let first = others.map(|rule| rule.priority).fold(FIRST_PRIORITY, u32::min);
        routing.rules.insert(Rule::new(first.saturating_sub(1).max(1), everything(family), HOST_TABLE));
    }
}

/// Any rule slows every route lookup of its family.
pub(super) fn remove_idle_host_rules(plan: &mut Plan) {
    plan.routing.rules.retain(|rule| {
        ![HOST_TABLE, POD_TABLE].contains(&rule.table)
            || plan.families.contains(&Family::of(rule.source.addr()))
    });
}

/// Routes each address by its pod's veth as well. Only the node's own packets and the nftables rules' `fib`
/// lookups see that table, and the first are routed again once they are translated.
pub(super) fn add_pod_routes(plan: &mut Plan, host: &Host) {
    let ahead = |rule: &Rule| Rule {
        arrival: Some("lo".into()),
        ..Rule::new(rule.priority - 1, rule.source, POD_TABLE)
    };
    let rules = plan.routing.rules.iter().filter(|rule| rule.table == HOST_TABLE).map(ahead).collect_vec();
    plan.routing.rules.extend(rules);
    let mut routes = Vec::new();
    for binding in plan.bindings.values().filter(|it| !it.is_routed()) {
        let takes_routes = |veth: &Index| binding.address.is_ipv4() || !host.links[veth].has_ipv6_off;
        if let Some(interface) = plan.backends[&binding.backend].pod.filter(takes_routes) {
            let route = |hop| Route { destination: binding.address.into(), table: POD_TABLE, hop };
            routes.extend([None, Some(Hop { interface, gateway: None })].map(route));
        }
    }
    plan.routing.routes.append(&mut routes.into_iter().collect());
}

/// Finds the interfaces that face the outside, and routes each configured uplink's sources through it.
pub(super) fn add_uplinks(plan: &mut Plan, inputs: Inputs) {
    let defaults = Family::ALL.into_iter().flat_map(|family| inputs.host.default_routes(family));
    plan.uplinks.extend(defaults.map(|route| route.hop.interface));
    for (uplink, table) in inputs.uplinks.iter().zip(FIRST_UPLINK_TABLE..) {
        let source = uplink.cidr;
        let destination = everything(Family::of(uplink.gateway));
        let priority = FIRST_PRIORITY + 2 * u32::from(source.max_prefix_len() - source.prefix_len());
        // What comes in from another address of the range is bound for a backend, not back out.
        let arrival = Some(uplink.interface.clone());
        plan.routing.rules.insert(Rule { arrival, ..Rule::new(priority, source, MAIN_TABLE) });
        // The node's own address may lie in the range, and must still reach its pods and its links.
        let own = inputs.host.addresses().map(|own| own.addr());
        for address in own.filter(|address| source.contains(address)) {
            let rule = Rule { skips_default: true, ..Rule::new(priority, address.into(), MAIN_TABLE) };
            plan.routing.rules.insert(rule);
        }
        plan.routing.rules.insert(Rule::new(priority + 1, source, table));
        // While the interface is gone, nothing may leak out of another.
        plan.routing.routes.insert(Route { destination, table, hop: None });
        if let Ok(interface) = running(&uplink.interface, inputs.host) {
            plan.uplinks.insert(interface);
            let hop = Some(Hop { interface, gateway: Some(uplink.gateway) });
            plan.routing.routes.insert(Route { destination, table, hop });
        }
    }
}

/// Finds the ways to the load-balanced addresses' endpoints, which may be anywhere in the cluster. An interface
/// with only host routes is left out: a hook on each pod's would cost every pod, and take a grace period to attach.
pub(super) fn add_endpoint_interfaces(plan: &mut Plan, Inputs { desired, host, .. }: Inputs) {
    if plan.attracted.is_empty() {
        return;
    }
    let cluster = &desired.node.config.internal_ranges;
    let inwards = host.narrow_routes().filter(|(to, _)| {
        to.prefix_len() < to.max_prefix_len() && cluster.iter().any(|range| overlap(range, to))
    });
    let interfaces = inwards.map(|(_, route)| route.hop.interface).chain(plan.uplinks.iter().copied());
    plan.endpoint_interfaces = interfaces.filter(|&index| host.is_ethernet(index)).collect();
}

/// The next hop towards a backend, with the backend itself as gateway if it is on the link.
pub(super) fn hop_to_backend(
    backend: IpAddr,
    host: &Host,
    uplinks: &BTreeSet<Index>,
) -> Result<Hop, Failure> {
    let Some(hop) = host.hop_to(backend).filter(|hop| !uplinks.contains(&hop.interface)) else {
        return refuse(
            NodeError,
            format!("the node has no pod-network route to the backend {backend}; check the CNI"),
        );
    };
    if !host.is_ethernet(hop.interface) {
        let name = host.name_of(hop.interface);
        return refuse(
            NodeError,
            format!("the backend {backend} is routed through {name}, which is not Ethernet"),
        );
    }
    // Cilium's gateway is the node's own address, which the kernel refuses in an on-link route.
    let is_own = |gateway| host.addresses().any(|own| own.addr() == gateway);
    Ok(Hop { gateway: hop.gateway.filter(|&gateway| !is_own(gateway)).or(Some(backend)), ..hop })
}

/// One address's part of a [`Routing`].
#[derive(Default)]
pub(super) struct AddressRouting {
    pub(super) routes: Vec<Route>,
    pub(super) proxies: Vec<Proxy>,
}

/// Routes an address to its backend, if it has one, and announces it.
pub(super) fn add_address(
    routing: &mut AddressRouting,
    inputs: Inputs,
    role: Role,
    entry: &Entry,
    to_backend: Option<Hop>,
) -> Result<(), Failure> {
    let (address, destination) = (entry.address, entry.allocation().net());
    let announce = if role == Role::Active { entry.announce } else { Announce::None };
    // The kernel answers ARP only for an address that it routes out of another interface.
    let needs_route = announce == Announce::L2 && address.is_ipv4();
    let hop = to_backend.or(needs_route.then_some(Hop { interface: LOOPBACK, gateway: None }));
    if hop.is_some() {
        routing.routes.push(Route { destination, table: HOST_TABLE, hop });
    }
    if let Some(uplink) = uplink_of(address, inputs.uplinks) {
        running(&uplink.interface, inputs.host)?;
    }
    match announce {
        Announce::None => {}
        Announce::Route => {
            routing.routes.push(Route { destination, table: EXPORT_TABLE, hop: to_backend });
        }
        Announce::L2 if entry.allocation().prefix_length().is_some() => {
            return refuse(NodeError, "L2 cannot announce a prefix; have its class announce by Route".into());
        }
        Announce::L2 => {
            let interfaces = l2_interfaces(entry, inputs)?;
            routing.proxies.extend(interfaces.iter().map(|&interface| Proxy { address, interface }));
            if !interfaces.iter().any(|index| inputs.host.links[index].is_running) {
                let names = interfaces.iter().map(|&index| inputs.host.name_of(index)).join(", ");
                return refuse(NodeError, format!("cannot announce {address}: {names} is down"));
            }
        }
    }
    Ok(())
}

fn uplink_of(address: IpAddr, uplinks: &[Uplink]) -> Option<&Uplink> {
    uplinks
        .iter()
        .filter(|uplink| uplink.cidr.contains(&address))
        .max_by_key(|uplink| uplink.cidr.prefix_len())
}

/// The first of these that gives an Ethernet interface: those named, the address's own
/// uplink, those whose link holds it, those with the default route that its replies take.
pub(super) fn l2_interfaces(entry: &Entry, inputs: Inputs) -> Result<BTreeSet<Index>, Failure> {
    let (address, host) = (entry.address, inputs.host);
    let uplink = uplink_of(address, inputs.uplinks);
    let ethernet = |indexes: &mut dyn Iterator<Item = Index>| {
        Some(indexes.filter(|&index| host.is_ethernet(index)).collect::<BTreeSet<_>>())
            .filter(|set| !set.is_empty())
    };
    if !entry.interfaces.is_empty() {
        return match ethernet(&mut entry.interfaces.iter().filter_map(|name| host.index_of(name))) {
            Some(named) => Ok(named),
            None => {
                refuse(NodeError, format!("the node has no Ethernet interface among {:?}", entry.interfaces))
            }
        };
    }
    let defaults_of = |table| {
        let routes = host.default_routes(Family::of(address)).filter(|route| route.table == table);
        ethernet(&mut routes.map(|route| route.hop.interface))
    };
    let found = ethernet(&mut uplink.iter().filter_map(|uplink| host.index_of(&uplink.interface)))
        .or_else(|| ethernet(&mut host.links_holding(address)))
        .or_else(|| host.tables_for(address).find_map(defaults_of));
    let message =
        || format!("no interface has a default route or a subnet for {address}; set the class's interfaces");
    found.map_or_else(|| refuse(NodeError, message()), Ok)
}

fn running(uplink: &str, host: &Host) -> Result<Index, Failure> {
    match host.index_of(uplink) {
        Some(index) if host.links[&index].is_running => Ok(index),
        Some(_) => refuse(NodeError, format!("the uplink {uplink} is down")),
        None => {
            refuse(NodeError, format!("the node has no interface {uplink}, which the chart's uplinks name"))
        }
    }
}
