//! What a VM's second address is for, with real servers in the guest.

use std::time::Duration;

use lab::{cluster::objects, throughout, traffic::Daemon};

use crate::prelude::*;

const SMTP: u16 = 25;

pub(super) fn cases() -> Vec<Case> {
    cases![
        nginx_serves_two_sites_on_port_443_of_two_addresses,
        sshd_is_kept_to_the_office_while_443_is_open_to_all,
        mail_leaves_from_the_second_address_before_and_after_a_migration,
        an_address_follows_the_ready_vm_and_does_not_go_back,
    ]
}

async fn nginx_serves_two_sites_on_port_443_of_two_addresses(stage: &Stage<'_>) -> Result<()> {
    let ((tenant, vm, _), outsider) = (stage.tenant_vm("web", "node-1").await?, stage.outsider()?);
    let sites = [("shop.example", 8443), ("blog.example", 9443)];
    let nginx = Daemon::nginx(&vm, &sites).await?;
    let mut addresses = Vec::new();
    for (name, port) in sites {
        let settings = json!({"family": stage.family, "method": "PortList", "extraPorts": [{"port": 443, "targetPort": port}]});
        addresses.push(tenant.give_address(&vm, name, settings).await?);
    }
    for ((name, _), (&own, &other)) in sites.into_iter().zip(addresses.iter().zip(addresses.iter().rev())) {
        ensure_eq!(nginx.curl(&outsider, name, own)?, name);
        let refusal =
            nginx.curl(&outsider, name, other).err().context("the other address has this certificate")?;
        ensure!(format!("{refusal:#}").contains("certificate"), "{refusal:#}");
    }
    Ok(())
}

async fn sshd_is_kept_to_the_office_while_443_is_open_to_all(stage: &Stage<'_>) -> Result<()> {
    let ((tenant, vm, guest), office, anyone) =
        (stage.tenant_vm("shell", "node-1").await?, stage.outsider()?, stage.outsider()?);
    let (sshd, nginx) = (Daemon::sshd(&vm).await?, Daemon::nginx(&vm, &[("shop.example", 443)]).await?);
    let ssh = json!({"port": 2222, "targetPort": 22, "sourceRanges": [office.ip]});
    let settings = json!({"family": stage.family, "method": "PortList", "ports": [443], "extraPorts": [ssh]});
    let address = tenant.give_address(&vm, "main", settings.clone()).await?;
    let is_as_asked = async || {
        let seen = sshd.ssh(&office, (address, 2222).into())?;
        ensure!(
            seen.starts_with(&format!("{} ", office.ip)) && seen.ends_with(&format!("{} 22", guest.ip)),
            "{seen}"
        );
        tokio::try_join!(
            anyone.unanswered(Transport::Tcp, (address, 2222)),
            office.unanswered(Transport::Tcp, (address, 22))
        )?;
        [&office, &anyone].iter().try_for_each(|client| nginx.curl(client, "shop.example", address).map(drop))
    };
    is_as_asked().await?;

    let mut clashing = settings;
    clashing["ports"] = json!([443, 2222]);
    let attachment = tenant.attach(&vm, "main", clashing).await?;
    let said = tenant.says(&attachment, "Ready", mooring_api::Reason::InvalidFilter).await?;
    ensure!(said.contains("tcp/2222 and tcp/2222:22@"), "{said}");
    is_as_asked().await
}

async fn mail_leaves_from_the_second_address_before_and_after_a_migration(stage: &Stage<'_>) -> Result<()> {
    let ((tenant, vm, guest), outsider) = (stage.tenant_vm("mail", "node-1").await?, stage.outsider()?);
    let _relay = outsider.serve(&[SMTP])?;
    let primary =
        tenant.give_address(&vm, "main", json!({"family": stage.family, "method": "WholeIP"})).await?;
    let remap = json!([{"port": SMTP, "targetPort": OPEN}]);
    let settings = json!({"family": stage.family, "method": "PortList", "extraPorts": remap, "egressFor": [{"port": SMTP}]});
    let second = tenant.give_address(&vm, "mail", settings).await?;
    let mut open = Vec::new();
    for node in [Some("node-2"), None] {
        let sent = guest.call(Transport::Tcp, (outsider.ip, SMTP)).await?;
        ensure_eq!(sent.seen.peer.ip(), second);
        ensure_eq!(guest.call(Transport::Udp, (outsider.ip, SMTP)).await?.seen.peer.ip(), primary);
        leaves_from(&guest, primary, &outsider).await?;
        open.extend([sent, outsider.call(Transport::Tcp, (second, SMTP)).await?]);
        if let Some(node) = node {
            stage.lab.migrate(vm.name(), node).await?;
            eventually("the source has let go", async || {
                ensure!(stage.mapping(second).is_err(), "it holds {second}");
                Ok(())
            })
            .await?;
        }
        all_live(&mut open).await?;
    }
    Ok(())
}

async fn an_address_follows_the_ready_vm_and_does_not_go_back(stage: &Stage<'_>) -> Result<()> {
    let ((tenant, a, at_a), outsider) = (stage.tenant_vm("a", "node-1").await?, stage.outsider()?);
    let (_, b, at_b) = stage.tenant_vm("b", "node-2").await?;
    let spec = json!({"selector": {"kubevirt.io": "virt-launcher"}, "ports": [{"port": OPEN}]});
    tenant.apply(objects::object("v1", "Service", &stage.id("pair"), spec)).await?;
    let settings = json!({"family": stage.family, "method": "WholeIP", "failover": "OnNotReady"});
    let attachment =
        tenant.apply(objects::plain_attachment(&stage.id("vip"), "Service", "pair", settings)).await?;
    let address = tenant.attached(&attachment).await?;
    let set_ready = async |vm: &lab::Guest, status: &str| {
        stage
            .lab
            .admin
            .set_status(&vm.pod, json!({"conditions": [{"type": "Ready", "status": status}]}))
            .await
    };
    let is_first = outsider.call(Transport::Tcp, (address, OPEN)).await?.seen.host == a.name();
    let (holder, standby) = if is_first { (&a, &at_b) } else { (&b, &at_a) };

    set_ready(holder, "False").await?;
    settles("the ready VM answers", async || serves(standby, address, &outsider).await).await?;
    let mut open = flows(&outsider, address, standby).await?;
    set_ready(holder, "True").await?;
    throughout(Duration::from_secs(2), "the address stays", async || {
        reaches(&outsider, address, standby).await
    })
    .await?;
    tenant.attached(&attachment).await?;
    all_live(&mut open).await
}
