//! The manual's switch from cozy-proxy, and its way back.

use lab::{
    Part, cozy_proxy, manual,
    objects::{self, Edit},
};
use mooring_api::keys::annotation;
use tokio::{sync::watch, task::JoinSet};

use crate::prelude::*;

const VMS: usize = 20;
const PAGE: &str = "docs/migration.md";

pub(super) fn cases() -> Vec<Case> {
    cases![there_and_back_changes_no_service_and_resets_nothing]
}

async fn there_and_back_changes_no_service_and_resets_nothing(stage: &Stage<'_>) -> Result<()> {
    let (lab, outsider) = (stage.lab, stage.outsider()?);
    let (mut vms, mut pairs, mut services) = (Vec::new(), Vec::new(), Vec::new());
    for (number, node) in (0..VMS).zip(lab.nodes().iter().cycle()) {
        let (vm, address) = (stage.on(node).pod().await?, stage.address());
        services.push(load_balancer(stage, &vm, number, address).await?);
        // As MetalLB would attract it.
        lab.router().ip(&format!("route replace {address} via {}", node.addresses().v4))?;
        pairs.push((address, vm.ip));
        vms.push((vm, address));
    }
    let ruleset = cozy_proxy::ruleset(Family::IPv4, &pairs);
    lab.admin.apply(daemon_set(stage)).await?;
    for node in lab.nodes() {
        node.nft(&ruleset)?;
        lab.start(&Part::agent(node.name())).await?;
    }
    let mut connections = Vec::new();
    for (vm, address) in &vms {
        connections.push(outsider.call(Transport::Tcp, (*address, OPEN)).await?);
        connections.push(vm.call(Transport::Tcp, (outsider.ip, OPEN)).await?);
    }
    // Half stay idle throughout, so that only the adopted state can carry them.
    let mut idle = connections.split_off(VMS);
    let ((sent, mut progress), mut traffic) = (watch::channel(0), JoinSet::new());
    traffic.spawn(keep_busy(connections, sent));

    let follow = |heading, node: &str| {
        let prelude = format!("COZY={} NODE={node}", stage.namespace);
        manual::section(PAGE, heading)?.iter().try_for_each(|block| block.run(&lab.host("admin")?, &prelude))
    };
    let all_work = async |idle: &mut [_], progress: &mut _| {
        all_live(idle).await?;
        for (vm, address) in &vms {
            serves(vm, *address, &outsider).await?;
        }
        advance(progress, 2 * VMS as u64).await
    };
    let there_and_back = async {
        holds(stage, 0, "NodeError").await?;
        follow("Check", "")?;
        follow("Prepare cozy-proxy", "")?;
        lab.nodes().iter().try_for_each(|node| follow("Take over a node", node.name()))?;
        holds(stage, VMS, "Programmed").await?;
        for node in lab.nodes() {
            ensure!(!node.exec(&["nft", "list", "tables"])?.contains("cozy_proxy"));
        }
        all_work(&mut idle, &mut progress).await?;

        for node in lab.nodes() {
            follow("Go back", node.name())?;
        }
        // cozy-proxy takes a while to start, and until then Mooring serves.
        all_work(&mut idle, &mut progress).await?;
        lab.nodes().iter().try_for_each(|node| node.nft(&ruleset).map(drop))?;
        holds(stage, 0, "NodeError").await?;
        all_work(&mut idle, &mut progress).await
    };
    tokio::select! {
        biased;
        Some(broken) = traffic.join_next() => return broken?,
        outcome = there_and_back => outcome?,
    }
    for before in services {
        let after = lab.admin.get(&before).await?;
        for part in
            ["/metadata/uid", "/metadata/labels", "/metadata/annotations", "/spec", "/status/loadBalancer"]
        {
            ensure_eq!(after.pointer(part), before.pointer(part));
        }
    }
    Ok(())
}

/// Waits until the nodes' kernels hold this many addresses in all, and every NATMap gives this reason.
async fn holds(stage: &Stage<'_>, addresses: usize, reason: &str) -> Result<()> {
    eventually(&format!("every NATMap says {reason}"), async || {
        let reasons = "jsonpath={.items[*].status.conditions[0].reason}";
        let reasons = stage.lab.host("admin")?.exec(&["kubectl", "get", "natmaps", "-o", reasons])?;
        ensure_eq!(reasons.split_whitespace().collect::<Vec<_>>(), [reason; VMS]);
        let held = stage.lab.nodes().iter().map(|node| Ok(node.map()?.addresses.len()));
        ensure_eq!(held.sum::<Result<usize>>()?, addresses);
        Ok(())
    })
    .await
}

/// A Service as the VM chart writes it, showing an address as MetalLB would. Two in three filter.
async fn load_balancer(stage: &Stage<'_>, vm: &Workload, number: usize, address: IpAddr) -> Result<Value> {
    let service = objects::delegated(vm.service())
        .annotated(annotation::WHOLE_IP, &number.is_multiple_of(3).to_string());
    stage.lab.admin.apply_with_ingress(service, address).await
}

/// For the manual's commands to patch. Nothing runs it.
fn daemon_set(stage: &Stage<'_>) -> Value {
    let labels = json!({"app": "cozy-proxy"});
    let template =
        json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "proxy", "image": "none"}]}});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    objects::object("apps/v1", "DaemonSet", &stage.id("cozy-proxy"), spec)
}
