//! One line about a packet's headers. It shows none of the payload, which anyone may have written.

use std::net::{IpAddr, SocketAddr};

use etherparse::{LaxNetSlice, LaxSlicedPacket, TcpSlice, TransportSlice};
use itertools::Itertools;

pub(super) fn of(bytes: &[u8]) -> String {
    let packet = LaxSlicedPacket::from_ip(bytes).ok();
    let (from, to, payload): (IpAddr, IpAddr, _) = match packet.as_ref().and_then(|it| it.net.as_ref()) {
        Some(LaxNetSlice::Ipv4(ip)) => {
            (ip.header().source().into(), ip.header().destination().into(), ip.payload())
        }
        Some(LaxNetSlice::Ipv6(ip)) => {
            (ip.header().source().into(), ip.header().destination().into(), ip.payload())
        }
        _ => return "no IP packet".into(),
    };
    let ends = |source, destination| {
        format!("{} > {}", SocketAddr::new(from, source), SocketAddr::new(to, destination))
    };
    match packet.as_ref().and_then(|it| it.transport.as_ref()) {
        Some(TransportSlice::Tcp(tcp)) => {
            format!("tcp {} [{}]", ends(tcp.source_port(), tcp.destination_port()), flags(tcp))
        }
        Some(TransportSlice::Udp(udp)) => format!("udp {}", ends(udp.source_port(), udp.destination_port())),
        Some(TransportSlice::Icmpv4(icmp)) => {
            format!("icmp {from} > {to} type {} code {}", icmp.type_u8(), icmp.code_u8())
        }
        Some(TransportSlice::Icmpv6(icmp)) => {
            format!("icmpv6 {from} > {to} type {} code {}", icmp.type_u8(), icmp.code_u8())
        }
        _ => format!(
            "protocol {} {from} > {to}{}",
            payload.ip_number.0,
            if payload.fragmented { " fragment" } else { "" }
        ),
    }
}

fn flags(tcp: &TcpSlice) -> String {
    let all =
        [(tcp.syn(), "SYN"), (tcp.fin(), "FIN"), (tcp.rst(), "RST"), (tcp.psh(), "PSH"), (tcp.ack(), "ACK")];
    all.into_iter().filter_map(|(is_set, name)| is_set.then_some(name)).join(",")
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;

    #[test]
    fn a_packet_is_described_wherever_it_is_cut_off() {
        let mut bytes = Vec::new();
        let syn = PacketBuilder::ipv4([192, 0, 2, 9], [203, 0, 113, 1], 64).tcp(4000, 25, 0, 0).syn();
        syn.write(&mut bytes, &[0x1b; 500]).unwrap();
        assert_eq!(super::of(&bytes[..256]), "tcp 192.0.2.9:4000 > 203.0.113.1:25 [SYN]");
        assert_eq!(super::of(&bytes[..30]), "protocol 6 192.0.2.9 > 203.0.113.1");
        assert_eq!(super::of(&bytes[..10]), "no IP packet");
    }
}
