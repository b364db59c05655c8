//! Writes the address history, beside the engine's work and one request at a time.

use std::{fmt::Debug, time::Duration};

use anyhow::Result;
use itertools::Itertools;
use jiff::Timestamp;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams, Preconditions},
};
use mooring_api::history::{IPAddressHistory, IPAddressHistorySlice, IPAddressHistorySliceSpec};
use prometheus::{IntCounter, IntGauge, Registry};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    election::Leadership,
    request::{TIMEOUT, post},
};
use crate::{
    engine::Engine,
    history::{Observation, Recorder},
    index::Sighting,
};

/// Lets an attach finish before its records are written, and makes one write of them.
const DELAY: Duration = Duration::from_millis(400);
const ERROR_PAUSE: Duration = Duration::from_secs(2);
const EXPIRE_EVERY: Duration = Duration::from_hours(1);
/// How many observations may wait in the channel, and about as many again in the recorder.
const QUEUED: usize = 16_384;

#[derive(Clone)]
pub(super) struct Metrics {
    recorded_until: IntGauge,
    dropped: IntCounter,
}

impl Metrics {
    pub(super) fn new() -> prometheus::Result<Self> {
        let help = "The time up to which the address history is written, or 0 if it is off.";
        let recorded_until = IntGauge::new("mooring_history_recorded_timestamp_seconds", help)?;
        let help = "Records of the address history that were dropped for want of room.";
        Ok(Self { recorded_until, dropped: IntCounter::new("mooring_history_dropped_records_total", help)? })
    }

    pub(super) fn register(&self, registry: &Registry) -> prometheus::Result<()> {
        registry.register(Box::new(self.recorded_until.clone()))?;
        registry.register(Box::new(self.dropped.clone()))
    }
}

/// The main loop's end of the history.
pub(super) struct History {
    writer: Writer,
    /// The task ends when its set is dropped.
    running: Option<(mpsc::Sender<Observation>, JoinSet<()>)>,
}

impl History {
    pub(super) fn new(
        client: &Client,
        retention_days: u16,
        leadership: watch::Receiver<Leadership>,
        metrics: Metrics,
    ) -> Self {
        let (history, slices) = (Api::all(client.clone()), Api::all(client.clone()));
        Self { writer: Writer { history, slices, retention_days, leadership, metrics }, running: None }
    }

    /// Takes note of the addresses in the engine's records. Call it after each change, before those are drained.
    pub(super) fn follow(&mut self, engine: &Engine, is_leader: bool) {
        if !is_leader || !engine.awaited().is_empty() {
            self.running = None;
            return;
        }
        if let Some((observations, _)) = &self.running {
            let mut changed = engine.records.iter().filter_map(|record| record.changed_holder()).dedup();
            let observe = |address| Observation { address, time: now(), holders: engine.holders_of(address) };
            if changed.all(|address| observations.try_send(observe(address)).is_ok()) {
                return;
            }
            tracing::warn!("too many changes wait for the address history, which will have a gap");
        }
        let (sender, receiver) = mpsc::channel(QUEUED);
        let mut task = JoinSet::new();
        task.spawn(self.writer.clone().run(now(), engine.sightings(), receiver));
        self.running = Some((sender, task));
    }
}

/// In whole milliseconds, which take less room.
fn now() -> Timestamp {
    let now = Timestamp::now();
    Timestamp::from_millisecond(now.as_millisecond()).unwrap_or(now)
}

#[derive(Clone)]
struct Writer {
    history: Api<IPAddressHistory>,
    slices: Api<IPAddressHistorySlice>,
    retention_days: u16,
    leadership: watch::Receiver<Leadership>,
    metrics: Metrics,
}

