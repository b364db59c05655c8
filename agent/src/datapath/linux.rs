//! The real kernel: hands each reading and write to its layer.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Error, Result};
use aya::util::KernelVersion;
use futures::{FutureExt, future::BoxFuture};
use itertools::Itertools;
use mooring_api::{Family, inspect::Flow, nat::Datapath};
use tokio::task::spawn_blocking;
use tracing::warn;

use super::{
    choice::{self, Choice, Preference},
    fastpath::{self, BurstCounter, BurstMaps, Guests, Hook, Loaded, Object, PinnedMaps, Programs},
    flows::{Flows, MAX_LISTED, balanced::LastHolders},
    kernel::{Kernel, Reading, Write},
    meter::Meter,
    netfilter::{self, Monitor, Socket, Survey, Tables, survey},
    routing::{Phase, Router},
};
use crate::{
    host::{Host, Index, Netlink, Routing, Sandboxes, Sysctls},
    plan::{Bindings, Plan},
    timeout::{KERNEL, within},
};

pub(crate) struct Linux {
    router: Router,
    nftables: Socket,
    pub(crate) monitor: Arc<Monitor>,
    has_bridge_rules: OnceCell<bool>,
    flows: Flows,
    last_holders: LastHolders,
    pub(crate) meter: Arc<Meter>,
    /// Only the eBPF datapath has it.
    fast_path: Option<Programs>,
    bursts: Option<BurstCounter>,
    /// Loaded for the node's first routed address.
    routed: Option<(Programs, Guests)>,
    /// What to load those from, and the size of their flow table.
    source: (Option<PathBuf>, u32),
    /// The flows of the eBPF datapath, from its removal until conntrack has them.
    orphans: Vec<Flow>,
}

/// Translation needs none of it, so a node that cannot have the counter goes without.
fn load_burst_counter() -> Result<Option<BurstCounter>> {
    let counter = choice::has_tcx(KernelVersion::current()?).then(BurstCounter::load).transpose();
    let counter =
        counter.inspect_err(|error| warn!("nftables will count an offloaded burst as one packet: {error:#}"));
    Ok(counter.ok().flatten())
}

impl Linux {
    /// Chooses the datapath, and removes what an earlier agent left of the other.
    pub(crate) fn open(
        preference: Preference,
        ebpf_object: Option<&Path>,
        max_flows: u32,
        sysctls: Sysctls,
        flows: Flows,
        meter: Arc<Meter>,
    ) -> Result<(Self, Choice)> {
        let nftables = Socket::open()?;
        let earlier = Choice::earlier(&Tables::read(&nftables)?);
        let mut choice = choice::choose(preference, earlier.as_ref(), KernelVersion::current()?);
        let mut fast_path = None;
        if choice.datapath == Datapath::Ebpf {
            match Programs::load(Object::FastPath, ebpf_object, max_flows) {
                Ok(loaded) => fast_path = Some(loaded),
                Err(error) if preference == Preference::Auto && earlier.is_none() => {
                    warn!("{error:#}");
                    choice = Choice { datapath: Datapath::Nftables, reason: error.to_string() };
                }
                Err(error) => return Err(error),
            }
        }
        let bursts = load_burst_counter()?;
        let switches = earlier.is_some_and(|earlier| earlier.datapath != choice.datapath);
        if switches {
            meter.read_all(&nftables);
        }
        // Only now, so that programs which fail to load leave the old datapath working.
        let kept = [
            fast_path.as_ref().map(|_| Object::FastPath),
            bursts.as_ref().map(|_| Object::Bursts),
            Object::Routed.is_pinned().then_some(Object::Routed),
        ];
        fastpath::remove_all_but(&kept.into_iter().flatten().collect_vec())?;
        if switches {
            netfilter::remove_with_flows()?;
        }
        choice.save();
        let router = Router { netlink: Netlink::open()?, sysctls };
        let monitor = Monitor::start(&nftables)?;
        let mut linux = Self {
            router,
            nftables,
            monitor,
            has_bridge_rules: OnceCell::new(),
            flows,
            last_holders: LastHolders::default(),
            meter,
            fast_path,
            bursts,
            routed: None,
            source: (ebpf_object.map(Path::to_owned), max_flows),
            orphans: Vec::new(),
        };
        if Object::Routed.is_pinned() {
            linux.load_routed()?;
        }
        linux.meter.resync(&linux.nftables)?;
        Ok((linux, choice))
    }

