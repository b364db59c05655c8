//! Seeded random histories with stale reads, lost requests and replies, crashes and two leaders.
//! Three in four also have [upsets](super::upsets), and one in five a [shared Gateway](super::routes).

use std::panic::catch_unwind;

use itertools::Itertools;
use mooring_api::address::IPAddress;
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Value, json};

use super::{
    objects::*,
    promises::{Memory, Promises},
    routes::ROUTES,
    store::Store,
    world::{Controller, settings, settle},
};
use crate::{
    decision::Request,
    engine::{Job, Reply},
    index::{Key, Kind},
    settings::Settings,
};

const HISTORIES: u64 = 10_000;

/// A job whose request has not reached the store, or whose reply has not come back.
struct Flight {
    controller: usize,
    job: Job,
    reply: Option<Reply>,
}

pub(super) struct History {
    pub random: StdRng,
    settings: Settings,
    pub store: Store,
    has_upsets: bool,
    shares_gateway: bool,
    /// An earlier state of the store, and what was true of it.
    pub snapshot: Option<(Store, Memory)>,
    /// What a restore under way has yet to create.
    pub restoring: Vec<Saved>,
    pub controllers: Vec<Controller>,
    flights: Vec<Flight>,
    /// Requests of controllers that have crashed since, which may yet arrive.
    strays: Vec<Request>,
    /// A watch that delivers nothing for now.
    stalled: (usize, Kind),
    backups: Vec<(Key, Value)>,
    pub promises: Promises,
}

