//! Packets on their way from a workload: SNAT to their flow's address, which for a new flow an egress rule or the primary gives.

use mooring_ebpf::{Backend, Direction, Reason, Tag, mark, protocol};

use crate::{
    fast_path, filter, flows,
    global_functions::choose_egress,
    maps::{self, FlowTable, Scratch},
    packet::{self, Kind, Side},
    recent::{self, RecentBinding},
    restrictions, rewrite,
    skb::Skb,
    verdict::{Outcome, Verdict, drop_for, finish},
};

/// `None` if the packet is none of ours.
#[inline(always)]
pub(crate) fn from_backend(skb: &Skb) -> Option<Verdict> {
    if !packet::may_be_ours(skb, Side::Source, maps::hints()?) {
        return None;
    }
    maps::with_scratch(|scratch| snat(skb, scratch))?
}

#[inline(always)]
fn snat(skb: &Skb, scratch: &mut Scratch) -> Option<Verdict> {
    let Scratch { packet, inner, .. } = scratch;
    packet.read_addresses(skb)?;
    let sender = recent::backend(&packet.source);
    if sender.is_some_and(|backend| maps::is_gone(backend.pod)) {
        skb.set_mark(mark::OTHER_POD);
        return None;
    }
    if sender.is_none() && !packet.is_icmp() {
        return None;
    }
    let read = packet.read_rest(skb, inner);
    // An error may come from any router of the pod network, so its inner packet names the backend.
    let is_error = read.is_ok() && packet.kind == Kind::IcmpError;
    let backend = if is_error { maps::backend(&inner.destination) } else { sender }?;
    // From any other interface, nftables takes it for another pod's.
    if !backend.is_entered_by(skb.interface()) {
        return None;
    }
    let found = match read.and_then(|()| flows::ration_fragments(packet, backend.slot)) {
        Err(Reason::OverShare) => Err(Reason::OverShare),
        _ if maps::is_hairpin(&packet.destination) => Ok(Source::Untracked),
        Ok(()) if packet.kind == Kind::LinkControl => Ok(Source::Untracked),
        // It does not show its flow, so it uses up the limits of the address that drops count against.
        Ok(()) if packet.kind == Kind::LaterFragment => maps::binding(&backend.address)
            .map_or(Ok(()), |binding| restrictions::police(skb, packet, binding, Direction::Out))
            .map(|()| Source::Untracked),
        Ok(()) => find_or_open(scratch, backend),
        Err(reason) => Err(reason),
    };
    match found {
        Ok(Source::Public(recent)) => {
            let outcome = send(skb, scratch, recent);
            Some(finish(skb, &scratch.packet, &recent.binding, outcome))
        }
        Ok(Source::Foreign) => {
            // Such a packet is not ours to drop, whatever goes wrong.
            let _ = advance(skb, scratch);
            None
        }
        Ok(Source::Untracked) => None,
        Err(reason) => Some(drop_for(skb, &scratch.reload().packet, backend, reason)),
    }
}

