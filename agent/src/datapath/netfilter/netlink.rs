//! Requests to nf_tables and conntrack over netlink.
//!
//! The agent never runs `nft`: before 1.1.2 it crashes on any set that a later version has made,
//! and the sets of a later version would crash the older `nft` of kube-proxy, Calico or the host.

use std::io::{self, ErrorKind};

use anyhow::{Context, Result, bail};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
    nftables::NfTablesMessage, none::ControlMessage,
};
use nix::{
    libc,
    sys::{
        socket::{setsockopt, sockopt},
        time::TimeVal,
    },
};
use rtnetlink::{
    packet_core::{
        DefaultNla, Emitable, NLA_F_NESTED, NLA_HEADER_SIZE, NLM_F_CREATE, NLM_F_DUMP, NLM_F_DUMP_INTR,
        NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NlasIterator,
    },
    sys::{self, protocols::NETLINK_NETFILTER},
};

use crate::{datapath::netlink, timeout};

/// A listing starts over if any program commits a change meanwhile.
const DUMP_TRIES: usize = 16;
/// `struct nfgenmsg`, which starts with the family.
const HEADER_LEN: usize = 4;

pub(crate) struct Socket {
    socket: sys::Socket,
    /// What the kernel's notifications name as the sender of this socket's changes.
    pub(super) port: u32,
}

/// A table, chain, rule, list of elements or connection, as the kernel describes it.
pub(super) struct Object {
    pub(super) family: NetfilterProtoFamily,
    pub(super) bytes: Vec<u8>,
}

/// Netlink attributes, read without decoding them all. The crate's types lose an element's counter,
/// and would fail on whatever they do not expect in another program's rules.
#[derive(Clone, Copy)]
pub(super) struct Attributes<'a>(pub(super) &'a [u8]);

/// Changes that the kernel makes all at once, or not at all.
#[derive(Default)]
pub(super) struct Transaction(Vec<u8>);

impl Socket {
    pub(crate) fn open() -> Result<Self> {
        let mut socket = sys::Socket::new(NETLINK_NETFILTER).context("cannot reach netfilter")?;
        let port = socket.bind_auto()?.port_number();
        socket.set_cap_ack(true)?;
        let limit = TimeVal::new(timeout::KERNEL.as_secs().try_into()?, 0);
        setsockopt(&socket, sockopt::ReceiveTimeout, &limit)?;
        Ok(Self { socket, port })
    }

    /// A table, chain or set that does not exist lists as empty.
    pub(super) fn dump(&self, family: NetfilterProtoFamily, request: NfTablesMessage) -> Result<Vec<Object>> {
        let request = encode(family, request, NLM_F_DUMP);
        for _ in 0..DUMP_TRIES {
            match self.try_dump(&request, Some) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
                listed => return listed.context("cannot list nftables"),
            }
        }
        bail!("cannot list nftables: another program changes it without pause")
    }

    /// Keeps only what `pick` makes of each object, since a listing may be long.
    pub(super) fn try_dump<T>(
        &self,
        request: &[u8],
        mut pick: impl FnMut(Object) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        self.socket.send(request, 0)?;
        let (mut objects, mut is_consistent) = (Vec::new(), true);
        loop {
            let datagram = netlink::receive(&self.socket, 0)?;
            for message in netlink::messages(&datagram) {
                is_consistent &= message.flags() & NLM_F_DUMP_INTR == 0;
                if !matches!(message.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                    objects.extend(Object::of(&message).and_then(&mut pick));
                    continue;
                }
                netlink::outcome(&message)?;
                return if is_consistent { Ok(objects) } else { Err(ErrorKind::Interrupted.into()) };
            }
        }
    }

    pub(super) fn get(&self, request: &[u8]) -> io::Result<Object> {
        self.socket.send(request, 0)?;
        let datagram = netlink::receive(&self.socket, 0)?;
        let answer = netlink::messages(&datagram).next().ok_or(ErrorKind::InvalidData)?;
        if answer.message_type() == NLMSG_ERROR {
            netlink::outcome(&answer)?;
        }
        Ok(Object::of(&answer).ok_or(ErrorKind::InvalidData)?)
    }

    pub(super) fn commit(&self, Transaction(changes): Transaction) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, libc::NFNL_SUBSYS_NFTABLES as u16);
        let [begin, end] = [ControlMessage::BatchBegin, ControlMessage::BatchEnd]
            .map(|control| netlink::encode(NetfilterMessage::new(header.clone(), control).into(), 0));
        Ok(self.send_batch(&[begin, changes, end].concat())?)
    }

    pub(super) fn send_batch(&self, batch: &[u8]) -> io::Result<()> {
        let first_refusal = netlink::send_batch(&self.socket, batch)?.into_iter().next();
        first_refusal.map_or(Ok(()), |(_, error)| Err(error))
    }
}

