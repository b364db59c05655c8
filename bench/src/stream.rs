//! A stream of 64-byte packets into a node, and the sink that must get them all.

use std::{
    net::{IpAddr, SocketAddr},
    ops::Range,
};

use anyhow::{Result, ensure};
use ipnet::IpNet;
use lab::{
    Host, Lab, Port, Sink,
    network::addresses::{BULK, CLIENT, CROWD, PODS},
    traffic::packet::Packet,
};
use mooring_api::Family;
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};

use super::{
    bulk,
    contenders::{CLIENT_PORT, Contender, VM_PORT, Way},
    frames::Injector,
};

const PACKET_BYTES: usize = 64;
const UDP_HEADER: usize = 8;
pub(crate) const PACKETS_PER_ROUND: u32 = 20_000;

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Direction {
    In,
    Out,
}

#[derive(Clone, Copy)]
pub(crate) struct Traffic {
    pub(crate) family: Family,
    pub(crate) direction: Direction,
    pub(crate) peers: Peers,
}

/// Whose packets they are.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Peers {
    /// The client's, in one flow.
    Client,
    /// The crowd's, each in a flow of its own.
    New,
    /// The crowd's, in [`MANY_FLOWS`] flows that are spread over [`MANY_VMS`] VMs.
    Many,
}

pub(crate) const MANY_FLOWS: u32 = 50_000;
pub(crate) const MANY_VMS: u32 = 100;

impl Traffic {
    /// The packet before and after the node has translated it. A peer of the crowd is all zeroes.
    /// `vm` counts only where there are many.
    pub(crate) fn packet(self, contender: &Contender, vm: u32) -> [Packet; 2] {
        let Self { family, direction, peers } = self;
        let data = vec![0; PACKET_BYTES - UDP_HEADER - if family == Family::IPv4 { 20 } else { 40 }];
        let peer = match peers {
            Peers::New | Peers::Many => SocketAddr::new(CROWD.of(family).network(), 0),
            Peers::Client => SocketAddr::new(CLIENT.of(family), CLIENT_PORT),
        };
        let own =
            if peers == Peers::Many { bulk::addresses(vm) } else { [contender.public, contender.backend()] };
        let [public, backend] = own.map(|it| (it.of(family), VM_PORT));
        match direction {
            Direction::In => [public, backend].map(|to| Packet::udp(peer, to, &data)),
            Direction::Out => [backend, public].map(|from| Packet::udp(from, peer, &data)),
        }
    }

    /// The packet of the crowd's flow with this number. Other words make up for the peer's address
    /// and port, so the checksums stay right.
    fn of_flow(self, blank: &[u8], number: u32) -> Vec<u8> {
        const IPV4_ID: usize = 4;
        let (address_len, udp) = if self.family == Family::IPv4 { (4, 20) } else { (16, 40) };
        let is_out = usize::from(self.direction == Direction::Out);
        let (host, port) = (number as u16, 1024 + (number >> 16) as u16);
        let mut bytes = blank.to_vec();
        let mut add = |at: usize, word: u16| {
            let (sum, carry) = u16::from_be_bytes([bytes[at], bytes[at + 1]]).overflowing_add(word);
            bytes[at..at + 2].copy_from_slice(&(sum + u16::from(carry)).to_be_bytes());
        };
        add(udp - 2 - address_len * (1 - is_out), host);
        add(udp + UDP_HEADER, !host);
        add(udp + 2 * is_out, port);
        add(udp + UDP_HEADER + 2, !port);
        if self.family == Family::IPv4 {
            add(IPV4_ID, !host);
        }
        bytes
    }

    /// An nftables expression for this packet, from or to any of its peers.
    fn matching(self, packet: &Packet) -> String {
        let ranges = if self.peers == Peers::Many { &[CROWD, BULK, PODS][..] } else { &[CROWD] };
        let range = |address: IpAddr| {
            let mut ranges = ranges.iter().map(|range| range.of(self.family));
            ranges.find(|range| range.contains(&address)).unwrap_or(IpNet::from(address))
        };
        let ip = if self.family == Family::IPv4 { "ip" } else { "ip6" };
        format!(
            "{ip} saddr {} {ip} daddr {} meta l4proto udp",
            range(packet.source),
            range(packet.destination)
        )
    }
}

