//! A conntrack entry, and the flow through a public address that it stands for.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use mooring_api::inspect::{Flow, FlowState, Opener};
use mooring_ebpf::protocol;
use netlink_packet_netfilter::conntrack::ConntrackAttribute;

use crate::plan::Bindings;

/// One direction of a connection. Ports mean what they do in a [`Flow`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tuple {
    pub(crate) protocol: u8,
    pub(crate) source: SocketAddr,
    pub(crate) destination: SocketAddr,
}

pub(crate) struct Connection {
    pub(crate) original: Tuple,
    pub(crate) reply: Tuple,
    pub(crate) state: FlowState,
    pub(crate) expires_in: u32,
    pub(crate) mark: u32,
    /// Whether it is TCP whose handshake or window conntrack still checks.
    pub(crate) is_strict: bool,
    /// Whether it is in another program's zone. Ours apply only to replies.
    pub(super) is_zoned: bool,
    /// What names this entry to the kernel.
    pub(super) identity: Vec<ConntrackAttribute>,
}

impl Tuple {
    pub(super) fn inverse(self) -> Self {
        Self { source: self.destination, destination: self.source, ..self }
    }

    /// A flow's packets as its backend sends them.
    pub(crate) fn from_backend(flow: &Flow) -> Self {
        Self { protocol: flow.protocol, source: flow.backend, destination: flow.shown_as }
    }

    /// The original and the reply.
    pub(super) fn of_flow(flow: &Flow) -> (Self, Self) {
        let from_peer = Self { protocol: flow.protocol, source: flow.peer, destination: flow.public };
        let from_backend = Self::from_backend(flow);
        match flow.opened_by {
            Opener::Peer => (from_peer, from_backend),
            Opener::Workload => (from_backend, from_peer),
        }
    }
}

impl Connection {
    /// Whether it goes to one of these addresses, or leaves from one.
    pub(crate) fn uses_any(&self, addresses: &BTreeSet<IpAddr>) -> bool {
        addresses.contains(&self.original.destination.ip())
            || addresses.contains(&self.reply.destination.ip())
    }

    /// The flow, if conntrack translates this connection for one of these bindings.
    pub(crate) fn flow(&self, bindings: &Bindings) -> Option<Flow> {
        let is_bound = |flow: &Flow| {
            bindings.get(&flow.public.ip()).is_some_and(|binding| binding.backend == flow.backend.ip())
        };
        self.readings().into_iter().find(is_bound)
    }

    /// The flow that it should be, if conntrack sees one of these addresses in it and
    /// does not translate that, as under cozy-proxy.
    pub(crate) fn untranslated_flow(&self, bindings: &Bindings) -> Option<Flow> {
        let mut untranslated =
            self.readings().into_iter().filter(|flow| flow.backend.ip() == flow.public.ip());
        untranslated.find_map(|flow| {
            let backend = (bindings.get(&flow.public.ip())?.backend, flow.public.port()).into();
            Some(Flow { backend, ..flow })
        })
    }

    /// Whether it has no handshake, so that it can go on from another source as a new flow.
    pub(crate) fn is_connectionless(&self) -> bool {
        !matches!(self.original.protocol, protocol::TCP | protocol::SCTP)
    }

    /// Whether it was neither translated nor answered. A VM's packets leave such entries on a node that
    /// it has migrated to before the node knows its addresses.
    pub(crate) fn is_stray(&self) -> bool {
        self.state == FlowState::Opening && self.reply == self.original.inverse()
    }

    /// Whether its destination was translated, as for a Service.
    pub(crate) fn is_redirected(&self) -> bool {
        self.original.destination.ip() != self.reply.source.ip()
    }

    /// As an inbound flow, and as an outbound one.
    fn readings(&self) -> [Flow; 2] {
        let flow = |opened_by, from_peer: Tuple, from_backend: Tuple| Flow {
            protocol: from_peer.protocol,
            peer: from_peer.source,
            public: from_peer.destination,
            shown_as: from_backend.destination,
            backend: from_backend.source,
            opened_by,
            state: self.state,
            expires_in: self.expires_in,
        };
        [flow(Opener::Peer, self.original, self.reply), flow(Opener::Workload, self.reply, self.original)]
    }
}
