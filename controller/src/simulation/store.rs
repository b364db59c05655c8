//! As much of the API server as the decisions rely on: versions, preconditions, finalizers and watches.

use std::collections::BTreeMap;

use jiff::Timestamp;
use mooring_api::keys::annotation;
use serde_json::{Value, json};

use crate::{
    decision::{Precondition, Request, Verb},
    engine::Reply,
    index::{Change, Key, Kind, Meta, Observed, Record},
};

#[derive(Clone)]
pub(super) struct Stored {
    pub object: Value,
    pub observed: Observed,
}

#[derive(Default)]
pub(super) struct Store {
    pub objects: BTreeMap<(Kind, Key), Stored>,
    /// Every change so far, for watches to replay.
    pub log: BTreeMap<Kind, Vec<Change>>,
    pub version: u64,
    /// How many objects have been made. Unlike versions, UIDs never come round again.
    pub made: u64,
    pub now: Timestamp,
    /// Breaks the allocation lock: an address whose name is taken is given another.
    pub renames_clashes: bool,
    /// Refuses to create or delete objects of this kind, as a quota or a policy would.
    pub refuses: Option<Kind>,
}

impl Store {
    pub(super) fn get(&self, kind: Kind, key: &Key) -> Option<&Stored> {
        self.objects.get(&(kind, key.clone()))
    }

    pub(super) fn all(&self, kind: Kind) -> impl Iterator<Item = &Stored> {
        let from = self.objects.range((kind, Key::cluster(""))..);
        from.take_while(move |((of, _), _)| *of == kind).map(|(_, stored)| stored)
    }

    pub(super) fn parsed<T: Record>(&self) -> impl Iterator<Item = (&Meta, &T)> {
        self.all(T::KIND).map(|Stored { observed, .. }| {
            (&observed.meta, observed.body.as_ref().unwrap().downcast_ref().unwrap())
        })
    }

    pub(super) fn snapshot(&self) -> Self {
        Self { objects: self.objects.clone(), version: self.version, ..Self::default() }
    }

    /// No watch tells of it. Without a revision bump, the versions since the snapshot are used again.
    pub(super) fn roll_back(&mut self, snapshot: Self, bumps_revision: bool) {
        self.objects = snapshot.objects;
        self.version = if bumps_revision { self.version + 1000 } else { snapshot.version };
    }

    pub(super) fn perform(&mut self, Request { kind, key, seen, verb, .. }: &Request) -> Reply {
        if self.refuses == Some(*kind) && matches!(verb, Verb::Create(_) | Verb::Delete) {
            return Reply::Refused("exceeded quota".into());
        }
        let present = self.get(*kind, key).map(|stored| &stored.observed);
        match (verb, present) {
            (Verb::Create(object), _) => self.create(*kind, key, object.clone()),
            (_, None) => Reply::Gone,
            (Verb::Confirm, Some(present)) => Reply::Object(present.clone()),
            (_, Some(present)) if *seen != Some(Precondition::from(&present.meta)) => Reply::Conflict,
            (Verb::Patch(patch) | Verb::PatchStatus(patch), _) => self.patch(*kind, key, patch),
            (Verb::Delete, _) => self.delete(*kind, key),
        }
    }

    pub(super) fn create(&mut self, kind: Kind, key: &Key, mut object: Value) -> Reply {
        let metadata = &mut object["metadata"];
        let name = match metadata["generateName"].as_str() {
            // Not in order of age, like the real ones.
            Some(prefix) => format!("{prefix}{:05}", self.made * 7919 % 100_000),
            None if self.get(kind, key).is_none() => key.name().into(),
            None if self.renames_clashes && kind == Kind::Address => {
                format!("{}-{}", key.name(), self.version)
            }
            None => return Reply::Conflict,
        };
        let key = key.sibling(&name);
        metadata["name"] = name.into();
        metadata["namespace"] = Some(key.namespace()).filter(|namespace| !namespace.is_empty()).into();
        self.made += 1;
        metadata["uid"] = format!("uid-{}", self.made).into();
        metadata["creationTimestamp"] = json!(self.now);
        metadata["generation"] = 1.into();
        if kind == Kind::Service && object["spec"]["ipFamilies"].is_null() {
            object["spec"]["ipFamilies"] = json!(["IPv4"]);
        }
        self.write(kind, key, object)
    }

