//! Routes and rules as admins write them, and what is said when they keep traffic away.

use lab::network::addresses::{LAN, PUBLIC, SECOND_PUBLIC, in_subnet};
use mooring_api::nat::Announce;

use super::{
    node_error, problem,
    uplinks::{close_first_uplink, start},
};
use crate::prelude::*;

pub(super) fn cases(datapath: Datapath) -> Vec<Case> {
    let mut cases = cases![
        an_uplinks_range_may_hold_the_nodes_own_address,
        an_admins_rule_may_select_the_gateway_too,
        what_keeps_traffic_away_is_named,
    ];
    if datapath == Datapath::Ebpf {
        cases.extend(cases![a_link_without_a_default_route_takes_the_fast_path]);
    }
    cases
}

async fn an_uplinks_range_may_hold_the_nodes_own_address(stage: &Stage<'_>) -> Result<()> {
    let own = stage.node.at(stage.address_in(SECOND_PUBLIC));
    stage.node.add_address("eth1", own.ip)?;
    let (vm, outsider) = start(stage, stage.address_in(SECOND_PUBLIC)).await?;
    flows(&own, vm.ip, &vm).await?;
    // The router drops this source unless it comes by the second uplink.
    reaches(&own, outsider.ip, &outsider).await
}

/// Such a rule routes the gateway's own ARP request back out, and the kernel then does not answer it.
async fn an_admins_rule_may_select_the_gateway_too(stage: &Stage<'_>) -> Result<()> {
    let (address, gateway) = (stage.address(), stage.address());
    let (vm, outsider) = start(stage, address).await?;
    close_first_uplink(stage, address)?;
    stage.lab.router().add_address("second", gateway)?;
    stage.ip(stage.lab.router(), &format!("route add {address} dev second src {gateway}"))?;
    stage.ip(stage.node, &format!("route add default via {gateway} dev eth1 onlink table 80"))?;
    // Last of all, ahead of ours as `ip` places it by itself, and far ahead.
    for priority in ["pref 32765", "", "pref 100"] {
        let rule = format!("from {} lookup 80 {priority}", PUBLIC.of(stage.family));
        stage.ip(stage.node, &format!("rule add {rule}"))?;
        settles(&format!("traffic flows under the rule {rule}"), async || {
            stage.forget(address)?;
            serves(&vm, address, &outsider).await
        })
        .await?;
        stage.program(&vm).await?;
    }
    ensure_eq!(stage.mapping(address)?.announced_on, ["eth1"]);
    Ok(())
}

async fn what_keeps_traffic_away_is_named(stage: &Stage<'_>) -> Result<()> {
    let address = stage.address();
    let (mut vm, outsider) = start(stage, address).await?;
    vm.entries[0].interfaces = vec!["eth0".into()];
    stage.program(&vm).await?;
    let (ip, version) = if stage.family == Family::IPv4 { ("ip -4", "ipv4") } else { ("ip -6", "ipv6") };
    let default = format!("default via {}", LAN.host(1).of(stage.family));
    let forwarding = format!("/proc/sys/net/{version}/conf/eth0/forwarding");
    let diversion = format!("to {address} iif eth0 lookup main pref 0");
    for (cause, damage, repair) in [
        ("default route", format!("{ip} route del default"), format!("{ip} route add {default}")),
        ("eth0/forwarding", format!("echo 0 > {forwarding}"), format!("echo 1 > {forwarding}")),
        ("routing rule", format!("{ip} rule add {diversion}"), format!("{ip} rule del {diversion}")),
    ] {
        stage.node.sh(&damage)?;
        node_error(stage, &vm, cause).await?;
        problem(stage, "NoRoute", cause).await?;
        stage.node.sh(&repair)?;
        stage.program(&vm).await?;
    }
    stage.forget(address)?;
    serves(&vm, address, &outsider).await
}

/// As a public VLAN on which MetalLB announces. The chart does not name it.
async fn a_link_without_a_default_route_takes_the_fast_path(stage: &Stage<'_>) -> Result<()> {
    let (address, own) = (stage.address(), stage.address());
    stage.ip(stage.node, "link set eth1 down")?;
    stage.ip(stage.node, "link set eth1 name vlan up")?;
    stage.node.add_address("vlan", in_subnet(own, PUBLIC.of(stage.family)))?;
    stage.ip(stage.lab.router(), &format!("route add {own} dev second"))?;
    stage.ip(stage.lab.router(), &format!("route add {address} via {own} dev second onlink"))?;
    stage.start_agent().await?;
    let (mut vm, outsider) = (stage.pod().await?, stage.outsider()?);
    vm.add(address, whole().primary());
    vm.entries[0].announce = Announce::None;
    stage.program(&vm).await?;
    serves(&vm, address, &outsider).await?;
    let inbound = stage.mapping(address)?.counters.inbound;
    ensure!(inbound.shortcut.packets > 0 && inbound.stack.packets == 0, "{inbound:?}");
    Ok(())
}
