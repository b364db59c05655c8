//! The pod networks have the habits that the other cases are meant to meet, and none lets a pod pose as a backend.

use lab::{Cni, network::addresses::JOIN};

use crate::prelude::*;

pub(super) fn cases(cni: Cni) -> Vec<Case> {
    match cni {
        Cni::Gateway => cases![foreign_routes_are_removed, kube_ovns_rules_come_back],
        Cni::Ovn => cases![
            foreign_routes_are_removed,
            a_forged_source_never_leaves_the_pod,
            a_vm_cannot_send_as_another
        ],
        Cni::Cilium => cases![a_forged_source_never_leaves_the_pod],
        Cni::Calico => cases![foreign_routes_are_removed, a_forged_source_never_leaves_the_pod],
        Cni::Veth | Cni::Bridge => cases![a_vm_cannot_send_as_another],
    }
}

/// Only those of the main table, and the pod's own stay.
async fn foreign_routes_are_removed(stage: &Stage<'_>) -> Result<()> {
    let pod = stage.pod().await?;
    let address = stage.address();
    let way = match stage.cni {
        Cni::Calico => format!("via {} dev {} onlink", pod.ip, pod.guest.port.name),
        _ => format!("via {} dev ovn0", JOIN.host(1).of(stage.family)),
    };
    for table in ["main", "77"] {
        stage.ip(stage.node, &format!("route add {address} {way} table {table}"))?;
    }
    eventually("only the other table has the route", async || {
        let left = stage.ip(stage.node, &format!("route show table all {address}"))?;
        ensure!(left.lines().count() == 1 && left.contains("table 77"), "the routes are: {left}");
        Ok(())
    })
    .await?;
    flows(&stage.node.unbound(stage.family), pod.ip, &pod).await.map(drop)
}

/// It takes away only rules that no other case needs.
async fn kube_ovns_rules_come_back(stage: &Stage<'_>) -> Result<()> {
    let iptables = if stage.family == Family::IPv4 { "iptables-nft" } else { "ip6tables-nft" };
    let rules =
        || stage.node.sh(&format!("for table in filter mangle nat; do {iptables} -t $table -S; done"));
    let before = rules()?;
    stage.node.sh(&format!("{iptables} -D OUTPUT 1; {iptables} -t mangle -F OVN-POSTROUTING"))?;
    eventually("the rules are as they were", async || {
        ensure_eq!(rules()?, before);
        Ok(())
    })
    .await
}

async fn a_forged_source_never_leaves_the_pod(stage: &Stage<'_>) -> Result<()> {
    let forger = stage.pod().await?;
    let victim = stage.pod().await?;
    let outsider = stage.outsider()?;
    let inside = forger.wire()?;
    let outside = outsider.wire()?;
    let from = |source| Packet::udp((source, 5000), (outsider.ip, 5000), b"x");
    crosses(&inside, &from(forger.ip), &outside).await?;
    none_crosses(&inside, &[from(victim.ip)], &outside).await
}

/// On OVN that is port security's doing. On a bridge or on veths, it is ours.
async fn a_vm_cannot_send_as_another(stage: &Stage<'_>) -> Result<()> {
    let ((victim, [address]), outsider) = (stage.vm([whole().primary()]).await?, stage.outsider()?);
    let open = victim.call(Transport::Udp, (outsider.ip, OPEN)).await?;
    let before = stage.mapping(address)?.counters.outbound;
    let forged =
        [open.local()?, (victim.ip, 5000).into()].map(|from| Packet::udp(from, (outsider.ip, OPEN), b"x"));
    for forger in [stage.vm([whole().primary()]).await?.0, stage.pod().await?] {
        if stage.cni == Cni::Veth {
            // The laxer of this and the node's setting counts.
            stage.node.sysctl(&format!("ipv4/conf/{}/rp_filter", forger.guest.port.name), "2")?;
        }
        let (inside, outside) = (forger.wire()?, outsider.wire()?);
        forged.iter().try_for_each(|packet| inside.send(packet))?;
        outside.receives_none(|packet| packet.source == address).await?;
    }
    ensure_eq!(stage.mapping(address)?.counters.outbound, before);
    serves(&victim, address, &outsider).await
}
