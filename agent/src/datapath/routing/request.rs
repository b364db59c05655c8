//! Changes to routes, rules and proxy neighbours, as rtnetlink messages.

use std::net::IpAddr;

use anyhow::{Error, Result};
use rtnetlink::{
    RouteMessageBuilder,
    packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE, NetlinkMessage},
    packet_route::{
        RouteNetlinkMessage,
        neighbour::{NeighbourAttribute, NeighbourFlags, NeighbourMessage},
        route::{RouteMessage, RouteProtocol, RouteScope, RouteType},
        rule::{RuleAction, RuleAttribute, RuleMessage},
    },
    sys::{Socket, protocols::NETLINK_ROUTE},
};
use tokio::task::spawn_blocking;

use crate::{
    datapath::netlink,
    host::{
        BLACKHOLE_TABLE, Proxy, Route, Rule,
        netlink::{PROTOCOL, address_family},
    },
    timeout::{KERNEL, within},
};

/// Ahead of any route to the same address that a routing daemon has learned.
const METRIC: u32 = 1;
const UNREACHABLE_METRIC: u32 = 2;
/// The refusals of a whole batch must fit the socket's buffer.
const BATCH_LEN: usize = 64;

#[derive(derive_more::Display)]
pub(super) enum Request {
    #[display("add the route to {}", _0.destination)]
    AddRoute(Route),
    #[display("remove the route to {}", _0.destination)]
    RemoveRoute(Route),
    #[display("add the routing rule for {}", _0.source)]
    AddRule(Rule),
    #[display("remove the routing rule for {}", _0.source)]
    RemoveRule(Rule),
    #[display("answer for {}", _0.address)]
    AddProxy(Proxy),
    #[display("stop answering for {}", _0.address)]
    RemoveProxy(Proxy),
}

/// Makes all the requests, in order, and returns the failures.
pub(super) async fn make(requests: Vec<Request>) -> Vec<Error> {
    if requests.is_empty() {
        return Vec::new();
    }
    let sent = within(KERNEL, spawn_blocking(move || send(&requests))).await.flatten();
    sent.unwrap_or_else(|error| vec![error.context("cannot change routes")])
}

fn send(requests: &[Request]) -> Result<Vec<Error>> {
    let (socket, mut failures) = (Socket::new(NETLINK_ROUTE)?, Vec::new());
    for batch in requests.chunks(BATCH_LEN) {
        let mut fail = |place: u32, error: Error| {
            failures.push(error.context(format!("cannot {}", batch[place as usize])));
        };
        let mut messages = Vec::new();
        for (request, place) in batch.iter().zip(0..) {
            match request.encode(place) {
                Ok(message) => messages.extend(message),
                Err(error) => fail(place, error),
            }
        }
        if !messages.is_empty() {
            for (place, error) in netlink::send_batch(&socket, &messages)? {
                fail(place, error.into());
            }
        }
    }
    Ok(failures)
}

impl Request {
    fn encode(&self, sequence_number: u32) -> Result<Vec<u8>> {
        use RouteNetlinkMessage::*;
        use RouteProtocol::Kernel;
        let (message, flags) = match self {
            Self::AddRoute(route) => (NewRoute(route_message(route)?), NLM_F_CREATE | NLM_F_REPLACE),
            Self::RemoveRoute(route) => (DelRoute(route_message(route)?), 0),
            Self::AddRule(rule) => (NewRule(rule_message(rule, Some(Kernel))), NLM_F_CREATE | NLM_F_EXCL),
            Self::RemoveRule(rule) => (DelRule(rule_message(rule, None)), 0),
            Self::AddProxy(proxy) => (NewNeighbour(proxy_message(proxy)), NLM_F_CREATE | NLM_F_REPLACE),
            Self::RemoveProxy(proxy) => (DelNeighbour(proxy_message(proxy)), 0),
        };
        let mut message = NetlinkMessage::from(message);
        message.header.sequence_number = sequence_number;
        Ok(netlink::encode(message, flags))
    }
}

fn route_message(route: &Route) -> Result<RouteMessage> {
    let builder = RouteMessageBuilder::<IpAddr>::new()
        .destination_prefix(route.destination.addr(), route.destination.prefix_len())?
        .table_id(route.table)
        .protocol(PROTOCOL);
    let Some(hop) = route.hop else {
        let kind = if route.table == BLACKHOLE_TABLE { RouteType::BlackHole } else { RouteType::Unreachable };
        return Ok(builder.kind(kind).priority(UNREACHABLE_METRIC).build());
    };
    let builder = builder.output_interface(hop.interface).priority(METRIC);
    Ok(match hop.gateway {
        // On-link, because the interface need not have an address in the gateway's subnet.
        Some(gateway) => builder.gateway(gateway)?.onlink().build(),
        None => builder.scope(RouteScope::Link).build(),
    })
}

fn rule_message(rule: &Rule, protocol: Option<RouteProtocol>) -> RuleMessage {
    let mut message = RuleMessage::default();
    message.header.family = address_family(rule.source.addr());
    message.header.src_len = rule.source.prefix_len();
    message.header.action = RuleAction::ToTable;
    message.attributes = vec![
        RuleAttribute::Priority(rule.priority),
        RuleAttribute::Source(rule.source.addr()),
        RuleAttribute::Table(rule.table),
    ];
    message.attributes.extend(protocol.map(RuleAttribute::Protocol));
    message.attributes.extend(rule.arrival.clone().map(RuleAttribute::Iifname));
    message.attributes.extend(rule.skips_default.then_some(RuleAttribute::SuppressPrefixLen(0)));
    message
}

fn proxy_message(proxy: &Proxy) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    message.header.family = address_family(proxy.address);
    message.header.ifindex = proxy.interface;
    message.header.flags = NeighbourFlags::Proxy;
    message.attributes =
        vec![NeighbourAttribute::Destination(proxy.address.into()), NeighbourAttribute::Protocol(PROTOCOL)];
    message
}
