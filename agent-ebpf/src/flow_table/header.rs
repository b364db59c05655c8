//! All of a flow that changes, and all that eviction goes by, in one word.

use bytemuck::{Pod, Zeroable};

use super::Slot;
use crate::{Progress, Seconds};

const TIME_BITS: u32 = 26;
const TIME_MASK: u64 = (1 << TIME_BITS) - 1;
const BUSY: u64 = 1 << 32;
const FINGERPRINT_SHIFT: u32 = 33;
const SLOT_SHIFT: u32 = 48;

/// From the top: the workload's slot, a fingerprint of the key, the busy bit, the progress and the expiry.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Header(pub u64);

impl Header {
    pub const FREE: Self = Self(0);
    /// No flow is given this many seconds. The expiry wraps, so more than that means that it has passed.
    pub(super) const LONGEST: u64 = 1 << 20;

    #[inline(always)]
    pub(super) fn new(slot: Slot, hash: u64) -> Self {
        // Never zero, so that it differs from a free way's.
        let fingerprint = (hash & 0x7fff) | 1;
        Self(u64::from(slot.0) << SLOT_SHIFT | fingerprint << FINGERPRINT_SHIFT)
    }

    #[inline(always)]
    pub fn with(self, progress: Progress, expires: Seconds) -> Self {
        Self(self.0 >> 32 << 32 | u64::from(progress.0) << TIME_BITS | u64::from(expires.0) & TIME_MASK)
    }

    /// It expires too, in case its writer is an agent that gets killed.
    #[inline(always)]
    pub(super) fn busy(self, now: Seconds) -> Self {
        Self(self.with(Progress(0), Seconds(now.0 + 60)).0 | BUSY)
    }

    #[inline(always)]
    pub fn is_busy(self) -> bool {
        self.0 & BUSY != 0
    }

    /// Whether the slot, the fingerprint and the busy bit agree.
    #[inline(always)]
    pub(super) fn matches(self, other: Self) -> bool {
        (self.0 ^ other.0) >> 32 == 0
    }

    #[inline(always)]
    pub fn slot(self) -> Slot {
        Slot((self.0 >> SLOT_SHIFT) as u16)
    }

    #[inline(always)]
    pub fn progress(self) -> Progress {
        Progress((self.0 as u32 >> TIME_BITS) as u8)
    }

    /// The seconds that it has left. `None` if it is free or has expired.
    #[inline(always)]
    pub fn expires_in(self, now: Seconds) -> Option<u32> {
        let after_this = self.0.wrapping_sub(u64::from(now.0) + 1) & TIME_MASK;
        (self != Self::FREE && after_this < Self::LONGEST).then_some(after_this as u32 + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_expiry_holds_across_the_clocks_wrap() {
        for now in [0, 5, (1 << TIME_BITS) - 3, 3 << TIME_BITS] {
            let header = Header::new(Slot(9), 0).with(Progress(0x3f), Seconds(now + 300));
            let left = [0, 299, 300, 10_000_000].map(|later| header.expires_in(Seconds(now + later)));
            assert_eq!(left, [Some(300), Some(1), None, None]);
            assert_eq!((header.slot(), header.progress()), (Slot(9), Progress(0x3f)));
            assert_eq!(Header::FREE.expires_in(Seconds(now)), None);
        }
    }
}
