//! OVN's two databases and ovn-northd, and the logical network in them.

use anyhow::Result;
use itertools::Itertools;

use super::{Chassis, LogicalPort, control, mac_of, serve_database, spawn};
use crate::{
    Host, Process,
    network::{
        addresses::{self, Dual, Families, JOIN, PODS},
        fabric::EVERYWHERE,
        sandbox::{NORTHBOUND_SOCKET, SOUTHBOUND_SOCKET},
    },
};

const ROUTER: &str = "ovn-cluster";
const POD_SWITCH: &str = "ovn-default";
const JOIN_SWITCH: &str = "join";
const NORTHBOUND_PORT: u16 = 6641;
const SOUTHBOUND_PORT: u16 = 6642;
/// How OVN's matches name the families.
const IP: Dual<&str> = Dual { v4: "ip4", v6: "ip6" };

/// Where a host on the LAN finds the southbound database.
pub(super) fn southbound() -> String {
    format!("tcp:{}:{SOUTHBOUND_PORT}", addresses::admin().v4)
}

/// Which of a pod's traffic an ACL applies to.
#[derive(Clone, Copy)]
pub enum Direction {
    Ingress,
    Egress,
}

/// Its methods only write to the northbound database, unless they say that they wait.
pub struct Central {
    host: Host,
    families: Families,
    _daemons: [Process; 3],
}

impl Central {
    pub(crate) fn start(host: &Host, families: Families) -> Result<Self> {
        let remotes = "--remote=db:OVN_Northbound,NB_Global,connections";
        let north = serve_database(host, "ovn-nb", "ovn/ovn-nb.ovsschema", NORTHBOUND_SOCKET, remotes)?;
        let remotes = "--remote=db:OVN_Southbound,SB_Global,connections";
        let south = serve_database(host, "ovn-sb", "ovn/ovn-sb.ovsschema", SOUTHBOUND_SOCKET, remotes)?;
        for (tool, port) in [("ovn-nbctl", NORTHBOUND_PORT), ("ovn-sbctl", SOUTHBOUND_PORT)] {
            let listener = format!("ptcp:{port}:{}", addresses::admin().v4);
            control(host, tool, &format!("init -- --inactivity-probe=180000 set-connection {listener}"))?;
        }
        let northd = spawn(host, "ovn-northd", "ovn-northd --pidfile")?;
        let central = Self { host: host.clone(), families, _daemons: [northd, north, south] };
        central.nbctl(&topology(families))?;
        Ok(central)
    }

    /// Runs `ovn-nbctl`, with arguments as a shell takes them.
    fn nbctl(&self, arguments: &str) -> Result<String> {
        control(&self.host, "ovn-nbctl", arguments)
    }

    /// Runs `ovn-sbctl`, with arguments as a shell takes them.
    fn sbctl(&self, arguments: &str) -> Result<String> {
        control(&self.host, "ovn-sbctl", arguments)
    }

    /// Waits until every chassis that has ever connected has the flows for all changes so far.
    pub(crate) fn sync(&self) -> Result<()> {
        self.nbctl("--wait=hv sync").map(drop)
    }

    /// Gives a node its port on the join switch. The router sends it what is for the node's own
    /// addresses, and whatever its pods send out of the cluster.
    pub fn add_chassis(&self, chassis: &Chassis) -> Result<()> {
        let port = chassis.port();
        let group = port_group(&chassis.name);
        let mut commands = vec![
            format!("lsp-add {JOIN_SWITCH} {}", port.name()),
            format!(
                "set logical_switch_port {} addresses={}",
                port.name(),
                port.all_addresses(self.families)
            ),
            format!("pg-add {group}"),
        ];
        for family in self.families.iter() {
            let ip = IP.of(family);
            let reroute = format!("reroute {}", chassis.ovn0().of(family));
            let own = chassis.addresses.of(family);
            commands.push(format!("lr-policy-add {ROUTER} 30000 '{ip}.dst == {own}' {reroute}"));
            commands.push(format!("lr-policy-add {ROUTER} 29000 '{ip}.src == ${group}_{ip}' {reroute}"));
        }
        self.nbctl(&commands.join(" -- ")).map(drop)
    }

