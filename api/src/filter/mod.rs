//! The filter: which clients may reach a public address, on which ports, and where those lead in the guest.

mod ports;
mod rule;

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;
pub use ports::{InvalidPortRange, PortRange, Protocol, merge};
pub use rule::{InvalidRule, PortRule};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::Display;

use crate::{Family, limits, schema};

/// What an address allows. Replies to the workload's own flows always pass.
///
/// The default allows nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Filter {
    #[serde(default)]
    pub method: Method,
    /// The ports that `PortList` allows.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = limits::PORTS_PER_ADDRESS))]
    pub ports: Vec<PortRange>,
    /// Whether `PortList` allows echo requests.
    #[serde(default, rename = "allowICMP")]
    pub allow_icmp: bool,
    /// The allowed clients; empty means anyone. Ranges of one family close the other.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<schema::Cidr>", length(max = limits::SOURCE_RANGES_PER_ADDRESS))]
    pub source_ranges: Vec<IpNet>,
    /// The ports that are remapped or have clients of their own, under either method.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = limits::RULES_PER_ADDRESS), transform = schema::without_cel)]
    pub rules: Vec<PortRule>,
}

/// `WholeIP` allows every IP protocol, `PortList` only listed ports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Display)]
pub enum Method {
    WholeIP,
    #[default]
    PortList,
}

/// What a client sends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Port(Protocol, u16),
    Echo,
    /// Any other protocol.
    Other,
}

/// Why a filter refuses a call.
#[derive(Clone, Copy, Debug, PartialEq, Display)]
pub enum Refusal {
    SourceDenied,
    PortClosed,
}

/// Why entries make no filter.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Contradiction {
    #[error("the entries {0} and {1} overlap; give each public port one entry")]
    Overlap(PortRule, PortRule),
    #[error("the entry {0} leads past port 65535; lower its target")]
    PastLastPort(PortRule),
    #[error("there are {count} {what}, and at most {most} fit")]
    TooMany { what: &'static str, count: usize, most: usize },
}

impl Filter {
    /// Takes its ports and rules from `entries`. Plain ones may overlap each other, as they cannot disagree.
    pub fn with_entries(self, entries: impl IntoIterator<Item = PortRule>) -> Result<Self, Contradiction> {
        let (mut plain, rules): (Vec<_>, Vec<_>) =
            entries.into_iter().sorted().dedup().partition(PortRule::is_plain);
        plain.retain(|_| self.method == Method::PortList);
        let remapped =
            rules.iter().filter(|it| it.shift() != 0).map(|it| (it.port..=it.range().last()).len());
        let sources = self.source_ranges.len() + rules.iter().map(|it| it.source_ranges.len()).sum::<usize>();
        let most_sources = rules.iter().map(|it| it.source_ranges.len()).max().unwrap_or(0);
        for (what, count, most) in [
            ("ports", plain.len() + rules.len(), limits::PORTS_PER_ADDRESS),
            ("entries with a target or source ranges", rules.len(), limits::RULES_PER_ADDRESS),
            ("remapped ports", remapped.sum(), limits::REMAPPED_PORTS_PER_ADDRESS),
            ("source ranges in one entry", most_sources, limits::RANGES_PER_ENTRY),
            ("source ranges in all", sources, limits::SOURCE_RANGES_PER_ADDRESS),
        ] {
            if count > most {
                return Err(Contradiction::TooMany { what, count, most });
            }
        }
        for (at, rule) in rules.iter().enumerate() {
            if !rule.fits() {
                return Err(Contradiction::PastLastPort(rule.clone()));
            }
            if let Some(other) =
                rules[..at].iter().chain(&plain).find(|it| it.range().overlaps(&rule.range()))
            {
                return Err(Contradiction::Overlap(other.clone(), rule.clone()));
            }
        }
        Ok(Self { ports: plain.iter().map(PortRule::range).collect(), rules, ..self })
    }

    /// The one spelling of the filter for an address of `family`: sorted, with nothing overlapping or idle.
    pub fn normalised(&self, family: Family) -> Self {
        let mut source_ranges = clients_of(family, &self.source_ranges);
        source_ranges.retain(|range| range.prefix_len() > 0);
        let rules = rule::normalised(&self.rules, family);
        if self.method == Method::WholeIP {
            return Self { method: Method::WholeIP, source_ranges, rules, ..Self::default() };
        }
        let idle = self.rules.iter().filter(|rule| rule.is_plain()).map(PortRule::range);
        let mut ports = merge(&self.ports.iter().copied().chain(idle).collect_vec());
        for rule in &rules {
            ports = ports.into_iter().flat_map(|range| range.without(&rule.range())).collect();
        }
        Self { ports, source_ranges, rules, ..*self }
    }

    fn rule_for(&self, call: Call) -> Option<&PortRule> {
        let Call::Port(protocol, port) = call else { return None };
        self.rules.iter().find(|rule| rule.range().contains(protocol, port))
    }

