//! Each holder's traffic, for billing. The kernel counts it, and the meter reads a counter at each
//! scrape and just before it is deleted. A write that deletes none costs the meter nothing.
//!
//! Totals are saved before they are exported. So a counter that the state file does not name has never been billed.

mod accounts;
mod counters;

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

pub(crate) use accounts::Account;
use accounts::{Accounts, Holder, Update};
use anyhow::Result;
pub(crate) use counters::Counts;
use counters::{Counter, Samples};
use itertools::Itertools;
use jiff::Timestamp;
use parking_lot::Mutex;
use tracing::warn;

use super::{
    delta::Changes,
    fastpath::Entry,
    netfilter::{Element, Socket},
};
use crate::{desired::Desired, plan::holder_tag, state_dir};

const STATE: &str = "meter";
/// The file is written anew after this many updates, and at each scrape.
const MAX_APPENDED: usize = 1024;

pub(crate) struct Meter {
    state: Mutex<State>,
    names: Mutex<Names>,
    /// Held by the one scrape that is reading the kernel.
    scraping: Mutex<()>,
}

#[derive(Default)]
struct State {
    /// `None` from a start without the state file until the baseline has been read.
    accounts: Option<Accounts>,
    /// How many more updates may be appended to the file.
    room: usize,
    /// While a scrape reads the kernel, the counters deleted meanwhile. Its samples of those are stale.
    deleted: Option<BTreeSet<Counter>>,
}

/// The kernel knows holders only by their tags.
#[derive(Clone, Default)]
struct Names {
    desired: Arc<Desired>,
    /// Has the holders that are about to leave.
    applied: Arc<Desired>,
}

impl Meter {
    pub(crate) fn open(saved: Option<Arc<Desired>>) -> Self {
        let updates = state_dir::load_all(STATE);
        let accounts = (!updates.is_empty()).then(|| Accounts::replay(updates));
        let saved = saved.unwrap_or_default();
        Self {
            state: State { accounts, ..State::default() }.into(),
            names: Names { desired: saved.clone(), applied: saved }.into(),
            scraping: Mutex::default(),
        }
    }

    pub(crate) fn set_desired(&self, desired: Arc<Desired>) {
        self.names.lock().desired = desired;
    }

    pub(crate) fn set_applied(&self, applied: Arc<Desired>) {
        self.names.lock().applied = applied;
    }

    /// Brings every account up to date. It reads the kernel without holding up a write.
    pub(crate) fn scrape(&self) -> Result<Vec<Account>> {
        let _turn = self.scraping.lock();
        {
            let mut state = self.state.lock();
            if state.accounts.is_none() {
                return Ok(Vec::new());
            }
            state.deleted = Some(BTreeSet::new());
        }
        let samples = Socket::open().and_then(|socket| counters::read_all(&socket));
        let mut state = self.state.lock();
        let deleted = state.deleted.take().unwrap_or_default();
        let mut samples = samples?;
        samples.retain(|counter, _| !deleted.contains(counter));
        if let Some(accounts) = &mut state.accounts {
            accounts.record(samples, self.names().holders(), Timestamp::now());
            accounts.expire(Timestamp::now());
        }
        state.save();
        Ok(state.accounts.iter().flat_map(Accounts::iter).cloned().collect())
    }

    /// Comes before a whole layer is removed, and [`Self::resync`] after.
    pub(super) fn read_all(&self, socket: &Socket) {
        self.record(&mut self.state.lock(), counters::read_all(socket));
    }

    /// Finds out which counters have gone with their layer, or while no agent ran.
    pub(super) fn resync(&self, socket: &Socket) -> Result<()> {
        let mut state = self.state.lock();
        let present = counters::read_all(socket)?;
        match &state.accounts {
            Some(accounts) => {
                let gone = accounts.counters().filter(|it| !present.contains_key(it)).collect_vec();
                state.forget(&gone);
            }
            None => state.accounts = Some(Accounts::starting_from(present)),
        }
        state.save();
        Ok(())
    }

    pub(super) fn has_counters(&self) -> bool {
        self.state.lock().accounts.as_ref().is_some_and(|accounts| accounts.counters().next().is_some())
    }

    /// Runs `write`, which makes these changes to eBPF maps.
    pub(super) fn around_entries(
        &self,
        socket: &Socket,
        changes: &Changes<Entry>,
        write: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let doomed = changes.remove.iter().filter_map(Counter::of_entry).collect_vec();
        if doomed.is_empty() { write() } else { self.around(&mut self.state.lock(), socket, doomed, write) }
    }

    /// Runs `write`, which makes these changes to nftables and zeroes the counters of `zeroed`.
    pub(super) fn around_elements(
        &self,
        socket: &Socket,
        changes: &Changes<Element>,
        zeroed: &BTreeSet<IpAddr>,
        write: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if zeroed.is_empty() {
            return write();
        }
        let mut state = self.state.lock();
        let leaving = changes.remove.iter().filter_map(Element::holder);
        // Another program may have deleted the element that names a counter's holder.
        let doomed = leaving
            .map(|(address, mark)| Counter::Netfilter(address, mark))
            .chain(state.accounts.iter().flat_map(Accounts::counters))
            .filter(|counter| matches!(counter, Counter::Netfilter(address, _) if zeroed.contains(address)));
        let doomed = doomed.sorted().dedup().collect();
        self.around(&mut state, socket, doomed, write)
    }

    fn around(
        &self,
        state: &mut State,
        socket: &Socket,
        mut doomed: Vec<Counter>,
        write: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.record(state, counters::read(socket, &doomed));
        let outcome = write();
        if outcome.is_err() {
            let present = counters::read_all(socket);
            doomed.retain(|counter| present.as_ref().is_ok_and(|present| !present.contains_key(counter)));
        }
        state.forget(&doomed);
        outcome
    }

    /// A failed reading must not keep an address from being withdrawn.
    fn record(&self, state: &mut State, samples: Result<Samples>) {
        let Some(accounts) = &mut state.accounts else { return };
        let samples = samples.inspect_err(|error| warn!("traffic since the last scrape is lost: {error:#}"));
        let mut samples = samples.unwrap_or_default();
        samples.retain(|_, counts| *counts != Counts::default());
        if !samples.is_empty() {
            let update = accounts.record(samples, self.names().holders(), Timestamp::now());
            state.append(&update);
        }
    }

    fn names(&self) -> Names {
        self.names.lock().clone()
    }
}

impl Names {
    fn holders(&self) -> impl Iterator<Item = Holder> {
        let specs = self.applied.maps.values().chain(self.desired.maps.values()).map(|map| &map.spec);
        specs.flat_map(|spec| {
            spec.addresses.iter().map(|entry| Holder {
                address: entry.address,
                tag: holder_tag(&spec.workload, entry).0,
                namespace: spec.workload.namespace.clone(),
                workload: spec.workload.name.clone(),
            })
        })
    }
}

impl State {
    fn forget(&mut self, counters: &[Counter]) {
        if let Some(deleted) = &mut self.deleted {
            deleted.extend(counters);
        }
        if let Some(update) = self.accounts.as_mut().map(|accounts| accounts.forget(counters)) {
            self.append(&update);
        }
    }

    fn append(&mut self, update: &Update) {
        if *update == Update::default() {
            return;
        }
        if self.room > 0 && state_dir::append(STATE, update).is_ok() {
            self.room -= 1;
        } else {
            self.save();
        }
    }

    fn save(&mut self) {
        if let Some(accounts) = &mut self.accounts {
            accounts.trim();
            state_dir::save(STATE, &accounts.snapshot());
            self.room = MAX_APPENDED;
        }
    }
}
