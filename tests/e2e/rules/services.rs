//! Flows that the real kube-proxy handles are left to it.

use crate::prelude::*;

pub(super) fn cases() -> Vec<Case> {
    cases![
        a_node_port_flow_is_left_alone,
        a_load_balanced_flow_is_left_alone,
        a_cluster_ip_call_stays_inside,
        a_vm_reaches_a_local_policy_service_from_a_node_without_endpoints,
    ]
}

pub(crate) struct Service {
    pub(crate) cluster_ip: IpAddr,
    node_port: u16,
    pub(super) load_balanced: IpAddr,
}

/// An ordinary LoadBalancer Service that keeps its clients' addresses, routed to the pod's node.
pub(crate) async fn service(stage: &Stage<'_>, pod: &Workload) -> Result<Service> {
    apply_service(stage, pod, pod.service()).await
}

/// Routes the Service's address to the stage's node. It must have a port named `udp`.
pub(super) async fn apply_service(stage: &Stage<'_>, pod: &Workload, manifest: Value) -> Result<Service> {
    let load_balanced = stage.address();
    let service = stage.lab.admin.apply_with_ingress(manifest, load_balanced).await?;
    stage.ip(stage.lab.router(), &format!("route add {load_balanced} via {}", stage.node_ip()))?;
    let cluster_ip = serde_json::from_value(service["spec"]["clusterIP"].clone())?;
    for node in stage.lab.nodes() {
        eventually("kube-proxy serves the Service", async || {
            let rules = node.exec(&["nft", "list", "table", stage.nft_family(), "kube-proxy"])?;
            let endpoint = format!("{}/{}/udp/udp__", stage.namespace, pod.guest.name);
            ensure!(
                rules.contains(&format!("{load_balanced} . ")) && rules.contains(&endpoint),
                "it has no rule"
            );
            Ok(())
        })
        .await?;
    }
    let node_port = serde_json::from_value(service["spec"]["ports"][0]["nodePort"].clone())?;
    Ok(Service { cluster_ip, node_port, load_balanced })
}

async fn a_node_port_flow_is_left_alone(stage: &Stage<'_>) -> Result<()> {
    for grant in [whole(), closed()] {
        let ((vm, _), outsider) = (stage.vm([grant.primary()]).await?, stage.outsider()?);
        let node_port = (stage.node_ip(), service(stage, &vm).await?.node_port);
        for transport in Transport::ALL {
            let mut flow = outsider.call(transport, node_port).await?;
            ensure_eq!(flow.seen.peer, flow.local()?);
            flow.echo(1000).await?;
        }
    }
    Ok(())
}

async fn a_load_balanced_flow_is_left_alone(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [address]), outsider) = (stage.vm([whole().primary()]).await?, stage.outsider()?);
    reaches(&outsider, service(stage, &vm).await?.load_balanced, &vm).await?;
    serves(&vm, address, &outsider).await
}

async fn a_cluster_ip_call_stays_inside(stage: &Stage<'_>) -> Result<()> {
    let ((vm, [address]), far_side) = (stage.vm([closed().primary()]).await?, stage.on_other_node());
    let pod = far_side.pod().await?;
    let (of_vm, of_pod) = tokio::try_join!(service(stage, &vm), service(&far_side, &pod))?;
    flows(&pod, of_vm.cluster_ip, &vm).await?;
    for flow in flows(&vm, of_pod.cluster_ip, &pod).await? {
        ensure!(flow.seen.peer.ip() != address, "the pod saw the public address");
    }
    Ok(())
}

async fn a_vm_reaches_a_local_policy_service_from_a_node_without_endpoints(stage: &Stage<'_>) -> Result<()> {
    let ((vm, _), far_side) = (stage.vm([whole().primary()]).await?, stage.on_other_node());
    let pod = far_side.pod().await?;
    flows(&vm, service(&far_side, &pod).await?.load_balanced, &pod).await.map(drop)
}
