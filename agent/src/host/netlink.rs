//! Reads the node's network over rtnetlink.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Context, Result};
use futures::{Stream, StreamExt, TryStreamExt};
use ipnet::IpNet;
use mooring_api::Family;
use rtnetlink::{
    Handle, IpVersion, MulticastGroup,
    packet_core::NetlinkPayload,
    packet_route::{
        AddressFamily, RouteNetlinkMessage,
        address::{AddressAttribute, AddressMessage},
        link::{
            AfSpecInet6, AfSpecUnspec, InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType,
            LinkMessage,
        },
        neighbour::{NeighbourAddress, NeighbourAttribute},
        route::{RouteAddress, RouteAttribute, RouteMessage, RouteProtocol, RouteType, RouteVia},
        rule::{RuleAttribute, RuleFlags, RuleMessage},
        tc::TcHandle,
    },
};

use super::view::*;
use crate::timeout::{KERNEL, within};

/// Marks our routes and proxy neighbours.
pub(crate) const PROTOCOL: RouteProtocol = RouteProtocol::Other(109);

const LOCAL_TABLE: u32 = 255;

pub(crate) struct Netlink(pub(crate) Handle);

/// What the kernel would do with a packet.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Lookup {
    Forwarded(Index),
    Local,
    Refused(String),
}

impl Netlink {
    pub(crate) fn open() -> Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection().context("cannot open a netlink socket")?;
        tokio::spawn(connection);
        Ok(Self(handle))
    }

    /// Yields whenever an interface, address, route or rule changes.
    pub(crate) fn changes() -> Result<impl Stream<Item = Change>> {
        use MulticastGroup::*;
        let groups = [Link, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route, Ipv4Rule, Ipv6Rule];
        let (connection, _, messages) = rtnetlink::new_multicast_connection(&groups)?;
        tokio::spawn(connection);
        Ok(messages.map(|(message, _)| match message.payload {
            NetlinkPayload::InnerMessage(message) => change(&message),
            _ => Change::Other,
        }))
    }

    /// Everything in a [`Host`] that rtnetlink can tell.
    pub(crate) async fn read(&self) -> Result<Host> {
        let mut host = Host::default();
        within(KERNEL, self.read_links(&mut host)).await.context("cannot list interfaces")?;
        for version in [IpVersion::V4, IpVersion::V6] {
            within(KERNEL, self.read_rules(&mut host, version)).await.context("cannot list routing rules")?;
        }
        within(KERNEL, self.read_routes(&mut host)).await.context("cannot list routes")?;
        within(KERNEL, self.read_proxies(&mut host)).await.context("cannot list proxy neighbours")?;
        Ok(host)
    }

    async fn read_links(&self, host: &mut Host) -> Result<()> {
        let links = self.0.link().get().execute();
        host.links = links.map_ok(|message| (message.header.index, link(message))).try_collect().await?;
        let mut addresses = self.0.address().get().execute();
        while let Some(message) = addresses.try_next().await? {
            let own = own_address(&message);
            if let (Some(link), Some(own)) = (host.links.get_mut(&message.header.index), own) {
                link.addresses.push(IpNet::new(own, message.header.prefix_len)?);
            }
        }
        Ok(())
    }

    async fn read_routes(&self, host: &mut Host) -> Result<()> {
        let mut messages = self.0.route().get(RouteMessage::default()).execute();
        while let Some(message) = messages.try_next().await? {
            if let Some(route) = our_route(&message) {
                host.ours.routes.insert(route);
            } else if let Some((destination, routes)) = routes(&message)
                && message.header.kind == RouteType::Unicast
            {
                host.routes.entry(destination).or_default().extend(routes);
                host.ruled_sources.extend(route_source(&message));
            }
        }
        host.routes.values_mut().for_each(|routes| routes.sort());
        Ok(())
    }

    async fn read_rules(&self, host: &mut Host, version: IpVersion) -> Result<()> {
        let mut messages = self.0.rule().get(version).execute();
        while let Some(message) = messages.try_next().await? {
            let Some(rule) = rule(&message) else { continue };
            if is_ours(&rule, &message) {
                host.ours.rules.insert(rule);
                continue;
            }
            let is_inverted = message.header.flags.contains(RuleFlags::Invert);
            let source = if is_inverted { everything(Family::of(rule.source.addr())) } else { rule.source };
            host.ruled_sources.extend((message.header.src_len > 0).then_some(source));
            let has_mark = message.attributes.iter().any(|it| matches!(it, RuleAttribute::FwMark(1..)));
            let is_for_vrfs = message.attributes.contains(&RuleAttribute::L3MDev(true));
            if (is_inverted || !has_mark) && !is_for_vrfs && rule.table != LOCAL_TABLE {
                let is_plain = !is_inverted && !message.attributes.iter().any(narrows_a_rule);
                host.rules.push(ForeignRule { priority: rule.priority, source, table: rule.table, is_plain });
            }
        }
        Ok(())
    }

    /// The interfaces that have an `ingress` or `clsact` qdisc, and so may have tc filters.
    pub(crate) async fn with_ingress_qdisc(&self) -> Result<BTreeSet<Index>> {
        let qdiscs: Vec<_> = within(KERNEL, self.0.qdisc().get().execute().try_collect())
            .await
            .context("cannot list qdiscs")?;
        let ingress = qdiscs.iter().filter(|qdisc| qdisc.header.parent == TcHandle::INGRESS);
        Ok(ingress.map(|qdisc| qdisc.header.index.cast_unsigned()).collect())
    }

    async fn read_proxies(&self, host: &mut Host) -> Result<()> {
        let mut messages = self.0.neighbours().get().proxies().execute();
        while let Some(message) = messages.try_next().await? {
            let address = message.attributes.iter().find_map(|attribute| match attribute {
                NeighbourAttribute::Destination(NeighbourAddress::Inet(v4)) => Some(IpAddr::from(*v4)),
                NeighbourAttribute::Destination(NeighbourAddress::Inet6(v6)) => Some(IpAddr::from(*v6)),
                _ => None,
            });
            if let Some(address) =
                address.filter(|_| message.attributes.contains(&NeighbourAttribute::Protocol(PROTOCOL)))
            {
                host.ours.proxies.insert(Proxy { address, interface: message.header.ifindex });
            }
        }
        Ok(())
    }

    /// Asks the kernel's rules and routes about a packet that comes in by `arrival`. Nothing is sent.
    pub(crate) async fn look_up(&self, source: IpAddr, destination: IpAddr, arrival: Index) -> Lookup {
        let bits = IpNet::from(source).prefix_len();
        let mut question = RouteMessage::default();
        question.header.address_family = address_family(source);
        (question.header.source_prefix_length, question.header.destination_prefix_length) = (bits, bits);
        question.attributes = vec![
            RouteAttribute::Source(source.into()),
            RouteAttribute::Destination(destination.into()),
            RouteAttribute::Iif(arrival),
        ];
        let answer = match within(KERNEL, self.0.route().get(question).execute().try_next()).await {
            Ok(answer) => answer.unwrap_or_default(),
            Err(error) => {
                return Lookup::Refused(match error.downcast_ref() {
                    Some(rtnetlink::Error::NetlinkError(refusal)) => refusal.to_io().to_string(),
                    _ => error.to_string(),
                });
            }
        };
        match (answer.header.kind, routes(&answer).and_then(|(_, routes)| routes.first().copied())) {
            (RouteType::Unicast, Some(route)) => Lookup::Forwarded(route.hop.interface),
            (RouteType::Local, _) => Lookup::Local,
            (kind, _) => Lookup::Refused(format!("its route is of type {kind:?}")),
        }
    }
}

