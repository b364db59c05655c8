//! Turns watch events into requests, with no I/O and no clock of its own.
//!
//! A task is decided again when something that it read has changed, so the work
//! for a change depends on what the change touches and not on the cluster's size.

mod shares;
mod task;
mod warnings;
mod work_queue;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque, btree_map::Entry},
    net::IpAddr,
    rc::Rc,
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use mooring_api::{
    Reason,
    history::Holder,
    nat::{NATConfig, Workload},
};
use prometheus::{Registry, register_int_counter_with_registry, register_int_gauge_with_registry};
use strum::IntoEnumIterator;
use task::Task;
use tracing::Span;
use warnings::Warnings;
use work_queue::{Id, Inputs, WorkQueue};

use crate::{
    decision::{Context, Event, Lock, Plan, Precondition, Request, Subject, Verb},
    index::{AuditRecord, Change, DependencyTracker, Index, Key, Kind, Observed, Renewals, Sighting},
    metrics,
    round_robin::{Lane, RoundRobin},
    settings::Settings,
};

/// The time from the end of one resync to the start of the next.
pub(crate) const RESYNC_PAUSE: Duration = Duration::from_hours(1);
/// The time between two tasks of a resync.
const RESYNC_STEP: Duration = Duration::from_millis(10);

/// A plan on its way to the API server, one request at a time.
pub(crate) struct Job {
    task: Id,
    requests: VecDeque<Request>,
    locks: Vec<Lock>,
    /// Whether a request has failed, so that all that is left is to read its object afresh.
    failed: bool,
    span: Span,
}

impl Job {
    pub(crate) fn request(&self) -> &Request {
        &self.requests[0]
    }
}

/// What came of a request.
pub(crate) enum Reply {
    Object(Observed),
    /// The object does not exist, or no longer does.
    Gone,
    /// Someone else wrote first.
    Conflict,
    /// The API server will not take this request, for this reason.
    Refused(String),
    /// The request may or may not have taken effect.
    Unknown,
}

impl Reply {
    /// As the log and the metrics name it.
    pub(crate) fn outcome(&self) -> &'static str {
        match self {
            Self::Object(_) | Self::Gone => "done",
            Self::Conflict => "conflict",
            Self::Refused(_) => "refused",
            Self::Unknown => "failed",
        }
    }
}

/// What is known of a task while it has something to write.
#[derive(Default)]
struct Attempts {
    /// How many plans in a row have had requests.
    streak: u32,
    refusal: Option<String>,
}

pub(crate) struct Engine {
    settings: Settings,
    index: Index,
    tracker: Rc<DependencyTracker>,
    /// The kinds that have yet to be listed. Nothing is decided before they all are.
    awaited: BTreeSet<Kind>,
    /// Whether every kind has been listed once, so that what differs from then on is a change.
    is_warm: bool,
    renewals: Renewals,
    queue: WorkQueue,
    attempts: BTreeMap<Id, Attempts>,
    warnings: Warnings,
    /// The version of each object that could not be decoded, and its warning.
    undecodable: BTreeMap<(Kind, Key), (u64, Event)>,
    held: BTreeSet<Lock>,
    /// The tasks that wait for each lock. They go before the work queue's once it is free.
    parked: BTreeMap<Lock, RoundRobin<Id>>,
    /// Whether the last task had waited for a lock and then had no use for it. Thousands more may be like it.
    was_unparked_in_vain: bool,
    /// The task of the workload that each Service's task last chose.
    nominated: BTreeMap<Id, Id>,
    nominees: BTreeMap<Id, Vec<Key>>,
    /// How many plans have failed, each of which is decided again.
    retries: u64,
    pub events: Vec<Event>,
    pub records: Vec<AuditRecord>,
}

impl Engine {
    /// `salt` should be a number that no tenant can know.
    pub(crate) fn new(settings: Settings, salt: u64) -> Self {
        let tracker = Rc::new(DependencyTracker::new(salt));
        let mut engine = Self {
            awaited: settings.watched_kinds().collect(),
            is_warm: false,
            renewals: Renewals::default(),
            settings,
            index: Index::new(&tracker),
            tracker,
            queue: WorkQueue::default(),
            attempts: BTreeMap::new(),
            warnings: Warnings::default(),
            undecodable: BTreeMap::new(),
            held: BTreeSet::new(),
            parked: BTreeMap::new(),
            was_unparked_in_vain: false,
            nominated: BTreeMap::new(),
            nominees: BTreeMap::new(),
            retries: 0,
            events: Vec::new(),
            records: Vec::new(),
        };
        Task::singletons(&engine.settings).for_each(|task| _ = engine.start(task));
        engine
    }

