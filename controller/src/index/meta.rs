//! What the index keeps of every object's metadata.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use mooring_api::{gateway::Gateway, keys::annotation::EXTERNAL_DNS};

/// An object's namespace and name. Cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Display)]
#[display("{}", _0.strip_prefix('/').unwrap_or(_0))]
pub(crate) struct Key(Arc<str>);

impl Key {
    pub(crate) fn new(namespace: &str, name: &str) -> Self {
        Self([namespace, "/", name].concat().into())
    }

    pub(crate) fn cluster(name: &str) -> Self {
        Self::new("", name)
    }

    pub(crate) fn of(meta: &ObjectMeta) -> Self {
        Self::new(meta.namespace.as_deref().unwrap_or_default(), meta.name.as_deref().unwrap_or_default())
    }

    /// Another name in the same namespace.
    pub(crate) fn sibling(&self, name: &str) -> Self {
        Self::new(self.namespace(), name)
    }

    /// Empty for a cluster-scoped object.
    pub(crate) fn namespace(&self) -> &str {
        self.0.split_once('/').map_or("", |(namespace, _)| namespace)
    }

    pub(crate) fn name(&self) -> &str {
        self.0.split_once('/').map_or("", |(_, name)| name)
    }
}

#[derive(Clone, Debug, educe::Educe)]
#[educe(PartialEq)]
pub(crate) struct Meta {
    pub key: Key,
    pub uid: String,
    /// The resourceVersion. Within one kind, a later write has a greater one. Its change alone wakes no task.
    #[educe(PartialEq(ignore))]
    pub version: u64,
    pub generation: Option<i64>,
    pub created: Timestamp,
    pub deleting: bool,
    pub finalizers: Box<[String]>,
    pub owners: Box<[OwnerReference]>,
}

impl Meta {
    pub(crate) fn parse(meta: &ObjectMeta) -> Self {
        Self {
            key: Key::of(meta),
            uid: meta.uid.clone().unwrap_or_default(),
            version: meta.resource_version.as_ref().and_then(|text| text.parse().ok()).unwrap_or(0),
            generation: meta.generation,
            created: meta.creation_timestamp.as_ref().map_or(Timestamp::UNIX_EPOCH, |time| time.0),
            deleting: meta.deletion_timestamp.is_some(),
            finalizers: meta.finalizers.as_deref().unwrap_or_default().into(),
            owners: meta.owner_references.as_deref().unwrap_or_default().into(),
        }
    }

    pub(crate) fn has_finalizer(&self, finalizer: &str) -> bool {
        self.finalizers.iter().any(|present| present == finalizer)
    }

    pub(crate) fn controller(&self) -> Option<&OwnerReference> {
        self.owners.iter().find(|owner| owner.controller == Some(true))
    }

    /// Whether the object says that an attachment made it.
    pub(crate) fn is_rendered(&self) -> bool {
        self.controller().is_some_and(|owner| owner.kind == "EndpointAttachment")
    }

    /// The controller, or else the Gateway that a Service was made for.
    pub(crate) fn maker(&self) -> Option<&OwnerReference> {
        self.controller().or_else(|| self.owners.iter().find(|owner| Gateway::is_controller(owner)))
    }

    /// Sorts the oldest first, and ties by name.
    pub(crate) fn seniority(&self) -> (Timestamp, &Key) {
        (self.created, &self.key)
    }
}

pub(super) fn label<'a>(meta: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    meta.labels.as_ref()?.get(key).map(String::as_str)
}

pub(super) fn annotation<'a>(meta: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    meta.annotations.as_ref()?.get(key).map(String::as_str)
}

/// The annotations of external-dns.
pub(super) fn for_dns(meta: &ObjectMeta) -> BTreeMap<String, String> {
    let is_for_dns = |(key, _): &(&String, _)| EXTERNAL_DNS.iter().any(|prefix| key.starts_with(prefix));
    meta.annotations
        .iter()
        .flatten()
        .filter(is_for_dns)
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}

/// Reads a name or a word whatever its letter case and surrounding spaces. Empty is absent.
pub(crate) fn word(text: Option<&str>) -> Option<String> {
    text.map(|text| text.trim().to_lowercase()).filter(|word| !word.is_empty())
}

/// An optional `true` or `false`, or else the text that is neither.
pub(crate) type Flag = Result<Option<bool>, String>;

pub(crate) fn flag(text: Option<&str>) -> Flag {
    word(text).map(|word| word.parse().map_err(|_| word)).transpose()
}
