//! The command line.

use std::{net::IpAddr, str::FromStr};

use clap::{ArgAction, Parser};
use ipnet::IpNet;
use mooring_api::{
    keys::{annotation::EXTERNAL_DNS, label},
    network::cilium,
    range::parse_cidr,
};
use strum::IntoEnumIterator;

use crate::index::{Key, Kind, Provisioner, Row, Service};

#[derive(Clone, Debug, Parser)]
pub(crate) struct Settings {
    /// Bind claims to addresses, and reclaim them.
    #[arg(long, action = ArgAction::Set, default_value_t = true)]
    pub ledger: bool,
    /// Serve the classes of this provisioner. May be repeated.
    #[arg(long = "provisioner", value_name = "NAME")]
    pub provisioners: Vec<Provisioner>,
    /// Render EndpointAttachments.
    #[arg(long, action = ArgAction::Set, default_value_t = true)]
    pub attachments: bool,
    /// Write NATMaps and the NATConfig.
    #[arg(long, action = ArgAction::Set, default_value_t = true)]
    pub placement: bool,
    /// Record who holds each address in the cluster, and keep each record for so many days after it ends.
    #[arg(long, value_name = "DAYS", value_parser = clap::value_parser!(u16).range(1..=3660))]
    pub history_days: Option<u16>,

    /// The namespace of the agents' pods.
    #[arg(long, default_value = "mooring-system")]
    pub agent_namespace: String,
    /// The value of the label service.kubernetes.io/service-proxy-name that delegates a Service to us.
    #[arg(long, default_value = "cozy-proxy")]
    pub service_proxy_name: String,
    /// A pod, Service or node range that cannot be discovered. May be repeated.
    #[arg(long = "internal-range", value_name = "CIDR", value_parser = parse_cidr)]
    pub internal_ranges: Vec<IpNet>,
    /// Where unreserved addresses of delegated Services may lie; by default anywhere. May be repeated.
    #[arg(long = "foreign-range", value_name = "CIDR", value_parser = parse_cidr)]
    foreign_ranges: Vec<IpNet>,
    /// A namespace in which Cilium's agents may run. Tenants must not write there. May be repeated.
    #[arg(long = "cilium-namespace", value_name = "NAME", default_values = cilium::NAMESPACES)]
    pub cilium_namespaces: Vec<String>,
    /// The Service on which to publish the ranges that the chart's admission policies fence.
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = namespaced_name)]
    pub ranges_service: Option<Key>,

    /// A value that must be true in an application of this kind before it is published. May be repeated.
    #[arg(long = "guard", value_name = "KIND=VALUE")]
    pub guards: Vec<Guard>,
    /// An annotation of external-dns to copy from an attachment to its Service. May be repeated.
    #[arg(long = "dns-annotation", value_name = "KEY", value_parser = dns_annotation)]
    pub dns_annotations: Vec<String>,
    /// Give the Services of attachments node ports.
    #[arg(long, action = ArgAction::Set, default_value_t = false)]
    pub allocate_node_ports: bool,
    /// Have auto-claim take a namespace's idle claim before it makes one.
    #[arg(long, action = ArgAction::Set, default_value_t = false)]
    pub reuse_idle_claims: bool,

    /// The namespace of MetalLB's pools.
    #[arg(long, default_value = "metallb-system")]
    pub metallb_namespace: String,
    /// The namespace of the Services that park idle MetalLB addresses. Tenants must not write there.
    #[arg(long, default_value = "metallb-system")]
    pub metallb_placeholder_namespace: String,
    /// The loadBalancerClass that MetalLB serves, if it has one.
    #[arg(long, default_value = "")]
    pub metallb_load_balancer_class: String,
    /// The namespace of the Services that park idle Cilium addresses. Tenants must not write there.
    #[arg(long, default_value = "mooring-system")]
    pub cilium_placeholder_namespace: String,
}

