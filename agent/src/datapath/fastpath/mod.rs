//! The eBPF layer: loading the programs, and their pinned maps and links.

mod bursts;
pub(crate) mod entries;
mod flow_table;
mod hooks;
mod maps;
mod object;
mod route_hints;
mod sweep;
mod v1;

use std::path::Path;

use anyhow::{Context, Result};
pub(crate) use bursts::{BurstCounter, BurstMaps};
pub(crate) use entries::Entry;
pub(crate) use flow_table::FlowTable;
pub(crate) use hooks::{Hook, Loaded};
pub(crate) use maps::PinnedMaps;
use mooring_ebpf::Table;
pub(crate) use object::{Object, remove_all_but};
use sweep::Sweeper;
use tokio::task::JoinSet;

/// `cargo xtask build` makes this file.
static BUILT_IN: &[u8] = aya::include_bytes_aligned!("../../../../target/mooring-ebpf.o");

/// This agent's fast path, loaded over the maps that earlier ones left.
pub(crate) struct Programs {
    pub(crate) loaded: Loaded,
    pub(crate) maps: PinnedMaps,
    pub(crate) sweeper: Sweeper,
    _route_hints: JoinSet<()>,
}

impl Programs {
    /// Without a `file`, loads the built-in programs.
    pub(crate) fn load(file: Option<&Path>, max_flows: u32) -> Result<Self> {
        let mut loader = Object::FastPath.loader()?;
        if v1::is_pinned() {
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
            loaded: Loaded::verify(Object::FastPath, ebpf)?,
            maps: PinnedMaps::open()?,
            sweeper: Sweeper::start()?,
            _route_hints: route_hints::start()?,
        };
        let table = FlowTable::open()?;
        table.arrays.set_up(rand::random());
        // An earlier agent may have been killed between a change of the ranges and of their hints.
        programs.maps.hint_at_hairpin_cidrs(&table)?;
        if v1::is_pinned() {
            v1::take_over(&mut programs).context("cannot take over the earlier agent's flows")?;
        }
        Ok(programs)
    }
}

pub(crate) fn is_pinned() -> bool {
    Object::FastPath.map_pin(Table::Bindings).exists() || v1::is_pinned()
}
