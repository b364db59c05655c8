//! Which listener of which Gateway an attachment's route goes to.
//!
//! The Gateway checks its own rules too. Checking them here names the fix, and keeps an attachment that would
//! not be admitted from winning a listener.

use itertools::Itertools;
use kube::core::{Selector, SelectorExt};
use mooring_api::{
    Reason,
    attachment::{GatewayProtocol, OnGateway, ServingGateway},
    gateway::{FromNamespaces, Listener},
    hostname::Hostname,
    keys::annotation,
};

use super::domain;
use crate::{
    decision::{Context, Problem},
    index::{Attachment, Gateway, Key, Namespace, Row, Section},
};

const HTTPS: u16 = 443;

pub(super) struct Place<'a> {
    pub gateway: &'a Row<Gateway>,
    /// Cozystack makes a hostname's HTTPS listener only once a route asks for it.
    pub listener: Option<&'a Listener>,
    pub port: u16,
}

impl Place<'_> {
    pub(super) fn section(&self) -> Section<'_> {
        Section {
            gateway: &self.gateway.meta.key,
            listener: self.listener.map(|it| &*it.name),
            port: self.port,
        }
    }

    pub(super) fn is(&self, recorded: &ServingGateway) -> bool {
        Key::new(&recorded.namespace, &recorded.name) == self.gateway.meta.key && recorded.port == self.port
    }

    pub(super) fn is_plain_http(&self) -> bool {
        self.listener.is_some_and(|it| it.protocol == "HTTP")
    }
}

/// The attachment's hostname and place, if its namespace has been given both.
pub(super) fn grant<'a>(
    cx: &Context<'a>,
    attachment: &Row<Attachment>,
    asked: &OnGateway,
) -> Result<(Hostname, Place<'a>), Problem> {
    let name = attachment.meta.key.namespace();
    let hostname = asked
        .hostname
        .parse::<Hostname>()
        .map_err(|it| Problem::new(Reason::HostnameNotAllowed, it.to_string()))?;
    domain::check(cx, name, &hostname)?;
    let namespace = cx.index.namespaces.named(name);
    let gateway = gateway(cx, &attachment.meta.key, asked, namespace.and_then(|it| it.default_gateway()))?;
    let wish = Wish { asked, hostname: &hostname, gateway, namespace };
    let place = match asked.protocol {
        GatewayProtocol::Tcp => wish.port(attachment),
        _ => wish.name(),
    }?;
    Ok((hostname, place))
}

fn gateway<'a>(
    cx: &Context<'a>,
    attachment: &Key,
    asked: &OnGateway,
    default: Option<&Key>,
) -> Result<&'a Row<Gateway>, Problem> {
    let not_found = |message| Problem::new(Reason::GatewayNotFound, message);
    let key = match &asked.gateway_ref {
        None => default.cloned().ok_or_else(|| {
            not_found(format!(
                "this namespace has no default Gateway; set gateway.gatewayRef, or have an admin name one in the \
                 Namespace's annotation {}",
                annotation::GATEWAY
            ))
        })?,
        Some(named) => {
            let name = named.name.trim().to_lowercase();
            let usual = default.filter(|it| it.name() == name).unwrap_or(attachment).namespace();
            Key::new(&named.namespace.as_deref().unwrap_or(usual).trim().to_lowercase(), &name)
        }
    };
    let message = || {
        format!("there is no Gateway {:?}; check gateway.gatewayRef, or ask an admin for it", key.to_string())
    };
    cx.index.gateways.get(&key).ok_or_else(|| not_found(message()))
}

struct Wish<'a, 'b> {
    asked: &'b OnGateway,
    hostname: &'b Hostname,
    gateway: &'a Row<Gateway>,
    namespace: Option<&'a Row<Namespace>>,
}

