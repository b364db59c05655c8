//! What an attachment says of its route and its Gateway.

use kube::Resource;
use mooring_api::{
    Reason,
    attachment::{EndpointAttachmentStatus, GatewayProtocol, PROGRAMMED, ServingGateway},
    condition::{self, Verdict},
    hostname::Hostname,
};

use super::place::Place;
use crate::{
    decision::{Problem, verdict},
    index::{RouteRecord, Row},
};

/// What the Gateway has made of the route as it is now.
pub(super) fn acceptance<T: RouteRecord>(route: &Row<T>, place: &Place) -> Result<String, Problem> {
    let (gateway, title) =
        (&place.gateway.meta.key, format!("{} {}", T::Object::kind(&()), route.meta.key.name()));
    let current = || {
        let answers = route.answers(&route.meta, place.section());
        answers.filter(|it| it.observed_generation.is_none_or(|seen| Some(seen) == route.meta.generation))
    };
    let refusal =
        current().find(|it| ["Accepted", "ResolvedRefs"].contains(&&*it.type_) && it.status == "False");
    if let Some(said) = refusal {
        let message = format!(
            "Gateway {gateway} refuses {title} with {:?}: {:?}; show that to its admin",
            said.reason, said.message
        );
        return Err(Problem::new(Reason::RouteNotAccepted, message));
    }
    if current().any(|it| it.type_ == "Accepted" && it.status == "True") {
        return Ok(format!("Gateway {gateway} has accepted {title}"));
    }
    let message = format!(
        "Gateway {gateway} has not answered {title} yet; if that lasts, its controller is not running"
    );
    Err(Problem::new(Reason::WaitingForGateway, message))
}

/// Fills in the URL and the Gateway, and gives the condition `Programmed`.
pub(super) fn describe(
    protocol: GatewayProtocol,
    granted: Option<&(Hostname, Place)>,
    obstacle: Option<Problem>,
    status: &mut EndpointAttachmentStatus,
) -> Verdict {
    let unprovisioned = || {
        let message = "nothing is asked of a Gateway until the attachment is Provisioned";
        Verdict::fails(PROGRAMMED, Reason::WaitingForGateway, message)
    };
    status.url.clear();
    let Some((hostname, place)) = granted else {
        status.gateway.iter_mut().for_each(|last| last.addresses.clear());
        return unprovisioned();
    };
    let gateway = place.gateway;
    status.gateway = Some(ServingGateway {
        namespace: gateway.meta.key.namespace().into(),
        name: gateway.meta.key.name().into(),
        port: place.port,
        addresses: gateway.status.addresses.iter().map(|it| it.value.clone()).collect(),
    });
    if obstacle.is_some() {
        return unprovisioned();
    }
    status.url = url(protocol, hostname, place);
    verdict(PROGRAMMED, Reason::Programmed, programmed(place))
}

fn url(protocol: GatewayProtocol, hostname: &Hostname, place: &Place) -> String {
    let (scheme, usual) = match protocol {
        GatewayProtocol::Http if place.is_plain_http() => ("http", Some(80)),
        GatewayProtocol::Http => ("https", Some(443)),
        GatewayProtocol::TlsPassthrough => ("tls", None),
        GatewayProtocol::Tcp => ("tcp", None),
    };
    let port = if usual == Some(place.port) { String::new() } else { format!(":{}", place.port) };
    format!("{scheme}://{hostname}{port}")
}

/// The Gateway's messages may name what a tenant is not to see, so only its reason is repeated.
fn programmed(place: &Place) -> Result<String, Problem> {
    let (key, status) = (&place.gateway.meta.key, &place.gateway.status);
    let listener = status.listeners.iter().find(|it| place.listener.is_some_and(|ours| ours.name == it.name));
    let said = listener.and_then(|listener| {
        condition::find(&listener.conditions, PROGRAMMED)
            .or_else(|| condition::find(&status.conditions, PROGRAMMED))
    });
    match said {
        Some(said) if said.status == "True" => Ok(format!("Gateway {key} listens on port {}", place.port)),
        _ => {
            let why = said.map_or("Pending", |said| &said.reason);
            let message = format!(
                "the listener on port {} of Gateway {key} is not ready: {why:?}; its admin can read why in its status",
                place.port
            );
            Err(Problem::new(Reason::GatewayNotProgrammed, message))
        }
    }
}