impl Writer {
    async fn run(self, started: Timestamp, found: Vec<Sighting>, mut incoming: mpsc::Receiver<Observation>) {
        // So that a history which is never written shows as behind.
        if self.metrics.recorded_until.get() == 0 {
            self.metrics.recorded_until.set(started.as_second());
        }
        let (checkpoint, stored) = loop {
            let read = async {
                let history = self.history.get_opt(IPAddressHistory::NAME).await?;
                Ok((history.map(|it| it.spec.until), self.stored_slices().await?))
            };
            match self.attempt(IPAddressHistory::NAME, read).await {
                Some(read) => break read,
                None => sleep(ERROR_PAUSE).await,
            }
        };
        let mut recorder = Recorder::new(started, self.retention_days, checkpoint, found, stored);
        let mut renewal = Instant::now();
        let mut expiry = renewal + EXPIRE_EVERY;
        loop {
            if expiry <= Instant::now()
                && let Some(stored) = self.attempt("the slices", self.stored_slices()).await
            {
                stored.into_iter().for_each(|name| recorder.revisit(name));
                expiry = Instant::now() + EXPIRE_EVERY;
            }
            let observed_until = now();
            let room = QUEUED.saturating_sub(recorder.waiting());
            std::iter::from_fn(|| incoming.try_recv().ok()).take(room).for_each(|it| recorder.observe(it));
            let has_all = recorder.waiting() < QUEUED;
            for name in recorder.due() {
                if self.attempt(&name, self.write_slice(&recorder, &name)).await.is_some() {
                    recorder.written(&name);
                }
            }
            if !recorder.due().is_empty() {
                sleep(ERROR_PAUSE).await;
                continue;
            }
            if has_all && renewal <= Instant::now() {
                let renewed =
                    self.attempt(IPAddressHistory::NAME, self.renew(&recorder, observed_until)).await;
                let pause = renewed.map_or(ERROR_PAUSE, |()| IPAddressHistory::RENEW_EVERY.unsigned_abs());
                renewal = Instant::now() + pause;
            }
            if let Ok(Some(observation)) = timeout_at(renewal, incoming.recv()).await {
                recorder.observe(observation);
                sleep(DELAY).await;
            }
        }
    }

    /// Waits until this replica may write, and logs a failure.
    async fn attempt<T>(&self, object: &str, requests: impl Future<Output = Result<T>>) -> Option<T> {
        self.leadership.clone().wait_for(|it| it.may_write()).await.ok()?;
        let outcome = timeout(TIMEOUT, requests).await.map_err(anyhow::Error::from).flatten();
        let warn = |error| tracing::warn!(object, %error, "the address history is behind; trying again");
        outcome.map_err(warn).ok()
    }

    async fn stored_slices(&self) -> Result<Vec<String>> {
        Ok(self
            .slices
            .list_metadata(&ListParams::default())
            .await?
            .iter()
            .map(ResourceExt::name_any)
            .collect())
    }

    async fn write_slice(&self, recorder: &Recorder, name: &str) -> Result<()> {
        let stored = self.slices.get_opt(name).await?;
        let IPAddressHistorySlice { metadata, spec: old } =
            stored.unwrap_or_else(|| IPAddressHistorySlice::new(name, Default::default()));
        let new = recorder.update(name, &old, now());
        if new == old {
            return Ok(());
        }
        if new.records.is_empty() && new.dropped.is_empty() {
            let seen = Preconditions { uid: metadata.uid, resource_version: metadata.resource_version };
            self.slices.delete(name, &DeleteParams::default().preconditions(seen)).await?;
            return Ok(());
        }
        let dropped =
            |slice: &IPAddressHistorySliceSpec| slice.dropped.iter().map(|it| it.count).sum::<u64>();
        let newly_dropped = dropped(&new).saturating_sub(dropped(&old));
        save(&self.slices, &IPAddressHistorySlice { metadata, spec: new }).await?;
        self.metrics.dropped.inc_by(newly_dropped);
        Ok(())
    }

    async fn renew(&self, recorder: &Recorder, until: Timestamp) -> Result<()> {
        let stored = self.history.get_opt(IPAddressHistory::NAME).await?;
        let spec = recorder.cover(stored.as_ref().map(|it| &it.spec), until);
        let mut history = IPAddressHistory::new(IPAddressHistory::NAME, spec);
        if let Some(stored) = stored {
            history.metadata = stored.metadata;
        }
        save(&self.history, &history).await?;
        self.metrics.recorded_until.set(until.as_second());
        Ok(())
    }
}

/// Creates the object, or replaces the version that it was read at.
async fn save<K>(api: &Api<K>, object: &K) -> kube::Result<K>
where
    K: Resource + Clone + Debug + Serialize + DeserializeOwned,
{
    match object.resource_version() {
        Some(_) => api.replace(&object.name_any(), &post(), object).await,
        None => api.create(&post(), object).await,
    }
}
