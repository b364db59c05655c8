//! What the agent's TLS port and its probes answer. `mooring-daemon` decides who may ask.

mod metrics;

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use kube::Client;
pub(crate) use metrics::Metrics;
use mooring_api::nat::PodRef;
use mooring_daemon::{AdminServer, Health, Page, Refusal, Reply};
use tokio::{runtime::Handle, sync::watch::Receiver};

use crate::{
    datapath::{
        flows::{Flows, Losses, MAX_LISTED},
        meter::Meter,
    },
    inspect,
    tracer::Tracer,
};

const DEFAULT_FLOWS: usize = 1000;

#[derive(clap::Args)]
pub(crate) struct Listeners {
    /// The address of the TLS port, which the API server, Prometheus and other agents must reach.
    #[arg(long, env = "POD_IP", default_value_t = Ipv4Addr::LOCALHOST.into())]
    address: IpAddr,
    /// The TLS port, which serves metrics, the kernel's map, flows and traces.
    #[arg(long, default_value_t = 9733, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// The port on 127.0.0.1 that answers /livez and /readyz.
    #[arg(long, default_value_t = 9734, value_parser = clap::value_parser!(u16).range(1..))]
    probe_port: u16,
    /// The name of the agent's Pod, through whose proxy the kubectl plugin reaches the TLS port.
    #[arg(long, env = "POD_NAME")]
    pod_name: Option<String>,
}

/// The agent as the outside sees it.
pub(crate) struct Admin {
    /// A port that is taken must not keep addresses from being programmed, so its error is only reported.
    pub(crate) server: Result<AdminServer>,
    pub(crate) pod: Option<PodRef>,
    pub(crate) health: Health,
    pub(crate) metrics: Metrics,
    pub(crate) tracer: Arc<Tracer>,
}

impl Admin {
    pub(crate) fn open(
        listeners: &Listeners,
        node_name: &str,
        client: &Client,
        flows: Flows,
        losses: Receiver<Losses>,
        meter: Arc<Meter>,
    ) -> Result<Self> {
        let (health, metrics) = (Health::default(), Metrics::new(node_name, losses, meter)?);
        health.serve((Ipv4Addr::LOCALHOST, listeners.probe_port).into())?;
        let tracer = Arc::<Tracer>::default();
        let (shown, asked) = (metrics.clone(), tracer.clone());
        let endpoint = (listeners.address, listeners.port).into();
        let server = AdminServer::open(endpoint, client.clone(), move |page, query| {
            answer(page, query, &shown, &flows, &asked)
        });
        let namespace = client.default_namespace().into();
        let pod = listeners.pod_name.clone().map(|name| PodRef { namespace, name });
        Ok(Self { server, pod, health, metrics, tracer })
    }
}

fn answer(
    page: Page,
    query: &str,
    metrics: &Metrics,
    flows: &Flows,
    tracer: &Arc<Tracer>,
) -> Result<Reply, Refusal> {
    Ok(match page {
        Page::Map => Reply::json(&Handle::current().block_on(inspect::read())?)?,
        Page::Metrics => Reply::metrics(&metrics.gather()?)?,
        Page::Trace => {
            let query =
                serde_urlencoded::from_str(query).map_err(|error| Refusal::BadQuery(error.to_string()))?;
            Reply::json(&tracer.poll(query))?
        }
        Page::Flows => {
            let (addresses, limit) =
                flows_query(query).map_err(|error| Refusal::BadQuery(format!("{error:#}")))?;
            Reply::json(&flows.list(&addresses, limit)?)?
        }
    })
}

/// Reads `addresses=A,B&limit=N`. Both are optional.
fn flows_query(query: &str) -> Result<(BTreeSet<IpAddr>, usize)> {
    let (mut addresses, mut limit) = (BTreeSet::new(), DEFAULT_FLOWS);
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        match &*name {
            "addresses" => {
                for text in value.split(',').map(str::trim).filter(|text| !text.is_empty()) {
                    addresses.insert(text.parse().with_context(|| format!("{text:?} is not an IP address"))?);
                }
            }
            "limit" => {
                limit =
                    value.trim().parse().with_context(|| format!("the limit {value:?} is not a number"))?
            }
            _ => bail!("there is no parameter {name:?}; there are addresses and limit"),
        }
    }
    ensure!(limit <= MAX_LISTED, "the limit is at most {MAX_LISTED}");
    Ok((addresses, limit))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flows_query_is_read_or_refused_by_name() {
        let (addresses, limit) = flows_query("addresses=2001%3ADB8%3A0%3A%3A1,+192.0.2.1&limit=5").unwrap();
        assert_eq!(
            (addresses, limit),
            (["192.0.2.1", "2001:db8::1"].map(|text| text.parse().unwrap()).into(), 5)
        );
        for (query, cause) in
            [("addresses=web", "\"web\""), ("limit=100001", "at most"), ("pod=a", "\"pod\"")]
        {
            assert!(flows_query(query).unwrap_err().to_string().contains(cause), "{query}");
        }
    }
}
