//! Hands frames to a node's interface, and times the kernel's work on them.
//!
//! A veth delivers in a softirq that runs before the sending call returns, so the sending
//! thread's CPU time covers all that the node does with a frame.

use std::{io::IoSlice, os::fd::AsRawFd, time::Duration};

use anyhow::{Context, Result, ensure};
use lab::{Host, Port};
use mooring_api::Family;
use nix::{
    ifaddrs::getifaddrs,
    libc,
    sys::socket::{LinkAddr, MsgFlags, MultiHeaders, bind, sendmmsg},
    time::ClockId,
};
use socket2::{Domain, Socket, Type};

/// Frames for each system call.
const BATCH: usize = 250;

pub(crate) struct Injector {
    socket: Socket,
    header: Vec<u8>,
}

impl Injector {
    /// Sends from `port`, the far end of the node's `interface`.
    pub(crate) fn new(port: &Port, node: &Host, interface: &str, family: Family) -> Result<Self> {
        let (own, target) = (link(&port.host, &port.name)?, link(node, interface)?);
        let socket = port.host.socket(Domain::PACKET, Type::RAW, None)?;
        bind(socket.as_raw_fd(), &own)?;
        Ok(Self { socket, header: header(&own, &target, family) })
    }

    /// Sends its packets as the payloads of a connected socket.
    pub(crate) fn of_socket(socket: Socket) -> Self {
        Self { socket, header: Vec::new() }
    }

    /// Sends `count` frames, going round `packets`, and returns the CPU time that it took.
    pub(crate) fn send(&self, packets: &[Vec<u8>], count: usize) -> Result<Duration> {
        let frames: Vec<_> = packets.iter().map(|packet| [&self.header[..], packet].concat()).collect();
        let slices: Vec<_> = frames.iter().cycle().take(count).map(|frame| [IoSlice::new(frame)]).collect();
        let mut headers = MultiHeaders::<LinkAddr>::preallocate(BATCH, None);
        let clock = || anyhow::Ok(Duration::from(ClockId::CLOCK_THREAD_CPUTIME_ID.now()?));
        let start = clock()?;
        for batch in slices.chunks(BATCH) {
            let sent =
                sendmmsg(self.socket.as_raw_fd(), &mut headers, batch, [None; BATCH], [], MsgFlags::empty());
            ensure!(sent?.count() == batch.len(), "the kernel took only part of a batch");
        }
        Ok(clock()? - start)
    }
}

/// An Ethernet header.
pub(crate) fn header(from: &LinkAddr, to: &LinkAddr, family: Family) -> Vec<u8> {
    let ether_type = if family == Family::IPv4 { libc::ETH_P_IP } else { libc::ETH_P_IPV6 };
    [to, from]
        .into_iter()
        .filter_map(LinkAddr::addr)
        .flatten()
        .chain((ether_type as u16).to_be_bytes())
        .collect()
}

pub(crate) fn link(host: &Host, interface: &str) -> Result<LinkAddr> {
    host.run(|| {
        let mut addresses = getifaddrs()?.filter(|it| it.interface_name == interface);
        addresses.find_map(|it| it.address?.as_link_addr().copied()).context("no such interface")
    })
}
