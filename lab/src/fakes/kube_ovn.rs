//! What Kube-OVN's daemon keeps on a node: routes through `ovn0`, ipsets and iptables rules.
//!
//! The public functions give text, so that it can also be run on a node in a virtual machine.

use std::net::IpAddr;

use anyhow::Result;
use itertools::Itertools;
use mooring_api::Family;

use crate::{
    Host,
    network::{
        addresses::{Dual, Families, JOIN, PODS, SERVICES},
        fabric::flag,
        ovn::pod_route,
        routes,
    },
};

const SET_PREFIX: Dual<&str> = Dual { v4: "ovn40", v6: "ovn60" };

/// The route sweep, as input for `ip -batch`, from the output of `ip -4|-6 -json route show dev ovn0`.
/// It deletes every route that is neither link-scoped nor a Subnet's, whoever made it.
pub fn route_repairs(family: Family, node_ip: IpAddr, listing: &str) -> Result<String> {
    let listed = routes::parse(family, listing)?;
    let subnets = [PODS.of(family), JOIN.of(family)];
    let mut commands: String = listed
        .iter()
        .filter(|route| !route.has_link_scope && !route.is_link_local())
        .filter(|route| !subnets.contains(&route.destination))
        .map(|route| format!("route del {}\n", route.destination))
        .collect();
    if !listed.iter().any(|route| route.destination == PODS.of(family) && route.source == Some(node_ip)) {
        commands += &pod_route(family, node_ip);
    }
    Ok(commands)
}

pub(crate) fn sweep_routes(node: &Host, families: Families, node_ips: Dual<IpAddr>) -> Result<()> {
    for family in families.iter() {
        let listing = node.exec(&["ip", flag(family), "-json", "route", "show", "dev", "ovn0"])?;
        routes::apply(node, &route_repairs(family, node_ips.of(family), &listing)?)?;
    }
    Ok(())
}

/// The input of `ipset -exist restore`.
pub fn ipsets(other_nodes: &[Dual<IpAddr>]) -> String {
    let mut lines = String::new();
    for family in Family::ALL {
        let pods = PODS.of(family);
        let sets = [
            ("subnets", vec![pods, JOIN.of(family)]),
            ("subnets-nat", vec![pods]),
            ("subnets-distributed-gw", vec![pods]),
            ("services", vec![SERVICES.of(family)]),
            ("other-node", other_nodes.iter().map(|node| node.of(family).into()).collect()),
        ];
        for (name, members) in sets {
            let set = format!("{}{name}", SET_PREFIX.of(family));
            lines +=
                &format!("create {set} hash:net family {}\n", Dual { v4: "inet", v6: "inet6" }.of(family));
            lines.extend(members.iter().map(|member| format!("add {set} {member}\n")));
        }
    }
    lines
}

struct Chain {
    table: &'static str,
    name: &'static str,
    /// Each is spelt as `iptables-save` prints it.
    rules: Vec<String>,
}

impl Chain {
    fn is_own(&self) -> bool {
        self.name.starts_with("OVN-")
    }
}

