use std::{collections::BTreeMap, net::IpAddr};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{
    Family,
    class::Delivery,
    condition::Condition,
    egress::EgressRule,
    filter::{self, Filter, PortRange},
    limits,
    restrictions::Limits,
    routed::Allocation,
    schema,
};

/// The type of the condition that says whether a node's kernel holds what was asked.
pub const PROGRAMMED: &str = "Programmed";

/// All public addresses of one workload on one node, so that they change together.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "local.sdn.cozystack.io",
    version = "v1alpha1",
    kind = "NATMap",
    shortname = "nmap",
    category = "mooring-admin",
    doc = "The public addresses of one workload on one node.",
    status = "NATMapStatus",
    selectable = ".spec.nodeName",
    derive = "PartialEq",
    printcolumn(name = "Node", type_ = "string", json_path = ".spec.nodeName"),
    printcolumn(name = "Workload", type_ = "string", json_path = ".spec.summary.workload"),
    printcolumn(name = "Backends", type_ = "string", json_path = ".spec.summary.backends"),
    printcolumn(name = "Addresses", type_ = "string", json_path = ".spec.summary.addresses"),
    printcolumn(name = "Egress", type_ = "string", json_path = ".spec.summary.egress"),
    printcolumn(name = "Role", type_ = "string", json_path = ".spec.role"),
    printcolumn(
        name = "Programmed",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Programmed\")].status"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct NATMapSpec {
    #[schemars(length(min = 1, max = 253), extend("x-kubernetes-validations" = [{
        "rule": "self == oldSelf",
        "message": "nodeName is immutable",
    }]))]
    pub node_name: String,
    pub workload: Workload,
    /// The workload's pod IPs, at most one of each family. With none, the node only
    /// attracts the addresses' traffic, and kube-proxy or Cilium forwards it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<schema::Ip>", length(max = 2))]
    pub backends: Vec<IpAddr>,
    /// Changes when the pod, or its network sandbox, is a new one. The agent ties the addresses
    /// to the pod's interface, and looks for that interface again only when this changes.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 253))]
    pub sandbox: String,
    /// When a container last started in the pod. A sandbox that is younger is another pod's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub running_since: Option<Time>,
    /// When the pod was found to have ended, if this node only keeps a migrated workload's flows for another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended_at: Option<Time>,
    #[serde(default)]
    pub role: Role,
    /// The other nodes that serve this workload, as in a migration. Their agents share flow state.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = NATMap::MAX_PEERS))]
    pub peers: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = limits::ADDRESSES_PER_WORKLOAD))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["address"]))]
    pub addresses: Vec<Entry>,
    /// Addresses that have been removed, until the agent confirms that they are gone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1024))]
    pub withdrawing: Vec<Withdrawal>,
    /// The fields above as text, because a printer column cannot join a list.
    #[serde(default)]
    pub summary: Summary,
}

impl NATMap {
    pub const MAX_PEERS: usize = 8;

    /// The name that the controller gives it, by which it can be read without a list.
    pub fn name_for(workload: &Workload, node: &str) -> String {
        let readable = format!("{}-{:.120}", workload.namespace, workload.name);
        let digest = Sha256::digest(format!("{}/{node}", workload.uid));
        format!("{}-{digest:.12x}", readable.trim_end_matches(['.', '-']))
    }
}

impl NATMapSpec {
    /// Those of any of its addresses, which hold for all that the workload sends.
    pub fn blocked_outbound_ports(&self) -> Vec<PortRange> {
        let all: Vec<_> =
            self.addresses.iter().flat_map(|entry| &entry.blocked_outbound_ports).copied().collect();
        filter::merge(&all)
    }

    /// What the workload gets an address's packets for: a pod IP, or a routed address itself.
    pub fn backend(&self, entry: &Entry) -> Option<IpAddr> {
        match entry.delivery {
            Delivery::Routed => (!self.backends.is_empty()).then_some(entry.address),
            Delivery::Translated => {
                self.backends.iter().copied().find(|&it| Family::of(it) == Family::of(entry.address))
            }
        }
    }
}

