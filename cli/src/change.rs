//! The writes that a command decides on, which are then either applied or printed.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt};
use jiff::{Span, SpanRelativeTo};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, Patch, PatchParams, PostParams, Preconditions},
};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    cluster::{Cluster, Kind, plain},
    output::{self, Output},
};

/// The options of every command that writes.
#[derive(clap::Args)]
pub(crate) struct Writing {
    /// Print the objects as YAML, and change nothing
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "client")]
    #[arg(value_parser = ["client"], value_name = "client", hide_possible_values = true)]
    dry_run: Option<String>,
    /// How long to wait for the result; 0s does not wait
    #[arg(long, default_value = "2m", value_parser = duration, value_name = "DURATION")]
    pub(crate) timeout: Duration,
}

impl Writing {
    pub(crate) fn is_dry_run(&self) -> bool {
        self.dry_run.is_some()
    }
}

pub(crate) fn duration(text: &str) -> Result<Duration, &'static str> {
    // Like kubectl, take a bare zero and no other bare number.
    let parsed = if text.trim() == "0" { Some(Span::new()) } else { text.trim().to_lowercase().parse().ok() };
    let exact = parsed.and_then(|span: Span| span.to_duration(SpanRelativeTo::days_are_24_hours()).ok());
    exact.and_then(|it| it.try_into().ok()).ok_or("write a duration such as 30s, 5m or 2d")
}

#[derive(Debug, PartialEq)]
pub(crate) enum Action {
    Create,
    /// A merge patch.
    Patch(Value),
    /// A merge patch that shields the object while its owner is deleted. A later step undoes it.
    Interim(Value),
    Delete,
}

#[derive(Debug)]
pub(crate) struct Step {
    pub(crate) action: Action,
    resource: ApiResource,
    object: DynamicObject,
}

impl Step {
    pub(crate) fn new<K: Kind + Serialize>(action: Action, object: &K) -> Self {
        let object = serde_json::from_value(json!(object)).expect("every kind has the shape of an object");
        Self { action, resource: ApiResource::erase::<K>(&()), object }
    }

    fn title(&self) -> String {
        format!("{}/{}", self.resource.kind.to_lowercase(), self.object.name_any())
    }

    /// The title, with the object's namespace if it has one.
    pub(crate) fn full_title(&self) -> String {
        let namespace = self.object.namespace().map(|namespace| format!(" in {namespace}"));
        self.title() + &namespace.unwrap_or_default()
    }

    fn verb(&self) -> &str {
        match self.action {
            Action::Create => "create",
            Action::Patch(_) | Action::Interim(_) => "change",
            Action::Delete => "delete",
        }
    }

    /// The object as it would be, without what the API server adds.
    pub(crate) fn outcome(&self) -> Option<Value> {
        let mut object = json!(self.object);
        match &self.action {
            Action::Create => {}
            Action::Patch(patch) => json_patch::merge(&mut object, patch),
            Action::Interim(_) | Action::Delete => return None,
        }
        let added = ["uid", "resourceVersion", "generation", "creationTimestamp", "managedFields"];
        let metadata: Value = added.into_iter().map(|field| (field, Value::Null)).collect();
        json_patch::merge(&mut object, &json!({ "metadata": metadata, "status": null }));
        Some(object)
    }

    pub(crate) fn undo_creation(&self) -> Option<Self> {
        let (resource, object) = (self.resource.clone(), self.object.clone());
        (self.action == Action::Create).then_some(Self { action: Action::Delete, resource, object })
    }

    /// `None` unless it patches a `K`.
    pub(crate) fn before_and_after<K: Kind>(&self) -> Option<(K, K)> {
        let read = |object| serde_json::from_value(object).ok();
        matches!(self.action, Action::Patch(_))
            .then(|| read(json!(self.object)).zip(read(self.outcome()?)))?
    }

    /// The UID keeps a patch or a deletion from landing on a successor of the same name.
    async fn apply(&self, cluster: &Cluster, dry_run: bool) -> Result<(), kube::Error> {
        let client = cluster.client.clone();
        let name = self.object.name_any();
        let uid = self.object.uid();
        let api: Api<DynamicObject> = match self.object.namespace() {
            Some(namespace) => Api::namespaced_with(client, &namespace, &self.resource),
            None => Api::all_with(client, &self.resource),
        };
        let field_manager = Some(env!("CARGO_PKG_NAME").into());
        match &self.action {
            Action::Create => {
                api.create(&PostParams { field_manager, dry_run }, &self.object).await.map(drop)
            }
            Action::Patch(patch) | Action::Interim(patch) => {
                let mut patch = patch.clone();
                patch["metadata"]["uid"] = uid.into();
                let parameters = PatchParams { field_manager, dry_run, ..PatchParams::default() };
                api.patch(&name, &parameters, &Patch::Merge(patch)).await.map(drop)
            }
            Action::Delete => {
                let preconditions = Preconditions { uid, resource_version: None };
                let parameters =
                    DeleteParams { dry_run, ..DeleteParams::background().preconditions(preconditions) };
                api.delete(&name, &parameters).await.map(drop)
            }
        }
    }
}

/// Applies the steps in order, and stops at the first that fails.
pub(crate) async fn apply(cluster: &Cluster, steps: &[Step]) -> Result<()> {
    for step in steps {
        let outcome = step.apply(cluster, false).await.map_err(plain);
        outcome.with_context(|| format!("cannot {} {}", step.verb(), step.title()))?;
    }
    Ok(())
}

/// A server-side dry run of each step, none of which may depend on another.
pub(crate) async fn dry_run_on_server(cluster: &Cluster, steps: &[Step]) -> Result<()> {
    let ask = async |step: &Step| {
        let outcome = step.apply(cluster, true).await.map_err(plain);
        outcome.with_context(|| format!("cannot {} {}", step.verb(), step.full_title()))
    };
    futures::stream::iter(steps).map(ask).buffered(16).try_collect().await
}

/// Prints the steps as manifests, with a comment for each deletion.
pub(crate) fn print(steps: &[Step], output: Output) -> Result<()> {
    if steps.is_empty() {
        output::note("Nothing would change.");
    }
    if output.is_json() {
        let items: Vec<_> = steps.iter().filter_map(Step::outcome).collect();
        let deleted = steps.iter().filter(|step| step.action == Action::Delete);
        deleted.for_each(|step| output::note(&format!("Would delete {}", step.title())));
        return output.show(&json!({ "apiVersion": "v1", "kind": "List", "items": items }), || Ok(()));
    }
    for step in steps {
        if let Some(object) = step.outcome() {
            output::line("---")?;
            output::document(&object)?;
        } else if step.action == Action::Delete {
            output::line(&format!("# would delete {}", step.title()))?;
        } else {
            output::line(&format!("# would first keep {} from going with its owner", step.title()))?;
        }
    }
    Ok(())
}
