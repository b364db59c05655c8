//! Turns what the index shows of each address into the records of `kubectl mooring history`.
//!
//! It is no stage: its objects are never watched or cached, and no attach waits for them.
//! `shell/history.rs` reads a slice, has a [`Recorder`] update it, and writes it back.

mod eviction;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, net::IpAddr};

use jiff::{SignedDuration, Timestamp};
use mooring_api::history::{
    Cursor, Gap, Holder, IPAddressHistory, IPAddressHistorySlice, IPAddressHistorySliceSpec,
    IPAddressHistorySpec, Moment, Record,
};

use crate::index::Sighting;

/// All that holds one address after a change.
pub(crate) struct Observation {
    pub address: IpAddr,
    pub time: Timestamp,
    pub holders: Vec<Holder>,
}

/// What one slice has yet to be told.
#[derive(Default)]
struct Backlog {
    /// All that held its addresses at the start.
    found: Option<Vec<Sighting>>,
    /// Each with its sequence number.
    observations: Vec<(u64, Observation)>,
}

/// One unbroken run of observations, from a leader's start or relist to its end.
pub(crate) struct Recorder {
    started: Timestamp,
    retention_days: u16,
    /// The time up to which earlier runs recorded.
    checkpoint: Option<Timestamp>,
    sequence: u64,
    backlogs: BTreeMap<String, Backlog>,
}

impl Recorder {
    /// `stored` names the slices that exist, whose holders may have gone meanwhile.
    pub(crate) fn new(
        started: Timestamp,
        retention_days: u16,
        checkpoint: Option<Timestamp>,
        found: Vec<Sighting>,
        stored: Vec<String>,
    ) -> Self {
        let empty = || Backlog { found: Some(Vec::new()), observations: Vec::new() };
        let mut backlogs: BTreeMap<_, _> = stored.into_iter().map(|name| (name, empty())).collect();
        for sighting in found {
            let name = IPAddressHistorySlice::name_for(sighting.holder.address.first());
            backlogs.entry(name).or_insert_with(empty).found.get_or_insert_default().push(sighting);
        }
        Self { started, retention_days, checkpoint, sequence: 0, backlogs }
    }

    pub(crate) fn observe(&mut self, observation: Observation) {
        self.sequence += 1;
        let backlog = self.backlogs.entry(IPAddressHistorySlice::name_for(observation.address)).or_default();
        backlog.observations.push((self.sequence, observation));
    }

    /// Makes a slice due though nothing has happened to it, so that its old records expire.
    pub(crate) fn revisit(&mut self, slice: String) {
        self.backlogs.entry(slice).or_default();
    }

    pub(crate) fn due(&self) -> Vec<String> {
        self.backlogs.keys().cloned().collect()
    }

    /// How many observations wait to be written.
    pub(crate) fn waiting(&self) -> usize {
        self.backlogs.values().map(|backlog| backlog.observations.len()).sum()
    }

    /// The slice as it should be. Its backlog stays until [`Self::written`], and applying it twice changes nothing.
    pub(crate) fn update(
        &self,
        name: &str,
        stored: &IPAddressHistorySliceSpec,
        now: Timestamp,
    ) -> IPAddressHistorySliceSpec {
        let mut slice = stored.clone();
        let Some(backlog) = self.backlogs.get(name) else { return slice };
        let done = stored.cursor.filter(|cursor| cursor.started == self.started).map(|it| it.sequence);
        if let Some(found) = backlog.found.as_ref().filter(|_| done.is_none()) {
            let between = |earliest: Option<Timestamp>| Moment {
                earliest: earliest.map(|time| time.min(self.started)),
                latest: self.started,
            };
            let present = found.iter().map(|it| (&it.holder, between(self.checkpoint.max(it.not_before))));
            reconcile(&mut slice.records, |_| true, present.collect(), between(self.checkpoint));
        }
        for (_, Observation { address, time, holders }) in
            backlog.observations.iter().filter(|(sequence, _)| Some(*sequence) > done)
        {
            let present = holders.iter().map(|holder| (holder, Moment::from(*time))).collect();
            reconcile(&mut slice.records, |it| it.address.first() == *address, present, (*time).into());
        }
        let horizon = self.horizon(now);
        slice.records.retain(|record| record.until.is_none_or(|until| horizon <= until.latest));
        slice.dropped.retain(|summary| horizon <= summary.until);
        eviction::make_room(&mut slice);
        if slice != *stored {
            let sequence = backlog.observations.last().map(|&(sequence, _)| sequence).max(done);
            slice.cursor = Some(Cursor { started: self.started, sequence: sequence.unwrap_or(0) });
        }
        slice
    }

    pub(crate) fn written(&mut self, slice: &str) {
        self.backlogs.remove(slice);
    }

    /// Says that the slices have all that was observed before `now`.
    pub(crate) fn cover(
        &self,
        stored: Option<&IPAddressHistorySpec>,
        now: Timestamp,
    ) -> IPAddressHistorySpec {
        let since = stored.map_or(self.started, |stored| stored.since).max(self.horizon(now));
        let mut gaps = stored.map(|stored| stored.gaps.clone()).unwrap_or_default();
        gaps.extend(stored.and_then(|&IPAddressHistorySpec { until: from, .. }| {
            // A controller that was frozen or cut off has seen its changes late.
            let was_stalled = now.duration_since(from.max(self.started)) > IPAddressHistory::STALE_AFTER;
            let until = if was_stalled { now } else { self.started };
            (from < until).then_some(Gap { from, until })
        }));
        gaps.retain(|gap| since <= gap.until);
        // To forget a gap would vouch for it, so the two nearest become one.
        while gaps.len() > IPAddressHistory::MAX_GAPS {
            let distance = |&at: &usize| gaps[at].from.duration_since(gaps[at - 1].until);
            let at = (1..gaps.len()).min_by_key(distance).unwrap_or(1);
            gaps[at - 1].until = gaps.remove(at).until;
        }
        IPAddressHistorySpec { retention_days: self.retention_days, since, until: now, gaps }
    }

    /// What ended before this has expired.
    fn horizon(&self, now: Timestamp) -> Timestamp {
        let retention = SignedDuration::from_hours(24 * i64::from(self.retention_days));
        now.checked_sub(retention).unwrap_or(Timestamp::MIN)
    }
}

/// Ends each open record in scope whose holder is not present, and begins one for each new holder.
fn reconcile(
    records: &mut Vec<Record>,
    is_in_scope: impl Fn(&Holder) -> bool,
    mut present: BTreeMap<&Holder, Moment>,
    end: Moment,
) {
    for record in records.iter_mut().filter(|it| it.until.is_none() && is_in_scope(&it.holder)) {
        if present.remove(&record.holder).is_none() {
            // It may have begun after the checkpoint, or by another replica's clock.
            let begun = record.from.latest;
            record.until =
                Some(Moment { earliest: end.earliest.max(Some(begun)), latest: end.latest.max(begun) });
        }
    }
    records.extend(present.into_iter().map(|(holder, from)| Record {
        holder: holder.clone(),
        from,
        until: None,
    }));
}
