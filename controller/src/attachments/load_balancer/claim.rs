//! An attachment's claim: the one that it names, or the one minted for it.

use itertools::Itertools;
use jiff::Timestamp;
use mooring_api::{
    Family, Reason,
    claim::{BOUND, ClaimFamily},
    condition,
    keys::annotation,
};
use serde_json::json;

use super::Parts;
use crate::{
    association::Applicant,
    attachments::{
        member::Stop,
        owned::{self, confirm_loss},
    },
    decision::{Context, Plan, Problem},
    index::{Attachment, Claim, Class, Key, Link, Row},
    ledger::{self, restore::patience},
};

pub(super) fn find<'a>(cx: &Context<'a>, attachment: &Row<Attachment>) -> Option<&'a Row<Claim>> {
    let claim = match attachment.named_claim() {
        Some(name) => cx.index.claims.get(&attachment.meta.key.sibling(name)),
        // One whose owner reference has been removed, so that it outlives the attachment, is still its.
        None => live(cx, attachment, &Link::owner(&attachment.meta.uid)).min_by_key(|claim| {
            (claim.meta.key.name() != attachment.status.claim_name, claim.meta.seniority())
        }),
    };
    claim.filter(|claim| !claim.meta.deleting)
}

/// The claims under `link` that are of the attachment's namespace and are not being deleted.
fn live<'a>(
    cx: &Context<'a>,
    attachment: &Row<Attachment>,
    link: &Link,
) -> impl Iterator<Item = &'a Row<Claim>> + use<'a> {
    let key = attachment.meta.key.clone();
    let claims = cx.index.claims.linked(link);
    claims.filter(move |claim| claim.meta.key.namespace() == key.namespace() && !claim.meta.deleting)
}

/// A claim that was minted for an attachment that has gone, and that has or had this one's addresses.
fn predecessor<'a>(cx: &Context<'a>, attachment: &Row<Attachment>) -> Option<&'a Row<Claim>> {
    let is_minters =
        |ip, uid: &String| cx.index.attachments.linked(&Link::Ip(ip)).any(|it| it.meta.uid == *uid);
    let orphans = attachment.recorded_addresses.iter().flat_map(|&ip| {
        live(cx, attachment, &Link::Ip(ip)).filter(move |claim| {
            claim.meta.controller().is_none()
                && claim.attachment_uid.as_ref().is_some_and(|uid| !is_minters(ip, uid))
        })
    });
    orphans.max_by_key(|claim| (claim.is_bound(), claim.meta.seniority()))
}

pub(super) enum Recovery<'a> {
    Adopt(&'a Row<Claim>),
    WaitUntil(Timestamp),
}

/// What an attachment that came from a backup does instead of minting a claim.
pub(super) fn restore<'a>(cx: &Context<'a>, attachment: &Row<Attachment>) -> Option<Recovery<'a>> {
    if attachment.named_claim().is_some() {
        return None;
    }
    if let Some(claim) = predecessor(cx, attachment) {
        return Some(Recovery::Adopt(claim));
    }
    let old_uid = attachment.recorded_uid.as_ref().filter(|uid| **uid != attachment.meta.uid)?;
    let orphans =
        live(cx, attachment, &Link::owner(old_uid)).filter(|claim| claim.meta.controller().is_none());
    match orphans.max_by_key(|claim| claim.meta.seniority()) {
        Some(claim) => Some(Recovery::Adopt(claim)),
        None => patience(cx, &attachment.meta).map(Recovery::WaitUntil),
    }
}

pub(super) fn obtain<'a>(
    cx: &Context<'a>,
    parts: &Parts<'a>,
    plan: &mut Plan,
) -> Result<&'a Row<Claim>, Stop> {
    let attachment = parts.attachment;
    let family = parts.asked.family;
    match (parts.claim, attachment.named_claim()) {
        // It was minted in place of a restored claim that has come after all.
        (Some(claim), None) if claim.status.addresses.is_empty() && predecessor(cx, attachment).is_some() => {
            plan.delete(claim);
            Err(Stop::Wait(Problem::new(Reason::ClaimPending, "taking back the restored claim")))
        }
        (Some(claim), _) => {
            check_unchanged(attachment, claim).map_err(Stop::Withdraw)?;
            if let Some(family) = family.filter(|&family| family != claim.family) {
                let message = format!(
                    "the attachment is {family} and claim {} is {}; make them agree",
                    claim.meta.key.name(),
                    claim.family
                );
                return Err(Stop::Withdraw(Problem::new(Reason::FamilyConflict, message)));
            }
            let class = ledger::resolve_class(cx.index, claim).ok();
            check_family(cx, claim.family, class).map(|()| claim)
        }
        (None, Some(name)) => {
            let message = format!("there is no IPAddressClaim {name:?} in this namespace; create it");
            Err(Stop::Wait(Problem::new(Reason::ClaimNotFound, message)))
        }
        (None, None) => {
            let class = match parts.asked.class_name.as_deref().unwrap_or_default() {
                "" => ledger::default_class(cx.index).ok(),
                name => cx.index.classes.named(name),
            };
            check_family(cx, family.unwrap_or_default(), class)?;
            mint(cx, parts, plan);
            let message = "waiting for the claim to be restored or minted";
            Err(Stop::Wait(Problem::new(Reason::ClaimPending, message)))
        }
    }
}

