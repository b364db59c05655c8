//! Objects that come from a backup: they have new UIDs, and arrive in any order.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use crate::{
    decision::Context,
    index::{Address, Claim, Index, Meta, Row},
};

/// How long a restored object waits for the next one, if nothing tells it what to wait for.
const PATIENCE: SignedDuration = SignedDuration::from_secs(30);

/// The end of that wait, unless it has passed.
pub(crate) fn patience(cx: &Context, restored: &Meta) -> Option<Timestamp> {
    restored.created.checked_add(PATIENCE).ok().filter(|&end| cx.now < end)
}

/// Until when a restored claim that records no address waits for one to name it.
pub(super) fn awaits_address(cx: &Context, claim: &Row<Claim>) -> Option<Timestamp> {
    let is_copy = claim.record.is_some() && claim.recorded.is_empty();
    let lacks_record = claim.family.families().iter().any(|&family| claim.expected(family).is_none());
    patience(cx, &claim.meta).filter(|_| claim.restored_from().is_some() && lacks_record && !is_copy)
}

/// Whether the claim, which the address names, is the one that held it when both were backed up.
/// The admin who restored the address has vouched for that. Any other is drawn like a resting one.
pub(super) fn returns_to(index: &Index, address: &Row<Address>, claim: &Row<Claim>) -> bool {
    let Ok(ip) = address.ip else { return false };
    let had_uid = claim.restored_from().is_some_and(|old| address.claim_uids().any(|uid| uid == old));
    (had_uid || claim.recorded.contains(&ip))
        && address.claim_uid != claim.meta.uid
        && !address.meta.deleting
        && claim.accepts(address)
        && !address.is_known
        && !address.is_held()
        && !index.is_stranded_elsewhere(ip, claim.meta.key.namespace())
}

/// The owners that exist. The garbage collector would delete a restored object for those of its backup.
pub(crate) fn live_owners<'a>(index: &Index, meta: &'a Meta) -> Vec<&'a OwnerReference> {
    let is_live = |owner: &&OwnerReference| {
        let key = meta.key.sibling(&owner.name);
        let present = match &*owner.kind {
            "EndpointAttachment" => index.attachments.get(&key).map(|it| &it.meta),
            "HelmRelease" => index.releases.get(&key).map(|it| &it.meta),
            "VirtualMachine" => index.vms.get(&key).map(|it| &it.meta),
            "Service" => index.services.get(&key).map(|it| &it.meta),
            _ => None,
        };
        present.is_some_and(|present| present.uid == owner.uid)
    };
    meta.owners.iter().filter(is_live).collect()
}
