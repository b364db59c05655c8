//! Keeps a slice within its bounds, at the cost of whoever has filled it.

use std::cmp::Reverse;

use itertools::Itertools;
use mooring_api::{
    Family,
    history::{Dropped, IPAddressHistorySlice, IPAddressHistorySliceSpec, Record},
};

/// Drops the briefest records of the namespace that has most, so that churn costs a tenant first
/// its own churn. Each leaves its mark in a summary.
pub(super) fn make_room(slice: &mut IPAddressHistorySliceSpec) {
    let ended = slice.records.iter().enumerate().filter_map(|(at, record)| {
        Some((record.until?.latest.duration_since(record.from.latest), at, &record.holder.namespace))
    });
    let excess = ended.clone().count().saturating_sub(IPAddressHistorySlice::MAX_ENDED_RECORDS);
    if excess == 0 {
        return;
    }
    // A record's rank is how many of its namespace would be left, were it the next to go.
    let by_namespace = ended.into_group_map_by(|&(.., namespace)| namespace).into_values();
    let ranked = by_namespace.flat_map(|records| records.into_iter().sorted().rev().enumerate());
    let doomed = ranked.k_smallest_by_key(excess, |&(rank, record)| (Reverse(rank), record));
    for at in doomed.map(|(_, (_, at, _))| at).sorted().rev().collect_vec() {
        let record = slice.records.remove(at);
        note(&mut slice.dropped, record);
    }
}

fn note(summaries: &mut Vec<Dropped>, Record { holder, from, until }: Record) {
    let new = Dropped {
        namespace: Some(holder.namespace),
        first_address: holder.address.first(),
        last_address: holder.address.net().broadcast(),
        from: from.earliest,
        until: until.unwrap_or(from).latest,
        count: 1,
    };
    let is_alike = |old: &&mut Dropped| {
        old.namespace == new.namespace && Family::of(old.first_address) == Family::of(new.first_address)
    };
    match summaries.iter_mut().find(is_alike) {
        Some(old) => absorb(old, new),
        None => summaries.push(new),
    }
    if summaries.len() > IPAddressHistorySlice::MAX_SUMMARIES {
        let second = summaries.remove(1);
        absorb(&mut summaries[0], second);
    }
}

fn absorb(summary: &mut Dropped, other: Dropped) {
    summary.namespace.take_if(|own| Some(&*own) != other.namespace.as_ref());
    summary.first_address = summary.first_address.min(other.first_address);
    summary.last_address = summary.last_address.max(other.last_address);
    summary.from = summary.from.min(other.from);
    summary.until = summary.until.max(other.until);
    summary.count = summary.count.saturating_add(other.count);
}
