//! The link between a node and a guest that holds routed addresses.

use bytemuck::{Pod, Zeroable};

use crate::Address;

/// The MAC of the guests' router. It is the same on every node, so a guest's neighbour cache survives a migration.
pub const ROUTER_MAC: [u8; 6] = [0x02, 0x6d, 0x6f, 0x6f, 0x72, 0x01];
pub const ROUTER_IPV4: [u8; 4] = [169, 254, 0, 1];
pub const ROUTER_IPV6: Address = Address([0xfe80_0000_u32.to_be(), 0, 0, 1_u32.to_be()]);

/// The most pods of one node that hold routed addresses.
pub const MAX_GUESTS: u32 = 4096;

/// What the programs need to act as one guest's router, with or without the agent.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Guest {
    /// The pod IPs, or [`Address::NONE`].
    pub ipv4: Address,
    pub ipv6: Address,
    /// Those that the advertisement names, so that any later agent can withdraw them. Then [`Address::NONE`].
    pub prefixes: [Address; 4],
    /// Zero for a guest without a routed IPv6 address.
    pub advertisement_len: u32,
    /// A whole frame: the router advertisement that answers any solicitation.
    pub advertisement: [u8; 256],
}
