//! A routed address and prefix, as a tenant and an admin see them.

use anyhow::{Context, Result, ensure};
use lab::{
    Lab,
    cluster::objects::{Edit, class},
    eventually,
};
use mooring_api::address::IPAddress;
use serde_json::json;

use crate::plugin::Plugin;

const ADDRESS: &str = "198.19.0.1";
const PREFIX: &str = "2001:db8:7::/64";
const INSIDE: &str = "2001:db8:7::99";
const FILE: &str = "$KUBECONFIG-ledger.json";

#[tokio::test(flavor = "multi_thread")]
async fn a_tenant_is_led_to_configure_its_routed_addresses() -> Result<()> {
    let test = async |lab: &Lab| {
        let vm = lab.vm("t/web", "node-1").await?;
        let routed = class("routed", &["198.19.0.0/29", "2001:db8:7::/56"])
            .with("spec.delivery", "Routed")
            .with("spec.parameters.announce", "Route")
            .with("spec.parameters.ipv6PrefixLength", 64);
        lab.admin.apply(routed).await?;
        let (admin, tenant) = (Plugin::of_cluster_admin(lab)?, Plugin::of_tenant(lab, "t").await?);
        eventually("the tenant sees the class", async || tenant.says(0, "classes", "Routed")).await?;

        let rows = tenant.json(0, "attach www --new --class routed --family Dual --to web --port 80")?;
        ensure!(rows[0]["addresses"] == json!([ADDRESS, PREFIX]), "{rows}");
        tenant.says(0, &format!("list {INSIDE}"), PREFIX)?;
        tenant.says(1, "primary www", "is routed")?;
        for plugin in [&tenant, &admin] {
            let fix = format!("Fix: configure it as `kubectl mooring guest-config {ADDRESS}`");
            eventually("explain blames the guest", async || plugin.says(4, "explain -n t www", &fix)).await?;
        }

        let config = tenant.ok(&format!("guest-config {ADDRESS} --interface eth0 --only netplan"))?;
        let listed = config.lines().find_map(|line| line.trim().strip_prefix("- \"")?.strip_suffix('"'));
        vm.sh(&format!("ip address add {} dev eth0", listed.context("netplan lists no address")?))?;
        let line = format!("explain {ADDRESS}");
        eventually("the guest is seen", async || tenant.says(0, &line, "is whole.")).await?;
        admin.says(0, &line, &format!("routes {ADDRESS} to the guest"))?;
        let explained = admin.shell(&format!("kubectl mooring explain {INSIDE}"))?.out;
        ensure!(explained.contains(&format!("routes {PREFIX} to the guest")), "{explained}");
        admin.says(0, "node node-1", PREFIX)?;
        admin.ok(&format!("flows {INSIDE}"))?;
        let classes = admin.json(0, "classes")?;
        let is_prefixes = |row: &&serde_json::Value| row["class"] == "routed" && row["family"] == "IPv6";
        let usage = classes.as_array().into_iter().flatten().find(is_prefixes).context("no row")?;
        ensure!(usage["size"] == 256 && usage["free"] == 255, "{usage}");

        admin.ok(&format!("backup > {FILE}"))?;
        tenant.says(0, &format!("detach {PREFIX} --release"), PREFIX)?;
        eventually("the addresses have gone", async || {
            ensure!(lab.admin.list::<IPAddress>().await?.is_empty(), "one is still in the ledger");
            admin.says(4, &format!("explain {INSIDE}"), "Unknown")
        })
        .await?;
        admin.ok(&format!("restore {FILE}"))?;
        eventually("the prefix is back", async || tenant.says(0, "list www", PREFIX)).await
    };
    Lab::builder().nodes(1).run(test).await
}
