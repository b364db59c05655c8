//! Adds what the kernel's counters gain to their holders' totals, which start at zero and never fall.

use std::{collections::BTreeMap, net::IpAddr};

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use mooring_ebpf::Tag;
use serde::{Deserialize, Serialize};

use super::counters::{Counter, Counts, Samples};

/// How long final totals are exported for, from the first scrape that has them.
const RETENTION: SignedDuration = SignedDuration::from_hours(1);
/// The most accounts that are kept of holders that have left.
const MAX_ENDED: usize = 16_384;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Holder {
    pub(crate) address: IpAddr,
    pub(super) tag: u64,
    pub(crate) namespace: String,
    pub(crate) workload: String,
}

impl Holder {
    fn counters(&self) -> [Counter; 3] {
        let mark = Tag(self.tag).mark();
        [
            Counter::Netfilter(self.address, mark),
            Counter::Bursts(self.address, mark),
            Counter::Programs(self.tag),
        ]
    }
}

/// One holder's traffic on this node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Account {
    pub(crate) holder: Holder,
    /// When it was opened. No two accounts share this, so it tells their series apart.
    pub(crate) since: Timestamp,
    pub(crate) total: Counts,
    /// When a scrape first found that the kernel has none of its counters.
    ended: Option<Timestamp>,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Accounts {
    by_tag: BTreeMap<u64, Account>,
    /// The highest reading of each counter that is still in the kernel. Only what exceeds it is new.
    ///
    /// A lower reading is never taken for a reset: a listing may miss an element, and all that
    /// it had ever counted would then be billed again.
    highest: Samples,
}

/// What has changed, as the state file holds it.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Update {
    accounts: Vec<Account>,
    /// `None` for a counter that has gone.
    highest: Vec<(Counter, Option<Counts>)>,
}

impl Accounts {
    /// For a kernel whose counts so far may have been exported already, and so are nobody's.
    pub(super) fn starting_from(baseline: Samples) -> Self {
        Self { highest: baseline, ..Self::default() }
    }

    pub(super) fn replay(updates: Vec<Update>) -> Self {
        let mut all = Self::default();
        for Update { accounts, highest } in updates {
            all.by_tag.extend(accounts.into_iter().map(|account| (account.holder.tag, account)));
            for (counter, counts) in highest {
                match counts {
                    Some(counts) => all.highest.insert(counter, counts),
                    None => all.highest.remove(&counter),
                };
            }
        }
        all
    }

    pub(super) fn snapshot(&self) -> Update {
        let highest = self.highest.iter().map(|(&counter, counts)| (counter, Some(counts.clone())));
        Update { accounts: self.iter().cloned().collect(), highest: highest.collect() }
    }

    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = &Account> {
        self.by_tag.values()
    }

    pub(super) fn counters(&self) -> impl Iterator<Item = Counter> {
        self.highest.keys().copied()
    }

    /// A sample that is of no account and of none of `holders` is left for later, and not billed to another.
    pub(super) fn record(
        &mut self,
        mut samples: Samples,
        holders: impl IntoIterator<Item = Holder>,
        now: Timestamp,
    ) -> Update {
        let mut update = Update::default();
        let mut last_opened = Timestamp::MIN;
        for account in self.by_tag.values_mut() {
            last_opened = last_opened.max(account.since);
            account.credit(&mut samples, &mut self.highest, &mut update);
        }
        let mut holders = holders.into_iter();
        while !samples.is_empty()
            && let Some(holder) = holders.next()
        {
            if holder.counters().iter().any(|counter| samples.contains_key(counter)) {
                last_opened = now.max(last_opened + SignedDuration::from_nanos(1));
                let mut account =
                    Account { holder, since: last_opened, total: Counts::default(), ended: None };
                account.credit(&mut samples, &mut self.highest, &mut update);
                self.by_tag.insert(account.holder.tag, account);
            }
        }
        update
    }

    /// Notes that the kernel has deleted these. Should one come back, it counts from zero.
    pub(super) fn forget(&mut self, counters: &[Counter]) -> Update {
        let known = counters.iter().filter(|counter| self.highest.remove(counter).is_some());
        Update { highest: known.map(|&counter| (counter, None)).collect(), ..Update::default() }
    }

    /// For a scrape: drops the accounts whose final totals have been shown for long enough.
    pub(super) fn expire(&mut self, now: Timestamp) {
        self.by_tag.retain(|_, account| {
            account.ended = account.has_ended(&self.highest).then(|| account.ended.unwrap_or(now));
            account.ended.is_none_or(|ended| now.duration_since(ended) < RETENTION)
        });
    }

    /// Drops the ended accounts past the limit. Those that a scrape has shown go first.
    pub(super) fn trim(&mut self) {
        let ended = self.iter().filter(|account| account.has_ended(&self.highest));
        let ranked = ended.map(|it| (it.ended.unwrap_or(Timestamp::MAX), it.since, it.holder.tag)).sorted();
        for (.., tag) in ranked.rev().skip(MAX_ENDED) {
            self.by_tag.remove(&tag);
        }
    }
}

impl Account {
    fn has_ended(&self, highest: &Samples) -> bool {
        !self.holder.counters().iter().any(|counter| highest.contains_key(counter))
    }

