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
    fastpath::{self, BurstCounter, BurstMaps, Hook, Loaded, Object, PinnedMaps, Programs},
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
    ebpf: Ebpf,
    /// The flows of the eBPF datapath, from its removal until conntrack has them.
    orphans: Vec<Flow>,
}

enum Ebpf {
    FastPath(Box<Programs>),
    Bursts(Box<BurstCounter>),
    None,
}

impl Ebpf {
    /// Translation needs none of it, so a node that cannot have the counter goes without.
    fn beside_nftables() -> Result<Self> {
        let counter = choice::has_tcx(KernelVersion::current()?).then(BurstCounter::load).transpose();
        let counter =
            counter.inspect_err(|error| warn!("an offloaded burst will count as one packet: {error:#}"));
        Ok(counter.ok().flatten().map(Box::new).map_or(Self::None, Self::Bursts))
    }

    fn loaded(&mut self) -> Option<&mut Loaded> {
        match self {
            Self::FastPath(programs) => Some(&mut programs.loaded),
            Self::Bursts(counter) => Some(&mut counter.loaded),
            Self::None => None,
        }
    }

    fn object(&self) -> Option<Object> {
        match self {
            Self::FastPath(_) => Some(Object::FastPath),
            Self::Bursts(_) => Some(Object::Bursts),
            Self::None => None,
        }
    }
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
        let ebpf = programs.map(Box::new).map(Ebpf::FastPath).map_or_else(Ebpf::beside_nftables, Ok)?;
        // Only now, so that programs which fail to load leave the old datapath working.
        fastpath::remove_all_but(ebpf.object())?;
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
                ebpf,
                orphans: Vec::new(),
            },
            choice,
        ))
    }

    fn datapath(&self) -> Datapath {
        if matches!(self.ebpf, Ebpf::FastPath(_)) { Datapath::Ebpf } else { Datapath::Nftables }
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

    fn object(&self) -> Option<Object> {
        self.ebpf.object()
    }

    fn read(&mut self) -> BoxFuture<'static, Result<Reading>> {
        let (object, hooks) = (self.object(), self.ebpf.loaded().map(Loaded::adopt_pins).transpose());
        let reading = spawn_blocking(move || {
            let socket = Socket::open()?;
            Ok(Reading {
                tables: Tables::read(&socket)?,
                survey: Survey::take(&socket)?,
                hooks: hooks?.unwrap_or_default(),
                entries: match object {
                    Some(Object::FastPath) => PinnedMaps::open()?.read()?,
                    Some(Object::Bursts) => BurstMaps::open()?.read()?,
                    None => BTreeSet::new(),
                },
            })
        });
        within(KERNEL, reading).map(Result::flatten).boxed()
    }

    async fn find_shared_ingress(&self, interfaces: &BTreeSet<Index>) -> Result<Option<Index>> {
        if interfaces.is_empty() || matches!(&self.ebpf, Ebpf::FastPath(it) if it.loaded.has_just_detached())
        {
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
        match (write, &mut self.ebpf) {
            (Write::Rules(ruleset), _) => netfilter::install(&self.nftables, ruleset),
            (Write::RemoveTables, _) => netfilter::remove(&self.nftables),
            (Write::Elements(changes, stale_counts), _) => {
                let apply = || netfilter::apply(&self.nftables, changes, &plan.ranges, stale_counts);
                self.monitor.around(changes.add.len() + changes.remove.len(), apply)
            }
            (Write::RemoveCozyProxy, _) => survey::remove_cozy_proxy(&self.nftables),
            (Write::Attach(hook, host), ebpf) => ebpf.loaded().map_or(Ok(()), |it| it.attach(hook, host)),
            (Write::Detach(hook), ebpf) => ebpf.loaded().map_or(Ok(()), |it| it.detach(hook)),
            (Write::Entries(changes), Ebpf::FastPath(programs)) => programs.maps.apply(changes),
            (Write::Entries(changes), Ebpf::Bursts(counter)) => counter.maps.apply(changes),
            (Write::Entries(_), Ebpf::None) => Ok(()),
            (Write::RemoveFastPath(held), _) => {
                let next = Ebpf::beside_nftables()?;
                self.flows.serve(Datapath::Ebpf, held.clone(), &plan.ranges);
                self.orphans = self.flows.list(&BTreeSet::new(), MAX_LISTED)?;
                self.flows.serve(Datapath::Nftables, held.clone(), &plan.ranges);
                fastpath::remove_all_but(next.object())?;
                self.ebpf = next;
                Ok(())
            }
            (Write::EndFlows(addresses), ebpf) => {
                self.flows.end(addresses, plan)?;
                if let Ebpf::FastPath(programs) = ebpf {
                    programs.sweeper.sweep_soon();
                }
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
