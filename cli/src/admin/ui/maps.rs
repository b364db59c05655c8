//! Finds the NATMaps of one address. A list of them, even of one node's, may have the API server read all.

use anyhow::Result;
use futures::future::try_join_all;
use itertools::Itertools;
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::{Api, ResourceExt, api::ListParams};
use mooring_api::{
    Reason,
    nat::{NATMap, Role, Workload},
};

use crate::{
    admin::drift,
    cluster::{self, Cluster, plain},
    holding::{self, Holding, if_installed},
    progress,
};

/// Of a Service that selects more, the list is no dearer.
const MAX_PODS: u32 = 16;

/// Those that list the holding's Service, and perhaps others.
pub(super) async fn serving(cluster: &Cluster, holding: Holding<'_>) -> Result<Vec<NATMap>> {
    let Some(service) = holding.service else { return Ok(Vec::new()) };
    if holding::is_delegated(service) {
        let maps = of_pods(cluster, &pods(cluster, holding, service).await?).await?;
        let is_active =
            drift::desired(&maps).any(|it| it.serves(service) && it.map.spec.role == Role::Active);
        if is_active || progress::of_service(service).is_some_and(|it| it.is(&[Reason::WaitingForBackend])) {
            return Ok(maps);
        }
    }
    // Only an attachment names its node.
    if_installed(match holding.attachment.and_then(|it| cluster::name(&it.status.as_ref()?.node_name).ok()) {
        Some(node) => cluster.list_by("spec.nodeName", &node).await,
        None => cluster.list().await,
    })
}

async fn pods(cluster: &Cluster, holding: Holding<'_>, service: &Service) -> Result<Vec<Pod>> {
    let labels = service.spec.iter().flat_map(|spec| &spec.selector).flatten();
    let labels = labels.map(|(key, value)| format!("{key}={value}")).join(",");
    // The Service of a plain pod has no selector.
    let named = holding.attachment.and_then(|it| cluster::name(&it.spec.application_ref.name).ok());
    let selection = match named {
        _ if !labels.is_empty() => ListParams::default().labels(&labels),
        Some(name) => ListParams::default().fields(&format!("metadata.name={name}")),
        None => return Ok(Vec::new()),
    };
    let api = Api::namespaced(cluster.client.clone(), &service.namespace().unwrap_or_default());
    Ok(api.list(&selection.limit(MAX_PODS)).await.map_err(plain)?.items)
}

async fn of_pods(cluster: &Cluster, pods: &[Pod]) -> Result<Vec<NATMap>> {
    let names = pods.iter().filter_map(|pod| {
        let node = pod.spec.as_ref()?.node_name.as_ref()?;
        // A VMI's name is from an owner reference, which is anyone's text.
        cluster::name(&NATMap::name_for(&Workload::of_pod(&pod.metadata), node)).ok()
    });
    let read = async |name: String| if_installed(cluster.list_by("metadata.name", &name).await);
    Ok(try_join_all(names.unique().map(read)).await?.concat())
}
