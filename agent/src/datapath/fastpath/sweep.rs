//! Removes dead flows. The programs already ignore them, but they count against their workload's share.

use std::{
    sync::mpsc::{self, RecvTimeoutError, SyncSender},
    time::Duration,
};

use ahash::AHashSet;
use anyhow::Result;
use aya::maps::{HashMap, MapData};
use mooring_ebpf::{Address, Binding, Flow, Seconds, Table, Tag, protocol};
use tracing::warn;

use super::{
    Object,
    flow_table::{FlowTable, now},
};

const SWEEP_EVERY: Duration = Duration::from_secs(60);
/// How long a backend may go on retransmitting on a connection whose address was detached. With
/// no entry, those segments would leave from the address that remains.
const RETRANSMITS_FOR: u32 = 16 * 60;

/// A thread of its own, since a full table takes a while.
pub(crate) struct Sweeper(SyncSender<()>);

impl Sweeper {
    pub(super) fn start(object: Object) -> Result<Self> {
        let bindings = object.open(Table::Bindings)?;
        let (wake, woken) = mpsc::sync_channel(1);
        std::thread::spawn(move || {
            while woken.recv_timeout(SWEEP_EVERY) != Err(RecvTimeoutError::Disconnected) {
                if let Err(error) = sweep(object, &bindings) {
                    warn!("cannot sweep the flow table: {error:#}");
                }
            }
        });
        Ok(Self(wake))
    }

    pub(crate) fn sweep_soon(&self) {
        // A full channel means that a sweep is already due.
        let _ = self.0.try_send(());
    }
}

fn sweep(object: Object, bindings: &HashMap<MapData, Address, Binding>) -> Result<()> {
    let (arrays, now) = (FlowTable::open(object)?.arrays, now()?);
    let mut owners = AHashSet::from([Tag::FOREIGN]);
    for mut it in arrays.walk(now, |header| !header.is_busy() || header.expires_in(now).is_none()) {
        let Some(expires_in) = it.header.expires_in(now) else {
            it.remove(&arrays);
            continue;
        };
        let Flow { owner, public, .. } = it.flow;
        if owners.contains(&owner) || bindings.get(&public, 0).is_ok_and(|held| held.tag == owner) {
            owners.insert(owner);
        } else if it.key.protocol != protocol::TCP {
            it.remove(&arrays);
        } else if expires_in > RETRANSMITS_FOR {
            it.update(&arrays, it.header.progress(), Seconds(now.0 + RETRANSMITS_FOR));
        }
    }
    Ok(())
}
