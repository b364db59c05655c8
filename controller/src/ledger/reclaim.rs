//! An address that its claim no longer holds rests, and is then freed or deleted.

use std::net::IpAddr;

use jiff::{SignedDuration, Timestamp};
use mooring_api::{
    Reason,
    address::{AddressPhase, BOUND, ReclaimPolicy},
    condition,
    keys::annotation,
};
use serde_json::json;

use super::phase::settle;
use crate::{
    decision::{Context, Plan},
    index::{Address, Claim, Draw, Key, Link, Provisioner, Row},
};

/// How long an address waits for a claim that is yet to be restored or made again, whatever its class says.
const GRACE: SignedDuration = SignedDuration::from_hours(1);

pub(super) fn reconcile(cx: &Context, address: &Row<Address>, ip: IpAddr, claim: &Key, plan: &mut Plan) {
    // A cache that lags must never cost anyone an address.
    plan.confirm(&cx.index.claims, claim);
    match address.provisional {
        Some(draw) => undo(address, draw, plan),
        None => rest(cx, address, ip, claim, plan),
    }
    plan.clear_unless_writing();
}

/// Takes back a draw that no claim has shown, and so that nobody has used.
pub(super) fn undo(address: &Row<Address>, draw: Draw, plan: &mut Plan) {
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

fn rest(cx: &Context, address: &Row<Address>, ip: IpAddr, claim: &Key, plan: &mut Plan) {
    let release = |plan: &mut Plan| {
        let message = if address.claim_uid.is_empty() {
            format!("kept for claim {claim}, which does not exist")
        } else {
            format!("kept after claim {claim} gave it up")
        };
        settle(cx, address, AddressPhase::Released, message, plan);
    };
    let is_import = address.claim_uid.is_empty() && Provisioner::of_address(cx, address).is_some();
    if address.meta.deleting || is_import {
        return release(plan);
    }
    let last_holder = cx.index.claims.get(claim).filter(|claim| address.is_bound_to(claim));
    let is_minted =
        address.is_minted || last_holder.is_some_and(|it: &Row<Claim>| it.meta.controller().is_some());
    let is_doomed = is_minted || address.reclaim_policy == ReclaimPolicy::Delete;
    // An address that the ledger has never seen with its claim may have been restored ahead of it.
    let restored_until =
        address.meta.created.checked_add(GRACE).ok().filter(|_| !address.is_known && last_holder.is_none());
    let is_known = restored_until.is_none_or(|end| end <= cx.now);
    let end = end_of_rest(cx, address, is_doomed).filter(|_| is_known && !address.is_held());
    let is_over = end.is_some_and(|end| end <= cx.now);

    // A suspension would go with the object, and so be its tenant's to lift.
    if is_over && is_doomed && address.suspended.is_none() {
        plan.delete(address);
        return;
    }
    if (is_minted, is_known) != (address.is_minted, address.is_known) {
        let marks = json!({
            annotation::MINTED: is_minted.then_some("true"),
            annotation::ADDRESS_UID: is_known.then_some(&address.meta.uid),
        });
        plan.patch(address, json!({ "metadata": { "annotations": marks } }));
        return;
    }
    let before = plan.requests.len();
    release(plan);
    end.into_iter()
        .chain(restored_until)
        .filter(|&time| cx.now < time)
        .for_each(|time| plan.revisit_at(time));
    let is_idle = plan.requests.len() == before && address.status.phase == Some(AddressPhase::Released);
    if is_over && is_idle && !is_doomed && cx.index.nat_maps.count(&Link::Ip(ip)) == 0 {
        let message = "the class's releaseDelay has run, so any claim may take the address".into();
        let request = plan.patch(address, json!({ "spec": { "claimRef": null } }));
        request.then_note(address, Reason::ReleaseDelayElapsed, message);
    }
}

/// Whether the address is Released, and no claim has begun to take it again.
pub(super) fn is_resting(cx: &Context, address: &Row<Address>) -> bool {
    let is_taken =
        |claim: &Row<Claim>| address.is_bound_to(claim) && !claim.meta.deleting && claim.accepts(address);
    let claim = address.claim.as_ref().and_then(|key| cx.index.claims.get(key));
    address.is_released() && !address.meta.deleting && !claim.is_some_and(is_taken)
}

/// Whether something in the namespace still expects the address, though its claim has gone.
pub(super) fn is_awaited(cx: &Context, address: &Address) -> bool {
    let (Some(claim), Ok(ip)) = (&address.claim, &address.ip) else { return false };
    let index = cx.index;
    let named = Link::Claim(claim.clone());
    let services = index.services.linked(&named).filter(|it| !it.is_rendered()).map(|it| &it.meta);
    let mut users = services
        .chain(index.gateways.linked(&named).map(|it| &it.meta))
        .chain(index.attachments.linked(&Link::Ip(*ip)).map(|it| &it.meta));
    users.any(|user| !user.deleting && user.key.namespace() == claim.namespace())
}

/// For a Released address. `None` if it rests until an admin frees it.
pub(super) fn rests_until(cx: &Context, address: &Row<Address>) -> Option<Timestamp> {
    end_of_rest(cx, address, address.is_minted || address.reclaim_policy == ReclaimPolicy::Delete)
}

/// Returns `None` for an address that rests until an admin frees it.
fn end_of_rest(cx: &Context, address: &Row<Address>, is_doomed: bool) -> Option<Timestamp> {
    let released = condition::find(&address.status.conditions, BOUND).filter(|_| address.is_released());
    let since = released.map_or(cx.now, |said| said.last_transition_time.0);
    let delay = cx.index.classes.get(&address.class).and_then(|class| class.release_delay);
    let delay = match delay {
        Some(delay) => delay.try_into().ok()?,
        None => is_doomed.then_some(SignedDuration::ZERO)?,
    };
    since.checked_add(if delay < GRACE && is_awaited(cx, address) { GRACE } else { delay }).ok()
}
