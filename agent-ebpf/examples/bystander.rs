//! Stands for another project's program in the lab's tests: counts UDP frames by length.

#![no_std]
#![no_main]

use aya_ebpf::{
    bindings::tcx_action_base::TCX_NEXT,
    macros::{classifier, map},
    maps::Array,
    programs::TcContext,
};

/// Offsets in a frame.
const ETHER_TYPE: usize = 12;
const IPV6_NEXT_HEADER: usize = 20;
const IPV4_PROTOCOL: usize = 23;

const IPV6: u16 = 0x86dd;
const UDP: u8 = 17;

#[map]
static BY_LENGTH: Array<u64> = Array::with_max_entries(2048, 0);

#[classifier]
fn count(context: TcContext) -> i32 {
    // The node's TCP to the API server comes in frames of any length.
    let is_ipv6 = context.load(ETHER_TYPE) == Ok(IPV6.to_be());
    let is_udp = context.load(if is_ipv6 { IPV6_NEXT_HEADER } else { IPV4_PROTOCOL }) == Ok(UDP);
    if is_udp && let Some(count) = BY_LENGTH.get_ptr_mut(context.len()) {
        // SAFETY: the pointer is to a live value. The tests send one frame of a length at a time.
        unsafe { *count += 1 };
    }
    TCX_NEXT
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
