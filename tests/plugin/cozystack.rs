//! The manual on a cluster shaped as stock Cozystack: IPv4 only, with an open MetalLB pool, an operator
//! that keeps cozy-proxy installed, and Flux writing tenants' Services.

use std::{fs, net::IpAddr};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use lab::{
    Cluster, Guest, Lab, NAMESPACE, Part,
    cluster::objects::{Edit, delegated_to, load_balancer, named, object},
    eventually,
    fakes::controllers,
    manual,
    network::addresses::PUBLIC,
    traffic::Transport::Tcp,
};
use mooring_api::{Family, Reason};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{pages::Reader, plugin::Plugin};

const INSTALL: &str = "docs/install-cozystack.md";
const MIGRATION: &str = "docs/migration.md";
const POOL: &str = "198.19.4.0/28";
const FLUX: &str = "system:serviceaccount:cozy-fluxcd:flux";
const PLATFORM: &str = "cozystack.cozystack-platform";
const COZY_PROXY: &str = "cozystack.cozy-proxy";

#[tokio::test(flavor = "multi_thread")]
async fn the_manual_works_on_stock_cozystack() -> Result<()> {
    let test = async |lab: &Lab| {
        install_platform(lab).await?;
        tokio::select! {
            never = controllers::run(&lab.admin) => never,
            outcome = follow_the_manual(lab) => outcome,
        }
    };
    Lab::builder().nodes(1).ipv4_only().without_chart().without_controller_manager().run(test).await
}

async fn follow_the_manual(lab: &Lab) -> Result<()> {
    let reader = Reader::new(lab)?;
    let vm = lab.vm("tenant-a/shop", "node-1").await?;
    let _server = vm.end(Family::IPv4).serve(&[80, 443])?;
    let external = lab.admin.apply(delegated_to(&vm, "external")).await?;
    let address = allocated(lab, &external).await?;
    // As MetalLB's speaker would attract it.
    lab.router().ip(&format!("route add {POOL} via {}", lab.node("node-1")?.addresses().v4))?;

    reader.follow(INSTALL, "Check").await?;
    Plugin::of_cluster_admin(lab)?.says(0, "preflight", "ClientsOnOtherNodes")?;
    reader.follow(INSTALL, "Install").await?;
    // Its garbage collector looks for new kinds only twice a minute, so it starts after them.
    lab.start(&Part::ControllerManager).await?;
    lab.reaches((address, 80), vm.name()).await?;
    let mut flow = lab.client_end(Family::IPv4).call(Tcp, (address, 80)).await?;

    cozy_proxy_stays_removed(lab, &reader).await.context("removing cozy-proxy")?;
    the_pool_comes_under_the_ledger(lab, &reader, &external).await.context("adopt")?;
    flow.echo(1000).await?;
    the_manuals_attachment_works(lab, &vm).await.context("attachments.md")?;
    reader.follow(INSTALL, "Make a class").await?;
    a_token_from_a_secret_reads_metrics(lab, &reader).await.context("monitoring")?;
    flux_may_set_only_external_ips_that_are_not_served(lab, address).await.context("externalIPs")
}

async fn install_platform(lab: &Lab) -> Result<()> {
    controllers::install(lab).await?;
    lab.install_crd("cozystack.io", "v1alpha1", "Package", "Cluster").await?;
    for kind in ["ServiceMonitor", "PrometheusRule"] {
        lab.install_crd("monitoring.coreos.com", "v1", kind, "Namespaced").await?;
    }
    lab.crds_established().await?;
    for namespace in ["cozy-system", "cozy-metallb"] {
        lab.admin.namespace(namespace).await?;
    }
    for tenant in ["tenant-root", "tenant-a"] {
        lab.admin.namespace(tenant).await?;
        lab.kubectl(&["label", "namespace", tenant, "namespace.cozystack.io/host=example.org"])?;
    }
    lab.kubectl(&["create", "clusterrolebinding", "flux", "--clusterrole=cluster-admin", "--user", FLUX])?;
    empower_cozy_system(lab)?;
    let pool = json!({"addresses": [POOL], "autoAssign": true});
    lab.admin.apply(object("metallb.io/v1beta1", "IPAddressPool", "cozy-metallb/cozystack", pool)).await?;
    let platform = package(PLATFORM)
        .with("spec.components.platform.values.bundles.disabledPackages", json!(["cozystack.other"]));
    lab.admin.apply(platform).await?;
    reconcile_platform(lab).await
}

