//! DNS names, however people write them.

use std::str::FromStr;

/// A name in lower case, with no wildcard and no trailing dot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Display)]
pub struct Hostname(Box<str>);

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error(
    "{0:?} is no hostname; write one such as shop.example.org, with no wildcard, and in punycode if it is not ASCII"
)]
pub struct InvalidHostname(String);

impl FromStr for Hostname {
    type Err = InvalidHostname;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let trimmed = text.trim();
        let name = trimmed.strip_suffix('.').unwrap_or(trimmed).to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.trim_matches('-') == label
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        };
        let is_valid = name.len() <= 253 && name.split('.').all(is_label);
        is_valid.then(|| Self(name.into())).ok_or_else(|| InvalidHostname(text.into()))
    }
}

impl Hostname {
    /// Itself and each domain that it lies under, the most specific first.
    pub fn domains(&self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(&*self.0), |name| Some(name.split_once('.')?.1))
            .map(|name| Self(name.into()))
    }

    /// Whether a listener's hostname covers it. That may start with `*.`, for one label or more.
    pub fn matches(&self, pattern: &str) -> bool {
        pattern.strip_prefix('*').map_or(*self.0 == *pattern, |suffix| self.0.ends_with(suffix))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_the_same_name() {
        for text in ["shop.example.org", "Shop.EXAMPLE.org", "shop.example.org.", " shop.example.org.\r\n"] {
            assert_eq!(text.parse::<Hostname>().unwrap().to_string(), "shop.example.org");
        }
    }

    #[test]
    fn wildcards_and_other_text_are_refused() {
        let long = "a".repeat(64);
        for text in [
            "",
            ".",
            "*.example.org",
            "a..org",
            "a.org..",
            "-a.org",
            "a_b.org",
            "bücher.de",
            "a.org:80",
            &long,
        ] {
            assert!(text.parse::<Hostname>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_wildcard_covers_whole_labels_and_not_its_own_domain() {
        let matches = |name: &str| name.parse::<Hostname>().unwrap().matches("*.example.org");
        assert!(matches("a.example.org") && matches("a.b.example.org"));
        assert!(!matches("example.org") && !matches("badexample.org"));
    }
}