    /// Decides nothing until every kind is listed again. etcd may have been restored, so the lists win
    /// over any version seen.
    /// The caller must drop every job that it has been given, and all earlier watch events.
    pub(crate) fn start_over(&mut self) {
        Kind::iter().for_each(|kind| self.index.table(kind).forget_versions());
        self.held.clear();
        self.queue.restart_running();
        self.awaited = self.settings.watched_kinds().collect();
    }

    pub(crate) fn awaited(&self) -> &BTreeSet<Kind> {
        &self.awaited
    }

    pub(crate) fn describe(&self, registry: &Registry) -> prometheus::Result<()> {
        let now = Timestamp::UNIX_EPOCH;
        let cx = Context { index: &self.index, settings: &self.settings, now, refusal: None };
        let help = "Tasks that wait to be reconciled.";
        register_int_gauge_with_registry!("mooring_controller_queue_depth", help, registry)?
            .set(self.queue.depth() as i64);
        let help = "Plans that failed, and whose tasks were queued again.";
        register_int_counter_with_registry!("mooring_controller_retries_total", help, registry)?
            .inc_by(self.retries);
        let described = metrics::describe(&cx, registry);
        // The next task must not be taken to have read all this.
        self.tracker.read.take();
        described
    }

    pub(crate) fn holders_of(&self, ip: IpAddr) -> Vec<Holder> {
        let holders = self.index.holders_of(ip);
        // No task has read this.
        self.tracker.read.take();
        holders
    }

    pub(crate) fn sightings(&self) -> Vec<Sighting> {
        self.index.sightings()
    }

    /// Queues the next task of the resync, unless others are due. Returns when to call this again.
    /// The caller sets the pace, so that in the simulation no resync hides a missed dependency.
    pub(crate) fn resync(&mut self, now: Timestamp) -> Duration {
        if self.is_busy(now) || self.queue.wake_next_in_turn().is_some() { RESYNC_STEP } else { RESYNC_PAUSE }
    }

    /// When `next` will have more to do even if nothing changes. Never, until every kind is listed.
    pub(crate) fn deadline(&self) -> Option<Timestamp> {
        self.queue.deadline().filter(|_| self.awaited.is_empty())
    }

    pub(crate) fn observe(&mut self, kind: Kind, change: Change, now: Timestamp) {
        let was_warm = self.is_warm;
        let watched = match &change {
            Change::Applied(Observed { meta, .. }) | Change::Deleted(meta) => Some(meta.key.clone()),
            _ => None,
        };
        let depth = self.queue.depth();
        if let Change::Applied(object) | Change::Found(object) = &change
            && let Err(error) = &object.body
        {
            let message =
                format!("what depends on this object is left as it is until it can be read: {error}");
            let warning = Event::warning(kind, &object.meta, Reason::InvalidObject, message);
            self.undecodable.insert((kind, object.meta.key.clone()), (object.meta.version, warning));
            self.start(Task::Undecodable(kind, object.meta.key.clone()));
        }
        if matches!(change, Change::Listed)
            || matches!(change, Change::Unserved if !self.settings.requires(kind))
        {
            self.awaited.remove(&kind);
        }
        self.is_warm |= self.awaited.is_empty();
        let lapses = if kind == Kind::Lease { self.renewals.lapses(&change, now) } else { Vec::new() };
        for change in [change].into_iter().chain(lapses) {
            self.index.table(kind).apply(change);
        }

        for (fact, edge) in self.tracker.facts.take() {
            if was_warm {
                self.records.push(fact.record(edge, &self.index, now));
            } else {
                self.records.extend(fact.record_at_start(edge, &self.index, now));
            }
        }
        for (kind, key) in self.tracker.added.take() {
            for task in Task::started_by(kind, &key, &self.index, &self.settings) {
                self.start(task);
            }
        }
        for (kind, key) in self.tracker.doubted.take() {
            self.start(Task::Verify(kind, key));
        }
        self.tracker.changed.take().into_iter().for_each(|key| self.queue.wake_readers(key));
        self.tracker.read.take();
        if let Some(object) = watched.filter(|_| self.queue.depth() > depth) {
            tracing::debug!(?kind, %object, queued = self.queue.depth() - depth, "watch event");
        }
    }

    /// Whether `next` has a task to decide now.
    pub(crate) fn is_busy(&self, now: Timestamp) -> bool {
        self.awaited.is_empty() && (self.queue.has_work(now) || self.unparkable(now).is_some())
    }

