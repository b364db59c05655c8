//! Hears other hosts announce addresses.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::fd::AsRawFd,
};

use anyhow::{Context, Result};
use futures::future::OptionFuture;
use nix::{
    libc::{self, BPF_ABS, BPF_B, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_MISC, BPF_RET, BPF_TAX, BPF_W, BPF_X},
    sys::socket::{LinkAddr, SockaddrIn6, SockaddrLike, recvfrom},
};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};
use tokio::io::{Interest, unix::AsyncFd};

use super::{Host, Proxy};

/// Offsets in an ARP packet, and in a neighbour advertisement from its ICMPv6 header on.
const ARP_SENDER: usize = 14;
const ARP_TARGET: usize = 24;
const NA_TARGET: usize = 8;
const NA_MAC: usize = 26;
const KEPT_BYTES: usize = 64;

pub(crate) struct Listener {
    arp: AsyncFd<Socket>,
    /// `None` on a kernel without IPv6.
    ndp: Option<AsyncFd<Socket>>,
}

pub(crate) struct Announcement {
    proxy: Proxy,
    mac: [u8; 6],
}

impl Announcement {
    /// The address, if this is another host announcing it where we answer for it too.
    pub(crate) fn rival_for(&self, host: &Host) -> Option<IpAddr> {
        let is_rival = host.ours.proxies.contains(&self.proxy)
            && host.links.values().all(|link| link.mac != Some(self.mac));
        is_rival.then_some(self.proxy.address)
    }
}

impl Listener {
    /// The filters keep all other traffic from waking the agent.
    pub(crate) fn open() -> Result<Self> {
        let step = |code: u32, skip_if_unequal, value: usize| {
            SockFilter::new(code as u16, 0, skip_if_unequal, value as u32)
        };
        let load = |size, at| step(BPF_LD | size | BPF_ABS, 0, at);
        let require = |value, left| step(BPF_JMP | BPF_JEQ | BPF_K, left, value);
        let verdict = |bytes| step(BPF_RET | BPF_K, 0, bytes);
        let is_gratuitous = [
            load(BPF_W, ARP_SENDER),
            step(BPF_MISC | BPF_TAX, 0, 0),
            load(BPF_W, ARP_TARGET),
            step(BPF_JMP | BPF_JEQ | BPF_X, 1, 0),
            verdict(KEPT_BYTES),
            verdict(0),
        ];
        let in_ip_header = |at: i32| (libc::SKF_NET_OFF + at) as usize;
        // Of type 136, from this link, to a multicast group.
        let is_advertisement = [
            load(BPF_B, 0),
            require(136, 5),
            load(BPF_B, in_ip_header(7)),
            require(255, 3),
            load(BPF_B, in_ip_header(24)),
            require(0xff, 1),
            verdict(KEPT_BYTES),
            verdict(0),
        ];
        let arp = Protocol::from(i32::from((libc::ETH_P_ARP as u16).to_be()));
        let arp = open(Domain::PACKET, Type::DGRAM, arp, &is_gratuitous).context("cannot listen for ARP")?;
        // A packet socket would have the kernel clone every IPv6 packet that the node receives.
        let ndp = match open(Domain::IPV6, Type::RAW, Protocol::ICMPV6, &is_advertisement) {
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => None,
            opened => Some(opened.context("cannot listen for neighbour advertisements")?),
        };
        Ok(Self { arp, ndp })
    }

    pub(crate) async fn next(&self) -> Announcement {
        loop {
            let heard = tokio::select! {
                heard = self.next_arp() => heard,
                Some(heard) = OptionFuture::from(self.ndp.as_ref().map(next_advertisement)) => heard,
            };
            if let Some(announcement) = heard {
                return announcement;
            }
        }
    }

    async fn next_arp(&self) -> Option<Announcement> {
        let (bytes, from) = receive::<LinkAddr>(&self.arp).await?;
        let address = Ipv4Addr::from(*bytes.get(ARP_SENDER..)?.first_chunk()?).into();
        let proxy = Proxy { address, interface: from.ifindex().try_into().ok()? };
        Some(Announcement { proxy, mac: from.addr()? })
    }
}

/// An agent sends from a link-local address, whose scope is the interface, and names its MAC in the one option.
async fn next_advertisement(socket: &AsyncFd<Socket>) -> Option<Announcement> {
    let (bytes, from) = receive::<SockaddrIn6>(socket).await?;
    let address = Ipv6Addr::from(*bytes.get(NA_TARGET..)?.first_chunk::<16>()?).into();
    let mac = *bytes.get(NA_MAC..)?.first_chunk()?;
    Some(Announcement { proxy: Proxy { address, interface: from.scope_id() }, mac })
}

fn open(
    domain: Domain,
    kind: Type,
    protocol: Protocol,
    filter: &[SockFilter],
) -> io::Result<AsyncFd<Socket>> {
    let socket = Socket::new(domain, kind.nonblocking(), Some(protocol))?;
    socket.attach_filter(filter)?;
    // What came before the filter is not an announcement.
    while recvfrom::<()>(socket.as_raw_fd(), &mut [0; 1]).is_ok() {}
    // SAFETY: a `Socket` owns its descriptor, and keeps it open until it is dropped.
    Ok(unsafe { AsyncFd::register(socket) }?)
}

async fn receive<Sender: SockaddrLike>(socket: &AsyncFd<Socket>) -> Option<(Vec<u8>, Sender)> {
    let mut bytes = [0; KEPT_BYTES];
    let read = |socket: &Socket| Ok(recvfrom(socket.as_raw_fd(), &mut bytes)?);
    let (len, from) = socket.async_io(Interest::READABLE, read).await.ok()?;
    Some((bytes[..len].to_vec(), from?))
}
