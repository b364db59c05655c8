//! While a workload has NATMaps on several nodes, each keeps fetching the others' flows of it.
//! Its packets may then enter by one node and leave by another, and it may move at any moment.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use itertools::Itertools;
use kube::{Api, Client};
use mooring_api::{inspect::Flow, nat::NATNode};
use tokio::{
    sync::watch::{Receiver, Sender},
    task::{JoinHandle, block_in_place},
    time::{sleep, timeout},
};
use tracing::warn;

use super::{Flows, MAX_LISTED, clients};
use crate::desired::{Peers, SharedMap};

const FETCH_EVERY: Duration = Duration::from_millis(100);
/// Slow fetches come further apart, by this many times their length, to spare the CPU.
const REST: u32 = 4;
/// A new connection may wait for two fetches, and TCP doubles its own wait after each second that it loses.
const LONGEST_REST: Duration = Duration::from_millis(300);
const RETRY: Duration = Duration::from_millis(500);
const API_PATIENCE: Duration = Duration::from_secs(3);

/// For each peer, the NATMaps as they stood when the last fetch from it began that succeeded.
pub(crate) type Fetched = Peers;

/// Runs one task for each peer, so that a silent one holds up no other.
pub(crate) async fn share(
    client: Client,
    flows: Flows,
    mut peers: Receiver<Peers>,
    fetched: Sender<Fetched>,
) {
    let mut tasks = BTreeMap::<String, JoinHandle<()>>::new();
    while peers.changed().await.is_ok() {
        let nodes = peers.borrow_and_update().keys().cloned().collect_vec();
        tasks.extract_if(.., |node, _| !nodes.contains(node)).for_each(|(_, task)| task.abort());
        fetched.send_modify(|fetched| fetched.retain(|node, _| nodes.contains(node)));
        for node in nodes {
            let follow =
                follow(Api::all(client.clone()), node.clone(), flows.clone(), peers.clone(), fetched.clone());
            tasks.entry(node).or_insert_with(|| tokio::spawn(follow));
        }
    }
}

async fn follow(
    reports: Api<NATNode>,
    node: String,
    flows: Flows,
    peers: Receiver<Peers>,
    fetched: Sender<Fetched>,
) {
    let (mut port, mut was_cut) = (None, false);
    loop {
        // The peer's certificate changes when it restarts. With the API away, the last one known is still tried.
        match find_port(&reports, &node).await {
            Ok(found) => port = Some(found),
            Err(error) => warn!(node, "cannot find a peer's port: {error:#}"),
        }
        while let Some(port) = &port {
            let (started, maps) = (Instant::now(), peers.borrow().get(&node).cloned().unwrap_or_default());
            match fetch(port, &maps, &flows).await {
                Ok(most) if most >= MAX_LISTED && !std::mem::replace(&mut was_cut, true) => {
                    warn!(node, ?maps, "only {MAX_LISTED} of a workload's flows follow it to this node");
                }
                Ok(_) => {}
                Err(error) => {
                    warn!(node, "cannot take in a peer's flows: {error:#}");
                    break;
                }
            }
            fetched.send_if_modified(|fetched| fetched.insert(node.clone(), maps.clone()) != Some(maps));
            sleep((started.elapsed() * REST).clamp(FETCH_EVERY, LONGEST_REST)).await;
        }
        sleep(RETRY).await;
    }
}

async fn find_port(reports: &Api<NATNode>, node: &str) -> Result<(SocketAddr, String)> {
    let status = timeout(API_PATIENCE, reports.get(node)).await??.status;
    status.and_then(|status| status.endpoint.zip(status.fingerprint)).context("its NATNode names none")
}

/// Gives the length of the longest list that came.
async fn fetch(
    (endpoint, fingerprint): &(SocketAddr, String),
    maps: &[SharedMap],
    flows: &Flows,
) -> Result<usize> {
    let mut most = 0;
    // One request for each workload, so that none takes another's room in the list.
    for SharedMap { addresses, .. } in maps {
        let path = format!("/flows?addresses={}&limit={MAX_LISTED}", addresses.iter().join(","));
        let body = mooring_daemon::get(*endpoint, fingerprint, &mooring_daemon::own_token()?, &path).await?;
        let listed = serde_json::from_slice::<Vec<Flow>>(&body)?
            .into_iter()
            .map(clients::as_it_arrives_here)
            .collect_vec();
        most = most.max(listed.len());
        block_in_place(|| flows.resume(&addresses.iter().copied().collect(), &listed))?;
    }
    Ok(most)
}
