//! Publishes the ranges on the Service that the admission policies take as their parameter.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use itertools::Itertools;
use mooring_api::keys::annotation;
use serde_json::json;

use crate::{
    decision::{Context, Plan},
    index::{Allocator, Link, Service},
    provisioners::{
        public_ranges::{self, outliers, with_outliers, without},
        reservation,
    },
};

/// A policy compares each address with each range, within a budget.
const MOST_RANGES: usize = 1024;

pub(crate) fn publish(cx: &Context, plan: &mut Plan) {
    let Some(service) = cx.settings.ranges_service.as_ref().and_then(|key| cx.index.services.get(key)) else {
        return;
    };
    let accepted = accepted_ranges(cx, service);
    let known = accepted.values().flatten().copied().chain(public_ranges::routed_outliers(cx));
    let reserved = with_outliers(known.collect(), &cx.index.addresses);
    let is_delegated =
        |ip: &IpAddr| cx.index.services.linked(&Link::Ip(*ip)).any(|it| cx.settings.is_delegated(it));
    let delegated = outliers(&reserved, &cx.index.services).into_iter().filter(is_delegated);
    let protected = delegated.map(IpNet::from).chain(reserved.clone()).collect();
    let served = [public_ranges::served(cx), reserved.clone()].concat();
    let own = clusters_own(cx);
    let list = |ranges| widened_to_fit(without(ranges, own.clone())).iter().join(",");
    let lists = [
        (annotation::ACCEPTED_RANGES, json!(accepted).to_string()),
        (annotation::RESERVED_POOLS, pools_within(cx, &reserved)),
        (annotation::RESERVED_RANGES, list(reserved)),
        (annotation::PROTECTED_RANGES, list(protected)),
        (annotation::SERVED_RANGES, list(served)),
    ];
    if lists.iter().any(|(key, list)| service.annotation(key) != Some(list)) {
        let annotations: serde_json::Value = lists.into_iter().collect();
        plan.patch(service, json!({ "metadata": { "annotations": annotations } }));
    }
}

/// Each class's ranges when it was last accepted, by its UID. A mistake in a class must not open them,
/// and a class that was never accepted may cover anything.
fn accepted_ranges(cx: &Context, service: &Service) -> BTreeMap<String, Vec<IpNet>> {
    let recorded = service.annotation(annotation::ACCEPTED_RANGES).unwrap_or_default();
    let mut recorded: BTreeMap<String, Vec<IpNet>> = serde_json::from_str(recorded).unwrap_or_default();
    let ranges = cx.index.classes.all().filter_map(|class| {
        let present = class.is_accepted().then(|| widened_to_fit(public_ranges::of_class(cx, class)));
        let ranges = present.filter(|it| !it.is_empty()).or_else(|| recorded.remove(&class.meta.uid))?;
        Some((class.meta.uid.clone(), ranges))
    });
    ranges.collect()
}

/// The nodes', the API server's and the gateways' addresses, which no claim gets and an ingress may list.
fn clusters_own(cx: &Context) -> Vec<IpNet> {
    let reported = [outliers(&[], &cx.index.nat_nodes), outliers(&[], &cx.index.slices)].concat();
    let reserved = reported.into_iter().filter(|&ip| reservation(cx, ip).is_some());
    reserved.map(IpNet::from).chain(cx.internal_ranges()).collect()
}

/// The names of MetalLB's pools that hold a reserved address. A Service cannot name a pool of Cilium's.
fn pools_within(cx: &Context, reserved: &[IpNet]) -> String {
    let pools = Allocator::MetalLb.pools(cx).into_iter().filter(|(_, pool)| {
        !pool.is_open
            && pool.blocks.iter().any(|block| reserved.iter().any(|&net| block.range.overlaps(&net.into())))
    });
    pools.map(|(key, _)| key.name()).sorted().dedup().join(",")
}

/// Widens the smallest ranges until neighbours merge. To leave one out would open it.
fn widened_to_fit(ranges: Vec<IpNet>) -> Vec<IpNet> {
    let host_bits = |net: &IpNet| net.max_prefix_len() - net.prefix_len();
    let mut ranges = IpNet::aggregate(&ranges);
    while ranges.len() > MOST_RANGES {
        let is_v4 = ranges.iter().filter(|net| net.addr().is_ipv4()).count() > ranges.len() / 2;
        let is_crowded = |net: &&IpNet| net.addr().is_ipv4() == is_v4;
        let least = ranges.iter().filter(is_crowded).map(host_bits).min();
        let widen =
            |net: &IpNet| net.supernet().filter(|_| is_crowded(&net) && Some(host_bits(net)) == least);
        ranges = IpNet::aggregate(&ranges.iter().map(|net| widen(net).unwrap_or(*net)).collect());
    }
    ranges
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    #[test]
    fn too_many_ranges_are_widened_and_none_is_left_out() {
        let scattered = (0..5000).map(|n| IpAddr::from(Ipv6Addr::new(0x2001, 0xdb8, n * 3, 0, 0, 0, 0, 1)));
        let lone: IpNet = "192.0.2.7/32".parse().unwrap();
        let ranges = scattered.map(IpNet::from).chain([lone]).collect_vec();
        let fitted = widened_to_fit(ranges.clone());
        assert!(fitted.len() <= MOST_RANGES && fitted.contains(&lone));
        assert!(ranges.iter().all(|net| fitted.iter().any(|wide| wide.contains(net))));
        assert!(fitted.iter().all(|net| net.prefix_len() >= 32));
    }
}
