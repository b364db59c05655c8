//! A namespace's request for an address, and its hold on it.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use crate::address::BOUND;
use crate::{Family, condition::Condition};

/// The type of the condition that says whether the claim's class is known.
pub const CLASS_RESOLVED: &str = "ClassResolved";
/// The type of the condition that names the claim's user, those refused, and conflicts.
pub const ASSOCIATED: &str = "Associated";

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "local.sdn.cozystack.io",
    version = "v1alpha1",
    kind = "IPAddressClaim",
    shortname = "ipclaim",
    category = "mooring",
    namespaced,
    doc = "A namespace's hold on a public address, whether or not anything uses it.",
    status = "IPAddressClaimStatus",
    derive = "PartialEq",
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Class", type_ = "string", json_path = ".status.className"),
    printcolumn(name = "Addresses", type_ = "string", json_path = ".status.addressList"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {}))]
pub struct IPAddressClaimSpec {
    /// Empty means the default class.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 253))]
    pub class_name: String,
    #[serde(default)]
    pub family: ClaimFamily,
    /// The only IPAddress that this claim will take. For claims of one family.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 253))]
    pub address_name: String,
}

/// `Dual` binds one address of each family.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
pub enum ClaimFamily {
    #[default]
    IPv4,
    IPv6,
    Dual,
}

impl ClaimFamily {
    /// The families asked for, IPv4 first.
    pub fn families(self) -> &'static [Family] {
        match self {
            Self::IPv4 => &[Family::IPv4],
            Self::IPv6 => &[Family::IPv6],
            Self::Dual => &Family::ALL,
        }
    }
}

impl From<Family> for ClaimFamily {
    fn from(family: Family) -> Self {
        match family {
            Family::IPv4 => Self::IPv4,
            Family::IPv6 => Self::IPv6,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
// Without this default, Flux would take an object that has no status yet for a ready one.
#[schemars(extend("default" = { "observedGeneration": -1 }))]
pub struct IPAddressClaimStatus {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub phase: Option<ClaimPhase>,
    /// The resolved class. A change of the default class does not move it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub class_name: String,
    /// The bound addresses, sorted by name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<BoundAddress>,
    /// The addresses as text, because a printer column cannot join a list.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub address_list: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

/// A claim that has been `Bound` never returns to `Pending`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
pub enum ClaimPhase {
    Pending,
    Bound,
    Lost,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct BoundAddress {
    /// The name of the IPAddress.
    pub name: String,
    pub address: String,
}
