//! What `mooring-agent map` shows.

use mooring_api::{
    filter::{PortRange, Protocol},
    inspect::{Paths, Traffic},
};
use nix::sys::socket::{setsockopt, sockopt::UdpGsoSegment};
use tokio::{net::UdpSocket, time::timeout};

use crate::prelude::*;

/// Open vSwitch's userspace datapath takes no offloaded burst.
pub(super) fn cases_with_offloads() -> Vec<Case> {
    cases![bursts_count_as_the_segments_on_the_wire, a_burst_counts_only_for_the_address_that_lets_it_in]
}

/// These need offloads too, and hold only where the eBPF programs filter: nftables drops a burst as one packet.
pub(super) fn cases_for_programs() -> Vec<Case> {
    cases![a_dropped_burst_counts_as_its_segments]
}

/// These need offloads too.
pub(super) fn cases_between_nodes() -> Vec<Case> {
    cases![bursts_of_a_pod_on_another_node_count_as_segments, bursts_between_vms_count_on_both_nodes]
}

/// These need offloads too. The burst counter sees only what crosses an uplink.
pub(super) fn cases_only_routed() -> Vec<Case> {
    cases![bursts_of_a_pod_on_the_same_node_count_as_segments]
}

pub(super) fn cases() -> Vec<Case> {
    cases![the_map_shows_what_was_asked, packets_and_bytes_are_exact, established_flows_take_the_fastest_path]
}

async fn the_map_shows_what_was_asked(stage: &Stage<'_>) -> Result<()> {
    let narrow = listed().with_icmp().only_from(stage.outsider()?.ip);
    let (vm, _) = stage.vm([whole().primary(), narrow]).await?;
    ensure_eq!(stage.node.map()?.datapath, stage.datapath);
    for entry in &vm.entries {
        let held = stage.mapping(entry.address)?;
        ensure_eq!((held.backend, held.egress, &held.filter), (vm.ip, entry.egress, &entry.filter));
        ensure_eq!(held.routed_to.as_deref(), Some("ovn0"));
    }
    Ok(())
}

fn external(paths: Paths) -> Traffic {
    Traffic {
        packets: paths.shortcut.packets + paths.stack.packets,
        bytes: paths.shortcut.bytes + paths.stack.bytes,
    }
}

async fn packets_and_bytes_are_exact(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [idle, address]), outsider) =
        (stage.vm([whole().primary(), whole()]).await?, stage.outsider()?);
    let vm = vm.behind(address);
    let (outside, inside, far) = (outsider.wire()?, vm.wire()?, SocketAddr::new(outsider.ip, 5000));
    let _listeners = (vm.host.udp((vm.ip, 5000).into())?, outsider.host.udp(far)?);
    let (inward, outward) =
        (Packet::udp(far, (address, 5000), &[1; 100]), Packet::udp((vm.ip, 5000), far, &[2; 300]));
    for _ in 0..5 {
        crosses(&outside, &inward, &inside).await?;
        crosses(&inside, &outward, &outside).await?;
    }
    let five = |packet: &Packet| Traffic { packets: 5, bytes: 5 * packet.bytes().len() as u64 };
    let counters = stage.mapping(address)?.counters;
    ensure_eq!((external(counters.inbound), external(counters.outbound)), (five(&inward), five(&outward)));

    stage.pod().await?.call(Transport::Udp, (address, OPEN)).await?;
    let counters = stage.mapping(address)?.counters;
    ensure_eq!((counters.inbound.internal.packets, counters.outbound.internal.packets), (1, 1));
    ensure_eq!(external(counters.inbound), five(&inward));
    ensure_eq!(stage.mapping(idle)?.counters, Default::default());
    Ok(())
}

/// Both ends send bursts. The last link each way has no offloads, so its end sees what a wire would carry.
async fn bursts_count_as_the_segments_on_the_wire(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [address]), outsider) = (stage.vm([whole().primary()]).await?, stage.outsider()?);
    let ip = stage.nft_family();
    let inbound = vm.host.tally("eth0", &format!("{ip} saddr {}", outsider.ip))?;
    let outbound = outsider.host.tally("eth0", &format!("{ip} saddr {address}"))?;
    let mut connection = vm.call(Transport::Tcp, (outsider.ip, OPEN)).await?;
    connection.echo(300_000).await?;
    let sockets = [vm.host.udp((vm.ip, 5000).into())?, outsider.host.udp((outsider.ip, 5000).into())?];
    for (socket, to) in sockets.iter().zip([outsider.ip, address]) {
        setsockopt(socket, UdpGsoSegment, &1000)?;
        socket.send_to(&[0; 9500], (to, 5000)).await?;
    }
    eventually("the counters equal what arrived", async || {
        let counters = stage.mapping(address)?.counters;
        ensure_eq!(
            (external(counters.inbound), external(counters.outbound)),
            (inbound.traffic()?, outbound.traffic()?)
        );
        Ok(())
    })
    .await?;
    ensure!(outbound.count()? > 300_000 / 1500, "the bursts were not cut into segments");
    outbound.remove()
}

async fn a_burst_counts_only_for_the_address_that_lets_it_in(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [shut, open]), outsider) = (stage.vm([closed().primary(), whole()]).await?, stage.outsider()?);
    let inbound = vm.host.tally("eth0", &format!("{} saddr {}", stage.nft_family(), outsider.ip))?;
    let (_listener, socket) =
        (vm.host.udp((vm.ip, 5000).into())?, outsider.host.udp((outsider.ip, 5000).into())?);
    setsockopt(&socket, UdpGsoSegment, &1000)?;
    for to in [shut, open, open, shut] {
        socket.send_to(&[0; 9500], (to, 5000)).await?;
    }
    eventually("the open address counts what arrived", async || {
        ensure_eq!(
            (inbound.count()?, external(stage.mapping(open)?.counters.inbound)),
            (20, inbound.traffic()?)
        );
        Ok(())
    })
    .await?;
    ensure_eq!(external(stage.mapping(shut)?.counters.inbound), Traffic::default());
    Ok(())
}

