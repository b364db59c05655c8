//! The kernel's packet buffer, behind safe calls.
//!
//! Under the kernel's speculation mitigations a call costs more than anything that these programs
//! compute, so the path of an established flow reaches bytes by pointer and is inlined. Other
//! writes go by helpers: a program that writes by pointer copies every shared packet that it
//! sees, and `backend_egress` sees many that are not ours.

use aya_ebpf::{
    bindings::{__sk_buff, BPF_F_INGRESS, BPF_F_RECOMPUTE_CSUM},
    helpers,
    programs::TcContext,
};
use bytemuck::Pod;
use mooring_ebpf::{Reason, headers::ETHERNET_LEN};

use crate::checksum::Delta;

const PACKET_HOST: u32 = 0;

pub(crate) struct Skb(TcContext);

impl Skb {
    #[inline(always)]
    pub(crate) fn new(context: TcContext) -> Self {
        Self(context)
    }

    #[inline(always)]
    pub(crate) fn as_ptr(&self) -> *mut __sk_buff {
        self.0.skb.skb
    }

    #[inline(always)]
    fn field(&self, pick: impl FnOnce(&__sk_buff) -> &u32) -> u32 {
        // SAFETY: the context is valid for the whole run. Volatile, because the
        // verifier accepts only whole loads of single fields.
        unsafe { core::ptr::read_volatile(pick(&*self.as_ptr())) }
    }

    #[inline(always)]
    pub(crate) fn ip_len(&self) -> u32 {
        self.field(|skb| &skb.len) - ETHERNET_LEN
    }

    /// The type of an untagged frame. A tagged one belongs to a VLAN interface, which has its own hooks.
    #[inline(always)]
    pub(crate) fn ether_type(&self) -> Option<u16> {
        (self.field(|skb| &skb.vlan_present) == 0)
            .then(|| u16::from_be(self.field(|skb| &skb.protocol) as u16))
    }

    /// Whether the frame was sent to this interface's own MAC.
    #[inline(always)]
    pub(crate) fn is_for_host(&self) -> bool {
        self.field(|skb| &skb.pkt_type) == PACKET_HOST
    }

    /// Has the next interface take the frame for its own, whatever the last one took it for.
    #[inline(always)]
    pub(crate) fn take_for_host(&self) {
        // It refuses only types that no received frame has.
        let _ = self.0.change_type(PACKET_HOST);
    }

    /// Prepares to have the frame arrive at the far end of a veth. It happens only if the program's verdict says so.
    #[inline(always)]
    pub(crate) fn redirect_to_peer(&self, veth: u32) {
        // SAFETY: the helper takes no pointer.
        unsafe { helpers::bpf_redirect_peer(veth, 0) };
    }

    /// The same, for an interface of the node.
    #[inline(always)]
    pub(crate) fn redirect_to_ingress(&self, interface: u32) {
        // SAFETY: the helper takes no pointer.
        unsafe { helpers::bpf_redirect(interface, BPF_F_INGRESS.into()) };
    }

    /// Has a copy arrive on this interface again, if there is memory for one.
    #[inline(always)]
    pub(crate) fn copy_to_ingress(&self) {
        let _ = self.0.clone_redirect(self.interface(), BPF_F_INGRESS.into());
    }

    #[inline(always)]
    pub(crate) fn resize(&self, len: u32) -> Result<(), Reason> {
        // SAFETY: the context is valid, and no pointer into the packet outlives the call that made it.
        let status = unsafe { helpers::bpf_skb_change_tail(self.as_ptr(), len, 0) };
        if status == 0 { Ok(()) } else { Err(Reason::Exhausted) }
    }

    #[inline(always)]
    pub(crate) fn interface(&self) -> u32 {
        self.field(|skb| &skb.ifindex)
    }

    /// The payload size of each segment, if the packet stands for several; else zero.
    #[inline(always)]
    pub(crate) fn segment_size(&self) -> u32 {
        self.field(|skb| &skb.gso_size)
    }

    #[inline(always)]
    pub(crate) fn mark(&self) -> u32 {
        self.field(|skb| &skb.mark)
    }

    #[inline(always)]
    pub(crate) fn set_mark(&self, mark: u32) {
        self.0.set_mark(mark);
    }

