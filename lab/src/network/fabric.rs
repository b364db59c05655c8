//! The network around the cluster: `client`, `router`, and the switches that nodes plug into.

use std::{net::IpAddr, path::Path, sync::Arc};

use anyhow::{Result, ensure};
use ipnet::IpNet;
use mooring_api::Family;

use crate::{
    Host,
    network::{
        addresses::{
            CLIENT, CROWD, Dual,
            Families::{self, Both},
            GUEST_HELD, LAN, OUTSIDE, PUBLIC, SECOND_PUBLIC, in_subnet,
        },
        sandbox::Sandbox,
    },
    wait::blocking,
};

pub(crate) const MTU: u16 = 1500;
/// The destination of a default route.
pub(crate) const EVERYWHERE: Dual<&str> = Dual { v4: "0.0.0.0/0", v6: "::/0" };

pub(crate) struct Fabric {
    pub(crate) client: Host,
    pub(crate) router: Host,
    pub(crate) switch: Host,
}

impl Fabric {
    pub(crate) fn new(sandbox: &Arc<Sandbox>) -> Result<Self> {
        let host = |name| Host::new(sandbox, name);
        let (client, router, switch) = (host("client")?, host("router")?, host("switch")?);
        forward(&router)?;
        filter_bridges(&switch, false)?;
        switch.ip(&(bridge("lan") + &bridge("second")))?;

        client.connect("eth0", &router, "outside", MTU)?;
        client.ip(&(Both.assign("eth0", CLIENT, OUTSIDE) + &Both.default_routes(OUTSIDE.host(1))))?;
        client.ip(&Both.each(|family| format!("route add local {} dev lo", CROWD.of(family))))?;
        // IPv6 lets curl and ssh bind an address of that route only so.
        client.sysctl("ipv6/ip_nonlocal_bind", "1")?;
        router.ip(&(Both.assign("outside", OUTSIDE.host(1), OUTSIDE) + &Both.routes(CROWD, CLIENT)))?;

        let fabric = Self { client, router, switch };
        fabric.plug(&fabric.router, "lan", "lan")?;
        fabric.router.ip(&Both.assign("lan", LAN.host(1), LAN))?;
        let on_link =
            |range: Dual<IpNet>| Both.each(|family| format!("route add {} dev lan", range.of(family)));
        fabric.router.ip(&[PUBLIC, GUEST_HELD].map(on_link).concat())?;
        fabric.plug(&fabric.router, "second", "second")?;
        fabric.router.ip(&Both.assign("second", SECOND_PUBLIC.host(1), SECOND_PUBLIC))?;
        // As a provider would, so that a packet which takes the wrong uplink is lost.
        let Dual { v4, v6 } = SECOND_PUBLIC;
        fabric.router.sink("lan", &format!("ip saddr {v4}"))?;
        fabric.router.sink("lan", &format!("ip6 saddr {v6}"))?;
        Ok(fabric)
    }

    /// Puts `host` on the LAN, through its `eth0`.
    pub(crate) fn join(&self, host: &Host, addresses: Dual<IpAddr>) -> Result<()> {
        self.plug(host, "eth0", "lan")?;
        host.ip(&(Both.assign("eth0", addresses, LAN) + &Both.default_routes(LAN.host(1)))).map(drop)
    }

    pub(crate) fn plug(&self, host: &Host, interface: &str, segment: &str) -> Result<()> {
        let port = format!("{}-{segment}", host.name());
        host.connect(interface, &self.switch, &port, MTU)?;
        self.switch.ip(&format!("link set {port} master {segment}")).map(drop)
    }
}

/// Makes `host` a router whose ICMP errors are not rate-limited, so that tests may repeat quickly.
pub(crate) fn forward(host: &Host) -> Result<()> {
    host.sysctl("ipv4/ip_forward", "1")?;
    host.sysctl("ipv6/conf/all/forwarding", "1")?;
    host.sysctl("ipv4/icmp_ratelimit", "0")?;
    host.sysctl("ipv6/icmp/ratelimit", "0")
}

/// Says whether bridged packets cross the IP hooks. Without `br_netfilter` they never do.
pub(crate) fn filter_bridges(host: &Host, on: bool) -> Result<()> {
    if on || Path::new("/proc/sys/net/bridge").exists() {
        let value = u8::from(on).to_string();
        host.sysctl("bridge/bridge-nf-call-iptables", &value)?;
        host.sysctl("bridge/bridge-nf-call-ip6tables", &value)?;
    }
    Ok(())
}

/// The option that gives `ip` a family.
pub(crate) fn flag(family: Family) -> &'static str {
    Dual { v4: "-4", v6: "-6" }.of(family)
}

/// A bridge with a set MAC address, which would otherwise change as ports come and go.
pub(crate) fn bridge(name: &str) -> String {
    let [a, b, c, d] = rand::random::<[u8; 4]>();
    format!("link add {name} address 02:00:{a:02x}:{b:02x}:{c:02x}:{d:02x} up type bridge mcast_snooping 0\n")
}

/// Scripts for `ip -batch`.
impl Families {
    /// One line for each family.
    pub(crate) fn each(self, line: impl Fn(Family) -> String) -> String {
        self.iter().map(|family| line(family) + "\n").collect()
    }

    pub(crate) fn assign(self, interface: &str, addresses: Dual<IpAddr>, link: Dual<IpNet>) -> String {
        self.each(|family| add_address(interface, in_subnet(addresses.of(family), link.of(family))))
    }

    pub(crate) fn routes<T: Copy + std::fmt::Display>(self, to: Dual<T>, via: Dual<IpAddr>) -> String {
        self.each(|family| format!("route replace {} via {}", to.of(family), via.of(family)))
    }

    pub(crate) fn default_routes(self, via: Dual<IpAddr>) -> String {
        self.routes(EVERYWHERE, via)
    }
}

/// The `ip` command for an address that can be a source at once. Without `nodad`, even where `accept_dad` is 0,
/// an IPv6 address is tentative until a kernel worker has run.
pub fn add_address(interface: &str, address: impl Into<IpNet>) -> String {
    let address = address.into();
    let at_once = if address.addr().is_ipv6() { " nodad" } else { "" };
    format!("addr replace {address} dev {interface}{at_once}")
}

impl Host {
    /// Returns once the host answers for the address.
    pub fn add_address(&self, interface: &str, address: impl Into<IpNet>) -> Result<()> {
        self.ip(&add_address(interface, address))?;
        self.await_ipv6(interface)
    }

    /// Waits until an interface answers for all its IPv6 addresses, with a link-local one among them.
    /// One kernel worker sees to that for all namespaces, and it falls behind on a busy machine.
    pub(crate) fn await_ipv6(&self, interface: &str) -> Result<()> {
        let show = format!("addr show dev {interface}\nroute show table local dev {interface}");
        blocking(&format!("{interface} of {} answers in IPv6", self.name()), || {
            let shown = self.feed(&["ip", "-6", "-batch", "-"], &show)?;
            let mut addresses =
                shown.lines().filter_map(|line| line.trim().strip_prefix("inet6 ")?.split_once('/'));
            let are_routed = addresses.all(|(address, _)| shown.contains(&format!("local {address} ")));
            ensure!(are_routed && shown.contains("local fe80:"), "{shown}");
            Ok(())
        })
    }
}
