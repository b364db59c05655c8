//! What the workloads of a node share, none can take from the others. These nodes have `agent.maxFlows=4096`.

use lab::network::addresses::{CROWD, OUTSIDE};

use crate::prelude::*;

/// Three times what the node has room for.
pub(crate) const FLOOD: u32 = 12_000;
const SILENT: u16 = 9;

pub(super) fn cases() -> Vec<Case> {
    cases![confirmed_floods_cost_only_their_own_workload, first_fragments_keep_no_other_datagram_out]
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Talk {
    Tcp,
    Udp,
    Echo,
    Portless,
}

/// Has `vm` open `count` flows from `address`, each of two exchanges with the outside.
pub(crate) fn flood(stage: &Stage<'_>, vm: &End, address: IpAddr, talk: Talk, count: u32) -> Result<()> {
    let client = stage.lab.client();
    let (inside, outside) = (vm.wire()?, client.unbound(stage.family).wire()?);
    let crowd = CROWD.host(0x8000).of(stage.family);
    let ip = stage.nft_family();
    // Or the two kernels would answer too, and reset the connections.
    let crowd = ipnet::IpNet::new(crowd, if crowd.is_ipv4() { 17 } else { 113 })?;
    let sinks = [
        client.sink("eth0", &format!("{ip} saddr {address} {ip} daddr {crowd}"))?,
        vm.host.sink("eth0", &format!("{ip} saddr {crowd}"))?,
    ];
    for number in 0..count {
        let peer = CROWD.host(0x8000 + number % 0x8000).of(stage.family);
        let (here, there, public) =
            ((vm.ip, SILENT), (peer, SILENT + (number / 0x8000) as u16), (address, SILENT));
        for flags in [[SYN, SYN | ACK], [ACK, ACK]] {
            let [question, answer] = match talk {
                Talk::Tcp => [Packet::tcp(here, there, flags[0]), Packet::tcp(there, public, flags[1])],
                Talk::Udp => [Packet::udp(here, there, b"x"), Packet::udp(there, public, b"x")],
                Talk::Echo => [Packet::echo(vm.ip, peer, 1, false), Packet::echo(peer, address, 1, true)],
                Talk::Portless => {
                    [(vm.ip, peer), (peer, address)].map(|(from, to)| Packet::new(from, to, ESP, &[7; 16]))
                }
            };
            inside.send(&question)?;
            outside.send(&answer)?;
        }
    }
    let answered = sinks[1].count()?;
    ensure!(answered > 2000, "only {answered} packets of {talk:?} were answered, which is no flood");
    sinks.into_iter().try_for_each(|sink| sink.remove())
}

async fn confirmed_floods_cost_only_their_own_workload(stage: &Stage<'_>) -> Result<()> {
    stage.start_agent().await?;
    let ((mut vm, [primary, secondary]), outsider) =
        (stage.vm([listed().primary(), listed()]).await?, stage.outsider()?);
    // Only remembered state keeps these: replies from a secondary address, and flows from an old primary.
    let mut idle = Vec::new();
    for _ in 0..15 {
        idle.push(outsider.call(Transport::Tcp, (secondary, OPEN)).await?);
        idle.push(vm.call(Transport::Tcp, (outsider.ip, OPEN)).await?);
    }
    vm.swap_primary();
    stage.program(&vm).await?;

    for talk in [Talk::Udp, Talk::Tcp, Talk::Echo, Talk::Portless] {
        let (mut flooder, [address]) = stage.vm([whole().primary()]).await?;
        flood(stage, &flooder, address, talk, FLOOD)?;
        all_live(&mut idle).await.with_context(|| format!("after a flood of {talk:?}"))?;
        serves(&vm, secondary, &outsider).await?;
        eventually(&format!("the flood of {talk:?} is cut down, and counted"), async || {
            let entries: u32 =
                stage.node.sh("cat /proc/sys/net/netfilter/nf_conntrack_count")?.trim().parse()?;
            ensure!(entries < 4096 + 500, "conntrack has {entries} entries");
            ensure!(is_over_share(stage, &flooder).await?, "its NATMap does not say so");
            Ok(())
        })
        .await?;
        ensure!(!is_over_share(stage, &vm).await?);
        flooder.entries.clear();
        stage.program(&flooder).await?;
    }
    ensure_eq!((stage.drops(primary)?, stage.drops(secondary)?), (0, 0));
    Ok(())
}

pub(super) async fn is_over_share(stage: &Stage<'_>, vm: &Workload) -> Result<bool> {
    let map =
        stage.lab.admin.get(&serde_json::to_value(lab::fakes::placement::natmap(&vm.guest, &[]))?).await?;
    Ok(map["status"]["addresses"][0]["overShare"] == true)
}

async fn first_fragments_keep_no_other_datagram_out(stage: &Stage<'_>) -> Result<()> {
    stage.start_agent().await?;
    let ((_vm, [address]), outsider) = (stage.vm([listed().primary()]).await?, stage.outsider()?);
    let (other, [flooded]) = stage.vm([closed().primary()]).await?;
    // The fragments must fit the pod network without a first one being lost to "too big".
    stage.ip(
        &outsider.host,
        &format!("route add {address} via {} mtu lock 1280", OUTSIDE.host(1).of(stage.family)),
    )?;
    let mut flow = outsider.call(Transport::Udp, (address, OPEN)).await?;
    for (sender, to) in [(&*outsider, flooded), (&*other, outsider.ip)] {
        let (wire, drops) = (sender.wire()?, stage.drops(flooded)?);
        let first = Packet::udp((sender.ip, SILENT), (to, SILENT), &[0; 2000]).fragments(1200).remove(0);
        let burst: Vec<_> = (0..60_000)
            .map(|id| {
                Packet { fragment: Some(Fragment { id, offset: 0, more: true }), ..first.clone() }.bytes()
            })
            .collect();
        burst[..6000].iter().try_for_each(|bytes| wire.send_bytes(bytes, to))?;
        flow.echo(3000).await?;
        // Only a flood that is quick enough passes the limit.
        eventually("the fragments past the limit are dropped, and counted", async || {
            burst.iter().try_for_each(|bytes| wire.send_bytes(bytes, to))?;
            ensure!(stage.drops(flooded)? > drops, "none was");
            Ok(())
        })
        .await?;
        flow.echo(3000).await?;
    }
    ensure_eq!(stage.mapping(flooded)?.counters.drops.into_keys().collect::<Vec<_>>(), ["OverShare"]);
    ensure_eq!(stage.drops(address)?, 0);
    Ok(())
}