fn package(name: &str) -> Value {
    named("cozystack.io/v1alpha1", "Package", name)
}

async fn disabled_packages(lab: &Lab) -> Result<Vec<String>> {
    let mut platform = lab.admin.get(&package(PLATFORM)).await?;
    let bundles = &mut platform["spec"]["components"]["platform"]["values"]["bundles"];
    Ok(serde_json::from_value(bundles["disabledPackages"].take())?)
}

/// One round of three fakes. The platform's chart makes each Package that is not disabled, and deletes none.
/// The operator gives a Package its HelmRelease. Flux installs that unless it is suspended.
async fn reconcile_platform(lab: &Lab) -> Result<()> {
    if !disabled_packages(lab).await?.iter().any(|name| name == COZY_PROXY) {
        lab.admin.apply(package(COZY_PROXY)).await?;
    }
    let release = named("helm.toolkit.fluxcd.io/v2", "HelmRelease", "cozy-system/cozy-proxy");
    if let Ok(package) = lab.admin.get(&package(COZY_PROXY)).await {
        let owner = json!({
            "apiVersion": package["apiVersion"], "kind": "Package", "name": COZY_PROXY,
            "uid": package["metadata"]["uid"], "controller": true,
        });
        lab.admin.apply(release.clone().with("metadata.ownerReferences", json!([owner]))).await?;
    }
    if lab.admin.get(&release).await.is_ok_and(|release| release["spec"]["suspend"] != true) {
        let chart = TempDir::new()?;
        fs::create_dir(chart.path().join("templates"))?;
        fs::write(chart.path().join("Chart.yaml"), "{apiVersion: v2, name: cozy-proxy, version: 0.3.0}")?;
        fs::write(chart.path().join("templates/daemonset.yaml"), cozy_proxy("v0.3.0").to_string())?;
        let chart = chart.path().display();
        lab.host("admin")?.sh(&format!("helm upgrade --install cozy-proxy {chart} -n cozy-system"))?;
    }
    Ok(())
}

/// Gives the platform's workloads rights over the whole cluster, which tell them from a tenant's.
pub(crate) fn empower_cozy_system(lab: &Lab) -> Result<()> {
    let account = "--serviceaccount=cozy-system:default";
    lab.kubectl(&["create", "clusterrolebinding", "cozy-system", "--clusterrole=view", account]).map(drop)
}

/// Its DaemonSet. Nothing runs it.
pub(crate) fn cozy_proxy(tag: &str) -> Value {
    let labels = json!({"app": "cozy-proxy"});
    let container = json!({"name": "cozy-proxy", "image": format!("example.org/cozy-proxy:{tag}")});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    object("apps/v1", "DaemonSet", "cozy-system/cozy-proxy", spec)
}

async fn allocated(lab: &Lab, service: &Value) -> Result<IpAddr> {
    eventually("MetalLB gives the Service an address", async || {
        let now = lab.admin.get(service).await?;
        Ok(now["status"]["loadBalancer"]["ingress"][0]["ip"].as_str().context("it has none")?.parse()?)
    })
    .await
}

async fn cozy_proxy_stays_removed(lab: &Lab, reader: &Reader<'_>) -> Result<()> {
    let daemon_set = lab.admin.get(&cozy_proxy("")).await?;
    for heading in ["Suspend Flux", "Remove cozy-proxy"] {
        reader.follow(MIGRATION, heading).await?;
        reconcile_platform(lab).await?;
    }
    ensure!(disabled_packages(lab).await? == [COZY_PROXY, "cozystack.other"]);
    lab.admin.gone(&daemon_set).await
}

async fn the_pool_comes_under_the_ledger(lab: &Lab, reader: &Reader<'_>, external: &Value) -> Result<()> {
    let before = allocated(lab, external).await?;
    reader.follow(MIGRATION, "Reserve the addresses").await?;
    let claim = lab::cluster::objects::claim("tenant-a/external", json!({}));
    lab.admin.says(&claim, "Associated", Reason::Associated).await?;
    ensure!(lab.admin.bound(&claim).await? == before && allocated(lab, external).await? == before);

    let ingress = lab.admin.as_user(FLUX)?.apply(load_balancer("tenant-a/ingress")).await?;
    ensure!(allocated(lab, &ingress).await? != before);
    Ok(())
}

