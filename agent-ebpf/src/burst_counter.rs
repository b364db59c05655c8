//! The burst counter's programs. They change no packet, and only count what nftables misses of the
//! addresses that it counts: it takes an offloaded burst for one packet with one set of headers.

#![no_std]
#![no_main]

use core::mem::offset_of;

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, tcx_action_base::TCX_NEXT},
    macros::{classifier, map},
    maps::{HashMap, LpmTrie, LruHashMap, lpm_trie::Key},
    programs::TcContext,
};
use mooring_ebpf::{
    Address, MAX_ADDRESSES, Segments, Shared, Traffic,
    headers::{ETHERNET_LEN, ETHERTYPE_IPV4, ETHERTYPE_IPV6, Ipv4, Ipv6, UDP_LEN, offset},
    protocol,
};

#[map]
static SEGMENTS: HashMap<Address, Counts> = HashMap::pinned(MAX_ADDRESSES, BPF_F_NO_PREALLOC);

#[map]
static INSIDE: LpmTrie<Address, u8> = LpmTrie::pinned(u32::MAX, 0);

/// The bursts that have lately arrived for a public address. The stack may take in a whole batch before it forwards one.
#[map]
static ARRIVALS: LruHashMap<Identity, Arrival> = LruHashMap::with_max_entries(16_384, 0);

/// An inbound burst counts only once it has passed the filter and the node's policy, but by then has lost its public address.
#[classifier]
fn burst_arrives(context: TcContext) -> i32 {
    if let Some(Burst { identity, source, destination, .. }) = Burst::read(&context)
        && Counts::of(&destination, &source).is_some()
    {
        // It fails only for want of memory.
        let _ = ARRIVALS.insert(identity, Arrival { client: source, public: destination, exit: 0 }, 0);
    }
    TCX_NEXT
}

#[classifier]
fn burst_delivered(context: TcContext) -> i32 {
    if let Some(burst) = Burst::read(&context)
        // SAFETY: the memory stays an `Arrival` while the program runs, and any bytes are a valid one.
        && let Some(Arrival { client, public, exit }) = ARRIVALS.get_ptr_mut(burst.identity).map(|it| unsafe { &mut *it })
        // kube-proxy's masquerade or hairpin SNAT may have replaced the client.
        && (*client == burst.source || is_inside(&burst.source))
        && (*exit == 0 || *exit == burst.interface)
        && let Some(counts) = Counts::of(public, client)
    {
        *exit = burst.interface;
        add(&counts.inbound, client, burst.missed);
    }
    TCX_NEXT
}

#[classifier]
fn burst_leaves(context: TcContext) -> i32 {
    if let Some(burst) = Burst::read(&context)
        && let Some(counts) = Counts::of(&burst.source, &burst.destination)
    {
        add(&counts.outbound, &burst.destination, burst.missed);
    }
    TCX_NEXT
}

/// What tells a burst from others, and NAT leaves alone.
#[repr(C)]
#[derive(Clone, Copy)]
struct Identity {
    /// The interface that it came in by, so that no burst of the node or of its pods passes for a client's.
    ingress: u32,
    /// IPv4's identification, or the end of IPv6's flow label.
    label: u32,
    len: u32,
    /// TCP's two sequence numbers, or the start of UDP's payload.
    sample: [u32; 2],
}

struct Arrival {
    client: Address,
    public: Address,
    /// The interface that has counted it, if any. It may pass a second, such as a macvlan's parent.
    exit: u32,
}

struct Burst {
    identity: Identity,
    interface: u32,
    source: Address,
    destination: Address,
    missed: Traffic,
}

impl Burst {
    #[inline(always)]
    fn read(context: &TcContext) -> Option<Self> {
        // SAFETY: the context is valid for the whole run.
        let skb = unsafe { &*context.skb.skb };
        // A tagged frame belongs to a VLAN interface, which has its own hooks.
        if skb.gso_size == 0 || skb.vlan_present != 0 {
            return None;
        }
        let (source, destination, label, protocol, ip_len) = match u16::from_be(skb.protocol as u16) {
            ETHERTYPE_IPV4 => {
                let ip: Ipv4 = context.load(ETHERNET_LEN as usize).ok()?;
                (Address::v4(ip.source), Address::v4(ip.destination), ip.id, ip.protocol, ip.header_len())
            }
            ETHERTYPE_IPV6 => {
                let ip: Ipv6 = context.load(ETHERNET_LEN as usize).ok()?;
                // A mapped address must not pass for the IPv4 address that it spells.
                (!ip.source.is_v4() && !ip.destination.is_v4()).then_some(())?;
                (ip.source, ip.destination, ip.flow_label, ip.next_header, size_of::<Ipv6>() as u32)
            }
            _ => return None,
        };
        let at = |offset: u32| (ETHERNET_LEN + ip_len + offset) as usize;
        let (transport_len, sample_at) = match protocol {
            protocol::TCP => {
                let words = context.load::<u8>(at(offset::TCP_HEADER_WORDS)).ok()? >> 4;
                (u32::from(words) * 4, at(offset::TCP_SEQUENCE))
            }
            protocol::UDP => (UDP_LEN, at(UDP_LEN)),
            _ => return None,
        };
        let len = skb.len - ETHERNET_LEN;
        let sample = context.load(sample_at).unwrap_or_default();
        Some(Self {
            identity: Identity { ingress: skb.ingress_ifindex, label: label.into(), len, sample },
            interface: skb.ifindex,
            source,
            destination,
            missed: Traffic::of_later_headers(len, ip_len + transport_len, skb.gso_size),
        })
    }
}

#[inline(always)]
fn is_inside(peer: &Address) -> bool {
    INSIDE.get(Key::new(128, *peer)).is_some()
}

/// A `Segments`, as the programs of all CPUs see it at once.
#[repr(C)]
struct Counts {
    holder: u32,
    has_fast_path: u32,
    inbound: ByScope,
    outbound: ByScope,
}

/// Packets and bytes, with external peers and with internal ones.
type ByScope = [[Shared<u64>; 2]; 2];

const _: () = {
    assert!(size_of::<Counts>() == size_of::<Segments>());
    assert!(offset_of!(Counts, has_fast_path) == offset_of!(Segments, has_fast_path));
    assert!(offset_of!(Counts, inbound) == offset_of!(Segments, inbound));
    assert!(offset_of!(Counts, outbound) == offset_of!(Segments, outbound));
};

impl Counts {
    /// Those of an address, unless its traffic with this peer is left to the fast path.
    #[inline(always)]
    fn of(public: &Address, peer: &Address) -> Option<&'static Self> {
        // SAFETY: the memory stays a `Counts` while the program runs, and only its `Shared` words change.
        let counts = unsafe { SEGMENTS.get(public) }?;
        (counts.has_fast_path == 0 || is_inside(peer)).then_some(counts)
    }
}

#[inline(always)]
fn add(scopes: &ByScope, peer: &Address, missed: Traffic) {
    let [packets, bytes] = &scopes[usize::from(is_inside(peer))];
    packets.add(missed.packets.cast_signed());
    bytes.add(missed.bytes.cast_signed());
}

/// Unreachable: the verifier refuses a program that could get here.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
