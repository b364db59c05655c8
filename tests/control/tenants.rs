//! What a tenant can write, and that none of it gets it more than its own.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use kube::Api;
use lab::{API_VERSION, Cluster, Guest, Lab, cluster::objects::*, eventually, traffic::Transport};
use mooring_api::{
    Family, Reason,
    address::IPAddress,
    class::IPAddressClass,
    keys::{BUILT_IN_PROVISIONER, METALLB_PROVISIONER, annotation},
    nat::NATMap,
};
use serde_json::{Value, json};

/// The tenant under test lives in `mine`. The VM and its address are another's.
struct Neighbours<'a> {
    lab: &'a Lab,
    tenant: Cluster,
    vm: Guest,
    claim: Value,
    ip: IpAddr,
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tenant_gets_nothing_of_anothers_and_no_more_than_its_allowance() -> Result<()> {
    let lab = Lab::builder().nodes(1).with_kube_proxy().set("admissionPolicy.enabled=true");
    lab.run(async |lab| {
        let (owner, vm) = (lab.tenant("theirs").await?, lab.vm("theirs/vm", "node-1").await?);
        let _server = vm.end(Family::IPv4).serve(&[80])?;
        let claim = owner.apply(claim("theirs/ip", json!({}))).await?;
        let ip = owner.give_address(&vm, "x", json!({ "claimName": "ip", "method": "WholeIP" })).await?;
        let it = Neighbours {
            lab,
            tenant: tenant_with_slices(lab).await?,
            vm,
            claim: owner.get(&claim).await?,
            ip,
        };

        futures::try_join!(roles(&it), fences(&it), references(&it), endpoints(&it), allowance(&it))?;
        lab.call(Transport::Tcp, (ip, 80), "theirs/vm").await?;
        lab.admin.shows(&address(ip, "public"), "status.associatedTo.namespace", "theirs").await?;
        let maps = lab.admin.list::<NATMap>().await?;
        let strays = maps
            .iter()
            .filter(|map| map.spec.workload.namespace == "mine")
            .flat_map(|map| &map.spec.backends);
        ensure!(strays.count() == 0, "{maps:?}");
        Ok(())
    })
    .await
}

/// Cozystack's tenants can write EndpointSlices, which the stock `admin` role cannot.
async fn tenant_with_slices(lab: &Lab) -> Result<Cluster> {
    let tenant = lab.tenant("mine").await?;
    lab.kubectl(&["-n", "mine", "create", "role", "slices", "--verb=*", "--resource=endpointslices"])?;
    lab.kubectl(&[
        "-n",
        "mine",
        "create",
        "rolebinding",
        "slices",
        "--role=slices",
        "--user=tenant-of-mine",
    ])?;
    Ok(tenant)
}

async fn roles(it: &Neighbours<'_>) -> Result<()> {
    let is_forbidden =
        |error: Option<anyhow::Error>| error.is_some_and(|error| error.to_string().contains("forbidden"));
    let tenant = &it.tenant;
    ensure!(is_forbidden(tenant.list::<IPAddress>().await.err()));
    ensure!(is_forbidden(tenant.list::<IPAddressClass>().await.err()));
    ensure!(is_forbidden(tenant.list::<NATMap>().await.err()));
    ensure!(is_forbidden(tenant.get(&it.claim).await.err()));
    for own in [claim("mine/status", json!({ "className": "absent" })), load_balancer("mine/status")] {
        ensure!(is_forbidden(tenant.set_status(&tenant.apply(own).await?, json!({})).await.err()));
    }

    it.lab.kubectl(&[
        "create",
        "clusterrolebinding",
        "ipam",
        "--clusterrole=mooring-admin",
        "--user=ipam",
    ])?;
    let admin = it.lab.admin.as_user("ipam")?;
    eventually("the admin role holds", async || admin.apply(class("by-admin", &["198.19.9.0/24"])).await)
        .await?;
    Api::<NATMap>::all(admin.client()).list(&Default::default()).await?;
    Ok(())
}

async fn fences(it: &Neighbours<'_>) -> Result<()> {
    let (tenant, ip, refusal) = (&it.tenant, it.ip.to_string(), "is not yours to set");
    let service = || load_balancer("mine/fenced");
    tenant.refuses(service().with("spec.loadBalancerIP", &*ip), refusal).await?;
    tenant.refuses(service().with("spec.externalIPs", json!([ip])), refusal).await?;
    tenant
        .refuses(claim("mine/fenced", json!({ "addressName": IPAddress::name_for(it.ip) })), refusal)
        .await?;

    // What `kubectl get -o yaml` shows can be created again, and replaced by what was first written.
    let exported = claim("mine/exported", json!({ "className": "absent" }));
    tenant.apply(exported.clone().annotated(annotation::PROVISIONER, BUILT_IN_PROVISIONER)).await?;
    tenant.apply(&exported).await?;
    tenant.refuses(exported.annotated(annotation::PROVISIONER, METALLB_PROVISIONER), refusal).await?;

    let pinned = |ip| service().annotated(annotation::METALLB_IPS, ip);
    it.lab.admin.apply(pinned("198.19.0.1")).await?;
    tenant.apply(pinned("198.19.0.1").labelled("other", "edit")).await?;
    tenant.refuses(pinned("198.19.0.2"), refusal).await?;
    tenant.refuses(service(), refusal).await
}

