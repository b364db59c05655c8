//! What an attachment says of itself.

use itertools::Itertools;
use jiff::SignedDuration;
use mooring_api::{
    Reason,
    attachment::{
        AttachmentPhase, EGRESS_PRIMARY, GUEST_CONFIGURED, OVER_SHARE, PROGRAMMED, PROVISIONED, RESOLVED,
    },
    condition::{self, READY, Verdict},
    nat::Role,
    routed::Allocation,
};

use super::Parts;
use crate::{
    decision::{Context, Plan, Problem, verdict},
    index::{Attachment, Link, Record, Row, Service, Table},
    placement,
};

/// How long another controller may take to answer a new attachment.
const OTHERS_ANSWER: SignedDuration = SignedDuration::from_secs(10);

pub(super) fn was_provisioned(attachment: &Attachment) -> bool {
    let status = &attachment.status;
    status.phase == Some(AttachmentPhase::Detached)
        || !status.claim_name.is_empty()
        || !status.service_name.is_empty()
}

/// Before the attachment gives up on what its status names, the API server must agree that it is lost.
pub(super) fn confirm_loss<T: Record>(
    table: &Table<T>,
    attachment: &Row<Attachment>,
    recorded: &str,
    found: Option<&Row<T>>,
    plan: &mut Plan,
) {
    if !recorded.is_empty() && found.is_none_or(|found| found.meta.key.name() != recorded) {
        plan.confirm(table, &attachment.meta.key.sibling(recorded));
    }
}

/// Says why the attachment is left alone. A write would store it as the schema has pruned it, so only
/// a spec that has been stored so already gets a status, and only if no other controller gives it one.
pub(super) fn stand_aside(cx: &Context, attachment: &Row<Attachment>, why: Problem, plan: &mut Plan) {
    plan.warn(attachment, why.reason, &why.message);
    let generation = attachment.meta.generation;
    let is_answered = attachment.status.observed_generation == generation;
    let has_other = attachment.foreign_write.is_some() && attachment.adopted.is_none()
        || attachment.other_controller().is_some();
    if is_answered || has_other {
        return;
    }
    let due = attachment.meta.created.saturating_add(OTHERS_ANSWER).unwrap_or(cx.now);
    if cx.now < due {
        return plan.revisit_at(due);
    }
    let mut status = attachment.status.clone();
    status.observed_generation = generation;
    status.phase = Some(AttachmentPhase::Pending);
    for type_ in [PROVISIONED, READY] {
        why.clone().verdict(type_).record(&mut status.conditions, generation, cx.now);
    }
    plan.set_status(attachment, &attachment.status, &status);
}

pub(super) fn report(
    cx: &Context,
    parts: &Parts,
    resolved: Result<(), Problem>,
    provisioned: Result<String, Problem>,
    plan: &mut Plan,
) {
    let Parts { attachment, claim, .. } = *parts;
    let service = parts.service();
    let mut status = attachment.status.clone();
    status.observed_generation = attachment.meta.generation;
    status.service_name = service.map(|service| service.meta.key.name().into()).unwrap_or_default();
    status.claim_name = claim.map(|claim| claim.meta.key.name().into()).unwrap_or_default();
    let held =
        claim.iter().flat_map(|claim| &claim.status.addresses).filter_map(|it| it.address.parse().ok());
    status.addresses = held.sorted().map(|it: Allocation| it.to_string()).collect();
    let class = claim.and_then(|claim| cx.index.classes.named(&claim.status.class_name));
    status.delivery = class.map(|class| class.delivery).unwrap_or_default();
    status.address_list = status.addresses.join(",");
    status.node_name = String::new();

    let obstacle = provisioned.as_ref().err().cloned();
    let is_detached =
        resolved.is_err() && obstacle.as_ref().is_some_and(|it| it.reason == Reason::EndpointDetached);
    let resolved = resolved.map(|()| "the endpoint is one of the application's own".into());
    let mut verdicts = vec![
        verdict(RESOLVED, Reason::Resolved, resolved),
        verdict(PROVISIONED, Reason::Provisioned, provisioned),
    ];
    if attachment.spec.load_balancer.method.is_some() {
        let link = service.map(|service| Link::Service(service.meta.key.clone()));
        let maps = link.iter().flat_map(|link| cx.index.nat_maps.linked(link));
        let active = maps.max_by_key(|map| (map.spec.role == Role::Active, map.meta.seniority()));
        status.node_name = active.map(|map| map.spec.node_name.clone()).unwrap_or_default();
        verdicts.extend([programmed(cx, service, obstacle), egress_primary(service)]);
        verdicts
            .extend([OVER_SHARE, GUEST_CONFIGURED].into_iter().filter_map(|type_| repeat(service, type_)));
    } else {
        verdicts.extend(service.and_then(|service| outage(cx, service)));
    }
    let is_needed = |verdict: &&Verdict| ![EGRESS_PRIMARY, GUEST_CONFIGURED].contains(&verdict.type_);
    let failing = verdicts.iter().filter(is_needed).find(|verdict| !verdict.holds).cloned();
    status.phase = Some(match failing {
        None => AttachmentPhase::Attached,
        Some(_) if is_detached => AttachmentPhase::Detached,
        Some(_) => AttachmentPhase::Pending,
    });
    let attached =
        || Verdict::holds(READY, Reason::Attached, format!("traffic flows through {}", status.address_list));
    verdicts.push(failing.map_or_else(attached, |failing| Verdict { type_: READY, ..failing }));
    condition::drop_stale(
        &mut status.conditions,
        &[PROGRAMMED, EGRESS_PRIMARY, OVER_SHARE, GUEST_CONFIGURED],
        &verdicts,
    );
    for verdict in verdicts {
        verdict.record(&mut status.conditions, attachment.meta.generation, cx.now);
    }

    if status != attachment.status {
        confirm_loss(&cx.index.claims, attachment, &attachment.status.claim_name, claim, plan);
        confirm_loss(&cx.index.services, attachment, &attachment.status.service_name, service, plan);
        plan.set_status(attachment, &attachment.status, &status);
    }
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
