//! Conntrack entries as netlink attributes. The numbers are those of `nfnetlink_conntrack.h`.

use std::net::{IpAddr, SocketAddr};

use mooring_api::inspect::{Flow, FlowState, Opener};
use mooring_ebpf::protocol;
use netlink_packet_netfilter::conntrack::{
    self as attribute, ConntrackAttribute, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Status,
};
use rtnetlink::packet_core::{DefaultNla, NLA_F_NESTED};

use super::{Connection, Tuple};
use crate::datapath::netfilter::{
    netlink::{Attributes, nested},
    wire::address,
};

const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOCOL_INFO: u16 = 4;
const NAT_SOURCE: u16 = 6;
const TIMEOUT: u16 = 7;
const MARK: u16 = 8;
const NAT_DESTINATION: u16 = 13;
const ZONE: u16 = 18;

const TUPLE_IP: u16 = 1;
const TUPLE_TRANSPORT: u16 = 2;
const TUPLE_ZONE: u16 = 3;
/// Of IPv4, and of IPv6.
const SOURCE: [u16; 2] = [1, 3];
const DESTINATION: [u16; 2] = [2, 4];
const PROTOCOL: u16 = 1;
const SOURCE_PORT: u16 = 2;
const DESTINATION_PORT: u16 = 3;

const TCP_INFO: u16 = 1;
const TCP_STATE: u16 = 1;
const ORIGINAL_FLAGS: u16 = 4;
const REPLY_FLAGS: u16 = 5;
const TCP_ESTABLISHED: u8 = 3;
const TCP_TIME_WAIT: u8 = 7;
const TCP_CLOSE: u8 = 8;
const BE_LIBERAL: u8 = 0x08;

/// An ICMP tuple has an identifier, a type and a code, under consecutive numbers.
struct Icmp {
    id_attribute: u16,
    request: u8,
}

/// Conntrack has no tuple for the other family's ICMP.
pub(super) fn is_trackable(flow: &Flow) -> bool {
    flow.protocol != if flow.public.is_ipv4() { protocol::ICMPV6 } else { protocol::ICMP }
}

fn icmp(protocol: u8) -> Option<Icmp> {
    match protocol {
        protocol::ICMP => Some(Icmp { id_attribute: 4, request: 8 }),
        protocol::ICMPV6 => Some(Icmp { id_attribute: 7, request: 128 }),
        _ => None,
    }
}

pub(super) fn connection(entry: Attributes) -> Option<Connection> {
    let (original, zone) = (entry.get(ORIGINAL)?, entry.get(ZONE));
    let status = Status::from_bits_retain(entry.u32(STATUS)?);
    let tcp = entry.get(PROTOCOL_INFO).and_then(|info| info.get(TCP_INFO));
    let tcp_state = tcp.and_then(|tcp| tcp.bytes(TCP_STATE)).map(u8::from_be_bytes);
    let flags = tcp.and_then(|tcp| tcp.bytes(ORIGINAL_FLAGS));
    let is_liberal = flags.is_some_and(|[flags, _mask]| flags & BE_LIBERAL != 0);
    let state = match tcp_state {
        Some(TCP_TIME_WAIT | TCP_CLOSE) => FlowState::Closed,
        _ if status.contains(Status::Assured) => FlowState::Established,
        _ if status.contains(Status::SeenReply) => FlowState::Answered,
        _ => FlowState::Opening,
    };
    let copy = |kind, value: Attributes| ConntrackAttribute::Other(DefaultNla::new(kind, value.0.into()));
    Some(Connection {
        original: read_tuple(original, true)?,
        reply: read_tuple(entry.get(REPLY)?, false)?,
        state,
        expires_in: entry.u32(TIMEOUT).unwrap_or(0),
        mark: entry.u32(MARK).unwrap_or(0),
        is_strict: tcp_state
            .is_some_and(|tcp| tcp < TCP_ESTABLISHED || (tcp == TCP_ESTABLISHED && !is_liberal)),
        is_zoned: zone.or(original.get(TUPLE_ZONE)).is_some(),
        identity: zone
            .map(|zone| copy(ZONE, zone))
            .into_iter()
            .chain([copy(ORIGINAL | NLA_F_NESTED, original)])
            .collect(),
    })
}

fn read_tuple(tuple: Attributes, is_original: bool) -> Option<Tuple> {
    let (ip, transport) = (tuple.get(TUPLE_IP)?, tuple.get(TUPLE_TRANSPORT)?);
    let [protocol] = transport.bytes(PROTOCOL)?;
    let address = |[v4, v6]: [u16; 2]| address(ip.get(v4).or(ip.get(v6))?.0);
    let port = |kind| transport.bytes(kind).map_or(0, u16::from_be_bytes);
    let [source_port, destination_port] = match icmp(protocol) {
        Some(icmp) if is_original => [port(icmp.id_attribute), 0],
        Some(icmp) => [0, port(icmp.id_attribute)],
        None => [port(SOURCE_PORT), port(DESTINATION_PORT)],
    };
    Some(Tuple {
        protocol,
        source: (address(SOURCE)?, source_port).into(),
        destination: (address(DESTINATION)?, destination_port).into(),
    })
}

