//! The fast path: a FIB lookup and a redirect, which skip the host's IP stack.

use aya_ebpf::{
    bindings::{BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_SUCCESS, bpf_fib_lookup},
    helpers,
    macros::map,
    maps::PerCpuArray,
};
use bytemuck::{Pod, Zeroable};
use mooring_ebpf::{Port, protocol};

use crate::{
    cpu_cache::{self, Cached},
    maps::{self, Scratch},
    next_hop::{FibKey, Mac, Neighbour, NextHop},
    packet::{Fragment, Packet},
    recent::RecentBinding,
    skb::Skb,
    words::write_words,
};

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;
const FLOW_LABEL_BITS: u32 = 20;

#[map]
static RECENT_HOPS: PerCpuArray<Cached<6, NextHop>> = PerCpuArray::with_max_entries(cpu_cache::SLOTS, 0);

/// `bpf_fib_lookup` without its unions. The kernel overwrites the parameters with the result.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct FibLookup {
    family: u8,
    protocol: u8,
    source_port: Port,
    destination_port: Port,
    len: u16,
    interface: u32,
    class: u32,
    source: [u32; 4],
    destination: [u32; 4],
    vlan: u32,
    source_mac: Mac,
    destination_mac: Mac,
}

const _: () = assert!(size_of::<FibLookup>() == size_of::<bpf_fib_lookup>());

/// The length that the next link must carry. `None` if only the stack can forward this packet.
#[inline(always)]
fn forwarded_len(skb: &Skb, packet: &Packet) -> Option<u32> {
    if packet.hop_limit <= 1 || packet.has_options || packet.fragment != Fragment::Whole {
        return None;
    }
    match skb.segment_size() {
        0 => Some(packet.end - packet.at),
        size if packet.protocol == protocol::TCP => Some(packet.headers_len() + size),
        _ => None,
    }
}

/// Whether `recent` has a next hop to its backend that takes this packet. It is the same for every client.
#[inline(always)]
pub(crate) fn leads_to_backend(
    skb: &Skb,
    Scratch { packet, route, .. }: &mut Scratch,
    recent: &mut RecentBinding,
) -> bool {
    let Some(len) = forwarded_len(skb, packet) else { return false };
    let fits = len <= recent.hop.mtu || {
        *route = FibKey { destination: recent.binding.backend, ingress: skb.interface(), ..FibKey::zeroed() };
        fib_lookup(skb, route, packet.is_v6, len, &mut recent.hop)
    };
    fits && recent.hop.interface == recent.binding.interface
}

/// The next hop from the flow's public address to its peer, if one takes this packet.
#[inline(always)]
pub(crate) fn hop_to_peer<'a>(
    skb: &Skb,
    scratch: &mut Scratch,
    recent: &'a mut RecentBinding,
) -> Option<&'a mut NextHop> {
    let Scratch { packet, flow, route, .. } = scratch;
    let len = forwarded_len(skb, packet)?;
    let is_shared = maps::hints()?.shares_route(&packet.destination, flow.now);
    if is_shared && len <= recent.hop.mtu {
        return Some(&mut recent.hop);
    }
    let key = FibKey {
        source: flow.flow.public,
        destination: packet.destination,
        ingress: recent.binding.interface,
        ports: [packet.source_port, packet.destination_port],
        protocol: packet.protocol.into(),
        traffic_class: packet.traffic_class.into(),
    };
    write_words::<_, 6>(route, key);
    let Scratch { packet, route, .. } = scratch.reload();
    let look_up = |hop: &mut NextHop| fib_lookup(skb, route, packet.is_v6, len, hop);
    if is_shared {
        return look_up(&mut recent.hop).then_some(&mut recent.hop);
    }
    cpu_cache::get_or_insert(&RECENT_HOPS, bytemuck::cast_ref(route), |hop| len <= hop.mtu, look_up)
}

/// Has a frame of its own, since a chain of calls has only 512 bytes of stack.
#[inline(never)]
fn fib_lookup(skb: &Skb, key: &FibKey, is_v6: bool, len: u32, hop: &mut NextHop) -> bool {
    let FibKey { source, destination, ingress, ports, protocol, traffic_class } = *key;
    let (family, class, source, destination) = if is_v6 {
        (AF_INET6, (traffic_class << FLOW_LABEL_BITS).to_be(), source.0, destination.0)
    } else {
        let class = u32::from_ne_bytes([traffic_class as u8, 0, 0, 0]);
        (AF_INET, class, [source.0[3], 0, 0, 0], [destination.0[3], 0, 0, 0])
    };
    let mut lookup = FibLookup {
        family,
        protocol: protocol as u8,
        source_port: ports[0],
        destination_port: ports[1],
        len: len.min(u16::MAX.into()) as u16,
        interface: ingress,
        class,
        source,
        destination,
        ..FibLookup::zeroed()
    };
    // SAFETY: `FibLookup` has the kernel's layout, and its size goes with it.
    let found = unsafe {
        let size = size_of::<FibLookup>() as i32;
        helpers::bpf_fib_lookup(skb.as_ptr().cast(), (&raw mut lookup).cast(), size, 0)
    };
    let has_macs = found == BPF_FIB_LKUP_RET_SUCCESS.into();
    if !has_macs && found != BPF_FIB_LKUP_RET_NO_NEIGH.into() {
        return false;
    }
    *hop = NextHop {
        neighbour: Neighbour { family: lookup.family.into(), address: lookup.destination },
        interface: lookup.interface,
        mtu: lookup.len.into(),
        macs: [lookup.destination_mac, lookup.source_mac],
        has_macs: has_macs.into(),
        is_used: 0,
        is_uplink: maps::is_uplink(&lookup.interface).into(),
    };
    true
}
