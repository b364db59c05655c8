//! `explain`: gathers what the cluster and one node know of an address, and walks the chain.

mod chain;
mod connection;
mod hostname;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use anyhow::{Context, Result};
use chain::{Facts, ServingNode};
pub(super) use chain::{needs_local_policy, shown_by};
use connection::Connection;
pub(super) use connection::Target;
use mooring_api::{
    Family,
    address::IPAddress,
    inspect::{Counters, Mapping, NodeMap},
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
    holding::{self, Holding, Inventory, if_installed},
    output::{self, Output},
    selector::Selector,
};

#[derive(clap::Args)]
pub(crate) struct Explain {
    /// The address or the hostname; or its name, with --namespace
    pub(super) address: Selector,
    /// Also say whether this client would be allowed
    #[arg(long, value_parser = parse_address, value_name = "IP")]
    pub(super) from: Option<IpAddr>,
    /// Also say whether this would be allowed: 443, udp/53, or echo
    #[arg(short, long)]
    pub(super) port: Option<Target>,
}

/// The objects that a chain may lead through. A tenant has no records and no maps.
pub(super) struct Objects {
    pub(super) inventory: Inventory,
    pub(super) records: Vec<IPAddress>,
    pub(super) maps: Vec<NATMap>,
    pub(super) is_tenant: bool,
}

pub(super) struct Explanation<'a> {
    pub(super) allocation: Option<Allocation>,
    pub(super) holding: Option<Holding<'a>>,
    pub(super) findings: Vec<Finding>,
    /// The node that is asked to serve the address.
    pub(super) node: Option<&'a str>,
    /// What that node's kernel holds for it.
    pub(super) actual: Option<Mapping>,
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
        let namespace = self.namespace(cluster, &inventory);
        let objects = Objects { inventory, records, maps, is_tenant };
        let Explanation { allocation, findings, actual, .. } =
            self.follow(cluster, &Agents::new(cluster), &objects, &namespace).await?;
        let counters = actual.as_ref().map(|actual| &actual.counters);
        output.show(&json!({ "address": allocation, "findings": findings, "counters": counters }), || {
            let name = allocation.map_or(self.address.to_string(), |it| it.to_string());
            print(&name, &findings, counters)
        })?;
        finding::conclude(&findings)
    }

    /// A hostname, like an address, needs no `--namespace`. Of several that want it, this is the one that has it.
    fn namespace(&self, cluster: &Cluster, inventory: &Inventory) -> String {
        // Any tenant can ask for any hostname, which must not hide a name of this namespace.
        if inventory.find(&self.address, cluster.namespace()).is_ok() {
            return cluster.namespace().into();
        }
        let is_asked = |it: &Holding| {
            it.hostname().is_some_and(|name| self.address == Selector::Name(None, name.to_string()))
                && cluster.covers(&holding::key(it.metadata()).0)
        };
        let users = inventory.holdings().into_iter().filter(is_asked);
        let rightful = users.min_by_key(|it| (it.obstacle().is_some(), &it.metadata().creation_timestamp));
        rightful.map_or(cluster.namespace().into(), |it| holding::key(it.metadata()).0)
    }

    /// A name is looked for in `namespace`.
    pub(super) async fn follow<'a>(
        &self,
        cluster: &Cluster,
        agents: &Agents<'_>,
        objects: &'a Objects,
        namespace: &str,
    ) -> Result<Explanation<'a>> {
        let &Objects { ref inventory, ref records, ref maps, is_tenant } = objects;
        let (allocation, holding) = self.choose(inventory, records, maps, namespace)?;
        if let Some(holding) = holding.filter(|_| self.from.is_some() || self.port.is_some()) {
            holding.check_has_address("leave out --from and --port, which ask an address's filter")?;
        }
        if let Some((attachment, hostname)) = holding.and_then(|it| it.attachment.zip(it.hostname())) {
            let findings = hostname::walk(attachment, &hostname);
            return Ok(Explanation { allocation, holding, findings, node: None, actual: None });
        }
        let address = allocation.map(Allocation::first);
        let service = holding.and_then(|holding| holding.service);
        let desired = drift::desired(maps)
            .filter(|it| {
                Some(it.entry.address) == address && service.is_some_and(|service| it.serves(service))
            })
            .min_by_key(|it| it.map.spec.role != Role::Active);
        let serving = match desired {
            Some(desired) => Some(read_node(cluster, agents, desired).await?),
            None => None,
        };
        let record = records.iter().find(|it| allocation.is_some() && it.allocation() == allocation);
        let showing = inventory.services.iter().filter(|it| address.is_some_and(|ip| chain::shows(it, ip)));
        let facts = Facts { address, holding, record, showing: showing.collect(), serving, is_tenant };

        let connection = Connection { from: self.from, target: self.port };
        let findings = chain::walk(&facts, connection);
        let node = desired.map(|it| it.map.spec.node_name.as_str());
        let actual = facts.serving.and_then(|serving| serving.actual.ok()?);
        Ok(Explanation { allocation, holding, findings, node, actual })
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
        let users = inventory.holdings().into_iter().filter(|holding| holding.answers_to(&self.address));
        let first = |holding: &Holding| holding.around(address).unwrap_or(address).first();
        let rightful = users.min_by_key(|holding| {
            let is_claimed = Holding { service: None, ..*holding }.around(address).is_some();
            let is_shown =
                holding.service.is_some_and(|service| holding::shown(service).contains(&first(holding)));
            let is_served =
                holding.service.is_some_and(|service| drift::desired(maps).any(|it| it.serves(service)));
            (!is_claimed, !is_shown, !is_served)
        });
        let recorded = || records.iter().filter_map(IPAddress::allocation).find(|it| it.holds(address));
        let whole = rightful.and_then(|holding| holding.around(address)).or_else(recorded);
        Ok((whole.or(Some(address)), rightful))
    }
}

async fn read_node<'a>(
    cluster: &Cluster,
    agents: &Agents<'_>,
    desired: Desired<'a>,
) -> Result<ServingNode<'a>> {
    let nodes = cluster.list_by::<NATNode>("metadata.name", desired.node()).await;
    let Some(node) = nodes.context("cannot read the agents' reports")?.pop() else {
        let actual = Err(never_reported("Agent", desired.node()));
        return Ok(ServingNode { desired, report: None, actual });
    };
    let kernel = agents.get::<NodeMap>(&node, "/map").await?;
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
