//! What the generated sequences do not reach: sizes, fragments, odd checksums and floods.

use lab::traffic::packet::{ACK, IcmpError, Packet, SYN, UDP};
use mooring_ebpf::{Program, Reason, Traffic, mark};

use crate::{
    cast::{Cast, Holding},
    model::FIN,
    rig::{BACKEND_MTU, FLOWS, Outcome, Rig, each_family, sh},
};

fn udp_port(tag: u64, port: u16) -> Holding {
    Holding { ports: vec![(UDP, port)], ..Holding::closed(tag) }
}

/// The fragments of a datagram, under one identifier whatever it holds.
fn fragments(datagram: &Packet) -> Vec<Packet> {
    let mut pieces = datagram.fragments(1000);
    pieces.iter_mut().filter_map(|piece| piece.fragment.as_mut()).for_each(|fragment| fragment.id = 77);
    pieces
}

#[test]
fn every_checksum_value_survives_translation() {
    each_family(|rig| {
        rig.give([Holding::closed(1), Holding::closed(2), Holding::whole(3)]);
        let Cast { public: [.., public], backend, peers: [peer, _], .. } = rig.cast;
        // The sums where a carry or a zero could go wrong, before and after translation.
        let is_edge = |packet: Packet| matches!(packet.word(6), Some(0xfffd.. | ..3));
        let mut tried = 0;
        for data in (0..=u16::MAX).map(u16::to_be_bytes) {
            let call = |address| Packet::udp((peer, 4000), (address, 53), &data);
            let answer = |address| Packet::udp((address, 53), (peer, 4000), &data);
            if is_edge(call(public)) || is_edge(call(backend)) {
                assert_eq!(rig.inbound(&call(public)), Outcome::fast_path(&call(backend)));
                assert_eq!(rig.outbound(&answer(backend)), Outcome::fast_path(&answer(public)));
                tried += 1;
            }
        }
        assert!(tried >= 10);
    });
}

#[test]
fn a_udp_packet_without_a_checksum_keeps_none() {
    each_family(|rig| {
        rig.give([Holding::whole(1)]);
        let Cast { public: [public, ..], backend, peers: [peer, _], router, .. } = rig.cast;
        let unsummed = |from, to| {
            let mut packet = Packet::udp((from, 53), (to, 53), b"?");
            packet.payload[6..8].fill(0);
            packet
        };
        assert_eq!(rig.inbound(&unsummed(peer, public)), Outcome::fast_path(&unsummed(peer, backend)));
        let error = |from| Packet::icmp_error(router, IcmpError::TimeExceeded, &unsummed(from, peer));
        assert_eq!(rig.inbound(&error(public)), Outcome::fast_path(&error(backend)));
    });
}

#[test]
fn an_error_that_quotes_only_eight_bytes_is_translated() {
    each_family(|rig| {
        rig.give([Holding { only_from: Some(rig.cast.peers[1]), ..Holding::closed(1) }]);
        let Cast { public: [public, ..], backend, peers: [peer, _], router, .. } = rig.cast;
        let syn = |from| Packet::tcp((from, 4000), (peer, 443), SYN);
        rig.outbound(&syn(backend));
        let error = |from| {
            let inner = Packet { payload: syn(from).payload[..8].into(), ..syn(from) };
            Packet::icmp_error(router, IcmpError::TooBig { mtu: 1280 }, &inner)
        };
        assert_eq!(rig.inbound(&error(public)), Outcome::fast_path(&error(backend)));
    });
}

#[test]
fn an_error_from_a_router_of_the_pod_network_leaves_from_the_address_that_was_called() {
    each_family(|rig| {
        rig.give([Holding::whole(1), Holding::whole(2)]);
        let Cast { public: [_, called, _], backend, peers: [peer, _], insider, .. } = rig.cast;
        let call = |address| Packet::udp((peer, 4000), (address, 53), b"?");
        rig.inbound(&call(called));
        let error = |from, address| Packet::icmp_error(from, IcmpError::TooBig { mtu: 1280 }, &call(address));
        assert_eq!(rig.outbound(&error(insider, backend)), Outcome::fast_path(&error(called, called)));
    });
}

