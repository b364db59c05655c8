//! What one workload does to the flow table costs no other workload a flow.

use std::net::IpAddr;

use lab::traffic::packet::{ACK, Packet, SYN};
use mooring_ebpf::{Arrays, Direction, FRAGMENTS_PER_SECOND, Program, Reason, Slot};

use crate::{
    cast::{Cast, Holding},
    model::{Ends, Talk},
    rig::{FLOWS, NEIGHBOUR, OWN, Outcome, Rig, each_family, now},
};

const TALKS: [Talk; 6] = [Talk::Tcp, Talk::Udp, Talk::Sctp, Talk::PingIn, Talk::PingOut, Talk::Esp];

/// A flow of this number, as the outside and as the backend see it.
fn ends(rig: &Rig, talk: Talk, public: IpAddr, backend: IpAddr, number: u16) -> [Ends; 2] {
    let [high, low] = number.to_be_bytes();
    let peer: IpAddr = match rig.cast.backend {
        IpAddr::V4(_) => [198, 18, high, low].into(),
        IpAddr::V6(_) => [0x2001, 0xdb8, 0xf, 0, 0, 0, 0, number].into(),
    };
    [public, backend].map(|own| Ends::new(talk, (own, 80), (peer, 4000)))
}

/// Sends the first `packets` of an exchange. Three confirm it.
fn talk(rig: &Rig, [outer, inner]: [Ends; 2], packets: usize) {
    let sides =
        [(Program::UplinkIngress, outer, Direction::In), (Program::BackendIngress, inner, Direction::Out)];
    let turns = sides.into_iter().cycle().skip(usize::from(outer.talk == Talk::PingOut));
    for ((program, ends, direction), flags) in turns.zip([SYN, SYN | ACK, ACK]).take(packets) {
        rig.run_uncounted(program, &ends.packet(direction, flags).bytes(), 0);
    }
}

fn lost(rig: &Rig, slot: Slot) -> u64 {
    rig.arrays.share(slot).unwrap().lost.get()
}

#[test]
fn a_flood_of_any_kind_costs_only_its_own_workload() {
    each_family(|rig| {
        for (flood, packets) in TALKS.into_iter().flat_map(|talk| [(talk, 1), (talk, 3)]) {
            rig.reset();
            rig.give([Holding::whole(1), Holding::whole(2)]);
            rig.add_neighbour();
            let Cast { public: [_, secondary, flooded], backend, neighbour, .. } = rig.cast;
            // Only its entry gives a reply the secondary address. Half come before the flood, and half amid it.
            let own =
                |rig: &Rig, number| ends(rig, TALKS[usize::from(number) % 4], secondary, backend, number);
            let (before, amid) = (0..FLOWS as u16 / 4, FLOWS as u16 / 4..FLOWS as u16 / 2);
            before.clone().for_each(|number| talk(rig, own(rig, number), 1 + usize::from(number) % 3));
            for number in 0..3 * FLOWS as u16 {
                talk(rig, ends(rig, flood, flooded, neighbour, number), packets);
            }
            amid.clone().for_each(|number| talk(rig, own(rig, number), 1 + usize::from(number) % 3));

            for [outer, inner] in before.chain(amid).map(|number| own(rig, number)) {
                let (_, left, _) =
                    rig.run_uncounted(Program::BackendIngress, &inner.packet(Direction::Out, ACK).bytes(), 0);
                let expected = Outcome::fast_path(&outer.packet(Direction::Out, ACK));
                assert_eq!(Outcome::FastPath(left), expected, "{outer:?} under {packets} of {flood:?}");
            }
            assert_eq!(lost(rig, OWN.slot), 0);
            assert!(lost(rig, NEIGHBOUR.slot) > FLOWS.into(), "the flood did not fill the table");
        }
    });
}

#[test]
fn a_flood_of_remapped_flows_evicts_no_other_workloads() {
    each_family(|rig| {
        rig.give([Holding::whole(1), Holding::whole(2)]);
        rig.add_neighbour();
        let Cast { public: [first, second, other], backend, neighbour, .. } = rig.cast;
        (0..500).for_each(|number| talk(rig, ends(rig, Talk::Udp, other, neighbour, number), 1));
        for number in 0..FLOWS as u16 {
            [first, second]
                .into_iter()
                .for_each(|public| talk(rig, ends(rig, Talk::Udp, public, backend, number), 1));
        }
        assert!(lost(rig, OWN.slot) > FLOWS.into());
        assert_eq!(
            (lost(rig, NEIGHBOUR.slot), rig.arrays.share(NEIGHBOUR.slot).unwrap().held.get()),
            (0, 500)
        );
    });
}

#[test]
fn a_flow_that_may_evict_nothing_is_dropped_and_counted() {
    each_family(|rig| {
        rig.give([Holding::whole(1)]);
        rig.add_neighbour();
        rig.arrays.globals.buckets.set(1);
        let Cast { public: [public, _, other], backend, neighbour, .. } = rig.cast;
        (0..8).for_each(|number| talk(rig, ends(rig, Talk::Udp, other, neighbour, number), 1));
        let call = ends(rig, Talk::Udp, public, backend, 0)[0].packet(Direction::In, 0);
        assert_eq!((rig.inbound(&call), lost(rig, OWN.slot)), (Outcome::Dropped(Reason::OverShare), 1));

        rig.arrays.share(NEIGHBOUR.slot).unwrap().is_served.set(0);
        assert!(
            matches!(rig.inbound(&call), Outcome::FastPath(_)),
            "a workload that has left keeps its ways"
        );
    });
}

#[test]
fn fragments_past_a_workloads_limit_are_dropped_and_no_others() {
    each_family(|rig| {
        rig.give([Holding::closed(1)]);
        rig.add_neighbour();
        let Cast { public: [public, _, other], backend, peers: [peer, _], .. } = rig.cast;
        let first = |from, to| Packet::udp((from, 4000), (to, 53), &[0; 100]).fragments(16).remove(0).bytes();
        for (program, fragment) in [
            (Program::UplinkIngress, first(peer, public)),
            (Program::BackendIngress, first(backend, peer)),
            (Program::BackendIngress, first(backend, other)),
        ] {
            // The limit is for each second, so this second is all but used up beforehand.
            let is_dropped = |rig: &mut Rig| {
                rig.arrays.share(OWN.slot).unwrap().fragments.set([now().0, FRAGMENTS_PER_SECOND - 1]);
                assert!(matches!(rig.run(program, &fragment, 0), Outcome::Next(..)));
                rig.run(program, &fragment, 0) == Outcome::Dropped(Reason::OverShare)
            };
            assert!((0..10).any(|_| is_dropped(rig)));
            assert!(matches!(rig.run(Program::UplinkIngress, &first(peer, other), 0), Outcome::Next(..)));
        }
        rig.arrays.share(OWN.slot).unwrap().fragments.set([0, 0]);
    });
}
