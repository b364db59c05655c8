//! A node's side of OVN, as text to run there. Arguments are quoted as a shell takes them.

use std::net::IpAddr;

use itertools::Itertools;
use mooring_api::Family;

use super::{MTU, central::southbound, mac_of};
use crate::{
    Node,
    network::addresses::{Dual, Families, JOIN, PODS},
};

/// A node, as OVN knows it.
#[derive(Clone, Debug)]
pub struct Chassis {
    pub name: String,
    /// Sets its address on the join network.
    pub number: u8,
    /// Its InternalIPs.
    pub addresses: Dual<IpAddr>,
    /// Those of the pod network.
    pub families: Families,
}

impl Chassis {
    pub(crate) fn of(node: &Node) -> Self {
        Self {
            name: node.name().into(),
            number: node.number,
            addresses: node.addresses(),
            families: node.families,
        }
    }

    /// The addresses of its `ovn0`.
    pub(crate) fn ovn0(&self) -> Dual<IpAddr> {
        JOIN.host(10 + u32::from(self.number))
    }

    pub(super) fn port(&self) -> LogicalPort {
        LogicalPort { name: self.name.clone(), addresses: self.ovn0() }
    }

    /// The arguments of `ovs-vsctl --no-wait` that ovn-controller needs to have been run.
    pub fn settings(&self, tunnel_ip: IpAddr) -> String {
        let name = &self.name;
        // The probes' intervals are Kube-OVN's, which outlast a loaded machine's delays.
        format!(
            "set open . external-ids:system-id={name} external-ids:hostname={name} \
             external-ids:ovn-remote={} external-ids:ovn-encap-type=geneve external-ids:ovn-encap-ip={tunnel_ip} \
             external-ids:ovn-remote-probe-interval=180000 external-ids:ovn-openflow-probe-interval=180",
            southbound()
        )
    }

    /// The arguments of `ovs-vsctl` that make `ovn0`, and `br-int` if it is missing.
    pub fn add_ovn0(&self) -> String {
        let port = self.port();
        format!(
            "--may-exist add-br br-int -- set bridge br-int fail-mode=secure -- {} \
             type=internal mtu_request={MTU} 'mac=\"{}\"'",
            port.attach("ovn0"),
            port.mac()
        )
    }

    /// The input of `ip -batch` that gives `ovn0` its addresses and the routes to the pods.
    pub fn configure_ovn0(&self) -> String {
        let routes = self.families.iter().map(|it| pod_route(it, self.addresses.of(it))).join("");
        format!(
            "link set ovn0 txqueuelen 1000 up\n{}{routes}",
            self.families.assign("ovn0", self.ovn0(), JOIN)
        )
    }
}

/// A pod's or a VM's port on a logical switch. It keeps its name and addresses on any node.
#[derive(Clone, Debug)]
pub struct LogicalPort {
    name: String,
    addresses: Dual<IpAddr>,
}

impl LogicalPort {
    pub fn new(addresses: Dual<IpAddr>) -> Self {
        Self { name: format!("pod-{}", addresses.v4), addresses }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The only MAC address that it may send from.
    pub fn mac(&self) -> String {
        mac_of(self.addresses.v4)
    }

    /// The arguments of `ovs-vsctl` that bind it to a veth or a tap of the node.
    pub(crate) fn attach(&self, interface: &str) -> String {
        format!(
            "--may-exist add-port br-int {interface} -- set interface {interface} external_ids:iface-id={}",
            self.name
        )
    }

    /// As the columns `addresses` and `port_security` hold them.
    pub(super) fn all_addresses(&self, families: Families) -> String {
        format!("'\"{} {}\"'", self.mac(), families.pick(self.addresses).iter().join(" "))
    }
}

/// The `ip` command for the route to the pods, which has the node's InternalIP as its source.
pub(crate) fn pod_route(family: Family, node_ip: IpAddr) -> String {
    let gateway = JOIN.host(1).of(family);
    format!("route replace {} via {gateway} dev ovn0 proto static src {node_ip}\n", PODS.of(family))
}
