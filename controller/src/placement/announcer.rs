//! Chooses the node that announces a load-balanced Service's addresses.

use itertools::Itertools;
use jiff::SignedDuration;
use mooring_api::{
    condition::{self, Verdict},
    nat::{Workload, WorkloadKind},
};

use super::backend::{Backend, Site, check_reachable, no_pod};
use crate::{
    decision::{Context, Plan, Problem},
    index::{Lease, Link, Meta, NatMap, Node, Row, Service, fingerprint},
};

/// The type of the condition whose message lists the nodes that have failed to announce a Service.
/// A NATMap shows a failure only until the address leaves that node, so without this list it would return there.
pub(super) const FAILED_NODES: &str = "FailedNodes";
/// How often those nodes are tried again while the present one serves nothing.
const RETRY: SignedDuration = SignedDuration::from_secs(300);
/// So many names fit in a condition's message.
const MOST_FAILED_NODES: usize = 100;

fn failed_nodes(service: &Service) -> impl Iterator<Item = &str> {
    condition::find(&service.conditions, FAILED_NODES).into_iter().flat_map(|it| it.message.split(','))
}

/// Brings the list of failed nodes up to date with the `map` of the node that is chosen.
pub(super) fn record(
    cx: &Context,
    service: &Service,
    map: Option<&Row<NatMap>>,
    plan: &mut Plan,
) -> Option<Verdict> {
    let recorded = condition::find(&service.conditions, FAILED_NODES);
    if let Some(recorded) = recorded.filter(|_| map.is_some_and(|map| map.has_failed_all())) {
        let due = recorded.last_transition_time.0.saturating_add(RETRY).unwrap_or(cx.now);
        if due <= cx.now {
            return None;
        }
        plan.revisit_at(due);
    }
    let node_if =
        |is_so: fn(&NatMap) -> bool| map.filter(|map| is_so(map)).map(|map| map.spec.node_name.as_str());
    let repaired = node_if(NatMap::has_programmed_all);
    let earlier =
        failed_nodes(service).filter(|&name| Some(name) != repaired && cx.index.nodes.named(name).is_some());
    let names = earlier.chain(node_if(|map| map.failures() > 0)).unique().tail(MOST_FAILED_NODES).join(",");
    (!names.is_empty()).then(|| Verdict::holds(FAILED_NODES, FAILED_NODES, names))
}

/// How fit a node is to announce a load-balanced address, the fittest first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Fitness {
    Announcing,
    RenewsItsLease,
    /// An agent that announces nothing renews no Lease.
    Untried,
    /// It has the address, and its Lease has lapsed.
    Lapsed,
    /// It had the address, and has not confirmed that it let go.
    Silent,
}

/// Whether the node's kernel still serves the map, and only its agent is missing, as in an upgrade.
/// It takes a live kubelet to report that, so on a node that has died the agent's pod stays ready.
fn is_agent_away(cx: &Context, map: &NatMap) -> bool {
    let mut ready = cx.index.pods.linked(&Link::Node(map.spec.node_name.as_str().into()));
    map.has_programmed_all() && !ready.any(|pod| pod.meta.key.namespace() == cx.settings.agent_namespace)
}

fn fitness(cx: &Context, maps: &[&Row<NatMap>], node: &str) -> Fitness {
    let renews = cx.index.leases.count(&Link::Node(node.into())) > 0;
    let map = maps.iter().find(|map| map.spec.node_name == node);
    // Its agent has answered, so it outranks the other nodes that have failed, Lease or no Lease.
    if map.is_some_and(|map| map.has_failed_all()) {
        return Fitness::Announcing;
    }
    match map.map(|map| (map.spec.addresses.is_empty(), cx.now < first_renewal_due(map))) {
        Some((false, is_new)) if renews || is_new => Fitness::Announcing,
        Some((false, _)) if map.is_some_and(|map| is_agent_away(cx, map)) => Fitness::Announcing,
        Some((false, _)) => Fitness::Lapsed,
        _ if renews => Fitness::RenewsItsLease,
        Some((true, _)) => Fitness::Silent,
        None => Fitness::Untried,
    }
}

/// The present node while that has a ready endpoint, is alive and has not failed, else another
/// with a ready endpoint. A node that is excluded from load balancers is taken only if no other can serve.
pub(super) fn choose(cx: &Context, service: &Row<Service>) -> Result<Backend, Problem> {
    let Meta { key, uid, .. } = &service.meta;
    let maps = cx.index.nat_maps.linked(&Link::owner(uid)).collect_vec();
    let has_agent = |node: &Row<Node>| cx.index.nat_nodes.get(&node.meta.key).is_some_and(|it| it.serves());
    let is_down = |node: &Row<Node>| {
        let name = node.meta.key.name();
        let fitness = fitness(cx, &maps, name);
        node.is_unreachable
            || fitness >= Fitness::Lapsed
            || (fitness == Fitness::Untried && !has_agent(node))
            || failed_nodes(service).contains(&name)
    };
    let rank = |node: &&Row<Node>| {
        let name = node.meta.key.name();
        let is_down = is_down(node);
        (is_down, node.is_excluded && !is_down, fitness(cx, &maps, name), fingerprint((uid, name)))
    };
    let pods = cx.index.pods_behind(service);
    let ready = pods.iter().filter(|pod| pod.ready);
    let Some(mut node) = ready.filter_map(|pod| cx.index.nodes.named(&pod.node)).min_by_key(rank) else {
        // Kubernetes marks the pods of an unreachable node as not ready.
        pods.iter().try_for_each(|pod| check_reachable(cx, &pod.node))?;
        return Err(no_pod("ready"));
    };
    // Under the policy Cluster, a node without an endpoint forwards to one that has.
    if node.is_excluded && !service.is_local {
        let serving = maps.iter().filter(|map| !map.spec.addresses.is_empty());
        let present = serving.filter_map(|map| cx.index.nodes.named(&map.spec.node_name));
        // While the present node will do, the others are not read, so no change to them wakes the Service.
        node = present.filter(|it| !it.is_excluded && !is_down(it)).min_by_key(rank).unwrap_or_else(|| {
            let others = cx.index.nodes.linked(&Link::Announcer).filter(|other| has_agent(other));
            others.chain([node]).min_by_key(rank).unwrap_or(node)
        });
    }
    let workload = Workload {
        kind: WorkloadKind::Service,
        namespace: key.namespace().into(),
        name: key.name().into(),
        uid: uid.clone(),
    };
    let active = Site { node: node.meta.key.name().into(), ..Site::default() };
    Ok(Backend { workload, active, others: Vec::new(), ready_workloads: 1, excused_until: None })
}

/// From when the node of a map without backends must have a live Lease.
pub(super) fn first_renewal_due(map: &Row<NatMap>) -> jiff::Timestamp {
    map.meta.created.saturating_add(Lease::DURATION).unwrap_or(map.meta.created)
}