pub(crate) struct Stream<'a> {
    contender: &'a Contender<'a>,
    traffic: Traffic,
    injector: Injector,
    /// One for each VM.
    packets: Vec<Vec<u8>>,
    /// The order in which many flows take turns.
    order: Vec<u32>,
    sink: Sink,
    sent: u32,
}

impl<'a> Stream<'a> {
    /// Ends just past the node, or with `is_floor` as soon as the packets arrive at it.
    pub(crate) fn new(lab: &Lab, contender: &'a Contender, traffic: Traffic, is_floor: bool) -> Result<Self> {
        let name = contender.node.name();
        let uplink = ("eth0", Port { host: lab.host("switch")?, name: format!("{name}-lan") });
        let port = &contender.vm.port;
        let inside = match contender.way {
            // Its packets go round the pod network, by the pod's own veth.
            Way::Routed => {
                (port.name.as_str(), Port { host: Host::clone(&contender.vm), name: "eth0".into() })
            }
            _ => ("ovn0", Port { host: port.host.clone(), name: name.into() }),
        };
        let [(entry, source), (_, exit)] =
            if traffic.direction == Direction::In { [uplink, inside] } else { [inside, uplink] };
        let [sent, translated] = traffic.packet(contender, 0);
        let sink = match is_floor {
            true => contender.node.sink(entry, &traffic.matching(&sent))?,
            false => exit.host.sink(&exit.name, &traffic.matching(&translated))?,
        };
        let injector = Injector::new(&source, contender.node, entry, traffic.family)?;
        let vms = if traffic.peers == Peers::Many { MANY_VMS } else { 1 };
        let packets = (0..vms).map(|vm| traffic.packet(contender, vm)[0].bytes()).collect();
        let mut order: Vec<_> = (0..MANY_FLOWS).collect();
        order.shuffle(&mut StdRng::seed_from_u64(1));
        Ok(Self { contender, traffic, injector, packets, order, sink, sent: 0 })
    }

    /// Nanoseconds for each packet of one round.
    pub(crate) fn cost(&mut self) -> Result<f64> {
        let mut first = self.sent;
        if self.traffic.peers == Peers::New {
            // An empty table is conntrack's best case. The eBPF table is kept full.
            if !matches!(self.contender.way, Way::Ebpf | Way::Limit | Way::Bare) {
                self.contender.node.exec(&["conntrack", "--flush"])?;
            }
            // Otherwise these would be the answers to the inbound flows.
            first += if self.traffic.direction == Direction::Out { 1 << 30 } else { 0 };
        }
        self.send(first..first + PACKETS_PER_ROUND)
    }

    /// Sends one packet for each of these flows, and returns the nanoseconds for each.
    pub(crate) fn send(&mut self, flows: Range<u32>) -> Result<f64> {
        let count = flows.len();
        let of_flow =
            |number: u32| self.traffic.of_flow(&self.packets[number as usize % self.packets.len()], number);
        let packets: Vec<_> = match self.traffic.peers {
            Peers::Client => self.packets.clone(),
            Peers::New => flows.map(of_flow).collect(),
            Peers::Many => flows.map(|turn| of_flow(self.order[(turn % MANY_FLOWS) as usize])).collect(),
        };
        self.sent += count as u32;
        Ok(self.injector.send(&packets, count)?.as_nanos() as f64 / count as f64)
    }

    pub(crate) fn check_arrival(self) -> Result<()> {
        let (arrived, way) = (self.sink.count()?, <&str>::from(self.contender.way));
        ensure!(
            arrived == u64::from(self.sent),
            "{way}: {arrived} of {} packets arrived rightly translated",
            self.sent
        );
        self.sink.remove()
    }
}
