//! What makes the kernel route one flow of a source otherwise than another.

use anyhow::{Context, Result};
use futures::{Stream, StreamExt, TryStreamExt, future};
use ipnet::IpNet;
use rtnetlink::{
    IpVersion, MulticastGroup,
    packet_core::NetlinkPayload,
    packet_route::{
        RouteNetlinkMessage,
        route::{RouteAttribute, RouteMessage, RouteType},
        rule::{RuleAttribute, RuleMessage},
    },
};

use super::{
    Netlink,
    messages::{family, ip},
    view::everything,
};
use crate::timeout::{KERNEL, within};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Selector {
    /// These destinations have a route, a rule or a next hop of their own.
    Destination(IpNet),
    /// Flows are told apart in some other way, as by their ports, or changes were missed.
    Other,
}

impl Netlink {
    pub(crate) async fn selectors(&self, mut found: impl FnMut(Selector)) -> Result<()> {
        // A socket serves one listing at a time.
        let list = async {
            for version in [IpVersion::V4, IpVersion::V6] {
                let mut rules = self.0.rule().get(version).execute();
                while let Some(rule) = rules.try_next().await? {
                    of_rule(&rule).into_iter().for_each(&mut found);
                }
            }
            let mut routes = self.0.route().get(RouteMessage::default()).execute();
            while let Some(route) = routes.try_next().await? {
                of_route(&route).into_iter().for_each(&mut found);
            }
            anyhow::Ok(())
        };
        within(KERNEL, list).await.context("cannot list routes and rules")
    }

    /// Each with `true` if it was added, and `false` if it has gone.
    pub(crate) fn selector_changes() -> Result<impl Stream<Item = (Selector, bool)>> {
        use {MulticastGroup::*, RouteNetlinkMessage::*};
        let (connection, _, messages) =
            rtnetlink::new_multicast_connection(&[Ipv4Route, Ipv6Route, Ipv4Rule, Ipv6Rule])?;
        tokio::spawn(connection);
        Ok(messages.filter_map(|(message, _)| {
            future::ready(match message.payload {
                NetlinkPayload::InnerMessage(NewRoute(route)) => of_route(&route).zip(Some(true)),
                NetlinkPayload::InnerMessage(DelRoute(route)) => of_route(&route).zip(Some(false)),
                NetlinkPayload::InnerMessage(NewRule(rule)) => of_rule(&rule).zip(Some(true)),
                NetlinkPayload::InnerMessage(DelRule(rule)) => of_rule(&rule).zip(Some(false)),
                _ => Some((Selector::Other, true)),
            })
        }))
    }
}

fn of_route(route: &RouteMessage) -> Option<Selector> {
    use RouteAttribute::{Destination, Gateway, MultiPath, NhId, Via};
    let has = |is_wanted: fn(&RouteAttribute) -> bool| route.attributes.iter().any(is_wanted);
    let (everything, len) =
        (everything(family(route.header.address_family)?), route.header.destination_prefix_length);
    let destination =
        route.attributes.iter().find_map(|it| if let Destination(to) = it { ip(to) } else { None });
    if let Some(destination) = destination.filter(|_| len > 0) {
        return Some(
            IpNet::new(destination, len)
                .map_or(Selector::Other, |range| Selector::Destination(range.trunc())),
        );
    }
    // Only a route that forwards is cached. A next-hop object can become a group with no change to its route.
    let has_one_gateway =
        has(|it| matches!(it, Gateway(_) | Via(_))) && !has(|it| matches!(it, MultiPath(_) | NhId(_)));
    let is_same_for_all =
        route.header.tos == 0 && (route.header.kind != RouteType::Unicast || has_one_gateway);
    (!is_same_for_all).then_some(Selector::Destination(everything))
}

fn of_rule(rule: &RuleMessage) -> Option<Selector> {
    use RuleAttribute::*;
    let is_by_source = |it: &RuleAttribute| {
        matches!(
            it,
            Priority(_)
                | Table(_)
                | Protocol(_)
                | Goto(_)
                | SuppressPrefixLen(_)
                | Source(_)
                | Iifname(_)
                | FwMark(_)
                | FwMask(_)
                | L3MDev(_)
        )
    };
    let mut others = rule.attributes.iter().filter(|it| !is_by_source(it));
    match (others.next(), others.next()) {
        _ if rule.header.tos != 0 => Some(Selector::Other),
        (None, _) => None,
        (Some(Destination(to)), None) => Some(
            IpNet::new(*to, rule.header.dst_len)
                .map_or(Selector::Other, |it| Selector::Destination(it.trunc())),
        ),
        _ => Some(Selector::Other),
    }
}
