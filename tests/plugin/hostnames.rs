//! Hostnames on a Gateway of real Traefik, for tenants that can read neither it nor their routes.
//! `tests/control/hostnames.rs` sends the traffic.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use lab::{
    Lab, Part,
    cluster::{
        gateway_api::{API_VERSION, gateway, listener},
        objects::{Edit, object},
    },
    eventually, manual,
    network::addresses::PUBLIC,
    traffic::Daemon,
};
use mooring_api::keys::{annotation, label};
use serde_json::{Value, json};

use crate::plugin::Plugin;

/// The manual's sections that need a Gateway.
pub(crate) const TENANTS_SECTION: &str = "Use a hostname";
pub(crate) const TROUBLE_SECTION: &str = "A hostname does not work";

struct Scene<'a> {
    lab: &'a Lab,
    admin: Plugin,
    a: Plugin,
    b: Plugin,
}

#[tokio::test(flavor = "multi_thread")]
async fn hostnames_are_attached_explained_and_detached() -> Result<()> {
    let test = async |lab: &Lab| {
        // The kinds come first: a running controller takes seconds to notice one, and `attach` would not wait.
        lab.install_gateway_api().await?;
        lab.start(&Part::Controller).await?;
        for vm in ["tenant-a/web", "tenant-a/standby", "tenant-b/web"] {
            lab.vm(vm, "node-1").await?;
        }
        let proxy = lab.pod("edge/traefik", "node-1", &[]).await?;
        let scene = Scene {
            lab,
            admin: Plugin::of_cluster_admin(lab)?,
            a: Plugin::of_tenant(lab, "tenant-a").await?,
            b: Plugin::of_tenant(lab, "tenant-b").await?,
        };
        scene.each_missing_link_is_named().await.context("missing")?;
        let _traefik = Daemon::traefik(&proxy, &[80, 443, 5432], PUBLIC.host(200).v4).await?;
        scene.the_manual_works().context("manual")?;
        scene.a_repeat_changes_only_what_it_means_to().context("repeat")?;
        scene.a_rival_is_told_and_sees_nothing().context("rival")?;
        scene.commands_for_addresses_refuse_it().context("refusals")?;
        scene.an_applications_route_is_published().await.context("route")?;
        scene.detach_removes_the_route().await.context("detach")
    };
    Lab::builder().nodes(1).without_controller().run(test).await
}

/// The links of a chain, with the reason after any that has one.
fn links(plugin: &Plugin, status: i32, name: &str) -> Result<String> {
    let chain = plugin.json(status, &format!("explain {name}"))?;
    let link = |it: &Value| [&it["subject"], &it["reason"]].into_iter().filter_map(Value::as_str).join(":");
    Ok(chain["findings"].as_array().into_iter().flatten().map(link).join(" "))
}

