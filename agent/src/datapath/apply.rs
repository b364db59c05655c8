//! Writes the layers in an order that never attracts or leaks traffic that the node cannot handle.

use std::{borrow::Cow, collections::BTreeSet, mem, net::IpAddr, sync::Arc};

use ahash::AHashSet;
use anyhow::{Error, Result};
use itertools::Itertools;
use mooring_api::{Family, nat::Datapath};
use tracing::debug;

use super::{
    audit::Audit,
    backend::{self, Backend},
    delta::{Changes, Delta, unmatched},
    fastpath::{Entry, Hook, Object, entries},
    kernel::{Kernel, Reading, Write},
    netfilter::{Element, Ruleset, Survey, elements, read_back},
    routing::Phase,
};
use crate::{
    host::{Host, POD_TABLE},
    plan::{Binding, Bindings, Plan, select},
    state_dir,
};

/// The state file for `Dataplane::installed`.
const RULES: &str = "rules";

/// The kernel, and what was last applied to it.
pub(crate) struct Dataplane<K> {
    pub(crate) kernel: K,
    pub(crate) datapath: Datapath,
    /// What the deltas have been told to want.
    wanted: Arc<Plan>,
    pub(super) elements: Delta<Element>,
    pub(super) entries: Delta<Entry>,
    /// Those of [`Object::Bursts`].
    bursts: Delta<Entry>,
    /// Those of [`Object::Routed`].
    pub(super) routed: Delta<Entry>,
    /// The last reading, less what has moved into the deltas, and with the writes since.
    pub(super) actual: Reading,
    /// What serves outside peers' packets: the eBPF maps or nftables.
    pub(crate) held: Arc<Bindings>,
    pub(super) in_netfilter: Arc<Bindings>,
    /// False until the first reading, and after a failure.
    pub(super) is_known: bool,
    /// Counts the writes and readings, so that an audit can tell that one has overtaken it.
    pub(crate) generation: u64,
    pub(crate) audit: Audit,
    /// Digests of the rules that were last installed, and of how the kernel listed them then.
    pub(super) installed: Option<(u64, u64)>,
    /// The addresses whose older conntrack entries have been dealt with.
    adopted: AHashSet<IpAddr>,
    /// Whether netfilter and the fast path took the last plan, whatever became of single routes and hooks.
    pub(crate) works: bool,
}

impl<K: Kernel> Dataplane<K> {
    pub(crate) fn new(kernel: K, datapath: Datapath) -> Self {
        Self {
            kernel,
            datapath,
            wanted: Arc::default(),
            elements: Delta::default(),
            entries: Delta::default(),
            bursts: Delta::default(),
            routed: Delta::default(),
            actual: Reading::default(),
            held: Arc::default(),
            in_netfilter: Arc::default(),
            is_known: false,
            generation: 0,
            audit: Audit::new(),
            installed: state_dir::load(RULES),
            adopted: AHashSet::new(),
            works: false,
        }
    }

    pub(crate) fn survey(&self) -> &Survey {
        &self.actual.survey
    }

    /// Reads the kernel, unless it is known what it holds.
    pub(crate) async fn refresh(&mut self) -> Result<()> {
        if !self.is_known {
            let reading = self.kernel.read().await?;
            self.observe(reading);
        }
        Ok(())
    }

    pub(super) fn observe(&mut self, mut reading: Reading) {
        self.in_netfilter = read_back::bindings(&reading.tables.elements).into();
        self.held = match self.datapath {
            Datapath::Ebpf => entries::bindings(&reading.entries).into(),
            Datapath::Nftables => self.in_netfilter.clone(),
        };
        let mut routed = entries::bindings(&reading.routed);
        if !routed.is_empty() {
            Arc::make_mut(&mut self.held).append(&mut routed);
        }
        self.routed.observe(mem::take(&mut reading.routed));
        self.elements.observe(mem::take(&mut reading.tables.elements));
        self.entries.observe(mem::take(&mut reading.entries));
        self.bursts.observe(mem::take(&mut reading.bursts));
        self.actual = reading;
        self.is_known = true;
        self.generation += 1;
    }

    /// Moves the node to the nftables datapath, which takes over the open flows with the next plan.
    pub(crate) fn leave_ebpf(&mut self, plan: &Plan) -> Result<()> {
        self.is_known = false;
        self.generation += 1;
        self.kernel.write(Write::RemoveFastPath(&self.held), plan)?;
        self.datapath = Datapath::Nftables;
        (self.wanted, self.elements, self.entries, self.bursts, self.routed, self.adopted) =
            Default::default();
        Ok(())
    }

    /// Says whether anything changed, so that the host must be read again.
    pub(crate) async fn set_router_link(&mut self, mtu: Option<u32>, host: &Host) -> Result<bool> {
        let objects = self.kernel.objects();
        let outcome = self.kernel.set_router_link(mtu, host).await;
        if objects != self.kernel.objects() {
            self.is_known = false;
            self.generation += 1;
        }
        outcome
    }

