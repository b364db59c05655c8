//! What the metrics show of a load-balanced address, whose packets the real kube-proxy forwards.

use kube::Api;
use lab::{NAMESPACE, cluster::objects::Edit, fakes::placement};
use mooring_api::{
    inspect::Traffic,
    nat::NATNode,
    port::{AUDIENCE, INSPECTOR},
};
use nix::sys::socket::{setsockopt, sockopt::UdpGsoSegment};
use tokio::time::timeout;

use super::services::apply_service;
use crate::prelude::*;

const DATAGRAMS: u16 = 5000;

/// They need offloads, and a pod network that routes its pods by their range.
pub(super) fn cases() -> Vec<Case> {
    cases![
        bursts_for_a_pod_of_the_node_count_as_segments,
        masqueraded_bursts_for_another_node_count_as_segments
    ]
}

async fn bursts_for_a_pod_of_the_node_count_as_segments(stage: &Stage<'_>) -> Result<()> {
    counts_what_arrives(stage, &stage.pod().await?, "Local").await
}

async fn masqueraded_bursts_for_another_node_count_as_segments(stage: &Stage<'_>) -> Result<()> {
    counts_what_arrives(stage, &stage.on_other_node().pod().await?, "Cluster").await
}

/// Both ends send bursts. The last link each way has no offloads, so its end sees what a wire would carry.
async fn counts_what_arrives(stage: &Stage<'_>, pod: &Workload, traffic_policy: &str) -> Result<()> {
    let ports = json!([{"name": "tcp", "port": OPEN}, {"name": "udp", "port": DATAGRAMS, "protocol": "UDP"}]);
    let manifest = pod.service().with("spec.ports", ports).with("spec.externalTrafficPolicy", traffic_policy);
    let address = apply_service(stage, pod, manifest).await?.load_balanced;
    attract(stage, pod, address).await?;
    // The fast path then shares the hooks.
    let _neighbour = stage.vm([whole().primary()]).await?;

    let outsider = stage.outsider()?;
    let to_service = format!("meta l4proto {{ tcp, udp }} th dport {{ {OPEN}, {DATAGRAMS} }}");
    let inbound = pod.host.tally("eth0", &to_service)?;
    let outbound = outsider.host.tally("eth0", &format!("{} saddr {address}", stage.nft_family()))?;
    let mut connection = outsider.call(Transport::Tcp, (address, OPEN)).await?;
    connection.echo(300_000).await?;

    let server = pod.host.udp((pod.ip, DATAGRAMS).into())?;
    let client = outsider.host.udp((outsider.ip, DATAGRAMS).into())?;
    [&server, &client].into_iter().try_for_each(|socket| setsockopt(socket, UdpGsoSegment, &1000))?;
    // The Service does not have the first port, so that burst must not be billed.
    for port in [UNLISTED, DATAGRAMS] {
        client.send_to(&[0; 9500], (address, port)).await?;
    }
    let (_, seen) = timeout(lab::PATIENCE, server.recv_from(&mut [0; 1000])).await??;
    ensure_eq!(seen.ip() == outsider.ip, traffic_policy == "Local");
    server.send_to(&[0; 9500], seen).await?;

    eventually("the metrics equal what arrived", async || {
        ensure_eq!(billed(stage, address).await?, [inbound.traffic()?, outbound.traffic()?]);
        Ok(())
    })
    .await?;
    ensure!(
        inbound.count()?.min(outbound.count()?) > 300_000 / 1500,
        "the bursts were not cut into segments"
    );
    outbound.remove()
}

/// Gives the stage's node a NATMap without backends, as placement does for the node that announces.
async fn attract(stage: &Stage<'_>, pod: &Workload, address: IpAddr) -> Result<()> {
    let mut map = placement::natmap(&pod.guest, &[placement::secondary(address)]);
    map.spec.node_name = stage.node.name().into();
    map.spec.backends.clear();
    stage.lab.admin.apply(&map).await?;
    eventually("the node attracts the address", async || {
        let failures = stage.lab.failures(&map).await?;
        ensure!(failures.is_empty(), "{failures:?}");
        Ok(())
    })
    .await
}

/// An address's traffic with outside peers, in and out.
async fn billed(stage: &Stage<'_>, address: IpAddr) -> Result<[Traffic; 2]> {
    let token = stage.lab.admin.token(NAMESPACE, INSPECTOR, json!({"audiences": [AUDIENCE]})).await?;
    let status = Api::<NATNode>::all(stage.lab.admin.client()).get(stage.node.name()).await?.status;
    let endpoint = status.and_then(|status| status.endpoint).context("the NATNode names no port")?;
    let (bearer, url) = (format!("Authorization: Bearer {token}"), format!("https://{endpoint}/metrics"));
    let metrics =
        stage.lab.host("admin")?.exec(&["curl", "-sSfk", "--max-time", "20", "-H", &bearer, &url])?;
    let total = |unit: &str, direction: &str| -> Result<u64> {
        let start = format!("mooring_address_{unit}_total{{address=\"{address}\",direction=\"{direction}\"");
        let line =
            metrics.lines().find(|line| line.starts_with(&start) && line.contains("scope=\"external\""));
        let (_, value) =
            line.and_then(|line| line.rsplit_once(' ')).with_context(|| format!("no {start}"))?;
        Ok(value.parse()?)
    };
    let traffic = |direction| {
        anyhow::Ok(Traffic { packets: total("packets", direction)?, bytes: total("bytes", direction)? })
    };
    Ok([traffic("in")?, traffic("out")?])
}
