//! The chain of a hostname, from its endpoint to the Gateway's address.
//!
//! It is read from the attachment alone, since a tenant may see neither the Gateway nor the route.

use itertools::Itertools;
use mooring_api::{
    Reason,
    attachment::{EndpointAttachment, PROGRAMMED, PROVISIONED, RESOLVED},
    condition,
    hostname::Hostname,
};

use super::chain::unanswered;
use crate::{
    admin::{finding::Finding, path},
    progress::{self, Obstacle},
    tenant,
};

/// In the order in which the controller checks them.
#[derive(Clone, Copy, PartialEq, PartialOrd, strum::IntoStaticStr)]
enum Link {
    /// For a fault that says nothing of the others.
    Attachment,
    Endpoint,
    Domain,
    Gateway,
    Route,
    Listener,
}

impl Link {
    /// The one that keeps an attachment from being `Provisioned`.
    fn at_fault(obstacle: &Obstacle) -> Self {
        use Reason::*;
        match obstacle.reason.parse() {
            Ok(GuardRefused | NothingToPublish | Suspended | WaitingForBackend) => Self::Endpoint,
            Ok(HostnameNotAllowed) => Self::Domain,
            Ok(GatewayNotFound | NoMatchingListener) => Self::Gateway,
            Ok(HostnameInUse | ListenerInUse | WaitingForGateway | RouteNotAccepted) => Self::Route,
            _ => Self::Attachment,
        }
    }
}

fn first_broken(attachment: &EndpointAttachment) -> Option<(Link, Obstacle)> {
    let conditions = progress::attachment_conditions(attachment);
    [RESOLVED, PROVISIONED, PROGRAMMED].into_iter().find_map(|type_| {
        let obstacle = progress::first_failing(conditions, &[type_], attachment.metadata.generation)?;
        let link = match type_ {
            RESOLVED if !obstacle.is(&[Reason::Pending]) => Link::Endpoint,
            PROGRAMMED => Link::Listener,
            _ => Link::at_fault(&obstacle),
        };
        Some((link, obstacle))
    })
}

/// The links that hold, and after them the first that does not.
pub(super) fn walk(attachment: &EndpointAttachment, hostname: &Hostname) -> Vec<Finding> {
    let spec = &attachment.spec;
    let serving = attachment.status.as_ref().and_then(|status| status.gateway.as_ref());
    let said = |type_| {
        condition::find(progress::attachment_conditions(attachment), type_).map(|it| it.message.clone())
    };
    let part = spec.service_name().map(|name| format!("Service {name} of "));
    let part = part.or(spec.route_name().map(|name| format!("HTTPRoute {name} of "))).unwrap_or_default();
    let application = tenant::title(&spec.application_ref);
    let links = [
        (Link::Endpoint, Some(format!("{} publishes {part}{application}", path(attachment)))),
        (Link::Domain, Some(format!("{hostname} is under a domain of this namespace"))),
        (
            Link::Gateway,
            serving.map(|it| format!("{}/{} admits it on port {}", it.namespace, it.name, it.port)),
        ),
        (Link::Route, said(PROVISIONED)),
        (Link::Listener, said(PROGRAMMED)),
    ];
    let broken = first_broken(attachment);
    let holding = links.into_iter().take_while(|(link, _)| broken.as_ref().is_none_or(|(at, _)| link < at));
    let mut findings =
        holding.filter_map(|(link, message)| Some(Finding::ok(link.into(), message?))).collect_vec();
    findings.push(match (broken, serving.map_or(&[][..], |it| &it.addresses)) {
        (Some((link, obstacle)), _) => unanswered(Finding::blocked(link.into(), &obstacle), &obstacle),
        (None, []) => {
            let message = format!("the Gateway shows none; ask its admin where {hostname} should point");
            Finding::warning("Address", Reason::WaitingForAddress, &message)
        }
        (None, addresses) => {
            Finding::ok("Address", format!("DNS should point {hostname} at {}", addresses.join(" and ")))
        }
    });
    findings
}
