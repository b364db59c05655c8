//! The programs for routed addresses.

use std::net::IpAddr;

use lab::traffic::packet::{ACK, IcmpError, Packet, SYN, TCP};
use mooring_ebpf::{Program, Reason};

use crate::{
    cast::Holding,
    hostile::check_garbage,
    rig::{Outcome, Rig, each_family, now},
};

fn from_outside(rig: &mut Rig, packet: &Packet) -> Outcome {
    rig.run(Program::RoutedUplink, &packet.bytes(), 0)
}

fn from_stack(rig: &mut Rig, packet: &Packet) -> Outcome {
    rig.run(Program::RoutedStack, &packet.bytes(), 0)
}

fn from_guest(rig: &mut Rig, packet: &Packet) -> Outcome {
    rig.run(Program::RoutedGuest, &packet.bytes(), 0)
}

/// Into the router link, or out of it. The stack lowers its hop limit.
fn unchanged(packet: &Packet) -> Outcome {
    Outcome::FastPath(packet.bytes())
}

#[test]
fn a_routed_packet_only_ages_and_meets_the_filter() {
    each_family(|rig| {
        let (own, peer) =
            (rig.route(Holding { ports: vec![(TCP, 22)], ..Holding::closed(1) }), rig.cast.peers[0]);
        let (call, answer) =
            (Packet::tcp((peer, 4000), (own, 22), SYN), Packet::tcp((own, 22), (peer, 4000), SYN | ACK));
        assert_eq!(from_outside(rig, &call), Outcome::fast_path(&call));
        assert_eq!(from_guest(rig, &answer), Outcome::fast_path(&answer));
        assert_eq!(
            from_outside(rig, &Packet::tcp((peer, 4000), (own, 23), SYN)),
            Outcome::Dropped(Reason::PortClosed)
        );

        rig.route(Holding::closed(1));
        assert_eq!(from_guest(rig, &answer), Outcome::Dropped(Reason::PortClosed));
    });
}

#[test]
fn the_guests_own_flow_is_answered_until_the_address_changes_hands() {
    each_family(|rig| {
        let (own, peer, router) = (rig.route(Holding::closed(1)), rig.cast.peers[0], rig.cast.router);
        let (question, answer) =
            (Packet::udp((own, 4000), (peer, 53), b"?"), Packet::udp((peer, 53), (own, 4000), b"!"));
        let error = Packet::icmp_error(router, IcmpError::TimeExceeded, &question);
        assert_eq!(from_outside(rig, &error), Outcome::Dropped(Reason::UnknownFlow));
        assert_eq!(from_guest(rig, &question), Outcome::fast_path(&question));
        assert_eq!(
            [&answer, &error].map(|it| from_outside(rig, it)),
            [&answer, &error].map(Outcome::fast_path)
        );

        rig.route(Holding::closed(2));
        assert_eq!(from_outside(rig, &answer), Outcome::Dropped(Reason::PortClosed));
    });
}

#[test]
fn a_pod_is_answered_and_never_called() {
    each_family(|rig| {
        let (own, pod) = (rig.route(Holding::whole(1)), rig.cast.insider);
        let denied = Outcome::Dropped(Reason::DestinationDenied);
        let (call, answer) =
            (Packet::tcp((pod, 4000), (own, 22), SYN), Packet::tcp((own, 22), (pod, 4000), SYN | ACK));
        assert_eq!(from_guest(rig, &answer), denied);
        assert_eq!(from_outside(rig, &call), Outcome::next(&call));
        assert_eq!(from_stack(rig, &call), unchanged(&call));
        assert_eq!(from_guest(rig, &answer), unchanged(&answer));
        assert_eq!(from_guest(rig, &Packet::tcp((own, 22), (pod, 4000), SYN)), denied);

        let public = Packet::tcp((own, 4000), (rig.cast.public[0], 80), SYN);
        assert_eq!(from_guest(rig, &public), unchanged(&public));
    });
}

#[test]
fn the_guest_cannot_keep_a_pods_udp_flow_open() {
    each_family(|rig| {
        let (own, pod) = (rig.route(Holding::whole(1)), rig.cast.insider);
        let (call, answer) =
            (Packet::udp((pod, 4000), (own, 53), b"?"), Packet::udp((own, 53), (pod, 4000), b"!"));
        assert_eq!(from_stack(rig, &call), unchanged(&call));
        rig.age(8);
        assert_eq!(from_guest(rig, &answer), unchanged(&answer));
        rig.age(22);
        assert_eq!(from_guest(rig, &answer), Outcome::Dropped(Reason::DestinationDenied));
        assert_eq!(from_stack(rig, &call), unchanged(&call));
        assert_eq!(from_guest(rig, &answer), unchanged(&answer));
    });
}

#[test]
fn a_suspended_address_sends_not_even_a_later_fragment() {
    each_family(|rig| {
        let own = rig.route(Holding { suspended: true, ..Holding::whole(1) });
        for fragment in Packet::udp((own, 4000), (rig.cast.peers[0], 53), &[0; 100]).fragments(48) {
            assert_eq!(from_guest(rig, &fragment), Outcome::Dropped(Reason::Suspended));
        }
    });
}

#[test]
fn one_flow_serves_a_whole_prefix() {
    each_family(|rig| {
        let (IpAddr::V6(own), peer) = (rig.route(Holding::whole(1)), rig.cast.peers[0]) else { return };
        for host in (0..500_u64).map(|n| n.wrapping_mul(0x9e37_79b9_7f4a_7c15)) {
            let address = IpAddr::V6((own.to_bits() ^ u128::from(host)).into());
            let call = Packet::udp((peer, 4000), (address, 53), b"?");
            assert_eq!(from_outside(rig, &call), Outcome::fast_path(&call));
        }
        assert_eq!(rig.arrays.walk(now(), |_| true).count(), 1);
        let next_door = Packet::udp((IpAddr::V6((own.to_bits() ^ 1 << 64).into()), 4000), (peer, 53), b"?");
        assert_eq!(from_guest(rig, &next_door), Outcome::next(&next_door));
    });
}

#[test]
fn arbitrary_bytes_never_pass_a_routed_addresss_closed_filter() {
    const REDIRECT: i32 = 7;
    each_family(|rig| {
        let own = rig.route(Holding::closed(1));
        check_garbage(rig, own, |rig, bytes| {
            for program in [Program::RoutedUplink, Program::RoutedStack] {
                assert_ne!(rig.run_uncounted(program, bytes, 0).0, REDIRECT, "{bytes:02x?}");
            }
        });
    });
}
