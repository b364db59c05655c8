//! Three real API servers behind one address, as the `kubernetes` Service spreads connections.

use std::{net::IpAddr, process::Stdio};

use anyhow::Result;

use crate::{Host, Lab, Process, cluster::control_plane, eventually, network::sandbox::SHARED};

/// The two servers beside the lab's own. All three share its etcd and its host.
const PORTS: [u16; 2] = [6444, 6445];
const TABLE: &str = "ip api_servers";
/// The user that the chart gives the controller, which tells it from `admin`'s other clients.
const CONTROLLER_USER: u32 = 65532;

/// The lab's own clients stay with its own server, which is never cut off.
pub struct ApiServers {
    host: Host,
    _processes: Vec<Process>,
}

/// One of the two servers that can be cut off.
#[derive(Clone, Copy)]
pub enum ApiServer {
    Second,
    Third,
}

impl ApiServer {
    fn port(self) -> u16 {
        PORTS[self as usize]
    }
}

impl Lab {
    /// Starts two more API servers, which get no connections yet.
    pub async fn add_api_servers(&self) -> Result<ApiServers> {
        let (host, mut processes) = (self.admin_host.clone(), Vec::new());
        for port in PORTS {
            let line = format!(
                "{} --secure-port={port} --endpoint-reconciler-type=none",
                control_plane::apiserver(self.state().api_server, self.families())
            );
            let mut words = line.split_whitespace();
            let mut command = host.command(words.next().unwrap_or_default());
            processes.push(host.spawn(command.args(words).stderr(Stdio::null()))?.into());
        }
        for port in PORTS {
            let url = format!("https://{}:{port}/readyz", control_plane::api_address().ip());
            let ask = format!("curl --silent --fail --max-time 10 --cacert {SHARED}/serving.crt {url}");
            eventually(&format!("the API server on port {port} is ready"), async || host.sh(&ask)).await?;
        }
        let (address, port) = (control_plane::api_address().ip(), control_plane::api_address().port());
        let opening = format!("ip daddr {address} tcp dport {port} tcp flags syn");
        host.nft(&format!(
            "table {TABLE} {{
                set dead {{ type inet_service; }}
                chain choose {{}}
                chain remote {{ type nat hook prerouting priority -100; {opening} jump choose; }}
                chain local {{ type nat hook output priority -100; meta skuid {CONTROLLER_USER} {opening} jump choose; }}
                chain input {{ type filter hook input priority 0; tcp dport @dead drop; }}
                chain output {{ type filter hook output priority 0; tcp sport @dead drop; }}
            }}\n"
        ))?;
        Ok(ApiServers { host, _processes: processes })
    }
}

impl ApiServers {
    /// Sends all new connections to one server.
    pub fn send_all_to(&self, server: ApiServer) -> Result<()> {
        self.choose(&format!("meta l4proto tcp dnat to {}:{}", Self::address(), server.port()))
    }

    /// Sends each new connection to any of the three, whether it lives or not.
    pub fn spread(&self) -> Result<()> {
        let address = Self::address();
        let [second, third] = PORTS.map(|port| format!("meta l4proto tcp dnat to {address}:{port}"));
        self.choose(&format!("numgen random mod 3 0 {second}; numgen random mod 2 0 {third};"))
    }

    /// Drops all that this server sends or is sent, and lets the other back.
    pub fn cut_off(&self, server: ApiServer) -> Result<()> {
        let port = server.port();
        self.host.nft(&format!("flush set {TABLE} dead\nadd element {TABLE} dead {{ {port} }}\n")).map(drop)
    }

    /// Leaves the lab with its own server alone.
    pub fn remove(self) -> Result<()> {
        self.host.nft(&format!("delete table {TABLE}\n")).map(drop)
    }

    fn address() -> IpAddr {
        control_plane::api_address().ip()
    }

    fn choose(&self, rules: &str) -> Result<()> {
        self.host
            .nft(&format!("flush chain {TABLE} choose\ntable {TABLE} {{ chain choose {{\n{rules}\n}}\n}}\n"))
            .map(drop)
    }
}
