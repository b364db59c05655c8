//! The flows through this node's addresses, whichever of eBPF and conntrack holds them.

pub(super) mod balanced;
mod clients;
mod fairness;
mod filters;
mod migrating;
mod share;
mod stale;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clients::Clients;
pub(crate) use fairness::{Losses, keep_fair};
use filters::Filters;
use itertools::Itertools;
use migrating::Migrating;
use mooring_api::{
    inspect::{Flow, FlowState, Opener},
    nat::Datapath,
};
use parking_lot::{Mutex, RwLock};
pub(crate) use share::{Fetched, share};

use super::{
    fastpath::{FlowTable, Object},
    netfilter::conntrack::{Connection, Conntrack},
};
use crate::plan::{Binding, Bindings, Ranges, select};

/// The most flows that one listing holds, and so the most of one workload that follow it in a migration.
pub(crate) const MAX_LISTED: usize = 100_000;

/// How long the flows of a withdrawn address can still be fetched. Its VM may have migrated while the
/// target's agent or the controller was down.
const DEPARTED_FOR: Duration = Duration::from_secs(120);

/// What flows may be listed and resumed for.
#[derive(Default)]
struct Served {
    datapath: Option<Datapath>,
    bindings: Arc<Bindings>,
    ranges: Ranges,
    /// The flows that each withdrawn address had, and when.
    departed: BTreeMap<IpAddr, (Instant, Vec<Flow>)>,
    clients: Clients,
}

/// The eBPF flow tables that hold some bindings' flows.
struct Tables {
    fast_path: Option<FlowTable>,
    routed: Option<FlowTable>,
}

impl Tables {
    fn open(datapath: Option<Datapath>, bindings: &Bindings) -> Result<Self> {
        let open = |object| {
            let is_needed = bindings.values().any(|it| Object::of(it) == object);
            is_needed.then(|| FlowTable::open(object)).transpose()
        };
        let fast_path = if datapath == Some(Datapath::Ebpf) { open(Object::FastPath)? } else { None };
        Ok(Self { fast_path, routed: open(Object::Routed)? })
    }

    fn of(&self, binding: &Binding) -> Option<&FlowTable> {
        if binding.is_routed() { self.routed.as_ref() } else { self.fast_path.as_ref() }
    }

    fn list(&self, bindings: &Bindings, limit: usize) -> Result<Vec<Flow>> {
        let mut flows = Vec::new();
        for table in self.fast_path.iter().chain(&self.routed) {
            flows.extend(table.list(bindings, limit - flows.len())?);
        }
        Ok(flows)
    }
}

#[derive(Clone, Default)]
pub(crate) struct Flows {
    served: Arc<RwLock<Served>>,
    migrating: Arc<Mutex<Migrating>>,
}

/// A flow, with its entry if conntrack holds it.
type Tracked = (Flow, Option<Connection>);

impl Flows {
    /// Once this returns, no flow is resumed for a binding that it leaves out.
    pub(super) fn serve(&self, datapath: Datapath, bindings: Arc<Bindings>, ranges: &Ranges) {
        // If a listing has it just now, the reconcile after the next audit drops it.
        if let Some(mut migrating) =
            self.migrating.try_lock().filter(|_| !bindings.values().any(|it| it.migrating))
        {
            *migrating = Migrating::default();
        }
        let mut served = self.served.write();
        served
            .departed
            .retain(|address, (at, _)| at.elapsed() < DEPARTED_FOR && !bindings.contains_key(address));
        served.clients.retain(&bindings);
        (served.datapath, served.bindings, served.ranges) = (Some(datapath), bindings, ranges.clone());
    }