#[test]
fn only_what_fits_the_next_link_takes_the_fast_path() {
    each_family(|rig| {
        rig.give([Holding::whole(1)]);
        let Cast { public: [public, ..], backend, peers: [peer, _], .. } = rig.cast;
        let sized = |to, len: usize| {
            let headers = Packet::udp((peer, 4000), (to, 53), &[]).bytes().len();
            Packet::udp((peer, 4000), (to, 53), &vec![0; len - headers])
        };
        assert_eq!(
            rig.inbound(&sized(public, BACKEND_MTU)),
            Outcome::fast_path(&sized(backend, BACKEND_MTU))
        );
        assert_eq!(
            rig.inbound(&sized(public, BACKEND_MTU + 1)),
            Outcome::next(&sized(backend, BACKEND_MTU + 1))
        );

        // An offloaded burst is measured by the size of its segments.
        let mut burst = Packet::tcp((peer, 4000), (public, 80), ACK);
        let fitting = BACKEND_MTU - burst.bytes().len();
        burst.payload.extend([0; 3000]);
        rig.segment_size = fitting as u32;
        assert!(matches!(rig.inbound(&burst), Outcome::FastPath(_)));
        rig.segment_size += 1;
        assert!(matches!(rig.inbound(&burst), Outcome::Next(..)));
    });
}

#[test]
fn a_burst_counts_as_its_segments_and_a_short_frame_without_its_padding() {
    each_family(|rig| {
        rig.give([Holding::whole(1)]);
        let Cast { public: [public, ..], peers: [peer, _], .. } = rig.cast;
        let mut burst = Packet::tcp((peer, 4000), (public, 80), ACK);
        let headers = burst.bytes().len() as u64;
        let counted = |rig: &mut Rig| {
            let cpus = rig.counters(Some(1)).into_iter().map(|counters| counters.in_fast_path);
            cpus.fold((0, 0), |(packets, bytes), cpu| (packets + cpu.packets, bytes + cpu.bytes))
        };
        rig.inbound_bytes(&[burst.bytes(), vec![0; 6]].concat());
        assert_eq!(counted(rig), (1, headers));
        burst.payload.extend([0; 3000]);
        rig.segment_size = 1000;
        rig.inbound(&burst);
        assert_eq!(counted(rig), (4, 3000 + 4 * headers));
        rig.segment_size = 999;
        rig.inbound(&burst);
        assert_eq!(counted(rig), (8, 6000 + 8 * headers));
    });
}

#[test]
fn a_dropped_burst_counts_as_its_segments_unless_its_headers_are_broken() {
    each_family(|rig| {
        rig.give([Holding::closed(1)]);
        let Cast { public: [public, ..], backend, peers: [peer, _], insider, .. } = rig.cast;
        let burst = |from, to| {
            let mut packet = Packet::tcp((from, 4000), (to, 80), ACK);
            packet.payload.extend([0; 3000]);
            packet.bytes()
        };
        let dropped = |rig: &mut Rig, program, bytes: &[u8], mark, reason: Reason| {
            rig.run_uncounted(program, bytes, mark);
            rig.counters(Some(1)).iter().map(|cpu| cpu.drops[reason as usize]).sum::<u64>()
        };
        rig.segment_size = 1000;
        let refused = burst(peer, public);
        assert_eq!(dropped(rig, Program::UplinkIngress, &refused, 0, Reason::PortClosed), 3);
        assert_eq!(dropped(rig, Program::UplinkIngress, &refused[..2500], 0, Reason::Truncated), 1);
        assert_eq!(dropped(rig, Program::BackendEgress, &refused, 0, Reason::PortClosed), 6);

        sh("ip link del pod");
        let hairpin = burst(insider, backend);
        assert_eq!(dropped(rig, Program::BackendEgress, &hairpin, mark::DNAT, Reason::PodGone), 3);
    });
}

