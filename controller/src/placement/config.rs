//! Writes the NATConfig: the ranges that every agent must know, and what is amiss in the whole cluster.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;
use mooring_api::nat::{self, NATConfig, NATConfigSpec};
use serde_json::json;

use super::{network, restore, suspension};
use crate::{
    decision::{Context, Plan},
    index::{Key, Link, NatConfig},
    neighbours,
    provisioners::public_ranges,
};

/// Each list is decided apart, so that a change to a Service does not cost a scan of the Nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum List {
    Internal,
    Problems,
    Restore,
    Routed,
    NodeAddresses,
    Served,
    SuspendedPods,
    Blackholes,
}

pub(crate) fn reconcile(cx: &Context, list: List, plan: &mut Plan) {
    let Some(config) = cx.index.nat_configs.named(NATConfig::NAME) else {
        if list == List::Internal {
            let spec = NATConfigSpec {
                internal_ranges: fitted(cx.internal_ranges()),
                served_ranges: fitted(public_ranges::served(cx)),
                routed_ranges: fitted(public_ranges::routed(cx)),
                ..NATConfigSpec::default()
            };
            plan.create::<NatConfig>("", json!({ "name": NATConfig::NAME }), json!(spec));
        }
        return;
    };
    let (field, present, wanted) = match list {
        List::Problems => {
            let problems = problems(cx, config);
            if problems != config.problems {
                plan.patch_status(config, json!({ "problems": problems }));
            }
            return;
        }
        List::Restore => return restore::reconcile(cx, config, plan),
        List::SuspendedPods => {
            let pods = suspension::pods(cx, config, plan);
            if pods != config.spec.suspended_pods {
                plan.patch(config, json!({ "spec": { "suspendedPods": pods } }));
            }
            return;
        }
        List::Blackholes => ("blackholes", &config.spec.blackholes, fitted(suspension::blackholes(cx))),
        List::Internal => {
            ("internalRanges", &config.spec.internal_ranges, fitted(internal_ranges(cx, config)))
        }
        List::Routed => ("routedRanges", &config.spec.routed_ranges, fitted(public_ranges::routed(cx))),
        List::NodeAddresses => {
            let addresses = cx.index.nat_nodes.all().flat_map(|node| &node.other_addresses);
            let nets = IpNet::aggregate(&addresses.copied().map(IpNet::from).collect());
            ("nodeAddresses", &config.spec.node_addresses, fitted(nets))
        }
        List::Served => ("servedRanges", &config.spec.served_ranges, fitted(public_ranges::served(cx))),
    };
    if *present != wanted {
        plan.patch(config, json!({ "spec": { field: wanted } }));
    }
}

/// Addresses that are sure to be in the Service range.
fn api_server_ips(cx: &Context) -> Vec<IpAddr> {
    let api_server = cx.index.services.get(&Key::new("default", "kubernetes"));
    api_server.map(|service| service.cluster_ips.clone()).unwrap_or_default()
}

/// The cluster's ranges, and those that it no longer shows though a served backend or the API server is in them.
fn internal_ranges(cx: &Context, config: &NatConfig) -> Vec<IpNet> {
    let shown = cx.internal_ranges();
    let is_shown = |net: IpNet| {
        let after = shown.partition_point(|it| it.network() <= net.network());
        shown[..after].last().is_some_and(|it| it.contains(&net))
    };
    let is_in_use = |net: &IpNet| {
        cx.index.pods.ips_between(net.network(), net.broadcast()).next().is_some()
            || api_server_ips(cx).iter().any(|ip| net.contains(ip))
    };
    let vanished: Vec<_> =
        config.spec.internal_ranges.iter().filter(|&&net| !is_shown(net) && is_in_use(&net)).collect();
    if vanished.is_empty() {
        return shown;
    }
    let range_of = |ip: &IpAddr| vanished.iter().find(|net| net.contains(ip) && !is_shown((*ip).into()));
    let mut kept: BTreeSet<IpNet> = api_server_ips(cx).iter().filter_map(range_of).map(|&&net| net).collect();
    for map in cx.index.nat_maps.peek_all() {
        for &&net in map.spec.backends.iter().filter_map(range_of) {
            // One map is enough to keep a range, so only a change to that one needs another look.
            if kept.insert(net) {
                cx.index.nat_maps.linked(&Link::owner(&map.spec.workload.uid)).for_each(drop);
            }
        }
    }
    IpNet::aggregate(&shown.iter().copied().chain(kept).collect())
}

fn problems(cx: &Context, config: &NatConfig) -> Vec<nat::Problem> {
    let contended = cx.settings.attachments.then(|| cx.index.attachments.linked(&Link::Obstacle));
    let problems = [
        restore::problem(cx, config),
        network::host_routing(cx),
        api_server_ips(cx).into_iter().find_map(|ip| network::check_range(cx, "Service", ip).err()),
        neighbours::narrow_ledger(cx),
        neighbours::narrow_attachments(cx),
        contended.and_then(|mut attachments| attachments.find_map(neighbours::other_controller)),
        neighbours::cozy_proxy(cx),
        suspension::problem(config),
    ];
    let problems = problems.into_iter().flatten();
    problems.map(|it| nat::Problem { reason: it.reason.to_string(), message: it.message }).collect()
}

fn fitted(mut ranges: Vec<IpNet>) -> Vec<IpNet> {
    if ranges.len() > NATConfig::MAX_RANGES {
        tracing::error!(
            "the NATConfig is full and leaves out single addresses; cover them with placement.internalRanges"
        );
        ranges.sort_by_key(|net| (net.prefix_len() == net.max_prefix_len(), *net));
        ranges.truncate(NATConfig::MAX_RANGES);
    }
    ranges
}
