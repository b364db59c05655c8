//! What one namespace may know of one class. Tenants can read neither classes nor addresses.

use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{class::Delivery, schema};

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "local.sdn.cozystack.io",
    version = "v1alpha1",
    kind = "IPAddressAllowance",
    namespaced,
    doc = "Says that a namespace may use the class of this name. The controller writes it, and an edit changes nothing.",
    derive = "PartialEq",
    shortname = "ipallowance",
    category = "mooring",
    printcolumn(name = "Default", type_ = "boolean", json_path = ".spec.isDefault"),
    printcolumn(name = "Most", type_ = "integer", json_path = ".spec.maxAddresses"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct IPAddressAllowanceSpec {
    /// Whether claims that name no class get this one.
    #[serde(default)]
    pub is_default: bool,
    #[serde(default, skip_serializing_if = "Delivery::is_translated")]
    pub delivery: Delivery,
    /// How many of its addresses the namespace may hold, resting ones included. Absent means no limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 0))]
    pub max_addresses: Option<u32>,
    /// The lowest of the released addresses that the namespace's next claims take again, unless held or suspended.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = IPAddressAllowance::MAX_RESTING))]
    pub resting: Vec<Resting>,
    /// How many there are in all.
    #[serde(default)]
    #[schemars(with = "i32", range(min = 0))]
    pub resting_count: u32,
}

impl IPAddressAllowance {
    pub const MAX_RESTING: usize = 64;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Resting {
    #[schemars(with = "schema::Ip")]
    pub address: IpAddr,
    /// When it may go to others. Absent means when an admin frees it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<Time>,
}
