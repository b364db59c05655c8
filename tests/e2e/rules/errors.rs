//! ICMP errors, the hop count and the path MTU.

use lab::{
    Wire,
    network::addresses::{CLIENT, LAN},
};

use crate::prelude::*;

pub(super) fn cases() -> Vec<Case> {
    cases![
        an_error_from_any_router_passes_any_filter,
        an_error_about_no_flow_is_dropped,
        the_workloads_error_quotes_the_public_address,
        an_error_finds_a_client_inside_the_cluster,
        the_node_is_a_hop,
        the_nodes_too_big_quotes_what_the_sender_knows,
        ten_megabytes_cross_a_narrow_hop_each_way,
        a_truncated_packet_is_dropped_and_counted,
        a_truncated_packet_for_another_address_is_left_alone,
    ]
}

/// The inner packet of the next such error to arrive.
async fn next_inner_packet(wire: &Wire, error: IcmpError) -> Result<Packet> {
    let arrived =
        wire.receive(|packet| packet.inner_packet(error).is_some()).await.context(format!("{error:?}"))?;
    ensure!(arrived.checksum_holds(), "wrong checksum in {arrived:?}");
    arrived.inner_packet(error).context("no inner packet")
}

async fn an_error_from_any_router_passes_any_filter(stage: &Stage<'_>) -> Result<()> {
    let (peer, router, friend) = (stage.outsider()?, stage.outsider()?, stage.outsider()?);
    let (vm, [address]) = stage.vm([closed().only_from(friend.ip).primary()]).await?;
    let (outside, inside, far) = (router.wire()?, vm.wire()?, SocketAddr::new(peer.ip, OPEN));
    let mut open = flows(&vm, peer.ip, &peer).await?;
    // A flow that has had no reply yet is a flow too.
    crosses(&inside, &Packet::udp((vm.ip, 5000), (peer.ip, 9), b"x"), &peer.wire()?).await?;
    ensure_eq!(next_inner_packet(&inside, IcmpError::PortUnreachable).await?.source, vm.ip);

    let (tcp_port, udp_port) = (open[0].local()?.port(), open[1].local()?.port());
    let sent = |source| {
        let udp = Packet::udp((source, udp_port), far, b"x");
        [Packet::tcp((source, tcp_port), far, ACK), Packet { options: true, ..udp.clone() }, udp]
    };
    for error in [IcmpError::TimeExceeded, IcmpError::TooBig { mtu: 1300 }, IcmpError::PortUnreachable] {
        for (public, private) in sent(address).into_iter().zip(sent(vm.ip)) {
            outside.send(&Packet::icmp_error(router.ip, error, &public))?;
            ensure_eq!(next_inner_packet(&inside, error).await?, private);
        }
    }
    // The errors ended no flow. The VM's UDP socket holds the last of them, so a raw reply shows it.
    open[0].echo(100).await?;
    crosses(&outside, &Packet::udp(far, (address, udp_port), b"still open"), &inside).await.map(drop)
}

async fn an_error_about_no_flow_is_dropped(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [address]), outsider) = (stage.vm([closed().primary()]).await?, stage.outsider()?);
    leaves_from(&vm, address, &outsider).await?;
    let (never_sent, inside) = (Packet::udp((address, 5000), (outsider.ip, 5000), b"x"), vm.wire()?);
    outsider.wire()?.send(&Packet::icmp_error(outsider.ip, IcmpError::TimeExceeded, &never_sent))?;
    inside.receives_none(|packet| packet.inner_packet(IcmpError::TimeExceeded).is_some()).await
}

async fn the_workloads_error_quotes_the_public_address(stage: &Stage<'_>) -> Result<()> {
    let (_vm, addresses) = stage.vm([whole().primary(), whole()]).await?;
    for address in addresses {
        let outsider = stage.outsider()?;
        let (outside, unheard) =
            (outsider.wire()?, Packet::udp((outsider.ip, 5000), (address, 9), b"anyone?"));
        outside.send(&unheard)?;
        let error =
            outside.receive(|packet| packet.inner_packet(IcmpError::PortUnreachable).is_some()).await?;
        ensure_eq!((error.source, error.checksum_holds()), (address, true));
        let inner = error.inner_packet(IcmpError::PortUnreachable).context("no inner packet")?;
        ensure_eq!((inner.destination, inner.payload), (address, unheard.payload));
    }
    Ok(())
}

async fn an_error_finds_a_client_inside_the_cluster(stage: &Stage<'_>) -> Result<()> {
    let (vm, [_, address]) = stage.vm([whole().primary(), whole()]).await?;
    let grants = || [closed().primary()];
    let ((near, _), (far, _)) = (stage.vm(grants()).await?, stage.on_other_node().vm(grants()).await?);
    for client in [&vm, &near, &far, &stage.pod().await?] {
        let (wire, unheard) = (client.wire()?, Packet::udp((client.ip, 5000), (address, 9), b"anyone?"));
        wire.send(&unheard)?;
        ensure_eq!(next_inner_packet(&wire, IcmpError::PortUnreachable).await?.ends(), unheard.ends());
    }
    Ok(())
}

