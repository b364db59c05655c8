//! What the CRDs refuse at write time, and whom the admission policies spare.

use anyhow::{Result, ensure};
use lab::{API_VERSION, Builder, Lab, cluster::objects::*, eventually};
use serde_json::{Value, json};

use crate::scenarios::scenarios;

fn attachment(name: &str, load_balancer: Value) -> Value {
    let application = json!({ "kind": "VMInstance", "name": "vm" });
    let spec = json!({
        "applicationRef": application,
        "endpoint": { "serviceName": "vm" },
        "loadBalancer": load_balancer,
    });
    object(API_VERSION, "EndpointAttachment", &format!("default/{name}"), spec)
}

scenarios! {
    builder:
    malformed_and_immutable_ledger_fields_are_refused,
    malformed_and_immutable_attachment_fields_are_refused,
    the_policy_spares_whom_its_values_name,
}

fn builder() -> Builder {
    Lab::builder()
        .nodes(0)
        .without_agents()
        .without_controller()
        .without_cozystack()
        .set("admissionPolicy.enabled=true,admissionPolicy.namespaceSelector.matchLabels.tenant=yes")
        .set("admissionPolicy.allowedUsernames={tenant-of-trusted}")
}

async fn malformed_and_immutable_ledger_fields_are_refused(lab: &Lab) -> Result<()> {
    let api = &lab.admin;
    let (class, address) = (class("c", &["192.0.2.0/24"]), address("192.0.2.7".parse()?, "c"));
    let stored = api
        .apply(
            class
                .clone()
                .with("spec.releaseDelay", "1h30m")
                .with("spec.limits", json!({ "bitsPerSecond": "2.5G", "packetsPerSecond": 50_000 }))
                .with("spec.parameters.any", json!({ "thing": 1 })),
        )
        .await?;
    ensure!(
        stored["spec"]["reclaimPolicy"] == "Retain" && stored["spec"]["parameters"]["any"]["thing"] == 1,
        "{stored}"
    );
    api.apply(&address).await?;
    let bare = json!({
        "apiVersion": API_VERSION,
        "kind": "IPAddressClaim",
        "metadata": { "namespace": "default", "name": "bare" },
    });
    ensure!(api.apply(bare).await?["spec"]["family"] == "IPv4");

    for (wrong, words) in [
        (class.clone().with("spec.provisioner", "other"), "provisioner is immutable"),
        (class.clone().with("spec.delivery", "Routed"), "delivery is immutable"),
        (class.clone().with("spec.releaseDelay", "30d"), "such as 720h"),
        (class.clone().with("spec.limits.bitsPerSecond", "100m"), "such as 500, 20k"),
        (class.clone().with("spec.limits.bitsPerSecond", "100Mbit"), "with no unit"),
        (class.clone().with("spec.limits.packetsPerSecond", 0), "from 1 to 100G"),
        (class.clone().with("spec.limits.newFlowsPerSecond", "0.0001k"), "from 1 to 100G"),
        (address.clone().with("spec.overrides.limits.bitsPerSecond", "1G"), "overrides.namespace: Required"),
        (class.with("spec.allowances", json!([{ "maxAddresses": -1 }])), "greater than or equal to 0"),
        (address.clone().with("spec.address", "192.0.2.8"), "address is immutable"),
        (address.clone().with("spec.source.providerRef.id", "eip"), "exactly one of"),
        (address.with("spec.claimRef.name", "x"), "claimRef.namespace: Required"),
        (claim("default/x", json!({ "family": "IPv5" })), "\"Dual\""),
    ] {
        api.refuses(wrong, words).await?;
    }
    Ok(())
}

async fn malformed_and_immutable_attachment_fields_are_refused(lab: &Lab) -> Result<()> {
    let api = &lab.admin;
    for (wrong, words) in [
        (json!({ "className": "c", "claimName": "x" }), "not both"),
        (json!({ "method": "PortList" }), "needs ports or extraPorts"),
        (json!({ "method": "WholeIP", "allowICMP": true }), "allowICMP needs"),
        (json!({ "extraPorts": [{ "port": 53 }] }), "extraPorts needs"),
        (
            json!({ "method": "PortList", "extraPorts": [{ "port": 53, "endPort": 52 }] }),
            "endPort must not be below",
        ),
        (json!({ "egress": "Primary" }), "egress needs a method"),
        (json!({ "ports": [0] }), "greater than or equal to 1"),
        (json!({ "ports": [80, 80] }), "uplicate"),
        (json!({ "ports": (1..=257).collect::<Vec<_>>() }), "at most 256"),
        (json!({ "sourceRanges": ["192.0.2.1/24"] }), "host bits"),
        (json!({ "sourceRanges": ["office"] }), "must be a CIDR"),
    ] {
        api.refuses(attachment("wrong", wrong), words).await?;
    }
    api.apply(attachment("written", json!({ "sourceRanges": [" 2001:0DB8:0:0::/64 ", "192.0.2.10"] })))
        .await?;

    let stored = api.apply(attachment("bare", json!({}))).await?;
    ensure!(stored["spec"]["applicationRef"]["group"] == "apps.cozystack.io", "{stored}");
    for (field, value, other) in
        [("className", "c", "d"), ("claimName", "x", "y"), ("family", "IPv4", "Dual")]
    {
        let (name, words) = (field.to_lowercase(), format!("{field} is immutable"));
        api.apply(attachment(&name, json!({ field: value }))).await?;
        api.refuses(attachment(&name, json!({ field: other })), &words).await?;
        api.refuses(attachment(&name, json!({ "ports": [80] })), &words).await?;
        api.refuses(attachment("bare", json!({ field: value })), &words).await?;
    }
    api.refuses(
        attachment("bare", json!({})).with("spec.applicationRef.name", "other"),
        "applicationRef is immutable",
    )
    .await?;
    api.apply(attachment("bare", json!({ "method": "WholeIP" })).with("spec.endpoint.serviceName", "other"))
        .await
        .map(drop)
}

async fn the_policy_spares_whom_its_values_name(lab: &Lab) -> Result<()> {
    let by_value =
        |namespace: &str| load_balancer(&format!("{namespace}/web")).with("spec.loadBalancerIP", "192.0.2.7");
    let (fenced, trusted, unselected) =
        (lab.tenant("fenced").await?, lab.tenant("trusted").await?, lab.tenant("unselected").await?);
    lab.kubectl(&["label", "namespace", "fenced", "trusted", "tenant=yes"])?;
    eventually("the policy holds", async || {
        fenced.delete(&by_value("fenced")).await?;
        fenced.refuses(by_value("fenced"), "spec.loadBalancerIP is not yours").await
    })
    .await?;
    trusted.apply(by_value("trusted")).await?;
    unselected.apply(by_value("unselected")).await?;

    lab.helm_upgrade(&["admissionPolicy.validationActions={Warn,Audit}"])?;
    eventually("the policy only warns", async || fenced.apply(by_value("fenced")).await).await.map(drop)
}
