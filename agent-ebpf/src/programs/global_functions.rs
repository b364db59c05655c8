//! The flow table's loops, as global functions. The verifier checks those once each, and any other function
//! again at every call, which takes Linux 6.12 past its limit of a million instructions.
//!
//! A global function returns an integer, and must allow for a null pointer.

use mooring_ebpf::{Cursor, Progress, Reason};

use crate::maps::FlowTable;

const INSERTED: u32 = 0;
const OVER_SHARE: u32 = 1;
const EXHAUSTED: u32 = 2;

#[inline(always)]
pub(crate) fn seek(cursor: &mut Cursor) -> bool {
    // SAFETY: the pointer comes from a reference.
    unsafe { seek_flow(cursor) != 0 }
}

#[inline(always)]
pub(crate) fn insert(cursor: &mut Cursor, progress: Progress) -> Result<(), Reason> {
    // SAFETY: as in `seek`.
    match unsafe { insert_flow(cursor, progress.0.into()) } {
        INSERTED => Ok(()),
        OVER_SHARE => Err(Reason::OverShare),
        _ => Err(Reason::Exhausted),
    }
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
    let Some(cursor) = (unsafe { cursor.as_mut() }) else { return EXHAUSTED };
    let progress = Progress(progress as u8);
    match cursor.insert(&FlowTable, progress, progress.expiry(&cursor.key, cursor.now)) {
        Ok(()) => INSERTED,
        Err(Reason::OverShare) => OVER_SHARE,
        Err(_) => EXHAUSTED,
    }
}
