//! What an address allows from outside.

use lab::network::addresses::CROWD;
use mooring_api::filter::Protocol;

use crate::prelude::*;

pub(super) fn cases() -> Vec<Case> {
    cases![
        whole_ip_shows_the_client,
        whole_ip_passes_sctp_esp_and_gre,
        a_port_list_allows_only_its_ports,
        a_port_list_allows_only_its_protocols,
        echo_needs_allow_icmp,
        replies_pass_any_filter,
        source_ranges_narrow_both_methods,
        an_empty_list_allows_nothing,
        ranges_of_one_family_close_the_other,
        options_and_extension_headers_hide_no_port,
    ]
}

async fn whole_ip_shows_the_client(stage: &Stage<'_>) -> Result<()> {
    let ((vm, addresses), outsider) = (stage.vm([whole().primary(), whole()]).await?, stage.outsider()?);
    for address in addresses {
        reaches(&outsider, address, &vm).await?;
        outsider.ping(address, 0).await?;
        let flow = outsider.call(Transport::Tcp, (address, UNLISTED)).await?;
        ensure_eq!(flow.seen.peer, flow.local()?);
    }
    Ok(())
}

/// An SCTP, an ESP and a GRE packet. With `answer`, they answer the same in the other direction.
fn unusual(from: SocketAddr, to: SocketAddr, answer: bool) -> [Packet; 3] {
    let portless = |protocol, payload| Packet::new(from.ip(), to.ip(), protocol, payload);
    [
        Packet::sctp(from, to, answer),
        portless(ESP, &[0, 0, 1, 1, 0, 0, 0, 1, 9, 9, 9, 9]),
        portless(GRE, &[0, 0, 0x08, 0, 9, 9, 9, 9]),
    ]
}

async fn whole_ip_passes_sctp_esp_and_gre(stage: &Stage<'_>) -> Result<()> {
    let (vm, addresses) = stage.vm([whole().primary(), whole()]).await?;
    for address in addresses {
        let (outsider, vm) = (stage.outsider()?, vm.behind(address));
        let (outside, inside, client) = (outsider.wire()?, vm.wire()?, SocketAddr::new(outsider.ip, 5000));
        let calls = unusual(client, (address, OPEN).into(), false);
        for (call, answer) in calls.into_iter().zip(unusual((vm.ip, OPEN).into(), client, true)) {
            let arrived = crosses(&outside, &call, &inside).await?;
            ensure_eq!((arrived.source, arrived.payload), (outsider.ip, call.payload));
            let arrived = crosses(&inside, &answer, &outside).await?;
            ensure_eq!((arrived.source, arrived.payload), (address, answer.payload));
        }
    }
    Ok(())
}

async fn a_port_list_allows_only_its_ports(stage: &Stage<'_>) -> Result<()> {
    let grant = closed().ports(Protocol::Tcp, OPEN, OPEN).ports(Protocol::Udp, 5001, 5003).primary();
    let ((vm, [address]), outsider) = (stage.vm([grant]).await?, stage.outsider()?);
    let _server = vm.serve(&[5000, 5001, 5002, 5003, 5004])?;
    outsider.call(Transport::Tcp, (address, OPEN)).await?;
    for port in 5001..=5003 {
        outsider.call(Transport::Udp, (address, port)).await?;
    }
    ensure_eq!(stage.drops(address)?, 0);
    tokio::try_join!(
        blocks_both(&outsider, (address, UNLISTED), &vm),
        blocks(&outsider, Transport::Udp, (address, OPEN), &vm),
        blocks(&outsider, Transport::Tcp, (address, 5002), &vm),
        blocks(&outsider, Transport::Udp, (address, 5000), &vm),
        blocks(&outsider, Transport::Udp, (address, 5004), &vm),
    )?;
    let drops = stage.mapping(address)?.counters.drops;
    ensure!(drops.get("PortClosed") >= Some(&6), "six calls were refused, and the drops are {drops:?}");
    Ok(())
}

