//! Per-CPU caches of costly kernel lookups: the FIB, the maps and the clock.
//!
//! An entry lasts eight clock ticks at most, which is 8 to 80 ms, so nothing has to invalidate it.
//! The verifier inlines all of this, and a hit makes no call.

use aya_ebpf::{helpers, macros::map, maps::PerCpuArray};
use bytemuck::Pod;
use mooring_ebpf::Seconds;

const EPOCH_TICKS: u64 = 8;
const SLOT_BITS: u32 = 10;
pub(crate) const SLOTS: u32 = 1 << SLOT_BITS;

#[repr(C)]
pub(crate) struct Cached<const WORDS: usize, Value> {
    epoch: u64,
    key: [u64; WORDS],
    value: Value,
}

/// Returns the cached value if it `is_usable`, and else has `look_up` write it, if it can.
/// The next call on the same cache may overwrite the value, so finish with it first.
#[inline(always)]
#[expect(clippy::mut_from_ref, reason = "a map is a handle to the kernel's memory")]
pub(crate) fn get_or_insert<const WORDS: usize, Value: Pod>(
    cache: &'static PerCpuArray<Cached<WORDS, Value>>,
    key: &[u64; WORDS],
    is_usable: impl FnOnce(&Value) -> bool,
    look_up: impl FnOnce(&mut Value) -> bool,
) -> Option<&'static mut Value> {
    let epoch = tick() / EPOCH_TICKS;
    // Peers can force a collision, which costs only a lookup.
    let multiplier = |word: usize| 0x9e37_79b9_7f4a_7c15_u64.wrapping_pow(word as u32 + 1);
    let sum = (0..WORDS).fold(0_u64, |sum, word| sum.wrapping_add(key[word].wrapping_mul(multiplier(word))));
    let hash = (sum ^ sum >> 32).wrapping_mul(multiplier(0));
    // SAFETY: the slot is this CPU's own, one program runs here at a time, and any bytes are a `Cached`.
    let slot = unsafe { &mut *cache.get_ptr_mut((hash >> (64 - SLOT_BITS)) as u32)? };
    let difference = (0..WORDS).fold(slot.epoch ^ epoch, |bits, word| bits | (slot.key[word] ^ key[word]));
    if difference != 0 || !is_usable(&slot.value) {
        look_up(&mut slot.value).then_some(())?;
        (slot.epoch, slot.key) = (epoch, *key);
    }
    Some(&mut slot.value)
}

/// A tick, and the time at it.
#[map]
static CLOCK: PerCpuArray<[u64; 2]> = PerCpuArray::with_max_entries(1, 0);

/// The coarse clock moves only at a tick, so it is read once in each.
#[inline(always)]
pub(crate) fn now() -> Seconds {
    // SAFETY: as for a slot.
    let Some([read_at, seconds]) = CLOCK.get_ptr_mut(0).map(|clock| unsafe { &mut *clock }) else {
        return Seconds(0);
    };
    let tick = tick();
    if *read_at != tick {
        // SAFETY: the helper takes nothing.
        let nanoseconds = unsafe { helpers::bpf_ktime_get_coarse_ns() };
        *read_at = tick;
        *seconds = nanoseconds / 1_000_000_000;
    }
    Seconds(*seconds as u32)
}

#[inline(always)]
fn tick() -> u64 {
    // SAFETY: the helper takes nothing.
    unsafe { helpers::generated::bpf_jiffies64() }
}
