//! Each workload's use of what all share, and whose flows a new one may evict.

use bytemuck::{Pod, Zeroable};

use super::Header;
use crate::{Seconds, Shared, Tag};

/// The index of a workload's [`Share`]. The agent gives it to another only once all its flows are gone.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Slot(pub u16);

impl Slot {
    pub const COUNT: u32 = 1 << u16::BITS;
}

/// One cache line, so that a flood at one workload does not slow the CPUs that serve another.
#[repr(C)]
pub struct Share {
    pub workload: Shared<Tag>,
    /// The ways that it holds, expired ones included.
    pub held: Shared<u64>,
    /// Those of them whose flow is established.
    pub established: Shared<u64>,
    /// How many of its live flows were evicted, or found no way.
    pub lost: Shared<u64>,
    /// A second, and how many fragments it has had in that second.
    pub fragments: Shared<[u32; 2]>,
    /// Zero once it has left the node. Any other workload may then evict its flows.
    pub is_served: Shared<u32>,
    /// Nonzero once a flow of it was remapped. Until then, nobody looks for its aliases.
    pub has_aliases: Shared<u32>,
    unused: [u64; 2],
}

impl Share {
    /// Counts a fragment, and says whether it is within the limit. CPUs that race may let a few more by.
    #[inline(always)]
    pub fn admits_fragment(&self, now: Seconds) -> bool {
        let [second, count] = self.fragments.get();
        let count = if second == now.0 { count } else { 0 };
        self.fragments.set([now.0, count + 1]);
        count < crate::FRAGMENTS_PER_SECOND
    }

    /// How fit one of this workload's flows is to be evicted by a new one of a workload that holds
    /// `newcomer_holds` ways. Zero means not at all. The most is below 2^48.
    ///
    /// Only the newcomer's own flows may go, or those of a workload that is over its share and holds more.
    /// No flood of openings ends an established flow: those go only once they alone exceed the share.
    #[inline(always)]
    pub(super) fn fitness(
        &self,
        flow: Header,
        expires_in: u32,
        is_own: bool,
        newcomer_holds: u64,
        fair_share: u64,
    ) -> u64 {
        let (held, is_established) = (self.held.get(), flow.progress().is_established());
        let is_protected = (!is_own && (held <= fair_share || held <= newcomer_holds))
            || (is_established && self.established.get() <= fair_share);
        if flow.is_busy() || (is_protected && self.is_served.get() != 0) {
            return 0;
        }
        // The largest holder first, and of its flows the unestablished one that would expire soonest.
        (held & 0x3ff_ffff) << 22
            | u64::from(!is_established) << 21
            | (Header::LONGEST + 1 - u64::from(expires_in))
    }
}
