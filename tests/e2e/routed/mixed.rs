//! Routed addresses beside translated ones, and beside the pod IP.

use mooring_api::class::Delivery;

use crate::prelude::*;

pub(super) fn cases() -> Vec<Case> {
    cases![
        one_vm_holds_both_kinds,
        the_pod_ip_never_leaves_from_a_routed_address,
        a_pod_may_hold_one_without_a_bridge,
        both_kinds_call_each_other_on_one_node,
        both_kinds_call_each_other_across_nodes,
    ]
}

async fn one_vm_holds_both_kinds(stage: &Stage<'_>) -> Result<()> {
    let ((mut vm, [routed]), outsider) = (stage.vm([listed().primary()]).await?, stage.outsider()?);
    vm.delivery = Delivery::Translated;
    let translated = vm.add(stage.translated().address(), whole().primary());
    stage.program(&vm).await?;
    serves(&vm, routed, &outsider).await?;
    serves(&vm.pod, translated, &outsider).await?;
    outsider.call(Transport::Tcp, (translated, UNLISTED)).await?;
    blocks_both(&outsider, (routed, UNLISTED), &vm).await
}

async fn the_pod_ip_never_leaves_from_a_routed_address(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [address]), outsider) = (stage.vm([whole().primary()]).await?, stage.outsider()?);
    serves(&vm, address, &outsider).await?;
    leaves_from(&vm.pod, stage.node_ip(), &outsider).await
}

async fn a_pod_may_hold_one_without_a_bridge(stage: &Stage<'_>) -> Result<()> {
    let (mut pod, outsider) = (stage.pod().await?, stage.outsider()?);
    let address = pod.add(stage.address(), listed().primary());
    stage.program(&pod).await?;
    serves(&pod, address, &outsider).await
}

/// Each sees the other's public address, and gets only what the other's filter allows.
async fn call_each_other(stage: &Stage<'_>, other_side: &Stage<'_>) -> Result<()> {
    let (one, [routed]) = stage.vm([listed().primary()]).await?;
    let (other, [translated]) = other_side.translated().vm([listed().primary()]).await?;
    reaches_as(&one, translated, &other, routed).await?;
    reaches_as(&other, routed, &one, translated).await?;
    tokio::try_join!(
        blocks_both(&one, (translated, UNLISTED), &other),
        blocks_both(&other, (routed, UNLISTED), &one)
    )?;
    Ok(())
}

async fn both_kinds_call_each_other_on_one_node(stage: &Stage<'_>) -> Result<()> {
    call_each_other(stage, stage).await
}

async fn both_kinds_call_each_other_across_nodes(stage: &Stage<'_>) -> Result<()> {
    call_each_other(stage, &stage.on_other_node()).await
}
