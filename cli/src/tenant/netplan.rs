//! A guest's routed addresses as a netplan file, and as cloud-init's user data that installs it.

use itertools::Itertools;
use mooring_api::routed::{Allocation, IPV4_GATEWAY, IPV6_GATEWAY};

const FILE: &str = "/etc/netplan/60-mooring.yaml";
/// Where pod, Service and node IPs lie. A tenant cannot read the cluster's own ranges.
const PRIVATE: [&str; 5] =
    ["10.0.0.0/8", "100.64.0.0/10", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16"];
/// For flows that have no source yet.
const OUTBOUND_TABLE: u8 = 100;
/// For packets from a routed address, even those to the cluster.
const ROUTED_TABLE: u8 = 101;
const MAIN_TABLE: u8 = 254;
/// Behind the default route of a pod network that has IPv6.
const IPV6_METRIC: u16 = 2048;

#[derive(Debug)]
pub(super) struct Guest {
    pub(super) interface: String,
    pub(super) addresses: Vec<Allocation>,
    /// The IPv4 address that new flows to the outside leave from.
    pub(super) source: Option<Allocation>,
}

fn indented(depth: usize, lines: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    lines.into_iter().map(|line| format!("{:depth$}{}\n", "", line.as_ref())).join("")
}

impl Guest {
    pub(super) fn netplan(&self) -> String {
        format!("# Save as {FILE} with mode 600, and run `netplan apply`.\n{}", self.network())
    }

    pub(super) fn cloud_init(&self) -> String {
        let head = [
            "#cloud-config",
            "write_files:",
            &format!("  - path: {FILE}"),
            "    permissions: \"0600\"",
            "    content: |",
        ];
        format!("{}{}runcmd:\n  - [netplan, apply]\n", indented(0, head), indented(6, self.network().lines()))
    }

    fn network(&self) -> String {
        let mut settings = vec!["dhcp4: true".to_owned()];
        for prefix in self.addresses.iter().filter(|it| it.prefix_length().is_some()) {
            settings.push(format!("# {prefix} needs nothing: SLAAC gives the guest an address and a route."));
            settings.push(format!(
                "# To use more of it, list each under addresses, as \"{}10/128\".",
                prefix.first()
            ));
        }
        if self.addresses.iter().any(|it| it.first().is_ipv6()) {
            settings.push("accept-ra: true".into());
        }
        let addresses = self.singles().map(|it| format!("- \"{}\"", it.net())).collect();
        for (key, items) in
            [("addresses", addresses), ("routes", self.routes()), ("routing-policy", self.rules())]
        {
            if !items.is_empty() {
                settings.push(format!("{key}:"));
                settings.extend(items.iter().map(|item| format!("  {item}")));
            }
        }
        format!("network:\n  version: 2\n  ethernets:\n    {}:\n{}", self.interface, indented(6, settings))
    }

    fn singles(&self) -> impl Iterator<Item = &Allocation> {
        self.addresses.iter().filter(|it| it.prefix_length().is_none())
    }

    fn routes(&self) -> Vec<String> {
        let default = format!("to: 0.0.0.0/0, via: {IPV4_GATEWAY}, on-link: true");
        let mut routes = Vec::new();
        if let Some(source) = self.source {
            routes.push(format!(
                "# New flows leave from {source}, and those to private ranges from the pod IP."
            ));
            routes.push(format!("- {{{default}, from: {source}, table: {OUTBOUND_TABLE}}}"));
            routes.extend(
                PRIVATE.map(|range| format!("- {{to: {range}, type: throw, table: {OUTBOUND_TABLE}}}")),
            );
        }
        if self.singles().any(|it| it.first().is_ipv4()) {
            routes.push("# What a routed address sends goes straight to the node.".into());
            routes.push(format!("- {{{default}, table: {ROUTED_TABLE}}}"));
        }
        if self.singles().any(|it| it.first().is_ipv6()) {
            routes.push(format!("- {{to: \"::/0\", via: \"{IPV6_GATEWAY}\", metric: {IPV6_METRIC}}}"));
        }
        routes
    }

    fn rules(&self) -> Vec<String> {
        let rule = |from: &str, table: u8, priority: u8| {
            format!("- {{from: {from}, table: {table}, priority: {priority}}}")
        };
        let ipv4 = self.singles().filter(|it| it.first().is_ipv4());
        let mut rules = ipv4.map(|it| rule(&it.net().to_string(), ROUTED_TABLE, 100)).collect_vec();
        if self.source.is_some() {
            rules.push("# What the pod IP sends stays on the pod network.".into());
            rules.extend(PRIVATE.map(|range| rule(range, MAIN_TABLE, 101)));
            rules.push(rule("0.0.0.0/0", OUTBOUND_TABLE, 102));
        }
        rules
    }
}