    /// The flows of these addresses, even if they have just been withdrawn. With none, those of all that are served.
    pub(crate) fn list(&self, addresses: &BTreeSet<IpAddr>, limit: usize) -> Result<Vec<Flow>> {
        let departed = || {
            let served = self.served.read();
            addresses.iter().filter_map(|address| served.departed.get(address).cloned()).collect_vec()
        };
        let (before, held) = (departed(), self.held(addresses, limit)?);
        // A short list would tell a migration's target that it has all the flows.
        ensure!(departed().len() == before.len(), "an address was withdrawn during the listing; ask again");
        let flows =
            held.into_iter().map(|(flow, _)| flow).chain(before.into_iter().flat_map(|(_, flows)| flows));
        Ok(flows.take(limit).collect())
    }

    fn held(&self, addresses: &BTreeSet<IpAddr>, limit: usize) -> Result<Vec<Tracked>> {
        let served = self.served.read();
        let is_asked = |binding: &Binding| addresses.is_empty() || addresses.contains(&binding.address);
        let mut bindings = select(&served.bindings, is_asked);
        let migrating = select(&served.bindings, |binding| binding.migrating && !binding.is_routed());
        let datapath = served.datapath.context("the agent has yet to read the kernel")?;
        drop(served);

        let in_ebpf = Tables::open(Some(datapath), &bindings)?.list(&bindings, limit)?;
        // A routed address has all its flows in its table.
        bindings.retain(|_, binding| !binding.is_routed());
        let mut room = in_ebpf.len()..limit;
        let mut is_wanted =
            |connection: &Connection| connection.flow(&bindings).is_some() && room.next().is_some();
        let connections = if bindings.is_empty() {
            Vec::new()
        } else if bindings.values().all(|binding| binding.migrating) {
            self.migrating.lock().connections(&migrating)?.into_iter().filter(|it| is_wanted(it)).collect()
        } else {
            Conntrack::open()?.find(is_wanted)?
        };
        let in_conntrack = connections
            .into_iter()
            .filter_map(|connection| Some((connection.flow(&bindings)?, Some(connection))));
        Ok(in_ebpf.into_iter().map(|flow| (flow, None)).chain(in_conntrack).collect())
    }

    /// Takes in flows that began elsewhere, so that their packets may pass here too.
    fn resume(&self, addresses: &BTreeSet<IpAddr>, theirs: &[Flow]) -> Result<()> {
        let held = self.held(addresses, MAX_LISTED)?;
        let ours: HashMap<_, _> = held.iter().map(|held| (backend_side(&held.0), held)).collect();
        let (conntrack, bindings) = (Conntrack::open()?, self.served.read().bindings.clone());
        let tables = Tables::open(self.served.read().datapath, &bindings)?;
        let filters = Filters::new(&bindings);
        for flow in theirs.iter().filter(|flow| addresses.contains(&flow.public.ip())) {
            // Locked for one flow at a time, so that a long list holds up no change of the node.
            let served = self.served.read();
            let Some(binding) =
                served.bindings.get(&flow.public.ip()).filter(|binding| binding.backend == flow.backend.ip())
            else {
                continue;
            };
            let (ours, connection) = match ours.get(&backend_side(flow)) {
                Some((flow, connection)) => (Some(flow), connection.as_ref()),
                None => (None, None),
            };
            match (step(flow, ours), tables.of(binding), connection) {
                // It has come since the tables were opened.
                (_, None, _) if binding.is_routed() => {}
                (Step::Skip, ..) | (Step::Expire, None, None) => {}
                (Step::Expire, _, Some(connection)) => conntrack.expire(connection, flow.expires_in)?,
                (Step::Expire, Some(table), None) => table.expire(flow, binding)?,
                (step, Some(table), None)
                    if binding.is_routed() || !served.ranges.is_hairpin(flow.peer.ip()) =>
                {
                    if step != Step::Keep {
                        table.resume(flow, binding)?;
                    }
                }
                (Step::Keep | Step::Advance, _, Some(connection)) if connection.is_strict => {
                    conntrack.loosen(connection)?
                }
                (Step::Keep | Step::Advance, ..) => {}
                (Step::Adopt, ..) if filters.must_restart(flow) => {}
                (Step::Adopt, ..) => {
                    conntrack.resume(&served.clients.with_real_source(*flow), filters.refusal(flow))?
                }
            }
        }
        Ok(())
    }
}

