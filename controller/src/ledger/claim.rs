//! A claim's life: its class, the addresses that it shows, and its deletion.

use itertools::Itertools;
use jiff::SignedDuration;
use mooring_api::{
    Family, Reason,
    claim::{BOUND, BoundAddress, CLASS_RESOLVED, ClaimFamily, ClaimPhase, IPAddressClaimStatus},
    condition,
    keys::{annotation, finalizer},
};
use serde_json::json;

use super::{allowance, candidate, naming, occupant, resolve_class, vacant_families};
use crate::{
    index::{Address, Claim, Class, Draw, Key, Row},
    plan::{Lock, Plan, Problem, finalizers, verdict},
    provisioners::{self, Provisioner},
    task::Context,
};

pub(crate) fn decide(cx: &Context, claim: &Row<Claim>, plan: &mut Plan) {
    // What the claim shows is its own until the API server itself says otherwise.
    let addresses = &cx.index.addresses;
    let is_doubted = |key: &Key| !addresses.get(key).is_some_and(|address| is_shown_by(address, claim));
    claim.published().map(|(key, _)| key).filter(is_doubted).for_each(|key| plan.confirm(addresses, &key));
    let confirmations = plan.requests.len();
    if claim.meta.deleting {
        finish_deletion(cx, claim, plan);
    } else {
        bind(cx, claim, plan);
    }
    if plan.requests.len() == confirmations {
        plan.requests.clear();
    }
}

fn is_shown_by(address: &Row<Address>, claim: &Row<Claim>) -> bool {
    address.is_bound_to(claim) && address.provisional.is_none() && address.standing() == Some(Reason::Bound)
}

fn finish_deletion(cx: &Context, claim: &Row<Claim>, plan: &mut Plan) {
    let is_kept = |address: &Row<Address>| {
        address.standing() == Some(Reason::Released)
            && (claim.meta.controller().is_none() || address.suspended.is_some())
    };
    let is_reclaimed =
        |address: &Row<Address>| !address.is_bound_to(claim) || address.meta.deleting || is_kept(address);
    if naming(cx.index, claim).all(is_reclaimed) {
        plan.set_finalizer(claim, finalizer::CLAIM, false);
    }
}

fn bind(cx: &Context, claim: &Row<Claim>, plan: &mut Plan) {
    let vacant = vacant_families(cx.index, claim);
    let held = Family::ALL.into_iter().filter_map(|family| occupant(cx.index, claim, family));
    let held = held
        .filter(|address| is_shown_by(address, claim))
        .sorted_by_key(|address| &address.meta.key)
        .collect_vec();

    let is_complete =
        claim.family.families().iter().all(|&family| held.iter().any(|it| it.family() == Some(family)));
    let class = (!is_complete).then(|| resolve_class(cx.index, claim));
    let drawable = class.clone().filter(|_| !vacant.is_empty()).map(|class| {
        let class = class?;
        allowance::admit(cx, class, claim, vacant.len()).map(|()| class)
    });

    if set_metadata(cx, claim, class.as_ref().and_then(|class| class.as_ref().ok().copied()), &drawable, plan)
    {
        return;
    }
    let status = status(cx, claim, &held, class, || why_waiting(cx, claim, &vacant, &drawable));
    if plan.set_status(claim, &claim.status, &status).is_some() {
        return;
    }
    let Some(Ok(class)) = drawable else { return };
    // To follow the class's free addresses would wake every waiting claim at every allocation.
    if claim.address_name.is_empty() && Provisioner::of(cx, class).is_some() {
        let pause = if is_being_bound(claim) {
            SignedDuration::from_secs(1)
        } else {
            provisioners::allocate::RECHECK
        };
        plan.revisit_at(cx.now + pause);
    }
    if let Some(address) = vacant.iter().find_map(|&family| candidate(cx, claim, &class.meta.key, family)) {
        plan.locks.push(Lock::Class(class.meta.key.clone()));
        let key = &claim.meta.key;
        plan.patch(
            address,
            json!({
                "metadata": { "annotations": { annotation::PROVISIONAL: Draw::Matched.to_string() } },
                "spec": { "claimRef": { "namespace": key.namespace(), "name": key.name(), "uid": claim.meta.uid } },
            }),
        );
    }
}

/// The class that a claim with a vacant family may draw from, or why it may not.
type Drawable<'a> = Option<Result<&'a Row<Class>, Problem>>;