/// The kernel sets up NAT only on an entry that is handed to it untranslated, with what to change.
pub(super) fn resumption(flow: &Flow, original: Tuple, reply: Tuple) -> Vec<ConntrackAttribute> {
    let mut status = Status::Confirmed;
    status.set(Status::SeenReply, flow.state >= FlowState::Answered);
    status.set(Status::Assured, flow.state >= FlowState::Established);
    let mut attributes = vec![
        ConntrackAttribute::CtaTupleOrig(write_tuple(original, true)),
        ConntrackAttribute::CtaTupleReply(write_tuple(original.inverse(), false)),
        ConntrackAttribute::CtaStatus(status),
        ConntrackAttribute::CtaTimeout(flow.expires_in),
    ];
    let changes = [
        (NAT_SOURCE, original.source, reply.destination),
        (NAT_DESTINATION, original.destination, reply.source),
    ];
    attributes
        .extend(changes.into_iter().filter(|(_, old, new)| old != new).map(|(kind, _, new)| nat(kind, new)));
    attributes.extend((flow.protocol == protocol::TCP).then(loose_tcp));
    attributes
}

/// Names the entry that a workload's packets find, in whichever of its directions.
pub(super) fn identity(as_sent: Tuple, opened_by: Opener) -> ConntrackAttribute {
    ConntrackAttribute::CtaTupleOrig(write_tuple(as_sent, opened_by == Opener::Workload))
}

/// Gives an entry a mark, and a last few seconds that no packet prolongs.
pub(super) fn refusal(mark: u32, seconds: u32) -> Vec<ConntrackAttribute> {
    // The kernel refuses a status that lacks any of the first three once the entry has it.
    let status = Status::Confirmed | Status::SeenReply | Status::Assured | Status::FixedTimeout;
    let mark = ConntrackAttribute::Other(DefaultNla::new(MARK, mark.to_be_bytes().into()));
    vec![mark, ConntrackAttribute::CtaTimeout(seconds), ConntrackAttribute::CtaStatus(status)]
}

pub(super) fn loose_tcp() -> ConntrackAttribute {
    // The crate has no constructor for its `TCPFlags`: a byte of flags and one of mask.
    let liberal = |kind| ProtoInfoTCP::Other(DefaultNla::new(kind, vec![BE_LIBERAL, BE_LIBERAL]));
    let fields = vec![ProtoInfoTCP::State(TCP_ESTABLISHED), liberal(ORIGINAL_FLAGS), liberal(REPLY_FLAGS)];
    ConntrackAttribute::CtaProtoInfo(vec![ProtoInfo::TCP(fields)])
}

fn write_tuple(tuple: Tuple, is_original: bool) -> Vec<attribute::Tuple> {
    let Tuple { protocol, source, destination } = tuple;
    let mut transport = vec![ProtoTuple::Protocol(protocol.into())];
    if let Some(Icmp { id_attribute, request }) = icmp(protocol) {
        let reply = if source.is_ipv4() { 0 } else { request + 1 };
        let id = (source.port() | destination.port()).to_be_bytes();
        let values = [id.into(), vec![if is_original { request } else { reply }], vec![0]];
        transport.extend(
            (id_attribute..).zip(values).map(|(kind, value)| ProtoTuple::Other(DefaultNla::new(kind, value))),
        );
    } else {
        transport
            .extend([ProtoTuple::SourcePort(source.port()), ProtoTuple::DestinationPort(destination.port())]);
    }
    let addresses = vec![IPTuple::SourceAddress(source.ip()), IPTuple::DestinationAddress(destination.ip())];
    vec![attribute::Tuple::Ip(addresses), attribute::Tuple::Proto(transport)]
}

fn nat(kind: u16, to: SocketAddr) -> ConntrackAttribute {
    const V4_ADDRESS: u16 = 1;
    const PORTS: u16 = 3;
    const V6_ADDRESS: u16 = 4;
    const PORT: u16 = 1;
    let mut parts = vec![match to.ip() {
        IpAddr::V4(v4) => DefaultNla::new(V4_ADDRESS, v4.octets().into()),
        IpAddr::V6(v6) => DefaultNla::new(V6_ADDRESS, v6.octets().into()),
    }];
    parts.extend(
        (to.port() != 0).then(|| nested(PORTS, &[DefaultNla::new(PORT, to.port().to_be_bytes().into())])),
    );
    ConntrackAttribute::Other(nested(kind, &parts))
}
