//! A snapshot of the node's network, and the questions that planning asks of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter::successors,
    net::IpAddr,
    ops::RangeInclusive,
};

use ipnet::IpNet;
use jiff::Timestamp;
use mooring_api::Family;

pub(crate) const MAIN_TABLE: u32 = 254;
/// Holds the blackhole routes, for a routing daemon to export. No rule leads here.
pub(crate) const BLACKHOLE_TABLE: u32 = 1087;
/// On the nftables datapath, holds a route to each address by its pod's veth, and an unreachable one behind
/// that. The kernel deletes the first with the veth, which is how the rules learn that the pod has gone.
pub(crate) const POD_TABLE: u32 = 1088;
/// Holds our host routes. Kube-OVN and Calico delete from the main table what they did not add.
pub(crate) const HOST_TABLE: u32 = 1089;
/// Holds the routes of `announce: Route`, for a routing daemon to export.
pub(crate) const EXPORT_TABLE: u32 = 1090;

/// The priorities of the rules for the chart's uplinks.
pub(crate) const UPLINK_PRIORITIES: RangeInclusive<u32> = 1090..=1347;

/// A route this wide is a default route, however it is spelled: `0.0.0.0/0`, two halves, or `2000::/3`.
const DEFAULT_PREFIX_LEN: u8 = 3;

/// An interface's index.
pub(crate) type Index = u32;
pub(crate) type Mac = [u8; 6];

/// The near and far ends of the router link: the veth pair by which the node's stack reaches routed addresses.
pub(crate) const ROUTER_LINK: [&str; 2] = ["mooring0", "mooring0-far"];

/// The loopback interface has this index in every network namespace.
pub(crate) const LOOPBACK: Index = 1;

