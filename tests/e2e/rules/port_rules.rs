//! Ports that lead to another in the guest, or have clients of their own.

use lab::{network::addresses::OUTSIDE, traffic::Flow};

use crate::prelude::*;

const PUBLIC_PORT: u16 = 2222;

pub(super) fn cases() -> Vec<Case> {
    cases![
        a_remapped_port_leads_to_its_target,
        two_ports_to_one_target_keep_a_clients_flows_apart,
        an_entrys_clients_replace_the_addresss,
        replies_to_a_remapped_port_are_not_remapped,
        a_new_target_ends_the_old_ones_flows,
        errors_and_fragments_have_the_ports_that_each_side_knows,
    ]
}

/// Opens a TCP and a UDP flow, which `target` must answer on [`OPEN`].
async fn remapped(client: &End, to: (IpAddr, u16), target: &End) -> Result<Vec<Flow>> {
    let mut flows = Vec::new();
    for transport in Transport::ALL {
        let mut flow = client.call(transport, to).await?;
        ensure_eq!((flow.seen.host.as_str(), flow.seen.port), (target.host.name(), Some(OPEN)));
        flow.echo(100).await?;
        flows.push(flow);
    }
    Ok(flows)
}

async fn a_remapped_port_leads_to_its_target(stage: &Stage<'_>) -> Result<()> {
    let range = closed().entry(&format!("3000-3009:{}", OPEN - 4));
    let (vm, [address, ranged]) = stage.vm([closed().entry("2222:80").primary(), range]).await?;
    let (outsider, pod) = (stage.outsider()?, stage.pod().await?);
    for client in [&*outsider, &pod, &stage.node.at(stage.node_ip()), &vm] {
        remapped(client, (address, PUBLIC_PORT), &vm).await?;
        remapped(client, (ranged, 3004), &vm).await?;
    }
    blocks_both(&outsider, (address, OPEN), &vm).await?;
    for entry in &vm.entries {
        ensure_eq!(stage.mapping(entry.address)?.filter, entry.filter.normalised(stage.family));
    }
    Ok(())
}

async fn two_ports_to_one_target_keep_a_clients_flows_apart(stage: &Stage<'_>) -> Result<()> {
    let ((_vm, [address]), outsider) =
        (stage.vm([whole().entry("2222:80").entry("2223:80")]).await?, stage.outsider()?);
    let mut open = Vec::new();
    for (transport, port) in itertools::iproduct!(Transport::ALL, [PUBLIC_PORT, OPEN, PUBLIC_PORT + 1]) {
        open.push(outsider.call_from(5000, transport, (address, port)).await?);
    }
    all_live(&mut open).await
}

async fn an_entrys_clients_replace_the_addresss(stage: &Stage<'_>) -> Result<()> {
    let (office, public) = (stage.outsider()?, stage.outsider()?);
    let (admin, [admins]) = stage.vm([closed().primary()]).await?;
    let narrow = format!("{UNLISTED}@{}@{admins}", office.ip);
    let (mut vm, [open, limited]) = stage.vm([whole(), listed().only_from(public.ip).entry(&narrow)]).await?;
    let before = vec![public.call(Transport::Tcp, (open, UNLISTED)).await?];
    vm.entries[0].filter = whole().entry(&narrow).filter;
    stage.program(&vm).await?;
    all_dead(before).await?;
    for address in [open, limited] {
        reaches(&public, address, &vm).await?;
        blocks_both(&public, (address, UNLISTED), &vm).await?;
        for (client, transport) in itertools::iproduct!([&*office, &admin], Transport::ALL) {
            client.call(transport, (address, UNLISTED)).await?;
        }
        ensure_eq!(stage.mapping(address)?.counters.drops.into_keys().collect::<Vec<_>>(), ["SourceDenied"]);
    }
    reaches(&office, open, &vm).await?;
    blocks_both(&office, (limited, OPEN), &vm).await
}

async fn replies_to_a_remapped_port_are_not_remapped(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [address]), outsider) =
        (stage.vm([closed().entry("2222:80").primary()]).await?, stage.outsider()?);
    for transport in Transport::ALL {
        let mut flow = vm.call_from(PUBLIC_PORT, transport, (outsider.ip, OPEN)).await?;
        ensure_eq!(flow.seen.peer, SocketAddr::new(address, PUBLIC_PORT));
        flow.echo(100).await?;
    }
    Ok(())
}

async fn a_new_target_ends_the_old_ones_flows(stage: &Stage<'_>) -> Result<()> {
    let ((mut vm, [address]), outsider) =
        (stage.vm([closed().entry("2222:80").entry("2223:80")]).await?, stage.outsider()?);
    let mut kept = remapped(&outsider, (address, PUBLIC_PORT + 1), &vm).await?;
    let connection = outsider.call(Transport::Tcp, (address, PUBLIC_PORT)).await?;
    drop(outsider.call_from(5000, Transport::Udp, (address, PUBLIC_PORT)).await?);
    vm.entries[0].filter = closed().entry("2222:81").entry("2223:80").filter;
    stage.program(&vm).await?;
    let again = async || outsider.call_from(5000, Transport::Udp, (address, PUBLIC_PORT)).await;
    ensure_eq!(settles("the same client gets to the new target", again).await?.seen.port, Some(UNLISTED));
    connection.is_dead().await?;
    all_live(&mut kept).await
}

async fn errors_and_fragments_have_the_ports_that_each_side_knows(stage: &Stage<'_>) -> Result<()> {
    let grant = closed().entry("2222:80").entry("2223:9");
    let ((vm, [_, address]), outsider) = (stage.vm([whole().primary(), grant]).await?, stage.outsider()?);
    // The client's kernel tells its socket of an error only if that quotes the port that it called.
    let socket = outsider.host.udp((outsider.ip, 0).into())?;
    socket.connect((address, PUBLIC_PORT + 1)).await?;
    socket.send(b"anyone?").await?;
    let error = lab::traffic::in_time(async { Ok(socket.ready(tokio::io::Interest::ERROR).await?) })
        .await
        .and(Ok(socket.take_error()?))?;
    ensure_eq!(error.map(|it| it.kind()), Some(std::io::ErrorKind::ConnectionRefused));

    let router = OUTSIDE.host(1).of(stage.family);
    // The fragments must fit the pod network without a first one being lost to "too big".
    stage.ip(&outsider.host, &format!("route add {address} via {router} mtu lock 1280"))?;
    let mut flow = outsider.call(Transport::Udp, (address, PUBLIC_PORT)).await?;
    flow.echo(5000).await?;

    let reply = |from: (IpAddr, u16), to| Packet::udp(from, to, &[1; 40]);
    let too_big = |quoted| Packet::icmp_error(outsider.ip, IcmpError::TooBig { mtu: 1280 }, &quoted);
    let (sent, wanted) = (
        too_big(reply((address, PUBLIC_PORT), flow.local()?)),
        too_big(reply((vm.ip, OPEN), flow.seen.peer)),
    );
    ensure_eq!(crosses(&outsider.wire()?, &sent, &vm.wire()?).await?.payload, wanted.payload);
    Ok(())
}
