//! Binds each mapping to its pod's veth, so that it dies with the pod whatever the API says.
//! Otherwise the next pod to get that IP would get its traffic.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use mooring_api::nat::NATMapSpec;

use crate::{
    desired::NatMaps,
    host::{Index, Sandbox, Sandboxes},
    state_dir,
};

/// The name under which 0.1.0 saved them.
const STATE: &str = "tethers";
/// Stands for the veth of a pod that was gone before it could be bound. No interface has this index.
const GONE: Index = 0;
/// How far the node's clock may be set forward between a pod's start and its first address.
const CLOCK_STEP: SignedDuration = SignedDuration::from_secs(30);

/// The veth of each sandbox. An entry outlives its interface: that is how a dead pod is known.
#[derive(Default)]
pub(crate) struct VethBindings(BTreeMap<String, Index>);

impl VethBindings {
    pub(crate) fn saved() -> Self {
        Self(state_dir::load(STATE).unwrap_or_default())
    }

    #[cfg(test)]
    pub(crate) fn insert(&mut self, map: &NATMapSpec, veth: Index) {
        self.0.insert(sandbox(map), veth);
    }

    pub(crate) fn veth_of(&self, map: &NATMapSpec) -> Option<Index> {
        self.0.get(&sandbox(map)).copied()
    }

    /// Whether it has addresses to translate, and its veth has yet to be found.
    pub(crate) fn is_unbound(&self, map: &NATMapSpec) -> bool {
        !map.backends.is_empty()
            && !map.addresses.is_empty()
            && self.veth_of(map).is_none_or(|veth| veth == GONE)
    }

    /// Binds each to the veth that its backend lies behind. A backend behind several stays
    /// unbound, since a pod can give itself any address.
    pub(crate) fn bind(&mut self, unbound: &[&NATMapSpec], sandboxes: &Sandboxes) {
        let found = unbound.iter().filter_map(|map| Some((sandbox(map), find_veth(map, sandboxes)?)));
        let changed = found.filter(|(sandbox, veth)| self.0.get(sandbox) != Some(veth)).collect_vec();
        if !changed.is_empty() {
            self.0.extend(changed);
            state_dir::save(STATE, &self.0);
        }
    }

    /// Forgets the sandboxes that none of these NATMaps names.
    pub(crate) fn retain(&mut self, maps: &NatMaps) {
        let named: BTreeSet<_> = maps.values().map(|map| sandbox(&map.spec)).collect();
        if self.0.extract_if(.., |sandbox, _| !named.contains(sandbox)).count() > 0 {
            state_dir::save(STATE, &self.0);
        }
    }
}

/// The API may go on showing a pod that has ended, as after a reboot or a restore. A network namespace
/// that is younger than the pod's container belongs to whoever has the IP now.
fn find_veth(map: &NATMapSpec, sandboxes: &Sandboxes) -> Option<Index> {
    let is_too_young = |made_at: Timestamp| {
        map.running_since.as_ref().is_some_and(|since| made_at.duration_since(since.0) > CLOCK_STEP)
    };
    let holders = map.backends.iter().filter_map(|backend| sandboxes.by_address.get(backend)).flatten();
    let (younger, fitting): (Vec<Sandbox>, Vec<_>) = holders.partition(|it| is_too_young(it.made_at));
    if fitting.is_empty() && (!younger.is_empty() || is_too_young(sandboxes.booted_at)) {
        return Some(GONE);
    }
    fitting.iter().map(|it| it.veth).all_equal_value().ok()
}

fn sandbox(map: &NATMapSpec) -> String {
    format!("{}/{}/{}", map.workload.uid, map.sandbox, map.backends.iter().join(","))
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

    use super::*;
    use crate::plan::fixtures::{ip, map};

    #[test]
    fn a_pod_is_bound_only_to_a_namespace_as_old_as_its_container() {
        let at = |minute: i64| Timestamp::from_second(60 * minute).unwrap();
        let mut spec = map("a", "10.244.0.5", []).spec;
        spec.running_since = Some(Time(at(10)));
        for (booted, made, expected) in [
            (0, [9].as_slice(), Some(9)),
            (0, &[9, 11], Some(9)),
            (0, &[8, 9], None),
            (0, &[], None),
            (0, &[11], Some(GONE)),
            (11, &[], Some(GONE)),
        ] {
            let holders =
                made.iter().map(|&minute: &u32| Sandbox { veth: minute, made_at: at(minute.into()) });
            let by_address = [(ip("10.244.0.5"), holders.collect())].into();
            let sandboxes = Sandboxes { by_address, booted_at: at(booted) };
            assert_eq!(find_veth(&spec, &sandboxes), expected, "booted at {booted}, made at {made:?}");
        }
    }
}
