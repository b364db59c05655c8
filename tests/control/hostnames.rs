//! Two tenants on one Gateway. Traefik, nginx, curl and kube-proxy are real. The test makes the Gateway's
//! Service, as a controller that deploys Gateways would.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use lab::{
    Cluster, Lab, Part,
    cluster::{
        gateway_api::{self, gateway, listener},
        objects::*,
    },
    eventually,
    fakes::controllers::gateway::service_for,
    manual,
    network::addresses::CLIENT,
    traffic::{Daemon, End},
};
use mooring_api::{
    Reason::{self, *},
    keys::{annotation, label},
};
use serde_json::{Value, json};

const DB: &str = "db.a.example";
const VAULT: &str = "vault.b.example";
const SITE: &str = "www.b.example";

struct Scene<'a> {
    lab: &'a Lab,
    a: Cluster,
    b: Cluster,
    ip: IpAddr,
    /// The nginx in `a`'s VM, and that in `b`'s pod.
    servers: [Daemon; 2],
}

/// An attachment of the VM `db` in the namespace `a`, or of the pod `app` in `b`.
fn on_gateway(id: &str, protocol: &str, hostname: &str) -> Value {
    let attachment = match id.strip_prefix("a/") {
        Some(name) => attachment("a", "db", name, Value::Null),
        None => plain_attachment(id, "Pod", "app", Value::Null),
    };
    attachment.with("spec.gateway", json!({ "protocol": protocol, "hostname": hostname }))
}

fn shared_gateway() -> Value {
    let certificate = json!({ "group": "", "kind": "Secret", "name": "site" });
    let only_a =
        json!({ "from": "Selector", "selector": { "matchLabels": { "kubernetes.io/metadata.name": "a" } } });
    let listeners = [
        listener("TLS", 443),
        listener("HTTPS", 443)
            .with("hostname", SITE)
            .with("tls", json!({ "mode": "Terminate", "certificateRefs": [certificate] })),
        listener("HTTP", 80),
        listener("TCP", 5432).with("allowedRoutes.namespaces", only_a),
    ];
    gateway("edge/shared", &listeners).annotated(annotation::CLAIM, "ip")
}

#[tokio::test(flavor = "multi_thread")]
async fn two_tenants_share_one_address_by_hostname() -> Result<()> {
    let test = async |lab: &Lab| {
        let vm = lab.vm("a/db", "node-1").await?;
        let pod = lab.pod("b/app", "node-1", &[]).await?;
        let proxy = lab.pod("edge/traefik", "node-1", &[("app", "web")]).await?;
        let scene = Scene {
            lab,
            a: lab.tenant("a").await?,
            b: lab.tenant("b").await?,
            ip: lab.admin.bound(&lab.admin.apply(claim("edge/ip", json!({}))).await?).await?,
            servers: [
                Daemon::nginx(&vm, &[(DB, 443), ("plain", 80)]).await?,
                Daemon::nginx(&pod, &[(VAULT, 443), (SITE, 80)]).await?,
            ],
        };
        let db = scene.each_thing_that_is_missing_is_named().await.context("missing")?;
        let traefik = Daemon::traefik(&proxy, &[443, 80, 5432], scene.ip).await?;
        let rest = async {
            scene.each_name_reaches_its_server(&db).await.context("names")?;
            scene.a_tenant_gets_nothing_of_anothers().await.context("theft")?;
            scene.a_tcp_listener_goes_to_the_older().await.context("TCP")?;
            scene.the_gateway_is_made_again(&db).await.context("made again")?;
            scene.an_applications_own_route_is_published().await.context("routeName")?;
            scene.a_suspended_tenant_is_not_served().await.context("suspension")
        };
        rest.await.with_context(|| format!("Traefik has logged:\n{}", traefik.log().unwrap_or_default()))?;
        ensure!(!lab.logs(&Part::Controller)?.contains("forbidden"), "the controller lacks a right");
        Ok(())
    };
    Lab::builder().nodes(1).with_kube_proxy().run(test).await
}

