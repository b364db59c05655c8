//! Lists a whole cluster's objects as quickly as the API server can, for a table that may be a moment old.

use anyhow::Result;
use k8s_openapi::{
    api::core::v1::Service,
    apimachinery::pkg::apis::meta::v1::{ListMeta, ManagedFieldsEntry, ObjectMeta, OwnerReference, Time},
};
use mooring_api::{address::IPAddress, attachment::EndpointAttachment, claim::IPAddressClaim};
use serde::{Deserialize, de::DeserializeOwned};

use crate::{
    cluster::{Cluster, Kind, PAGE, plain},
    holding::{Inventory, if_installed},
};

type Marks = Option<std::collections::BTreeMap<String, String>>;

/// Skips `managedFields`, which are half of the bytes and would be most of the allocations.
#[derive(Deserialize)]
#[serde(remote = "ObjectMeta", rename_all = "camelCase")]
struct LeanMeta {
    annotations: Marks,
    creation_timestamp: Option<Time>,
    deletion_grace_period_seconds: Option<i64>,
    deletion_timestamp: Option<Time>,
    finalizers: Option<Vec<String>>,
    generate_name: Option<String>,
    generation: Option<i64>,
    labels: Marks,
    #[serde(skip)]
    managed_fields: Option<Vec<ManagedFieldsEntry>>,
    name: Option<String>,
    namespace: Option<String>,
    owner_references: Option<Vec<OwnerReference>>,
    resource_version: Option<String>,
    self_link: Option<String>,
    uid: Option<String>,
}

#[derive(Deserialize)]
struct Item<Spec, Status> {
    #[serde(with = "LeanMeta")]
    metadata: ObjectMeta,
    spec: Spec,
    status: Option<Status>,
}

#[derive(Deserialize)]
struct Page<Spec, Status> {
    metadata: ListMeta,
    items: Vec<Item<Spec, Status>>,
}

pub(super) async fn inventory(cluster: &Cluster) -> Result<Inventory> {
    let (claims, attachments, services) = tokio::try_join!(
        list(cluster, |Item { metadata, spec, status }| IPAddressClaim { metadata, spec, status }),
        list(cluster, |Item { metadata, spec, status }| EndpointAttachment { metadata, spec, status }),
        list(cluster, |Item { metadata, spec, status }| Service { metadata, spec, status }),
    )?;
    Ok(Inventory { claims, attachments, services, plain: Vec::new() })
}

pub(super) async fn records(cluster: &Cluster) -> Result<Vec<IPAddress>> {
    list(cluster, |Item { metadata, spec, status }| IPAddress { metadata, spec, status }).await
}

async fn list<K, Spec, Status>(cluster: &Cluster, build: fn(Item<Spec, Status>) -> K) -> Result<Vec<K>>
where
    K: Kind,
    Spec: DeserializeOwned + Send + 'static,
    Status: DeserializeOwned + Send + 'static,
{
    let mut objects = Vec::new();
    // The watch cache answers this in one piece, and a server without one in pages. kube cannot ask for both.
    let mut start = "resourceVersion=0".to_owned();
    loop {
        let url = format!("{}?limit={PAGE}&{start}", K::url_path(&(), None));
        let page = match cluster.client.request_text(http::Request::get(url).body(Vec::new())?).await {
            Ok(text) => tokio::task::spawn_blocking(move || serde_json::from_str(&text).ok()).await?,
            Err(kube::Error::Api(_)) => None,
            Err(error) => return Err(plain(error)),
        };
        // The usual list says what is wrong, and passes over an object that cannot be read.
        let Some(Page { metadata, items }) = page else { return if_installed(cluster.list().await) };
        objects.extend(items.into_iter().map(build));
        let Some(token) = metadata.continue_.filter(|token| !token.is_empty()) else { return Ok(objects) };
        start = serde_urlencoded::to_string([("continue", token)])?;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::admin::fixtures::service;

    #[test]
    fn an_object_loses_only_its_managed_fields() {
        let mut stored = json!(service());
        stored["metadata"]["managedFields"] = json!([{ "manager": "kubectl", "fieldsV1": { "f:spec": {} } }]);
        let Item { metadata, spec, status } = serde_json::from_value(stored).unwrap();
        assert_eq!(Service { metadata, spec, status }, service());
    }
}
