//! The peers that are inside the cluster, whose traffic is treated apart from the Internet's.

use std::{net::IpAddr, sync::LazyLock};

use ipnet::IpNet;
use mooring_api::{nat::NATConfigSpec, range::overlap};

use super::{Binding, Bindings};
use crate::host::Host;

/// Addresses that no router forwards to the Internet: unspecified, loopback, link-local, multicast, broadcast.
static UNROUTED: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    let v4 = ["0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/4", "255.255.255.255/32"];
    let v6 = ["::/127", "fe80::/10", "ff00::/8"];
    v4.iter().chain(&v6).map(|range| range.parse().expect("these are CIDRs")).collect()
});

/// Each list is sorted, and free of overlaps.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Ranges {
    /// Pods, Services and nodes: no SNAT applies to what goes to these.
    pub(crate) cluster: Vec<IpNet>,
    /// Those, and every public address in the cluster: conntrack translates their traffic on either datapath.
    pub(crate) hairpin: Vec<IpNet>,
    /// Every routed address in the cluster.
    pub(crate) routed: Vec<IpNet>,
    /// What no routed address may call. Empty on a node that serves none.
    pub(crate) closed: Vec<IpNet>,
}

impl Ranges {
    /// The node's own addresses count even if NATConfig does not list them yet.
    pub(super) fn new(config: &NATConfigSpec, host: &Host, bindings: &Bindings) -> Self {
        let own = host.addresses().map(|address| address.addr().into());
        let cluster = aggregate(config.internal_ranges.iter().chain(&*UNROUTED).copied().chain(own));
        let net = |binding: &Binding| binding.allocation().net();
        let hairpin =
            aggregate(cluster.iter().chain(&config.served_ranges).copied().chain(bindings.values().map(net)));
        let own_routed = bindings.values().filter(|it| it.is_routed()).map(net);
        let routed = aggregate(config.routed_ranges.iter().copied().chain(own_routed));
        Self { cluster, hairpin, routed, closed: Vec::new() }
    }

    pub(crate) fn is_hairpin(&self, address: IpAddr) -> bool {
        holds(&self.hairpin, address)
    }

    pub(crate) fn is_in_cluster(&self, address: IpAddr) -> bool {
        holds(&self.cluster, address)
    }
}

fn holds(sorted: &[IpNet], address: IpAddr) -> bool {
    let after = sorted.partition_point(|range| range.addr() <= address);
    sorted[..after].last().is_some_and(|range| range.contains(&address))
}

pub(super) fn aggregate(ranges: impl Iterator<Item = IpNet>) -> Vec<IpNet> {
    IpNet::aggregate(&ranges.collect())
}

/// Why serving `net` would capture traffic that is not a public address's.
pub(crate) fn why_not_public(net: IpNet, config: &NATConfigSpec) -> Option<String> {
    let address = net.addr();
    if address != address.to_canonical() || UNROUTED.iter().any(|range| range.contains(&address)) {
        return Some("it is not a routable unicast address".into());
    }
    let range = config.internal_ranges.iter().find(|range| overlap(range, &net))?;
    Some(format!("it is in the cluster's own range {range}"))
}
