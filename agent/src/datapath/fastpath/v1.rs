//! Takes over from the layout `v1`, which kept its flows in two LRU tables. Its other maps carry on as they are.
//!
//! Its directory goes last, so an agent that is killed halfway leaves the next one the same work.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use aya::maps::{HashMap, Map, MapData};
use bytemuck::{Pod, Zeroable};
use mooring_ebpf::{Address, Flow, FlowKey, Port, Ports, Progress, Seconds, Table, Tag};
use strum::VariantArray;
use tracing::info;

use super::{Entry, FlowTable, Object::FastPath, Programs, flow_table::now, object::PINS};
use crate::datapath::delta::Changes;

/// The established flows come first, in case the new table is smaller.
const FLOW_TABLES: [&str; 2] = ["CONFIRMED", "TRANSIENT"];

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct OldFlow {
    owner: Tag,
    public: Address,
    expires: Seconds,
    peer_port: Port,
    progress: u16,
}

// SAFETY: it is `bytemuck::Pod`, which promises all that `aya::Pod` asks.
unsafe impl aya::Pod for OldFlow {}

fn directory() -> PathBuf {
    Path::new(PINS).join("v1")
}

fn old_pin(name: &str) -> PathBuf {
    directory().join("maps").join(name)
}

pub(super) fn is_pinned() -> bool {
    old_pin(Table::Bindings.into()).exists()
}

/// Pins the maps that carry on under the new layout too, so that the new programs are loaded over them.
pub(super) fn share_maps() -> Result<()> {
    let inode = |pin: PathBuf| fs::metadata(pin).ok().map(|found| found.ino());
    // After a rollback, the older agent has made maps of its own, and ours are stale.
    if inode(FastPath.map_pin(Table::Bindings)) != inode(old_pin(Table::Bindings.into())) {
        fs::remove_dir_all(FastPath.directory())?;
        FastPath.make_directories()?;
    }
    let kept = Table::VARIANTS.iter().filter(|&&table| old_pin(table.into()).exists());
    Ok(kept.copied().try_for_each(|table| pin_again(&old_pin(table.into()), &FastPath.map_pin(table)))?)
}

fn pin_again(old: &Path, new: &Path) -> io::Result<()> {
    if new.exists() { Ok(()) } else { fs::hard_link(old, new) }
}

/// Gives the new programs all that they need, and then puts them in the old ones' place.
pub(super) fn take_over(programs: &mut Programs) -> Result<()> {
    // Only these two lack anything. Writing a binding's counters again would zero them.
    let entries =
        programs.maps.read()?.into_iter().filter(|it| matches!(it, Entry::Binding(..) | Entry::Backend(..)));
    let add = entries.flat_map(Entry::with_share_and_hint).collect();
    programs.maps.apply(&Changes { add, ..Changes::default() })?;
    let table = FlowTable::open(FastPath)?;
    let mut flows = copy_flows(&table)?;
    for link in fs::read_dir(directory().join("links")).into_iter().flatten() {
        let link = link?;
        pin_again(&link.path(), &FastPath.links_directory().join(link.file_name()))?;
    }
    programs.loaded.adopt_pins()?;
    // Those that opened meanwhile.
    flows += copy_flows(&table)?;
    info!(flows, "took over from the layout v1");
    Ok(fs::remove_dir_all(directory())?)
}

/// Copies the live flows that the new table lacks, and says how many.
fn copy_flows(table: &FlowTable) -> Result<usize> {
    let (now, mut copied) = (now()?, 0);
    for pin in FLOW_TABLES.map(old_pin).iter().filter(|pin| pin.exists()) {
        let map = MapData::from_pin(pin).with_context(|| format!("cannot open {}", pin.display()))?;
        // A walk starts over when its place is evicted, so under a flood it needs a bound.
        let size = map.info()?.max_entries() as usize;
        let old = HashMap::<_, FlowKey, OldFlow>::try_from(Map::from_map_data(map)?)?;
        for (key, flow) in old.iter().take(size).flatten() {
            if key.alias == 0 && flow.expires > now && table.find(key.workload, key, now).is_none() {
                let record =
                    Flow::new(flow.owner, flow.public, Ports { peer: flow.peer_port, ..key.ports() });
                table.put(key.workload, key, record, Progress(flow.progress as u8), flow.expires, now);
                copied += 1;
            }
        }
    }
    Ok(copied)
}
