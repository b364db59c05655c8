//! The cluster as decisions see it: one table of small parsed records for each watched kind.

mod allowance;
mod application;
mod attachment;
mod audit;
mod change;
mod cluster;
mod crd;
mod digest;
mod foreign;
mod gateway;
mod holders;
mod lease;
mod ledger;
mod links;
mod meta;
mod namespace;
mod nat;
mod network;
mod pool;
mod provisioner;
mod route;
mod service;
mod table;
mod tracker;
mod workload;

use std::{net::IpAddr, rc::Rc};

pub(crate) use allowance::Allowance;
pub(crate) use application::{Definition, Release};
pub(crate) use attachment::{Attachment, FilterField, LOST};
pub(crate) use audit::AuditRecord;
pub(crate) use change::{Change, Observed, identity};
pub(crate) use cluster::{BetaServiceCidr, Node, ServiceCidr};
use crd::{AttachmentCrd, ClassCrd};
pub(crate) use digest::{digest, fingerprint};
pub(crate) use gateway::Gateway;
pub(crate) use holders::Sighting;
use ipnet::IpNet;
use kube::{CustomResourceExt, core::ApiResource};
pub(crate) use lease::{Lease, Renewals};
pub(crate) use ledger::{Address, Claim, Class, Draw};
pub(crate) use meta::{Flag, Key, Meta, flag, word};
use mooring_api::{
    Family, attachment::EndpointAttachment, class::IPAddressClass, hostname::Hostname, network::cilium,
};
pub(crate) use namespace::Namespace;
pub(crate) use nat::{NatConfig, NatMap, NatNode};
pub(crate) use network::{CalicoPool, CiliumConfig, CiliumNode, EgressGateway, Subnet};
pub(crate) use pool::{CiliumPool, MetalLbPool};
pub(crate) use provisioner::{
    Allocator, BuiltInParameters, Parameters, PoolSource, PooledParameters, Provisioner,
};
pub(crate) use route::{HttpRoute, Route, RouteRecord, Section};
use route::{TcpRoute, TlsRoute};
pub(crate) use service::Service;
pub(crate) use table::{AnyTable, Record, Row, Table};
pub(crate) use tracker::{DependencyKey, DependencyTracker};
pub(crate) use workload::{LAUNCHER_LABEL, Pod, SLICE_MANAGER, SLICE_SERVICE, Slice, Vm, Vmi};

/// A way to find records other than by their own key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Link {
    /// What is, has, shows or lists this address.
    Ip(IpAddr),
    /// Services with this address among their `externalIPs`.
    ExternalIp(IpAddr),
    /// Services with any `externalIPs`.
    ExternalIps,
    /// Nodes that have this address or pod range.
    Net(IpNet),
    /// The Subnets and egress gateways of the VPC that nodes are part of.
    Routed,
    /// The Nodes that are not excluded from load balancers.
    Announcer,
    /// The few records of a kind that keep some stage from its work.
    Obstacle,
    /// The Lease and the ready agent of the node with this name.
    Node(Box<str>),
    /// What names this claim.
    Claim(Key),
    /// What belongs to this Service.
    Service(Key),
    /// What belongs to the object with this UID.
    Owner(Box<str>),
    /// The addresses of this class.
    Class(Key),
    /// The addresses of this class and family that anyone may claim.
    Available(Key, Family),
    /// The Released addresses of this family that the key's namespace may take again, in the class of the key's name.
    Resting(Key, Family),
    /// The Released addresses of the claims that an attachment of this name would mint.
    Minted(Key),
    /// The NATConfig, while nodes have yet to say what they serve after a rollback.
    Surveying,
    /// The NATNodes that list a stranded address of this namespace.
    Stranded(Box<str>),
    /// What counts against the allowance of the key's namespace in the class of the key's name.
    Allowance(Key),
    /// The claims of the key's namespace that have resolved to the class of the key's name.
    ClaimsOf(Key),
    /// The Namespaces that have a suspension, and the suspended addresses.
    Suspended,
    /// The IPAddressAllowances of this namespace, and its pods that have IPs of their own.
    Namespace(Box<str>),
    /// The attachments and routes for this hostname, and the Namespaces that have it as a domain.
    Hostname(Hostname),
    /// The TCPRoutes of this Gateway.
    Gateway(Key),
    /// The TCP attachments on this port of this Gateway.
    Listener(Key, u16),
    /// What carries the labels with this fingerprint.
    Labels(u64),
}

impl Link {
    pub(crate) fn owner(uid: &str) -> Self {
        Self::Owner(uid.into())
    }

    /// A minted claim's name is its attachment's, with a generated ending.
    pub(crate) fn minted_like(claim: &Key) -> Option<Self> {
        claim.name().rsplit_once('-').map(|(stem, _)| Self::Minted(claim.sibling(stem)))
    }

    fn obstacle_if(is_obstacle: bool) -> Vec<Self> {
        is_obstacle.then_some(Self::Obstacle).into_iter().collect()
    }
}

pub(crate) trait OfKind {
    const KIND: Kind;
}

macro_rules! tables {
    ($($field:ident: $record:ident),* $(,)?) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::EnumIter)]
        pub(crate) enum Kind {
            $($record),*
        }

        $(impl OfKind for $record {
            const KIND: Kind = Kind::$record;
        })*

        impl Kind {
            pub(crate) fn resource(self) -> ApiResource {
                match self {
                    $(Self::$record => ApiResource::erase::<<$record as Record>::Object>(&())),*
                }
            }

            pub(crate) fn decode(self, object: &serde_json::Value) -> Observed {
                match self {
                    $(Self::$record => Observed::decode::<$record>(object)),*
                }
            }
        }

        pub(crate) struct Index {
            $(pub $field: Table<$record>),*
        }

        impl Index {
            pub(crate) fn new(tracker: &Rc<DependencyTracker>) -> Self {
                Self { $($field: Table::new(tracker)),* }
            }

            pub(crate) fn table(&mut self, kind: Kind) -> &mut dyn AnyTable {
                match kind {
                    $(Kind::$record => &mut self.$field),*
                }
            }
        }
    };
}

tables! {
    classes: Class,
    addresses: Address,
    claims: Claim,
    attachments: Attachment,
    releases: Release,
    definitions: Definition,
    services: Service,
    gateways: Gateway,
    slices: Slice,
    pods: Pod,
    vmis: Vmi,
    nat_maps: NatMap,
    nat_configs: NatConfig,
    namespaces: Namespace,
    nodes: Node,
    leases: Lease,
    service_cidrs: ServiceCidr,
    subnets: Subnet,
    metallb_pools: MetalLbPool,
    cilium_pools: CiliumPool,
    nat_nodes: NatNode,
    beta_service_cidrs: BetaServiceCidr,
    egress_gateways: EgressGateway,
    calico_pools: CalicoPool,
    cilium_nodes: CiliumNode,
    cilium_configs: CiliumConfig,
    attachment_crds: AttachmentCrd,
    class_crds: ClassCrd,
    vms: Vm,
    allowances: Allowance,
    http_routes: HttpRoute,
    tls_routes: TlsRoute,
    tcp_routes: TcpRoute,
}

impl Kind {
    /// The one name that is watched of this kind. The chart's RBAC grants no other.
    pub(crate) fn only_name(self) -> Option<&'static str> {
        match self {
            Self::CiliumConfig => Some(cilium::CONFIG_MAP),
            Self::AttachmentCrd => Some(EndpointAttachment::crd_name()),
            Self::ClassCrd => Some(IPAddressClass::crd_name()),
            _ => None,
        }
    }
}
