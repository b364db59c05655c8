//! Live migration, and each way in which it departs from the plain order.

use std::{net::IpAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Event;
use lab::{Lab, Migration, PATIENCE, Part, PodIp, ROUTED_CLASS, eventually, traffic::Transport};
use mooring_api::{
    Family,
    nat::Role::{Active, Draining, Standby},
};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    SHARED,
    busy::Busy,
    checks::{LISTED, UNLISTED, attach_both, attachment_status, has_roles, only_answerer, serve},
};

async fn busy<'a>(lab: &'a Lab, namespace: &str) -> Result<Busy<'a>> {
    let mut busy = Busy::start(lab, namespace, "public").await?;
    busy.connect(1).await?;
    Ok(busy)
}

/// Begins to migrate from `node-1` to `node-2`, and waits until the target stands by.
async fn begin<'a>(lab: &'a Lab, busy: &Busy<'_>, ip: PodIp) -> Result<Migration<'a>> {
    let migration = lab.begin_migration(busy.vm.name(), "node-2", ip).await?;
    has_roles(lab, &busy.vm.namespace, &[("node-1", Active), ("node-2", Standby)]).await?;
    Ok(migration)
}

/// As [`Lab::migrate`], but the memory's copy outlasts the target's programming however slow the machine.
async fn migrate(lab: &Lab, busy: &mut Busy<'_>, to: &str) -> Result<()> {
    let mut migration = lab.begin_migration(busy.vm.name(), to, PodIp::Kept).await?;
    migration.target_programmed(PATIENCE).await?;
    migration.cut_over().await?;
    busy.vm = migration.finish().await?;
    Ok(())
}

pub(crate) async fn twenty_migrations_reset_nothing_and_use_no_wrong_source(lab: &Lab) -> Result<()> {
    migrates_twenty_times(lab, Busy::start(lab, "twenty", "public").await?).await
}

pub(crate) async fn routed_connections_survive_twenty_migrations(lab: &Lab) -> Result<()> {
    lab.start_bgp(&SHARED).await?;
    migrates_twenty_times(lab, Busy::start_routed(lab, "twenty").await?).await
}

async fn migrates_twenty_times(lab: &Lab, mut busy: Busy<'_>) -> Result<()> {
    busy.connect(20).await?;
    for round in 1..=20 {
        migrate(lab, &mut busy, SHARED[round % SHARED.len()]).await?;
        busy.carries_on().await?;
    }
    busy.settles().await
}

pub(crate) async fn a_translated_address_follows_a_guest_behind_a_bridge(lab: &Lab) -> Result<()> {
    let vm = lab.bridged_vm("bridged/vm", SHARED[0]).await?;
    let _server = vm.end(Family::IPv4).serve(&[LISTED])?;
    let address = lab.admin.give_address(&vm, "main", json!({"method": "WholeIP"})).await?;
    let mut flow = lab.reaches((address, LISTED), vm.name()).await?;
    for node in [SHARED[1], SHARED[2], SHARED[0]] {
        lab.migrate(vm.name(), node).await?;
        has_roles(lab, "bridged", &[(node, Active)]).await?;
        flow.echo(100_000).await?;
    }
    Ok(())
}

pub(crate) async fn an_aborted_migration_leaves_the_addresses_with_the_source(lab: &Lab) -> Result<()> {
    let mut busy = busy(lab, "aborted").await?;
    let mut migration = begin(lab, &busy, PodIp::Kept).await?;
    migration.move_egress()?;
    busy.connect(1).await?;
    busy.vm = migration.abort().await?;
    busy.settles().await?;
    for address in busy.addresses {
        only_answerer(lab, address, "node-1").await?;
    }
    Ok(())
}

pub(crate) async fn one_migration_may_follow_hard_on_another(lab: &Lab) -> Result<()> {
    let mut busy = busy(lab, "in-a-row").await?;
    // Straight back, while the first node may still be letting go, and then on to a third.
    for node in ["node-2", "node-1", "node-3"] {
        migrate(lab, &mut busy, node).await?;
    }
    busy.settles().await
}

pub(crate) async fn roles_ignore_whether_both_pods_are_ready_or_neither(lab: &Lab) -> Result<()> {
    let mut busy = busy(lab, "readiness").await?;
    let mut migration = begin(lab, &busy, PodIp::Kept).await?;
    for (active, [first, second]) in [("node-1", [Active, Standby]), ("node-2", [Draining, Active])] {
        if second == Active {
            migration.cut_over().await?;
        }
        for are_ready in [true, false] {
            migration.set_ready(are_ready, are_ready).await?;
            busy.connect(1).await?;
            busy.carries_on().await?;
            has_roles(lab, "readiness", &[("node-1", first), ("node-2", second)]).await?;
            only_answerer(lab, busy.addresses[usize::from(are_ready) + 1], active).await?;
            eventually("the attachment names the active node", async || {
                let status = attachment_status(lab, "readiness", "listed").await?;
                ensure!(status["phase"] == "Attached" && status["nodeName"] == active, "{status}");
                Ok(())
            })
            .await?;
        }
    }
    busy.vm = migration.finish().await?;
    busy.settles().await
}

