//! Tells a Service where its addresses are programmed, or why they are not.

use itertools::Itertools;
use mooring_api::{
    Reason,
    attachment::{EGRESS_PRIMARY, Egress, Failover, GUEST_CONFIGURED, OVER_SHARE},
    condition::{self, Verdict},
    limits::{ADDRESSES_PER_WORKLOAD, EGRESS_RULES_PER_WORKLOAD},
    nat::{Announce, Entry, FailureReason, PROGRAMMED, Workload},
};
use serde_json::json;

use super::{
    Backend, Desired, MULTIPLE_BACKENDS,
    announcer::{self, FAILED_NODES},
    backend::check_reachable,
    handover::{self, predecessors},
    holder::{self, HOLDS_ADDRESSES},
    restrictions, routed, suspension,
};
use crate::{
    decision::{Context, Plan, Problem, verdict},
    index::{Link, NatMap, Row, Service},
};

/// Returns the workload that the Service's addresses belong on.
pub(crate) fn reconcile(cx: &Context, service: &Row<Service>, plan: &mut Plan) -> Option<Workload> {
    let desired = Desired::of(cx, service);
    if let Some(end) = desired.as_ref().and_then(|it| it.backend.as_ref().ok()?.excused_until) {
        plan.revisit_at(end);
    }
    let verdicts = desired.as_ref().map(|desired| verdicts(cx, desired, plan)).unwrap_or_default();

    let mut conditions = service.conditions.clone();
    let ours = [
        PROGRAMMED,
        EGRESS_PRIMARY,
        MULTIPLE_BACKENDS,
        OVER_SHARE,
        GUEST_CONFIGURED,
        HOLDS_ADDRESSES,
        FAILED_NODES,
    ];
    condition::drop_stale(&mut conditions, &ours, &verdicts);
    verdicts.into_iter().for_each(|verdict| verdict.record(&mut conditions, None, cx.now));
    if conditions != service.conditions && !service.meta.deleting {
        plan.patch_status(service, json!({ "conditions": conditions }));
    }
    desired.filter(|desired| !desired.entries.is_empty())?.backend.ok().map(|backend| backend.workload)
}

fn verdicts(cx: &Context, desired: &Desired, plan: &mut Plan) -> Vec<Verdict> {
    let service = desired.service;
    let backend = desired.backend.as_ref().ok();
    let map = backend.and_then(|backend| {
        let mut maps = cx.index.nat_maps.linked(&Link::owner(&backend.workload.uid));
        maps.find(|map| map.spec.node_name == backend.active.node)
    });
    let mut verdicts = vec![verdict(PROGRAMMED, Reason::Programmed, programmed(cx, desired, map))];
    if !cx.settings.is_delegated(service) {
        verdicts.extend(announcer::record(cx, service, map, plan));
        return verdicts;
    }
    verdicts.push(verdict(EGRESS_PRIMARY, Reason::EgressPrimary, egress(desired, map)));
    verdicts.extend(holder::record(cx, service));
    verdicts.extend(map.and_then(|map| routed::guest_configured(&desired.entries, map)));

    desired.config.misread.iter().for_each(|message| plan.warn(service, Reason::InvalidAnnotation, message));
    let conflicts = desired.refusals.iter().filter(|problem| problem.reason == Reason::AddressConflict);
    conflicts
        .chain(&desired.config.refused)
        .for_each(|problem| plan.warn(service, problem.reason, &problem.message));
    if !service.is_local && desired.entries.iter().any(|entry| entry.announce == Announce::None) {
        let message = "the address works only if its traffic arrives at the backend's node; set externalTrafficPolicy: Local";
        plan.warn(service, Reason::TrafficPolicyNotLocal, message);
    }
    if let Some(map) = map.filter(|map| map.is_over_share()) {
        let message = format!(
            "{} has more flows than its share of node {}, and is losing some; close idle ones, narrow its filter, or ask an admin to raise agent.maxFlows",
            map.spec.workload.name, map.spec.node_name
        );
        plan.warn(service, Reason::OverShare, &message);
        verdicts.push(Verdict::holds(OVER_SHARE, Reason::OverShare, message));
    }
    if let Some(backend) =
        backend.filter(|backend| backend.ready_workloads > 1 && desired.config.failover == Failover::Never)
    {
        let message = format!(
            "several workloads are ready and only {} is served; select just one, or set failover",
            backend.workload.name
        );
        plan.warn(service, Reason::MultipleBackends, &message);
        verdicts.push(Verdict::holds(MULTIPLE_BACKENDS, Reason::MultipleBackends, message));
    }
    verdicts
}

