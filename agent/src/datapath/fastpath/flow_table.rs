//! The flow table, as the agent reads and writes it.

use std::net::IpAddr;

use ahash::{AHashMap, AHashSet};
use anyhow::{Context, Result};
use mooring_api::inspect::{self, FlowState, Opener};
use mooring_ebpf::{
    Address, Arrays, Cursor, Direction, Flow, FlowKey, Mapped, Port, Ports, Progress, Refusal, Seconds, Slot,
    Style, Tag, protocol,
};
use nix::time::ClockId;

use super::Object;
use crate::{
    datapath::netfilter::conntrack::Tuple,
    plan::{Binding, Bindings},
};

/// Open one for each job: while it is open, the whole table counts as this process's resident memory.
pub(crate) struct FlowTable {
    pub(super) arrays: Mapped,
    /// Of the workloads that are served, or have been and still have their slot.
    slots: AHashMap<Tag, Slot>,
    /// Where the search for a free slot goes on.
    next_slot: Slot,
}

impl FlowTable {
    pub(crate) fn open(object: Object) -> Result<Self> {
        let arrays = Mapped::open(&object.maps_directory()).context("cannot open the flow table")?;
        let slots = arrays.shares().map(|(slot, share)| (share.workload.get(), slot));
        let slots = slots.filter(|&(workload, _)| workload != Tag::FOREIGN).collect();
        Ok(Self { arrays, slots, next_slot: Slot(0) })
    }

    /// It is fixed when the first agent since boot makes the table.
    pub(crate) fn has_size(&self, max_flows: u32) -> bool {
        self.arrays.globals.buckets.get() == mooring_ebpf::buckets_for(max_flows)
    }

    pub(crate) fn max_flows(&self) -> u32 {
        self.arrays.max_flows()
    }

    /// How many entries are established, and how many are not.
    pub(crate) fn usage(&self) -> [u64; 2] {
        self.arrays.shares().fold([0; 2], |[established, others], (_, share)| {
            let its_established = share.established.get();
            [established + its_established, others + share.held.get().saturating_sub(its_established)]
        })
    }

    /// How many flows each served workload has lost for being over its share.
    pub(crate) fn losses(&self) -> impl Iterator<Item = (Tag, u64)> {
        let served = self.arrays.shares().filter(|(_, share)| share.is_served.get() != 0);
        served.map(|(_, share)| (share.workload.get(), share.lost.get()))
    }

    pub(super) fn slot(&self, workload: Tag) -> Option<Slot> {
        self.slots.get(&workload).copied()
    }

    /// Gives the workload a share. One that comes back gets its old slot, with whatever flows are left in it.
    pub(super) fn serve(&mut self, workload: Tag) -> Result<Slot> {
        let first = self.slot(workload).unwrap_or(self.next_slot);
        let (slot, share) = (first.0..=u16::MAX)
            .filter_map(|index| Some((Slot(index), self.arrays.share(Slot(index))?)))
            .find(|(_, it)| it.workload.get() == workload || (it.is_served.get() == 0 && it.held.get() == 0))
            .context("the flow table has no share left for another workload")?;
        if share.workload.get() != workload {
            self.slots.remove(&share.workload.get());
            self.slots.insert(workload, slot);
            self.next_slot = slot;
            share.workload.set(workload);
            share.lost.set(0);
            share.has_aliases.set(0);
        }
        share.is_served.set(1);
        Ok(slot)
    }

    pub(super) fn dismiss(&self, workload: Tag) {
        self.slot(workload).and_then(|slot| self.arrays.share(slot)).inspect(|share| share.is_served.set(0));
    }

    /// Divides the table among the workloads that are served now.
    pub(super) fn set_fair_share(&self) {
        self.arrays.globals.fair_share.set(self.max_flows() / self.losses().count().max(1) as u32);
    }

    /// The live flows of these bindings, the established ones first.
    pub(crate) fn list(&self, bindings: &Bindings, limit: usize) -> Result<Vec<inspect::Flow>> {
        let now = now()?;
        let slots: AHashSet<_> = bindings.values().filter_map(|it| Some(self.slot(it.workload)?.0)).collect();
        let walk = |is_established| {
            let slots = &slots;
            self.arrays.walk(now, move |header| {
                header.progress().is_established() == is_established
                    && !header.is_busy()
                    && slots.contains(&header.slot().0)
            })
        };
        let flows = walk(true).chain(walk(false)).filter(|it| it.key.alias == 0);
        let flows = flows.filter_map(|Cursor { key, flow, header, .. }| {
            let binding = bindings.get(&flow.public.into()).filter(|binding| flow.owner == binding.tag)?;
            let (peer, port, progress) = (IpAddr::from(key.peer), key.local_port.number(), header.progress());
            Some(inspect::Flow {
                protocol: key.protocol,
                peer: (peer, flow.ports.peer.number()).into(),
                public: (binding.address, flow.ports.local.number()).into(),
                shown_as: (peer, key.peer_port.number()).into(),
                backend: (binding.backend, port).into(),
                opened_by: if progress.opener() == Direction::In { Opener::Peer } else { Opener::Workload },
                state: state(progress),
                expires_in: header.expires_in(now)?,
            })
        });
        Ok(flows.take(limit).collect())
    }

