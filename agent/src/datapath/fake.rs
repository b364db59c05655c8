//! A kernel in memory, which refuses what the real one would and records each write.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use anyhow::{Error, Result, ensure};
use futures::{FutureExt, future::BoxFuture};
use mooring_api::Family;

use super::{
    delta::Changes,
    fastpath::Object,
    kernel::{Kernel, Reading, Write},
    routing::Phase,
};
use crate::{
    host::{Host, Index, Link, ROUTER_LINK, Routing, Sandboxes},
    plan::{Bindings, Plan},
};

const ROUTER_ENDS: [Index; 2] = [90, 91];

#[derive(Clone, Default)]
pub(crate) struct Fake {
    pub(crate) host: Host,
    pub(crate) state: Reading,
    pub(crate) has_fast_path: bool,
    pub(crate) has_burst_counter: bool,
    pub(crate) has_routed_programs: bool,
    /// The name of each write, with how many items it changed.
    pub(crate) log: Vec<(&'static str, usize)>,
    /// The name of the writes that fail.
    pub(crate) refuses: Option<&'static str>,
}

impl Fake {
    /// As `nft flush ruleset`.
    pub(crate) fn flush_ruleset(&mut self) {
        self.state.tables = Default::default();
    }
}

fn change<T: Ord + Clone>(set: &mut BTreeSet<T>, changes: &Changes<T>) -> Result<usize> {
    ensure!(changes.remove.is_subset(set), "no such item");
    *set = &(&*set - &changes.remove) | &changes.add;
    Ok(changes.add.len() + changes.remove.len())
}

impl Kernel for Fake {
    async fn read_host(&self) -> Result<Host> {
        Ok(self.host.clone())
    }

    async fn read_sandboxes(&self, _: &Host) -> Result<Sandboxes> {
        Ok(Sandboxes::default())
    }

    fn forwarding(&self) -> BTreeSet<Family> {
        self.host.forwarding.clone()
    }

    fn objects(&self) -> Vec<Object> {
        let loaded = [
            self.has_burst_counter.then_some(Object::Bursts),
            self.has_fast_path.then_some(Object::FastPath),
            self.has_routed_programs.then_some(Object::Routed),
        ];
        loaded.into_iter().flatten().collect()
    }

    /// The reading is of now, and arrives later.
    fn read(&mut self) -> BoxFuture<'static, Result<Reading>> {
        let reading = self.state.clone();
        tokio::task::yield_now().map(|()| Ok(reading)).boxed()
    }

    async fn find_shared_ingress(&self, _: &BTreeSet<Index>) -> Result<Option<Index>> {
        Ok(None)
    }

    async fn probe(&self, _: &Plan, _: &Host, _: &[IpAddr]) -> BTreeMap<IpAddr, String> {
        BTreeMap::new()
    }

    fn write(&mut self, write: Write<'_>, _: &Plan) -> Result<()> {
        let (name, state) = (<&str>::from(&write), &mut self.state);
        ensure!(self.refuses != Some(name), "refused {name}");
        let mut items = 1;
        match write {
            Write::Rules(_) => (state.tables.are_present, state.tables.rules_digest) = (true, 1),
            Write::RemoveTables => state.tables = Default::default(),
            Write::Elements(changes, _) => {
                ensure!(state.tables.are_present, "no such table");
                items = change(&mut state.tables.elements, changes)?;
            }
            Write::RemoveCozyProxy => state.survey.cozy_proxy = None,
            Write::Attach(hook, _) => ensure!(state.hooks.insert(hook), "attached already"),
            Write::Detach(hook) => ensure!(state.hooks.remove(&hook), "not attached"),
            Write::Entries(Object::Routed, changes) => items = change(&mut state.routed, changes)?,
            Write::Entries(Object::Bursts, changes) => items = change(&mut state.bursts, changes)?,
            Write::Entries(Object::FastPath, changes) => items = change(&mut state.entries, changes)?,
            Write::RemoveFastPath(_) => {
                (state.entries, self.has_fast_path) = Default::default();
                state.hooks.retain(|hook| !hook.belongs_to(Object::FastPath));
            }
            Write::EndFlows(_) | Write::EndBalancedFlows(_) | Write::SpareFlows(_) | Write::AdoptFlows(_) => {
            }
        }
        self.log.push((name, items));
        Ok(())
    }

    async fn write_routing(&mut self, phase: Phase, host: &Host, wanted: &Routing) -> Vec<Error> {
        let before = self.host.ours.clone();
        let ours = &mut self.host.ours;
        let name = match phase {
            Phase::Withdraw => {
                ours.proxies.retain(|proxy| wanted.proxies.contains(proxy));
                "Withdraw"
            }
            Phase::Install => {
                ours.routes.extend(&wanted.routes - &host.ours.routes);
                ours.proxies.extend(&wanted.proxies - &host.ours.proxies);
                "Install"
            }
            Phase::Prune => {
                ours.routes.retain(|route| wanted.routes.contains(route));
                ours.rules = wanted.rules.clone();
                "Prune"
            }
            Phase::Sysctls => return Vec::new(),
        };
        let items = before.differences(ours).count();
        self.log.extend((items > 0).then_some((name, items)));
        Vec::new()
    }

    async fn set_router_link(&mut self, mtu: Option<u32>, _: &Host) -> Result<bool> {
        let changes = self.host.links.get(&ROUTER_ENDS[0]).map(|link| link.mtu) != mtu;
        self.has_routed_programs |= mtu.is_some();
        for (index, name) in ROUTER_ENDS.into_iter().zip(ROUTER_LINK) {
            let link = |mtu| (index, Link { name: name.into(), is_up: true, mtu, ..Link::default() });
            self.host.links.remove(&index);
            self.host.links.extend(mtu.map(link));
        }
        Ok(changes)
    }

    fn greet_guests(&mut self, _: &Plan) -> Result<BTreeSet<IpAddr>> {
        Ok(BTreeSet::new())
    }

    fn share_flows(&self, _: Arc<Bindings>, _: &Plan) {}
}
