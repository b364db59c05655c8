//! Cozystack's own definitions of our kinds, installed before or after the chart.

use anyhow::{Context, Result, ensure};
use lab::{API_VERSION, Lab, cluster::objects::object, eventually};
use serde_json::{Value, json};

use crate::{pages::Reader, plugin::Plugin};

const PAGE: &str = "docs/neighbours.md";
const SOURCES: &str = "/spec/loadBalancer/sourceRanges";

/// Needs a cluster without the chart, and leaves one with it.
pub(crate) async fn no_filter_is_lost_whoever_comes_first(lab: &Lab) -> Result<()> {
    let (reader, admin) = (Reader::new(lab)?, Plugin::of_cluster_admin(lab)?);
    install_upstreams(lab)?;
    lab.crds_established().await?;
    admin.says(4, "preflight", "attachments.enabled=false")?;
    let refusal = reader.install("").err().context("the chart installs beside another's CRDs")?;
    ensure!(refusal.to_string().contains("set attachments.enabled=false"), "{refusal}");

    reader.follow(PAGE, "Leave the kinds to Cozystack").await?;
    let arguments = lab.kubectl(&["get", "deployments", "--all-namespaces", "-ojsonpath={..args}"])?;
    ensure!(arguments.contains("--attachments=false") && arguments.contains("--ledger=false"), "{arguments}");
    let run = admin.shell("kubectl mooring preflight")?;
    ensure!(matches!(run.status, Some(0 | 4)) && !run.out.contains("ForeignCRD"), "{run:?}");
    install_upstreams(lab).context("upstream cannot upgrade its own")?;

    reader.follow(PAGE, "Take the kinds over").await?;
    reader.install("").context("a later upgrade")?;
    lab.admin.namespace("t").await?;
    let spec = json!({
        "applicationRef": {"kind": "VMInstance", "name": "vm"},
        "endpoint": {"serviceName": "vm-instance-vm"},
        "loadBalancer": {"method": "WholeIP", "sourceRanges": ["192.0.2.0/24"]},
    });
    let attachment = object(API_VERSION, "EndpointAttachment", "t/filtered", spec);
    eventually("our schema is served", async || {
        lab.admin.apply(&attachment).await?.pointer(SOURCES).map(drop).context("the filter is pruned")
    })
    .await?;

    let is_guarded = async |plural: &str, words: &str| {
        eventually("the narrower schema is refused", async || {
            let refusal = apply_upstreams(lab, plural, "--dry-run=server").err().context("it is admitted")?;
            ensure!(refusal.to_string().contains(words), "{refusal}");
            Ok(())
        })
        .await
    };
    is_guarded("ipaddressclasses", "would drop spec.allowances").await?;
    is_guarded("endpointattachments", "would drop spec.loadBalancer.sourceRanges").await?;
    reader.install("--set ledger.enabled=false,attachments.enabled=false")?;
    eventually("classes are handed over", async || apply_upstreams(lab, "ipaddressclasses", "")).await?;
    is_guarded("endpointattachments", "would drop spec.loadBalancer.sourceRanges").await?;
    ensure!(lab.admin.get(&attachment).await?.pointer(SOURCES).is_some());

    lab.admin.delete(&attachment).await?;
    reader.install("--set ledger.enabled=false,attachments.enabled=false")?;
    eventually("attachments are handed over", async || install_upstreams(lab)).await
}

const KINDS: [(&str, &str, &str); 4] = [
    ("endpointattachments", "EndpointAttachment", "Namespaced"),
    ("ipaddressclaims", "IPAddressClaim", "Namespaced"),
    ("ipaddressclasses", "IPAddressClass", "Cluster"),
    ("ipaddresses", "IPAddress", "Cluster"),
];

fn install_upstreams(lab: &Lab) -> Result<()> {
    KINDS.iter().try_for_each(|(plural, ..)| apply_upstreams(lab, plural, ""))
}

/// As Flux does: by force, whoever owns the CRD. The schema has upstream's outline, and none of our fields.
fn apply_upstreams(lab: &Lab, plural: &str, flags: &str) -> Result<()> {
    let (_, kind, scope) = KINDS.iter().find(|(name, ..)| *name == plural).context("no such kind")?;
    let fields = |properties: Value| json!({"type": "object", "properties": properties});
    let text = json!({"type": "string"});
    let spec = fields(json!({"provisioner": text, "loadBalancer": fields(json!({"method": text}))}));
    let version = json!({
        "name": "v1alpha1", "served": true, "storage": true,
        "schema": {"openAPIV3Schema": fields(json!({"spec": spec}))},
    });
    let crd = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": format!("{plural}.local.sdn.cozystack.io"),
            "labels": {"app.kubernetes.io/managed-by": "Helm"},
            "annotations": {"meta.helm.sh/release-name": "cozystack", "meta.helm.sh/release-namespace": "cozy-system"},
        },
        "spec": {
            "group": "local.sdn.cozystack.io", "scope": scope,
            "names": {"kind": kind, "plural": plural}, "versions": [version],
        },
    });
    let apply =
        format!("kubectl apply --server-side --force-conflicts --field-manager=helm-controller {flags} -f -");
    lab.host("admin")?.feed(&["sh", "-c", &apply], &crd.to_string()).map(drop)
}
