//! One descriptor for every packet: its IP header, its transport, and an ICMP error's inner packet.

use bytemuck::Pod;
use mooring_ebpf::{
    Address, Direction, FlowKey, Hints, Port, Reason, Style, Tag, TcpFlags, Traffic,
    headers::{
        ETHERNET_LEN, ETHERTYPE_IPV4, ETHERTYPE_IPV6, Extension, ICMP_LEN, Ipv4, Ipv6, TCP_MIN_LEN, UDP_LEN,
        icmp, icmpv6,
    },
    protocol,
};

use crate::{checksum, skb::Skb, words::write_words};

/// The longest chain of IPv6 extension headers that is followed.
const MAX_EXTENSIONS: usize = 8;
const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const DESTINATION: u8 = 60;
/// `100::`, from the block that is reserved for discarding (RFC 6666).
const DISCARD: Address = Address([0x0100_0000_u32.to_be(), 0, 0, 0]);

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub(crate) enum Fragment {
    Whole,
    First,
    Middle,
    Last,
}

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub(crate) enum Kind {
    /// TCP, UDP, UDP-Lite or SCTP.
    Ports,
    EchoRequest,
    EchoReply,
    /// Carries the start of the packet that caused it: the inner packet.
    IcmpError,
    /// Neighbour discovery and redirects, which never leave their link.
    LinkControl,
    /// A fragment with no transport header.
    LaterFragment,
    Portless,
}

/// An IP header with the transport header after it. Offsets count from the start of the frame.
#[repr(C, align(8))]
pub(crate) struct Packet {
    pub(crate) source: Address,
    pub(crate) destination: Address,
    pub(crate) at: u32,
    pub(crate) transport_at: u32,
    /// Where the packet ends. An inner packet ends with its ICMP error.
    pub(crate) end: u32,
    pub(crate) datagram_id: u32,
    pub(crate) source_port: Port,
    pub(crate) destination_port: Port,
    pub(crate) is_v6: bool,
    /// Whether it has IPv4 options or IPv6 extension headers.
    pub(crate) has_options: bool,
    pub(crate) hop_limit: u8,
    pub(crate) traffic_class: u8,
    pub(crate) protocol: u8,
    pub(crate) fragment: Fragment,
    pub(crate) kind: Kind,
    pub(crate) tcp_flags: TcpFlags,
    pub(crate) tcp_len: u8,
    /// Whether the IP header makes sense. It matters only once the packet proves to be ours.
    is_valid: bool,
}

/// A first look at every packet of the node, which reads only one address and makes no call.
/// False if the packet is surely none of ours.
#[inline(always)]
pub(crate) fn may_be_ours(skb: &Skb, side: Side, hints: &Hints) -> bool {
    // An error about a backend's flow may come from any router of the pod network.
    let is_error = |is_icmp| side == Side::Source && is_icmp;
    let looked = match skb.ether_type() {
        Some(ETHERTYPE_IPV4) => skb.with_ip_header(|ip: &Ipv4| {
            let address = Address::v4(if side == Side::Source { ip.source } else { ip.destination });
            hints.may_be_ours(&address) || is_error(ip.protocol == protocol::ICMP)
        }),
        Some(ETHERTYPE_IPV6) => skb.with_ip_header(|ip: &Ipv6| {
            let address = if side == Side::Source { &ip.source } else { &ip.destination };
            hints.may_be_ours(address) || is_error(ip.next_header == protocol::ICMPV6)
        }),
        _ => Some(false),
    };
    looked.unwrap_or(true)
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Source,
    Destination,
}

impl Side {
    #[inline(always)]
    pub(crate) fn opposite(self) -> Self {
        if self == Self::Source { Self::Destination } else { Self::Source }
    }
}

impl Packet {
    /// Reads the fixed IP header: enough to tell whose packet this is. `None` if it can be nobody's.
    #[inline(always)]
    pub(crate) fn read_addresses(&mut self, skb: &Skb) -> Option<()> {
        self.is_v6 = match skb.ether_type()? {
            ETHERTYPE_IPV4 => false,
            ETHERTYPE_IPV6 => true,
            _ => return None,
        };
        self.at = ETHERNET_LEN;
        self.read_ip(skb).ok()
    }

