//! Attachments with real agents and kube-proxy behind them.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{API_VERSION, Lab, Part, cluster::objects::*, eventually};
use mooring_api::{
    Family, Reason,
    keys::{annotation, label},
    nat::NATMap,
};
use serde_json::{Value, json};

#[tokio::test(flavor = "multi_thread")]
async fn attachments_carry_traffic_go_with_their_namespace_and_then_rest() -> Result<()> {
    Lab::builder()
        .nodes(2)
        .with_kube_proxy()
        .run(async |lab| {
            futures::try_join!(
                postgres(lab),
                suspension(lab),
                namespace_deletion(lab),
                waiting_claim(lab),
                port_ranges(lab)
            )?;
            settled(lab).await?;
            old_warning(lab).await
        })
        .await
}

async fn postgres(lab: &Lab) -> Result<()> {
    let (api, tenant) = (&lab.admin, lab.tenant("db").await?);
    let of_postgres = |object: Value| {
        let object = object.labelled(label::APPLICATION_GROUP, "apps.cozystack.io");
        object.labelled(label::APPLICATION_KIND, "Postgres").labelled(label::APPLICATION_NAME, "main")
    };
    let release = |tls: bool| {
        let spec = json!({ "values": { "tls": { "required": tls } } });
        of_postgres(object("helm.toolkit.fluxcd.io/v2", "HelmRelease", "db/postgres-main", spec))
    };
    let ports = json!([{ "name": "postgres", "port": 5432 }, { "name": "metrics", "port": 9187 }]);
    let endpoint = object(
        "v1",
        "Service",
        "db/postgres-main-rw",
        json!({ "selector": { "role": "primary" }, "ports": ports }),
    );
    // Fakes Flux too. The lab's HelmRelease has no status subresource, so that write is a generation of its own.
    let install = async |tls| {
        let generation =
            api.apply(release(tls)).await?["metadata"]["generation"].as_u64().unwrap_or_default();
        let status = json!({ "observedGeneration": generation + 1, "conditions": [{ "type": "Ready", "status": "True" }] });
        api.apply(release(tls).with("status", status)).await
    };
    install(true).await?;
    api.apply(of_postgres(endpoint).labelled(label::TENANT_RESOURCE, "true")).await?;
    let primary = lab.pod("db/main-1", "node-2", &[("role", "primary")]).await?;
    let _servers =
        [primary.end(Family::IPv4).serve(&[5432, 9187])?, primary.end(Family::IPv6).serve(&[5432])?];

    let spec = json!({
        "applicationRef": { "kind": "Postgres", "name": "main" },
        "endpoint": { "serviceName": "postgres-main-rw" },
        "loadBalancer": { "family": "Dual", "ports": [5432] },
    });
    let attachment = tenant.apply(object(API_VERSION, "EndpointAttachment", "db/sql", spec)).await?;
    let refusal = tenant.says(&attachment, "Provisioned", Reason::GuardRefused).await?;
    ensure!(refusal.contains("has no value tls.required"), "{refusal}");
    ensure!(
        lab.kubectl(&["-n", "db", "get", "ipaddressclaims", "-o", "name"])?.is_empty(),
        "a claim was minted"
    );

    lab.install_crd("cozystack.io", "v1alpha1", "ApplicationDefinition", "Cluster").await?;
    let schema = json!({ "properties": { "tls": { "properties": { "required": { "type": "boolean" } } } } });
    let spec = json!({ "application": { "kind": "Postgres", "openAPISchema": schema.to_string() } });
    let definition = object("cozystack.io/v1alpha1", "ApplicationDefinition", "postgres", spec);
    eventually("definitions are served", async || api.apply(&definition).await).await?;
    let v4 = tenant.attached(&attachment).await?;
    let v6 = tenant.get(&attachment).await?["status"]["addresses"][1].as_str().context("no IPv6")?.parse()?;
    for ip in [v4, v6] {
        lab.reaches((ip, 5432), "db/main-1").await?.echo(100_000).await?;
    }
    lab.falls_silent((v4, 9187)).await?;

    install(false).await?;
    tenant.says(&attachment, "Provisioned", Reason::GuardRefused).await?;
    lab.falls_silent((v4, 5432)).await?;
    install(true).await?;
    ensure!(tenant.attached(&attachment).await? == v4, "the address changed");
    lab.reaches((v4, 5432), "db/main-1").await.map(drop)
}

async fn suspension(lab: &Lab) -> Result<()> {
    let (api, vm) = (&lab.admin, lab.vm("noisy/vm", "node-1").await?);
    let _server = vm.end(Family::IPv4).serve(&[80])?;
    for (name, wish, condition, reason) in [
        ("mapped", json!({ "method": "WholeIP" }), "Programmed", Reason::Suspended),
        ("balanced", json!({ "ports": [80] }), "Provisioned", Reason::WaitingForAddress),
    ] {
        let attachment = api.attach(&vm, name, wish).await?;
        let ip = api.attached(&attachment).await?;
        lab.reaches((ip, 80), "noisy/vm").await?;
        api.apply(address(ip, "public").annotated(annotation::SUSPENDED, "abuse")).await?;
        ensure!(api.says(&attachment, condition, reason).await?.contains("abuse"));
        lab.falls_silent((ip, 80)).await?;
        api.apply(address(ip, "public")).await?;
        ensure!(api.attached(&attachment).await? == ip);
        lab.reaches((ip, 80), "noisy/vm").await?;
    }
    Ok(())
}

