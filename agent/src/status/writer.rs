//! Writes the statuses of this node's NATMaps and of its NATNode.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, Client, Resource,
    api::{ObjectMeta, Patch, PatchParams, PostParams},
    core::DeserializeGuard,
};
use mooring_api::nat::{NATMap, NATMapStatus, NATNode, NATNodeSpec, NATNodeStatus};
use serde_json::json;
use tokio::{
    sync::watch::{Receiver, Sender, channel},
    time::timeout,
};
use tracing::{debug, warn};

use crate::{
    desired::Detector,
    timeout::{API, RETRY, within},
};

const WRITES_AT_ONCE: usize = 16;
/// How often an unchanged NATNode is looked at, in case it was deleted or edited.
const NODE_CHECK: Duration = Duration::from_secs(300);

/// A status that a NATMap should have.
#[derive(Clone, PartialEq)]
pub(crate) struct MapStatus {
    name: String,
    uid: Option<String>,
    /// The version whose status was out of date.
    seen_version: Option<String>,
    status: NATMapStatus,
}

impl MapStatus {
    pub(crate) fn new(of: &ObjectMeta, status: NATMapStatus) -> Self {
        Self {
            name: of.name.clone().unwrap_or_default(),
            uid: of.uid.clone(),
            seen_version: of.resource_version.clone(),
            status,
        }
    }
}

/// Takes the latest version of each status, and retries until it is written.
pub(crate) struct Writer {
    maps: Sender<Vec<MapStatus>>,
    node: Sender<Option<NATNodeStatus>>,
}

impl Writer {
    pub(crate) fn start(client: &Client, detector: Detector) -> Self {
        let ((maps, wanted_maps), (node, wanted_node)) = (channel(Vec::new()), channel(None));
        tokio::spawn(write_maps(Api::all(client.clone()), wanted_maps));
        tokio::spawn(write_node(client.clone(), detector, wanted_node));
        Self { maps, node }
    }

    /// Replaces the list of statuses that are still to be written.
    pub(crate) fn set_maps(&self, statuses: Vec<MapStatus>) {
        self.maps.send_replace(statuses);
    }

    pub(crate) fn set_node(&self, status: NATNodeStatus) {
        self.node.send_if_modified(|present| present.replace(status.clone()) != Some(status));
    }
}

async fn write_maps(api: Api<DeserializeGuard<NATMap>>, mut wanted: Receiver<Vec<MapStatus>>) {
    // The watch lags behind our writes, so a status is often asked for again after it is written.
    let mut written = BTreeMap::<String, MapStatus>::new();
    while wanted.changed().await.is_ok() {
        let statuses = wanted.borrow_and_update().clone();
        let (done, due): (Vec<_>, Vec<_>) =
            statuses.into_iter().partition(|map| written.get(&map.name) == Some(map));
        written = done.into_iter().map(|map| (map.name.clone(), map)).collect();
        let writes = stream::iter(due).map(async |map| (write_map(&api, &map).await, map));
        let mut failed = false;
        for (result, map) in writes.buffer_unordered(WRITES_AT_ONCE).collect::<Vec<_>>().await {
            match result {
                Ok(()) => {
                    let outcome = map.status.conditions.first().map(|condition| &condition.message);
                    debug!(natmap = map.name, outcome, "wrote the status");
                    written.insert(map.name.clone(), map);
                }
                Err(error) => {
                    warn!(natmap = map.name, "cannot write the status: {error}");
                    failed = true;
                }
            }
        }
        if failed {
            tokio::time::sleep(RETRY).await;
            wanted.mark_changed();
        }
    }
}

async fn write_map(api: &Api<DeserializeGuard<NATMap>>, map: &MapStatus) -> Result<()> {
    // The UID keeps this from landing on a successor of the same name.
    let patch = Patch::Merge(json!({ "metadata": { "uid": map.uid }, "status": map.status }));
    match timeout(API, api.patch_status(&map.name, &PatchParams::default(), &patch)).await? {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        result => Ok(result.map(drop)?),
    }
}

async fn write_node(client: Client, detector: Detector, mut wanted: Receiver<Option<NATNodeStatus>>) {
    while !matches!(timeout(NODE_CHECK, wanted.changed()).await, Ok(Err(_))) {
        let Some(status) = wanted.borrow_and_update().clone() else { continue };
        if let Err(error) = within(API, publish_node(&client, &detector, status)).await {
            warn!("cannot write the NATNode: {error}");
            wanted.mark_changed();
        }
        // The address count changes with every attach, and nobody waits on it.
        tokio::time::sleep(RETRY).await;
    }
}

async fn publish_node(client: &Client, detector: &Detector, status: NATNodeStatus) -> Result<()> {
    let name = &detector.node;
    match detector.read().await? {
        Some(DeserializeGuard(Ok(present))) if present.status.as_ref() == Some(&status) => return Ok(()),
        Some(_) => {}
        None => {
            let node = Api::<Node>::all(client.clone()).get_metadata(name).await?;
            let mut report = NATNode::new(name, NATNodeSpec {});
            report.metadata.owner_references = node.owner_ref(&()).map(|owner| vec![owner]);
            Api::all(client.clone()).create(&PostParams::default(), &report).await?;
        }
    }
    let patch = Patch::Merge(json!({ "status": status }));
    detector.note_written(detector.api.patch_status(name, &PatchParams::default(), &patch).await?.meta());
    Ok(())
}