/// What the backend tells its flows apart by.
fn backend_side(flow: &Flow) -> (u8, SocketAddr, SocketAddr) {
    (flow.protocol, flow.backend, flow.shown_as)
}

/// What to do about another node's flow.
#[derive(Debug, PartialEq)]
enum Step {
    Skip,
    /// Both have it, and ours has come as far.
    Keep,
    /// Both have it, and theirs has come further.
    Advance,
    /// We lack it, or took it for something else.
    Adopt,
    /// Theirs has closed, so ours is to last no longer. Should it be a new connection with the
    /// same ports, its next packet gives it its time back.
    Expire,
}

/// `ours` is the flow that looks the same to the backend.
fn step(theirs: &Flow, ours: Option<&Flow>) -> Step {
    if theirs.state == FlowState::Closed || ours.is_some_and(|ours| ours.state == FlowState::Closed) {
        let outlasts =
            |ours: &Flow| ours.state != FlowState::Closed && ours.expires_in > theirs.expires_in + 1;
        let lingers = theirs.state == FlowState::Closed && ours.is_some_and(outlasts);
        return if lingers { Step::Expire } else { Step::Skip };
    }
    let Some(ours) = ours else { return Step::Adopt };
    // A reply that overtook its flow's state was taken for an outbound flow.
    let rank = |flow: &Flow| (flow.state, flow.opened_by == Opener::Peer);
    match ((ours.public, ours.peer) == (theirs.public, theirs.peer), rank(theirs) > rank(ours)) {
        (true, true) => Step::Advance,
        (true, false) => Step::Keep,
        (false, true) => Step::Adopt,
        (false, false) => Step::Skip,
    }
}

#[cfg(test)]
mod tests {
    use FlowState::*;
    use itertools::iproduct;

    use super::*;

    fn flow(public: &str, opened_by: Opener, state: FlowState) -> Flow {
        let [peer, public, backend] =
            ["192.0.2.10:4000", public, "10.244.0.5:53"].map(|text| text.parse().unwrap());
        Flow { protocol: 17, peer, public, shown_as: peer, backend, opened_by, state, expires_in: 30 }
    }

    #[test]
    fn a_call_to_a_secondary_replaces_its_reply_that_left_from_the_primary() {
        let call = flow("203.0.113.2:53", Opener::Peer, Opening);
        assert_eq!(step(&call, None), Step::Adopt);
        assert_eq!(step(&call, Some(&flow("203.0.113.1:53", Opener::Workload, Opening))), Step::Adopt);
    }

    #[test]
    fn the_copy_of_a_closed_connection_lasts_no_longer_than_it() {
        let closed = flow("203.0.113.1:53", Opener::Peer, Closed);
        let copy = Flow { state: Established, expires_in: 400_000, ..closed };
        assert_eq!(step(&closed, Some(&copy)), Step::Expire);
        assert_eq!(step(&closed, Some(&Flow { expires_in: closed.expires_in, ..copy })), Step::Skip);
    }

    #[test]
    fn two_nodes_never_overwrite_each_other_in_turn() {
        let states = [Opening, Answered, Established, Closed];
        let flows = iproduct!(["203.0.113.1:53", "203.0.113.2:53"], [Opener::Peer, Opener::Workload], states);
        let flows = flows.map(|(public, opener, state)| flow(public, opener, state));
        for (a, b) in iproduct!(flows.clone(), flows) {
            let writes = |theirs, ours| matches!(step(theirs, Some(ours)), Step::Advance | Step::Adopt);
            assert!(!(writes(&a, &b) && writes(&b, &a)), "{a:?} and {b:?}");
            assert!(a.state != Closed || !(writes(&a, &b) || writes(&b, &a)));
        }
    }
}
