//! Who gets a hostname or a TCP listener that several want. A message never names another tenant.

use mooring_api::{Reason, attachment::GatewayProtocol, hostname::Hostname};

use super::{
    domain,
    place::{self, Place},
};
use crate::{
    decision::{Context, Problem},
    index::{Attachment, Link, Meta, Route, Row},
};

pub(super) struct Contest<'a> {
    pub attachment: &'a Row<Attachment>,
    pub protocol: GatewayProtocol,
    pub hostname: &'a Hostname,
    pub place: &'a Place<'a>,
}

impl Contest<'_> {
    /// The oldest attachment wins, among those whose namespace has been given the thing. It keeps that while its
    /// endpoint is away.
    pub(super) fn check_attachments(&self, cx: &Context) -> Result<(), Problem> {
        let is_entitled = |rival: &Row<Attachment>| match (&rival.spec.gateway, self.protocol) {
            (Some(asked), GatewayProtocol::Tcp) => place::grant(cx, rival, asked).is_ok_and(|(_, theirs)| {
                theirs.gateway.meta.key == self.place.gateway.meta.key && theirs.port == self.place.port
            }),
            _ => domain::check(cx, rival.meta.key.namespace(), self.hostname).is_ok(),
        };
        let mut rivals = cx.index.attachments.linked(&self.link());
        let elder = rivals.find(|it| !it.meta.deleting && it.precedes(self.attachment) && is_entitled(it));
        elder.map_or(Ok(()), |elder| Err(self.lost_to("attachment", &elder.meta)))
    }

    /// Competing attachments find a TCP attachment by its status, so that is written before its route is.
    pub(super) fn check_announced(&self) -> Result<(), Problem> {
        let is_announced = self.protocol != GatewayProtocol::Tcp
            || self.attachment.status.gateway.as_ref().is_some_and(|it| self.place.is(it));
        is_announced
            .then_some(())
            .ok_or_else(|| Problem::new(Reason::WaitingForGateway, "the port is being reserved"))
    }

    /// An older route keeps its hostname on every listener, whoever made it. A losing attachment's goes in a moment.
    pub(super) fn check_routes(&self, cx: &Context, ours: Option<&Meta>) -> Result<(), Problem> {
        let (section, is_tcp) = (self.place.section(), self.protocol == GatewayProtocol::Tcp);
        let is_ahead = |&(meta, route): &(&Meta, &Route)| {
            meta.controller().is_none_or(|owner| owner.uid != self.attachment.meta.uid)
                && ours.is_none_or(|ours| meta.seniority() < ours.seniority())
                && route.is_accepted(|parent| match is_tcp {
                    true => parent.covers(meta, section),
                    false => parent.gateway(meta).as_ref() == Some(section.gateway),
                })
        };
        let link = if is_tcp { Link::Gateway(section.gateway.clone()) } else { self.link() };
        cx.index.routes(&link).find(is_ahead).map_or(Ok(()), |(meta, _)| Err(self.lost_to("route", meta)))
    }

    fn link(&self) -> Link {
        match self.protocol {
            GatewayProtocol::Tcp => Link::Listener(self.place.gateway.meta.key.clone(), self.place.port),
            _ => Link::Hostname(self.hostname.clone()),
        }
    }

    fn lost_to(&self, noun: &str, winner: &Meta) -> Problem {
        let (reason, prize, other) = match self.protocol {
            GatewayProtocol::Tcp => {
                let port = format!("port {} of Gateway {}", self.place.port, self.place.gateway.meta.key);
                (Reason::ListenerInUse, port, "port")
            }
            _ => (Reason::HostnameInUse, self.hostname.to_string(), "hostname"),
        };
        let message = match winner.key.namespace() == self.attachment.meta.key.namespace() {
            true => format!(
                "the older {noun} {} has {prize}; delete that, or use another {other}",
                winner.key.name()
            ),
            false => format!("an older {noun} of another namespace has {prize}; use another {other}"),
        };
        Problem::new(reason, message)
    }
}
