//! The fake of KubeVirt's bridge binding.
//!
//! ```text
//! node's veth ── eth0-nic ── k6t-eth0 ── tap0 ── cable ── eth0
//!                └─────── launcher pod ────┘              guest
//! ```
//!
//! `tap0` is a veth. The cable stands for QEMU: a migration plugs it into another pod, and the guest
//! keeps its carrier and its neighbours.

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use itertools::Itertools;

use crate::{
    Guest, Host, Lab, eventually,
    network::{
        addresses::Families,
        fabric::{add_address, bridge, filter_bridges, flag},
        routes,
    },
};

/// What KubeVirt renames the pod's `eth0` to.
pub(crate) const POD_LINK: &str = "eth0-nic";
const BRIDGE: &str = "k6t-eth0";
/// From which KubeVirt's DHCP server answers.
pub(crate) const BRIDGE_IP: &str = "169.254.75.10/32";

/// What lies between a guest and its node.
#[derive(Clone)]
pub(crate) struct Bridged {
    pub(crate) launcher: Host,
    cable: Host,
}

impl Lab {
    /// Starts a VM as [`Self::vm`] does, with its guest behind a bridge.
    pub async fn bridged_vm(&self, id: &str, node: &str) -> Result<Guest> {
        self.put_behind_bridge(self.vm(id, node).await?)
    }

    /// Cuts offloaded bursts into segments on a guest's last link. Behind a bridge, that outlasts a migration.
    pub fn segment_bursts_to(&self, guest: &Guest) -> Result<()> {
        match &guest.bridged {
            Some(bridged) => bridged.cable.sh("ethtool -K guest tx off"),
            None => self.node(&guest.node)?.exec(&["ethtool", "-K", &guest.port.name, "tx", "off"]),
        }
        .map(drop)
    }

    /// Makes a new pod the launcher of a guest, which takes over its MAC address, its IPs and its routes.
    pub fn put_behind_bridge(&self, pod: Guest) -> Result<Guest> {
        let launcher = pod.host.clone();
        let (mac, lease) = (launcher.mac("eth0")?, lease(&launcher, pod.families)?);
        let host = Host::new(&self.sandbox, pod.name())?;
        let cable = Host::new(&self.sandbox, "cable")?;
        filter_bridges(&cable, false)?;
        cable.sysctl("ipv6/conf/default/disable_ipv6", "1")?;
        host.connect("eth0", &cable, "guest", launcher.mtu("eth0")?)?;
        // With no ageing the bridge remembers nobody, and passes on every frame.
        cable.ip(
            &(bridge("cable") + "link set cable type bridge ageing_time 0\nlink set guest master cable")
        )?;
        host.ip(&format!("link set eth0 down\nlink set eth0 address {mac} up\n{lease}"))?;

        let bridged = Bridged { launcher, cable };
        bridged.bind(&pod.port.name)?;
        bridged.cable.ip(&format!("link set {} master cable", pod.port.name))?;
        let guest = Guest { host, bridged: Some(bridged), ..pod };
        self.state().guests.insert(guest.name().into(), guest.clone());
        Ok(guest)
    }
}

impl Guest {
    fn launcher(&self) -> Result<&Host> {
        Ok(&self.bridged.as_ref().context("the guest is behind no bridge")?.launcher)
    }

    /// Waits until the pod's bridge has made itself an address from a router advertisement.
    pub async fn bridge_autoconfigures(&self) -> Result<()> {
        let usable = format!("ip -6 addr show dev {BRIDGE} scope global dynamic -tentative");
        eventually("the pod's bridge has an address", async || {
            ensure!(!self.launcher()?.sh(&usable)?.is_empty());
            Ok(())
        })
        .await
    }

    /// Has the pod's bridge send ARP for the guest, as before KubeVirt's DHCP server answers a renewal.
    pub fn bridge_asks_for_guest(&self) -> Result<()> {
        self.launcher()?.ip(&format!("neigh add {} dev {BRIDGE} use", self.addresses.v4)).map(drop)
    }
}

impl Bridged {
    /// For a migration's target.
    pub(crate) fn with_new_launcher(&self, lab: &Lab) -> Result<Self> {
        Ok(Self { launcher: Host::new(&lab.sandbox, self.launcher.name())?, cable: self.cable.clone() })
    }

    /// Does to the launcher what virt-handler does. Its `tap0` ends at the cable as `socket`, not yet plugged in.
    ///
    /// The pod IPs stay on a dummy that is down. An empty bridge stands for it, since a kernel may lack dummies.
    /// As in KubeVirt the bridge keeps IPv6, so it too solicits routers and takes addresses from them.
    pub(crate) fn bind(&self, socket: &str) -> Result<()> {
        let launcher = &self.launcher;
        filter_bridges(launcher, false)?;
        launcher.sysctl("ipv4/conf/all/arp_ignore", "1")?;
        launcher.connect("tap0", &self.cable, socket, launcher.mtu("eth0")?)?;
        launcher.ip(&bridge(BRIDGE))?;
        let pod_ips = launcher.sh("ip -brief addr show dev eth0 scope global")?;
        let keep = |address| format!("addr add {address} dev eth0");
        launcher
            .ip(&format!(
                "addr flush dev eth0
            link set eth0 down
            link set eth0 name {POD_LINK} address {}
            link set {POD_LINK} master {BRIDGE} up
            link set {POD_LINK} type bridge_slave learning off
            link set tap0 master {BRIDGE}
            addr add {BRIDGE_IP} dev {BRIDGE}
            link add eth0 type bridge
            {}",
                launcher.mac(BRIDGE)?,
                pod_ips.split_whitespace().skip(2).map(keep).join("\n")
            ))
            .map(drop)
    }

    /// Moves the guest from one launcher's socket to another's.
    pub(crate) fn switch(&self, from: &str, to: &str) -> Result<()> {
        self.cable.ip(&format!("link set {from} nomaster\nlink set {to} master cable")).map(drop)
    }
}

/// The `ip` commands that give a guest what the pod network gave `pod`. KubeVirt hands over IPv4 by
/// DHCP, and leaves IPv6 to the guest's owner.
fn lease(pod: &Host, families: Families) -> Result<String> {
    let mut commands = Vec::new();
    for family in families.iter() {
        let show = |words: &str| pod.sh(&format!("ip {} {words}", flag(family)));
        for word in show("-brief addr show dev eth0 scope global")?.split_whitespace().skip(2) {
            let address: IpNet = word.parse()?;
            commands.push(add_address("eth0", address) + " noprefixroute");
        }
        let routes = routes::parse(family, &show("-json route show dev eth0")?)?;
        for route in routes.iter().filter(|it| !it.is_link_local()).sorted_by_key(|it| it.gateway) {
            let via = route.gateway.map(|gateway| format!("via {gateway} onlink")).unwrap_or_default();
            commands.push(format!("route replace {} dev eth0 {via}", route.destination));
        }
        let fixed = show("neigh show dev eth0 nud permanent")?.replace("PERMANENT", "dev eth0");
        commands.extend(fixed.lines().map(|neighbour| format!("neigh replace {neighbour}")));
    }
    Ok(commands.join("\n"))
}
