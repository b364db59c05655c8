//! A routed network: real BIRD on the nodes and on `router`.

use std::{fs, net::IpAddr};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;

use crate::{
    Lab, Part,
    cluster::objects::{Edit, class},
    eventually, manual,
    network::{
        addresses::{Dual, LAN, ROUTED},
        sandbox::SHARED,
    },
};

/// The class whose addresses are announced by route.
pub const ROUTED_CLASS: &str = "routed";

/// Each host has its own `/run`.
const SOCKET: &str = "/run/bird.ctl";

pub(crate) fn bird(host: &str) -> String {
    let role = if host == "router" { "router" } else { "node" };
    format!("bird -f -c {SHARED}/bird-{role}.conf -s {SOCKET}")
}

impl Lab {
    /// Makes the class [`ROUTED_CLASS`], and has these nodes speak BGP to `router`, configured as
    /// the manual says.
    pub async fn start_bgp(&self, nodes: &[&str]) -> Result<()> {
        let blocks = manual::section("docs/failures.md", "Routed networks")?;
        let example = blocks.iter().find(|block| block.language == "bird").context("no BIRD example")?;
        fs::write(self.sandbox.file("bird-node.conf"), format!("log stderr all;\n{}", example.text))?;
        fs::write(self.sandbox.file("bird-router.conf"), router_config())?;
        for host in ["router"].iter().chain(nodes) {
            self.start(&Part::Bird((*host).into())).await?;
        }
        self.admin
            .apply(class(ROUTED_CLASS, &ROUTED.both()).with("spec.parameters.announce", "Route"))
            .await?;
        eventually("every BGP session is up", async || {
            let sessions = self.router().exec(&["birdc", "-s", SOCKET, "show", "protocols"])?;
            ensure!(sessions.matches("Established").count() == 2 * nodes.len(), "{sessions}");
            Ok(())
        })
        .await
    }

    /// What BIRD on `router` shows of the routes to exactly this address.
    pub fn bgp_routes(&self, address: IpAddr) -> Result<String> {
        self.router().exec(&[
            "birdc",
            "-s",
            SOCKET,
            "show",
            "route",
            "all",
            &IpNet::from(address).to_string(),
        ])
    }
}

fn router_config() -> String {
    let (Dual { v4, v6 }, id) = (LAN, LAN.host(1).v4);
    let family = |(family, peers)| {
        format!(
            "protocol kernel {{ {family} {{ export all; }}; }}
            protocol bgp {{
                local as 64500;
                neighbor range {peers} as 64512;
                dynamic name \"{family}_node\";
                {family} {{ import all; export none; }};
            }}\n"
        )
    };
    let families = [("ipv4", v4), ("ipv6", v6)].map(family).concat();
    format!("log stderr all;\nrouter id {id};\nprotocol device {{}}\n{families}")
}