    /// Writes a flow that began elsewhere, over whatever has its key.
    pub(crate) fn resume(&self, flow: &inspect::Flow, binding: &Binding) -> Result<()> {
        let (key, opener) = identify(flow, binding);
        let progress = Progress::resumed(
            opener,
            flow.state >= FlowState::Answered,
            flow.state >= FlowState::Established,
        );
        let now = now()?;
        let expires = Seconds(now.0.saturating_add(flow.expires_in)).min(progress.expiry(&key, now));
        let local = if key.style == Style::PORTS { Port::new(flow.public.port()) } else { key.local_port };
        let record = Flow::new(
            binding.tag,
            binding.address.into(),
            Ports { peer: Port::new(flow.peer.port()), local },
        );
        self.put(binding.workload, key, record, progress, expires, now);
        Ok(())
    }

    /// Writes a flow, with its alias if it needs one. One that finds no room counts as lost to its workload.
    pub(super) fn put(
        &self,
        workload: Tag,
        key: FlowKey,
        flow: Flow,
        progress: Progress,
        expires: Seconds,
        now: Seconds,
    ) {
        let Some(slot) = self.slot(workload) else { return };
        let alias = (flow.ports != key.ports()).then(|| {
            self.arrays.share(slot).inspect(|share| share.has_aliases.set(1));
            (key.alias(flow.owner, flow.ports), Flow { ports: key.ports(), ..flow })
        });
        for (key, flow) in alias.into_iter().chain([(key, flow)]) {
            let mut cursor = Cursor::new(key, slot, now);
            if cursor.seek(&self.arrays) && cursor.translates_like(&self.arrays, &flow) {
                cursor.update(&self.arrays, progress, expires);
                continue;
            }
            if cursor.is_found() {
                cursor.remove(&self.arrays);
            }
            cursor.flow = flow;
            let _ = Refusal::retry(|| cursor.insert(&self.arrays, progress, expires));
        }
    }

    pub(super) fn find(&self, workload: Tag, key: FlowKey, now: Seconds) -> Option<Cursor> {
        let mut cursor = Cursor::new(key, self.slot(workload)?, now);
        cursor.seek(&self.arrays).then_some(cursor)
    }

    /// Has a flow end when `flow` does, unless it sees another packet.
    pub(crate) fn expire(&self, flow: &inspect::Flow, binding: &Binding) -> Result<()> {
        let now = now()?;
        if let Some(mut found) = self.find(binding.workload, identify(flow, binding).0, now) {
            found.update(
                &self.arrays,
                found.header.progress(),
                Seconds(now.0.saturating_add(flow.expires_in)),
            );
        }
        Ok(())
    }

    /// Marks a flow as none of ours, so that a backend's first address does not capture a
    /// connection that it already has.
    pub(crate) fn note_foreign(&mut self, workload: Tag, as_sent: Tuple, opener: Direction) -> Result<()> {
        let (key, progress, now) =
            (key(workload, as_sent, opener), Progress::resumed(opener, true, true), now()?);
        self.serve(workload)?;
        if self.find(workload, key, now).is_none() {
            let flow = Flow::new(Tag::FOREIGN, Address::NONE, key.ports());
            self.put(workload, key, flow, progress, progress.expiry(&key, now), now);
        }
        Ok(())
    }

    /// Has the next packet of a flow that was none of ours open one of ours.
    pub(crate) fn forget_foreign(&self, workload: Tag, as_sent: Tuple) -> Result<()> {
        let found = self.find(workload, key(workload, as_sent, Direction::Out), now()?);
        if let Some(mut foreign) = found.filter(|it| it.flow.owner == Tag::FOREIGN) {
            foreign.remove(&self.arrays);
        }
        Ok(())
    }
}

pub(super) fn now() -> Result<Seconds> {
    Ok(Seconds(ClockId::CLOCK_MONOTONIC.now()?.tv_sec().try_into()?))
}

/// A flow's key and opener.
fn identify(flow: &inspect::Flow, binding: &Binding) -> (FlowKey, Direction) {
    let opener = if flow.opened_by == Opener::Peer { Direction::In } else { Direction::Out };
    // A guest tells its routed addresses apart, so each has keys of its own.
    let scope = if binding.is_routed() { binding.tag } else { binding.workload };
    (key(scope, Tuple::from_backend(flow), opener), opener)
}

/// The key of the flow whose packets the backend sends like this.
fn key(workload: Tag, as_sent: Tuple, opener: Direction) -> FlowKey {
    let Tuple { protocol, source, destination } = as_sent;
    let style = match protocol {
        protocol::TCP | protocol::UDP | protocol::UDP_LITE | protocol::SCTP => Style::PORTS,
        protocol::ICMP | protocol::ICMPV6 if opener == Direction::In => Style::ECHO_IN,
        protocol::ICMP | protocol::ICMPV6 => Style::ECHO_OUT,
        _ => Style::PORTLESS,
    };
    let port = |number| Port::new(if style == Style::PORTLESS { 0 } else { number });
    let (local_port, peer_port) = (port(source.port()), port(destination.port()));
    FlowKey { workload, peer: destination.ip().into(), local_port, peer_port, protocol, style, alias: 0 }
}

fn state(progress: Progress) -> FlowState {
    match progress {
        _ if progress.is_closed() => FlowState::Closed,
        _ if progress.is_established() => FlowState::Established,
        _ if progress.is_answered() => FlowState::Answered,
        _ => FlowState::Opening,
    }
}
