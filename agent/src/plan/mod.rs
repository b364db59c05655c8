//! Decides what the kernel should hold, from the node's NATMaps and a snapshot of its network.

mod binding;
mod candidate;
mod dad;
#[cfg(test)]
pub(crate) mod fixtures;
mod problems;
mod ranges;
mod reserved;
mod routed;
mod routing;
mod suspension;
pub(crate) mod takeover;
#[cfg(test)]
mod tests;
mod uplink;
mod veths;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use ahash::{AHashMap, AHashSet};
pub(crate) use binding::{Binding, Bindings, Routed, holder_tag, select, tag, workload_tag};
pub(crate) use candidate::Cache;
use candidate::{Candidate, Translation};
pub(crate) use dad::Dad;
use dad::Verdict;
use ipnet::IpNet;
use itertools::Itertools;
use mooring_api::{
    Family,
    filter::PortRange,
    nat::{Announce, Datapath, Entry, Failure, FailureReason, NATMap, Role},
};
use mooring_ebpf::Tag;
pub(crate) use problems::node_problems;
pub(crate) use ranges::{Ranges, why_not_public};
pub(crate) use reserved::{in_use_by, reserved};
pub(crate) use routed::Guest;
use routing::AddressRouting;
pub(crate) use uplink::Uplink;
pub(crate) use veths::VethBindings;

use crate::{
    desired::Desired,
    host::{BLACKHOLE_TABLE, Host, Index, Proxy, Routing},
};

#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub(crate) desired: &'a Desired,
    pub(crate) host: &'a Host,
    /// What the datapath holds now.
    pub(crate) held: &'a Bindings,
    pub(crate) veths: &'a VethBindings,
    /// `None` beside cozy-proxy, whose addresses must be taken over without a pause.
    pub(crate) dad: Option<&'a Dad>,
    pub(crate) datapath: Datapath,
    pub(crate) uplinks: &'a [Uplink],
    pub(crate) max_addresses: usize,
    pub(crate) over_share: &'a BTreeSet<Tag>,
    pub(crate) traced: Option<IpAddr>,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Plan {
    pub(crate) bindings: Arc<Bindings>,
    /// Load-balanced addresses, with their holders' tags: the node attracts their traffic, and others forward it.
    pub(crate) attracted: BTreeMap<IpAddr, Tag>,
    /// The Ethernet interfaces by which kube-proxy may forward that traffic, but for single pods' own.
    pub(crate) endpoint_interfaces: BTreeSet<Index>,
    pub(crate) backends: BTreeMap<IpAddr, Access>,
    /// The pods that hold routed addresses, by their veths.
    pub(crate) guests: BTreeMap<Index, Guest>,
    /// The MTU that the router link is to have, if the node needs that link.
    pub(crate) router_mtu: Option<u32>,
    /// Where an address waits for duplicate address detection. Until then it is not served at all.
    pub(crate) tentative: BTreeSet<Proxy>,
    pub(crate) uplinks: BTreeSet<Index>,
    /// The uplinks that the fast path can use.
    pub(crate) ethernet_uplinks: BTreeSet<Index>,
    /// The next hops of the default routes.
    pub(crate) gateways: BTreeSet<IpAddr>,
    pub(crate) ranges: Ranges,
    /// Those in which the cluster has a public address or range, or a restricted pod. The packets of another are left alone.
    pub(crate) families: BTreeSet<Family>,
    pub(crate) routing: Routing,
    /// Whether a routing rule selects one of the addresses as a source.
    pub(crate) routes_by_source: bool,
    /// Whether cozy-proxy's table is to go, and its flows to be adopted.
    pub(crate) takes_over: bool,
    /// The addresses and backends of the workloads that are over their share of the flows.
    pub(crate) over_share: BTreeSet<IpAddr>,
    /// The blocked ports of the pod IPs that are no binding's backend, though their workload has an address.
    pub(crate) blocked_pods: BTreeMap<IpAddr, Vec<PortRange>>,
    /// The pod IPs, on any node, that may exchange nothing with the outside.
    pub(crate) suspended_pods: BTreeSet<IpAddr>,
    pub(crate) suspensions_digest: String,
    /// The address whose packets the kernel copies for a trace.
    pub(crate) traced: Option<IpAddr>,
    /// Why entries are not served, by NATMap name and address.
    pub(crate) failures: BTreeMap<(String, IpAddr), Failure>,
}

/// How a backend is reached.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Access {
    /// The interface that it is routed through, unless that route is missing for now.
    pub(crate) interface: Option<Index>,
    /// Its pod's veth, if that is known.
    pub(crate) pod: Option<Index>,
    /// Whether that interface is a bridge.
    pub(crate) is_bridged: bool,
    /// Whether nftables can tell that a packet came by that veth, and not by another pod's.
    pub(crate) is_guarded: bool,
}