fn programmed(cx: &Context, desired: &Desired, map: Option<&Row<NatMap>>) -> Result<String, Problem> {
    let (lacking, refused): (Vec<_>, Vec<_>) =
        desired.refusals.iter().partition(|it| it.reason == Reason::BackendLacksFamily);
    if let Some(problem) = refused.into_iter().chain(&desired.config.refused).next() {
        return Err(problem.clone());
    }
    let backend = desired.backend.as_ref().map_err(Problem::clone)?;
    check_reachable(cx, &backend.active.node)?;
    if desired.entries.is_empty() && lacking.is_empty() {
        return Err(Problem::new(Reason::WaitingForAddress, "the Service has no address yet"));
    }
    desired.entries.iter().try_for_each(|entry| check_entry(cx, backend, entry, map))?;
    // Last, so that it says that the other family is served.
    if let Some(&problem) = lacking.first() {
        return Err(problem.clone());
    }
    let silent =
        desired.entries.iter().find_map(|entry| handover::silent_node(cx, &backend.workload, entry.address));
    let caveat = silent.map(|node| format!(", though node {node} has not confirmed that it let go"));
    let node = cx.index.nodes.named(&backend.active.node);
    let is_last_resort = backend.active.ips.is_empty() && node.is_some_and(|node| node.is_excluded);
    let excuse =
        if is_last_resort { ", which is excluded from load balancers, as no other node can" } else { "" };
    let limits = desired.entries.iter().map(|entry| entry.limits).find(|it| !it.is_empty());
    let restrictions = map.map(|map| restrictions::describe(&map.spec, limits.unwrap_or_default()));
    let [caveat, restrictions] = [caveat, restrictions].map(Option::unwrap_or_default);
    Ok(format!("served by node {}{excuse}{caveat}{restrictions}", backend.active.node))
}

fn check_entry(
    cx: &Context,
    backend: &Backend,
    wanted: &Entry,
    map: Option<&Row<NatMap>>,
) -> Result<(), Problem> {
    let ip = wanted.address;
    let node = &backend.active.node;
    let waiting = |message| Problem::new(Reason::WaitingForNode, message);
    let unconfirmed = || waiting(format!("waiting for the agent on node {node} to program the address"));
    let Some((map, entry)) = map.and_then(|map| Some((map, map.entry(ip)?))) else {
        return Err(match predecessors(cx, &backend.workload, ip).first() {
            Some(other) => {
                waiting(format!("waiting for the agent on node {} to let go of {ip}", other.spec.node_name))
            }
            None if map.is_some_and(|map| map.spec.addresses.len() >= ADDRESSES_PER_WORKLOAD) => {
                Problem::new(
                    Reason::LimitExceeded,
                    format!(
                        "{} has {ADDRESSES_PER_WORKLOAD} addresses, which is the most; detach one",
                        backend.workload.name
                    ),
                )
            }
            None => unconfirmed(),
        });
    };
    let is_current = entry.service == wanted.service && entry.digest == wanted.digest;
    // An outcome from the node's time as Standby stands only while the migration lasts.
    let may_be_silent = entry.contested && !map.is_confirmed && backend.others.is_empty();
    let outcome = map.outcome(entry).filter(|_| is_current && !may_be_silent);
    match outcome.map(|outcome| &outcome.failure) {
        None => Err(unconfirmed()),
        Some(None) if entry.suspended => {
            Err(suspension::of(cx, ip, &backend.workload).unwrap_or_else(unconfirmed))
        }
        Some(None) if entry.egress_for != wanted.egress_for => Err(Problem::new(
            Reason::LimitExceeded,
            format!(
                "{ip} is served without its egress rules, as {} has room for only {EGRESS_RULES_PER_WORKLOAD}; remove some",
                backend.workload.name
            ),
        )),
        Some(None) => Ok(()),
        Some(Some(failure)) => {
            let reason = match failure.reason {
                FailureReason::AddressConflict => Reason::AddressConflict,
                FailureReason::BackendLacksFamily => Reason::BackendLacksFamily,
                FailureReason::InvalidFilter => Reason::InvalidFilter,
                FailureReason::LimitExceeded => Reason::LimitExceeded,
                FailureReason::NodeError => Reason::NodeError,
            };
            Err(Problem::new(reason, format!("node {node} does not serve {ip}: {}", failure.message)))
        }
    }
}

fn egress(desired: &Desired, map: Option<&Row<NatMap>>) -> Result<String, Problem> {
    if desired.entries.iter().any(|entry| entry.delivery.is_routed()) {
        return Err(Problem::new(
            Reason::Routed,
            "the guest holds the address, and chooses what leaves from it",
        ));
    }
    let all = map.map_or(&[][..], |map| &map.spec.addresses);
    let (own, others): (Vec<_>, Vec<_>) = all
        .iter()
        .filter(|entry| entry.egress)
        .partition(|entry| entry.service.uid == desired.service.meta.uid);
    let competes = |other: &&&Entry| {
        desired.entries.iter().any(|entry| entry.address.is_ipv4() == other.address.is_ipv4())
    };
    let competitor = others.iter().find(competes).map(|other| other.address);
    if let Some(stopped) = own.iter().chain(others.iter().filter(competes)).find(|entry| entry.suspended) {
        let message = format!("new outbound flows are dropped while {} is suspended", stopped.address);
        return Err(Problem::new(Reason::Suspended, message));
    }
    match (desired.config.egress, competitor) {
        (Egress::Never, _) => Err(Problem::new(Reason::Disabled, "egress is Never")),
        (Egress::Primary, Some(ip)) => Err(Problem::new(
            Reason::PrimaryConflict,
            format!("{ip} is also marked Primary and is older; mark only one"),
        )),
        _ if !own.is_empty() => Ok(format!(
            "new outbound flows leave from {}",
            own.iter().map(|entry| entry.address).join(" and ")
        )),
        (_, Some(ip)) => Err(Problem::new(Reason::Secondary, format!("new outbound flows leave from {ip}"))),
        (_, None) => Err(Problem::new(Reason::Secondary, "the address is on no node yet")),
    }
}