async fn the_manuals_attachment_works(lab: &Lab, vm: &Guest) -> Result<()> {
    let blocks = manual::blocks("docs/attachments.md")?;
    let manifest = blocks.iter().find(|block| block.language == "yaml").context("it has no manifest")?;
    let attachment = lab.admin.apply(serde_saphyr::from_str::<Value>(&manifest.text)?).await?;
    let address = lab.admin.attached(&attachment).await?;
    lab.reaches((address, 443), vm.name()).await.map(drop)
}

async fn a_token_from_a_secret_reads_metrics(lab: &Lab, reader: &Reader<'_>) -> Result<()> {
    reader.follow("docs/monitoring.md", "With a token from a Secret").await?;
    let monitor = named("monitoring.coreos.com/v1", "ServiceMonitor", &format!("{NAMESPACE}/mooring"));
    let endpoint = lab.admin.get(&monitor).await?["spec"]["endpoints"][0].take();
    ensure!(endpoint["bearerTokenFile"].is_null(), "{endpoint}");
    let credentials =
        |field: &str| endpoint["authorization"]["credentials"][field].as_str().unwrap_or_default();
    let secret = Api::<Secret>::namespaced(lab.admin.client(), NAMESPACE).get(credentials("name")).await?;
    let token = secret.data.unwrap_or_default().remove(credentials("key")).context("it has no token")?;
    let token = String::from_utf8(token.0)?;

    let url = format!("https://{}:9733/metrics", lab.node("node-1")?.addresses().v4);
    let metrics = eventually("the agent takes the token", async || {
        lab.host("admin")?.exec(&["curl", "-sSk", "--fail", "--oauth2-bearer", &token, &url])
    })
    .await?;
    ensure!(metrics.contains("mooring_address_bytes_total"));
    ensure!(
        lab.kubectl(&["--token", &token, "get", "--raw", "/metrics"]).is_err(),
        "the API server takes it"
    );
    Ok(())
}

async fn flux_may_set_only_external_ips_that_are_not_served(lab: &Lab, in_pool: IpAddr) -> Result<()> {
    let service = |id: &str, external_ips: Value| {
        object("v1", "Service", id, json!({"ports": [{"port": 443}], "externalIPs": external_ips}))
    };
    let (flux, refusal) = (lab.admin.as_user(FLUX)?, "is not yours to set");
    let (node, in_class) = (lab.node("node-1")?.addresses().v4, PUBLIC.host(77).v4);
    let refuses = async |user: &Cluster, object: Value, words: &str| {
        eventually("the policy holds", async || {
            lab.admin.delete(&object).await?;
            user.refuses(object.clone(), words).await
        })
        .await
    };

    for taken in
        [in_class.to_string(), in_pool.to_string(), format!("::ffff:{in_class}"), "203.0.113.077".into()]
    {
        refuses(&flux, service("tenant-a/thief", json!([node, taken])), refusal).await?;
    }
    let root_ingress = "tenant-root/root-ingress-controller";
    flux.apply(service(root_ingress, json!([node]))).await?;
    flux.apply(service(root_ingress, json!([node, "198.51.100.12"]))).await?;
    flux.apply(service("tenant-a/vpn", json!(["198.51.100.13"]))).await?;
    flux.refuses(service(root_ingress, json!([node, in_class])), refusal).await?;
    let many = (0..3000).map(|n| format!("198.18.{}.{}", n / 250, n % 250 + 1)).chain([in_class.to_string()]);
    refuses(&flux, service("tenant-a/thief", many.collect()), "too long").await?;
    refuses(&lab.tenant("tenant-a").await?, service("tenant-a/thief", json!([node])), refusal).await?;

    // What an admin has put there does not stand in the way of Flux's next change.
    lab.admin.apply(service(root_ingress, json!([in_class]))).await?;
    flux.apply(service(root_ingress, json!([in_class, node]))).await.map(drop)
}
