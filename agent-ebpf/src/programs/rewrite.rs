//! Changes addresses, ports and hop limits, and keeps every checksum right.

use core::mem::offset_of;

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};
use mooring_ebpf::{
    Address, Port, Ports, Reason,
    headers::{ICMP_LEN, Ipv4, Ipv6, offset},
    protocol,
};

use crate::{
    checksum::{self, Delta},
    packet::{Fragment, Kind, Packet, Side},
    skb::Skb,
};

const IPV4_CHECKSUM: u32 = offset_of!(Ipv4, checksum) as u32;
const IPV4_SOURCE: u32 = offset_of!(Ipv4, source) as u32;
const IPV6_SOURCE: u32 = offset_of!(Ipv6, source) as u32;
const IPV4_ADDRESS_LEN: u32 = 4;
const IPV6_ADDRESS_LEN: u32 = 16;
/// A TTL or hop limit of one, in the 16-bit word that a checksum sums it in.
const ONE_TTL: u16 = u16::from_ne_bytes([1, 0]);
const ONE_HOP: u16 = u16::from_ne_bytes([0, 1]);

#[inline(never)]
pub(crate) fn address(skb: &Skb, packet: &Packet, side: Side, new: &Address) -> Result<(), Reason> {
    let delta = store_address(skb, packet, side, new)?;
    update_pseudo_header(skb, packet, delta)
}

/// Changes an address and lowers the hop limit, in a packet that the fast path has a next hop for.
#[inline(always)]
pub(crate) fn forward(skb: &Skb, packet: &Packet, side: Side, new: &Address) -> Result<(), Reason> {
    let delta = Delta::address(address_of(packet, side), new);
    if packet.is_v6 {
        skb.edit_ip_header(|ip: &mut Ipv6| {
            ip.hop_limit -= 1;
            *(if side == Side::Source { &mut ip.source } else { &mut ip.destination }) = *new;
        })?;
        skb.update_nic_checksum(delta + Delta::word(ONE_HOP, 0));
    } else {
        skb.edit_ip_header(|ip: &mut Ipv4| {
            ip.ttl -= 1;
            *(if side == Side::Source { &mut ip.source } else { &mut ip.destination }) = new.0[3];
            ip.checksum = (delta + Delta::word(ONE_TTL, 0)).applied_to(ip.checksum);
        })?;
    }
    update_pseudo_header(skb, packet, delta)
}

/// Only lowers the hop limit.
#[inline(always)]
pub(crate) fn hop(skb: &Skb, packet: &Packet) -> Result<(), Reason> {
    if packet.is_v6 {
        skb.edit_ip_header(|ip: &mut Ipv6| ip.hop_limit -= 1)?;
        skb.update_nic_checksum(Delta::word(ONE_HOP, 0));
        return Ok(());
    }
    skb.edit_ip_header(|ip: &mut Ipv4| {
        ip.ttl -= 1;
        ip.checksum = Delta::word(ONE_TTL, 0).applied_to(ip.checksum);
    })
}

#[inline(always)]
fn update_pseudo_header(skb: &Skb, packet: &Packet, delta: Delta) -> Result<(), Reason> {
    match checksum_at(packet) {
        Some(at) if has_pseudo_header(packet) => {
            skb.update_l4_checksum(at, delta, BPF_F_PSEUDO_HDR | zero_checksum_flag(packet))
        }
        _ => Ok(()),
    }
}

/// Changes the ports or the echo identifier, if they differ. `local` is the workload's side.
#[inline(always)]
pub(crate) fn ports(skb: &Skb, packet: &Packet, local: Side, new: Ports) -> Result<(), Reason> {
    port(skb, packet, local.opposite(), new.peer)?;
    port(skb, packet, local, new.local)
}

#[inline(always)]
fn port(skb: &Skb, packet: &Packet, side: Side, new: Port) -> Result<(), Reason> {
    if port_of(packet, side) == new { Ok(()) } else { remap(skb, packet, side, new) }
}

#[inline(never)]
fn remap(skb: &Skb, packet: &Packet, side: Side, new: Port) -> Result<(), Reason> {
    let delta = store_port(skb, packet, side, new)?;
    match checksum_at(packet) {
        Some(at) => skb.update_l4_checksum(at, delta, zero_checksum_flag(packet)),
        None => update_sctp_checksum(skb, packet, side, new),
    }
}

/// In an ICMP error's inner packet, changes the ports, and the address of the workload's `side`.
#[inline(always)]
pub(crate) fn inner_packet(
    skb: &Skb,
    inner: &Packet,
    side: Side,
    address: &Address,
    ports: Ports,
) -> Result<(), Reason> {
    // A call has five registers for its arguments, so the ports share one.
    rewrite_inner(skb, inner, side, address, bytemuck::cast(ports))
}

