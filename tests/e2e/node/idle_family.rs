//! A family in which the cluster has no public address costs its packets nothing.

use kube::Api;
use mooring_api::nat::NATConfig;

use crate::prelude::*;

/// These change the NATConfig, so each needs a lab of its own.
pub(super) fn cases() -> Vec<Case> {
    cases![has_no_chain_or_rule_until_its_first_address]
}

async fn has_no_chain_or_rule_until_its_first_address(stage: &Stage<'_>) -> Result<()> {
    let mut spec = Api::<NATConfig>::all(stage.lab.admin.client()).get(NATConfig::NAME).await?.spec;
    spec.served_ranges.retain(|range| range.addr().is_ipv4());
    stage.lab.admin.apply(&NATConfig::new(NATConfig::NAME, spec)).await?;
    stage.start_agent().await?;
    let ((vm, [address]), outsider) = (stage.vm([whole().primary()]).await?, stage.outsider()?);
    let mut open = flows(&outsider, address, &vm).await?;
    let of_ipv6 =
        || stage.node.sh("{ nft list table ip6 mooring; ip -6 rule; } | grep -E 'hook|lookup 108' || true");
    ensure_eq!(of_ipv6()?, "");

    let six = stage.in_family(Family::IPv6);
    let ((mut vm, [address]), outsider) = (six.vm([listed().primary()]).await?, six.outsider()?);
    ensure!(!of_ipv6()?.is_empty());
    serves(&vm, address, &outsider).await?;
    blocks_both(&outsider, (address, UNLISTED), &vm).await?;

    vm.entries.clear();
    six.program(&vm).await?;
    eventually("IPv6 is left alone again", async || {
        ensure_eq!(of_ipv6()?, "");
        Ok(())
    })
    .await?;
    all_live(&mut open).await
}
