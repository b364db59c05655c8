//! Changes under open connections.

use lab::traffic::Flow;

use crate::prelude::*;

pub(super) fn cases() -> Vec<Case> {
    cases![
        another_address_comes_and_goes,
        a_new_primary_takes_only_new_flows,
        a_first_address_keeps_masqueraded_flows,
        a_first_primary_takes_over_masqueraded_udp,
        closing_a_port_stops_new_flows,
        a_narrower_filter_ends_the_flows_that_it_refuses,
        detaching_stops_everything,
        the_next_holder_inherits_no_flow,
        suspension_stops_both_ways,
    ]
}

/// TCP and UDP flows in to `address`, and out from the primary.
async fn both_ways(vm: &End, address: IpAddr, outsider: &End) -> Result<Vec<Flow>> {
    let mut open = flows(outsider, address, vm).await?;
    open.extend(flows(vm, outsider.ip, outsider).await?);
    Ok(open)
}

async fn another_address_comes_and_goes(stage: &Stage<'_>) -> Result<()> {
    let ((mut vm, [first]), outsider) = (stage.vm([whole().primary()]).await?, stage.outsider()?);
    let mut open = both_ways(&vm, first, &outsider).await?;
    let second = vm.add(stage.address(), whole());
    stage.program(&vm).await?;
    all_live(&mut open).await?;
    let on_second = flows(&outsider, second, &vm).await?;

    vm.entries.pop();
    stage.program(&vm).await?;
    all_live(&mut open).await?;
    all_dead(on_second).await
}

async fn a_new_primary_takes_only_new_flows(stage: &Stage<'_>) -> Result<()> {
    for grant in [whole(), listed()] {
        let ((mut vm, [old]), outsider) = (stage.vm([grant.primary()]).await?, stage.outsider()?);
        let mut open = both_ways(&vm, old, &outsider).await?;
        let new = vm.add(stage.address(), closed());
        vm.swap_primary();
        stage.program(&vm).await?;
        all_live(&mut open).await?;
        leaves_from(&vm, new, &outsider).await?;
    }
    Ok(())
}

async fn a_first_address_keeps_masqueraded_flows(stage: &Stage<'_>) -> Result<()> {
    let (mut vm, outsider) = (stage.pod().await?, stage.outsider()?);
    let mut open = [vm.call(Transport::Tcp, (outsider.ip, OPEN)).await?];
    let address = vm.add(stage.address(), whole().primary());
    stage.program(&vm).await?;
    leaves_from(&vm, address, &outsider).await?;
    all_live(&mut open).await
}

/// As WireGuard sends: from one port, for ever. The workload may have had a secondary before.
async fn a_first_primary_takes_over_masqueraded_udp(stage: &Stage<'_>) -> Result<()> {
    for has_secondary in [false, true] {
        let (mut vm, outsider) = (stage.pod().await?, stage.outsider()?);
        let address = vm.add(stage.address(), listed());
        if has_secondary {
            stage.program(&vm).await?;
        }
        let source = async |vm: &End| {
            let mut flow = vm.call_from(51820, Transport::Udp, (outsider.ip, OPEN)).await?;
            flow.echo(100).await.map(|()| flow.seen.peer)
        };
        ensure_eq!(source(&vm).await?.ip(), stage.node_ip());
        vm.entries[0].egress = true;
        stage.program(&vm).await?;
        ensure_eq!(source(&vm).await?, SocketAddr::new(address, 51820));
    }
    Ok(())
}

async fn closing_a_port_stops_new_flows(stage: &Stage<'_>) -> Result<()> {
    let ((mut vm, [address]), outsider) = (stage.vm([whole().primary()]).await?, stage.outsider()?);
    let mut open = both_ways(&vm, address, &outsider).await?;
    outsider.call(Transport::Tcp, (address, UNLISTED)).await?;
    vm.entries[0].filter = listed().filter;
    stage.program(&vm).await?;
    blocks_both(&outsider, (address, UNLISTED), &vm).await?;
    all_live(&mut open).await?;

    vm.entries[0].filter = closed().filter;
    stage.program(&vm).await?;
    blocks_both(&outsider, (address, OPEN), &vm).await?;
    all_live(&mut open[2..]).await
}

