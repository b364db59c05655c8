//! The node agent: NATMaps → desired state → plan → datapath → status. Imports run against those arrows.

mod admin_server;
mod agent;
mod cleanup;
mod datapath;
mod desired;
mod host;
mod inspect;
mod plan;
#[cfg(test)]
mod property_tests;
mod reconcile;
mod run;
mod settings;
mod state_dir;
mod status;
mod timeout;
mod tracer;

use std::process::ExitCode;

use clap::Parser;

/// Programs one node's public addresses.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Keep this node's kernel equal to its NATMaps. Traffic keeps flowing after it exits.
    Run(settings::Settings),
    /// Show the addresses that this node's kernel holds, with their counters.
    Map {
        #[arg(short, long, value_enum, default_value_t)]
        output: inspect::Format,
    },
    /// Remove everything that the agent has put on this node. Its public addresses stop working.
    Cleanup(cleanup::Options),
}

/// Planning walks every NATMap, which is much quicker where like objects lie together.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

// Kernel calls block the main thread, and the one worker keeps the watches alive meanwhile.
#[tokio::main(worker_threads = 1)]
async fn main() -> ExitCode {
    mooring_daemon::start_logging();
    let result = match Command::parse() {
        Command::Run(settings) => run::run(settings).await,
        Command::Map { output } => inspect::print(output).await,
        Command::Cleanup(options) => cleanup::run(options).await,
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("mooring-agent: {error:#}");
            ExitCode::FAILURE
        }
    }
}
