//! Everything inside the cluster can call a public address, under its filter.

use crate::prelude::*;

pub(super) fn cases() -> Vec<Case> {
    cases![
        the_workload_itself,
        a_vm_on_the_same_node,
        a_vm_on_another_node,
        a_pod_on_the_same_node,
        a_pod_on_another_node,
        a_process_on_the_same_node,
        a_process_on_another_node,
        a_pod_is_filtered_before_it_is_disguised,
        a_vm_is_filtered_on_its_primary,
        only_the_holders_node_translates,
        the_rest_of_an_unknown_call_arrives_and_of_an_answer_does_not,
        an_outsider_cannot_pose_as_a_public_address,
    ]
}

/// `client` gets what each address's filter allows and no more, and is shown as `own`, or
/// without that as the address that it called, if that is translated.
async fn calls_under_the_filter(
    client: &End,
    own: Option<IpAddr>,
    vm: &Workload,
    addresses: [IpAddr; 2],
) -> Result<()> {
    for address in addresses {
        match own.or(vm.delivery.is_translated().then_some(address)) {
            Some(shown) => reaches_as(client, address, vm, shown).await?,
            None => drop(flows(client, address, vm).await?),
        }
    }
    let [open, filtered] = addresses;
    client.ping(open, 0).await?;
    let target = vm.behind(filtered);
    tokio::try_join!(blocks_both(client, (filtered, UNLISTED), &target), client.unechoed(filtered)).map(drop)
}

async fn is_served(stage: &Stage<'_>, client: &End, own: Option<IpAddr>) -> Result<()> {
    let (vm, addresses) = stage.vm([whole().primary(), listed()]).await?;
    calls_under_the_filter(client, own, &vm, addresses).await
}

async fn the_workload_itself(stage: &Stage<'_>) -> Result<()> {
    let (vm, addresses) = stage.vm([whole().primary(), listed()]).await?;
    calls_under_the_filter(&vm, Some(addresses[0]), &vm, addresses).await
}

async fn a_vm_on_the_same_node(stage: &Stage<'_>) -> Result<()> {
    let (client, [own]) = stage.vm([closed().primary()]).await?;
    is_served(stage, &client, Some(own)).await
}

async fn a_vm_on_another_node(stage: &Stage<'_>) -> Result<()> {
    let (client, [own]) = stage.on_other_node().vm([closed().primary()]).await?;
    is_served(stage, &client, Some(own)).await
}

async fn a_pod_on_the_same_node(stage: &Stage<'_>) -> Result<()> {
    is_served(stage, &*stage.pod().await?, None).await
}

async fn a_pod_on_another_node(stage: &Stage<'_>) -> Result<()> {
    is_served(stage, &*stage.on_other_node().pod().await?, None).await
}

async fn a_process_on_the_same_node(stage: &Stage<'_>) -> Result<()> {
    is_served(stage, &stage.node.unbound(stage.family), None).await
}

async fn a_process_on_another_node(stage: &Stage<'_>) -> Result<()> {
    is_served(stage, &stage.on_other_node().node.unbound(stage.family), None).await
}

async fn a_pod_is_filtered_before_it_is_disguised(stage: &Stage<'_>) -> Result<()> {
    let far_side = stage.on_other_node();
    let (friend, blocked, far) = (stage.pod().await?, stage.pod().await?, far_side.pod().await?);
    // The far pod has been masqueraded by the time that it arrives. The address itself is
    // allowed so that a filter which saw only the disguise would let the blocked pod in.
    let (mut vm, address) = (stage.pod().await?, stage.address());
    vm.add(address, whole().primary().only_from(friend.ip).only_from(far_side.node_ip()).only_from(address));
    stage.program(&vm).await?;
    reaches_as(&friend, address, &vm, address).await?;
    reaches_as(&far, address, &vm, address).await?;
    let process = stage.node.unbound(stage.family);
    tokio::try_join!(
        blocks_both(&blocked, (address, OPEN), &vm),
        blocks_both(&process, (address, OPEN), &vm)
    )?;
    Ok(())
}

async fn a_vm_is_filtered_on_its_primary(stage: &Stage<'_>) -> Result<()> {
    for side in [stage.clone(), stage.on_other_node()] {
        let (client, [own]) = side.vm([closed().primary()]).await?;
        let (vm, [by_primary, by_pod_ip]) =
            stage.vm([whole().only_from(own), whole().only_from(client.ip)]).await?;
        reaches_as(&client, by_primary, &vm, own).await?;
        blocks_both(&client, (by_pod_ip, OPEN), &vm).await?;
    }
    Ok(())
}

async fn only_the_holders_node_translates(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [address]), far_side) = (stage.vm([whole().primary()]).await?, stage.on_other_node());
    let (pod, in_transit) = (far_side.pod().await?, stage.lab.router().at(address).wire()?);
    flows(&pod, address, &vm).await?;
    ensure_eq!(in_transit.receive(|packet| packet.protocol == TCP).await?.source, far_side.node_ip());
    ensure!(
        far_side.node.map()?.addresses.iter().all(|it| it.address != address),
        "both nodes hold {address}"
    );
    Ok(())
}

/// The workload resets what arrives, which a caller needs and a migrating VM must be spared.
async fn the_rest_of_an_unknown_call_arrives_and_of_an_answer_does_not(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [address]), pod) = (stage.vm([whole().primary()]).await?, stage.pod().await?);
    let (near, far) = (pod.wire()?, vm.wire()?);
    let rest = |(from, to)| Packet::tcp((pod.ip, from), (address, to), ACK);
    for call in [(1024, 443), (50_000, 5432)] {
        crosses(&near, &rest(call), &far).await?;
    }
    none_crosses(&near, &[(443, 2000), (5432, 50_000)].map(rest), &far).await
}

async fn an_outsider_cannot_pose_as_a_public_address(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [address]), (_neighbour, [other])) =
        (stage.vm([whole().primary()]).await?, stage.vm([whole()]).await?);
    let outsider = stage.outsider()?;
    let (outside, inside) = (outsider.wire()?, vm.wire()?);
    let from = |source| Packet::udp((source, 5000), (address, OPEN), b"x");
    crosses(&outside, &from(outsider.ip), &inside).await?;
    none_crosses(&outside, &[from(address), from(other)], &inside).await
}
