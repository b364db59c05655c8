//! `assign` and `transfer`, by someone who has only the chart's admin role.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use lab::{Lab, Part, cluster::objects::*, eventually, traffic::Transport::Tcp};
use mooring_api::{Family::IPv4, Reason, keys::annotation};
use serde_json::{Value, json};

use crate::plugin::Plugin;

pub(crate) async fn an_address_goes_to_one_tenant_and_then_to_another(
    lab: &Lab,
    admin: &Plugin,
) -> Result<()> {
    let (api, ip): (_, IpAddr) = (&lab.admin, "198.19.8.2".parse()?);
    // Its one other address is excluded, and a freed one would be the waiting claim's at once.
    let pair = class("pair", &["198.19.8.1-198.19.8.2"]).with("spec.reclaimPolicy", "Delete");
    let pair = pair.with("spec.parameters.exclude", json!(["198.19.8.1"]));
    let pair = pair.with(
        "spec.allowances",
        json!([{ "namespaceSelector": { "matchLabels": { "kubernetes.io/metadata.name": "rival" } } }]),
    );
    api.says(&api.apply(pair).await?, "Accepted", Reason::Accepted).await?;
    let classes = admin.json(0, "classes")?;
    let is_pair = |it: &Value| it["class"] == "pair" && it["size"] == 1 && it["free"] == 1;
    ensure!(classes.as_array().into_iter().flatten().any(is_pair), "{classes}");
    for namespace in ["seller", "buyer", "rival"] {
        api.namespace(namespace).await?;
    }

    admin.says(1, "assign 198.19.8.1 --to seller", "add --excluded")?;
    admin.says(1, &format!("assign {ip} --to nobody"), "nothing was changed")?;
    admin.says(0, &format!("assign {ip} --to seller --dry-run"), "addressName: ip-198-19-8-2")?;
    api.gone(&address(ip, "pair")).await?;
    for _ in 0..2 {
        ensure!(admin.address(&format!("assign {ip} --to seller --name shop"))? == ip);
    }
    let rival = api.apply(claim("rival/ip", json!({ "className": "pair" }))).await?;
    api.event(&rival, Reason::PoolExhausted).await?;

    // With no controller to answer, the command times out, and goes on when it is run again.
    let transfer = format!("transfer {ip} --from seller --to buyer");
    lab.stop(&Part::Controller)?;
    admin.ends(3, &format!("{transfer} --timeout 1ms"))?;
    lab.start(&Part::Controller).await?;
    ensure!(admin.address(&transfer)? == ip);
    api.gone(&claim("seller/shop", json!({}))).await?;
    let stored = api.get(&address(ip, "pair")).await?;
    ensure!(stored["metadata"]["annotations"][annotation::FORMER_CLAIM].is_null(), "{stored}");
    api.shows(&rival, "status.phase", "Pending").await?;
    ensure!(admin.address("assign 198.19.8.1 --to rival --excluded")?.to_string() == "198.19.8.1");
    Ok(())
}

pub(crate) async fn a_forced_transfer_passes_on_no_port_or_connection(
    lab: &Lab,
    admin: &Plugin,
) -> Result<()> {
    let (old, new) = (lab.vm("former/vm", "node-1").await?, lab.vm("new/vm", "node-1").await?);
    let _servers = [old.end(IPv4).serve(&[22])?, new.end(IPv4).serve(&[22, 80])?];
    let ip = admin.address("attach -n former ssh --new --to vm --port 22")?;
    let flow = lab.reaches((ip, 22), old.name()).await?;

    let transfer = format!("transfer {ip} --from former --to new --name web");
    admin.says(1, &transfer, "in use by EndpointAttachment former/ssh")?;
    ensure!(admin.address(&format!("{transfer} --force"))? == ip);
    admin.ok("attach -n new web --to vm --port 80")?;
    lab.reaches((ip, 80), new.name()).await?;
    tokio::try_join!(flow.is_dead(), async { lab.client_end(IPv4).unanswered(Tcp, (ip, 22)).await })?;
    eventually("the former holder is told", async || admin.says(0, "list -n former", "AddressLost")).await
}
