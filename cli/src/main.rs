//! `kubectl mooring`: reserves, attaches and explains public addresses.

mod admin;
mod change;
mod cluster;
mod complete;
mod holding;
mod output;
mod progress;
mod proxy;
mod selector;
mod tenant;
mod time;

use std::{io, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand, error::ErrorKind};

use crate::{
    admin::Faulty,
    cluster::{Answer, Connection},
    output::Output,
    progress::TimedOut,
};

const AFTER_HELP: &str = "\
ADDRESS is an IP address or prefix, or the name of its claim, attachment, Service or Gateway.
list, explain and detach also take a hostname.
top, usage, preflight, adopt and restore cover every namespace unless --namespace names one.

Exit status: 0 done or healthy, 1 failed, 2 wrong usage, 3 written but not ready in time,
4 a check found a fault.";

const FOR_ADMINS: &str = "this command needs the chart's admin ClusterRole, by default mooring-admin \
(a tenant reads causes with `kubectl mooring explain`)";

/// Public addresses for VMs: reserve them, attach them, and see what the nodes do with them.
#[derive(Parser)]
#[command(name = "kubectl-mooring", bin_name = "kubectl mooring", version, after_help = AFTER_HELP)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten, next_help_heading = "Global options")]
    output: Output,
    #[command(flatten, next_help_heading = "Global options")]
    connection: Connection,
}