#[test]
fn what_leaves_by_no_uplink_takes_the_stack() {
    each_family(|rig| {
        rig.give([Holding::whole(1)]);
        let Cast { backend, router: on_other_link, .. } = rig.cast;
        sh(&format!("ip route add {on_other_link} dev wan-peer"));
        let sent = Packet::udp((backend, 4000), (on_other_link, 2049), b"x");
        let outcome = rig.outbound(&sent);
        sh(&format!("ip route del {on_other_link}"));
        assert_eq!(outcome, Outcome::marked(&sent, 1));
    });
}

#[test]
fn later_fragments_share_the_verdict_of_the_first() {
    each_family(|rig| {
        rig.give([udp_port(1, 53)]);
        let Cast { public: [public, ..], backend, peers: [peer, _], .. } = rig.cast;
        let datagram = |to, port| fragments(&Packet::udp((peer, 4000), (to, port), &[9; 2500]));
        for (sent, delivered) in datagram(public, 53).iter().zip(datagram(backend, 53)) {
            assert_eq!(rig.inbound(sent), Outcome::next(&delivered));
        }
        // The same identifier again, after a datagram that was never finished.
        rig.inbound(&datagram(public, 53)[0]);
        let verdicts: Vec<_> = datagram(public, 54).iter().map(|piece| rig.inbound(piece)).collect();
        assert_eq!(
            verdicts,
            [Reason::PortClosed, Reason::UnknownFlow, Reason::UnknownFlow].map(Outcome::Dropped)
        );
    });
}

#[test]
fn a_first_fragment_names_its_address_for_the_whole_datagram() {
    each_family(|rig| {
        rig.give([Holding::whole(1), udp_port(2, 53)]);
        let Cast { public: [_, called, _], backend, peers: [peer, _], .. } = rig.cast;
        rig.inbound(&Packet::udp((peer, 4000), (called, 53), b"?"));
        let pieces = fragments(&Packet::udp((backend, 53), (peer, 4000), &[9; 1500]));
        assert_eq!(rig.outbound(&pieces[1]), Outcome::next(&pieces[1]));
        assert_eq!(rig.outbound(&pieces[0]), Outcome::marked(&pieces[0], 2));
    });
}

#[test]
fn the_ipv4_identification_is_kept() {
    each_family(|rig| {
        rig.give([Holding::whole(1)]);
        let Cast { public: [public, ..], backend, peers: [peer, _], .. } = rig.cast;
        if backend.is_ipv4() {
            let unfragmented = |from| fragments(&Packet::udp((from, 4000), (peer, 53), b"?")).remove(0);
            assert_eq!(rig.outbound(&unfragmented(backend)), Outcome::fast_path(&unfragmented(public)));
        }
    });
}

#[test]
fn inside_peers_are_left_to_conntrack() {
    each_family(|rig| {
        rig.give([Holding::whole(1)]);
        let Cast { public: [public, _, served], backend, insider, .. } = rig.cast;
        for peer in [insider, served] {
            let call = |to| Packet::tcp((peer, 4000), (to, 80), SYN);
            let leaving = Packet::tcp((backend, 4000), (peer, 80), SYN);
            assert_eq!(
                rig.run(Program::UplinkIngress, &call(public).bytes(), 0),
                Outcome::next(&call(public))
            );
            assert_eq!(rig.inbound(&call(backend)), Outcome::next(&call(backend)));
            assert_eq!(rig.outbound(&leaving), Outcome::next(&leaving));
            // What conntrack did not translate goes no further.
            assert_eq!(rig.inbound(&call(public)), Outcome::Dropped(Reason::UnknownFlow));
        }
    });
}

