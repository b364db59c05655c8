//! The least that any such program can do, for the benchmarks to compare with: rewrites one address of a
//! UDP packet and redirects it. It has no filter, no flow state, no route lookup and no counters.

#![no_std]
#![no_main]

use aya_ebpf::{
    bindings::{
        BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR,
        tcx_action_base::{TCX_NEXT, TCX_REDIRECT},
    },
    helpers,
    macros::{classifier, map},
    maps::Array,
    programs::TcContext,
};

const ETHERNET_LEN: usize = 14;
const UDP: u8 = 17;
const UDP_CHECKSUM: usize = 6;

/// The benchmark writes this as twelve words.
#[repr(C)]
struct Rewrite {
    /// An IPv4 address fills the first word.
    old: [u32; 4],
    new: [u32; 4],
    macs: [u16; 6],
    interface: u32,
}

/// IPv4 in, IPv4 out, IPv6 in and IPv6 out.
#[map]
static REWRITES: Array<Rewrite> = Array::with_max_entries(4, 0);

#[classifier]
fn inbound(context: TcContext) -> i32 {
    run(&context, 0).unwrap_or(TCX_NEXT)
}

#[classifier]
fn outbound(context: TcContext) -> i32 {
    run(&context, 1).unwrap_or(TCX_NEXT)
}

#[inline(always)]
fn run(context: &TcContext, is_out: u32) -> Option<i32> {
    match u16::from_be(context.skb.protocol() as u16) {
        0x0800 => forward::<1, 20>(context, REWRITES.get(is_out)?, 9, 16 - 4 * is_out as usize),
        0x86dd => forward::<4, 40>(context, REWRITES.get(2 + is_out)?, 6, 24 - 16 * is_out as usize),
        _ => None,
    }
}

/// The offsets count from the start of the IP header, which is `LEN` bytes long and has addresses of `WORDS` words.
#[inline(always)]
fn forward<const WORDS: usize, const LEN: usize>(
    context: &TcContext,
    rewrite: &Rewrite,
    protocol_at: usize,
    address_at: usize,
) -> Option<i32> {
    const IPV4_CHECKSUM: usize = 10;
    let fold = |sum: u64| (0..3).fold(sum, |sum, _| (sum & 0xffff) + (sum >> 16));
    let ip = context.data() + ETHERNET_LEN;
    (ip + LEN <= context.data_end()).then_some(())?;
    // SAFETY: the Ethernet and IP headers are in the packet, and nothing moves them before the last use.
    let (macs, protocol, address, checksum) = unsafe {
        (
            &mut *(context.data() as *mut [u16; 6]),
            *((ip + protocol_at) as *const u8),
            &mut *((ip + address_at) as *mut [u32; WORDS]),
            (WORDS == 1).then(|| &mut *((ip + IPV4_CHECKSUM) as *mut u16)),
        )
    };
    (protocol == UDP && (0..WORDS).all(|word| address[word] == rewrite.old[word])).then_some(())?;
    let change =
        fold((0..WORDS).map(|word| u64::from(!rewrite.old[word]) + u64::from(rewrite.new[word])).sum());
    (0..WORDS).for_each(|word| address[word] = rewrite.new[word]);
    if let Some(checksum) = checksum {
        *checksum = !fold(u64::from(!*checksum) + change) as u16;
    }
    *macs = rewrite.macs;
    let flags = BPF_F_PSEUDO_HDR | BPF_F_MARK_MANGLED_0;
    context.l4_csum_replace(ETHERNET_LEN + LEN + UDP_CHECKSUM, 0, change, flags.into()).ok()?;
    // SAFETY: the helper takes no pointer.
    unsafe { helpers::bpf_redirect(rewrite.interface, 0) };
    Some(TCX_REDIRECT)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