impl History {
    fn new(seed: u64, settings: &Settings, breaks_lock: bool) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let mut store = Store { renames_clashes: breaks_lock, ..Store::cluster() };
        let allowance = random.random_range(1..=3);
        let policy = json!({ "spec": {
            "reclaimPolicy": (["Retain", "Delete"].choose(&mut random)),
            "releaseDelay": (["0", "1m"].choose(&mut random)),
            "allowances": [{ "maxAddresses": allowance }],
        } });
        store.add(
            Kind::Class,
            "public",
            merged(default_class(&["203.0.113.1-203.0.113.3", "2001:db8::1-2001:db8::2"]), policy),
        );
        let shares_gateway = seed.is_multiple_of(5);
        if shares_gateway {
            store.share_gateway();
        }
        let leaders = if seed.is_multiple_of(3) { 1 } else { 2 };
        Self {
            controllers: (0..leaders).map(|_| Controller::start(settings, &store)).collect(),
            promises: Promises::new(allowance, leaders == 1),
            settings: settings.clone(),
            random,
            store,
            has_upsets: !seed.is_multiple_of(4),
            shares_gateway,
            snapshot: None,
            restoring: Vec::new(),
            flights: Vec::new(),
            strays: Vec::new(),
            stalled: (0, Kind::Pod),
            backups: Vec::new(),
        }
    }

    fn run(mut self) {
        let rounds = self.random.random_range(4..10);
        let snapshot_at = self.random.random_range(0..rounds / 2 + 1);
        for round in 0..rounds {
            if self.has_upsets && round == snapshot_at {
                self.snapshot = Some((self.store.snapshot(), self.promises.memory.clone()));
            }
            self.act();
            self.take_steps();
            if self.has_upsets && round > 0 && self.random.random_bool(0.4) {
                self.upset();
                self.take_steps();
            }
        }
        while !self.restoring.is_empty() {
            self.restore_one();
        }
        for at in 0..self.controllers.len() {
            self.list_again(at);
        }
        self.finish();
    }

    fn take_steps(&mut self) {
        for _ in 0..*[0, 10, 60, 200].choose(&mut self.random).unwrap() {
            self.step();
        }
    }

    /// The API server is down for a while, and every request under way fails.
    pub(super) fn interrupt_requests(&mut self) {
        self.flights.iter_mut().for_each(|flight| flight.reply = Some(Reply::Unknown));
        self.strays.clear();
    }

    /// Has a controller notice the rollback, if it has missed one.
    fn list_again(&mut self, at: usize) {
        if self.controllers[at].stale_until.is_some() {
            self.drop_jobs(at);
            self.controllers[at].start_over(&self.store);
            self.note_recovery();
        }
    }

    fn finish(mut self) {
        self.deliver_strays(0);
        let check = &mut |store: &Store| self.promises.check(store);
        for Flight { controller, job, reply } in self.flights {
            let controller = &mut self.controllers[controller];
            let rest = match reply {
                Some(reply) => controller.engine.answer(job, reply, self.store.now),
                None => Some(job),
            };
            rest.into_iter().for_each(|job| controller.finish(job, &mut self.store, check));
        }
        settle(&mut self.controllers, &mut self.store, true, check);
        // Tenants and admins let go of what they hold up. Retries, handovers and rests all come due.
        self.promises.lift_fence();
        self.store.patch(Kind::NatNode, &key("node-1"), &report("stranded", Value::Null));
        let stuck = self.store.objects.iter().filter(|(_, it)| it.observed.meta.has_finalizer(STUCK));
        for (kind, key) in stuck.map(|(id, _)| id.clone()).collect_vec() {
            self.store.patch(kind, &key, &json!({ "metadata": { "finalizers": null } }));
        }
        for seconds in [100, 3600, 3600, 100] {
            self.store.pass(seconds);
            settle(&mut self.controllers, &mut self.store, true, &mut |store| self.promises.check(store));
        }
        self.promises.check_settled(&self.store);
        let mut fresh = Controller::start(&self.settings, &self.store);
        if let Some(job) = fresh.next_job(&self.store) {
            panic!("a restart finds work that the running controllers missed: {:?}", job.request());
        }
    }

    /// A tenant or an admin does something.
    pub(super) fn act(&mut self) {
        let random = &mut self.random;
        if self.shares_gateway && random.random_bool(0.8) {
            return (0..2).for_each(|_| self.store.act_on_gateway(random));
        }
        let namespace = *["a", "a", "b"].choose(random).unwrap();
        let (name, claim) = (*["x", "y", "z"].choose(random).unwrap(), *["x", "y"].choose(random).unwrap());
        let (id, ip) = (format!("{namespace}/{name}"), *V4.choose(random).unwrap());
        let family = *["IPv4", "IPv4", "IPv4", "Dual"].choose(random).unwrap();
        let store = &mut self.store;
        match random.random_range(0..23) {
            0..6 => store.add(Kind::Claim, &id, json!({ "spec": { "family": family } })),
            6 => store.add(Kind::Service, &id, user_of(claim)),
            7 | 8 => store.add(Kind::Service, &id, delegated(user_of(claim))),
            9 => store.add(Kind::Attachment, &id, whole_ip()),
            10 => store.add(
                Kind::Attachment,
                &id,
                attachment(json!({ "method": "WholeIP", "claimName": claim })),
            ),
            11 => store.add(Kind::Address, &IPAddress::name_for(ip.parse().unwrap()), address(ip)),
            12..15 => {
                let key = any(store, Kind::Claim);
                self.backups.extend(
                    key.and_then(|key| Some((key.clone(), store.back_up_and_delete(Kind::Claim, &key)?))),
                );
            }
            15 => self
                .backups
                .pop()
                .into_iter()
                .for_each(|(key, backup)| _ = store.create(Kind::Claim, &key, backup)),
            16 | 17 => {
                let kind =
                    *[Kind::Service, Kind::Gateway, Kind::Attachment, Kind::Address].choose(random).unwrap();
                any(store, kind).into_iter().for_each(|key| _ = store.delete(kind, &key));
            }
            18 => {
                let released =
                    store.all(Kind::Address).find(|stored| stored.object["status"]["phase"] == "Released");
                if let Some(key) = released.map(|stored| stored.observed.meta.key.clone()) {
                    store.patch(Kind::Address, &key, &json!({ "spec": { "claimRef": null } }));
                }
            }
            19 => store.pass(70),
            // A Gateway comes with a Service, which is its second if it was there already.
            choice => {
                if choice == 20 {
                    store.delete(Kind::Gateway, &key(&id));
                }
                store.add(Kind::Gateway, &id, gateway(claim));
                let service = service_for(&store.get(Kind::Gateway, &key(&id)).unwrap().object);
                store.add(Kind::Service, &format!("{id}-{}", store.version), service);
            }
        }
    }

    /// One thing happens to a controller, or around it.
    fn step(&mut self) {
        let at = self.random.random_range(0..self.controllers.len());
        let watched = *[
            Kind::Claim,
            Kind::Address,
            Kind::Class,
            Kind::Service,
            Kind::NatMap,
            Kind::Attachment,
            Kind::Gateway,
        ]
        .choose(&mut self.random)
        .unwrap();
        let watched = match self.shares_gateway && self.random.random_bool(0.4) {
            true => *[&ROUTES[..], &[Kind::Namespace]].concat().choose(&mut self.random).unwrap(),
            false => watched,
        };
        let controller = &mut self.controllers[at];
        match self.random.random_range(0..200) {
            0 => self.crash(at),
            1 => controller.begin_list(watched, &self.store),
            2..5 => self.stalled = (at, watched),
            5..10 => self.store.collect_garbage(),
            10..15 => {
                self.store.confirm_maps();
                self.store.accept_routes();
            }
            15..20 => self.store.pass(1),
            20 => self.deliver_strays(self.strays.len().saturating_sub(1)),
            21 | 22 => self.list_again(at),
            23..30 if !self.restoring.is_empty() => self.restore_one(),
            23..60 => {
                let kinds =
                    controller.lagging(&self.store).into_iter().filter(|&kind| (at, kind) != self.stalled);
                kinds
                    .filter(|_| self.random.random_bool(0.7))
                    .for_each(|kind| controller.deliver(kind, &self.store));
            }
            60..110 => self.flights.extend(controller.next_job(&self.store).map(|job| Flight {
                controller: at,
                job,
                reply: None,
            })),
            _ => self.advance_flight(),
        }
    }

    fn crash(&mut self, at: usize) {
        self.drop_jobs(at);
        let old =
            std::mem::replace(&mut self.controllers[at], Controller::start(&self.settings, &self.store));
        if old.stale_until.is_some() {
            self.note_recovery();
        }
    }

    fn drop_jobs(&mut self, at: usize) {
        let unsent = self
            .flights
            .extract_if(.., |flight| flight.controller == at)
            .filter(|flight| flight.reply.is_none());
        let unsent = unsent.map(|flight| flight.job.request().clone()).collect_vec();
        // A request that outlives its controller is a second leader's in all but name.
        if !self.promises.has_one_leader {
            self.strays.extend(unsent);
        }
    }

    /// Once no controller is stale, and their last requests have arrived, stranded addresses are safe.
    fn note_recovery(&mut self) {
        if self.controllers.iter().all(|controller| controller.stale_until.is_none()) {
            self.deliver_strays(0);
            self.promises.note_recovery(&self.store);
        }
    }

    /// Has the late requests arrive, from the one at `first` on.
    fn deliver_strays(&mut self, first: usize) {
        for request in self.strays.drain(first..) {
            self.store.perform(&request);
            self.promises.check(&self.store);
        }
    }

    fn advance_flight(&mut self) {
        if self.flights.is_empty() {
            return;
        }
        let Flight { controller, job, reply } =
            self.flights.swap_remove(self.random.random_range(0..self.flights.len()));
        let next = match reply {
            Some(reply) => {
                self.controllers[controller].engine.answer(job, reply, self.store.now).map(|job| (job, None))
            }
            None if self.random.random_bool(0.03) => Some((job, Some(Reply::Unknown))),
            None => {
                let reply = self.store.perform(job.request());
                self.promises.check(&self.store);
                Some((job, Some(if self.random.random_bool(0.07) { Reply::Unknown } else { reply })))
            }
        };
        self.flights.extend(next.map(|(job, reply)| Flight { controller, job, reply }));
    }
}