    /// Reads the rest, and into `inner` the packet that an ICMP error is about.
    #[inline(always)]
    pub(crate) fn read_rest(&mut self, skb: &Skb, inner: &mut Self) -> Result<(), Reason> {
        let frame_end = ETHERNET_LEN + skb.ip_len();
        // An offloaded burst of over 64 KiB states no length.
        if skb.segment_size() != 0 && frame_end > u32::from(u16::MAX) {
            self.end = frame_end;
        }
        if self.end > frame_end {
            self.kind = Kind::Portless;
            return Err(Reason::Truncated);
        }
        self.read_transport(skb)?;
        if self.kind == Kind::IcmpError { self.read_inner(skb, inner) } else { Ok(()) }
    }

    /// The peer of an inbound packet. An ICMP error belongs to its inner packet's flow, whichever router sent it.
    #[inline(always)]
    pub(crate) fn sender<'a>(&'a self, inner: &'a Self) -> &'a Address {
        if self.kind == Kind::IcmpError { &inner.destination } else { &self.source }
    }

    /// The length of the headers that each segment of an offloaded burst repeats.
    #[inline(always)]
    pub(crate) fn headers_len(&self) -> u32 {
        self.transport_at - self.at
            + if self.protocol == protocol::TCP { self.tcp_len.into() } else { UDP_LEN }
    }

    /// What the packet counts as: an offloaded burst as its segments, and a short frame without its padding.
    #[inline(always)]
    pub(crate) fn on_the_wire(&self, skb: &Skb) -> Traffic {
        let len = self.end - self.at;
        let later = Traffic::of_later_headers(len, self.headers_len(), skb.segment_size());
        Traffic { packets: 1 + later.packets, bytes: u64::from(len) + later.bytes }
    }

    /// How many packets it stands for, also after [`Self::read_rest`] has failed: broken headers tell of no segments.
    #[inline(always)]
    pub(crate) fn segments(&self, skb: &Skb) -> u64 {
        if self.kind == Kind::Ports { self.on_the_wire(skb).packets } else { 1 }
    }

    #[inline(never)]
    fn read_inner(&self, skb: &Skb, inner: &mut Self) -> Result<(), Reason> {
        inner.is_v6 = self.is_v6;
        inner.at = self.transport_at + ICMP_LEN;
        inner.read_inner_ip(skb)?;
        inner.end = self.end;
        inner.read_transport(skb)?;
        match inner.kind {
            Kind::LaterFragment => Err(Reason::UnknownFlow),
            Kind::IcmpError | Kind::LinkControl => Err(Reason::Malformed),
            // An error goes back to whoever sent the inner packet.
            _ if inner.source != self.destination => Err(Reason::Malformed),
            _ => Ok(()),
        }
    }

    /// Has a frame of its own, so that its copy of the header is gone before the extensions are followed.
    #[inline(never)]
    fn read_inner_ip(&mut self, skb: &Skb) -> Result<(), Reason> {
        self.read_ip(skb)
    }

    #[inline(always)]
    pub(crate) fn is_inner(&self) -> bool {
        self.at != ETHERNET_LEN
    }

    #[inline(always)]
    fn read_ip(&mut self, skb: &Skb) -> Result<(), Reason> {
        if self.is_v6 { self.read_ipv6(skb) } else { self.read_ipv4(skb) }
    }