/// A claim that was deleted and made again is a new object, which cannot know what the old one had.
fn check_unchanged(attachment: &Attachment, claim: &Row<Claim>) -> Result<(), Problem> {
    let mut pairs = claim.wanted_ips().cartesian_product(&attachment.recorded_addresses);
    let Some((now, before)) =
        pairs.find(|&(now, &before)| Family::of(now) == Family::of(before) && now != before)
    else {
        return Ok(());
    };
    let message = format!(
        "the attachment had {before}, and claim {} now has {now}; remove the attachment's annotation {} to use that",
        claim.meta.key.name(),
        annotation::ADDRESSES
    );
    Err(Problem::new(Reason::AddressLost, message))
}

fn check_family(cx: &Context, wanted: ClaimFamily, class: Option<&Row<Class>>) -> Result<(), Stop> {
    if class.is_some_and(|class| class.needs_no_family()) {
        return Ok(());
    }
    let present: Vec<_> = cx.index.service_ranges().map(|net| Family::of(net.addr())).collect();
    match wanted.families().iter().find(|family| !present.is_empty() && !present.contains(family)) {
        Some(family) => {
            let message =
                format!("this cluster has no {family} Services; use the other family, or a routed class");
            Err(Stop::Wait(Problem::new(Reason::FamilyUnavailable, message)))
        }
        None => Ok(()),
    }
}

fn mint(cx: &Context, parts: &Parts, plan: &mut Plan) {
    let Parts { attachment, asked, .. } = *parts;
    let annotations = json!({ annotation::ATTACHMENT_UID: attachment.meta.uid });
    match restore(cx, attachment) {
        Some(Recovery::WaitUntil(time)) => plan.revisit_at(time),
        Some(Recovery::Adopt(claim)) => {
            let owners: Vec<_> =
                claim.meta.owners.iter().cloned().chain([attachment.as_controller()]).collect();
            let message = format!(
                "took back claim {}, which the attachment had when it was backed up",
                claim.meta.key.name()
            );
            plan.confirm(&cx.index.attachments, &attachment.meta.key);
            let patch = json!({ "metadata": { "annotations": annotations, "ownerReferences": owners } });
            plan.patch(claim, patch).then_note(attachment, Reason::Restored, message);
        }
        None => {
            confirm_loss(&cx.index.claims, attachment, &attachment.status.claim_name, None, plan);
            let mut metadata = owned::metadata(attachment);
            metadata["annotations"] = annotations;
            let had = &attachment.recorded_addresses;
            if !had.is_empty() {
                metadata["annotations"][annotation::ADDRESSES] = had.iter().join(",").into();
            }
            let spec = json!({
                "className": asked.class_name.as_deref().unwrap_or_default(),
                "family": asked.family.unwrap_or_default(),
            });
            let message = "minted a claim, which is deleted with the attachment".into();
            let request = plan.create::<Claim>(attachment.meta.key.namespace(), metadata, spec);
            request.then_note(attachment, Reason::ClaimMinted, message);
        }
    }
}

/// The live Service, other than the attachment's own, that has the claim's addresses.
pub(super) fn other_user(cx: &Context, parts: &Parts, claim: &Row<Claim>) -> Option<Key> {
    let users =
        claim.published().filter_map(|(key, _)| cx.index.service_using(cx.index.addresses.get(&key)?));
    users.filter(|user| parts.services.all.iter().all(|own| own.meta.key != *user)).find(|user| {
        let service = cx.index.services.get(user);
        service.is_some_and(|service| {
            !service.meta.deleting && Applicant::of(cx, service).claim().as_ref() == Some(&claim.meta.key)
        })
    })
}

/// Whether the claim has an address for a Service. An allocator gives one that has none an unreserved one.
pub(super) fn has_address(cx: &Context, claim: &Row<Claim>) -> bool {
    let is_usable = |(key, _)| cx.index.addresses.get(&key).is_some_and(|address| !address.is_lost());
    claim.is_bound() || claim.published().any(is_usable)
}

pub(super) fn check_bound(claim: &Row<Claim>) -> Result<(), Stop> {
    if claim.is_bound() {
        return Ok(());
    }
    let said = condition::find(&claim.status.conditions, BOUND);
    let refusal = said.and_then(|said| said.reason.parse().ok());
    let reason = refusal.filter(|reason| {
        matches!(reason, Reason::NotEntitled | Reason::AllowanceExhausted | Reason::AddressLost)
    });
    let message = format!(
        "claim {} is not Bound: {}",
        claim.meta.key.name(),
        said.map_or("it is new", |said| &said.message)
    );
    Err(Stop::Wait(Problem::new(reason.unwrap_or(Reason::ClaimPending), message)))
}
