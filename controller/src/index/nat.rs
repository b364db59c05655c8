//! NATMaps, NATNodes and the NATConfig.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use jiff::Timestamp;
use mooring_api::{
    Reason,
    keys::COZY_PROXY_TABLE,
    nat::{
        Entry, NATConfig, NATConfigSpec, NATMap, NATMapSpec, NATNode, Outcome, Problem, Restore, RestorePhase,
    },
};

use super::{Index, Key, Link, Meta, Record, audit::Fact, meta::annotation};

#[derive(PartialEq)]
pub(crate) struct NatMap {
    pub spec: NATMapSpec,
    /// Whether the agent has reported on the present generation, and so confirmed its withdrawals.
    pub is_confirmed: bool,
    outcomes: Vec<Outcome>,
    has_flows_of: Vec<String>,
}

impl Record for NatMap {
    type Object = NATMap;
    const KEEPS_OWNERS: bool = false;

    fn parse(map: NATMap) -> Self {
        let status = map.status.unwrap_or_default();
        let is_confirmed = status.observed_generation == map.metadata.generation;
        Self { spec: map.spec, is_confirmed, outcomes: status.addresses, has_flows_of: status.has_flows_of }
    }

    fn links(&self, _: &Meta) -> Vec<Link> {
        let served = self.spec.addresses.iter();
        served
            .flat_map(|entry| [Link::Ip(entry.address), Link::Service(self.service_of(entry))])
            .chain(self.spec.withdrawing.iter().map(|withdrawal| Link::Ip(withdrawal.address)))
            .chain([Link::owner(&self.spec.workload.uid)])
            .collect()
    }

    fn facts(&self) -> Vec<Fact> {
        Fact::of_map(&self.spec)
    }
}

impl NatMap {
    pub(crate) fn entry(&self, ip: IpAddr) -> Option<&Entry> {
        self.spec.addresses.iter().find(|entry| entry.address == ip)
    }

    /// The entry for `ip`, if it is this Service's.
    pub(crate) fn entry_for(&self, ip: IpAddr, service: &Meta) -> Option<&Entry> {
        self.entry(ip).filter(|entry| entry.service.uid == service.uid)
    }

    /// Whether the agent has programmed `entry` as it now stands.
    pub(crate) fn has_programmed(&self, entry: &Entry) -> bool {
        self.outcome(entry).is_some_and(|outcome| outcome.failure.is_none())
    }

    /// Whether the agent has fetched this node's flows since it last became the active one.
    pub(crate) fn has_flows_of(&self, node: &str) -> bool {
        self.is_confirmed && self.has_flows_of.iter().any(|peer| peer == node)
    }

    pub(crate) fn is_over_share(&self) -> bool {
        self.outcomes.iter().any(|outcome| outcome.over_share)
    }

    pub(crate) fn service_of(&self, entry: &Entry) -> Key {
        Key::new(&self.spec.workload.namespace, &entry.service.name)
    }

    /// Whether the agent has reported on some generation, and found no fault.
    pub(crate) fn has_programmed_all(&self) -> bool {
        !self.outcomes.is_empty() && self.outcomes.iter().all(|outcome| outcome.failure.is_none())
    }

    /// How many of its addresses the agent has failed to program as they now stand.
    pub(crate) fn failures(&self) -> usize {
        let outcomes = self.spec.addresses.iter().filter_map(|entry| self.outcome(entry));
        outcomes.filter(|outcome| outcome.failure.is_some()).count()
    }

    pub(crate) fn has_failed_all(&self) -> bool {
        !self.spec.addresses.is_empty() && self.failures() == self.spec.addresses.len()
    }

    /// The agent's report on `entry` as it now stands, if it has made one.
    pub(crate) fn outcome(&self, entry: &Entry) -> Option<&Outcome> {
        self.outcomes.iter().find(|outcome| {
            outcome.address == entry.address
                && outcome.service_uid == entry.service.uid
                && outcome.digest == entry.digest
                && (outcome.failure.is_some() || outcome.egress == entry.egress)
        })
    }
}

#[derive(PartialEq)]
pub(crate) struct NatConfig {
    pub spec: NATConfigSpec,
    pub problems: Vec<Problem>,
    pub restore: Option<Restore>,
    /// When the restore that an admin has accepted was noticed.
    pub accepted_restore: Option<Timestamp>,
}

impl Record for NatConfig {
    type Object = NATConfig;

