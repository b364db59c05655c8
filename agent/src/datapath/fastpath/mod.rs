//! The fast path layer: loading the programs, and their pinned maps and links.

pub(crate) mod entries;
mod flow_table;
mod hooks;
mod maps;
mod route_hints;
mod sweep;
mod v1;

use std::{
    collections::BTreeSet,
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use aya::{Ebpf, EbpfLoader};
pub(crate) use entries::Entry;
pub(crate) use flow_table::FlowTable;
pub(crate) use hooks::Hook;
pub(crate) use maps::PinnedMaps;
use mooring_ebpf::{LAYOUT, Program, Table};
use nix::sys::statfs;
use strum::VariantArray;
use sweep::Sweeper;
use tokio::task::JoinSet;

const BPFFS: &str = "/sys/fs/bpf";
const PINS: &str = "/sys/fs/bpf/mooring";

/// `cargo xtask build` makes this file.
static BUILT_IN: &[u8] = aya::include_bytes_aligned!("../../../../target/mooring-ebpf.o");

/// This agent's programs, loaded over the maps that earlier ones left.
pub(crate) struct Programs {
    object: Ebpf,
    pub(crate) maps: PinnedMaps,
    pub(crate) sweeper: Sweeper,
    _route_hints: JoinSet<()>,
    detached_at: Option<Instant>,
}

impl Programs {
    /// Without a `file`, loads the built-in programs.
    pub(crate) fn load(file: Option<&Path>, max_flows: u32) -> Result<Self> {
        let is_mounted =
            statfs::statfs(BPFFS).is_ok_and(|found| found.filesystem_type() == statfs::BPF_FS_MAGIC);
        ensure!(is_mounted, "{BPFFS} is not a bpffs; mount one there for the eBPF datapath");
        make_directories()?;
        if v1::is_pinned() {
            v1::share_maps().context("cannot take over the earlier agent's maps")?;
        }
        let mut loader = EbpfLoader::new();
        // The programs read no kernel type, so they need no relocation.
        loader.btf(None).default_map_pin_directory(maps_directory());
        for (table, size) in Table::sizes(max_flows) {
            loader.map_max_entries(table.into(), size);
        }
        let object = match file {
            Some(file) => {
                loader.load_file(file).with_context(|| format!("cannot load {}", file.display()))?
            }
            None => loader.load(BUILT_IN).context("cannot load the eBPF programs")?,
        };
        let mut programs = Self {
            object,
            maps: PinnedMaps::open()?,
            sweeper: Sweeper::start()?,
            _route_hints: route_hints::start()?,
            detached_at: None,
        };
        for &program in Program::VARIANTS {
            programs.program(program)?.load().with_context(|| format!("the kernel refused {program:?}"))?;
        }
        let table = FlowTable::open()?;
        table.arrays.set_up(rand::random());
        // An earlier agent may have been killed between a change of the ranges and of their hints.
        programs.maps.hint_at_hairpin_cidrs(&table)?;
        if v1::is_pinned() {
            v1::take_over(&mut programs).context("cannot take over the earlier agent's flows")?;
        }
        Ok(programs)
    }

    /// Pins again whatever map has lost its pin, takes over the pinned links, and returns those that work.
    pub(crate) fn adopt_pins(&mut self) -> Result<BTreeSet<Hook>> {
        make_directories()?;
        for &table in Table::VARIANTS.iter().filter(|&&table| !map_pin(table).exists()) {
            self.object.map(table.into()).context("the eBPF object lacks a map")?.pin(map_pin(table))?;
        }
        self.adopt_hooks()
    }
}

pub(crate) fn is_pinned() -> bool {
    map_pin(Table::Bindings).exists() || v1::is_pinned()
}

/// Unpins everything, which detaches the programs and frees the maps.
pub(crate) fn remove() -> Result<()> {
    match fs::remove_dir_all(PINS) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {PINS}")),
    }
}

fn make_directories() -> Result<()> {
    [maps_directory(), links_directory()]
        .iter()
        .try_for_each(fs::create_dir_all)
        .with_context(|| format!("cannot create {PINS}"))
}

fn maps_directory() -> PathBuf {
    Path::new(PINS).join(LAYOUT).join("maps")
}

fn links_directory() -> PathBuf {
    Path::new(PINS).join(LAYOUT).join("links")
}

fn map_pin(table: Table) -> PathBuf {
    maps_directory().join(<&str>::from(table))
}