    /// Who may make this call, if anyone may. Empty means all.
    pub fn clients(&self, call: Call) -> &[IpNet] {
        let own = self.rule_for(call).map(|rule| &rule.source_ranges).filter(|ranges| !ranges.is_empty());
        own.unwrap_or(&self.source_ranges)
    }

    pub fn is_open(&self, call: Call) -> bool {
        match call {
            _ if self.method == Method::WholeIP || self.rule_for(call).is_some() => true,
            Call::Port(protocol, port) => self.ports.iter().any(|range| range.contains(protocol, port)),
            Call::Echo => self.allow_icmp,
            Call::Other => false,
        }
    }

    /// Applies the filter to a client's call, and returns the call as it reaches the guest.
    pub fn judge(&self, client: IpAddr, call: Call) -> Result<Call, Refusal> {
        let clients = self.clients(call);
        if !clients.is_empty() && !clients.iter().any(|range| range.contains(&client)) {
            return Err(Refusal::SourceDenied);
        }
        self.is_open(call).then(|| self.delivered(call)).ok_or(Refusal::PortClosed)
    }

    pub fn delivered(&self, call: Call) -> Call {
        match (call, self.rule_for(call)) {
            (Call::Port(protocol, port), Some(rule)) => Call::Port(protocol, port.wrapping_add(rule.shift())),
            _ => call,
        }
    }

    /// What it allows, in a word or a list such as `tcp/443,tcp/2222:22,echo`.
    pub fn describe_ports(&self) -> String {
        let is_whole = self.method == Method::WholeIP;
        let entries =
            self.ports.iter().filter(|_| !is_whole).copied().map(PortRule::from).chain(self.rules.clone());
        let words = is_whole.then(|| "everything".into()).into_iter();
        let words = words.chain(entries.sorted().map(|entry| entry.to_string()));
        let list = words.chain((self.allow_icmp && !is_whole).then(|| "echo".into())).join(",");
        if list.is_empty() { "nothing".into() } else { list }
    }

    /// The clients that it allows, in a word or a list of CIDRs.
    pub fn describe_sources(&self) -> String {
        describe_clients(&self.source_ranges)
    }
}

pub fn describe_clients(ranges: &[IpNet]) -> String {
    match ranges {
        [] => "anyone".into(),
        [only] if only.addr().is_unspecified() && only.prefix_len() == only.max_prefix_len() => {
            "nobody".into()
        }
        _ => ranges.iter().join(","),
    }
}

/// Those of `ranges` that are of `family`, aggregated.
pub(crate) fn of_family(family: Family, ranges: &[IpNet]) -> Vec<IpNet> {
    IpNet::aggregate(&ranges.iter().copied().filter(|range| Family::of(range.addr()) == family).collect())
}

fn clients_of(family: Family, ranges: &[IpNet]) -> Vec<IpNet> {
    match of_family(family, ranges) {
        // Ranges of the other family close this one: no client has the unspecified address.
        own if own.is_empty() && !ranges.is_empty() => vec![family.unspecified().into()],
        own => own,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filter(method: Method, entries: &str) -> Result<Filter, String> {
        let entries = entries.split(',').map(|text| text.parse().unwrap());
        Filter { method, ..Filter::default() }.with_entries(entries).map_err(|error| error.to_string())
    }

    #[test]
    fn entries_that_could_disagree_are_refused_by_name() {
        for (entries, words) in [
            ("tcp/20-30,tcp/22@192.0.2.0/24", "tcp/20-30 and tcp/22@192.0.2.0/24 overlap"),
            ("tcp/2222:22,tcp/2222:23", "tcp/2222:22 and tcp/2222:23 overlap"),
            ("udp/1-10:65530", "udp/1-10:65530 leads past port 65535"),
            ("udp/1-2000:3000", "2000 remapped ports, and at most 1024"),
        ] {
            assert!(filter(Method::PortList, entries).unwrap_err().contains(words), "{entries}");
        }
        for entries in
            ["tcp/20-30,tcp/22", "tcp/22,tcp/2222:22,udp/2222", "tcp/1:2,tcp/1:2", "udp/1-10:65526"]
        {
            filter(Method::PortList, entries).unwrap();
        }
    }

    #[test]
    fn an_entrys_ranges_stand_in_for_the_addresss() {
        let [office, home] = ["192.0.2.7", "198.51.100.7"].map(|text| text.parse::<IpAddr>().unwrap());
        let mut filter = filter(Method::WholeIP, "tcp/2222:22@192.0.2.0/24,tcp/8000-8009:80").unwrap();
        filter.source_ranges = vec![home.into()];
        let tcp = |port| Call::Port(Protocol::Tcp, port);
        assert_eq!(filter.judge(office, tcp(2222)), Ok(tcp(22)));
        assert_eq!(filter.judge(home, tcp(2222)), Err(Refusal::SourceDenied));
        assert_eq!(filter.judge(office, tcp(8003)), Err(Refusal::SourceDenied));
        assert_eq!(filter.judge(home, tcp(8003)), Ok(tcp(83)));
        assert_eq!(filter.judge(home, tcp(22)), Ok(tcp(22)));
    }
}
