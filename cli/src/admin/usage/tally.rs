//! From the agents' series to a bill. Each series rises from zero, so its bytes in a period are the
//! difference of two values. PromQL's `increase` would extrapolate, and miss a series' first sample.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use mooring_api::routed::Allocation;
use serde::{Deserialize, Serialize};

/// How much time one query reads, so that none outlasts Prometheus's limits.
pub(super) const WINDOW: SignedDuration = SignedDuration::from_hours(24);
/// Leaves out a scraper's own labels, which differ for each of an agent's pods and each replica of Prometheus.
pub(super) const LABELS: &str = "namespace, address, workload, direction, node, since";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub(super) struct Series {
    namespace: String,
    address: Allocation,
    workload: String,
    direction: Direction,
    node: String,
    /// An agent of Mooring 0.1.0 gives none, and may reset a series.
    since: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Direction {
    In,
    Out,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(super) enum Grouping {
    Address,
    Tenant,
}

#[derive(Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Row {
    pub(super) namespace: String,
    /// Absent in a tenant's total.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) address: Option<Allocation>,
    pub(super) workloads: BTreeSet<String>,
    pub(super) bytes_in: u64,
    pub(super) bytes_out: u64,
}

/// The ends and lengths of the windows that make up a period, in order.
pub(super) fn windows(start: Timestamp, end: Timestamp) -> impl Iterator<Item = (Timestamp, SignedDuration)> {
    let starts = start.series(jiff::Span::new().seconds(WINDOW.as_secs())).take_while(move |&it| it < end);
    starts.map(move |start| {
        let length = end.duration_since(start).min(WINDOW);
        (start + length, length)
    })
}

pub(super) struct Tally {
    start: Timestamp,
    /// Whether Prometheus has anything of the agents from the window before `start`.
    remembers_start: bool,
    /// Each series' value at `start`.
    baselines: BTreeMap<Series, u64>,
    highest: BTreeMap<Series, u64>,
    /// The nodes of the series that cannot be counted.
    outdated: BTreeSet<String>,
    /// Whether some series counts only from its first sample.
    has_gaps: bool,
}

impl Tally {
    /// `baselines` are the highest values in the window before `start`.
    pub(super) fn new(start: Timestamp, remembers_start: bool, baselines: Vec<(Series, u64)>) -> Self {
        Self {
            start,
            remembers_start,
            baselines: baselines.into_iter().collect(),
            highest: BTreeMap::new(),
            outdated: BTreeSet::new(),
            has_gaps: false,
        }
    }

    /// Takes the highest values of the next window.
    pub(super) fn add_highest(&mut self, samples: Vec<(Series, u64)>) {
        for (series, value) in samples {
            let Some(since) = series.since else {
                self.outdated.insert(series.node);
                continue;
            };
            // No earlier period can have had any of such a series.
            if since >= self.start || (self.remembers_start && self.start.duration_since(since) < WINDOW) {
                self.baselines.entry(series.clone()).or_insert(0);
            }
            let highest = self.highest.entry(series).or_default();
            *highest = value.max(*highest);
        }
    }

    /// Whether some series is older than the period, and Prometheus has lost its value at the start.
    pub(super) fn needs_lowest(&self) -> bool {
        self.highest.keys().any(|series| !self.baselines.contains_key(series))
    }

    /// Takes the lowest values of the same window. What came before them may have been billed already.
    pub(super) fn add_lowest(&mut self, samples: Vec<(Series, u64)>) {
        self.has_gaps = true;
        for (series, value) in samples.into_iter().filter(|(series, _)| self.highest.contains_key(series)) {
            self.baselines.entry(series).or_insert(value);
        }
    }

    /// Sorted by tenant and address. An idle address has no row.
    pub(super) fn rows(&self, grouping: Grouping) -> Vec<Row> {
        let mut rows = BTreeMap::new();
        for (series @ Series { namespace, .. }, highest) in &self.highest {
            let bytes = self.baselines.get(series).map_or(0, |&baseline| highest.saturating_sub(baseline));
            if bytes == 0 {
                continue;
            }
            let address = (grouping == Grouping::Address).then_some(series.address);
            let new = || Row { namespace: namespace.clone(), address, ..Row::default() };
            let row = rows.entry((namespace, address)).or_insert_with(new);
            row.workloads.insert(series.workload.clone());
            let sum = if series.direction == Direction::In { &mut row.bytes_in } else { &mut row.bytes_out };
            *sum = sum.saturating_add(bytes);
        }
        rows.into_values().collect()
    }

    /// Why the rows may be too low.
    pub(super) fn warnings(&self) -> Vec<String> {
        let gaps = self.has_gaps.then(|| {
            "Prometheus has nothing from the day before --since for some addresses, so they count from their first \
             sample; check its retention"
                .into()
        });
        let outdated = self.outdated.first().map(|node| {
            format!(
                "what agents of Mooring 0.1.0 counted, as on {node}, is left out; estimate it with \
                 increase(mooring_address_bytes_total{{since=\"\"}}[…])"
            )
        });
        gaps.into_iter().chain(outdated).collect()
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    fn at(hours: i64) -> Timestamp {
        Timestamp::UNIX_EPOCH + SignedDuration::from_hours(hours)
    }

    /// Of the address with this last byte, opened this many hours after the start.
    fn series(host: u8, since: i64) -> Series {
        Series {
            namespace: "shop".into(),
            address: std::net::IpAddr::from([203, 0, 113, host]).into(),
            workload: "web".into(),
            direction: Direction::Out,
            node: "node-1".into(),
            since: Some(at(since)),
        }
    }

    fn sent(tally: &Tally, grouping: Grouping) -> Vec<u64> {
        tally.rows(grouping).iter().map(|row| row.bytes_out).collect()
    }

    #[test]
    fn a_series_counts_from_its_value_at_the_start_or_from_zero() {
        let mut tally = Tally::new(at(0), true, vec![(series(9, -99), 100), (series(11, -99), 5)]);
        tally.add_highest(vec![(series(9, -99), 130), (series(10, -1), 7), (series(11, -99), 5)]);
        tally.add_highest(vec![(series(9, -99), 150), (series(9, 30), 1000)]);
        assert!(!tally.needs_lowest() && tally.warnings().is_empty());
        assert_eq!(sent(&tally, Grouping::Address), [1050, 7]);
        assert_eq!(sent(&tally, Grouping::Tenant), [1057]);
    }

    #[test]
    fn what_came_before_a_lost_start_is_not_billed_again() {
        for (remembers_start, since) in [(true, -25), (false, -1)] {
            let mut tally = Tally::new(at(0), remembers_start, Vec::new());
            tally.add_highest(vec![(series(1, since), 9030), (series(2, 1), 20)]);
            assert!(tally.needs_lowest());
            tally.add_lowest(vec![(series(1, since), 9000), (series(2, 1), 15)]);
            assert_eq!((sent(&tally, Grouping::Address), tally.warnings().len()), (vec![30, 20], 1));
        }
    }

    #[test]
    fn an_older_agents_series_is_left_out_with_a_warning() {
        let mut tally = Tally::new(at(0), true, Vec::new());
        tally.add_highest(vec![(Series { since: None, ..series(1, 0) }, 9000), (series(1, 2), 20)]);
        assert_eq!(sent(&tally, Grouping::Address), [20]);
        assert!(tally.warnings()[0].contains("node-1"));
    }

    #[test]
    fn windows_cover_the_period_and_no_more() {
        let hours = |end| windows(at(0), at(end)).map(|(end, length)| (end, length.as_hours())).collect_vec();
        assert_eq!(hours(49), [(at(24), 24), (at(48), 24), (at(49), 1)]);
        assert_eq!(hours(24), [(at(24), 24)]);
    }
}
