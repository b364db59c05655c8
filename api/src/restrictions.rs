//! What an admin holds an address to, whatever its tenant asks: blocked outbound ports and rate limits.

use std::fmt;

use bytesize::ByteSize;
use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{filter::PortRange, limits, schema};

/// Rate limits for one address. Each applies to each direction apart, and only to peers outside the cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Limits {
    /// Counted from the IP header on, such as 100M or 2.5G.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<schema::Rate>")]
    pub bits_per_second: Option<Rate>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<schema::Rate>")]
    pub packets_per_second: Option<Rate>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<schema::Rate>")]
    pub new_flows_per_second: Option<Rate>,
}

impl Limits {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// As a node enforces them: nftables counts whole bytes.
    pub fn normalised(self) -> Self {
        Self { bits_per_second: self.bits_per_second.map(|it| Rate(it.0.next_multiple_of(8))), ..self }
    }
}

/// Writes `100M bits/s, 10k packets/s`.
impl fmt::Display for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = [
            (self.bits_per_second, "bits"),
            (self.packets_per_second, "packets"),
            (self.new_flows_per_second, "new flows"),
        ];
        let set = all.into_iter().filter_map(|(rate, unit)| Some(format!("{} {unit}/s", rate?)));
        write!(f, "{}", set.format(", "))
    }
}

/// So many a second, from 1 to [`limits::RATE`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Quantity")]
pub struct Rate(u64);

impl Rate {
    pub fn new(per_second: u64) -> Option<Self> {
        (1..=limits::RATE).contains(&per_second).then_some(Self(per_second))
    }

    pub fn per_second(self) -> u64 {
        self.0
    }
}

/// With the largest decimal suffix that loses nothing.
impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffixes = [(1_000_000_000, "G"), (1_000_000, "M"), (1000, "k")];
        let (unit, suffix) =
            suffixes.into_iter().find(|&(it, _)| self.0.is_multiple_of(it)).unwrap_or((1, ""));
        write!(f, "{}{suffix}", self.0 / unit)
    }
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Quantity {
    Number(u64),
    Text(String),
}

impl TryFrom<Quantity> for Rate {
    type Error = &'static str;

    fn try_from(quantity: Quantity) -> Result<Self, Self::Error> {
        let number = match quantity {
            Quantity::Number(number) => Some(number),
            Quantity::Text(text) => parse_quantity(&text),
        };
        number.and_then(Self::new).ok_or("a rate is a quantity from 1 to 100G")
    }
}

/// `ByteSize` reads only the suffix, since it rounds down and would take 4.1M for 4099999.
fn parse_quantity(text: &str) -> Option<u64> {
    let suffix = text.trim_start_matches(|it: char| it.is_ascii_digit() || it == '.');
    let number = text.strip_suffix(suffix)?.parse::<f64>().ok()?;
    let ByteSize(unit) = format!("1{suffix}").parse::<ByteSize>().ok()?;
    Some((number * unit as f64).round() as u64)
}

/// What one address has in place of its class's settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Overrides {
    /// They apply only while this namespace holds the address, so that no later holder inherits them.
    #[schemars(length(min = 1, max = 63))]
    pub namespace: String,
    /// Replaces the class's list. An empty one lifts it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = limits::BLOCKED_PORTS))]
    pub blocked_outbound_ports: Option<Vec<PortRange>>,
    /// Replaces all of the class's limits. An empty object lifts them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limits: Option<Limits>,
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_rate_is_read_as_kubernetes_reads_a_quantity() {
        for (written, shown) in [
            (json!(1500), "1500"),
            (json!("2000"), "2k"),
            (json!("2.5G"), "2500M"),
            (json!("4.1M"), "4100k"),
            (json!("1Ki"), "1024"),
            (json!("100G"), "100G"),
            (json!(40_000_000_000_u64), "40G"),
        ] {
            assert_eq!(from_value::<Rate>(written).unwrap().to_string(), shown);
        }
        for wrong in [json!(0), json!(-1), json!("101G"), json!("fast")] {
            assert!(from_value::<Rate>(wrong.clone()).is_err(), "{wrong}");
        }
    }
}
