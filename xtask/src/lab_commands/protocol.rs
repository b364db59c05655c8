//! The commands, which go to the lab's process as the command line gave them, and its replies.

use std::{env, path::PathBuf};

use lab::{Cni, Part};
use mooring_api::nat::Datapath;
use serde::{Deserialize, Serialize};

#[derive(clap::Subcommand, Serialize, Deserialize)]
pub(super) enum Command {
    /// Start the lab and leave it running
    Up(Options),
    /// Hold a lab, with the options given as JSON, until told `down`
    #[command(hide = true)]
    Serve { options: String },
    /// Start a Cozystack VM
    Vm {
        #[arg(value_name = "NS/NAME")]
        id: String,
        #[arg(long)]
        node: String,
    },
    /// Start a plain pod
    Pod {
        #[arg(value_name = "NS/NAME")]
        id: String,
        #[arg(long)]
        node: String,
        #[arg(long = "label", value_name = "KEY=VALUE")]
        labels: Vec<String>,
    },
    /// Remove a VM or a pod
    Rm {
        #[arg(value_name = "NS/NAME")]
        id: String,
    },
    /// Live-migrate a VM
    Migrate {
        #[arg(value_name = "NS/NAME")]
        id: String,
        #[arg(long, value_name = "NODE")]
        to: String,
    },
    /// Run a command on client, router, admin, a node or NS/NAME
    Exec {
        host: String,
        #[arg(last = true, required = true)]
        command: Vec<String>,
        #[arg(skip = env::current_dir().unwrap_or("/".into()))]
        directory: PathBuf,
    },
    /// Kill controller, apiserver or agent/NODE
    Stop { part: Part },
    /// Start a part again
    Start { part: Part },
    /// Print a part's log
    Logs { part: Part },
    /// Remove the lab
    Down,
}

#[derive(clap::Args, Serialize, Deserialize)]
pub(super) struct Options {
    /// ebpf or nftables [default: the agents choose]
    #[arg(long, value_parser = datapath)]
    pub(super) datapath: Option<Datapath>,
    /// The pod network
    #[arg(long, value_enum, default_value_t)]
    pub(super) cni: Cni,
    /// Give each node an eth1 on a second public segment, with its own gateway
    #[arg(long)]
    pub(super) second_uplink: bool,
    /// A chart value
    #[arg(long, value_name = "KEY=VALUE")]
    pub(super) set: Vec<String>,
}

pub(crate) fn datapath(name: &str) -> serde_json::Result<Datapath> {
    serde_json::from_value(name.into())
}

/// What to print, or why the command failed.
pub(super) type Reply = Result<String, String>;
