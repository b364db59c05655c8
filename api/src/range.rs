//! Addresses, CIDRs and ranges, as people write them.

use std::{fmt, net::IpAddr, str::FromStr};

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};

use crate::Family;

/// Says what is wrong with a piece of text, and how to write it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("{0:?} is not an IP address; write one such as 192.0.2.7 or 2001:db8::7")]
    Address(String),
    #[error("{0:?} is not a CIDR; write one such as 192.0.2.0/24 or 2001:db8::/64")]
    Cidr(String),
    #[error("{0} has host bits set; write {network} for the network or {host} for one address", network = .0.trunc(), host = .0.addr())]
    HostBits(IpNet),
    #[error("{0:?} is not an IP address; write one such as 192.0.2.7, or an IPv6 prefix from /48 to /64")]
    Allocation(String),
    #[error("{0:?} mixes IPv4 and IPv6; write one range for each family")]
    MixedFamilies(String),
    #[error("{0:?} runs backwards; write the lower address first")]
    Backwards(String),
}

/// Reads one address. An IPv4-mapped IPv6 address is the IPv4 address that it spells.
pub fn parse_address(text: &str) -> Result<IpAddr, ParseError> {
    let address: IpAddr = text.trim().parse().map_err(|_| ParseError::Address(text.into()))?;
    Ok(address.to_canonical())
}

/// Reads a CIDR with no host bits set, or one address.
pub fn parse_cidr(text: &str) -> Result<IpNet, ParseError> {
    let invalid = || ParseError::Cidr(text.into());
    let Some((address, length)) = text.split_once('/') else {
        return parse_address(text).map(IpNet::from).map_err(|_| invalid());
    };
    let address = address.trim().parse().map_err(|_| invalid())?;
    let net = IpNet::new(address, length.trim().parse().map_err(|_| invalid())?).map_err(|_| invalid())?;
    if net == net.trunc() { Ok(net) } else { Err(ParseError::HostBits(net)) }
}

pub fn overlap(a: &IpNet, b: &IpNet) -> bool {
    a.contains(b) || b.contains(a)
}

/// For a field whose schema is `WrittenCidr`.
pub(crate) fn written_cidrs<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Vec<IpNet>, D::Error> {
    let texts: Vec<String> = serde::Deserialize::deserialize(input)?;
    texts.iter().map(|text| parse_cidr(text).map_err(serde::de::Error::custom)).collect()
}

/// The addresses from one to another, both included and of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Range {
    pub(crate) first: IpAddr,
    pub(crate) last: IpAddr,
}

impl Range {
    pub fn new(first: IpAddr, last: IpAddr) -> Option<Self> {
        (Family::of(first) == Family::of(last) && first <= last).then_some(Self { first, last })
    }

    pub fn first(&self) -> IpAddr {
        self.first
    }

    pub fn last(&self) -> IpAddr {
        self.last
    }

    pub fn family(&self) -> Family {
        Family::of(self.first)
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        (self.first..=self.last).contains(&address)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }

    /// The fewest CIDRs that cover exactly this range.
    pub fn cidrs(&self) -> impl Iterator<Item = IpNet> + use<> {
        match (self.first, self.last) {
            (IpAddr::V4(first), IpAddr::V4(last)) => IpSubnets::from(Ipv4Subnets::new(first, last, 0)),
            (IpAddr::V6(first), IpAddr::V6(last)) => IpSubnets::from(Ipv6Subnets::new(first, last, 0)),
            _ => unreachable!("a range has one family"),
        }
    }
}

/// Every address of the network, its first and last included.
impl From<IpNet> for Range {
    fn from(net: IpNet) -> Self {
        Self { first: net.network(), last: net.broadcast() }
    }
}

/// Reads a CIDR, `first-last` or one address.
impl FromStr for Range {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let Some((first, last)) = text.split_once('-') else {
            return parse_cidr(text).map(Self::from);
        };
        let (first, last) = (parse_address(first)?, parse_address(last)?);
        let is_mixed = Family::of(first) != Family::of(last);
        let error = if is_mixed { ParseError::MixedFamilies } else { ParseError::Backwards };
        Self::new(first, last).ok_or_else(|| error(text.into()))
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut cidrs = self.cidrs();
        match (cidrs.next(), cidrs.next()) {
            (Some(cidr), None) => cidr.fmt(f),
            _ => write!(f, "{}-{}", self.first, self.last),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::IPAddress;

    #[test]
    fn any_spelling_gives_the_same_range() {
        for (written, clean) in [
            (" 192.0.2.0/24\r\n", "192.0.2.0/24"),
            ("192.0.2.0 / 24", "192.0.2.0/24"),
            ("192.0.2.0 - 192.0.2.255", "192.0.2.0/24"),
            ("192.0.2.5-192.0.2.9", "192.0.2.5-192.0.2.9"),
            ("::ffff:192.0.2.7", "192.0.2.7/32"),
            ("2001:0DB8:0000:0000:0000:0000:0000:0000/64", "2001:db8::/64"),
            ("0.0.0.0/0", "0.0.0.0/0"),
            ("::/0", "::/0"),
        ] {
            assert_eq!(written.parse::<Range>().unwrap().to_string(), clean);
        }
    }

    #[test]
    fn a_wrong_range_is_named_with_its_fix() {
        for (written, fix) in [
            ("192.0.2.7/24", "write 192.0.2.0/24 for the network or 192.0.2.7 for one address"),
            ("192.0.2.9-192.0.2.5", "lower address first"),
            ("192.0.2.1-2001:db8::1", "one range for each family"),
            ("192.0.2.0/33", "is not a CIDR"),
            ("192.0.2.1-9", "\"9\" is not an IP address"),
            ("", "is not a CIDR"),
        ] {
            let error = written.parse::<Range>().unwrap_err().to_string();
            assert!(error.contains(fix), "{error}");
        }
    }

    #[test]
    fn every_address_has_one_valid_name() {
        for (written, name) in [
            ("192.0.2.7", "ip-192-0-2-7"),
            ("2001:DB8:0::7", "ip-2001-db8--7"),
            ("2001:db8::", "ip-2001-db8--0"),
        ] {
            assert_eq!(IPAddress::name_for(parse_address(written).unwrap()), name);
        }
    }
}
