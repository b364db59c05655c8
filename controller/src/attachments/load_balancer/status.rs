//! What an attachment says of its address.

use itertools::Itertools;
use mooring_api::{
    Reason,
    attachment::{EGRESS_PRIMARY, EndpointAttachmentStatus, GUEST_CONFIGURED, OVER_SHARE, PROGRAMMED},
    condition::{self, Verdict},
    nat::Role,
    routed::Allocation,
};

use super::Parts;
use crate::{
    decision::{Context, Problem},
    index::{Link, Row, Service},
    placement,
};

pub(super) fn describe(
    cx: &Context,
    parts: &Parts,
    obstacle: Option<Problem>,
    status: &mut EndpointAttachmentStatus,
) -> Vec<Verdict> {
    let (claim, service) = (parts.claim, parts.services.kept());
    status.service_name = parts.services.name();
    status.claim_name = claim.map(|claim| claim.meta.key.name().into()).unwrap_or_default();
    let held =
        claim.iter().flat_map(|claim| &claim.status.addresses).filter_map(|it| it.address.parse().ok());
    status.addresses = held.sorted().map(|it: Allocation| it.to_string()).collect();
    let class = claim.and_then(|claim| cx.index.classes.named(&claim.status.class_name));
    status.delivery = class.map(|class| class.delivery).unwrap_or_default();
    status.address_list = status.addresses.join(",");
    status.node_name = String::new();
    if parts.asked.method.is_none() {
        return service.and_then(|service| outage(cx, service)).into_iter().collect();
    }
    let link = service.map(|service| Link::Service(service.meta.key.clone()));
    let maps = link.iter().flat_map(|link| cx.index.nat_maps.linked(link));
    let active = maps.max_by_key(|map| (map.spec.role == Role::Active, map.meta.seniority()));
    status.node_name = active.map(|map| map.spec.node_name.clone()).unwrap_or_default();
    let repeated = [OVER_SHARE, GUEST_CONFIGURED].into_iter().filter_map(|type_| repeat(service, type_));
    [programmed(cx, service, obstacle), egress_primary(service)].into_iter().chain(repeated).collect()
}

/// Placement's condition on the Service, as the attachment's own.
fn repeat(service: Option<&Row<Service>>, type_: &'static str) -> Option<Verdict> {
    let said = condition::find(&service?.conditions, type_)?;
    Some(Verdict { holds: said.status == "True", ..Verdict::holds(type_, &said.reason, &said.message) })
}

/// Why a load-balanced address that our agents are to announce gets no traffic.
fn outage(cx: &Context, service: &Row<Service>) -> Option<Verdict> {
    let unannounced =
        || Verdict::fails(PROGRAMMED, Reason::WaitingForNode, "waiting for a node to announce the address");
    let said = repeat(Some(service), PROGRAMMED).or_else(|| placement::serves(cx, service).then(unannounced));
    said.filter(|said| !said.holds)
}

fn programmed(cx: &Context, service: Option<&Row<Service>>, obstacle: Option<Problem>) -> Verdict {
    let waiting = |message: &str| Verdict::fails(PROGRAMMED, Reason::WaitingForNode, message);
    // With these the Service is as rendered. With any other, it may be of an earlier generation.
    let is_rendered = obstacle.as_ref().is_none_or(|it| it.reason == Reason::MultipleBackends);
    match (repeat(service, PROGRAMMED), obstacle) {
        (_, Some(obstacle))
            if matches!(obstacle.reason, Reason::WaitingForBackend | Reason::WaitingForTakeover) =>
        {
            obstacle.verdict(PROGRAMMED)
        }
        (Some(said), _) if !said.holds && said.reason != Reason::WaitingForAddress.to_string() => said,
        _ if !is_rendered => waiting("nothing is asked of a node until the attachment is Provisioned"),
        (Some(said), _)
            if said.holds && service.is_some_and(|service| placement::is_confirmed(cx, service)) =>
        {
            said
        }
        _ => waiting("waiting for the backend's node to program the address"),
    }
}

fn egress_primary(service: Option<&Row<Service>>) -> Verdict {
    repeat(service, EGRESS_PRIMARY)
        .unwrap_or_else(|| Verdict::fails(EGRESS_PRIMARY, Reason::Secondary, "the address is on no node yet"))
}
