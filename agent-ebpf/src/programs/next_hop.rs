//! A FIB lookup's key and result, as each CPU's caches hold them.

use core::mem;

use aya_ebpf::{bindings::bpf_redir_neigh, helpers};
use bytemuck::{Pod, Zeroable};
use mooring_ebpf::{Address, Port};

use crate::skb::Skb;

pub(crate) type Mac = [u16; 3];

/// `bpf_redir_neigh` without its union.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Neighbour {
    pub(crate) family: u32,
    pub(crate) address: [u32; 4],
}

const _: () = assert!(size_of::<Neighbour>() == size_of::<bpf_redir_neigh>());

/// All that the kernel's choice of a route may depend on.
#[repr(C, align(8))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct FibKey {
    pub(crate) source: Address,
    pub(crate) destination: Address,
    /// The interface that the packet counts as arriving on.
    pub(crate) ingress: u32,
    pub(crate) ports: [Port; 2],
    pub(crate) protocol: u32,
    pub(crate) traffic_class: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct NextHop {
    pub(crate) neighbour: Neighbour,
    pub(crate) interface: u32,
    pub(crate) mtu: u32,
    /// The start of the Ethernet header, if the neighbour is known.
    pub(crate) macs: [Mac; 2],
    pub(crate) has_macs: u16,
    /// Whether a packet has gone this way since the FIB lookup.
    pub(crate) is_used: u16,
    pub(crate) is_uplink: u32,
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
