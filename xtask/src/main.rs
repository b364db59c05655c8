//! Set-up, demo, tests, benchmarks and generated files.

mod build;
mod demo;
mod generate;
mod guest;
mod kernels;
mod lab_commands;
mod next_hop;
mod nodes;
mod qemu;
mod reference;
mod release;
mod setup;
mod test;
mod trixie;
mod ui;
mod upgrade;

use std::{num::NonZeroUsize, process::ExitCode};

use anyhow::Result;
use clap::Parser;
use mooring_api::nat::Datapath;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
struct Arguments {
    /// How to build the binaries [default: release for `bench` and `release`, and otherwise dev]
    #[arg(long, global = true)]
    profile: Option<Profile>,
    #[command(subcommand)]
    task: Task,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Profile {
    /// Quick to compile
    Dev,
    /// As they ship
    Release,
}

#[derive(clap::Subcommand)]
enum Task {
    /// Give a VM three addresses in a lab, and show traffic through them
    Demo,
    /// Check format, lints and generated files, then run the tests
    Test {
        /// Run only the tests whose names contain this, and no checks
        filter: Option<String>,
        /// Also repeat the slow cases on the other datapath and pod networks
        #[arg(long)]
        all: bool,
    },
    /// Run the packet rules, the moves and the takeover on real OVN
    TestOvn {
        /// Run only the tests whose names contain this
        filter: Option<String>,
    },
    /// Run the released image and chart on two whole nodes, in QEMU
    TestNodes(nodes::Options),
    /// Run the packet tests on Linux 6.12 and the agent on 6.1, in QEMU
    TestKernels {
        /// Run only on this kernel
        series: Option<kernels::Series>,
    },
    /// Give a real guest with only DHCP and SLAAC a routed IPv6 prefix, on an IPv4-only cluster
    TestGuest,
    /// Serve a range that is routed to one node, with the manual's BIRD and FRR configurations
    TestNextHop {
        /// Run only with this routing daemon
        daemon: Option<next_hop::Daemon>,
        /// ebpf or nftables [default: both]
        #[arg(long, value_parser = lab_commands::datapath)]
        datapath: Option<Datapath>,
    },
    /// Drive the page of `kubectl mooring ui` in Chromium, and save screenshots in target/ui
    TestUi,
    /// Install the last release in a lab, and upgrade it to this checkout under traffic
    TestUpgrade {
        /// ebpf or nftables [default: both]
        #[arg(long, value_parser = lab_commands::datapath)]
        datapath: Option<Datapath>,
    },
    /// Measure Mooring beside its baselines
    Bench {
        /// Run only this benchmark
        name: Option<String>,
        /// Print one JSON object for each benchmark
        #[arg(long)]
        json: bool,
        /// How many times to measure each figure [default: the benchmark's own]
        #[arg(long)]
        rounds: Option<NonZeroUsize>,
    },
    /// Attach, move, migrate and break things at random, under traffic, then check the cluster
    Chaos {
        /// Fixes the steps
        #[arg(long)]
        seed: u64,
        #[arg(long, default_value_t = 40)]
        steps: u32,
        /// ebpf or nftables [default: ebpf for an odd seed, nftables for an even one]
        #[arg(long, value_parser = lab_commands::datapath)]
        datapath: Option<Datapath>,
    },
    /// Install what is missing, then build the binaries and the eBPF object
    Build,
    /// Pack the image, the chart and the kubectl plugin into target/dist
    Release(release::Options),
    /// Write the chart's CRDs and docs/reference.md from the code, and compile the nftables rules
    Generate {
        /// Write nothing, and fail if a file is stale
        #[arg(long)]
        check: bool,
    },
    /// Start a lab that stays running, and work with it
    Lab(lab_commands::Arguments),
}

#[tokio::main]
async fn main() -> ExitCode {
    match run(Arguments::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(Arguments { profile, task }: Arguments) -> Result<()> {
    let usual =
        if matches!(task, Task::Bench { .. } | Task::Release(_)) { Profile::Release } else { Profile::Dev };
    if profile.unwrap_or(usual) == Profile::Release && !lab::paths::IS_OPTIMISED {
        return build::rerun_optimised();
    }
    match task {
        Task::Demo => {
            build::everything()?;
            demo::run().await
        }
        Task::Test { filter, all } => test::run(filter.as_deref(), all),
        Task::TestOvn { filter } => test::ovn(filter.as_deref()),
        Task::Bench { name, json, rounds } => {
            build::everything()?;
            build::test_objects(&build::shell()?)?;
            setup::debian_packages(&build::shell()?, &[("iperf3", "iperf3")])?;
            if name.as_deref().is_none_or(|name| name == bench::NEEDS_QEMU) {
                qemu::install(&build::shell()?, bench::KERNEL)?;
            }
            if name.as_deref().is_none_or(|name| name == bench::NEEDS_BROWSER) {
                ui::install_browser(&build::shell()?)?;
            }
            let show = |outcome: bench::Outcome| match json {
                true => println!("{}", outcome.json()),
                false => {
                    println!("{}\n", outcome.table());
                    if let Some(verdict) = outcome.verdict() {
                        println!("{verdict}\n");
                    }
                }
            };
            bench::run(name.as_deref(), rounds.map(NonZeroUsize::get), show).await
        }
        Task::TestNodes(options) => nodes::run(options).await,
        Task::TestKernels { series } => kernels::run(series).await,
        Task::TestGuest => guest::run().await,
        Task::TestUi => ui::run().await,
        Task::TestNextHop { daemon, datapath } => next_hop::run(daemon, datapath).await,
        Task::Chaos { seed, steps, datapath } => {
            build::everything()?;
            let by_seed = if seed % 2 == 1 { Datapath::Ebpf } else { Datapath::Nftables };
            lab::chaos::run(seed, steps, datapath.unwrap_or(by_seed), |line| println!("{line}")).await
        }
        Task::TestUpgrade { datapath } => upgrade::run(datapath).await,
        Task::Build => build::everything(),
        Task::Release(options) => release::run(&options).await,
        Task::Generate { check } => generate::run(check),
        Task::Lab(arguments) => lab_commands::run(arguments).await,
    }
}