    /// Adds a pod's port, with port security, in place of any that had its addresses.
    pub fn add_port(&self, port: &LogicalPort, node: &str) -> Result<()> {
        let name = port.name();
        let addresses = port.all_addresses(self.families);
        self.nbctl(&format!(
            "--if-exists lsp-del {name} \
             -- --id=@port create logical_switch_port name={name} addresses={addresses} port_security={addresses} \
             -- add logical_switch {POD_SWITCH} ports @port -- add port_group {} ports @port",
            port_group(node)
        ))
        .map(drop)
    }

    pub(crate) fn remove_port(&self, port: &LogicalPort) -> Result<()> {
        self.nbctl(&format!("lsp-del {}", port.name())).map(drop)
    }

    /// Makes a port's outside traffic leave by another node. Kube-OVN does so as soon as a
    /// migration's target pod has a node.
    pub(crate) fn move_egress(&self, port: &LogicalPort, from: &str, to: &str) -> Result<()> {
        self.nbctl(&format!(
            "--id=@port get logical_switch_port {} -- remove port_group {} ports @port -- add port_group {} ports @port",
            port.name(),
            port_group(from),
            port_group(to)
        ))
        .map(drop)
    }

    /// Lets a second node bind the port. It stays shut there until the guest sends a RARP.
    pub(crate) fn begin_migration(&self, port: &LogicalPort, from: &str, to: &str) -> Result<()> {
        let options = format!("requested-chassis={from},{to} activation-strategy=rarp");
        self.nbctl(&format!("lsp-set-options {} {options}", port.name())).map(drop)
    }

    /// Waits until the target of a migration has bound the port, and every chassis knows it.
    pub(crate) fn await_target(&self, port: &LogicalPort) -> Result<()> {
        self.sbctl(&format!("wait-until port_binding {} 'additional_chassis!=[]'", port.name()))?;
        self.sync()
    }

    /// Waits until the target of a migration has seen the guest's RARP.
    pub(crate) fn await_activation(&self, port: &LogicalPort) -> Result<()> {
        let activated = "'options:additional-chassis-activated!=\"\"'";
        self.sbctl(&format!("wait-until port_binding {} {activated}", port.name())).map(drop)
    }

    /// Leaves the port to the node that the guest runs on.
    pub(crate) fn end_migration(&self, port: &LogicalPort, node: &str) -> Result<()> {
        self.nbctl(&format!("lsp-set-options {} requested-chassis={node}", port.name())).map(drop)
    }

    /// Adds an ACL that drops those of a port's packets that match, and waits for it to hold.
    pub fn deny(&self, port: &LogicalPort, direction: Direction, matching: &str) -> Result<()> {
        let (direction, field) = match direction {
            Direction::Ingress => ("to-lport", "outport"),
            Direction::Egress => ("from-lport", "inport"),
        };
        let matching = format!("{field} == \"{}\" && {matching}", port.name());
        self.nbctl(&format!("--wait=hv acl-add {POD_SWITCH} {direction} 1000 '{matching}' drop")).map(drop)
    }
}

/// The ports whose outside traffic leaves by a node.
fn port_group(node: &str) -> String {
    format!("{POD_SWITCH}.{node}").replace('-', ".")
}

/// One router between the pods' switch and the nodes'.
fn topology(families: Families) -> String {
    let mut commands = vec![
        "set nb_global . options:use_ct_inv_match=false".to_owned(),
        format!("lr-add {ROUTER}"),
        format!("set logical_router {ROUTER} options:dynamic_neigh_routers=true"),
    ];
    let way_out = |it| format!("lr-route-add {ROUTER} {} {}", EVERYWHERE.of(it), JOIN.host(1).of(it));
    commands.extend(families.iter().map(way_out));
    for (switch, range) in [(JOIN_SWITCH, JOIN), (POD_SWITCH, PODS)] {
        let gateway = range.host(1);
        let networks =
            families.iter().map(|it| format!("{}/{}", gateway.of(it), range.of(it).prefix_len())).join(" ");
        commands.extend([
            format!("ls-add {switch}"),
            format!("lrp-add {ROUTER} {ROUTER}-{switch} {} {networks}", mac_of(gateway.v4)),
            format!("lsp-add {switch} {switch}-{ROUTER}"),
            format!(
                "set logical_switch_port {switch}-{ROUTER} type=router addresses=router \
                 options:router-port={ROUTER}-{switch}"
            ),
        ]);
        let inside =
            |it| format!("lr-policy-add {ROUTER} 31000 '{}.dst == {}' allow", IP.of(it), range.of(it));
        commands.extend(families.iter().map(inside));
    }
    commands.join(" -- ")
}
