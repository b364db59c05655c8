//! Connection tracking on the flow table, and the remapping of ports: a target port, or a client's that collides.
//!
//! A remapped flow has the key that the backend sees. An alias leads to it from the ports on the wire,
//! and has the same progress and expiry, so that it is evicted no sooner.

use aya_ebpf::helpers;
use mooring_ebpf::{
    Arrays, Binding, Cursor, Direction, Flow, Port, Ports, Progress, Reason, Slot, Style, Tag,
};

use crate::{
    cpu_cache::now,
    global_functions::{insert, seek},
    maps::{self, FlowTable, Scratch},
    packet::{Fragment, Kind, Packet},
    words::write_words,
};

/// How many other ports are tried for a flow whose own is taken.
const REMAP_TRIES: usize = 7;
const PRIVILEGED_PORTS: u32 = 1024;

/// Gives the cursor the key of the packet's flow. An ICMP error's is that of its inner packet, which went the other way.
#[inline(always)]
pub(crate) fn set_key(
    Scratch { packet, inner, flow, .. }: &mut Scratch,
    workload: Tag,
    slot: Slot,
    direction: Direction,
) {
    (flow.slot, flow.now) = (slot, now());
    let key = match (packet.kind, direction) {
        (Kind::IcmpError, Direction::In) => inner.flow_key(workload, Direction::Out),
        (Kind::IcmpError, Direction::Out) => inner.flow_key(workload, Direction::In),
        _ => packet.flow_key(workload, direction),
    };
    write_words::<_, 4>(&mut flow.key, key);
}

/// False once the flow's address has been detached. Whatever a race did to its record, never true of another workload's.
#[inline(always)]
pub(crate) fn came_by(flow: &Cursor, binding: &Binding) -> bool {
    flow.flow.owner == binding.tag && flow.key.workload == binding.workload
}

/// Whether the flow that was found is `owner`'s, with these ports on the wire.
#[inline(always)]
fn is_seen_as(flow: &Cursor, owner: Tag, on_wire: Ports) -> bool {
    flow.flow.owner == owner && flow.flow.ports == on_wire
}

/// Seeks the flow of `owner` whose ports on the wire are in the key. If it was remapped, the key
/// is changed to those that the backend sees. If there is none, the cursor is on whatever has the key.
#[inline(always)]
pub(crate) fn find_by_wire_ports(flow: &mut Cursor, alias: &mut Cursor, owner: Tag) -> bool {
    if flow.seek(&FlowTable) && is_seen_as(flow, owner, flow.key.ports()) {
        return true;
    }
    FlowTable.share(flow.slot).is_some_and(|share| share.has_aliases.get() != 0)
        && find_by_alias(flow, alias, owner)
}

#[inline(never)]
fn find_by_alias(flow: &mut Cursor, alias: &mut Cursor, owner: Tag) -> bool {
    let on_wire = flow.key.ports();
    if !seek_alias(flow, alias, owner, on_wire) {
        return false;
    }
    flow.key.set_ports(alias.flow.ports);
    if seek(flow) && is_seen_as(flow, owner, on_wire) {
        return true;
    }
    flow.key.set_ports(on_wire);
    seek(flow);
    false
}

#[inline(always)]
fn seek_alias(flow: &Cursor, alias: &mut Cursor, owner: Tag, on_wire: Ports) -> bool {
    (alias.key, alias.slot, alias.now) = (flow.key.alias(owner, on_wire), flow.slot, flow.now);
    seek(alias)
}

/// Most packets change nothing, since the expiry moves only now and then.
#[inline(always)]
pub(crate) fn set_progress(flow: &mut Cursor, alias: &mut Cursor, progress: Progress) {
    if flow.header != flow.header.with(progress, progress.expiry(&flow.key, flow.now)) {
        write_progress(flow, alias, progress);
    }
}

#[inline(never)]
fn write_progress(flow: &mut Cursor, alias: &mut Cursor, progress: Progress) {
    let expires = progress.expiry(&flow.key, flow.now);
    flow.update(&FlowTable, progress, expires);
    let Flow { owner, ports, .. } = flow.flow;
    if ports != flow.key.ports() && seek_alias(flow, alias, owner, ports) {
        alias.update(&FlowTable, progress, expires);
    }
}