    /// Programs hooks, maps, routes and announcements in that order, and withdraws in reverse.
    ///
    /// Returns what failed. After a failure, `host.ours` is out of date.
    pub(crate) async fn apply(&mut self, plan: &Arc<Plan>, host: &mut Host) -> Vec<Error> {
        self.want(plan);
        let mut errors = self.kernel.write_routing(Phase::Withdraw, host, &plan.routing).await;
        let translated = self.apply_translation(plan, host, &mut errors).await;
        self.works = translated.is_ok();
        self.is_known &= self.works;
        errors.extend(translated.err());
        // Attract nothing new to a datapath that is not ready for it.
        let mut routing = Cow::Borrowed(if self.works { &plan.routing } else { &host.ours });
        errors.extend(self.kernel.write_routing(Phase::Sysctls, host, &routing).await);
        let refused = self.kernel.write_routing(Phase::Install, host, &routing).await;
        if !refused.is_empty() {
            // What a refused route or rule was to replace still does its job.
            routing.to_mut().rules.extend(host.ours.rules.iter().cloned());
            routing.to_mut().routes.extend(host.ours.routes.iter().filter(|route| route.table != POD_TABLE));
        }
        errors.extend(refused);
        errors.extend(self.kernel.write_routing(Phase::Prune, host, &routing).await);
        if host.ours != plan.routing {
            self.generation += 1;
            host.ours = plan.routing.clone();
        }
        errors
    }

    fn delta(&mut self, object: Object) -> &mut Delta<Entry> {
        match object {
            Object::FastPath => &mut self.entries,
            Object::Bursts => &mut self.bursts,
            Object::Routed => &mut self.routed,
        }
    }

    /// Tells the deltas what has changed since the last plan.
    fn want(&mut self, plan: &Arc<Plan>) {
        let (earlier, datapath) = (mem::replace(&mut self.wanted, plan.clone()), self.datapath);
        let changed = backend::changed(&earlier, plan);
        let [old, new] =
            [&earlier, plan].map(|plan| backend::select(plan, &changed).into_values().collect_vec());
        let encode = |all: &[Backend]| all.iter().flat_map(|it| elements::of_backend(it, datapath)).collect();
        self.elements.replace(elements::shared(&earlier), elements::shared(plan));
        self.elements.replace(encode(&old), encode(&new));
        // The programs for routed addresses may be loaded later.
        for object in self.kernel.objects().into_iter().chain([Object::Routed]).dedup() {
            let encode = |all: &[Backend]| {
                all.iter().flat_map(|it| entries::of_backend(object, datapath, it)).collect()
            };
            let shared = |plan| entries::shared(object, plan);
            self.delta(object).replace(shared(&earlier), shared(plan));
            self.delta(object).replace(encode(&old), encode(&new));
        }
        for Binding { address, backend, egress, suspended, filter, .. } in
            new.iter().flat_map(|it| &it.bindings)
        {
            if earlier.bindings.get(address).is_some_and(|old| old.filter != *filter) {
                self.adopted.remove(address);
            }
            debug!(%address, %backend, egress, suspended, %datapath, "programming");
        }
    }

    /// A failure of one hook goes into `errors`, and any other ends the attempt.
    async fn apply_translation(&mut self, plan: &Plan, host: &Host, errors: &mut Vec<Error>) -> Result<()> {
        if !self.works {
            // A migration must find the flows that the kernel translates, even if no write succeeds.
            self.kernel.share_flows(self.held.clone(), plan);
        }
        self.install_rules(plan).await?;
        self.retire(plan)?;
        self.retire_balanced(plan)?;
        for object in self.kernel.objects() {
            self.apply_ebpf(object, plan, host, errors)?;
        }
        self.apply_elements(plan)?;
        self.held = plan.bindings.clone();
        self.kernel.share_flows(plan.bindings.clone(), plan);
        // Only now, since a packet that neither translates would have its connection reset.
        if plan.takes_over && self.actual.survey.cozy_proxy.is_some() && errors.is_empty() {
            self.write(Write::RemoveCozyProxy, plan)?;
            self.actual.survey.cozy_proxy = None;
            self.adopted.clear();
        }
        let arrived = select(&plan.bindings, |it| !it.is_routed() && !self.adopted.contains(&it.address));
        if !arrived.is_empty() {
            self.kernel.write(Write::AdoptFlows(&arrived), plan)?;
        }
        self.adopted = plan.bindings.keys().copied().collect();
        Ok(())
    }

