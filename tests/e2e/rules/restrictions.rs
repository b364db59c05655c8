//! An admin's blocked ports and rate limits.

use std::time::Instant;

use mooring_api::filter::{PortRange, Protocol};

use crate::prelude::*;

pub(super) fn cases() -> Vec<Case> {
    cases![
        a_blocked_port_is_closed_only_outwards_and_only_while_it_is_listed,
        a_blocked_port_is_closed_to_every_source_of_the_workload,
        packets_past_the_limit_are_dropped_and_counted,
        flows_past_the_limit_are_refused_and_open_ones_go_on,
    ]
}

fn block(vm: &mut Workload, port: u16) {
    vm.entries[0].blocked_outbound_ports =
        [Protocol::Tcp, Protocol::Udp].map(|protocol| PortRange::new(protocol, port, port)).into();
}

fn dropped(stage: &Stage<'_>, address: IpAddr, reason: &str) -> Result<u64> {
    Ok(stage.mapping(address)?.counters.drops.get(reason).copied().unwrap_or(0))
}

async fn a_blocked_port_is_closed_only_outwards_and_only_while_it_is_listed(stage: &Stage<'_>) -> Result<()> {
    let ((mut vm, [address]), outsider) = (stage.vm([whole().primary()]).await?, stage.outsider()?);
    let (neighbour, [public]) = stage.vm([whole().primary()]).await?;
    block(&mut vm, OPEN);
    stage.program(&vm).await?;
    blocks_both(&vm, (outsider.ip, OPEN), &outsider).await?;
    ensure!(dropped(stage, address, "PortBlocked")? >= 2, "the drops were not counted");
    vm.call(Transport::Tcp, (outsider.ip, UNLISTED)).await?;
    reaches(&outsider, address, &vm).await?;
    flows(&vm, public, &neighbour).await?;
    leaves_from(&neighbour, public, &outsider).await?;

    vm.entries[0].blocked_outbound_ports.clear();
    stage.program(&vm).await?;
    leaves_from(&vm, address, &outsider).await
}

/// The address that blocks is never the source: first that is the node's, and then another class's.
async fn a_blocked_port_is_closed_to_every_source_of_the_workload(stage: &Stage<'_>) -> Result<()> {
    let other_family = stage.other_family();
    let ((mut vm, _), outsiders) =
        (stage.vm([whole()]).await?, [stage.outsider()?, other_family.outsider()?]);
    block(&mut vm, OPEN);
    for _ in 0..2 {
        stage.program(&vm).await?;
        for outsider in &outsiders {
            let pod_ip = vm.guest.end(Family::of(outsider.ip));
            pod_ip.call(Transport::Tcp, (outsider.ip, UNLISTED)).await?;
            blocks_both(&pod_ip, (outsider.ip, OPEN), outsider).await?;
        }
        vm.delivery = mooring_api::class::Delivery::Translated;
        vm.add(stage.translated().address(), whole().primary());
    }
    Ok(())
}

const RATE: u64 = 20;
const OFFERED: u64 = 200;

/// Sends [`OFFERED`] packets, of which a second's worth must arrive, and no more than the time allows.
async fn floods(
    from: &End,
    to: &End,
    packet: impl Fn(u16) -> Packet,
    stage: &Stage<'_>,
    address: IpAddr,
) -> Result<()> {
    let matching = format!("{} daddr {} udp dport 5000", stage.nft_family(), to.ip);
    let (wire, sink) = (from.wire()?, to.host.sink("eth0", &matching)?);
    let (start, before) = (Instant::now(), dropped(stage, address, "RateLimited")?);
    (0..OFFERED as u16).try_for_each(|number| wire.send(&packet(number)))?;
    let arrived = eventually("each packet has arrived or is counted as dropped", async || {
        let arrived = sink.count()?;
        ensure_eq!(arrived + dropped(stage, address, "RateLimited")? - before, OFFERED);
        Ok(arrived)
    })
    .await?;
    let most = (RATE as f64 * (1.0 + start.elapsed().as_secs_f64())) as u64 + 1;
    ensure!(
        (RATE / 2..=most.min(OFFERED - 1)).contains(&arrived),
        "{arrived} packets arrived, of {most} allowed"
    );
    sink.remove()
}

async fn packets_past_the_limit_are_dropped_and_counted(stage: &Stage<'_>) -> Result<()> {
    let ((mut vm, [address]), outsider) = (stage.vm([whole().primary()]).await?, stage.outsider()?);
    let (_neighbour, [public]) = stage.vm([whole().primary()]).await?;
    serves(&vm, address, &outsider).await?;
    vm.entries[0].limits = serde_json::from_value(json!({"packetsPerSecond": RATE}))?;
    stage.program(&vm).await?;
    let inward = |_| Packet::udp((outsider.ip, 4000), (address, 5000), b"in");
    floods(&outsider, &vm, inward, stage, address).await?;
    floods(&vm, &outsider, |_| Packet::udp((vm.ip, 4001), (outsider.ip, 5000), b"out"), stage, address)
        .await?;
    outsider.call(Transport::Tcp, (public, OPEN)).await?.echo(1_000_000).await?;
    ensure_eq!(dropped(stage, public, "RateLimited")?, 0);

    vm.entries[0].limits = Default::default();
    stage.program(&vm).await?;
    outsider.call(Transport::Tcp, (address, OPEN)).await?.echo(1_000_000).await
}

async fn flows_past_the_limit_are_refused_and_open_ones_go_on(stage: &Stage<'_>) -> Result<()> {
    let ((mut vm, [address]), outsider) = (stage.vm([whole().primary()]).await?, stage.outsider()?);
    let mut open = flows(&outsider, address, &vm).await?;
    open.extend(flows(&vm, outsider.ip, &outsider).await?);
    vm.entries[0].limits = serde_json::from_value(json!({"newFlowsPerSecond": RATE}))?;
    stage.program(&vm).await?;
    let inward = |number| Packet::udp((outsider.ip, 10_000 + number), (address, 5000), b"in");
    floods(&outsider, &vm, inward, stage, address).await?;
    let outward = |number| Packet::udp((vm.ip, 20_000 + number), (outsider.ip, 5000), b"out");
    floods(&vm, &outsider, outward, stage, address).await?;
    let before = dropped(stage, address, "RateLimited")?;
    for _ in 0..RATE {
        all_live(&mut open).await?;
    }
    ensure_eq!(dropped(stage, address, "RateLimited")?, before);
    Ok(())
}
