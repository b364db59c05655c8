//! What the programs tell the agent of a traced address's packets.

use bytemuck::{Pod, Zeroable};

/// How much of a packet a trace keeps, from the IP header on.
pub const SNAP_LEN: usize = 256;
/// The nflog group to which nftables sends such packets.
pub const TRACE_GROUP: u16 = 0x6d00;
pub const TRACE_RING_LEN: u32 = 512 << 10;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Traced {
    /// Of the monotonic clock.
    pub nanoseconds: u64,
    pub len: u32,
    /// A [`crate::Reason`] as a number, or [`Self::FORWARDED`].
    pub verdict: u32,
    /// Past `len`, it holds an earlier packet's bytes.
    pub bytes: [u8; SNAP_LEN],
}

impl Traced {
    pub const FORWARDED: u32 = u32::MAX;
}
