//! An admin's blocked ports and rate limits. An address without them pays for the test of one bit.

use mooring_ebpf::{Amounts, Binding, Direction, Extras, FlowKey, Reason, Style, Subject, Tag, Traffic};

use crate::{global_functions::spend, maps, packet::Packet, skb::Skb};

/// Whether this flow may be opened. Call it after the filter, so that refused clients use up no limit.
#[inline(always)]
pub(crate) fn check_new_flow(key: &FlowKey, binding: &Binding, direction: Direction) -> Result<(), Reason> {
    if direction == Direction::Out
        && binding.extras.has(Extras::BLOCKED_PORTS)
        && is_blocked(key, binding.tag)
    {
        return Err(Reason::PortBlocked);
    }
    match binding.extras.has(Extras::LIMITS) {
        true => spend(binding.tag, direction, Amounts { bytes: 0, packets: 0, flows: 1 }),
        false => Ok(()),
    }
}

#[inline(never)]
fn is_blocked(key: &FlowKey, binding: Tag) -> bool {
    key.style == Style::PORTS
        && maps::filter_contains(binding, Subject::Port { protocol: key.protocol, port: key.peer_port })
}

/// Whether a packet that is otherwise allowed is within the limits.
#[inline(always)]
pub(crate) fn police(
    skb: &Skb,
    packet: &Packet,
    binding: &Binding,
    direction: Direction,
) -> Result<(), Reason> {
    if !binding.extras.has(Extras::LIMITS) {
        return Ok(());
    }
    let Traffic { packets, bytes } = packet.on_the_wire(skb);
    spend(binding.tag, direction, Amounts { bytes, packets, flows: 0 })
}
