//! Routed addresses: packets go unchanged between an uplink and a pod's veth, round the pod network.
//!
//! What only the stack can forward, and all that is exchanged with the cluster, crosses the router link:
//! a veth pair of the node's own, whose near end is the binding's interface.

use mooring_ebpf::{
    Binding, Cursor, Direction, Flow, FlowKey, Progress, Reason, Subject, Tag,
    headers::{ETHERTYPE_ARP, ETHERTYPE_RARP},
    protocol,
};

use crate::{
    fast_path, filter, flows, fragments,
    global_functions::insert,
    guest_link,
    inbound::{self, Path},
    maps::{self, FlowTable, Scratch},
    packet::Kind,
    recent::{self, RecentBinding},
    restrictions, rewrite,
    skb::Skb,
    verdict::{Outcome, Verdict, finish},
};

/// With the rounding of expiries, this is under the 30 s for which conntrack keeps an unanswered flow.
const ANSWER_SECONDS: u32 = 20;

/// `None` if the packet is none of ours.
#[inline(always)]
pub(crate) fn from_uplink(skb: &Skb) -> Option<Verdict> {
    skb.is_for_host().then_some(())?;
    maps::with_scratch(|scratch| {
        scratch.packet.read_addresses(skb)?;
        let recent = recent::routed(&scratch.packet.destination, skb.interface())?;
        let outcome = receive_on_fast_path(skb, scratch, recent);
        Some(finish(skb, &scratch.packet, &recent.binding, outcome))
    })?
}

#[inline(always)]
fn receive_on_fast_path(
    skb: &Skb,
    scratch: &mut Scratch,
    recent: &mut RecentBinding,
) -> Result<Outcome, Reason> {
    // A migration's other node has no route inwards, and passes the packet on.
    if inbound::choose_path(skb, scratch, recent)? == Path::Stack {
        return Ok(Outcome::Passed);
    }
    track(scratch.reload(), &recent.binding, Direction::In)?;
    restrictions::police(skb, &scratch.reload().packet, &recent.binding, Direction::In)?;
    rewrite::hop(skb, &scratch.reload().packet)?;
    guest_link::deliver(skb, recent.binding.pod)?;
    Ok(Outcome::InFastPath)
}

/// Sees what the stack has routed into the router link.
#[inline(always)]
pub(crate) fn from_stack(skb: &Skb) -> Option<Verdict> {
    maps::with_scratch(|scratch| {
        scratch.packet.read_addresses(skb)?;
        let binding = &recent::routed(&scratch.packet.destination, skb.interface())?.binding;
        let read = scratch.packet.read_rest(skb, &mut scratch.inner);
        // The node sends a redirect when one guest calls another.
        (read.is_err() || scratch.packet.kind != Kind::LinkControl).then_some(())?;
        let outcome = read.and_then(|()| receive_from_stack(skb, scratch, binding));
        Some(finish(skb, &scratch.packet, binding, outcome))
    })?
}

#[inline(always)]
fn receive_from_stack(skb: &Skb, scratch: &mut Scratch, binding: &Binding) -> Result<Outcome, Reason> {
    fragments::judge_by_first(scratch, binding.tag, |scratch| track(scratch, binding, Direction::In))?;
    let Scratch { packet, inner, .. } = scratch.reload();
    let is_internal = maps::is_hairpin(packet.sender(inner));
    if !is_internal {
        restrictions::police(skb, packet, binding, Direction::In)?;
    }
    skb.take_for_host();
    guest_link::deliver(skb, binding.pod)?;
    let tag = if is_internal { binding.tag.internal() } else { binding.tag };
    maps::count(tag, |counters| counters.in_stack += packet.on_the_wire(skb));
    Ok(Outcome::Counted)
}

/// `None` leaves the frame to the pod network.
#[inline(always)]
pub(crate) fn from_guest(skb: &Skb) -> Option<Verdict> {
    match skb.ether_type()? {
        ETHERTYPE_ARP => return guest_link::handle_arp(skb),
        // QEMU announces a migrated guest this way.
        ETHERTYPE_RARP => guest_link::learn_mac(skb),
        _ => {}
    }
    maps::with_scratch(|scratch| {
        let Scratch { packet, inner, .. } = scratch;
        packet.read_addresses(skb)?;
        let recent = recent::routed(&packet.source, skb.interface());
        (recent.is_some() || (packet.is_v6 && packet.is_icmp())).then_some(())?;
        let read = packet.read_rest(skb, inner);
        if let Some(RecentBinding { binding, hop }) = &recent {
            if binding.pod != skb.interface() {
                return Some(finish(skb, packet, binding, Err(Reason::Spoofed)));
            }
            // A copy of the binding has no next hop until a packet takes the shared route. Later packets skip this.
            if hop.mtu == 0 {
                guest_link::hear(skb, binding.tag);
            }
        }
        if read.is_ok() && packet.kind == Kind::LinkControl {
            return guest_link::handle_discovery(skb, packet, recent.is_some());
        }
        let recent = recent?;
        // The answer to the agent's probe, or a packet for an idle address of the guest's own prefix.
        if packet.is_v6
            && maps::is_hairpin(&packet.destination)
            && maps::is_in(&packet.destination, &recent.binding)
        {
            return Some(Verdict::Drop);
        }
        let outcome = read.and_then(|()| send(skb, scratch, recent));
        Some(finish(skb, &scratch.packet, &recent.binding, outcome))
    })?
}

