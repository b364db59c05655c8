//! Stories with one controller and no faults. Between them they check every reason.

mod abuse;
mod association;
mod attachments;
mod cilium;
mod classes;
mod engine;
mod fence;
mod gateways;
mod hostnames;
mod ledger;
mod metallb;
mod moves;
mod neighbours;
mod networks;
mod placement;
mod plain;
mod reserved;
mod resting;
mod restores;
mod rollbacks;
mod routed;
mod rules;

use std::{cell::RefCell, collections::BTreeSet};

use mooring_api::Reason;
use serde_json::Value;
use strum::IntoEnumIterator;

use super::{
    objects::{default_class, key, whole_ip},
    store::Store,
    world::{Controller, settings, settle},
};
use crate::index::Kind;

/// Defines tests, and `ALL`, which runs them.
macro_rules! scenarios {
    ($(fn $name:ident() $body:block)*) => {
        $(#[test] fn $name() $body)*
        pub(super) const ALL: &[fn()] = &[$($name),*];
    };
}
use scenarios;

thread_local! {
    static CHECKED: RefCell<BTreeSet<Reason>> = RefCell::default();
}

#[test]
fn every_reason_is_checked_by_a_scenario_and_documented() {
    let all = [
        abuse::ALL,
        association::ALL,
        attachments::ALL,
        cilium::ALL,
        classes::ALL,
        engine::ALL,
        fence::ALL,
        gateways::ALL,
        hostnames::ALL,
        ledger::ALL,
        metallb::ALL,
        moves::ALL,
        neighbours::ALL,
        networks::ALL,
        placement::ALL,
        plain::ALL,
        reserved::ALL,
        resting::ALL,
        restores::ALL,
        rollbacks::ALL,
        routed::ALL,
        rules::ALL,
    ];
    all.concat().into_iter().for_each(|scenario| scenario());
    let (checked, docs) = (CHECKED.take(), include_str!("../../../../docs/reasons.md"));
    assert_eq!(Reason::iter().filter(|reason| !checked.contains(reason)).collect::<Vec<_>>(), []);
    assert_eq!(
        Reason::iter().filter(|reason| !docs.contains(&format!("`{reason}`"))).collect::<Vec<_>>(),
        []
    );
}

/// A cluster that settles after each thing that is done to it.
struct Scene {
    store: Store,
    controller: Controller,
    has_agents: bool,
}

impl Scene {
    /// With the built-in provisioner, and its default class `public`.
    fn new() -> Self {
        Self::with("")
    }

    fn with(flags: &str) -> Self {
        let mut scene = Self::bare(&format!("--provisioner=built-in {flags}"));
        scene.add(Kind::Class, "public", default_class(&["203.0.113.0/24", "2001:db8::/64"]));
        scene
    }

    fn bare(flags: &str) -> Self {
        let store = Store::cluster();
        Self { controller: Controller::start(&settings(flags), &store), store, has_agents: true }
    }

    /// With the attachment `a/x` on 203.0.113.1.
    fn attached() -> Self {
        let mut scene = Self::new();
        scene.add(Kind::Attachment, "a/x", whole_ip());
        assert_eq!(scene.phase(Kind::Attachment, "a/x"), "Attached");
        scene
    }

    fn restart(&mut self, flags: &str) {
        self.controller = Controller::start(&settings(flags), &self.store);
        self.settle();
    }

    fn settle(&mut self) {
        settle(std::slice::from_mut(&mut self.controller), &mut self.store, self.has_agents, &mut |_| {});
    }

    fn pass(&mut self, seconds: i64) {
        self.store.pass(seconds);
        self.settle();
    }

    /// Each object is a second younger than the last.
    fn add(&mut self, kind: Kind, id: &str, object: Value) {
        self.store.add(kind, id, object);
        self.pass(1);
    }

    fn patch(&mut self, kind: Kind, id: &str, patch: Value) {
        assert!(self.exists(kind, id), "there is no {kind:?} {id}");
        self.store.patch(kind, &key(id), &patch);
        self.settle();
    }

    fn delete(&mut self, kind: Kind, id: &str) {
        assert!(self.exists(kind, id), "there is no {kind:?} {id}");
        self.store.delete(kind, &key(id));
        self.settle();
    }

    fn force_delete(&mut self, kind: Kind, id: &str) {
        assert!(self.exists(kind, id), "there is no {kind:?} {id}");
        self.store.force_delete(kind, &key(id));
        self.settle();
    }

    /// The claim of an attachment.
    fn claim_of(&self, attachment: &str) -> String {
        let name = self.get(Kind::Attachment, attachment)["status"]["claimName"].as_str();
        key(attachment).sibling(name.expect("a claim")).to_string()
    }

    fn exists(&self, kind: Kind, id: &str) -> bool {
        self.store.get(kind, &key(id)).is_some()
    }

    #[track_caller]
    fn get(&self, kind: Kind, id: &str) -> &Value {
        &self.store.get(kind, &key(id)).unwrap_or_else(|| panic!("there is no {kind:?} {id}")).object
    }

    fn all(&self, kind: Kind) -> Vec<&Value> {
        self.store.all(kind).map(|stored| &stored.object).collect()
    }

    #[track_caller]
    fn phase(&self, kind: Kind, id: &str) -> &str {
        self.get(kind, id)["status"]["phase"].as_str().unwrap_or_default()
    }

    /// The addresses that a claim or an attachment shows.
    #[track_caller]
    fn addresses(&self, kind: Kind, id: &str) -> &str {
        self.get(kind, id)["status"]["addressList"].as_str().unwrap_or_default()
    }

    #[track_caller]
    fn ingress(&self, service: &str) -> Vec<&str> {
        let ingress = self.get(Kind::Service, service)["status"]["loadBalancer"]["ingress"].as_array();
        ingress.into_iter().flatten().filter_map(|entry| entry["ip"].as_str()).collect()
    }

    /// The Service of an attachment in the namespace `a`, if it has one.
    fn rendered(&self, attachment: &str) -> Option<String> {
        Some(format!("a/{}", self.get(Kind::Attachment, attachment)["status"]["serviceName"].as_str()?))
    }

    fn service_of(&self, attachment: &str) -> &Value {
        self.get(Kind::Service, &self.rendered(attachment).expect("a Service"))
    }

    /// The reasons in the NATConfig's status.
    fn cluster_problems(&self) -> Vec<&str> {
        let problems = self.get(Kind::NatConfig, "cluster")["status"]["problems"].as_array();
        problems.into_iter().flatten().filter_map(|problem| problem["reason"].as_str()).collect()
    }

    /// The spec of the only NATMap.
    #[track_caller]
    fn map(&self) -> &Value {
        let maps = self.all(Kind::NatMap);
        assert_eq!(maps.len(), 1, "{maps:?}");
        &maps[0]["spec"]
    }

    /// Checks the value of the controller's metric that has this name and, among others, these labels' values.
    #[track_caller]
    fn measures(&self, name: &str, values: &[&str], wanted: f64) {
        let registry = prometheus::Registry::new();
        self.controller.engine.describe(&registry).unwrap();
        let text = prometheus::TextEncoder::new().encode_to_string(&registry.gather()).unwrap();
        let is_it =
            |line: &&str| line.starts_with(name) && values.iter().all(|it| line.contains(&format!("{it:?}")));
        assert!(text.lines().find(is_it).is_some_and(|line| line.ends_with(&format!(" {wanted}"))), "{text}");
    }

    /// Checks a condition's reason, and some words of its message.
    #[track_caller]
    fn says(&self, kind: Kind, id: &str, condition: &str, reason: Reason, words: &str) {
        let status = &self.get(kind, id)["status"];
        let said = status["conditions"].as_array().into_iter().flatten().find(|it| it["type"] == condition);
        let is_so = |said: &Value| {
            said["reason"] == reason.to_string() && said["message"].as_str().unwrap().contains(words)
        };
        assert!(
            said.is_some_and(is_so),
            "{id} should say {condition}: {reason}, {words:?}, but says {said:?}"
        );
        CHECKED.with_borrow_mut(|checked| checked.insert(reason));
    }

    /// Checks that there has been an event with this reason and these words.
    #[track_caller]
    fn told(&self, kind: Kind, id: &str, reason: Reason, words: &str) {
        let events: Vec<_> =
            self.controller.engine.events.iter().filter(|it| it.kind == kind && it.key == key(id)).collect();
        let is_told = events.iter().any(|event| event.reason == reason && event.message.contains(words));
        assert!(is_told, "{id} should have the event {reason}, {words:?}, but has {events:#?}");
        CHECKED.with_borrow_mut(|checked| checked.insert(reason));
    }

    #[track_caller]
    fn never_told(&self, reason: Reason) {
        assert_eq!(self.controller.engine.events.iter().find(|event| event.reason == reason), None);
    }
}