async fn a_narrower_filter_ends_the_flows_that_it_refuses(stage: &Stage<'_>) -> Result<()> {
    let (mut vm, [address]) = stage.vm([whole().primary()]).await?;
    let (kept, refused, pod) = (stage.outsider()?, stage.outsider()?, stage.pod().await?);
    let (other_vm, [other_address]) = stage.vm([closed().primary()]).await?;
    let mut lasting = both_ways(&vm, address, &kept).await?;
    lasting.extend(flows(&vm, refused.ip, &refused).await?);
    lasting.extend(flows(&other_vm, address, &vm).await?);
    let mut by_source = flows(&refused, address, &vm).await?;
    by_source.extend(flows(&pod, address, &vm).await?);
    let by_port = vec![kept.call(Transport::Tcp, (address, UNLISTED)).await?];
    let datagrams = kept.call_from(5000, Transport::Udp, (address, UNLISTED)).await?;

    vm.entries[0].filter = listed().only_from(kept.ip).only_from(other_address).filter;
    stage.program(&vm).await?;
    // The workload speaks first, which must not reopen the flow as an outbound one.
    let reply = Packet::udp((vm.ip, UNLISTED), datagrams.local()?, b"still there?");
    none_crosses(&vm.wire()?, &[reply], &kept.wire()?).await?;
    all_dead(by_source.into_iter().chain(by_port).chain([datagrams]).collect()).await?;
    all_live(&mut lasting).await?;
    let reasons: Vec<_> = stage.mapping(address)?.counters.drops.into_keys().collect();
    ensure_eq!(reasons, ["PortClosed", "SourceDenied"]);

    vm.entries[0].filter = whole().filter;
    stage.program(&vm).await?;
    kept.call_from(5000, Transport::Udp, (address, UNLISTED)).await.map(drop)
}

async fn detaching_stops_everything(stage: &Stage<'_>) -> Result<()> {
    let ((mut vm, [address]), outsider) = (stage.vm([whole().primary()]).await?, stage.outsider()?);
    let pod = stage.pod().await?;
    let mut open = flows(&outsider, address, &vm).await?;
    open.extend(flows(&pod, address, &vm).await?);
    // An outbound UDP flow would start again under the node's address, so only TCP is tried.
    open.push(vm.call(Transport::Tcp, (outsider.ip, OPEN)).await?);
    vm.entries.clear();
    stage.program(&vm).await?;

    let (outside, inside) = (outsider.wire()?, vm.wire()?);
    all_dead(open).await?;
    outside.receives_none(|packet| packet.source == address).await?;
    inside.receives_none(|packet| packet.word(2) == Some(OPEN)).await?;
    leaves_from(&vm, stage.node_ip(), &outsider).await
}

async fn the_next_holder_inherits_no_flow(stage: &Stage<'_>) -> Result<()> {
    let ((mut old, [address]), outsider) = (stage.vm([listed().primary()]).await?, stage.outsider()?);
    let outward = old.call(Transport::Udp, (outsider.ip, OPEN)).await?;
    let inward = outsider.call(Transport::Udp, (address, OPEN)).await?;
    old.entries.clear();
    stage.program(&old).await?;
    let mut new = stage.guest().await?;
    new.add(address, closed().primary());
    stage.program(&new).await?;
    ensure_eq!(stage.mapping(address)?.counters, Default::default());

    let leftovers = [
        Packet::udp((outsider.ip, OPEN), outward.seen.peer, b"for the old holder"),
        Packet::udp(inward.local()?, (address, OPEN), b"for the old holder"),
    ];
    for holder in [&old, &new] {
        none_crosses(&outsider.wire()?, &leftovers, &holder.wire()?).await?;
    }
    leaves_from(&new, address, &outsider).await
}

async fn suspension_stops_both_ways(stage: &Stage<'_>) -> Result<()> {
    let ((mut vm, [primary, secondary]), outsider) =
        (stage.vm([whole().primary(), whole()]).await?, stage.outsider()?);
    let open = both_ways(&vm, primary, &outsider).await?;
    vm.entries[0].suspended = true;
    stage.program(&vm).await?;
    all_dead(open).await?;
    blocks_both(&outsider, (primary, UNLISTED), &vm).await?;
    blocks_both(&vm, (outsider.ip, UNLISTED), &outsider).await?;
    reaches(&outsider, secondary, &vm).await?;

    vm.entries[0].suspended = false;
    stage.program(&vm).await?;
    serves(&vm, primary, &outsider).await
}