    #[inline(always)]
    fn read_ipv4(&mut self, skb: &Skb) -> Result<(), Reason> {
        let ip: Ipv4 = skb.load(self.at)?;
        self.set_addresses(Address::v4(ip.source), Address::v4(ip.destination));
        self.transport_at = self.at + ip.header_len();
        self.end = self.at + u32::from(u16::from_be(ip.total_len));
        self.has_options = ip.version_and_len != Ipv4::NO_OPTIONS;
        self.hop_limit = ip.ttl;
        self.traffic_class = ip.traffic_class;
        self.protocol = ip.protocol;
        self.datagram_id = ip.id.into();
        let fragment = u16::from_be(ip.fragment);
        self.fragment = Fragment::new(fragment & Ipv4::FRAGMENT_OFFSET, fragment & Ipv4::MORE_FRAGMENTS != 0);
        // A header with options takes the stack, which checks its sum.
        self.is_valid = match ip.version_and_len {
            Ipv4::NO_OPTIONS => checksum::sum::<5>(&bytemuck::cast(ip)) == 0xffff,
            other => (Ipv4::NO_OPTIONS + 1..=Ipv4::MOST_OPTIONS).contains(&other),
        };
        Ok(())
    }

    #[inline(always)]
    fn read_ipv6(&mut self, skb: &Skb) -> Result<(), Reason> {
        let ip: Ipv6 = skb.load(self.at)?;
        let first_word = u16::from_be(ip.version_and_class);
        // A mapped address in an IPv6 header must not pass for the IPv4 address that it spells.
        let mapped = ip.source.is_v4() || ip.destination.is_v4();
        let unmapped = |address: Address| if address.is_v4() { DISCARD } else { address };
        self.set_addresses(unmapped(ip.source), unmapped(ip.destination));
        self.transport_at = self.at + size_of::<Ipv6>() as u32;
        self.end = self.transport_at + u32::from(u16::from_be(ip.payload_len));
        self.hop_limit = ip.hop_limit;
        self.traffic_class = (first_word >> 4) as u8;
        self.protocol = ip.next_header;
        self.has_options = false;
        self.fragment = Fragment::Whole;
        self.is_valid = !mapped && first_word >> 12 == 6;
        Ok(())
    }

    #[inline(always)]
    fn set_addresses(&mut self, source: Address, destination: Address) {
        write_words::<_, 2>(&mut self.source, source);
        write_words::<_, 2>(&mut self.destination, destination);
    }

    #[inline(always)]
    fn is_at_extension(&self) -> bool {
        self.is_v6 && matches!(self.protocol, HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION)
    }

    #[inline(never)]
    fn skip_extensions(&mut self, skb: &Skb) -> Result<(), Reason> {
        for _ in 0..=MAX_EXTENSIONS {
            if !self.is_at_extension() {
                return Ok(());
            }
            let extension: Extension = self.load_transport(skb)?;
            let detail = u16::from_be(extension.detail);
            let this = core::mem::replace(&mut self.protocol, extension.next_header);
            self.has_options = true;
            self.transport_at += size_of::<Extension>() as u32;
            if this == FRAGMENT {
                self.datagram_id = extension.datagram_id;
                self.fragment = Fragment::new(detail >> 3, detail & 1 != 0);
                if self.fragment.is_later() {
                    return Ok(());
                }
            } else if this == ROUTING && detail & 0xff != 0 {
                // With segments left, the packet is meant for some other address.
                return Err(Reason::Malformed);
            } else {
                self.transport_at += u32::from(extension.len) * 8;
            }
        }
        Err(Reason::Malformed)
    }

    #[inline(always)]
    fn read_transport(&mut self, skb: &Skb) -> Result<(), Reason> {
        self.kind = Kind::Portless;
        self.source_port = Port::NONE;
        self.destination_port = Port::NONE;
        self.tcp_flags = TcpFlags(0);
        if !self.is_valid {
            return Err(Reason::Malformed);
        }
        if self.is_at_extension() {
            self.skip_extensions(skb)?;
        }
        if self.transport_at > self.end {
            return Err(Reason::Truncated);
        }
        if self.fragment.is_later() {
            self.kind = Kind::LaterFragment;
            return Ok(());
        }
        let is_icmp = self.is_icmp();
        let ports: [Port; 2] = match self.protocol {
            // An inner packet need hold only eight bytes of any transport.
            protocol::TCP if !self.is_inner() => self.read_tcp(skb)?,
            protocol::SCTP if !self.is_inner() => bytemuck::cast(self.load_transport::<[u32; 3]>(skb)?[0]),
            protocol::TCP | protocol::SCTP | protocol::UDP | protocol::UDP_LITE => {
                bytemuck::cast(self.load_transport::<[u32; 2]>(skb)?[0])
            }
            _ if is_icmp => return self.read_icmp(skb),
            _ => return Ok(()),
        };
        self.kind = Kind::Ports;
        [self.source_port, self.destination_port] = ports;
        Ok(())
    }

