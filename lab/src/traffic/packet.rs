//! IP packets written and checked byte by byte, with no code shared with the datapaths.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use etherparse::LaxIpSlice;

use crate::network::addresses::octets;

pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const GRE: u8 = 47;
pub const ESP: u8 = 50;
pub const ICMPV6: u8 = 58;
pub const SCTP: u8 = 132;

pub const SYN: u8 = 0x02;
pub const ACK: u8 = 0x10;

const HOP_BY_HOP: u8 = 0;
const FRAGMENT: u8 = 44;
const DESTINATION_OPTIONS: u8 = 60;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    /// The TTL or hop limit.
    pub hops: u8,
    /// Whether it carries padding as IPv4 options, or as two IPv6 extension headers.
    pub options: bool,
    pub fragment: Option<Fragment>,
    /// All that follows the IP headers.
    pub payload: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fragment {
    pub id: u16,
    /// In bytes.
    pub offset: u16,
    pub more: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IcmpError {
    PortUnreachable,
    TimeExceeded,
    TooBig { mtu: u16 },
}

impl Packet {
    pub fn new(source: IpAddr, destination: IpAddr, protocol: u8, payload: &[u8]) -> Self {
        Self {
            source,
            destination,
            protocol,
            hops: 64,
            options: false,
            fragment: None,
            payload: payload.into(),
        }
    }

    pub fn udp(from: impl Into<SocketAddr>, to: impl Into<SocketAddr>, data: &[u8]) -> Self {
        let length = (8 + data.len() as u16).to_be_bytes();
        Self::with_ports(from.into(), to.into(), UDP, &[&length, &[0, 0], data].concat()).summed(6)
    }

    /// A segment without data, between ends whose first sequence number is 1.
    pub fn tcp(from: impl Into<SocketAddr>, to: impl Into<SocketAddr>, flags: u8) -> Self {
        let rest = [0, 0, 0, 1, 0, 0, 0, 2, 5 << 4, flags, 0xff, 0xff, 0, 0, 0, 0];
        Self::with_ports(from.into(), to.into(), TCP, &rest).summed(16)
    }

    /// An INIT, or with `answer` the INIT ACK that it expects.
    pub fn sctp(from: impl Into<SocketAddr>, to: impl Into<SocketAddr>, answer: bool) -> Self {
        let (tag, chunk) = if answer { (7, 2) } else { (0, 1) };
        let common = [0, 0, 0, tag, 0, 0, 0, 0];
        let init = [chunk, 0, 0, 20, 0, 0, 0, 7, 0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1];
        let mut packet = Self::with_ports(from.into(), to.into(), SCTP, &[&common[..], &init].concat());
        let sum = crc32c(&packet.payload);
        packet.payload[8..12].copy_from_slice(&sum.to_le_bytes());
        packet
    }

    /// An echo request, or with `answer` its reply.
    pub fn echo(source: IpAddr, destination: IpAddr, id: u16, answer: bool) -> Self {
        let (protocol, types) = if source.is_ipv4() { (ICMP, [8, 0]) } else { (ICMPV6, [128, 129]) };
        let [high, low] = id.to_be_bytes();
        let message = [types[usize::from(answer)], 0, 0, 0, high, low, 0, 1, 7, 7, 7];
        Self::new(source, destination, protocol, &message).summed(2)
    }

    /// The error that `source` would send about `offender`.
    pub fn icmp_error(source: IpAddr, error: IcmpError, offender: &Self) -> Self {
        let (protocol, header) = error.header(source);
        Self::new(source, offender.source, protocol, &[&header[..], &offender.bytes()].concat()).summed(2)
    }

    fn with_ports(from: SocketAddr, to: SocketAddr, protocol: u8, rest: &[u8]) -> Self {
        let payload = [&from.port().to_be_bytes(), &to.port().to_be_bytes(), rest].concat();
        Self::new(from.ip(), to.ip(), protocol, &payload)
    }

    fn summed(mut self, at: usize) -> Self {
        let sum = match !self.sum() {
            0 if self.protocol == UDP => 0xffff,
            sum => sum,
        };
        self.payload[at..at + 2].copy_from_slice(&sum.to_be_bytes());
        self
    }

    fn sum(&self) -> u16 {
        if self.protocol == ICMP {
            return ones_complement_sum(&self.payload);
        }
        let rest = [[0, self.protocol], (self.payload.len() as u16).to_be_bytes()].concat();
        ones_complement_sum(
            &[&octets(self.source)[..], &octets(self.destination), &rest, &self.payload].concat(),
        )
    }

    /// Whether the transport checksum is right. It must have been computed, and not offloaded.
    pub fn checksum_holds(&self) -> bool {
        match self.protocol {
            SCTP => {
                let unsummed = [&self.payload[..8], &[0; 4], &self.payload[12..]].concat();
                self.payload[8..12] == crc32c(&unsummed).to_le_bytes()
            }
            ICMP | ICMPV6 | TCP | UDP => self.sum() == 0xffff,
            _ => true,
        }
    }

    /// The 16 bits at this place of the payload.
    pub fn word(&self, at: usize) -> Option<u16> {
        Some(u16::from_be_bytes(*self.payload.get(at..)?.first_chunk()?))
    }

    /// The source and destination with their ports.
    pub fn ends(&self) -> Option<(SocketAddr, SocketAddr)> {
        Some(((self.source, self.word(0)?).into(), (self.destination, self.word(2)?).into()))
    }

    /// This ICMP error's inner packet, if it is that kind of error. Any MTU matches.
    pub fn inner_packet(&self, error: IcmpError) -> Option<Self> {
        let (protocol, header) = error.header(self.source);
        let inner =
            self.payload.get(8..).filter(|_| self.protocol == protocol && self.payload[..2] == header[..2]);
        Self::parse(inner?).ok()
    }

    /// Cuts the packet into fragments of `size` bytes of payload, a multiple of 8.
    pub fn fragments(&self, size: usize) -> Vec<Self> {
        let id = rand::random_range(1..=u16::MAX);
        let piece = |(index, payload): (usize, &[u8])| {
            let more = (index + 1) * size < self.payload.len();
            let fragment = Some(Fragment { id, offset: (index * size) as u16, more });
            Self { fragment, payload: payload.into(), ..*self }
        };
        self.payload.chunks(size).enumerate().map(piece).collect()
    }

    pub fn bytes(&self) -> Vec<u8> {
        let addresses = [octets(self.source), octets(self.destination)].concat();
        let header = if self.source.is_ipv4() { self.ipv4(&addresses) } else { self.ipv6(&addresses) };
        [&header[..], &self.payload].concat()
    }

    fn ipv4(&self, addresses: &[u8]) -> Vec<u8> {
        let options: &[u8] = if self.options { &[1, 1, 1, 1, 1, 1, 1, 0] } else { &[] };
        let length = 20 + options.len();
        let (id, flags) = match self.fragment {
            Some(Fragment { id, offset, more }) => (id, u16::from(more) << 13 | (offset / 8)),
            None => (1, 1 << 14),
        };
        let words = [(length + self.payload.len()) as u16, id, flags].map(u16::to_be_bytes).concat();
        let (start, end) = ([0x40 | (length / 4) as u8, 0], [self.hops, self.protocol, 0, 0]);
        let mut header = [&start[..], &words, &end, addresses, options].concat();
        let sum = !ones_complement_sum(&header);
        header[10..12].copy_from_slice(&sum.to_be_bytes());
        header
    }

    fn ipv6(&self, addresses: &[u8]) -> Vec<u8> {
        let (mut next, mut extensions) = (self.protocol, Vec::new());
        let mut prepend = |kind, [a, b, c, d, e, f]: [u8; 6]| {
            extensions.splice(..0, [std::mem::replace(&mut next, kind), 0, a, b, c, d, e, f]);
        };
        if let Some(Fragment { id, offset, more }) = self.fragment {
            let ([a, b], [e, f]) = ((offset | u16::from(more)).to_be_bytes(), id.to_be_bytes());
            prepend(FRAGMENT, [a, b, 0, 0, e, f]);
        }
        if self.options {
            prepend(DESTINATION_OPTIONS, [1, 4, 0, 0, 0, 0]);
            prepend(HOP_BY_HOP, [1, 4, 0, 0, 0, 0]);
        }
        let [high, low] = ((extensions.len() + self.payload.len()) as u16).to_be_bytes();
        [&[0x60, 0, 0, 0, high, low, next, self.hops], addresses, &extensions].concat()
    }

    /// Reads a packet, which may be cut short. A fragment is read as if it were whole.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let (ip, _) = LaxIpSlice::from_slice(bytes).context("not an IP packet")?;
        let payload = ip.payload();
        let (hops, options) = match &ip {
            LaxIpSlice::Ipv4(ip) => {
                anyhow::ensure!(ones_complement_sum(ip.header().slice()) == 0xffff, "wrong header checksum");
                (ip.header().ttl(), !ip.header().options().is_empty())
            }
            LaxIpSlice::Ipv6(ip) => (ip.header().hop_limit(), ip.header().next_header().0 == HOP_BY_HOP),
        };
        let plain = Self::new(ip.source_addr(), ip.destination_addr(), payload.ip_number.0, payload.payload);
        Ok(Self { hops, options, ..plain })
    }
}

impl IcmpError {
    fn header(self, source: IpAddr) -> (u8, [u8; 8]) {
        let (v4, v6, mtu) = match self {
            Self::PortUnreachable => ([3, 3], [1, 4], 0),
            Self::TimeExceeded => ([11, 0], [3, 0], 0),
            Self::TooBig { mtu } => ([3, 4], [2, 0], mtu),
        };
        let (protocol, [kind, code]) = if source.is_ipv4() { (ICMP, v4) } else { (ICMPV6, v6) };
        let [high, low] = u16::to_be_bytes(mtu);
        (protocol, [kind, code, 0, 0, 0, 0, high, low])
    }
}

fn ones_complement_sum(bytes: &[u8]) -> u16 {
    bytes.chunks(2).fold(0, |sum: u16, pair| {
        let (sum, carry) = sum.overflowing_add(u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]));
        sum + u16::from(carry)
    })
}

fn crc32c(bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| crc >> 1 ^ if crc & 1 == 1 { 0x82f6_3b78 } else { 0 };
    !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift))
}
