//! `trace`: an address's packets as its node decides on them, as lines or as a capture file.

mod capture;
mod summary;

use std::{
    path::PathBuf,
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail};
use capture::Capture;
use itertools::Itertools;
use mooring_api::{
    inspect::{self, TraceQuery, TracedPacket},
    nat::{NATMap, Role},
};
use serde_json::json;
use tokio::{signal::ctrl_c, time::sleep};

use super::{agents::Agents, count, drift, flows, node};
use crate::{
    change,
    cluster::Cluster,
    output::{self, Output},
    selector::Selector,
};

const POLL: Duration = Duration::from_millis(200);
const LONGEST: Duration = Duration::from_secs(9 * 60);
const READY_WITHIN: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub(crate) struct Trace {
    /// The address, or its name
    address: Selector,
    /// Stop after this many packets
    #[arg(short, long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..=1_000_000), value_name = "N")]
    count: u32,
    /// Stop after this long, 9m at most
    #[arg(long, default_value = "1m", value_parser = duration, value_name = "DURATION")]
    duration: Duration,
    /// Write a pcapng file for Wireshark, with each verdict as its packet's comment; - is standard output
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    Some(change::duration(text)?).filter(|it| *it <= LONGEST).ok_or("a trace lasts 9m at most")
}

impl Trace {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        let (address, node_name) = self.locate(cluster).await?;
        let (node, agents) = (node::named(cluster.list().await?, &node_name)?, Agents::new(cluster));
        let reader = jiff::Timestamp::now().as_nanosecond() as u64;
        let poll = async |is_last| {
            let path =
                format!("/trace?{}", serde_urlencoded::to_string(TraceQuery { reader, address, is_last })?);
            let trace: inspect::Trace = agents.get(&node, &path).await?.map_err(|it| anyhow!(it.message))?;
            match trace.refusal {
                Some(why) => bail!("{node_name} cannot trace {address}: {why}"),
                None => Ok(trace),
            }
        };
        let (mut interrupted, mut left) = (pin!(ctrl_c()), self.count as usize);
        let (asked_at, mut started) = (Instant::now(), None);
        let mut trace = poll(false).await?;
        let mut capture = self.pcap.as_deref().map(Capture::create).transpose()?;
        let mut is_last = false;
        loop {
            if trace.is_ready && started.is_none() {
                output::note(&format!("Tracing {address} on {node_name}."));
                started = Some(Instant::now());
            }
            for packet in trace.packets.iter().take(left) {
                left -= 1;
                capture.as_mut().map_or_else(
                    || print(packet, output),
                    |capture| capture.write(packet, verdict(packet)),
                )?;
            }
            if trace.has_gap && left > 0 {
                output::note(
                    "Warning: packets came faster than they could be traced, and some are missing here.",
                );
            }
            if is_last {
                break;
            }
            is_last = left == 0
                || started.map_or(asked_at.elapsed() > READY_WITHIN, |it| it.elapsed() >= self.duration)
                || tokio::select! { _ = &mut interrupted => true, () = sleep(POLL) => false };
            trace = poll(is_last).await?;
        }
        started.with_context(|| {
            format!("the trace on {node_name} never began; see `kubectl mooring node {node_name}`")
        })?;
        output::note(&format!("Traced {}.", count(self.count as usize - left, "packet")));
        Ok(())
    }

    /// The address as its NATMap has it, and the node that its workload runs on.
    async fn locate(&self, cluster: &Cluster) -> Result<(std::net::IpAddr, String)> {
        let (selector, maps) = (&self.address, cluster.list::<NATMap>().await?);
        let asked = flows::addresses(cluster, selector).await?;
        let serving = drift::desired(&maps).filter(|it| {
            it.map.spec.role == Role::Active
                && it.backend().is_some()
                && asked.iter().any(|&part| it.entry.allocation().holds(part))
        });
        match &serving.collect_vec()[..] {
            [only] => Ok((only.entry.address, only.node().into())),
            [] => bail!(
                "no node translates or routes {selector}; `kubectl mooring explain {selector}` says whether it is idle or load-balanced"
            ),
            several => bail!(
                "{selector} is {}; name one",
                several.iter().map(|it| it.entry.allocation()).join(" and ")
            ),
        }
    }
}

fn verdict(packet: &TracedPacket) -> String {
    packet.dropped.as_ref().map_or("forwarded".into(), |reason| format!("dropped: {reason}"))
}

fn print(packet: &TracedPacket, output: Output) -> Result<()> {
    let summary = summary::of(&packet.bytes.0);
    let mut data = json!(packet);
    data["summary"] = summary.as_str().into();
    if output.is_yaml() {
        output::line("---")?;
    }
    output.show(&data, || {
        let time = packet.time.strftime("%H:%M:%S%.6fZ");
        output::line(&format!("{time}  {summary}, {} bytes  {}", packet.length, verdict(packet)))
    })
}
