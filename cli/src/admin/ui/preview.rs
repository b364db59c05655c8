//! A few addresses, read object by object, for the seconds that a large cluster's first lists take.

use anyhow::Result;
use futures::future::try_join_all;
use itertools::Itertools;
use k8s_openapi::api::core::v1::Service;
use kube::{Api, Resource, ResourceExt, api::ListParams};
use mooring_api::{
    address::{Association, IPAddress},
    attachment::EndpointAttachment,
    claim::IPAddressClaim,
    routed::Allocation,
};

use crate::{
    cluster::{self, Cluster, plain},
    holding::{Inventory, if_installed},
};

const PREVIEWED: u32 = 20;
/// With fewer addresses, the lists come about as soon.
const LARGE: i64 = 500;

/// `None` in a small cluster.
pub(super) async fn first_few(cluster: &Cluster) -> Result<Option<Inventory>> {
    let api = Api::<IPAddress>::all(cluster.client.clone());
    let page = api.list(&ListParams::default().limit(PREVIEWED)).await.map_err(plain)?;
    if page.metadata.remaining_item_count < Some(LARGE) {
        return Ok(None);
    }
    of_records(cluster, &page.items).await.map(Some)
}

/// The IPAddress of an address, if it has one.
pub(super) async fn record(cluster: &Cluster, address: Allocation) -> Result<Vec<IPAddress>> {
    if_installed(cluster.list_by("metadata.name", &IPAddress::name_for(address.first())).await)
}

pub(super) async fn of_records(cluster: &Cluster, records: &[IPAddress]) -> Result<Inventory> {
    // A dual-stack pair has one claim.
    let records = records.iter().unique_by(|it| it.spec.claim_ref.as_ref().map(|claim| &claim.uid));
    let mut inventory = Inventory::default();
    for (claim, service, attachment) in try_join_all(records.map(|it| follow(cluster, it))).await? {
        inventory.claims.extend(claim);
        inventory.services.extend(service);
        inventory.attachments.extend(attachment);
    }
    Ok(inventory)
}

async fn follow(
    cluster: &Cluster,
    record: &IPAddress,
) -> Result<(Option<IPAddressClaim>, Option<Service>, Option<EndpointAttachment>)> {
    let Some(held) = &record.spec.claim_ref else { return Ok(Default::default()) };
    let user = record.status.as_ref().and_then(|status| status.associated_to.as_ref());
    let user = user.filter(|user| user.kind == Association::SERVICE).map(|user| user.name.as_str());
    let claim: Option<IPAddressClaim> = get(cluster, &held.namespace, Some(&held.name)).await?;
    let service: Option<Service> = get(cluster, &held.namespace, user).await?;
    let mut owners = service
        .iter()
        .flat_map(ResourceExt::owner_references)
        .chain(claim.iter().flat_map(ResourceExt::owner_references));
    let owner =
        owners.find(|owner| owner.kind == EndpointAttachment::kind(&())).map(|owner| owner.name.as_str());
    let attachment = get(cluster, &held.namespace, owner).await?;
    Ok((claim, service, attachment))
}

/// A reference is someone's text, and only a valid name may become part of a URL.
async fn get<K>(cluster: &Cluster, namespace: &str, name: Option<&str>) -> Result<Option<K>>
where
    K: cluster::Kind<Scope = kube::core::NamespaceResourceScope>,
{
    match (cluster::name(namespace), name.map(cluster::name)) {
        (Ok(namespace), Some(Ok(name))) => cluster.get_in(&namespace, &name).await,
        _ => Ok(None),
    }
}