pub(crate) fn plan(inputs: Inputs, cache: &mut Cache) -> Plan {
    let mut plan = Plan::default();
    routing::add_host_rules(&mut plan.routing, inputs.host);
    routing::add_uplinks(&mut plan, inputs);
    plan.gateways = reserved::gateways(inputs.host, inputs.uplinks).map(|(address, _)| address).collect();
    cache.update(inputs, &plan.uplinks);
    let room = inputs.desired.maps.len();
    let (addresses, backends) = (AHashSet::with_capacity(room), AHashMap::with_capacity(room));
    let mut taken = Taken { addresses, backends, ..Taken::default() };
    for (is_held, map, entry, candidate) in by_precedence(inputs, cache) {
        if let Err(failure) = plan.serve(inputs, is_held, map, entry, candidate, &mut taken) {
            plan.failures.insert((map.metadata.name.clone().unwrap_or_default(), entry.address), failure);
        }
    }
    plan.bindings =
        Arc::new(taken.served.iter().map(|it| (it.binding.address, it.binding.clone())).collect());
    plan.backends = taken.served.iter().map(|it| (it.binding.backend, it.access)).collect();
    plan.routing.routes.append(&mut taken.routing.routes.drain(..).collect());
    plan.routing.proxies.append(&mut taken.routing.proxies.drain(..).collect());
    if inputs.desired.node.has_unreadable {
        plan.keep_unexplained(inputs, &mut taken);
    }
    plan.keep_primaries_while_tentative(inputs);
    plan.keep_one_primary_each();
    plan.settle_egress_rules();
    if inputs.datapath == Datapath::Nftables {
        routing::add_pod_routes(&mut plan, inputs.host);
    }
    plan.uplinks.extend(plan.routing.proxies.iter().map(|proxy| proxy.interface));
    // Someone else may announce an address on a link that has no default route.
    plan.uplinks.extend(taken.links.difference(&plan.backend_interfaces()));
    plan.ethernet_uplinks =
        plan.uplinks.iter().copied().filter(|&index| inputs.host.is_ethernet(index)).collect();
    plan.ranges = Ranges::new(&inputs.desired.node.config, inputs.host, &plan.bindings);
    routing::add_endpoint_interfaces(&mut plan, inputs);
    routed::add_guests(&mut plan, inputs);
    let served = inputs.desired.node.config.served_ranges.iter().map(IpNet::addr);
    plan.block_other_pod_ips(inputs);
    plan.traced = inputs.traced;
    if let Some(binding) = inputs.traced.and_then(|it| Arc::make_mut(&mut plan.bindings).get_mut(&it)) {
        binding.is_traced = true;
    }
    suspension::add(&mut plan, inputs.desired);
    let restricted = plan.blocked_pods.keys().chain(&plan.suspended_pods).copied();
    plan.families = plan.addresses().chain(served).chain(restricted).map(Family::of).dedup().collect();
    routing::remove_idle_host_rules(&mut plan);
    let over_share = plan.bindings.values().filter(|it| inputs.over_share.contains(&it.workload));
    plan.over_share = over_share.flat_map(|it| [it.address, it.backend]).collect();
    let ruled = || inputs.host.ruled_sources.iter().chain(inputs.uplinks.iter().map(|uplink| &uplink.cidr));
    plan.routes_by_source = plan.bindings.keys().any(|address| ruled().any(|range| range.contains(address)));
    plan
}

/// What the addresses planned so far use. The plan's trees are built from it in one go, which is far quicker.
#[derive(Default)]
struct Taken<'a> {
    addresses: AHashSet<IpAddr>,
    served: Vec<&'a Translation>,
    routing: AddressRouting,
    /// The workload that each backend belongs to.
    backends: AHashMap<IpAddr, Tag>,
    /// How many routed prefixes each workload has.
    prefixes: AHashMap<Tag, usize>,
    /// The interfaces whose link holds a translated address.
    links: BTreeSet<Index>,
}

/// Each entry, with whether the node serves it already. Those come first, so that no newcomer displaces
/// them, and then the oldest.
fn by_precedence<'a>(
    inputs: Inputs<'a>,
    cache: &'a Cache,
) -> impl Iterator<Item = (bool, &'a NATMap, &'a Entry, &'a Candidate)> {
    let held: AHashMap<_, _> = inputs.held.iter().collect();
    let ranked = cache.candidates(&inputs.desired.maps).map(|(map, entry, candidate)| {
        let is_held = match (&candidate.translation, held.get(&entry.address)) {
            (Ok(Some(next)), Some(held)) => held.continues_as(&next.binding),
            (Ok(None), None) => inputs.host.ours.proxies_of(entry.address).next().is_some(),
            _ => false,
        };
        let created = map.metadata.creation_timestamp.as_ref().map(|time| time.0);
        ((!is_held, created), (is_held, map, entry, candidate))
    });
    ranked.sorted_by_key(|&(rank, _)| rank).map(|(_, it)| it)
}

