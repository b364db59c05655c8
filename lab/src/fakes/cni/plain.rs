//! The two simplest pod networks, as the reference plugins `ptp` and `bridge` make them.

use std::net::IpAddr;

use anyhow::Result;

use super::{Nic, Plugin};
use crate::{
    Host, Node,
    network::{
        addresses::Dual,
        fabric::{MTU, add_address, bridge, filter_bridges},
    },
};

pub(super) struct Veth;

impl Veth {
    pub(super) fn new(nodes: &[Node]) -> Result<Self> {
        nodes.iter().try_for_each(|node| node.sysctl("ipv4/conf/all/rp_filter", "1"))?;
        Ok(Self)
    }
}

impl Plugin for Veth {
    fn add(&self, nic: Nic) -> Result<()> {
        nic.pod.connect(nic.name, nic.node, nic.peer, MTU)?;
        point_to_point(nic, nic.node)?;
        route_in(nic, nic.node)
    }
}

pub(super) struct Bridge;

impl Bridge {
    pub(super) fn new(nodes: &[Node]) -> Result<Self> {
        for node in nodes {
            filter_bridges(node, true)?;
            node.ip(&(bridge("cni0") + &node.families.assign("cni0", node.pods().host(1), node.pods())))?;
        }
        Ok(Self)
    }
}

impl Plugin for Bridge {
    fn add(&self, Nic { pod, name, addresses, node, peer }: Nic) -> Result<()> {
        pod.connect(name, node, peer, MTU)?;
        node.ip(&format!("link set {peer} master cni0\nlink set {peer} type bridge_slave hairpin on"))?;
        pod.ip(&node.families.assign(name, addresses, node.pods())).map(drop)
    }
}

/// Gives a pod its addresses, and `router`'s end of the link those of the pod's gateway.
pub(super) fn point_to_point(nic: Nic, router: &Host) -> Result<()> {
    let gateway = nic.node.pods().host(1);
    router.ip(&nic.node.families.each(|family| add_address(nic.peer, gateway.of(family))))?;
    nic.pod.ip(&own_addresses(nic, gateway)).map(drop)
}

/// The `ip` commands for a pod whose only neighbour is its gateway.
pub(super) fn own_addresses(nic: Nic, gateway: Dual<IpAddr>) -> String {
    let Nic { name, addresses, .. } = nic;
    nic.node.families.each(|family| {
        format!("{}\nroute append {} dev {name}", add_address(name, addresses.of(family)), gateway.of(family))
    })
}

/// Has `router` send what is for a pod's addresses through its link.
pub(super) fn route_in(nic: Nic, router: &Host) -> Result<()> {
    router
        .ip(&nic
            .node
            .families
            .each(|family| format!("route replace {} dev {}", nic.addresses.of(family), nic.peer)))
        .map(drop)
}

/// The `ip` commands that make `gateway`, on a pod's interface, its default route.
pub(super) fn default_through(nic: Nic, gateway: Dual<IpAddr>) -> String {
    nic.node.families.default_routes(gateway).replace('\n', &format!(" dev {} onlink\n", nic.name))
}
