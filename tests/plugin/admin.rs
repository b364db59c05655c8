//! The admins' commands, under the chart's admin roles wherever they only read.

use anyhow::{Context, Result, ensure};
use lab::{
    Guest, Lab, NAMESPACE,
    cluster::objects::{Edit, class, delegated_to},
    eventually,
    fakes::cozy_proxy,
    traffic::{Flow, Transport::Tcp},
};
use mooring_api::Family::IPv4;
use serde_json::{Value, json};

use crate::{assign, bundle, history, plugin::Plugin, ui};

struct Scene<'a> {
    lab: &'a Lab,
    admin: Plugin,
    vm: Guest,
}

#[tokio::test(flavor = "multi_thread")]
async fn an_admin_sees_what_the_nodes_do() -> Result<()> {
    let test = async |lab: &Lab| {
        let (admin, vm) = (Plugin::of_user(lab, "ada", "default")?, lab.vm("t/web", "node-1").await?);
        lab.kubectl(&["create", "clusterrolebinding", "ada", "--clusterrole=mooring-admin", "--user=ada"])?;
        eventually("the ClusterRole holds", async || admin.ok("list -A")).await?;
        admin.says(1, "node node-1", "needs the chart's admin Role in mooring-system")?;
        lab.kubectl(&[
            "create",
            "rolebinding",
            "ada",
            "-n",
            NAMESPACE,
            "--role=mooring-admin",
            "--user=ada",
        ])?;
        eventually("the Role holds", async || admin.ok("node node-1")).await?;

        let _server = vm.end(IPv4).serve(&[80])?;
        let scene = Scene { lab, admin, vm };
        scene.node_flows_and_top_show_real_traffic().await.context("node, flows and top")?;
        ui::answers_only_its_own_user(lab).await.context("ui's guards")?;
        bundle::holds_no_secret(lab, &scene.admin).await.context("bundle")?;
        scene.classes_count_every_state().await.context("classes")?;
        scene.adopt_keeps_the_service_and_its_connections().await.context("adopt")?;
        history::it_answers_for_a_deleted_address_after_a_restart(lab, &scene.admin)
            .await
            .context("history")?;
        history::churn_stays_within_its_slice_and_shows(lab, &scene.admin).await.context("churn")?;
        assign::an_address_goes_to_one_tenant_and_then_to_another(lab, &scene.admin)
            .await
            .context("assign")?;
        assign::a_forced_transfer_passes_on_no_port_or_connection(lab, &scene.admin)
            .await
            .context("transfer")?;
        // Late, as it leaves cozy-proxy on a node.
        scene.preflight_names_what_would_change().await.context("preflight")?;
        ui::finds_the_chains_that_explain_does(lab).await.context("ui's chains")
    };
    Lab::builder().nodes(2).run(test).await
}

