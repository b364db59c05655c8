//! The packet programs. `inbound` filters and does DNAT, and `outbound` does SNAT.
//! Peers in the hairpin CIDRs are left to conntrack, so that kube-proxy sees whole flows.
//! `routed` filters and forwards the addresses that guests hold themselves.

#![no_std]
#![no_main]

mod checksum;
mod cpu_cache;
mod egress;
mod fast_path;
mod filter;
mod flows;
mod fragments;
mod global_functions;
mod guest_link;
mod inbound;
mod maps;
mod next_hop;
mod outbound;
mod packet;
mod recent;
mod restrictions;
mod rewrite;
mod routed;
mod skb;
mod trace;
mod verdict;
mod words;

use aya_ebpf::{macros::classifier, programs::TcContext};

use crate::{skb::Skb, verdict::Verdict};

#[classifier]
fn uplink_ingress(context: TcContext) -> i32 {
    inbound::from_uplink(&Skb::new(context)).unwrap_or(Verdict::Next) as i32
}

#[classifier]
fn backend_egress(context: TcContext) -> i32 {
    inbound::from_stack(&Skb::new(context)).unwrap_or(Verdict::Next) as i32
}

#[classifier]
fn backend_ingress(context: TcContext) -> i32 {
    outbound::from_backend(&Skb::new(context)).unwrap_or(Verdict::Next) as i32
}

#[classifier]
fn routed_uplink(context: TcContext) -> i32 {
    routed::from_uplink(&Skb::new(context)).unwrap_or(Verdict::Next) as i32
}

#[classifier]
fn routed_stack(context: TcContext) -> i32 {
    routed::from_stack(&Skb::new(context)).unwrap_or(Verdict::Drop) as i32
}

#[classifier]
fn routed_guest(context: TcContext) -> i32 {
    routed::from_guest(&Skb::new(context)).unwrap_or(Verdict::Next) as i32
}

/// `bpf_fib_lookup` is open only to programs that declare a GPL-compatible licence.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// Unreachable: the verifier refuses a program that could get here.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
