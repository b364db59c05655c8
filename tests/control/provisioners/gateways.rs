//! What a tenant may write on a Gateway and for Cilium, and what the plugin makes of both.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use lab::{
    Cluster, Lab,
    cluster::objects::*,
    eventually,
    fakes::controllers::gateway::{gateway, service_for},
};
use mooring_api::{
    Reason,
    keys::{annotation, label},
};
use serde_json::{Value, json};

use super::{CILIUM, INGRESS, tenant};

pub(super) async fn check(lab: &Lab) -> Result<()> {
    let tenant = tenant(lab, "t").await?;
    let claim = tenant.apply(claim("t/ip", json!({ "className": CILIUM.class }))).await?;
    let ip = tenant.bound(&claim).await?;
    fences(&tenant, ip).await?;

    // No controller serves this Gateway's class.
    let unserved = gateway("t/edge", None).with("spec.gatewayClassName", "unserved");
    let edge = tenant.apply(unserved.clone().annotated(annotation::CLAIM, "ip")).await?;
    let own = service_for(&edge).with("spec.loadBalancerClass", CILIUM.load_balancer_class);
    let labelled = own.clone().with("metadata.name", "labelled").with("metadata.ownerReferences", json!([]));
    tenant.apply(&labelled).await?;
    ensure!(tenant.event(&edge, Reason::GatewayHasNoService).await?.contains("gatewayClassName"));
    ensure!(tenant.says(&claim, "Associated", Reason::AssociationRejected).await?.contains("Gateway edge"));
    ensure!(plugin(lab, "list")?[0]["status"] == "AssociationRejected");
    let refusal = plugin(lab, "release ip").err().context("a claim that a Gateway names was released")?;
    ensure!(format!("{refusal:#}").contains("a Gateway names claim/ip"), "{refusal:#}");

    lab.admin.apply(&own).await?;
    tenant.shows(&own, INGRESS, ip.to_string()).await?;
    let labelled = tenant.shows(&labelled, INGRESS, Value::Null).await?;
    ensure!(labelled["metadata"]["annotations"].is_null(), "{labelled}");
    eventually("the plugin knows both", async || the_plugin_knows_both(lab, ip)).await?;

    lab.admin.apply(own.clone().with("metadata.name", "second")).await?;
    ensure!(tenant.event(&edge, Reason::GatewayHasSeveralServices).await?.contains("second"));
    tenant.shows(&own, INGRESS, ip.to_string()).await?;

    // An admin is exempt from the fence.
    let named = unserved.annotated(annotation::CLAIM, "ip").with("spec.addresses", json!([{ "value": ip }]));
    lab.admin.apply(&named).await?;
    ensure!(tenant.event(&edge, Reason::GatewayNamesAddresses).await?.contains("remove spec.addresses"));
    tenant.shows(&own, INGRESS, Value::Null).await?;
    tenant.apply(named.labelled("other", "edit")).await.map(drop)
}

async fn fences(tenant: &Cluster, ip: IpAddr) -> Result<()> {
    let (ip, refusal) = (ip.to_string(), "is not yours to set");
    let gateway = || gateway("t/fenced", None).with("spec.gatewayClassName", "unserved");
    let by_value = gateway().with("spec.addresses", json!([{ "value": ip }]));
    // The API server takes a moment to apply a policy to a kind that arrives after it.
    eventually("Gateways are fenced", async || {
        tenant.delete(&by_value).await?;
        tenant.refuses(by_value.clone(), refusal).await
    })
    .await?;

    let choices = annotation::ADDRESS_CHOICES.map(|key| ("annotations", key, &*ip));
    let marks =
        [("annotations", annotation::METALLB_PINNED, "true"), ("labels", label::CILIUM_PINNED, "true")];
    for (field, key, value) in choices.into_iter().chain(marks) {
        for (object, parent) in [
            (CILIUM.service("t/fenced"), "metadata"),
            (gateway(), "metadata"),
            (gateway(), "spec.infrastructure"),
        ] {
            tenant.refuses(object.with(&format!("{parent}.{field}"), json!({ key: value })), refusal).await?;
        }
    }
    let harmless = json!({ "annotations": { "example.com/a": "b" }, "labels": { "example.com/a": "b" } });
    tenant.apply(gateway().with("spec.infrastructure", harmless).with("spec.addresses", json!([]))).await?;
    tenant.refuses(by_value, refusal).await
}

fn run_plugin(lab: &Lab, line: &str) -> Result<Value> {
    Ok(serde_json::from_str(&lab.host("admin")?.sh(&format!("kubectl-mooring {line} -o json"))?)?)
}

/// Runs a tenant's command.
fn plugin(lab: &Lab, line: &str) -> Result<Value> {
    run_plugin(lab, &format!("{line} -n t --as tenant-of-t"))
}

fn the_plugin_knows_both(lab: &Lab, ip: IpAddr) -> Result<()> {
    let rows = plugin(lab, "list gateway/edge")?;
    let row = ["name", "attachedTo", "claim", "status"].map(|field| &rows[0][field]);
    ensure!(
        row == ["edge", "Gateway/edge", "ip", "Attached"] && rows[0]["addresses"] == json!([ip]),
        "{rows}"
    );

    let chain = run_plugin(lab, &format!("explain {ip}"))?;
    let mut links = chain["findings"].as_array().into_iter().flatten();
    ensure!(links.any(|link| link["subject"] == "Gateway"), "{chain}");

    let classes = run_plugin(lab, "classes")?;
    let cilium = classes.as_array().into_iter().flatten().find(|row| row["class"] == CILIUM.class);
    ensure!(cilium.is_some_and(|row| row["size"] == 14 && row["attached"] != 0), "{classes}");
    Ok(())
}
