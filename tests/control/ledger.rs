//! Reclaim, restore, garbage collection, quota and another's provisioner.

use anyhow::{Context, Result, ensure};
use lab::{Builder, Cluster, Lab, cluster::objects::*, eventually};
use mooring_api::{Reason, keys::annotation};
use serde_json::{Value, json};

use crate::{example, scenarios::scenarios};

scenarios! {
    builder:
    an_address_and_its_class_outlast_their_claims,
    an_imported_address_binds_only_the_claim_that_it_names,
    a_services_own_claim_goes_with_it,
    a_restore_regains_addresses_only_in_their_namespace,
    a_quota_counts_minted_claims_too,
    the_example_provisioner_adopts_and_tears_down,
}

fn builder() -> Builder {
    Lab::builder()
        .nodes(1)
        .without_agents()
        .set("quotas[0].namespace=default,quotas[0].claims=1,quotas[0].attachments=1")
}

async fn an_address_and_its_class_outlast_their_claims(lab: &Lab) -> Result<()> {
    let (api, tenant) = (&lab.admin, lab.tenant("brief").await?);
    let class = api.apply(class("brief", &["198.19.0.1"]).with("spec.releaseDelay", "1s")).await?;
    let first = tenant.apply(claim("brief/first", json!({ "className": "brief" }))).await?;
    let address = address(tenant.bound(&first).await?, "brief");
    // A claim of the same namespace would not wait for the delay.
    let other = lab.tenant("later").await?;
    let second = other.apply(claim("later/second", json!({ "className": "brief" }))).await?;
    other.event(&second, Reason::PoolExhausted).await?;
    tenant.delete(&first).await?;
    other.bound(&second).await?;
    api.event(&address, Reason::ReleaseDelayElapsed).await?;

    for (object, reason) in [(&address, Reason::DeletionBlocked), (&class, Reason::ClassInUse)] {
        api.delete(object).await?;
        api.event(object, reason).await?;
    }
    other.delete(&second).await?;
    api.gone(&address).await?;
    api.gone(&class).await
}

async fn an_imported_address_binds_only_the_claim_that_it_names(lab: &Lab) -> Result<()> {
    let (api, ip) = (&lab.admin, "198.19.1.7".parse()?);
    api.namespace("import").await?;
    let claim = api.apply(claim("import/old", json!({ "addressName": "ip-198-19-1-7" }))).await?;
    api.apply(address(ip, "public").with("spec.claimRef", json!({ "namespace": "import", "name": "old" })))
        .await?;
    ensure!(api.bound(&claim).await? == ip);

    let unreachable = json!({ "namespace": "import", "name": "../no such?name" });
    let stray =
        api.apply(address("198.19.1.8".parse()?, "public").with("spec.claimRef", unreachable)).await?;
    api.shows(&stray, "status.phase", "Released").await.map(drop)
}

async fn a_services_own_claim_goes_with_it(lab: &Lab) -> Result<()> {
    let (api, tenant) = (&lab.admin, lab.tenant("auto").await?);
    api.apply(class("auto", &["198.19.2.0/24"])).await?;
    let service = tenant.apply(load_balancer("auto/web").annotated(annotation::CLASS, "auto")).await?;
    tenant.shows(&service, "status.loadBalancer.ingress.0.ip", "198.19.2.1").await?;
    tenant.delete(&service).await?;
    tenant.gone(&claim("auto/web", json!({}))).await?;
    api.gone(&address("198.19.2.1".parse()?, "auto")).await
}

/// The object as a restore creates it: with no UID, owners or status.
async fn backup(api: &Cluster, object: &Value) -> Result<Value> {
    let mut object = api.get(object).await?;
    let is_kept = |field: &str| ["namespace", "name", "labels", "annotations"].contains(&field);
    object["metadata"].as_object_mut().context("no metadata")?.retain(|field, _| is_kept(field));
    object.as_object_mut().context("no object")?.remove("status");
    Ok(object)
}

