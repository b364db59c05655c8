//! Finding, adding, changing and removing one flow.

use bytemuck::{Pod, Zeroable};

use super::{Arrays, Header, Slot, WAYS};
use crate::{Flow, FlowKey, Progress, Reason, Seconds};

/// A key, and what the table held for it at the last [`Cursor::seek`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Cursor {
    pub key: FlowKey,
    /// A copy, so it stays this key's whatever becomes of the way.
    pub flow: Flow,
    /// Free if there is no such flow.
    pub header: Header,
    /// What any header of this key starts with.
    wanted: Header,
    buckets: [u32; 2],
    way: u32,
    pub now: Seconds,
    pub slot: Slot,
    padding: [u16; 3],
}

/// Why [`Cursor::insert`] added nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    /// Both buckets are full of flows that this one may not evict.
    OverShare,
    /// Another CPU has just added a different flow under this key.
    Clash,
    /// Another CPU got in the way, and a new attempt may succeed.
    Race,
}

impl Refusal {
    /// A race is lost only to a CPU that writes the same bucket in the same microsecond.
    const ATTEMPTS: usize = 8;

    /// Repeats an insert while it loses races. The loop is apart from it, so that the verifier checks an insert only once.
    #[inline(always)]
    pub fn retry(mut insert: impl FnMut() -> Result<(), Self>) -> Result<(), Reason> {
        for _ in 0..Self::ATTEMPTS {
            match insert() {
                Ok(()) => return Ok(()),
                Err(Self::OverShare) => return Err(Reason::OverShare),
                Err(Self::Clash) => break,
                Err(Self::Race) => {}
            }
        }
        Err(Reason::Exhausted)
    }
}

impl Cursor {
    pub fn new(key: FlowKey, slot: Slot, now: Seconds) -> Self {
        Self { key, slot, now, ..Self::zeroed() }
    }

    /// Whatever one way holds, for a walk through the table. It may have expired.
    pub fn at(arrays: &impl Arrays, way: u32, now: Seconds) -> Option<Self> {
        let header = Header(arrays.header(way)?.get());
        let record = arrays.record(way)?;
        let mut cursor = Self { header, way, ..Self::new(record.key(), header.slot(), now) };
        record.read_flow(&mut cursor.flow);
        let is_whole = header != Header::FREE && header.matches(Header(arrays.header(way)?.get()));
        is_whole.then_some(cursor)
    }

    #[inline(always)]
    pub fn is_found(&self) -> bool {
        self.header != Header::FREE
    }

    /// Looks for the live flow that has this key.
    #[inline(always)]
    pub fn seek(&mut self, arrays: &impl Arrays) -> bool {
        self.header = Header::FREE;
        self.try_seek(arrays).is_some()
    }

    #[inline(always)]
    fn try_seek(&mut self, arrays: &impl Arrays) -> Option<()> {
        self.hash(arrays)?;
        let (wanted, indexes) = (self.wanted, self.buckets);
        // In a large table each of these misses the cache and the TLB. Asked for together, they take the time of one.
        arrays.record(indexes[0] * WAYS)?.key[0].get();
        arrays.bucket(indexes[1])?[0].get();
        for index in indexes {
            for (way, place) in (index * WAYS..).zip(arrays.bucket(index)?) {
                let header = Header(place.get());
                if header.matches(wanted) && header.expires_in(self.now).is_some() {
                    let record = arrays.record(way)?;
                    record.read_flow(&mut self.flow);
                    // If the way was reused meanwhile, the record may be parts of two.
                    if record.has_key(&self.key) && Header(place.get()).matches(wanted) {
                        (self.header, self.way) = (header, way);
                        return Some(());
                    }
                }
            }
        }
        None
    }

