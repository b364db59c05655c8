//! A claim's life: its class, the addresses that it shows, and its deletion.

use itertools::Itertools;
use jiff::SignedDuration;
use mooring_api::{
    Family, Reason,
    claim::{BOUND, BoundAddress, CLASS_RESOLVED, ClaimFamily, ClaimPhase, IPAddressClaimStatus},
    condition,
    keys::{annotation, finalizer},
    record,
};
use serde_json::json;

use super::{
    allocate, choice, naming, occupant, resolve_class, restore,
    supply::{self, Supplies, Supply},
    vacant_families,
};
use crate::{
    decision::{Context, Lock, Plan, Problem, finalizers, verdict},
    index::{Address, Claim, Class, Draw, Key, Provisioner, Row},
    provisioners,
};

pub(crate) fn reconcile(cx: &Context, claim: &Row<Claim>, plan: &mut Plan) {
    // What the claim shows is its own until the API server itself says otherwise.
    let addresses = &cx.index.addresses;
    let is_doubted = |key: &Key| !addresses.get(key).is_some_and(|address| is_shown_by(address, claim));
    claim.published().map(|(key, _)| key).filter(is_doubted).for_each(|key| plan.confirm(addresses, &key));
    if claim.meta.deleting {
        finish_deletion(cx, claim, plan);
    } else {
        bind(cx, claim, plan);
    }
    plan.clear_unless_writing();
}

fn is_shown_by(address: &Row<Address>, claim: &Row<Claim>) -> bool {
    address.is_bound_to(claim)
        && address.provisional.is_none()
        && address.ledger_reason() == Some(Reason::Bound)
}

fn finish_deletion(cx: &Context, claim: &Row<Claim>, plan: &mut Plan) {
    let is_kept = |address: &Row<Address>| {
        address.is_released() && (claim.meta.controller().is_none() || address.is_minted)
    };
    let is_reclaimed =
        |address: &Row<Address>| !address.is_bound_to(claim) || address.meta.deleting || is_kept(address);
    if naming(cx.index, claim).all(is_reclaimed) {
        plan.set_finalizer(claim, finalizer::CLAIM, false);
    }
}

/// The addresses that the claim's status is to show.
fn held<'a>(cx: &Context<'a>, claim: &Row<Claim>) -> Vec<&'a Row<Address>> {
    let occupants = Family::ALL.into_iter().filter_map(|family| occupant(cx.index, claim, family));
    occupants.filter(|address| is_shown_by(address, claim)).sorted_by_key(|it| &it.meta.key).collect()
}

/// The class of a claim that lacks an address, or why it has none.
type OpenClass<'a> = Option<Result<&'a Row<Class>, Problem>>;

fn open_class<'a>(cx: &Context<'a>, claim: &Row<Claim>, held: &[&Row<Address>]) -> OpenClass<'a> {
    let is_held = |&family: &Family| held.iter().any(|it| it.family() == Some(family));
    (!claim.family.families().iter().all(is_held)).then(|| resolve_class(cx.index, claim))
}

fn bind(cx: &Context, claim: &Row<Claim>, plan: &mut Plan) {
    let held = held(cx, claim);
    let class = open_class(cx, claim, &held);
    let drawable = drawable(cx, claim, &class);

    restore::awaits_address(cx, claim).into_iter().for_each(|end| plan.revisit_at(end));
    let provisioner = provisioner(cx, claim, class.clone().and_then(Result::ok), &drawable, plan);
    if set_metadata(cx, claim, &held, provisioner, plan) {
        return;
    }
    // After a rollback, the index may hold a binding that the API server has forgotten.
    let is_new = |address: &&&Row<Address>| address.ip.as_ref().is_ok_and(|&ip| !claim.shows(ip));
    held.iter().filter(is_new).for_each(|address| plan.confirm(&cx.index.addresses, &address.meta.key));
    let obstacle = class.as_ref().and_then(|_| obstacle(cx, claim, &drawable));
    let is_unobstructed = obstacle.is_none();
    let status = status(cx, claim, &held, class, obstacle);
    if plan.set_status(claim, &claim.status, &status).is_some() {
        return;
    }
    let Some(Ok((class, supplies))) = drawable else { return };
    // To follow the class's free addresses would wake every waiting claim at every allocation.
    let is_allocated = supplies.iter().any(|(_, supply)| matches!(supply, Supply::New));
    if is_allocated && Provisioner::of(cx, class).is_some() {
        let pause = if is_unobstructed && is_waiting(claim) {
            // Less often with age, or a backlog's claims would keep the controller from binding them.
            let age = cx.now.duration_since(claim.meta.created);
            age.clamp(SignedDuration::from_secs(1), allocate::RECHECK)
        } else {
            allocate::RECHECK
        };
        plan.revisit_at(cx.now + pause);
    }
    draw(cx, claim, &supplies, plan);
}

