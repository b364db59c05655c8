use core::ops::AddAssign;

use bytemuck::{Pod, Zeroable};

use crate::Tag;

/// Why a packet was dropped. Add a reason at the end: its place is its index in the pinned counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
#[repr(u8)]
pub enum Reason {
    /// The port list does not allow this port or protocol.
    PortClosed,
    /// The client is outside the source ranges.
    SourceDenied,
    /// The address is suspended, or is being detached.
    Suspended,
    /// A reply, an ICMP error or a later fragment that belongs to nothing known.
    UnknownFlow,
    /// A header is cut short.
    Truncated,
    /// A header contradicts itself, or has no business being forwarded.
    Malformed,
    /// The source is one of this node's public addresses.
    Spoofed,
    /// Two flows could not be told apart, or the kernel had no memory.
    Exhausted,
    /// The backend's pod is gone, and its IP may be another's by now.
    PodGone,
    /// The workload has used up its share of the node's flows or fragments.
    OverShare,
    /// A routed address called a pod, a Service, a node or another network of the node.
    DestinationDenied,
    /// An admin has blocked this port of the outside.
    PortBlocked,
    /// The address is over one of its limits.
    RateLimited,
}

/// Names the count of one binding's drops for one [`Reason`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct DropKey {
    binding: Tag,
    reason: u64,
}

impl DropKey {
    #[inline(always)]
    pub fn new(binding: Tag, reason: Reason) -> Self {
        Self { binding, reason: reason as u64 }
    }
}

/// As the workload sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    In,
    Out,
}

/// One binding's counts on one CPU. Outbound packets that take the stack are counted by nftables.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Counters {
    pub in_fast_path: Traffic,
    pub in_stack: Traffic,
    pub out_fast_path: Traffic,
    /// Indexed by [`Reason`]. Later reasons are counted under a [`DropKey`].
    pub drops: [u64; Counters::REASONS],
}

impl Counters {
    pub const REASONS: usize = 12;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Traffic {
    pub packets: u64,
    pub bytes: u64,
}

impl Traffic {
    /// What the segments after the first add to an offloaded burst of `len` bytes. Without a `segment_size`, nothing.
    #[inline(always)]
    pub fn of_later_headers(len: u32, headers_len: u32, segment_size: u32) -> Self {
        // `gso_segs` is not yet set in a burst from a guest.
        let segments = len.saturating_sub(headers_len + 1).checked_div(segment_size).unwrap_or(0);
        Self { packets: segments.into(), bytes: (segments * headers_len).into() }
    }
}

impl AddAssign for Traffic {
    #[inline(always)]
    fn add_assign(&mut self, more: Self) {
        self.packets += more.packets;
        self.bytes += more.bytes;
    }
}

/// What nftables has missed of one address's bursts. They come seldom enough for all CPUs to share it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Segments {
    /// The mark of the holder's tag, as nftables has it.
    pub holder: u32,
    /// Not zero if the fast path counts the address's traffic with outside peers.
    pub has_fast_path: u32,
    pub inbound: ByScope,
    pub outbound: ByScope,
}

/// Traffic with peers outside the hairpin CIDRs, and with those in them.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ByScope {
    pub external: Traffic,
    pub internal: Traffic,
}
