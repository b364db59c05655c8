//! Finds the workloads that are over their share of the node's flows, and keeps them from filling conntrack.
//!
//! The eBPF programs see to their own table. Conntrack has one limit for the whole node, so here the agent
//! counts each workload's entries, evicts what the largest have too many, and has their new flows slowed.

use std::{
    collections::{BTreeMap, BTreeSet},
    thread,
    time::{Duration, Instant},
};

use ahash::AHashMap;
use anyhow::Result;
use itertools::Itertools;
use mooring_api::inspect::FlowState;
use mooring_ebpf::Tag;
use tokio::sync::watch;
use tracing::warn;

use super::{Connection, Conntrack, FlowTable, Flows, Object};
use crate::{datapath::netfilter::conntrack, plan::Bindings};

const CHECK_EVERY: Duration = Duration::from_millis(100);
/// For what cannot be told from conntrack's count: the eBPF table's losses, and a conntrack table that stays as full.
const FULL_CHECK_EVERY: Duration = Duration::from_secs(5);
/// Counts of a large table come further apart, so that they take a fifth of a CPU at most.
const REST: u32 = 4;
/// How long a workload counts as over its share after it last lost a flow.
const OVER_FOR: Duration = Duration::from_secs(60);

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Losses {
    pub(crate) over_share: BTreeSet<Tag>,
    /// How many flows each workload has lost, if any.
    pub(crate) totals: BTreeMap<Tag, u64>,
}

struct Enforcer {
    flows: Flows,
    max_flows: usize,
    losses: watch::Sender<Losses>,
    last_loss: BTreeMap<Tag, Instant>,
    /// The eBPF table's totals when last read.
    in_ebpf: BTreeMap<Tag, u64>,
    in_conntrack: BTreeMap<Tag, u64>,
    /// How many of conntrack's entries were not the workloads' at the last count.
    others: usize,
}

/// Runs on a thread of its own for as long as the agent does.
pub(crate) fn keep_fair(flows: Flows, max_flows: u32) -> watch::Receiver<Losses> {
    let (losses, receiver) = watch::channel(Losses::default());
    let in_ebpf = losses_in_ebpf().unwrap_or_default();
    let (last_loss, in_conntrack) = Default::default();
    let mut enforcer = Enforcer {
        flows,
        max_flows: max_flows as usize,
        losses,
        last_loss,
        in_ebpf,
        in_conntrack,
        others: 0,
    };
    thread::spawn(move || {
        let mut last_full_check = None::<Instant>;
        loop {
            let started = Instant::now();
            let is_full = last_full_check.is_none_or(|at| at.elapsed() >= FULL_CHECK_EVERY);
            last_full_check = if is_full { Some(started) } else { last_full_check };
            if let Err(error) = enforcer.check(is_full) {
                warn!("cannot keep the workloads to their shares of the flows: {error:#}");
                thread::sleep(FULL_CHECK_EVERY);
            }
            thread::sleep(CHECK_EVERY.max(started.elapsed() * REST));
        }
    });
    receiver
}

impl Enforcer {
    fn check(&mut self, is_full: bool) -> Result<()> {
        let bindings = self.flows.served.read().bindings.clone();
        if is_full && !bindings.is_empty() {
            let earlier = std::mem::replace(&mut self.in_ebpf, losses_in_ebpf()?);
            let grown = self.in_ebpf.iter().filter(|&(workload, lost)| earlier.get(workload) != Some(lost));
            self.last_loss.extend(grown.map(|(&workload, _)| (workload, Instant::now())));
        }
        if is_full {
            self.others = 0;
            self.in_conntrack.retain(|workload, _| bindings.values().any(|it| it.workload == *workload));
        }
        if let Some((count, max)) = conntrack::usage().filter(|_| !bindings.is_empty()) {
            // The other half is for the rest of the node, and for a flood until it is slowed.
            let room = self.max_flows.min(max as usize / 2);
            if count as usize > self.others + room {
                self.trim(&bindings, count as usize, room)?;
            }
        }
        self.publish();
        Ok(())
    }

