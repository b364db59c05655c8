//! Nodes, and which addresses are the cluster's own.

use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::api::{core::v1 as core, networking::v1::ServiceCIDR};
use mooring_api::{keys::label, network::ranges, range::parse_address};

use super::{Index, Link, Meta, Record, flag, foreign, meta};

#[derive(PartialEq)]
pub(crate) struct Node {
    /// Its addresses and its pod ranges.
    nets: Vec<IpNet>,
    /// Whether its kubelet has stopped reporting. One that reports trouble still forwards packets.
    pub is_unreachable: bool,
    /// Whether an admin keeps it from announcing load-balanced addresses.
    pub is_excluded: bool,
}

impl Record for Node {
    type Object = core::Node;

    fn parse(node: core::Node) -> Self {
        let status = node.status.unwrap_or_default();
        let mut nets = ranges(node.spec.and_then(|spec| spec.pod_cidrs).unwrap_or_default());
        let addresses = status.addresses.iter().flatten();
        nets.extend(addresses.filter_map(|entry| parse_address(&entry.address).ok()).map(IpNet::from));
        let mut conditions = status.conditions.iter().flatten();
        let exclusion = meta::label(&node.metadata, label::EXCLUDE_FROM_LOAD_BALANCERS);
        Self {
            nets,
            is_unreachable: conditions.any(|it| it.type_ == "Ready" && it.status == "Unknown"),
            is_excluded: exclusion.is_some() && flag(exclusion) != Ok(Some(false)),
        }
    }

    fn links(&self, _: &Meta) -> Vec<Link> {
        let nets = self.nets.iter().copied().map(Link::Net);
        nets.chain((!self.is_excluded).then_some(Link::Announcer)).collect()
    }
}

#[derive(PartialEq)]
pub(crate) struct ServiceCidr(Vec<IpNet>);

impl Record for ServiceCidr {
    type Object = ServiceCIDR;

    fn parse(cidr: ServiceCIDR) -> Self {
        Self(ranges(cidr.spec.and_then(|spec| spec.cidrs).unwrap_or_default()))
    }
}

/// A ServiceCIDR as Kubernetes 1.32 serves it, if it has been told to.
#[derive(PartialEq)]
pub(crate) struct BetaServiceCidr(Vec<IpNet>);

impl Record for BetaServiceCidr {
    type Object = foreign::ServiceCIDR;

    fn parse(cidr: foreign::ServiceCIDR) -> Self {
        Self(ranges(cidr.spec.cidrs.unwrap_or_default()))
    }
}

/// The networks that hold `ip`, narrowest first.
fn networks_around(ip: IpAddr) -> impl Iterator<Item = Link> {
    std::iter::successors(Some(IpNet::from(ip)), IpNet::supernet).map(Link::Net)
}

impl Index {
    /// The pod, Service and node ranges that the cluster's objects show.
    pub(crate) fn cluster_ranges(&self) -> impl Iterator<Item = IpNet> {
        let of_nodes = self.nodes.all().flat_map(|node| &node.nets);
        let of_cilium = self.cilium_nodes.all().flat_map(|node| &node.nets);
        let known =
            IpNet::aggregate(&of_nodes.chain(of_cilium).copied().chain(self.shared_ranges()).collect());
        let emptying: Vec<_> = self.disabled_pools().filter(|&pool| self.has_own_pod(pool, &known)).collect();
        known.into_iter().chain(emptying)
    }

    fn disabled_pools(&self) -> impl Iterator<Item = IpNet> {
        self.calico_pools.all().filter(|pool| pool.is_disabled).flat_map(|pool| &pool.nets).copied()
    }

    /// Whether `pool` has a pod that lies in none of the sorted `known`. Only the gaps between those are searched.
    fn has_own_pod(&self, pool: IpNet, known: &[IpNet]) -> bool {
        let inner = known.iter().filter(|net| pool.contains(*net));
        let starts = [pool.network()].into_iter().chain(inner.clone().map(IpNet::broadcast));
        let ends = inner.map(IpNet::network).chain([pool.broadcast()]);
        let mut pods = starts.zip(ends).flat_map(|(start, end)| self.pods.ips_between(start, end));
        !known.iter().any(|net| net.contains(&pool))
            && pods.any(|ip| !known.iter().any(|net| net.contains(&ip)))
    }

    /// Whether `ip` lies in `cluster_ranges`, at a cost that does not grow with the nodes.
    /// A node's pod range that comes to hold it later does not wake the reader.
    /// Of a disabled pool, only the addresses that pods have count.
    pub(crate) fn is_cluster_address(&self, ip: IpAddr) -> bool {
        let exists = |link: &Link| self.nodes.peek_count(link) + self.cilium_nodes.peek_count(link) > 0;
        let link = networks_around(ip).find(exists).unwrap_or(Link::Net(ip.into()));
        self.nodes.count(&link) > 0
            || exists(&link) && self.cilium_nodes.count(&link) > 0
            || self.shared_ranges().any(|net| net.contains(&ip))
            || self.disabled_pools().any(|net| net.contains(&ip)) && self.pods.count(&Link::Ip(ip)) > 0
    }

    /// Wakes the reader when some node's pod range comes to hold `ip`.
    pub(crate) fn await_pod_range(&self, ip: IpAddr) {
        for link in networks_around(ip) {
            self.nodes.follow(&link);
            self.cilium_nodes.follow(&link);
        }
    }

    pub(crate) fn service_ranges(&self) -> impl Iterator<Item = IpNet> {
        let stable = self.service_cidrs.all().flat_map(|cidr| &cidr.0);
        stable.chain(self.beta_service_cidrs.all().flat_map(|cidr| &cidr.0)).copied()
    }

    fn shared_ranges(&self) -> impl Iterator<Item = IpNet> {
        let subnets = self.subnets.linked(&Link::Routed).flat_map(|subnet| &subnet.nets);
        let pools = self.calico_pools.all().filter(|pool| !pool.is_disabled).flat_map(|pool| &pool.nets);
        self.service_ranges().chain(subnets.chain(pools).copied())
    }
}