async fn a_restore_regains_addresses_only_in_their_namespace(lab: &Lab) -> Result<()> {
    let (api, vm) = (&lab.admin, lab.vm("restored/vm", "node-1").await?);
    lab.vm("copy/vm", "node-1").await?;
    // With no agents here, nothing may be announced.
    api.apply(class("kept", &["198.19.3.0/24"]).with("spec.parameters.announce", "None")).await?;
    let named_claim = api.apply(claim("restored/ip", json!({ "className": "kept" }))).await?;
    let named = api.attach(&vm, "named", json!({ "claimName": "ip", "ports": [80] })).await?;
    let minting = api.attach(&vm, "minting", json!({ "className": "kept", "ports": [80] })).await?;
    let ips = [api.attached(&named).await?, api.attached(&minting).await?];
    let minted_name = api.get(&minting).await?["status"]["claimName"].take();
    let minted_claim = named_claim.clone().with("metadata.name", minted_name.clone());

    let mut backups = Vec::new();
    for object in [&named, &minting, &named_claim, &minted_claim] {
        backups.push(backup(api, object).await?);
    }
    // A minted claim's address is retained only once the claim has no owner.
    lab.kubectl(&["-n", "restored", "delete", "endpointattachment", "minting", "--cascade=orphan"])?;
    lab.kubectl(&["-n", "restored", "delete", "service", "-l", "cozystack.io/endpoint-attachment=minting"])?;
    for object in [&named, &named_claim, &minted_claim] {
        api.delete(object).await?;
        api.gone(object).await?;
    }

    for namespace in ["copy", "restored"] {
        for object in &backups {
            api.apply(object.clone().with("metadata.namespace", namespace)).await?;
        }
        for (attachment, ip) in [&named, &minting].into_iter().zip(ips) {
            let now = api.attached(&attachment.clone().with("metadata.namespace", namespace)).await?;
            ensure!(
                if namespace == "restored" { now == ip } else { !ips.contains(&now) },
                "{namespace} got {now}"
            );
        }
    }
    api.shows(&minting, "status.claimName", minted_name).await?;
    api.delete(&minting).await?;
    api.gone(&minted_claim).await
}

async fn a_quota_counts_minted_claims_too(lab: &Lab) -> Result<()> {
    let (tenant, vm) = (lab.tenant("default").await?, lab.vm("default/vm", "node-1").await?);
    // The API server enforces a quota only once its controller has written the status.
    eventually("the quota is counted", async || {
        let used =
            lab.kubectl(&["get", "resourcequotas", "-n=default", "-o=jsonpath={.items[0].status.used}"])?;
        ensure!(used.matches("count/").count() == 2, "{used}");
        Ok(())
    })
    .await?;
    let only = tenant.apply(claim("default/only", json!({}))).await?;
    tenant.refuses(claim("default/more", json!({})), "exceeded quota").await?;
    lab.admin.apply(class("counted", &["198.19.5.0/24"]).with("spec.parameters.announce", "None")).await?;
    let attachment = tenant.attach(&vm, "minting", json!({ "className": "counted", "ports": [80] })).await?;
    tenant
        .refuses(backup(&tenant, &attachment).await?.with("metadata.name", "more"), "exceeded quota")
        .await?;
    ensure!(tenant.says(&attachment, "Provisioned", Reason::RenderFailed).await?.contains("exceeded quota"));
    tenant.delete(&only).await?;
    tenant.attached(&attachment).await.map(drop)
}

async fn the_example_provisioner_adopts_and_tears_down(lab: &Lab) -> Result<()> {
    let (api, tenant) = (&lab.admin, lab.tenant("cloud").await?);
    let spec = json!({
        "provisioner": example::NAME,
        "reclaimPolicy": "Delete",
        "allowances": [{ "maxAddresses": 1 }],
        "parameters": { "eipalloc-1": "198.19.4.1", "eipalloc-2": "198.19.4.2" },
    });
    api.apply(object(lab::API_VERSION, "IPAddressClass", "cloud", spec)).await?;
    let provisioner = async {
        let mut passes = tokio::time::interval(std::time::Duration::from_millis(200));
        loop {
            passes.tick().await;
            // A pass that loses a race fails, and the next one does its work.
            example::pass(&api.client()).await.ok();
        }
    };
    let story = async {
        let first = tenant.apply(claim("cloud/first", json!({ "className": "cloud" }))).await?;
        let adopted = address(tenant.bound(&first).await?, "cloud");
        let uid =
            api.shows(&adopted, "spec.source.providerRef.id", "eipalloc-1").await?["metadata"]["uid"].take();

        let second = claim("cloud/second", json!({ "className": "cloud" }));
        tenant.says(&tenant.apply(&second).await?, "Bound", Reason::AllowanceExhausted).await?;
        tenant
            .refuses(second.clone().annotated(annotation::PROVISIONER, example::NAME), "not yours to set")
            .await?;
        tenant.delete(&first).await?;
        tenant.bound(&second).await?;
        ensure!(api.get(&adopted).await?["metadata"]["uid"] != uid, "the first address was not torn down");
        Ok(())
    };
    tokio::select! {
        outcome = story => outcome,
        never = provisioner => never,
    }
}
