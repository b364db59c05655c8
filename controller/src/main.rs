//! Mooring's controller.
//!
//! ```text
//! EndpointAttachment ─attachments─▶ IPAddressClaim ─ledger─▶ IPAddress
//!         │                                                      │
//!         └─────────▶ Service ◀───association, provisioners──────┘
//!                        │  + Pods, VMIs
//!                    placement
//!                        ▼
//!                     NATMap
//! ```
//!
//! Each stage is a set of pure functions from the [`index`] to a plan of writes ([`decision`]).
//! The [`engine`] chooses which to call, and the [`shell`] does all the I/O.
//! A module imports only from those in its own group and below. See `docs/engine.md`.

mod engine;
mod history;
mod metrics;
mod shell;
#[cfg(test)]
mod simulation;

mod association;
mod attachments;
mod fence;
mod ledger;
mod placement;
mod provisioners;

mod decision;
mod index;
mod neighbours;
mod round_robin;
mod settings;

use std::net::IpAddr;

use clap::Parser;

/// Keeps the address ledger and publishes each node's desired state.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// This replica's name in the leader's Lease. No two running replicas may share one.
    #[arg(long, env = "POD_NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pod_name: String,
    /// Serve metrics on port 9733 of this address, and probes on port 9734.
    #[arg(long, env = "POD_IP")]
    address: Option<IpAddr>,
    #[command(flatten)]
    settings: settings::Settings,
}

#[tokio::main(worker_threads = 2)]
async fn main() -> anyhow::Result<()> {
    let Arguments { pod_name, address, settings } = Arguments::parse();
    mooring_daemon::start_logging();
    shell::run(settings, pod_name, address).await
}
