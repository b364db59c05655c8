//! The seam between deciding what to write and writing it. `linux` is the real kernel, and `fake` one in memory.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use anyhow::{Error, Result};
use futures::future::BoxFuture;
use mooring_api::Family;

use super::{
    delta::Changes,
    fastpath::{Entry, Hook, Object},
    netfilter::{Element, Ruleset, Survey, Tables},
    routing::Phase,
};
use crate::{
    host::{Host, Index, Routing, Sandboxes},
    plan::{Bindings, Plan},
};

/// What netfilter and the fast path hold. Our routes are read with the host's.
#[derive(Clone, Default)]
pub(crate) struct Reading {
    pub(super) tables: Tables,
    pub(super) survey: Survey,
    pub(super) entries: BTreeSet<Entry>,
    /// Those of [`Object::Bursts`].
    pub(super) bursts: BTreeSet<Entry>,
    /// Those of [`Object::Routed`].
    pub(super) routed: BTreeSet<Entry>,
    pub(super) hooks: BTreeSet<Hook>,
}

#[derive(strum::IntoStaticStr)]
pub(crate) enum Write<'a> {
    /// Replaces every nftables rule in one step, and keeps the elements.
    Rules(Ruleset),
    RemoveTables,
    /// One transaction, which also zeroes the counters of these addresses.
    Elements(&'a Changes<Element>, &'a BTreeSet<IpAddr>),
    RemoveCozyProxy,
    Attach(Hook, &'a Host),
    Detach(Hook),
    Entries(Object, &'a Changes<Entry>),
    /// Takes the fast path off the node. The flows of these bindings go to conntrack with the next `AdoptFlows`.
    RemoveFastPath(&'a Arc<Bindings>),
    /// Ends every flow through these addresses. None is taken in for them afterwards.
    EndFlows(&'a BTreeSet<IpAddr>),
    /// Ends earlier holders' flows through the load-balanced addresses that these changes will give a new holder.
    EndBalancedFlows(&'a Changes<Element>),
    /// Keeps the fast path from capturing the open connections of these bindings' backends, which are new to it.
    SpareFlows(&'a Bindings),
    /// Clears the conntrack entries from before these bindings were programmed, adopts those that can go on,
    /// and stops those that the filters refuse.
    AdoptFlows(&'a Bindings),
}

pub(crate) trait Kernel {
    async fn read_host(&self) -> Result<Host>;
    async fn read_sandboxes(&self, host: &Host) -> Result<Sandboxes>;
    /// The families that the node forwards. No event tells of a change.
    fn forwarding(&self) -> BTreeSet<Family>;
    /// Which eBPF programs the node has. The burst counter is first, to let go of an address before the fast path counts it.
    fn objects(&self) -> Vec<Object>;
    /// Starts a reading, which goes on beside whatever the caller does next.
    fn read(&mut self) -> BoxFuture<'static, Result<Reading>>;
    /// Which of these interfaces has another program's tc hook where the fast path would take its packets.
    async fn find_shared_ingress(&self, interfaces: &BTreeSet<Index>) -> Result<Option<Index>>;
    /// Why each of these addresses of `plan` would get no traffic, if it would not.
    async fn probe(&self, plan: &Plan, host: &Host, addresses: &[IpAddr]) -> BTreeMap<IpAddr, String>;

    /// `plan` is the one that the write is a step towards.
    fn write(&mut self, write: Write<'_>, plan: &Plan) -> Result<()>;
    /// Makes one phase of the way from `host.ours` to `wanted`. Tries all, and returns what failed.
    async fn write_routing(&mut self, phase: Phase, host: &Host, wanted: &Routing) -> Vec<Error>;
    /// Readies the node for routed addresses: loads their programs, and gives the router link this MTU.
    /// With none, removes the link. Says whether anything changed, and so must be read again.
    async fn set_router_link(&mut self, mtu: Option<u32>, host: &Host) -> Result<bool>;
    /// Tells the guests what they need to know, and asks for their addresses. Returns those that no guest has used yet.
    fn greet_guests(&mut self, plan: &Plan) -> Result<BTreeSet<IpAddr>>;
    /// Once this returns, flows are listed and taken in from other nodes only for these bindings.
    fn share_flows(&self, bindings: Arc<Bindings>, plan: &Plan);
}