    fn load_routed(&mut self) -> Result<()> {
        let (file, max_flows) = &self.source;
        self.routed = Some((Programs::load(Object::Routed, file.as_deref(), *max_flows)?, Guests::open()?));
        Ok(())
    }

    /// Those that have a flow table.
    fn all_programs(&self) -> impl Iterator<Item = &Programs> {
        self.fast_path.iter().chain(self.routed.iter().map(|(programs, _)| programs))
    }

    fn all_loaded(&mut self) -> impl Iterator<Item = &mut Loaded> {
        let programs = self.fast_path.iter_mut().chain(self.routed.iter_mut().map(|(programs, _)| programs));
        programs.map(|it| &mut it.loaded).chain(self.bursts.iter_mut().map(|it| &mut it.loaded))
    }

    fn owner_of(&mut self, hook: Hook) -> Result<&mut Loaded> {
        self.all_loaded().find(|it| hook.belongs_to(it.object)).context("the program is not loaded")
    }

    fn datapath(&self) -> Datapath {
        if self.fast_path.is_some() { Datapath::Ebpf } else { Datapath::Nftables }
    }
}

impl Kernel for Linux {
    async fn read_host(&self) -> Result<Host> {
        let host = self.router.netlink.read().await?;
        // Asking loads a module, which a node without a bridge has no use for.
        let lacks_bridge_rules = host.links.values().any(|link| link.is_bridge)
            && !self.has_bridge_rules.get_or_init(|| netfilter::has_bridge_family(&self.nftables));
        let lacks_tcx = !choice::has_tcx(KernelVersion::current()?);
        Ok(Host { forwarding: self.forwarding(), lacks_bridge_rules, lacks_tcx, ..host })
    }

    async fn read_sandboxes(&self, host: &Host) -> Result<Sandboxes> {
        within(KERNEL, Sandboxes::read(host)).await
    }

    fn forwarding(&self) -> BTreeSet<Family> {
        self.router.sysctls.forwarding()
    }

    fn objects(&self) -> Vec<Object> {
        let loaded = self.bursts.iter().map(|it| &it.loaded).chain(self.all_programs().map(|it| &it.loaded));
        loaded.map(|it| it.object).collect()
    }

