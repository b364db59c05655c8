//! The programs that count the segments of offloaded bursts, for the addresses that nftables counts.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use aya::maps::{HashMap, LpmTrie, MapData, lpm_trie::Key};
use bytemuck::Zeroable;
use itertools::Itertools;
use mooring_api::inspect;
use mooring_ebpf::{Address, Segments, Table};

use super::{Entry, Loaded, Object, maps::traffic};
use crate::datapath::delta::Changes;

/// `cargo xtask build` makes this file.
static BUILT_IN: &[u8] = aya::include_bytes_aligned!("../../../../target/mooring-bursts.o");

pub(crate) struct BurstCounter {
    pub(crate) loaded: Loaded,
    pub(crate) maps: BurstMaps,
}

impl BurstCounter {
    pub(crate) fn load() -> Result<Self> {
        let ebpf = Object::Bursts.loader()?.load(BUILT_IN).context("cannot load the eBPF programs")?;
        Ok(Self { loaded: Loaded::verify(Object::Bursts, ebpf)?, maps: BurstMaps::open()? })
    }
}

pub(crate) struct BurstMaps {
    segments: HashMap<MapData, Address, Segments>,
    hairpin: LpmTrie<MapData, Address, u8>,
}

impl BurstMaps {
    pub(crate) fn are_pinned() -> bool {
        Object::Bursts.tables().iter().all(|&table| Object::Bursts.map_pin(table).exists())
    }

    pub(crate) fn open() -> Result<Self> {
        Ok(Self {
            segments: Object::Bursts.open(Table::Segments)?,
            hairpin: Object::Bursts.open(Table::Inside)?,
        })
    }

    pub(crate) fn read(&self) -> Result<BTreeSet<Entry>> {
        let segments = self.segments.iter().map_ok(|(address, Segments { holder, has_fast_path, .. })| {
            Entry::Segments { address, holder, has_fast_path: has_fast_path != 0 }
        });
        let hairpin = self.hairpin.keys().map_ok(|key| Entry::Hairpin(key.data(), key.prefix_len()));
        Ok(segments.chain(hairpin).try_collect()?)
    }

    pub(crate) fn apply(&mut self, changes: &Changes<Entry>) -> Result<()> {
        for &entry in &changes.remove {
            match entry {
                Entry::Segments { address, .. } => self.segments.remove(&address)?,
                Entry::Hairpin(address, bits) => self.hairpin.remove(&Key::new(bits, address))?,
                _ => bail!("the burst counter has no map for {entry:?}"),
            }
        }
        for &entry in &changes.add {
            match entry {
                Entry::Segments { address, holder, has_fast_path } => {
                    let zeroes =
                        Segments { holder, has_fast_path: has_fast_path.into(), ..Segments::zeroed() };
                    self.segments.insert(address, zeroes, 0)?
                }
                Entry::Hairpin(address, bits) => self.hairpin.insert(&Key::new(bits, address), 0, 0)?,
                _ => bail!("the burst counter has no map for {entry:?}"),
            }
        }
        Ok(())
    }

    pub(crate) fn add_counts(&self, address: Address, total: &mut inspect::Counters) {
        if let Ok(Segments { inbound, outbound, .. }) = self.segments.get(&address, 0) {
            for (paths, missed) in [(&mut total.inbound, inbound), (&mut total.outbound, outbound)] {
                paths.stack += traffic(missed.external);
                paths.internal += traffic(missed.internal);
            }
        }
    }
}
