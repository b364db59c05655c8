//! Addresses that are the network's own, or nobody's.

use lab::{
    fakes::placement::natmap,
    network::addresses::{PUBLIC, SECOND_PUBLIC, in_subnet},
    traffic::SILENCE,
};
use mooring_api::nat::FailureReason;
use tokio::time::sleep;

use super::report;
use crate::prelude::*;

pub(super) fn cases() -> Vec<Case> {
    cases![
        the_networks_own_addresses_are_refused,
        an_address_that_another_host_answers_for_waits_until_it_stops,
        an_idle_address_of_a_routed_range_goes_no_further,
    ]
}

/// Waits until the workload's first address is refused, and reported to the allocator, as being `what`.
async fn is_refused(stage: &Stage<'_>, vm: &Workload, what: &str) -> Result<()> {
    let (map, address) = (natmap(&vm.guest, &vm.entries), vm.entries[0].address);
    stage.lab.admin.apply(&map).await?;
    let failures = eventually("the agent answers", async || stage.lab.failures(&map).await).await?;
    let (_, failure) = failures.first().with_context(|| format!("{what} is served"))?;
    ensure!(
        failure.reason == FailureReason::AddressConflict && failure.message.contains(what),
        "{failure:?}"
    );
    ensure!(stage.mapping(address).is_err(), "the kernel holds {what}");
    eventually("the NATNode lists it", async || {
        let reserved = report(stage).await?.reserved;
        ensure!(reserved.iter().any(|it| it.address == address && it.reason.contains(what)), "{reserved:?}");
        Ok(())
    })
    .await
}

async fn the_networks_own_addresses_are_refused(stage: &Stage<'_>) -> Result<()> {
    let (own, subnet) = (stage.address(), PUBLIC.of(stage.family));
    stage.node.add_address("eth1", in_subnet(own, subnet))?;
    stage.start_agent().await?;
    let mut vm = stage.pod().await?;
    let last = match stage.family {
        Family::IPv4 => (subnet.broadcast(), "the broadcast address"),
        Family::IPv6 => (subnet.network(), "the network address"),
    };
    for (address, what) in
        [(SECOND_PUBLIC.host(1).of(stage.family), "the gateway"), (own, "own address"), last]
    {
        vm.entries.clear();
        vm.add(address, whole().primary());
        is_refused(stage, &vm, what).await?;
    }
    Ok(())
}

async fn an_address_that_another_host_answers_for_waits_until_it_stops(stage: &Stage<'_>) -> Result<()> {
    let (address, router) = (stage.address(), stage.lab.router());
    router.add_address("lan", address)?;
    stage.start_agent().await?;
    let (mut vm, outsider) = (stage.pod().await?, stage.outsider()?);
    vm.add(address, whole().primary());
    is_refused(stage, &vm, &router.mac("lan")?).await?;

    stage.ip(router, &format!("addr del {} dev lan", ipnet::IpNet::from(address)))?;
    stage.program(&vm).await?;
    serves(&vm, address, &outsider).await
}

/// The router sends both addresses to the node, whose default route leads back.
async fn an_idle_address_of_a_routed_range_goes_no_further(stage: &Stage<'_>) -> Result<()> {
    stage.start_agent().await?;
    stage.vm([whole()]).await?;
    let (idle, foreign, client) = (stage.address(), stage.outsider()?.ip, stage.outsider()?);
    let (router, socket) = (stage.lab.router(), client.host.udp((client.ip, 0).into())?);
    let mut returned = Vec::new();
    for address in [idle, foreign] {
        stage.ip(router, &format!("route add {address} via {} dev lan", stage.node_ip()))?;
        returned.push(router.sink("lan", &format!("{} daddr {address}", stage.nft_family()))?);
    }
    socket.send_to(b"anyone?", (idle, OPEN)).await?;
    router
        .udp((lab::network::addresses::LAN.host(1).of(stage.family), 0).into())?
        .send_to(b"back", (foreign, OPEN))
        .await?;
    returned[1].reaches(1).await?;
    sleep(SILENCE).await;
    ensure_eq!(returned[0].count()?, 0);
    Ok(())
}
