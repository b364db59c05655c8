//! Where a workload's own flows leave from, and which are left alone.

use crate::prelude::*;

pub(super) fn cases() -> Vec<Case> {
    cases![
        new_flows_leave_from_the_primary,
        the_source_port_is_kept_for_every_peer,
        without_a_primary_the_cni_decides,
        a_reply_to_nothing_is_dropped_without_a_primary_too,
        inside_stays_inside,
        tcp_may_open_from_both_ends_at_once,
    ]
}

async fn new_flows_leave_from_the_primary(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [_, primary, _]), outsider) =
        (stage.vm([whole(), listed().primary(), whole()]).await?, stage.outsider()?);
    leaves_from(&vm, primary, &outsider).await?;
    let (inside, outside) = (vm.wire()?, outsider.wire()?);
    let esp = Packet::new(vm.ip, outsider.ip, ESP, &[0, 0, 1, 1, 0, 0, 0, 1]);
    ensure_eq!(crosses(&inside, &esp, &outside).await?.source, primary);
    vm.ping(outsider.ip, 777).await?;
    let echo = outside.receive(|packet| packet.word(4) == Some(777)).await?;
    ensure_eq!(echo.source, primary);
    Ok(())
}

async fn the_source_port_is_kept_for_every_peer(stage: &Stage<'_>) -> Result<()> {
    let (vm, [primary, _]) = stage.vm([closed().primary(), whole()]).await?;
    for outsider in [stage.outsider()?, stage.outsider()?] {
        for (transport, port) in [(Transport::Tcp, 500), (Transport::Udp, 500), (Transport::Udp, 40001)] {
            let flow = vm.call_from(port, transport, (outsider.ip, OPEN)).await?;
            ensure_eq!(flow.seen.peer, SocketAddr::new(primary, port));
        }
    }
    Ok(())
}

async fn without_a_primary_the_cni_decides(stage: &Stage<'_>) -> Result<()> {
    let ((mut vm, [address]), outsider) = (stage.vm([whole()]).await?, stage.outsider()?);
    vm.add(stage.other_family().address(), whole().primary());
    stage.program(&vm).await?;
    leaves_from(&vm, stage.node_ip(), &outsider).await?;
    reaches(&outsider, address, &vm).await
}

async fn inside_stays_inside(stage: &Stage<'_>) -> Result<()> {
    let (vm, [address]) = stage.vm([closed().primary()]).await?;
    for side in [stage.clone(), stage.on_other_node()] {
        let pod = side.pod().await?;
        reaches(&vm, pod.ip, &pod).await?;
        reaches(&pod, vm.ip, &vm).await?;
        flows(&side.node.unbound(stage.family), vm.ip, &vm).await?;

        // The nodes are shared, so the port is the case's own. It stays below the node ports.
        let node = side.node.at(side.node_ip());
        let port = 20_000 + u16::try_from(stage.serials.ports.next())?;
        let _server = node.serve(&[port])?;
        for transport in Transport::ALL {
            let seen = vm.call(transport, (node.ip, port)).await?.seen.peer.ip();
            // The CNI masquerades on the way to another node, unless its overlay leads there.
            ensure!([vm.ip, stage.node_ip()].contains(&seen), "{} saw {seen}", node.host.name());
        }
    }
    ensure_eq!(stage.mapping(address)?.counters, Default::default());
    Ok(())
}

async fn tcp_may_open_from_both_ends_at_once(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [address]), outsider) = (stage.vm([closed().primary()]).await?, stage.outsider()?);
    let (inside, outside, far) = (vm.wire()?, outsider.wire()?, SocketAddr::new(outsider.ip, 5000));
    // Neither kernel knows this connection, and each would reset it.
    for end in [&*vm, &*outsider] {
        end.host.sink_at_input(&format!("{} daddr {} tcp dport 5000", stage.nft_family(), end.ip))?;
    }
    for flags in [SYN, SYN | ACK] {
        ensure_eq!(
            crosses(&inside, &Packet::tcp((vm.ip, 5000), far, flags), &outside).await?.source,
            address
        );
        crosses(&outside, &Packet::tcp(far, (address, 5000), flags), &inside).await?;
    }
    Ok(())
}

async fn a_reply_to_nothing_is_dropped_without_a_primary_too(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [address]), outsider) = (stage.vm([whole()]).await?, stage.outsider()?);
    let segment = |flags| Packet::tcp((vm.ip, OPEN), (outsider.ip, 5000), flags);
    let replies = [segment(SYN | ACK), segment(ACK), Packet::echo(vm.ip, outsider.ip, 1, true)];
    none_crosses(&vm.wire()?, &replies, &outsider.wire()?).await?;
    ensure_eq!(stage.mapping(address)?.counters.drops, [("UnknownFlow".into(), 3)].into());
    Ok(())
}
