//! A tenant's wish to publish one endpoint of an application on a public address, or under a hostname.

mod gateway;

pub use gateway::{GatewayProtocol, GatewayRef, OnGateway, ServingGateway};
use kube::{CustomResource, core::ObjectMeta};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

pub use crate::nat::PROGRAMMED;
use crate::{
    claim::ClaimFamily,
    class::Delivery,
    condition::Condition,
    egress::EgressRule,
    filter::{Method, PortRule},
    keys::label,
    limits, schema,
};

/// The type of the condition that says whether the endpoint belongs to the application.
pub const RESOLVED: &str = "Resolved";
/// The type of the condition that says whether the Service shows all the claim's addresses, or the Gateway has accepted the route.
pub const PROVISIONED: &str = "Provisioned";
/// The type of the condition that says whether new outbound flows leave from this address.
pub const EGRESS_PRIMARY: &str = "EgressPrimary";
/// The type of the condition that is there while the workload loses flows for holding more than its share.
pub const OVER_SHARE: &str = "OverShare";
/// The type of the condition that says whether the guest has been seen to use its routed addresses.
pub const GUEST_CONFIGURED: &str = "GuestConfigured";
/// The port of a Service that has to list one and means none.
pub const PLACEHOLDER_PORT: u16 = 65535;

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "local.sdn.cozystack.io",
    version = "v1alpha1",
    kind = "EndpointAttachment",
    shortname = "epa",
    category = "mooring",
    namespaced,
    doc = "Publishes one endpoint of an application on a public address, or under a hostname of a shared Gateway.",
    status = "EndpointAttachmentStatus",
    derive = "PartialEq",
    printcolumn(name = "Application", type_ = "string", json_path = ".spec.applicationRef.name"),
    printcolumn(name = "Endpoint", type_ = "string", json_path = ".spec.endpoint.serviceName"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Addresses", type_ = "string", json_path = ".status.addressList"),
    printcolumn(
        name = "Egress",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"EgressPrimary\")].status"
    ),
    printcolumn(name = "Node", type_ = "string", json_path = ".status.nodeName"),
    printcolumn(name = "URL", type_ = "string", json_path = ".status.url"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.endpoint) || (self.applicationRef.group == 'kubevirt.io' ? self.applicationRef.kind == 'VirtualMachine' : self.applicationRef.group == '' && self.applicationRef.kind in ['Pod', 'Service'])",
    "message": "an application needs endpoint.serviceName; without it, applicationRef must be {group: kubevirt.io, kind: VirtualMachine}, {group: \"\", kind: Pod} or {group: \"\", kind: Service}",
}, {
    "rule": "!has(self.endpoint) || !(self.applicationRef.group in ['', 'kubevirt.io'])",
    "message": "a VirtualMachine, Pod or Service is its own endpoint: leave endpoint out",
}, {
    "rule": "has(self.loadBalancer) != has(self.gateway)",
    "message": "set loadBalancer for an address of its own, or gateway for a hostname, but not both",
}, {
    "rule": "has(self.gateway) == has(oldSelf.gateway)",
    "message": "an attachment cannot change between loadBalancer and gateway: create another",
}, {
    "rule": "!has(self.endpoint) || !has(self.endpoint.routeName) || has(self.gateway) && self.gateway.protocol == 'HTTP' && !has(self.gateway.targetPort)",
    "message": "endpoint.routeName needs gateway with protocol HTTP and no targetPort",
}]))]
pub struct EndpointAttachmentSpec {
    pub application_ref: ApplicationRef,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<Endpoint>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub load_balancer: Option<LoadBalancer>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gateway: Option<OnGateway>,
}

impl EndpointAttachmentSpec {
    /// How its address is mapped onto one workload, if it has an address and that is not load-balanced.
    pub fn method(&self) -> Option<Method> {
        self.load_balancer.as_ref()?.method
    }

    pub fn egress(&self) -> Option<Egress> {
        self.load_balancer.as_ref()?.egress
    }

    pub fn named_claim(&self) -> Option<&str> {
        self.load_balancer.as_ref()?.claim_name.as_deref().filter(|name| !name.is_empty())
    }

    pub fn service_name(&self) -> Option<&str> {
        self.endpoint.as_ref()?.service_name.as_deref()
    }

    pub fn route_name(&self) -> Option<&str> {
        self.endpoint.as_ref()?.route_name.as_deref()
    }

    /// What it names, if that is no Cozystack application.
    pub fn plain_kind(&self) -> Option<PlainKind> {
        let ApplicationRef { group, kind, .. } = &self.application_ref;
        kind.parse().ok().filter(|kind: &PlainKind| kind.group() == group && self.endpoint.is_none())
    }
}

/// The kinds that are attached with no endpoint. Admission allows that only to those who may create Services.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
pub enum PlainKind {
    VirtualMachine,
    Pod,
    Service,
}

impl PlainKind {
    pub fn group(self) -> &'static str {
        if self == Self::VirtualMachine { "kubevirt.io" } else { "" }
    }

    pub fn named(self, name: &str) -> ApplicationRef {
        ApplicationRef { group: self.group().into(), kind: self.to_string(), name: name.into() }
    }
}

/// A Cozystack application, a KubeVirt VirtualMachine, a Pod or a Service, in the attachment's namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self == oldSelf",
    "message": "applicationRef is immutable",
}]))]
pub struct ApplicationRef {
    #[serde(default = "ApplicationRef::default_group")]
    #[schemars(length(max = 253))]
    pub group: String,
    #[schemars(length(min = 1, max = 63))]
    pub kind: String,
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

impl ApplicationRef {
    /// The application that an object's lineage labels name.
    pub fn of(metadata: &ObjectMeta) -> Option<Self> {
        let get = |key: &str| metadata.labels.as_ref()?.get(key).cloned();
        Some(Self {
            group: get(label::APPLICATION_GROUP)?,
            kind: get(label::APPLICATION_KIND)?,
            name: get(label::APPLICATION_NAME)?,
        })
    }

