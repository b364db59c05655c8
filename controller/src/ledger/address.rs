//! An address's life: Available, Bound, Released, and its deletion.

use std::net::IpAddr;

use itertools::Itertools;
use jiff::Timestamp;
use mooring_api::{
    Family, Reason,
    address::{AddressPhase, BOUND, ReclaimPolicy},
    condition::{self, Verdict},
    keys::{annotation, finalizer},
};
use serde_json::json;

use super::{allowance, is_duplicate, misfit, naming, occupant};
use crate::{
    index::{Address, Claim, Draw, Key, Link, Row},
    plan::{Lock, Plan, finalizers},
    task::Context,
};

/// How many of its claim's UIDs a restored address remembers.
const UIDS_KEPT: usize = 32;

pub(crate) fn decide(cx: &Context, address: &Row<Address>, plan: &mut Plan) {
    plan.check_flag(address, annotation::HELD, &address.held);
    if address.is_leaving() {
        return;
    }
    let ip = match address.ip {
        Ok(ip) => ip,
        Err(ref error) => {
            return set_aside(
                cx,
                address,
                Reason::InvalidAddress,
                format!("{error}, in a new IPAddress"),
                plan,
            );
        }
    };
    if let Some(first) = cx.index.address_of(ip).filter(|_| is_duplicate(cx.index, address)) {
        let message = format!("IPAddress {} already stands for {ip}; delete this one", first.meta.key);
        return set_aside(cx, address, Reason::DuplicateAddress, message, plan);
    }
    if cx.index.classes.get(&address.class).is_none() {
        let message =
            format!("class {:?} does not exist; create it, or mend className", address.class.name());
        plan.warn(address, Reason::ClassNotFound, message);
    }
    plan.locks.push(Lock::Address(ip));
    let Some(key) = &address.claim else {
        return settle(
            cx,
            address,
            AddressPhase::Available,
            "any claim of its class may take it".into(),
            plan,
        );
    };
    let live = cx.index.claims.get(key).filter(|claim| !claim.meta.deleting);
    match live {
        Some(claim) if address.claim_uid == claim.meta.uid => hold(cx, address, Family::of(ip), claim, plan),
        Some(claim) if address.claim_uid.is_empty() && !address.meta.deleting => {
            complete_pre_binding(cx, address, Family::of(ip), claim, plan);
        }
        Some(claim) if address.returns_to(claim) => {
            plan.confirm(&cx.index.claims, key);
            let message = format!("took back {ip}, which the claim held when it was backed up");
            let uids =
                [claim.meta.uid.as_str()].into_iter().chain(address.claim_uids()).take(UIDS_KEPT).join(",");
            let patch = json!({
                "metadata": { "annotations": { annotation::UID: uids } },
                "spec": { "claimRef": { "uid": claim.meta.uid } },
            });
            plan.patch(address, patch).then_note(claim, Reason::Restored, message);
        }
        _ => reclaim(cx, address, ip, key, &[], plan),
    }
}

fn set_aside(cx: &Context, address: &Row<Address>, reason: Reason, message: String, plan: &mut Plan) {
    plan.warn(address, reason, &message);
    settle(cx, address, AddressPhase::Pending, message, plan);
}

/// Records the ledger's word on the address, and lets it go if it is being deleted and is not bound.
fn settle(cx: &Context, address: &Row<Address>, phase: AddressPhase, message: String, plan: &mut Plan) {
    let is_bound = phase == AddressPhase::Bound;
    let mut status = address.status.clone();
    if !matches!(status.phase, Some(AddressPhase::Conflict | AddressPhase::Lost)) {
        status.phase = Some(phase);
    }
    // The release delay runs from this condition's time, so a new reason starts it afresh.
    status.conditions.retain(|old| old.type_ != BOUND || old.reason == phase.to_string());
    Verdict { holds: is_bound, ..Verdict::holds(BOUND, phase, message) }.record(
        &mut status.conditions,
        None,
        cx.now,
    );
    if plan.set_status(address, &address.status, &status).is_some() {
        return;
    }
    if address.meta.deleting && is_bound && !address.is_lost() {
        plan.warn(
            address,
            Reason::DeletionBlocked,
            "the address stays until the claim that holds it is deleted",
        );
    } else {
        plan.set_finalizer(address, finalizer::ADDRESS, !address.meta.deleting);
    }
}

