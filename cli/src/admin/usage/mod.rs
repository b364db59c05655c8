//! `usage`: the bytes that each tenant's addresses exchanged with the outside, from Prometheus.

mod coverage;
mod prometheus;
mod tally;

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use coverage::{Coverage, LONGEST_INTERVAL};
use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use mooring_api::nat::NATNode;
use prometheus::Prometheus;
use serde::{Deserialize, Serialize};
use serde_json::{Value, from_value};
use tally::{Grouping, LABELS, Row, Tally, WINDOW};

use super::traffic;
use crate::{
    cluster::Cluster,
    output::{self, Output},
    time::{self, Period, utc},
};

const MAX_DAYS: i32 = 731;

#[derive(clap::Args)]
pub(crate) struct Usage {
    /// The period's start, such as '2026-01-01 UTC', 'yesterday' or '30d'. With no zone, it is local time
    #[arg(long, value_parser = time::past, value_name = "TIME", allow_hyphen_values = true)]
    since: Period,
    /// The next period's start: a date's own day is left out
    #[arg(long, default_value = "now", value_parser = time::past, value_name = "TIME", allow_hyphen_values = true)]
    until: Period,
    /// What gets a row
    #[arg(long, value_enum, default_value = "address", ignore_case = true)]
    by: Grouping,
    /// Its URL, or its Service as NAMESPACE/NAME:PORT with any /PATH
    #[arg(long, env = "MOORING_PROMETHEUS", hide_env_values = true, value_name = "URL|SERVICE")]
    prometheus: String,
    /// Believe only the series with these PromQL matchers, such as 'job="mooring"'
    #[arg(long = "match", value_name = "MATCHERS")]
    matchers: Option<String>,
}

#[derive(Serialize)]
struct Report {
    since: Timestamp,
    until: Timestamp,
    usage: Vec<Row>,
    warnings: Vec<String>,
}

impl Usage {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        // Prometheus keeps milliseconds.
        let since = Timestamp::from_millisecond(self.since.start.as_millisecond())?;
        let until = Timestamp::from_millisecond(self.until.start.as_millisecond())?;
        ensure!(since < until, "--since, {}, must be before --until, {}", utc(since), utc(until));
        ensure!(
            until.duration_since(since) <= WINDOW * MAX_DAYS,
            "a period is at most {MAX_DAYS} days long; choose a later --since"
        );
        let prometheus =
            Prometheus::open(self.prometheus.parse().context("cannot use --prometheus")?, cluster)?;
        let matchers = self.matchers.as_deref().unwrap_or_default();
        let (tally, warnings) = measure(&prometheus, cluster, matchers, since, until).await?;
        let report = Report { since, until, usage: tally.rows(self.by), warnings };
        report.warnings.iter().for_each(|warning| output::note(&format!("Warning: {warning}")));
        if output.is_csv() {
            report.print_csv(self.by)
        } else {
            output.show(&report, || report.print(self.by))
        }
    }
}

#[derive(Deserialize)]
struct Agent {
    #[serde(default)]
    node: String,
}

/// Gives the warnings too. `matchers` narrow every query.
async fn measure(
    prometheus: &Prometheus,
    cluster: &Cluster,
    matchers: &str,
    since: Timestamp,
    until: Timestamp,
) -> Result<(Tally, Vec<String>)> {
    // An object's name needs no escaping.
    let tenant = cluster.chosen_namespace.iter().map(|name| format!("namespace=\"{name}\", ")).join("");
    let extremes = async |which: &str, end, length: SignedDuration| {
        let range = format!(
            "mooring_address_bytes_total{{scope=\"external\", {tenant}{matchers}}}[{}ms]",
            length.as_millis()
        );
        // Anything that Prometheus scrapes can use this name, and must not be able to fail everyone's bill.
        let query = format!("{which} by ({LABELS}) ({which}_over_time({range}) >= 0 < Inf)");
        let samples = prometheus.query::<Value>(&query, end).await?.into_iter();
        anyhow::Ok(samples.filter_map(|(labels, value)| Some((from_value(labels).ok()?, value))).collect())
    };
    let scraped = async |end, length: SignedDuration| {
        let range =
            format!("mooring_agent_info{{{matchers}}}[{}ms]", length.max(LONGEST_INTERVAL).as_millis());
        let agents = prometheus.query(&format!("count by (node) (last_over_time({range}))"), end).await?;
        anyhow::Ok(agents.into_iter().map(|(Agent { node }, _)| node).collect::<BTreeSet<_>>())
    };
    let remembers_start = !scraped(since, WINDOW).await?.is_empty();
    let mut tally = Tally::new(since, remembers_start, extremes("max", since, WINDOW).await?);
    let nodes = cluster.list::<NATNode>().await?;
    let joined = nodes.iter().filter_map(|node| Some((node.name_any(), node.creation_timestamp()?.0)));
    let (mut coverage, mut is_scraped) = (Coverage::new(joined.collect()), false);
    for (end, length) in tally::windows(since, until) {
        let nodes = scraped(end, length).await?;
        is_scraped |= !nodes.is_empty();
        coverage.add_window(end, &nodes);
        tally.add_highest(extremes("max", end, length).await?);
        if tally.needs_lowest() {
            tally.add_lowest(extremes("min", end, length).await?);
        }
    }
    ensure!(
        is_scraped,
        "this Prometheus has no sample of Mooring's agents from {} to {}; check its targets and its retention",
        utc(since),
        utc(until)
    );
    let warnings = coverage.warning().into_iter().chain(tally.warnings()).collect();
    Ok((tally, warnings))
}

impl Report {
    fn print(&self, grouping: Grouping) -> Result<()> {
        let period = format!("from {} until {}", utc(self.since), utc(self.until));
        if self.usage.is_empty() {
            output::note(&format!("No traffic with the outside {period}."));
            return Ok(());
        }
        output::note(&format!("Traffic with the outside {period}:"));
        let by_address = grouping == Grouping::Address;
        output::table(
            &self.usage,
            &[
                ("NAMESPACE", true, &|row| row.namespace.clone()),
                ("ADDRESS", by_address, &|row| row.address.iter().join("")),
                ("IN", true, &|row| traffic::bytes(row.bytes_in)),
                ("OUT", true, &|row| traffic::bytes(row.bytes_out)),
                ("WORKLOADS", by_address, &|row| row.workloads.iter().join(",")),
            ],
        )
    }

    fn print_csv(&self, grouping: Grouping) -> Result<()> {
        output::csv(
            &self.usage,
            &[
                ("since", true, &|_| utc(self.since)),
                ("until", true, &|_| utc(self.until)),
                ("namespace", true, &|row| row.namespace.clone()),
                ("address", grouping == Grouping::Address, &|row| row.address.iter().join("")),
                ("bytes_in", true, &|row| row.bytes_in.to_string()),
                ("bytes_out", true, &|row| row.bytes_out.to_string()),
                ("workloads", true, &|row| row.workloads.iter().join(" ")),
            ],
        )
    }
}
