//! Copies stored objects straight into etcd, as a restore from its snapshot would.
//!
//! To make them all through the API server would take a quarter of a million writes. So only the last
//! copy is tried there, in a dry run, which meets admission and the allocators with all the others in place.

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use k8s_openapi::ByteString;
use kube::{Client, core::Request};
use lab::{Lab, eventually};
use serde_json::Value;

/// The most that etcd takes in one transaction.
const PUTS_AT_ONCE: usize = 128;

/// A text that the model has, and the one that a copy has in its place.
pub(super) type Swap = (String, String);

/// The UID that copy number `n` has in place of the model's.
pub(super) fn uid_of_copy(model: &Value, n: u32) -> Swap {
    let uid = model["metadata"]["uid"].as_str().unwrap_or_default();
    (uid.into(), copied_uid(uid, n))
}

pub(super) fn copied_uid(uid: &str, n: u32) -> String {
    format!("{uid:.24}{n:012x}")
}

/// Stores copies `0..count` of the objects of `model`. Each has UIDs of its own, and the same list of swaps.
pub(super) async fn copy(
    lab: &Lab,
    model: &[Value],
    count: u32,
    swaps: impl Fn(u32) -> Vec<Swap>,
) -> Result<()> {
    let swaps = |n| model.iter().map(|object| uid_of_copy(object, n)).chain(swaps(n)).collect_vec();
    let seeder = Seeder::cut(model, &swaps(0))?;
    let etcd = &lab.admin.etcd()?;
    let batches = (0..count - 1).chunks(PUTS_AT_ONCE / model.len());
    let texts = batches.into_iter().map(|batch| batch.map(|n| seeder.fill(&swaps(n))).collect::<String>());
    let puts = stream::iter(texts).map(async |text| put(etcd, text.split('\n').tuples()).await);
    puts.buffer_unordered(2).try_collect::<()>().await?;

    let last = seeder.fill(&swaps(count - 1));
    for (_, object) in last.split('\n').tuples() {
        let object: Value = serde_json::from_str(object)?;
        eventually("the API server admits the last copy", async || lab.admin.try_create(&object).await)
            .await?;
    }
    put(etcd, last.split('\n').tuples()).await
}

async fn put(etcd: &Client, entries: impl Iterator<Item = (&str, &str)>) -> Result<()> {
    let mut puts = Vec::new();
    for (key, value) in entries {
        let [key, value] = [key, value].map(|text| serde_json::to_string(&ByteString(text.into())));
        puts.push(format!(r#"{{"requestPut": {{"key": {}, "value": {}}}}}"#, key?, value?));
    }
    let transaction = format!(r#"{{"success": [{}]}}"#, puts.join(","));
    let request = Request::new("/v3/kv/txn").create(&Default::default(), transaction.into())?;
    etcd.request_text(request).await.map(drop).context("writing to etcd")
}

/// Each object's key and JSON on lines of their own, as pieces of text with the number of a swap after each.
struct Seeder(Vec<(String, Option<usize>)>);

impl Seeder {
    fn cut(model: &[Value], swaps: &[Swap]) -> Result<Self> {
        let mut text = String::new();
        for mut object in model.iter().cloned() {
            object["metadata"]["resourceVersion"] = "".into();
            text += &format!("{}\n{object}\n", storage_key(&object));
        }
        for (old, _) in swaps {
            ensure!(!old.is_empty() && text.contains(old), "the model's objects no longer have {old:?}");
        }
        let (mut pieces, mut rest) = (Vec::new(), text.as_str());
        loop {
            let found = swaps.iter().enumerate().filter_map(|(swap, (old, _))| Some((rest.find(old)?, swap)));
            let Some((at, swap)) = found.min() else { break };
            pieces.push((rest[..at].into(), Some(swap)));
            rest = &rest[at + swaps[swap].0.len()..];
        }
        pieces.push((rest.into(), None));
        Ok(Self(pieces))
    }

    fn fill(&self, swaps: &[Swap]) -> String {
        self.0
            .iter()
            .flat_map(|(text, swap)| [text.as_str(), swap.map_or("", |swap| &swaps[swap].1)])
            .collect()
    }
}

fn storage_key(object: &Value) -> String {
    let [api_version, kind, namespace, name] =
        ["/apiVersion", "/kind", "/metadata/namespace", "/metadata/name"]
            .map(|field| object.pointer(field).and_then(Value::as_str).unwrap_or_default());
    let custom_group =
        api_version.split_once('/').map(|(group, _)| group).filter(|it| !it.ends_with(".k8s.io"));
    let folder = match kind {
        "Service" => "services/specs".into(),
        "IPAddress" => "ipaddresses".into(),
        _ => format!("{}s", kind.to_lowercase()),
    };
    let parts = ["/registry", custom_group.unwrap_or_default(), &folder, namespace, name];
    parts.into_iter().filter(|part| !part.is_empty()).join("/")
}