/// One VMI with all its launcher pods, one pod, or a load-balanced Service.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Workload {
    pub kind: WorkloadKind,
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl Workload {
    /// The VMI that a pod launches, or else the pod itself.
    pub fn of_pod(pod: &ObjectMeta) -> Self {
        let vmi = pod.owner_references.iter().flatten().find(|owner| {
            owner.controller == Some(true)
                && owner.kind == "VirtualMachineInstance"
                && owner.api_version.starts_with("kubevirt.io/")
                // Nothing checks an owner reference, and these go into objects that tenants share.
                && owner.name.len() <= 253
                && owner.uid.len() <= 64
        });
        let own = |field: &Option<String>| field.clone().unwrap_or_default();
        let (kind, name, uid) = match vmi {
            Some(vmi) => (WorkloadKind::VirtualMachineInstance, vmi.name.clone(), vmi.uid.clone()),
            None => (WorkloadKind::Pod, own(&pod.name), own(&pod.uid)),
        };
        Self { kind, namespace: own(&pod.namespace), name, uid }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub enum WorkloadKind {
    VirtualMachineInstance,
    Pod,
    Service,
}

/// Every role translates; only `Active` announces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
pub enum Role {
    #[default]
    Active,
    Standby,
    Draining,
}

/// One public address of the workload.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    #[schemars(with = "schema::Ip")]
    pub address: IpAddr,
    #[serde(default, skip_serializing_if = "Delivery::is_translated")]
    pub delivery: Delivery,
    /// Of a routed prefix, whose first address is `address`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 48, max = 64))]
    pub prefix_length: Option<u8>,
    pub service: ServiceRef,
    /// Stands for the Service's settings, since a Service has no generation.
    pub digest: String,
    #[serde(default)]
    pub filter: Filter,
    /// Whether the workload's new outbound flows of this family leave from this address.
    #[serde(default)]
    pub egress: bool,
    /// The new outbound flows that leave from this address even if it is not the primary.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = limits::EGRESS_RULES_PER_WORKLOAD), transform = schema::without_cel)]
    pub egress_for: Vec<EgressRule>,
    /// The place of the first of those among the workload's rules of this family. The first that matches wins.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 0, max = limits::EGRESS_RULES_PER_WORKLOAD))]
    pub egress_rank: Option<u8>,
    /// Whether the address's traffic is stopped both ways, open flows included.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub suspended: bool,
    /// The ports of the outside to which the workload can open no flow, from any address.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = limits::BLOCKED_PORTS), transform = schema::without_cel)]
    pub blocked_outbound_ports: Vec<PortRange>,
    #[serde(default, skip_serializing_if = "Limits::is_empty")]
    #[schemars(transform = schema::without_cel)]
    pub limits: Limits,
    #[serde(default)]
    pub announce: Announce,
    /// Whether an earlier holder has yet to confirm that it let go, so that the announcement is repeated.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub contested: bool,
    /// Where `L2` announces. Empty means the interfaces whose subnet holds the
    /// address, or else those with a default route.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub interfaces: Vec<String>,
}

impl Entry {
    pub fn allocation(&self) -> Allocation {
        Allocation::new(self.address, self.prefix_length.filter(|_| self.delivery.is_routed()))
    }

    /// By their places, in their normal form.
    pub fn egress_rules(&self) -> BTreeMap<u8, EgressRule> {
        let places = self.egress_rank.unwrap_or(0)..limits::EGRESS_RULES_PER_WORKLOAD as u8;
        let rules = self.egress_for.iter().filter_map(|rule| rule.normalised(Family::of(self.address)));
        places.zip(rules).collect()
    }
}

/// A Service in the workload's namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ServiceRef {
    pub name: String,
    pub uid: String,
}

/// How the node attracts an address's traffic. `None` leaves that to someone else.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
pub enum Announce {
    L2,
    Route,
    #[default]
    None,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Withdrawal {
    #[schemars(with = "schema::Ip")]
    pub address: IpAddr,
    pub since: Time,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Summary {
    pub workload: String,
    pub backends: String,
    pub addresses: String,
    pub egress: String,
}

/// What the agent has programmed, as the kernel confirmed it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NATMapStatus {
    /// The generation that this status describes. It confirms that generation's
    /// withdrawals: it is written only once they have left the kernel.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// One outcome for each of that generation's addresses, so that a change to
    /// one address, or its failure, says nothing about the others.
    #[serde(default)]
    #[schemars(length(max = limits::ADDRESSES_PER_WORKLOAD))]
    pub addresses: Vec<Outcome>,
    /// The peers whose flows an `Active` node has fetched since it saw that generation.
    #[serde(default)]
    #[schemars(length(max = NATMap::MAX_PEERS))]
    pub has_flows_of: Vec<String>,
    #[serde(default)]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Outcome {
    #[schemars(with = "schema::Ip")]
    pub address: IpAddr,
    #[serde(rename = "serviceUID")]
    pub service_uid: String,
    pub digest: String,
    /// Whether the kernel sends the workload's new outbound flows from this address.
    #[serde(default)]
    pub egress: bool,
    /// Whether the workload has lost flows in the last minute, for holding more than its share of the node's.
    #[serde(default, rename = "overShare", skip_serializing_if = "std::ops::Not::not")]
    pub over_share: bool,
    /// Whether the address is routed, and its guest has neither answered for it nor sent from it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unconfigured: bool,
    /// Absent when the address is programmed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<Failure>,
}

/// Why a node does not serve an address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Failure {
    pub reason: FailureReason,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
pub enum FailureReason {
    AddressConflict,
    BackendLacksFamily,
    InvalidFilter,
    LimitExceeded,
    NodeError,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_the_same_in_every_release() {
        let workload = Workload {
            kind: WorkloadKind::Pod,
            namespace: "shop".into(),
            name: "web".into(),
            uid: "u1".into(),
        };
        assert_eq!(NATMap::name_for(&workload, "node-1"), "shop-web-c80ae52c9de2");
    }
}
