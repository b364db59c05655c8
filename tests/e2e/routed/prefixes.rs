//! IPv6 prefixes, and the advertisements that tell a guest of them.

use std::net::Ipv6Addr;

use ipnet::IpNet;
use lab::network::addresses::GUEST_PREFIXES;
use mooring_api::nat::Announce;

use super::isolation::cannot_pose_as;
use crate::{node::entries_in_maps, prelude::*};

pub(super) fn cases() -> Vec<Case> {
    cases![
        a_short_prefix_is_delivered_whole_and_its_first_64_is_advertised,
        one_filter_covers_the_whole_prefix,
        a_guest_sends_from_no_prefix_but_its_own,
        a_withdrawn_prefix_is_deprecated_and_the_other_stays,
        the_pods_bridge_is_not_taken_for_a_guest_that_is_slow_to_configure,
        the_pods_bridge_is_not_taken_for_the_guest_by_its_arp,
    ]
}

pub(super) fn cases_on_own_node() -> Vec<Case> {
    cases![
        a_guest_configures_itself_while_the_agent_is_stopped,
        a_sweep_of_a_64_leaves_no_state_for_each_address
    ]
}

/// A prefix of up to 256 /64s that no other case uses.
fn unused(stage: &Stage<'_>, length: u8) -> Result<IpNet> {
    let own = GUEST_PREFIXES.subnets(56)?.nth(stage.serials.prefixes.next() as usize);
    Ok(IpNet::new(own.context("this lab's cases have used up its prefixes")?.addr(), length)?)
}

/// The address `n` places into a prefix.
fn nth(prefix: IpNet, n: u128) -> IpAddr {
    let IpAddr::V6(first) = prefix.addr() else { panic!("{prefix} is not IPv6") };
    Ipv6Addr::from_bits(first.to_bits() + n).into()
}

/// A guest that has been given a prefix of each length, and has configured nothing.
async fn guest_with<const N: usize>(
    stage: &Stage<'_>,
    lengths: [u8; N],
    grant: Grant,
) -> Result<(Workload, [IpNet; N])> {
    give_prefixes(stage, stage.guest().await?, lengths, grant).await
}

async fn give_prefixes<const N: usize>(
    stage: &Stage<'_>,
    mut vm: Workload,
    lengths: [u8; N],
    grant: Grant,
) -> Result<(Workload, [IpNet; N])> {
    let mut prefixes = [IpNet::default(); N];
    for (index, length) in lengths.into_iter().enumerate() {
        prefixes[index] = unused(stage, length)?;
        vm.add(prefixes[index].addr(), grant.clone());
        vm.entries[index].prefix_length = Some(length);
        vm.entries[index].announce = Announce::None;
        stage.lab.route_prefix(prefixes[index], stage.node.name())?;
    }
    stage.program(&vm).await?;
    Ok((vm, prefixes))
}

async fn a_short_prefix_is_delivered_whole_and_its_first_64_is_advertised(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [prefix]), outsider) = (guest_with(stage, [56], whole()).await?, stage.outsider()?);
    let own = vm.guest.autoconfigures(IpNet::new(prefix.addr(), 64)?).await?;
    ensure_eq!(vm.guest.autoconfigured()?, [own.ip]);
    for address in [nth(prefix, 1), nth(prefix, 7 << 64), prefix.broadcast()] {
        serves(&*Peer::new(vm.guest.hold(address)?)?, address, &outsider).await?;
    }
    Ok(())
}

async fn one_filter_covers_the_whole_prefix(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [prefix]), outsider) = (guest_with(stage, [64], listed()).await?, stage.outsider()?);
    for address in [nth(prefix, 1), prefix.broadcast()] {
        let own = Peer::new(vm.guest.hold(address)?)?;
        serves(&own, address, &outsider).await?;
        blocks_both(&outsider, (address, UNLISTED), &own).await?;
    }
    ensure!(stage.drops(prefix.addr())? >= 4, "the prefix does not count the drops of its addresses");
    Ok(())
}

async fn a_guest_sends_from_no_prefix_but_its_own(stage: &Stage<'_>) -> Result<()> {
    let (vm, [own]) = guest_with(stage, [64], whole()).await?;
    let (_near, [near]) = guest_with(stage, [64], whole()).await?;
    let (_far, [far]) = guest_with(&stage.on_other_node(), [64], whole()).await?;
    let others = [nth(near, 1), nth(far, 1), nth(own, 1 << 64)];
    cannot_pose_as(&vm.guest.hold(nth(own, 1))?, &others, &*stage.outsider()?).await
}

async fn a_withdrawn_prefix_is_deprecated_and_the_other_stays(stage: &Stage<'_>) -> Result<()> {
    let ((mut vm, [kept, withdrawn]), outsider) =
        (guest_with(stage, [64, 64], whole()).await?, stage.outsider()?);
    let (kept, withdrawn) = (vm.guest.autoconfigures(kept).await?, vm.guest.autoconfigures(withdrawn).await?);
    vm.entries.pop();
    stage.program(&vm).await?;
    eventually("the guest prefers only its other address", async || {
        ensure_eq!(vm.guest.autoconfigured()?, [kept.ip]);
        Ok(())
    })
    .await?;
    cannot_pose_as(&kept, &[withdrawn.ip], &outsider).await
}

