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
        neighbour::{NeighbourAddress, NeighbourAttribute},
        route::{RouteAttribute, RouteMessage, RouteType},
        rule::{RuleAttribute, RuleFlags},
        tc::TcHandle,
    },
};

pub(crate) use super::messages::{PROTOCOL, address_family};
use super::{
    messages::{change, is_ours, link, narrows_a_rule, our_route, own_address, route_source, routes, rule},
    view::*,
};
use crate::timeout::{KERNEL, within};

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
