//! `suspend`, and the `resume` that undoes it: for an address, a VM or a tenant.

mod settled;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use mooring_api::{
    address::IPAddress,
    keys::{annotation, label},
    nat::{Workload, WorkloadKind},
    suspension::Suspensions,
};
use serde_json::{Value, json};
use settled::Scope;

use super::flows;
use crate::{
    change::{self, Action, Step, Writing},
    cluster::{self, Cluster, is_forbidden, plain},
    output::{self, Output},
    progress,
    selector::Selector,
};

/// What Cozystack puts before the name that a tenant gives its VM.
const COZYSTACK_VM: &str = "vm-instance-";
/// Of the part of an annotation's key that holds a VM's name.
const LONGEST_VM_NAME: usize = 63;
const LONGEST_REASON: usize = 500;

#[derive(clap::Args)]
#[group(id = "subject", required = true, multiple = false)]
pub(super) struct Subject {
    /// The address; or its name, with --namespace
    address: Option<Selector>,
    /// All outside traffic of this VM of --namespace, with or without an address
    #[arg(long, value_parser = cluster::name, value_name = "NAME")]
    vm: Option<String>,
    /// All outside traffic of this namespace and of its Cozystack sub-tenants
    #[arg(long, value_parser = cluster::name, value_name = "NAMESPACE")]
    tenant: Option<String>,
}

#[derive(clap::Args)]
pub(crate) struct Suspend {
    #[command(flatten)]
    subject: Subject,
    /// Why. The tenant reads this
    #[arg(long, value_parser = reason, value_name = "TEXT")]
    reason: String,
    /// Also stop announcing the address, and offer it to BGP as a blackhole route
    #[arg(long, conflicts_with_all = ["vm", "tenant"])]
    blackhole: bool,
    #[command(flatten)]
    writing: Writing,
}

/// On one line, since the API server puts it into its refusals.
fn reason(text: &str) -> Result<String, String> {
    let reason = text.split_whitespace().join(" ");
    match reason.chars().count() {
        1..=LONGEST_REASON => Ok(reason),
        _ => Err(format!("write a reason of 1 to {LONGEST_REASON} characters")),
    }
}

impl Suspend {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        let order = Order { reason: &self.reason, blackhole: self.blackhole };
        self.subject.set(Some(order), cluster, &self.writing, output).await
    }
}

#[derive(Clone, Copy)]
pub(super) struct Order<'a> {
    reason: &'a str,
    blackhole: bool,
}

struct Change {
    /// Each with the name of what it suspends or resumes.
    steps: Vec<(String, Step)>,
    scope: Scope,
}

impl Subject {
    /// Without an `order`, lifts the suspension.
    pub(super) async fn set(
        self,
        order: Option<Order<'_>>,
        cluster: &Cluster,
        writing: &Writing,
        output: Output,
    ) -> Result<()> {
        let Change { steps, scope } = match (self.address, self.vm, self.tenant) {
            (Some(address), ..) => of_addresses(&find_addresses(cluster, &address).await?, order),
            (_, Some(vm), _) => of_vm(cluster, &vm, order).await?,
            (.., Some(tenant)) => of_tenant(&cluster.list().await?, &tenant, order)?,
            (None, None, None) => bail!("name an address, a --vm or a --tenant"),
        };
        let (names, steps): (Vec<_>, Vec<_>) = steps.into_iter().unzip();
        if writing.is_dry_run() {
            return change::print(&steps, output);
        }
        change::apply(cluster, &steps).await.map_err(|error| match scope {
            Scope::Namespaces(_) if is_forbidden(&error) => error.context(
                "--vm and --tenant need the right to patch Namespaces, beside the admin ClusterRole",
            ),
            _ => error,
        })?;
        progress::wait("the nodes", writing.timeout, async || settled::obstacle(cluster, &scope).await)
            .await?;
        let verb = if order.is_some() { "Suspended" } else { "Resumed" };
        output.show(&json!({ verb.to_lowercase(): names }), || {
            names.iter().try_for_each(|name| output::line(&format!("{verb} {name}")))
        })
    }
}

