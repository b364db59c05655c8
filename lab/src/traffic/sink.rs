//! Counts and drops packets in the kernel, so that a flood costs its receiver little.

use anyhow::{Context, Result, ensure};
use mooring_api::inspect::Traffic;
use serde::Deserialize;
use serde_json::Value;

use crate::{Host, eventually};

/// Stays in place until it is removed, even if dropped.
pub struct Sink {
    host: Host,
    table: String,
}

impl Host {
    /// Swallows what arrives on `interface` and matches the nftables expression `matching`.
    pub fn sink(&self, interface: &str, matching: &str) -> Result<Sink> {
        self.add_sink("netdev", &format!("ingress device {interface} priority 0"), matching, "drop")
    }

    /// Like [`Self::sink`], but lets the packets go on.
    pub fn tally(&self, interface: &str, matching: &str) -> Result<Sink> {
        self.add_sink("netdev", &format!("ingress device {interface} priority 0"), matching, "continue")
    }

    /// Like [`Self::sink`], for packets that have come all the way to the host's own sockets.
    pub fn sink_at_input(&self, matching: &str) -> Result<Sink> {
        // After every other chain, and before conntrack confirms the flow.
        self.add_sink("inet", "input priority 1000", matching, "drop")
    }

    /// Like [`Self::tally`], on whichever interface the host's own packets arrive.
    pub fn tally_at_input(&self, matching: &str) -> Result<Sink> {
        self.add_sink("inet", "input priority 1000", matching, "continue")
    }

    fn add_sink(&self, family: &str, hook: &str, matching: &str, verdict: &str) -> Result<Sink> {
        let table = format!("{family} sink{}", rand::random::<u32>());
        self.nft(&format!(
            "table {table} {{
                counter swallowed {{}}
                chain swallow {{
                    type filter hook {hook}
                    {matching} counter name swallowed {verdict}
                }}
            }}\n"
        ))?;
        Ok(Sink { host: self.clone(), table })
    }
}

impl Sink {
    pub fn count(&self) -> Result<u64> {
        Ok(self.traffic()?.packets)
    }

    pub fn traffic(&self) -> Result<Traffic> {
        let listing =
            self.host.exec(&["nft", "--json", &format!("list counter {} swallowed", self.table)])?;
        let listing: Value = serde_json::from_str(&listing)?;
        Traffic::deserialize(&listing["nftables"][1]["counter"]).context("nft listed no counter")
    }

    pub fn remove(self) -> Result<()> {
        self.host.nft(&format!("delete table {}\n", self.table)).map(drop)
    }

    /// Waits until exactly `count` packets have come.
    pub async fn reaches(&self, count: u64) -> Result<()> {
        eventually(&format!("{count} packets have reached {}", self.host.name()), async || {
            let arrived = self.count()?;
            ensure!(arrived == count, "{arrived} have");
            Ok(())
        })
        .await
    }
}
