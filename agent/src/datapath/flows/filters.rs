//! The filters, applied to conntrack's open flows. The eBPF programs apply them to their own.

use std::{collections::BTreeMap, net::IpAddr};

use mooring_api::{
    filter::{Method, Protocol},
    inspect::{Flow, Opener},
};
use mooring_ebpf::{ct_mark, protocol};

use crate::plan::Bindings;

pub(super) struct Filters<'a> {
    bindings: &'a Bindings,
    /// By backend. A workload on this node is filtered as its primary.
    primaries: BTreeMap<IpAddr, IpAddr>,
}

impl<'a> Filters<'a> {
    pub(super) fn new(bindings: &'a Bindings) -> Self {
        let primaries = bindings.values().filter(|it| it.egress).map(|it| (it.backend, it.address));
        Self { bindings, primaries: primaries.collect() }
    }

    /// The conntrack mark that says why the flow's peer could not open it now, if it could not.
    pub(super) fn refusal(&self, flow: &Flow) -> Option<u32> {
        let filter = &self.bindings.get(&flow.public.ip()).filter(|_| flow.opened_by == Opener::Peer)?.filter;
        let source = self.primaries.get(&flow.peer.ip()).copied().unwrap_or(flow.peer.ip());
        if !filter.source_ranges.is_empty()
            && !filter.source_ranges.iter().any(|range| range.contains(&source))
        {
            return Some(ct_mark::SOURCE_DENIED);
        }
        let is_open = match Protocol::from_number(flow.protocol) {
            _ if filter.method == Method::WholeIP => true,
            Some(protocol) => filter.ports.iter().any(|range| range.contains(protocol, flow.public.port())),
            None => filter.allow_icmp && matches!(flow.protocol, protocol::ICMP | protocol::ICMPV6),
        };
        (!is_open).then_some(ct_mark::PORT_CLOSED)
    }
}
