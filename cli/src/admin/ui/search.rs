//! What is typed into a search box.

use ipnet::IpNet;
use mooring_api::{range::parse_cidr, routed::Allocation};

/// Words, which must all match.
pub(super) struct Search(Vec<Term>);

enum Term {
    /// An address in any spelling, or a CIDR.
    Net(IpNet),
    /// In lower case.
    Text(String),
}

impl Search {
    pub(super) fn parse(text: &str) -> Self {
        let term = |word: &str| {
            let net = word.parse().map(Allocation::net).or_else(|_| parse_cidr(word));
            // `2001:db8::` is an address, but more likely the start of one.
            net.ok()
                .filter(|_| !word.ends_with(':'))
                .map_or_else(|| Term::Text(word.to_lowercase()), Term::Net)
        };
        Self(text.split_whitespace().map(term).collect())
    }

    /// `words` are in lower case.
    pub(super) fn matches(&self, addresses: &[Allocation], words: &str) -> bool {
        self.0.iter().all(|term| match term {
            Term::Net(net) => addresses.iter().any(|it| net.contains(&it.net()) || it.net().contains(net)),
            Term::Text(text) => words.contains(text),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_found_in_any_spelling_and_by_its_words() {
        let addresses = ["203.0.113.17", "2001:db8:7::/64"].map(|text| text.parse().unwrap());
        let finds = |text| Search::parse(text).matches(&addresses, "203.0.113.17 2001:db8:7::/64 shop www");
        for text in [
            "",
            " WWW\tsho ",
            "113.1",
            "::ffff:203.0.113.17",
            "203.0.113.17/32",
            "203.0.113.0/24 shop",
            "2001:0DB8:7:0::25",
            "2001:db8:7::",
        ] {
            assert!(finds(text), "{text}");
        }
        for text in ["203.0.113.1", "203.0.113.0/28", "2001:db8:8::1", "www mail", ".*"] {
            assert!(!finds(text), "{text}");
        }
    }
}