/// Some object of a kind, other than the applications' own.
pub(super) fn any(store: &Store, kind: Kind) -> Option<Key> {
    let keys = store.all(kind).map(|stored| &stored.observed.meta.key).filter(|key| key.name() != "vm");
    keys.cloned().collect_vec().choose(&mut StdRng::seed_from_u64(store.version)).cloned()
}

/// Returns the first seed whose history breaks a promise, and the promise.
fn first_failure(seeds: impl Iterator<Item = u64>, breaks_lock: bool) -> Option<(u64, String)> {
    let settings = settings("--provisioner=built-in");
    seeds.into_iter().find_map(|seed| {
        let panic = catch_unwind(|| History::new(seed, &settings, breaks_lock).run()).err()?;
        let text = panic.downcast_ref::<&str>().map(|text| text.to_string());
        Some((seed, text.or_else(|| panic.downcast_ref().cloned()).unwrap_or_default()))
    })
}

/// `MOORING_SEEDS=FIRST..END` runs other histories.
#[test]
fn no_history_breaks_a_promise() {
    let (first, end) = std::env::var("MOORING_SEEDS").map_or((0, HISTORIES), |seeds| {
        let bounds = seeds.split("..").map(|bound| bound.parse().ok()).collect::<Option<Vec<u64>>>();
        bounds.and_then(|bounds| bounds.into_iter().collect_tuple()).expect("MOORING_SEEDS is FIRST..END")
    });
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let failure = std::thread::scope(|scope| {
        let share =
            |thread| scope.spawn(move || first_failure((first..end).skip(thread).step_by(threads), false));
        (0..threads).map(share).collect_vec().into_iter().filter_map(|thread| thread.join().unwrap()).min()
    });
    assert_eq!(failure, None);
}

#[test]
fn breaking_the_allocation_lock_gives_an_address_two_holders() {
    let (_, promise) = first_failure(0..HISTORIES, true).expect("the simulation notices");
    assert!(promise.contains("two holders"), "{promise}");
}
