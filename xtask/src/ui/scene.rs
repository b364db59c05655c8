//! The cluster that the tests in `cli/web/tests` expect.

use std::{net::IpAddr, time::Duration};

use anyhow::Result;
use lab::{
    Guest, Lab, Part,
    cluster::{
        gateway_api::{gateway, listener},
        objects::{Edit, attachment, claim, class, plain_attachment},
    },
    eventually,
    network::addresses::PUBLIC,
    routed::PREFIX_CLASS,
    traffic::{Daemon, Transport::Tcp},
};
use mooring_api::{Family::IPv4, Reason, attachment::RESOLVED, condition::READY, keys::annotation};
use serde_json::{Value, json};
use tokio::task::JoinSet;

/// More than a page of them.
const RESERVED: usize = 60;
/// What a tenant calls its VM: markup, and a character that reverses the text after it.
const MARKUP: &str = "<img src=x onerror=alert(1)>\u{202e}";

/// Traffic flows until the result is dropped.
pub(super) async fn populate(lab: &Lab) -> Result<JoinSet<Result<()>>> {
    let public = class("public", &PUBLIC.both()).annotated(annotation::DEFAULT_CLASS, "true");
    lab.admin.apply(public.with("spec.allowances", json!([{"maxAddresses": 64}]))).await?;
    lab.admin.apply(class("premium", &["198.19.1.1-198.19.1.2"])).await?;
    lab.add_routed_classes().await?;

    let mut traffic = JoinSet::new();
    let web = lab.vm("shop/web", "node-1").await?;
    let listed = |ports: &[u16]| json!({"method": "PortList", "ports": ports});
    let www = lab.admin.give_address(&web, "www", listed(&[80, 443])).await?;
    keep_busy(lab, &mut traffic, &web, (www, 443), 3).await?;
    lab.client_end(IPv4).unanswered(Tcp, (www, 22)).await?;
    let ssh = listed(&[22]).with("sourceRanges", ["192.0.2.0/24"]).with("family", "Dual");
    lab.admin.give_address(&web, "ssh", ssh).await?;
    for (id, node, port) in
        [("mail/smtp", "node-2", 25), ("games/lobby", "node-2", 7777), ("ci/runner", "node-3", 22)]
    {
        let vm = lab.vm(id, node).await?;
        let address = lab.admin.give_address(&vm, &vm.name, listed(&[port])).await?;
        keep_busy(lab, &mut traffic, &vm, (address, port), 1).await?;
    }

    let former = lab.admin.apply(claim("shop/former", json!({"className": "premium"}))).await?;
    lab.admin.bound(&former).await?;
    lab.admin.delete(&former).await?;
    lab.admin.gone(&former).await?;
    for (id, class) in [("shop/spare", "premium"), ("mail/relay", "premium"), ("games/block", PREFIX_CLASS)] {
        let family = if class == PREFIX_CLASS { "IPv6" } else { "IPv4" };
        let reserved = lab.admin.apply(claim(id, json!({"className": class, "family": family}))).await?;
        lab.admin.shows(&reserved, "status.phase", "Bound").await?;
    }
    lab.admin.apply(claim("games/late", json!({"className": "premium"}))).await?;
    lab.admin.namespace("agency").await?;
    for number in 0..RESERVED {
        let reserved = lab.admin.apply(claim(&format!("agency/site-{number:02}"), json!({}))).await?;
        lab.admin.bound(&reserved).await?;
    }
    let tenant = lab.tenant("shop").await?;
    let odd = plain_attachment("shop/odd", "VirtualMachine", MARKUP, listed(&[80]));
    let odd = eventually("the tenant may attach", async || tenant.apply(&odd).await).await?;
    lab.admin.says(&odd, RESOLVED, Reason::ApplicationNotFound).await?;
    Ok(traffic)
}

async fn keep_busy(
    lab: &Lab,
    traffic: &mut JoinSet<Result<()>>,
    vm: &Guest,
    to: (IpAddr, u16),
    flows: usize,
) -> Result<()> {
    let server = vm.end(IPv4).serve(&[to.1])?;
    traffic.spawn(async move {
        let _server = server;
        std::future::pending().await
    });
    for _ in 0..flows {
        let mut flow = lab.reaches(to, vm.name()).await?;
        traffic.spawn(async move {
            // In waves, so that a graph has a shape.
            for size in (1..40).chain((5..40).rev()).cycle() {
                flow.echo(size * 500).await?;
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            Ok(())
        });
    }
    Ok(())
}

/// Gives two tenants a hostname each, and has one ask for a name under no domain of its own.
pub(super) async fn publish_hostnames(lab: &Lab) -> Result<Daemon> {
    lab.install_gateway_api().await?;
    let proxy = lab.pod("edge/traefik", "node-1", &[]).await?;
    lab.admin.apply(gateway("edge/shared", &[listener("HTTP", 80)])).await?;
    let traefik = Daemon::traefik(&proxy, &[80], PUBLIC.host(200).v4).await?;
    for namespace in ["shop", "mail"] {
        let domain = format!("{}={namespace}.example", annotation::DOMAINS);
        let default = format!("{}=edge/shared", annotation::GATEWAY);
        lab.kubectl(&["annotate", "namespace", namespace, &domain, &default])?;
    }
    for (namespace, vm, name, hostname, reason) in [
        ("shop", "web", "store", "www.shop.example", Reason::Attached),
        ("mail", "smtp", "webmail", "WWW.mail.example.", Reason::Attached),
        ("shop", "web", "typo", "www.games.example", Reason::HostnameNotAllowed),
    ] {
        let asked = json!({"hostname": hostname, "protocol": "HTTP"});
        let made =
            lab.admin.apply(attachment(namespace, vm, name, Value::Null).with("spec.gateway", asked)).await?;
        lab.admin.says(&made, READY, reason).await?;
    }
    Ok(traefik)
}

/// Stops the agent of node-3, and takes a host route from node-1. An agent would put that back at once,
/// unless it has started with no NATConfig and no saved state.
pub(super) async fn break_nodes(lab: &Lab) -> Result<()> {
    let agent = Part::agent("node-1");
    for part in [&Part::Controller, &agent, &Part::agent("node-3")] {
        lab.stop(part)?;
    }
    lab.kubectl(&["delete", "natconfig", "cluster"])?;
    lab.node("node-1")?
        .sh(&format!("rm /run/mooring/orders*; ip route del {} table 1089", PUBLIC.host(1).v4))?;
    lab.start(&agent).await
}