    pub(super) fn patch(&mut self, kind: Kind, key: &Key, patch: &Value) -> Reply {
        let Some(Stored { object: old, observed }) = self.get(kind, key) else { return Reply::Gone };
        let mut object = old.clone();
        json_patch::merge(&mut object, patch);
        if object == *old {
            return Reply::Object(observed.clone());
        }
        if object["spec"] != old["spec"] {
            object["metadata"]["generation"] =
                observed.meta.generation.map(|generation| generation + 1).into();
        }
        self.write(kind, key.clone(), object)
    }

    /// Changes the spec with no new generation, as a schema does that lacks a field.
    pub(super) fn prune(&mut self, kind: Kind, key: &Key, patch: &Value) {
        let mut object = self.get(kind, key).expect("an object to prune").object.clone();
        json_patch::merge(&mut object, patch);
        self.write(kind, key.clone(), object);
    }

    pub(super) fn delete(&mut self, kind: Kind, key: &Key) -> Reply {
        self.patch(kind, key, &json!({ "metadata": { "deletionTimestamp": Timestamp::UNIX_EPOCH } }))
    }

    /// Deletes an object and takes its finalizers off, before any controller can answer.
    pub(super) fn force_delete(&mut self, kind: Kind, key: &Key) {
        let metadata = json!({ "deletionTimestamp": Timestamp::UNIX_EPOCH, "finalizers": null });
        self.patch(kind, key, &json!({ "metadata": metadata }));
    }

    fn write(&mut self, kind: Kind, key: Key, mut object: Value) -> Reply {
        self.version += 1;
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
        let observed = kind.decode(&object);
        let log = self.log.entry(kind).or_default();
        if observed.meta.deleting && observed.meta.finalizers.is_empty() {
            log.push(Change::Deleted(observed.meta));
            self.objects.remove(&(kind, key));
            return Reply::Gone;
        }
        log.push(Change::Applied(observed.clone()));
        self.objects.insert((kind, key), Stored { object, observed: observed.clone() });
        Reply::Object(observed)
    }

    /// Plays the garbage collector, which the chart's policy keeps from what has just been restored.
    pub(super) fn collect_garbage(&mut self) {
        let exists = |uid: &str| self.objects.values().any(|stored| stored.observed.meta.uid == uid);
        let orphans = self.objects.iter().filter(|((kind, _), Stored { observed, object })| {
            let owners = &observed.meta.owners;
            let is_restored = || {
                object["metadata"]["annotations"][annotation::UID]
                    .as_str()
                    .is_some_and(|uid| uid != observed.meta.uid)
            };
            *kind != Kind::Pod
                && !owners.is_empty()
                && !owners.iter().any(|owner| exists(&owner.uid))
                && !is_restored()
        });
        for (kind, key) in orphans.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.delete(kind, &key);
        }
    }

    /// Plays the agents, who program all that they are asked to.
    pub(super) fn confirm_maps(&mut self) {
        let unconfirmed = self
            .all(Kind::NatMap)
            .filter(|map| map.object["status"]["observedGeneration"] != map.object["metadata"]["generation"]);
        let report = |Stored { object, observed }: &Stored| {
            let outcome = |entry: &Value| {
                json!({
                    "address": entry["address"],
                    "serviceUID": entry["service"]["uid"],
                    "digest": entry["digest"],
                    "egress": entry["egress"],
                })
            };
            let addresses: Vec<_> =
                object["spec"]["addresses"].as_array().into_iter().flatten().map(outcome).collect();
            let peers = object["spec"]["peers"].as_array().filter(|_| object["spec"]["role"] == "Active");
            let has_flows_of = peers.cloned().unwrap_or_default();
            (
                observed.meta.key.clone(),
                json!({ "status": { "observedGeneration": observed.meta.generation, "addresses": addresses, "hasFlowsOf": has_flows_of } }),
            )
        };
        for (key, patch) in unconfirmed.map(report).collect::<Vec<_>>() {
            self.patch(Kind::NatMap, &key, &patch);
        }
    }
}
