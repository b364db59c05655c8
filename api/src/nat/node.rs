use std::net::{IpAddr, SocketAddr};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Empty: a NATNode is all status. Its agent creates it under the node's name.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "local.sdn.cozystack.io",
    version = "v1alpha1",
    kind = "NATNode",
    shortname = "nnode",
    category = "mooring-admin",
    doc = "An agent's report on itself and its node.",
    status = "NATNodeStatus",
    derive = "PartialEq",
    printcolumn(name = "Datapath", type_ = "string", json_path = ".status.datapath"),
    printcolumn(name = "Addresses", type_ = "integer", json_path = ".status.addresses"),
    printcolumn(name = "Problem", type_ = "string", json_path = ".status.problems[0].reason"),
    printcolumn(name = "Version", type_ = "string", json_path = ".status.version"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
pub struct NATNodeSpec {}

impl NATNode {
    pub const MAX_OTHER_ADDRESSES: usize = 64;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NATNodeStatus {
    /// The agent's version.
    pub version: String,
    pub datapath: Datapath,
    /// Why that datapath was chosen.
    pub datapath_reason: String,
    /// The interfaces that face the outside.
    #[serde(default)]
    pub uplinks: Vec<String>,
    /// The interfaces that lead to backends.
    #[serde(default)]
    pub backend_interfaces: Vec<String>,
    /// How many addresses the node serves.
    #[schemars(with = "i64", range(min = 0, max = u32::MAX))]
    pub addresses: u32,
    /// How many it can serve.
    #[schemars(with = "i64", range(min = 0, max = u32::MAX))]
    pub max_addresses: u32,
    /// A digest of the NATConfig's `suspendedPods` and `blackholes`, as its kernel holds them. Empty if it holds none.
    #[serde(default)]
    pub suspensions: String,
    /// What an admin should fix on this node.
    #[serde(default)]
    pub problems: Vec<Problem>,
    /// The address and number of the agent's TLS port.
    #[schemars(with = "Option<String>")]
    pub endpoint: Option<SocketAddr>,
    /// `sha256:` and the digest of that port's certificate. Each start of the agent makes a new one.
    pub fingerprint: Option<String>,
    /// The agent's Pod, whose proxy leads to that port.
    pub pod: Option<PodRef>,
    /// The node's addresses outside the cluster's own ranges, while the cluster has a routed class.
    #[serde(default)]
    #[schemars(with = "Vec<String>", length(max = NATNode::MAX_OTHER_ADDRESSES))]
    pub other_addresses: Vec<IpAddr>,
    /// Addresses of the classes' ranges that the node's network already uses.
    #[serde(default)]
    pub reserved: Vec<Reserved>,
    /// Addresses that the node still serves, though the cluster has forgotten so in a restore of etcd.
    #[serde(default)]
    pub stranded: Vec<Stranded>,
    /// The latest restore of etcd that `stranded` takes into account, by its `noticedAt` in the NATConfig.
    pub last_restore: Option<Time>,
    /// Whether the agent has noticed a later restore than that.
    #[serde(default)]
    pub noticed_restore: bool,
    /// How often the node's NATMaps have changed since the agent started. Writing it is what lets
    /// the agent notice when this object goes back to an older version.
    #[serde(default)]
    #[schemars(with = "i64", range(min = 0, max = u32::MAX))]
    pub changes: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Reserved {
    #[schemars(with = "String")]
    pub address: IpAddr,
    /// What it is, such as `the gateway of eth0`.
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Stranded {
    #[schemars(with = "String")]
    pub address: IpAddr,
    /// The namespace that it is served for.
    pub namespace: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PodRef {
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Datapath {
    Ebpf,
    Nftables,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    /// One CamelCase word, such as `ForwardingOff`.
    pub reason: String,
    /// The cause and its fix.
    pub message: String,
}

impl Problem {
    pub fn new(reason: &str, message: impl Into<String>) -> Self {
        Self { reason: reason.into(), message: message.into() }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The agent writes it by a merge patch, which keeps the old value of a field that is left out.
    #[test]
    fn an_empty_status_names_every_field() {
        let least = json!({"version": "", "datapath": "ebpf", "datapathReason": "", "addresses": 0, "maxAddresses": 0});
        let written = json!(serde_json::from_value::<NATNodeStatus>(least).unwrap());
        let schema = json!(schemars::schema_for!(NATNodeStatus));
        for field in schema["properties"].as_object().unwrap().keys() {
            assert!(written.get(field).is_some(), "{field}");
        }
    }
}
