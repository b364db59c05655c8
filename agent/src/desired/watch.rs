//! Follows this node's NATMaps, its Node's takeover label, and the NATConfig.

use std::{collections::BTreeMap, fmt::Debug, sync::Arc};

use futures::{Stream, StreamExt, stream};
use k8s_openapi::{
    api::core::v1::Node, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api, Client, CustomResourceExt, Resource, ResourceExt,
    api::ObjectMeta,
    core::{DeserializeGuard, PartialObjectMeta, error_boundary::InvalidObject},
    runtime::watcher::{self, Event},
};
use mooring_api::{
    keys::label,
    nat::{NATConfig, NATConfigSpec, NATMap, Restore},
};
use serde::de::DeserializeOwned;
use tokio::{
    sync::{
        Notify,
        watch::{Receiver, Sender, channel},
    },
    time::{Instant, sleep, sleep_until},
};
use tracing::warn;

use super::Detector;
use crate::timeout::{API, RETRY, within};

/// A NATMap that does not decode. It is never taken as absent.
#[derive(Debug)]
pub(crate) struct Unreadable {
    pub(crate) metadata: ObjectMeta,
    pub(crate) error: String,
}

pub(crate) type Listed = BTreeMap<String, Result<Arc<NATMap>, Arc<Unreadable>>>;

/// Each part is `None` until it has been listed in full, and is kept while the API is away.
#[derive(Clone, Default)]
pub(crate) struct Watched {
    pub(crate) maps: Option<Listed>,
    /// How many times the NATMaps have been listed in full.
    pub(crate) listings: u64,
    pub(crate) config: Option<Arc<NATConfigSpec>>,
    pub(crate) takeover: Option<bool>,
    /// How many times etcd has been seen to go back.
    pub(crate) rollbacks: u64,
    /// What the NATConfig said of the latest restore before `maps` were listed.
    pub(crate) restore: Option<Restore>,
    /// What it says now.
    pub(super) next_restore: Option<Restore>,
}

/// A list that is under way.
#[derive(Default)]
struct Listing {
    maps: Listed,
    restore: Option<Restore>,
}

/// Notifying `relist` has the NATMaps listed anew, for when the watch may be dead without knowing it.
pub(crate) fn watch(client: &Client, node: &str, relist: Arc<Notify>) -> (Receiver<Watched>, Detector) {
    let (watched, receiver) = channel(Watched::default());
    let sender = watched.clone();
    let detector = Detector::new(client, node, move || sender.send_modify(|watched| watched.rollbacks += 1));
    let (client, node, shared) = (client.clone(), node.to_owned(), detector.clone());
    tokio::spawn(async move {
        let configs = Api::<NATConfig>::all(client.clone());
        loop {
            tokio::select! {
                () = follow_maps(&client, &shared, &watched, &relist) => {}
                () = follow_node(&client, &node, &watched) => {}
                () = follow_config(&client, &watched, &relist) => {}
                () = mooring_daemon::revision_falls(&configs, NATConfig::NAME) => {
                    warn!("etcd's revision has fallen; listing everything again");
                }
            }
        }
    });
    (receiver, detector)
}

async fn follow_maps(client: &Client, detector: &Detector, watched: &Sender<Watched>, relist: &Notify) {
    let selector = format!("spec.nodeName={}", detector.node);
    loop {
        let mut events = events::<DeserializeGuard<NATMap>>(client, &selector).boxed();
        let soonest_relist = Instant::now() + RETRY;
        let mut listing = Some(Listing::default());
        loop {
            let event = tokio::select! {
                Some(event) = events.next() => event,
                // The connection of a silent list may be dead.
                () = sleep(API), if listing.is_some() => break,
                () = async { sleep_until(soonest_relist).await; relist.notified().await }, if listing.is_none() => break,
            };
            if matches!(event, Event::InitDone) {
                // Restored NATMaps must never be taken for the latest.
                while within(API, detector.read()).await.is_err() {
                    sleep(RETRY).await;
                }
            }
            absorb(event, &mut listing, watched, client).await;
        }
    }
}

