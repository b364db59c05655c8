//! The public addresses that are served in this cluster, as CIDRs.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::Block;
use crate::{
    decision::Context,
    index::{Allocator, Class, Parameters, Record, Row, Table},
};

/// The ranges of classes and allocators' pools, and the addresses that are routed or that Services show outside them.
pub(crate) fn served(cx: &Context) -> Vec<IpNet> {
    with_outliers([of_classes(cx, |_| true), of_pools(cx), routed_outliers(cx)].concat(), &cx.index.services)
}

/// The ranges of the routed classes, and their addresses outside them.
pub(crate) fn routed(cx: &Context) -> Vec<IpNet> {
    IpNet::aggregate(&[of_classes(cx, |class| class.delivery.is_routed()), routed_outliers(cx)].concat())
}

/// The routed addresses and whole prefixes that no accepted class's ranges hold, as when a class has been broken.
pub(crate) fn routed_outliers(cx: &Context) -> Vec<IpNet> {
    if !cx.index.classes.all().any(|class| class.delivery.is_routed()) {
        return Vec::new();
    }
    let outside = outliers(&of_classes(cx, |_| true), &cx.index.addresses).into_iter();
    let routed = outside.filter(|&ip| cx.index.class_of(ip).is_some_and(|class| class.delivery.is_routed()));
    let addresses =
        routed.filter_map(|ip| cx.index.address_of(ip)).filter(|address| !address.is_unaccepted());
    addresses.filter_map(|address| Some(address.allocation()?.net())).collect()
}

fn of_classes(cx: &Context, is_wanted: impl Fn(&Class) -> bool) -> Vec<IpNet> {
    let classes = cx.index.classes.all().filter(|class| class.was_accepted() && is_wanted(class));
    classes.flat_map(|class| of_class(cx, class)).collect()
}

/// A class's ranges. A built-in class leaves to an allocator what that one's pools cover.
pub(crate) fn of_class(cx: &Context, class: &Row<Class>) -> Vec<IpNet> {
    let Some(parameters) = class.valid_parameters() else { return Vec::new() };
    let holes = if matches!(parameters, Parameters::BuiltIn(_)) { of_pools(cx) } else { Vec::new() };
    without(cidrs(parameters.blocks(cx)).collect(), holes)
}

fn of_pools(cx: &Context) -> Vec<IpNet> {
    let pools = Allocator::ALL.into_iter().flat_map(|allocator| allocator.pools(cx));
    pools.flat_map(|(_, pool)| cidrs(&pool.blocks)).collect()
}

fn cidrs(blocks: &[Block]) -> impl Iterator<Item = IpNet> {
    blocks.iter().flat_map(|block| block.range.cidrs())
}

pub(crate) fn without(ranges: Vec<IpNet>, holes: Vec<IpNet>) -> Vec<IpNet> {
    let holes = IpNet::aggregate(&holes);
    ranges.into_iter().flat_map(|net| pierce(net, &holes)).collect()
}

/// `holes` are sorted, and do not overlap.
fn pierce(net: IpNet, holes: &[IpNet]) -> Vec<IpNet> {
    match holes.get(holes.partition_point(|hole| hole.broadcast() < net.network())) {
        Some(hole) if hole.contains(&net) => Vec::new(),
        Some(hole) if net.contains(hole) => {
            let halves = net.subnets(net.prefix_len() + 1).into_iter().flatten();
            halves.flat_map(|half| pierce(half, holes)).collect()
        }
        _ => vec![net],
    }
}

pub(crate) fn with_outliers<T: Record>(ranges: Vec<IpNet>, table: &Table<T>) -> Vec<IpNet> {
    let outliers = outliers(&ranges, table).into_iter().map(IpNet::from);
    IpNet::aggregate(&outliers.chain(ranges).collect())
}

/// The table's addresses outside the ranges, or at either end of one. Only the gaps are searched, so a change
/// within a range costs nothing.
pub(crate) fn outliers<T: Record>(ranges: &[IpNet], table: &Table<T>) -> Vec<IpAddr> {
    let ranges = IpNet::aggregate(&ranges.to_vec());
    let starts = [IpAddr::from(Ipv4Addr::UNSPECIFIED)].into_iter().chain(ranges.iter().map(IpNet::broadcast));
    let ends = ranges.iter().map(IpNet::network).chain([Ipv6Addr::from_bits(u128::MAX).into()]);
    starts.zip(ends).flat_map(|(start, end)| table.ips_between(start, end)).collect()
}
