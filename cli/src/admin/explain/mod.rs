//! `explain`: gathers what the cluster and one node know of an address, and walks the chain.

mod chain;
mod connection;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use anyhow::{Context, Result};
pub(super) use chain::needs_local_policy;
use chain::{Facts, ServingNode};
use connection::{Connection, Target};
use kube::ResourceExt;
use mooring_api::{
    Family,
    address::IPAddress,
    inspect::{Counters, NodeMap},
    nat::{NATMap, NATNode, Role},
    range::parse_address,
    routed::Allocation,
};
use serde_json::json;

use super::{
    agents::{Agents, never_reported},
    drift::{self, Desired},
    finding::{self, Finding, State},
    traffic,
};
use crate::{
    cluster::{Cluster, is_forbidden},
    holding::{self, Holding, Inventory, Selector, if_installed},
    output::{self, Output},
};

#[derive(clap::Args)]
pub(crate) struct Explain {
    /// The address; or its name, with --namespace
    address: Selector,
    /// Also say whether this client would be allowed
    #[arg(long, value_parser = parse_address, value_name = "IP")]
    from: Option<IpAddr>,
    /// Also say whether this would be allowed: 443, udp/53, or echo
    #[arg(short, long)]
    port: Option<Target>,
}

impl Explain {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        let (records, maps) = tokio::join!(cluster.list::<IPAddress>(), cluster.list::<NATMap>());
        let is_tenant = maps.as_ref().is_err_and(is_forbidden);
        let inventory = Inventory::read(cluster, is_tenant.then(|| cluster.namespace())).await?;
        let (records, maps) = if is_tenant {
            // It must not seem that nobody has another's address.
            inventory.find(&self.address, cluster.namespace())?;
            Default::default()
        } else {
            (if_installed(records)?, if_installed(maps)?)
        };
        let (allocation, holding) = self.choose(&inventory, &records, &maps, cluster.namespace())?;
        let address = allocation.map(Allocation::first);
        let service = holding.and_then(|holding| holding.service);
        let desired = drift::desired(&maps)
            .filter(|it| {
                Some(it.entry.address) == address && service.is_some_and(|service| serves(it, service))
            })
            .min_by_key(|it| it.map.spec.role != Role::Active);
        let serving = match desired {
            Some(desired) => Some(read_node(cluster, desired).await?),
            None => None,
        };
        let record = records.iter().find(|it| allocation.is_some() && it.allocation() == allocation);
        let showing = inventory.services.iter().filter(|it| address.is_some_and(|ip| chain::shows(it, ip)));
        let facts = Facts { address, holding, record, showing: showing.collect(), serving, is_tenant };

        let connection = Connection { from: self.from, target: self.port };
        let findings = chain::walk(&facts, connection);
        let actual = facts.serving.as_ref().and_then(|serving| serving.actual.as_ref().ok()?.as_ref());
        let counters = actual.map(|actual| &actual.counters);
        output.show(&json!({ "address": allocation, "findings": findings, "counters": counters }), || {
            let name = allocation.map_or(self.address.to_string(), |it| it.to_string());
            print(&name, &findings, counters)
        })?;
        finding::conclude(&findings)
    }

    /// Of a dual-stack pair, the address of the client's family. Of an address's users, the rightful one.
    /// For a part of a prefix, the whole.
    fn choose<'a>(
        &self,
        inventory: &'a Inventory,
        records: &[IPAddress],
        maps: &[NATMap],
        namespace: &str,
    ) -> Result<(Option<Allocation>, Option<Holding<'a>>)> {
        let Selector::Address(address) = self.address else {
            let holding = inventory.find(&self.address, namespace)?;
            let is_foreign =
                |it: &Allocation| self.from.is_some_and(|from| Family::of(from) != Family::of(it.first()));
            return Ok((holding.addresses().into_iter().min_by_key(is_foreign), Some(holding)));
        };
        let users = inventory.holdings().into_iter().filter(|holding| self.address.matches(holding));
        let first = |holding: &Holding| holding.around(address).unwrap_or(address).first();
        let rightful = users.min_by_key(|holding| {
            let is_claimed = Holding { service: None, ..*holding }.around(address).is_some();
            let is_shown =
                holding.service.is_some_and(|service| holding::shown(service).contains(&first(holding)));
            let is_served =
                holding.service.is_some_and(|service| drift::desired(maps).any(|it| serves(&it, service)));
            (!is_claimed, !is_shown, !is_served)
        });
        let recorded = || records.iter().filter_map(IPAddress::allocation).find(|it| it.holds(address));
        let whole = rightful.and_then(|holding| holding.around(address)).or_else(recorded);
        Ok((whole.or(Some(address)), rightful))
    }
}

fn serves(desired: &Desired, service: &impl ResourceExt) -> bool {
    service.meta().uid.as_ref() == Some(&desired.entry.service.uid)
}

async fn read_node<'a>(cluster: &Cluster, desired: Desired<'a>) -> Result<ServingNode<'a>> {
    let nodes = cluster.list::<NATNode>().await.context("cannot read the agents' reports")?;
    let Some(node) = nodes.into_iter().find(|node| node.name_any() == desired.node()) else {
        let actual = Err(never_reported("Agent", desired.node()));
        return Ok(ServingNode { desired, report: None, actual });
    };
    let kernel = Agents::new(cluster).get::<NodeMap>(&node, "/map").await?;
    let actual = kernel.map(|map| map.addresses.into_iter().find(|it| it.address == desired.entry.address));
    Ok(ServingNode { desired, report: node.status, actual })
}

fn print(name: &str, findings: &[Finding], counters: Option<&Counters>) -> Result<()> {
    finding::print(findings)?;
    output::line("")?;
    if let Some(counters) = counters {
        let inbound = traffic::volume(&counters.inbound);
        let outbound = traffic::volume(&counters.outbound);
        let dropped = Some(traffic::drops(counters)).filter(|drops| !drops.is_empty()).unwrap_or("0".into());
        output::line(&format!("Packets: {inbound} in, {outbound} out, {dropped} dropped."))?;
    }
    output::line(&match findings.last().filter(|last| last.state == State::Broken) {
        None => format!("The chain of {name} is whole."),
        Some(last) if last.subject == connection::SUBJECT => {
            format!("The chain of {name} is whole, but it refuses this call.")
        }
        Some(last) => format!("The chain of {name} breaks at: {}.", last.subject),
    })
}
