//! The node as a guest's router: ARP, neighbour discovery, and the guest's MAC.

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    macros::map,
    maps::{HashMap, LpmTrie, lpm_trie::Key},
};
use bytemuck::{Pod, Zeroable, cast};
use mooring_ebpf::{
    Address, Guest, MAX_GUESTS, ROUTER_IPV4, ROUTER_IPV6, ROUTER_MAC, Reason, Tag,
    headers::{Arp, ETHERNET_LEN, ICMP_LEN, Ipv6, icmpv6},
    mark, protocol,
};

use crate::{
    checksum, maps,
    next_hop::Mac,
    packet::{Packet, Side},
    rewrite,
    skb::Skb,
    verdict::Verdict,
};

const BROADCAST: Mac = [u16::MAX; 3];
const SOURCE_MAC_AT: u32 = size_of::<Mac>() as u32;

#[map]
static GUESTS: HashMap<u32, Guest> = HashMap::pinned(MAX_GUESTS, BPF_F_NO_PREALLOC);

#[map]
static MACS: HashMap<u32, Mac> = HashMap::pinned(MAX_GUESTS, BPF_F_NO_PREALLOC);

// A trie takes no memory on a node without routed addresses.
#[map]
static HEARD: LpmTrie<Tag, u8> = LpmTrie::pinned(u32::MAX, 0);

/// A neighbour advertisement, from the start of its IP header.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Advertisement {
    ip: Ipv6,
    type_and_code: [u8; 2],
    checksum: u16,
    flags: [u8; 4],
    target: Address,
    option: [u8; 2],
    mac: [u8; 6],
}

/// Prepares the redirect into the pod. Until the guest has spoken, the frame goes to everyone there.
#[inline(always)]
pub(crate) fn deliver(skb: &Skb, veth: u32) -> Result<(), Reason> {
    // SAFETY: the memory stays a `Mac` while the program runs, and any bytes are a valid one.
    let guest = unsafe { MACS.get(veth) }.map_or(BROADCAST, |mac| *mac);
    skb.set_macs([guest, cast(ROUTER_MAC)]).then_some(()).ok_or(Reason::Truncated)?;
    skb.redirect_to_peer(veth);
    Ok(())
}

/// Prepares the redirect that has the packet arrive on the router link.
#[inline(always)]
pub(crate) fn hand_to_stack(skb: &Skb, router: u32) -> Result<(), Reason> {
    skb.store(0, &ROUTER_MAC)?;
    skb.redirect_to_ingress(router);
    Ok(())
}

/// Only frames that are surely the guest's may call this: the pod's bridge and its ports have MACs of their own.
#[inline(never)]
pub(crate) fn learn_mac(skb: &Skb) {
    let (veth, Ok(mac)) = (skb.interface(), skb.load::<Mac>(SOURCE_MAC_AT)) else { return };
    // SAFETY: as in `deliver`.
    if unsafe { MACS.get(veth) }.is_none_or(|&[a, b, c]| (a ^ mac[0]) | (b ^ mac[1]) | (c ^ mac[2]) != 0) {
        // It fails only for want of memory.
        let _ = MACS.insert(veth, mac, 0);
    }
}

/// Notes that the guest uses this binding's address.
#[inline(never)]
pub(crate) fn hear(skb: &Skb, binding: Tag) {
    learn_mac(skb);
    let key = Key::new(Tag::BITS, binding);
    if HEARD.get(&key).is_none() {
        let _ = HEARD.insert(&key, 0, 0);
    }
}

#[inline(always)]
fn guest(skb: &Skb) -> Option<&'static Guest> {
    // SAFETY: as in `deliver`.
    unsafe { GUESTS.get(skb.interface()) }
}

#[inline(always)]
fn own_binding(skb: &Skb, address: [u16; 2]) -> Option<Tag> {
    maps::binding(&Address::v4(cast(address))).filter(|it| it.pod == skb.interface()).map(|it| it.tag)
}

/// Keeps routed addresses out of the pod network's ARP, whose port security or proxy would get them wrong.
#[inline(always)]
pub(crate) fn handle_arp(skb: &Skb) -> Option<Verdict> {
    let mut arp: Arp = skb.load(ETHERNET_LEN).ok()?;
    if guest(skb).is_some_and(|it| it.ipv4 == Address::v4(cast(arp.sender))) {
        learn_mac(skb);
    }
    let sender = own_binding(skb, arp.sender);
    sender.inspect(|&binding| hear(skb, binding));
    if cast::<_, u32>(arp.target) == cast(ROUTER_IPV4) {
        if arp.operation != Arp::REQUEST {
            return Some(Verdict::Drop);
        }
        (arp.operation, arp.target, arp.target_mac) = (Arp::REPLY, arp.sender, arp.sender_mac);
        (arp.sender, arp.sender_mac) = (cast(ROUTER_IPV4), cast(ROUTER_MAC));
        return Some(answer(skb, skb.store(ETHERNET_LEN, &arp)));
    }
    if own_binding(skb, arp.target).is_some() {
        return Some(Verdict::Drop);
    }
    // A guest asks for its usual gateway from the source of the packet that waits.
    sender?;
    arp.sender = cast(guest(skb)?.ipv4.0[3]);
    skb.store(ETHERNET_LEN, &arp).is_err().then_some(Verdict::Drop)
}

