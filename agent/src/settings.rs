//! The flags of `mooring-agent run`.

use std::path::PathBuf;

use crate::{admin_server::Listeners, datapath::Preference, host::Sysctls, plan::Uplink};

#[derive(clap::Args)]
pub(crate) struct Settings {
    /// The name of this node's Node object.
    #[arg(long, env = "NODE_NAME")]
    pub(crate) node_name: String,
    /// `auto` takes eBPF unless the kernel lacks TCX or the fast path would skip a firewall or network policy.
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pub(crate) datapath: Preference,
    /// The most addresses that this node serves.
    #[arg(long, default_value_t = 16_384, value_parser = clap::value_parser!(u32).range(1..=mooring_ebpf::MAX_ADDRESSES.into()))]
    pub(crate) max_addresses: u32,
    /// How many flows the node's workloads have as their fair shares, together.
    #[arg(long, default_value_t = 262_144, value_parser = clap::value_parser!(u32).range(1024..=1 << 24))]
    pub(crate) max_flows: u32,
    /// Send what leaves from addresses in CIDR through GATEWAY on INTERFACE. May be repeated.
    #[arg(long = "uplink", value_name = "CIDR,INTERFACE,GATEWAY")]
    pub(crate) uplinks: Vec<Uplink>,
    /// Repeat every L2 announcement this often, for switches and routers that forget.
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..=86_400))]
    pub(crate) announce_every: Option<u64>,
    /// Once in sync, remove this node's taint local.sdn.cozystack.io/agent-not-ready.
    #[arg(long)]
    pub(crate) remove_startup_taint: bool,
    /// Load the eBPF programs from this file, in place of the built-in ones.
    #[arg(long, value_name = "PATH")]
    pub(crate) ebpf_object: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) sysctls: Sysctls,
    #[command(flatten)]
    pub(crate) listeners: Listeners,
}