async fn a_dropped_burst_counts_as_its_segments(stage: &Stage<'_>) -> Result<()> {
    let ((mut vm, [address]), outsider) = (stage.vm([closed().primary()]).await?, stage.outsider()?);
    vm.entries[0].blocked_outbound_ports = vec![PortRange::new(Protocol::Udp, 5001, 5001)];
    stage.program(&vm).await?;
    for (from, to) in [(&*outsider, address), (&*vm, outsider.ip)] {
        let socket = from.host.udp((from.ip, 5000).into())?;
        setsockopt(&socket, UdpGsoSegment, &1000)?;
        socket.send_to(&[0; 9500], (to, 5001)).await?;
    }
    eventually("each segment is counted as dropped", async || {
        let drops = stage.mapping(address)?.counters.drops;
        ensure_eq!(["PortClosed", "PortBlocked"].map(|reason| drops.get(reason)), [Some(&10); 2]);
        Ok(())
    })
    .await
}

async fn bursts_of_a_pod_on_the_same_node_count_as_segments(stage: &Stage<'_>) -> Result<()> {
    counts_a_pods_bursts(stage, &stage.pod().await?).await
}

async fn bursts_of_a_pod_on_another_node_count_as_segments(stage: &Stage<'_>) -> Result<()> {
    counts_a_pods_bursts(stage, &stage.on_other_node().pod().await?).await
}

async fn counts_a_pods_bursts(stage: &Stage<'_>, pod: &Workload) -> Result<()> {
    let (vm, [address]) = stage.vm([whole().primary()]).await?;
    let [call, answer] = exchange_bursts(pod, address, &vm).await?;
    counts_only_as_internal(stage, address, [call, answer]).await
}

async fn bursts_between_vms_count_on_both_nodes(stage: &Stage<'_>) -> Result<()> {
    let far_side = stage.on_other_node();
    let (vm, [address]) = stage.vm([whole().primary()]).await?;
    let (client, [own]) = far_side.vm([closed().primary()]).await?;
    let [call, answer] = exchange_bursts(&client, address, &vm).await?;
    counts_only_as_internal(stage, address, [call, answer]).await?;
    counts_only_as_internal(&far_side, own, [answer, call]).await
}

/// Sends one burst each way, and returns the datagrams that arrived of the call and of the answer.
async fn exchange_bursts(client: &End, address: IpAddr, vm: &End) -> Result<[Traffic; 2]> {
    let caller = client.host.udp((client.ip, 5000).into())?;
    let server = vm.host.udp((vm.ip, 5000).into())?;
    let (call, seen) = send_burst(&caller, (address, 5000).into(), &server, 9500).await?;
    let (answer, _) = send_burst(&server, seen, &caller, 4500).await?;
    Ok([call, answer])
}

/// Returns what `receiver` got, and from whom.
async fn send_burst(
    sender: &UdpSocket,
    to: SocketAddr,
    receiver: &UdpSocket,
    len: usize,
) -> Result<(Traffic, SocketAddr)> {
    setsockopt(sender, UdpGsoSegment, &1000)?;
    let mut missing = sender.send_to(&vec![0; len], to).await?;
    let (mut arrived, mut buffer) = (Traffic::default(), vec![0; len]);
    loop {
        let (len, source) = timeout(lab::PATIENCE, receiver.recv_from(&mut buffer)).await??;
        let bytes = Packet::udp(source, to, &buffer[..len]).bytes().len() as u64;
        arrived += Traffic { packets: 1, bytes };
        missing -= len;
        if missing == 0 {
            return Ok((arrived, source));
        }
    }
}

async fn counts_only_as_internal(stage: &Stage<'_>, address: IpAddr, in_and_out: [Traffic; 2]) -> Result<()> {
    eventually("each segment is counted", async || {
        let counters = stage.mapping(address)?.counters;
        let both = [counters.inbound, counters.outbound];
        ensure_eq!(both.map(|paths| paths.internal), in_and_out);
        ensure_eq!(both.map(external), [Traffic::default(); 2]);
        Ok(())
    })
    .await
}

/// On eBPF that is the fast path, and no packet crosses the stack. nftables has only the stack.
async fn established_flows_take_the_fastest_path(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [primary, secondary]), outsider) =
        (stage.vm([whole().primary(), listed()]).await?, stage.outsider()?);
    let calls = [
        (&*outsider, primary, &*vm, primary),
        (&outsider, secondary, &vm, secondary),
        (&vm, outsider.ip, &outsider, primary),
    ];
    let mut finished = Vec::new();
    for (client, to, target, through) in calls {
        for mut flow in flows(client, to, target).await? {
            let before = stage.mapping(through)?.counters;
            for _ in 0..20 {
                flow.echo(100).await?;
            }
            let after = stage.mapping(through)?.counters;
            for (before, after) in [(before.inbound, after.inbound), (before.outbound, after.outbound)] {
                let fast_path = after.shortcut.packets - before.shortcut.packets;
                let stack = after.stack.packets - before.stack.packets;
                let (taken, other) =
                    if stage.datapath == Datapath::Ebpf { (fast_path, stack) } else { (stack, fast_path) };
                ensure!(
                    taken >= 20 && other == 0,
                    "to {to}: {fast_path} by the fast path and {stack} by the stack"
                );
            }
            // Closing it now would add packets to the next flow's count.
            finished.push(flow);
        }
    }
    Ok(())
}