async fn absorb(
    event: Event<DeserializeGuard<NATMap>>,
    listing: &mut Option<Listing>,
    watched: &Sender<Watched>,
    client: &Client,
) {
    let entry = |mut guard: DeserializeGuard<NATMap>| {
        // `managedFields` take more memory than all the rest of a NATMap.
        guard.meta_mut().managed_fields = None;
        let name = guard.name_any();
        let unreadable = |InvalidObject { metadata, error }| Arc::new(Unreadable { metadata, error });
        (name, guard.0.map(Arc::new).map_err(unreadable))
    };
    let is_empty =
        |guard: &DeserializeGuard<NATMap>| guard.0.as_ref().is_ok_and(|map| map.spec.addresses.is_empty());
    match event {
        Event::Init => listing.insert(Listing::default()).restore = watched.borrow().next_restore.clone(),
        Event::InitApply(map) => listing.get_or_insert_default().maps.extend([entry(map)]),
        Event::InitDone if is_defined(client).await => watched.send_modify(|watched| {
            if let Some(Listing { maps, restore }) = listing.take() {
                watched.maps = Some(maps);
                watched.restore = restore;
                watched.listings += 1;
            }
        }),
        Event::Apply(map) => watched.send_modify(|watched| {
            if let Some(maps) = &mut watched.maps {
                maps.extend([entry(map)]);
            }
        }),
        Event::Delete(map) if is_empty(&map) || is_defined(client).await => {
            watched.send_modify(|watched| {
                drop(watched.maps.as_mut().and_then(|maps| maps.remove(&map.name_any())))
            });
        }
        Event::InitDone | Event::Delete(_) => warn!("the NATMap CRD is being deleted; keeping every address"),
    }
}

async fn follow_node(client: &Client, node: &str, watched: &Sender<Watched>) {
    let mut events = events::<PartialObjectMeta<Node>>(client, &format!("metadata.name={node}")).boxed();
    let mut is_labelled = false;
    while let Some(event) = events.next().await {
        match event {
            Event::Init => continue,
            Event::InitApply(node) | Event::Apply(node) => {
                let value = node.labels().get(label::TAKEOVER);
                is_labelled = value.is_some_and(|value| value.eq_ignore_ascii_case("true"));
            }
            Event::InitDone | Event::Delete(_) => {}
        }
        watched.send_if_modified(|watched| watched.takeover.replace(is_labelled) != Some(is_labelled));
    }
}

/// Deleting a CRD deletes all its objects, which is no word that the addresses should go.
async fn is_defined(client: &Client) -> bool {
    let definitions = Api::<CustomResourceDefinition>::all(client.clone());
    loop {
        match within(API, definitions.get_metadata_opt(NATMap::crd_name())).await {
            Ok(found) => return found.is_some_and(|crd| crd.metadata.deletion_timestamp.is_none()),
            Err(error) => warn!("cannot read the NATMap CRD: {error}"),
        }
        sleep(RETRY).await;
    }
}

/// A deleted or unreadable NATConfig leaves the last one in force.
async fn follow_config(client: &Client, watched: &Sender<Watched>, relist: &Notify) {
    let mut events =
        events::<DeserializeGuard<NATConfig>>(client, &format!("metadata.name={}", NATConfig::NAME)).boxed();
    while let Some(event) = events.next().await {
        let (Event::InitApply(config) | Event::Apply(config)) = event else { continue };
        match config.0 {
            Ok(config) => watched.send_modify(|watched| {
                watched.config = Some(Arc::new(config.spec));
                let restore = config.status.and_then(|status| status.restore);
                // The NATMaps' own watch may lag behind this one.
                if std::mem::replace(&mut watched.next_restore, restore) != watched.next_restore {
                    relist.notify_one();
                }
            }),
            Err(invalid) => warn!("cannot read the NATConfig: {}", invalid.error),
        }
    }
}

/// Lists anew after any error, since etcd may have been restored while the API server was away.
fn events<K>(client: &Client, selector: &str) -> impl Stream<Item = Event<K>> + use<K>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let (api, config) = (Api::all(client.clone()), watcher::Config::default().fields(selector));
    stream::repeat_with(move || watcher::watcher(api.clone(), config.clone())).flat_map(|events| {
        events.scan((), |(), event| async {
            if let Err(error) = &event {
                warn!("cannot watch {}: {error}", K::plural(&()));
                sleep(RETRY).await;
            }
            event.ok()
        })
    })
}
