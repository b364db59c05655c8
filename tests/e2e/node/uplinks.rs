//! A second uplink, and interfaces and routes that appear, change or vanish.

use lab::network::addresses::{JOIN, PODS, SECOND_PUBLIC};
use mooring_ebpf::{MappedGlobals, Seconds};

use super::{node_error, pins};
use crate::prelude::*;

pub(super) fn cases() -> Vec<Case> {
    cases![
        each_address_uses_its_own_uplink,
        an_uplink_vanishes_and_returns,
        the_nodes_own_rules_route_a_public_source,
        the_default_route_moves,
        a_peer_with_a_route_of_its_own_gets_it,
        the_backend_route_vanishes_and_returns,
        the_backend_interface_is_replaced,
    ]
}

/// Starts the agent, and a VM whose primary is `address`.
pub(super) async fn start(stage: &Stage<'_>, address: IpAddr) -> Result<(Workload, Peer)> {
    stage.start_agent().await?;
    let (mut vm, outsider) = (stage.pod().await?, stage.outsider()?);
    vm.add(address, whole().primary());
    stage.program(&vm).await?;
    serves(&vm, address, &outsider).await?;
    Ok((vm, outsider))
}

/// Peers that go by the default route share one lookup on the fast path, whether or not the agent is there to see a change.
async fn a_peer_with_a_route_of_its_own_gets_it(stage: &Stage<'_>) -> Result<()> {
    let address = stage.address();
    let ((vm, outsider), other) = (start(stage, address).await?, stage.outsider()?);
    for is_agent_down in [false, true] {
        if stage.datapath == Datapath::Ebpf {
            eventually("the two peers share their route", async || {
                let globals =
                    stage.node.run(|| Ok(MappedGlobals::open(format!("{}/maps", pins()).as_ref())?))?;
                ensure!(globals.hints.shares_route(&other.ip.into(), Seconds(0)), "they do not");
                Ok(())
            })
            .await?;
        }
        if is_agent_down {
            stage.lab.stop(&stage.agent())?;
        }
        stage.ip(stage.node, &format!("route add blackhole {}", other.ip))?;
        let (inside, outside) = (vm.wire()?, other.wire()?);
        eventually("nothing reaches the peer whose route is a black hole", async || {
            let [shared, own] =
                [&outsider, &other].map(|peer| Packet::udp((vm.ip, 5000), (peer.ip, 5000), b"x"));
            while outside.receives_none(|_| true).await.is_err() {}
            none_crosses(&inside, &[shared.clone(), own.clone(), shared, own], &outside).await
        })
        .await?;
        leaves_from(&vm, address, &outsider).await?;
        stage.ip(stage.node, &format!("route del blackhole {}", other.ip))?;
        // A hint outlasts its route until the next reading.
        if !is_agent_down {
            stage.lab.stop(&stage.agent())?;
        }
        stage.start_agent().await?;
    }
    Ok(())
}

/// The router drops a second-uplink source that comes by the first, and `eth1` has no address.
async fn each_address_uses_its_own_uplink(stage: &Stage<'_>) -> Result<()> {
    let second = stage.address_in(SECOND_PUBLIC);
    let (mut vm, outsider) = start(stage, second).await?;
    let first = vm.add(stage.address(), whole());
    stage.program(&vm).await?;
    ensure_eq!(stage.mapping(second)?.announced_on, ["eth1"]);
    ensure_eq!(stage.mapping(first)?.announced_on, ["eth0"]);
    let pod = stage.pod().await?;
    for strict in ["0", "1"] {
        stage.node.sysctl("ipv4/conf/all/rp_filter", strict)?;
        for address in [first, second] {
            stage.forget(address)?;
            reaches(&outsider, address, &vm).await.context(format!("with rp_filter {strict}"))?;
            reaches_as(&pod, address, &vm, address).await?;
        }
        leaves_from(&vm, second, &outsider).await?;
    }
    // Fragments, which take the stack on either datapath.
    stage.ip(
        &outsider.host,
        &format!(
            "route add {second} via {} mtu lock 1280",
            lab::network::addresses::OUTSIDE.host(1).of(stage.family)
        ),
    )?;
    outsider.call(Transport::Udp, (second, OPEN)).await?.echo(4000).await
}