impl Transaction {
    /// The changes of all these batches, without the messages that begin and end each.
    pub(super) fn of_batches(batches: &[&[u8]]) -> Self {
        const CONTROL_LEN: usize = size_of::<libc::nlmsghdr>() + HEADER_LEN;
        Self(
            batches
                .iter()
                .flat_map(|batch| &batch[CONTROL_LEN..batch.len() - CONTROL_LEN])
                .copied()
                .collect(),
        )
    }

    pub(super) fn push(&mut self, family: NetfilterProtoFamily, change: NfTablesMessage) {
        let adds = matches!(change, NfTablesMessage::NewTable(_) | NfTablesMessage::NewSetElement(_));
        self.0.extend(encode(family, change, if adds { NLM_F_CREATE } else { 0 }));
    }
}

impl Object {
    pub(super) fn of(message: &NetlinkBuffer<&[u8]>) -> Option<Self> {
        let (header, bytes) = message.payload().split_at_checked(HEADER_LEN)?;
        Some(Self { family: header[0].into(), bytes: bytes.into() })
    }

    pub(super) fn attributes(&self) -> Attributes<'_> {
        Attributes(&self.bytes)
    }
}

impl<'a> Attributes<'a> {
    /// Every attribute of this kind.
    pub(super) fn all(self, kind: u16) -> impl Iterator<Item = Self> {
        let found = NlasIterator::new(self.0).map_while(Result::ok).filter(move |it| it.kind() == kind);
        found.map(|attribute| {
            let value_len = attribute.value_length();
            Self(&attribute.into_inner()[NLA_HEADER_SIZE..][..value_len])
        })
    }

    pub(super) fn get(self, kind: u16) -> Option<Self> {
        self.all(kind).next()
    }

    /// The members of the list of this kind.
    pub(super) fn list(self, kind: u16) -> impl Iterator<Item = Self> {
        const LIST_MEMBER: u16 = 1;
        self.all(kind).flat_map(|list| list.all(LIST_MEMBER))
    }

    pub(super) fn text(self, kind: u16) -> Option<&'a str> {
        Some(str::from_utf8(self.get(kind)?.0).ok()?.trim_end_matches('\0'))
    }

    pub(super) fn bytes<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.get(kind)?.0.try_into().ok()
    }

    pub(super) fn u32(self, kind: u16) -> Option<u32> {
        self.bytes(kind).map(u32::from_be_bytes)
    }

    pub(super) fn u64(self, kind: u16) -> Option<u64> {
        self.bytes(kind).map(u64::from_be_bytes)
    }
}

pub(super) fn nested(kind: u16, attributes: &[DefaultNla]) -> DefaultNla {
    let mut bytes = vec![0; attributes.buffer_len()];
    attributes.emit(&mut bytes);
    DefaultNla::new(kind | NLA_F_NESTED, bytes)
}

pub(super) fn encode(
    family: NetfilterProtoFamily,
    message: impl Into<NetfilterMessageInner>,
    flags: u16,
) -> Vec<u8> {
    netlink::encode(NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), message).into(), flags)
}
