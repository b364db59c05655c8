//! The real kernel: hands each reading and write to its layer.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    path::Path,
    sync::Arc,
};

use anyhow::{Error, Result};
use aya::util::KernelVersion;
use futures::{FutureExt, future::BoxFuture};
use mooring_api::{Family, inspect::Flow, nat::Datapath};
use tokio::task::spawn_blocking;
use tracing::warn;

use super::{
    choice::{self, Choice, Preference},
    fastpath::{self, Hook, PinnedMaps, Programs},
    flows::{Flows, MAX_LISTED},
    kernel::{Kernel, Reading, Write},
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
    /// Present on the eBPF datapath.
    programs: Option<Programs>,
    /// The flows of the eBPF datapath, from its removal until conntrack has them.
    orphans: Vec<Flow>,
}

impl Linux {
    /// Chooses the datapath, and removes what an earlier agent left of the other.
    pub(crate) fn open(
        preference: Preference,
        ebpf_object: Option<&Path>,
        max_flows: u32,
        sysctls: Sysctls,
        flows: Flows,
    ) -> Result<(Self, Choice)> {
        let nftables = Socket::open()?;
        let earlier = Choice::earlier(&Tables::read(&nftables)?);
        let mut choice = choice::choose(preference, earlier.as_ref(), KernelVersion::current()?);
        let mut programs = None;
        if choice.datapath == Datapath::Ebpf {
            match Programs::load(ebpf_object, max_flows) {
                Ok(loaded) => programs = Some(loaded),
                Err(error) if preference == Preference::Auto && earlier.is_none() => {
                    warn!("{error:#}");
                    choice = Choice { datapath: Datapath::Nftables, reason: error.to_string() };
                }
                Err(error) => return Err(error),
            }
        }
        // Only now, so that programs which fail to load leave the old datapath working.
        if programs.is_none() {
            fastpath::remove()?;
        }
        if earlier.is_some_and(|earlier| earlier.datapath != choice.datapath) {
            netfilter::remove_with_flows()?;
        }
        choice.save();
        let router = Router { netlink: Netlink::open()?, sysctls };
        let monitor = Monitor::start(&nftables)?;
        Ok((
            Self {
                router,
                nftables,
                monitor,
                has_bridge_rules: OnceCell::new(),
                flows,
                programs,
                orphans: Vec::new(),
            },
            choice,
        ))
    }

    fn datapath(&self) -> Datapath {
        if self.programs.is_some() { Datapath::Ebpf } else { Datapath::Nftables }
    }
}

impl Kernel for Linux {
    async fn read_host(&self) -> Result<Host> {
        let host = self.router.netlink.read().await?;
        // Asking loads a module, which a node without a bridge has no use for.
        let lacks_bridge_rules = host.links.values().any(|link| link.is_bridge)
            && !self.has_bridge_rules.get_or_init(|| netfilter::has_bridge_family(&self.nftables));
        Ok(Host { forwarding: self.forwarding(), lacks_bridge_rules, ..host })
    }

    async fn read_sandboxes(&self, host: &Host) -> Result<Sandboxes> {
        within(KERNEL, Sandboxes::read(host)).await
    }

    fn forwarding(&self) -> BTreeSet<Family> {
        self.router.sysctls.forwarding()
    }

    fn read(&mut self) -> BoxFuture<'static, Result<Reading>> {
        let hooks = self.programs.as_mut().map(Programs::adopt_pins).transpose();
        let reading = spawn_blocking(move || {
            let socket = Socket::open()?;
            let mut reading = Reading {
                tables: Tables::read(&socket)?,
                survey: Survey::take(&socket)?,
                ..Reading::default()
            };
            if let Some(hooks) = hooks? {
                reading.entries = PinnedMaps::open()?.read()?;
                reading.hooks = hooks;
            }
            Ok(reading)
        });
        within(KERNEL, reading).map(Result::flatten).boxed()
    }

    async fn find_shared_ingress(&self, interfaces: &BTreeSet<Index>) -> Result<Option<Index>> {
        if interfaces.is_empty() || self.programs.as_ref().is_some_and(Programs::has_just_detached) {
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
        match (write, &mut self.programs) {
            (Write::Rules(ruleset), _) => netfilter::install(&self.nftables, ruleset),
            (Write::RemoveTables, _) => netfilter::remove(&self.nftables),
            (Write::Elements(changes, stale_counts), _) => {
                let apply = || netfilter::apply(&self.nftables, changes, &plan.ranges, stale_counts);
                self.monitor.around(changes.add.len() + changes.remove.len(), apply)
            }
            (Write::RemoveCozyProxy, _) => survey::remove_cozy_proxy(&self.nftables),
            (Write::Attach(hook, host), Some(programs)) => programs.attach(hook, host),
            (Write::Detach(hook), Some(programs)) => programs.detach(hook),
            (Write::Entries(changes), Some(programs)) => programs.maps.apply(changes),
            (Write::Attach(..) | Write::Detach(_) | Write::Entries(_), None) => Ok(()),
            (Write::RemoveFastPath(held), _) => {
                self.flows.serve(Datapath::Ebpf, held.clone(), &plan.ranges);
                self.orphans = self.flows.list(&BTreeSet::new(), MAX_LISTED)?;
                self.flows.serve(Datapath::Nftables, held.clone(), &plan.ranges);
                fastpath::remove()?;
                self.programs = None;
                Ok(())
            }
            (Write::EndFlows(addresses), programs) => {
                self.flows.end(addresses, plan)?;
                programs.iter().for_each(|programs| programs.sweeper.sweep_soon());
                Ok(())
            }
            (Write::SpareFlows(newcomers), _) => self.flows.spare(newcomers, plan),
            (Write::AdoptFlows(arrived), _) => {
                self.flows.adopt(arrived, plan, self.orphans.clone())?;
                self.orphans = Vec::new();
                Ok(())
            }
        }
    }

    async fn write_routing(&mut self, phase: Phase, host: &Host, wanted: &Routing) -> Vec<Error> {
        self.router.apply(phase, host, wanted).await
    }

    fn share_flows(&self, bindings: Arc<Bindings>, plan: &Plan) {
        self.flows.serve(self.datapath(), bindings, &plan.ranges);
    }
}
