//! Keeps the desired state, in memory and on the node. An agent that starts while the API is away
//! then still repairs the datapath, and withdraws the mappings of dead pods.

use std::{collections::BTreeMap, mem, sync::Arc, time::Instant};

use itertools::{EitherOrBoth, Itertools};
use kube::api::ObjectMeta;
use mooring_api::nat::{NATMap, Stranded};
use serde::{Deserialize, Serialize};
use tracing::debug;

use super::{Desired, NodeConfig, Watched, fencing::Fencing, recovery};
use crate::state_dir;

/// This name and the key `terms` are those that 0.1.0 saved.
const STATE: &str = "orders";
/// The file is written anew once it has this many more changes than the node has NATMaps.
const SPARE_RECORDS: usize = 16;

#[derive(Default)]
pub(crate) struct Store {
    /// Before any address is fenced.
    unfenced: Option<Arc<Desired>>,
    pub(crate) current: Option<Arc<Desired>>,
    pub(crate) fencing: Fencing,
    pub(crate) stranded: Vec<Stranded>,
    /// How many times the desired state has changed since the start.
    pub(crate) changes: u32,
    /// How many rollbacks of etcd have been acted on.
    rollbacks: u64,
    /// How many more changes may be appended to the file.
    room: usize,
}

/// The file is one record of all NATMaps, and then one for each change.
#[derive(Serialize, Deserialize)]
struct Record {
    /// `None` for a NATMap that has gone.
    maps: BTreeMap<String, Option<NATMap>>,
    #[serde(rename = "terms")]
    node: Option<NodeConfig>,
}

impl Store {
    pub(crate) fn open() -> Self {
        let saved = load().map(Arc::new);
        Self { unfenced: saved.clone(), current: saved, ..Self::default() }
    }

    /// Takes in what the watches show, and saves it before anything acts on it.
    pub(crate) fn update(
        &mut self,
        watched: &Watched,
        has_died: impl Fn(&NATMap) -> bool,
    ) -> Option<Arc<Desired>> {
        if mem::replace(&mut self.rollbacks, watched.rollbacks) != watched.rollbacks
            && let Some(Desired { maps, node }) = self.unfenced.as_mut().map(Arc::make_mut)
        {
            *maps = node.recovery.freeze(maps);
        }
        let mut desired = Desired::new(watched, self.unfenced.as_deref())?;
        // An address that is kept from before a restore is given up with its pod.
        desired.maps.retain(|name, map| !(recovery::is_kept(name) && has_died(map)));
        self.stranded.clear();
        if desired.maps.keys().any(|name| recovery::is_kept(name)) {
            let listed = watched.maps.iter().flatten();
            let readable = listed.filter_map(|(name, map)| Some((name.clone(), map.clone().ok()?)));
            self.stranded = recovery::stranded(&desired.maps, &readable.collect());
        }
        let mut desired = self.unfenced.insert(Arc::new(desired)).clone();
        self.fencing.apply(&mut desired, watched.listings, Instant::now());
        let earlier = self.current.replace(desired.clone());
        self.save(&desired, earlier.as_deref());
        Some(desired)
    }

    fn save(&mut self, desired: &Desired, earlier: Option<&Desired>) {
        let changed = changed_maps(desired, earlier.unwrap_or(&Desired::default()));
        let is_same_node = earlier.is_some_and(|earlier| earlier.node == desired.node);
        if changed.is_empty() && is_same_node {
            return;
        }
        changed.iter().for_each(|name| log_change(name, desired.maps.get(name)));
        self.changes = self.changes.wrapping_add(1);
        if is_same_node && self.room > 0 && state_dir::append(STATE, &record(desired, changed.iter())).is_ok()
        {
            self.room -= 1;
        } else {
            let whole = Record { node: Some(desired.node.clone()), ..record(desired, desired.maps.keys()) };
            state_dir::save(STATE, &whole);
            self.room = desired.maps.len() + SPARE_RECORDS;
        }
    }
}

/// What another version saved may not decode. The API then has to be waited for.
fn load() -> Option<Desired> {
    let mut records = state_dir::load_all::<Record>(STATE);
    let node = records.first_mut()?.node.take()?;
    let latest: BTreeMap<_, _> = records.into_iter().flat_map(|record| record.maps).collect();
    let maps = latest.into_iter().filter_map(|(name, map)| Some((name, Arc::new(map?)))).collect();
    Some(Desired { maps, node })
}

/// The NATMaps that have come, gone, or ask for something else than they did.
fn changed_maps(desired: &Desired, earlier: &Desired) -> Vec<String> {
    let pairs = desired.maps.iter().merge_join_by(&earlier.maps, |new, old| new.0.cmp(old.0));
    let is_same = |new: &Arc<NATMap>, old: &Arc<NATMap>| Arc::ptr_eq(new, old) || new.spec == old.spec;
    let changed = pairs.filter(|pair| !matches!(pair, EitherOrBoth::Both(new, old) if is_same(new.1, old.1)));
    changed.map(|pair| pair.into_left().0.clone()).collect()
}

fn log_change(natmap: &str, map: Option<&Arc<NATMap>>) {
    let Some(spec) = map.map(|map| &map.spec) else { return debug!(natmap, "the NATMap has gone") };
    debug!(
        natmap,
        namespace = spec.workload.namespace,
        workload = spec.workload.name,
        role = ?spec.role,
        addresses = spec.addresses.iter().map(|it| format!("{} of {}", it.address, it.service.name)).join(", "),
        "the NATMap has changed"
    );
}

/// Holds only the parts of each NATMap that planning reads.
fn record<'a>(desired: &Desired, names: impl Iterator<Item = &'a String>) -> Record {
    let trim = |map: &Arc<NATMap>| {
        let (name, creation_timestamp) = (map.metadata.name.clone(), map.metadata.creation_timestamp.clone());
        let metadata = ObjectMeta { name, creation_timestamp, ..ObjectMeta::default() };
        NATMap { metadata, spec: map.spec.clone(), status: None }
    };
    Record { maps: names.map(|name| (name.clone(), desired.maps.get(name).map(trim))).collect(), node: None }
}
