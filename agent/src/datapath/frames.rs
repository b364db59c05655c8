//! Builds and sends the agent's own Ethernet frames.

use std::{
    net::{Ipv4Addr, Ipv6Addr},
    os::fd::{AsRawFd, OwnedFd},
};

use anyhow::{Context, Result};
use etherparse::{ArpHardwareId, ArpOperation, ArpPacket, EtherType, Icmpv6Type, PacketBuilder};
use nix::{
    errno::Errno,
    libc,
    sys::socket::{self, AddressFamily, LinkAddr, MsgFlags, SockFlag, SockType, SockaddrLike},
};

use crate::host::{Index, Mac};

pub(super) const ALL_NODES_MAC: Mac = [0x33, 0x33, 0, 0, 0, 1];

pub(super) struct PacketSocket(OwnedFd);

impl PacketSocket {
    pub(super) fn open() -> Result<Self> {
        // With no protocol, the socket receives nothing.
        let socket = socket::socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None);
        socket.map(Self).context("cannot open a packet socket; the agent needs CAP_NET_RAW")
    }

    /// Has its frames skip the interface's tc hooks, where a CNI would drop what its pod network does not know.
    pub(super) fn bypassing_hooks(self) -> Result<Self> {
        let on: libc::c_int = 1;
        // SAFETY: the pointer is to a whole `c_int`, whose size goes with it.
        Errno::result(unsafe {
            let (value, size) = ((&raw const on).cast(), size_of_val(&on) as libc::socklen_t);
            libc::setsockopt(self.0.as_raw_fd(), libc::SOL_PACKET, libc::PACKET_QDISC_BYPASS, value, size)
        })?;
        Ok(self)
    }

    pub(super) fn send(&self, interface: Index, frame: &[u8]) -> Result<()> {
        let raw = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: 0,
            sll_ifindex: interface.try_into()?,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        // SAFETY: the pointer is to a whole `sockaddr_ll`, which is what a `LinkAddr` holds.
        let to =
            unsafe { LinkAddr::from_raw((&raw const raw).cast(), None) }.context("not a link address")?;
        socket::sendto(self.0.as_raw_fd(), frame, &to, MsgFlags::empty())?;
        Ok(())
    }
}

pub(super) fn arp_request(mac: Mac, sender: Ipv4Addr, target: Ipv4Addr) -> Result<Vec<u8>> {
    let (link, network, request) = (ArpHardwareId::ETHERNET, EtherType::IPV4, ArpOperation::REQUEST);
    let arp = ArpPacket::new(link, network, request, &mac, &sender.octets(), &[0; 6], &target.octets())?;
    let mut frame = Vec::new();
    PacketBuilder::ethernet2(mac, [0xff; 6]).arp(arp).write(&mut frame)?;
    Ok(frame)
}

pub(super) fn neighbour_solicitation(mac: Mac, source: Ipv6Addr, target: Ipv6Addr) -> Result<Vec<u8>> {
    let [.., a, b, c] = target.octets();
    let solicited_node = [0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, a, b, c];
    let macs = [mac, [0x33, 0x33, 0xff, a, b, c]];
    icmpv6(macs, source, solicited_node.into(), Icmpv6Type::NeighborSolicitation, &target.octets())
}

/// `macs` are the frame's source and destination.
pub(super) fn to_all_nodes(
    macs: [Mac; 2],
    source: Ipv6Addr,
    kind: Icmpv6Type,
    body: &[u8],
) -> Result<Vec<u8>> {
    icmpv6(macs, source, Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1), kind, body)
}

fn icmpv6(
    [from, to]: [Mac; 2],
    source: Ipv6Addr,
    group: Ipv6Addr,
    kind: Icmpv6Type,
    body: &[u8],
) -> Result<Vec<u8>> {
    let mut frame = Vec::new();
    PacketBuilder::ethernet2(from, to)
        .ipv6(source.octets(), group.octets(), u8::MAX)
        .icmpv6(kind)
        .write(&mut frame, body)?;
    Ok(frame)
}