async fn port_ranges(lab: &Lab) -> Result<()> {
    let (api, vm) = (&lab.admin, lab.vm("ranges/vm", "node-2").await?);
    let _server = vm.end(Family::IPv4).serve(&[1000, 3555, 3556])?;
    let ranges: Vec<_> =
        (0..256).map(|n| json!({ "port": 1000 + 10 * n, "endPort": 1005 + 10 * n })).collect();
    let ip = api.give_address(&vm, "x", json!({ "method": "PortList", "extraPorts": ranges })).await?;
    for port in [1000, 3555] {
        lab.reaches((ip, port), "ranges/vm").await?;
    }
    lab.falls_silent((ip, 3556)).await?;
    let services = lab.kubectl(&["-n=ranges", "get", "services", "-o=json"])?;
    ensure!(!services.to_lowercase().contains("nodeport\":"), "a node port is taken: {services}");
    Ok(())
}

async fn namespace_deletion(lab: &Lab) -> Result<()> {
    let (api, vm) = (&lab.admin, lab.vm("leaving/vm", "node-1").await?);
    api.apply(
        class("disposable", &["198.19.0.0/24"])
            .with("spec.reclaimPolicy", "Delete")
            .with("spec.parameters.announce", "None"),
    )
    .await?;
    api.apply(claim("leaving/retained", json!({}))).await?;
    api.apply(claim("leaving/deleted", json!({ "className": "disposable" }))).await?;
    let mut addresses = Vec::new();
    for wish in [json!({ "claimName": "retained" }), json!({ "claimName": "deleted" }), json!({})] {
        let (name, wish) = (format!("x{}", addresses.len()), wish.with("method", "WholeIP"));
        addresses.push(address(api.give_address(&vm, &name, wish).await?, "public"));
    }

    let namespace = named("v1", "Namespace", "leaving");
    api.delete(&namespace).await?;
    eventually("the kubelet is told to end the pod", async || {
        ensure!(!api.get(&vm.pod).await?["metadata"]["deletionTimestamp"].is_null());
        api.delete(&vm.pod).await
    })
    .await?;
    api.gone(&namespace).await?;
    let retained = api.shows(&addresses[0], "status.phase", "Released").await?;
    ensure!(retained["spec"]["claimRef"]["name"] == "retained");
    api.shows(&retained, "status.associatedTo", Value::Null).await?;
    for address in &addresses[1..] {
        api.gone(address).await?;
    }
    eventually("its NATMaps are gone", async || {
        ensure!(api.list::<NATMap>().await?.iter().all(|map| map.spec.workload.namespace != "leaving"));
        Ok(())
    })
    .await
}

/// The controller looks at such a claim again every 30 s, which is its longest timer.
async fn waiting_claim(lab: &Lab) -> Result<()> {
    let (api, wish) = (&lab.admin, json!({ "className": "single" }));
    api.apply(class("single", &["198.19.1.1"]).with("spec.parameters.announce", "None")).await?;
    api.bound(&api.apply(claim("default/first", wish.clone())).await?).await?;
    api.event(&api.apply(claim("default/second", wish)).await?, Reason::PoolExhausted).await.map(drop)
}

async fn settled(lab: &Lab) -> Result<()> {
    // Silence can only be seen by listening for a while.
    let listen = async |seconds| tokio::time::sleep(Duration::from_secs(seconds)).await;
    let writes = async || lab.admin.writes(&["services", "events"]).await;
    let before = eventually("the last writes are done", async || {
        let before = writes().await?;
        listen(5).await;
        ensure!(!before.is_empty() && writes().await? == before);
        Ok(before)
    })
    .await?;

    lab.stop(&Part::Controller)?;
    lab.start(&Part::Controller).await?;
    eventually("the controller is at work again", async || {
        ensure!(lab.logs(&Part::Controller)?.matches("starting work").count() == 2);
        Ok(())
    })
    .await?;
    listen(35).await;
    let mut new = writes().await?;
    new.retain(|labels, count| before.get(labels) != Some(count));
    ensure!(new.is_empty(), "a settled cluster was written to: {new:#?}");
    Ok(())
}

/// The API server drops an event an hour after its last write.
async fn old_warning(lab: &Lab) -> Result<()> {
    let get = |output| lab.kubectl(&["get", "events", "--field-selector=reason=PoolExhausted", output]);
    let aged = json!({ "lastTimestamp": "2020-01-01T00:00:00Z" }).to_string();
    lab.kubectl(&["patch", get("-o=name")?.trim(), "--type=merge", "--patch", &aged])?;
    lab.stop(&Part::Controller)?;
    lab.start(&Part::Controller).await?;
    eventually("the warning is renewed", async || {
        let event = get("-o=jsonpath={.items[0].count} {.items[0].lastTimestamp}")?;
        ensure!(event.starts_with("2 ") && !event.contains("2020"), "{event}");
        Ok(())
    })
    .await
}
