//! Traffic does not notice the agent.

use std::time::{Duration, Instant};

use lab::{Part, Sink, Wire, paths};
use tokio::{sync::watch, task::JoinSet, time::sleep};

use super::programs;
use crate::prelude::*;

const RESTARTS: u32 = 20;
const WITH_REBUILT_OBJECT: u32 = 7;
const WITHOUT_API_SERVER: u32 = 13;
/// The data of the steady packets, by which the sinks know them.
const MARKER: u8 = 0xff;

pub(crate) fn cases() -> Vec<Case> {
    cases![twenty_kills_lose_no_packet_and_reset_nothing]
}

async fn twenty_kills_lose_no_packet_and_reset_nothing(stage: &Stage<'_>) -> Result<()> {
    let (lab, agent) = (stage.lab, stage.agent());
    stage.start_agent().await?;
    let (mut servers, mut steady, mut connections) = (Vec::new(), Vec::new(), Vec::new());
    for stage in Family::ALL.map(|family| stage.in_family(family)) {
        let ((vm, addresses), outsider) =
            (stage.vm([closed().primary(), listed()]).await?, stage.outsider()?);
        let called = vm.behind(addresses[1]);
        for (client, to, server) in [(&*outsider, addresses[1], &called), (&*vm, outsider.ip, &*outsider)] {
            steady.extend(Stream::both_ways(&stage, client, to, server).await?);
            for _ in 0..25 {
                connections.push(client.call(Transport::Tcp, (to, OPEN)).await?);
            }
        }
        servers.push((vm, outsider, addresses));
    }
    let (sent, mut progress) = watch::channel(0);
    let mut traffic = JoinSet::new();
    let (streams, sinks): (Vec<_>, Vec<_>) = steady.into_iter().unzip();
    traffic.spawn(send_steadily(streams, sent));
    let (tcp_sent, mut tcp_progress) = watch::channel(0);
    traffic.spawn(keep_busy(connections, tcp_sent));

    // A change that the new agent must confirm shows that it has taken over.
    let (mut witness, _) = stage.vm([whole()]).await?;
    let restarts = async {
        for round in 1..=RESTARTS {
            let before = programs(stage.node)?;
            match round {
                WITH_REBUILT_OBJECT => lab.use_ebpf_object(paths::test_object("rebuilt")),
                WITHOUT_API_SERVER => lab.stop(&Part::ApiServer)?,
                _ => {}
            }
            lab.stop(&agent)?;
            lab.start(&agent).await?;
            if round == WITHOUT_API_SERVER {
                advance(&mut progress, 2000).await?;
                lab.start(&Part::ApiServer).await?;
            } else if round % 4 == 0 {
                // The next kill comes while this agent is still starting.
                advance(&mut progress, u64::from(round * round)).await?;
                continue;
            }
            witness.entries[0].digest = round.to_string();
            stage.program(&witness).await?;
            if round == WITH_REBUILT_OBJECT
                && stage.datapath == Datapath::Ebpf
                && stage.delivery.is_translated()
            {
                let after = programs(stage.node)?;
                ensure!(
                    after != before && after.iter().map(Vec::len).eq([2, 1, 2]),
                    "{before:?} became {after:?}"
                );
            }
        }
        witness.entries[0].digest = "last".into();
        stage.program(&witness).await?;
        advance(&mut tcp_progress, 100).await
    };
    tokio::select! {
        biased;
        Some(broken) = traffic.join_next() => return broken?,
        outcome = restarts => outcome?,
    }
    traffic.shutdown().await;
    let sent = *progress.borrow();
    eventually("every packet has arrived", async || {
        ensure_eq!(sinks.iter().map(Sink::count).sum::<Result<u64>>()?, sent);
        Ok(())
    })
    .await?;
    for (vm, outsider, [primary, secondary]) in &servers {
        reaches(outsider, *secondary, vm).await?;
        leaves_from(vm, *primary, outsider).await?;
    }
    Ok(())
}

/// One direction of an open UDP flow.
struct Stream(Wire, Packet);

impl Stream {
    /// Opens a flow. Each direction comes with a sink that counts its rightly translated packets.
    async fn both_ways(
        stage: &Stage<'_>,
        client: &End,
        to: IpAddr,
        server: &End,
    ) -> Result<[(Self, Sink); 2]> {
        let flow = client.call(Transport::Udp, (to, OPEN)).await?;
        let (local, shown) = (flow.local()?, flow.seen.peer);
        let one_way = |sender: &End, packet, receiver: &End, from: SocketAddr| {
            let matching = format!("{} saddr {} udp sport {}", stage.nft_family(), from.ip(), from.port());
            let sink = receiver.host.sink("eth0", &format!("{matching} @th,64,8 {MARKER}"))?;
            anyhow::Ok((Self(sender.wire()?, packet), sink))
        };
        Ok([
            one_way(client, Packet::udp(local, (to, OPEN), &[MARKER]), server, shown)?,
            one_way(server, Packet::udp((server.ip, OPEN), shown, &[MARKER]), client, (to, OPEN).into())?,
        ])
    }
}

/// Sends one packet for each millisecond that passes, whatever becomes of the earlier ones.
async fn send_steadily(streams: Vec<Stream>, sent: watch::Sender<u64>) -> Result<()> {
    let start = Instant::now();
    for (Stream(wire, packet), count) in streams.iter().cycle().zip(1..) {
        wire.send(packet)?;
        sent.send_replace(count);
        if let Some(early) = Duration::from_millis(count).checked_sub(start.elapsed()) {
            sleep(early).await;
        }
    }
    Ok(())
}

pub(super) fn cases_on_veths() -> Vec<Case> {
    cases![the_next_pod_on_a_backends_ip_works_while_the_agent_is_down]
}

async fn the_next_pod_on_a_backends_ip_works_while_the_agent_is_down(stage: &Stage<'_>) -> Result<()> {
    stage.start_agent().await?;
    let ((vm, [address]), outsider) = (stage.vm([whole().primary()]).await?, stage.outsider()?);
    serves(&vm, address, &outsider).await?;
    stage.lab.stop(&stage.agent())?;
    vm.host.ip("link del eth0")?;
    let next = stage.lab.reuse_pod_ips(&vm.guest, &stage.id("next"))?.at(vm.ip);
    settles("it leaves from the node's address", async || {
        leaves_from(&next, stage.node_ip(), &outsider).await
    })
    .await
}