pub(crate) async fn connections_open_and_last_while_egress_has_moved_early(lab: &Lab) -> Result<()> {
    let mut busy = busy(lab, "early").await?;
    let mut migration = begin(lab, &busy, PodIp::Kept).await?;
    migration.move_egress()?;
    busy.connect(2).await?;
    busy.carries_on().await?;
    let target = lab.node("node-2")?.map()?;
    for mapping in target.addresses.iter().filter(|it| busy.addresses.contains(&it.address)) {
        let (sent, got) = (&mapping.counters.outbound, &mapping.counters.inbound);
        let is_one_way = *sent != Default::default() && *got == Default::default();
        ensure!(is_one_way, "packets should only leave by the target, which has {mapping:?}");
    }
    migration.cut_over().await?;
    busy.vm = migration.finish().await?;
    busy.settles().await
}

/// On OVN the guest's packets leave by the target for all the time that its pod takes to start.
pub(crate) async fn connections_open_and_last_while_the_target_pod_has_no_ip(lab: &Lab) -> Result<()> {
    let mut busy = busy(lab, "pending").await?;
    lab.withhold_ip(busy.vm.name());
    let mut migration = begin(lab, &busy, PodIp::Kept).await?;
    busy.connect(1).await?;
    busy.carries_on().await?;
    migration.grant_ip().await?;
    migration.target_programmed(PATIENCE).await?;
    migration.cut_over().await?;
    busy.vm = migration.finish().await?;
    busy.settles().await
}

pub(crate) async fn the_addresses_follow_a_changed_pod_ip(lab: &Lab) -> Result<()> {
    let mut busy = Busy::start(lab, "readdressed", "public").await?;
    let (before, mut migration) = (busy.vm.addresses, begin(lab, &busy, PodIp::Changed).await?);
    migration.cut_over().await?;
    busy.vm = migration.finish().await?;
    ensure!(busy.vm.addresses.v4 != before.v4 && busy.vm.addresses.v6 != before.v6);
    busy.serve_anew()?;
    busy.settles().await
}

pub(crate) async fn bgp_routes_follow_the_vm(lab: &Lab) -> Result<()> {
    lab.start_bgp(&SHARED[..2]).await?;
    let mut busy = Busy::start(lab, "routed", ROUTED_CLASS).await?;
    let addresses = busy.addresses;
    let routed_to = async |node| {
        let hops = lab.node(node)?.addresses();
        eventually(&format!("the router sends the addresses to {node}"), async || {
            for address in addresses {
                let route = lab.router().ip(&format!("route get {address}"))?;
                ensure!(route.contains(&format!("via {} ", hops.of(Family::of(address)))), "{route}");
            }
            Ok(())
        })
        .await
    };
    routed_to("node-1").await?;
    busy.connect(2).await?;
    for node in ["node-2", "node-1"] {
        migrate(lab, &mut busy, node).await?;
        routed_to(node).await?;
        busy.settles().await?;
    }
    let held = lab.node("node-1")?.map()?.addresses;
    ensure!(held.iter().all(|it| it.announced_on.is_empty() || !addresses.contains(&it.address)), "{held:?}");
    for address in [addresses[1], addresses[2]] {
        is_blackholed_and_comes_back(lab, address).await?;
    }
    routed_to("node-1").await
}

async fn is_blackholed_and_comes_back(lab: &Lab, address: IpAddr) -> Result<()> {
    let address = &address.to_string();
    let router_has = async |routes, blackholes| {
        eventually(&format!("the router has {routes} routes, {blackholes} of them blackholes"), async || {
            let shown = lab.bgp_routes(address.parse()?)?;
            let found = ["BGP.origin", "(65535,666)"].map(|words| shown.matches(words).count());
            ensure!(found == [routes, blackholes], "{shown}");
            Ok(())
        })
        .await
    };
    lab.kubectl(&["mooring", "suspend", address, "--blackhole", "--reason", "under attack"])?;
    router_has(2, 2).await?;
    lab.kubectl(&["mooring", "resume", address])?;
    router_has(1, 0).await
}