impl<'a> Wish<'a, '_> {
    /// A TCP listener. An attachment that names no port stays on the one that it has had.
    fn port(&self, attachment: &Attachment) -> Result<Place<'a>, Problem> {
        let had = attachment
            .status
            .gateway
            .as_ref()
            .filter(|it| Key::new(&it.namespace, &it.name) == self.gateway.meta.key);
        let wanted = self.asked.port.or(had.map(|it| it.port));
        let listeners = self.gateway.listeners.iter().filter(|it| wanted.is_none_or(|port| port == it.port));
        match listeners.filter(|it| it.protocol == "TCP" && self.admits(it)).collect_vec()[..] {
            [only] => Ok(self.at(only)),
            [] => Err(self.none("TCP listener", wanted)),
            ref several => {
                let message = format!(
                    "Gateway {} offers this namespace the TCP ports {}; make the attachment again with one as gateway.port",
                    self.gateway.meta.key,
                    several.iter().map(|it| it.port).join(", ")
                );
                Err(Problem::new(Reason::NoMatchingListener, message))
            }
        }
    }

    /// A listener for the hostname. On each port only the most specific one gets its traffic.
    fn name(&self) -> Result<Place<'a>, Problem> {
        let Self { asked, gateway, hostname, .. } = *self;
        let covering = gateway.listeners.iter().filter(|it| {
            ["HTTP", "HTTPS", "TLS"].contains(&&*it.protocol)
                && asked.port.is_none_or(|port| port == it.port)
                && it.hostname.as_ref().is_none_or(|pattern| hostname.matches(pattern))
        });
        let precision =
            |it: &Listener| it.hostname.as_ref().map(|pattern| (!pattern.starts_with('*'), pattern.len()));
        let by_port = covering.into_grouping_map_by(|it| it.port).max_by_key(|_, it| precision(it));

        let is_cozystacks =
            self.namespace.is_some_and(|it| it.cozystacks_gateway.as_ref() == Some(&gateway.meta.key));
        // A site must not fall back to plain text because its HTTPS listener is missing or closed.
        let needs_tls = asked.port.is_none()
            && (is_cozystacks || gateway.listeners.iter().any(|it| it.protocol == "HTTPS"));
        let (protocols, title): (&[_], _) = match asked.protocol {
            GatewayProtocol::Http if needs_tls => (&["HTTPS"], "HTTPS listener"),
            GatewayProtocol::Http => (&["HTTPS", "HTTP"], "HTTP or HTTPS listener"),
            _ => (&["TLS"], "TLS listener in Passthrough mode"),
        };
        let fits = |it: &&Listener| {
            protocols.contains(&&*it.protocol)
                && (it.protocol == "TLS") == (it.tls.mode.as_deref() == Some("Passthrough"))
                && self.admits(it)
        };
        let is_yet_to_come = is_cozystacks
            && asked.protocol == GatewayProtocol::Http
            && asked.port.is_none_or(|port| port == HTTPS)
            && !by_port.contains_key(&HTTPS);
        match by_port.into_values().filter(fits).min_by_key(|it| (it.port != HTTPS, it.port)) {
            Some(listener) => Ok(self.at(listener)),
            None if is_yet_to_come => Ok(Place { gateway, listener: None, port: HTTPS }),
            None => Err(self.none(&format!("{title} for {hostname}"), asked.port)),
        }
    }

    fn admits(&self, listener: &Listener) -> bool {
        let (allowed, kind) = (&listener.allowed_routes, self.asked.protocol.route_kind());
        let admits_namespace = self.namespace.is_some_and(|namespace| match allowed.namespaces.from {
            FromNamespaces::All => true,
            FromNamespaces::Same => namespace.meta.key.name() == self.gateway.meta.key.namespace(),
            FromNamespaces::Selector => {
                let selector = allowed.namespaces.selector.clone().and_then(|it| Selector::try_from(it).ok());
                selector.is_some_and(|selector| selector.matches(&namespace.labels))
            }
            FromNamespaces::None => false,
        });
        admits_namespace && (allowed.kinds.is_empty() || allowed.kinds.iter().any(|it| it.kind == kind))
    }

    fn at(&self, listener: &'a Listener) -> Place<'a> {
        Place { gateway: self.gateway, listener: Some(listener), port: listener.port }
    }

    fn none(&self, listener: &str, port: Option<u16>) -> Problem {
        let message = format!(
            "Gateway {} has no {listener}{} that admits this namespace's {}s; its admin must add one or widen its \
             allowedRoutes, or choose another port or Gateway",
            self.gateway.meta.key,
            port.map(|port| format!(" on port {port}")).unwrap_or_default(),
            self.asked.protocol.route_kind()
        );
        Problem::new(Reason::NoMatchingListener, message)
    }
}
