//! The filters, applied to conntrack's open flows. The eBPF programs apply them to their own.

use std::{collections::BTreeMap, net::IpAddr};

use mooring_api::{
    filter::{Call, Protocol, Refusal},
    inspect::{Flow, Opener},
};
use mooring_ebpf::{ct_mark, protocol};

use crate::plan::Bindings;

pub(super) struct Filters<'a> {
    bindings: &'a Bindings,
    /// By backend. A workload on this node is filtered as the address that it leaves from.
    primaries: BTreeMap<IpAddr, IpAddr>,
}

impl<'a> Filters<'a> {
    pub(super) fn new(bindings: &'a Bindings) -> Self {
        let primaries = bindings.values().filter(|it| it.egress).map(|it| (it.backend, it.address));
        Self { bindings, primaries: primaries.collect() }
    }

    /// The conntrack mark that says why the flow's peer could not open it now, if it could not.
    pub(super) fn refusal(&self, flow: &Flow) -> Option<u32> {
        match self.judge(flow)? {
            Err(Refusal::SourceDenied) => Some(ct_mark::SOURCE_DENIED),
            Err(Refusal::PortClosed) => Some(ct_mark::PORT_CLOSED),
            Ok(_) => (self.is_misdirected(flow) && !self.must_restart(flow)).then_some(ct_mark::PORT_CLOSED),
        }
    }

    /// Whether to forget the flow rather than refuse it: a UDP peer may never call from another port.
    pub(super) fn must_restart(&self, flow: &Flow) -> bool {
        flow.protocol == protocol::UDP && self.is_misdirected(flow)
    }

    /// Whether the port that its peer called now leads to another.
    fn is_misdirected(&self, flow: &Flow) -> bool {
        matches!(self.judge(flow), Some(Ok(Call::Port(_, target))) if target != flow.backend.port())
    }

    /// `None` unless a peer opened it.
    fn judge(&self, flow: &Flow) -> Option<Result<Call, Refusal>> {
        let filter = &self.bindings.get(&flow.public.ip()).filter(|_| flow.opened_by == Opener::Peer)?.filter;
        let peer = flow.peer.ip();
        // A workload that calls itself is shown the address that it called, whichever it leaves from.
        let shown = self
            .bindings
            .get(&flow.shown_as.ip())
            .filter(|it| it.backend == peer && (it.address != flow.public.ip() || !it.egress_for.is_empty()));
        let source = shown.map(|it| it.address).or(self.primaries.get(&peer).copied()).unwrap_or(peer);
        let call = match Protocol::from_number(flow.protocol) {
            Some(protocol) => Call::Port(protocol, flow.public.port()),
            None if matches!(flow.protocol, protocol::ICMP | protocol::ICMPV6) => Call::Echo,
            None => Call::Other,
        };
        Some(filter.judge(source, call))
    }
}
