//! A delegated Service's settings: its filter, what leaves from its address, and its failover.

use std::{fmt::Display, str::FromStr};

use itertools::Itertools;
use mooring_api::{
    Reason,
    attachment::{Egress, Failover},
    class::Delivery,
    egress::EgressRule,
    filter::{Contradiction, Filter, Method, PortRange, PortRule},
    keys::annotation,
    limits::{
        EGRESS_RULES_PER_WORKLOAD, PORTS_PER_ADDRESS, RANGES_PER_EGRESS_RULE, SOURCE_RANGES_PER_ADDRESS,
    },
    nat::Entry,
    range::parse_cidr,
};

use crate::{
    decision::Problem,
    index::{Service, digest, word},
};

#[derive(Default)]
pub(super) struct ServiceConfig {
    pub filter: Filter,
    pub egress: Egress,
    pub egress_for: Vec<EgressRule>,
    pub failover: Failover,
    /// Why the filter is not the one that is written.
    pub refused: Option<Problem>,
    /// Annotations that were not taken as they may have been meant.
    pub misread: Vec<String>,
}

impl ServiceConfig {
    /// `last` is the entry that a node has for the Service, if one has.
    pub(super) fn read(service: &Service, delivery: Delivery, last: Option<&Entry>) -> Self {
        // An address that has admitted nothing so far has no filter to keep.
        let last = last.filter(|entry| entry.filter != Filter::default() || !entry.egress_for.is_empty());
        let mut misread = Vec::new();
        let mut opens = |key| {
            let written = service.annotation(key);
            if written != Some("true") && word(written).is_some_and(|word| word != "false") {
                misread.push(format!(
                    "{key} is {:?}, which is taken as false; only exactly \"true\" opens it",
                    written.unwrap_or_default()
                ));
            }
            written == Some("true")
        };
        let is_whole = opens(annotation::WHOLE_IP);
        let allow_icmp = opens(annotation::ALLOW_ICMP);
        let egress = choice(service, annotation::EGRESS, "Auto, Primary or Never", &mut misread);
        let failover = choice(service, annotation::FAILOVER, "Never or OnNotReady", &mut misread);
        let closed = Self { egress, failover, misread, ..Self::default() };
        let (filter, entries) = match unchecked_filter(service, is_whole, allow_icmp) {
            Ok(read) => read,
            Err(problem) => return Self { refused: Some(problem), ..closed },
        };
        let filter = filter.with_entries(entries).map_err(|it| contradiction(&it, last.is_some()));
        let egress_for = egress_for(service, last.is_some());
        let needs_translation = |what: String, fix| {
            refusal(
                Reason::InvalidFilter,
                format!("a routed address is not translated, so {what} cannot work; {fix}"),
                last.is_some(),
            )
        };
        let filter = filter.and_then(|filter| match filter.rules.iter().find(|rule| rule.shift() != 0) {
            Some(rule) if delivery.is_routed() => Err(needs_translation(
                format!("the entry {rule}"),
                "have the guest listen on the public port",
            )),
            _ => Ok(filter),
        });
        let egress_for = egress_for.and_then(|rules| match rules.first() {
            Some(rule) if delivery.is_routed() => Err(needs_translation(
                format!("the egress rule {rule}"),
                "have the guest's program bind the address",
            )),
            _ => Ok(rules),
        });
        Self {
            refused: filter.as_ref().err().or(egress_for.as_ref().err()).cloned(),
            filter: filter.unwrap_or_else(|_| last.map(|it| it.filter.clone()).unwrap_or_default()),
            egress_for: egress_for
                .unwrap_or_else(|_| last.map(|it| it.egress_for.clone()).unwrap_or_default()),
            ..closed
        }
    }

    pub(super) fn digest(&self) -> String {
        digest_of(&self.filter, self.egress, &self.egress_for)
    }
}

/// An annotation that holds one of a few words.
fn choice<T: FromStr + Default + Display>(
    service: &Service,
    key: &str,
    words: &str,
    misread: &mut Vec<String>,
) -> T {
    let Some(word) = word(service.annotation(key)) else { return T::default() };
    word.parse().unwrap_or_else(|_| {
        misread.push(format!("{key} is {word:?}, which is taken as {}; write {words}", T::default()));
        T::default()
    })
}