#[inline(always)]
fn send(skb: &Skb, scratch: &mut Scratch, recent: &mut RecentBinding) -> Result<Outcome, Reason> {
    flows::ration_fragments(&scratch.packet, recent.binding.slot)?;
    // The stack reassembles the datagram, so none of it leaves unless its first fragment passes.
    if scratch.packet.kind != Kind::LaterFragment || recent.binding.suspended.is_set() {
        track(scratch.reload(), &recent.binding, Direction::Out)?;
    }
    let is_internal = maps::is_hairpin(&scratch.reload().packet.destination);
    if !is_internal {
        restrictions::police(skb, &scratch.reload().packet, &recent.binding, Direction::Out)?;
        if let Some(hop) = fast_path::hop_to_peer(skb, scratch.reload(), recent).filter(|hop| hop.is_uplink())
        {
            rewrite::hop(skb, &scratch.reload().packet)?;
            hop.redirect(skb);
            return Ok(Outcome::OutFastPath);
        }
    }
    guest_link::hand_to_stack(skb, recent.binding.interface)?;
    let (tag, traffic) = (recent.binding.tag, scratch.reload().packet.on_the_wire(skb));
    match is_internal {
        true => maps::count(tag.internal(), |counters| counters.out_fast_path += traffic),
        false => maps::count_segments(tag, traffic.packets, traffic.bytes),
    }
    Ok(Outcome::Counted)
}

/// Finds the packet's flow, or opens one if that is allowed. The key has the binding's tag and not
/// the guest's own address, so that a prefix needs no state for each address, and the next holder finds none.
#[inline(always)]
fn track(scratch: &mut Scratch, binding: &Binding, direction: Direction) -> Result<(), Reason> {
    if binding.suspended.is_set() {
        return Err(Reason::Suspended);
    }
    if direction == Direction::In && maps::is_gone(binding.pod) {
        return Err(Reason::PodGone);
    }
    flows::set_key(scratch, binding.tag, binding.slot, direction);
    scratch.reload().flow.seek(&FlowTable);
    let Scratch { packet, flow, alias, .. } = scratch.reload();
    if !flow.is_found() {
        if matches!(packet.kind, Kind::IcmpError | Kind::EchoReply) {
            return Err(Reason::UnknownFlow);
        }
        admit(flow, binding, direction)?;
        flow.flow = Flow::new(binding.tag, binding.backend, flow.key.ports());
        flow.flow.filter_stamp = binding.filter_stamp();
        return insert(flow, Progress::opened(direction).after(direction, packet.tcp_flags));
    }
    let mut progress = flow.header.progress();
    // A node may have called on a pod's behalf, from a port that it has since given up. So the guest
    // may answer only soon after the peer's last packet, and does not keep the flow alive.
    if direction == Direction::Out
        && packet.protocol != protocol::TCP
        && maps::is_hairpin(&flow.key.peer)
        && is_closed(&flow.key)
    {
        let lifetime = progress.expiry(&flow.key, flow.now).0 - flow.now.0;
        let is_recent =
            flow.header.expires_in(flow.now).is_some_and(|left| left + ANSWER_SECONDS >= lifetime);
        return if is_recent {
            filter::check_open_flow(flow, binding)
        } else {
            Err(Reason::DestinationDenied)
        };
    }
    // A SYN asks for a new connection, unless it crosses the other side's.
    let crosses = progress.is_opening() && progress.opener() == Direction::Out && direction == Direction::In;
    if packet.tcp_flags.opens() && !crosses {
        admit(flow, binding, direction)?;
        if progress.is_closed() {
            progress = Progress::opened(direction);
        }
    }
    if progress.opener() == Direction::In {
        filter::check_open_flow(flow, binding)?;
    }
    // An ICMP error keeps no flow alive (RFC 5508, REQ-6).
    if packet.kind != Kind::IcmpError {
        flows::set_progress(flow, alias, progress.after(direction, packet.tcp_flags));
    }
    Ok(())
}

/// Whether this flow may be opened.
#[inline(always)]
fn admit(Cursor { key, .. }: &Cursor, binding: &Binding, direction: Direction) -> Result<(), Reason> {
    if direction == Direction::In {
        filter::check(key, key.local_port, binding)?;
    }
    match maps::is_hairpin(&key.peer) {
        true if direction == Direction::Out && is_closed(key) => Err(Reason::DestinationDenied),
        true => Ok(()),
        false => restrictions::check_new_flow(key, binding, direction),
    }
}

#[inline(never)]
fn is_closed(key: &FlowKey) -> bool {
    maps::filter_contains(Tag::CLOSED, Subject::Source(key.peer))
}