/// Takes an address that exists.
fn draw(cx: &Context, claim: &Row<Claim>, supplies: &[(Family, Supply)], plan: &mut Plan) {
    let existing = supplies.iter().find_map(|(_, supply)| match *supply {
        Supply::Resting(address) => Some((address, None)),
        Supply::Available(address) => Some((address, Some(Draw::Matched.to_string()))),
        _ => None,
    });
    let Some((address, provisional)) = existing else { return };
    let key = &claim.meta.key;
    plan.locks.push(Lock::Class(address.class.clone()));
    // Only a provisional draw can be undone.
    if provisional.is_none() {
        plan.confirm(&cx.index.claims, key);
    }
    let request = plan.patch(
        address,
        json!({
            "metadata": { "annotations": { annotation::PROVISIONAL: provisional } },
            "spec": { "claimRef": { "namespace": key.namespace(), "name": key.name(), "uid": claim.meta.uid } },
        }),
    );
    if let Some(ip) = claim.recorded.iter().find(|&&ip| address.ip == Ok(ip)) {
        request.then_note(claim, Reason::Restored, format!("took back {ip}, which the claim records"));
    }
}

/// The class that a claim with a vacant family may draw from, and what it offers, or why it may not.
type Drawable<'a> = Option<Result<(&'a Row<Class>, Supplies<'a>), Problem>>;

fn drawable<'a>(cx: &Context<'a>, claim: &Row<Claim>, class: &OpenClass<'a>) -> Drawable<'a> {
    let class = class.clone().filter(|_| !vacant_families(cx.index, claim).is_empty())?;
    Some(class.and_then(|class| Ok((class, supply::of(cx, claim, class)?))))
}

/// Our provisioners check allowances and records themselves. Any other acts on the annotation alone.
fn provisioner<'a>(
    cx: &Context,
    claim: &'a Row<Claim>,
    class: Option<&'a Row<Class>>,
    drawable: &Drawable<'a>,
    plan: &mut Plan,
) -> Option<&'a String> {
    let is_open = |(_, supply): &(Family, Supply)| matches!(supply, Supply::New | Supply::Available(_));
    match (class, drawable) {
        (Some(class), _) if Provisioner::of(cx, class).is_some() => Some(&class.provisioner),
        (_, Some(Ok((class, supplies)))) if supplies.iter().all(is_open) => {
            plan.locks.push(Lock::Class(class.meta.key.clone()));
            Some(&class.provisioner)
        }
        _ => claim.provisioner.as_ref().filter(|name| Provisioner::named(cx, name).is_some()),
    }
}

/// Returns whether it has planned a write.
fn set_metadata(
    cx: &Context,
    claim: &Row<Claim>,
    held: &[&Row<Address>],
    provisioner: Option<&String>,
    plan: &mut Plan,
) -> bool {
    let is_restoring = restore::awaits_address(cx, claim).is_some()
        || naming(cx.index, claim).any(|address| restore::returns_to(cx.index, address, claim));
    let uid = if is_restoring { claim.recorded_uid.as_ref() } else { Some(&claim.meta.uid) };
    let expected = Family::ALL.into_iter().filter_map(|family| claim.expected(family));
    let ips =
        expected.chain(held.iter().filter_map(|address| address.ip.clone().ok())).unique().collect_vec();
    let record = record::write(&claim.meta.key, &ips);
    let owners = claim.restored_from().map(|_| restore::live_owners(cx.index, &claim.meta));
    let owners = owners.filter(|live| live.len() < claim.meta.owners.len());

    let differs = !claim.meta.has_finalizer(finalizer::CLAIM)
        || provisioner != claim.provisioner.as_ref()
        || uid != claim.recorded_uid.as_ref()
        || record != claim.record
        || owners.is_some();
    if differs {
        let annotations = json!({ annotation::PROVISIONER: provisioner, annotation::UID: uid, annotation::ADDRESSES: record });
        let finalizers = finalizers(&claim.meta, finalizer::CLAIM, true);
        let mut metadata = json!({ "finalizers": finalizers, "annotations": annotations });
        if let Some(owners) = owners {
            // The attachment that has just adopted it may be newer than the index.
            let controller = claim.meta.controller().filter(|it| it.kind == "EndpointAttachment");
            if let Some(attachment) = controller.filter(|_| cx.settings.attachments) {
                plan.confirm(&cx.index.attachments, &claim.meta.key.sibling(&attachment.name));
            }
            metadata["ownerReferences"] = json!(owners);
        }
        plan.patch(claim, json!({ "metadata": metadata }));
    }
    differs
}