    #[inline(always)]
    fn read_tcp(&mut self, skb: &Skb) -> Result<[Port; 2], Reason> {
        let header: [u32; 5] = self.load_transport(skb)?;
        let [offset, flags, ..] = header[3].to_ne_bytes();
        self.tcp_flags = TcpFlags(flags);
        self.tcp_len = (offset >> 4) * 4;
        if self.tcp_len < TCP_MIN_LEN {
            return Err(Reason::Malformed);
        }
        if self.fragment == Fragment::Whole && self.transport_at + u32::from(self.tcp_len) > self.end {
            return Err(Reason::Truncated);
        }
        Ok(bytemuck::cast(header[0]))
    }

    /// An echo identifier stands for the port of the side that asks.
    #[inline(always)]
    fn read_icmp(&mut self, skb: &Skb) -> Result<(), Reason> {
        let [type_and_code, _, id, _]: [u16; 4] = self.load_transport(skb)?;
        self.kind = match (self.is_v6, type_and_code.to_ne_bytes()[0]) {
            (false, icmp::ECHO_REQUEST) | (true, icmpv6::ECHO_REQUEST) => Kind::EchoRequest,
            (false, icmp::ECHO_REPLY) | (true, icmpv6::ECHO_REPLY) => Kind::EchoReply,
            (false, icmp::UNREACHABLE | icmp::TIME_EXCEEDED | icmp::PARAMETER_PROBLEM)
            | (true, 0..=icmpv6::LAST_ERROR) => Kind::IcmpError,
            (false, icmp::REDIRECT) | (true, icmpv6::ROUTER_SOLICITATION..=icmpv6::REDIRECT) => {
                Kind::LinkControl
            }
            _ => Kind::Portless,
        };
        match self.kind {
            Kind::EchoRequest => self.source_port = Port(id),
            Kind::EchoReply => self.destination_port = Port(id),
            _ => {}
        }
        Ok(())
    }

    #[inline(always)]
    fn load_transport<T: Pod>(&self, skb: &Skb) -> Result<T, Reason> {
        if self.transport_at + size_of::<T>() as u32 > self.end {
            return Err(Reason::Truncated);
        }
        skb.load(self.transport_at)
    }

    #[inline(always)]
    pub(crate) fn is_icmp(&self) -> bool {
        self.protocol == if self.is_v6 { protocol::ICMPV6 } else { protocol::ICMP }
    }

    /// The key of the flow in which this packet travels in `direction`.
    #[inline(always)]
    pub(crate) fn flow_key(&self, workload: Tag, direction: Direction) -> FlowKey {
        let (peer, peer_port, local_port) = match direction {
            Direction::In => (self.source, self.source_port, self.destination_port),
            Direction::Out => (self.destination, self.destination_port, self.source_port),
        };
        let style = match (self.kind, direction) {
            (Kind::Ports, _) => Style::PORTS,
            (Kind::EchoRequest, Direction::In) | (Kind::EchoReply, Direction::Out) => Style::ECHO_IN,
            (Kind::EchoRequest, Direction::Out) | (Kind::EchoReply, Direction::In) => Style::ECHO_OUT,
            _ => Style::PORTLESS,
        };
        FlowKey { workload, peer, local_port, peer_port, protocol: self.protocol, style, alias: 0 }
    }
}

impl Fragment {
    #[inline(always)]
    fn new(offset: u16, more: bool) -> Self {
        match (offset, more) {
            (0, false) => Self::Whole,
            (0, true) => Self::First,
            (_, true) => Self::Middle,
            (_, false) => Self::Last,
        }
    }

    #[inline(always)]
    fn is_later(self) -> bool {
        matches!(self, Self::Middle | Self::Last)
    }
}