fn patch_metadata<K: cluster::Kind + serde::Serialize>(object: &K, metadata: Value) -> Step {
    Step::new(Action::Patch(json!({ "metadata": metadata })), object)
}

async fn find_addresses(cluster: &Cluster, selector: &Selector) -> Result<Vec<IPAddress>> {
    let wanted = flows::addresses(cluster, selector).await?;
    let mut records: Vec<IPAddress> = cluster.list().await?;
    records.retain(|record| record.allocation().is_some_and(|own| wanted.iter().any(|&it| own.holds(it))));
    ensure!(
        !records.is_empty(),
        "{selector} has no IPAddress; reserve it with `kubectl mooring adopt`, or name its --vm or --tenant"
    );
    Ok(records)
}

fn of_addresses(records: &[IPAddress], order: Option<Order>) -> Change {
    let annotations = match order {
        None => json!({ annotation::SUSPENDED: null, annotation::BLACKHOLE: null }),
        // A new reason leaves a blackhole in place.
        Some(Order { reason, blackhole: false }) => json!({ annotation::SUSPENDED: reason }),
        Some(Order { reason, blackhole: true }) => {
            json!({ annotation::SUSPENDED: reason, annotation::BLACKHOLE: "true" })
        }
    };
    let step =
        |it: &IPAddress| (it.spec.address.clone(), patch_metadata(it, json!({ "annotations": annotations })));
    Change {
        steps: records.iter().map(step).collect(),
        scope: Scope::Addresses(records.iter().filter_map(IPAddress::allocation).collect()),
    }
}

fn named<'a>(namespaces: &'a [Namespace], name: &str) -> Result<&'a Namespace> {
    let found = namespaces.iter().find(|it| it.name_any() == name);
    found.with_context(|| {
        format!("there is no namespace {name}; `kubectl mooring list -A` shows who holds what")
    })
}

fn is_below(namespace: &Namespace, tenant: &str) -> bool {
    namespace.labels().contains_key(&format!("{}{tenant}", label::TENANT))
}

/// A sub-tenant that was suspended in its own right keeps that suspension through its ancestor's, and so do
/// the tenants below it, whichever of the two came first.
fn of_tenant(namespaces: &[Namespace], tenant: &str, order: Option<Order>) -> Result<Change> {
    let own = named(namespaces, tenant)?;
    let is_suspended_ancestor = |other: &&Namespace| {
        other.name_any() != tenant
            && other.labels().contains_key(label::SUSPENDED)
            && is_below(own, &other.name_any())
    };
    if let Some(ancestor) = namespaces.iter().find(is_suspended_ancestor).filter(|_| order.is_none()) {
        bail!("{tenant} belongs to {}, which is suspended; resume that first", ancestor.name_any());
    }
    let follows = |other: &&Namespace| match other.labels().get(label::SUSPENDED) {
        Some(cause) if cause == tenant => true,
        cause => order.is_some() && is_below(other, tenant) && cause.is_none_or(|it| is_below(own, it)),
    };
    let below = namespaces.iter().filter(|other| other.name_any() != tenant).filter(follows);
    let all = [own].into_iter().chain(below).collect_vec();
    let metadata = json!({
        "labels": { label::SUSPENDED: order.map(|_| tenant) },
        "annotations": { annotation::SUSPENSION_REASON: order.map(|it| it.reason) },
    });
    let step =
        |it: &&Namespace| (format!("namespace {}", it.name_any()), patch_metadata(*it, metadata.clone()));
    Ok(Change {
        steps: all.iter().map(step).collect(),
        scope: Scope::Namespaces(all.iter().map(|it| it.name_any()).collect()),
    })
}

