//! Reads the packets that the programs copy for a trace.

use std::time::Duration;

use anyhow::Result;
use aya::maps::{MapData, RingBuf};
use jiff::Timestamp;
use mooring_api::inspect::{Trace, TracedPacket};
use mooring_ebpf::{Reason, SNAP_LEN, TRACE_RING_LEN, Table, Traced};
use nix::time::ClockId;
use strum::VariantArray;

use super::Object;

/// Each record has a header of one word.
const CAPACITY: usize = TRACE_RING_LEN as usize / (size_of::<Traced>() + size_of::<u64>()) - 1;

pub(crate) struct TraceRings(Vec<RingBuf<MapData>>);

impl TraceRings {
    /// Those of the programs that the node has now.
    pub(crate) fn open() -> Result<Self> {
        Object::pinned_with_flows().map(|object| object.open(Table::Trace)).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn drain(&mut self, trace: &mut Trace) -> Result<()> {
        let booted_at = Timestamp::now().checked_sub(Duration::from(ClockId::CLOCK_MONOTONIC.now()?))?;
        for ring in &mut self.0 {
            let records = std::iter::from_fn(|| bytemuck::try_pod_read_unaligned(&ring.next()?).ok());
            let before = trace.packets.len();
            trace.packets.extend(records.take(CAPACITY).map(|it: Traced| TracedPacket {
                time: booted_at + Duration::from_nanos(it.nanoseconds),
                length: it.len,
                dropped: Reason::VARIANTS.get(it.verdict as usize).map(|&reason| <&str>::from(reason).into()),
                bytes: k8s_openapi::ByteString(it.bytes[..SNAP_LEN.min(it.len as usize)].into()),
            }));
            trace.has_gap |= trace.packets.len() - before == CAPACITY;
        }
        Ok(())
    }
}
