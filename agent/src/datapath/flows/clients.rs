//! Keeps the connections of clients on a migration's two nodes, whose way to the workload changes under them.
//!
//! The workload must go on seeing each client as it did: a pod or a process as the address that it called,
//! and another workload as its primary.

use std::{collections::HashMap, net::SocketAddr};

use mooring_api::inspect::{Flow, FlowState, Opener};

use crate::plan::{Bindings, Ranges};

fn is_open_call(flow: &Flow, ranges: &Ranges) -> bool {
    flow.opened_by == Opener::Peer
        && matches!(flow.state, FlowState::Answered | FlowState::Established)
        && flow.peer.ip() != flow.backend.ip()
        && ranges.is_in_cluster(flow.peer.ip())
}

/// The client's primary, if it is a workload of the flow's own node.
fn primary(flow: &Flow) -> Option<SocketAddr> {
    let is_other = ![flow.peer.ip(), flow.public.ip()].contains(&flow.shown_as.ip());
    (is_other && flow.peer.ip() != flow.backend.ip()).then_some(flow.shown_as)
}

/// The clients on this node that were connected to an address when it arrived. The other node
/// knows each by the source that it left here with, and that is the key, with the protocol and what it called.
#[derive(Default)]
pub(super) struct Clients(HashMap<(u8, SocketAddr, SocketAddr), SocketAddr>);

impl Clients {
    pub(super) fn note(&mut self, untranslated: &Flow, ranges: &Ranges) {
        let &Flow { protocol, peer, public, shown_as, .. } = untranslated;
        self.0.extend(is_open_call(untranslated, ranges).then_some(((protocol, shown_as, public), peer)));
    }

    /// Forgets those of the addresses that are not migrating.
    pub(super) fn retain(&mut self, bindings: &Bindings) {
        self.0.retain(|(.., public), _| bindings.get(&public.ip()).is_some_and(|binding| binding.migrating));
    }

    pub(super) fn with_real_source(&self, flow: Flow) -> Flow {
        Flow {
            peer: self.0.get(&(flow.protocol, flow.peer, flow.public)).copied().unwrap_or(flow.peer),
            ..flow
        }
    }
}

/// What a local call becomes when its address has left: an outbound flow that the CNI does not masquerade,
/// since the other node knows it by this source.
pub(super) fn after_departure(call: Flow, ranges: &Ranges) -> Option<Flow> {
    is_open_call(&call, ranges).then(|| Flow {
        opened_by: Opener::Workload,
        backend: call.peer,
        public: primary(&call).unwrap_or(call.peer),
        peer: call.public,
        shown_as: call.public,
        ..call
    })
}

/// Another node's flow, as its packets will reach this one.
pub(super) fn as_it_arrives_here(flow: Flow) -> Flow {
    Flow { peer: primary(&flow).unwrap_or(flow.peer), ..flow }
}
