//! Addresses given to VMs through EndpointAttachments.

use std::time::Duration;

use itertools::Itertools;
use lab::{Part, cluster::objects::class, throughout};
use mooring_api::Reason;

use crate::{
    node::shares::{self, FLOOD, Talk},
    prelude::*,
};

pub(super) fn cases() -> Vec<Case> {
    cases![
        one_vm_gets_three_addresses,
        attached_waits_for_the_agent,
        a_vm_that_is_not_ready_keeps_its_primary,
        a_broken_attachment_says_why_and_harms_no_other,
        a_tenant_is_told_of_a_vm_over_its_share,
    ]
}

pub(super) fn cases_for_each_family() -> Vec<Case> {
    cases![a_claim_outlives_its_vm_and_moves_to_another_node, an_edit_reaches_the_packets]
}

async fn one_vm_gets_three_addresses(stage: &Stage<'_>) -> Result<()> {
    let ((tenant, vm, v4), six) = (stage.tenant_vm("web", "node-1").await?, stage.in_family(Family::IPv6));
    let (v6, outsider, outsider6) = (Peer::new(vm.end(six.family))?, stage.outsider()?, six.outsider()?);
    let main = tenant.give_address(&vm, "main", json!({"method": "WholeIP"})).await?;
    serves(&v4, main, &outsider).await?;
    let web = tenant.give_address(&vm, "web", json!({"method": "PortList", "ports": [OPEN]})).await?;
    let next = tenant.give_address(&vm, "next", json!({"method": "WholeIP", "family": "IPv6"})).await?;

    serves(&v4, main, &outsider).await?;
    serves(&v6, next, &outsider6).await?;
    let seen = outsider.call(Transport::Tcp, (web, OPEN)).await?.seen;
    ensure_eq!((seen.host.as_str(), seen.peer.ip()), (vm.name(), outsider.ip));
    blocks_both(&outsider, (web, UNLISTED), &v4).await?;

    let table = stage.lab.kubectl(&["get", "natmaps"])?;
    let row =
        table.lines().find(|row| row.contains(&format!("{}/", stage.namespace))).context(table.clone())?;
    let (map, proxy) =
        (stage.node.exec(&["mooring-agent", "map"])?, stage.node.sh("nft list table ip kube-proxy")?);
    ensure!(["node-1", "Active", "True"].iter().all(|word| row.contains(word)), "{row}");
    for (address, egress) in [(main, true), (web, false), (next, true)] {
        ensure_eq!(stage.mapping(address)?.egress, egress);
        let address = address.to_string();
        ensure!(row.contains(&address) && map.contains(&address), "{address} is missing from\n{row}\n{map}");
        ensure!(!proxy.contains(&format!("{address} ")), "kube-proxy handles {address} too");
    }
    Ok(())
}

async fn a_claim_outlives_its_vm_and_moves_to_another_node(stage: &Stage<'_>) -> Result<()> {
    let ((tenant, a, at_a), outsider) = (stage.tenant_vm("a", "node-1").await?, stage.outsider()?);
    let claim = tenant.apply(stage.claim("kept")).await?;
    let by_claim = json!({"method": "WholeIP", "claimName": "kept"});
    let first = tenant.attach(&a, "public", by_claim.clone()).await?;
    let address = tenant.attached(&first).await?;
    serves(&at_a, address, &outsider).await?;

    let open = flows(&outsider, address, &at_a).await?;
    tenant.delete(&first).await?;
    eventually("the node has let go", async || {
        ensure!(stage.node.map()?.addresses.iter().all(|held| held.address != address), "it holds {address}");
        Ok(())
    })
    .await?;
    all_dead(open).await?;
    stage.lab.remove(a.name()).await?;
    let (_, b, at_b) = stage.tenant_vm("b", "node-2").await?;
    // The router may say that nobody answers for the address. Nothing may come from the address itself.
    let (outside, inside) = (outsider.wire()?, at_b.wire()?);
    none_crosses(&outside, &[Packet::tcp((outsider.ip, 5000), (address, OPEN), SYN)], &inside).await?;
    outside.receives_none(|packet| packet.source == address).await?;
    for node in stage.lab.nodes() {
        ensure!(
            !stage.ip(node, "neigh show proxy")?.contains(&format!("{address} ")),
            "{} answers",
            node.name()
        );
    }
    let status = tenant.get(&claim).await?["status"].take();
    ensure_eq!((&status["phase"], &status["addresses"][0]["address"]), (&json!("Bound"), &json!(address)));

    ensure_eq!(tenant.give_address(&b, "moved", by_claim).await?, address);
    serves(&at_b, address, &outsider).await
}

/// `node-3` is this case's alone.
async fn attached_waits_for_the_agent(stage: &Stage<'_>) -> Result<()> {
    let ((tenant, vm, peer), outsider) = (stage.tenant_vm("web", "node-3").await?, stage.outsider()?);
    let agent = Part::agent("node-3");
    for load_balancer in [json!({"method": "PortList", "ports": [22]}), json!({"method": "WholeIP"})] {
        stage.lab.stop(&agent)?;
        let attachment = tenant.attach(&vm, "public", load_balancer).await?;
        tenant.says(&attachment, "Programmed", Reason::WaitingForNode).await?;
        throughout(Duration::from_secs(1), "it waits while the agent is stopped", async || {
            ensure!(tenant.get(&attachment).await?["status"]["phase"] != "Attached");
            Ok(())
        })
        .await?;
        stage.lab.start(&agent).await?;
        leaves_from(&peer, tenant.attached(&attachment).await?, &outsider).await?;
    }
    Ok(())
}

