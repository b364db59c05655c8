//! One public address, in the form that both datapaths program.

use std::{collections::BTreeMap, net::IpAddr};

use mooring_api::{
    Family,
    egress::EgressRule,
    filter::{Filter, PortRange},
    nat::{Entry, NATMapSpec, Workload},
    restrictions::Limits,
    routed::Allocation,
};
use mooring_ebpf::Tag;
use sha2::{Digest, Sha256};

use crate::host::Index;

/// By public address.
pub(crate) type Bindings = BTreeMap<IpAddr, Binding>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Binding {
    pub(crate) address: IpAddr,
    /// The pod IP, or for a routed address that address itself.
    pub(crate) backend: IpAddr,
    pub(crate) routed: Option<Routed>,
    /// Differs for each holder of the address.
    pub(crate) tag: Tag,
    pub(crate) workload: Tag,
    /// In the form that [`Filter::normalised`] gives.
    pub(crate) filter: Filter,
    pub(crate) egress: bool,
    /// Keyed by each rule's rank among all the egress rules of the backend.
    pub(crate) egress_for: BTreeMap<u8, EgressRule>,
    pub(crate) suspended: bool,
    /// The workload's, sorted and with no overlap.
    pub(crate) blocked_ports: Vec<PortRange>,
    /// In the form that [`Limits::normalised`] gives.
    pub(crate) limits: Limits,
    /// Whether other nodes serve it too.
    pub(crate) migrating: bool,
    pub(crate) is_traced: bool,
}

/// What only a routed address has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Routed {
    pub(crate) prefix_length: Option<u8>,
    /// Its pod's veth, the only way in and out for its packets.
    pub(crate) veth: Index,
}

impl Binding {
    pub(crate) fn new(map: &NATMapSpec, entry: &Entry, backend: IpAddr) -> Self {
        let workload = &map.workload;
        Self {
            address: entry.address,
            backend,
            routed: None,
            tag: holder_tag(workload, entry),
            workload: workload_tag(workload),
            filter: entry.filter.normalised(Family::of(entry.address)),
            egress: entry.egress,
            egress_for: entry.egress_rules(),
            suspended: entry.suspended,
            blocked_ports: map.blocked_outbound_ports(),
            limits: entry.limits.normalised(),
            migrating: false,
            is_traced: false,
        }
    }

    /// One that allows nothing and belongs to nobody, for a reader of the kernel to fill in.
    pub(crate) fn closed(address: IpAddr, backend: IpAddr) -> Self {
        let (tag, workload) = (Tag(0), Tag(0));
        Self {
            address,
            backend,
            routed: None,
            tag,
            workload,
            filter: Filter::default(),
            egress: false,
            egress_for: BTreeMap::new(),
            suspended: false,
            blocked_ports: Vec::new(),
            limits: Limits::default(),
            migrating: false,
            is_traced: false,
        }
    }

    pub(crate) fn is_routed(&self) -> bool {
        self.routed.is_some()
    }

    pub(crate) fn allocation(&self) -> Allocation {
        Allocation::new(self.address, self.routed.and_then(|it| it.prefix_length))
    }

    /// Whether flows opened under `self` may go on under `next`.
    pub(crate) fn continues_as(&self, next: &Self) -> bool {
        // nftables holds only a tag's mark.
        self.backend == next.backend && self.tag.mark() == next.tag.mark()
    }
}

pub(crate) fn select(bindings: &Bindings, is_wanted: impl Fn(&Binding) -> bool) -> Bindings {
    bindings.values().filter(|it| is_wanted(it)).map(|it| (it.address, it.clone())).collect()
}

pub(crate) fn holder_tag(Workload { namespace, uid, .. }: &Workload, entry: &Entry) -> Tag {
    tag(format!("{}/{}/{namespace}/{uid}", entry.address, entry.service.uid))
}

pub(crate) fn workload_tag(Workload { namespace, uid, .. }: &Workload) -> Tag {
    tag(format!("{namespace}/{uid}"))
}

/// Tags are stored in the kernel, so a change to this function, or to what it is given, ends every open flow.
pub(crate) fn tag(bytes: impl AsRef<[u8]>) -> Tag {
    let digest: [u64; 4] = bytemuck::cast(<[u8; 32]>::from(Sha256::digest(bytes)));
    Tag(u64::from_le(digest[0]))
}
