//! The sets of eBPF programs, and where their maps and links are pinned.

use std::{
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use aya::{
    EbpfLoader,
    maps::{Map, MapData, MapError},
};
use mooring_ebpf::{BURSTS_LAYOUT, LAYOUT, Program, ROUTED_LAYOUT, Table};
use nix::sys::statfs;
use strum::VariantArray;

use crate::plan::Binding;

const BPFFS: &str = "/sys/fs/bpf";
pub(super) const PINS: &str = "/sys/fs/bpf/mooring";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Object {
    FastPath,
    /// Beside either datapath. It leaves to the fast path what that counts itself.
    Bursts,
    /// Beside either datapath, from the node's first routed address on. Its maps are like the fast path's.
    Routed,
}

impl Object {
    pub(super) fn programs(self) -> [Program; 3] {
        match self {
            Self::FastPath => [Program::UplinkIngress, Program::BackendIngress, Program::BackendEgress],
            Self::Bursts => [Program::BurstArrives, Program::BurstDelivered, Program::BurstLeaves],
            Self::Routed => [Program::RoutedUplink, Program::RoutedStack, Program::RoutedGuest],
        }
    }

    pub(super) fn tables(self) -> &'static [Table] {
        match self {
            Self::FastPath | Self::Routed => Table::VARIANTS,
            Self::Bursts => &[Table::Segments, Table::Inside],
        }
    }

    pub(super) fn directory(self) -> PathBuf {
        Path::new(PINS).join(match self {
            Self::FastPath => LAYOUT,
            Self::Bursts => BURSTS_LAYOUT,
            Self::Routed => ROUTED_LAYOUT,
        })
    }

    /// The one whose maps hold a binding, if the node is on eBPF or the address is routed.
    pub(crate) fn of(binding: &Binding) -> Self {
        if binding.is_routed() { Self::Routed } else { Self::FastPath }
    }

    pub(crate) fn is_pinned(self) -> bool {
        self.map_pin(Table::Bindings).exists()
    }

    /// Those with a flow table that the node has now.
    pub(crate) fn pinned_with_flows() -> impl Iterator<Item = Self> {
        [Self::FastPath, Self::Routed].into_iter().filter(|object| object.is_pinned())
    }

    pub(super) fn maps_directory(self) -> PathBuf {
        self.directory().join("maps")
    }

    pub(super) fn links_directory(self) -> PathBuf {
        self.directory().join("links")
    }

    pub(super) fn map_pin(self, table: Table) -> PathBuf {
        self.maps_directory().join(<&str>::from(table))
    }

    pub(super) fn make_directories(self) -> Result<()> {
        [self.maps_directory(), self.links_directory()]
            .iter()
            .try_for_each(fs::create_dir_all)
            .with_context(|| format!("cannot create {PINS}"))
    }

    /// One that loads over the maps that earlier agents left.
    pub(super) fn loader(self) -> Result<EbpfLoader<'static>> {
        let is_mounted =
            statfs::statfs(BPFFS).is_ok_and(|found| found.filesystem_type() == statfs::BPF_FS_MAGIC);
        ensure!(is_mounted, "{BPFFS} is not a bpffs; mount one there for the eBPF programs");
        self.make_directories()?;
        let mut loader = EbpfLoader::new();
        // The programs read no kernel type, so they need no relocation.
        loader.btf(None).default_map_pin_directory(self.maps_directory());
        Ok(loader)
    }

    /// Opens a pinned map, and checks that it has this layout.
    pub(super) fn open<M: TryFrom<Map, Error = MapError>>(self, table: Table) -> Result<M> {
        let pin = self.map_pin(table);
        let map = MapData::from_pin(&pin).and_then(Map::from_map_data).and_then(M::try_from);
        map.with_context(|| format!("cannot open {}", pin.display()))
    }
}

/// Unpins everything else, which detaches the programs and frees the maps.
pub(crate) fn remove_all_but(kept: &[Object]) -> Result<()> {
    let remove = || -> io::Result<()> {
        if kept.is_empty() {
            return fs::remove_dir_all(PINS);
        }
        for entry in fs::read_dir(PINS)? {
            Some(entry?.path())
                .filter(|path| kept.iter().all(|it| *path != it.directory()))
                .map_or(Ok(()), fs::remove_dir_all)?;
        }
        Ok(())
    };
    match remove() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove pins from {PINS}")),
    }
}
