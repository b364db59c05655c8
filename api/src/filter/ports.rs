//! Protocols and ranges of ports.

use std::{fmt, str::FromStr};

use itertools::Itertools;
use k8s_openapi::api::core::v1::ServicePort;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

/// A transport protocol with ports.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    Display,
    EnumString,
)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    /// Its number in an IP header.
    pub fn number(self) -> u8 {
        match self {
            Self::Tcp => 6,
            Self::Udp => 17,
            Self::Sctp => 132,
        }
    }

    pub fn from_number(number: u8) -> Option<Self> {
        [Self::Tcp, Self::Udp, Self::Sctp].into_iter().find(|protocol| protocol.number() == number)
    }
}

/// One port, or the ports from `port` to `endPort`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.endPort) || self.endPort >= self.port",
    "message": "endPort must not be below port",
}]))]
pub struct PortRange {
    #[serde(default)]
    pub protocol: Protocol,
    #[schemars(with = "i32", range(min = 1, max = 65535))]
    pub port: u16,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 1, max = 65535))]
    pub end_port: Option<u16>,
}

impl PortRange {
    pub fn new(protocol: Protocol, first: u16, last: u16) -> Self {
        Self { protocol, port: first, end_port: (last != first).then_some(last) }
    }

    pub fn last(&self) -> u16 {
        self.end_port.unwrap_or(self.port)
    }

    pub fn contains(&self, protocol: Protocol, port: u16) -> bool {
        self.protocol == protocol && (self.port..=self.last()).contains(&port)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.protocol == other.protocol && self.port <= other.last() && other.port <= self.last()
    }

    /// The parts that lie below and above `hole`.
    pub fn without(self, hole: &Self) -> Vec<Self> {
        if !self.overlaps(hole) {
            return vec![self];
        }
        let below = (self.port < hole.port).then(|| Self::new(self.protocol, self.port, hole.port - 1));
        let above =
            (hole.last() < self.last()).then(|| Self::new(self.protocol, hole.last() + 1, self.last()));
        below.into_iter().chain(above).collect()
    }
}

/// Writes `tcp/22` or `udp/30000-30100`.
impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.protocol, self.port)?;
        self.end_port.map_or(Ok(()), |last| write!(f, "-{last}"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} is not a port from 1 to 65535 with its protocol; write one such as udp/51820 or tcp/30000-30100"
)]
pub struct InvalidPortRange(String);

/// Reads what `Display` writes, in any letter case and with any spaces.
impl FromStr for PortRange {
    type Err = InvalidPortRange;

    fn from_str(text: &str) -> Result<Self, InvalidPortRange> {
        let port = |text: &str| text.trim().parse().ok().filter(|&port: &u16| port > 0);
        let parse = || {
            let (protocol, ports) = text.split_once('/')?;
            let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
            let protocol = protocol.trim().parse().ok()?;
            let first = port(first)?;
            let last = port(last)?;
            (first <= last).then(|| Self::new(protocol, first, last))
        };
        parse().ok_or_else(|| InvalidPortRange(text.into()))
    }
}

impl TryFrom<&ServicePort> for PortRange {
    type Error = InvalidPortRange;

    fn try_from(port: &ServicePort) -> Result<Self, InvalidPortRange> {
        format!("{}/{}", port.protocol.as_deref().unwrap_or("TCP"), port.port).parse()
    }
}

/// Sorted, with nothing that overlaps or touches.
pub fn merge(ports: &[PortRange]) -> Vec<PortRange> {
    ports
        .iter()
        .filter(|range| range.port <= range.last())
        .map(|range| PortRange::new(range.protocol, range.port, range.last()))
        .sorted()
        .coalesce(|a, b| {
            if a.protocol == b.protocol && b.port.saturating_sub(1) <= a.last() {
                Ok(PortRange::new(a.protocol, a.port, a.last().max(b.last())))
            } else {
                Err((a, b))
            }
        })
        .collect()
}
