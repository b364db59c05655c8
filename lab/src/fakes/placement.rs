//! Fakes placement, for tests and benchmarks of the agent alone.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use kube::{Api, ResourceExt};
use mooring_api::{
    class::Delivery,
    filter::{Filter, Method},
    nat::*,
};

use crate::{
    Guest, Lab, eventually,
    network::addresses::{BULK, GUEST_HELD, GUEST_PREFIXES, JOIN, PODS, PUBLIC, SECOND_PUBLIC, SERVICES},
};

/// An address that allows everything, is announced by L2, and is not a primary.
pub fn secondary(address: IpAddr) -> Entry {
    Entry {
        address,
        delivery: Delivery::Translated,
        prefix_length: None,
        service: ServiceRef { name: "public".into(), uid: format!("service-of-{address}") },
        digest: "0".into(),
        filter: Filter { method: Method::WholeIP, ..Filter::default() },
        egress: false,
        egress_for: Vec::new(),
        egress_rank: None,
        suspended: false,
        blocked_outbound_ports: Vec::new(),
        limits: Default::default(),
        announce: Announce::L2,
        contested: false,
        interfaces: Vec::new(),
    }
}

pub fn primary(address: IpAddr) -> Entry {
    Entry { egress: true, ..secondary(address) }
}

/// The NATMap that gives `guest` these addresses.
pub fn natmap(guest: &Guest, addresses: &[Entry]) -> NATMap {
    let uid = guest.pod["metadata"]["uid"].as_str().unwrap_or_default();
    let (namespace, name) = (guest.namespace.clone(), guest.name.clone());
    let mut addresses = addresses.to_vec();
    // No two workloads share a Service.
    addresses.iter_mut().for_each(|entry| entry.service.uid.push_str(uid));
    let spec = NATMapSpec {
        node_name: guest.node.clone(),
        workload: Workload { kind: WorkloadKind::Pod, namespace, name, uid: uid.into() },
        backends: guest.families.pick(guest.addresses),
        sandbox: uid.into(),
        running_since: None,
        ended_at: None,
        role: Role::Active,
        peers: Vec::new(),
        addresses,
        withdrawing: Vec::new(),
        summary: Summary { workload: guest.name().into(), ..Summary::default() },
    };
    NATMap::new(&guest.name().replace('/', "."), spec)
}

impl Lab {
    /// Writes the NATConfig that placement would for this lab.
    pub async fn publish_ranges(&self) -> Result<()> {
        self.publish_config(Vec::new()).await
    }

    /// Like [`Self::publish_ranges`], in a cluster that has the routed classes too.
    pub async fn publish_routed_ranges(&self) -> Result<()> {
        self.publish_config(vec![GUEST_HELD.v4, GUEST_HELD.v6, GUEST_PREFIXES]).await
    }

    async fn publish_config(&self, routed_ranges: Vec<IpNet>) -> Result<()> {
        let families = self.families();
        let nodes = self.nodes().iter().flat_map(|node| families.pick(node.addresses())).map(Into::into);
        let spec = NATConfigSpec {
            internal_ranges: [PODS, SERVICES, JOIN]
                .iter()
                .flat_map(|&range| families.pick(range))
                .chain(nodes)
                .collect(),
            served_ranges: [&PUBLIC.both(), &SECOND_PUBLIC.both(), &BULK.both(), &routed_ranges[..]].concat(),
            routed_ranges,
            ..NATConfigSpec::default()
        };
        let config = NATConfig::new(NATConfig::NAME, spec);
        eventually("NATConfigs are served", async || self.admin.apply(&config).await).await.map(drop)
    }

    /// Gives `guest` exactly these addresses, and waits until its agent has programmed them all.
    pub async fn program(&self, guest: &Guest, addresses: &[Entry]) -> Result<()> {
        let map = natmap(guest, addresses);
        self.admin.apply(&map).await?;
        eventually(&format!("{} is programmed", map.name_any()), async || {
            let failures = self.failures(&map).await?;
            ensure!(failures.is_empty(), "{failures:?}");
            Ok(())
        })
        .await
    }

    /// The addresses that the agent has refused, or an error until it has answered the present spec.
    pub async fn failures(&self, map: &NATMap) -> Result<Vec<(IpAddr, Failure)>> {
        let map = Api::<NATMap>::all(self.admin.client()).get(&map.name_any()).await?;
        let current = map.status.filter(|status| status.observed_generation == map.metadata.generation);
        let outcomes = current.context("the agent has not answered")?.addresses;
        ensure!(outcomes.len() == map.spec.addresses.len(), "the agent answered only {outcomes:?}");
        Ok(outcomes.into_iter().filter_map(|outcome| Some((outcome.address, outcome.failure?))).collect())
    }
}
