//! A fake of Cilium as the only CNI: native routing through the host's stack, its own IPAM,
//! iptables masquerading, and the proxy routes that Ingress, the Gateway API or encryption bring.
//!
//! nftables rules stand in for its BPF programs.

use std::net::{IpAddr, Ipv6Addr};

use anyhow::Result;
use mooring_api::Family;
use serde_json::{Value, json};

use super::{
    Nic, Plugin, Port,
    plain::{default_through, own_addresses},
    reconcilers::Reconciler,
};
use crate::{
    Host, Node,
    network::{
        addresses::{Dual, Families, PODS},
        fabric::{MTU, flag},
    },
};

/// The link-local address of `cilium_net`.
const PEER: IpAddr = IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0xc1));
const TO_PROXY_TABLE: u32 = 2004;
const FROM_PROXY_TABLE: u32 = 2005;

pub(super) struct Cilium;

impl Cilium {
    pub(super) fn new(nodes: &[Node]) -> Result<Self> {
        for node in nodes {
            add_host_device(node)?;
            node.families.iter().try_for_each(|family| add_proxy_routes(node, family))?;
            node.nft(PROGRAMS)?;
        }
        Ok(Self)
    }
}

/// The node's pods lie behind `cilium_host`, by a route whose IPv4 gateway is the node itself.
fn add_host_device(node: &Node) -> Result<()> {
    // Distributions turn the filter on. Cilium turns it off for `all` and for its own devices.
    node.sysctl("ipv4/conf/default/rp_filter", "2")?;
    node.sysctl("ipv4/conf/eth0/rp_filter", "2")?;
    node.connect("cilium_host", node, "cilium_net", MTU)?;
    for device in ["cilium_host", "cilium_net"] {
        node.sysctl(&format!("ipv4/conf/{device}/rp_filter"), "0")?;
        node.sysctl(&format!("ipv4/conf/{device}/accept_local"), "1")?;
    }
    let pods = node.pods();
    let Dual { v4, v6 } = pods.host(1);
    node.ip(&format!(
        "link set cilium_host arp off
        link set cilium_net arp off
        addr add {v4} dev cilium_host
        route add {v4} dev cilium_host proto kernel
        route add {} via {v4} dev cilium_host src {v4} proto kernel",
        pods.v4
    ))?;
    if node.families == Families::Both {
        node.ip(&format!(
            "addr add {PEER}/64 dev cilium_net nodad
            addr add {v6} dev cilium_host nodad
            route add {} dev cilium_host src {v6} proto kernel",
            pods.v6
        ))?;
    }
    Ok(())
}

/// Cilium moves the rule for local addresses from 0 to 100, and puts its own before that.
fn add_proxy_routes(node: &Node, family: Family) -> Result<()> {
    let gateway = Dual { v4: node.pods().host(1).v4, v6: PEER }.of(family);
    let commands = format!(
        "rule add pref 100 lookup local proto kernel
        rule del pref 0
        rule add pref 9 fwmark 0x200/0xf00 lookup {TO_PROXY_TABLE} proto kernel
        rule add pref 10 fwmark 0xa00/0xf00 lookup {FROM_PROXY_TABLE} proto kernel
        rule add pref 10 fwmark 0xb00/0xf00 lookup {FROM_PROXY_TABLE} proto kernel
        route add local default dev lo table {TO_PROXY_TABLE} proto kernel
        route add {gateway} dev cilium_host table {FROM_PROXY_TABLE} proto kernel
        route add default via {gateway} dev cilium_host table {FROM_PROXY_TABLE} proto kernel"
    );
    node.feed(&["ip", flag(family), "-batch", "-"], &commands).map(drop)
}

/// Cilium's connection tracker drops the protocols that it does not know, in both directions.
const PROGRAMS: &str = "table netdev cilium_bpf {
    chain known_protocols {
        meta protocol { ip, ip6 } meta l4proto != { tcp, udp, icmp, ipv6-icmp } drop
    }
    chain deliver {
    }
    chain to_pods {
        type filter hook ingress device cilium_net priority filter; policy drop
        jump known_protocols
        jump deliver
    }
}\n";

impl Plugin for Cilium {
    fn port(&self, node: &Node, number: u32) -> Port {
        Port { host: Host::clone(node), name: format!("lxc{}x{number}", node.number) }
    }

    fn add(&self, nic: Nic) -> Result<()> {
        let Nic { pod, name, addresses: Dual { v4, v6 }, node, peer } = nic;
        pod.connect(name, node, peer, MTU)?;
        node.sysctl(&format!("ipv4/conf/{peer}/rp_filter"), "0")?;
        let gateway = node.pods().host(1);
        let node_mac = node.mac(peer)?;
        // Cilium's program answers for the gateway.
        let answers = node
            .families
            .each(|family| format!("neigh add {} dev {name} lladdr {node_mac}", gateway.of(family)));
        pod.ip(&(own_addresses(nic, gateway) + &answers))?;

        // What a pod sends must bear its own address, and enters the stack marked with its identity.
        let deliver = format!("ether saddr set {node_mac} ether daddr set {} fwd to {peer}", pod.mac(name)?);
        node.nft(&format!(
            "table netdev cilium_bpf {{
                chain from_{peer} {{
                    type filter hook ingress device {peer} priority filter
                    jump known_protocols
                    ip saddr != {v4} drop
                    ip6 saddr != {v6} drop
                    meta mark set 0x30390f00
                }}
            }}
            insert rule netdev cilium_bpf deliver ip daddr {v4} {deliver}
            insert rule netdev cilium_bpf deliver ip6 daddr {v6} {deliver}\n"
        ))
        .map(drop)
    }

    fn route_out(&self, nic: Nic) -> Result<()> {
        nic.pod.ip(&default_through(nic, nic.node.pods().host(1))).map(drop)
    }

    fn reconcilers(&self, node: &Node) -> Vec<Reconciler> {
        let Dual { v4, v6 } = node.pods();
        let rules = format!(
            "table inet cilium {{
                chain CILIUM_OUTPUT {{
                    type filter hook output priority filter
                    meta mark set meta mark & 0xfffff0ff | 0xc00
                }}
                chain CILIUM_POST_nat {{
                    type nat hook postrouting priority srcnat
                    oifname \"cilium_*\" return
                    ip saddr {v4} ip daddr != {} masquerade
                    ip6 saddr {v6} ip6 daddr != {} masquerade
                }}
            }}\n",
            PODS.v4, PODS.v6
        );
        vec![Reconciler::keep_table("inet cilium".into(), rules)]
    }

    fn objects(&self, families: Families, nodes: &[Node]) -> Vec<Value> {
        let config = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"namespace": "kube-system", "name": "cilium-config"},
            "data": {
                "ipam": "cluster-pool",
                "routing-mode": "native",
                "enable-bpf-masquerade": "false",
                "kube-proxy-replacement": "false",
            },
        });
        let cilium_node = |node: &Node| {
            json!({
                "apiVersion": "cilium.io/v2",
                "kind": "CiliumNode",
                "metadata": {"name": node.name()},
                "spec": {"ipam": {"podCIDRs": families.pick(node.pods())}},
            })
        };
        nodes.iter().map(cilium_node).chain([config]).collect()
    }
}