    /// Takes its own out of `samples`.
    fn credit(&mut self, samples: &mut Samples, highest: &mut Samples, update: &mut Update) {
        let unchanged = update.highest.len();
        for counter in self.holder.counters() {
            let Some(sample) = samples.remove(&counter) else { continue };
            let highest = highest.entry(counter).or_default();
            for (way, traffic) in sample.traffic.iter().enumerate() {
                self.total.traffic[way].packets += raise(&mut highest.traffic[way].packets, traffic.packets);
                self.total.traffic[way].bytes += raise(&mut highest.traffic[way].bytes, traffic.bytes);
            }
            for (reason, packets) in sample.drops {
                let gain = raise(highest.drops.entry(reason.clone()).or_default(), packets);
                *self.total.drops.entry(reason).or_default() += gain;
            }
            update.highest.push((counter, Some(highest.clone())));
        }
        if update.highest.len() > unchanged {
            self.ended = None;
            update.accounts.push(self.clone());
        }
    }
}

/// Returns by how much.
fn raise(highest: &mut u64, reading: u64) -> u64 {
    let gain = reading.saturating_sub(*highest);
    *highest += gain;
    gain
}

#[cfg(test)]
mod tests {
    use mooring_api::inspect::Traffic;

    use super::*;

    const NOW: Timestamp = Timestamp::UNIX_EPOCH;

    /// All hold the same address.
    fn holder(number: u64) -> Holder {
        let name = format!("holder-{number}");
        Holder { address: [203, 0, 113, 1].into(), tag: 2 * number, namespace: name.clone(), workload: name }
    }

    fn samples<const N: usize>(bytes: [(Counter, u64); N]) -> Samples {
        let counts = |bytes| Counts { traffic: [Traffic { packets: 1, bytes }; 4], ..Counts::default() };
        bytes.into_iter().map(|(counter, bytes)| (counter, counts(bytes))).collect()
    }

    fn totals(accounts: &Accounts) -> Vec<u64> {
        accounts.iter().map(|account| account.total.traffic[0].bytes).collect()
    }

    #[test]
    fn a_total_outlasts_each_of_its_counters_and_a_low_reading_bills_nothing_again() {
        let (mut accounts, [netfilter, _, programs]) = (Accounts::default(), holder(1).counters());
        for reading in [100, 0, 90, 120] {
            accounts.record(samples([(netfilter, reading), (programs, 1000)]), [holder(1)], NOW);
        }
        assert_eq!(totals(&accounts), [1120]);
        accounts.forget(&[netfilter]);
        accounts.record(samples([(netfilter, 5), (programs, 1000)]), [], NOW);
        assert_eq!(totals(&accounts), [1125]);
    }

    #[test]
    fn counts_wait_for_their_own_holder_who_gets_a_series_of_its_own() {
        let (mut accounts, [first, second]) =
            (Accounts::default(), [1, 2].map(|it| holder(it).counters()[0]));
        accounts.record(samples([(first, 100), (second, 7)]), [holder(2)], NOW);
        assert_eq!(totals(&accounts), [7]);
        accounts.record(samples([(first, 100)]), [holder(1), holder(1)], NOW);
        assert_eq!(totals(&accounts), [100, 7]);
        assert!(accounts.iter().map(|account| account.since).all_unique());
    }

    #[test]
    fn what_an_unknown_agent_counted_is_not_billed_again() {
        let [counter, ..] = holder(1).counters();
        let mut accounts = Accounts::starting_from(samples([(counter, 1000)]));
        accounts.record(samples([(counter, 1030)]), [holder(1)], NOW);
        assert_eq!(totals(&accounts), [30]);
    }

    #[test]
    fn an_agent_that_is_killed_at_any_step_of_a_detach_leaves_the_same_total() {
        let [counter, ..] = holder(1).counters();
        let mut accounts = Accounts::default();
        let file = [
            accounts.snapshot(),
            accounts.record(samples([(counter, 60)]), [holder(1)], NOW),
            accounts.record(samples([(counter, 100)]), [], NOW),
            accounts.forget(&[counter]),
        ];
        let read = |steps| serde_json::from_value(serde_json::json!(file[..steps])).unwrap();
        assert_eq!(Accounts::replay(read(file.len())), accounts);
        for steps in 1..file.len() {
            let mut next = Accounts::replay(read(steps));
            next.record(samples([(counter, 100)]), [holder(1)], NOW);
            assert_eq!(totals(&next), [100]);
        }
    }

    #[test]
    fn final_totals_stay_for_an_hour_from_their_first_scrape() {
        let (mut accounts, [gone, kept]) = (Accounts::default(), [1, 2].map(|it| holder(it).counters()[0]));
        accounts.record(samples([(gone, 1), (kept, 2)]), [holder(1), holder(2)], NOW);
        accounts.forget(&[gone]);
        for (minutes, left) in [(600, &[1, 2][..]), (659, &[1, 2]), (660, &[2])] {
            accounts.expire(NOW + SignedDuration::from_mins(minutes));
            assert_eq!(totals(&accounts), left);
        }
    }

    #[test]
    fn churn_pushes_out_only_the_oldest_of_the_ended() {
        let (mut accounts, numbers) = (Accounts::default(), 0..MAX_ENDED as u64 + 2);
        let all = numbers.clone().flat_map(|it| samples([(holder(it).counters()[0], it)])).collect();
        accounts.record(all, numbers.map(holder), NOW);
        accounts.forget(&accounts.counters().skip(1).collect_vec());
        accounts.trim();
        assert_eq!((&totals(&accounts)[..2], accounts.iter().len()), (&[0, 2][..], MAX_ENDED + 1));
    }
}
