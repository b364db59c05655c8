//! Which of a workload's own flows leave from an address other than its primary.

use std::{fmt, str::FromStr};

use ipnet::IpNet;
use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Family,
    filter::{InvalidRule, PortRange, Protocol, of_family},
    limits,
    range::{self, parse_cidr},
    schema,
};

/// New outbound flows that match all that is given.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.protocol) || has(self.port) || (has(self.to) && size(self.to) > 0)",
    "message": "set protocol, port or to; for all flows, set egress: Primary",
}, {
    "rule": "!has(self.endPort) || (has(self.port) && self.endPort >= self.port)",
    "message": "endPort needs port, and must not be below it",
}]))]
pub struct EgressRule {
    /// Absent means TCP with a port, and every protocol without.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub protocol: Option<Protocol>,
    /// The peer's port, or the first of its range.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 1, max = 65535))]
    pub port: Option<u16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 1, max = 65535))]
    pub end_port: Option<u16>,
    /// The peers' CIDRs; empty means anyone outside the cluster.
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "range::written_cidrs")]
    #[schemars(with = "Vec<schema::WrittenCidr>", length(max = limits::RANGES_PER_EGRESS_RULE))]
    pub to: Vec<IpNet>,
}

impl EgressRule {
    /// `ports` is as [`Self::ports`] gives it.
    pub fn new(ports: Option<PortRange>, to: Vec<IpNet>) -> Self {
        let listed = ports.filter(|range| range.port > 0);
        Self {
            protocol: ports.map(|range| range.protocol),
            port: listed.map(|range| range.port),
            end_port: listed.and_then(|range| range.end_port),
            to,
        }
    }

    /// `None` for every protocol. All of one protocol is the range from 0.
    pub fn ports(&self) -> Option<PortRange> {
        match self.port {
            Some(first) => Some(PortRange::new(
                self.protocol.unwrap_or_default(),
                first,
                self.end_port.unwrap_or(first).max(first),
            )),
            None => self.protocol.map(|protocol| PortRange::new(protocol, 0, u16::MAX)),
        }
    }

    /// Its one spelling for an address of `family`, unless it names peers only of the other.
    pub fn normalised(&self, family: Family) -> Option<Self> {
        let mut to = of_family(family, &self.to);
        if to.is_empty() && (!self.to.is_empty() || self.ports().is_none()) {
            return None;
        }
        to.retain(|range| range.prefix_len() > 0 || self.ports().is_none());
        Some(Self::new(self.ports(), to))
    }
}

/// What leaves from an address, such as `primary` or `tcp/25`. Empty if nothing does.
pub fn describe(is_primary: bool, rules: &[EgressRule]) -> String {
    is_primary.then(|| "primary".into()).into_iter().chain(rules.iter().map(ToString::to_string)).join(",")
}

/// Writes `tcp/25`, `udp@192.0.2.0/24` or `@192.0.2.0/24@198.51.100.0/24`.
impl fmt::Display for EgressRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ports() {
            Some(all) if all.port == 0 => write!(f, "{}", all.protocol)?,
            Some(ports) => write!(f, "{ports}")?,
            None => {}
        }
        self.to.iter().try_for_each(|range| write!(f, "@{range}"))
    }
}

/// Reads what `Display` writes, or a CIDR alone, in any letter case and with any spaces.
impl FromStr for EgressRule {
    type Err = InvalidRule;

    fn from_str(text: &str) -> Result<Self, InvalidRule> {
        let mut parts = text.split('@').peekable();
        let is_cidr = |part: &&str| {
            part.contains(['.', ':']) && !part.trim().starts_with(['t', 'T', 'u', 'U', 's', 'S'])
        };
        let ports = parts.next_if(|part| !is_cidr(part)).map(str::trim);
        let ports = ports.filter(|ports| !ports.is_empty() || !text.contains('@')).map(|ports| {
            ports.parse().map(|protocol| PortRange::new(protocol, 0, u16::MAX)).or_else(|_| ports.parse())
        });
        Ok(Self::new(ports.transpose()?, parts.map(parse_cidr).try_collect()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_spelling_gives_the_same_rule() {
        for (written, clean) in [
            (" TCP / 25\r\n", "tcp/25"),
            ("Udp @ 2001:0DB8::/32", "udp@2001:db8::/32"),
            ("192.0.2.0/24@fd00::1", "@192.0.2.0/24@fd00::1/128"),
            ("@192.0.2.7", "@192.0.2.7/32"),
        ] {
            assert_eq!(written.parse::<EgressRule>().unwrap().to_string(), clean);
        }
        for wrong in ["", "@", "tcp/0", "smtp", "tcp/25:26", "192.0.2.1/24"] {
            assert!(wrong.parse::<EgressRule>().is_err(), "{wrong}");
        }
    }
}
