//! What a decision gives back: the requests to make, in order, and what to tell people.

use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Resource, core::ApiResource};
use mooring_api::{Reason, condition::Verdict};
use serde::Serialize;
use serde_json::{Value, json};

use crate::index::{Flag, Key, Kind, Meta, Record, Row, Table};

/// One object, as it was when the decision was made.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Precondition {
    pub uid: String,
    pub version: u64,
}

impl From<&Meta> for Precondition {
    fn from(meta: &Meta) -> Self {
        Self { uid: meta.uid.clone(), version: meta.version }
    }
}

#[derive(Clone, Debug, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Verb {
    /// Reads the object, and abandons the plan unless it is still as seen.
    Confirm,
    Create(Value),
    /// A JSON merge patch that carries the UID and version seen.
    Patch(Value),
    PatchStatus(Value),
    Delete,
}

impl Verb {
    pub(crate) fn body(&self) -> Option<&Value> {
        match self {
            Self::Create(body) | Self::Patch(body) | Self::PatchStatus(body) => Some(body),
            Self::Confirm | Self::Delete => None,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub kind: Kind,
    /// The name is empty when the API server is to generate one.
    pub key: Key,
    pub seen: Option<Precondition>,
    pub verb: Verb,
    /// Published once the request has succeeded.
    pub events: Vec<Event>,
}

impl Request {
    pub(crate) fn confirm(kind: Kind, key: Key, seen: Option<&Meta>) -> Self {
        Self { kind, key, seen: seen.map(Precondition::from), verb: Verb::Confirm, events: Vec::new() }
    }

    pub(crate) fn then_note<T: Record>(&mut self, on: &Row<T>, reason: Reason, message: String) {
        let event = Event::warning(T::KIND, &on.meta, reason, message);
        self.events.push(Event { occasion: Some(on.meta.version), ..event });
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Event {
    pub kind: Kind,
    pub key: Key,
    pub uid: String,
    pub reason: Reason,
    pub message: String,
    /// Tells apart two like things that were done. A warning of a lasting state has none.
    pub occasion: Option<u64>,
}

impl Event {
    pub(crate) fn warning(kind: Kind, on: &Meta, reason: Reason, message: String) -> Self {
        let message = clip(message);
        Self { kind, key: on.key.clone(), uid: on.uid.clone(), reason, message, occasion: None }
    }
}

/// Plans that hold the same lock never run at once, and each is decided on the other's results.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lock {
    /// Binding, allocating and counting allowances in this class.
    Class(Key),
    Address(IpAddr),
    /// Choosing among the idle claims of this namespace.
    IdleClaims(String),
}

/// Why something is not so, for a condition or an event.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Problem {
    pub reason: Reason,
    pub message: String,
}

impl Problem {
    pub(crate) fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: clip(message.into()) }
    }

    pub(crate) fn verdict(self, type_: &'static str) -> Verdict {
        Verdict::fails(type_, self.reason, self.message)
    }
}

/// The verdict on a condition whose reason, when it holds, is `reason`.
pub(crate) fn verdict(type_: &'static str, reason: Reason, outcome: Result<String, Problem>) -> Verdict {
    outcome.map_or_else(|problem| problem.verdict(type_), |message| Verdict::holds(type_, reason, message))
}

/// Messages quote users' text, which can be longer than the API server accepts.
fn clip(mut message: String) -> String {
    const LONGEST: usize = 1000;
    if message.len() > LONGEST {
        message.truncate(message.floor_char_boundary(LONGEST));
        message.push_str("...");
    }
    message
}

/// A plan writes each object at most once: the write changes the index, which brings the next decision.
#[derive(Default)]
pub(crate) struct Plan {
    pub requests: Vec<Request>,
    /// Each is published when it first appears, and renewed while the task's plans have it.
    pub warnings: Vec<Event>,
    pub locks: Vec<Lock>,
    /// When to decide again even if nothing changes.
    pub revisit: Option<Timestamp>,
}

impl Plan {
    /// Makes the requests that follow depend on the cache being right about `key`.
    pub(crate) fn confirm<T: Record>(&mut self, table: &Table<T>, key: &Key) {
        self.requests.push(Request::confirm(T::KIND, key.clone(), table.get(key).map(|row| &row.meta)));
    }

    pub(crate) fn create<T: Record>(
        &mut self,
        namespace: &str,
        metadata: Value,
        spec: Value,
    ) -> &mut Request {
        self.create_whole::<T>(namespace, json!({ "metadata": metadata, "spec": spec }))
    }