    /// `count` is of all entries, those in Open vSwitch's zones included.
    fn trim(&mut self, bindings: &Bindings, count: usize, room: usize) -> Result<()> {
        let workload_of = |it: &Connection| Some(bindings[&it.flow(bindings)?.public.ip()].workload);
        let mut held = AHashMap::<_, Vec<_>>::new();
        let lister = Conntrack::open()?;
        lister.for_each(|connection| {
            if let Some(workload) = workload_of(connection) {
                held.entry(workload).or_default().push(rank(connection));
            }
        })?;
        self.others = count.saturating_sub(held.values().map(Vec::len).sum());
        let level = level(held.values().map(Vec::len), room);
        let excess =
            held.into_iter().filter(|(_, ranks)| ranks.len() > level).map(|(workload, mut ranks)| {
                let count = ranks.len() - level;
                (workload, (count, *ranks.select_nth_unstable(count - 1).1))
            });
        let mut excess: BTreeMap<_, _> = excess.collect();
        if excess.is_empty() {
            return Ok(());
        }
        // First, so that the flood is slowed while its entries go.
        self.last_loss.extend(excess.keys().map(|&workload| (workload, Instant::now())));
        self.publish();
        let (remover, mut outcome) = (Conntrack::open()?, Ok(()));
        lister.for_each(|connection| {
            if let Some(workload) = workload_of(connection)
                && let Some((count @ 1.., worst)) = excess.get_mut(&workload)
                && rank(connection) <= *worst
                && outcome.is_ok()
            {
                *count -= 1;
                *self.in_conntrack.entry(workload).or_default() += 1;
                outcome = remover.delete(connection);
            }
        })?;
        outcome
    }

    fn publish(&mut self) {
        self.last_loss.retain(|_, at| at.elapsed() < OVER_FOR);
        let totals = self.in_ebpf.iter().chain(&self.in_conntrack).map(|(&workload, &lost)| (workload, lost));
        let totals = totals.into_grouping_map().sum().into_iter().collect();
        let over_share = self.last_loss.keys().copied().collect();
        // Totals alone are worth no reconcile.
        self.losses.send_if_modified(|losses| {
            std::mem::replace(losses, Losses { over_share, totals }).over_share != losses.over_share
        });
    }
}

fn losses_in_ebpf() -> Result<BTreeMap<Tag, u64>> {
    let mut totals = BTreeMap::new();
    for object in Object::pinned_with_flows() {
        for (workload, lost) in FlowTable::open(object)?.losses().filter(|&(_, lost)| lost > 0) {
            *totals.entry(workload).or_default() += lost;
        }
    }
    Ok(totals)
}

/// The least is evicted first: an unestablished flow, and then the one that would expire soonest.
fn rank(connection: &Connection) -> (bool, u32) {
    (connection.state == FlowState::Established, connection.expires_in)
}

/// The most that any one workload may keep so that all fit in `room`. What the small ones leave goes to the large.
fn level(held: impl ExactSizeIterator<Item = usize>, mut room: usize) -> usize {
    let workloads = held.len();
    for (count, sharers) in held.sorted().zip((1..=workloads).rev()) {
        if count > room / sharers {
            return room / sharers;
        }
        room -= count;
    }
    usize::MAX
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::plan::fixtures;

    proptest! {
        #![proptest_config(fixtures::seeded())]

        #[test]
        fn all_fit_with_no_room_wasted_and_nobody_is_cut_below_a_fair_share(held in vec(0..100_usize, 1..9), room in 0..400_usize) {
            let level = level(held.iter().copied(), room);
            let kept = |level: usize| held.iter().map(|&count| count.min(level)).sum::<usize>();
            prop_assert!(kept(level) <= room && level >= room / held.len());
            prop_assert!(level == usize::MAX || kept(level + 1) > room);
        }
    }
}
