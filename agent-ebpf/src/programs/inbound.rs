//! Packets on their way to a workload: the filter, then DNAT from the public address to the backend.

use mooring_ebpf::{Binding, Direction, FlowKey, Port, Progress, Reason, Slot, Tag, mark, protocol};

use crate::{
    fast_path, filter, flows, fragments,
    maps::{self, Scratch},
    packet::{self, Kind, Packet, Side},
    recent::{self, RecentBinding},
    restrictions, rewrite,
    skb::Skb,
    verdict::{Outcome, Verdict, drop_for, finish},
};

/// Sends what it can to the backend on the fast path. The rest goes through the stack untouched,
/// and is filtered by [`from_stack`]. `None` if the packet is none of ours.
#[inline(always)]
pub(crate) fn from_uplink(skb: &Skb) -> Option<Verdict> {
    if !packet::may_be_ours(skb, Side::Destination, maps::hints()?) || !skb.is_for_host() {
        return None;
    }
    maps::with_scratch(|scratch| {
        scratch.packet.read_addresses(skb)?;
        let recent = recent::binding(&scratch.packet.destination, skb.interface())?;
        let outcome = dnat_on_fast_path(skb, scratch, recent);
        Some(finish(skb, &scratch.packet, &recent.binding, outcome))
    })?
}

#[derive(PartialEq)]
pub(crate) enum Path {
    Fast,
    Stack,
}

/// Reads the rest of a packet from an uplink, and chooses its way to a translated or a routed address's workload.
#[inline(always)]
pub(crate) fn choose_path(
    skb: &Skb,
    scratch: &mut Scratch,
    recent: &mut RecentBinding,
) -> Result<Path, Reason> {
    let Scratch { packet, inner, .. } = scratch;
    packet.read_rest(skb, inner)?;
    flows::ration_fragments(packet, recent.binding.slot)?;
    if packet.kind == Kind::LinkControl || maps::is_hairpin(packet.sender(inner)) {
        return Ok(Path::Stack);
    }
    Ok(if fast_path::leads_to_backend(skb, scratch.reload(), recent) { Path::Fast } else { Path::Stack })
}

#[inline(always)]
fn dnat_on_fast_path(
    skb: &Skb,
    scratch: &mut Scratch,
    recent: &mut RecentBinding,
) -> Result<Outcome, Reason> {
    if choose_path(skb, scratch, recent)? == Path::Stack {
        return Ok(Outcome::Passed);
    }
    let RecentBinding { binding, hop } = recent;
    filter_and_track(skb, scratch.reload(), binding)?;
    restrictions::police(skb, &scratch.reload().packet, binding, Direction::In)?;
    rewrite::forward(skb, &scratch.reload().packet, Side::Destination, &binding.backend)?;
    skb.set_mark(mark::TRANSLATED);
    hop.redirect(skb);
    Ok(Outcome::InFastPath)
}

/// Sees everything that leaves for the backends. `None` if the packet is none of ours.
#[inline(always)]
pub(crate) fn from_stack(skb: &Skb) -> Option<Verdict> {
    let mark = skb.mark();
    if mark == mark::TRANSLATED || mark == mark::DNAT {
        skb.set_mark(0);
    }
    if mark == mark::TRANSLATED || !packet::may_be_ours(skb, Side::Destination, maps::hints()?) {
        return None;
    }
    maps::with_scratch(|scratch| {
        scratch.packet.read_addresses(skb)?;
        if let Some(binding) = maps::binding(&scratch.packet.destination) {
            let outcome = dnat_after_stack(skb, scratch, binding);
            return Some(finish(skb, &scratch.packet, binding, outcome));
        }
        let backend = maps::backend(&scratch.packet.destination)?;
        let read = scratch.packet.read_rest(skb, &mut scratch.inner);
        if !maps::is_gone(backend.pod) {
            // Such a packet is not ours to drop, whatever is wrong with it.
            let _ = read.and_then(|()| track_foreign(skb, scratch, backend.workload, backend.slot));
            return None;
        }
        // Conntrack does not say which address the client used.
        (mark == mark::DNAT).then(|| drop_for(skb, &scratch.reload().packet, backend, Reason::PodGone))
    })?
}

