//! Services.

use std::{collections::BTreeMap, net::IpAddr};

use k8s_openapi::api::core::v1::{self as core, ServicePort};
use mooring_api::{
    Family,
    attachment::ApplicationRef,
    claim::ASSOCIATED,
    condition::{self, Condition},
    keys::{annotation, label},
    range::parse_address,
};

use super::{Key, Link, Meta, Record, Row, meta, word};

/// The labels and annotations that any stage reads. No others are kept.
const LABELS: [&str; 7] = [
    label::SERVICE_PROXY_NAME,
    label::ATTACHMENT,
    label::TENANT_RESOURCE,
    label::METALLB_PLACEHOLDER,
    label::CILIUM_PLACEHOLDER,
    label::CILIUM_PINNED,
    label::EXCLUDE_FROM_BACKUP,
];
const ANNOTATIONS: [&str; 20] = [
    annotation::CLAIM,
    annotation::CLASS,
    annotation::AUTO_CLAIM,
    annotation::EGRESS,
    annotation::EXTRA_PORTS,
    annotation::EGRESS_FOR,
    annotation::FAILOVER,
    annotation::GUARDED,
    annotation::WHOLE_IP,
    annotation::ALLOW_ICMP,
    annotation::METALLB_IPS,
    annotation::METALLB_LEGACY_IPS,
    annotation::METALLB_PINNED,
    annotation::CILIUM_IPS,
    annotation::SOURCE_RANGES,
    annotation::RESERVED_RANGES,
    annotation::RESERVED_POOLS,
    annotation::PROTECTED_RANGES,
    annotation::ACCEPTED_RANGES,
    annotation::SERVED_RANGES,
];

#[derive(PartialEq)]
pub(crate) struct Service {
    labels: Kept,
    annotations: Kept,
    pub dns_annotations: BTreeMap<String, String>,
    pub application: Option<ApplicationRef>,
    /// Whether it mirrors a Service of a tenant's own Kubernetes cluster.
    pub is_guest_mirror: bool,
    pub is_load_balancer: bool,
    pub is_cluster_ip: bool,
    pub is_headless: bool,
    pub is_local: bool,
    pub requires_dual_stack: bool,
    pub allocates_node_ports: bool,
    /// Whether it asks an allocator for an address, a pool or sharing.
    pub chooses_address: bool,
    /// Empty for none.
    pub load_balancer_class: String,
    pub families: Vec<Family>,
    pub selector: Vec<(String, String)>,
    /// Without their node ports, which the API server chooses.
    pub ports: Vec<ServicePort>,
    pub source_ranges: Vec<String>,
    pub cluster_ips: Vec<IpAddr>,
    pub external_ips: Vec<IpAddr>,
    pub ingress: Vec<IpAddr>,
    pub has_ingress_hostname: bool,
    pub conditions: Vec<Condition>,
}

