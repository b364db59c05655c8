//! One address: what `explain`, `top` and `flows` print of it.
//!
//! The snapshot only says where to look. The objects are read anew, or a live kernel would seem to drift from them.

use std::collections::BTreeSet;

use anyhow::Result;
use futures::future::try_join_all;
use itertools::Itertools;
use mooring_api::{inspect::Flow, range::parse_address, routed::Allocation};
use serde_json::{Value, json};

use super::{
    maps,
    nodes::{Kernels, Programmed},
    preview,
    query::Query,
    refusal::Refusal,
    snapshot::{Row, Scope, Snapshot},
};
use crate::{
    admin::{
        explain::{Explain, Explanation, Objects},
        flows,
    },
    cluster::{self, Cluster},
    holding::{Holding, Inventory},
    selector::Selector,
};

const MAX_FLOWS: usize = 100;

pub(super) async fn view(
    kernels: &Kernels<'_>,
    scope: Scope,
    snapshot: &Snapshot,
    query: &Query,
) -> Result<Value, Refusal> {
    let cluster = kernels.cluster;
    let explain = Explain {
        address: query.require("name", str::parse)?,
        from: query.read("client", parse_address)?,
        port: query.read("port", str::parse)?,
    };
    let namespace = query.read("namespace", cluster::name)?;
    let namespace = namespace.as_deref().unwrap_or(cluster.namespace());
    let objects = match (scope, &explain.address) {
        (Scope::Cluster, &Selector::Address(address)) => {
            around(cluster, snapshot, Inventory::default(), None, &[snapshot.whole(address)]).await?
        }
        (_, selector) => {
            let inventory = Inventory::read(cluster, Some(namespace)).await?;
            // It must not seem to a tenant that nobody has another's address.
            let addresses = inventory.find(selector, namespace).map_err(Refusal::not_found)?.addresses();
            match scope {
                Scope::Cluster => around(cluster, snapshot, inventory, Some(namespace), &addresses).await?,
                Scope::Namespace => {
                    Objects { inventory, records: Vec::new(), maps: Vec::new(), is_tenant: true }
                }
            }
        }
    };
    let Explanation { allocation, holding, findings, node, actual } =
        explain.follow(cluster, kernels.agents, &objects, namespace).await?;

    let mut view = json!({
        "address": allocation,
        "row": holding.map(Row::of),
        "findings": findings,
        "node": node,
        "live": null,
    });
    if let Some((node, actual)) = node.zip(actual) {
        let per_second = kernels.rates(node, &actual);
        let path = format!("/flows?limit={MAX_FLOWS}&addresses={}", actual.address);
        let reply = kernels.agents.get::<Vec<Flow>>(&kernels.node(node).await?, &path).await?;
        let flows = reply.iter().flatten().sorted_by_key(|flow| (flow.protocol, flow.peer));
        let flows = flows.map(|flow| json!({ "protocol": flows::protocol(flow.protocol), "flow": flow }));
        view["live"] = json!({
            "kernel": Programmed::from(&actual),
            "perSecond": per_second,
            "flows": flows.collect_vec(),
            "maxFlows": MAX_FLOWS,
            "flowsFailure": reply.as_ref().err(),
        });
    }
    Ok(view)
}

/// Adds all that touches `addresses` to an inventory, which has the namespace `known` already.
async fn around(
    cluster: &Cluster,
    snapshot: &Snapshot,
    mut inventory: Inventory,
    known: Option<&str>,
    addresses: &[Allocation],
) -> Result<Objects> {
    let mut records = Vec::new();
    for &address in addresses {
        records.extend(preview::record(cluster, address).await?);
    }
    let claiming = records.iter().filter_map(|it| cluster::name(&it.spec.claim_ref.as_ref()?.namespace).ok());
    let seen = addresses.iter().flat_map(|&address| snapshot.namespaces_of(address)).map(String::from);
    let namespaces: BTreeSet<_> = claiming.chain(seen).collect();
    for namespace in namespaces.iter().filter(|it| Some(it.as_str()) != known) {
        let more = Inventory::read(cluster, Some(namespace)).await?;
        inventory.claims.extend(more.claims);
        inventory.attachments.extend(more.attachments);
        inventory.services.extend(more.services);
    }

    let is_served = |it: &Holding| addresses.iter().any(|&ip| it.around(ip).is_some());
    let served = inventory.holdings().into_iter().filter(is_served);
    let maps = try_join_all(served.map(|it| maps::serving(cluster, it))).await?.concat();
    Ok(Objects { inventory, records, maps, is_tenant: false })
}
