//! Reads a few of conntrack's entries again and again, at a cost that the other entries do not add to.

use std::{fs, io::ErrorKind};

use ahash::AHashMap;
use anyhow::{Context, Result};
use netlink_packet_netfilter::conntrack::ConntrackAttribute;
use nix::{
    libc,
    sys::socket::{setsockopt, sockopt},
};
use rtnetlink::sys::{Socket, protocols::NETLINK_NETFILTER};

use super::{Connection, Conntrack, Tuple, wire};
use crate::datapath::{netfilter::netlink::Object, netlink};

/// Room for the news of about 20,000 entries.
const BUFFER_LEN: usize = 8 << 20;

/// The names of the entries that were wanted. One listing finds them, and the kernel's events add the newer ones.
pub(crate) struct Index {
    events: Socket,
    names: AHashMap<Tuple, Vec<ConntrackAttribute>>,
    is_complete: bool,
}

impl Index {
    /// While it exists, every new connection of the node costs an event.
    pub(crate) fn new() -> Result<Self> {
        let mut events = Socket::new(NETLINK_NETFILTER)?;
        events.bind_auto()?;
        setsockopt(&events, sockopt::RcvBufForce, &BUFFER_LEN)?;
        events.add_membership(libc::NFNLGRP_CONNTRACK_NEW as u32).context("cannot watch conntrack")?;
        Ok(Self { events, names: AHashMap::new(), is_complete: false })
    }

    /// Call it when the test that [`Self::find`] gets has come to allow more.
    pub(crate) fn invalidate(&mut self) {
        self.is_complete = false;
    }

    /// As [`Conntrack::find`].
    pub(crate) fn find(&mut self, is_wanted: impl Fn(&Connection) -> bool) -> Result<Vec<Connection>> {
        self.read_events(&is_wanted)?;
        let conntrack = Conntrack::open()?;
        let found = if self.is_complete && has_events() {
            let entries = self.names.iter().map(|(&tuple, name)| conntrack.get(tuple, name.clone()));
            entries.filter_map(|entry| entry.map(|it| it.filter(&is_wanted)).transpose()).collect()
        } else {
            conntrack.find(&is_wanted)
        }?;
        self.names = found.iter().map(|it| (it.original, it.identity.clone())).collect();
        self.is_complete = true;
        Ok(found)
    }

    fn read_events(&mut self, is_wanted: impl Fn(&Connection) -> bool) -> Result<()> {
        loop {
            match netlink::receive(&self.events, libc::MSG_DONTWAIT) {
                Ok(datagram) => {
                    let new = netlink::messages(&datagram)
                        .filter_map(|message| wire::connection(Object::of(&message)?.attributes()))
                        .filter(|it| !it.is_zoned && is_wanted(it));
                    self.names.extend(new.map(|it| (it.original, it.identity)));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => self.invalidate(),
                Err(error) => return Err(error).context("cannot read conntrack's events"),
            }
        }
    }
}

/// An admin may switch them off, and a kernel may be built without them.
fn has_events() -> bool {
    fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_events").is_ok_and(|value| value.trim() != "0")
}