    /// Decides one task, and returns its job if it has requests to make.
    pub(crate) fn next(&mut self, now: Timestamp) -> Option<Job> {
        if !self.awaited.is_empty() {
            return None;
        }
        let queued = if self.was_unparked_in_vain { self.queue.pop(now) } else { None };
        let unparked = if queued.is_none() { self.unpark(now) } else { None };
        let task = queued.or(unparked).or_else(|| self.queue.pop(now))?;
        let lane = Lane::of(self.queue.task(task).namespace(&self.index));
        let span = self.queue.task(task).span().entered();
        let (mut plan, subject) = self.reconcile(task, now);
        tracing::trace!(requests = plan.requests.len(), "decided");
        self.was_unparked_in_vain = unparked.is_some() && plan.requests.is_empty();

        if let Some(lock) = plan.locks.iter().find(|lock| self.held.contains(lock)) {
            tracing::debug!(?lock, "waiting for a lock");
            self.parked.entry(lock.clone()).or_default().push(self.queue.lane(task), task);
            return None;
        }
        if !plan.requests.is_empty() {
            plan.warnings.extend(self.refusals(task));
        }
        self.events.extend(self.warnings.update(task, plan.warnings, now));
        self.queue.set_timer(task, plan.revisit.into_iter().chain(self.warnings.renewal(task)).min());
        self.queue.decided(task, lane, !plan.requests.is_empty(), now);
        if plan.requests.is_empty() {
            self.attempts.remove(&task);
            if matches!(subject, Subject::Gone) {
                self.forget(task);
            }
            return None;
        }
        self.attempts.entry(task).or_default().streak += 1;
        self.held.extend(plan.locks.iter().cloned());
        let requests = plan.requests.into();
        Some(Job { task, requests, locks: plan.locks, failed: false, span: span.exit() })
    }

    /// Takes the reply to a job's request, and gives the job back if it has another.
    pub(crate) fn answer(&mut self, mut job: Job, reply: Reply, now: Timestamp) -> Option<Job> {
        let Request { kind, key, seen, verb, events } = job.requests.pop_front()?;
        let _span = job.span.clone().entered();
        // Only the reply has a generated name.
        let object = if let Reply::Object(object) = &reply { &object.meta.key } else { &key };
        let body = verb.body().map(tracing::field::display);
        tracing::debug!(%verb, ?kind, %object, outcome = reply.outcome(), body, "request");
        let is_read = matches!(verb, Verb::Confirm);
        let succeeded = match &reply {
            Reply::Object(object) if is_read => {
                seen == Some(Precondition::from(&object.meta)) && !self.index.table(kind).contradicts(object)
            }
            Reply::Object(_) => true,
            Reply::Gone => !is_read || seen.is_none(),
            Reply::Conflict | Reply::Refused(_) | Reply::Unknown => false,
        };
        match reply {
            Reply::Object(object) => self.observe(kind, Change::Fetched(object), now),
            Reply::Gone => {
                seen.into_iter().for_each(|seen| self.observe(kind, Change::Gone(key.clone(), seen.uid), now))
            }
            Reply::Refused(why) => self.note_refusal(job.task, why),
            // The next plan, whoever's, must rest on the object as it now is.
            Reply::Conflict | Reply::Unknown if !is_read && !key.name().is_empty() => {
                let read = Request::confirm(kind, key.clone(), self.index.table(kind).meta(&key));
                return Some(Job { requests: [read].into(), failed: true, ..job });
            }
            Reply::Conflict | Reply::Unknown => {}
        }
        if succeeded {
            self.events.extend(events);
            if !job.requests.is_empty() {
                return Some(job);
            }
        }
        self.finish(Job { failed: job.failed || !succeeded, ..job }, now);
        None
    }

    fn start(&mut self, task: Task) -> Id {
        let lane = Lane::of(task.namespace(&self.index));
        self.queue.start(task, lane)
    }

    fn reconcile(&mut self, id: Id, now: Timestamp) -> (Plan, Subject) {
        let refusal = self.attempts.get(&id).and_then(|attempts| attempts.refusal.as_deref());
        let cx = Context { index: &self.index, settings: &self.settings, now, refusal };
        let task = self.queue.task(id);
        let nominees = self.nominees.get(&id).map_or(&[][..], Vec::as_slice);
        let mut plan = Plan::default();
        self.tracker.met_undecodable.set(false);
        let mut subject = task.reconcile(&cx, nominees, &mut plan);
        if self.tracker.met_undecodable.get() {
            (plan, subject) = (Plan::default(), Subject::Present);
        }
        if let Task::Verify(kind, key) = task
            && let Some(meta) = self.index.table(*kind).meta(key)
        {
            plan.requests.push(Request::confirm(*kind, key.clone(), Some(meta)));
        }
        if let Task::Undecodable(kind, key) = task
            && let Entry::Occupied(known) = self.undecodable.entry((*kind, key.clone()))
        {
            let (version, warning) = known.get();
            if self.index.table(*kind).meta(key).is_some_and(|meta| meta.version == *version) {
                plan.warnings.push(warning.clone());
                subject = Subject::Present;
            } else {
                known.remove();
            }
        }
        if plan.requests.is_empty() {
            plan.locks.clear();
        }
        self.queue.subscribe(id, self.tracker.read.take());
        self.nominate(id, if let Subject::Nominates(workload) = &subject { Some(workload) } else { None });
        (plan, subject)
    }

