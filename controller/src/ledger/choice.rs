//! Chooses the next free address in a class's ranges.

use std::net::IpAddr;

use mooring_api::{Family, address::IPAddress, block::next_free, routed::Allocation};

use super::allowance;
use crate::{
    decision::Context,
    index::{Allocator, Class, Key, Link, Provisioner, Row},
    provisioners::{blocks_of, is_placeholder, pool_range, reservation},
};

/// Why one of our provisioners cannot supply an address of this class and family.
pub(super) fn obstacle(cx: &Context, class: &Row<Class>, family: Family) -> Option<String> {
    let provisioner = Provisioner::of(cx, class)?;
    if class.is_accepted() {
        choose(cx, provisioner, class, family).err()
    } else {
        Some(format!("class {} is not accepted; an admin can read why in its status", class.meta.key))
    }
}

pub(super) fn choose(
    cx: &Context,
    provisioner: Provisioner,
    class: &Row<Class>,
    family: Family,
) -> Result<IpAddr, String> {
    let name = &class.meta.key;
    if class.meta.deleting {
        return Err(format!("class {name} is being deleted; use another"));
    }
    let blocks = blocks_of(cx, class);
    if !blocks.iter().any(|block| block.range.family() == family) {
        return Err(format!("class {name} has no {family} range; use another family or class"));
    }
    let previous = class.last_addresses.iter().copied().find(|&ip| Family::of(ip) == family);
    let walk = |is_spared: &dyn Fn(IpAddr) -> bool| {
        next_free(blocks, family, previous, |ip| match provisioner.allocator() {
            _ if is_taken(cx, ip) || is_spared(ip) => Some(ip),
            _ if let Some(last) = overlapped_until(cx, class.allocation_at(ip)) => Some(last),
            None => pool_range(cx, ip).map(|range| range.last()),
            Some(allocator) => allocator.avoids(cx, ip).then_some(ip),
        })
    };
    let Some(first) = walk(&|_| false) else {
        cx.index.addresses.follow(&Link::Class(name.clone()));
        return Err(format!(
            "class {name} has no free {family} address; ask an admin to add a range or to free Released ones"
        ));
    };
    let is_missed = |ip| is_missed(cx, class, ip);
    Ok(if is_missed(first) { walk(&is_missed).unwrap_or(first) } else { first })
}

/// Peeks, so that a claim that waits on a full class does not depend on each of its addresses.
fn is_taken(cx: &Context, ip: IpAddr) -> bool {
    let index = cx.index;
    let link = Link::Ip(ip);
    index.addresses.peek_count(&link)
        + index.nat_maps.peek_count(&link)
        + index.nat_nodes.peek_count(&link)
        + index.services.peek_count(&Link::ExternalIp(ip))
        > 0
        || (index.services.peek_count(&link) > 0
            && index.services.linked(&link).any(|service| !is_placeholder(cx, service)))
        || index.addresses.peek_exists(&Key::cluster(&IPAddress::name_for(ip)))
        || (index.claims.peek_count(&link) > 0 && index.claims.linked(&link).any(|claim| claim.shows(ip)))
        || reservation(cx, ip).is_some()
}

/// The end of what is in the way, if an older prefix holds `wanted`, or that is a prefix with something in it.
/// A class's prefix length and ranges can change.
fn overlapped_until(cx: &Context, wanted: Allocation) -> Option<IpAddr> {
    let index = cx.index;
    if let Some(wider) = index.prefixes_over(wanted.first()).find_map(|address| address.allocation()) {
        return Some(wider.net().broadcast());
    }
    let net = wanted.prefix_length().map(|_| wanted.net())?;
    let pools = Allocator::ALL.into_iter().flat_map(|allocator| allocator.pools(cx));
    let mut pooled = pools.flat_map(|(_, pool)| &pool.blocks).map(|block| block.range);
    let mut used = (index.addresses.peek_ips_in(net))
        .chain(index.nat_maps.peek_ips_in(net))
        .chain(index.nat_nodes.peek_ips_in(net))
        .chain(index.services.peek_ips_in(net));
    pooled.find(|range| range.overlaps(&net.into())).map(|range| range.last()).or_else(|| used.next())
}

/// Whether a claim records the address, whose IPAddress may be yet to be restored. Anyone can write a
/// record, so it only makes the address go last, and only where its namespace could have claimed as many.
fn is_missed(cx: &Context, class: &Row<Class>, ip: IpAddr) -> bool {
    let claims = &cx.index.claims;
    let link = Link::Ip(ip);
    claims.peek_count(&link) > 0
        && claims.linked(&link).any(|claim| {
            claim.class().as_ref() == Some(&class.meta.key) && allowance::covers_record(cx, class, claim)
        })
}
