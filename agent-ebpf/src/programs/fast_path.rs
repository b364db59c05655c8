//! The fast path: a FIB lookup and a redirect, which skip the host's IP stack.

use core::mem;

use aya_ebpf::{
    bindings::{BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_SUCCESS, bpf_fib_lookup, bpf_redir_neigh},
    helpers,
    macros::map,
    maps::PerCpuArray,
};
use bytemuck::{Pod, Zeroable};
use mooring_ebpf::{Address, Port, protocol};

use crate::{
    cpu_cache::{self, Cached},
    maps::{self, Scratch},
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

type Mac = [u16; 3];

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

/// `bpf_redir_neigh` without its union.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Neighbour {
    family: u32,
    address: [u32; 4],
}

const _: () = assert!(size_of::<FibLookup>() == size_of::<bpf_fib_lookup>());
const _: () = assert!(size_of::<Neighbour>() == size_of::<bpf_redir_neigh>());

/// All that the kernel's choice of a route may depend on.
#[repr(C, align(8))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct FibKey {
    source: Address,
    destination: Address,
    /// The interface that the packet counts as arriving on.
    ingress: u32,
    ports: [Port; 2],
    protocol: u32,
    traffic_class: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct NextHop {
    neighbour: Neighbour,
    interface: u32,
    mtu: u32,
    /// The start of the Ethernet header, if the neighbour is known.
    macs: [Mac; 2],
    has_macs: u16,
    /// Whether a packet has gone this way since the FIB lookup.
    is_used: u16,
    is_uplink: u32,
}

impl NextHop {
    /// What leaves by any other interface must pass the node's own FORWARD rules.
    #[inline(always)]
    pub(crate) fn is_uplink(&self) -> bool {
        self.is_uplink != 0
    }

    /// Prepares the redirect to an Ethernet interface. It happens only if the program's verdict says so.
    #[inline(always)]
    pub(crate) fn redirect(&mut self, skb: &Skb) {
        // The first packet goes by the neighbour layer, which keeps the kernel probing the next hop.
        if mem::replace(&mut self.is_used, 1) & self.has_macs != 0 && skb.set_macs(self.macs) {
            // SAFETY: the helper takes no pointer.
            unsafe { helpers::bpf_redirect(self.interface, 0) };
        } else {
            let size = size_of::<Neighbour>() as i32;
            // SAFETY: `Neighbour` has the kernel's layout, and its size goes with it.
            unsafe { helpers::bpf_redirect_neigh(self.interface, (&raw mut self.neighbour).cast(), size, 0) };
        }
    }
}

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