fn set_metadata(
    cx: &Context,
    claim: &Row<Claim>,
    class: Option<&Row<Class>>,
    drawable: &Drawable,
    plan: &mut Plan,
) -> bool {
    // Our provisioners check allowances themselves. Any other acts on the annotation alone.
    let provisioner = match (class, drawable) {
        (Some(class), _) if Provisioner::of(cx, class).is_some() => Some(&class.provisioner),
        (_, Some(Ok(class))) => {
            plan.locks.push(Lock::Class(class.meta.key.clone()));
            Some(&class.provisioner)
        }
        _ => claim.provisioner.as_ref().filter(|name| Provisioner::named(cx, name).is_some()),
    };
    let recorded = if naming(cx.index, claim).any(|address| address.returns_to(claim)) {
        claim.recorded_uid.as_ref()
    } else {
        Some(&claim.meta.uid)
    };

    let differs = !claim.meta.has_finalizer(finalizer::CLAIM)
        || provisioner != claim.provisioner.as_ref()
        || recorded != claim.recorded_uid.as_ref();
    if differs {
        let annotations = json!({ annotation::PROVISIONER: provisioner, annotation::UID: recorded });
        let finalizers = finalizers(&claim.meta, finalizer::CLAIM, true);
        plan.patch(claim, json!({ "metadata": { "finalizers": finalizers, "annotations": annotations } }));
    }
    differs
}

fn why_waiting(cx: &Context, claim: &Row<Claim>, vacant: &[Family], drawable: &Drawable) -> Problem {
    let message = match drawable {
        Some(Err(refusal)) if matches!(refusal.reason, Reason::NotEntitled | Reason::AllowanceExhausted) => {
            return refusal.clone();
        }
        Some(Err(unresolved)) => unresolved.message.clone(),
        Some(Ok(_)) if !claim.address_name.is_empty() && claim.family == ClaimFamily::Dual => {
            "addressName is for claims of one family; remove it, or change the family".into()
        }
        Some(Ok(class)) if !claim.address_name.is_empty() => format!(
            "addressName {:?} must be an Available {} address of class {}",
            claim.address_name,
            vacant.iter().join(" or "),
            class.meta.key
        ),
        Some(Ok(class)) => {
            let mut unmatched =
                vacant.iter().filter(|&&family| candidate(cx, claim, &class.meta.key, family).is_none());
            let obstacle = unmatched.find_map(|&family| provisioners::allocate::obstacle(cx, class, family));
            obstacle.unwrap_or_else(|| WAITING.into())
        }
        None => WAITING.into(),
    };
    Problem::new(Reason::WaitingForProvisioning, message)
}

/// Whether nothing stands in the way of a claim that is not bound yet.
pub(crate) fn is_being_bound(claim: &Claim) -> bool {
    condition::find(&claim.status.conditions, BOUND).is_none_or(|said| said.message == WAITING)
}

const WAITING: &str = "waiting for the class's provisioner to supply an address";

fn status(
    cx: &Context,
    claim: &Row<Claim>,
    held: &[&Row<Address>],
    class: Option<Result<&Row<Class>, Problem>>,
    why_waiting: impl FnOnce() -> Problem,
) -> IPAddressClaimStatus {
    let mut status = claim.status.clone();
    let entry = |address: &&Row<Address>| {
        Some(BoundAddress {
            name: address.meta.key.name().into(),
            address: address.ip.as_ref().ok()?.to_string(),
        })
    };
    status.addresses = held.iter().filter_map(entry).collect();
    status.address_list = status.addresses.iter().map(|entry| &entry.address).join(",");

    let is_complete = class.is_none();
    let class = match class {
        Some(class) => class.map(|class| class.meta.key.name()),
        None => Ok(held.first().map_or("", |address| address.class.name())),
    };
    if let Ok(name) = class {
        status.class_name = name.into();
    }
    let resolved =
        verdict(CLASS_RESOLVED, Reason::Resolved, class.map(|name| format!("the class is {name}")));
    resolved.record(&mut status.conditions, claim.meta.generation, cx.now);

    let is_wanted =
        |address: &Address| address.family().is_some_and(|family| claim.family.families().contains(&family));
    let was_bound = matches!(claim.status.phase, Some(ClaimPhase::Bound | ClaimPhase::Lost));
    let (phase, bound) = match held.iter().find(|address| address.is_lost() && is_wanted(address)) {
        None if is_complete => (ClaimPhase::Bound, Ok(format!("holds {}", status.address_list))),
        None if !was_bound => (ClaimPhase::Pending, Err(why_waiting())),
        None => {
            let message = format!("an address is missing: {}", why_waiting().message);
            (ClaimPhase::Lost, Err(Problem::new(Reason::AddressLost, message)))
        }
        Some(lost) => {
            let message = format!(
                "the reservation behind {} has vanished; an admin must restore or delete it",
                lost.meta.key
            );
            let phase = if was_bound { ClaimPhase::Lost } else { ClaimPhase::Pending };
            (phase, Err(Problem::new(Reason::AddressLost, message)))
        }
    };
    status.phase = Some(phase);
    verdict(BOUND, Reason::Bound, bound).record(&mut status.conditions, claim.meta.generation, cx.now);
    status
}
