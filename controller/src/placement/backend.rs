//! Chooses the workload and the nodes that a Service's addresses go to.

use std::{cmp::Reverse, net::IpAddr};

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use mooring_api::{
    Reason,
    attachment::Failover,
    nat::{NATMap, Role, Workload},
};

use super::network;
use crate::{
    decision::{Context, Problem},
    index::{Link, NatMap, Pod, Row, Service},
};

/// How long a migration's target has for its first readiness probe: three of the default period.
const FIRST_PROBE: SignedDuration = SignedDuration::from_secs(30);

#[derive(Clone)]
pub(super) struct Backend {
    pub workload: Workload,
    pub active: Site,
    /// Where the workload's other pods are, during a migration.
    pub others: Vec<Site>,
    /// How many ready workloads the Service selects.
    pub ready_workloads: usize,
    /// When a failover stops waiting for it to be ready after a migration.
    pub excused_until: Option<Timestamp>,
}

impl Backend {
    /// The active one first.
    pub(super) fn sites(&self) -> impl Iterator<Item = &Site> {
        [&self.active].into_iter().chain(&self.others)
    }
}

/// One node's part in serving a workload.
#[derive(Clone, Default)]
pub(super) struct Site {
    pub node: String,
    /// Empty when the node only announces, and kube-proxy or Cilium forwards.
    pub ips: Vec<IpAddr>,
    pub sandbox: String,
    pub running_since: Option<Timestamp>,
    /// When its pod was found to have ended, if it only keeps the flows.
    pub ended_at: Option<Timestamp>,
    pub role: Role,
}

impl Site {
    fn of(pod: &Pod, role: Role) -> Self {
        Self {
            node: pod.node.clone(),
            ips: pod.ips.clone(),
            sandbox: pod.sandbox.clone(),
            running_since: pod.running_since,
            ended_at: None,
            role,
        }
    }
}

/// For a delegated Service: its present workload while that lives, or with a failover while it is ready.
/// Else the oldest, ready if any is.
pub(super) fn workload(cx: &Context, service: &Row<Service>, failover: Failover) -> Result<Backend, Problem> {
    let (on_host, pods): (Vec<_>, Vec<_>) =
        cx.index.pods_behind(service).into_iter().partition(|pod| pod.host_network);
    let (pods, stranded): (Vec<_>, Vec<_>) = pods.into_iter().partition(|pod| has_node(cx, pod));
    let maps = cx.index.nat_maps.linked(&Link::Service(service.meta.key.clone())).collect_vec();
    let ready_workloads = pods.iter().filter(|pod| pod.ready).map(|pod| pod.workload().uid).unique().count();
    let by_workload = pods.iter().into_group_map_by(|pod| pod.workload().uid);
    let chosen = pods.iter().min_by_key(|pod| {
        // On a silent node a deleted pod never goes, so it gives way to a ready one.
        let is_replaced = pod.meta.deleting && ready_workloads > 0;
        let uid = pod.workload().uid;
        let is_present = maps.iter().any(|map| map.spec.workload.uid == uid);
        // In a migration there is a moment at which neither pod is ready.
        let is_down = !pod.ready && by_workload[&uid].len() == 1 && excused_until(cx, pod).is_none();
        let gives_way = failover == Failover::OnNotReady && is_down && ready_workloads > 0;
        (is_replaced || gives_way, !is_present, pod.meta.deleting, !pod.ready, pod.meta.seniority())
    });
    let Some(chosen) = chosen else {
        return Err(match (stranded.first(), on_host.first()) {
            (Some(pod), _) => Problem::new(
                Reason::WaitingForNode,
                format!("the backend's node {:?} is not in the cluster", pod.node),
            ),
            (_, Some(pod)) => Problem::new(
                Reason::HostNetworkBackend,
                format!(
                    "pod {} is on the host's network; select one with an address of its own",
                    pod.meta.key.name()
                ),
            ),
            (None, None) => no_pod("running"),
        });
    };
    network::check(cx, chosen)?;
    let workload = chosen.workload();
    let launchers = pods.iter().copied().filter(|pod| pod.workload().uid == workload.uid).collect_vec();
    let (active, mut others) = match launchers.len() {
        1 => (Site::of(chosen, Role::Active), Vec::new()),
        _ => migration(cx, chosen, launchers, &maps),
    };
    let is_new = |site: &Site| site.node != active.node && others.iter().all(|other| other.node != site.node);
    let target = starting_target(cx, &workload, &active).filter(is_new);
    others.extend(target.filter(|_| others.len() < NATMap::MAX_PEERS));
    let excused_until = excused_until(cx, chosen).filter(|_| failover == Failover::OnNotReady);
    Ok(Backend { workload, active, others, ready_workloads, excused_until })
}

