//! Copies a traced address's packets to the agent, each with its verdict.

use aya_ebpf::{bindings::BPF_RB_NO_WAKEUP, helpers, macros::map, maps::RingBuf};
use mooring_ebpf::{Binding, Extras, Reason, SNAP_LEN, TRACE_RING_LEN, Traced, headers::ETHERNET_LEN};

use crate::skb::Skb;

#[map]
static TRACE: RingBuf = RingBuf::pinned(TRACE_RING_LEN, 0);

#[inline(always)]
pub(crate) fn record(skb: &Skb, binding: &Binding, dropped: Option<Reason>) {
    if binding.extras.has(Extras::TRACED) {
        copy(skb, dropped.map_or(Traced::FORWARDED, |reason| reason as u32));
    }
}

#[inline(never)]
fn copy(skb: &Skb, verdict: u32) {
    let len = skb.ip_len();
    // The mask changes nothing, and shows the verifier that the length is from 1 to `SNAP_LEN`.
    let kept = (core::hint::black_box((len as usize).min(SNAP_LEN) - 1) & (SNAP_LEN - 1)) + 1;
    // The agent notices a full ring, and says that packets are missing.
    let Some(mut entry) = TRACE.reserve::<Traced>(0) else { return };
    let traced = entry.as_mut_ptr();
    // SAFETY: the entry has room for a `Traced`, and `kept` is within its bytes and within the packet.
    unsafe {
        ((*traced).nanoseconds, (*traced).len, (*traced).verdict) =
            (helpers::bpf_ktime_get_ns(), len, verdict);
        let bytes = (&raw mut (*traced).bytes).cast();
        helpers::bpf_skb_load_bytes(skb.as_ptr().cast(), ETHERNET_LEN, bytes, kept as u32);
    }
    entry.submit(BPF_RB_NO_WAKEUP.into());
}
