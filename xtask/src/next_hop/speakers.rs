//! Real BGP daemons on the nodes, configured by the manual's own blocks.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use lab::{Lab, Node, Process, eventually, manual};

use super::{ENTRY, PAGE};
use crate::{build, trixie};

const CONFIG: &str = "/run/bgp.conf";
const LOG: &str = "/run/bgp.log";

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(crate) enum Daemon {
    Bird,
    Frr,
}

impl Daemon {
    /// Starts it on every node. The entry node takes the page's first block, and the others its second.
    pub(super) fn start(self, lab: &Lab) -> Result<Vec<Process>> {
        let (heading, command) = match self {
            Self::Bird => ("With BIRD", format!("bird -d -c {CONFIG} -s /run/bird.ctl")),
            Self::Frr => {
                let root = trixie::frr(&build::shell()?)?;
                ("With FRR", format!("unshare --mount sh -c \"$0\" frr '{}' {CONFIG}", root.display()))
            }
        };
        let blocks = manual::section(PAGE, heading)?.into_iter().collect_tuple();
        let (entry, others) = blocks.with_context(|| format!("{heading:?} should have two blocks"))?;
        let start = |node: &Node| {
            node.feed(&["tee", CONFIG], if node.name() == ENTRY { &entry.text } else { &others.text })?;
            let script = format!("exec {command} >{LOG} 2>&1");
            Ok(node.spawn(node.command("sh").args(["-c", &script, include_str!("frr.sh")]))?.into())
        };
        lab.nodes().iter().map(start).collect()
    }
}

/// Waits until the entry node has a session with each other node in each family.
pub(super) async fn sessions_are_up(lab: &Lab) -> Result<()> {
    eventually("every BGP session is up", async || {
        let sessions = lab.node(ENTRY)?.sh("ss --no-header --tcp state established sport = :179")?;
        ensure!(sessions.lines().count() == 2 * (lab.nodes().len() - 1), "there are only:\n{sessions}");
        Ok(())
    })
    .await
}

/// The end of each daemon's log, with the routes that it reads and writes.
pub(super) fn report(lab: &Lab) -> String {
    let script = format!("tail -n 15 {LOG}; for v in 4 6; do ip -$v route show table all type unicast; done");
    let of_node = |node: &Node| {
        format!("--- BGP on {}\n{}", node.name(), node.sh(&script).unwrap_or_else(|error| error.to_string()))
    };
    lab.nodes().iter().map(of_node).join("\n")
}
