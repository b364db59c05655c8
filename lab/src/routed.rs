//! Routed addresses: their classes, the router's way to a prefix, and the guest's side.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use mooring_api::{
    Family,
    routed::{IPV4_GATEWAY, IPV6_GATEWAY},
};
use serde_json::Value;

use crate::{
    Guest, Lab,
    cluster::objects::{Edit, class},
    eventually,
    network::{
        addresses::{Dual, GUEST_HELD, GUEST_PREFIXES},
        fabric::{EVERYWHERE, flag},
    },
    traffic::End,
};

/// The routed class of single addresses in both families, announced by L2.
pub const ADDRESS_CLASS: &str = "guest-held";
/// The routed class of /64s, announced by route.
pub const PREFIX_CLASS: &str = "guest-prefixes";

pub const GATEWAY: Dual<IpAddr> = Dual { v4: IpAddr::V4(IPV4_GATEWAY), v6: IpAddr::V6(IPV6_GATEWAY) };
/// The guest's routing table for what it sends from a routed address.
const TABLE: u32 = 100;

impl Lab {
    /// Makes [`ADDRESS_CLASS`] and [`PREFIX_CLASS`]. The latter needs [`Self::start_bgp`] or [`Self::route_prefix`].
    pub async fn add_routed_classes(&self) -> Result<()> {
        let prefixes = class(PREFIX_CLASS, &[GUEST_PREFIXES])
            .with("spec.parameters.ipv6PrefixLength", 64)
            .with("spec.parameters.announce", "Route");
        for class in [class(ADDRESS_CLASS, &GUEST_HELD.both()), prefixes] {
            let class = class.with("spec.delivery", "Routed");
            eventually("classes are served", async || self.admin.apply(&class).await).await?;
        }
        Ok(())
    }

    /// Has `router` send an IPv6 prefix to a node.
    pub fn route_prefix(&self, prefix: IpNet, node: &str) -> Result<()> {
        self.router().ip(&format!("route replace {prefix} via {}", self.node(node)?.addresses().v6)).map(drop)
    }
}

impl Guest {
    /// Puts a routed address on `eth0`, and sends what comes from it to the node's gateway.
    pub fn hold(&self, address: IpAddr) -> Result<End> {
        let (family, range) = (Family::of(address), IpNet::from(address));
        self.add_address("eth0", range)?;
        let way_out =
            format!("route replace {} via {} dev eth0 onlink", EVERYWHERE.of(family), GATEWAY.of(family));
        // The last is for unbound sockets, where the pod network gives no route in this family.
        let commands =
            format!("rule add from {range} lookup {TABLE}\n{way_out} table {TABLE}\n{way_out} metric 2048");
        self.feed(&["ip", flag(family), "-batch", "-"], &commands).map(|_| self.at(address))
    }

    /// The addresses that router advertisements have given it, and that it still prefers.
    pub fn autoconfigured(&self) -> Result<Vec<IpAddr>> {
        let listing =
            self.sh("ip -6 -json addr show dev eth0 scope global dynamic -deprecated -tentative")?;
        let links: Value = serde_json::from_str(&listing)?;
        let addresses = links[0]["addr_info"].as_array().into_iter().flatten();
        addresses.filter_map(|it| it["local"].as_str()).map(|text| Ok(text.parse()?)).collect()
    }

    /// Waits until it has made itself an address in `prefix`, and has a default route by the node.
    pub async fn autoconfigures(&self, prefix: IpNet) -> Result<End> {
        eventually(&format!("{} has an address in {prefix}", self.name()), async || {
            let own = self.autoconfigured()?;
            let address =
                own.iter().find(|&it| prefix.contains(it)).with_context(|| format!("it has {own:?}"))?;
            let routes = self.sh("ip -6 route show default proto ra")?;
            ensure!(routes.contains(&format!("via {IPV6_GATEWAY} ")), "its advertised routes are {routes:?}");
            Ok(self.at(*address))
        })
        .await
    }
}