    /// The NH hash of UMAC, with its bits then mixed.
    #[inline(always)]
    fn hash(&mut self, arrays: &impl Arrays) -> Option<()> {
        let (globals, words) = (arrays.globals()?, bytemuck::cast_ref::<_, [u32; 8]>(&self.key));
        let word = |index: usize| u64::from(words[index].wrapping_add(globals.secret[index].get()));
        let sum = (0..4).fold(0_u64, |sum, pair| sum.wrapping_add(word(2 * pair) * word(2 * pair + 1)));
        let mix = |bits: u64| (bits ^ bits >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
        let first = mix(mix(sum));
        let count = u64::from(globals.buckets.get());
        self.buckets = [first, mix(first)].map(|hash| (((hash >> 32) * count) >> 32) as u32);
        self.wanted = Header::new(self.slot, first >> 16);
        Some(())
    }

    /// Whether the flow that was found differs from `flow` in no more than its filter stamp.
    pub fn translates_like(&self, arrays: &impl Arrays, flow: &Flow) -> bool {
        arrays.record(self.way).is_some_and(|record| record.translates_like(flow))
    }

    /// Changes the flow that was found. Should two CPUs race, one's change is lost and no more.
    #[inline(always)]
    pub fn update(&mut self, arrays: &impl Arrays, progress: Progress, expires: Seconds) {
        self.swap(arrays, self.header.with(progress, expires));
    }

    /// Notes that the flow has passed another filter. Should its way have just gone to another
    /// workload's flow, that one is only filtered again.
    #[inline(always)]
    pub fn set_filter_stamp(&self, arrays: &impl Arrays, stamp: u32) {
        arrays.record(self.way).inspect(|record| record.set_filter_stamp(stamp));
    }

    /// Removes the flow that was found, unless a packet has changed it since.
    #[inline(always)]
    pub fn remove(&mut self, arrays: &impl Arrays) {
        self.swap(arrays, Header::FREE);
        self.header = Header::FREE;
    }

    /// Adds `self.flow` under a key that the last seek did not find. Call it through [`Refusal::retry`].
    #[inline(always)]
    pub fn insert(
        &mut self,
        arrays: &impl Arrays,
        progress: Progress,
        expires: Seconds,
    ) -> Result<(), Refusal> {
        let Some(way) = self.choose_way(arrays) else {
            arrays.share(self.slot).inspect(|share| share.lost.add(1));
            return Err(Refusal::OverShare);
        };
        self.way = way;
        self.fill(arrays, self.wanted.with(progress, expires)).ok_or(Refusal::Race)?;
        self.find_twin(arrays).map_or(Ok(()), |twin| self.yield_to(arrays, twin))
    }

    /// A free way, or else the fittest to evict. Its header goes to `self.header`.
    #[inline(always)]
    fn choose_way(&mut self, arrays: &impl Arrays) -> Option<u32> {
        // Above any flow's fitness. A seek starts at the first way of the first bucket, so those are
        // taken first, until that bucket has three more flows than the other.
        const FREE: u64 = 1 << 48;
        let (holds, fair_share) = (arrays.share(self.slot)?.held.get(), arrays.globals()?.fair_share.get());
        let mut best = 0;
        for (index, lead) in [(self.buckets[0], 2), (self.buckets[1], 0)] {
            for (way, place) in (index * WAYS..).zip(arrays.bucket(index)?) {
                let header = Header(place.get());
                let fitness = match header.expires_in(self.now) {
                    None => FREE + u64::from(WAYS - way % WAYS) + lead,
                    Some(left) => {
                        let is_own = header.slot() == self.slot;
                        arrays.share(header.slot())?.fitness(header, left, is_own, holds, fair_share.into())
                    }
                };
                if fitness > best {
                    (best, self.way, self.header) = (fitness, way, header);
                }
            }
        }
        (best != 0).then_some(self.way)
    }

    #[inline(always)]
    fn fill(&mut self, arrays: &impl Arrays, header: Header) -> Option<()> {
        let old = self.header;
        self.swap(arrays, header.busy(self.now))?;
        if old.expires_in(self.now).is_some() {
            arrays.share(old.slot())?.lost.add(1);
        }
        arrays.record(self.way)?.write(&self.key, &self.flow);
        self.swap(arrays, header)
    }

    /// The way in which another CPU has added this key since the seek. Each looks after it has
    /// added its own, so at least one of the two sees the other.
    #[inline(always)]
    fn find_twin(&self, arrays: &impl Arrays) -> Option<u32> {
        for index in self.buckets {
            for (way, place) in (index * WAYS..).zip(arrays.bucket(index)?) {
                if way != self.way && self.is_in(arrays, way, Header(place.get())) {
                    return Some(way);
                }
            }
        }
        None
    }

    #[inline(always)]
    fn is_in(&self, arrays: &impl Arrays, way: u32, header: Header) -> bool {
        header.matches(self.wanted)
            && header.expires_in(self.now).is_some()
            && arrays.record(way).is_some_and(|record| record.has_key(&self.key))
    }

    /// Removes the entry that was just added, and moves to its twin. The other CPU may be doing the
    /// same. Each looks again after its removal, so at least one of the two sees that nothing is left.
    #[inline(always)]
    fn yield_to(&mut self, arrays: &impl Arrays, twin: u32) -> Result<(), Refusal> {
        let header_of = |way| arrays.header(way).map_or(Header::FREE, |place| Header(place.get()));
        // A packet may find the entry meanwhile, and change its header.
        for _ in 0..Refusal::ATTEMPTS {
            self.header = header_of(self.way);
            if !self.header.matches(self.wanted) || self.swap(arrays, Header::FREE).is_some() {
                break;
            }
        }
        self.header = Header::FREE;
        // Read before the header, which shows if the way was reused meanwhile.
        let is_alike = arrays.record(twin).is_some_and(|record| record.translates_like(&self.flow));
        let header = header_of(twin);
        if !self.is_in(arrays, twin, header) {
            return Err(Refusal::Race);
        }
        if !is_alike {
            return Err(Refusal::Clash);
        }
        (self.header, self.way) = (header, twin);
        Ok(())
    }

    /// The only write to a header. Only the CPU whose swap succeeds counts it, so the shares stay exact.
    #[inline(always)]
    fn swap(&mut self, arrays: &impl Arrays, new: Header) -> Option<()> {
        let old = self.header;
        arrays.header(self.way)?.compare_and_swap(old.0, new.0).then_some(())?;
        self.header = new;
        let changes_hands = old == Header::FREE || new == Header::FREE || old.slot() != new.slot();
        for (header, change) in [(new, 1), (old, -1)] {
            let share = arrays.share(header.slot())?;
            if changes_hands && header != Header::FREE {
                share.held.add(change);
            }
            let is_established = header.progress().is_established();
            if is_established
                && (changes_hands || old.progress().is_established() != new.progress().is_established())
            {
                share.established.add(change);
            }
        }
        Some(())
    }
}