impl Plan {
    /// The interfaces that lead to the backends of translated addresses.
    pub(crate) fn backend_interfaces(&self) -> BTreeSet<Index> {
        // Only a routed address is its own backend.
        let translated = self.backends.iter().filter(|(backend, _)| !self.bindings.contains_key(backend));
        translated.filter_map(|(_, access)| access.interface).dedup().collect()
    }

    pub(crate) fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.bindings.keys().chain(self.attracted.keys()).copied()
    }

    pub(crate) fn serves(&self, address: IpAddr) -> bool {
        self.bindings.contains_key(&address) || self.attracted.contains_key(&address)
    }

    /// Whether packets of a served address pass this interface.
    pub(crate) fn uses(&self, interface: Index) -> bool {
        let is_used = |access: &Access| [access.interface, access.pod].contains(&Some(interface));
        self.uplinks.contains(&interface)
            || self.endpoint_interfaces.contains(&interface)
            || self.backends.values().any(is_used)
    }

    pub(crate) fn is_tentative(&self, address: IpAddr) -> bool {
        self.tentative.range(Proxy { address, interface: 0 }..).next().is_some_and(|it| it.address == address)
    }

    fn serve<'a>(
        &mut self,
        inputs: Inputs,
        is_held: bool,
        map: &NATMap,
        entry: &Entry,
        candidate: &'a Candidate,
        taken: &mut Taken<'a>,
    ) -> Result<(), Failure> {
        let address = entry.address;
        if taken.addresses.contains(&address) {
            return refuse(
                FailureReason::AddressConflict,
                format!("another NATMap on this node holds {address}"),
            );
        }
        if taken.addresses.len() >= inputs.max_addresses {
            let limit = inputs.max_addresses;
            let message = format!("the node serves its limit of {limit} addresses; raise agent.maxAddresses");
            return refuse(FailureReason::LimitExceeded, message);
        }
        candidate.is_public.clone()?;
        if !is_held {
            self.detect_duplicates(inputs, map, entry)?;
        }
        if self.is_tentative(address) {
            return Ok(());
        }
        if let Some(translation @ Translation { binding, access, links }) =
            candidate.translation.as_ref().map_err(Clone::clone)?
        {
            let backend = binding.backend;
            if *taken.backends.entry(backend).or_insert(binding.workload) != binding.workload {
                let message =
                    format!("another workload's NATMap on this node still has the backend {backend}");
                return refuse(FailureReason::AddressConflict, message);
            }
            if binding.allocation().prefix_length().is_some() {
                routed::take_prefix(taken.prefixes.entry(binding.workload).or_default())?;
            }
            // While the route is missing, an address that was served is suspended and keeps its flows.
            if access.interface.is_some() || is_held {
                taken.addresses.insert(address);
                taken.served.push(translation);
                taken.links.extend(links);
            }
        } else {
            taken.addresses.insert(address);
            self.attracted.insert(address, holder_tag(&map.spec.workload, entry));
        }
        taken.routing.routes.extend(&candidate.routing.routes);
        taken.routing.proxies.extend(&candidate.routing.proxies);
        candidate.node_fault.clone()
    }

    /// Makes an address tentative if the node is to start answering for it, unless it comes from another node.
    fn detect_duplicates(&mut self, inputs: Inputs, map: &NATMap, entry: &Entry) -> Result<(), Failure> {
        let Inputs { host, held, .. } = inputs;
        let is_new =
            !held.contains_key(&entry.address) && host.ours.proxies_of(entry.address).next().is_none();
        // A suspended address must stop its workload at once.
        let is_new = is_new && !entry.suspended;
        let is_handed_over = entry.contested || map.spec.role != Role::Active || !map.spec.peers.is_empty();
        let Some(dad) = inputs.dad.filter(|_| entry.announce == Announce::L2 && is_new && !is_handed_over)
        else {
            return Ok(());
        };
        // The node does not answer its own probes.
        if host.has_address(entry.address) {
            return refuse_as_used(entry.address, "a node's own address");
        }
        let interfaces = routing::l2_interfaces(entry, inputs).unwrap_or_default();
        let proxies = interfaces.iter().map(|&interface| Proxy { address: entry.address, interface });
        for proxy in proxies.clone() {
            if let Some(Verdict::Duplicate(mac)) = dad.verdict(proxy) {
                return refuse_as_used(entry.address, &in_use_by(mac, &host.name_of(proxy.interface)));
            }
        }
        self.tentative.extend(proxies.filter(|&proxy| dad.verdict(proxy).is_none()));
        Ok(())
    }

    /// Leaves as it is whatever the kernel holds for addresses that no readable NATMap names.
    fn keep_unexplained(&mut self, inputs: Inputs, taken: &mut Taken) {
        let specs = || inputs.desired.maps.values().map(|map| &map.spec);
        let listed = specs().flat_map(|spec| &spec.addresses).map(|entry| entry.address);
        let withdrawn = specs().flat_map(|spec| &spec.withdrawing).map(|withdrawal| withdrawal.address);
        let named: BTreeSet<_> = listed.chain(withdrawn).collect();
        let ours = &inputs.host.ours;
        let claimed_backends: BTreeSet<_> = self.backends.keys().copied().collect();
        for binding in inputs.held.values().filter(|binding| !named.contains(&binding.address)) {
            let hop = ours.hop_to(binding.address);
            if let Some(hop) = hop.filter(|_| !claimed_backends.contains(&binding.backend)) {
                let is_bridged = inputs.host.links.get(&hop.interface).is_some_and(|link| link.is_bridge);
                let pod = binding.routed.map(|it| it.veth);
                let access = Access { interface: Some(hop.interface), pod, is_bridged, is_guarded: false };
                self.backends.insert(binding.backend, access);
                taken.links.extend(inputs.host.links_holding(binding.address));
                Arc::make_mut(&mut self.bindings).insert(binding.address, binding.clone());
            }
        }
        let is_kept = |address: IpAddr| {
            !named.contains(&address)
                && self.bindings.contains_key(&address) == inputs.held.contains_key(&address)
        };
        let host_routes = ours
            .routes
            .iter()
            .filter(|route| route.table != BLACKHOLE_TABLE && route.destination.prefix_len() > 0);
        self.routing.routes.extend(host_routes.filter(|route| is_kept(route.destination.addr())));
        self.routing.proxies.extend(ours.proxies.iter().filter(|proxy| is_kept(proxy.address)));
    }

    /// A workload must not get round its blocked ports by its other family, or by its pod IP beside a routed address.
    fn block_other_pod_ips(&mut self, inputs: Inputs) {
        for spec in inputs.desired.maps.values().map(|map| &map.spec) {
            let blocking = spec.addresses.iter().filter(|entry| !entry.blocked_outbound_ports.is_empty());
            let served = blocking.filter_map(|entry| self.bindings.get(&entry.address)).next();
            let Some(binding) = served else { continue };
            let others = spec.backends.iter().filter(|ip| !self.backends.contains_key(ip));
            self.blocked_pods.extend(others.map(|&ip| (ip, binding.blocked_ports.clone())));
        }
    }

    /// A flow that began between two primaries would leave from the node's address for good.
    fn keep_primaries_while_tentative(&mut self, inputs: Inputs) {
        for spec in inputs.desired.maps.values().map(|map| &map.spec) {
            let awaited =
                spec.addresses.iter().filter(|entry| entry.egress && self.is_tentative(entry.address));
            let families = awaited.map(|entry| Family::of(entry.address)).collect_vec();
            for entry in spec.addresses.iter().filter(|entry| families.contains(&Family::of(entry.address))) {
                if let Some((new, old)) = Arc::make_mut(&mut self.bindings)
                    .get_mut(&entry.address)
                    .zip(inputs.held.get(&entry.address))
                {
                    new.egress = old.egress;
                }
            }
        }
    }

    /// Placement marks one primary for each backend. Should a NATMap mark more, the lowest counts.
    fn keep_one_primary_each(&mut self) {
        let mut with_primary = AHashSet::new();
        for binding in Arc::make_mut(&mut self.bindings).values_mut().filter(|binding| binding.egress) {
            binding.egress = with_primary.insert(binding.backend);
        }
    }

    /// No rule may get a workload round its suspended primary. Should a NATMap give a place twice, the lowest address has it.
    fn settle_egress_rules(&mut self) {
        let suspended = self.bindings.values().filter(|it| it.egress && it.suspended);
        let stopped: AHashSet<_> = suspended.map(|it| it.backend).collect();
        let mut taken = AHashSet::new();
        for Binding { backend, egress_for, .. } in Arc::make_mut(&mut self.bindings).values_mut() {
            egress_for.retain(|&place, _| !stopped.contains(backend) && taken.insert((*backend, place)));
        }
    }
}

fn refuse_as_used(address: IpAddr, what: &str) -> Result<(), Failure> {
    let message =
        format!("{address} is {what}; use another address, and have an admin take it out of its class");
    refuse(FailureReason::AddressConflict, message)
}

fn refuse<T>(reason: FailureReason, message: String) -> Result<T, Failure> {
    Err(Failure { reason, message })
}
