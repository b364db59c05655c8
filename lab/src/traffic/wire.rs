//! Raw sockets: sends crafted packets from a host, and shows those that arrive at it.

use std::{
    io::Read,
    net::{IpAddr, SocketAddr},
    os::fd::AsRawFd,
};

use anyhow::{Context, Result, bail};
use nix::{
    libc,
    sys::socket::{MsgFlags, sendto},
};
use socket2::{Domain, SockFilter, Socket, Type};
use tokio::{net::UdpSocket, time::timeout};

use crate::{
    Host,
    network::addresses::octets,
    traffic::{End, SILENCE, in_time, packet::Packet},
};

pub struct Wire {
    sender: Socket,
    /// A packet socket, which reads as any datagram socket does.
    tap: UdpSocket,
    place: String,
}

impl End {
    /// Starts to record what arrives at this host for this address.
    pub fn wire(&self) -> Result<Wire> {
        let sender = self.host.socket(self.domain(), Type::RAW, Some(libc::IPPROTO_RAW.into()))?;
        let ether_type = if self.ip.is_ipv4() { libc::ETH_P_IP } else { libc::ETH_P_IPV6 };
        let protocol = i32::from((ether_type as u16).to_be());
        let tap = self.host.socket(Domain::PACKET, Type::DGRAM.nonblocking(), Some(protocol.into()))?;
        tap.attach_filter(&addressed_to(self.ip))?;
        // Drop what came in before the filter was on.
        while (&tap).read(&mut [0]).is_ok() {}
        Ok(Wire {
            sender,
            tap: UdpSocket::from_std(tap.into())?,
            place: format!("{} on {}", self.ip, self.host.name()),
        })
    }
}

impl Wire {
    /// Sends a packet as it is, with any source.
    pub fn send(&self, packet: &Packet) -> Result<()> {
        self.send_bytes(&packet.bytes(), packet.destination)
    }

    pub fn send_bytes(&self, bytes: &[u8], towards: IpAddr) -> Result<()> {
        let sent = self.sender.send_to(bytes, &SocketAddr::new(towards, 0).into());
        sent.map(drop).with_context(|| format!("sending from {} to {towards}", self.place))
    }

    /// The next packet that `wanted` picks.
    pub async fn receive(&self, wanted: impl Fn(&Packet) -> bool) -> Result<Packet> {
        let mut others = Vec::new();
        let search = async {
            loop {
                match self.next().await? {
                    packet if wanted(&packet) => return Ok(packet),
                    other => others.push((other.source, other.protocol, other.word(0), other.word(2))),
                }
            }
        };
        let found = in_time(search).await;
        others.truncate(8);
        found.with_context(|| format!("waiting for a packet at {}, which got only {others:?}", self.place))
    }

    /// Fails if a packet that `unwanted` picks has arrived, or arrives soon.
    pub async fn receives_none(&self, unwanted: impl Fn(&Packet) -> bool) -> Result<()> {
        match timeout(SILENCE, self.receive(unwanted)).await {
            Err(_) => Ok(()),
            Ok(packet) => {
                let packet = packet?;
                let (protocol, source, ports) =
                    (packet.protocol, packet.source, (packet.word(0), packet.word(2)));
                bail!("{} should not have got protocol {protocol} from {source}, ports {ports:?}", self.place)
            }
        }
    }

    async fn next(&self) -> Result<Packet> {
        let mut bytes = vec![0; 1 << 16];
        let length = self.tap.recv(&mut bytes).await?;
        Packet::parse(&bytes[..length])
    }
}

/// A classic BPF program that keeps the packets whose destination is `address`.
fn addressed_to(address: IpAddr) -> Vec<SockFilter> {
    let instruction = |code: u32, skip_unless, value| SockFilter::new(code as u16, 0, skip_unless, value);
    let (first, octets) = (if address.is_ipv4() { 16 } else { 24 }, octets(address));
    let (words, _) = octets.as_chunks();
    let mut program = Vec::new();
    for (index, &word) in words.iter().enumerate() {
        let to_refusal = 2 * (words.len() - index) - 1;
        program.push(instruction(libc::BPF_LD | libc::BPF_ABS, 0, first + 4 * index as u32));
        program.push(instruction(libc::BPF_JMP | libc::BPF_JEQ, to_refusal as u8, u32::from_be_bytes(word)));
    }
    program.extend([u32::MAX, 0].map(|kept| instruction(libc::BPF_RET, 0, kept)));
    program
}

/// What QEMU sends once a migrated guest runs.
pub(crate) fn send_rarp(guest: &Host, interface: &str) -> Result<()> {
    let link = guest.link_address(interface)?;
    let mac = link.addr().context("the guest's interface has no MAC address")?;
    let ethernet = [&[0xff; 6][..], &mac, &[0x80, 0x35]].concat();
    // Ethernet and IPv4, their addresses' lengths, and "reverse request".
    let request = [&[0, 1, 8, 0, 6, 4, 0, 3][..], &mac, &[0; 4], &mac, &[0; 4]].concat();
    let mut frame = [ethernet, request].concat();
    frame.resize(60, 0);
    let socket = guest.socket(Domain::PACKET, Type::RAW, None)?;
    sendto(socket.as_raw_fd(), &frame, &link, MsgFlags::empty())?;
    Ok(())
}
