//! Chooses which of a workload's addresses its new outbound flows leave from.

use itertools::Itertools;
use mooring_api::{
    Family,
    attachment::Egress,
    limits::EGRESS_RULES_PER_WORKLOAD,
    nat::{Entry, Workload, WorkloadKind},
};

use super::service_config::was_auto;
use crate::index::{NatMap, Row};

/// Marks the primary of each family, and ranks the egress rules. `by_age` has the oldest entry first.
pub(super) fn choose(workload: &Workload, by_age: &mut [(Entry, Egress)], maps: &[&Row<NatMap>]) {
    for family in Family::ALL {
        rank_egress_rules(
            by_age.iter_mut().map(|(entry, _)| entry).filter(|it| Family::of(it.address) == family),
        );
        // A suspended address comes first whatever its tenant says, as the primary has no fallback.
        let willing = by_age.iter_mut().filter(|(entry, egress)| {
            Family::of(entry.address) == family
                && entry.delivery.is_translated()
                && (entry.suspended || *egress != Egress::Never)
        });
        let mut willing = willing
            .sorted_by_key(|(entry, egress)| (!entry.suspended, *egress != Egress::Primary))
            .collect_vec();
        // An address that arrives, or whose egress is edited, takes its place by rank. But if the first
        // by rank has been served as a secondary all along, the running workload keeps the primary it has.
        let was = |(entry, egress): &(Entry, Egress), primary: bool| {
            *egress == Egress::Auto
                && !entry.suspended
                && present(maps, entry).is_some_and(|old| !old.suspended)
                && maps
                    .iter()
                    .filter_map(|map| map.entry(entry.address))
                    .all(|old| old.egress == primary && was_auto(old))
        };
        let is_settled = willing.first().is_some_and(|first| was(first, false));
        let incumbent = willing.iter().position(|it| is_settled && was(it, true));
        if let Some((entry, _)) = willing.get_mut(incumbent.unwrap_or(0)) {
            entry.egress = workload.kind != WorkloadKind::Service;
        }
    }
}

/// What the workload's NATMaps hold now for the entry's address and Service.
pub(super) fn present<'a>(maps: &[&'a Row<NatMap>], entry: &Entry) -> Option<&'a Entry> {
    maps.iter().filter_map(|map| map.entry(entry.address)).find(|old| old.service == entry.service)
}

/// The oldest come first, and an entry whose rules do not all fit has none.
fn rank_egress_rules<'a>(by_age: impl Iterator<Item = &'a mut Entry>) {
    let mut taken = 0;
    for entry in by_age.filter(|entry| !entry.egress_for.is_empty()) {
        let count = entry.egress_rules().len();
        if taken + count <= EGRESS_RULES_PER_WORKLOAD {
            entry.egress_rank = Some(taken as u8);
            taken += count;
        } else {
            entry.egress_for.clear();
        }
    }
}