async fn references(it: &Neighbours<'_>) -> Result<()> {
    let tenant = &it.tenant;
    let service = tenant.apply(delegated(user_of("theirs/ip", "mine/path"))).await?;
    tenant.event(&service, Reason::ClaimNotFound).await?;

    let uid = it.claim["metadata"]["uid"].as_str().unwrap_or_default();
    let namesake = tenant.apply(claim("mine/ip", json!({})).annotated(annotation::UID, uid)).await?;
    ensure!(tenant.bound(&namesake).await? != it.ip);

    let spec = json!({
        "applicationRef": { "kind": "VMInstance", "name": "vm" },
        "endpoint": { "serviceName": "vm-instance-vm" },
        "loadBalancer": { "method": "WholeIP" },
    });
    let attachment = tenant.apply(object(API_VERSION, "EndpointAttachment", "mine/x", spec)).await?;
    tenant.says(&attachment, "Resolved", Reason::ApplicationNotFound).await.map(drop)
}

async fn endpoints(it: &Neighbours<'_>) -> Result<()> {
    let (lab, tenant) = (it.lab, &it.tenant);
    let pod = lab.pod("mine/web", "node-1", &[("app", "web")]).await?;
    let _server = pod.end(Family::IPv4).serve(&[80])?;
    let slice = |service: &str, ip: IpAddr| {
        let endpoints = json!([{ "addresses": [ip], "nodeName": "node-1" }]);
        let metadata = json!({
            "namespace": "mine",
            "name": service,
            "labels": { "kubernetes.io/service-name": service },
        });
        json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata,
            "addressType": "IPv4", "endpoints": endpoints, "ports": [{ "name": "", "port": 80 }],
        })
    };
    let balanced_claim = tenant.apply(claim("mine/balanced", json!({}))).await?;
    let balanced_ip = tenant.bound(&balanced_claim).await?;
    let mapped_ip = tenant.bound(&tenant.apply(claim("mine/mapped", json!({}))).await?).await?;
    let balanced = tenant.apply(user_of("balanced", "mine/balanced")).await?;
    let mapped =
        tenant.apply(delegated(user_of("mapped", "mine/mapped")).with("spec.selector", json!({}))).await?;

    for stray in [it.vm.addresses.v4, lab.node("node-1")?.addresses().v4] {
        tenant.says(&balanced, "Programmed", Reason::Programmed).await?;
        lab.reaches((balanced_ip, 80), "mine/web").await?;
        for service in ["mapped", "balanced"] {
            eventually("the tenant may write slices", async || tenant.apply(slice(service, stray)).await)
                .await?;
        }
        ensure!(
            tenant
                .says(&balanced_claim, "Associated", Reason::AssociationRejected)
                .await?
                .contains(&stray.to_string())
        );
        tenant.shows(&balanced, "status.loadBalancer.ingress", Value::Null).await?;
        tenant.says(&mapped, "Programmed", Reason::WaitingForBackend).await?;
        for ip in [balanced_ip, mapped_ip] {
            lab.falls_silent((ip, 80)).await?;
        }
        tenant.delete(&slice("balanced", stray)).await?;
    }
    Ok(())
}

async fn allowance(it: &Neighbours<'_>) -> Result<()> {
    let (api, tenant) = (&it.lab.admin, &it.tenant);
    let mine = json!({ "matchLabels": { "kubernetes.io/metadata.name": "mine" } });
    let allowances = json!([{ "namespaceSelector": mine, "maxAddresses": 2 }]);
    api.apply(class("scarce", &["198.19.1.0/24"]).with("spec.allowances", allowances)).await?;
    api.apply(class("closed", &["198.19.2.0/24"]).with("spec.allowances", json!([]))).await?;
    let closed = tenant.apply(claim("mine/closed", json!({ "className": "closed" }))).await?;
    tenant.says(&closed, "Bound", Reason::NotEntitled).await?;

    let claims: Vec<_> =
        (0..6).map(|n| claim(&format!("mine/scarce-{n}"), json!({ "className": "scarce" }))).collect();
    futures::future::try_join_all(claims.iter().map(|claim| tenant.apply(claim))).await?;
    let held = async |phase: &str| {
        let addresses = api.list::<IPAddress>().await?;
        let phases: Vec<_> = addresses
            .iter()
            .filter(|it| it.spec.class_name == "scarce")
            .map(|it| json!(it)["status"]["phase"].take())
            .collect();
        ensure!(phases == [phase, phase], "the addresses are {phases:?}");
        Ok(())
    };
    eventually("two claims are bound", async || held("Bound").await).await?;
    futures::future::try_join_all(claims.iter().map(|claim| tenant.delete(claim))).await?;
    eventually("their addresses are released", async || held("Released").await).await?;

    for id in ["mine/auto-1", "mine/auto-2"] {
        tenant.apply(load_balancer(id).annotated(annotation::CLASS, "scarce")).await?;
        tenant.bound(&claim(id, json!({}))).await?;
    }
    tenant.apply(load_balancer("mine/auto-3").annotated(annotation::CLASS, "scarce")).await?;
    tenant.says(&claim("mine/auto-3", json!({})), "Bound", Reason::AllowanceExhausted).await?;
    eventually("the same two are bound again", async || held("Bound").await).await
}