#[derive(Subcommand)]
enum Command {
    /// List addresses and hostnames, and what they are attached to
    #[command(aliases = ["ls", "get"])]
    #[command(after_help = "Examples:\n  kubectl mooring list -o wide\n  kubectl mooring list www --watch")]
    List(tenant::List),
    /// Reserve an address, to keep until it is released
    #[command(
        after_help = "Examples:\n  kubectl mooring reserve www\n  kubectl mooring reserve mail --family Dual --class premium"
    )]
    Reserve(tenant::Reserve),
    /// Attach an address, or a hostname on a shared Gateway, to a VM, a pod, a Service or another application
    #[command(
        after_help = "Examples:\n  kubectl mooring attach www --to web --port 80,443\n  kubectl mooring attach ssh --new --to vm/web --port 2222:22@192.0.2.0/24\n  kubectl mooring attach mail --to pod/smtp-0 --port 25 --egress-for tcp/25\n  kubectl mooring attach vip --to service/routers --whole-ip --failover\n  kubectl mooring attach --hostname shop.example.org --to web"
    )]
    Attach(Box<tenant::Attach>),
    /// Open more ports of an attached address
    #[command(
        after_help = "Examples:\n  kubectl mooring open www --port 8443,udp/443\n  kubectl mooring open www --port 22@192.0.2.0/24"
    )]
    Open(tenant::Ports),
    /// Close ports of an attached address, or close one to some of its clients
    #[command(
        after_help = "Examples:\n  kubectl mooring close www --port 80\n  kubectl mooring close www --port 22@192.0.2.0/24"
    )]
    Close(tenant::Ports),
    /// Move an address, with its settings, to another application
    #[command(after_help = "Examples:\n  kubectl mooring move www --to standby")]
    Move(tenant::Move),
    /// Make a VM's own connections leave from this address
    #[command(after_help = "Examples:\n  kubectl mooring primary mail")]
    Primary(tenant::Primary),
    /// Print netplan and cloud-init for a VM's routed addresses
    #[command(
        after_help = "Examples:\n  kubectl mooring guest-config web\n  kubectl mooring guest-config vm/web --interface eth0 --only netplan"
    )]
    GuestConfig(tenant::GuestConfig),
    /// Take an address off its application and keep it, or remove a hostname
    #[command(
        after_help = "Examples:\n  kubectl mooring detach www\n  kubectl mooring detach 203.0.113.7 --release"
    )]
    Detach(tenant::Detach),
    /// Give up an address that is not attached
    #[command(after_help = "Examples:\n  kubectl mooring release www")]
    Release(tenant::Release),
    /// Follow an address from its claim to its node, for an admin into the kernel, or a hostname to its Gateway, and name what is broken
    #[command(
        after_help = "Examples:\n  kubectl mooring explain 203.0.113.7\n  kubectl mooring explain www --from 192.0.2.9 --port 2222\n  kubectl mooring explain shop.example.org"
    )]
    Explain(admin::Explain),
    /// Serve a read-only web page of the addresses, and for an admin of the nodes, to this machine
    #[command(after_help = "Examples:\n  kubectl mooring ui\n  kubectl mooring ui --port 0")]
    Ui(admin::Ui),
    /// (admin) Check the controller, the neighbours, the classes, every node and every address
    Doctor,
    /// (admin) Write one archive for a bug report, with no secret in it
    #[command(
        after_help = "Examples:\n  kubectl mooring bundle\n  kubectl mooring bundle bug.tar.gz --node node-1"
    )]
    Bundle(admin::Bundle),
    /// (admin) Show what a node's kernel holds, with counters and any drift
    #[command(after_help = "Examples:\n  kubectl mooring node node-1")]
    Node(admin::Node),
    /// (admin) List the connections of an address or a node
    #[command(after_help = "Examples:\n  kubectl mooring flows 203.0.113.7")]
    Flows(admin::Flows),
    /// (admin) Show an address's packets as they come, each with its verdict
    #[command(
        after_help = "Examples:\n  kubectl mooring trace 203.0.113.7 --count 50\n  kubectl mooring trace 203.0.113.7 --pcap - | wireshark -k -i -"
    )]
    Trace(admin::Trace),
    /// (admin) Show the busiest addresses
    #[command(after_help = "Examples:\n  kubectl mooring top --interval 10s")]
    Top(admin::Top),
    /// (admin) Show the bytes of each tenant and address in a period, from Prometheus
    #[command(
        after_help = "Examples:\n  kubectl mooring usage --since 30d --prometheus monitoring/prometheus:9090\n  kubectl mooring usage --since 2026-01-01 --until 2026-02-01 --by tenant -o csv --prometheus http://localhost:9090"
    )]
    Usage(admin::Usage),
    /// Show how much of each class is in use; for a tenant, its allowance and its resting addresses
    Classes,
    /// (admin) Check the cluster before the install, and say what taking over from cozy-proxy would change
    Preflight(admin::Preflight),
    /// (admin) Reserve the addresses that Services already show
    Adopt(admin::Adopt),
    /// (admin) Show who held an address, and when
    #[command(
        after_help = "Examples:\n  kubectl mooring history 203.0.113.7\n  kubectl mooring history 203.0.113.7 --at '2026-01-31 14:05 UTC'"
    )]
    History(admin::History),
    /// (admin) Reserve one address in particular for a namespace
    #[command(after_help = "Examples:\n  kubectl mooring assign 203.0.113.25 --to tenant-a --name mail")]
    Assign(admin::Assign),
    /// (admin) Give one namespace's address to another, with no moment in which it is free
    #[command(
        after_help = "Examples:\n  kubectl mooring transfer 203.0.113.25 --from tenant-a --to tenant-b"
    )]
    Transfer(admin::Transfer),
    /// (admin) Print every class, address, claim and attachment, for restore
    Backup,
    /// (admin) Make what a backup has and the cluster lacks, with the same addresses
    Restore(admin::Restore),
    /// (admin) Stop the traffic of an address, a VM or a tenant
    #[command(
        after_help = "Examples:\n  kubectl mooring suspend 203.0.113.7 --reason 'abuse report 4711'\n  kubectl mooring suspend 203.0.113.7 --blackhole --reason 'under attack'\n  kubectl mooring suspend --vm web -n tenant-a --reason 'port scans'\n  kubectl mooring suspend --tenant tenant-a --reason unpaid"
    )]
    Suspend(admin::Suspend),
    /// (admin) Lift a suspension, or accept the state that etcd was restored to
    #[command(
        after_help = "Examples:\n  kubectl mooring resume 203.0.113.7\n  kubectl mooring resume --tenant tenant-a\n  kubectl mooring resume --cluster"
    )]
    Resume(admin::Resume),
}