    /// For a kind that has no `spec`.
    pub(crate) fn create_whole<T: Record>(&mut self, namespace: &str, mut object: Value) -> &mut Request {
        let key = Key::new(namespace, object["metadata"]["name"].as_str().unwrap_or_default());
        let ApiResource { api_version, kind, .. } = T::KIND.resource();
        (object["apiVersion"], object["kind"]) = (api_version.into(), kind.into());
        self.requests.push_mut(Request { verb: Verb::Create(object), ..Request::confirm(T::KIND, key, None) })
    }

    pub(crate) fn patch<T: Record>(&mut self, row: &Row<T>, patch: Value) -> &mut Request {
        self.change(row, Verb::Patch(guarded(patch, &row.meta)))
    }

    pub(crate) fn patch_status<T: Record>(&mut self, row: &Row<T>, status: Value) -> &mut Request {
        self.change(row, Verb::PatchStatus(guarded(json!({ "status": status }), &row.meta)))
    }

    /// Writes the status if it differs.
    pub(crate) fn set_status<T: Record, S: Serialize + PartialEq>(
        &mut self,
        row: &Row<T>,
        old: &S,
        new: &S,
    ) -> Option<&mut Request> {
        (old != new).then(|| self.patch_status(row, replacement(old, new)))
    }

    /// Adds or removes a finalizer, and returns whether it has planned a write.
    pub(crate) fn set_finalizer<T: Record>(&mut self, row: &Row<T>, finalizer: &str, wanted: bool) -> bool {
        let differs = row.meta.has_finalizer(finalizer) != wanted && !(wanted && row.meta.deleting);
        if differs {
            let finalizers = finalizers(&row.meta, finalizer, wanted);
            self.patch(row, json!({ "metadata": { "finalizers": finalizers } }));
        }
        differs
    }

    pub(crate) fn delete<T: Record>(&mut self, row: &Row<T>) -> &mut Request {
        self.change(row, Verb::Delete)
    }

    pub(crate) fn warn<T: Record>(&mut self, on: &Row<T>, reason: Reason, message: impl Into<String>) {
        self.warnings.push(Event::warning(T::KIND, &on.meta, reason, message.into()));
    }

    /// Warns of an annotation that should be `true` or `false`, and is `read`.
    pub(crate) fn check_flag<T: Record>(&mut self, on: &Row<T>, key: &str, read: &Flag) {
        if let Err(text) = read {
            let message = format!("{key} must be \"true\" or \"false\", not {text:?}");
            self.warn(on, Reason::InvalidAnnotation, message);
        }
    }

    /// Drops the confirmations if no write depends on them.
    pub(crate) fn clear_unless_writing(&mut self) {
        if self.requests.iter().all(|request| matches!(request.verb, Verb::Confirm)) {
            self.requests.clear();
        }
    }

    pub(crate) fn revisit_at(&mut self, time: Timestamp) {
        self.revisit = Some(self.revisit.map_or(time, |earlier| earlier.min(time)));
    }

    fn change<T: Record>(&mut self, row: &Row<T>, verb: Verb) -> &mut Request {
        self.requests
            .push_mut(Request { verb, ..Request::confirm(T::KIND, row.meta.key.clone(), Some(&row.meta)) })
    }
}

fn guarded(mut patch: Value, meta: &Meta) -> Value {
    patch["metadata"]["uid"] = meta.uid.clone().into();
    patch["metadata"]["resourceVersion"] = meta.version.to_string().into();
    patch
}

/// The merge patch that turns one flat object into another.
pub(crate) fn replacement<S: Serialize>(old: &S, new: &S) -> Value {
    let mut patch = json!(new);
    if let (Value::Object(old), Value::Object(members)) = (json!(old), &mut patch) {
        for (name, _) in old {
            members.entry(name).or_insert(Value::Null);
        }
    }
    patch
}

/// The object's finalizers, with or without one.
pub(crate) fn finalizers<'a>(meta: &'a Meta, finalizer: &'a str, wanted: bool) -> Vec<&'a str> {
    let others = meta.finalizers.iter().map(String::as_str).filter(|other| *other != finalizer);
    others.chain(wanted.then_some(finalizer)).collect()
}

impl<T: Record> Row<T> {
    pub(crate) fn as_owner(&self) -> OwnerReference {
        OwnerReference {
            api_version: T::Object::api_version(&()).into(),
            kind: T::Object::kind(&()).into(),
            name: self.meta.key.name().into(),
            uid: self.meta.uid.clone(),
            ..OwnerReference::default()
        }
    }

    pub(crate) fn as_controller(&self) -> OwnerReference {
        OwnerReference { controller: Some(true), ..self.as_owner() }
    }
}
