//! Writes the NATMaps of one workload.

use std::collections::BTreeSet;

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use mooring_api::{
    Reason,
    keys::label,
    limits::ADDRESSES_PER_WORKLOAD,
    nat::{Entry, NATMap, NATMapSpec, Role, Summary, Withdrawal, Workload, WorkloadKind},
};
use serde_json::json;

use super::{
    Backend, Desired, Site,
    announcer::first_renewal_due,
    egress::{self, present},
    handover::{self, predecessors},
};
use crate::{
    decision::{Context, Lock, Plan, Subject, replacement},
    index::{Key, Link, NatMap, Row},
};

/// How long a migration's target may stay unprogrammed before people are told.
const STANDBY_PATIENCE: SignedDuration = SignedDuration::from_secs(15);
/// How long a workload's first address waits for that of an older attachment.
const ELDER_PATIENCE: SignedDuration = SignedDuration::from_secs(5);
/// A map takes no new address while this many withdrawals wait, so that all of them always fit.
const WITHDRAWALS_BEFORE_FULL: usize = 1024 - ADDRESSES_PER_WORKLOAD;

pub(crate) fn reconcile(cx: &Context, workload: &Workload, nominees: &[Key], plan: &mut Plan) -> Subject {
    let maps = cx
        .index
        .nat_maps
        .linked(&Link::owner(&workload.uid))
        .filter(|map| map.spec.workload == *workload)
        .collect_vec();
    let present = maps.iter().flat_map(|map| map.spec.addresses.iter().map(|entry| map.service_of(entry)));
    let services: BTreeSet<Key> = present.chain(nominees.iter().cloned()).collect();
    let desired_by_age = services.iter().filter_map(|key| Desired::of(cx, cx.index.services.get(key)?));
    let desired_by_age = desired_by_age
        .filter(|desired| desired.backend.as_ref().is_ok_and(|backend| backend.workload == *workload));
    let desired_by_age =
        desired_by_age.sorted_by_key(|desired| cx.index.seniority_of(desired.service)).collect_vec();

    if maps.is_empty()
        && workload.kind != WorkloadKind::Service
        && let Some(end) = wait_for_elder(cx, &desired_by_age)
    {
        plan.revisit_at(end);
        return Subject::Present;
    }

    let backend = desired_by_age.first().and_then(|desired| desired.backend.as_ref().ok());
    let backend = backend.map(|backend| handover::with_flow_keepers(cx, backend, &maps, plan));
    if let Some(backend) = &backend {
        let entries = entries(cx, workload, &desired_by_age, &maps, plan);
        // The active node is written first, so that a move leaves no gap.
        for site in backend.sites() {
            let map = maps.iter().copied().find(|map| map.spec.node_name == site.node);
            let spec = spec_at(cx, backend, site, &entries, map);
            match map {
                Some(map) => update(cx, map, spec, plan),
                None if entries.is_empty() => {}
                None => create(cx, spec, plan),
            }
            map.inspect(|map| check_progress(cx, map, &desired_by_age, plan));
        }
    }
    let sites = || backend.iter().flat_map(Backend::sites);
    for map in maps.iter().filter(|map| sites().all(|site| site.node != map.spec.node_name)) {
        let node = Key::cluster(&map.spec.node_name);
        if cx.index.nodes.get(&node).is_some() {
            let emptied = NATMapSpec { addresses: Vec::new(), peers: Vec::new(), ..map.spec.clone() };
            update(cx, map, emptied, plan);
        } else {
            plan.confirm(&cx.index.nodes, &node);
            plan.delete(map);
        }
    }
    if maps.is_empty() && nominees.is_empty() { Subject::Gone } else { Subject::Present }
}

/// Until when to hold back a workload's first addresses. Attachments that waited for a pod get their
/// Services in any order, and a flow that began under a younger one would keep its address.
fn wait_for_elder(cx: &Context, desired_by_age: &[Desired]) -> Option<Timestamp> {
    let oldest = desired_by_age.iter().find(|desired| !desired.entries.is_empty())?.service;
    let end = oldest.meta.created.checked_add(ELDER_PATIENCE).ok().filter(|&end| cx.now < end)?;
    cx.index.elders_of(cx.index.attachment_of(oldest)?).next().map(|_| end)
}