#[derive(Clone, Debug, Default)]
pub(crate) struct Host {
    pub(crate) links: BTreeMap<Index, Link>,
    /// The unicast routes of others, in every table, by destination and with the preferred first.
    pub(crate) routes: BTreeMap<IpNet, Vec<ForeignRoute>>,
    /// Others' routing rules, in order, but for those that need a packet mark or look up local addresses.
    pub(crate) rules: Vec<ForeignRule>,
    /// The sources that others' routing rules, or IPv6 routes, select.
    pub(crate) ruled_sources: Vec<IpNet>,
    pub(crate) forwarding: BTreeSet<Family>,
    /// Whether the kernel was built without nftables for bridges.
    pub(crate) lacks_bridge_rules: bool,
    /// Whether the kernel is too old for the eBPF programs.
    pub(crate) lacks_tcx: bool,
    pub(crate) ours: Routing,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Link {
    pub(crate) name: String,
    /// Only Ethernet interfaces have one.
    pub(crate) mac: Option<Mac>,
    pub(crate) is_up: bool,
    pub(crate) is_running: bool,
    pub(crate) mtu: u32,
    /// Shows a loss of carrier that was over before the link was read.
    pub(crate) carrier_changes: u32,
    pub(crate) is_bridge: bool,
    /// Whether `disable_ipv6` is set, which does no harm to a switch's port.
    pub(crate) has_ipv6_off: bool,
    /// Whether it neither sends nor answers ARP and NDP, as a dummy interface.
    pub(crate) is_noarp: bool,
    /// The bridge or bond that this is a port of.
    pub(crate) controller: Option<Index>,
    pub(crate) addresses: Vec<IpNet>,
    /// The id of the network namespace at the other end of a veth.
    pub(crate) far_namespace: Option<i32>,
}

/// The network namespaces that the node's veths lead to.
#[derive(Default)]
pub(crate) struct Sandboxes {
    pub(crate) by_address: BTreeMap<IpAddr, Vec<Sandbox>>,
    pub(crate) booted_at: Timestamp,
}

#[derive(Clone, Copy)]
pub(crate) struct Sandbox {
    pub(crate) veth: Index,
    /// When it got the oldest of its addresses, which is usually its loopback's.
    pub(crate) made_at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ForeignRoute {
    pub(crate) metric: u32,
    pub(crate) table: u32,
    pub(crate) hop: Hop,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ForeignRule {
    pub(crate) priority: u32,
    pub(crate) source: IpNet,
    pub(crate) table: u32,
    /// Whether it applies to all packets from `source`, and to the table's default routes.
    pub(crate) is_plain: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Hop {
    pub(crate) interface: Index,
    pub(crate) gateway: Option<IpAddr>,
}

/// Our own routes, rules and proxy neighbours.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Routing {
    pub(crate) routes: BTreeSet<Route>,
    pub(crate) rules: BTreeSet<Rule>,
    pub(crate) proxies: BTreeSet<Proxy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Route {
    pub(crate) destination: IpNet,
    pub(crate) table: u32,
    /// `None` makes the destination unreachable, unless another of our routes has a hop for it.
    pub(crate) hop: Option<Hop>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rule {
    pub(crate) priority: u32,
    pub(crate) source: IpNet,
    pub(crate) arrival: Option<String>,
    pub(crate) table: u32,
    /// Whether it passes over the table's default route, as `suppress_prefixlength 0`.
    pub(crate) skips_default: bool,
}

impl Rule {
    pub(crate) fn new(priority: u32, source: IpNet, table: u32) -> Self {
        Self { priority, source, arrival: None, table, skips_default: false }
    }
}

/// An entry that makes the kernel answer ARP or NDP for an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Proxy {
    pub(crate) address: IpAddr,
    pub(crate) interface: Index,
}

/// A netlink event.
pub(crate) enum Change {
    /// One of our routes.
    Added(Route),
    Removed(Route),
    /// One of our rules.
    RuleAdded(Rule),
    /// An interface, or one of its addresses.
    Interface(Index),
    /// Another program's route of the kind that comes and goes with a pod: to one address, or within one link.
    RouteTo(IpAddr),
    /// Any other route, a rule, or events that were lost.
    Other,
}

impl Host {
    pub(crate) fn index_of(&self, name: &str) -> Option<Index> {
        self.links.iter().find(|(_, link)| link.name == name).map(|(&index, _)| index)
    }

    pub(crate) fn name_of(&self, index: Index) -> String {
        self.links.get(&index).map_or_else(|| format!("#{index}"), |link| link.name.clone())
    }

    /// The near and far ends, if both are up.
    pub(crate) fn router_link(&self) -> Option<[Index; 2]> {
        let [near, far] = ROUTER_LINK.map(|name| self.index_of(name).filter(|it| self.links[it].is_up));
        Some([near?, far?])
    }

    /// The addresses of every interface.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = &IpNet> {
        self.links.values().flat_map(|link| &link.addresses)
    }

    /// Whether a real interface has the address. kube-proxy's IPVS mode puts every Service's on a dummy.
    pub(crate) fn has_address(&self, address: IpAddr) -> bool {
        let real = self.links.values().filter(|link| !link.is_noarp);
        real.flat_map(|link| &link.addresses).any(|own| own.addr() == address)
    }

    pub(crate) fn is_ethernet(&self, index: Index) -> bool {
        self.links.get(&index).is_some_and(|link| link.mac.is_some())
    }

    /// Where packets from the backends behind an interface enter the node. With `br_netfilter`,
    /// conntrack sees a packet before its bridge's own hook does, so for a bridge these are its ports.
    pub(crate) fn entrances(&self, index: Index) -> Vec<Index> {
        if !self.links.get(&index).is_some_and(|link| link.is_bridge) {
            return vec![index];
        }
        self.links.iter().filter(|(_, port)| port.controller == Some(index)).map(|(&port, _)| port).collect()
    }

    /// The routes that cover `address` in any table, the narrowest first, each with its prefix length.
    fn routes_over(&self, address: IpAddr) -> impl Iterator<Item = (u8, &ForeignRoute)> {
        // A prefix sorts after all that cover it, so none between it and the destination before it has a route.
        let wider = move |prefix: &IpNet| {
            let (earlier, _) = self.routes.range(..prefix).next_back()?;
            let shared_bits = match (address, earlier.addr()) {
                (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
                (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
                _ => return None,
            };
            Some(IpNet::new(address, earlier.prefix_len().min(shared_bits as u8)).ok()?.trunc())
        };
        successors(Some(IpNet::from(address)), wider).flat_map(|prefix| {
            self.routes.get(&prefix).into_iter().flatten().map(move |route| (prefix.prefix_len(), route))
        })
    }

    /// Whether a packet without a mark can be routed by this table. Cilium's proxy has one where none is.
    fn is_in_use(&self, table: u32) -> bool {
        table == MAIN_TABLE || self.rules.iter().any(|rule| rule.table == table)
    }

    /// Where the main table sends `address`, if by something narrower than a default route.
    pub(crate) fn hop_to(&self, address: IpAddr) -> Option<Hop> {
        let mut routes = self.routes_over(address).filter(|&(len, _)| len > DEFAULT_PREFIX_LEN);
        routes.find(|(_, route)| route.table == MAIN_TABLE).map(|(_, route)| route.hop)
    }

    /// The default routes of a family, in every table that is in use.
    pub(crate) fn default_routes(&self, family: Family) -> impl Iterator<Item = &ForeignRoute> {
        let routes = self.routes_over(outsider(family)).filter(|&(len, _)| len <= DEFAULT_PREFIX_LEN);
        routes.map(|(_, route)| route).filter(|route| self.is_in_use(route.table))
    }

    /// The routes that are narrower than a default route, in every table that is in use.
    pub(crate) fn narrow_routes(&self) -> impl Iterator<Item = (IpNet, &ForeignRoute)> {
        let narrow = self.routes.iter().filter(|(net, _)| net.prefix_len() > DEFAULT_PREFIX_LEN);
        let routes = narrow.flat_map(|(&net, routes)| routes.iter().map(move |route| (net, route)));
        routes.filter(|(_, route)| self.is_in_use(route.table))
    }

    /// The tables that route all that leaves from `source`, in the order in which they are tried.
    pub(crate) fn tables_for(&self, source: IpAddr) -> impl Iterator<Item = u32> {
        let rules = self.rules.iter().filter(move |rule| rule.is_plain && rule.source.contains(&source));
        rules.map(|rule| rule.table).chain([MAIN_TABLE])
    }

    /// The interfaces whose link holds `address`, by a subnet or by a route without a gateway.
    pub(crate) fn links_holding(&self, address: IpAddr) -> impl Iterator<Item = Index> {
        let is_on = move |link: &Link| link.addresses.iter().any(|own| own.contains(&address));
        let in_subnet = self.links.iter().filter(move |(_, link)| is_on(link));
        let on_link = self.routes_over(address).filter(|&(len, route)| {
            len > DEFAULT_PREFIX_LEN && route.hop.gateway.is_none() && self.is_in_use(route.table)
        });
        let indexes = in_subnet.map(|(&index, _)| index).chain(on_link.map(|(_, route)| route.hop.interface));
        indexes.filter(|index| self.links.get(index).is_some_and(|link| link.mac.is_some() && !link.is_noarp))
    }
}

impl Routing {
    /// The addresses that one of the two routes or announces, and the other does not in that way.
    pub(crate) fn differences<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = IpAddr> {
        let routed = self.routes.symmetric_difference(&other.routes).map(|route| route.destination.addr());
        routed.chain(self.proxies.symmetric_difference(&other.proxies).map(|proxy| proxy.address))
    }

    /// The routes to one address, or to the prefix that starts with it, in any table.
    pub(crate) fn routes_to(&self, address: IpAddr) -> impl Iterator<Item = &Route> {
        let first = Route { destination: IpNet::new_assert(address, 1), table: 0, hop: None };
        self.routes.range(first..).take_while(move |route| route.destination.addr() == address)
    }

    /// Where an address's host route leads.
    pub(crate) fn hop_to(&self, address: IpAddr) -> Option<Hop> {
        self.routes_to(address)
            .find(|route| ![BLACKHOLE_TABLE, POD_TABLE, EXPORT_TABLE].contains(&route.table))?
            .hop
    }

    pub(crate) fn proxies_of(&self, address: IpAddr) -> impl Iterator<Item = &Proxy> {
        self.proxies.range(Proxy { address, interface: 0 }..=Proxy { address, interface: Index::MAX })
    }
}

/// Stands for any host on the Internet in questions about routes. Nothing is ever sent to it.
/// It lies in AS112's prefixes, since many routers blackhole those for documentation.
pub(crate) fn outsider(family: Family) -> IpAddr {
    match family {
        Family::IPv4 => [192, 175, 48, 1].into(),
        Family::IPv6 => [0x2620, 0x4f, 0x8000, 0, 0, 0, 0, 1].into(),
    }
}

/// The destination of a default route.
pub(crate) fn everything(family: Family) -> IpNet {
    IpNet::new_assert(family.unspecified(), 0)
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::property_tests::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_route_over_an_address_is_found_in_order(nets in vec((any::<u8>(), 0..=8_u8), 0..24), first: u8) {
            let ip = |first: u8| IpAddr::from(Ipv4Addr::new(first, 0, 0, 0));
            let route = ForeignRoute { metric: 0, table: MAIN_TABLE, hop: Hop { interface: 2, gateway: None } };
            let entry = |&(first, len): &(u8, u8)| (IpNet::new_assert(ip(first), len).trunc(), vec![route]);
            let host = Host { routes: nets.iter().map(entry).collect(), ..Host::default() };
            let covering = host.routes.keys().rev().filter(|net| net.contains(&ip(first))).map(IpNet::prefix_len);
            prop_assert!(host.routes_over(ip(first)).map(|(len, _)| len).eq(covering));
        }
    }
}