/// Labels or annotations, whose keys all Services share.
type Kept = Box<[(&'static str, Box<str>)]>;

fn kept(all: &Option<BTreeMap<String, String>>, keys: &[&'static str]) -> Kept {
    keys.iter().filter_map(|&key| Some((key, all.as_ref()?.get(key)?.as_str().into()))).collect()
}

fn addresses(texts: Option<Vec<String>>) -> Vec<IpAddr> {
    texts.iter().flatten().filter_map(|text| parse_address(&without_leading_zeros(text)).ok()).collect()
}

/// Kubernetes accepts leading zeros in a Service, and reads `010` as ten.
fn without_leading_zeros(address: &str) -> String {
    let trim = |part: &str| {
        let digits = part.trim_end_matches(['.', ':']).len();
        let zeros = part.len() - part.trim_start_matches('0').len();
        part[zeros.min(digits.saturating_sub(1))..].to_owned()
    };
    address.split_inclusive(['.', ':']).map(trim).collect()
}

impl Record for Service {
    type Object = core::Service;

    fn parse(core::Service { metadata, spec, status }: core::Service) -> Self {
        let spec = spec.unwrap_or_default();
        let status = status.unwrap_or_default();
        let ingress = status.load_balancer.and_then(|status| status.ingress).unwrap_or_default();
        let mut ports = spec.ports.unwrap_or_default();
        ports.iter_mut().for_each(|port| port.node_port = None);
        let mut annotation_keys = metadata.annotations.iter().flat_map(BTreeMap::keys);
        let family = |name: &String| if name == "IPv6" { Family::IPv6 } else { Family::IPv4 };
        Self {
            labels: kept(&metadata.labels, &LABELS),
            annotations: kept(&metadata.annotations, &ANNOTATIONS),
            dns_annotations: meta::for_dns(&metadata),
            application: ApplicationRef::of(&metadata),
            is_guest_mirror: meta::label(&metadata, label::GUEST_SERVICE).is_some(),
            is_load_balancer: spec.type_.as_deref() == Some("LoadBalancer"),
            is_cluster_ip: spec.type_.as_deref().is_none_or(|it| it == "ClusterIP"),
            is_headless: spec.cluster_ip.as_deref() == Some("None"),
            is_local: spec.external_traffic_policy.as_deref() == Some("Local"),
            requires_dual_stack: spec.ip_family_policy.as_deref() == Some("RequireDualStack"),
            allocates_node_ports: spec.allocate_load_balancer_node_ports.unwrap_or(true),
            chooses_address: spec.load_balancer_ip.is_some_and(|ip| !ip.is_empty())
                || annotation_keys.any(|key| annotation::ADDRESS_CHOICES.contains(&&**key)),
            load_balancer_class: spec.load_balancer_class.unwrap_or_default(),
            families: spec.ip_families.iter().flatten().map(family).collect(),
            selector: spec.selector.into_iter().flatten().collect(),
            ports,
            source_ranges: spec.load_balancer_source_ranges.unwrap_or_default(),
            external_ips: addresses(spec.external_ips),
            cluster_ips: addresses(spec.cluster_ips),
            ingress: ingress.iter().filter_map(|entry| parse_address(entry.ip.as_ref()?).ok()).collect(),
            has_ingress_hostname: ingress.iter().any(|entry| entry.hostname.is_some()),
            conditions: status.conditions.unwrap_or_default(),
        }
    }

    fn links(&self, meta: &Meta) -> Vec<Link> {
        let shown = self.ingress.iter().copied().map(Link::Ip);
        shown
            .chain(self.external_ips.iter().copied().map(Link::ExternalIp))
            .chain((!self.external_ips.is_empty()).then_some(Link::ExternalIps))
            .chain(self.claim_name().map(|name| Link::Claim(meta.key.sibling(&name))))
            .chain(meta.maker().map(|owner| Link::owner(&owner.uid)))
            .collect()
    }
}

impl Service {
    pub(crate) fn label(&self, key: &str) -> Option<&str> {
        #[cfg(test)]
        assert!(LABELS.contains(&key));
        self.labels.iter().find(|(kept, _)| *kept == key).map(|(_, value)| &**value)
    }

    pub(crate) fn annotation(&self, key: &str) -> Option<&str> {
        #[cfg(test)]
        assert!(ANNOTATIONS.contains(&key));
        self.annotations.iter().find(|(kept, _)| *kept == key).map(|(_, value)| &**value)
    }

    /// The allowed clients, as written: the field, or else the annotation that came before it.
    pub(crate) fn written_source_ranges(&self) -> Vec<&str> {
        match self.annotation(annotation::SOURCE_RANGES) {
            Some(list) if self.source_ranges.is_empty() && !list.trim().is_empty() => {
                list.split(',').collect()
            }
            _ => self.source_ranges.iter().map(String::as_str).collect(),
        }
    }

    /// Whether its ingress is ours to take away. The mark is in its status, so the two change together.
    pub(crate) fn is_marked(&self) -> bool {
        condition::find(&self.conditions, ASSOCIATED).is_some()
    }

    fn claim_name(&self) -> Option<String> {
        word(self.annotation(annotation::CLAIM))
    }
}

impl Row<Service> {
    /// The claim that the Service names.
    pub(crate) fn claim(&self) -> Option<Key> {
        self.claim_name().map(|name| self.meta.key.sibling(&name))
    }

    pub(crate) fn is_live_load_balancer(&self) -> bool {
        self.is_load_balancer && !self.meta.deleting
    }
}
