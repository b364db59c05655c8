//! Addresses that the node's own network uses, so that serving one would cut someone off.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use itertools::Itertools;
use mooring_api::Family;

use super::Uplink;
use crate::host::{Host, Mac};

/// The next hops of the default routes, each with the name of its interface.
pub(super) fn gateways(host: &Host, uplinks: &[Uplink]) -> impl Iterator<Item = (IpAddr, String)> {
    let defaults = Family::ALL.into_iter().flat_map(|family| host.default_routes(family));
    let found = defaults.filter_map(|route| Some((route.hop.gateway?, host.name_of(route.hop.interface))));
    found.chain(uplinks.iter().map(|uplink| (uplink.gateway, uplink.interface.clone())))
}

/// The addresses that the node's network uses, each with its role. An address without a subnet is left
/// out, as load balancers add those for Services.
pub(crate) fn reserved(host: &Host, uplinks: &[Uplink]) -> BTreeMap<IpAddr, String> {
    let mut reserved = BTreeMap::new();
    for link in host.links.values().filter(|link| !link.is_noarp) {
        for own in &link.addresses {
            let host_bits = own.max_prefix_len() - own.prefix_len();
            let roles = [
                (host_bits > 1, own.network(), "the network address"),
                (host_bits > 1 && matches!(own, IpNet::V4(_)), own.broadcast(), "the broadcast address"),
                (host_bits > 0, own.addr(), "a node's own address"),
            ];
            let roles = roles.into_iter().filter(|&(applies, ..)| applies);
            reserved.extend(roles.map(|(_, address, role)| (address, format!("{role} on {}", link.name))));
        }
    }
    reserved
        .extend(gateways(host, uplinks).map(|(address, name)| (address, format!("the gateway of {name}"))));
    reserved
}

/// Describes an address that another host, with this `mac`, answers for.
pub(crate) fn in_use_by(mac: Mac, interface: &str) -> String {
    format!("in use by the host {:02x} on {interface}", mac.iter().format(":"))
}
