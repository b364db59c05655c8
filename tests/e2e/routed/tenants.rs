//! Routed addresses as a tenant gets them, on a cluster that has no IPv6.

use ipnet::IpNet;
use lab::{
    Cluster, Guest,
    cluster::objects::Edit,
    network::addresses::PRIVATE,
    routed::{ADDRESS_CLASS, PREFIX_CLASS},
    traffic::{Daemon, FtpMode},
};
use mooring_api::{Reason, attachment::GUEST_CONFIGURED};

use crate::prelude::*;

pub(super) fn cases() -> Vec<Case> {
    cases![
        a_guest_binds_each_of_two_addresses_and_is_seen_as_each,
        active_ftp_works_on_the_second_address,
        passive_ftp_works_on_the_second_address,
        the_attachment_says_when_the_guest_has_configured_it,
        a_claim_moves_to_a_vm_on_another_node,
    ]
}

pub(super) fn cases_with_prefixes() -> Vec<Case> {
    cases![
        a_guest_gets_a_64_with_no_configuration,
        a_routed_source_reaches_no_address_that_another_node_hides
    ]
}

async fn tenant_vm(stage: &Stage<'_>, name: &str) -> Result<(Cluster, Guest)> {
    let vm = stage.lab.bridged_vm(&stage.id(name), stage.node.name()).await?;
    Ok((stage.lab.tenant(&stage.namespace).await?, vm))
}

fn whole_address(stage: &Stage<'_>) -> Value {
    json!({"className": ADDRESS_CLASS, "family": stage.family, "method": "WholeIP"})
}

/// A guest that has configured a whole address, and then one attached as `second` says.
async fn two_addresses(stage: &Stage<'_>, second: Value) -> Result<[End; 2]> {
    let (tenant, vm) = tenant_vm(stage, "web").await?;
    let (first, second) = tokio::try_join!(
        tenant.give_address(&vm, "first", whole_address(stage)),
        tenant.give_address(&vm, "second", second)
    )?;
    Ok([vm.hold(first)?, vm.hold(second)?])
}

async fn a_guest_binds_each_of_two_addresses_and_is_seen_as_each(stage: &Stage<'_>) -> Result<()> {
    let outsider = stage.outsider()?;
    for own in two_addresses(stage, whole_address(stage)).await? {
        let own = Peer::new(own)?;
        serves(&own, own.ip, &outsider).await?;
    }
    Ok(())
}

async fn downloads(stage: &Stage<'_>, second: Value, mode: FtpMode) -> Result<()> {
    let ([_, second], client) = (two_addresses(stage, second).await?, stage.outsider()?);
    let content = "a line of the file\n".repeat(10_000);
    let server = Daemon::vsftpd(&second.host, stage.family, "file", &content).await?;
    // curl takes a data connection from anyone, which a client's firewall would not.
    let ip = stage.nft_family();
    client.host.sink("eth0", &format!("{ip} daddr {} {ip} saddr != {}", client.ip, second.ip))?;
    ensure!(server.ftp(&client, second.ip, mode, "file")? == content, "the file came changed");
    Ok(())
}

async fn active_ftp_works_on_the_second_address(stage: &Stage<'_>) -> Result<()> {
    let control_only = whole_address(stage).with("method", "PortList").with("ports", [21]);
    downloads(stage, control_only, FtpMode::Active).await
}

async fn passive_ftp_works_on_the_second_address(stage: &Stage<'_>) -> Result<()> {
    downloads(stage, whole_address(stage), FtpMode::Passive).await
}

async fn the_attachment_says_when_the_guest_has_configured_it(stage: &Stage<'_>) -> Result<()> {
    let (tenant, vm) = tenant_vm(stage, "web").await?;
    let attachment = tenant.attach(&vm, "public", whole_address(stage)).await?;
    let address = tenant.attached(&attachment).await?;
    let advice = tenant.says(&attachment, GUEST_CONFIGURED, Reason::GuestNotConfigured).await?;
    ensure!(advice.contains(&address.to_string()) && advice.contains("guest-config"), "{advice}");
    // It sends nothing, so only the agent's probe can find out.
    vm.hold(address)?;
    tenant.says(&attachment, GUEST_CONFIGURED, Reason::GuestConfigured).await.map(drop)
}

async fn a_claim_moves_to_a_vm_on_another_node(stage: &Stage<'_>) -> Result<()> {
    let ((tenant, old), outsider) = (tenant_vm(stage, "old").await?, stage.outsider()?);
    let (_, new) = tenant_vm(&stage.on_other_node(), "new").await?;
    tenant.apply(stage.claim("kept").with("spec.className", ADDRESS_CLASS)).await?;
    let by_claim = json!({"method": "WholeIP", "claimName": "kept"});
    let first = tenant.attach(&old, "public", by_claim.clone()).await?;
    let address = tenant.attached(&first).await?;
    let (at_old, at_new) = (Peer::new(old.hold(address)?)?, Peer::new(new.hold(address)?)?);
    serves(&at_old, address, &outsider).await?;

    tenant.delete(&first).await?;
    ensure_eq!(tenant.give_address(&new, "moved", by_claim).await?, address);
    settles("the new VM has the address", async || serves(&at_new, address, &outsider).await).await?;
    blocks_both(&at_old, (outsider.ip, UNLISTED), &outsider).await
}

async fn a_guest_gets_a_64_with_no_configuration(stage: &Stage<'_>) -> Result<()> {
    let ((tenant, vm), outsider) = (tenant_vm(stage, "web").await?, stage.outsider()?);
    ensure_eq!(vm.sh("ip -6 addr show scope global; ip -6 route show default")?, "");
    let attachment =
        tenant.attach(&vm, "public", whole_address(stage).with("className", PREFIX_CLASS)).await?;
    let mut attached = tenant.shows(&attachment, "status.phase", "Attached").await?;
    let prefix: IpNet = serde_json::from_value(attached["status"]["addresses"][0].take())?;
    ensure_eq!(prefix.prefix_len(), 64);
    stage.lab.route_prefix(prefix, &vm.node)?;

    let own = Peer::new(vm.autoconfigures(prefix).await?)?;
    reaches(&outsider, own.ip, &own).await?;
    leaves_from(&vm.unbound(Family::IPv6), own.ip, &outsider).await?;
    tenant.says(&attachment, GUEST_CONFIGURED, Reason::GuestConfigured).await.map(drop)
}

/// No Node shows the address, and the guest's node knows no better way to it than its default route.
async fn a_routed_source_reaches_no_address_that_another_node_hides(stage: &Stage<'_>) -> Result<()> {
    let ((tenant, vm), other) = (tenant_vm(stage, "web").await?, stage.on_other_node());
    let own = Peer::new(vm.hold(tenant.give_address(&vm, "public", whole_address(stage)).await?)?)?;
    serves(&own, own.ip, &*stage.outsider()?).await?;
    let hidden = PRIVATE.host(200).v6;
    stage.ip(other.node, &format!("addr add {hidden}/128 dev eth0 nodad preferred_lft 0"))?;
    stage.ip(stage.lab.router(), &format!("route add {hidden} via {}", other.node_ip()))?;
    let target = Peer::new(other.node.at(hidden))?;
    flows(&*stage.outsider()?, hidden, &target).await?;
    eventually("the node denies the calls", async || {
        blocks_both(&own, (hidden, OPEN), &target).await?;
        ensure!(stage.mapping(own.ip)?.counters.drops.contains_key("DestinationDenied"));
        Ok(())
    })
    .await
}
