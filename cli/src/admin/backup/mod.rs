//! `backup` and `restore`: the classes, addresses, claims and attachments, as one file.

mod file;
mod restore;

use anyhow::{Result, ensure};
use file::File;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{ResourceExt, api::DynamicObject};
use mooring_api::{
    address::{BOUND, IPAddress},
    attachment::EndpointAttachment,
    claim::IPAddressClaim,
    class::IPAddressClass,
    keys::annotation,
    record,
    routed::Allocation,
};
pub(crate) use restore::Restore;
use serde_json::json;

use super::path;
use crate::{
    cluster::Cluster,
    holding::if_installed,
    output::{self, Output},
};

pub(crate) async fn backup(cluster: &Cluster, output: Output) -> Result<()> {
    ensure!(
        cluster.chosen_namespace.is_none(),
        "a backup covers every namespace; give --namespace to restore"
    );
    ensure!(!output.is_yaml(), "a backup is always JSON; leave out --output");
    // Each is listed before what it depends on, so that nothing in the backup lacks that.
    let mut attachments = if_installed(cluster.list_untyped::<EndpointAttachment>().await)?;
    let mut claims = cluster.list_untyped::<IPAddressClaim>().await?;
    let mut addresses = cluster.list_untyped::<IPAddress>().await?;
    let classes = cluster.list_untyped::<IPAddressClass>().await?;

    addresses.retain(is_settled);
    for objects in [&mut claims, &mut attachments] {
        objects.retain(|object| object.metadata.deletion_timestamp.is_none());
        objects.iter_mut().for_each(record_identity);
    }
    // The oldest attachment of a workload is its primary, so they must be made again in their order.
    attachments.sort_by_key(|it| {
        let sequence = it.annotations().get(annotation::SEQUENCE).and_then(|text| text.parse::<u64>().ok());
        (it.creation_timestamp(), sequence)
    });
    let objects: Vec<_> = [classes, addresses, claims, attachments].into_iter().flatten().map(bare).collect();
    output::json_document(&File::new(&objects, Timestamp::now()))
}

/// Whether the address is neither being drawn nor on its way out.
fn is_settled(address: &DynamicObject) -> bool {
    let mut conditions = address.data["status"]["conditions"].as_array().into_iter().flatten();
    let is_bound = conditions.any(|it| it["type"] == BOUND && it["status"] == "True");
    !address.annotations().contains_key(annotation::PROVISIONAL)
        && (is_bound || address.metadata.deletion_timestamp.is_none())
}

/// Writes the annotations that the controller may not have written yet, as a restore loses the status.
fn record_identity(object: &mut DynamicObject) {
    let shown = object.data["status"]["addressList"].as_str().unwrap_or_default().split(',');
    let shown: Vec<_> = shown.filter_map(|ip| ip.parse().ok()).map(Allocation::first).collect();
    let addresses = record::write(path(object), &shown).filter(|_| record::read(&object.metadata).is_empty());
    let marks = [(annotation::ADDRESSES, addresses), (annotation::UID, object.uid())];
    object.annotations_mut().extend(marks.into_iter().filter_map(|(key, value)| Some((key.into(), value?))));
}

/// Without all that belongs to one life of the object: its UID, owners, finalizers and status.
fn bare(DynamicObject { types, metadata, data }: DynamicObject) -> DynamicObject {
    let ObjectMeta { namespace, name, labels, annotations, .. } = metadata;
    let metadata = ObjectMeta { namespace, name, labels, annotations, ..ObjectMeta::default() };
    DynamicObject { types, metadata, data: json!({ "spec": data["spec"] }) }
}