/// Any other annotation could ask an allocator for an address, or change the filter.
fn dns_annotation(text: &str) -> Result<String, String> {
    let key = text.trim().to_lowercase();
    let is_for_dns = EXTERNAL_DNS.iter().any(|prefix| key.starts_with(prefix));
    is_for_dns
        .then_some(key)
        .ok_or_else(|| format!("write one that starts with {}", EXTERNAL_DNS.join(" or ")))
}

fn namespaced_name(text: &str) -> Result<Key, &'static str> {
    let (namespace, name) = text.split_once('/').ok_or("write NAMESPACE/NAME")?;
    Ok(Key::new(namespace, name))
}

#[derive(Clone, Debug)]
pub(crate) struct Guard {
    pub kind: String,
    /// A dotted path in the HelmRelease's values.
    pub value: String,
}

impl FromStr for Guard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once('=').map(|(kind, value)| (kind.trim(), value.trim())) {
            None | Some(("", _) | (_, "")) => Err("write KIND=VALUE, such as Postgres=tls.required"),
            Some((kind, value)) => Ok(Self { kind: kind.into(), value: value.into() }),
        }
    }
}

impl Settings {
    pub(crate) fn watched_kinds(&self) -> impl Iterator<Item = Kind> {
        Kind::iter().filter(|&kind| self.watches(kind))
    }

    /// Whether a stage that is switched on reads this kind. The chart's RBAC grants the same.
    fn watches(&self, kind: Kind) -> bool {
        let provisions = !self.provisioners.is_empty();
        match kind {
            Kind::Class | Kind::Address | Kind::Claim => true,
            Kind::ClassCrd | Kind::Allowance => self.ledger,
            Kind::Attachment => provisions || self.placement || self.attachments,
            Kind::AttachmentCrd | Kind::Release | Kind::Vm => self.attachments,
            Kind::HttpRoute | Kind::TlsRoute | Kind::TcpRoute => self.attachments,
            Kind::Definition => self.attachments && !self.guards.is_empty(),
            Kind::Namespace => self.ledger || provisions || self.placement || self.attachments,
            Kind::Service | Kind::Gateway | Kind::ServiceCidr | Kind::BetaServiceCidr => {
                provisions || self.placement || self.attachments
            }
            Kind::Slice | Kind::Pod => provisions || self.placement || self.attachments,
            Kind::Vmi => self.placement || self.attachments,
            Kind::Node | Kind::MetalLbPool | Kind::CiliumPool => provisions || self.placement,
            Kind::Subnet | Kind::CalicoPool | Kind::CiliumNode => provisions || self.placement,
            Kind::NatMap | Kind::NatNode | Kind::NatConfig | Kind::Lease => self.placement,
            Kind::EgressGateway | Kind::CiliumConfig => self.placement,
        }
    }

    /// Whether work must wait until the cluster has this kind. Any other may arrive later, or never.
    pub(crate) fn requires(&self, kind: Kind) -> bool {
        match kind {
            Kind::Class | Kind::Address | Kind::Claim => self.ledger,
            Kind::Attachment => self.attachments,
            Kind::Release | Kind::Definition | Kind::Vm | Kind::Vmi | Kind::Allowance => false,
            Kind::ServiceCidr | Kind::BetaServiceCidr => false,
            Kind::Subnet | Kind::EgressGateway | Kind::CalicoPool | Kind::CiliumNode => false,
            Kind::Gateway | Kind::MetalLbPool | Kind::CiliumPool => false,
            Kind::HttpRoute | Kind::TlsRoute | Kind::TcpRoute => false,
            _ => self.watches(kind),
        }
    }

    /// Whether the Service's addresses are for our agents to translate, rather than for kube-proxy.
    pub(crate) fn is_delegated(&self, service: &Row<Service>) -> bool {
        self.placement && service.label(label::SERVICE_PROXY_NAME) == Some(&self.service_proxy_name)
    }

    pub(crate) fn allows_foreign(&self, ip: IpAddr) -> bool {
        self.foreign_ranges.is_empty() || self.foreign_ranges.iter().any(|net| net.contains(&ip))
    }
}