fn digest_of(filter: &Filter, egress: Egress, egress_for: &[EgressRule]) -> String {
    digest(format!("{}{}", serde_json::json!([filter, egress]), egress_for.iter().join(",")))
}

/// Whether a NATMap's entry was made while its Service's egress was `Auto`.
pub(super) fn was_auto(entry: &Entry) -> bool {
    entry.digest.starts_with(&digest_of(&entry.filter, Egress::Auto, &entry.egress_for))
}

fn refusal(reason: Reason, why: impl Display, keeps_last: bool) -> Problem {
    let meanwhile = if keeps_last { "keeps its last good filter" } else { "admits nothing" };
    Problem::new(reason, format!("the address {meanwhile} until this is fixed: {why}"))
}

pub(crate) fn contradiction(why: &Contradiction, keeps_last: bool) -> Problem {
    let is_limit = matches!(why, Contradiction::TooMany { .. });
    refusal(if is_limit { Reason::LimitExceeded } else { Reason::InvalidFilter }, why, keeps_last)
}

fn items<'a>(service: &'a Service, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    service.annotation(key).unwrap_or_default().split(',').filter(|text| !text.trim().is_empty())
}

fn egress_for(service: &Service, keeps_last: bool) -> Result<Vec<EgressRule>, Problem> {
    let unreadable =
        |error| refusal(Reason::InvalidFilter, format!("in {}, {error}", annotation::EGRESS_FOR), keeps_last);
    let rules: Vec<EgressRule> =
        items(service, annotation::EGRESS_FOR).map(str::parse).try_collect().map_err(unreadable)?;
    let most_peers = rules.iter().map(|rule| rule.to.len()).max().unwrap_or(0);
    for (what, count, most) in [
        ("egress rules", rules.len(), EGRESS_RULES_PER_WORKLOAD),
        ("ranges in one egress rule", most_peers, RANGES_PER_EGRESS_RULE),
    ] {
        if count > most {
            return Err(contradiction(&Contradiction::TooMany { what, count, most }, keeps_last));
        }
    }
    Ok(rules.into_iter().sorted().dedup().collect())
}

/// A filter without its ports, and the entries that are to give it those.
fn unchecked_filter(
    service: &Service,
    is_whole: bool,
    allow_icmp: bool,
) -> Result<(Filter, Vec<PortRule>), Problem> {
    let ranges = service.written_source_ranges().into_iter().map(parse_cidr);
    let source_ranges = within(ranges, "source ranges", SOURCE_RANGES_PER_ADDRESS)?;
    // A whole address has no use for an entry that only opens ports.
    let extra = items(service, annotation::EXTRA_PORTS).filter(|text| !is_whole || text.contains([':', '@']));
    let extra = within(extra.map(str::parse::<PortRule>), "ports", PORTS_PER_ADDRESS)?;
    if is_whole {
        return Ok((Filter { method: Method::WholeIP, source_ranges, ..Filter::default() }, extra));
    }
    // A Service must list a port, so one that has only extra ports to open lists one of those.
    let is_covered = |it: &PortRule| extra.iter().any(|entry| entry.range().overlaps(&it.range()));
    let listed = service
        .ports
        .iter()
        .map(|port| PortRange::try_from(port).map(PortRule::from))
        .filter(|port| !port.as_ref().is_ok_and(is_covered));
    let entries = within(listed.chain(extra.iter().cloned().map(Ok)), "ports", PORTS_PER_ADDRESS)?;
    Ok((Filter { method: Method::PortList, allow_icmp, source_ranges, ..Filter::default() }, entries))
}

/// The distinct items in order, unless one is unreadable or they are too many.
fn within<T: Ord, E: Display>(
    items: impl Iterator<Item = Result<T, E>>,
    what: &str,
    most: usize,
) -> Result<Vec<T>, Problem> {
    let closed = format!("the address admits nothing until its {what} are fixed");
    let items: Vec<T> = items
        .try_collect()
        .map_err(|error| Problem::new(Reason::InvalidFilter, format!("{closed}: {error}")))?;
    let items = items.into_iter().sorted().dedup().collect_vec();
    if items.len() > most {
        let message = format!("{closed}: there are {}, and at most {most} fit", items.len());
        return Err(Problem::new(Reason::LimitExceeded, message));
    }
    Ok(items)
}