/// The bridge takes an address from the advertisement too, and would answer a probe for everyone.
async fn the_pods_bridge_is_not_taken_for_a_guest_that_is_slow_to_configure(stage: &Stage<'_>) -> Result<()> {
    let vm = stage.guest().await?;
    vm.host.sysctl("ipv6/conf/eth0/accept_ra", "0")?;
    let (vm, [prefix]) = give_prefixes(stage, vm, [64], whole()).await?;
    vm.guest.bridge_autoconfigures().await?;
    let probes = vm.host.tally("eth0", "icmpv6 type echo-request")?;
    eventually("the agent goes on probing", async || {
        ensure!(probes.count()? >= 2, "it has stopped, though the guest has not answered");
        Ok(())
    })
    .await?;
    let own = Peer::new(vm.guest.hold(nth(prefix, 1))?)?;
    reaches(&*stage.outsider()?, own.ip, &own).await
}

async fn the_pods_bridge_is_not_taken_for_the_guest_by_its_arp(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [prefix]), outsider) = (guest_with(stage, [64], whole()).await?, stage.outsider()?);
    let own = Peer::new(vm.guest.autoconfigures(prefix).await?)?;
    leaves_from(&own, own.ip, &outsider).await?;
    let requests = vm.host.tally("eth0", "arp saddr ip 169.254.75.10")?;
    vm.guest.bridge_asks_for_guest()?;
    requests.reaches(1).await?;
    reaches(&outsider, own.ip, &own).await
}

async fn a_guest_configures_itself_while_the_agent_is_stopped(stage: &Stage<'_>) -> Result<()> {
    stage.start_agent().await?;
    let ((vm, [prefix]), outsider) = (guest_with(stage, [64], whole()).await?, stage.outsider()?);
    vm.guest.autoconfigures(prefix).await?;
    stage.lab.stop(&stage.agent())?;
    // As in a reboot, it forgets its addresses, its routes and its neighbours.
    vm.host.ip("link set eth0 down")?;
    ensure_eq!(vm.guest.autoconfigured()?, [] as [IpAddr; 0]);
    vm.host.ip("link set eth0 up")?;
    let own = Peer::new(vm.guest.autoconfigures(prefix).await?)?;
    serves(&own, own.ip, &outsider).await?;
    // The advertisement may have named the router's MAC address, so the guest has not asked for it yet.
    vm.host.ip("neigh flush dev eth0")?;
    leaves_from(&own, own.ip, &outsider).await
}

/// How many neighbours, routes, tracked connections and entries of eBPF maps the node has.
fn state(stage: &Stage<'_>) -> Result<[usize; 4]> {
    let lines = |command| anyhow::Ok(stage.node.sh(command)?.lines().count());
    Ok([
        lines("ip -6 neigh show nud all; ip -6 neigh show proxy")?,
        lines("ip -6 route show table all; ip -6 route show cache")?,
        lines("conntrack --dump --family ipv6")?,
        entries_in_maps(stage.node)?,
    ])
}

async fn a_sweep_of_a_64_leaves_no_state_for_each_address(stage: &Stage<'_>) -> Result<()> {
    const ADDRESSES: u64 = 2000;
    const BATCH: u64 = 200;
    stage.start_agent().await?;
    let ((vm, [prefix]), outsider) = (guest_with(stage, [64], whole()).await?, stage.outsider()?);
    let own = Peer::new(vm.guest.autoconfigures(prefix).await?)?;
    serves(&own, own.ip, &outsider).await?;
    let arrived = vm.host.sink("eth0", &format!("ip6 daddr {prefix} udp dport 5000"))?;
    let left = outsider.host.sink("eth0", &format!("ip6 saddr {prefix} udp dport 5000"))?;
    let (neighbour, [next_door]) = stage.vm([whole().primary()]).await?;
    reaches(&own, next_door, &neighbour).await?;
    let crossed = neighbour.host.sink("eth0", &format!("ip6 saddr {prefix} udp dport 5000"))?;
    let (outside, inside, before) = (outsider.wire()?, own.wire()?, state(stage)?);
    for count in 1..=ADDRESSES {
        let address = nth(prefix, (count * (u64::MAX / ADDRESSES)).into());
        outside.send(&Packet::udp((outsider.ip, 4000), (address, 5000), b"in"))?;
        inside.send(&Packet::udp((address, 4001), (outsider.ip, 5000), b"out"))?;
        if count % BATCH == 0 {
            tokio::try_join!(arrived.reaches(count), left.reaches(count))?;
        }
    }
    // The same towards another routed address of the node, which goes through its stack.
    for count in 1..=ADDRESSES {
        let address = nth(prefix, (count * (u64::MAX / ADDRESSES)).into());
        inside.send(&Packet::udp((address, 4001), (next_door, 5000), b"across"))?;
        if count % BATCH == 0 {
            crossed.reaches(count).await?;
        }
    }
    let after = state(stage)?;
    let is_flat = before.iter().zip(after).all(|(before, after)| after < before + 20);
    ensure!(
        is_flat,
        "the node's neighbours, routes, connections and map entries went from {before:?} to {after:?}"
    );
    Ok(())
}
