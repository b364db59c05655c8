//! `bundle`: one archive for a bug report. It reads no Secret, and [`redact`] sees all that goes in.

mod archive;
mod redact;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use archive::Archive;
use futures::{StreamExt, stream};
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, Node, Pod, Service};
use kube::{
    Api, ResourceExt,
    api::{ListParams, LogParams},
};
use mooring_api::{
    address::IPAddress,
    allowance::IPAddressAllowance,
    attachment::EndpointAttachment,
    claim::IPAddressClaim,
    class::IPAddressClass,
    keys::FIELD_MANAGER,
    nat::{NATConfig, NATMap, NATNode},
};
use redact::Redactor;
use serde_json::{Value, json};

use super::{agents::Agents, count, doctor, explain::shown_by, node};
use crate::{
    cluster::{self, Cluster, Kind, plain},
    holding::{self, if_installed},
    output::{self, Output},
};

const OUR_PODS: &str = "app.kubernetes.io/name=mooring";
const AT_ONCE: usize = 16;
const MAX_LOG_BYTES: i64 = 16 << 20;

#[derive(clap::Args)]
pub(crate) struct Bundle {
    /// The archive to make [default: mooring-bundle-TIME.tar.gz]
    file: Option<PathBuf>,
    /// Take the kernel's map and the agent's log only from this node; may be repeated
    #[arg(long, value_parser = cluster::name)]
    node: Vec<String>,
    /// The most lines of each log
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(1..), value_name = "N")]
    tail: u32,
}

impl Bundle {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        ensure!(cluster.chosen_namespace.is_none(), "a bundle covers every namespace; leave out --namespace");
        let nodes: Vec<NATNode> = if_installed(cluster.list().await)?;
        let (nodes, others) = self.choose(nodes)?;
        let mut pods: Vec<Pod> = cluster.list_where(ListParams::default().labels(OUR_PODS)).await?;
        // A tenant can give its pods our label. Before any agent has reported, nothing tells them from ours.
        let agents = nodes.iter().chain(&others).filter_map(|node| node.status.as_ref()?.pod.as_ref());
        let homes = agents.map(|pod| &pod.namespace).unique().collect_vec();
        pods.retain(|pod| {
            homes.is_empty() || pod.metadata.namespace.as_ref().is_some_and(|it| homes.contains(&it))
        });

        let now = Timestamp::now();
        let usual = || format!("mooring-bundle-{}.tar.gz", now.strftime("%Y%m%dT%H%M%SZ")).into();
        let file = self.file.clone().unwrap_or_else(usual);
        let mut archive = Archive::create(&file, Redactor::new(&pods), now)?;
        let server = cluster.client.apiserver_version().await.map_err(plain);
        let versions =
            |server| json!({ "plugin": env!("CARGO_PKG_VERSION"), "kubernetes": server, "takenAt": now });
        archive.add_json("versions.json", server.map(versions))?;
        archive.add_json("doctor.json", doctor::check(cluster).await)?;
        add_objects(&mut archive, cluster).await?;
        archive.add_json("objects/pods.json", Ok(&pods))?;
        add_kernels(&mut archive, cluster, &nodes).await?;
        let is_left_out = |pod: &&Pod| {
            let mut agents = others.iter().filter_map(|node| node.status.as_ref()?.pod.as_ref());
            agents.any(|it| (it.namespace.clone(), it.name.clone()) == holding::key(&pod.metadata))
        };
        self.add_logs(&mut archive, cluster, pods.iter().filter(|pod| !is_left_out(pod))).await?;