impl Scene<'_> {
    fn annotate(&self, namespace: &str, key: &str, value: &str) -> Result<()> {
        self.lab.kubectl(&["annotate", "namespace", namespace, &format!("{key}={value}")]).map(drop)
    }

    async fn breaks(&self, wanted: &str) -> Result<()> {
        eventually(&format!("the chain is {wanted}"), async || {
            let chain = links(&self.a, 4, "shop.a.example")?;
            ensure!(chain == wanted, "it is {chain}");
            Ok(())
        })
        .await
    }

    async fn each_missing_link_is_named(&self) -> Result<()> {
        ensure!(self.a.shell("kubectl get httproutes")?.err.contains("forbidden"));
        self.a.says(
            1,
            "attach --hostname shop.a.example --to web",
            "is under no domain of this namespace",
        )?;
        self.breaks("Endpoint Domain:HostnameNotAllowed").await?;
        self.annotate("tenant-a", annotation::DOMAINS, "a.example")?;
        self.breaks("Endpoint Domain Gateway:GatewayNotFound").await?;
        self.annotate("tenant-a", annotation::GATEWAY, "edge/shared")?;
        let listeners = [listener("TLS", 443), listener("TCP", 5432), listener("HTTP", 80)];
        self.lab.admin.apply(gateway("edge/shared", &listeners[..2])).await?;
        self.breaks("Endpoint Domain Gateway:NoMatchingListener").await?;
        self.lab.admin.apply(gateway("edge/shared", &listeners)).await?;
        self.breaks("Endpoint Domain Gateway Route:WaitingForGateway").await?;
        self.a.says(3, "attach --hostname shop.a.example --to web --timeout 1s", "has not answered")
    }

    fn the_manual_works(&self) -> Result<()> {
        let guide = manual::section("docs/tenant-guide.md", TENANTS_SECTION)?;
        let trouble = manual::section("docs/troubleshooting.md", TROUBLE_SECTION)?;
        let host = self.lab.host("admin")?;
        guide.iter().chain(&trouble).try_for_each(|block| block.run(&host, &self.a.prelude))?;

        let row = &self.a.json(0, "list DB.A.example.")?[0];
        let serving =
            json!({"namespace": "edge", "name": "shared", "port": 5432, "addresses": ["203.0.113.200"]});
        ensure!(row["gateway"] == serving && row["addresses"] == json!([]), "{row}");
        ensure!(row["hostname"] == "db.a.example" && row["settings"]["protocol"] == "TCP", "{row}");
        self.a.says(
            0,
            "attach --hostname vault.a.example --to web --protocol TLS",
            "tls://vault.a.example:443",
        )?;
        // By the attachment's name, and for an admin from another namespace.
        for (plugin, name) in [(&self.a, "db"), (&self.admin, "DB.a.example.")] {
            ensure!(links(plugin, 0, name)? == "Endpoint Domain Gateway Route Listener Address");
        }
        self.admin.says(0, "doctor", "0 held")
    }

    fn a_repeat_changes_only_what_it_means_to(&self) -> Result<()> {
        let (a, shop) = (&self.a, "attach --hostname Shop.A.Example. --to web");
        a.says(0, &format!("{shop} --dry-run"), "Nothing would change")?;
        a.says(
            0,
            "attach --hostname db.a.example --to web --protocol tcp --dry-run",
            "Nothing would change",
        )?;
        a.says(1, &format!("{shop} --target-port 8080"), "add --overwrite")?;
        let settings =
            |flags| anyhow::Ok(a.json(0, &format!("{shop} --overwrite {flags}"))?[0]["settings"].take());
        ensure!(settings("--target-port 8080 --gateway edge/shared")?["targetPort"] == 8080);
        let plain =
            json!({"hostname": "shop.a.example", "protocol": "HTTP", "gatewayRef": {"name": "shared"}});
        ensure!(settings("--gateway shared")? == plain && settings("")? == plain);
        for (line, words) in [
            ("--hostname shop.a.example --to standby", "has the application VMInstance/web"),
            ("--hostname shop.a.example --to web --protocol tls", "has the protocol HTTP"),
            ("db --hostname other.a.example --to web", "has the hostname db.a.example"),
            (
                "db --hostname db.a.example --to web --protocol tcp --gateway-port 5433",
                "another Gateway or port",
            ),
        ] {
            a.says(1, &format!("attach {line} --overwrite"), words)?;
        }
        Ok(())
    }

    fn a_rival_is_told_and_sees_nothing(&self) -> Result<()> {
        ensure!(self.b.json(0, "list")? == json!([]));
        self.b.says(1, "explain shop.a.example", "namespace tenant-b has no address")?;
        self.annotate("tenant-b", annotation::DOMAINS, "a.example")?;
        self.b.says(1, "attach --hostname shop.a.example --to web --gateway edge/shared", "HostnameInUse")?;
        ensure!(links(&self.b, 4, "shop.a.example")? == "Endpoint Domain Gateway Route:HostnameInUse");
        self.admin.says(0, "explain shop.a.example", "tenant-a/shop.a.example publishes")?;
        self.admin.says(4, "explain shop.a.example -n tenant-b", "HostnameInUse")
    }

    fn commands_for_addresses_refuse_it(&self) -> Result<()> {
        const REFUSAL: &str = "db is a hostname on a shared Gateway";
        for line in [
            "open db --port 22",
            "close db --port 22",
            "primary db.a.example",
            "move db --to standby",
            "release db",
            "guest-config db",
            "attach db --to web --port 22 --overwrite",
            "explain db --port 22",
        ] {
            self.a.says(1, line, REFUSAL)?;
        }
        for line in ["flows db", "trace db", "suspend db --reason spam", "resume db"] {
            self.admin.says(1, &format!("{line} -n tenant-a"), REFUSAL)?;
        }
        for (flags, words) in [
            ("--hostname x.a.example --port 80", "cannot be used with '--port"),
            ("--hostname x.a.example --class public", "cannot be used with '--class"),
            ("www --port 80 --target-port 8080", "cannot be used with '--target-port"),
            ("--hostname '*.a.example'", "no wildcard"),
            ("--hostname 203.0.113.7", "no address"),
            ("--port 80", "<ADDRESS>"),
        ] {
            self.a.says(2, &format!("attach --to web {flags}"), words)?;
        }
        self.a.ok("reserve www")?;
        self.a.says(1, "attach www --hostname x.a.example --to web", "www means claim/www already")
    }

    async fn an_applications_route_is_published(&self) -> Result<()> {
        let line = "attach --hostname api.a.example --to web --route paths";
        self.a.says(1, &format!("{line} --protocol tcp"), "leave out --protocol")?;
        self.a.says(1, line, "EndpointNotFound")?;
        ensure!(links(&self.a, 4, "api.a.example")? == "Endpoint:EndpointNotFound");
        let service = &self.a.shell("kubectl get epa shop.a.example -o jsonpath={.status.serviceName}")?.out;
        let backend = json!({"group": "", "kind": "Service", "name": service, "port": 80, "weight": 1});
        let matches = json!([{"path": {"type": "PathPrefix", "value": "/v1"}}]);
        let spec = json!({"rules": [{"matches": matches, "backendRefs": [backend]}]});
        let route = object(API_VERSION, "HTTPRoute", "tenant-a/paths", spec)
            .labelled(label::APPLICATION_GROUP, "apps.cozystack.io")
            .labelled(label::APPLICATION_KIND, "VMInstance")
            .labelled(label::APPLICATION_NAME, "web")
            .labelled(label::TENANT_RESOURCE, "true");
        self.lab.admin.apply(route).await?;
        // The refusal stands until the controller has seen the route.
        eventually("the route is published", async || self.a.says(0, line, "http://api.a.example")).await?;
        self.a.says(0, "explain api.a.example", "publishes HTTPRoute paths of VMInstance/web")
    }

    async fn detach_removes_the_route(&self) -> Result<()> {
        let routes = || self.lab.kubectl(&["get", "tcproutes", "-n=tenant-a", "-o=name"]);
        ensure!(!routes()?.trim().is_empty());
        self.a.says(0, "detach DB.a.example.", "Detached db.a.example.")?;
        self.a.says(1, "list db", "nothing holds db")?;
        eventually("the route has gone", async || {
            ensure!(routes()?.trim().is_empty());
            Ok(())
        })
        .await
    }
}
