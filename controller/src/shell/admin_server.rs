//! The controller's metrics and probes. Metrics name every tenant's addresses, so only the admin server has them.

use std::net::IpAddr;

use anyhow::{Context, Result};
use kube::Client;
use mooring_daemon::{AdminServer, Health, Page, Refusal};
use prometheus::{
    Histogram, IntCounterVec, Registry, histogram_opts, opts, register_int_gauge_with_registry,
};
use tokio::sync::{mpsc, oneshot};

use super::history;
use crate::{
    decision::Event,
    engine::{Engine, Reply},
};

const PORT: u16 = 9733;
const PROBE_PORT: u16 = 9734;

/// A client that waits for metrics. Only the main loop can read the index.
pub(super) type Scrape = oneshot::Sender<Result<Registry>>;

pub(super) struct Telemetry {
    pub(super) health: Health,
    pub(super) scrapes: mpsc::Receiver<Scrape>,
    requests: IntCounterVec,
    events: IntCounterVec,
    pub(super) decisions: Histogram,
    pub(super) history: history::Metrics,
}

impl Telemetry {
    pub(super) fn start(address: Option<IpAddr>, client: &Client) -> Result<Self> {
        let health = Health::default();
        let (asker, scrapes) = mpsc::channel(1);
        if let Some(Err(error)) = address.map(|address| listen(address, client, &health, asker)) {
            tracing::error!("{error:#}");
        }
        let help = "Requests to the API server, by what came of them.";
        let requests = IntCounterVec::new(opts!("mooring_controller_requests_total", help), &["outcome"])?;
        for outcome in ["done", "conflict", "refused", "failed"] {
            requests.with_label_values(&[outcome]).reset();
        }
        let help = "Kubernetes events emitted, by reason.";
        let events = IntCounterVec::new(opts!("mooring_controller_events_total", help), &["reason"])?;
        let help = "The time that one decision takes, without its requests.";
        let buckets = vec![1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0];
        let options = histogram_opts!("mooring_controller_reconcile_duration_seconds", help, buckets);
        let decisions = Histogram::with_opts(options)?;
        Ok(Self { health, scrapes, requests, events, decisions, history: history::Metrics::new()? })
    }

    pub(super) fn count_reply(&self, reply: &Reply) {
        self.requests.with_label_values(&[reply.outcome()]).inc();
    }

    pub(super) fn count_events(&self, events: &[Event]) {
        events.iter().for_each(|event| self.events.with_label_values(&[event.reason.to_string()]).inc());
    }

    /// Only the replica at work describes the cluster, so that sums count each object once.
    pub(super) fn answer(&self, scrape: Scrape, engine: &Engine, is_leader: bool) {
        let gather = || {
            let registry = Registry::new();
            let is_at_work = is_leader && engine.awaited().is_empty();
            registry.register(Box::new(self.requests.clone()))?;
            registry.register(Box::new(self.events.clone()))?;
            registry.register(Box::new(self.decisions.clone()))?;
            let help = "1 on the replica that leads and has listed every kind.";
            register_int_gauge_with_registry!("mooring_controller_leader", help, registry)?
                .set(is_at_work.into());
            if is_at_work {
                engine.describe(&registry)?;
                self.history.register(&registry)?;
            }
            Ok(registry)
        };
        // The client may have hung up.
        _ = scrape.send(gather());
    }
}

fn listen(address: IpAddr, client: &Client, health: &Health, asker: mpsc::Sender<Scrape>) -> Result<()> {
    health.serve((address, PROBE_PORT).into())?;
    let metrics = move || {
        let (scrape, answer) = oneshot::channel();
        asker.blocking_send(scrape).ok().context("the controller is stopping")?;
        mooring_daemon::Reply::metrics(&answer.blocking_recv()??)
    };
    let answer =
        move |page, _: &str| if page == Page::Metrics { Ok(metrics()?) } else { Err(Refusal::NoSuchPage) };
    AdminServer::open((address, PORT).into(), client.clone(), answer).map(drop)
}
