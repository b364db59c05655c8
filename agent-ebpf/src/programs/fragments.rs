//! Inbound fragments, as the stack sends them on: reassembled, cut up again, in order and on one CPU.

use mooring_ebpf::{Reason, Tag};

use crate::{
    maps::{Datagram, Scratch},
    packet::{Fragment, Kind, Packet},
};

/// Has `judge` decide on a whole packet or a first fragment. No other datagram comes between that
/// and the later fragments, so they share its verdict.
#[inline(always)]
pub(crate) fn judge_by_first(
    scratch: &mut Scratch,
    binding: Tag,
    judge: impl FnOnce(&mut Scratch) -> Result<(), Reason>,
) -> Result<(), Reason> {
    let verdict = match scratch.packet.kind {
        Kind::LaterFragment if scratch.datagram == datagram(&scratch.packet, binding) => Ok(()),
        Kind::LaterFragment => return Err(Reason::UnknownFlow),
        _ => judge(scratch),
    };
    match scratch.packet.fragment {
        Fragment::First if verdict.is_ok() => scratch.datagram = datagram(&scratch.packet, binding),
        Fragment::First | Fragment::Last => scratch.datagram.binding = Tag::FOREIGN,
        Fragment::Whole | Fragment::Middle => {}
    }
    verdict
}

#[inline(always)]
fn datagram(packet: &Packet, binding: Tag) -> Datagram {
    Datagram { binding, source: packet.source, id: packet.datagram_id }
}
