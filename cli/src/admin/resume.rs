//! `resume`, which with `--cluster` accepts the state that etcd was restored to.

use anyhow::{Result, bail};
use kube::ResourceExt;
use mooring_api::nat::{NATConfig, NATNode, RestorePhase};
use serde::Serialize;
use serde_json::json;

use super::{count, suspension::Subject};
use crate::{
    change::{self, Action, Step, Writing},
    cluster::Cluster,
    output::{self, Output},
    progress::{self, Obstacle},
};

#[derive(clap::Args)]
pub(crate) struct Resume {
    #[command(flatten)]
    subject: Subject,
    /// After a restore of etcd, give up the addresses that nodes still serve from before it, and wait for no silent node
    #[arg(long, group = "subject")]
    cluster: bool,
    #[command(flatten)]
    writing: Writing,
}

#[derive(Serialize)]
struct Stranded {
    address: std::net::IpAddr,
    namespace: String,
    node: String,
}

impl Resume {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        if !self.cluster {
            return self.subject.set(None, cluster, &self.writing, output).await;
        }
        let config = cluster.list::<NATConfig>().await?.pop();
        let Some((restore, config)) = config.and_then(|it| Some((it.status.clone()?.restore?, it))) else {
            bail!("no restore of etcd has been noticed, so there is nothing to accept");
        };
        let accept =
            json!({ "metadata": { "annotations": { NATConfig::ACCEPTED_RESTORE: restore.noticed_at } } });
        let steps = [Step::new(Action::Patch(accept), &config)];
        let ended = stranded(cluster).await?;
        if !self.writing.is_dry_run() {
            change::apply(cluster, &steps).await?;
            progress::wait("the nodes", self.writing.timeout, async || obstacle(cluster).await).await?;
        }
        output.show(&json!({ "ended": ended }), || {
            let verb = if self.writing.is_dry_run() { "Would end" } else { "Ended" };
            for Stranded { address, namespace, node } in &ended {
                output::line(&format!("{verb} {address} for {namespace} on {node}"))?;
            }
            output::line(&format!("{verb} {} from before the restore", count(ended.len(), "address")))
        })
    }
}

async fn stranded(cluster: &Cluster) -> Result<Vec<Stranded>> {
    let mut all = Vec::new();
    for report in cluster.list::<NATNode>().await? {
        let node = report.name_any();
        for it in report.status.into_iter().flat_map(|status| status.stranded) {
            all.push(Stranded { address: it.address, namespace: it.namespace, node: node.clone() });
        }
    }
    Ok(all)
}

async fn obstacle(cluster: &Cluster) -> Result<Option<Obstacle>> {
    let restore = cluster.list::<NATConfig>().await?.pop().and_then(|config| config.status?.restore);
    if restore.is_some_and(|restore| restore.phase != RestorePhase::Accepted) {
        return Ok(Some(Obstacle::pending("the controller has not answered")));
    }
    let remaining = stranded(cluster).await?.pop();
    Ok(remaining.map(|it| Obstacle::pending(format!("{} still serves {}", it.node, it.address))))
}