#[inline(never)]
fn rewrite_inner(skb: &Skb, inner: &Packet, side: Side, address: &Address, ports: u32) -> Result<(), Reason> {
    let ports: Ports = bytemuck::cast(ports);
    let address_delta = store_address(skb, inner, side, address)?;
    let store = |side, new| {
        if port_of(inner, side) == new { Ok(Delta::NONE) } else { store_port(skb, inner, side, new) }
    };
    let port_delta = store(side.opposite(), ports.peer)? + store(side, ports.local)?;
    // The checksum of an inner IPv4 header has already cancelled its change.
    let mut total = if inner.is_v6 { address_delta + port_delta } else { port_delta };
    if let Some(at) = checksum_at(inner).filter(|at| at + 2 <= inner.end) {
        let old: u16 = skb.load(at)?;
        let zero_is_special = zero_checksum_flag(inner) != 0;
        if old != 0 || !zero_is_special {
            let delta = if has_pseudo_header(inner) { address_delta + port_delta } else { port_delta };
            let new = match delta.applied_to(old) {
                0 if zero_is_special => 0xffff,
                new => new,
            };
            skb.store(at, &new)?;
            total = total + Delta::word(old, new);
        }
    }
    skb.update_l4_checksum(inner.at - ICMP_LEN + offset::ICMP_CHECKSUM, total, 0)
}

#[inline(always)]
fn store_address(skb: &Skb, packet: &Packet, side: Side, new: &Address) -> Result<Delta, Reason> {
    let index = u32::from(side == Side::Destination);
    let delta = Delta::address(address_of(packet, side), new);
    if !packet.is_v6 {
        skb.store(packet.at + IPV4_SOURCE + IPV4_ADDRESS_LEN * index, &new.0[3])?;
        skb.update_l3_checksum(packet.at + IPV4_CHECKSUM, delta)?;
    } else if packet.is_inner() {
        skb.store(packet.at + IPV6_SOURCE + IPV6_ADDRESS_LEN * index, new)?;
    } else {
        // The kernel takes a pseudo-header change to be cancelled by an IP checksum, and IPv6 has none.
        skb.store_with_nic_checksum(packet.at + IPV6_SOURCE + IPV6_ADDRESS_LEN * index, new)?;
    }
    Ok(delta)
}

#[inline(always)]
fn store_port(skb: &Skb, packet: &Packet, side: Side, new: Port) -> Result<Delta, Reason> {
    let offset = match (packet.kind, side) {
        (Kind::Ports, Side::Source) => offset::SOURCE_PORT,
        (Kind::Ports, Side::Destination) => offset::DESTINATION_PORT,
        _ => offset::ECHO_ID,
    };
    skb.store(packet.transport_at + offset, &new)?;
    Ok(Delta::word(port_of(packet, side).0, new.0))
}

#[inline(always)]
fn update_sctp_checksum(skb: &Skb, packet: &Packet, side: Side, new: Port) -> Result<(), Reason> {
    // The CRC depends on the length, which a first fragment does not tell.
    if packet.fragment != Fragment::Whole {
        return Err(Reason::Exhausted);
    }
    let at = packet.transport_at + offset::SCTP_CHECKSUM;
    let old = u32::from_le(skb.load(at)?);
    // Zero stands for a CRC that is left to the network card.
    if old == 0 {
        return Ok(());
    }
    let shift = if side == Side::Source { 0 } else { 16 };
    let change = u32::from(u16::from_le(port_of(packet, side).0 ^ new.0)) << shift;
    skb.store(at, &(old ^ checksum::crc32c_change(change, packet.end - packet.transport_at)).to_le())
}

#[inline(always)]
fn address_of(packet: &Packet, side: Side) -> &Address {
    if side == Side::Source { &packet.source } else { &packet.destination }
}

#[inline(always)]
fn port_of(packet: &Packet, side: Side) -> Port {
    if side == Side::Source { packet.source_port } else { packet.destination_port }
}

/// Where the transport's Internet checksum is, if this packet holds one.
#[inline(always)]
fn checksum_at(packet: &Packet) -> Option<u32> {
    let offset = match packet.protocol {
        _ if packet.kind == Kind::LaterFragment => return None,
        protocol::TCP => offset::TCP_CHECKSUM,
        protocol::UDP | protocol::UDP_LITE => offset::UDP_CHECKSUM,
        _ if packet.is_icmp() => offset::ICMP_CHECKSUM,
        _ => return None,
    };
    Some(packet.transport_at + offset)
}

#[inline(always)]
fn has_pseudo_header(packet: &Packet) -> bool {
    packet.protocol != protocol::ICMP
}

/// In UDP, zero means "no checksum": it stays, and no real sum may become it.
#[inline(always)]
fn zero_checksum_flag(packet: &Packet) -> u32 {
    if matches!(packet.protocol, protocol::UDP | protocol::UDP_LITE) { BPF_F_MARK_MANGLED_0 } else { 0 }
}