async fn of_vm(cluster: &Cluster, name: &str, order: Option<Order<'_>>) -> Result<Change> {
    let namespaces = cluster.list().await?;
    let namespace = named(&namespaces, cluster.namespace())?;
    let suspended = Suspensions::of(&namespace.metadata).vms;
    for vm in [name.into(), format!("{COZYSTACK_VM}{name}")] {
        if suspended.contains_key(&vm) || (order.is_some() && exists(cluster, &vm).await?) {
            ensure!(vm.len() <= LONGEST_VM_NAME, "the name {vm} is too long to record; suspend its --tenant");
            let annotations =
                json!({ format!("{}{vm}", annotation::SUSPENDED_VM): order.map(|it| it.reason) });
            let step = patch_metadata(namespace, json!({ "annotations": annotations }));
            return Ok(Change {
                steps: vec![(format!("VM {}/{vm}", cluster.namespace()), step)],
                scope: Scope::Namespaces(vec![cluster.namespace().into()]),
            });
        }
    }
    let state = if order.is_some() { "" } else { "suspended " };
    bail!("namespace {} has no {state}VM {name}; check --namespace", cluster.namespace())
}

/// A stopped VM has no pod, and a bare VirtualMachineInstance no VirtualMachine.
async fn exists(cluster: &Cluster, vm: &str) -> Result<bool> {
    let pods: Vec<Pod> = cluster.list_in(Some(cluster.namespace())).await?;
    let runs_it = |it: Workload| it.kind == WorkloadKind::VirtualMachineInstance && it.name == vm;
    if pods.iter().map(|pod| Workload::of_pod(&pod.metadata)).any(runs_it) {
        return Ok(true);
    }
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("kubevirt.io", "v1", "VirtualMachine"));
    let api = Api::<DynamicObject>::namespaced_with(cluster.client.clone(), cluster.namespace(), &kind);
    match api.get(vm).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(false),
        found => found.map(|_| true).map_err(plain),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sub_tenants_follow_their_ancestor_unless_they_have_a_suspension_of_their_own() {
        let namespace = |name: &str, cause: Option<&str>| {
            let mut labels = json!({ format!("{}{name}", label::TENANT): "" });
            if name != "b" {
                labels[format!("{}a", label::TENANT)] = "".into();
            }
            cause.into_iter().for_each(|cause| labels[label::SUSPENDED] = cause.into());
            serde_json::from_value(json!({ "metadata": { "name": name, "labels": labels } })).unwrap()
        };
        let changed = |cause, order| {
            let all = [("a", cause), ("a-1", cause), ("a-2", Some("a-2")), ("b", None)];
            let change = of_tenant(&all.map(|(name, cause)| namespace(name, cause)), "a", order).unwrap();
            change.steps.into_iter().map(|(name, _)| name).join(", ")
        };
        let order = Order { reason: "spam", blackhole: false };
        assert_eq!(changed(None, Some(order)), "namespace a, namespace a-1");
        assert_eq!(changed(Some("a"), None), "namespace a, namespace a-1");
        let both = [namespace("a", Some("a")), namespace("a-2", Some("a-2"))];
        assert!(of_tenant(&both, "a-2", None).is_err_and(|it| it.to_string().contains("resume that first")));
    }

    #[test]
    fn a_sub_tenants_suspension_takes_those_below_it_over_from_its_ancestors() {
        let namespace = |line: &[&str], cause: &str| -> Namespace {
            let mut labels: Value = line.iter().map(|it| (format!("{}{it}", label::TENANT), "")).collect();
            labels[label::SUSPENDED] = cause.into();
            serde_json::from_value(json!({ "metadata": { "name": line.last(), "labels": labels } })).unwrap()
        };
        let all = [
            namespace(&["a"], "a"),
            namespace(&["a", "b"], "a"),
            namespace(&["a", "b", "c"], "a"),
            namespace(&["a", "b", "d"], "d"),
            namespace(&["a", "e"], "a"),
        ];
        let change = of_tenant(&all, "b", Some(Order { reason: "spam", blackhole: false })).unwrap();
        assert_eq!(change.steps.into_iter().map(|(name, _)| name).join(", "), "namespace b, namespace c");
    }

    #[test]
    fn a_reason_becomes_one_line() {
        assert_eq!(reason(" report\r\n 4711 ").unwrap(), "report 4711");
        assert!(reason(" \n").is_err() && reason(&"x".repeat(501)).is_err());
    }
}