    async fn install_rules(&mut self, plan: &Plan) -> Result<()> {
        let guards_bridges = plan.backends.values().any(|it| it.is_bridged && it.is_guarded);
        // An address that is being withdrawn needs its chains to the end.
        let is_idle = |family| {
            !plan.families.contains(&family) && !self.in_netfilter.keys().any(|&it| Family::of(it) == family)
        };
        let idle = Family::ALL.map(|family| is_idle(family).then_some(family));
        let ruleset = Ruleset {
            datapath: self.datapath,
            routes_by_source: plan.routes_by_source,
            guards_bridges,
            guards_routed: !plan.ranges.routed.is_empty(),
            stops_pods: !plan.suspended_pods.is_empty(),
            traces: plan.traced.is_some(),
            idle,
        };
        let (script, tables) = (ruleset.digest(), &self.actual.tables);
        if tables.is_garbled {
            self.write(Write::RemoveTables, plan)?;
        } else if tables.are_present && self.installed == Some((script, tables.rules_digest)) {
            return Ok(());
        }
        self.write(Write::Rules(ruleset), plan)?;
        self.adopted.clear();
        self.is_known = false;
        self.refresh().await?;
        let installed = self.installed.insert((script, self.actual.tables.rules_digest));
        state_dir::save(RULES, installed);
        Ok(())
    }

    /// Ends the flows of each holder that is losing an address. The address stays in nftables,
    /// suspended, until conntrack is clean: an agent killed halfway leaves the next one its work.
    fn retire(&mut self, plan: &Plan) -> Result<()> {
        let ending =
            [&self.in_netfilter, &self.held].map(|old| unmatched(old, &plan.bindings, Binding::continues_as));
        let ending: BTreeSet<_> = ending.into_iter().flatten().map(|(&address, _)| address).collect();
        if ending.is_empty() {
            return Ok(());
        }
        ending.iter().for_each(|address| debug!(%address, "withdrawing"));
        Arc::make_mut(&mut self.held).retain(|address, _| !ending.contains(address));

        let binds =
            |entry: &Entry| matches!(*entry, Entry::Binding(address, _) if ending.contains(&address.into()));
        for object in self.kernel.objects() {
            let remove = self.delta(object).pending.remove.extract_if(.., binds).collect();
            self.write(Write::Entries(object, &Changes { remove, ..Changes::default() }), plan)?;
        }
        let suspension =
            Changes { add: ending.iter().copied().map(Element::suspension).collect(), ..Changes::default() };
        self.write(Write::Elements(&suspension, &BTreeSet::new()), plan)?;
        suspension.add.into_iter().for_each(|element| self.elements.observe_one(element));
        self.write(Write::EndFlows(&ending), plan)
    }

    /// Comes before any layer counts for a load-balanced address's new holder.
    fn retire_balanced(&mut self, plan: &Plan) -> Result<()> {
        let changes = &self.elements.pending;
        if changes.remove.iter().chain(&changes.add).any(|element| element.balanced_holder().is_some()) {
            self.kernel.write(Write::EndBalancedFlows(changes), plan)?;
        }
        Ok(())
    }

    fn apply_ebpf(
        &mut self,
        object: Object,
        plan: &Plan,
        host: &Host,
        errors: &mut Vec<Error>,
    ) -> Result<()> {
        let hooks = Hook::of_plan(object, plan, host);
        for hook in &hooks - &self.actual.hooks {
            // One interface's failure must not hold up the workloads behind others.
            match self.write(Write::Attach(hook, host), plan) {
                Ok(()) => _ = self.actual.hooks.insert(hook),
                Err(error) => errors.push(error),
            }
        }
        let changes = mem::take(&mut self.delta(object).pending);
        if !changes.is_empty() {
            let new_backends = entries::new_backends(&changes);
            if !new_backends.is_empty() {
                let newcomers = select(&plan.bindings, |binding| new_backends.contains(&binding.backend));
                self.write(Write::SpareFlows(&newcomers), plan)?;
            }
            self.write(Write::Entries(object, &changes), plan)?;
        }
        for hook in (&self.actual.hooks - &hooks).into_iter().filter(|hook| hook.belongs_to(object)) {
            self.actual.hooks.remove(&hook);
            errors.extend(self.write(Write::Detach(hook), plan).err());
        }
        Ok(())
    }

    fn apply_elements(&mut self, plan: &Plan) -> Result<()> {
        let changes = mem::take(&mut self.elements.pending);
        // Counts start at zero for each holder.
        let replaced =
            unmatched(&self.in_netfilter, &plan.bindings, |old, new| old.tag.mark() == new.tag.mark());
        let mut stale_counts: BTreeSet<_> = replaced.map(|(&address, _)| address).collect();
        // An added one too, in case another program has deleted its element and left its counts.
        let balanced = changes.remove.iter().chain(&changes.add).filter_map(Element::balanced_holder);
        stale_counts.extend(balanced.map(|(address, _)| address));
        let counted = mem::take(&mut self.actual.tables.counts).into_keys();
        stale_counts.extend(counted.filter(|&address| !plan.serves(address)));
        if changes.is_empty() && stale_counts.is_empty() {
            return Ok(());
        }
        for address in changes.add.iter().filter_map(Element::starts_translation) {
            self.adopted.remove(&address);
        }
        self.write(Write::Elements(&changes, &stale_counts), plan)?;
        self.in_netfilter = plan.bindings.clone();
        Ok(())
    }

    fn write(&mut self, write: Write<'_>, plan: &Plan) -> Result<()> {
        self.generation += 1;
        self.kernel.write(write, plan)
    }
}
