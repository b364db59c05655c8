//! The ways in which a person may name an address on the command line.

use std::str::FromStr;

use mooring_api::{hostname::Hostname, range::parse_cidr, routed::Allocation};

use crate::cluster;

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub(crate) enum Part {
    #[strum(to_string = "claim", serialize = "ipaddressclaim")]
    Claim,
    #[strum(to_string = "attachment", serialize = "endpointattachment")]
    Attachment,
    #[strum(to_string = "service", serialize = "svc")]
    Service,
    #[strum(to_string = "gateway", serialize = "gtw")]
    Gateway,
}

/// How a person names an address or a hostname.
#[derive(Clone, Debug, PartialEq, derive_more::Display)]
pub(crate) enum Selector {
    /// A prefix is also named by any part of it.
    Address(Allocation),
    #[display("{}{_1}", _0.as_ref().map(|part| format!("{part}/")).unwrap_or_default())]
    Name(Option<Part>, String),
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Routing tables and firewalls write one address so.
        if let Some(host) = parse_cidr(text).ok().filter(|net| net.prefix_len() == net.max_prefix_len()) {
            return Ok(Self::Address(host.addr().to_canonical().into()));
        }
        let is_numeric = text.contains('.') && text.trim().chars().all(|it| it.is_ascii_digit() || it == '.');
        if is_numeric || text.contains(':') {
            return text.parse().map(Self::Address).map_err(|error| error.to_string());
        }
        let Some((part, name)) = text.split_once('/') else {
            let hostname = text.parse::<Hostname>().map(|it| it.to_string());
            return Ok(Self::Name(None, hostname.or_else(|_| cluster::name(text))?));
        };
        let part = part.trim().parse().map_err(
            |_| "write an IP address, NAME, claim/NAME, attachment/NAME, service/NAME or gateway/NAME",
        )?;
        Ok(Self::Name(Some(part), cluster::name(name)?))
    }
}

/// For a command that spans namespaces and times, across which a name means nothing.
pub(crate) fn ip_or_prefix(text: &str) -> Result<Allocation, String> {
    match text.parse() {
        Ok(Selector::Address(address)) => Ok(address),
        _ => text.parse::<Allocation>().map_err(|error| error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_spelling_selects_the_same_address() {
        for (written, clean) in [
            (" 2001:0DB8:0::7\r\n", "2001:db8::7"),
            ("::ffff:192.0.2.7", "192.0.2.7"),
            ("192.0.2.7/32", "192.0.2.7"),
            ("2001:DB8:7:0::/64", "2001:db8:7::/64"),
            (" Web ", "web"),
            ("Shop.Example.ORG.", "shop.example.org"),
            ("IPAddressClaim/Web", "claim/web"),
            ("svc/web.2", "service/web.2"),
        ] {
            assert_eq!(written.parse::<Selector>().unwrap().to_string(), clean);
        }
        for wrong in ["192.0.2.777", "192.0.2.0/24", "", "../secrets", "web?watch=1", "pod/web", "web-"] {
            assert!(wrong.parse::<Selector>().is_err(), "{wrong}");
        }
    }
}
