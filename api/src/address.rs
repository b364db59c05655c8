//! One reserved address: the ledger's entry.

use std::net::IpAddr;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

use crate::{condition::Condition, restrictions::Overrides, routed::Allocation};

/// The type of the condition that says whether an address and a claim are bound.
pub const BOUND: &str = "Bound";

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "local.sdn.cozystack.io",
    version = "v1alpha1",
    kind = "IPAddress",
    shortname = "pubip",
    category = "mooring-admin",
    plural = "ipaddresses",
    doc = "One reserved public address, and the claim that holds it.",
    status = "IPAddressStatus",
    derive = "PartialEq",
    printcolumn(name = "Address", type_ = "string", json_path = ".spec.address"),
    printcolumn(name = "Class", type_ = "string", json_path = ".spec.className"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "ClaimNamespace", type_ = "string", json_path = ".spec.claimRef.namespace"),
    printcolumn(name = "Claim", type_ = "string", json_path = ".spec.claimRef.name"),
    printcolumn(name = "AttachedTo", type_ = "string", json_path = ".status.associatedTo.name"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct IPAddressSpec {
    #[schemars(length(min = 1, max = 253))]
    pub class_name: String,
    /// One IP address, or in a routed class an IPv6 prefix from /48 to /64.
    #[schemars(length(min = 1, max = 64), extend("x-kubernetes-validations" = [{
        "rule": "self == oldSelf",
        "message": "address is immutable",
    }]))]
    pub address: String,
    #[serde(default)]
    pub reclaim_policy: ReclaimPolicy,
    /// The sole record of a binding.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim_ref: Option<ClaimRef>,
    pub source: Source,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overrides: Option<Overrides>,
}

impl IPAddress {
    /// `None` if `spec.address` cannot be read.
    pub fn allocation(&self) -> Option<Allocation> {
        self.spec.address.parse().ok()
    }

    /// The name under which every provisioner creates `address`. The clash of
    /// names on create is what stops two of them giving out the same one.
    pub fn name_for(address: IpAddr) -> String {
        let name = format!("ip-{address}").replace(['.', ':'], "-");
        if name.ends_with('-') { name + "0" } else { name }
    }
}

/// Whether an address outlives its claim (`Retain`) or goes with it (`Delete`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ReclaimPolicy {
    #[default]
    Retain,
    Delete,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ClaimRef {
    #[schemars(length(min = 1))]
    pub namespace: String,
    #[schemars(length(min = 1))]
    pub name: String,
    /// Left empty to pre-bind; the ledger fills it in.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub uid: String,
}

/// Where the address came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.fromClass) != has(self.providerRef)",
    "message": "set exactly one of fromClass and providerRef",
}]))]
pub struct Source {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from_class: Option<FromClass>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provider_ref: Option<ProviderRef>,
}

impl Source {
    pub fn from_class() -> Self {
        Self { from_class: Some(FromClass {}), provider_ref: None }
    }

    pub fn provider(id: impl Into<String>) -> Self {
        Self { from_class: None, provider_ref: Some(ProviderRef { id: id.into() }) }
    }
}

/// The address was carved from its class's ranges.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct FromClass {}

/// The address is a reservation that a provider holds under this id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ProviderRef {
    #[schemars(length(min = 1))]
    pub id: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct IPAddressStatus {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub phase: Option<AddressPhase>,
    /// The address's present user. Absent means reserved and idle.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub associated_to: Option<Association>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

/// `Conflict` and `Lost` are the provisioner's to set and clear, the others the ledger's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Display, VariantArray)]
pub enum AddressPhase {
    Pending,
    Available,
    Bound,
    Released,
    Conflict,
    Lost,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Association {
    /// Service or Gateway.
    #[schemars(length(min = 1))]
    pub kind: String,
    #[schemars(length(min = 1))]
    pub namespace: String,
    #[schemars(length(min = 1))]
    pub name: String,
}

impl Association {
    pub const SERVICE: &str = "Service";
    pub const GATEWAY: &str = "Gateway";
}