async fn an_uplink_vanishes_and_returns(stage: &Stage<'_>) -> Result<()> {
    let address = stage.address_in(SECOND_PUBLIC);
    let (vm, outsider) = start(stage, address).await?;
    let (neighbour, [unharmed]) = stage.vm([whole().primary()]).await?;
    stage.node.ip("link del eth1")?;
    node_error(stage, &vm, "eth1").await?;
    serves(&neighbour, unharmed, &outsider).await?;

    stage.lab.plug_second_uplink(stage.node.name())?;
    stage.program(&vm).await?;
    settles("the new uplink carries traffic", async || serves(&vm, address, &outsider).await).await
}

/// Has the router drop what comes from `address` on its `lan` side, so that only `eth1` will do.
pub(super) fn close_first_uplink(stage: &Stage<'_>, address: IpAddr) -> Result<String> {
    stage
        .lab
        .router()
        .sink("lan", &format!("{} saddr {address} meta l4proto {{ tcp, udp }}", stage.nft_family()))?;
    Ok(format!("via {} dev eth1 onlink", SECOND_PUBLIC.host(1).of(stage.family)))
}

async fn the_nodes_own_rules_route_a_public_source(stage: &Stage<'_>) -> Result<()> {
    let address = stage.address();
    let (vm, outsider) = start(stage, address).await?;
    let mut open = flows(&outsider, address, &vm).await?;
    stage.ip(stage.node, &format!("route add default {} table 77", close_first_uplink(stage, address)?))?;
    stage.ip(stage.node, &format!("rule add from {address} to {} lookup 77", outsider.ip))?;
    settles("the rule is followed", async || serves(&vm, address, &outsider).await).await?;
    all_live(&mut open).await
}

async fn the_default_route_moves(stage: &Stage<'_>) -> Result<()> {
    let address = stage.address();
    let (mut vm, outsider) = start(stage, address).await?;
    vm.entries[0].interfaces = vec!["eth0".into()];
    stage.program(&vm).await?;
    let mut open = flows(&vm, outsider.ip, &outsider).await?;
    stage.ip(stage.node, &format!("route replace default {}", close_first_uplink(stage, address)?))?;
    settles("the new route is followed", async || serves(&vm, address, &outsider).await).await?;
    all_live(&mut open).await
}

fn route_to_pods(family: Family) -> String {
    format!("route replace {} via {}", PODS.of(family), JOIN.host(1).of(family))
}

/// The backend then falls under the default route, which must not be taken for the way to it.
async fn the_backend_route_vanishes_and_returns(stage: &Stage<'_>) -> Result<()> {
    let address = stage.address();
    let (vm, outsider) = start(stage, address).await?;
    let mut open = outsider.call(Transport::Tcp, (address, OPEN)).await?;
    let sent = |node: &lab::Node| {
        anyhow::Ok(node.map()?.addresses.iter().map(|it| it.counters.inbound.total().packets).sum::<u64>())
    };
    let before = sent(stage.node)?;
    let _paused = stage.lab.pause_cni(stage.node);
    stage.ip(stage.node, &format!("route del {}", PODS.of(stage.family)))?;
    node_error(stage, &vm, &vm.ip.to_string()).await?;
    let leaks = stage.lab.router().at(vm.ip).wire()?;
    outsider.wire()?.send(&Packet::udp((outsider.ip, 5000), (address, OPEN), b"x"))?;
    leaks.receives_none(|packet| packet.source == outsider.ip && packet.word(0) == Some(5000)).await?;

    stage.ip(stage.node, &route_to_pods(stage.family))?;
    stage.program(&vm).await?;
    ensure!(sent(stage.node)? >= before, "the counters started over");
    open.echo(1).await?;
    settles("traffic returns", async || serves(&vm, address, &outsider).await).await
}

async fn the_backend_interface_is_replaced(stage: &Stage<'_>) -> Result<()> {
    let address = stage.address();
    let (vm, outsider) = start(stage, address).await?;
    stage.lab.replace_ovn0(stage.node.name())?;
    settles("the new interface carries traffic", async || serves(&vm, address, &outsider).await).await?;
    stage.program(&vm).await
}