    fn read(&mut self) -> BoxFuture<'static, Result<Reading>> {
        let objects = self.objects();
        let hooks: Result<_> = self.all_loaded().map(Loaded::adopt_pins).flatten_ok().collect();
        let reading = spawn_blocking(move || {
            let socket = Socket::open()?;
            let entries = |object| match object {
                _ if !objects.contains(&object) => Ok(BTreeSet::new()),
                Object::Bursts => BurstMaps::open()?.read(),
                Object::FastPath | Object::Routed => PinnedMaps::open(object)?.read(),
            };
            Ok(Reading {
                tables: Tables::read(&socket)?,
                survey: Survey::take(&socket)?,
                hooks: hooks?,
                entries: entries(Object::FastPath)?,
                bursts: entries(Object::Bursts)?,
                routed: entries(Object::Routed)?,
            })
        });
        within(KERNEL, reading).map(Result::flatten).boxed()
    }

    async fn find_shared_ingress(&self, interfaces: &BTreeSet<Index>) -> Result<Option<Index>> {
        if interfaces.is_empty() || self.all_programs().any(|it| it.loaded.has_just_detached()) {
            return Ok(None);
        }
        let with_qdisc = self.router.netlink.with_ingress_qdisc().await?;
        for &index in interfaces {
            if with_qdisc.contains(&index) || Hook::is_ingress_shared(index)? {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    async fn probe(&self, plan: &Plan, host: &Host, addresses: &[IpAddr]) -> BTreeMap<IpAddr, String> {
        self.router.probe(plan, host, addresses, self.datapath()).await
    }

    fn write(&mut self, write: Write<'_>, plan: &Plan) -> Result<()> {
        let (meter, socket) = (&self.meter, &self.nftables);
        match write {
            Write::Rules(ruleset) => {
                if meter.has_counters() && !netfilter::has_tables(socket)? {
                    meter.resync(socket)?;
                }
                netfilter::install(socket, ruleset)
            }
            Write::RemoveTables => {
                meter.read_all(socket);
                netfilter::remove(socket)
            }
            Write::Elements(changes, stale_counts) => {
                let commit = || netfilter::apply(socket, changes, &plan.ranges, stale_counts);
                let apply = || meter.around_elements(socket, changes, stale_counts, commit);
                self.monitor.around(changes.add.len() + changes.remove.len(), apply)
            }
            Write::RemoveCozyProxy => survey::remove_cozy_proxy(&self.nftables),
            Write::Attach(hook, host) => self.owner_of(hook)?.attach(hook, host),
            Write::Detach(hook) => self.owner_of(hook)?.detach(hook),
            Write::Entries(Object::Routed, changes) => {
                let apply =
                    || self.routed.iter_mut().try_for_each(|(programs, _)| programs.maps.apply(changes));
                meter.around_entries(socket, changes, apply)
            }
            Write::Entries(Object::FastPath, changes) => {
                let apply =
                    || self.fast_path.iter_mut().try_for_each(|programs| programs.maps.apply(changes));
                meter.around_entries(socket, changes, apply)
            }
            Write::Entries(Object::Bursts, changes) => {
                let apply = || self.bursts.iter_mut().try_for_each(|counter| counter.maps.apply(changes));
                meter.around_entries(socket, changes, apply)
            }
            Write::RemoveFastPath(held) => {
                self.flows.serve(Datapath::Ebpf, held.clone(), &plan.ranges);
                self.orphans = self.flows.list(&BTreeSet::new(), MAX_LISTED)?;
                self.flows.serve(Datapath::Nftables, held.clone(), &plan.ranges);
                meter.read_all(socket);
                let kept = self.objects().into_iter().filter(|&it| it != Object::FastPath).collect_vec();
                fastpath::remove_all_but(&kept)?;
                self.fast_path = None;
                // The fast path is gone whatever comes of this.
                _ = meter.resync(socket).inspect_err(|error| warn!("cannot read the counters: {error:#}"));
                Ok(())
            }
            Write::EndFlows(addresses) => {
                self.flows.end(addresses, plan)?;
                self.all_programs().for_each(|programs| programs.sweeper.sweep_soon());
                Ok(())
            }
            Write::EndBalancedFlows(changes) => self.last_holders.end_earlier_flows(changes, &plan.ranges),
            Write::SpareFlows(newcomers) => self.flows.spare(newcomers, plan),
            Write::AdoptFlows(arrived) => {
                self.flows.adopt(arrived, plan, self.orphans.clone())?;
                self.orphans = Vec::new();
                Ok(())
            }
        }
    }

    async fn write_routing(&mut self, phase: Phase, host: &Host, wanted: &Routing) -> Vec<Error> {
        self.router.apply(phase, host, wanted).await
    }

    async fn set_router_link(&mut self, mtu: Option<u32>, host: &Host) -> Result<bool> {
        let loads = mtu.is_some() && self.routed.is_none();
        if loads {
            self.load_routed()?;
        }
        Ok(self.router.set_link(mtu, host).await? || loads)
    }

    fn greet_guests(&mut self, plan: &Plan) -> Result<BTreeSet<IpAddr>> {
        self.routed.as_mut().map_or(Ok(BTreeSet::new()), |(_, guests)| guests.greet(plan))
    }

    fn share_flows(&self, bindings: Arc<Bindings>, plan: &Plan) {
        self.flows.serve(self.datapath(), bindings, &plan.ranges);
    }
}