fn chains(family: Family) -> Vec<Chain> {
    let prefix = SET_PREFIX.of(family);
    let is = |set: &str, side: &str| format!("-m set --match-set {prefix}{set} {side}");
    let not = |set: &str, side: &str| format!("-m set ! --match-set {prefix}{set} {side}");
    let from_subnet = is("subnets", "src");
    let accepts: Vec<_> = ["subnets", "services"]
        .into_iter()
        .cartesian_product(["src", "dst"])
        .map(|(set, side)| format!("{} -j ACCEPT", is(set, side)))
        .collect();
    let to_service =
        format!("-i ovn0 {from_subnet} {} -j MARK --set-xmark 0x4000/0x4000", is("services", "dst"));
    let source_nat = vec![
        "-m mark --mark 0x4000/0x4000 -j OVN-MASQUERADE".into(),
        // What the node routes from one pod to another.
        format!("{from_subnet} {} -j OVN-MASQUERADE", is("subnets", "dst")),
        // Node ports whose traffic policy is Local.
        format!("-m mark --mark 0x80000/0x80000 {} -j RETURN", is("subnets-distributed-gw", "dst")),
        "-m mark --mark 0x80000/0x80000 -j OVN-MASQUERADE".into(),
        // TCP that the node first sees in mid-stream.
        "-p tcp -m tcp --tcp-flags SYN NONE -m conntrack --ctstate NEW -j RETURN".into(),
        format!(
            "{} {} {} -j RETURN",
            not("subnets", "src"),
            not("other-node", "src"),
            is("subnets-nat", "dst")
        ),
        // The verdicts of a Subnet's NAT policy.
        "-m mark --mark 0x90001/0x90001 -j OVN-MASQUERADE".into(),
        "-m mark --mark 0x90002/0x90002 -j RETURN".into(),
        format!("{} {} -j OVN-MASQUERADE", is("subnets-nat", "src"), not("subnets", "dst")),
    ];
    let unmark = "-j MARK --set-xmark 0x0/0xffffffff";
    let stray_reset =
        format!("-p tcp {from_subnet} -m tcp --tcp-flags RST RST -m state --state INVALID -j DROP");
    let chain = |table, name, rules| Chain { table, name, rules };
    vec![
        chain("nat", "OVN-MASQUERADE", vec![unmark.into(), "-j MASQUERADE --random-fully".into()]),
        chain("nat", "OVN-PREROUTING", vec![to_service]),
        chain("nat", "OVN-POSTROUTING", source_nat),
        chain("nat", "PREROUTING", vec!["-j OVN-PREROUTING".into()]),
        chain("nat", "POSTROUTING", vec!["-j OVN-POSTROUTING".into()]),
        chain("mangle", "OVN-POSTROUTING", vec![stray_reset]),
        chain("mangle", "POSTROUTING", vec!["-j OVN-POSTROUTING".into()]),
        chain("filter", "INPUT", accepts.clone()),
        chain("filter", "FORWARD", accepts),
        chain("filter", "OUTPUT", vec![format!("-p udp -m udp --dport 6081 {unmark}")]),
    ]
}

/// The input of `iptables-restore --noflush`, for a node that has none of the rules.
pub fn iptables(family: Family) -> String {
    iptables_repairs(family, "")
}

/// Rewrites each of Kube-OVN's own chains that differs in the output of `iptables-save`, and puts
/// its missing rules at the head of the built-in chains.
fn iptables_repairs(family: Family, saved: &str) -> String {
    let mut script = String::new();
    for (table, chains) in &chains(family).into_iter().chunk_by(|chain| chain.table) {
        let heading = format!("*{table}");
        let section = saved.lines().skip_while(|line| *line != heading).take_while(|line| *line != "COMMIT");
        let section = section.collect_vec();
        let mut lines = String::new();
        for chain in chains {
            let name = chain.name;
            let append = format!("-A {name} ");
            let present = section.iter().filter_map(|line| line.strip_prefix(&append)).collect_vec();
            if !chain.is_own() {
                let missing = chain.rules.iter().filter(|rule| !present.contains(&rule.as_str()));
                lines.extend(missing.map(|rule| format!("-I {name} {rule}\n")));
            } else if present != chain.rules {
                lines += &format!(":{name} -\n");
                lines.extend(chain.rules.iter().map(|rule| format!("{append}{rule}\n")));
            }
        }
        if !lines.is_empty() {
            script += &format!("{heading}\n{lines}COMMIT\n");
        }
    }
    script
}

pub(crate) fn restore_iptables(node: &Host, families: Families) -> Result<()> {
    for family in families.iter() {
        let tool = Dual { v4: "iptables-nft", v6: "ip6tables-nft" }.of(family);
        let repairs = iptables_repairs(family, &node.exec(&[&format!("{tool}-save")])?);
        if !repairs.is_empty() {
            node.feed(&[&format!("{tool}-restore"), "--noflush"], &repairs)?;
        }
    }
    Ok(())
}
