//! A cluster with KubeVirt, and with no Flux or Cozystack.

use anyhow::{Context, Result, ensure};
use lab::{
    Guest, Lab, Part,
    cluster::objects::{self, Edit},
    eventually, manual,
    network::addresses::{CLIENT, PUBLIC},
    traffic::Transport::Tcp,
};
use mooring_api::{Family, attachment::EndpointAttachment, claim::IPAddressClaim};
use serde_json::json;

use crate::plugin::Plugin;

const HOSTNAME: &str = "external-dns.alpha.kubernetes.io/hostname";

struct Scene<'a> {
    lab: &'a Lab,
    tenant: Plugin,
}

#[tokio::test(flavor = "multi_thread")]
async fn plain_vms_pods_and_services_get_addresses() -> Result<()> {
    let test = async |lab: &Lab| {
        // The kinds come first: a running controller takes seconds to notice one, and `attach` would not wait.
        lab.install_kubevirt().await?;
        lab.start(&Part::Controller).await?;
        let scene = Scene { lab, tenant: Plugin::of_tenant(lab, "default").await? };
        let shop = scene.the_readme_works_and_a_stopped_vm_keeps_its_address().await.context("README")?;
        scene.an_address_moves_between_all_kinds_with_its_dns_name(&shop).await.context("move")?;
        scene.ports_open_and_close_one_by_one(&shop).await.context("ports")?;
        scene.the_tenants_role_alone_shows_its_own_and_publishes_nothing_plain().await.context("role")
    };
    let values = format!("attachments.dnsAnnotations={{{HOSTNAME}}}");
    Lab::builder()
        .nodes(2)
        .without_cozystack()
        .without_controller()
        .without_default_class()
        .set(values)
        .run(test)
        .await
}

