//! Addresses and IPv6 prefixes that a guest holds itself.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::RangeInclusive,
    str::FromStr,
};

use ipnet::IpNet;

use crate::range::{ParseError, parse_address, parse_cidr};

pub const PREFIX_LENGTHS: RangeInclusive<u8> = 48..=64;
/// The next hops that a node answers for on the link of a guest with a routed address.
pub const IPV4_GATEWAY: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 1);
pub const IPV6_GATEWAY: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);

/// What an IPAddress stands for: one address, or a prefix. Wherever only an address fits, a prefix goes by its first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Allocation(IpNet);

impl Allocation {
    /// Without a length that suits the address, it is that one address.
    pub fn new(first: IpAddr, prefix_length: Option<u8>) -> Self {
        let prefix = prefix_length.and_then(|length| IpNet::new(first, length).ok());
        Self(prefix.filter(is_prefix).unwrap_or(first.into()))
    }

    pub fn first(self) -> IpAddr {
        self.0.addr()
    }

    pub fn net(self) -> IpNet {
        self.0
    }

    /// Whether all of `other` lies in it.
    pub fn holds(self, other: Self) -> bool {
        self.0.contains(&other.0)
    }

    pub fn prefix_length(self) -> Option<u8> {
        is_prefix(&self.0).then_some(self.0.prefix_len())
    }
}

fn is_prefix(net: &IpNet) -> bool {
    net.addr().is_ipv6() && PREFIX_LENGTHS.contains(&net.prefix_len()) && *net == net.trunc()
}

impl From<IpAddr> for Allocation {
    fn from(address: IpAddr) -> Self {
        Self(address.into())
    }
}

impl FromStr for Allocation {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if !text.contains('/') {
            return parse_address(text).map(Self::from);
        }
        match parse_cidr(text)? {
            net if is_prefix(&net) => Ok(Self(net)),
            _ => Err(ParseError::Allocation(text.into())),
        }
    }
}

impl fmt::Display for Allocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.prefix_length().is_some() { self.0.fmt(f) } else { self.first().fmt(f) }
    }
}

impl serde::Serialize for Allocation {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for Allocation {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_or_a_prefix_is_read_in_any_spelling_and_nothing_else_is() {
        for (written, clean) in
            [(" 2001:0DB8:7:0000:: / 56\r\n", "2001:db8:7::/56"), ("::ffff:192.0.2.7", "192.0.2.7")]
        {
            assert_eq!(written.parse::<Allocation>().unwrap().to_string(), clean);
        }
        for (written, fix) in [
            ("2001:db8::/47", "from /48 to /64"),
            ("2001:db8::/65", "from /48 to /64"),
            ("192.0.2.0/29", "from /48 to /64"),
            ("2001:db8::1/64", "write 2001:db8::/64"),
        ] {
            assert!(written.parse::<Allocation>().unwrap_err().to_string().contains(fix), "{written}");
        }
    }
}
