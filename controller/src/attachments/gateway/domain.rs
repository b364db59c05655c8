//! Whose a hostname is: the namespaces' that have the most specific domain above it.

use itertools::Itertools;
use mooring_api::{Reason, hostname::Hostname, keys::annotation::DOMAINS};

use crate::{
    decision::{Context, Problem},
    index::Link,
};

pub(super) fn check(cx: &Context, namespace: &str, hostname: &Hostname) -> Result<(), Problem> {
    let refused = |message: String| Err(Problem::new(Reason::HostnameNotAllowed, message));
    let row = cx.index.namespaces.named(namespace);
    let own = row.map_or(&[][..], |it| &it.domains);
    let Some(domain) = hostname.domains().find(|domain| own.contains(domain)) else {
        let fix = match (row.and_then(|it| it.invalid_domains.first()), own) {
            (Some(invalid), _) => format!("an admin must correct the namespace's domains, where {invalid}"),
            (None, []) => format!("an admin must give it one in the Namespace's annotation {DOMAINS}"),
            (None, own) => {
                format!("use a name under {}, or ask an admin for another domain", own.iter().join(" or "))
            }
        };
        return refused(format!("{hostname} is under no domain of this namespace; {fix}"));
    };
    let mut narrower = hostname.domains().take_while(|it| *it != domain);
    match narrower.find(|it| cx.index.namespaces.count(&Link::Hostname(it.clone())) > 0) {
        Some(theirs) => {
            refused(format!("{theirs} has been given to another namespace; use another name under {domain}"))
        }
        None => Ok(()),
    }
}
