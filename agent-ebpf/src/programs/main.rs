//! The packet programs. `inbound` filters and does DNAT, and `outbound` does SNAT.
//! Peers in the hairpin CIDRs are left to conntrack, so that kube-proxy sees whole flows.

#![no_std]
#![no_main]

mod checksum;
mod cpu_cache;
mod egress;
mod fast_path;
mod filter;
mod flows;
mod global_functions;
mod inbound;
mod maps;
mod next_hop;
mod outbound;
mod packet;
mod recent;
mod rewrite;
mod skb;
mod words;

use aya_ebpf::{
    bindings::tcx_action_base::{TCX_DROP, TCX_NEXT, TCX_REDIRECT},
    macros::classifier,
    programs::TcContext,
};
use mooring_ebpf::{Backend, Binding, Counters, Reason, Traffic};

use crate::{packet::Packet, skb::Skb};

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

#[derive(Clone, Copy)]
#[repr(i32)]
enum Verdict {
    /// On to the next program, and then wherever the packet was going.
    Next = TCX_NEXT,
    Drop = TCX_DROP,
    Redirect = TCX_REDIRECT,
}

/// What became of a packet that belongs to a binding.
enum Outcome {
    /// Untouched, and to be counted later.
    Passed,
    /// To be counted by nftables, as one packet.
    OutStack,
    InStack,
    InFastPath,
    OutFastPath,
}

/// Counts the packet against its binding and gives the verdict.
#[inline(always)]
fn finish(skb: &Skb, packet: &Packet, binding: &Binding, outcome: Result<Outcome, Reason>) -> Verdict {
    let count = |path: fn(&mut Counters) -> &mut Traffic| {
        maps::count(binding.tag, |counters| *path(counters) += packet.on_the_wire(skb));
    };
    match outcome {
        Ok(Outcome::Passed) => Verdict::Next,
        Ok(Outcome::OutStack) => {
            let Traffic { packets, bytes } = packet.on_the_wire(skb);
            if packets > 1 {
                maps::count_segments(binding.tag, packets - 1, bytes - u64::from(packet.end - packet.at));
            }
            Verdict::Next
        }
        Ok(Outcome::InStack) => {
            count(|counters| &mut counters.in_stack);
            Verdict::Next
        }
        Ok(Outcome::InFastPath) => {
            count(|counters| &mut counters.in_fast_path);
            Verdict::Redirect
        }
        Ok(Outcome::OutFastPath) => {
            count(|counters| &mut counters.out_fast_path);
            Verdict::Redirect
        }
        Err(reason) => {
            maps::count_drop(binding.tag, reason);
            Verdict::Drop
        }
    }
}

/// Drops a packet that belongs to none of a backend's addresses in particular.
#[inline(always)]
fn drop_for(backend: &Backend, reason: Reason) -> Verdict {
    maps::binding(&backend.address).inspect(|binding| maps::count_drop(binding.tag, reason));
    Verdict::Drop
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