/// Between `client` and a VM lie `router`, the node and, unless the address is routed, the pod network's router.
async fn the_node_is_a_hop(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [address]), outsider) = (stage.vm([whole().primary()]).await?, stage.outsider()?);
    serves(&vm, address, &outsider).await?;
    let (outside, inside) = (outsider.wire()?, vm.wire()?);
    let inward = Packet::udp((outsider.ip, 5000), (address, 5000), b"in");
    let outward = Packet::udp((vm.ip, 5000), (outsider.ip, 5000), b"out");
    let inner_hops = u8::from(stage.delivery.is_translated());
    for (near, packet, far, hops) in
        [(&outside, inward, &inside, 2), (&inside, outward, &outside, 1 + inner_hops)]
    {
        ensure_eq!(crosses(near, &packet, far).await?.hops, packet.hops - 2 - inner_hops);
        near.send(&Packet { hops, ..packet.clone() })?;
        ensure_eq!(next_inner_packet(near, IcmpError::TimeExceeded).await?.ends(), packet.ends());
    }
    Ok(())
}

async fn the_nodes_too_big_quotes_what_the_sender_knows(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [primary, secondary]), outsider) =
        (stage.vm([listed().primary(), listed()]).await?, stage.outsider()?);
    let gateway = LAN.host(1).of(stage.family);
    stage.ip(stage.node, &format!("route add {} via {gateway} mtu lock 1280", outsider.ip))?;
    serves(&vm, primary, &outsider).await?;
    let (outside, inside) = (outsider.wire()?, vm.wire()?);
    // The pod network's MTU is 1400.
    let inward = Packet::udp((outsider.ip, 5000), (secondary, OPEN), &[7; 1420]);
    let outward = Packet::udp((vm.ip, 5000), (outsider.ip, OPEN), &[7; 1300]);
    for (near, packet) in [(&outside, inward), (&inside, outward)] {
        near.send(&packet)?;
        ensure_eq!(next_inner_packet(near, IcmpError::TooBig { mtu: 0 }).await?.ends(), packet.ends());
    }
    if stage.family == Family::IPv4 {
        // Without "don't fragment", the node cuts the packet instead.
        let answers = vm.host.udp((vm.ip, 5001).into())?;
        let whole = Packet::udp((vm.ip, 5001), (outsider.ip, OPEN), &[7; 1300]).fragments(1400);
        inside.send(&whole[0])?;
        tokio::time::timeout(lab::traffic::ANSWER, answers.recv(&mut [0; 1500]))
            .await
            .context("no answer")??;
    }
    Ok(())
}

async fn ten_megabytes_cross_a_narrow_hop_each_way(stage: &Stage<'_>) -> Result<()> {
    let (client, server, router) = (stage.outsider()?, stage.outsider()?, stage.lab.router());
    let grants = [closed().primary(), listed()].map(|grant| grant.only_from(client.ip));
    let (vm, [primary, secondary]) = stage.vm(grants).await?;
    for address in [primary, secondary] {
        stage.ip(router, &format!("route add {address} dev lan mtu lock 1280"))?;
    }
    for outsider in [client.ip, server.ip] {
        stage.ip(router, &format!("route add {outsider} via {} mtu lock 1280", CLIENT.of(stage.family)))?;
    }
    client.call(Transport::Tcp, (secondary, OPEN)).await?.echo(10_000_000).await?;
    vm.call(Transport::Tcp, (server.ip, OPEN)).await?.echo(10_000_000).await?;
    for (outsider, address) in [(client.ip, secondary), (server.ip, primary)] {
        let route = stage.ip(&vm.host, &format!("route get {outsider} from {}", vm.behind(address).ip))?;
        ensure!(route.contains("mtu 1280"), "the VM never met the narrow hop: {route}");
    }
    Ok(())
}

/// A TCP and a UDP packet that end within their ports.
fn truncated(from: IpAddr, to: IpAddr) -> [Packet; 2] {
    [TCP, UDP].map(|protocol| Packet::new(from, to, protocol, &[0x13, 0x88, 0]))
}

async fn a_truncated_packet_is_dropped_and_counted(stage: &Stage<'_>) -> Result<()> {
    let ((vm, addresses), outsider) = (stage.vm([whole().primary(), listed()]).await?, stage.outsider()?);
    for address in addresses {
        outsider.call(Transport::Udp, (address, OPEN)).await?;
        none_crosses(&outsider.wire()?, &truncated(outsider.ip, address), &vm.behind(address).wire()?)
            .await?;
        ensure_eq!(stage.drops(address)?, 2);
    }
    Ok(())
}

async fn a_truncated_packet_for_another_address_is_left_alone(stage: &Stage<'_>) -> Result<()> {
    let ((_vm, _), outsider) = (stage.vm([whole().primary()]).await?, stage.outsider()?);
    let wanted = format!("{} saddr {}", stage.nft_family(), outsider.ip);
    let (delivered, outside) = (stage.node.sink_at_input(&wanted)?, outsider.wire()?);
    truncated(outsider.ip, stage.node_ip()).iter().try_for_each(|packet| outside.send(packet))?;
    delivered.reaches(2).await
}
