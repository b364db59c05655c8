//! A fake of Calico with no overlay: a veth for each pod, proxy ARP, its own IPAM, and Felix's
//! marks and route removal.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::Result;
use mooring_api::Family;
use serde_json::{Value, json};

use super::{
    Nic, Plugin, Port,
    plain::{default_through, own_addresses, route_in},
    reconcilers::{Input, Reconciler},
};
use crate::{
    Host, Node,
    network::{
        addresses::{Dual, Families, PODS},
        fabric::{MTU, flag},
        routes::{self, Route},
    },
};

/// Every pod's gateway. Nobody has the first, so the node answers by proxy ARP. The second follows
/// from [`MAC`].
const GATEWAY: Dual<IpAddr> = Dual {
    v4: IpAddr::V4(Ipv4Addr::new(169, 254, 1, 1)),
    v6: IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0xecee, 0xeeff, 0xfeee, 0xeeee)),
};
/// Of the node's end of every veth.
const MAC: &str = "ee:ee:ee:ee:ee:ee";

pub(super) struct Calico;

impl Calico {
    pub(super) fn new(nodes: &[Node]) -> Result<Self> {
        for node in nodes {
            node.ip(&node
                .families
                .each(|family| format!("route add blackhole {} proto bird", node.pods().of(family))))?;
        }
        Ok(Self)
    }
}

impl Plugin for Calico {
    fn port(&self, node: &Node, number: u32) -> Port {
        Port { host: Host::clone(node), name: format!("cali{}x{number}", node.number) }
    }

    fn add(&self, nic: Nic) -> Result<()> {
        let Nic { pod, name, node, peer, .. } = nic;
        pod.connect(name, node, peer, MTU)?;
        node.ip(&format!("link set {peer} down\nlink set {peer} address {MAC} up"))?;
        for (setting, value) in [
            ("ipv4/conf/*/route_localnet", "1"),
            ("ipv4/conf/*/proxy_arp", "1"),
            ("ipv4/neigh/*/proxy_delay", "0"),
            ("ipv6/conf/*/proxy_ndp", "1"),
        ] {
            node.sysctl(&setting.replace('*', peer), value)?;
        }
        pod.ip(&own_addresses(nic, GATEWAY))?;
        route_in(nic, node)
    }

    fn route_out(&self, nic: Nic) -> Result<()> {
        nic.pod.ip(&default_through(nic, GATEWAY)).map(drop)
    }

    fn reconcilers(&self, _node: &Node) -> Vec<Reconciler> {
        let tables = [("ip", PODS.v4), ("ip6", PODS.v6)].map(|(ip, pool)| {
            // Felix owns the upper half of the mark, and keeps its verdicts there.
            let rules = format!(
                "table {ip} calico {{
                    chain raw-cali-PREROUTING {{
                        type filter hook prerouting priority raw
                        meta mark set meta mark & 0xfff0ffff
                        iifname \"cali*\" meta mark set meta mark | 0x40000
                        iifname \"cali*\" fib saddr . mark . iif oif missing drop
                    }}
                    chain filter-cali-FORWARD {{
                        type filter hook forward priority filter
                        meta mark set meta mark & 0xfff1ffff | 0x10000
                    }}
                    chain nat-cali-POSTROUTING {{
                        type nat hook postrouting priority srcnat
                        {ip} saddr {pool} {ip} daddr != {pool} masquerade fully-random
                    }}
                }}\n"
            );
            Reconciler::keep_table(format!("{ip} calico"), rules)
        });
        tables.into_iter().chain([Reconciler::new(Input::Routes, remove_foreign_routes)]).collect()
    }

    fn objects(&self, families: Families, _nodes: &[Node]) -> Vec<Value> {
        let pool = |family: Family| {
            json!({
                "apiVersion": "crd.projectcalico.org/v1",
                "kind": "IPPool",
                "metadata": {"name": format!("default-{family}-ippool").to_lowercase()},
                "spec": {"cidr": PODS.of(family), "natOutgoing": true},
            })
        };
        families.iter().map(pool).collect()
    }
}

/// Felix takes every route of the main table on a pod's veth for its own, and keeps only the pod's.
fn remove_foreign_routes(node: &Host) -> Result<()> {
    for family in Family::ALL {
        let listed = routes::parse(family, &node.exec(&["ip", flag(family), "-json", "route", "show"])?)?;
        let is_foreign = |route: &&Route| {
            let is_pods = route.gateway.is_none() && PODS.of(family).contains(&route.destination);
            route.device.starts_with("cali") && !is_pods && !route.is_link_local()
        };
        let removal = |route: &Route| format!("route del {} dev {}\n", route.destination, route.device);
        routes::apply(node, &listed.iter().filter(is_foreign).map(removal).collect::<String>())?;
    }
    Ok(())
}