/// What keeps a claim from its address, other than that the provisioner has yet to supply it.
fn obstacle(cx: &Context, claim: &Row<Claim>, drawable: &Drawable) -> Option<Problem> {
    let supplies = drawable.iter().flatten().flat_map(|(_, supplies)| supplies);
    let is_missing = |&&family: &&Family| {
        let is_supplied =
            |(of, supply): &(Family, Supply)| *of == family && !matches!(supply, Supply::Nothing);
        occupant(cx.index, claim, family).is_none() && !supplies.clone().any(is_supplied)
    };
    let missing = claim.family.families().iter().filter(is_missing).filter_map(|&it| claim.expected(it));
    let missing = missing.map(|ip| ip.to_string()).join(" and ");
    if !missing.is_empty() {
        let refusal = drawable.as_ref().and_then(|it| it.as_ref().err());
        let message = format!(
            "the claim had {missing}, and takes no other; ask an admin to restore that, or remove the \
             annotation {} to take another{}",
            annotation::ADDRESSES,
            refusal.map(|refusal| format!(". Also, {}", refusal.message)).unwrap_or_default()
        );
        return Some(Problem::new(Reason::AddressLost, message));
    }
    let message = match drawable {
        Some(Err(refusal)) if matches!(refusal.reason, Reason::NotEntitled | Reason::AllowanceExhausted) => {
            return Some(refusal.clone());
        }
        Some(Err(unresolved)) => unresolved.message.clone(),
        _ if cx.index.is_surveying() => {
            "etcd has been restored, and some node has yet to say which addresses it serves; \
             an admin can see which with kubectl mooring doctor"
                .into()
        }
        Some(Ok(_)) if !claim.address_name.is_empty() && claim.family == ClaimFamily::Dual => {
            "addressName is for claims of one family; remove it, or change the family".into()
        }
        Some(Ok((class, _))) if !claim.address_name.is_empty() => format!(
            "addressName {:?} must be an Available {} address of class {}",
            claim.address_name, claim.family, class.meta.key
        ),
        Some(Ok((class, supplies))) => {
            let mut new = supplies.iter().filter(|(_, supply)| matches!(supply, Supply::New));
            new.find_map(|&(family, _)| choice::obstacle(cx, class, family))?
        }
        None => return None,
    };
    Some(Problem::new(Reason::WaitingForProvisioning, message))
}

/// Whether nothing stands in the way of a claim that is not bound yet.
pub(crate) fn is_being_bound(cx: &Context, claim: &Row<Claim>) -> bool {
    if condition::find(&claim.status.conditions, BOUND).is_none() {
        return true;
    }
    let drawable = || drawable(cx, claim, &open_class(cx, claim, &held(cx, claim)));
    cx.settings.ledger && is_waiting(claim) && obstacle(cx, claim, &drawable()).is_none()
}

fn is_waiting(claim: &Claim) -> bool {
    let bound = condition::find(&claim.status.conditions, BOUND);
    bound.is_some_and(|it| it.reason.parse() == Ok(Reason::WaitingForProvisioning))
}

const WAITING: &str = "waiting for the class's provisioner to supply an address";

fn status(
    cx: &Context,
    claim: &Row<Claim>,
    held: &[&Row<Address>],
    class: OpenClass,
    obstacle: Option<Problem>,
) -> IPAddressClaimStatus {
    let mut status = claim.status.clone();
    let entry = |address: &&Row<Address>| {
        Some(BoundAddress {
            name: address.meta.key.name().into(),
            address: address.allocation()?.to_string(),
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
        None => match obstacle.unwrap_or_else(|| Problem::new(Reason::WaitingForProvisioning, WAITING)) {
            lost if lost.reason == Reason::AddressLost => (ClaimPhase::Lost, Err(lost)),
            why if was_bound => {
                let message = format!("an address is missing: {}", why.message);
                (ClaimPhase::Lost, Err(Problem::new(Reason::AddressLost, message)))
            }
            why => (ClaimPhase::Pending, Err(why)),
        },
        Some(lost) => {
            let name = &lost.meta.key;
            let message = match lost.ip.as_ref().ok().and_then(|&ip| provisioners::reservation(cx, ip)) {
                Some(reason) => format!("{name} is reserved: {reason}; delete the claim and make another"),
                None => {
                    format!("the reservation behind {name} has vanished; an admin must restore or delete it")
                }
            };
            let phase = if was_bound { ClaimPhase::Lost } else { ClaimPhase::Pending };
            (phase, Err(Problem::new(Reason::AddressLost, message)))
        }
    };
    status.phase = Some(phase);
    status.observed_generation = claim.meta.generation;
    for type_ in [BOUND, condition::READY] {
        verdict(type_, Reason::Bound, bound.clone()).record(
            &mut status.conditions,
            claim.meta.generation,
            cx.now,
        );
    }
    status
}
