//! A routed address is its holder's alone, and opens no way into the cluster.

use lab::network::addresses::{JOIN, PRIVATE, in_subnet};

use crate::{prelude::*, rules::services::service};

pub(super) fn cases() -> Vec<Case> {
    cases![
        a_guest_sends_from_no_address_but_its_own,
        a_pod_sends_from_no_routed_address,
        a_node_without_routed_addresses_guards_them_too,
        a_former_holder_is_cut_off,
        a_routed_source_reaches_no_pod,
        a_routed_source_reaches_no_service,
        a_routed_source_reaches_no_node,
    ]
}

pub(super) fn cases_on_own_node() -> Vec<Case> {
    cases![a_routed_source_reaches_no_other_network_of_the_node]
}

/// What `sender` writes under its own address reaches `target`, and what it writes under the others does not.
pub(super) async fn cannot_pose_as(sender: &End, others: &[IpAddr], target: &End) -> Result<()> {
    let (near, far) = (sender.wire()?, target.wire()?);
    let from = |&source: &IpAddr| Packet::udp((source, 5000), (target.ip, 5000), b"who is it?");
    let _listener = target.host.udp((target.ip, 5000).into())?;
    crosses(&near, &from(&sender.ip), &far).await?;
    let forged: Vec<_> = others.iter().map(from).collect();
    none_crosses(&near, &forged, &far).await
}

/// Tries the addresses of a VM on its node, of one on another node and of nobody, on an outsider and on a VM.
async fn poses_as_nobody(stage: &Stage<'_>, sender: &End) -> Result<()> {
    let (_near, [near]) = stage.vm([whole()]).await?;
    let (_far, [far]) = stage.on_other_node().vm([whole()]).await?;
    let (target, _) = stage.vm([whole().primary()]).await?;
    let others = [near, far, stage.address()];
    cannot_pose_as(sender, &others, &*stage.outsider()?).await?;
    cannot_pose_as(sender, &others, &target).await
}

async fn a_guest_sends_from_no_address_but_its_own(stage: &Stage<'_>) -> Result<()> {
    poses_as_nobody(stage, &stage.vm([whole().primary()]).await?.0).await
}

async fn a_pod_sends_from_no_routed_address(stage: &Stage<'_>) -> Result<()> {
    poses_as_nobody(stage, &*stage.pod().await?).await
}

/// `node-3` is this case's alone.
async fn a_node_without_routed_addresses_guards_them_too(stage: &Stage<'_>) -> Result<()> {
    let ((_vm, [held]), bare) = (stage.vm([whole()]).await?, stage.on(stage.lab.node("node-3")?));
    let pod = bare.pod().await?;
    // Its agent has read the ranges once it has answered a NATMap.
    bare.program(&pod).await?;
    cannot_pose_as(&pod, &[held, stage.address()], &*stage.outsider()?).await
}

async fn a_former_holder_is_cut_off(stage: &Stage<'_>) -> Result<()> {
    let ((mut vm, [address, kept]), outsider) =
        (stage.vm([whole().primary(), whole()]).await?, stage.outsider()?);
    let mut open = flows(&outsider, address, &vm).await?;
    open.extend(flows(&vm, outsider.ip, &outsider).await?);
    vm.entries.remove(0);
    stage.program(&vm).await?;
    all_dead(open).await?;
    cannot_pose_as(&vm.behind(kept), &[address], &*stage.outsider()?).await
}

/// No call from a routed address arrives at `target`, and the node says why.
async fn is_denied(stage: &Stage<'_>, vm: &End, to: IpAddr, target: &End) -> Result<()> {
    let denied = || anyhow::Ok(stage.mapping(vm.ip)?.counters.drops.get("DestinationDenied").copied());
    let before = denied()?;
    blocks_both(vm, (to, OPEN), target).await?;
    ensure!(denied()? > before, "calls to {to} were not counted as denied");
    Ok(())
}

async fn a_routed_source_reaches_no_pod(stage: &Stage<'_>) -> Result<()> {
    let (vm, _) = stage.vm([whole().primary()]).await?;
    for side in [stage.clone(), stage.on_other_node()] {
        let pod = side.pod().await?;
        reaches(&vm.pod, pod.ip, &pod).await?;
        is_denied(stage, &vm, pod.ip, &pod).await?;
    }
    Ok(())
}

async fn a_routed_source_reaches_no_service(stage: &Stage<'_>) -> Result<()> {
    let ((vm, _), pod) = (stage.vm([whole().primary()]).await?, stage.pod().await?);
    let cluster_ip = service(&stage.translated(), &pod).await?.cluster_ip;
    flows(&vm.pod, cluster_ip, &pod).await?;
    is_denied(stage, &vm, cluster_ip, &pod).await
}

async fn a_routed_source_reaches_no_node(stage: &Stage<'_>) -> Result<()> {
    let (vm, _) = stage.vm([whole().primary()]).await?;
    for side in [stage.clone(), stage.on_other_node()] {
        let on_join = JOIN.host(10 + u32::from(side.node.number)).of(stage.family);
        for address in [side.node_ip(), on_join] {
            vm.pod.ping(address, 0).await?;
            is_denied(stage, &vm, address, &side.node.at(address)).await?;
        }
    }
    Ok(())
}

/// `router` plays a host of that network, so a packet that took the uplink would arrive too.
async fn a_routed_source_reaches_no_other_network_of_the_node(stage: &Stage<'_>) -> Result<()> {
    let (lab, subnet) = (stage.lab, PRIVATE.of(stage.family));
    let [own, other] =
        [0, 100].map(|base| PRIVATE.host(base + u32::from(stage.node.number)).of(stage.family));
    lab.plug_second_uplink(stage.node.name())?;
    stage.node.add_address("eth1", in_subnet(own, subnet))?;
    lab.router().add_address("second", in_subnet(other, subnet))?;
    stage.start_agent().await?;
    let ((vm, _), storage) = (stage.vm([whole().primary()]).await?, Peer::new(lab.router().at(other))?);
    flows(&stage.node.unbound(stage.family), other, &storage).await?;
    is_denied(stage, &vm, other, &storage).await?;
    is_denied(stage, &vm, own, &stage.node.at(own)).await
}
