//! What an attachment says of itself, whichever its member.

use jiff::SignedDuration;
use mooring_api::{
    Reason,
    attachment::{
        AttachmentPhase, EGRESS_PRIMARY, GUEST_CONFIGURED, OVER_SHARE, PROGRAMMED, PROVISIONED, RESOLVED,
    },
    condition::{self, READY, Verdict},
};

use super::member::Member;
use crate::{
    decision::{Context, Plan, Problem, verdict},
    index::{Attachment, Row},
};

/// How long another controller may take to answer a new attachment.
const OTHERS_ANSWER: SignedDuration = SignedDuration::from_secs(10);

pub(super) fn was_provisioned(attachment: &Attachment) -> bool {
    let status = &attachment.status;
    status.phase == Some(AttachmentPhase::Detached)
        || !status.claim_name.is_empty()
        || !status.service_name.is_empty()
        || !status.route_name.is_empty()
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
    attachment: &Row<Attachment>,
    member: &dyn Member,
    resolved: Result<(), Problem>,
    provisioned: Result<String, Problem>,
    plan: &mut Plan,
) {
    let mut status = attachment.status.clone();
    status.observed_generation = attachment.meta.generation;
    let obstacle = provisioned.as_ref().err().cloned();
    let is_detached =
        resolved.is_err() && obstacle.as_ref().is_some_and(|it| it.reason == Reason::EndpointDetached);
    let resolved = resolved.map(|()| "the endpoint is one of the application's own".into());
    let mut verdicts = vec![
        verdict(RESOLVED, Reason::Resolved, resolved),
        verdict(PROVISIONED, Reason::Provisioned, provisioned),
    ];
    verdicts.extend(member.describe(cx, obstacle, &mut status));
    let is_needed = |verdict: &&Verdict| ![EGRESS_PRIMARY, GUEST_CONFIGURED].contains(&verdict.type_);
    let failing = verdicts.iter().filter(is_needed).find(|verdict| !verdict.holds).cloned();
    status.phase = Some(match failing {
        None => AttachmentPhase::Attached,
        Some(_) if is_detached => AttachmentPhase::Detached,
        Some(_) => AttachmentPhase::Pending,
    });
    let way = if status.url.is_empty() { &status.address_list } else { &status.url };
    let attached = || Verdict::holds(READY, Reason::Attached, format!("traffic flows through {way}"));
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
        member.confirm_losses(cx, plan);
        plan.set_status(attachment, &attachment.status, &status);
    }
}
