//! Memory that every CPU's programs and the agent use at once.

use core::cell::UnsafeCell;

use bytemuck::Pod;

/// A value that others may change at any moment. One that is larger than a word may be read half
/// changed, so its reader needs some other proof that it was not.
#[repr(transparent)]
pub struct Shared<T>(UnsafeCell<T>);

// SAFETY: no reference to the value is handed out, and any bytes are a valid one.
unsafe impl<T: Pod> Sync for Shared<T> {}

impl<T: Pod> Shared<T> {
    #[inline(always)]
    pub fn get(&self) -> T {
        // SAFETY: the pointer is valid, and any bytes are a `T`.
        unsafe { self.0.get().read_volatile() }
    }

    #[inline(always)]
    pub fn set(&self, value: T) {
        // SAFETY: the pointer is valid, and nobody holds a reference to the value.
        unsafe { self.0.get().write_volatile(value) }
    }
}

/// The BPF target has these instructions, but `AtomicU64` does not offer them there.
#[cfg(target_arch = "bpf")]
impl Shared<u64> {
    #[inline(always)]
    pub(crate) fn compare_and_swap(&self, old: u64, new: u64) -> bool {
        use core::intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg};
        // SAFETY: the pointer is valid and aligned.
        unsafe { atomic_cxchg::<u64, { SeqCst }, { SeqCst }>(self.0.get(), old, new).1 }
    }

    #[inline(always)]
    pub fn add(&self, change: i64) {
        use core::intrinsics::{AtomicOrdering::Relaxed, atomic_xadd};
        // SAFETY: the pointer is valid and aligned.
        unsafe { atomic_xadd::<u64, u64, { Relaxed }>(self.0.get(), change.cast_unsigned()) };
    }
}

#[cfg(not(target_arch = "bpf"))]
impl Shared<u64> {
    fn atomic(&self) -> &core::sync::atomic::AtomicU64 {
        // SAFETY: the pointer is valid and aligned for as long as `self` is borrowed.
        unsafe { core::sync::atomic::AtomicU64::from_ptr(self.0.get()) }
    }

    pub(crate) fn compare_and_swap(&self, old: u64, new: u64) -> bool {
        use core::sync::atomic::Ordering::SeqCst;
        self.atomic().compare_exchange(old, new, SeqCst, SeqCst).is_ok()
    }

    pub fn add(&self, change: i64) {
        self.atomic().fetch_add(change.cast_unsigned(), core::sync::atomic::Ordering::Relaxed);
    }
}
