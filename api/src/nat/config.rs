use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Problem;
use crate::schema;

/// The ranges that every agent must know. Placement writes the only one, named `cluster`.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "local.sdn.cozystack.io",
    version = "v1alpha1",
    kind = "NATConfig",
    shortname = "nconfig",
    category = "mooring-admin",
    doc = "The address ranges that every agent must know.",
    validation = Rule::new("self.metadata.name == 'cluster'").message("the only NATConfig is named cluster"),
    status = "NATConfigStatus",
    derive = "PartialEq"
)]
#[serde(rename_all = "camelCase")]
pub struct NATConfigSpec {
    /// Pods, Services and nodes. Traffic between a backend and these is never translated.
    #[serde(default)]
    #[schemars(with = "Vec<schema::Cidr>", length(max = NATConfig::MAX_RANGES))]
    pub internal_ranges: Vec<IpNet>,
    /// Class ranges and other LoadBalancer addresses: public addresses inside this cluster.
    #[serde(default)]
    #[schemars(with = "Vec<schema::Cidr>", length(max = NATConfig::MAX_RANGES))]
    pub served_ranges: Vec<IpNet>,
    /// Those of the routed classes. Only an address's own guest may send from it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<schema::Cidr>", length(max = NATConfig::MAX_RANGES))]
    pub routed_ranges: Vec<IpNet>,
    /// The nodes' addresses that no Node shows, such as IPv6 ones in an IPv4-only cluster. No routed address may call them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<schema::Cidr>", length(max = NATConfig::MAX_RANGES))]
    pub node_addresses: Vec<IpNet>,
    /// The pod IPs of suspended tenants and VMs. No node forwards between them and the outside.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = NATConfig::MAX_RANGES))]
    pub suspended_pods: Vec<SuspendedPod>,
    /// The addresses that every node offers to its routing daemon as blackhole routes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<schema::Cidr>", length(max = NATConfig::MAX_RANGES))]
    pub blackholes: Vec<IpNet>,
}

impl NATConfigSpec {
    /// What a NATNode reports once its kernel holds these suspensions.
    pub fn suspensions_digest(&self) -> String {
        let (pods, blackholes) =
            (self.suspended_pods.iter().map(|pod| pod.ip).join(","), self.blackholes.iter().join(","));
        match pods.is_empty() && blackholes.is_empty() {
            true => String::new(),
            false => format!("{:.16x}", Sha256::digest(format!("{pods};{blackholes}"))),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SuspendedPod {
    #[schemars(with = "schema::Ip")]
    pub ip: IpAddr,
    /// When the entry goes, if its pod has left the API.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<Time>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NATConfigStatus {
    /// What keeps Mooring from working in this cluster as a whole.
    #[serde(default)]
    pub problems: Vec<Problem>,
    /// The latest time that etcd was found to have gone back to an older state.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restore: Option<Restore>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Restore {
    pub noticed_at: Time,
    pub phase: RestorePhase,
}

/// While `Surveying`, some node has yet to say what it serves, so no address gets a new place. Once
/// `Surveyed`, only stranded addresses are held back. Once `Accepted`, the nodes give those up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RestorePhase {
    Surveying,
    Surveyed,
    Accepted,
}

impl NATConfig {
    pub const NAME: &str = "cluster";
    /// The most entries that each list holds.
    pub const MAX_RANGES: usize = 16_384;
    /// The annotation by which an admin accepts a restore. Its value is the restore's `noticedAt`.
    pub const ACCEPTED_RESTORE: &str = "local.sdn.cozystack.io/accepted-restore";
}
