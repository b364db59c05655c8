//! What becomes of a packet, and how it is counted.

use aya_ebpf::bindings::tcx_action_base::{TCX_DROP, TCX_NEXT, TCX_REDIRECT};
use mooring_ebpf::{Backend, Binding, Counters, Reason, Traffic};

use crate::{maps, packet::Packet, skb::Skb, trace};

#[derive(Clone, Copy)]
#[repr(i32)]
pub(crate) enum Verdict {
    /// On to the next program, and then wherever the packet was going.
    Next = TCX_NEXT,
    Drop = TCX_DROP,
    Redirect = TCX_REDIRECT,
}

/// What became of a packet that belongs to a binding.
pub(crate) enum Outcome {
    /// Untouched, and to be counted later.
    Passed,
    /// To be counted by nftables, as one packet.
    OutStack,
    InStack,
    InFastPath,
    OutFastPath,
    /// Redirected, and counted already.
    Counted,
}

/// Counts the packet against its binding and gives the verdict.
#[inline(always)]
pub(crate) fn finish(
    skb: &Skb,
    packet: &Packet,
    binding: &Binding,
    outcome: Result<Outcome, Reason>,
) -> Verdict {
    let count = |path: fn(&mut Counters) -> &mut Traffic| {
        maps::count(binding.tag, |counters| *path(counters) += packet.on_the_wire(skb));
    };
    if !matches!(outcome, Ok(Outcome::Passed | Outcome::OutStack)) {
        trace::record(skb, binding, outcome.as_ref().err().copied());
    }
    match outcome {
        Ok(Outcome::Passed) => Verdict::Next,
        Ok(Outcome::Counted) => Verdict::Redirect,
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
            maps::count_drop(binding.tag, reason, packet.segments(skb));
            Verdict::Drop
        }
    }
}

/// Drops a packet that belongs to none of a backend's addresses in particular.
#[inline(always)]
pub(crate) fn drop_for(skb: &Skb, packet: &Packet, backend: &Backend, reason: Reason) -> Verdict {
    if let Some(binding) = maps::binding(&backend.address) {
        trace::record(skb, binding, Some(reason));
        maps::count_drop(binding.tag, reason, packet.segments(skb));
    }
    Verdict::Drop
}
