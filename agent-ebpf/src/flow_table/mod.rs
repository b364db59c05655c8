//! The flow table: a hash table in plain arrays, which the programs and the agent work on with this same code.
//!
//! A key may lie in either of two buckets. Each of a bucket's eight ways has a [`Header`], and a [`Record`]
//! in a second array. A writer takes a way by swapping in a busy header, fills the record, and then swaps
//! in the real header. So nobody waits for a lock, and a reader checks that the header stayed the same.

mod cursor;
mod header;
mod share;

use core::mem::offset_of;

use bytemuck::{cast_mut, cast_ref};
pub use cursor::{Cursor, Refusal};
pub use header::Header;
pub use share::{Share, Slot};

use crate::{Flow, FlowKey, Hints, Shared};

pub const WAYS: u32 = 8;

/// One cache line.
pub type Bucket = [Shared<u64>; WAYS as usize];

/// One cache line. It is reached word by word, since a copy of the whole would go by the programs' small stack.
#[repr(C)]
pub struct Record {
    key: [Shared<u64>; 4],
    flow: [Shared<u32>; 8],
}

impl Record {
    const FILTER_STAMP: usize = {
        assert!(
            offset_of!(Flow, filter_stamp) + size_of::<u32>() == size_of::<Flow>(),
            "it is the last word"
        );
        offset_of!(Flow, filter_stamp) / size_of::<u32>()
    };

    #[inline(always)]
    fn has_key(&self, key: &FlowKey) -> bool {
        let words: &[u64; 4] = cast_ref(key);
        (0..4).fold(0, |differences, index| differences | (self.key[index].get() ^ words[index])) == 0
    }

    fn key(&self) -> FlowKey {
        bytemuck::cast(self.key.each_ref().map(Shared::get))
    }

    #[inline(always)]
    fn read_flow(&self, flow: &mut Flow) {
        let words: &mut [u32; 8] = cast_mut(flow);
        (0..8).for_each(|index| words[index] = self.flow[index].get());
    }

    /// Whether the flows differ in no more than their filter stamps.
    #[inline(always)]
    fn translates_like(&self, flow: &Flow) -> bool {
        let words: &[u32; 8] = cast_ref(flow);
        (0..Self::FILTER_STAMP).all(|index| self.flow[index].get() == words[index])
    }

    #[inline(always)]
    fn write(&self, key: &FlowKey, flow: &Flow) {
        (0..4).for_each(|index| self.key[index].set(cast_ref::<_, [u64; 4]>(key)[index]));
        (0..8).for_each(|index| self.flow[index].set(cast_ref::<_, [u32; 8]>(flow)[index]));
    }

    #[inline(always)]
    fn set_filter_stamp(&self, stamp: u32) {
        self.flow[Self::FILTER_STAMP].set(stamp);
    }
}

/// What the agent tells the programs, besides the bindings.
#[repr(C)]
pub struct Globals {
    /// The key of the hash, so that nobody can aim flows at a bucket.
    pub secret: [Shared<u32>; 8],
    /// Zero until the agent has set the table up.
    pub buckets: Shared<u32>,
    /// How many flows a workload keeps, whatever the others do.
    pub fair_share: Shared<u32>,
    /// Goes up after each change to the bindings or the backends, which ends the CPUs' copies of them.
    pub generation: Shared<u32>,
    pub hints: Hints,
}

/// The table's arrays, as the programs or the agent reach them.
pub trait Arrays {
    fn globals(&self) -> Option<&Globals>;
    fn bucket(&self, index: u32) -> Option<&Bucket>;
    fn record(&self, way: u32) -> Option<&Record>;
    fn share(&self, slot: Slot) -> Option<&Share>;

    /// Ways are numbered through the whole table.
    #[inline(always)]
    fn header(&self, way: u32) -> Option<&Shared<u64>> {
        self.bucket(way / WAYS)?.get((way % WAYS) as usize)
    }
}

/// The shares add up to `max_flows`, which is half of the ways. So two buckets are hardly ever full of flows
/// that may not be evicted.
pub fn buckets_for(max_flows: u32) -> u32 {
    (2 * max_flows).div_ceil(WAYS)
}