fn change(message: &RouteNetlinkMessage) -> Change {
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

fn rule(message: &RuleMessage) -> Option<Rule> {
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
fn is_ours(rule: &Rule, message: &RuleMessage) -> bool {
    let is_marked = |protocol| message.attributes.contains(&RuleAttribute::Protocol(protocol));
    let is_in_our_place =
        [POD_TABLE, HOST_TABLE].contains(&rule.table) || UPLINK_PRIORITIES.contains(&rule.priority);
    is_in_our_place && (is_marked(RouteProtocol::Kernel) || is_marked(PROTOCOL))
}

fn narrows_a_rule(attribute: &RuleAttribute) -> bool {
    use RuleAttribute::*;
    // The kernel lists an unset `suppress_prefixlength` as all ones.
    !matches!(attribute, Priority(_) | Source(_) | Table(_) | Protocol(_) | SuppressPrefixLen(u32::MAX))
}

/// The sources that an IPv6 route is limited to, as in `default from 2001:db8::/48`.
fn route_source(message: &RouteMessage) -> Option<IpNet> {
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

fn link(message: LinkMessage) -> Link {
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

fn our_route(message: &RouteMessage) -> Option<Route> {
    let (destination, routes) = (message.header.protocol == PROTOCOL).then(|| routes(message))??;
    let ForeignRoute { table, hop, .. } = *routes.first()?;
    Some(Route { destination, table, hop: (message.header.kind == RouteType::Unicast).then_some(hop) })
}

/// The destination of an IP route, and one route for each of its next hops.
fn routes(message: &RouteMessage) -> Option<(IpNet, Vec<ForeignRoute>)> {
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
