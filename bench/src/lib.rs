//! Benchmarks. Each measures Mooring and its baselines in turns, in one lab.
//! `docs/performance.md` gives the methods.

mod attach;
mod backlog;
mod bulk;
mod churn;
mod contenders;
mod failover;
mod frames;
mod limit;
mod many_attachments;
mod migration;
mod outcome;
mod packets;
mod programming;
mod programs;
mod qemu;
mod rate_limit;
mod scale;
mod stream;
mod targets;
mod tcp;
mod tunnel;

use anyhow::{Result, ensure};
use futures::future::LocalBoxFuture;
use itertools::Itertools;
pub use outcome::Outcome;
use outcome::{Measurement, Score, Series};
pub use qemu::KERNEL;

/// Runs for a number of rounds. The first outcome has the benchmark's name, and any others' start with it.
type Benchmark = fn(usize) -> LocalBoxFuture<'static, Result<Vec<Outcome>>>;

/// The one benchmark for which QEMU and a kernel of the series [`KERNEL`] must be installed.
pub const NEEDS_QEMU: &str = "migration-qemu";

/// The one benchmark for which Chromium and its driver must be installed.
pub const NEEDS_BROWSER: &str = "ui-10000";

/// Name, rounds by default, and code.
const BENCHMARKS: &[(&str, usize, Benchmark)] = &[
    ("packet-whole-ip", 41, |rounds| Box::pin(packets::whole_ip(rounds))),
    ("packet-routed", 41, |rounds| Box::pin(packets::routed(rounds))),
    ("packet-many-flows", 41, |rounds| Box::pin(packets::many_flows(rounds))),
    ("packet-new-flows", 41, |rounds| Box::pin(packets::new_flows(rounds))),
    ("packet-stateful", 41, |rounds| Box::pin(packets::stateful(rounds))),
    ("packet-bystander", 41, |rounds| Box::pin(packets::bystander(rounds))),
    ("packet-nftables", 41, |rounds| Box::pin(packets::nftables(rounds))),
    ("packet-full-node", 41, |rounds| Box::pin(packets::full_node(rounds))),
    ("ebpf-run", 41, |rounds| Box::pin(programs::run(rounds))),
    ("tcp-stream", 41, |rounds| Box::pin(tcp::stream(rounds))),
    ("tcp-crr", 41, |rounds| Box::pin(tcp::connect_request_response(rounds))),
    ("rate-limit", 3, |rounds| Box::pin(rate_limit::run(rounds))),
    ("program-4000", 5, |rounds| Box::pin(programming::run(rounds))),
    ("agent-churn", 1, |rounds| Box::pin(churn::run(rounds))),
    ("attach-latency", 200, |rounds| Box::pin(attach::latency(rounds))),
    ("attach-beside-backlog", 3, |rounds| Box::pin(backlog::run(rounds))),
    ("attach-3000", 1, |rounds| Box::pin(many_attachments::run(rounds))),
    ("scale", 7, |rounds| Box::pin(scale::run(rounds))),
    (NEEDS_BROWSER, 5, |rounds| Box::pin(scale::ui::run(rounds))),
    ("failover", 41, |rounds| Box::pin(failover::run(rounds))),
    ("migration-gap", 41, |rounds| Box::pin(migration::gap(rounds))),
    (NEEDS_QEMU, 20, |rounds| Box::pin(qemu::migrations(rounds))),
];

/// Runs the benchmark `name`, or all of them, and hands over each outcome as it comes.
pub async fn run(name: Option<&str>, rounds: Option<usize>, mut show: impl FnMut(Outcome)) -> Result<()> {
    let chosen = BENCHMARKS.iter().filter(|(own, ..)| name.is_none_or(|name| name == *own)).collect_vec();
    let names = BENCHMARKS.iter().map(|(name, ..)| name).join(", ");
    ensure!(!chosen.is_empty(), "there is no such benchmark: name one of {names}");
    for &(_, usual_rounds, benchmark) in chosen {
        benchmark(rounds.unwrap_or(usual_rounds)).await?.into_iter().for_each(&mut show);
    }
    Ok(())
}