impl Scene<'_> {
    async fn answers(&self, guest: &Guest, name: &str, public: u16, own: u16) -> Result<()> {
        let _server = guest.end(Family::IPv4).serve(&[own])?;
        self.lab
            .call(Tcp, (self.tenant.address(&format!("list {name}"))?, public), guest.name())
            .await
            .map(drop)
    }

    async fn the_readme_works_and_a_stopped_vm_keeps_its_address(&self) -> Result<Guest> {
        let shop = self.lab.kubevirt_vm("default/shop", "node-1").await?;
        for block in manual::section("README.md", "A first address")? {
            block.run(&self.lab.host("admin")?, "")?;
        }
        self.answers(&shop, "web", 443, 443).await?;
        ensure!(
            self.tenant
                .shell("kubectl wait ipclaim --all --for=condition=Ready && kubectl get mooring")?
                .out
                .contains("Attached")
        );

        self.lab.remove(shop.name()).await?;
        eventually("the VM is seen to be stopped", async || {
            self.tenant.says(0, "list web", "WaitingForBackend")
        })
        .await?;
        let shop = self.lab.kubevirt_vm("default/shop", "node-2").await?;
        eventually("the VM is served again", async || self.tenant.says(0, "list web", "Attached")).await?;
        ensure!(self.tenant.address("list web")? == PUBLIC.host(1).v4);
        self.answers(&shop, "web", 443, 443).await.map(|()| shop)
    }

    async fn an_address_moves_between_all_kinds_with_its_dns_name(&self, shop: &Guest) -> Result<()> {
        let pod = self.lab.pod("default/db-0", "node-1", &[("app", "db")]).await?;
        let _twin = self.lab.pod("default/twin", "node-1", &[("app", "db"), ("role", "twin")]).await?;
        let served = self.lab.pod("default/served", "node-2", &[("app", "served")]).await?;
        let spec = json!({"selector": {"app": "served"}, "ports": [{"port": 80, "targetPort": 8080}]});
        for name in ["front", "shop"] {
            self.lab
                .admin
                .apply(objects::object("v1", "Service", &format!("default/{name}"), spec.clone()))
                .await?;
        }
        self.tenant.says(
            1,
            "attach x --new --to shop --port 80",
            "could mean Service/shop or VirtualMachine/shop",
        )?;
        self.tenant.says(
            1,
            "attach x --new --to pod/absent --port 80",
            "no application, VM, pod or Service absent",
        )?;
        self.tenant.ok("attach roving --new --to db-0 --port 80")?;
        self.tenant.shell(&format!("kubectl annotate epa roving {HOSTNAME}=a.example"))?;
        self.answers(&pod, "roving", 80, 80).await?;
        for (to, guest, port) in [("svc/front", &served, 8080), ("vm/shop", shop, 80), ("pod/db-0", &pod, 80)]
        {
            self.tenant.ok(&format!("move roving --to {to}"))?;
            self.answers(guest, "roving", 80, port).await?;
            let service = self
                .tenant
                .shell("kubectl get service -l cozystack.io/endpoint-attachment=roving -o yaml")?
                .out;
            ensure!(service.contains(&format!("{HOSTNAME}: a.example")), "{service}");
        }
        let slices = self.lab.kubectl(&["get", "endpointslices", "-n", "default"])?;
        ensure!(slices.contains(&pod.addresses.v4.to_string()), "{slices}");
        self.tenant.says(0, "primary roving", "primary")?;
        let row = &self.tenant.json(0, "detach roving")?[0];
        ensure!(row["name"] == "roving" && row["claim"] != "roving", "{row}");
        ensure!(self.tenant.json(0, "attach roving --to pod/twin --whole-ip")?[0]["name"] == "roving");
        self.tenant.says(0, "detach roving --release", "Released roving (")
    }

    async fn ports_open_and_close_one_by_one(&self, shop: &Guest) -> Result<()> {
        let admits = |line: &str| {
            anyhow::Ok(self.tenant.json(0, line)?[0]["admits"].as_str().unwrap_or_default().to_owned())
        };
        let watch = "kubectl mooring attach mail --new --to vm/shop --port 25,udp/100-200 --no-ping --egress-for 25 >/dev/null
            exec 3< <(exec timeout 60 kubectl mooring list -w mail); read -u 3 heading
            kubectl mooring open mail -p 587 >/dev/null; grep -m1 tcp/587 <&3; kill $!";
        ensure!(self.tenant.shell(watch)?.out.contains("tcp/25,tcp/587,udp/100-200"));
        let office = format!("open mail --port 2222:22@{}", CLIENT.v4);
        ensure!(admits(&office)? == format!("tcp/25,tcp/587,tcp/2222:22@{}/32,udp/100-200", CLIENT.v4));
        self.answers(shop, "mail", 2222, 22).await?;
        self.tenant.says(0, &format!("explain mail --from {} --port 2222", CLIENT.v4), "reaches port 22")?;
        Plugin::of_cluster_admin(self.lab)?.says(
            0,
            "explain mail -n default",
            "own connections to tcp/25",
        )?;
        self.tenant.says(4, "explain mail --from 192.0.2.99 --port 2222", "SourceDenied")?;
        ensure!(admits("close mail --port 25,udp/150")?.starts_with("tcp/587,tcp/2222"));
        self.tenant.says(0, "list mail", "udp/100-149,udp/151-200")?;
        self.tenant.says(0, "open mail --port 2222:22", "Warning: this opens tcp/2222 to anyone")?;
        self.tenant.says(
            0,
            "attach mail --to vm/shop --port 25 --overwrite",
            "Warning: this lets ping in",
        )?;
        let row = &self.tenant.json(0, "list mail")?[0];
        ensure!(row["settings"]["egressFor"] == json!([{"protocol": "TCP", "port": 25}]), "{row}");
        self.tenant.says(1, "close mail --port 25", "use `kubectl mooring detach`")
    }

    /// Cozystack's tenants may not create Services either.
    async fn the_tenants_role_alone_shows_its_own_and_publishes_nothing_plain(&self) -> Result<()> {
        let admin = &self.lab.admin;
        let allowances = json!([{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "t"}}, "maxAddresses": 2}]);
        let class = objects::class("few", &["203.0.114.0/28"]).with("spec.allowances", allowances);
        admin.apply(class.with("spec.releaseDelay", "720h")).await?;
        admin.apply(objects::class("closed", &["203.0.115.0/28"]).with("spec.allowances", json!([]))).await?;
        self.lab.pod("t/internal", "node-1", &[("app", "db")]).await?;
        admin
            .apply(objects::object(
                "v1",
                "Service",
                "t/internal",
                json!({"selector": {"app": "db"}, "ports": [{"port": 5432}]}),
            ))
            .await?;
        self.lab.kubectl(&[
            "create",
            "rolebinding",
            "-n",
            "t",
            "t",
            "--clusterrole=mooring-tenant",
            "--user=narrow",
        ])?;
        let (narrow, api) = (Plugin::of_user(self.lab, "narrow", "t")?, admin.as_user("narrow")?);
        eventually("the classes are shown", async || narrow.says(0, "classes", "few")).await?;

        for kind in ["Service", "Pod", "VirtualMachine"] {
            let plain = objects::plain_attachment("t/x", kind, "internal", json!({}));
            api.refuses(plain.clone(), "may create Services").await?;
            api.refuses(plain.with("spec.endpoint", json!(null)), "may create Services").await?;
        }
        narrow.says(1, "attach x --new --to service/internal --port 5432", "may create Services")?;
        let granted = objects::plain_attachment(
            "t/granted",
            "Service",
            "internal",
            json!({"method": "PortList", "ports": [5432]}),
        );
        admin.attached(&admin.apply(granted).await?).await?;
        narrow.says(1, "open granted --port 22", "may create Services")?;
        narrow.says(1, "move granted --to pod/typo", "may create Services")?;
        narrow.says(0, "explain granted --port 5432", "served by node node-1")?;
        narrow.says(1, &format!("explain {}", PUBLIC.host(1).v4), "namespace t has no address")?;

        narrow.says(1, "reserve typo --class fwe", "nothing was kept, and --class takes few, public")?;
        self.tenant.says(1, "attach typo --new --class fwe --to vm/shop --whole-ip", "nothing was kept")?;
        eventually("nothing is left of the mistyped class", async || {
            let claims = admin.list::<IPAddressClaim>().await?.into_iter().map(|it| it.spec.class_name);
            let attachments = admin
                .list::<EndpointAttachment>()
                .await?
                .into_iter()
                .filter_map(|it| it.spec.load_balancer?.class_name);
            ensure!(!claims.chain(attachments).any(|class| class == "fwe"));
            Ok(())
        })
        .await?;
        let released = narrow.address("reserve brief --class few")?;
        narrow.ok("release brief")?;
        eventually("the address rests", async || {
            narrow.says(0, "classes", &format!("{released} for 29d23h"))
        })
        .await?;
        let rows = narrow.json(0, "classes")?;
        let summary: Vec<_> = rows
            .as_array()
            .into_iter()
            .flatten()
            .map(|it| json!([it["class"], it["maxAddresses"], it["held"]]))
            .collect();
        ensure!(summary == [json!(["few", 2, 0]), json!(["public", null, 1])], "{rows}");
        Ok(())
    }
}
