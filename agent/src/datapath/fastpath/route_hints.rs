//! Tells the programs which peers share a route, so that they need not look one up for every flow.
//!
//! Peers share one if nothing but a default route leads to them, and no routing rule or multipath route
//! tells their packets apart. The programs believe that only while this task keeps saying so. Without an
//! agent they look up each flow's route, and so never go by an old table.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use mooring_ebpf::{Hints, MappedGlobals, Seconds};
use tokio::{
    task::JoinSet,
    time::{Instant, interval, sleep},
};
use tracing::warn;

use super::{Object, entries::address_prefix, flow_table::now};
use crate::host::{Netlink, Selector};

const RENEW_EVERY: Duration = Duration::from_secs(1);
const LEASE: u32 = 3;
/// A new reading waits this many times as long as the last one took, since a router may have a million routes.
const REST: u32 = 100;

/// The hints are kept up until the result is dropped.
pub(super) fn start(object: Object) -> Result<JoinSet<()>> {
    let (globals, mut task) = (MappedGlobals::open(&object.maps_directory())?, JoinSet::new());
    task.spawn(async move {
        loop {
            let started = Instant::now();
            let took = keep_up(&globals).await.unwrap_or_else(|error| {
                warn!("cannot follow the routes: {error:#}");
                started.elapsed().min(RENEW_EVERY)
            });
            globals.hints.routes_shared_until.set(Seconds(0));
            sleep(RENEW_EVERY.max(took * REST)).await;
        }
    });
    Ok(task)
}

/// Reads the routes, and vouches for them until they need reading again. Gives the time that the reading took.
async fn keep_up(globals: &MappedGlobals) -> Result<Duration> {
    let hints = &globals.hints;
    let (mut changes, started) = (Netlink::selector_changes()?, Instant::now());
    hints.routes_shared_until.set(Seconds(0));
    hints.routed_apart.iter().for_each(|hint| hint.set(0));
    let mut is_shareable = true;
    Netlink::open()?.selectors(|found| is_shareable &= note(hints, found)).await?;
    let (took, mut renewal) = (started.elapsed(), interval(RENEW_EVERY));
    loop {
        tokio::select! {
            // A change must be noted before the next renewal.
            biased;
            change = changes.next() => match change.context("the netlink socket has closed")? {
                (Selector::Destination(range), is_added) if !is_added || note(hints, Selector::Destination(range)) => {}
                _ => return Ok(took),
            },
            _ = renewal.tick(), if is_shareable => hints.routes_shared_until.set(Seconds(now()?.0 + LEASE)),
        }
    }
}

/// False if no hint can express it.
fn note(hints: &Hints, selector: Selector) -> bool {
    let Selector::Destination(range) = selector else { return false };
    let (bits, address) = address_prefix(&range);
    Hints::blocks(address, bits).for_each(|block| hints.routed_apart[block].set(1));
    true
}