/// What a packet leaves from.
enum Source {
    /// This binding's address.
    Public(&'static mut RecentBinding),
    /// Whatever conntrack gives it, for a flow that came some other way.
    Foreign,
    /// Whatever conntrack gives it.
    Untracked,
}

/// Puts the cursor on the packet's flow, or on a new one.
#[inline(always)]
fn find_or_open(scratch: &mut Scratch, backend: &Backend) -> Result<Source, Reason> {
    flows::set_key(scratch, backend.workload, backend.slot, Direction::Out);
    scratch.reload().flow.seek(&FlowTable);
    let Scratch { packet, flow, .. } = scratch.reload();
    let is_error = packet.kind == Kind::IcmpError;
    let opens = match packet.protocol {
        protocol::TCP => packet.tcp_flags.opens(),
        _ => !is_error && packet.kind != Kind::EchoReply,
    };
    if flow.is_found() {
        let starts_anew = packet.tcp_flags.opens() && !flow.header.progress().is_opening();
        let source = match flow.flow.owner == Tag::FOREIGN {
            true => Some(Source::Foreign),
            false => recent::binding(&flow.flow.public, backend.interface)
                .filter(|recent| flows::came_by(flow, &recent.binding))
                .map(Source::Public),
        };
        match source {
            Some(source) if !starts_anew => return Ok(source),
            _ if opens => flows::end(flow),
            _ => return Err(Reason::UnknownFlow),
        }
    }
    // A reply whose flow was evicted is dropped rather than sent from the wrong address.
    let is_surely_the_primarys = backend.sole.is_set() && !backend.lacks_primary.is_set();
    if is_error || (!opens && !is_surely_the_primarys) {
        return Err(Reason::UnknownFlow);
    }
    let is_by_rule = backend.egress_rules != 0
        && choose_egress(flow, &packet.source, backend.egress_list, backend.egress_rules);
    if !is_by_rule {
        flow.flow.public = backend.address;
    }
    let source = recent::binding(&flow.flow.public, backend.interface);
    match source.filter(|it| {
        it.binding.workload == backend.workload && (is_by_rule || !backend.lacks_primary.is_set())
    }) {
        Some(recent) if recent.binding.suspended.is_set() => Err(Reason::Suspended),
        Some(recent) => {
            restrictions::check_new_flow(&flow.key, &recent.binding, Direction::Out)?;
            flows::open_outbound(flow, packet, recent.binding.tag).map(|()| Source::Public(recent))
        }
        None if opens && !is_by_rule => {
            // The rest of a connection needs an entry to pass. Should there be no room now, the answer makes one.
            if packet.protocol == protocol::TCP {
                flow.flow.public = packet.source;
                let _ = flows::open_outbound(flow, packet, Tag::FOREIGN);
            }
            Ok(Source::Untracked)
        }
        None => Err(Reason::UnknownFlow),
    }
}

#[inline(always)]
fn send(skb: &Skb, scratch: &mut Scratch, recent: &mut RecentBinding) -> Result<Outcome, Reason> {
    if recent.binding.suspended.is_set() {
        return Err(Reason::Suspended);
    }
    filter::check_open_flow(&mut scratch.flow, &recent.binding)?;
    restrictions::police(skb, &scratch.packet, &recent.binding, Direction::Out)?;
    advance(skb, scratch)?;
    if let Some(hop) = fast_path::hop_to_peer(skb, scratch.reload(), recent).filter(|hop| hop.is_uplink()) {
        let Scratch { packet, flow, .. } = scratch.reload();
        rewrite::forward(skb, packet, Side::Source, &flow.flow.public)?;
        hop.redirect(skb);
        return Ok(Outcome::OutFastPath);
    }
    let (packet, binding) = (&scratch.packet, &recent.binding);
    // In the stack, nftables sets the source that the backend and the mark ask for. It does so
    // after reassembly, so fragments that come before their first one get the same address.
    if packet.source != binding.backend {
        rewrite::address(skb, packet, Side::Source, &binding.backend)?;
    }
    skb.set_mark(binding.tag.mark());
    Ok(Outcome::OutStack)
}

/// Notes the packet in its flow, and gives it the ports that the peer knows. An ICMP error's
/// inner packet also gets back the address that the peer used.
#[inline(always)]
fn advance(skb: &Skb, scratch: &mut Scratch) -> Result<(), Reason> {
    let Scratch { packet, inner, flow, alias, .. } = scratch;
    if packet.kind == Kind::IcmpError {
        let called = if flow.flow.owner == Tag::FOREIGN { &inner.destination } else { &flow.flow.public };
        return rewrite::inner_packet(skb, inner, Side::Destination, called, flow.flow.ports);
    }
    flows::set_progress(flow, alias, flow.header.progress().after(Direction::Out, packet.tcp_flags));
    rewrite::ports(skb, packet, Side::Source, flow.flow.ports)
}