pub(crate) async fn a_target_that_stays_unprogrammed_raises_an_event(lab: &Lab) -> Result<()> {
    let vm = lab.vm("unready/vm", "node-3").await?;
    attach_both(lab, &vm).await?;
    lab.stop(&Part::agent("node-9"))?;
    let migration = lab.begin_migration(vm.name(), "node-9", PodIp::Kept).await?;
    eventually("the tenant is warned", async || {
        let events = lab.admin.list::<Event>().await?;
        let is_warning = |event: &Event| {
            event.reason.as_deref() == Some("StandbyNotProgrammed")
                && event.metadata.namespace.as_deref() == Some("unready")
                && event.message.as_ref().is_some_and(|message| message.contains("node-9"))
        };
        ensure!(events.iter().any(is_warning), "there is no such event");
        Ok(())
    })
    .await?;
    lab.start(&Part::agent("node-9")).await?;
    migration.target_programmed(PATIENCE).await?;
    migration.abort().await.map(drop)
}

/// Each part in turn is down from before the target pod is made until a second after the source pod has ended.
pub(crate) async fn connections_outlast_an_agent_or_the_controller_that_is_down(lab: &Lab) -> Result<()> {
    let mut busy = Busy::start_with(lab, "unattended", "public", true).await?;
    busy.connect(1).await?;
    let [first, second] = [SHARED[0], SHARED[1]];
    for (part, to) in
        [(Part::agent(second), second), (Part::agent(second), first), (Part::Controller, second)]
    {
        lab.stop(&part)?;
        let mut migration = lab.begin_migration(busy.vm.name(), to, PodIp::Kept).await?;
        migration.cut_over().await?;
        busy.vm = migration.finish().await?;
        sleep(Duration::from_secs(1)).await;
        lab.start(&part).await?;
        busy.settles().await.with_context(|| format!("migrating to {to} while {part} was down"))?;
    }
    Ok(())
}

pub(crate) async fn clients_on_both_nodes_keep_their_connections(lab: &Lab) -> Result<()> {
    let mut busy = busy(lab, "called").await?;
    for node in &SHARED[..2] {
        let (host, pod) = (lab.node(node)?, lab.pod(&format!("clients/pod-on-{node}"), node, &[]).await?);
        let vm = lab.vm(&format!("clients-on-{node}/vm"), node).await?;
        attach_both(lab, &vm).await?;
        busy.connect_from(|family| host.at(host.addresses().of(family))).await?;
        busy.connect_from(|family| pod.end(family)).await?;
        busy.connect_from(|family| vm.end(family)).await?;
    }
    for node in [SHARED[1], SHARED[0]] {
        migrate(lab, &mut busy, node).await?;
        busy.settles().await.with_context(|| format!("after migrating to {node}"))?;
    }
    Ok(())
}

/// The guest's answers then reach each caller's primary with the pod's IP as their source.
pub(crate) async fn calling_vms_outlast_an_early_move_to_an_unprogrammed_target(lab: &Lab) -> Result<()> {
    let mut busy = Busy::start_with(lab, "answering", "public", true).await?;
    for node in SHARED {
        let vm = lab.vm(&format!("callers-on-{node}/vm"), node).await?;
        attach_both(lab, &vm).await?;
        busy.connect_from(|family| vm.end(family)).await?;
    }
    lab.stop(&Part::Controller)?;
    let mut migration = lab.begin_migration(busy.vm.name(), SHARED[1], PodIp::Kept).await?;
    migration.move_egress()?;
    sleep(Duration::from_secs(1)).await;
    lab.start(&Part::Controller).await?;
    migration.target_programmed(PATIENCE).await?;
    migration.cut_over().await?;
    busy.vm = migration.finish().await?;
    busy.settles().await
}

pub(crate) async fn a_migration_revives_no_flow_that_the_filter_has_ended(lab: &Lab) -> Result<()> {
    let vm = lab.vm("narrowed/vm", SHARED[0]).await?;
    let _servers = serve(&vm)?;
    let ports = |ports: &[u16]| json!({"method": "PortList", "ports": ports});
    let address = lab.admin.give_address(&vm, "main", ports(&[LISTED, UNLISTED])).await?;
    let mut kept = lab.call(Transport::Tcp, (address, LISTED), vm.name()).await?;
    let ended = lab.call(Transport::Tcp, (address, UNLISTED), vm.name()).await?;
    lab.admin.give_address(&vm, "main", ports(&[LISTED])).await?;
    lab.migrate(vm.name(), SHARED[1]).await?;
    has_roles(lab, "narrowed", &[(SHARED[1], Active)]).await?;
    kept.echo(100).await?;
    ended.is_dead().await
}