/// Starts an inbound flow to the backend's port `target`, after a seek that did not find it. If the backend could not tell it
/// from another, the key gets a new peer port.
#[inline(always)]
pub(crate) fn open_inbound(
    flow: &mut Cursor,
    alias: &mut Cursor,
    packet: &Packet,
    binding: Option<&Binding>,
    target: Port,
) -> Result<(), Reason> {
    let (on_wire, owner) = (flow.key.ports(), binding.map_or(Tag::FOREIGN, |it| it.tag));
    if target != on_wire.local {
        flow.key.local_port = target;
        seek(flow);
    }
    let progress = Progress::opened(Direction::In).after(Direction::In, packet.tcp_flags);
    // The flow is there already if another CPU has yet to add its alias, or has evicted that.
    if !(flow.is_found() && is_seen_as(flow, owner, on_wire)) {
        if flow.is_found() {
            resolve_clash(flow)?;
        }
        flow.flow = Flow::new(owner, packet.destination, on_wire);
        flow.flow.filter_stamp = binding.map_or(0, Binding::filter_stamp);
        insert(flow, progress)?;
    } else if packet.tcp_flags.opens() && flow.header.progress().is_closed() {
        write_progress(flow, alias, progress);
    }
    if on_wire == flow.key.ports() { Ok(()) } else { add_alias(flow, alias) }
}

/// Moves the cursor to a key that is free, or frees the one that it has.
#[inline(never)]
fn resolve_clash(flow: &mut Cursor) -> Result<(), Reason> {
    let can_remap = matches!(flow.key.style, Style::PORTS | Style::ECHO_IN);
    for _ in 0..REMAP_TRIES {
        if !can_remap
            || !(flow.flow.owner == Tag::FOREIGN
                || maps::binding(&flow.flow.public).is_some_and(|it| came_by(flow, it)))
        {
            end(flow);
            return Ok(());
        }
        flow.key.peer_port = random_port();
        if !seek(flow) {
            return Ok(());
        }
    }
    Err(Reason::Exhausted)
}

#[inline(always)]
fn add_alias(flow: &mut Cursor, alias: &mut Cursor) -> Result<(), Reason> {
    FlowTable.share(flow.slot).inspect(|share| share.has_aliases.set(1));
    let Flow { owner, ports, .. } = flow.flow;
    if seek_alias(flow, alias, owner, ports) {
        end(alias);
    }
    alias.flow = Flow { ports: flow.key.ports(), ..flow.flow };
    insert(alias, flow.header.progress()).inspect_err(|_| end(flow))
}

/// Starts an outbound flow from the address that the cursor has been given, after a seek that did not find it.
#[inline(always)]
pub(crate) fn open_outbound(flow: &mut Cursor, packet: &Packet, owner: Tag) -> Result<(), Reason> {
    (flow.flow.owner, flow.flow.ports, flow.flow.filter_stamp) = (owner, flow.key.ports(), 0);
    insert(flow, Progress::opened(Direction::Out).after(Direction::Out, packet.tcp_flags))
}

/// Forgets the flow that was found. An alias that is left behind leads nowhere, and expires.
#[inline(never)]
pub(crate) fn end(flow: &mut Cursor) {
    flow.remove(&FlowTable);
}

/// Keeps one workload's fragments from filling the memory in which the kernel reassembles everyone's.
#[inline(always)]
pub(crate) fn ration_fragments(packet: &Packet, slot: Slot) -> Result<(), Reason> {
    let is_admitted = packet.fragment == Fragment::Whole
        || FlowTable.share(slot).is_some_and(|share| share.admits_fragment(now()));
    if is_admitted { Ok(()) } else { Err(Reason::OverShare) }
}

/// Never a privileged port, which the backend might trust.
#[inline(always)]
fn random_port() -> Port {
    // SAFETY: the helper takes nothing.
    let random = unsafe { helpers::bpf_get_prandom_u32() };
    Port::new((PRIVILEGED_PORTS + random % (65_536 - PRIVILEGED_PORTS)) as u16)
}
