//! Reads rtnetlink's messages as the types of a [`Host`].

use std::net::IpAddr;

use ipnet::IpNet;
use mooring_api::Family;
use rtnetlink::packet_route::{
    AddressFamily, RouteNetlinkMessage,
    address::{AddressAttribute, AddressMessage},
    link::{
        AfSpecInet6, AfSpecUnspec, InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage,
    },
    route::{RouteAddress, RouteAttribute, RouteMessage, RouteProtocol, RouteType, RouteVia},
    rule::{RuleAttribute, RuleMessage},
};

use super::view::*;

/// Marks our routes and proxy neighbours.
pub(crate) const PROTOCOL: RouteProtocol = RouteProtocol::Other(109);

pub(super) fn change(message: &RouteNetlinkMessage) -> Change {
    use RouteNetlinkMessage::*;
    let foreign = |route| match routes(route) {
        Some((to, _)) if to.prefix_len() == to.max_prefix_len() => Change::RouteTo(to.addr()),
        Some((IpNet::V6(to), _)) if to.addr().is_unicast_link_local() || to.addr().is_multicast() => {
            Change::RouteTo(to.addr().into())
        }
        _ => Change::Other,
    };
    match message {
        NewLink(link) | DelLink(link) => Change::Interface(link.header.index),
        NewAddress(address) | DelAddress(address) => Change::Interface(address.header.index),
        NewRoute(route) => our_route(route).map_or_else(|| foreign(route), Change::Added),
        DelRoute(route) => our_route(route).map_or_else(|| foreign(route), Change::Removed),
        NewRule(new) => rule(new).filter(|it| is_ours(it, new)).map_or(Change::Other, Change::RuleAdded),
        _ => Change::Other,
    }
}

pub(super) fn rule(message: &RuleMessage) -> Option<Rule> {
    let mut rule = Rule::new(0, everything(family(message.header.family)?), 0);
    for attribute in &message.attributes {
        match attribute {
            RuleAttribute::Priority(priority) => rule.priority = *priority,
            RuleAttribute::Source(source) => {
                rule.source = IpNet::new(*source, message.header.src_len).ok()?
            }
            RuleAttribute::Iifname(name) => rule.arrival = Some(name.clone()),
            RuleAttribute::Table(table) => rule.table = *table,
            RuleAttribute::SuppressPrefixLen(len) => rule.skips_default = *len != u32::MAX,
            _ => {}
        }
    }
    Some(rule)
}

/// systemd-networkd deletes every rule that it did not add, unless it is marked as the kernel's. So ours are
/// marked so, and known by their table or priority.
pub(super) fn is_ours(rule: &Rule, message: &RuleMessage) -> bool {
    let is_marked = |protocol| message.attributes.contains(&RuleAttribute::Protocol(protocol));
    let is_in_our_place =
        [POD_TABLE, HOST_TABLE].contains(&rule.table) || UPLINK_PRIORITIES.contains(&rule.priority);
    is_in_our_place && (is_marked(RouteProtocol::Kernel) || is_marked(PROTOCOL))
}

pub(super) fn narrows_a_rule(attribute: &RuleAttribute) -> bool {
    use RuleAttribute::*;
    // The kernel lists an unset `suppress_prefixlength` as all ones.
    !matches!(attribute, Priority(_) | Source(_) | Table(_) | Protocol(_) | SuppressPrefixLen(u32::MAX))
}

/// The sources that an IPv6 route is limited to, as in `default from 2001:db8::/48`.
pub(super) fn route_source(message: &RouteMessage) -> Option<IpNet> {
    message.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Source(source) => IpNet::new(ip(source)?, message.header.source_prefix_length).ok(),
        _ => None,
    })
}

/// On a point-to-point link, `Local` comes last and is ours, and `Address` is the other end's.
pub(super) fn own_address(message: &AddressMessage) -> Option<IpAddr> {
    message.attributes.iter().rev().find_map(|attribute| match attribute {
        AddressAttribute::Local(address) | AddressAttribute::Address(address) => Some(*address),
        _ => None,
    })
}

pub(super) fn link(message: LinkMessage) -> Link {
    let is_ethernet = message.header.link_layer_type == LinkLayerType::Ether;
    let is_running = message.header.flags.contains(LinkFlags::Running);
    let is_noarp = message.header.flags.contains(LinkFlags::Noarp);
    let mut link =
        Link { is_up: message.header.flags.contains(LinkFlags::Up), is_running, is_noarp, ..Link::default() };
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::Address(mac) if is_ethernet => link.mac = mac.try_into().ok(),
            LinkAttribute::Mtu(mtu) => link.mtu = mtu,
            LinkAttribute::CarrierChanges(count) => link.carrier_changes = count,
            LinkAttribute::LinkNetNsId(id) => link.far_namespace = Some(id),
            LinkAttribute::Controller(index) => link.controller = Some(index),
            LinkAttribute::AfSpecUnspec(families) => link.has_ipv6_off = families.iter().any(disables_ipv6),
            LinkAttribute::LinkInfo(info) => {
                link.is_bridge = info.contains(&LinkInfo::Kind(InfoKind::Bridge))
            }
            _ => {}
        }
    }
    link
}

fn disables_ipv6(family: &AfSpecUnspec) -> bool {
    let is_off =
        |it: &AfSpecInet6| matches!(it, AfSpecInet6::DevConf(settings) if settings.disable_ipv6 != 0);
    matches!(family, AfSpecUnspec::Inet6(attributes) if attributes.iter().any(is_off))
}

pub(super) fn our_route(message: &RouteMessage) -> Option<Route> {
    let (destination, routes) = (message.header.protocol == PROTOCOL).then(|| routes(message))??;
    let ForeignRoute { table, hop, .. } = *routes.first()?;
    Some(Route { destination, table, hop: (message.header.kind == RouteType::Unicast).then_some(hop) })
}

/// The destination of an IP route, and one route for each of its next hops.
pub(super) fn routes(message: &RouteMessage) -> Option<(IpNet, Vec<ForeignRoute>)> {
    let mut destination = everything(family(message.header.address_family)?);
    let (mut metric, mut table) = (0, message.header.table.into());
    let mut hops = vec![Hop { interface: 0, gateway: gateway(&message.attributes) }];
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(address) => {
                destination = IpNet::new(ip(address)?, message.header.destination_prefix_length).ok()?;
            }
            RouteAttribute::Priority(priority) => metric = *priority,
            RouteAttribute::Table(id) => table = *id,
            RouteAttribute::Oif(index) => hops.iter_mut().for_each(|hop| hop.interface = *index),
            RouteAttribute::MultiPath(paths) => {
                let hop = |interface, attributes| Hop { interface, gateway: gateway(attributes) };
                hops = paths.iter().map(|path| hop(path.interface_index, &path.attributes)).collect();
            }
            _ => {}
        }
    }
    Some((destination, hops.into_iter().map(|hop| ForeignRoute { metric, table, hop }).collect()))
}

fn gateway(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(address) => ip(address),
        RouteAttribute::Via(RouteVia::Inet6(v6)) => Some((*v6).into()),
        _ => None,
    })
}

pub(super) fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(v4) => Some((*v4).into()),
        RouteAddress::Inet6(v6) => Some((*v6).into()),
        _ => None,
    }
}

pub(super) fn family(family: AddressFamily) -> Option<Family> {
    match family {
        AddressFamily::Inet => Some(Family::IPv4),
        AddressFamily::Inet6 => Some(Family::IPv6),
        _ => None,
    }
}

pub(crate) fn address_family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}
