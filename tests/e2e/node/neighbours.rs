//! Living beside other programs on a node, and leaving no trace.

use std::collections::BTreeSet;

use aya::{
    Ebpf,
    maps::Array,
    programs::{LinkOrder, SchedClassifier, tc::TcAttachOptions},
};
use lab::{
    network::addresses::{PODS, SECOND_PUBLIC},
    paths,
};
use mooring_api::filter::Protocol;

use super::{HOOKS, programs};
use crate::prelude::*;

pub(super) fn cases(datapath: Datapath) -> Vec<Case> {
    let mut cases = cases![cleanup_restores_the_node, traffic_outlives_the_agent, the_agent_taps_only_arp];
    if datapath == Datapath::Ebpf {
        cases.extend(cases![programs_before_and_after_ours_see_all_else]);
    }
    cases
}

pub(super) fn cases_once() -> Vec<Case> {
    cases![a_newer_nfts_sets_do_no_harm, open_vswitchs_conntrack_zones_are_not_the_nodes]
}

/// A program on all of our hooks that counts UDP packets by their length.
struct Bystander(Ebpf);

impl Bystander {
    fn attach(stage: &Stage<'_>, place: fn() -> LinkOrder) -> Result<Self> {
        let mut object = Ebpf::load_file(paths::test_object("bystander"))?;
        let program: &mut SchedClassifier = object.program_mut("count").context("no program")?.try_into()?;
        program.load()?;
        stage.node.run(|| {
            for (interface, side) in HOOKS {
                program.attach_with_options(interface, side, TcAttachOptions::TcxOrder(place()))?;
            }
            Ok(())
        })?;
        Ok(Self(object))
    }

    /// How often a frame of this packet's length has passed a hook.
    fn saw(&self, packet: &Packet) -> Result<u64> {
        let counts: Array<_, u64> = self.0.map("BY_LENGTH").context("no map")?.try_into()?;
        Ok(counts.get(&(14 + packet.bytes().len() as u32), 0)?)
    }
}

async fn programs_before_and_after_ours_see_all_else(stage: &Stage<'_>) -> Result<()> {
    let after = Bystander::attach(stage, LinkOrder::first)?;
    let theirs = programs(stage.node)?[0][0];
    stage.start_agent().await?;
    let ((vm, [address]), pod, outsider) =
        (stage.vm([whole().primary()]).await?, stage.pod().await?, stage.outsider()?);
    let order = programs(stage.node)?;
    // The burst counter shares two of the hooks.
    let places: Vec<_> = order.iter().map(|hook| (hook.len(), hook.last() == Some(&theirs))).collect();
    ensure!(places == [(3, true), (2, true), (3, true)], "ours are not first: {order:?}");
    let before = Bystander::attach(stage, LinkOrder::first)?;
    serves(&vm, address, &outsider).await?;

    let node = stage.node.at(stage.node_ip());
    let udp = |from: &End, to: IpAddr, size| Packet::udp((from.ip, 5000), (to, 5000), &vec![0; size]);
    let _listeners = [&*pod, &outsider, &node, &vm].map(|end| end.host.udp((end.ip, 5000).into()));
    // The CNI masquerades the pod's flow to a port of its own choosing.
    let opened = crosses(&pod.wire()?, &udp(&pod, outsider.ip, 700), &outsider.wire()?).await?;
    let masqueraded = (node.ip, opened.word(0).context("it has no port")?);
    // Sender, packet, receiver, and how many of the hooks lie between them.
    let others = [
        (&*pod, udp(&pod, outsider.ip, 701), &*outsider, 1),
        (&outsider, Packet::udp((outsider.ip, 5000), masqueraded, &[0; 702]), &pod, 2),
        (&vm, udp(&vm, node.ip, 703), &node, 1),
        (&pod, udp(&pod, address, 704), &vm, 2),
    ];
    for (sender, packet, receiver, hooks) in others {
        let (near, far) = (sender.wire()?, receiver.wire()?);
        for _ in 0..10 {
            crosses(&near, &packet, &far).await?;
        }
        ensure_eq!((before.saw(&packet)?, after.saw(&packet)?), (10 * hooks, 10 * hooks));
    }
    Ok(())
}

async fn a_newer_nfts_sets_do_no_harm(stage: &Stage<'_>) -> Result<()> {
    let newer_nft = |script: &str| {
        let libraries = format!("{}/usr/lib/x86_64-linux-gnu", paths::newer_nft().display());
        let (loader, nft) =
            (format!("{libraries}/ld-linux-x86-64.so.2"), paths::newer_nft().join("usr/sbin/nft"));
        stage.node.exec(&[&loader, "--library-path", &libraries, &nft.to_string_lossy(), script])
    };
    let add_set = || newer_nft("add table inet firewall; add set inet firewall friends { type ipv4_addr; }");
    add_set()?;

    stage.start_agent().await?;
    let outsider = stage.outsider()?;
    let narrow = listed().ports(Protocol::Tcp, 8000, 8099).only_from(outsider.ip);
    let (mut vm, [address]) = stage.vm([whole().primary()]).await?;
    serves(&vm, address, &outsider).await?;
    let second = vm.add(stage.address(), narrow);
    vm.entries.remove(0);
    stage.program(&vm).await?;
    reaches(&outsider, second, &vm).await?;
    blocks_both(&outsider, (second, UNLISTED), &vm).await?;

    let by_newer = newer_nft("list ruleset")?;
    newer_nft("delete table inet firewall")?;
    for listing in [by_newer, stage.node.exec(&["nft", "list", "ruleset"])?] {
        for element in
            [format!("{second} . 8000-8099"), format!("{second} . {}", outsider.ip), PODS.v4.to_string()]
        {
            ensure!(listing.contains(&element), "{element} is not in {listing}");
        }
    }

    add_set()?;
    stage.lab.stop(&stage.agent())?;
    stage.node.exec(&["mooring-agent", "cleanup"])?;
    ensure!(!newer_nft("list tables")?.contains("mooring"));
    Ok(())
}

