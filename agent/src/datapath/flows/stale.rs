//! What becomes of the flows that are open when an address comes or goes, or its filter changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::Instant,
};

use anyhow::Result;
use itertools::Itertools;
use mooring_api::{
    inspect::{Flow, FlowState},
    nat::Datapath,
};
use mooring_ebpf::{Direction, ct_mark};

use super::{Connection, Conntrack, Filters, FlowTable, Flows, MAX_LISTED, Object, Tables, clients};
use crate::plan::{Bindings, Plan, select};

impl Flows {
    /// Ends conntrack's flows, since the fast path's end with their binding, and keeps a list of both for a
    /// migration's target to fetch. Local calls to an address that has migrated go on to its new node.
    pub(in crate::datapath) fn end(&self, addresses: &BTreeSet<IpAddr>, plan: &Plan) -> Result<()> {
        // Locked throughout, so that nothing is resumed or listed for them meanwhile.
        let mut served = self.served.write();
        let ended: Bindings =
            Arc::make_mut(&mut served.bindings).extract_if(.., |it, _| addresses.contains(it)).collect();
        let mut flows = Tables::open(served.datapath, &ended)?.list(&ended, usize::MAX)?;
        let conntrack = Conntrack::open()?;
        let (translated, forgotten) =
            (select(&ended, |it| !it.is_routed()), conntrack.forget(|it| it.uses_any(addresses))?);
        for flow in forgotten.iter().filter_map(|it| it.flow(&translated)) {
            flows.push(flow);
            let has_migrated = ended[&flow.public.ip()].migrating && !plan.serves(flow.public.ip());
            if let Some(onward) = clients::after_departure(flow, &plan.ranges).filter(|_| has_migrated) {
                conntrack.resume(&onward, None)?;
            }
        }
        let mut by_address = flows.into_iter().into_group_map_by(|flow| flow.public.ip());
        for address in ended.into_keys() {
            let flows =
                by_address.remove(&address).unwrap_or_default().into_iter().take(MAX_LISTED).collect();
            served.departed.insert(address, (Instant::now(), flows));
        }
        Ok(())
    }

    /// Tells the fast path that the open connections of these bindings' backends are none of ours.
    pub(in crate::datapath) fn spare(&self, newcomers: &Bindings, plan: &Plan) -> Result<()> {
        let workloads: BTreeMap<_, _> = newcomers.values().map(|it| (it.backend, it.workload)).collect();
        let migrating = migrating_backends(newcomers);
        let foreign = |connection: &Connection| {
            let ways = [(connection.original, Direction::Out), (connection.reply, Direction::In)];
            let is_ours = ways.iter().any(|(tuple, _)| plan.bindings.contains_key(&tuple.destination.ip()));
            let sent = ways
                .into_iter()
                .find_map(|(tuple, opener)| Some((*workloads.get(&tuple.source.ip())?, tuple, opener)));
            let is_stray = connection.is_stray() && migrating.contains(&connection.original.source.ip());
            sent.filter(|(_, tuple, _)| {
                !is_ours && !is_stray && !plan.ranges.is_hairpin(tuple.destination.ip())
            })
        };
        let connections = Conntrack::open()?.find(|connection| foreign(connection).is_some())?;
        let mut table = FlowTable::open(Object::FastPath)?;
        let mut foreign = connections.iter().filter_map(foreign);
        foreign.try_for_each(|(workload, sent, opener)| table.note_foreign(workload, sent, opener))
    }

    /// Deletes the conntrack entries that would keep flows from the `arrived` addresses, and takes in the `orphans`.
    ///
    /// Such an entry lasts for as long as packets keep coming. A client that was knocking before
    /// the address arrived has one, and under cozy-proxy every flow has. So has a workload's steady
    /// UDP flow that the CNI masqueraded, which can move to the primary, as a TCP connection cannot.
    ///
    /// An address whose filter has changed arrives again, and its open flows are filtered anew.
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
        let migrating = migrating_backends(arrived);
        let is_stale = |it: &Connection| {
            it.untranslated_flow(arrived).is_some()
                || masqueraded_for(it).is_some()
                || (it.is_stray() && migrating.contains(&it.original.source.ip()))
        };
        let conntrack = Conntrack::open()?;
        let filters = Filters::new(&plan.bindings);
        let has_wrong_mark = |it: &Connection| {
            let marked =
                [ct_mark::PORT_CLOSED, ct_mark::SOURCE_DENIED].into_iter().find(|&mark| mark == it.mark);
            it.flow(arrived)
                .is_some_and(|flow| filters.refusal(&flow) != marked || filters.must_restart(&flow))
        };
        let found = conntrack.find(|it| is_stale(it) || has_wrong_mark(it))?;
        let (connections, wrongly_marked): (Vec<_>, Vec<_>) = found.into_iter().partition(is_stale);
        for connection in &wrongly_marked {
            match connection.flow(arrived).and_then(|flow| filters.refusal(&flow)) {
                Some(mark) => conntrack.refuse(connection, mark)?,
                None => conntrack.delete(connection)?,
            }
        }
        let uses_ebpf = self.served.read().datapath == Some(Datapath::Ebpf);
        let table = uses_ebpf.then(|| FlowTable::open(Object::FastPath)).transpose()?;
        for connection in &connections {
            // Conntrack's first, or a reply on its way would make the eBPF entry again.
            conntrack.delete(connection)?;
            if let Some((table, workload)) = table.as_ref().zip(masqueraded_for(connection)) {
                table.forget_foreign(workload, connection.original)?;
            }
        }
        let flows = connections.iter().filter_map(|connection| connection.untranslated_flow(arrived));
        flows.clone().for_each(|flow| self.served.write().clients.note(&flow, &plan.ranges));
        if plan.takes_over {
            orphans.extend(
                flows.filter(|it| it.state > FlowState::Opening && !plan.ranges.is_hairpin(it.peer.ip())),
            );
        } else if orphans.is_empty() {
            return Ok(());
        }
        self.resume(&arrived.keys().copied().collect(), &orphans)
    }
}

fn migrating_backends(bindings: &Bindings) -> BTreeSet<IpAddr> {
    bindings.values().filter(|it| it.migrating).map(|it| it.backend).collect()
}
