//! Real OVN on every node, with Open vSwitch on its userspace datapath.

use std::{net::IpAddr, panic::resume_unwind, thread};

use anyhow::Result;

use super::{
    Nic, Overlay, Plugin, Underlay,
    gateway::{create_ipsets, kube_ovn_reconcilers},
    plain::default_through,
    reconcilers::Reconciler,
};
use crate::{
    Node, Process,
    network::{
        addresses::{PODS, TUNNELS, in_subnet},
        fabric::{add_address, bridge},
        ovn::{self, Central, Chassis, LogicalPort, MTU, vsctl},
        sandbox::SOUTHBOUND_SOCKET,
    },
    traffic::wire::send_rarp,
    wait::blocking,
};

pub(super) struct Ovn {
    _daemons: Vec<Process>,
    central: Central,
}

impl Ovn {
    pub(super) fn new(underlay: &Underlay) -> Result<Self> {
        let central = Central::start(underlay.admin, underlay.families)?;
        underlay.fabric.switch.ip(&bridge("tunnels"))?;
        for node in underlay.nodes {
            central.add_chassis(&Chassis::of(node))?;
        }
        let started: Result<Vec<_>> = thread::scope(|scope| {
            let threads: Vec<_> =
                underlay.nodes.iter().map(|node| scope.spawn(move || start_node(node, underlay))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap_or_else(|it| resume_unwind(it))).collect()
        });
        let daemons = started?.into_iter().flatten().collect();
        central.sync()?;
        Ok(Self { _daemons: daemons, central })
    }

    /// Makes the veth and plugs it into `br-int`. The pod gets no route yet.
    fn connect(&self, Nic { pod, name, addresses, node, peer }: Nic) -> Result<()> {
        let port = LogicalPort::new(addresses);
        pod.connect(name, node, peer, MTU)?;
        // The userspace datapath reads frames from a packet socket, where no checksum is filled in.
        pod.exec(&["ethtool", "-K", name, "tx", "off"])?;
        // Port security allows only the link-local address that follows from the MAC address.
        let mac = format!("link set {name} down\nlink set {name} address {} up\n", port.mac());
        let own = node.families.each(|family| {
            add_address(name, in_subnet(addresses.of(family), PODS.of(family))) + " noprefixroute"
        });
        pod.ip(&(mac + &own))?;
        // The node's kernel sees these frames too, which it would not under the kernel datapath.
        node.ip(&format!("link set {peer} arp off"))?;
        vsctl(node, &port.attach(peer)).map(drop)
    }
}

impl Plugin for Ovn {
    fn add(&self, nic: Nic) -> Result<()> {
        self.central.add_port(&LogicalPort::new(nic.addresses), nic.node.name())?;
        self.connect(nic)?;
        vsctl(nic.node, &installed(nic.peer))?;
        self.central.sync()
    }

    fn route_out(&self, nic: Nic) -> Result<()> {
        let subnet =
            nic.node.families.each(|family| format!("route replace {} dev {}", PODS.of(family), nic.name));
        nic.pod.ip(&(subnet + &default_through(nic, PODS.host(1)))).map(drop)
    }

    fn release(&self, nic: Nic) -> Result<()> {
        detach(nic)?;
        self.central.remove_port(&LogicalPort::new(nic.addresses))
    }

    fn reconcilers(&self, node: &Node) -> Vec<Reconciler> {
        kube_ovn_reconcilers(node)
    }

    fn overlay(&self) -> Option<&dyn Overlay> {
        Some(self)
    }
}

impl Overlay for Ovn {
    fn add_target(&self, source: Nic, target: Nic) -> Result<()> {
        let port = LogicalPort::new(source.addresses);
        self.central.begin_migration(&port, source.node.name(), target.node.name())?;
        self.connect(target)?;
        self.central.await_target(&port)
    }

    /// The guest stops on the source, and only then says that it runs on the target.
    fn cut_over(&self, source: Nic, target: Nic) -> Result<()> {
        self.route_out(target)?;
        source.pod.ip(&format!("link set {} down", source.name))?;
        send_rarp(target.pod, target.name)?;
        self.take_in(target)
    }

    fn take_in(&self, target: Nic) -> Result<()> {
        self.central.await_activation(&LogicalPort::new(target.addresses))
    }