impl Scene<'_> {
    async fn node_flows_and_top_show_real_traffic(&self) -> Result<()> {
        self.admin.ok("attach -n t quiet --new --to web --port 80")?;
        let address = self.admin.address("attach -n t busy --new --to web --port 80")?;
        eventually("doctor is content", async || self.admin.says(0, "doctor", "2 agents answered")).await?;
        let mut flow = self.lab.client_end(IPv4).call(Tcp, (address, 80)).await?;
        flow.echo(100_000).await?;

        eventually("node shows what the agent's own command reads", async || {
            let shown = self.admin.json(0, "node node-1")?["addresses"].take();
            let kernel = self.lab.node("node-1")?.map()?.addresses;
            ensure!(shown == json!(kernel) && kernel[1].counters.inbound.total().bytes > 100_000, "{shown}");
            Ok(())
        })
        .await?;

        let flows = self.admin.json(0, "flows -n t busy")?;
        ensure!(flows[0]["peer"] == flow.local()?.to_string() && flows[1].is_null(), "{flows}");
        ensure!(self.admin.json(0, "flows -n t quiet")? == json!([]), "the quiet address has flows");

        let busiest = self.top_during(flow).await?;
        ensure!(busiest[0]["address"] == json!(address), "{busiest}");
        ensure!(busiest[1]["perSecond"]["bytesIn"] == 0, "{busiest}");
        Ok(())
    }

    async fn top_during(&self, mut flow: Flow) -> Result<Value> {
        let mut traffic = tokio::task::JoinSet::new();
        traffic.spawn(async move {
            for _ in 0..3000 {
                flow.echo(1000).await?;
                tokio::time::sleep(std::time::Duration::from_millis(10)).await;
            }
            anyhow::Ok(())
        });
        eventually("a sample has traffic", async || {
            let busiest = self.admin.json(0, "top --interval 1s")?;
            ensure!(busiest[0]["perSecond"]["bytesIn"].as_f64() > Some(0.0), "{busiest}");
            Ok(busiest)
        })
        .await
    }

    async fn classes_count_every_state(&self) -> Result<()> {
        self.lab
            .admin
            .apply(class("small", &["198.19.1.0/29"]).with("spec.allowances", json!([{"maxAddresses": 3}])))
            .await?;
        for line in [
            "reserve idle",
            "reserve gone",
            "attach used --new --to web --whole-ip",
            "reserve late --timeout 0s",
        ] {
            self.admin.ok(&format!("{line} -n t --class small"))?;
        }
        // Otherwise the waiting claim would take it.
        let hold = format!("{}=true", mooring_api::keys::annotation::HELD);
        self.lab.kubectl(&["annotate", "ipaddresses.local.sdn.cozystack.io", "ip-198-19-1-2", &hold])?;
        self.admin.ok("release -n t gone")?;
        eventually("the class is counted", async || {
            let small = self.admin.json(0, "classes")?[2].take();
            let counts =
                ["size", "attached", "idle", "released", "free", "waiting"].map(|field| &small[field]);
            ensure!(json!(counts) == json!([6, 1, 1, 1, 3, 1]), "{small}");
            Ok(())
        })
        .await?;
        self.admin.says(0, "doctor", "AllowanceExhausted")
    }

    async fn adopt_keeps_the_service_and_its_connections(&self) -> Result<()> {
        let (root, address) = (Plugin::of_cluster_admin(self.lab)?, "198.19.4.7".parse()?);
        let service = self.lab.admin.apply_with_ingress(delegated_to(&self.vm, "legacy"), address).await?;
        self.lab
            .router()
            .ip(&format!("route add {address} via {}", self.lab.node("node-1")?.addresses().v4))?;
        eventually("the Service is served", async || root.ok(&format!("explain {address}"))).await?;
        let mut flow = self.lab.client_end(IPv4).call(Tcp, (address, 80)).await?;
        root.says(0, "adopt", "no class's ranges hold")?;

        self.lab
            .admin
            .apply(class("inherited", &["198.19.4.0/24"]).with("spec.parameters.announce", "None"))
            .await?;
        eventually("the class is accepted", async || {
            root.says(0, "adopt --dry-run", "addressName: ip-198-19-4-7")
        })
        .await?;
        ensure!(root.json(0, "list -n t legacy")?[0]["claim"].is_null(), "a dry run made a claim");
        root.says(0, "adopt", "reserved 198.19.4.7 from class inherited")?;
        eventually("the claim is the Service's", async || {
            let now = self.lab.admin.get(&service).await?;
            ensure!(now["status"].to_string().contains("Associated"), "{now}");
            ensure!(now["metadata"]["uid"] == service["metadata"]["uid"], "the Service was made again");
            root.says(0, &format!("explain {address}"), "t/legacy holds it")
        })
        .await?;
        flow.echo(1000).await?;
        root.says(0, "adopt", "No Service shows an address without a claim")
    }

    async fn preflight_names_what_would_change(&self) -> Result<()> {
        let (vm, address) = (self.lab.vm("old/db", "node-2").await?, "198.19.3.7".parse()?);
        self.lab.node("node-2")?.nft(&cozy_proxy::ruleset(IPv4, &[(address, vm.addresses.v4)]))?;
        let says = async |status, words| {
            eventually(words, async || self.admin.says(status, "preflight -n old", words)).await
        };
        self.lab
            .admin
            .apply_with_ingress(
                delegated_to(&vm, "db").with("spec.externalTrafficPolicy", "Cluster"),
                address,
            )
            .await?;
        says(4, "TrafficPolicyNotLocal").await?;
        self.lab.admin.apply_with_ingress(delegated_to(&vm, "db"), address).await?;
        says(0, "1 of 1 would see no difference").await?;
        says(0, "CozyProxyTable").await?;
        self.admin.says(0, "preflight", "A rollback keeps only one of them")
    }
}