fn excused_until(cx: &Context, pod: &Row<Pod>) -> Option<Timestamp> {
    let vmi = cx.index.vmi_of(&pod.workload())?;
    vmi.arrived_at?.checked_add(FIRST_PROBE).ok().filter(|&end| !pod.ready && cx.now < end)
}

/// A migration's target whose pod shows no IP yet. Kube-OVN sends the VM's outside traffic through
/// that node as soon as the pod is scheduled. Only the addresses that the VM has already are believed.
fn starting_target(cx: &Context, workload: &Workload, active: &Site) -> Option<Site> {
    let is_target = |pod: &&Row<Pod>| {
        pod.workload() == *workload
            && pod.expected_ips == active.ips
            && !pod.meta.deleting
            && has_node(cx, pod)
    };
    let starting = cx.index.pods.linked(&Link::owner(&workload.uid));
    let pod = starting.filter(is_target).max_by_key(|pod| pod.meta.seniority())?;
    Some(Site { ips: active.ips.clone(), ..Site::of(pod, Role::Standby) })
}

/// The sites of a VMI with several launcher pods. Only the VMI says where its guest runs: the
/// pods' readiness and labels lag behind it, or never change.
fn migration(
    cx: &Context,
    chosen: &Row<Pod>,
    mut launchers: Vec<&Row<Pod>>,
    maps: &[&Row<NatMap>],
) -> (Site, Vec<Site>) {
    let vmi = cx.index.vmi_of(&chosen.workload());
    let is_spent = |pod: &Row<Pod>| {
        pod.meta.deleting || vmi.is_some_and(|vmi| vmi.spent_pod.as_deref() == Some(pod.meta.key.name()))
    };
    launchers.sort_by_key(|pod| (is_spent(pod), Reverse(pod.meta.seniority())));

    let said = vmi.into_iter().flat_map(|vmi| [&vmi.arrived_on, &vmi.node]).flatten();
    let present = maps.iter().filter(|map| map.spec.role == Role::Active).map(|map| &map.spec.node_name);
    let on = |node: &String| launchers.iter().copied().find(|pod| pod.node == *node);
    let active = said.chain(present).find_map(on).unwrap_or(chosen);

    let others = launchers.iter().filter(|pod| pod.node != active.node).unique_by(|pod| &pod.node);
    let site = |pod: &&Row<Pod>| {
        let is_behind = is_spent(pod) || pod.meta.created < active.meta.created;
        Site::of(pod, if is_behind { Role::Draining } else { Role::Standby })
    };
    (Site::of(active, Role::Active), others.take(NATMap::MAX_PEERS).map(site).collect())
}

/// An agent that is merely away leaves its kernel serving, so only the Node can say that traffic has stopped.
pub(super) fn check_reachable(cx: &Context, node: &str) -> Result<(), Problem> {
    if !cx.index.nodes.named(node).is_some_and(|node| node.is_unreachable) {
        return Ok(());
    }
    let message = format!(
        "node {node} has stopped reporting, so it is down or cut off; an admin must bring it back or move the workload"
    );
    Err(Problem::new(Reason::NodeNotReady, message))
}

fn has_node(cx: &Context, pod: &Pod) -> bool {
    cx.index.nodes.named(&pod.node).is_some()
}

pub(super) fn no_pod(state: &str) -> Problem {
    Problem::new(
        Reason::WaitingForBackend,
        format!("no {state} pod of this namespace stands behind the Service; start the workload"),
    )
}