#[inline(always)]
fn dnat_after_stack(skb: &Skb, scratch: &mut Scratch, binding: &Binding) -> Result<Outcome, Reason> {
    scratch.packet.read_rest(skb, &mut scratch.inner)?;
    if scratch.packet.kind == Kind::LinkControl {
        return Err(Reason::Malformed);
    }
    fragments::judge_by_first(scratch, binding.tag, |scratch| {
        // Conntrack has already translated what it allows from hairpin peers.
        match maps::is_hairpin(scratch.packet.sender(&scratch.inner)) {
            true => Err(Reason::UnknownFlow),
            false => filter_and_track(skb, scratch, binding),
        }
    })?;
    restrictions::police(skb, &scratch.packet, binding, Direction::In)?;
    rewrite::address(skb, &scratch.packet, Side::Destination, &binding.backend)?;
    Ok(Outcome::InStack)
}

/// Filters a packet for a public address, and rewrites its port or inner packet for the backend.
#[inline(always)]
fn filter_and_track(skb: &Skb, scratch: &mut Scratch, binding: &Binding) -> Result<(), Reason> {
    if binding.suspended.is_set() {
        return Err(Reason::Suspended);
    }
    if maps::is_gone(binding.pod) {
        return Err(Reason::PodGone);
    }
    track(skb, scratch, binding.workload, binding.slot, Some(binding))
}

/// Remembers a flow that came by a node port, a load-balanced Service or the CNI's
/// masquerade, so that the backend's side of it is left alone.
#[inline(always)]
fn track_foreign(skb: &Skb, scratch: &mut Scratch, workload: Tag, slot: Slot) -> Result<(), Reason> {
    let Scratch { packet, inner, .. } = scratch;
    if maps::is_hairpin(packet.sender(inner))
        || matches!(packet.kind, Kind::LaterFragment | Kind::LinkControl)
    {
        return Ok(());
    }
    track(skb, scratch, workload, slot, None)
}

/// Finds the packet's flow, or opens one if the filter agrees, and shows the backend that flow's ports.
/// A foreign flow has no `binding`, and so no filter.
#[inline(always)]
fn track(
    skb: &Skb,
    scratch: &mut Scratch,
    workload: Tag,
    slot: Slot,
    binding: Option<&Binding>,
) -> Result<(), Reason> {
    flows::set_key(scratch, workload, slot, Direction::In);
    let Scratch { flow, alias, .. } = scratch.reload();
    let is_found = flows::find_by_wire_ports(flow, alias, binding.map_or(Tag::FOREIGN, |it| it.tag));
    let Scratch { packet, inner, flow, alias, .. } = scratch.reload();
    let is_error = packet.kind == Kind::IcmpError;
    if is_found {
        binding.map_or(Ok(()), |binding| filter::check_open_flow(flow, binding))?;
        // An ICMP error neither opens a flow nor keeps one alive (RFC 5508, REQ-6).
        if is_error {
            let backend = binding.map_or(&packet.destination, |binding| &binding.backend);
            return rewrite::inner_packet(skb, inner, Side::Source, backend, flow.key.ports());
        }
        let mut progress = flow.header.progress();
        // A SYN asks for a new connection, unless it crosses the workload's own.
        if packet.tcp_flags.opens() && !(progress.is_opening() && progress.opener() == Direction::Out) {
            binding.map(|binding| admit(&flow.key, packet.destination_port, binding)).transpose()?;
            progress = if progress.is_closed() { Progress::opened(Direction::In) } else { progress };
        }
        flows::set_progress(flow, alias, progress.after(Direction::In, packet.tcp_flags));
    } else if is_error || binding.is_some_and(|binding| opens_nothing(packet, binding)) {
        return Err(Reason::UnknownFlow);
    } else {
        let called = flow.key.local_port;
        let target = binding.map_or(Ok(called), |binding| admit(&flow.key, called, binding))?;
        flows::open_inbound(flow, alias, packet, binding, target)?;
    }
    rewrite::ports(skb, packet, Side::Destination, flow.key.ports())
}

/// Whether a peer may open this flow. Gives the backend's port for it.
#[inline(always)]
fn admit(key: &FlowKey, called: Port, binding: &Binding) -> Result<Port, Reason> {
    let target = filter::check(key, called, binding)?;
    restrictions::check_new_flow(key, binding, Direction::In).map(|()| target)
}

/// The rest of a migrating workload's connection waits for its entry. With a guessed port, the workload would reset it.
#[inline(always)]
fn opens_nothing(packet: &Packet, binding: &Binding) -> bool {
    let is_mid_stream = packet.protocol == protocol::TCP && !packet.tcp_flags.opens();
    packet.kind == Kind::EchoReply || (is_mid_stream && binding.migrating.is_set())
}