/// With a load balancer or a stateful ACL, OVN tracks each of a pod's flows by its pod IP. Under
/// cozy-proxy those are the public address's flows, and none of them stands in their way.
async fn open_vswitchs_conntrack_zones_are_not_the_nodes(stage: &Stage<'_>) -> Result<()> {
    const PORT: u16 = 5000;
    stage.start_agent().await?;
    let (mut vm, outsider) = (stage.pod().await?, stage.outsider()?);
    let flow = format!("--zone 7 -p tcp -s {} -d {} --sport {PORT} --dport {OPEN}", outsider.ip, vm.ip);
    stage.node.sh(&format!("conntrack --create {flow} --state ESTABLISHED --timeout 600"))?;
    let address = vm.add(stage.address(), whole().primary());
    stage.program(&vm).await?;
    ensure_eq!(outsider.call_from(PORT, Transport::Tcp, (address, OPEN)).await?.seen.peer.port(), PORT);
    ensure!(stage.node.sh("conntrack --dump --zone 7")?.contains(&format!("sport={PORT}")));
    Ok(())
}

/// A packet socket costs every packet of its protocol a clone, whatever its filter says.
async fn the_agent_taps_only_arp(stage: &Stage<'_>) -> Result<()> {
    stage.start_agent().await?;
    let _served = stage.vm([whole().primary()]).await?;
    let sockets = stage.node.exec(&["cat", "/proc/net/packet"])?;
    let protocols = sockets.lines().skip(1).filter_map(|socket| socket.split_whitespace().nth(3));
    // The socket that sends has no protocol.
    ensure_eq!(protocols.collect::<BTreeSet<_>>(), BTreeSet::from(["0000", "0806"]));
    Ok(())
}

/// Every line that describes the node's links, routes, rules, neighbours, sysctls and pins.
fn snapshot(stage: &Stage<'_>) -> Result<BTreeSet<String>> {
    let text = stage.node.sh(
        "ip -details -oneline link; ip -oneline addr; ip maddr; tc qdisc; nft --stateless list ruleset
        for family in -4 -6; do
            ip $family route show table all; ip $family rule | sed s/^/$family/
            ip $family neigh show proxy; ip $family neigh show nud permanent
        done
        find /sys/fs/bpf
        grep -rs . /proc/sys/net/ipv4 /proc/sys/net/ipv6 /proc/sys/net/netfilter | grep -v conntrack_count",
    )?;
    Ok(text.lines().map(String::from).chain([format!("programs {:?}", programs(stage.node)?)]).collect())
}

async fn cleanup_restores_the_node(stage: &Stage<'_>) -> Result<()> {
    let (mut vm, outsider) = (stage.pod().await?, stage.outsider()?);
    leaves_from(&vm, stage.node_ip(), &outsider).await?;
    let before = snapshot(stage)?;
    stage.start_agent().await?;
    let address = vm.add(stage.address(), whole().primary());
    vm.add(stage.address_in(SECOND_PUBLIC), listed());
    stage.program(&vm).await?;
    serves(&vm, address, &outsider).await?;
    // What cleanup must restore has to survive a restart too.
    stage.lab.stop(&stage.agent())?;
    stage.start_agent().await?;
    vm.entries[0].digest = "restarted".into();
    stage.program(&vm).await?;
    let open = flows(&outsider, address, &vm).await?;
    stage.lab.stop(&stage.agent())?;

    for _ in 0..2 {
        stage.node.exec(&["mooring-agent", "cleanup"])?;
    }
    eventually("the node is as it was", async || {
        let after = snapshot(stage)?;
        let (lost, left): (Vec<_>, Vec<_>) =
            (before.difference(&after).collect(), after.difference(&before).collect());
        ensure!(after == before, "lost: {lost:#?}\nleft behind: {left:#?}");
        Ok(())
    })
    .await?;
    all_dead(open).await?;
    leaves_from(&vm, stage.node_ip(), &outsider).await
}

async fn traffic_outlives_the_agent(stage: &Stage<'_>) -> Result<()> {
    stage.start_agent().await?;
    let ((vm, [address]), outsider) = (stage.vm([listed().primary()]).await?, stage.outsider()?);
    serves(&vm, address, &outsider).await?;
    let counted = stage.mapping(address)?.counters.inbound;
    stage.lab.stop(&stage.agent())?;
    stage.lab.reconcile_cni(stage.node.name())?;
    stage.forget(address)?;
    serves(&vm, address, &outsider).await?;
    blocks_both(&outsider, (address, UNLISTED), &vm).await?;

    stage.start_agent().await?;
    stage.vm([whole()]).await?;
    let [before, after] = [counted, stage.mapping(address)?.counters.inbound].map(|it| it.total().bytes);
    ensure!(after > before, "the restart took the count from {before} to {after} bytes");
    Ok(())
}