    fn parse(config: NATConfig) -> Self {
        let status = config.status.unwrap_or_default();
        let accepted = annotation(&config.metadata, NATConfig::ACCEPTED_RESTORE);
        let accepted_restore = accepted.and_then(|time| time.trim().parse().ok());
        Self { spec: config.spec, problems: status.problems, restore: status.restore, accepted_restore }
    }

    fn links(&self, _: &Meta) -> Vec<Link> {
        let mut links = Link::obstacle_if(self.network_obstacle().is_some());
        let is_surveying = self.restore.as_ref().is_some_and(|it| it.phase == RestorePhase::Surveying);
        links.extend(is_surveying.then_some(Link::Surveying));
        links
    }
}

impl NatConfig {
    /// Why the pod network lets no backend be served.
    pub(crate) fn network_obstacle(&self) -> Option<&str> {
        let problem = self.problems.iter().find(|it| it.reason.parse() == Ok(Reason::UnsupportedNetwork))?;
        Some(&problem.message)
    }
}

#[derive(PartialEq)]
pub(crate) struct NatNode {
    pub has_reported: bool,
    pub has_cozy_proxy: bool,
    /// What the node's network needs each address for.
    pub reserved: BTreeMap<IpAddr, String>,
    /// What its kernel still serves, and for which namespace, though the cluster has gone back to before that.
    pub stranded: BTreeSet<(IpAddr, String)>,
    pub last_restore: Option<Timestamp>,
    pub noticed_restore: bool,
    pub other_addresses: Vec<IpAddr>,
}

impl Record for NatNode {
    type Object = NATNode;
    const KEEPS_OWNERS: bool = false;

    fn parse(node: NATNode) -> Self {
        let mut problems = node.status.iter().flat_map(|status| &status.problems);
        let has_cozy_proxy = problems.any(|problem| problem.reason == COZY_PROXY_TABLE);
        let has_reported = node.status.is_some();
        let last_restore = node.status.as_ref().and_then(|status| Some(status.last_restore.as_ref()?.0));
        let noticed_restore = node.status.as_ref().is_some_and(|status| status.noticed_restore);
        let other_addresses =
            node.status.iter().flat_map(|status| &status.other_addresses).copied().collect();
        let (reserved, stranded) = node.status.map(|it| (it.reserved, it.stranded)).unwrap_or_default();
        Self {
            has_reported,
            has_cozy_proxy,
            last_restore,
            noticed_restore,
            other_addresses,
            reserved: reserved.into_iter().map(|it| (it.address, it.reason)).collect(),
            stranded: stranded.into_iter().map(|it| (it.address, it.namespace)).collect(),
        }
    }

    fn links(&self, _: &Meta) -> Vec<Link> {
        let stranded = self.stranded.iter();
        let mut links = Link::obstacle_if(self.has_cozy_proxy);
        links.extend(self.reserved.keys().copied().map(Link::Ip));
        links.extend(
            stranded.flat_map(|(ip, namespace)| [Link::Ip(*ip), Link::Stranded(namespace[..].into())]),
        );
        links
    }
}

impl NatNode {
    /// Whether its agent's last word was that the node is its own.
    pub(crate) fn serves(&self) -> bool {
        self.has_reported && !self.has_cozy_proxy
    }

    /// The namespaces that it has `ip` stranded for.
    pub(crate) fn stranded_for(&self, ip: IpAddr) -> impl Iterator<Item = &str> {
        let from_there = self.stranded.range((ip, String::new())..);
        from_there.take_while(move |(listed, _)| *listed == ip).map(|(_, namespace)| namespace.as_str())
    }
}

impl Index {
    /// Whether any address may yet turn out to be stranded.
    pub(crate) fn is_surveying(&self) -> bool {
        self.nat_configs.count(&Link::Surveying) > 0
    }

    /// The addresses that some node still serves for the namespace after a rollback.
    pub(crate) fn stranded_in(&self, namespace: &str) -> impl Iterator<Item = IpAddr> {
        let listed = self.nat_nodes.linked(&Link::Stranded(namespace.into())).flat_map(|node| &node.stranded);
        listed.filter(move |(_, served)| served == namespace).map(|(ip, _)| *ip)
    }

    /// Whether some node still serves `ip` for a namespace other than this one.
    pub(crate) fn is_stranded_elsewhere(&self, ip: IpAddr, namespace: &str) -> bool {
        self.nat_nodes
            .linked(&Link::Ip(ip))
            .any(|node| node.stranded_for(ip).any(|served| served != namespace))
    }
}
