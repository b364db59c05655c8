//! The public addresses that are served in this cluster, as CIDRs.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::Block;
use crate::{
    decision::Context,
    index::{Allocator, Class, Parameters, Record, Row, Table},
};

/// The ranges of classes and allocators' pools, and the addresses that Services show outside them.
pub(crate) fn served(cx: &Context) -> Vec<IpNet> {
    let accepted = cx.index.classes.all().filter(|class| class.was_accepted());
    let of_classes = accepted.flat_map(|class| of_class(cx, class));
    with_outliers(of_classes.chain(of_pools(cx)).collect(), &cx.index.services)
}

/// Those of the routed classes.
pub(crate) fn routed(cx: &Context) -> Vec<IpNet> {
    let classes = cx.index.classes.all().filter(|class| class.was_accepted() && class.delivery.is_routed());
    IpNet::aggregate(&classes.flat_map(|class| of_class(cx, class)).collect())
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

/// The table's addresses outside the ranges. Only the gaps are searched, so a change within them costs nothing.
pub(crate) fn outliers<T: Record>(ranges: &[IpNet], table: &Table<T>) -> Vec<IpAddr> {
    let ranges = IpNet::aggregate(&ranges.to_vec());
    let starts = [IpAddr::from(Ipv4Addr::UNSPECIFIED)].into_iter().chain(ranges.iter().map(IpNet::broadcast));
    let ends = ranges.iter().map(IpNet::network).chain([Ipv6Addr::from_bits(u128::MAX).into()]);
    starts.zip(ends).flat_map(|(start, end)| table.ips_between(start, end)).collect()
}
