//! What becomes of the flows that are open when an address comes or goes.

use std::collections::BTreeMap;

use anyhow::Result;
use mooring_api::{
    inspect::{Flow, FlowState},
    nat::Datapath,
};
use mooring_ebpf::Direction;

use super::{Connection, Conntrack, FlowTables, Flows};
use crate::plan::{Bindings, Plan};

impl Flows {
    /// Tells the fast path that the open connections of these bindings' backends are none of ours.
    pub(in crate::datapath) fn spare(&self, newcomers: &Bindings, plan: &Plan) -> Result<()> {
        let workloads: BTreeMap<_, _> = newcomers.values().map(|it| (it.backend, it.workload)).collect();
        let foreign = |connection: &Connection| {
            let ways = [(connection.original, Direction::Out), (connection.reply, Direction::In)];
            let is_ours = ways.iter().any(|(tuple, _)| plan.bindings.contains_key(&tuple.destination.ip()));
            let sent = ways
                .into_iter()
                .find_map(|(tuple, opener)| Some((*workloads.get(&tuple.source.ip())?, tuple, opener)));
            sent.filter(|(_, tuple, _)| !is_ours && !plan.ranges.is_hairpin(tuple.destination.ip()))
        };
        let connections = Conntrack::open()?.find(|connection| foreign(connection).is_some())?;
        let mut tables = FlowTables::open()?;
        let mut foreign = connections.iter().filter_map(foreign);
        foreign.try_for_each(|(workload, sent, opener)| tables.note_foreign(workload, sent, opener))
    }

    /// Deletes the conntrack entries that would keep flows from the `arrived` addresses, and takes in the `orphans`.
    ///
    /// Such an entry lasts for as long as packets keep coming. A client that was knocking before
    /// the address arrived has one, and under cozy-proxy every flow has. So has a workload's steady
    /// UDP flow that the CNI masqueraded, which can move to the primary, as a TCP connection cannot.
    pub(in crate::datapath) fn adopt(
        &self,
        arrived: &Bindings,
        plan: &Plan,
        mut orphans: Vec<Flow>,
    ) -> Result<()> {
        let primaries = arrived.values().filter(|binding| binding.egress);
        let workloads: BTreeMap<_, _> = primaries.map(|it| (it.backend, it.workload)).collect();
        let masqueraded_for = |connection: &Connection| {
            let workload = workloads.get(&connection.original.source.ip())?;
            let moves = connection.is_connectionless()
                && !connection.is_redirected()
                && !plan.ranges.is_in_cluster(connection.original.destination.ip())
                && !plan.bindings.contains_key(&connection.reply.destination.ip());
            moves.then_some(*workload)
        };
        let is_stale =
            |it: &Connection| it.untranslated_flow(arrived).is_some() || masqueraded_for(it).is_some();
        let conntrack = Conntrack::open()?;
        let connections = conntrack.find(is_stale)?;
        let uses_ebpf = self.served.read().datapath == Some(Datapath::Ebpf);
        let mut tables = uses_ebpf.then(FlowTables::open).transpose()?;
        for connection in &connections {
            // Conntrack's first, or a reply on its way would make the eBPF entry again.
            conntrack.delete(connection)?;
            if let Some((tables, workload)) = tables.as_mut().zip(masqueraded_for(connection)) {
                tables.forget_foreign(workload, connection.original);
            }
        }
        if plan.takes_over {
            let flows = connections.iter().filter_map(|connection| connection.untranslated_flow(arrived));
            orphans.extend(
                flows.filter(|it| it.state > FlowState::Opening && !plan.ranges.is_hairpin(it.peer.ip())),
            );
        } else if orphans.is_empty() {
            return Ok(());
        }
        self.resume(&arrived.keys().copied().collect(), &orphans)
    }
}