        let missing = archive.finish().with_context(|| format!("cannot write {}", file.display()))?;
        output.show(&json!({ "file": file.to_string_lossy(), "missing": missing }), || {
            output::line(&format!("Wrote {}.", file.display()))?;
            if !missing.is_empty() {
                output::note(&format!(
                    "It lacks {}; its missing.json says why.",
                    count(missing.len(), "file")
                ));
            }
            output::note("It names tenants, their workloads and their addresses, so share it with care.");
            Ok(())
        })
    }

    /// The nodes that are asked for, and the others.
    fn choose(&self, nodes: Vec<NATNode>) -> Result<(Vec<NATNode>, Vec<NATNode>)> {
        for name in &self.node {
            node::named(nodes.clone(), name)?;
        }
        Ok(nodes.into_iter().partition(|node| self.node.is_empty() || self.node.contains(&node.name_any())))
    }

    async fn add_logs(
        &self,
        archive: &mut Archive,
        cluster: &Cluster,
        pods: impl Iterator<Item = &Pod>,
    ) -> Result<()> {
        let runs = pods.flat_map(|pod| {
            let mut containers = pod.status.iter().flat_map(|status| &status.container_statuses).flatten();
            let has_restarted = containers.any(|container| container.restart_count > 0);
            [(pod, false)].into_iter().chain(has_restarted.then_some((pod, true)))
        });
        let read = async |(pod, previous): (&Pod, bool)| {
            let (namespace, name) = holding::key(&pod.metadata);
            let parameters = LogParams {
                container: pod.spec.as_ref().and_then(|spec| Some(spec.containers.first()?.name.clone())),
                previous,
                tail_lines: Some(self.tail.into()),
                limit_bytes: Some(MAX_LOG_BYTES),
                ..LogParams::default()
            };
            let log =
                Api::<Pod>::namespaced(cluster.client.clone(), &namespace).logs(&name, &parameters).await;
            (format!("logs/{namespace}/{name}{}.log", if previous { ".previous" } else { "" }), log)
        };
        let mut logs = stream::iter(runs).map(read).buffered(AT_ONCE);
        while let Some((name, log)) = logs.next().await {
            archive.add_log(&name, log.map_err(plain))?;
        }
        Ok(())
    }
}

async fn add_objects(archive: &mut Archive, cluster: &Cluster) -> Result<()> {
    add_kind::<IPAddressClass>(archive, cluster).await?;
    add_kind::<IPAddress>(archive, cluster).await?;
    add_kind::<IPAddressClaim>(archive, cluster).await?;
    add_kind::<IPAddressAllowance>(archive, cluster).await?;
    add_kind::<EndpointAttachment>(archive, cluster).await?;
    add_kind::<NATMap>(archive, cluster).await?;
    add_kind::<NATNode>(archive, cluster).await?;
    add_kind::<NATConfig>(archive, cluster).await?;
    add_kind::<Node>(archive, cluster).await?;

    let is_public = |it: &Service| {
        holding::is_load_balancer(it) || holding::claim_name(it).is_some() || shown_by(it).next().is_some()
    };
    let services = cluster.list::<Service>().await;
    archive.add_json(
        "objects/services.json",
        services.map(|all| all.into_iter().filter(is_public).collect_vec()),
    )?;
    let events = cluster.list_by::<Event>("source", FIELD_MANAGER).await;
    archive.add_json("objects/events.json", events)
}

/// As they are stored, since an object that the plugin cannot read may be the bug.
async fn add_kind<K: Kind>(archive: &mut Archive, cluster: &Cluster) -> Result<()> {
    archive.add_json(&format!("objects/{}.json", K::plural(&())), cluster.list_untyped::<K>().await)
}

async fn add_kernels(archive: &mut Archive, cluster: &Cluster, nodes: &[NATNode]) -> Result<()> {
    let agents = Agents::new(cluster);
    let read = async |node: &NATNode| (node.name_any(), agents.get::<Value>(node, "/map").await);
    let mut maps = stream::iter(nodes).map(read).buffered(AT_ONCE);
    while let Some((name, reply)) = maps.next().await {
        let map = reply.and_then(|reply| reply.map_err(|failure| anyhow!(failure.message)));
        archive.add_json(&format!("kernels/{name}.json"), map)?;
    }
    Ok(())
}
