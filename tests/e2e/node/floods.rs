//! A flood at or from one VM harms no other.

use std::{
    fs,
    os::fd::{AsFd, AsRawFd},
};

use aya::maps::MapData;
use lab::{Host, network::addresses::CROWD};

use super::{
    pins,
    shares::{self, Talk},
};
use crate::prelude::*;

/// A flood has this many flows with each peer.
const PORTS: u16 = 62_500;
const DISCARD: u16 = 9;

pub(super) fn cases() -> Vec<Case> {
    cases![a_million_new_flows_each_way_harm_no_other_vm]
}

pub(super) fn cases_in_conntrack() -> Vec<Case> {
    cases![open_connections_cannot_keep_conntrack_full]
}

/// The kernel evicts no connection that has completed its handshake, and refuses all new flows once it is full of them.
async fn open_connections_cannot_keep_conntrack_full(stage: &Stage<'_>) -> Result<()> {
    stage.start_agent().await?;
    let ((vm, [address]), outsider) = (stage.vm([listed().primary()]).await?, stage.outsider()?);
    let (flooder, [flooded]) = stage.vm([whole().primary()]).await?;
    let mut open = vec![outsider.call(Transport::Tcp, (address, OPEN)).await?];
    let max: u32 = stage.node.sh("cat /proc/sys/net/netfilter/nf_conntrack_max")?.trim().parse()?;
    shares::flood(stage, &flooder, flooded, Talk::Tcp, max + 1000)?;
    settles("the other VM opens and takes connections", async || serves(&vm, address, &outsider).await)
        .await?;
    ensure!(stage.mapping(flooded)?.counters.drops.contains_key("OverShare"), "the flood was never slowed");
    all_live(&mut open).await
}

async fn a_million_new_flows_each_way_harm_no_other_vm(stage: &Stage<'_>) -> Result<()> {
    stage.start_agent().await?;
    let (mut others, mut open, mut targets) = (Vec::new(), Vec::new(), Vec::new());
    for stage in Family::ALL.map(|family| stage.in_family(family)) {
        // Only remembered state can keep these alive: a remapped call, and a flow from an old primary.
        let ((mut vm, addresses), outsider) =
            (stage.vm([listed().primary(), listed()]).await?, stage.outsider()?);
        for address in addresses {
            open.push(outsider.call_from(5000, Transport::Tcp, (address, OPEN)).await?);
        }
        open.push(vm.call(Transport::Tcp, (outsider.ip, OPEN)).await?);
        vm.swap_primary();
        stage.program(&vm).await?;
        others.push((vm, outsider, addresses[1]));
        targets.push((stage.vm([closed().primary(), whole()]).await?, stage));
    }
    all_live(&mut open).await?;
    let before = Memory::of(stage)?;

    for ((vm, [_, address]), stage) in &targets {
        // A million flows in IPv4. IPv6 shares the tables, which are full by then.
        let peers = if stage.family == Family::IPv4 { 16 } else { 1 };
        let crowd = || (0..peers).map(|peer| CROWD.host(0x8000 + peer).of(stage.family));
        let packets = crowd().map(|peer| Packet::udp((peer, 0), (*address, DISCARD), &[0xff; 2]));
        flood(
            &stage.lab.client().unbound(stage.family),
            packets,
            &vm.host,
            stage.datapath == Datapath::Nftables,
        )?;
        all_live(&mut open).await?;
        let packets = crowd().map(|peer| Packet::udp((vm.ip, 0), (peer, DISCARD), &[0xff; 2]));
        flood(vm, packets, stage.lab.client(), stage.datapath == Datapath::Nftables)?;
        all_live(&mut open).await?;
    }
    eventually("the flooded VM is found to be over its share", async || {
        ensure!(shares::is_over_share(stage, &targets[0].0.0).await?, "its NATMap does not say so");
        Ok(())
    })
    .await?;
    for (vm, outsider, address) in &others {
        settles("new flows work again", async || serves(vm, *address, outsider).await).await?;
    }

    let after = Memory::of(stage)?;
    let mut bounded = after.agent <= before.agent + (16 << 20) && after.tables <= before.tables + (16 << 10);
    // The kernel itself bounds conntrack, where the nftables datapath keeps its flows.
    if stage.datapath == Datapath::Ebpf {
        bounded &= after.maps <= before.maps + (1 << 20) && after.conntrack_entries <= 100;
    }
    ensure!(bounded, "memory went from {before:?} to {after:?}");
    Ok(())
}

/// Sends each packet from [`PORTS`] source ports, and checks that the flood got to `target`.
fn flood(sender: &End, packets: impl Iterator<Item = Packet>, target: &Host, is_slowed: bool) -> Result<()> {
    let (wire, sink) = (sender.wire()?, target.sink("eth0", &format!("udp dport {DISCARD}"))?);
    let mut sent = 0;
    for packet in packets {
        sent += u64::from(PORTS);
        let mut bytes = packet.bytes();
        let udp = bytes.len() - packet.payload.len();
        for port in 1..=PORTS {
            // The data makes up for the port, so the checksum stays right.
            bytes[udp..udp + 2].copy_from_slice(&port.to_be_bytes());
            bytes[udp + 8..].copy_from_slice(&(!port).to_be_bytes());
            wire.send_bytes(&bytes, packet.destination)?;
        }
    }
    let arrived = sink.count()?;
    // Conntrack takes a flood at full speed only until the agent has noticed it.
    let least = if is_slowed { 1000 } else { sent / 10 * 9 };
    ensure!(arrived >= least, "only {arrived} of {sent} flows got through, which is no flood");
    Ok(())
}

#[derive(Debug)]
struct Memory {
    /// Bytes that the pinned eBPF maps lock.
    maps: u64,
    /// The agent's resident bytes, without the flow table that it maps now and then.
    agent: u64,
    /// Bytes in the listing of Mooring's nftables tables. Packets may add a few counters for each
    /// address, and nothing for each flow.
    tables: usize,
    conntrack_entries: u64,
}

impl Memory {
    fn of(stage: &Stage<'_>) -> Result<Self> {
        let status = fs::read_to_string(format!("/proc/{}/status", stage.lab.pid(&stage.agent())?))?;
        let maps = if stage.datapath == Datapath::Ebpf { stage.node.run(locked_by_maps)? } else { 0 };
        Ok(Self {
            maps,
            agent: 1024 * field(&status, "RssAnon:")?,
            tables: stage.node.sh("nft list table ip mooring; nft list table ip6 mooring")?.len(),
            conntrack_entries: stage
                .node
                .sh("cat /proc/sys/net/netfilter/nf_conntrack_count")?
                .trim()
                .parse()?,
        })
    }
}

fn locked_by_maps() -> Result<u64> {
    let locked = |pin: std::io::Result<fs::DirEntry>| {
        let map = MapData::from_pin(pin?.path())?;
        field(&fs::read_to_string(format!("/proc/self/fdinfo/{}", map.fd().as_fd().as_raw_fd()))?, "memlock:")
    };
    fs::read_dir(format!("{}/maps", pins()))?.map(locked).sum()
}

fn field(text: &str, name: &str) -> Result<u64> {
    Ok(text.split_whitespace().skip_while(|&word| word != name).nth(1).context("no such field")?.parse()?)
}
