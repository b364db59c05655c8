//! What each address of a NATMap needs, whatever the other NATMaps ask. This is the costly half
//! of planning, so it is cached.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    net::IpAddr,
    sync::Arc,
};

use ahash::AHashMap;
use mooring_api::{
    Family,
    nat::{Entry, Failure, FailureReason, NATConfigSpec, NATMap},
    routed::Allocation,
};

use super::{
    Access, Binding, Inputs, problems, ranges, refuse, refuse_as_used, reserved, routed,
    routing::{self, AddressRouting},
};
use crate::{
    desired::NatMaps,
    host::{Hop, Index, Sysctls},
};

pub(super) struct Candidate {
    /// An error if the address is of a kind that the node must not serve.
    pub(super) is_public: Result<(), Failure>,
    /// `None` for a load-balanced address, which the node only attracts.
    pub(super) translation: Result<Option<Translation>, Failure>,
    pub(super) routing: AddressRouting,
    /// A fault of the node that may pass. The binding is kept meanwhile, and so are its flows.
    pub(super) node_fault: Result<(), Failure>,
}

pub(super) struct Translation {
    pub(super) binding: Binding,
    pub(super) access: Access,
    /// The interfaces whose link holds the public address.
    pub(super) links: Vec<Index>,
}

/// Holds for one reading of the host, so the next reading needs a new one.
#[derive(Default)]
pub(crate) struct Cache {
    config: NATConfigSpec,
    /// Keyed by the NATMap's address in memory, which the `Arc` held here keeps from being reused.
    results: AHashMap<usize, (Arc<NATMap>, Vec<Candidate>)>,
}

impl Cache {
    pub(crate) fn is_empty(&self) -> bool {
        self.results.is_empty()
    }

    pub(crate) fn contains(&self, map: &Arc<NATMap>) -> bool {
        self.results.contains_key(&Arc::as_ptr(map).addr())
    }

    /// Works out the NATMaps that have changed, and forgets those that have gone.
    pub(super) fn update(&mut self, inputs: Inputs, uplinks: &BTreeSet<Index>) {
        let mut earlier = mem::replace(&mut self.results, AHashMap::with_capacity(inputs.desired.maps.len()));
        if self.config != inputs.desired.node.config {
            self.config = inputs.desired.node.config.clone();
            earlier.clear();
        }
        let context = Context { inputs, uplinks, reserved: reserved(inputs.host, inputs.uplinks) };
        for map in inputs.desired.maps.values() {
            let key = Arc::as_ptr(map).addr();
            let candidates =
                || map.spec.addresses.iter().map(|entry| context.candidate(map, entry)).collect();
            self.results.insert(key, earlier.remove(&key).unwrap_or_else(|| (map.clone(), candidates())));
        }
    }

    /// In the order of `maps`, which must be those of the last update.
    pub(super) fn candidates<'a>(
        &'a self,
        maps: &'a NatMaps,
    ) -> impl Iterator<Item = (&'a NATMap, &'a Entry, &'a Candidate)> {
        maps.values().flat_map(|map| {
            let entries = map.spec.addresses.iter().zip(&self.results[&Arc::as_ptr(map).addr()].1);
            entries.map(move |(entry, it)| (&**map, entry, it))
        })
    }
}

struct Context<'a> {
    inputs: Inputs<'a>,
    uplinks: &'a BTreeSet<Index>,
    reserved: BTreeMap<IpAddr, String>,
}

impl Context<'_> {
    fn candidate(&self, map: &NATMap, entry: &Entry) -> Candidate {
        let (host, family) = (self.inputs.host, Family::of(entry.address));
        let (hop, translation) = match map.spec.backend(entry) {
            Some(_) if entry.delivery.is_routed() => {
                (routed::hop_inwards(map, entry, host), self.routed(map, entry).map(Some))
            }
            backend => {
                let hop = backend.map(|it| routing::hop_to_backend(it, host, self.uplinks)).transpose();
                let translation = self.translation(map, entry, hop.as_ref().ok().copied().flatten());
                (hop, translation)
            }
        };
        let mut routing = AddressRouting::default();
        let mut node_fault =
            hop.and_then(|hop| routing::add_address(&mut routing, self.inputs, map.spec.role, entry, hop));
        if node_fault.is_ok() && !host.forwarding.contains(&family) {
            node_fault = refuse(FailureReason::NodeError, Sysctls::forwarding_advice(family));
        }
        Candidate { is_public: self.check_public(entry.allocation()), translation, routing, node_fault }
    }

    fn check_public(&self, allocation: Allocation) -> Result<(), Failure> {
        let net = allocation.net();
        if let Some(why) = ranges::why_not_public(net, &self.inputs.desired.node.config) {
            return refuse(
                FailureReason::AddressConflict,
                format!("{allocation} cannot be a public address: {why}"),
            );
        }
        let used = self.reserved.range(net.network()..=net.broadcast()).next();
        used.map_or(Ok(()), |(&address, what)| refuse_as_used(address, what))
    }

    /// The pod's veth, if it is known.
    fn pod(&self, map: &NATMap) -> Result<Option<Index>, Failure> {
        let pod = self.inputs.veths.veth_of(&map.spec);
        if pod.is_some_and(|veth| !self.inputs.host.links.contains_key(&veth)) {
            let message = "the pod's interface is gone, so its IP may be another's by now";
            return refuse(FailureReason::NodeError, message.into());
        }
        Ok(pod)
    }

    fn routed(&self, map: &NATMap, entry: &Entry) -> Result<Translation, Failure> {
        let host = self.inputs.host;
        let binding = routed::binding(map, entry, host, self.pod(map)?)?;
        let (interface, pod) = (host.router_link().map(|[near, _]| near), binding.routed.map(|it| it.veth));
        let access = Access { interface, pod, is_bridged: false, is_guarded: false };
        Ok(Translation { binding, access, links: host.links_holding(entry.address).collect() })
    }

    fn translation(
        &self,
        map: &NATMap,
        entry: &Entry,
        hop: Option<Hop>,
    ) -> Result<Option<Translation>, Failure> {
        let (host, family) = (self.inputs.host, Family::of(entry.address));
        if map.spec.backends.is_empty() {
            return Ok(None);
        }
        let Some(backend) = map.spec.backend(entry) else {
            return refuse(FailureReason::BackendLacksFamily, format!("the workload has no {family} pod IP"));
        };
        if let Some(why) = problems::unsupported_cni(host) {
            return refuse(FailureReason::NodeError, why.into());
        }
        let pod = self.pod(map)?;
        let interface = hop.map(|hop| hop.interface);
        let is_bridged =
            interface.and_then(|index| host.links.get(&index)).is_some_and(|link| link.is_bridge);
        let mut binding = Binding::new(&map.spec, entry, backend);
        binding.suspended |= interface.is_none();
        binding.migrating = !map.spec.peers.is_empty();
        let links = host.links_holding(entry.address).collect();
        let is_guarded = pod.is_some() && (pod == interface || (is_bridged && !host.lacks_bridge_rules));
        Ok(Some(Translation { binding, access: Access { interface, pod, is_bridged, is_guarded }, links }))
    }
}
