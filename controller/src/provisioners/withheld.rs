//! The addresses that no claim may be given, though they lie in a class or have an IPAddress.

use std::net::IpAddr;

use crate::{
    decision::Context,
    index::{Address, Link, Provisioner},
};

/// What the cluster or its network needs `ip` for, such as "the gateway of eth0".
pub(crate) fn reservation<'a>(cx: &Context<'a>, ip: IpAddr) -> Option<&'a str> {
    let reported = || cx.index.nat_nodes.linked(&Link::Ip(ip)).find_map(|node| node.reserved.get(&ip));
    cluster_use(cx, ip).or_else(|| reported().map(String::as_str))
}

pub(super) fn cluster_use(cx: &Context, ip: IpAddr) -> Option<&'static str> {
    if cx.index.is_api_server(ip) {
        Some("the API server's")
    } else {
        (cx.index.nodes.count(&Link::Net(ip.into())) > 0).then_some("a node's")
    }
}

/// Why an address that no claim holds must stay so, and what an admin can do.
pub(crate) fn withheld(cx: &Context, address: &Address) -> Option<String> {
    let ip = *address.ip.as_ref().ok()?;
    if let Some(reason) = reservation(cx, ip) {
        return Some(format!("{ip} is reserved: {reason}; delete this IPAddress"));
    }
    let class = cx.index.classes.get(&address.class).filter(|class| Provisioner::of(cx, class).is_some())?;
    let is_given = class.valid_parameters()?.blocks(cx).iter().any(|block| block.gives(ip));
    let usual = class.allocation_at(ip);
    if address.is_from_class && is_given && address.allocation() != Some(usual) {
        return Some(format!("class {} gives out {usual} there; delete this IPAddress", address.class));
    }
    (address.is_from_class && !is_given).then(|| {
        format!(
            "{ip} is outside the ranges of class {}, or excluded from them; add it to them, or delete this IPAddress",
            address.class
        )
    })
}
