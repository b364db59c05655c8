//! All the I/O: watches in; requests, events and records out.

mod admin_server;
mod election;
mod events;
mod history;
mod object;
mod request;
mod rollback;
mod watch;

use std::{
    hash::{BuildHasher, RandomState},
    io::Write,
    net::IpAddr,
    pin::pin,
    time::Duration,
};

use admin_server::Telemetry;
use anyhow::Context;
use election::{LeaderElection, Leadership};
use futures::{StreamExt, stream::FuturesUnordered};
use history::History;
use jiff::Timestamp;
use kube::Client;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{Notify, mpsc, watch as latest},
    time::sleep,
};

use crate::{
    decision::Event,
    engine::{Engine, Job, RESYNC_PAUSE},
    settings::Settings,
};

const JOBS_AT_ONCE: usize = 32;
/// How many decisions are made between two looks at the watches. Under a backlog, each reply waits for them.
const DECISIONS_AT_ONCE: usize = 4;
const QUEUED_EVENTS: usize = 4096;

/// Runs until a signal, or until another replica leads. Stopping between any two requests is
/// safe, so nothing is drained.
pub(crate) async fn run(settings: Settings, pod_name: String, address: Option<IpAddr>) -> anyhow::Result<()> {
    let client = mooring_daemon::api_client().await?;
    let mut terminate = signal(SignalKind::terminate())?;
    let telemetry = Telemetry::start(address, &client)?;
    let election = LeaderElection::new(client.clone(), pod_name);
    let (elected, leadership) = latest::channel(Leadership::Unknown);
    let campaign = tokio::spawn(election.clone().run(elected));
    let outcome = tokio::select! {
        outcome = serve(client, settings, leadership, &election.went_back, telemetry) => outcome,
        _ = terminate.recv() => Ok(()),
        _ = tokio::signal::ctrl_c() => Ok(()),
    };
    campaign.abort();
    election.resign().await;
    outcome
}

/// A standby keeps its index current, and decides nothing.
async fn serve(
    client: Client,
    settings: Settings,
    mut leadership: latest::Receiver<Leadership>,
    went_back: &Notify,
    mut telemetry: Telemetry,
) -> anyhow::Result<()> {
    let mut present = *leadership.wait_for(|it| *it != Leadership::Unknown).await?;
    tracing::info!("{}", if present == Leadership::Standby { "standing by" } else { "leading" });
    let mut changes = watch::all(&client, &settings);
    let (events, unpublished) = mpsc::channel(QUEUED_EVENTS);
    tokio::spawn(events::publish(client.clone(), unpublished));

    let mut engine = Engine::new(settings.clone(), RandomState::new().hash_one(()));
    let send = |job: Job| async { (request::send(&client, job.request()).await, job) };
    let mut jobs = FuturesUnordered::new();
    let mut reminder = tokio::time::interval(Duration::from_secs(10));
    reminder.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    reminder.reset();
    let mut resync = pin!(sleep(RESYNC_PAUSE));
    let mut rollbacks = rollback::watch(&client, went_back).boxed_local();
    let mut history = settings
        .history_days
        .map(|days| History::new(&client, days, leadership.clone(), telemetry.history.clone()));
    loop {
        telemetry.health.beat(engine.awaited().is_empty());
        let may_write = present.may_write();
        for _ in 0..DECISIONS_AT_ONCE {
            if may_write && jobs.len() < JOBS_AT_ONCE && engine.is_busy(Timestamp::now()) {
                let _timer = telemetry.decisions.start_timer();
                jobs.extend(engine.next(Timestamp::now()).map(send));
            }
        }
        if let Some(history) = &mut history {
            history.follow(&engine, present != Leadership::Standby);
        }
        if present != Leadership::Standby {
            telemetry.count_events(&engine.events);
            publish(&mut engine, &events)?;
        }

        let now = Timestamp::now();
        let has_room = may_write && jobs.len() < JOBS_AT_ONCE;
        let pause = engine.deadline().map(|time| time.duration_since(now).try_into().unwrap_or_default());
        let mut starts_over = false;
        tokio::select! {
            Some(()) = rollbacks.next() => {
                tracing::warn!("etcd has gone back to an older state; listing every kind again");
                if settings.placement {
                    rollback::record(&client).await;
                }
                starts_over = true;
            }
            Some((kind, change)) = changes.recv() => {
                let was_waiting = !engine.awaited().is_empty();
                engine.observe(kind, change, Timestamp::now());
                if was_waiting && engine.awaited().is_empty() {
                    let next = if present == Leadership::Standby { "waiting to lead" } else { "starting work" };
                    tracing::info!("every kind is listed; {next}");
                }
            }
            Some((reply, job)) = jobs.next(), if may_write => {
                telemetry.count_reply(&reply);
                jobs.extend(engine.answer(job, reply, Timestamp::now()).map(send));
            }
            changed = leadership.changed() => {
                changed.context("the leader election has stopped")?;
                match (std::mem::replace(&mut present, *leadership.borrow_and_update()), present) {
                    (_, Leadership::Deposed) => anyhow::bail!("another replica leads now"),
                    (Leadership::Standby, Leadership::Leader { .. }) => {
                        tracing::info!("leading, once every kind is listed again");
                        // A standby may have missed a restore of etcd.
                        starts_over = true;
                    }
                    // The leader lives, so it has told of these. Later ones are kept in case it dies first.
                    (_, Leadership::Standby) => (engine.records, engine.events) = Default::default(),
                    _ => {}
                }
            }
            Some(scrape) = telemetry.scrapes.recv() => telemetry.answer(scrape, &engine, may_write),
            () = tokio::task::yield_now(), if has_room && engine.is_busy(now) => {}
            () = sleep(pause.unwrap_or_default()), if has_room && pause.is_some() => {}
            () = &mut resync, if has_room => resync.set(sleep(engine.resync(Timestamp::now()))),
            // It also keeps an idle loop beating.
            _ = reminder.tick() => if !engine.awaited().is_empty() {
                let kinds: Vec<_> = engine.awaited().iter().map(|kind| kind.resource().plural).collect();
                tracing::warn!(?kinds, "nothing is done until these can be listed; check their CRDs and our RBAC");
            }
        }
        if starts_over {
            jobs.clear();
            engine.start_over();
            changes = watch::all(&client, &settings);
        }
    }
}

fn publish(engine: &mut Engine, events: &mpsc::Sender<Event>) -> anyhow::Result<()> {
    for record in engine.records.drain(..) {
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&record)?)?;
    }
    for event in engine.events.drain(..) {
        tracing::info!(kind = ?event.kind, object = %event.key, reason = %event.reason, detail = ?event.message);
        if events.try_send(event).is_err() {
            tracing::warn!("that event is only in this log, as too many wait for the API server");
        }
    }
    Ok(())
}
