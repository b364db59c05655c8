//! Whether the nodes do what the suspensions now say.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
};

use anyhow::Result;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::ResourceExt;
use mooring_api::{
    address::IPAddress,
    keys::annotation,
    nat::{Entry, NATConfig, NATMap, NATNode, Workload},
    range::parse_address,
    routed::Allocation,
    suspension::Suspensions,
};

use crate::{cluster::Cluster, holding::if_installed, progress::Obstacle};

/// What a command has changed.
pub(super) enum Scope {
    Addresses(Vec<Allocation>),
    Namespaces(Vec<String>),
}

impl Scope {
    fn covers(&self, map: &NATMap, entry: &Entry) -> bool {
        match self {
            Self::Addresses(addresses) => addresses.contains(&entry.allocation()),
            Self::Namespaces(names) => names.contains(&map.spec.workload.namespace),
        }
    }
}

pub(super) async fn obstacle(cluster: &Cluster, scope: &Scope) -> Result<Option<Obstacle>> {
    let unanswered = Ok(Some(Obstacle::pending("the controller has not answered")));
    let namespaces: Vec<Namespace> = cluster.list().await?;
    let suspensions: HashMap<_, _> =
        namespaces.iter().map(|it| (it.name_any(), Suspensions::of(&it.metadata))).collect();
    let is_suspended = |workload: &Workload| {
        suspensions.get(&workload.namespace).is_some_and(|it| it.notice(workload).is_some())
    };
    let records: Vec<IPAddress> = if_installed(cluster.list().await)?;
    let marked = |key| {
        records.iter().filter(move |it| it.annotations().contains_key(key)).filter_map(IPAddress::allocation)
    };
    let config = cluster.list::<NATConfig>().await?.pop().map(|it| it.spec).unwrap_or_default();

    let stopped: HashSet<_> = marked(annotation::SUSPENDED).collect();
    for map in cluster.list::<NATMap>().await? {
        for entry in map.spec.addresses.iter().filter(|entry| scope.covers(&map, entry)) {
            if entry.suspended != (stopped.contains(&entry.allocation()) || is_suspended(&map.spec.workload))
            {
                return unanswered;
            }
            if map.status.as_ref().is_none_or(|it| it.observed_generation != map.metadata.generation) {
                return Ok(Some(silent(&map.spec.node_name)));
            }
        }
    }
    let mut unseen = None;
    match scope {
        Scope::Addresses(addresses) => {
            let blackholed: HashSet<_> = marked(annotation::BLACKHOLE).collect();
            if addresses.iter().any(|it| config.blackholes.contains(&it.net()) != blackholed.contains(it)) {
                return unanswered;
            }
            // A node that is down should hold up only what concerns it.
            if !addresses.iter().any(|it| blackholed.contains(it)) {
                return Ok(None);
            }
        }
        Scope::Namespaces(names) => {
            let listed: HashSet<_> = config.suspended_pods.iter().map(|pod| pod.ip).collect();
            for name in names {
                for pod in cluster.list_in::<Pod>(Some(name)).await? {
                    let Some(ips) = own_ips(&pod) else { continue };
                    let wanted = is_suspended(&Workload::of_pod(&pod.metadata));
                    if ips.iter().any(|ip| listed.contains(ip) != wanted) {
                        return unanswered;
                    }
                    unseen =
                        unseen.or((wanted && ips.is_empty()).then(|| format!("{name}/{}", pod.name_any())));
                }
            }
        }
    }
    let digest = config.suspensions_digest();
    let lags = |node: &NATNode| node.status.as_ref().is_none_or(|it| it.suspensions != digest);
    let lagging =
        cluster.list::<NATNode>().await?.into_iter().find(lags).map(|node| silent(&node.name_any()));
    // The kubelet shows no IP while a postStart hook runs, which may be for ever.
    let unseen =
        unseen.map(|pod| format!("pod {pod} shows no IP, so it cannot be stopped; delete it if that lasts"));
    Ok(lagging.or(unseen.map(Obstacle::pending)))
}

fn silent(node: &str) -> Obstacle {
    Obstacle::pending(format!("the agent on {node} has not confirmed it"))
}

/// `None` for a pod that has no network of its own: one on the host's, on no node yet, or at its end.
fn own_ips(pod: &Pod) -> Option<Vec<IpAddr>> {
    pod.spec.as_ref().filter(|spec| spec.host_network != Some(true))?.node_name.as_ref()?;
    let status =
        pod.status.as_ref().filter(|it| !matches!(it.phase.as_deref(), Some("Succeeded" | "Failed")))?;
    Some(status.pod_ips.iter().flatten().filter_map(|entry| parse_address(&entry.ip).ok()).collect())
}
