//! `mooring-agent run`: starts the agent's tasks, and reconciles whenever something has changed.

use std::{
    future::pending,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::{FutureExt, StreamExt};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::Notify,
};

use crate::{
    agent::Agent, datapath::routing::Listener, desired, host::Netlink, settings::Settings, state_dir, status,
};

/// How soon after another program's change to nftables an audit starts, so that a burst costs one reading.
const AUDIT_AFTER_CHANGE: Duration = Duration::from_millis(100);
const EVENTS_AT_ONCE: usize = 1024;

pub(crate) async fn run(settings: Settings) -> Result<()> {
    let _lock = state_dir::lock()?;
    let mut terminated = signal(SignalKind::terminate())?;
    let mut interrupted = signal(SignalKind::interrupt())?;
    let client = mooring_daemon::api_client().await?;
    let relist = Arc::new(Notify::new());
    let (mut watches, detector) = desired::watch(&client, &settings.node_name, relist.clone());
    tokio::spawn(status::keep_lease(client.clone(), settings.node_name.clone(), watches.clone()));
    let mut events = Netlink::changes()?.ready_chunks(EVENTS_AT_ONCE);
    let listener = Listener::open()?;
    let mut agent = Agent::start(&client, settings, detector).await?;
    let monitor = agent.reconciler.dataplane.kernel.monitor.clone();
    loop {
        // One reconcile answers all the changes so far.
        while let Some(Some(batch)) = events.next().now_or_never() {
            batch.iter().for_each(|event| agent.reconciler.notice(event, Instant::now()));
        }
        let watched = watches.borrow_and_update().clone();
        agent.reconcile(&watched).await;
        loop {
            let probes_due = agent.reconciler.dad.next_due();
            let reconcile_due =
                agent.reconciler.host_due.into_iter().chain(agent.store.fencing.next_deadline()).min();
            let yields_to_filters = agent.reconciler.yields_to_filters();
            tokio::select! {
                _ = terminated.recv() => return Ok(()),
                _ = interrupted.recv() => return Ok(()),
                changed = watches.changed() => break changed.context("the watches have stopped")?,
                Ok(()) = agent.fetched.changed() => break,
                Ok(()) = agent.losses.changed() => break,
                Ok(()) = agent.traced.changed() => break,
                () = until(reconcile_due) => break,
                () = agent.reconciler.next_audit() => break,
                batch = events.next() => for event in batch.context("the netlink socket has closed")? {
                    agent.reconciler.notice(&event, Instant::now());
                },
                () = monitor.tables.notified() => agent.reconciler.dataplane.audit.start_within(AUDIT_AFTER_CHANGE),
                () = monitor.filters.notified(), if yields_to_filters => {
                    agent.reconciler.dataplane.audit.start_within(AUDIT_AFTER_CHANGE);
                }
                () = until(agent.announcer.next_due()) => agent.announcer.send_due(),
                heard = listener.next() => agent.hear(&heard, watched.listings, &relist),
                () = until(probes_due) => {
                    // An answer that came during a long reconcile must be read before its check ends.
                    while let Some(heard) = listener.next().now_or_never() {
                        agent.hear(&heard, watched.listings, &relist);
                    }
                    if agent.reconciler.dad.conclude(Instant::now()) {
                        break;
                    }
                    agent.reconciler.send_probes(|proxy, host| agent.announcer.probe(proxy, host));
                }
            }
        }
    }
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => pending().await,
    }
}