impl Scene<'_> {
    fn client(&self) -> End {
        End { host: self.lab.client().clone(), ip: CLIENT.v4 }
    }

    /// What curl gets for a name over TLS, trusting only the certificate of that name's own server.
    fn fetch(&self, name: &str) -> Result<String> {
        self.servers[usize::from(name != DB)].curl(&self.client(), name, self.ip)
    }

    fn fetch_plain(&self, name: &str, port_and_path: &str) -> Result<String> {
        let curl = "curl --silent --show-error --max-time 20 --noproxy '*'";
        self.lab.client().sh(&format!("{curl} --header 'Host: {name}' http://{}{port_and_path}", self.ip))
    }

    async fn gives(&self, words: &str, fetch: impl Fn() -> Result<String>) -> Result<()> {
        eventually(&format!("curl gets {words:?}"), async || {
            let got = fetch()?;
            ensure!(got.trim() == words, "it gets {got:?}");
            Ok(())
        })
        .await
    }

    async fn all_answer(&self) -> Result<()> {
        for name in [DB, VAULT, SITE] {
            self.gives(name, || self.fetch(name)).await?;
        }
        Ok(())
    }

    /// Gives the message with which an attachment is refused, and checks that it has no route.
    async fn refusal(&self, tenant: &Cluster, attachment: Value, reason: Reason) -> Result<String> {
        let message = tenant.says(&tenant.apply(&attachment).await?, "Ready", reason).await?;
        let status = &tenant.get(&attachment).await?["status"];
        ensure!(status["routeName"].is_null() && status["url"].is_null(), "{status}");
        Ok(message)
    }

    async fn deploy_gateway(&self) -> Result<Value> {
        let service = service_for(&self.lab.admin.apply(shared_gateway()).await?);
        self.lab.admin.apply(service.with("spec.loadBalancerClass", "local.sdn.cozystack.io/mooring")).await
    }

    async fn each_thing_that_is_missing_is_named(&self) -> Result<Value> {
        let db = on_gateway("a/db", "TLSPassthrough", "DB.a.Example.");
        ensure!(self.refusal(&self.a, db.clone(), RouteKindUnavailable).await?.contains("install"));
        self.lab.install_gateway_api().await?;
        ensure!(self.a.says(&db, "Ready", HostnameNotAllowed).await?.contains(annotation::DOMAINS));
        self.lab.kubectl(&["label", "namespace", "a", &format!("{}=a.example", label::HOST)])?;
        ensure!(self.a.says(&db, "Ready", GatewayNotFound).await?.contains(annotation::GATEWAY));
        self.lab.kubectl(&["annotate", "namespace", "a", &format!("{}=edge/shared", annotation::GATEWAY)])?;
        self.lab.admin.apply(gateway("edge/shared", &[listener("HTTP", 80)])).await?;
        ensure!(self.a.says(&db, "Ready", NoMatchingListener).await?.contains("Passthrough"));
        self.lab.admin.apply(self.servers[1].secret(SITE, "edge/site")?).await?;
        self.deploy_gateway().await?;
        self.a.says(&db, "Ready", WaitingForGateway).await.map(|_| db)
    }

    async fn each_name_reaches_its_server(&self, db: &Value) -> Result<()> {
        for block in manual::section("docs/gateways.md", "A first hostname")? {
            block.run(&self.lab.host("admin")?, "")?;
        }
        let vault = self.b.apply(on_gateway("b/vault", "TLSPassthrough", VAULT)).await?;
        let site = named(API_VERSION, "EndpointAttachment", "b/site");
        for (attachment, url) in [
            (db, format!("tls://{DB}:443")),
            (&vault, format!("tls://{VAULT}:443")),
            (&site, format!("https://{SITE}")),
        ] {
            self.lab.admin.says(attachment, "Ready", Attached).await?;
            let status = &self.lab.admin.shows(attachment, "status.url", url).await?["status"];
            ensure!(status["gateway"]["addresses"] == json!([self.ip]), "{status}");
        }
        self.all_answer().await?;
        ensure!(self.lab.kubectl(&["get", "ipclaim", "-A", "-o", "name"])?.lines().count() == 1);
        Ok(())
    }

    async fn a_tenant_gets_nothing_of_anothers(&self) -> Result<()> {
        let thefts = [
            ("TLSPassthrough", VAULT),
            ("TLSPassthrough", "WWW.B.example."),
            ("HTTP", "new.b.example"),
            ("HTTP", "example"),
        ];
        for (n, (protocol, hostname)) in thefts.into_iter().enumerate() {
            let theft = on_gateway(&format!("a/theft-{n}"), protocol, hostname);
            ensure!(self.refusal(&self.a, theft, HostnameNotAllowed).await?.contains("under a.example"));
        }
        self.a.refuses(on_gateway("a/all", "HTTP", "*.example"), "hostname").await?;
        let long = format!("{}ab", "a.".repeat(126));
        self.a.refuses(on_gateway("a/long", "HTTP", &long), "at most 253").await?;
        self.a.refuses(on_gateway("a/db", "TLSPassthrough", VAULT), "immutable").await?;
        let route = object(gateway_api::API_VERSION, "HTTPRoute", "a/own", json!({ "hostnames": [SITE] }));
        self.a.refuses(route, "forbidden").await?;
        let port = on_gateway("b/port", "TCP", "port.b.example").with("spec.gateway.port", 5432);
        self.refusal(&self.b, port, NoMatchingListener).await?;

        // Some platforms let a tenant edit its own Namespace.
        self.lab.kubectl(&[
            "create",
            "role",
            "own",
            "-n",
            "a",
            "--verb=get,patch",
            "--resource=namespaces",
        ])?;
        self.lab.kubectl(&["create", "rolebinding", "own", "-n", "a", "--role=own", "--user=tenant-of-a"])?;
        let namespace = || named("v1", "Namespace", "a");
        let edit = |verb, change: &str| {
            self.lab.kubectl(&[verb, "namespace", "a", "--overwrite", change, "--as=tenant-of-a"])
        };
        eventually("the tenant may edit it", async || edit("label", "harmless=yes")).await?;
        for (verb, key) in [
            ("label", label::HOST),
            ("label", label::GATEWAY_OWNER),
            ("annotate", annotation::DOMAINS),
            ("annotate", annotation::GATEWAY),
        ] {
            let refusal = edit(verb, &format!("{key}={VAULT}")).err().context("a tenant took a domain")?;
            ensure!(format!("{refusal:#}").contains("ask an admin for a domain"), "{refusal:#}");
        }
        ensure!(self.a.get(&namespace()).await?["metadata"]["labels"][label::HOST] == "a.example");

        let twin = on_gateway("b/twin", "HTTP", "Vault.B.example").with("spec.gateway.port", 80);
        ensure!(self.refusal(&self.b, twin.clone(), HostnameInUse).await?.contains("attachment vault"));
        self.b.delete(&twin).await?;
        self.all_answer().await
    }

    async fn a_tcp_listener_goes_to_the_older(&self) -> Result<()> {
        let tcp = |id, hostname| on_gateway(id, "TCP", hostname).with("spec.gateway.targetPort", 80);
        let older = self.a.apply(tcp("a/sql", "sql.a.example")).await?;
        self.a.refuses(tcp("a/sql", "sql.a.example").with("spec.gateway.port", 80), "immutable").await?;
        self.a.shows(&older, "status.url", "tcp://sql.a.example:5432").await?;
        self.gives("plain", || self.fetch_plain("any", ":5432/")).await?;
        let younger = tcp("a/sql-too", "other.a.example");
        self.refusal(&self.a, younger.clone(), ListenerInUse).await?;

        let route = self.a.get(&older).await?["status"]["routeName"].take();
        let id = format!("a/{}", route.as_str().context("no route")?);
        let route = self.lab.admin.get(&named("gateway.networking.k8s.io/v1alpha2", "TCPRoute", &id)).await?;
        self.lab.kubectl(&["delete", "epa", "-n", "a", "sql", "--cascade=orphan", "--as=tenant-of-a"])?;
        self.lab.admin.gone(&route).await?;
        self.a.shows(&younger, "status.url", "tcp://other.a.example:5432").await?;
        self.gives("plain", || self.fetch_plain("any", ":5432/")).await
    }

    async fn the_gateway_is_made_again(&self, db: &Value) -> Result<()> {
        let first = service_for(&self.lab.admin.get(&shared_gateway()).await?);
        self.lab.admin.delete(&shared_gateway()).await?;
        self.lab.admin.gone(&first).await?;
        ensure!(self.a.says(db, "Ready", GatewayNotFound).await?.contains("edge/shared"));
        self.lab.falls_silent((self.ip, 443)).await?;
        let second = self.deploy_gateway().await?;
        self.lab.admin.shows(&second, "status.loadBalancer.ingress.0.ip", self.ip.to_string()).await?;
        self.all_answer().await
    }

    async fn an_applications_own_route_is_published(&self) -> Result<()> {
        let id = "b/console";
        let of_console = |object: Value| {
            object
                .labelled(label::APPLICATION_GROUP, "apps.cozystack.io")
                .labelled(label::APPLICATION_KIND, "Console")
                .labelled(label::APPLICATION_NAME, "console")
        };
        let site = self.b.get(&named(API_VERSION, "EndpointAttachment", "b/site")).await?;
        let rule = json!({
            "matches": [{ "path": { "type": "PathPrefix", "value": "/console" } }],
            "backendRefs": [{ "group": "", "kind": "Service", "name": site["status"]["serviceName"], "port": 80 }],
        });
        let own = of_console(object(gateway_api::API_VERSION, "HTTPRoute", id, json!({ "rules": [rule] })));
        self.lab
            .admin
            .apply(of_console(object("helm.toolkit.fluxcd.io/v2", "HelmRelease", id, json!({}))))
            .await?;
        self.lab.admin.apply(&own).await?;

        let spec = json!({
            "applicationRef": { "kind": "Console", "name": "console" },
            "endpoint": { "routeName": "console" },
            "gateway": { "protocol": "HTTP", "hostname": "console.b.example", "port": 80 },
        });
        let attachment = object(API_VERSION, "EndpointAttachment", id, spec);
        self.refusal(&self.b, attachment.clone(), EndpointNotTenantFacing).await?;
        self.lab.admin.apply(own.labelled(label::TENANT_RESOURCE, "true")).await?;
        self.b.shows(&attachment, "status.url", "http://console.b.example").await?;
        self.gives(SITE, || self.fetch_plain("console.b.example", "/console")).await?;
        self.gives("404 page not found", || self.fetch_plain("console.b.example", "/")).await
    }

    async fn a_suspended_tenant_is_not_served(&self) -> Result<()> {
        let admin = self.lab.host("admin")?;
        admin.sh("kubectl-mooring suspend --tenant b --reason phishing")?;
        self.gives("404 page not found", || self.fetch_plain("console.b.example", "/console")).await?;
        eventually("its TLS server is not reached", async || self.fetch(VAULT).err().context("it answers"))
            .await?;
        ensure!(self.fetch(DB)? == DB);
        admin.sh("kubectl-mooring resume --tenant b")?;
        self.all_answer().await
    }
}
