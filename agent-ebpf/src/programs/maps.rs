//! The maps, and the lookups that only read them. The agent sizes the flow table's two arrays.

use aya_ebpf::{
    bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC},
    macros::map,
    maps::{Array, DevMapHash, HashMap, LpmTrie, PerCpuArray, PerCpuHashMap, lpm_trie::Key},
};
use mooring_ebpf::{
    Address, Arrays, Backend, Binding, Bucket, Counters, Cursor, DropKey, EgressKey, EgressRule, Globals,
    Hints, Limiter, MAX_ADDRESSES, Port, PortRule, Reason, Record, Rule, Share, Slot, Subject, Tag, Traffic,
};

use crate::{
    cpu_cache::{self, Cached},
    next_hop::FibKey,
    packet::Packet,
};

#[map]
static BINDINGS: HashMap<Address, Binding> = HashMap::pinned(MAX_ADDRESSES, BPF_F_NO_PREALLOC);

#[map]
static BACKENDS: HashMap<Address, Backend> = HashMap::pinned(MAX_ADDRESSES, BPF_F_NO_PREALLOC);

// A trie takes memory only for what it holds, and the API's limits bound that.
#[map]
static RULES: LpmTrie<Rule, u8> = LpmTrie::pinned(u32::MAX, 0);

#[map]
static PORT_RULES: LpmTrie<Rule, PortRule> = LpmTrie::pinned(u32::MAX, 0);

// A hash table would take memory from the start, and have a limit that tenants share.
#[map]
static EGRESS: LpmTrie<EgressKey, EgressRule> = LpmTrie::pinned(u32::MAX, 0);

#[map]
static INSIDE: LpmTrie<Address, u8> = LpmTrie::pinned(u32::MAX, 0);

#[map]
static PREFIXES: LpmTrie<Address, Address> = LpmTrie::pinned(u32::MAX, 0);

#[map]
static RECENT_PEERS: PerCpuArray<Cached<2, u64>> = PerCpuArray::with_max_entries(cpu_cache::SLOTS, 0);

#[map]
static PODS: DevMapHash = DevMapHash::pinned(MAX_ADDRESSES, 0);

#[map]
static UPLINKS: HashMap<u32, u8> = HashMap::pinned(4096, BPF_F_NO_PREALLOC);

// Twice the addresses: a new holder's entry is made before the old one's goes.
#[map]
static COUNTERS: PerCpuHashMap<Tag, Counters> = PerCpuHashMap::pinned(2 * MAX_ADDRESSES, BPF_F_NO_PREALLOC);

// Only a binding that sends such a burst gets an entry.
#[map]
static SEGMENTS: PerCpuHashMap<Tag, Traffic> = PerCpuHashMap::pinned(2 * MAX_ADDRESSES, BPF_F_NO_PREALLOC);

#[map]
static DROPS: PerCpuHashMap<DropKey, u64> = PerCpuHashMap::pinned(MAX_ADDRESSES, BPF_F_NO_PREALLOC);

#[map]
static LIMITERS: HashMap<Tag, Limiter> = HashMap::pinned(MAX_ADDRESSES, BPF_F_NO_PREALLOC);

#[map]
static GLOBALS: Array<Globals> = Array::pinned(1, BPF_F_MMAPABLE);

#[map]
static BUCKETS: Array<Bucket> = Array::pinned(1, BPF_F_MMAPABLE);

#[map]
static RECORDS: Array<Record> = Array::pinned(1, BPF_F_MMAPABLE);

#[map]
static SHARES: Array<Share> = Array::pinned(Slot::COUNT, BPF_F_MMAPABLE);

/// The flow table. The verifier inlines a lookup in an array, so none of these makes a call.
pub(crate) struct FlowTable;

impl Arrays for FlowTable {
    #[inline(always)]
    fn globals(&self) -> Option<&Globals> {
        GLOBALS.get(0)
    }

    #[inline(always)]
    fn bucket(&self, index: u32) -> Option<&Bucket> {
        BUCKETS.get(index)
    }

    #[inline(always)]
    fn record(&self, way: u32) -> Option<&Record> {
        RECORDS.get(way)
    }

    #[inline(always)]
    fn share(&self, slot: Slot) -> Option<&Share> {
        SHARES.get(slot.0.into())
    }
}

/// A program's working memory. On the stack, the verifier would follow every combination
/// of these fields through the whole program, and give up.
pub(crate) struct Scratch {
    pub(crate) packet: Packet,
    /// The packet that an ICMP error is about.
    pub(crate) inner: Packet,
    pub(crate) flow: Cursor,
    pub(crate) alias: Cursor,
    pub(crate) route: FibKey,
    /// The datagram whose first fragment this CPU allowed last, until its last fragment.
    pub(crate) datagram: Datagram,
}

impl Scratch {
    /// Makes the compiler read the fields again from here on, and not keep copies of them on the stack.
    #[inline(always)]
    pub(crate) fn reload(&mut self) -> &mut Self {
        core::hint::black_box(self)
    }
}

#[map]
static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(1, 0);

