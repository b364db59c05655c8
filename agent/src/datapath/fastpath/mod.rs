//! The eBPF layer: loading the programs, and their pinned maps and links.

mod bursts;
pub(crate) mod entries;
mod flow_table;
mod guests;
mod hooks;
mod maps;
mod object;
mod route_hints;
mod sweep;
mod trace;
mod v1;

use std::path::Path;

use anyhow::{Context, Result};
pub(crate) use bursts::{BurstCounter, BurstMaps};
pub(crate) use entries::Entry;
pub(crate) use flow_table::FlowTable;
pub(crate) use guests::Guests;
pub(crate) use hooks::{Hook, Loaded};
pub(crate) use maps::PinnedMaps;
use mooring_ebpf::Table;
pub(crate) use object::{Object, remove_all_but};
use sweep::Sweeper;
use tokio::task::JoinSet;
pub(crate) use trace::TraceRings;

/// `cargo xtask build` makes this file.
static BUILT_IN: &[u8] = aya::include_bytes_aligned!("../../../../target/mooring-ebpf.o");

/// This agent's fast path or its programs for routed addresses, loaded over the maps that earlier ones left.
pub(crate) struct Programs {
    pub(crate) loaded: Loaded,
    pub(crate) maps: PinnedMaps,
    pub(crate) sweeper: Sweeper,
    _route_hints: JoinSet<()>,
}

impl Programs {
    /// Without a `file`, loads the built-in programs.
    pub(crate) fn load(object: Object, file: Option<&Path>, max_flows: u32) -> Result<Self> {
        let had_pins = object.is_pinned();
        // Pins without programs would look like a datapath that is in use.
        Self::load_over_pins(object, file, max_flows).inspect_err(|_| {
            if object == Object::Routed && !had_pins {
                _ = std::fs::remove_dir_all(object.directory());
            }
        })
    }

    fn load_over_pins(object: Object, file: Option<&Path>, max_flows: u32) -> Result<Self> {
        let (mut loader, follows_v1) = (object.loader()?, object == Object::FastPath && v1::is_pinned());
        if follows_v1 {
            v1::share_maps().context("cannot take over the earlier agent's maps")?;
        }
        for (table, size) in Table::sizes(max_flows) {
            loader.map_max_entries(table.into(), size);
        }
        let ebpf = match file {
            Some(file) => {
                loader.load_file(file).with_context(|| format!("cannot load {}", file.display()))?
            }
            None => loader.load(BUILT_IN).context("cannot load the eBPF programs")?,
        };
        let mut programs = Self {
            loaded: Loaded::verify(object, ebpf)?,
            maps: PinnedMaps::open(object)?,
            sweeper: Sweeper::start(object)?,
            _route_hints: route_hints::start(object)?,
        };
        let table = FlowTable::open(object)?;
        table.arrays.set_up(rand::random());
        // An earlier agent may have been killed between a change of the ranges and of their hints.
        programs.maps.hint_at_hairpin_cidrs(&table)?;
        if follows_v1 {
            v1::take_over(&mut programs).context("cannot take over the earlier agent's flows")?;
        }
        Ok(programs)
    }
}

pub(crate) fn is_pinned() -> bool {
    Object::FastPath.is_pinned() || v1::is_pinned()
}
