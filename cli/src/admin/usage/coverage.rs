//! Which nodes Prometheus missed on which days. Their traffic of those days may be in no bill.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};

use crate::time::utc;

/// Any agent that is scraped at all has a sample within this time.
pub(super) const LONGEST_INTERVAL: SignedDuration = SignedDuration::from_mins(10);
const NODES_NAMED: usize = 5;

pub(super) struct Coverage {
    /// When each of today's nodes first reported.
    joined: BTreeMap<String, Timestamp>,
    /// The end of the first window that missed each.
    missed: BTreeMap<String, Timestamp>,
}

impl Coverage {
    pub(super) fn new(joined: BTreeMap<String, Timestamp>) -> Self {
        Self { joined, missed: BTreeMap::new() }
    }

    pub(super) fn add_window(&mut self, end: Timestamp, scraped: &BTreeSet<String>) {
        for (node, &joined) in &self.joined {
            if end.duration_since(joined) > LONGEST_INTERVAL && !scraped.contains(node) {
                self.missed.entry(node.clone()).or_insert(end);
            }
        }
    }

    pub(super) fn warning(&self) -> Option<String> {
        let first = self.missed.values().min()?;
        let more = if self.missed.len() > NODES_NAMED { " and others" } else { "" };
        Some(format!(
            "Prometheus has no sample of {}{more} for part of the period, first in the day up to {}, so the \
             figures may be too low; check its targets and its retention",
            self.missed.keys().take(NODES_NAMED).join(", "),
            utc(*first)
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_missed_only_on_days_after_it_has_joined() {
        let day = |number: i64| Timestamp::UNIX_EPOCH + SignedDuration::from_hours(24 * number);
        let mut coverage = Coverage::new([("old".into(), day(0)), ("new".into(), day(2))].into());
        let only_old = ["old".into()].into();
        coverage.add_window(day(1), &only_old);
        coverage.add_window(day(2), &only_old);
        assert_eq!(coverage.warning(), None);
        coverage.add_window(day(3), &only_old);
        coverage.add_window(day(4), &BTreeSet::new());
        assert!(
            coverage
                .warning()
                .unwrap()
                .contains("of new, old for part of the period, first in the day up to 1970-01-04")
        );
    }
}
