//! What a node's kernel holds, as `mooring-agent map -o json` prints it.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use derive_more::{Add, AddAssign};
use serde::{Deserialize, Serialize};

use crate::{
    egress::EgressRule,
    filter::{Filter, PortRange},
    nat::Datapath,
    restrictions::Limits,
    routed::Allocation,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeMap {
    pub datapath: Datapath,
    /// Sorted by address.
    pub addresses: Vec<Mapping>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mapping {
    pub address: IpAddr,
    /// Of a routed prefix, whose first address is `address`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prefix_length: Option<u8>,
    /// For a routed address, the address itself.
    pub backend: IpAddr,
    pub egress: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub egress_for: Vec<EgressRule>,
    pub suspended: bool,
    pub filter: Filter,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub blocked_outbound_ports: Vec<PortRange>,
    #[serde(default, skip_serializing_if = "Limits::is_empty")]
    pub limits: Limits,
    /// The interface that the address's host route leads to, if it has one.
    pub routed_to: Option<String>,
    /// The interface by which the kernel routes the address's packets to the outside, if it does.
    pub leaves_by: Option<String>,
    /// The interfaces on which the kernel answers ARP or NDP for the address.
    pub announced_on: Vec<String>,
    pub counters: Counters,
}

impl Mapping {
    pub fn allocation(&self) -> Allocation {
        Allocation::new(self.address, self.prefix_length)
    }

    pub fn describe_backend(&self) -> String {
        if self.backend == self.address { "routed".into() } else { self.backend.to_string() }
    }

    /// What leaves from it, such as `primary` or `tcp/25`.
    pub fn describe_egress(&self) -> String {
        crate::egress::describe(self.egress, &self.egress_for)
    }
}

/// Traffic since the address's present holder got it on this node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// Towards the workload.
    #[serde(rename = "in")]
    pub inbound: Paths,
    /// From the workload.
    #[serde(rename = "out")]
    pub outbound: Paths,
    /// Dropped packets by reason, such as `PortClosed`. Reasons with none are left out.
    pub drops: BTreeMap<String, u64>,
}

/// Each packet counts on exactly one path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Paths {
    /// An outside peer's packets that took the fast path, and so skipped the host's IP stack.
    pub shortcut: Traffic,
    /// An outside peer's packets that crossed it.
    pub stack: Traffic,
    /// Packets whose peer is in the cluster's internal or served ranges.
    pub internal: Traffic,
}

impl Paths {
    pub fn total(&self) -> Traffic {
        self.shortcut + self.stack + self.internal
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Add, AddAssign)]
pub struct Traffic {
    pub packets: u64,
    /// From the IP header on.
    pub bytes: u64,
}

/// One flow through a public address. An echo's identifier stands as its opener's port,
/// and a protocol without ports has zeroes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Flow {
    /// The IP protocol number.
    pub protocol: u8,
    pub peer: SocketAddr,
    pub public: SocketAddr,
    /// The peer as the backend sees it.
    pub shown_as: SocketAddr,
    pub backend: SocketAddr,
    pub opened_by: Opener,
    pub state: FlowState,
    /// Seconds left, if no more packets come.
    pub expires_in: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
pub enum Opener {
    Peer,
    Workload,
}

/// In the order in which a flow passes through them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
pub enum FlowState {
    Opening,
    Answered,
    Established,
    Closed,
}

/// Asks an agent for a trace's next packets. The first such question starts the trace.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct TraceQuery {
    /// Any number that no other reader uses.
    pub reader: u64,
    pub address: IpAddr,
    pub is_last: bool,
}

/// What has come since the reader last asked.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Trace {
    /// Whether the kernel copies the packets yet.
    pub is_ready: bool,
    pub packets: Vec<TracedPacket>,
    /// Whether some were lost for want of room.
    pub has_gap: bool,
    /// Why the trace cannot go on.
    pub refusal: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TracedPacket {
    pub time: jiff::Timestamp,
    /// From the IP header on.
    pub length: u32,
    /// The reason, unless it was forwarded.
    pub dropped: Option<String>,
    /// Its start.
    pub bytes: k8s_openapi::ByteString,
}
