//! Each CPU's copies of the bindings, backends and filter rules that it has lately used, which spare it a call into the kernel.

use aya_ebpf::{macros::map, maps::PerCpuArray};
use bytemuck::{Pod, Zeroable};
use mooring_ebpf::{Address, Arrays, Backend, Binding, Port, Subject, Tag};

use crate::{
    cpu_cache::{self, Cached},
    maps::{self, FlowTable},
    next_hop::NextHop,
};

/// A binding, as packets that arrive on one interface use it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct RecentBinding {
    pub(crate) binding: Binding,
    /// From an uplink to the backend, or from the backend to the peers that share a route. Its MTU is zero until it is known.
    pub(crate) hop: NextHop,
}

impl RecentBinding {
    #[inline(always)]
    fn start(&mut self, binding: &Binding) {
        (self.binding, self.hop) = (*binding, NextHop::zeroed());
    }
}

#[map]
static RECENT_BINDINGS: PerCpuArray<Cached<3, RecentBinding>> =
    PerCpuArray::with_max_entries(cpu_cache::SLOTS, 0);

#[map]
static RECENT_BACKENDS: PerCpuArray<Cached<3, Backend>> = PerCpuArray::with_max_entries(cpu_cache::SLOTS, 0);

#[map]
static RECENT_PORTS: PerCpuArray<Cached<2, u64>> = PerCpuArray::with_max_entries(cpu_cache::SLOTS, 0);

#[inline(always)]
fn key(address: &Address, ingress: u32) -> Option<[u64; 3]> {
    let [high, low]: [u64; 2] = bytemuck::cast(*address);
    Some([high, low, u64::from(FlowTable.globals()?.generation.get()) << 32 | u64::from(ingress)])
}

/// The next call may overwrite the result, so finish with it first.
#[inline(always)]
pub(crate) fn binding(public: &Address, ingress: u32) -> Option<&'static mut RecentBinding> {
    cpu_cache::get_or_insert(
        &RECENT_BINDINGS,
        &key(public, ingress)?,
        |_| true,
        |recent| copy_binding(public, recent),
    )
}

#[inline(never)]
fn copy_binding(public: &Address, recent: &mut RecentBinding) -> bool {
    maps::binding(public).map(|binding| recent.start(binding)).is_some()
}

/// As `binding`, for a routed address or any address of a routed prefix.
#[inline(always)]
pub(crate) fn routed(address: &Address, ingress: u32) -> Option<&'static mut RecentBinding> {
    maps::hints()?.may_be_ours(&address.site()).then_some(())?;
    let copy = |recent: &mut RecentBinding| copy_routed(address, recent);
    cpu_cache::get_or_insert(&RECENT_BINDINGS, &key(address, ingress)?, |_| true, copy)
}

#[inline(never)]
fn copy_routed(address: &Address, recent: &mut RecentBinding) -> bool {
    maps::routed(address).map(|binding| recent.start(binding)).is_some()
}

/// As `binding`.
#[inline(always)]
pub(crate) fn backend(address: &Address) -> Option<&'static Backend> {
    let copy = |backend: &mut Backend| maps::backend(address).map(|found| *backend = *found).is_some();
    cpu_cache::get_or_insert(&RECENT_BACKENDS, &key(address, 0)?, |_| true, copy).map(|backend| &*backend)
}

/// A filter's tag is a digest of its rules, so the answer never changes.
#[inline(always)]
pub(crate) fn is_port_open(filter: Tag, protocol: u8, port: Port) -> bool {
    // Only "yes" is kept, since a filter's rules may have gone before the last packet that names it.
    let look_up = |_: &mut u64| maps::filter_contains(filter, Subject::Port { protocol, port });
    cpu_cache::get_or_insert(
        &RECENT_PORTS,
        &[filter.0, u64::from(protocol) << 16 | u64::from(port.0)],
        |_| true,
        look_up,
    )
    .is_some()
}
