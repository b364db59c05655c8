//! Controllers around a store, and the running of them until nothing is left to do.

use std::collections::{BTreeMap, VecDeque};

use clap::Parser;
use jiff::SignedDuration;

use super::store::Store;
use crate::{
    engine::{Engine, Job},
    index::{Change, Kind, Observed},
    settings::Settings,
};

const OPTIONAL: [Kind; 6] =
    [Kind::MetalLbPool, Kind::CiliumPool, Kind::Gateway, Kind::HttpRoute, Kind::TlsRoute, Kind::TcpRoute];

pub(super) fn settings(flags: &str) -> Settings {
    Settings::parse_from(["mooring-controller"].into_iter().chain(flags.split_whitespace()))
}

pub(super) struct Controller {
    pub engine: Engine,
    /// How much of each kind's log its watch has delivered.
    delivered: BTreeMap<Kind, usize>,
    /// What is left of the lists under way.
    listing: BTreeMap<Kind, VecDeque<Change>>,
    /// If the store has gone back since it started: the version that its watches wait to see passed.
    pub stale_until: Option<u64>,
    pub decisions: usize,
    pub requests: usize,
}

impl Controller {
    pub(super) fn start(settings: &Settings, store: &Store) -> Self {
        let mut controller = Self {
            engine: Engine::new(settings.clone(), 0),
            listing: BTreeMap::new(),
            delivered: BTreeMap::new(),
            stale_until: None,
            decisions: 0,
            requests: 0,
        };
        for kind in settings.watched_kinds() {
            controller.relist(kind, store);
        }
        controller
    }

    fn relist(&mut self, kind: Kind, store: &Store) {
        self.begin_list(kind, store);
        for change in self.listing.remove(&kind).unwrap_or_default() {
            self.engine.observe(kind, change, store.now);
        }
    }

    /// Leaves the list to be delivered. An optional kind counts as installed from its first object on.
    pub(super) fn begin_list(&mut self, kind: Kind, store: &Store) {
        let log = store.log.get(&kind);
        let found = store.all(kind).map(|stored| Change::Found(stored.observed.clone()));
        let changes = match log {
            None if OPTIONAL.contains(&kind) => [Change::Unserved].into(),
            _ => [Change::Listing].into_iter().chain(found).chain([Change::Listed]).collect(),
        };
        self.delivered.insert(kind, log.map_or(0, Vec::len));
        self.listing.insert(kind, changes);
    }

    /// What its watches have not delivered yet, they never will.
    pub(super) fn miss_rollback(&mut self, store: &Store) {
        self.stale_until = self.stale_until.max(Some(store.version));
        for (kind, delivered) in &mut self.delivered {
            *delivered = store.log.get(kind).map_or(0, Vec::len);
        }
    }

    /// Notices the rollback. The lists are left to be delivered.
    pub(super) fn start_over(&mut self, store: &Store) {
        self.stale_until = None;
        self.engine.start_over();
        for kind in self.delivered.keys().copied().collect::<Vec<_>>() {
            self.begin_list(kind, store);
        }
    }

    /// The watched kinds that have changes to deliver.
    pub(super) fn lagging(&self, store: &Store) -> Vec<Kind> {
        let is_behind = |(kind, delivered): &(&Kind, &usize)| {
            store.log.get(kind).is_some_and(|log| log.len() > **delivered)
                || self.listing.get(kind).is_some_and(|rest| !rest.is_empty())
        };
        self.delivered.iter().filter(is_behind).map(|(&kind, _)| kind).collect()
    }

    pub(super) fn deliver(&mut self, kind: Kind, store: &Store) {
        if let Some(change) = self.listing.get_mut(&kind).and_then(VecDeque::pop_front) {
            return self.engine.observe(kind, change, store.now);
        }
        let at = self.delivered[&kind];
        if OPTIONAL.contains(&kind) && at == 0 {
            return self.relist(kind, store);
        }
        self.delivered.insert(kind, at + 1);
        let change = store.log[&kind][at].clone();
        if let Change::Applied(Observed { meta, .. }) | Change::Deleted(meta) = &change
            && Some(meta.version) <= self.stale_until
        {
            return;
        }
        self.engine.observe(kind, change, store.now);
    }

    /// Decides until a task has requests to make.
    pub(super) fn next_job(&mut self, store: &Store) -> Option<Job> {
        while self.engine.is_busy(store.now) {
            self.decisions += 1;
            if let Some(job) = self.engine.next(store.now) {
                return Some(job);
            }
        }
        None
    }

    pub(super) fn finish(&mut self, job: Job, store: &mut Store, check: &mut impl FnMut(&Store)) {
        let mut next = Some(job);
        while let Some(job) = next {
            self.requests += 1;
            let reply = store.perform(job.request());
            check(store);
            next = self.engine.answer(job, reply, store.now);
        }
    }
}

/// Runs with no faults until nobody has anything to do at this time. `check` sees the store after each request.
pub(super) fn settle(
    controllers: &mut [Controller],
    store: &mut Store,
    has_agents: bool,
    check: &mut impl FnMut(&Store),
) {
    for _ in 0..10_000 {
        let (before, mut is_idle) = (store.version, true);
        for controller in &mut *controllers {
            while let Some(&kind) = controller.lagging(store).first() {
                controller.deliver(kind, store);
            }
            if let Some(job) = controller.next_job(store) {
                controller.finish(job, store, check);
                is_idle = false;
            }
        }
        if is_idle {
            store.collect_garbage();
            if has_agents {
                store.confirm_maps();
                store.accept_routes();
            }
            if store.version == before {
                return;
            }
        }
    }
    panic!("the cluster does not settle");
}

impl Store {
    pub(super) fn pass(&mut self, seconds: i64) {
        self.now += SignedDuration::from_secs(seconds);
    }
}
