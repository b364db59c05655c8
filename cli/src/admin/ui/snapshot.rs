//! The lists of the whole cluster, kept so that no search waits for the API server.
//!
//! They are read again and not watched, because the chart's roles may not watch Services.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use itertools::Itertools;
use jiff::Timestamp;
use kube::ResourceExt;
use mooring_api::{address::IPAddress, nat::NATNode, routed::Allocation};
use serde::Serialize;
use tokio::{
    runtime::Handle,
    sync::{Notify, watch},
    time::timeout,
};

use super::{preview, refusal::Refusal};
use crate::{
    admin::{
        classes::{self, Class, Usage},
        explain::shown_by,
    },
    cluster::Cluster,
    holding::{Holding, Inventory, if_installed},
    tenant::{self, AllowanceUsage, Listed},
};

const SHORTEST_REST: Duration = Duration::from_secs(1);
/// The API server rests for this many times as long as a reading took.
const REST_FACTOR: u32 = 5;
/// A request waits for a new reading if the last one took less than this.
const QUICK: Duration = Duration::from_millis(500);

/// What the user may read.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    Cluster,
    Namespace,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, strum::EnumString, strum::VariantNames)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub(super) enum State {
    Attached,
    Reserved,
    Failing,
}

/// A row of `list`.
#[derive(Serialize)]
pub(super) struct Row {
    #[serde(flatten)]
    pub(super) listed: Listed,
    /// Means this row alone in its namespace.
    selector: String,
    pub(super) state: State,
    /// What a search looks through.
    #[serde(skip)]
    pub(super) words: String,
    /// Its own addresses, or its Gateway's.
    #[serde(skip)]
    pub(super) reached_at: Vec<Allocation>,
}

impl Row {
    pub(super) fn of(holding: Holding) -> Self {
        let listed = Listed::of(holding);
        let Listed {
            namespace,
            name,
            addresses,
            claim,
            class,
            attached_to,
            node,
            status,
            hostname,
            gateway,
            ..
        } = &listed;
        let state = match status.as_str() {
            "Attached" => State::Attached,
            "Reserved" => State::Reserved,
            _ => State::Failing,
        };
        let shared = gateway.iter().flat_map(|it| &it.addresses).filter_map(|it| it.parse().ok());
        let reached_at = addresses.iter().copied().chain(shared).collect_vec();
        // With its trailing dot, so that either spelling is a part of it.
        let hostname = hostname.as_ref().map(|it| format!("{it}."));
        let gateway = gateway.as_ref().map(|it| format!("{}/{}", it.namespace, it.name));
        let others = [claim, class, attached_to, node, &hostname, &listed.url, &gateway]
            .into_iter()
            .flatten()
            .join(" ");
        let words = format!("{} {namespace}/{name} {status} {others}", reached_at.iter().join(" "));
        Self { selector: holding.title(), state, words: words.to_lowercase(), reached_at, listed }
    }
}

/// How much of a large cluster's first reading has come.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Extent {
    FewRows,
    /// No classes, nodes or prefixes yet.
    AllRows,
    #[default]
    Whole,
}

#[derive(Default)]
pub(super) struct Snapshot {
    pub(super) read_at: Timestamp,
    pub(super) extent: Extent,
    /// By address, after those that have none yet, and then by hostname.
    pub(super) rows: Vec<Row>,
    pub(super) classes: Vec<Usage>,
    pub(super) allowances: Vec<AllowanceUsage>,
    pub(super) nodes: Vec<NATNode>,
    prefixes: Vec<Allocation>,
    /// The namespaces whose Services show each address, rightly or not.
    showing: HashMap<IpAddr, Vec<String>>,
}

impl Snapshot {
    /// The table's lists come first, and go to `on_rows`, so that it need not wait for the overview's.
    async fn read(cluster: &Cluster, scope: Scope, on_rows: impl FnOnce(&Inventory)) -> Result<Self> {
        let read_at = Timestamp::now();
        if scope == Scope::Namespace {
            let inventory = Inventory::read(cluster, Some(cluster.namespace())).await?;
            let allowances = if_installed(tenant::allowance_usage(cluster).await)?;
            return Ok(Self { allowances, ..Self::of(&inventory, read_at) });
        }
        let inventory = Inventory::read(cluster, None).await?;
        on_rows(&inventory);
        let (classes, records, nodes) =
            tokio::join!(Class::read_all(cluster), cluster.list(), cluster.list());
        let records: Vec<IPAddress> = if_installed(records)?;
        let usage = |class| classes::usage(class, &records, &inventory.claims);
        let all_classes = if_installed(classes)?;
        let classes = all_classes.iter().flat_map(usage).collect();
        let recorded = records.iter().filter_map(IPAddress::allocation);
        let prefixes = recorded.filter(|it| it.prefix_length().is_some()).collect();
        Ok(Self { classes, prefixes, nodes: if_installed(nodes)?, ..Self::of(&inventory, read_at) })
    }

