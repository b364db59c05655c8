//! ARP and NDP for a public address.

use mooring_api::nat::Announce;

use crate::prelude::*;

pub(super) fn cases() -> Vec<Case> {
    cases![
        the_node_answers_without_owning_the_address,
        unicast_probes_are_answered,
        a_move_updates_the_routers_cache,
        an_address_that_others_announce_is_only_delivered,
    ]
}

async fn the_node_answers_without_owning_the_address(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [address]), outsider) = (stage.vm([whole().primary()]).await?, stage.outsider()?);
    stage.forget(address)?;
    reaches(&outsider, address, &vm).await?;
    router_learns(stage, address).await?;
    ensure_eq!(stage.mapping(address)?.announced_on, ["eth0"]);
    ensure_eq!(stage.ip(stage.node, &format!("addr show to {address}"))?, "");
    if let IpAddr::V6(address) = address {
        let solicited_node = format!("ff02::1:ff00:{:x}\n", address.segments()[7]);
        let groups = stage.ip(stage.node, "maddr show dev eth0")?.replace(" users", "\n");
        ensure!(groups.contains(&solicited_node), "eth0 is not in {solicited_node}: {groups}");
    }
    Ok(())
}

async fn unicast_probes_are_answered(stage: &Stage<'_>) -> Result<()> {
    let ((_vm, [address]), router) = (stage.vm([whole()]).await?, stage.lab.router());
    let mac = stage.node.mac("eth0")?;
    eventually("a unicast probe is answered", async || {
        let state = neighbour(stage, address)?["state"][0].clone();
        if state != "REACHABLE" && state != "PROBE" {
            stage.ip(router, &format!("neigh replace {address} dev lan lladdr {mac} nud probe"))?;
        }
        ensure!(state == "REACHABLE", "the router's entry is {state}");
        Ok(())
    })
    .await
}

async fn a_move_updates_the_routers_cache(stage: &Stage<'_>) -> Result<()> {
    let ((mut old, [address]), outsider) = (stage.vm([whole().primary()]).await?, stage.outsider()?);
    reaches(&outsider, address, &old).await?;
    old.entries.clear();
    stage.program(&old).await?;
    let far_side = stage.on_other_node();
    let mut new = far_side.guest().await?;
    new.add(address, whole().primary());
    far_side.program(&new).await?;
    router_learns(&far_side, address).await?;
    serves(&new, address, &outsider).await?;

    ensure!(!stage.ip(stage.node, "neigh show proxy")?.contains(&format!("{address} ")), "both nodes answer");
    stage.forget(address)?;
    reaches(&outsider, address, &new).await
}

async fn an_address_that_others_announce_is_only_delivered(stage: &Stage<'_>) -> Result<()> {
    let (mut vm, outsider) = (stage.guest().await?, stage.outsider()?);
    let address = vm.add(stage.address(), whole().primary());
    vm.entries[0].announce = Announce::None;
    stage.program(&vm).await?;
    blocks_both(&outsider, (address, UNLISTED), &vm).await?;
    stage.ip(stage.lab.router(), &format!("route add {address} via {}", stage.node_ip()))?;
    serves(&vm, address, &outsider).await
}

/// The router's neighbour entry for an address.
fn neighbour(stage: &Stage<'_>, address: IpAddr) -> Result<Value> {
    let entries = stage.ip(stage.lab.router(), &format!("-json neigh show {address} dev lan"))?;
    Ok(serde_json::from_str::<Value>(&entries)?[0].clone())
}

/// Waits, sending nothing, until the router has the node's MAC address for `address`.
async fn router_learns(stage: &Stage<'_>, address: IpAddr) -> Result<()> {
    eventually("the router knows the node's MAC address", async || {
        ensure_eq!(neighbour(stage, address)?["lladdr"], stage.node.mac("eth0")?);
        Ok(())
    })
    .await
}
