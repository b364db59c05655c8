//! Adopts addresses that a provider has reserved. A class lists them where a real one would ask a cloud:
//!
//! ```yaml
//! provisioner: reservations.example.com
//! parameters: {eipalloc-1: 192.0.2.7, eipalloc-2: 192.0.2.8}
//! ```

use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use mooring_api::{
    Family,
    address::{ClaimRef, IPAddress, IPAddressSpec, Source},
    claim::{BOUND, IPAddressClaim},
    class::{ACCEPTED, IPAddressClass},
    condition::{self, Verdict},
    keys::{annotation, finalizer},
    range::parse_address,
};
use serde_json::json;

pub(crate) const NAME: &str = "reservations.example.com";
const TEARDOWN: &str = "reservations.example.com/teardown";

/// Does whatever is due. It keeps no state, so it may stop anywhere.
pub(crate) async fn pass(client: &Client) -> kube::Result<()> {
    let classes = Api::<IPAddressClass>::all(client.clone());
    let ledger = Api::<IPAddress>::all(client.clone());
    let claims = Api::<IPAddressClaim>::all(client.clone()).list(&Default::default()).await?;
    let mut addresses = ledger.list(&Default::default()).await?.items;

    for class in
        classes.list(&Default::default()).await?.into_iter().filter(|class| class.spec.provisioner == NAME)
    {
        accept(&classes, &class).await?;
        for claim in claims.iter().filter(|claim| is_handed_over(claim, &class)) {
            for &family in claim.spec.family.families() {
                if let Some(address) = adoption(&class, claim, family, &addresses) {
                    addresses.push(ledger.create(&Default::default(), &address).await?);
                }
            }
        }
    }
    for address in &addresses {
        tear_down(&ledger, address).await?;
    }
    Ok(())
}

async fn accept(classes: &Api<IPAddressClass>, class: &IPAddressClass) -> kube::Result<()> {
    let mut status = class.status.clone().unwrap_or_default();
    let verdict = Verdict::holds(ACCEPTED, "Accepted", "its reservations can be claimed");
    verdict.record(&mut status.conditions, class.metadata.generation, jiff::Timestamp::now());
    if class.status.as_ref() != Some(&status) {
        classes
            .patch_status(
                &class.name_any(),
                &PatchParams::default(),
                &Patch::Merge(json!({ "status": status })),
            )
            .await?;
    }
    Ok(())
}

fn is_handed_over(claim: &IPAddressClaim, class: &IPAddressClass) -> bool {
    let conditions = claim.status.as_ref().map_or(&[][..], |status| &status.conditions);
    // The ledger has not checked the allowance for an edit that it has not observed.
    condition::find(conditions, BOUND)
        .is_some_and(|said| said.observed_generation == claim.metadata.generation)
        && claim.annotations().get(annotation::PROVISIONER).is_some_and(|name| name == NAME)
        && claim.status.as_ref().is_some_and(|status| status.class_name == class.name_any())
        && claim.spec.address_name.is_empty()
        && claim.metadata.deletion_timestamp.is_none()
}

/// The address to create for one family of the claim, if that is vacant and a reservation is free.
fn adoption(
    class: &IPAddressClass,
    claim: &IPAddressClaim,
    family: Family,
    existing: &[IPAddress],
) -> Option<IPAddress> {
    let claim_ref = ClaimRef { namespace: claim.namespace()?, name: claim.name_any(), uid: claim.uid()? };
    let known = || {
        existing
            .iter()
            .filter_map(|address| Some((parse_address(&address.spec.address).ok()?, &address.spec)))
    };
    if known().any(|(ip, spec)| Family::of(ip) == family && spec.claim_ref.as_ref() == Some(&claim_ref)) {
        return None;
    }
    let mut reservations =
        class.spec.parameters.iter().filter_map(|(id, ip)| Some((id, parse_address(ip.as_str()?).ok()?)));
    let (id, ip) =
        reservations.find(|&(_, ip)| Family::of(ip) == family && known().all(|(taken, _)| taken != ip))?;

    let spec = IPAddressSpec {
        class_name: class.name_any(),
        address: ip.to_string(),
        reclaim_policy: class.spec.reclaim_policy,
        claim_ref: Some(claim_ref),
        source: Source::provider(id),
        overrides: None,
    };
    let mut address = IPAddress::new(&IPAddress::name_for(ip), spec);
    address.finalizers_mut().push(TEARDOWN.into());
    Some(address)
}

/// Once the ledger has let a deleted address go, a real provisioner would free its reservation here.
async fn tear_down(ledger: &Api<IPAddress>, address: &IPAddress) -> kube::Result<()> {
    let has = |name: &str| address.finalizers().iter().any(|finalizer| finalizer == name);
    if address.metadata.deletion_timestamp.is_some() && has(TEARDOWN) && !has(finalizer::ADDRESS) {
        let others: Vec<_> = address.finalizers().iter().filter(|finalizer| *finalizer != TEARDOWN).collect();
        let patch =
            json!({ "metadata": { "resourceVersion": address.resource_version(), "finalizers": others } });
        ledger.patch(&address.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
    }
    Ok(())
}
