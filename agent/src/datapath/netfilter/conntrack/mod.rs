//! The kernel's connection table.

mod connection;
mod index;
mod wire;

use std::{fs, io::ErrorKind};

use anyhow::{Context, Result};
pub(crate) use connection::{Connection, Tuple};
pub(crate) use index::Index;
use mooring_api::{Family, inspect::Flow};
use netlink_packet_netfilter::{
    NetfilterProtoFamily,
    conntrack::{ConntrackAttribute, ConntrackMessage},
};
use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL};

use super::netlink::{Object, Socket, encode};

/// How long a refused flow keeps its entry, so that the backend's packets do not reopen it as an outbound one.
const REFUSED_FOR: u32 = 5 * 60;

/// How many entries the table has, and how many it may have. `None` until conntrack is loaded.
pub(crate) fn usage() -> Option<(u32, u32)> {
    let read = |name| {
        fs::read_to_string(format!("/proc/sys/net/netfilter/nf_conntrack_{name}")).ok()?.trim().parse().ok()
    };
    read("count").zip(read("max"))
}

pub(crate) struct Conntrack(Socket);

impl Conntrack {
    pub(crate) fn open() -> Result<Self> {
        Socket::open().map(Self)
    }

    /// Passes over other programs' zones. Open vSwitch tracks pods' flows in zones of its own, which
    /// say nothing about how the node translates them.
    pub(crate) fn find(&self, mut is_wanted: impl FnMut(&Connection) -> bool) -> Result<Vec<Connection>> {
        self.find_in_any_zone(|connection| !connection.is_zoned && is_wanted(connection))
    }

    /// As `find`, but keeps nothing.
    pub(crate) fn for_each(&self, mut visit: impl FnMut(&Connection)) -> Result<()> {
        let visit = |connection: &Connection| {
            visit(connection);
            false
        };
        self.find(visit).map(drop)
    }

    fn find_in_any_zone(&self, mut is_wanted: impl FnMut(&Connection) -> bool) -> Result<Vec<Connection>> {
        let request = encode(NetfilterProtoFamily::Unspec, ConntrackMessage::Get(Vec::new()), NLM_F_DUMP);
        let pick = |entry: Object| wire::connection(entry.attributes()).filter(&mut is_wanted);
        self.0.try_dump(&request, pick).context("cannot list conntrack's entries")
    }

    fn get(&self, original: Tuple, identity: Vec<ConntrackAttribute>) -> Result<Option<Connection>> {
        let family = super::table_family(Family::of(original.source.ip()));
        match self.0.get(&encode(family, ConntrackMessage::Get(identity), 0)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            entry => Ok(wire::connection(entry.context("cannot read a conntrack entry")?.attributes())),
        }
    }

    /// In every zone, since a rule of the host may have put our own translations in one.
    pub(crate) fn forget(&self, is_doomed: impl Fn(&Connection) -> bool) -> Result<Vec<Connection>> {
        let doomed = self.find_in_any_zone(is_doomed)?;
        doomed.iter().try_for_each(|connection| self.delete(connection))?;
        Ok(doomed)
    }

    pub(crate) fn delete(&self, connection: &Connection) -> Result<()> {
        let message = ConntrackMessage::Delete(connection.identity.clone());
        self.change(connection.original, message, 0).context("cannot delete a conntrack entry")
    }

    /// Makes an entry for a flow that began elsewhere. With a `refusal`, it is as after [`Self::refuse`].
    pub(crate) fn resume(&self, flow: &Flow, refusal: Option<u32>) -> Result<()> {
        if !wire::is_trackable(flow) {
            return Ok(());
        }
        // Kube-OVN routes a migrating VM's packets here before this node knows its addresses,
        // and the untranslated entry that they leave would clash with the flow's.
        let as_sent = Tuple::from_backend(flow);
        let stray = ConntrackMessage::Delete(vec![wire::identity(as_sent, flow.opened_by)]);
        self.change(as_sent, stray, 0).context("cannot delete a conntrack entry")?;
        let (original, reply) = Tuple::of_flow(flow);
        let refused =
            refusal.into_iter().flat_map(|mark| wire::refusal(mark, flow.expires_in.min(REFUSED_FOR)));
        // Of two attributes of a kind, the kernel takes the later.
        let message = ConntrackMessage::New(
            wire::resumption(flow, original, reply).into_iter().chain(refused).collect(),
        );
        self.change(original, message, NLM_F_CREATE | NLM_F_EXCL).context("cannot make a conntrack entry")
    }

    /// Has conntrack take a TCP connection as open, and stop checking its window, since
    /// some of its packets pass another node.
    pub(crate) fn loosen(&self, connection: &Connection) -> Result<()> {
        self.update(connection, vec![wire::loose_tcp()])
    }

    pub(crate) fn expire(&self, connection: &Connection, seconds: u32) -> Result<()> {
        self.update(connection, vec![ConntrackAttribute::CtaTimeout(seconds)])
    }

    /// Has nftables drop a flow's packets, by one of the marks for that.
    pub(crate) fn refuse(&self, connection: &Connection, mark: u32) -> Result<()> {
        self.update(connection, wire::refusal(mark, connection.expires_in.min(REFUSED_FOR)))
    }

    fn update(&self, connection: &Connection, attributes: Vec<ConntrackAttribute>) -> Result<()> {
        let message = ConntrackMessage::New([connection.identity.clone(), attributes].concat());
        self.change(connection.original, message, 0).context("cannot change a conntrack entry")
    }

    /// Packets make and end entries all the time, so losing a race with one is no failure.
    fn change(&self, of: Tuple, message: ConntrackMessage, flags: u16) -> Result<()> {
        let family = super::table_family(Family::of(of.source.ip()));
        match self.0.send_batch(&encode(family, message, flags)) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AlreadyExists) => Ok(()),
            sent => Ok(sent?),
        }
    }
}