#[test]
fn each_packet_counts_once_on_the_path_that_it_took() {
    each_family(|rig| {
        rig.give([Holding::whole(1), Holding::whole(2)]);
        let Cast { public: [_, called, _], backend, peers: [peer, _], .. } = rig.cast;
        let call = Packet::udp((peer, 4000), (called, 53), &[0; 100]);
        rig.inbound(&call);
        rig.inbound(&call);
        rig.inbound(&Packet { hops: 1, ..call.clone() });
        rig.outbound(&Packet::udp((backend, 53), (peer, 4000), &[0; 100]));

        let mut counts = |tag| {
            rig.counters(Some(tag)).iter().fold([(0, 0); 3], |sums, cpu| {
                let paths: [Traffic; 3] = [cpu.in_fast_path, cpu.in_stack, cpu.out_fast_path];
                std::array::from_fn(|path| {
                    (sums[path].0 + paths[path].packets, sums[path].1 + paths[path].bytes)
                })
            })
        };
        let len = call.bytes().len() as u64;
        assert_eq!((counts(1), counts(2)), ([(0, 0); 3], [(2, 2 * len), (1, len), (1, len)]));
    });
}

/// Runs a TCP exchange with the second address, from `port`, starting with the client.
fn exchange(rig: &mut Rig, port: u16, flags: &[u8]) {
    let Cast { public: [_, called, _], backend, peers: [peer, _], .. } = rig.cast;
    for (turn, &flags) in flags.iter().enumerate() {
        let outcome = match turn % 2 {
            0 => rig.inbound(&Packet::tcp((peer, port), (called, 80), flags)),
            _ => rig.outbound(&Packet::tcp((backend, 80), (peer, port), flags)),
        };
        assert!(matches!(outcome, Outcome::FastPath(_)), "{outcome:?}");
    }
}

#[test]
fn neither_a_flood_nor_short_connections_evict_an_idle_connection() {
    each_family(|rig| {
        rig.give([Holding::whole(1), Holding::whole(2)]);
        let Cast { public: [_, called, _], backend, peers: [peer, _], .. } = rig.cast;
        exchange(rig, 1, &[SYN, SYN | ACK, ACK]);
        exchange(rig, 2, &[SYN]);
        rig.age(10);
        for port in (1024..).take(3 * FLOWS as usize) {
            exchange(rig, port, &[SYN, SYN | ACK, FIN | ACK, FIN | ACK]);
        }
        let reply = |from, port| Packet::tcp((from, 80), (peer, port), ACK);
        assert_eq!(rig.outbound(&reply(backend, 1)), Outcome::fast_path(&reply(called, 1)));
        assert_eq!(rig.outbound(&reply(backend, 2)), Outcome::Dropped(Reason::UnknownFlow));
    });
}

#[test]
fn an_address_dies_with_its_pod_and_the_next_pod_on_that_ip_is_left_alone() {
    each_family(|rig| {
        rig.give([Holding::whole(1)]);
        let Cast { public: [public, ..], backend, peers: [peer, _], insider, .. } = rig.cast;
        let call = |from, to| Packet::udp((from, 4000), (to, 53), b"?");
        let by_conntrack = call(public, backend);
        let deliver = |rig: &mut Rig| rig.run(Program::BackendEgress, &by_conntrack.bytes(), mark::DNAT);
        assert_eq!(rig.inbound(&call(peer, public)), Outcome::fast_path(&call(peer, backend)));
        assert_eq!(deliver(rig), Outcome::next(&by_conntrack));

        sh("ip link delete pod");
        assert_eq!(rig.inbound(&call(peer, public)), Outcome::Dropped(Reason::PodGone));
        assert_eq!(deliver(rig), Outcome::Dropped(Reason::PodGone));
        assert_eq!(rig.inbound(&call(insider, backend)), Outcome::next(&call(insider, backend)));
        let leaving = call(backend, peer);
        assert_eq!(rig.outbound(&leaving), Outcome::Next(leaving.bytes(), mark::OTHER_POD));
    });
}
