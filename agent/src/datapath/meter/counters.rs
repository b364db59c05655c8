//! The kernel's counters, each named by whose traffic it counts.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::Result;
use itertools::Itertools;
use mooring_api::inspect::{Counters, Paths, Traffic};
use mooring_ebpf::Tag;
use serde::{Deserialize, Serialize};

use crate::datapath::{
    fastpath::{BurstMaps, Entry, Object, PinnedMaps},
    netfilter::{Socket, counts},
};

/// One layer's counter for one holder of an address. The layers create and delete theirs at different times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Counter {
    /// This and the next have the address, and the mark of the holder's tag.
    Netfilter(IpAddr, u32),
    Bursts(IpAddr, u32),
    /// Of the fast path, or of the programs for routed addresses. It has the holder's tag.
    Programs(u64),
}

impl Counter {
    pub(super) fn of_entry(entry: &Entry) -> Option<Self> {
        match *entry {
            Entry::Counters(tag) => Some(Self::Programs(tag.0)),
            Entry::Segments { address, holder, .. } => Some(Self::Bursts(address.into(), holder)),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Counts {
    /// In the order of [`Self::WAYS`].
    pub(crate) traffic: [Traffic; 4],
    /// Packets, by reason.
    pub(crate) drops: BTreeMap<String, u64>,
}

impl Counts {
    /// Directions and scopes.
    pub(crate) const WAYS: [[&str; 2]; 4] =
        [["in", "external"], ["in", "internal"], ["out", "external"], ["out", "internal"]];
}

impl From<Counters> for Counts {
    fn from(Counters { inbound, outbound, drops }: Counters) -> Self {
        let external = |paths: Paths| paths.shortcut + paths.stack;
        Self { traffic: [external(inbound), inbound.internal, external(outbound), outbound.internal], drops }
    }
}

pub(super) type Samples = BTreeMap<Counter, Counts>;

/// Every counter that the kernel has, even one at zero.
pub(super) fn read_all(socket: &Socket) -> Result<Samples> {
    let maps = Maps::open()?;
    let mut counters = Vec::new();
    for programs in &maps.programs {
        counters.extend(programs.counted()?.into_iter().map(|tag| Counter::Programs(tag.0)));
    }
    if let Some(bursts) = &maps.bursts {
        counters.extend(bursts.read()?.iter().filter_map(Counter::of_entry));
    }
    let in_netfilter = counts::of_all(socket)?.into_iter();
    let in_netfilter = in_netfilter.map(|(address, mark, it)| (Counter::Netfilter(address, mark), it.into()));
    Ok(counters.into_iter().map(|counter| (counter, maps.read(counter))).chain(in_netfilter).collect())
}

/// Takes no longer on a full node. nftables gives an address's counts whatever the mark.
pub(super) fn read(socket: &Socket, counters: &[Counter]) -> Result<Samples> {
    let maps = Maps::open()?;
    let read = |&counter: &Counter| match counter {
        Counter::Netfilter(address, _) => Ok((counter, counts::of_address(socket, address)?.into())),
        Counter::Bursts(..) | Counter::Programs(_) => Ok((counter, maps.read(counter))),
    };
    counters.iter().map(read).collect()
}

/// The eBPF maps that the node has.
struct Maps {
    programs: Vec<PinnedMaps>,
    bursts: Option<BurstMaps>,
}

impl Maps {
    fn open() -> Result<Self> {
        Ok(Self {
            programs: Object::pinned_with_flows().map(PinnedMaps::open).try_collect()?,
            bursts: BurstMaps::are_pinned().then(BurstMaps::open).transpose()?,
        })
    }

    fn read(&self, counter: Counter) -> Counts {
        let mut counters = Counters::default();
        match (counter, &self.bursts) {
            (Counter::Programs(tag), _) => {
                self.programs.iter().for_each(|maps| maps.add_counts(Tag(tag), &mut counters));
            }
            (Counter::Bursts(address, _), Some(bursts)) => bursts.add_counts(address.into(), &mut counters),
            (Counter::Bursts(..), None) | (Counter::Netfilter(..), _) => {}
        }
        counters.into()
    }
}