/// Does for neighbour discovery what `handle_arp` does, and answers router solicitations.
#[inline(always)]
pub(crate) fn handle_discovery(skb: &Skb, packet: &Packet, has_routed_source: bool) -> Option<Verdict> {
    let unanswered = has_routed_source.then_some(Verdict::Drop);
    let Some(guest) =
        guest(skb).filter(|it| it.advertisement_len != 0 && packet.is_v6 && !packet.has_options)
    else {
        return unanswered;
    };
    let at = ETHERNET_LEN + size_of::<Ipv6>() as u32;
    match skb.load::<u8>(at) {
        Ok(icmpv6::ROUTER_SOLICITATION) if skb.mark() == mark::SOLICITED => {
            skb.set_mark(0);
            unanswered
        }
        Ok(icmpv6::ROUTER_SOLICITATION) => Some(answer(skb, advertise_router(skb, guest))),
        Ok(icmpv6::NEIGHBOUR_SOLICITATION) if is_for_router(skb, at + ICMP_LEN) => {
            Some(answer(skb, advertise_neighbour(skb, &packet.source)))
        }
        Ok(icmpv6::NEIGHBOUR_SOLICITATION) if has_routed_source && guest.ipv6 != Address::NONE => {
            rewrite::address(skb, packet, Side::Source, &guest.ipv6).is_err().then_some(Verdict::Drop)
        }
        _ => unanswered,
    }
}

#[inline(never)]
fn is_for_router(skb: &Skb, target_at: u32) -> bool {
    skb.load(target_at).is_ok_and(|target: Address| target == ROUTER_IPV6)
}

/// Sends a frame that was `built` in place back to the host that asked.
#[inline(always)]
fn answer(skb: &Skb, built: Result<(), Reason>) -> Verdict {
    if built.and_then(|()| turn_round(skb)).is_ok() { Verdict::Redirect } else { Verdict::Drop }
}

#[inline(never)]
fn turn_round(skb: &Skb) -> Result<(), Reason> {
    let asker: Mac = skb.load(SOURCE_MAC_AT)?;
    skb.store(0, &[asker, cast(ROUTER_MAC)])?;
    skb.take_for_host();
    skb.redirect_to_peer(skb.interface());
    Ok(())
}

#[inline(never)]
fn advertise_router(skb: &Skb, guest: &Guest) -> Result<(), Reason> {
    // The pod network may have a router too.
    skb.set_mark(mark::SOLICITED);
    skb.copy_to_ingress();
    skb.set_mark(0);
    let asker: Mac = skb.load(SOURCE_MAC_AT)?;
    skb.resize(size_of_val(&guest.advertisement) as u32)?;
    skb.store(0, &guest.advertisement)?;
    skb.store(SOURCE_MAC_AT, &asker)?;
    skb.resize(guest.advertisement_len)
}

#[inline(never)]
fn advertise_neighbour(skb: &Skb, asker: &Address) -> Result<(), Reason> {
    const LEN: u32 = (size_of::<Advertisement>() - size_of::<Ipv6>()) as u32;
    const ROUTER_SOLICITED_OVERRIDE: [u8; 4] = [0xe0, 0, 0, 0];
    const TARGET_MAC: [u8; 2] = [2, 1];
    let mut reply = Advertisement {
        ip: Ipv6 {
            version_and_class: 0x6000_u16.to_be(),
            flow_label: 0,
            payload_len: (LEN as u16).to_be(),
            next_header: protocol::ICMPV6,
            hop_limit: u8::MAX,
            source: ROUTER_IPV6,
            destination: *asker,
        },
        type_and_code: [icmpv6::NEIGHBOUR_ADVERTISEMENT, 0],
        checksum: 0,
        flags: ROUTER_SOLICITED_OVERRIDE,
        target: ROUTER_IPV6,
        option: TARGET_MAC,
        mac: ROUTER_MAC,
    };
    // The pseudo-header is the two addresses, which follow the first two words, the length and the protocol.
    let [_, _, summed @ ..] = bytemuck::cast_ref::<_, [u32; 18]>(&reply);
    let rest = (LEN + u32::from(protocol::ICMPV6)).to_be();
    reply.checksum = !checksum::sum(&[checksum::sum(summed).into(), rest]);
    skb.resize(ETHERNET_LEN + size_of::<Advertisement>() as u32)?;
    skb.store(ETHERNET_LEN, &reply)
}
