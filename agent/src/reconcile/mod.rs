//! The one way from the desired state to the kernel: read the host, plan everything, apply the difference.

#[cfg(test)]
mod tests;

use std::{
    collections::BTreeSet,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use ahash::AHashSet;
use anyhow::{Error, Result};
use itertools::Itertools;
use mooring_api::{
    Family,
    nat::{Datapath, FailureReason, NATMap, Problem},
};
use mooring_ebpf::Tag;
use tracing::{debug, info, warn};

use crate::{
    datapath::{Choice, Confirmation, Dataplane, Kernel, Preference, choice},
    desired::Desired,
    host::{Change, Host, Index, Proxy},
    plan::{
        self, Cache, Dad, Inputs, Plan, Uplink, VethBindings,
        takeover::{self, Stance},
    },
    timeout::RETRY,
};

/// The most kernel errors that one reconcile logs, and that a NATNode lists.
const ERRORS_SHOWN: usize = 8;
/// An event that the plan does not read waits this many times as long as a plan from a new reading of the
/// host takes. So other pods that come and go cost the agent a hundredth of a core.
const IDLE_EVENT_FACTOR: u32 = 100;
/// While the node's network fails some address, any event may be the end of that.
const HOPEFUL_EVENT_FACTOR: u32 = 10;
const IDLE_EVENT_WAIT: Duration = Duration::from_millis(100);

pub(crate) struct Options {
    pub(crate) preference: Preference,
    pub(crate) uplinks: Vec<Uplink>,
    pub(crate) max_addresses: usize,
}

pub(crate) struct Reconciler<K> {
    options: Options,
    pub(crate) choice: Choice,
    pub(crate) dataplane: Dataplane<K>,
    /// As last read, with our own writes since.
    pub(crate) host: Host,
    /// Present while `host` is out of date, as the time by which a reconcile should read it.
    pub(crate) host_due: Option<Instant>,
    /// When a plan was last made from a new reading of the host, and how long the two took.
    last_host_plan: (Instant, Duration),
    veths: VethBindings,
    pub(crate) dad: Dad,
    /// The workloads that are over their share of the flows.
    pub(crate) over_share: BTreeSet<Tag>,
    pub(crate) traced: Option<IpAddr>,
    cache: Cache,
    pub(crate) plan: Arc<Plan>,
    /// What planning found wrong with the node.
    problems: Vec<Problem>,
    /// What the kernel refused in the last reconcile.
    pub(crate) errors: Vec<String>,
    /// The addresses whose routes have passed the probe since they or the host last changed.
    reachable: AHashSet<IpAddr>,
    /// The interfaces that had no other program's tc hook since the host was last read.
    unshared: BTreeSet<Index>,
    /// The routed addresses that their guests have not used yet.
    unconfigured: BTreeSet<IpAddr>,
}

impl<K: Kernel> Reconciler<K> {
    pub(crate) fn new(kernel: K, choice: Choice, options: Options, veths: VethBindings) -> Self {
        Self {
            options,
            dataplane: Dataplane::new(kernel, choice.datapath),
            choice,
            host: Host::default(),
            host_due: Some(Instant::now()),
            last_host_plan: (Instant::now(), Duration::ZERO),
            veths,
            dad: Dad::default(),
            over_share: BTreeSet::new(),
            traced: None,
            cache: Cache::default(),
            plan: Arc::default(),
            problems: Vec::new(),
            errors: Vec::new(),
            reachable: AHashSet::new(),
            unshared: BTreeSet::new(),
            unconfigured: BTreeSet::new(),
        }
    }

    /// Whether the node is on eBPF only for as long as nothing filters its forwarded packets.
    pub(crate) fn yields_to_filters(&self) -> bool {
        self.options.preference == Preference::Auto && self.choice.datapath == Datapath::Ebpf
    }

    pub(crate) fn has_died(&self, map: &NATMap) -> bool {
        self.veths.veth_of(&map.spec).is_some_and(|veth| !self.host.links.contains_key(&veth))
    }

    /// Sets `host_due` by how much the event matters. The echo of our own write is ignored.
    pub(crate) fn notice(&mut self, change: &Change, now: Instant) {
        let is_urgent = match change {
            Change::Added(route) if self.host.ours.routes.contains(route) => return,
            Change::Removed(route) if !self.host.ours.routes.contains(route) => return,
            Change::RuleAdded(rule) if self.host.ours.rules.contains(rule) => return,
            Change::Interface(index) => self.plan.uses(*index),
            Change::RouteTo(address) => self.plan.backends.contains_key(address),
            Change::Added(_) | Change::Removed(_) | Change::RuleAdded(_) | Change::Other => true,
        };
        let (last, cost) = self.last_host_plan;
        let has_fault = self.plan.failures.values().any(|failure| failure.reason == FailureReason::NodeError);
        let factor = if has_fault { HOPEFUL_EVENT_FACTOR } else { IDLE_EVENT_FACTOR };
        // Even a storm of urgent events leaves the agent idle for half of the time.
        let due = if is_urgent { last + cost } else { now + IDLE_EVENT_WAIT.max(factor * cost) };
        self.host_due = Some(self.host_due.map_or(due, |earlier| earlier.min(due)));
    }

    /// Returns when an audit has replaced what was last applied. Dropping the future loses nothing.
    pub(crate) async fn next_audit(&mut self) {
        self.dataplane.next_audit().await;
        self.host_due = Some(Instant::now());
    }

    pub(crate) async fn read_host(&mut self) -> Result<()> {
        // Set first, so that a failed reading is tried again.
        self.host_due = Some(Instant::now() + RETRY);
        self.host = self.dataplane.kernel.read_host().await?;
        self.host_due = None;
        self.cache = Cache::default();
        self.reachable.clear();
        self.unshared.clear();
        Ok(())
    }

    /// Reads whatever is out of date.
    pub(crate) async fn refresh(&mut self) -> Result<()> {
        if self.host_due.is_some() || self.dataplane.kernel.forwarding() != self.host.forwarding {
            self.read_host().await?;
        }
        self.dataplane.refresh().await
    }

    /// Sends the probes of duplicate address detection that are due.
    pub(crate) fn send_probes(&mut self, probe: impl Fn(Proxy, &Host)) {
        self.dad.take_probes(Instant::now()).for_each(|proxy| probe(proxy, &self.host));
    }

    /// Returns whether it wrote to the kernel. Fails only if the kernel cannot be read: what it refuses goes into `errors`.
    pub(crate) async fn reconcile(
        &mut self,
        desired: &Desired,
        probe: impl Fn(Proxy, &Host),
    ) -> Result<bool> {
        let was_clean = self.errors.is_empty();
        let has_written = self.attempt(desired, &probe).await?;
        // The usual cause of a first failure is a change behind our back, which has now been read.
        if was_clean && !self.errors.is_empty() {
            self.attempt(desired, &probe).await?;
        }
        Ok(has_written)
    }

    async fn attempt(&mut self, desired: &Desired, probe: impl Fn(Proxy, &Host)) -> Result<bool> {
        let started = Instant::now();
        self.refresh().await?;
        let is_host_new = self.cache.is_empty();
        self.bind_veths(desired, is_host_new).await?;
        self.make_plan(desired);
        if is_host_new {
            self.last_host_plan = (Instant::now(), started.elapsed());
        }
        // Now, so that the wait for an answer runs beside the rest of the work.
        self.dad.start(&self.plan.tentative, Instant::now());
        self.send_probes(probe);
        self.heed_filters(desired).await?;
        let router_fault = self.ready_router_link(desired).await?;

        for address in self.plan.routing.differences(&self.host.ours) {
            self.reachable.remove(&address);
        }
        let generation = self.dataplane.generation;
        let mut errors = self.dataplane.apply(&self.plan, &mut self.host).await;
        errors.extend(router_fault);
        match self.dataplane.kernel.greet_guests(&self.plan) {
            Ok(unconfigured) => self.unconfigured = unconfigured,
            Err(error) => errors.push(error),
        }
        if self.plan.router_mtu.is_none() && errors.is_empty() {
            match self.dataplane.set_router_link(None, &self.host).await {
                Ok(is_removed) => self.host_due = is_removed.then(Instant::now).or(self.host_due),
                Err(error) => errors.push(error),
            }
        }
        self.errors = errors.iter().map(|error| format!("{error:#}")).collect();
        if errors.is_empty() {
            self.dad.forget_used(&self.plan.tentative);
        } else {
            self.errors.iter().take(ERRORS_SHOWN).for_each(|error| warn!("{error}"));
            self.host_due = Some(Instant::now());
            self.refresh().await?;
        }
        Ok(generation != self.dataplane.generation)
    }

    /// Routed addresses can be planned only once the router link is there. A failure to make it holds up no other address.
    async fn ready_router_link(&mut self, desired: &Desired) -> Result<Option<Error>> {
        let Some(mtu) = self.plan.router_mtu else { return Ok(None) };
        match self.dataplane.set_router_link(Some(mtu), &self.host).await {
            Ok(false) => {}
            Ok(true) => {
                self.read_host().await?;
                self.dataplane.refresh().await?;
                self.make_plan(desired);
            }
            Err(error) => {
                self.dataplane.refresh().await?;
                return Ok(Some(error.context("cannot serve routed addresses")));
            }
        }
        Ok(None)
    }

    /// Looks for the veths of the NATMaps that are about to be planned anew.
    async fn bind_veths(&mut self, desired: &Desired, is_host_new: bool) -> Result<()> {
        let changed = desired.maps.values().filter(|map| !self.cache.contains(map));
        let unbound = changed.map(|map| &map.spec).filter(|spec| self.veths.is_unbound(spec)).collect_vec();
        if !unbound.is_empty() {
            self.veths.bind(&unbound, &self.dataplane.kernel.read_sandboxes(&self.host).await?);
        }
        if is_host_new {
            self.veths.retain(&desired.maps);
        }
        Ok(())
    }

    fn make_plan(&mut self, desired: &Desired) {
        let (held, cozy_proxy) = (&self.dataplane.held, self.dataplane.survey().cozy_proxy.as_ref());
        let inputs = Inputs {
            desired,
            host: &self.host,
            held,
            veths: &self.veths,
            dad: cozy_proxy.is_none().then_some(&self.dad),
            datapath: self.choice.datapath,
            uplinks: &self.options.uplinks,
            max_addresses: self.options.max_addresses,
            over_share: &self.over_share,
            traced: self.traced,
        };
        let plan = plan::plan(inputs, &mut self.cache);
        for proxy in plan.tentative.difference(&self.plan.tentative) {
            debug!(address = %proxy.address, "waiting for duplicate address detection");
        }
        let (plan, problems) = match takeover::stance(cozy_proxy, desired.node.takeover, !held.is_empty()) {
            Stance::Serve => (plan, Vec::new()),
            Stance::TakeOver => (Plan { takes_over: true, ..plan }, Vec::new()),
            Stance::StandAside(table) => takeover::stand_aside(&plan, &desired.maps, table),
        };
        (self.plan, self.problems) = (plan.into(), problems);
    }

    /// A policy engine or a firewall may come at any time. `auto` then moves to nftables, and
    /// a node that must stay on eBPF has a problem.
    async fn heed_filters(&mut self, desired: &Desired) -> Result<()> {
        if self.choice.datapath != Datapath::Ebpf {
            return Ok(());
        }
        let mut filter = choice::skipped_policy(&self.host, self.dataplane.survey());
        if filter.is_none() {
            let entrances = &choice::hooked_entrances(&self.plan, &self.host) - &self.unshared;
            let shared = self.dataplane.kernel.find_shared_ingress(&entrances).await?;
            self.unshared.extend(entrances.into_iter().filter(|_| shared.is_none()));
            filter = shared.map(|index| format!("another program's tc hook on {}", self.host.name_of(index)));
        }
        let Some(filter) = filter else { return Ok(()) };
        let reason = format!("{filter} may filter packets where the eBPF fast path skips it");
        if !self.yields_to_filters() {
            self.problems
                .push(Problem::new("PolicyBypassed", format!("{reason}; set datapath to auto or nftables")));
            return Ok(());
        }
        info!(reason, "changing to the nftables datapath");
        self.dataplane.leave_ebpf(&self.plan)?;
        self.choice = Choice { datapath: Datapath::Nftables, reason };
        self.choice.save();
        self.dataplane.refresh().await?;
        self.make_plan(desired);
        Ok(())
    }

    /// How the last reconcile left each address, and what is wrong with the node.
    pub(crate) async fn confirm(&mut self) -> (Confirmation, Vec<Problem>) {
        let mut confirmation = self.dataplane.confirm(&self.plan, &self.host, self.errors.clone());
        confirmation.unconfigured.clone_from(&self.unconfigured);
        let is_due = |address: &IpAddr| {
            !self.reachable.contains(address)
                && !confirmation.unconfirmed.contains(address)
                && self.host.forwarding.contains(&Family::of(*address))
        };
        let due = self.plan.addresses().filter(is_due).collect_vec();
        confirmation.obstacles = self.dataplane.kernel.probe(&self.plan, &self.host, &due).await;
        self.reachable.extend(due.iter().filter(|address| !confirmation.obstacles.contains_key(address)));

        let mut problems = self.problems.clone();
        problems.extend(plan::node_problems(&self.plan, &self.host, &self.options.uplinks));
        problems.extend(self.dataplane.survey().problems());
        for (address, obstacle) in confirmation.obstacles.iter().unique_by(|it| it.1).take(ERRORS_SHOWN) {
            problems.push(Problem::new(
                "NoRoute",
                format!("addresses such as {address} get no traffic: {obstacle}"),
            ));
        }
        problems
            .extend(self.errors.iter().take(ERRORS_SHOWN).map(|error| Problem::new("KernelError", error)));
        (confirmation, problems)
    }
}
