//! A source of addresses, and who may draw on it.

use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{CustomResource, core::Duration};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    address::ReclaimPolicy, condition::Condition, filter::PortRange, limits, restrictions::Limits, schema,
};

/// The type of the condition that says whether the provisioner can serve the class.
pub const ACCEPTED: &str = "Accepted";

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "local.sdn.cozystack.io",
    version = "v1alpha1",
    kind = "IPAddressClass",
    shortname = "ipclass",
    category = "mooring-admin",
    plural = "ipaddressclasses",
    doc = "A source of public addresses, served by one provisioner.",
    status = "IPAddressClassStatus",
    derive = "PartialEq",
    printcolumn(name = "Provisioner", type_ = "string", json_path = ".spec.provisioner"),
    printcolumn(name = "Delivery", type_ = "string", json_path = ".spec.delivery", priority = 1),
    printcolumn(name = "ReclaimPolicy", type_ = "string", json_path = ".spec.reclaimPolicy"),
    printcolumn(name = "LoadBalancerClass", type_ = "string", json_path = ".status.loadBalancerClass"),
    printcolumn(
        name = "Accepted",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Accepted\")].status"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct IPAddressClassSpec {
    /// The name of the provisioner that serves this class.
    #[schemars(length(min = 1, max = 253), extend("x-kubernetes-validations" = [{
        "rule": "self == oldSelf",
        "message": "provisioner is immutable",
    }]))]
    pub provisioner: String,
    #[serde(default)]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "self == oldSelf",
        "message": "delivery is immutable",
    }]))]
    pub delivery: Delivery,
    /// Copied to each new address.
    #[serde(default)]
    pub reclaim_policy: ReclaimPolicy,
    /// How long an address stays Released before anyone may claim it. Unset, zero or less means for ever, unless the address is to be deleted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<schema::GoDuration>")]
    pub release_delay: Option<Duration>,
    /// Settings that only the provisioner reads.
    #[serde(default, skip_serializing_if = "serde_json::Map::is_empty")]
    #[schemars(schema_with = "schema::free_form_object")]
    pub parameters: serde_json::Map<String, serde_json::Value>,
    /// Who may hold addresses of this class. Absent means everyone, without limit.
    /// Otherwise the first entry that matches a namespace applies, and no match means none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub allowances: Option<Vec<Allowance>>,
    /// A workload that holds an address of this class can open no flow to these ports of the outside.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = limits::BLOCKED_PORTS))]
    pub blocked_outbound_ports: Vec<PortRange>,
    #[serde(default, skip_serializing_if = "Limits::is_empty")]
    pub limits: Limits,
}

/// With `Translated`, the node maps an address onto its workload's pod IP. With `Routed`, the guest holds it itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, Serialize, Deserialize, JsonSchema)]
pub enum Delivery {
    #[default]
    Translated,
    Routed,
}

impl Delivery {
    pub fn is_translated(&self) -> bool {
        *self == Self::Translated
    }

    pub fn is_routed(&self) -> bool {
        *self == Self::Routed
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Allowance {
    /// The namespaces that this entry covers. Absent or empty means all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace_selector: Option<LabelSelector>,
    /// How many addresses each may hold, Released ones included. Absent means no limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 0, max = i32::MAX))]
    pub max_addresses: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct IPAddressClassStatus {
    /// What a Service must carry to use this class; empty means none.
    /// Valid only while Accepted is True for the current generation.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub load_balancer_class: String,
    /// The address of each family that the built-in provisioner gave last. It walks on from there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<schema::Ip>", length(max = 2))]
    pub last_addresses: Vec<IpAddr>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}
