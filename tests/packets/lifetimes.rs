//! How long a flow is remembered, and what prolongs that.

use lab::traffic::packet::{ACK, IcmpError, Packet, SYN};
use mooring_ebpf::Reason;

use crate::{
    cast::{Cast, Holding},
    model::{FIN, RST},
    rig::{Outcome, Rig, each_family},
};

/// Checks that after `history`, a closed filter passes `answer` for so many seconds and no longer.
fn lasts(rig: &mut Rig, seconds: u32, answer: &Packet, history: impl Fn(&mut Rig)) {
    // The margin covers the time that a slow machine takes between two packets, and the expiry's rounding.
    for (idle, passes) in [(seconds - 20, true), (seconds + 10, false)] {
        rig.reset();
        rig.give([Holding::closed(1)]);
        history(rig);
        rig.age(idle);
        assert_eq!(matches!(rig.inbound(answer), Outcome::FastPath(_)), passes, "{answer:?} after {idle} s");
    }
}

#[test]
fn flows_last_as_long_as_the_rfcs_ask() {
    each_family(|rig| {
        let Cast { public: [public, ..], backend, peers: [peer, _], .. } = rig.cast;
        let (here, there, outer) = ((backend, 4000), (peer, 53), (public, 4000));
        let udp = (Packet::udp(here, there, b"?"), Packet::udp(there, outer, b"!"));
        let tcp = |flags| (Packet::tcp(here, there, flags), Packet::tcp(there, outer, ACK));
        let echo = (Packet::echo(backend, peer, 1, false), Packet::echo(peer, public, 1, true));
        for ((ask, answer), rounds, seconds) in
            [(udp, 1, 300), (tcp(SYN), 1, 240), (tcp(ACK), 2, 5 * 86_400), (echo, 1, 60)]
        {
            lasts(rig, seconds, &answer, |rig| {
                for _ in 0..rounds {
                    rig.outbound(&ask);
                    rig.inbound(&answer);
                }
            });
        }
    });
}

#[test]
fn a_closed_or_reset_connection_lasts_four_minutes() {
    each_family(|rig| {
        let Cast { public: [public, ..], backend, peers: [peer, _], .. } = rig.cast;
        let from_peer = |flags| Packet::tcp((peer, 53), (public, 4000), flags);
        for ending in [(FIN | ACK, FIN | ACK), (ACK, RST)] {
            lasts(rig, 240, &from_peer(ACK), |rig| {
                for (ours, theirs) in [(SYN, SYN | ACK), (ACK, ACK), ending] {
                    rig.outbound(&Packet::tcp((backend, 4000), (peer, 53), ours));
                    rig.inbound(&from_peer(theirs));
                }
            });
        }
    });
}

#[test]
fn packets_each_way_refresh_a_flow_and_errors_neither_refresh_nor_end_it() {
    each_family(|rig| {
        let Cast { public: [public, ..], backend, peers: [peer, _], router, .. } = rig.cast;
        let (senders, there) = ([backend, public], (peer, 53));
        let udp = senders.map(|from| Packet::udp((from, 4000), there, b"?"));
        let echo = senders.map(|from| Packet::echo(from, peer, 1, false));
        for ([ask, as_it_left], answer, seconds) in [
            (udp, Packet::udp(there, (public, 4000), b"!"), 300),
            (echo, Packet::echo(peer, public, 1, true), 60),
        ] {
            let error = Packet::icmp_error(router, IcmpError::PortUnreachable, &as_it_left);
            for (packet, left) in [(&ask, seconds), (&answer, seconds), (&error, seconds / 2)] {
                lasts(rig, left, &answer, |rig| {
                    rig.outbound(&ask);
                    rig.age(seconds / 2);
                    let outcome = if packet == &ask { rig.outbound(packet) } else { rig.inbound(packet) };
                    assert!(matches!(outcome, Outcome::FastPath(_)), "{outcome:?}");
                });
            }
        }
    });
}

#[test]
fn a_refused_packet_refreshes_nothing() {
    each_family(|rig| {
        let Cast { public: [public, ..], backend, peers: [peer, _], .. } = rig.cast;
        let call = |flags| Packet::tcp((peer, 4000), (public, 80), flags);
        lasts(rig, 120, &call(ACK), |rig| {
            rig.outbound(&Packet::tcp((backend, 80), (peer, 4000), SYN));
            rig.inbound(&call(RST));
            rig.age(120);
            assert_eq!(rig.inbound(&call(SYN)), Outcome::Dropped(Reason::PortClosed));
        });
    });
}

#[test]
fn a_connection_that_the_cni_masquerades_may_idle_once_it_is_open() {
    each_family(|rig| {
        let Cast { public: [public, ..], backend, peers: [peer, _], .. } = rig.cast;
        rig.hold(&[(public, Holding::whole(1))].into(), None);
        let own = |flags| Packet::tcp((backend, 4000), (peer, 80), flags);
        rig.outbound(&own(SYN));
        rig.inbound(&Packet::tcp((peer, 80), (backend, 4000), SYN | ACK));
        rig.outbound(&own(ACK));
        rig.age(3600);
        assert_eq!(rig.outbound(&own(ACK)), Outcome::next(&own(ACK)));
    });
}