/// The workload's addresses with their egress primaries chosen.
fn entries(
    cx: &Context,
    workload: &Workload,
    desired_by_age: &[Desired],
    maps: &[&Row<NatMap>],
    plan: &mut Plan,
) -> Vec<Entry> {
    let wanted = desired_by_age
        .iter()
        .flat_map(|desired| desired.entries.iter().map(|entry| (entry, desired.config.egress)));
    let is_clogged =
        maps.iter().any(|map| !map.is_confirmed && map.spec.withdrawing.len() >= WITHDRAWALS_BEFORE_FULL);
    let mut room = ADDRESSES_PER_WORKLOAD
        .saturating_sub(wanted.clone().filter(|(entry, _)| present(maps, entry).is_some()).count());

    let mut admitted = Vec::new();
    for (entry, egress) in wanted {
        if present(maps, entry).is_none() {
            let others = predecessors(cx, workload, entry.address);
            let ends =
                others.into_iter().map(|other| handover::patience_ends(other, workload, entry.address));
            let waits = ends.filter(|end| end.is_none_or(|end| cx.now < end)).collect_vec();
            waits.iter().flatten().for_each(|&end| plan.revisit_at(end));
            if !waits.is_empty() || is_clogged || room == 0 {
                continue;
            }
            room -= 1;
            plan.locks.push(Lock::Address(entry.address));
        }
        admitted.push((entry.clone(), egress));
    }
    egress::choose(workload, &mut admitted, maps);
    admitted.into_iter().map(|(entry, _)| entry).sorted_by_key(|entry| entry.address).collect()
}

/// What one of the workload's nodes should hold, withdrawals apart.
fn spec_at(
    cx: &Context,
    backend: &Backend,
    site: &Site,
    entries: &[Entry],
    map: Option<&Row<NatMap>>,
) -> NATMapSpec {
    let entry = |entry: &Entry| Entry {
        contested: site.role == Role::Active
            && handover::is_contested(cx, &backend.workload, entry.address, map),
        ..entry.clone()
    };
    let nodes = backend.sites().map(|other| other.node.clone());
    NATMapSpec {
        node_name: site.node.clone(),
        workload: backend.workload.clone(),
        backends: site.ips.clone(),
        sandbox: site.sandbox.clone(),
        running_since: site.running_since.map(Time),
        ended_at: site.ended_at.map(Time),
        role: site.role,
        peers: nodes.filter(|node| *node != site.node).sorted().collect(),
        addresses: entries.iter().map(entry).collect(),
        withdrawing: Vec::new(),
        summary: Summary::default(),
    }
}

/// Looks again when a node should have answered, and warns of a migration's target that has not.
fn check_progress(cx: &Context, map: &Row<NatMap>, desired_by_age: &[Desired], plan: &mut Plan) {
    if map.spec.backends.is_empty() && cx.now < first_renewal_due(map) {
        plan.revisit_at(first_renewal_due(map));
    }
    if map.spec.role != Role::Standby || map.has_programmed_all() {
        return;
    }
    let due = map.meta.created.saturating_add(STANDBY_PATIENCE).unwrap_or(cx.now);
    if cx.now < due {
        return plan.revisit_at(due);
    }
    let message = format!(
        "{} is migrating to node {}, which has not programmed its addresses; repair that node's agent or cancel the migration",
        map.spec.workload.name, map.spec.node_name
    );
    desired_by_age
        .iter()
        .for_each(|desired| plan.warn(desired.service, Reason::StandbyNotProgrammed, &message));
}

fn create(cx: &Context, spec: NATMapSpec, plan: &mut Plan) {
    let Some(node) = cx.index.nodes.named(&spec.node_name) else { return };
    let spec = summarised(spec);
    let metadata = json!({
        "name": NATMap::name_for(&spec.workload, &spec.node_name),
        "labels": { label::EXCLUDE_FROM_BACKUP: "true" },
        "ownerReferences": [node.as_owner()],
    });
    plan.create::<NatMap>("", metadata, json!(spec));
}

/// A removed address is listed as withdrawing until the agent confirms, and only an empty map is deleted.
fn update(cx: &Context, map: &Row<NatMap>, spec: NATMapSpec, plan: &mut Plan) {
    let unconfirmed = map.spec.withdrawing.iter().filter(|_| !map.is_confirmed).cloned();
    let removed =
        map.spec.addresses.iter().map(|entry| Withdrawal { address: entry.address, since: Time(cx.now) });
    let is_kept = |ip| spec.addresses.iter().any(|entry| entry.address == ip);
    let withdrawing =
        unconfirmed.chain(removed).filter(|withdrawal| !is_kept(withdrawal.address)).collect_vec();
    if spec.addresses.is_empty() && withdrawing.is_empty() {
        plan.delete(map);
        return;
    }
    let spec = summarised(NATMapSpec { withdrawing, ..spec });
    if spec != map.spec {
        plan.patch(map, json!({ "spec": replacement(&map.spec, &spec) }));
    }
}

fn summarised(spec: NATMapSpec) -> NATMapSpec {
    let summary = Summary {
        workload: format!("{}/{}", spec.workload.namespace, spec.workload.name),
        backends: spec.backends.iter().join(","),
        addresses: spec.addresses.iter().map(Entry::allocation).join(","),
        egress: spec.addresses.iter().filter(|entry| entry.egress).map(|entry| entry.address).join(","),
    };
    NATMapSpec { summary, ..spec }
}