    pub(super) fn partial(inventory: &Inventory, extent: Extent) -> Self {
        Self { extent, ..Self::of(inventory, Timestamp::now()) }
    }

    fn of(inventory: &Inventory, read_at: Timestamp) -> Self {
        let mut rows = inventory.holdings().into_iter().map(Row::of).collect_vec();
        rows.sort_by_cached_key(|row| (row.listed.hostname.clone(), row.listed.addresses.first().copied()));
        let showing = inventory.services.iter().flat_map(|service| {
            shown_by(service).map(|address| (address, service.namespace().unwrap_or_default()))
        });
        Self { read_at, rows, showing: showing.into_group_map(), ..Self::default() }
    }

    /// The prefix that an address is a part of, or else the address.
    pub(super) fn whole(&self, part: Allocation) -> Allocation {
        self.prefixes.iter().copied().find(|prefix| prefix.holds(part)).unwrap_or(part)
    }

    /// The namespaces that hold or show an address.
    pub(super) fn namespaces_of(&self, address: Allocation) -> BTreeSet<&str> {
        let holding = self.rows.iter().filter(|row| row.listed.addresses.iter().any(|it| it.holds(address)));
        let holding = holding.map(|row| &row.listed.namespace);
        holding.chain(self.showing.get(&address.first()).into_iter().flatten()).map(String::as_str).collect()
    }
}

#[derive(Clone)]
struct Reading {
    outcome: Result<Arc<Snapshot>, Refusal>,
    took: Duration,
    ended: Instant,
}

impl Reading {
    fn new(outcome: Result<Snapshot>, start: Instant) -> Self {
        let outcome = outcome.map(Arc::new).map_err(Refusal::from);
        Self { outcome, took: start.elapsed(), ended: Instant::now() }
    }

    fn is_partial(&self) -> bool {
        self.outcome.as_ref().is_ok_and(|snapshot| snapshot.extent != Extent::Whole)
    }

    fn is_due(&self) -> bool {
        let rest = if self.outcome.is_ok() { self.took * REST_FACTOR } else { Duration::ZERO };
        !self.is_partial() && self.ended.elapsed() > rest.max(SHORTEST_REST)
    }
}

/// Reads the cluster once at the start, and again only while a page asks.
pub(super) struct Snapshots {
    latest: watch::Receiver<Option<Reading>>,
    wanted: Arc<Notify>,
}

impl Snapshots {
    pub(super) fn start(cluster: Cluster, scope: Scope) -> Self {
        let (sender, latest) = watch::channel(None);
        let wanted = Arc::new(Notify::new());
        let snapshots = Self { latest, wanted: wanted.clone() };
        let read_for_ever = async move {
            let offer = |inventory: &Inventory, extent| {
                sender.send_replace(Some(Reading::new(
                    Ok(Snapshot::partial(inventory, extent)),
                    Instant::now(),
                )));
            };
            // Whatever makes it fail is reported by the lists.
            if scope == Scope::Cluster
                && let Ok(Some(few)) = preview::first_few(&cluster).await
            {
                offer(&few, Extent::FewRows);
            }
            loop {
                let start = Instant::now();
                let outcome = Snapshot::read(&cluster, scope, |inventory| {
                    if sender.borrow().as_ref().is_some_and(Reading::is_partial) {
                        offer(inventory, Extent::AllRows);
                    }
                })
                .await;
                let woken = wanted.notified();
                sender.send_replace(Some(Reading::new(outcome, start)));
                woken.await;
            }
        };
        // Parsing a large cluster's lists takes seconds, during which the page must go on answering.
        let runtime = Handle::current();
        std::thread::spawn(move || runtime.block_on(read_for_ever));
        snapshots
    }

    /// May be partial.
    pub(super) async fn get(&self) -> Result<Arc<Snapshot>, Refusal> {
        self.wait_for(|_| true).await
    }

    pub(super) async fn get_whole(&self) -> Result<Arc<Snapshot>, Refusal> {
        self.wait_for(|reading| !reading.is_partial()).await
    }

    async fn wait_for(&self, will_do: fn(&Reading) -> bool) -> Result<Arc<Snapshot>, Refusal> {
        let mut latest = self.latest.clone();
        let last =
            latest.wait_for(|it| it.as_ref().is_some_and(will_do)).await.ok().and_then(|it| it.clone());
        let last =
            last.ok_or_else(|| Refusal::Failed("the plugin has stopped reading; restart it".into()))?;
        if last.is_due() {
            self.wanted.notify_waiters();
            if last.took < QUICK {
                _ = timeout(QUICK, latest.changed()).await;
            }
        }
        latest.borrow().clone().unwrap_or(last).outcome
    }
}
