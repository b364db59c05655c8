//! An address's life: Available, Bound, Released, and its deletion.

use std::net::IpAddr;

use itertools::Itertools;
use mooring_api::{
    Family, Reason,
    address::AddressPhase,
    keys::{annotation, finalizer},
};
use serde_json::json;

use super::{allowance, misfit, naming, occupant, overlapped, phase::settle, reclaim, restore::returns_to};
use crate::{
    decision::{Context, Lock, Plan, finalizers},
    index::{Address, Claim, Row},
    provisioners,
};

/// How many of its claim's UIDs a restored address remembers.
const UIDS_KEPT: usize = 32;

pub(crate) fn reconcile(cx: &Context, address: &Row<Address>, plan: &mut Plan) {
    plan.check_flag(address, annotation::HELD, &address.held);
    if address.is_leaving() {
        return;
    }
    let ip = match address.ip {
        Ok(ip) => ip,
        Err(ref error) => {
            let message = format!("{error}, in a new IPAddress");
            return set_aside(cx, address, Reason::InvalidAddress, message, plan);
        }
    };
    if let Some(first) = cx.index.address_of(ip).filter(|first| first.meta.key != address.meta.key) {
        let message = format!("IPAddress {} already stands for {ip}; delete this one", first.meta.key);
        return set_aside(cx, address, Reason::DuplicateAddress, message, plan);
    }
    if let Some(other) = overlapped(cx.index, address) {
        let message = format!("it overlaps IPAddress {}; delete this one", other.meta.key);
        return set_aside(cx, address, Reason::DuplicateAddress, message, plan);
    }
    let class = cx.index.classes.get(&address.class);
    if address.prefix_length.is_some() && class.is_some_and(|class| class.delivery.is_translated()) {
        let message = "only a guest can hold a prefix; name a class with delivery: Routed".into();
        return set_aside(cx, address, Reason::InvalidAddress, message, plan);
    }
    if class.is_none() {
        let message =
            format!("class {:?} does not exist; create it, or mend className", address.class.name());
        plan.warn(address, Reason::ClassNotFound, message);
    }
    plan.locks.push(Lock::Address(ip));
    let Some(key) = &address.claim else {
        let message = "any claim of its class may take it";
        return match provisioners::withheld(cx, address) {
            Some(why) => set_aside(cx, address, Reason::AddressWithheld, why, plan),
            None => settle(cx, address, AddressPhase::Available, message.into(), plan),
        };
    };
    let live = cx.index.claims.get(key).filter(|claim| !claim.meta.deleting);
    match live {
        Some(claim) if address.is_bound_to(claim) && claim.accepts(address) => {
            hold(cx, address, ip, claim, plan)
        }
        Some(claim) if address.claim_uid.is_empty() && !address.meta.deleting => {
            complete_pre_binding(cx, address, Family::of(ip), claim, plan);
        }
        Some(claim) if returns_to(cx.index, address, claim) => {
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
        _ => reclaim::reconcile(cx, address, ip, key, plan),
    }
}

fn set_aside(cx: &Context, address: &Row<Address>, reason: Reason, message: String, plan: &mut Plan) {
    plan.warn(address, reason, &message);
    settle(cx, address, AddressPhase::Pending, message, plan);
}

fn hold(cx: &Context, address: &Row<Address>, ip: IpAddr, claim: &Row<Claim>, plan: &mut Plan) {
    if let Some(draw) = address.provisional.filter(|_| !claim.shows(ip)) {
        if !cx.index.addresses.has_caught_up_with(address) || cx.index.is_surveying() {
            return;
        }
        let is_anothers = provisioners::reservation(cx, ip).is_some()
            || cx.index.is_stranded_elsewhere(ip, claim.meta.key.namespace());
        if is_anothers || is_one_too_many(cx, address, claim) {
            // Of two draws that are each too many, undoing one is enough.
            plan.locks.push(Lock::Class(address.class.clone()));
            return reclaim::undo(address, draw, plan);
        }
    }
    if address.provisional.is_some() || !address.is_known || address.is_minted {
        let marks = json!({
            annotation::PROVISIONAL: null,
            annotation::MINTED: null,
            annotation::ADDRESS_UID: address.meta.uid,
        });
        let mut metadata = json!({ "annotations": marks });
        if !address.meta.deleting {
            metadata["finalizers"] = json!(finalizers(&address.meta, finalizer::ADDRESS, true));
        }
        plan.patch(address, json!({ "metadata": metadata }));
        return;
    }
    if address.is_released() {
        plan.confirm(&cx.index.claims, &claim.meta.key);
    }
    settle(cx, address, AddressPhase::Bound, format!("held by claim {}", claim.meta.key), plan);
}

fn is_one_too_many(cx: &Context, address: &Row<Address>, claim: &Row<Claim>) -> bool {
    let competes = |other: &Row<Address>| {
        other.meta.key != address.meta.key
            && other.family() == address.family()
            && other.is_bound_to(claim)
            && claim.accepts(other)
    };
    let class = cx.index.classes.get(&address.class);
    naming(cx.index, claim).any(competes)
        || class.is_some_and(|class| !allowance::has_room(cx, class, claim.meta.key.namespace(), 0))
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
    let had = || {
        let ip = claim.expected(family).filter(|_| !claim.accepts(address))?;
        Some(format!(
            "the claim had {ip}; remove its annotation {} to give it another",
            annotation::ADDRESSES
        ))
    };
    match misfit(cx.index, address, claim).or_else(taken).or_else(had) {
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
