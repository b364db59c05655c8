//! Outbound flows that leave from another address than the primary.

use crate::prelude::*;

pub(super) fn cases() -> Vec<Case> {
    cases![
        the_first_rule_that_matches_gives_the_address,
        a_neighbour_sees_and_filters_the_rules_address,
        a_flow_that_outlives_its_rule_is_still_filtered_as_that_address,
        a_rule_needs_no_primary_and_gets_round_no_suspension,
    ]
}

/// Gives the entries their rules, the first entry's first.
fn set_rules<const N: usize>(vm: &mut Workload, rules: [(usize, String); N]) {
    let mut rank = 0;
    for (entry, list) in rules {
        let entry = &mut vm.entries[entry];
        entry.egress_for = list.split(',').map(|text| text.parse().unwrap()).collect();
        entry.egress_rank = Some(rank);
        rank += entry.egress_for.len() as u8;
    }
}

/// The sources of a TCP and a UDP flow.
async fn sources(vm: &End, to: (IpAddr, u16)) -> Result<[IpAddr; 2]> {
    let (tcp, udp) = tokio::try_join!(vm.call(Transport::Tcp, to), vm.call(Transport::Udp, to))?;
    Ok([tcp, udp].map(|flow| flow.seen.peer.ip()))
}

async fn the_first_rule_that_matches_gives_the_address(stage: &Stage<'_>) -> Result<()> {
    let (mut vm, [primary, partner, mail]) = stage.vm([whole().primary(), closed(), closed()]).await?;
    let (anyone, bank) = (stage.outsider()?, stage.outsider()?);
    let mut earlier = vec![vm.call(Transport::Tcp, (anyone.ip, UNLISTED)).await?];
    set_rules(
        &mut vm,
        [(2, format!("tcp/{UNLISTED}-90,udp/{OPEN}@{}", bank.ip)), (1, format!("@{}", bank.ip))],
    );
    stage.program(&vm).await?;
    all_live(&mut earlier).await?;
    ensure_eq!(sources(&vm, (anyone.ip, OPEN)).await?, [primary, primary]);
    ensure_eq!(sources(&vm, (anyone.ip, UNLISTED)).await?, [mail, primary]);
    ensure_eq!(sources(&vm, (bank.ip, OPEN)).await?, [partner, mail]);
    ensure_eq!(sources(&vm, (bank.ip, UNLISTED)).await?, [mail, partner]);
    let esp = Packet::new(vm.ip, bank.ip, ESP, &[7; 24]);
    ensure_eq!(crosses(&vm.wire()?, &esp, &bank.wire()?).await?.source, partner);
    for entry in &vm.entries {
        ensure_eq!(stage.mapping(entry.address)?.egress_for, entry.egress_for);
    }
    ensure!(stage.mapping(mail)?.counters.outbound.total().packets > 0, "{mail} has counted nothing");

    vm.entries[2].egress_for.clear();
    stage.program(&vm).await?;
    ensure_eq!(sources(&vm, (anyone.ip, UNLISTED)).await?, [primary, primary]);
    ensure_eq!(sources(&vm, (bank.ip, UNLISTED)).await?, [partner, partner]);
    Ok(())
}

async fn a_neighbour_sees_and_filters_the_rules_address(stage: &Stage<'_>) -> Result<()> {
    let (mut vm, [_, mail]) = stage.vm([whole().primary(), closed()]).await?;
    set_rules(&mut vm, [(1, format!("tcp/{UNLISTED},udp/{UNLISTED}"))]);
    stage.program(&vm).await?;
    for there in [stage.clone(), stage.on_other_node()] {
        let (neighbour, [address]) = there.vm([whole().only_from(mail).primary()]).await?;
        ensure_eq!(sources(&vm, (address, UNLISTED)).await?, [mail, mail]);
        blocks_both(&vm, (address, OPEN), &neighbour).await?;
    }
    let pod = stage.pod().await?;
    ensure_eq!(sources(&vm, (pod.ip, UNLISTED)).await?, [vm.ip, vm.ip]);
    Ok(())
}

async fn a_flow_that_outlives_its_rule_is_still_filtered_as_that_address(stage: &Stage<'_>) -> Result<()> {
    let (mut vm, [_, mail]) = stage.vm([whole().primary(), closed()]).await?;
    set_rules(&mut vm, [(1, format!("tcp/{OPEN}"))]);
    stage.program(&vm).await?;
    let (mut neighbour, [address]) = stage.vm([whole().only_from(mail).primary()]).await?;
    let mut open = vec![vm.call(Transport::Tcp, (address, OPEN)).await?];
    vm.entries[1].egress_for.clear();
    stage.program(&vm).await?;
    neighbour.entries[0].filter = listed().only_from(mail).filter;
    stage.program(&neighbour).await?;
    all_live(&mut open).await
}

async fn a_rule_needs_no_primary_and_gets_round_no_suspension(stage: &Stage<'_>) -> Result<()> {
    let ((mut vm, [_, mail]), outsider) = (stage.vm([whole(), closed()]).await?, stage.outsider()?);
    set_rules(&mut vm, [(1, format!("tcp/{UNLISTED},udp/{UNLISTED}"))]);
    stage.program(&vm).await?;
    ensure_eq!(sources(&vm, (outsider.ip, UNLISTED)).await?, [mail, mail]);
    leaves_from(&vm, stage.node_ip(), &outsider).await?;

    (vm.entries[0].egress, vm.entries[0].suspended) = (true, true);
    stage.program(&vm).await?;
    blocks_both(&vm, (outsider.ip, UNLISTED), &outsider).await
}
