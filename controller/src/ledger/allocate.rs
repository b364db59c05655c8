//! Creates an address for a claim that no existing one can serve, if its class is of one of our provisioners.

use std::net::IpAddr;

use jiff::SignedDuration;
use mooring_api::{
    Family, Reason,
    address::{ClaimRef, IPAddress, IPAddressSpec, Source},
    keys::annotation,
};
use serde_json::json;

use super::{
    choice::choose,
    supply::{self, Supply},
};
use crate::{
    decision::{Context, Lock, Plan},
    index::{Address, Claim, Class, Draw, Provisioner, Row},
};

pub(crate) fn reconcile(cx: &Context, claim: &Row<Claim>, plan: &mut Plan) {
    if claim.meta.deleting || !claim.address_name.is_empty() || claim.vacancies() == 0 {
        return;
    }
    let Some(class) = claim.class().and_then(|key| cx.index.classes.get(&key)) else { return };
    let is_handed_over = claim.provisioner.as_ref() == Some(&class.provisioner);
    let provisioner = Provisioner::of(cx, class).filter(|_| is_handed_over && class.is_accepted());
    let Some(provisioner) = provisioner else { return };
    for (family, supply) in supply::of(cx, claim, class).unwrap_or_default() {
        let chosen = match supply {
            Supply::New => choose(cx, provisioner, class, family),
            Supply::Stranded(ip) => Ok(ip),
            Supply::Resting(_) | Supply::Available(_) | Supply::Nothing => continue,
        };
        match chosen {
            Ok(ip) => return create(cx, provisioner, class, claim, ip, plan),
            Err(why) => {
                plan.warn(claim, Reason::PoolExhausted, why);
                plan.revisit_at(cx.now + RECHECK);
            }
        }
    }
}

/// A deleted address wakes the claims that wait. This is for one that a Service or a NATMap lets go.
pub(super) const RECHECK: SignedDuration = SignedDuration::from_secs(30);

fn create(
    cx: &Context,
    provisioner: Provisioner,
    class: &Row<Class>,
    claim: &Row<Claim>,
    ip: IpAddr,
    plan: &mut Plan,
) {
    let key = &claim.meta.key;
    let uid = claim.meta.uid.clone();
    let spec = IPAddressSpec {
        class_name: class.meta.key.name().into(),
        address: class.allocation_at(ip).to_string(),
        reclaim_policy: class.reclaim_policy,
        claim_ref: Some(ClaimRef { namespace: key.namespace().into(), name: key.name().into(), uid }),
        source: Source::from_class(),
        overrides: None,
    };
    let mut metadata = json!({ "name": IPAddress::name_for(ip), "finalizers": [provisioner.finalizer()] });
    if cx.settings.ledger {
        metadata["annotations"][annotation::PROVISIONAL] = Draw::Created.to_string().into();
    }
    plan.locks.push(Lock::Class(class.meta.key.clone()));
    plan.create::<Address>("", metadata, json!(spec));

    if provisioner == Provisioner::BuiltIn {
        let others =
            class.last_addresses.iter().copied().filter(|&other| Family::of(other) != Family::of(ip));
        plan.patch_status(class, json!({ "lastAddresses": others.chain([ip]).collect::<Vec<_>>() }));
    }
}
