//! One entry of a port list, which may lead to another port and have clients of its own.

use std::{fmt, ops::DerefMut, str::FromStr};

use derive_more::Deref;
use ipnet::IpNet;
use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{InvalidPortRange, PortRange, clients_of};
use crate::{
    Family, limits,
    range::{self, ParseError, parse_cidr},
    schema,
};

/// One public port, or those from `port` to `endPort`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, Deref)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.endPort) || self.endPort >= self.port",
    "message": "endPort must not be below port",
}, {
    "rule": "!has(self.endPort) || !has(self.targetPort) || self.targetPort + self.endPort - self.port <= 65535",
    "message": "the range would lead past port 65535: lower targetPort",
}]))]
pub struct PortRule {
    #[serde(flatten)]
    #[deref]
    pub public: PortRange,
    /// The guest's port, or the first of its range. Absent means the same port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 1, max = 65535))]
    pub target_port: Option<u16>,
    /// The clients that may call these ports, in place of the address's.
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "range::written_cidrs")]
    #[schemars(with = "Vec<schema::WrittenCidr>", length(max = limits::RANGES_PER_ENTRY))]
    pub source_ranges: Vec<IpNet>,
}

impl PortRule {
    /// `shift` is as [`Self::shift`] gives it.
    pub fn new(public: PortRange, shift: u16, source_ranges: Vec<IpNet>) -> Self {
        Self { public, target_port: (shift != 0).then(|| public.port.wrapping_add(shift)), source_ranges }
    }

    pub fn range(&self) -> PortRange {
        PortRange::new(self.protocol, self.port, self.public.last())
    }

    /// What to add to a public port, wrapping, to get the guest's.
    pub fn shift(&self) -> u16 {
        self.target_port.unwrap_or(self.port).wrapping_sub(self.port)
    }

    /// Whether it only opens its ports.
    pub fn is_plain(&self) -> bool {
        self.shift() == 0 && self.source_ranges.is_empty()
    }

    /// The same for other public ports.
    pub fn narrowed_to(&self, range: PortRange) -> Self {
        Self::new(range, self.shift(), self.source_ranges.clone())
    }

    pub(super) fn fits(&self) -> bool {
        let more = self.range().last().checked_sub(self.port);
        more.and_then(|more| self.target_port.unwrap_or(self.port).checked_add(more)).is_some()
    }
}

impl DerefMut for PortRule {
    fn deref_mut(&mut self) -> &mut PortRange {
        &mut self.public
    }
}

impl From<PortRange> for PortRule {
    fn from(range: PortRange) -> Self {
        Self::new(range, 0, Vec::new())
    }
}

/// Without the plain ones. Of two that overlap, the first counts.
pub(super) fn normalised(rules: &[PortRule], family: Family) -> Vec<PortRule> {
    let mut kept = Vec::<PortRule>::new();
    for rule in rules.iter().filter(|rule| rule.fits() && !rule.is_plain()) {
        if !kept.iter().any(|earlier| earlier.range().overlaps(&rule.range())) {
            kept.push(PortRule::new(rule.range(), rule.shift(), clients_of(family, &rule.source_ranges)));
        }
    }
    let join = |a: PortRule, b: PortRule| {
        let joined = a.narrowed_to(PortRange::new(a.protocol, a.port, b.range().last()));
        let is_alike = (a.protocol, a.shift(), &a.source_ranges) == (b.protocol, b.shift(), &b.source_ranges);
        if is_alike && a.range().last() + 1 == b.port && joined.fits() { Ok(joined) } else { Err((a, b)) }
    };
    kept.into_iter().sorted().coalesce(join).collect()
}

/// Writes `tcp/443`, or `tcp/2222:22@192.0.2.0/24@198.51.100.0/24`.
impl fmt::Display for PortRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.range())?;
        self.target_port.map_or(Ok(()), |target| write!(f, ":{target}"))?;
        self.source_ranges.iter().try_for_each(|range| write!(f, "@{range}"))
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum InvalidRule {
    #[error(transparent)]
    Ports(#[from] InvalidPortRange),
    #[error(
        "{0:?} is not the guest's port, or a range as long as the public one; write one such as tcp/2222:22"
    )]
    Target(String),
    #[error(transparent)]
    Range(#[from] ParseError),
}

/// Reads what `Display` writes, in any letter case and with any spaces.
impl FromStr for PortRule {
    type Err = InvalidRule;

    fn from_str(text: &str) -> Result<Self, InvalidRule> {
        let mut parts = text.split('@');
        let ports = parts.next().unwrap_or_default();
        let (public, target) = ports.split_once(':').map_or((ports, None), |(public, it)| (public, Some(it)));
        let public: PortRange = public.parse()?;
        let shift = |text: &str| {
            let target = format!("tcp/{text}").parse::<PortRange>().ok();
            let is_as_long =
                |it: &PortRange| it.end_port.is_none() || it.last() - it.port == public.last() - public.port;
            let first = target.filter(is_as_long).ok_or_else(|| InvalidRule::Target(text.into()))?.port;
            Ok::<_, InvalidRule>(first.wrapping_sub(public.port))
        };
        Ok(Self::new(public, target.map_or(Ok(0), shift)?, parts.map(parse_cidr).try_collect()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_spelling_gives_the_same_entry() {
        for (written, clean) in [
            (" TCP / 2222 : 22 @ 192.0.2.0/24\r\n", "tcp/2222:22@192.0.2.0/24"),
            ("udp/10-19:110-119", "udp/10-19:110"),
            ("tcp/22:22@2001:0DB8::1@192.0.2.7", "tcp/22@2001:db8::1/128@192.0.2.7/32"),
        ] {
            assert_eq!(written.parse::<PortRule>().unwrap().to_string(), clean);
        }
        for wrong in
            ["tcp/22:0", "tcp/22:", "udp/10-19:110-111", "tcp/22@", "tcp/22@192.0.2.1/24", "tcp/22@office"]
        {
            assert!(wrong.parse::<PortRule>().is_err(), "{wrong}");
        }
    }
}
