//! Rates, from the counters that successive requests have read.

use std::{
    collections::HashMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use mooring_api::inspect::{Counters, Mapping};

use crate::admin::top::Rates;

/// Two tabs may ask at nearly the same time, and so short a span would give noise.
const SHORTEST: Duration = Duration::from_secs(1);
/// An average over a longer time is not live.
const LONGEST: Duration = Duration::from_secs(60);

struct Sample {
    at: Instant,
    counters: Counters,
    rates: Option<Rates>,
}

/// The last sample of each address on each node.
#[derive(Default)]
pub(super) struct Meter(HashMap<(String, IpAddr), Sample>);

impl Meter {
    /// An address has no rates at its first reading.
    pub(super) fn measure(&mut self, node: &str, kernel: &[Mapping], now: Instant) -> HashMap<IpAddr, Rates> {
        self.0.retain(|_, sample| now - sample.at < LONGEST);
        let measure = |Mapping { address, counters, .. }: &Mapping| {
            let sample = |rates| Sample { at: now, counters: counters.clone(), rates };
            let last = self.0.entry((node.into(), *address)).or_insert_with(|| sample(None));
            if now - last.at >= SHORTEST {
                *last = sample(Some(Rates::between(&last.counters, counters, now - last.at)));
            }
            Some((*address, last.rates?))
        };
        kernel.iter().filter_map(measure).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::admin::fixtures::mapping;

    #[test]
    fn a_rate_needs_two_readings_of_one_node_that_are_neither_too_close_nor_too_far_apart() {
        let mut meter = Meter::default();
        let start = Instant::now();
        let mut read = |node, milliseconds, bytes| {
            let mut actual = mapping();
            actual.counters.inbound.stack.bytes = bytes;
            let rates = meter.measure(node, &[actual], start + Duration::from_millis(milliseconds));
            json!(rates.values().next())["bytesIn"].as_u64()
        };
        assert_eq!(read("a", 0, 100), None);
        assert_eq!(read("a", 2000, 700), Some(300));
        assert_eq!(read("a", 2010, 900), Some(300));
        assert_eq!(read("b", 4000, 5000), None);
        assert_eq!(read("a", 4000, 900), Some(100));
        assert_eq!(read("a", 70_000, 1000), None);
    }
}