    #[inline(always)]
    pub(crate) fn load<T: Pod>(&self, at: u32) -> Result<T, Reason> {
        match self.linear::<T>(at) {
            // SAFETY: the bytes are in the packet, and any are a valid `T`.
            Some(bytes) => Ok(unsafe { bytes.read_volatile() }),
            None => self.0.load(at as usize).map_err(|_| Reason::Truncated),
        }
    }

    /// Looks at the start of the IP header, if it is in the packet's unpaged part.
    #[inline(always)]
    pub(crate) fn with_ip_header<T: Pod, R>(&self, look: impl FnOnce(&T) -> R) -> Option<R> {
        // SAFETY: the bytes are in the packet, any are a valid `T`, and `look` calls nothing that moves them.
        self.linear::<T>(ETHERNET_LEN).map(|header| look(unsafe { &*header }))
    }

    /// Changes the start of the IP header in place. The caller updates the checksums.
    #[inline(always)]
    pub(crate) fn edit_ip_header<T: Pod>(&self, edit: impl FnOnce(&mut T)) -> Result<(), Reason> {
        let header = match self.linear::<T>(ETHERNET_LEN) {
            Some(header) => header,
            None => {
                written(self.0.pull_data(ETHERNET_LEN + size_of::<T>() as u32))?;
                self.linear(ETHERNET_LEN).ok_or(Reason::Truncated)?
            }
        };
        // SAFETY: the bytes are in the packet, any are a valid `T`, and `edit` calls nothing that moves them.
        edit(unsafe { &mut *header });
        Ok(())
    }

    /// Sets the frame's destination and source. False if the header is not in the linear data.
    #[inline(always)]
    pub(crate) fn set_macs(&self, macs: [[u16; 3]; 2]) -> bool {
        // SAFETY: the bytes are in the packet.
        self.linear::<[[u16; 3]; 2]>(0).map(|header| unsafe { header.write(macs) }).is_some()
    }

    /// Points at a `T` in the packet's unpaged part. Drivers align the IP header, or the CPU does not mind.
    #[inline(always)]
    fn linear<T>(&self, at: u32) -> Option<*mut T> {
        // A byte-sized offset gives the verifier the bound that it needs.
        let first = self.field(|skb| &skb.data) as usize + usize::from(u8::try_from(at).ok()?);
        (first + size_of::<T>() <= self.field(|skb| &skb.data_end) as usize).then_some(first as *mut T)
    }

    /// Updates the sum that the network card may have taken over the whole packet.
    #[inline(always)]
    pub(crate) fn update_nic_checksum(&self, delta: Delta) {
        // SAFETY: the context is valid. It fails only where the card took no such sum.
        unsafe { helpers::bpf_csum_update(self.as_ptr(), u64::from(delta) as u32) };
    }

    /// Writes bytes whose change a checksum in the packet will cancel.
    #[inline(always)]
    pub(crate) fn store<T: Pod>(&self, at: u32, value: &T) -> Result<(), Reason> {
        written(self.0.store(at as usize, value, 0))
    }

    /// Writes bytes and updates the sum that the network card took over the whole packet.
    #[inline(always)]
    pub(crate) fn store_with_nic_checksum<T: Pod>(&self, at: u32, value: &T) -> Result<(), Reason> {
        written(self.0.store(at as usize, value, BPF_F_RECOMPUTE_CSUM.into()))
    }

    #[inline(always)]
    pub(crate) fn update_l3_checksum(&self, at: u32, delta: Delta) -> Result<(), Reason> {
        written(self.0.l3_csum_replace(at as usize, 0, delta.into(), 0))
    }

    /// The kernel knows whether the field holds a whole checksum or only the seed of an offloaded one.
    #[inline(always)]
    pub(crate) fn update_l4_checksum(&self, at: u32, delta: Delta, flags: u32) -> Result<(), Reason> {
        written(self.0.l4_csum_replace(at as usize, 0, delta.into(), flags.into()))
    }
}

/// Offsets are checked on parsing, so a write fails only for want of memory.
#[inline(always)]
fn written<E>(result: Result<(), E>) -> Result<(), Reason> {
    result.map_err(|_| Reason::Exhausted)
}