    fn end_migration(&self, kept: Nic, deleted: Nic) -> Result<()> {
        self.central.end_migration(&LogicalPort::new(kept.addresses), kept.node.name())?;
        self.central.sync()?;
        detach(deleted)
    }

    fn move_egress(&self, nic: Nic, from: &Node, to: &Node) -> Result<()> {
        self.central.move_egress(&LogicalPort::new(nic.addresses), from.name(), to.name())?;
        self.central.sync()
    }

    fn replace_ovn0(&self, node: &Node) -> Result<()> {
        vsctl(node, "del-port ovn0")?;
        add_ovn0(node)?;
        self.central.sync()
    }

    fn central(&self) -> Option<&Central> {
        Some(&self.central)
    }
}

fn start_node(node: &Node, underlay: &Underlay) -> Result<[Process; 3]> {
    let schema = "openvswitch/vswitch.ovsschema";
    let database = ovn::serve_database(node, "ovs", schema, "/run/openvswitch/db.sock", "")?;
    let (tunnel_ip, tunnel_mac) = tunnel_end(node);
    vsctl(node, &format!("--no-wait init -- {}", Chassis::of(node).settings(tunnel_ip)))?;
    // By its Unix socket, the southbound database stays in reach of a node that a test cuts off.
    let settings = format!(
        "--no-wait set open . external-ids:ovn-remote=unix:{SOUTHBOUND_SOCKET} external-ids:ovn-bridge-datapath-type=netdev \
         other_config:n-handler-threads=1 other_config:n-revalidator-threads=1"
    );
    vsctl(node, &settings)?;
    let switch =
        ovn::spawn(node, "ovs-vswitchd", "ovs-vswitchd --pidfile --disable-system --disable-system-route")?;

    // Userspace tunnels leave through a bridge that holds their address. With a link of their own
    // for that, `eth0` stays a plain interface.
    underlay.fabric.plug(node, "underlay", "tunnels")?;
    let bridges = format!(
        "add-br br-phy -- set bridge br-phy datapath_type=netdev other-config:hwaddr={tunnel_mac} \
         -- add-port br-phy underlay \
         -- add-br br-int -- set bridge br-int datapath_type=netdev fail-mode=secure \
         other-config:disable-in-band=true"
    );
    vsctl(node, &bridges)?;
    let prefix = TUNNELS.v4.prefix_len();
    node.ip(&format!(
        "link set underlay arp off\naddr add {tunnel_ip}/{prefix} dev br-phy\nlink set br-phy up"
    ))?;
    // A route learnt from the kernel is forgotten for a moment whenever any route changes.
    let add_route = format!("ovs-appctl ovs/route/add {} br-phy", TUNNELS.v4);
    blocking("Open vSwitch has seen the tunnels' address", || node.sh(&add_route))?;
    // Open vSwitch drops the packet that makes it ask for a peer's MAC address.
    node.sh("ovs-appctl tnl/neigh/aging 3600")?;
    for (ip, mac) in underlay.nodes.iter().filter(|other| other.number != node.number).map(tunnel_end) {
        node.sh(&format!("ovs-appctl tnl/neigh/set br-phy {ip} {mac}"))?;
    }

    let controller = ovn::spawn(node, "ovn-controller", "ovn-controller --pidfile")?;
    add_ovn0(node)?;
    create_ipsets(node, underlay.nodes)?;
    Ok([controller, switch, database])
}

fn tunnel_end(node: &Node) -> (IpAddr, String) {
    let ip = TUNNELS.host(node.number.into()).v4;
    (ip, ovn::mac_of(ip))
}

fn add_ovn0(node: &Node) -> Result<()> {
    let chassis = Chassis::of(node);
    vsctl(node, &chassis.add_ovn0())?;
    node.ip(&chassis.configure_ovn0())?;
    vsctl(node, &installed("ovn0")).map(drop)
}

/// The arguments with which `ovs-vsctl` waits for an interface's flows.
fn installed(interface: &str) -> String {
    format!("wait-until interface {interface} external_ids:ovn-installed=true")
}

fn detach(nic: Nic) -> Result<()> {
    vsctl(nic.node, &format!("--no-wait del-port {}", nic.peer)).map(drop)
}