async fn run(Arguments { command, output, connection }: Arguments) -> Result<()> {
    let all_namespaces = connection.all_namespaces;
    let spans_namespaces = matches!(
        command,
        Command::List(_)
            | Command::Top(_)
            | Command::Usage(_)
            | Command::Preflight(_)
            | Command::Adopt(_)
            | Command::Backup
            | Command::Restore(_)
            | Command::Ui(_)
            | Command::Doctor
            | Command::Bundle(_)
            | Command::Classes
    );
    if all_namespaces && !spans_namespaces {
        let message = "this command works on one address or node; leave out --all-namespaces";
        Arguments::command().error(ErrorKind::ArgumentConflict, message).exit();
    }
    if output.is_csv() && !matches!(command, Command::Usage(_)) {
        Arguments::command().error(ErrorKind::ArgumentConflict, "only usage prints CSV; use -o json").exit();
    }
    let cluster = &connection.open().await?;
    let for_admins = match command {
        Command::List(command) => return command.run(cluster, all_namespaces, output).await,
        Command::Reserve(command) => return command.run(cluster, output).await,
        Command::Attach(command) => return command.run(cluster, output).await,
        Command::Open(command) => return command.run(tenant::Change::Open, cluster, output).await,
        Command::Close(command) => return command.run(tenant::Change::Close, cluster, output).await,
        Command::Move(command) => return command.run(cluster, output).await,
        Command::Primary(command) => return command.run(cluster, output).await,
        Command::GuestConfig(command) => return command.run(cluster, output).await,
        Command::Detach(command) => return command.run(cluster, output).await,
        Command::Release(command) => return command.run(cluster, output).await,
        Command::Explain(command) => command.run(cluster, output).await,
        Command::Ui(command) => return command.run(cluster, output).await,
        Command::Doctor => admin::doctor(cluster, output).await,
        Command::Bundle(command) => command.run(cluster, output).await,
        Command::Node(command) => command.run(cluster, output).await,
        Command::Flows(command) => command.run(cluster, output).await,
        Command::Trace(command) => command.run(cluster, output).await,
        Command::Top(command) => command.run(cluster, output).await,
        Command::Usage(command) => command.run(cluster, output).await,
        Command::Classes => match admin::classes(cluster, output).await {
            Err(error) if cluster::is_forbidden(&error) => return tenant::classes(cluster, output).await,
            outcome => outcome,
        },
        Command::Preflight(command) => command.run(cluster, output).await,
        Command::Adopt(command) => command.run(cluster, output).await,
        Command::History(command) => command.run(cluster, output).await,
        Command::Assign(command) => command.run(cluster, output).await,
        Command::Transfer(command) => command.run(cluster, output).await,
        Command::Backup => admin::backup(cluster, output).await,
        Command::Suspend(command) => command.run(cluster, output).await,
        Command::Resume(command) => command.run(cluster, output).await,
        Command::Restore(command) => command.run(cluster, output).await,
    };
    // A denial that has been explained already is no longer the outermost error.
    for_admins.map_err(|error| match error.chain().next().and_then(|outermost| outermost.downcast_ref()) {
        Some(answer) if Answer::is_denial(answer) => error.context(FOR_ADMINS),
        _ => error,
    })
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = match complete::request() {
        Some(words) => complete::answer(&words).await,
        None => run(Arguments::parse()).await,
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // The reader, such as `head`, has had all that it wants.
        Err(error)
            if error.downcast_ref().is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) if error.is::<Faulty>() => ExitCode::from(4),
        Err(error) => {
            output::error(&error);
            ExitCode::from(if error.is::<TimedOut>() { 3 } else { 1 })
        }
    }
}
