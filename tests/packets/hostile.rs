//! Packets that no sound stack would send.

use std::cell::RefCell;

use lab::traffic::packet::{ACK, Fragment, IcmpError, Packet, SYN};
use mooring_ebpf::{Program, Reason};
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::TestRunner};

use crate::{
    cast::Holding,
    rig::{Outcome, Rig, each_family, seeded},
};

/// Any protocol with any payload, then a few bytes changed and the end cut off. Only the destination is sure.
pub(crate) fn check_garbage(rig: &mut Rig, to: std::net::IpAddr, check: impl Fn(&mut Rig, &[u8])) {
    let protocol = prop_oneof![any::<u8>(), prop::sample::select(&[0, 1, 6, 17, 43, 44, 58, 60, 132])];
    let byte = || prop_oneof![any::<u8>(), 0..12_u8];
    let garbage = (
        protocol,
        vec(byte(), 0..120),
        any::<bool>(),
        vec((any::<Index>(), byte()), 0..4),
        prop::option::weighted(0.2, any::<Index>()),
    );
    let (from, rig) = (rig.cast.peers[0], RefCell::new(rig));
    let (destination, header_len) = if to.is_ipv4() { (16..20, 20) } else { (24..40, 40) };
    let run = TestRunner::new(seeded(5_000)).run(&garbage, |(protocol, payload, options, changes, cut)| {
        let mut bytes = Packet { options, ..Packet::new(from, to, protocol, &payload) }.bytes();
        for (index, byte) in changes {
            let at = index.index(bytes.len());
            if !destination.contains(&at) {
                bytes[at] = byte;
            }
        }
        if let Some(cut) = cut {
            bytes.truncate(header_len + cut.index(bytes.len() - header_len + 1));
        }
        check(&mut rig.borrow_mut(), &bytes);
        Ok(())
    });
    run.unwrap();
}

#[test]
fn arbitrary_bytes_never_pass_a_closed_filter() {
    each_family(|rig| {
        rig.give([Holding::closed(1), Holding::whole(2)]);
        check_garbage(rig, rig.cast.public[0], |rig, bytes| {
            let outcome = rig.inbound_bytes(bytes);
            assert!(matches!(outcome, Outcome::Dropped(_)), "{bytes:02x?} became {outcome:02x?}");
        });
    });
}

#[test]
fn arbitrary_bytes_for_others_are_left_alone() {
    each_family(|rig| {
        rig.give([Holding::whole(1)]);
        check_garbage(rig, rig.cast.peers[1], |rig, bytes| {
            for program in [Program::UplinkIngress, Program::BackendIngress, Program::BackendEgress] {
                assert_eq!(rig.run(program, bytes, 5), Outcome::Next(bytes.into(), 5));
            }
        });
    });
}

#[test]
fn a_packet_cut_short_anywhere_is_dropped_as_truncated() {
    each_family(|rig| {
        rig.give([Holding::whole(1)]);
        let (client, public) = ((rig.cast.peers[0], 4000), (rig.cast.public[0], 80));
        let whole = Packet::tcp(client, public, SYN);
        let bytes = whole.bytes();
        for kept in 0..whole.payload.len() {
            // Whether the IP header admits it or not, and even as a first fragment (RFC 1858).
            let honest = Packet { payload: whole.payload[..kept].into(), ..whole.clone() };
            let first =
                Packet { fragment: Some(Fragment { id: 9, offset: 0, more: true }), ..honest.clone() };
            for cut in [&bytes[..bytes.len() - whole.payload.len() + kept], &honest.bytes(), &first.bytes()] {
                assert_eq!(rig.inbound_bytes(cut), Outcome::Dropped(Reason::Truncated), "{cut:02x?}");
            }
        }
    });
}

#[test]
fn a_header_that_contradicts_itself_is_dropped_as_malformed() {
    each_family(|rig| {
        rig.give([Holding::whole(1)]);
        let (client, public) = ((rig.cast.peers[0], 4000), (rig.cast.public[0], 80));
        let syn = Packet::tcp(client, public, SYN);
        let with = |at: usize, byte| {
            let mut bytes = syn.bytes();
            bytes[at] = byte;
            bytes
        };
        let data_offset = syn.bytes().len() - 8;
        let mut cases = vec![with(0, 0x55), with(data_offset, 4 << 4)];
        if public.0.is_ipv4() {
            cases.extend([with(0, 0x44), with(8, 63)]);
        } else {
            let extended = |first, extensions: &[u8]| {
                Packet::new(client.0, public.0, first, &[extensions, &syn.payload].concat()).bytes()
            };
            let endless = [[60, 0, 1, 4, 0, 0, 0, 0].repeat(8), vec![6, 0, 1, 4, 0, 0, 0, 0]].concat();
            let mapped =
                Packet::tcp(("::ffff:192.0.2.10".parse::<std::net::IpAddr>().unwrap(), 4000), public, SYN);
            cases.extend([extended(43, &[6, 0, 0, 1, 0, 0, 0, 0]), extended(60, &endless), mapped.bytes()]);
        }
        for bytes in cases {
            assert_eq!(rig.inbound_bytes(&bytes), Outcome::Dropped(Reason::Malformed), "{bytes:02x?}");
        }
    });
}

#[test]
fn an_error_must_be_addressed_to_the_sender_of_what_it_quotes() {
    each_family(|rig| {
        rig.give([Holding::closed(1), Holding::closed(2)]);
        let cast = rig.cast;
        rig.outbound(&Packet::tcp((cast.backend, 4000), (cast.peers[0], 80), SYN));
        let inner = Packet::tcp((cast.public[0], 4000), (cast.peers[0], 80), ACK);
        let error = Packet::icmp_error(cast.router, IcmpError::TimeExceeded, &inner);
        assert!(matches!(rig.inbound(&error), Outcome::FastPath(_)));
        assert_eq!(
            rig.inbound(&Packet { destination: cast.public[1], ..error }),
            Outcome::Dropped(Reason::Malformed)
        );
    });
}

#[test]
fn an_ipv6_packet_cannot_pass_for_the_ipv4_address_that_it_spells() {
    each_family(|rig| {
        let [v4, v6] = crate::cast::Cast::both();
        rig.cast = v4;
        rig.give([Holding::whole(1)]);
        rig.cast = v6;
        let mapped =
            |address: std::net::IpAddr| format!("::ffff:{address}").parse::<std::net::IpAddr>().unwrap();
        let call = Packet::udp((v6.peers[0], 4000), (mapped(v4.public[0]), 53), b"?");
        assert_eq!(rig.inbound(&call), Outcome::next(&call));
        let leaving = Packet::udp((mapped(v4.backend), 4000), (v6.peers[0], 53), b"?");
        assert_eq!(rig.outbound(&leaving), Outcome::next(&leaving));
    });
}
