//! The loops and the limiter, as global functions. The verifier checks those once each, and any other function
//! again at every call, which takes Linux 6.12 past its limit of a million instructions.
//!
//! A global function returns an integer, and must allow for a null pointer.

use aya_ebpf::helpers;
use mooring_ebpf::{Address, Amounts, Cursor, Direction, Progress, Reason, Refusal, Tag};

use crate::{
    egress,
    maps::{self, FlowTable},
};

const INSERTED: u32 = 0;
const OVER_SHARE: u32 = 1;
const CLASH: u32 = 2;
const RACE: u32 = 3;

#[inline(always)]
pub(crate) fn seek(cursor: &mut Cursor) -> bool {
    // SAFETY: the pointer comes from a reference.
    unsafe { seek_flow(cursor) != 0 }
}

#[inline(always)]
pub(crate) fn insert(cursor: &mut Cursor, progress: Progress) -> Result<(), Reason> {
    // SAFETY: as in `seek`.
    Refusal::retry(|| match unsafe { insert_flow(cursor, progress.0.into()) } {
        INSERTED => Ok(()),
        OVER_SHARE => Err(Refusal::OverShare),
        CLASH => Err(Refusal::Clash),
        _ => Err(Refusal::Race),
    })
}

#[inline(always)]
pub(crate) fn choose_egress(cursor: &mut Cursor, backend: &Address, list: u16, places: u8) -> bool {
    // SAFETY: the pointers come from references.
    unsafe { choose_source(cursor, backend, list.into(), places.into()) != 0 }
}

#[inline(always)]
pub(crate) fn spend(binding: Tag, direction: Direction, used: Amounts) -> Result<(), Reason> {
    let is_inbound = (direction == Direction::In).into();
    match spend_tokens(binding.0, is_inbound, used.bytes, used.packets, used.flows) {
        0 => Err(Reason::RateLimited),
        _ => Ok(()),
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn spend_tokens(binding: u64, is_inbound: u32, bytes: u64, packets: u64, flows: u64) -> u32 {
    let direction = if is_inbound == 0 { Direction::Out } else { Direction::In };
    // SAFETY: the helper takes nothing.
    let now = unsafe { helpers::bpf_ktime_get_ns() };
    let used = Amounts { bytes, packets, flows };
    maps::limiter(Tag(binding)).is_none_or(|limiter| limiter.allows(direction, used, now)).into()
}

#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn choose_source(
    cursor: *mut Cursor,
    backend: *const Address,
    list: u32,
    places: u32,
) -> u32 {
    // SAFETY: the caller lends both.
    let lent = unsafe { cursor.as_mut().zip(backend.as_ref()) };
    lent.is_some_and(|(cursor, backend)| egress::choose(cursor, backend, list as u16, places)).into()
}

#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn seek_flow(cursor: *mut Cursor) -> u32 {
    // SAFETY: the caller lends the cursor.
    unsafe { cursor.as_mut() }.is_some_and(|cursor| cursor.seek(&FlowTable)).into()
}

#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn insert_flow(cursor: *mut Cursor, progress: u32) -> u32 {
    // SAFETY: as in `seek_flow`.
    let Some(cursor) = (unsafe { cursor.as_mut() }) else { return CLASH };
    let progress = Progress(progress as u8);
    match cursor.insert(&FlowTable, progress, progress.expiry(&cursor.key, cursor.now)) {
        Ok(()) => INSERTED,
        Err(Refusal::OverShare) => OVER_SHARE,
        Err(Refusal::Clash) => CLASH,
        Err(Refusal::Race) => RACE,
    }
}
