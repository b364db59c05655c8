//! Kube-OVN's nodes, with one Linux router in place of OVN. It is much cheaper to run.

use anyhow::Result;

use super::{
    Nic, Overlay, Plugin, Port, Underlay,
    plain::{point_to_point, route_in},
    reconcilers::{Input, Reconciler},
};
use crate::{
    Host, Node,
    fakes::kube_ovn,
    network::{
        addresses::{JOIN, octets, pods_of},
        fabric::{add_address, bridge, filter_bridges, flag, forward},
        ovn::{Chassis, MTU},
    },
};

pub(super) struct Gateway {
    router: Host,
}

impl Gateway {
    pub(super) fn new(underlay: &Underlay) -> Result<Self> {
        let router = Host::new(underlay.sandbox, "ovn")?;
        forward(&router)?;
        filter_bridges(&router, false)?;
        router.ip(&(bridge("join") + &underlay.families.assign("join", JOIN.host(1), JOIN)))?;
        let gateway = Self { router };
        for node in underlay.nodes {
            gateway.join(node)?;
            create_ipsets(node, underlay.nodes)?;
        }
        Ok(gateway)
    }

    fn join(&self, node: &Node) -> Result<()> {
        let chassis = Chassis::of(node);
        node.connect("ovn0", &self.router, node.name(), MTU)?;
        node.ip(&chassis.configure_ovn0())?;
        let way_in = node.families.routes(node.addresses(), chassis.ovn0());
        let way_out =
            node.families.default_routes(chassis.ovn0()).replace('\n', &format!(" table {}\n", node.number));
        let port = node.name();
        self.router.ip(&format!("link set {port} master join\nneigh flush dev join\n{way_in}{way_out}"))?;
        Ok(())
    }

    fn connect(&self, nic: Nic) -> Result<()> {
        nic.pod.connect(nic.name, nic.node, nic.peer, MTU)?;
        nic.node.lend(nic.peer, &self.router)?;
        self.egress_rules("add", nic.peer, nic.node)?;
        point_to_point(nic, &self.router)
    }

    /// The rules that send what comes from `port` out by `node`. They come after the main table, which
    /// holds the pods and the nodes.
    fn egress_rules(&self, verb: &str, port: &str, node: &Node) -> Result<()> {
        let table = node.number.to_string();
        for family in node.families.iter() {
            let rule = ["rule", verb, "pref", "40000", "iif", port, "lookup", &table];
            self.router.exec(&[&["ip", flag(family)], &rule[..]].concat())?;
        }
        Ok(())
    }
}

impl Plugin for Gateway {
    fn port(&self, node: &Node, number: u32) -> Port {
        Port { host: self.router.clone(), name: format!("pod{}-{number}", node.number) }
    }

    fn add(&self, nic: Nic) -> Result<()> {
        self.connect(nic)?;
        route_in(nic, &self.router)
    }

    fn reconcilers(&self, node: &Node) -> Vec<Reconciler> {
        kube_ovn_reconcilers(node)
    }

    fn overlay(&self) -> Option<&dyn Overlay> {
        Some(self)
    }
}

impl Overlay for Gateway {
    fn add_target(&self, _source: Nic, target: Nic) -> Result<()> {
        self.connect(target)
    }

    fn cut_over(&self, _source: Nic, target: Nic) -> Result<()> {
        route_in(target, &self.router)?;
        self.route_out(target)
    }

    /// The guest still has the gateway of the node that gave it its IPs.
    fn take_in(&self, target: Nic) -> Result<()> {
        let gateway = pods_of(octets(target.addresses.v4)[2]).host(1);
        let answer = |family| add_address(target.peer, gateway.of(family));
        self.router.ip(&target.node.families.each(answer))?;
        route_in(target, &self.router)
    }

    fn end_migration(&self, _kept: Nic, _deleted: Nic) -> Result<()> {
        Ok(())
    }

    fn move_egress(&self, nic: Nic, from: &Node, to: &Node) -> Result<()> {
        self.egress_rules("add", nic.peer, to)?;
        self.egress_rules("del", nic.peer, from)
    }

    fn replace_ovn0(&self, node: &Node) -> Result<()> {
        node.ip("link del ovn0")?;
        self.join(node)
    }
}

pub(super) fn create_ipsets(node: &Node, all: &[Node]) -> Result<()> {
    let others: Vec<_> =
        all.iter().filter(|other| other.number != node.number).map(Node::addresses).collect();
    node.feed(&["ipset", "-exist", "restore"], &kube_ovn::ipsets(&others)).map(drop)
}

pub(super) fn kube_ovn_reconcilers(node: &Node) -> Vec<Reconciler> {
    let (families, addresses) = (node.families, node.addresses());
    vec![
        Reconciler::new(Input::Routes, move |node| kube_ovn::sweep_routes(node, families, addresses)),
        Reconciler::new(Input::Netfilter, move |node| kube_ovn::restore_iptables(node, families)),
    ]
}