    /// Warns the objects that a task works for, while the API server refuses its plan.
    fn refusals(&mut self, id: Id) -> Vec<Event> {
        let Some(why) = self.attempts.get(&id).and_then(|attempts| attempts.refusal.as_ref()) else {
            return Vec::new();
        };
        let (kind, keys) = match self.queue.task(id) {
            Task::Object(_, kind, key) => (*kind, vec![key.clone()]),
            Task::Workload(_) => (Kind::Service, self.nominees.get(&id).cloned().unwrap_or_default()),
            _ => (Kind::NatConfig, vec![Key::cluster(NATConfig::NAME)]),
        };
        let table = self.index.table(kind);
        let objects = keys.iter().filter_map(|key| table.meta(key));
        objects.map(|meta| Event::warning(kind, meta, Reason::WriteRefused, why.clone())).collect()
    }

    fn finish(&mut self, Job { task, locks, failed, .. }: Job, now: Timestamp) {
        self.held.retain(|lock| !locks.contains(lock));
        if !failed && matches!(self.queue.task(task), Task::Verify(..)) {
            self.queue.finished(task);
            return self.forget(task);
        }
        self.retries += u64::from(failed);
        let attempts = self.attempts.entry(task).or_default();
        attempts.refusal.take_if(|_| !failed);
        // A write that takes effect wakes its task at once, unless the task keeps rewriting its object.
        let pause = match (self.queue.finished(task), attempts.streak) {
            (Inputs::Changed, ..32) => return self.queue.wake(task),
            (Inputs::Changed, _) => 250,
            (Inputs::Unchanged, streak) => 5 << streak.min(11),
        };
        self.queue.set_timer(task, Some(now + SignedDuration::from_millis(pause)));
    }

    fn note_refusal(&mut self, id: Id, why: String) {
        let task = self.queue.task(id);
        let attempts = self.attempts.entry(id).or_default();
        if attempts.refusal.as_ref() == Some(&why) {
            return;
        }
        tracing::warn!(?task, why, "the API server refused a request");
        attempts.refusal = Some(why);
        self.queue.wake(id);
    }

    fn forget(&mut self, task: Id) {
        self.attempts.remove(&task);
        self.warnings.forget(task);
        self.queue.forget(task);
    }

    fn unparkable(&self, now: Timestamp) -> Option<(&Lock, Lane)> {
        let mut free = self.parked.iter().filter(|(lock, _)| !self.held.contains(lock));
        free.find_map(|(lock, waiting)| {
            Some((lock, waiting.next_lane(|lane| self.queue.has_room(lane, now))?))
        })
    }

    fn unpark(&mut self, now: Timestamp) -> Option<Id> {
        let (lock, lane) = self.unparkable(now).map(|(lock, lane)| (lock.clone(), lane))?;
        let mut waiting = self.parked.remove(&lock)?;
        let task = waiting.pop(lane);
        if !waiting.is_empty() {
            self.parked.insert(lock, waiting);
        }
        task
    }

    /// A workload cannot find the Services that select it without a scan, so they tell it.
    fn nominate(&mut self, task: Id, workload: Option<&Workload>) {
        let Task::Object(_, _, service) = self.queue.task(task).clone() else { return };
        let new = workload.map(|workload| Task::Workload(workload.clone().into()));
        if self.nominated.get(&task).map(|&old| self.queue.task(old)) == new.as_ref() {
            return;
        }
        if let Some(old) = self.nominated.remove(&task) {
            let mut others = self.nominees.remove(&old).unwrap_or_default();
            others.retain(|other| *other != service);
            self.nominees.extend((!others.is_empty()).then_some((old, others)));
            self.queue.wake(old);
        }
        if let Some(new) = new.map(|new| self.start(new)) {
            self.nominees.entry(new).or_insert_with(|| Vec::with_capacity(1)).push(service);
            self.nominated.insert(task, new);
        }
    }
}