async fn a_port_list_allows_only_its_protocols(stage: &Stage<'_>) -> Result<()> {
    let grant = listed().ports(Protocol::Sctp, 9000, 9000).primary();
    let ((vm, [address]), outsider) = (stage.vm([grant]).await?, stage.outsider()?);
    let (outside, inside, client) = (outsider.wire()?, vm.wire()?, SocketAddr::new(outsider.ip, 5000));
    none_crosses(&outside, &unusual(client, (address, OPEN).into(), false), &inside).await?;
    crosses(&outside, &Packet::sctp(client, (address, 9000), false), &inside).await.map(drop)
}

async fn echo_needs_allow_icmp(stage: &Stage<'_>) -> Result<()> {
    let (_vm, [mute, answering]) = stage.vm([listed().primary(), listed().with_icmp()]).await?;
    let outsider = stage.outsider()?;
    outsider.ping(answering, 0).await?;
    outsider.unechoed(mute).await
}

async fn replies_pass_any_filter(stage: &Stage<'_>) -> Result<()> {
    let (outsider, blocked) = (stage.outsider()?, stage.outsider()?);
    let (vm, [address]) = stage.vm([closed().only_from(blocked.ip).primary()]).await?;
    leaves_from(&vm, address, &outsider).await?;
    vm.ping(outsider.ip, 0).await?;

    // Only the very peer and port that were called may answer.
    let flow = vm.call(Transport::Udp, (outsider.ip, OPEN)).await?;
    let uninvited =
        [(outsider.ip, UNLISTED), (blocked.ip, OPEN)].map(|from| Packet::udp(from, flow.seen.peer, b"x"));
    none_crosses(&outsider.wire()?, &uninvited, &vm.wire()?).await
}

async fn source_ranges_narrow_both_methods(stage: &Stage<'_>) -> Result<()> {
    let (friend, blocked) = (stage.outsider()?, stage.outsider()?);
    let grants = [whole().primary(), listed().with_icmp()].map(|grant| grant.only_from(friend.ip));
    let (vm, addresses) = stage.vm(grants).await?;
    for address in addresses {
        let vm = vm.behind(address);
        reaches(&friend, address, &vm).await?;
        friend.ping(address, 0).await?;
        tokio::try_join!(blocks_both(&blocked, (address, OPEN), &vm), blocked.unechoed(address))?;
    }
    blocks_both(&friend, (addresses[1], UNLISTED), &vm.behind(addresses[1])).await
}

async fn an_empty_list_allows_nothing(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [address]), outsider) = (stage.vm([closed().primary()]).await?, stage.outsider()?);
    leaves_from(&vm, address, &outsider).await?;
    tokio::try_join!(blocks_both(&outsider, (address, OPEN), &vm), outsider.unechoed(address))?;
    let mid_stream = Packet::tcp((outsider.ip, 5000), (address, OPEN), ACK);
    let inside = vm.wire()?;
    outsider.wire()?.send(&mid_stream)?;
    inside.receives_none(|packet| packet.word(0) == Some(5000)).await
}

async fn ranges_of_one_family_close_the_other(stage: &Stage<'_>) -> Result<()> {
    let [own, other] = [stage.family, stage.other_family().family].map(|family| CROWD.of(family));
    let (vm, [shut, open]) =
        stage.vm([whole().only_from(other), whole().only_from(other).only_from(own)]).await?;
    let outsider = stage.outsider()?;
    reaches(&outsider, open, &vm).await?;
    blocks_both(&outsider, (shut, OPEN), &vm).await
}

async fn options_and_extension_headers_hide_no_port(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [_, address]), outsider) = (stage.vm([closed().primary(), listed()]).await?, stage.outsider()?);
    let vm = vm.behind(address);
    let (outside, inside, client) = (outsider.wire()?, vm.wire()?, SocketAddr::new(outsider.ip, 5000));
    let padded = |packet| Packet { options: true, ..packet };
    let both = |port| {
        [Packet::udp(client, (address, port), b"x"), Packet::tcp(client, (address, port), SYN)].map(padded)
    };

    none_crosses(&outside, &both(UNLISTED), &inside).await?;
    for packet in both(OPEN) {
        let arrived = crosses(&outside, &packet, &inside).await?;
        ensure_eq!((arrived.options, arrived.ends()), (true, Some((client, (vm.ip, OPEN).into()))));
    }
    let answer = crosses(&inside, &padded(Packet::udp((vm.ip, OPEN), client, b"answer")), &outside).await?;
    ensure_eq!((answer.options, answer.source), (true, address));
    Ok(())
}