    pub fn default_group() -> String {
        "apps.cozystack.io".into()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.serviceName) != has(self.routeName)",
    "message": "set serviceName or routeName, but not both",
}]))]
pub struct Endpoint {
    /// One of the application's tenant-facing Services.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 63))]
    pub service_name: Option<String>,
    /// One of the application's tenant-facing HTTPRoutes, whose rules are served under the hostname too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub route_name: Option<String>,
}

/// Publishes the endpoint through a LoadBalancer Service of its own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!(has(self.className) && has(self.claimName))",
    "message": "set className to mint a claim or claimName to use one, not both",
}, {
    "rule": "has(self.className) == has(oldSelf.className) && (!has(self.className) || self.className == oldSelf.className)",
    "message": "className is immutable: create another attachment",
}, {
    "rule": "has(self.claimName) == has(oldSelf.claimName) && (!has(self.claimName) || self.claimName == oldSelf.claimName)",
    "message": "claimName is immutable: create another attachment",
}, {
    "rule": "has(self.family) == has(oldSelf.family) && (!has(self.family) || self.family == oldSelf.family)",
    "message": "family is immutable: create another attachment",
}, {
    "rule": "!has(self.method) || self.method != 'PortList' || (has(self.ports) && size(self.ports) > 0) || (has(self.extraPorts) && size(self.extraPorts) > 0)",
    "message": "method PortList needs ports or extraPorts",
}, {
    "rule": "!has(self.allowICMP) || (has(self.method) && self.method == 'PortList')",
    "message": "allowICMP needs method PortList",
}, {
    "rule": "!has(self.extraPorts) || (has(self.method) && (self.method == 'PortList' || self.extraPorts.all(it, has(it.targetPort) || has(it.sourceRanges))))",
    "message": "extraPorts needs method PortList, or WholeIP and a targetPort or sourceRanges in each entry",
}, {
    "rule": "!has(self.egress) || has(self.method)",
    "message": "egress needs a method",
}, {
    "rule": "!has(self.egressFor) || has(self.method)",
    "message": "egressFor needs a method",
}, {
    "rule": "!has(self.failover) || has(self.method)",
    "message": "failover needs a method: without one, clients are spread over all ready pods",
}]))]
pub struct LoadBalancer {
    /// Mints a claim of this class. With neither this nor claimName, the default class is used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub class_name: Option<String>,
    /// Uses this claim, which outlives the attachment.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub claim_name: Option<String>,
    /// Given to a minted claim, and compared with a named one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub family: Option<ClaimFamily>,
    /// The endpoint's ports to publish; empty means all. For a VM, the TCP ports to open.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<i32>", length(max = limits::PORTS_PER_ADDRESS), inner(range(min = 1, max = 65535)))]
    #[schemars(extend("x-kubernetes-list-type" = "set"))]
    pub ports: Vec<u16>,
    /// Maps the address onto one workload, both ways. Absent means ordinary load balancing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub method: Option<Method>,
    /// Whether PortList allows echo requests. Absent means true.
    #[serde(default, rename = "allowICMP", skip_serializing_if = "Option::is_none")]
    pub allow_icmp: Option<bool>,
    /// Whether the workload's own connections leave from this address. Absent means Auto.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub egress: Option<Egress>,
    /// More for PortList to allow: UDP, SCTP, ranges, remapped ports, and ports with clients of their own.
    /// Under WholeIP an entry only remaps or narrows.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = limits::PORTS_PER_ADDRESS))]
    pub extra_ports: Vec<PortRule>,
    /// The clients that may reach the address; empty means anyone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<schema::WrittenCidr>", length(max = limits::SOURCE_RANGES_PER_ADDRESS))]
    pub source_ranges: Vec<String>,
    /// The workload's new outbound flows that leave from this address and not the primary. The oldest attachment that matches wins.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = limits::EGRESS_RULES_PER_WORKLOAD))]
    pub egress_for: Vec<EgressRule>,
    /// For an endpoint that selects several workloads. Absent means Never.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failover: Option<Failover>,
}

/// `OnNotReady` moves the address to a ready workload when its holder is not ready. It does not move back.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Display, EnumString,
)]
#[strum(ascii_case_insensitive)]
pub enum Failover {
    #[default]
    Never,
    OnNotReady,
}

/// `Primary` asks to be the workload's outbound address, `Auto` serves if none asks, `Never` declines.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Display, EnumString,
)]
#[strum(ascii_case_insensitive)]
pub enum Egress {
    #[default]
    Auto,
    Primary,
    Never,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
// Without this default, Flux would take an object that has no status yet for a ready one.
#[schemars(extend("default" = { "observedGeneration": -1 }))]
pub struct EndpointAttachmentStatus {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub phase: Option<AttachmentPhase>,
    /// The Service that was rendered.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub service_name: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub claim_name: String,
    /// The claim's addresses.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<String>,
    /// The addresses as text, because a printer column cannot join a list.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub address_list: String,
    #[serde(default, skip_serializing_if = "Delivery::is_translated")]
    pub delivery: Delivery,
    /// The node that serves the addresses, with a method.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub node_name: String,
    /// The route that was rendered for a hostname.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub route_name: String,
    /// Where clients reach the endpoint through the Gateway.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub url: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gateway: Option<ServingGateway>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Display)]
pub enum AttachmentPhase {
    Pending,
    Attached,
    Detached,
}