async fn an_edit_reaches_the_packets(stage: &Stage<'_>) -> Result<()> {
    let (tenant, vm, peer) = stage.tenant_vm("web", "node-1").await?;
    let (friend, blocked) = (stage.outsider()?, stage.outsider()?);
    let old = tenant.give_address(&vm, "old", json!({"method": "WholeIP", "family": stage.family})).await?;
    let mut spec = json!({"method": "PortList", "family": stage.family, "ports": [OPEN]});
    let new = tenant.give_address(&vm, "new", spec.clone()).await?;
    blocks(&friend, Transport::Udp, (new, OPEN), &peer).await?;
    let mut open = flows(&peer, friend.ip, &friend).await?;
    ensure_eq!(open[0].seen.peer.ip(), old);

    spec["extraPorts"] = json!([{"protocol": "UDP", "port": OPEN - 1, "endPort": OPEN}]);
    spec["sourceRanges"] = json!([ipnet::IpNet::from(friend.ip)]);
    spec["egress"] = "Primary".into();
    ensure_eq!(tenant.give_address(&vm, "new", spec).await?, new);
    serves(&peer, new, &friend).await?;
    blocks_both(&blocked, (new, OPEN), &peer).await?;
    all_live(&mut open).await
}

async fn a_vm_that_is_not_ready_keeps_its_primary(stage: &Stage<'_>) -> Result<()> {
    let (tenant, vm, peer) = stage.tenant_vm("paused", "node-1").await?;
    stage
        .lab
        .admin
        .set_status(&vm.pod, json!({"conditions": [{"type": "Ready", "status": "False"}]}))
        .await?;
    let address = tenant.give_address(&vm, "public", json!({"method": "PortList", "ports": [22]})).await?;
    leaves_from(&peer, address, &*stage.outsider()?).await
}

async fn a_broken_attachment_says_why_and_harms_no_other(stage: &Stage<'_>) -> Result<()> {
    let ((tenant, vm, peer), outsider) = (stage.tenant_vm("web", "node-1").await?, stage.outsider()?);
    let address = tenant.give_address(&vm, "good", json!({"method": "WholeIP"})).await?;
    let mut open = flows(&outsider, address, &peer).await?;

    let no_ports =
        tenant.attach(&vm, "no-ports", json!({"method": "PortList"})).await.err().context("it was stored")?;
    ensure!(format!("{no_ports:#}").contains("needs ports"), "{no_ports:#}");
    let no_claim = tenant.attach(&vm, "no-claim", json!({"method": "WholeIP", "claimName": "typo"})).await?;
    let message = tenant.says(&no_claim, "Provisioned", Reason::ClaimNotFound).await?;
    ensure!(message.contains("typo"), "{message}");
    let class =
        stage.lab.admin.apply(class(&format!("{}-broken", stage.namespace), &["192.0.2.999"])).await?;
    let message = stage.lab.admin.says(&class, "Accepted", Reason::PoolRefused).await?;
    ensure!(message.contains("192.0.2.999"), "{message}");

    all_live(&mut open).await?;
    reaches(&outsider, tenant.give_address(&vm, "later", json!({"method": "WholeIP"})).await?, &peer).await
}

pub(super) fn cases_that_stop_the_controller() -> Vec<Case> {
    cases![a_restarted_controller_gives_no_address_twice]
}

async fn a_restarted_controller_gives_no_address_twice(stage: &Stage<'_>) -> Result<()> {
    let (lab, mut claims, mut addresses) = (stage.lab, Vec::new(), Vec::new());
    let tenant = lab.tenant(&stage.namespace).await?;
    // The second batch waits for the new controller, and its names come first in any list.
    for batch in ["old", "new"] {
        lab.stop(&Part::Controller)?;
        for number in 0..10 {
            claims.push(tenant.apply(stage.claim(&format!("{batch}-{number}"))).await?);
        }
        lab.start(&Part::Controller).await?;
        let earlier = std::mem::take(&mut addresses);
        for claim in &claims {
            addresses.push(tenant.bound(claim).await?);
        }
        ensure!(
            addresses.starts_with(&earlier) && addresses.iter().all_unique(),
            "{earlier:?} became {addresses:?}"
        );
    }
    Ok(())
}

async fn a_tenant_is_told_of_a_vm_over_its_share(stage: &Stage<'_>) -> Result<()> {
    let (tenant, vm, end) = stage.tenant_vm("busy", "node-1").await?;
    let attachment = tenant.attach(&vm, "main", json!({"method": "WholeIP"})).await?;
    let address = tenant.attached(&attachment).await?;
    shares::flood(stage, &end, address, Talk::Udp, FLOOD)?;
    let message = tenant.says(&attachment, "OverShare", Reason::OverShare).await?;
    ensure!(message.contains("more flows than its share of node node-1"), "{message}");
    ensure_eq!(tenant.attached(&attachment).await?, address);
    Ok(())
}