fn hold(cx: &Context, address: &Row<Address>, family: Family, claim: &Row<Claim>, plan: &mut Plan) {
    let published = claim.published_in(family);
    if let Some(draw) = address.provisional {
        let is_published = published.as_ref() == Some(&address.meta.key);
        if !is_published && !cx.index.addresses.has_caught_up_with(address) {
            return;
        }
        if !is_published && is_one_too_many(cx, address, claim) {
            // Of two draws that are each too many, undoing one is enough.
            plan.locks.push(Lock::Class(address.class.clone()));
            return undo(address, draw, plan);
        }
        let finalizers = finalizers(&address.meta, finalizer::ADDRESS, true);
        plan.patch(
            address,
            json!({
                "metadata": { "finalizers": finalizers, "annotations": { annotation::PROVISIONAL: null } },
            }),
        );
        return;
    }
    let kept = published.and_then(|key| cx.index.addresses.get(&key)).filter(|kept| kept.is_bound_to(claim));
    if let (Some(kept), Ok(ip)) = (kept.filter(|kept| kept.meta.key != address.meta.key), &address.ip) {
        return reclaim(cx, address, *ip, &claim.meta.key, &[&kept.meta.key], plan);
    }
    if address.standing() == Some(Reason::Released) {
        plan.confirm(&cx.index.claims, &claim.meta.key);
    }
    settle(cx, address, AddressPhase::Bound, format!("held by claim {}", claim.meta.key), plan);
}

fn is_one_too_many(cx: &Context, address: &Row<Address>, claim: &Row<Claim>) -> bool {
    let is_rival = |other: &Row<Address>| {
        other.meta.key != address.meta.key && other.family() == address.family() && other.is_bound_to(claim)
    };
    let class = cx.index.classes.get(&address.class);
    naming(cx.index, claim).any(is_rival)
        || class.is_some_and(|class| allowance::is_exceeded(cx.index, class, claim.meta.key.namespace()))
}

/// Takes back a draw that no claim has shown, and so that nobody has used.
fn undo(address: &Row<Address>, draw: Draw, plan: &mut Plan) {
    match draw {
        Draw::Created => plan.delete(address),
        Draw::Matched => plan.patch(
            address,
            json!({
                "metadata": { "annotations": { annotation::PROVISIONAL: null } },
                "spec": { "claimRef": null },
            }),
        ),
    };
}

fn complete_pre_binding(
    cx: &Context,
    address: &Row<Address>,
    family: Family,
    claim: &Row<Claim>,
    plan: &mut Plan,
) {
    let taken = || {
        let other = occupant(cx.index, claim, family).filter(|other| other.meta.key != address.meta.key)?;
        Some(format!("the claim's {family} address is {}; make another claim for this one", other.meta.key))
    };
    match misfit(cx.index, address, claim).or_else(taken) {
        Some(why) => {
            let message = format!("{} cannot be bound to claim {}: {why}", address.meta.key, claim.meta.key);
            plan.warn(claim, Reason::PreBindingRefused, &message);
            set_aside(cx, address, Reason::PreBindingRefused, message, plan);
        }
        None => {
            plan.locks.push(Lock::Class(address.class.clone()));
            plan.confirm(&cx.index.claims, &claim.meta.key);
            plan.patch(address, json!({ "spec": { "claimRef": { "uid": claim.meta.uid } } }));
        }
    }
}

/// Applies the policy of an address that its claim no longer holds. `kept` is what the claim holds instead.
fn reclaim(cx: &Context, address: &Row<Address>, ip: IpAddr, claim: &Key, kept: &[&Key], plan: &mut Plan) {
    let is_owned =
        |claim: &Row<Claim>| claim.meta.uid == address.claim_uid && claim.meta.controller().is_some();
    // A suspension would go with the object, and so be its tenant's to lift.
    let is_doomed = address.suspended.is_none()
        && (address.reclaim_policy == ReclaimPolicy::Delete
            || cx.index.claims.get(claim).is_some_and(is_owned));
    let mut steps = Plan::default();
    match address.provisional {
        Some(draw) => undo(address, draw, &mut steps),
        None if is_doomed && !address.meta.deleting => _ = steps.delete(address),
        None => settle(
            cx,
            address,
            AddressPhase::Released,
            format!("kept after claim {claim} gave it up"),
            &mut steps,
        ),
    }
    if steps.requests.is_empty() {
        return free_when_due(cx, address, ip, plan);
    }
    // A cache that lags must never cost anyone an address.
    plan.confirm(&cx.index.claims, claim);
    kept.iter().for_each(|kept| plan.confirm(&cx.index.addresses, kept));
    plan.requests.append(&mut steps.requests);
}

fn free_when_due(cx: &Context, address: &Row<Address>, ip: IpAddr, plan: &mut Plan) {
    let Some(due) = release_time(cx, address) else { return };
    let is_held = !matches!(address.held, Ok(None | Some(false)));
    if cx.now < due {
        plan.revisit_at(due);
    } else if !is_held && cx.index.nat_maps.count(&Link::Ip(ip)) == 0 {
        let message = "the class's releaseDelay has run, so any claim may take the address".into();
        plan.patch(address, json!({ "spec": { "claimRef": null } })).then_note(
            address,
            Reason::ReleaseDelayElapsed,
            message,
        );
    }
}

fn release_time(cx: &Context, address: &Row<Address>) -> Option<Timestamp> {
    let released = condition::find(&address.status.conditions, BOUND)
        .filter(|_| address.status.phase == Some(AddressPhase::Released))?;
    released.last_transition_time.0.checked_add(cx.index.classes.get(&address.class)?.release_delay?).ok()
}
