//! Every map layout, defined once for the packet programs and the agent.
//!
//! Maps outlive the agent, so a change to any layout needs a new [`LAYOUT`] and a migration.

#![cfg_attr(target_arch = "bpf", no_std, feature(core_intrinsics), allow(internal_features))]

mod binding;
mod counters;
mod flow;
mod flow_table;
mod guest;
pub mod headers;
mod hints;
mod limiter;
#[cfg(not(target_arch = "bpf"))]
mod mapped;
mod shared;
mod trace;
mod wire;

pub use binding::*;
pub use counters::*;
pub use flow::*;
pub use flow_table::*;
pub use guest::*;
pub use hints::*;
pub use limiter::*;
#[cfg(not(target_arch = "bpf"))]
pub use mapped::*;
pub use shared::*;
use strum::{EnumString, IntoStaticStr, VariantArray};
pub use trace::*;
pub use wire::*;

/// Names the directory that holds the pinned maps and links.
pub const LAYOUT: &str = "v2";
/// The same for the burst counter.
pub const BURSTS_LAYOUT: &str = "bursts-v3";
/// The same for routed addresses, whose programs have a second set of the same maps.
pub const ROUTED_LAYOUT: &str = "routed-v2";

/// The most addresses that a node's maps can hold.
pub const MAX_ADDRESSES: u32 = 65_535;

/// How many fragments of one workload may go to the kernel's reassembly, whose memory all share.
pub const FRAGMENTS_PER_SECOND: u32 = 10_000;

/// Packet marks. Each is set and read within one node, and avoids the bits that Cilium,
/// kube-proxy and Kube-OVN use. They are even, and a [`Tag::mark`] is odd.
pub mod mark {
    /// From `uplink_ingress` to `backend_egress`: already filtered and translated.
    pub const TRANSLATED: u32 = 0x6d00_0002;
    /// From nftables to `backend_egress`: this came by a public address.
    pub const DNAT: u32 = 0x6d00_0004;
    /// To nftables: the sender has a backend's IP, but is not that backend's pod.
    pub const OTHER_POD: u32 = 0x6d00_0006;
    /// From `routed_guest` to itself: this copy of a router solicitation is for the pod network.
    pub const SOLICITED: u32 = 0x6d00_0010;
}

/// Conntrack marks, on the flows that nftables translates. It also uses [`mark::OTHER_POD`] as one.
pub mod ct_mark {
    /// A peer outside the cluster opened it.
    pub const INBOUND: u32 = 0x6d00_0008;
    /// The workload opened it to such a peer.
    pub const OUTBOUND: u32 = 0x6d00_000a;
    /// The filter has changed since it opened, and refuses it for this reason.
    pub const PORT_CLOSED: u32 = 0x6d00_000c;
    pub const SOURCE_DENIED: u32 = 0x6d00_000e;

    /// Stands for an egress rule's place while nftables tries it. The rule that matches leaves its
    /// address's [`crate::Tag::mark`]. It reads the same in either byte order, on which versions of `nft` differ.
    pub fn egress_rule(place: u8) -> u32 {
        u32::from_be_bytes([0x6c, place, place, 0x6c])
    }
}

/// The programs, by where they attach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr, EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Program {
    UplinkIngress,
    BackendIngress,
    BackendEgress,
    /// The burst counter's: at an uplink's ingress, the egress of an interface towards pods, and an uplink's egress.
    BurstArrives,
    BurstDelivered,
    BurstLeaves,
    /// For routed addresses: at the ingress of an uplink, of the router link's far end and of a pod's veth.
    RoutedUplink,
    RoutedStack,
    RoutedGuest,
}

/// The maps, by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "UPPERCASE")]
pub enum Table {
    /// Public [`Address`] to [`Binding`].
    Bindings,
    /// Backend [`Address`] to [`Backend`].
    Backends,
    /// A trie of [`Rule`]s.
    Rules,
    /// A trie from a [`Rule`] about ports to a [`PortRule`].
    #[strum(serialize = "PORT_RULES")]
    PortRules,
    /// [`EgressKey`] to [`EgressRule`].
    Egress,
    /// A trie of the [`Address`]es in the hairpin CIDRs, whose traffic is left to conntrack.
    /// For routed addresses it has the node's other networks too.
    Inside,
    /// The veths of the backends' pods. The kernel removes each entry with its interface.
    Pods,
    /// The indexes of the Ethernet interfaces that face the outside.
    Uplinks,
    /// [`Tag`] to each CPU's [`Counters`].
    Counters,
    /// [`Tag`] to the outbound [`Traffic`] that nftables misses, since it counts an offloaded burst as one packet.
    /// The burst counter has public [`Address`] to [`Segments`] under this name.
    Segments,
    /// [`DropKey`] to each CPU's count, for the reasons that [`Counters`] has no room for. The programs write this.
    Drops,
    /// [`Tag`] to its [`Limiter`].
    Limiters,
    /// A ring of [`Traced`] packets. The programs write this.
    Trace,
    /// The one [`Globals`].
    Globals,
    /// The flow table's [`Bucket`]s.
    Buckets,
    /// A [`Record`] for each of their ways.
    Records,
    /// A [`Share`] for each [`Slot`].
    Shares,
    /// A trie from a routed prefix to its first [`Address`], which is its key among the bindings.
    Prefixes,
    /// A pod's veth to its [`Guest`].
    Guests,
    /// A pod's veth to the MAC that its guest last spoke from. The programs write this.
    Macs,
    /// A trie of the [`Tag`]s whose address the guest has used. The programs write this.
    Heard,
}

#[cfg(not(target_arch = "bpf"))]
macro_rules! map_data {
    ($($layout:ty),*) => {$(
        // SAFETY: each is `bytemuck::Pod`, which promises all that `aya::Pod` asks.
        unsafe impl aya::Pod for $layout where $layout: bytemuck::Pod {}
    )*};
}

#[cfg(not(target_arch = "bpf"))]
map_data!(
    Address, Backend, Binding, Counters, DropKey, EgressKey, EgressRule, FlowKey, Guest, NewLimiter,
    PortRule, Rule, Segments, Tag, Traffic
);
