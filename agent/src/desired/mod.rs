//! The desired state: what the cluster asks of this node.

mod fencing;
#[cfg(test)]
pub(crate) mod fixtures;
mod recovery;
mod rollback;
mod store;
mod watch;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use mooring_api::nat::{NATConfigSpec, NATMap};
use recovery::Recovery;
pub(crate) use recovery::Stage;
pub(crate) use rollback::Detector;
use serde::{Deserialize, Serialize};
pub(crate) use store::Store;
pub(crate) use watch::{Listed, Unreadable, Watched, watch};

/// NATMaps by name.
pub(crate) type NatMaps = BTreeMap<String, Arc<NATMap>>;

/// What is shared with each other node.
pub(crate) type Peers = BTreeMap<String, Vec<SharedMap>>;

/// One generation of a NATMap that has peers.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SharedMap {
    uid: Option<String>,
    generation: Option<i64>,
    pub(crate) addresses: Vec<IpAddr>,
}

impl SharedMap {
    pub(crate) fn of(map: &NATMap) -> Self {
        let addresses = map.spec.addresses.iter().map(|entry| entry.address).collect();
        Self { uid: map.metadata.uid.clone(), generation: map.metadata.generation, addresses }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Desired {
    pub(crate) maps: NatMaps,
    pub(crate) node: NodeConfig,
}

/// What bears on every address.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct NodeConfig {
    /// Whether some NATMap has never been readable.
    pub(crate) has_unreadable: bool,
    pub(crate) config: NATConfigSpec,
    /// Whether the node is to be taken over from cozy-proxy.
    pub(crate) takeover: bool,
    #[serde(default)]
    pub(crate) recovery: Recovery,
}

impl Desired {
    /// Takes from `earlier` what has not been listed yet, or can no longer be read. Without that,
    /// an address that is missing may just be late, and so nothing is desired yet.
    fn new(watched: &Watched, earlier: Option<&Self>) -> Option<Self> {
        let earlier_node = earlier.map(|earlier| &earlier.node);
        let mut recovery = earlier_node.map(|node| node.recovery.clone()).unwrap_or_default();
        let (maps, has_unreadable) = match &watched.maps {
            Some(listed) => {
                let readable = listed.iter().filter_map(|(name, map)| {
                    let map = map.as_ref().ok().or_else(|| earlier?.maps.get(name))?;
                    Some((name.clone(), map.clone()))
                });
                let maps: NatMaps = readable.collect();
                let has_unreadable = maps.len() < listed.len();
                let none = NatMaps::new();
                let served = earlier.map_or(&none, |earlier| &earlier.maps);
                (recovery.follow(served, maps, watched.restore.as_ref()), has_unreadable)
            }
            None => (earlier?.maps.clone(), earlier_node?.has_unreadable),
        };
        let config = watched.config.as_deref().or(earlier_node.map(|node| &node.config))?.clone();
        let takeover = watched.takeover.or(earlier_node.map(|node| node.takeover))?;
        Some(Self { maps, node: NodeConfig { has_unreadable, config, takeover, recovery } })
    }

    pub(crate) fn peers(&self) -> Peers {
        let mut peers = Peers::new();
        for map in self.maps.values().filter(|map| !map.spec.addresses.is_empty()) {
            for node in &map.spec.peers {
                peers.entry(node.clone()).or_default().push(SharedMap::of(map));
            }
        }
        peers
    }

    pub(crate) fn contested(&self) -> BTreeSet<IpAddr> {
        let entries = self.maps.values().flat_map(|map| &map.spec.addresses);
        entries.filter(|entry| entry.contested).map(|entry| entry.address).collect()
    }
}

#[cfg(test)]
mod tests {
    use kube::api::ObjectMeta;

    use super::{fixtures::*, *};

    fn earlier() -> Desired {
        let map = map("a", "10.244.0.5", [entry("203.0.113.1")]);
        Desired { maps: [("a".into(), map.into())].into(), ..Desired::default() }
    }

    fn unlisted() -> Watched {
        Watched { config: Some(NATConfigSpec::default().into()), takeover: Some(false), ..Watched::default() }
    }

    #[test]
    fn nothing_is_desired_before_a_full_list_unless_an_earlier_state_was_saved() {
        assert_eq!(Desired::new(&unlisted(), None), None);
        assert_eq!(Desired::new(&unlisted(), Some(&earlier())), Some(earlier()));
    }

    #[test]
    fn a_natmap_that_turns_unreadable_keeps_its_last_spec() {
        let unreadable = Unreadable { metadata: ObjectMeta::default(), error: String::new() };
        let watched = Watched { maps: Some([("a".into(), Err(unreadable.into()))].into()), ..unlisted() };
        assert_eq!(Desired::new(&watched, Some(&earlier())), Some(earlier()));
        assert!(Desired::new(&watched, None).unwrap().node.has_unreadable);
    }
}
