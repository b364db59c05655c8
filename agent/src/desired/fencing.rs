//! Fencing. If another host announces one of our addresses and the API does not answer soon after,
//! this node is the one that is cut off, and it stops answering for that address.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use mooring_api::nat::{Announce, Entry};

use super::Desired;

/// How long the API has to answer, once another host is heard, before the address is fenced.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(crate) struct Fencing(BTreeMap<IpAddr, Conflict>);

struct Conflict {
    /// `None` once the address is fenced.
    fence_at: Option<Instant>,
    /// How many times the NATMaps had been listed when it was heard.
    listings: u64,
}

impl Fencing {
    pub(crate) fn hear(&mut self, address: IpAddr, listings: u64, now: Instant) {
        self.0.entry(address).or_insert(Conflict { fence_at: Some(now + GRACE), listings });
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.0.values().filter_map(|conflict| conflict.fence_at).min()
    }

    /// A fresh listing settles every doubt. A contested address is never fenced: another host is expected to announce it.
    pub(super) fn apply(&mut self, desired: &mut Arc<Desired>, listings: u64, now: Instant) {
        self.0.retain(|_, conflict| conflict.listings == listings);
        for conflict in self.0.values_mut() {
            conflict.fence_at.take_if(|at| *at <= now);
        }
        let is_fenced = |entry: &Entry| {
            !entry.contested && self.0.get(&entry.address).is_some_and(|conflict| conflict.fence_at.is_none())
        };
        if self.0.is_empty() {
            return;
        }
        for map in
            Arc::make_mut(desired).maps.values_mut().filter(|map| map.spec.addresses.iter().any(is_fenced))
        {
            for entry in Arc::make_mut(map).spec.addresses.iter_mut().filter(|entry| is_fenced(entry)) {
                entry.announce = Announce::None;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::desired::fixtures::{entry, ip, map};

    fn desired() -> Desired {
        let entries =
            [entry("203.0.113.1"), entry("203.0.113.2"), Entry { contested: true, ..entry("203.0.113.3") }];
        Desired { maps: [("a".into(), map("a", "10.244.0.5", entries).into())].into(), ..Desired::default() }
    }

    #[test]
    fn an_address_is_fenced_only_while_the_api_stays_silent() {
        let (mut fencing, now) = (Fencing::default(), Instant::now());
        fencing.hear(ip("203.0.113.1"), 1, now);
        fencing.hear(ip("203.0.113.3"), 1, now);
        let mut announced = |listings, at| {
            let mut desired = Arc::new(desired());
            fencing.apply(&mut desired, listings, at);
            desired.maps["a"]
                .spec
                .addresses
                .iter()
                .map(|entry| entry.announce == Announce::L2)
                .collect::<Vec<_>>()
        };
        assert_eq!(announced(1, now), [true, true, true]);
        assert_eq!(announced(1, now + GRACE), [false, true, true]);
        assert_eq!(announced(2, now + GRACE), [true, true, true]);
    }
}
