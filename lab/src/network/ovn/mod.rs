//! Real OVN from Debian's packages, laid out as Kube-OVN lays it out.
//!
//! [`Central`] runs the databases and writes what Kube-OVN's controller would. [`Chassis`] and
//! [`LogicalPort`] give the commands for a node's side, wherever that node runs.

mod central;
mod chassis;

use std::{fs, net::IpAddr, os::unix::net::UnixStream};

use anyhow::{Context, Result};
use itertools::Itertools;

pub(crate) use self::chassis::pod_route;
pub use self::{
    central::{Central, Direction},
    chassis::{Chassis, LogicalPort},
};
use crate::{
    Host, PATIENCE, Process,
    network::{addresses::octets, sandbox::SHARED},
    paths,
    wait::blocking,
};

/// What Geneve leaves of the MTU.
pub const MTU: u16 = 1400;

/// Runs `ovs-vsctl` on one of the lab's nodes, with arguments as a shell takes them.
pub(crate) fn vsctl(node: &Host, arguments: &str) -> Result<String> {
    control(node, "ovs-vsctl", arguments)
}

fn control(host: &Host, tool: &str, arguments: &str) -> Result<String> {
    host.sh(&format!("exec {tool} --timeout={} {arguments}", PATIENCE.as_secs()))
}

/// `02:00` and then the last four bytes of an address.
pub(crate) fn mac_of(address: IpAddr) -> String {
    format!("02:00:{:02x}", octets(address).iter().tail(4).format(":"))
}

/// Starts a daemon that logs to `HOST-NAME.log` in the folder that the hosts share.
pub(crate) fn spawn(host: &Host, name: &str, line: &str) -> Result<Process> {
    host.run(|| Ok(["/run/openvswitch", "/run/ovn"].into_iter().try_for_each(fs::create_dir_all)?))?;
    let log = host.run(|| Ok(fs::File::create(format!("{SHARED}/{}-{name}.log", host.name()))?))?;
    let mut words = line.split_whitespace();
    let mut command = host.command(words.next().unwrap_or_default());
    command.args(words).arg("-vsyslog:off").stderr(log);
    Ok(host.spawn(&mut command)?.into())
}

/// Makes an empty database, and returns once its server listens on `socket`.
pub(crate) fn serve_database(
    host: &Host,
    name: &str,
    schema: &str,
    socket: &str,
    options: &str,
) -> Result<Process> {
    let schema = paths::ovn().join("usr/share").join(schema);
    let file = format!("/run/{name}.db");
    host.exec(&["ovsdb-tool", "create", &file, &schema.to_string_lossy()])
        .context("OVN may be missing: run `cargo xtask build`")?;
    let server = spawn(host, name, &format!("ovsdb-server {file} --remote=punix:{socket} {options}"))?;
    blocking(&format!("{socket} is served"), || host.run(|| Ok(UnixStream::connect(socket)?)))?;
    Ok(server)
}