/// Runs `work` on this CPU's working memory, which still holds the last packet.
#[inline(always)]
pub(crate) fn with_scratch<T>(work: impl FnOnce(&mut Scratch) -> T) -> Option<T> {
    // SAFETY: one program runs on a CPU at a time and calls this once, and all zeroes are a `Scratch`.
    Some(work(unsafe { &mut *SCRATCH.get_ptr_mut(0)? }))
}

#[derive(PartialEq)]
pub(crate) struct Datagram {
    pub(crate) binding: Tag,
    pub(crate) source: Address,
    pub(crate) id: u32,
}

#[inline(always)]
pub(crate) fn hints() -> Option<&'static Hints> {
    FlowTable.globals().map(|globals| &globals.hints)
}

#[inline(always)]
pub(crate) fn binding(public: &Address) -> Option<&'static Binding> {
    // SAFETY: the memory stays a `Binding` while the program runs, and any bytes are a valid one.
    unsafe { BINDINGS.get(public) }
}

/// The binding of a routed address, or of the prefix that holds it.
#[inline(always)]
pub(crate) fn routed(address: &Address) -> Option<&'static Binding> {
    binding(address).or_else(|| binding(PREFIXES.get(Key::new(128, *address))?))
}

#[inline(never)]
pub(crate) fn is_in(address: &Address, routed_binding: &Binding) -> bool {
    routed(address).is_some_and(|found| found.tag == routed_binding.tag)
}

#[inline(always)]
pub(crate) fn backend(address: &Address) -> Option<&'static Backend> {
    // SAFETY: as in `binding`.
    unsafe { BACKENDS.get(address) }
}

/// The veth binding: a pod is gone once the kernel has removed its veth from `PODS`.
#[inline(always)]
pub(crate) fn is_gone(pod: u32) -> bool {
    pod != 0 && PODS.get_ifindex(pod).is_none()
}

#[inline(always)]
pub(crate) fn is_uplink(interface: &u32) -> bool {
    UPLINKS.get_ptr(interface).is_some()
}

#[inline(always)]
pub(crate) fn is_hairpin(peer: &Address) -> bool {
    if hints().is_some_and(|hints| !hints.may_be_hairpin(peer)) {
        return false;
    }
    is_in_hairpin_cidr(peer)
}

#[inline(never)]
fn is_in_hairpin_cidr(peer: &Address) -> bool {
    let look_up = |found: &mut u64| {
        *found = INSIDE.get(Key::new(128, *peer)).is_some().into();
        true
    };
    cpu_cache::get_or_insert(&RECENT_PEERS, &bytemuck::cast(*peer), |_| true, look_up)
        .is_none_or(|found| *found != 0)
}

#[inline(always)]
pub(crate) fn filter_contains(filter: Tag, subject: Subject) -> bool {
    RULES.get(Key::new(Rule::BITS, Rule::new(filter, subject))).is_some()
}

#[inline(always)]
pub(crate) fn port_rule(filter: Tag, protocol: u8, port: Port) -> Option<&'static PortRule> {
    PORT_RULES.get(Key::new(Rule::BITS, Rule::new(filter, Subject::Port { protocol, port })))
}

#[inline(always)]
pub(crate) fn egress_rule(backend: &Address, list: u16, place: u16) -> Option<&'static EgressRule> {
    EGRESS.get(Key::new(EgressKey::BITS, EgressKey { backend: *backend, list, place }))
}

#[inline(always)]
pub(crate) fn limiter(binding: Tag) -> Option<&'static Limiter> {
    // SAFETY: as in `binding`.
    unsafe { LIMITERS.get(binding) }
}

#[inline(always)]
pub(crate) fn count(binding: Tag, update: impl FnOnce(&mut Counters)) {
    if let Some(counters) = COUNTERS.get_ptr_mut(binding) {
        // SAFETY: the value is this CPU's own, and nothing else runs here meanwhile.
        update(unsafe { &mut *counters });
    }
}

#[inline(never)]
pub(crate) fn count_segments(binding: Tag, packets: u64, bytes: u64) {
    // SAFETY: as in `count`.
    let earlier = unsafe { SEGMENTS.get(binding) }.copied().unwrap_or(Traffic { packets: 0, bytes: 0 });
    // It writes only this CPU's value, and fails only for want of memory.
    let _ = SEGMENTS.insert(
        binding,
        Traffic { packets: earlier.packets + packets, bytes: earlier.bytes + bytes },
        0,
    );
}

#[inline(always)]
pub(crate) fn count_drop(binding: Tag, reason: Reason, packets: u64) {
    count(binding, |counters| {
        // The volatile read keeps the bounds check that the verifier needs to see.
        // SAFETY: the pointer is to a local.
        let index = unsafe { core::ptr::read_volatile(&(reason as usize)) };
        match counters.drops.get_mut(index) {
            Some(drops) => *drops += packets,
            None => count_drop_apart(binding, reason, packets),
        }
    });
}

#[inline(never)]
fn count_drop_apart(binding: Tag, reason: Reason, packets: u64) {
    let key = DropKey::new(binding, reason);
    match DROPS.get_ptr_mut(key) {
        // SAFETY: as in `count`.
        Some(drops) => unsafe { *drops += packets },
        // It fails only for want of memory.
        None => _ = DROPS.insert(key, packets, 0),
    }
}
