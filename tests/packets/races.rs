//! Several CPUs at work on one bucket.

use std::{net::IpAddr, thread};

use itertools::Itertools;
use lab::traffic::packet::{ACK, Packet, SYN, UDP};
use mooring_ebpf::{
    Arrays,
    Direction::{self, In, Out},
    Port, Program, Reason,
};
use nix::{sched::sched_getaffinity, unistd::Pid};

use crate::{
    cast::{Cast, Holding},
    model::{Ends, Model, Talk},
    rig::{NEIGHBOUR, OWN, Rig, each_family, now, stay_on},
};

const ROUNDS: u16 = 6000;
const BATCH: u16 = 200;
const DROP: i32 = 2;

/// Runs `work` on two threads, on two CPUs if the machine has them.
fn on_two_cpus<T: Send>(work: impl Fn(usize) -> T + Sync) -> [T; 2] {
    let allowed = sched_getaffinity(Pid::this()).unwrap();
    let cpus = (0..nix::sched::CpuSet::count()).filter(|&cpu| allowed.is_set(cpu).unwrap()).collect_vec();
    thread::scope(|scope| {
        let (work, cpus) = (&work, &cpus);
        let threads = [0, 1].map(|index| {
            scope.spawn(move || {
                stay_on(cpus[index % cpus.len()]);
                work(index)
            })
        });
        threads.map(|thread| thread.join().unwrap())
    })
}

/// The packet as it leaves, unless it is dropped.
fn send(rig: &Rig, ends: Ends, direction: Direction, flags: u8) -> Option<Packet> {
    let program = if direction == In { Program::UplinkIngress } else { Program::BackendIngress };
    let (verdict, bytes, _) = rig.run_uncounted(program, &ends.packet(direction, flags).bytes(), 0);
    (verdict != DROP).then(|| Packet::parse(&bytes).unwrap())
}

/// Every header is whole, no key is there twice, and the shares have kept count.
fn check_table(rig: &Rig) {
    let flows = rig.arrays.walk(now(), |_| true).collect_vec();
    assert!(flows.iter().all(|it| !it.header.is_busy()));
    assert!(flows.iter().tuple_combinations().all(|(a, b)| a.key != b.key));
    for slot in [OWN.slot, NEIGHBOUR.slot] {
        let (share, own) = (rig.arrays.share(slot).unwrap(), flows.iter().filter(|it| it.slot == slot));
        let established = own.clone().filter(|it| it.header.progress().is_established()).count();
        assert_eq!((share.held.get(), share.established.get()), (own.count() as u64, established as u64));
    }
}

#[test]
fn under_eviction_by_another_cpu_a_packet_gets_what_the_model_says_or_is_dropped() {
    each_family(|rig| {
        rig.give([Holding::whole(1), Holding::whole(2)]);
        rig.add_neighbour();
        // With no share to protect them, the two workloads take each other's ways all the time.
        rig.arrays.globals.buckets.set(1);
        rig.arrays.globals.fair_share.set(0);
        let Cast { public: [primary, secondary, other], backend, neighbour, peers: [peer, _], .. } = rig.cast;
        let workloads: [(IpAddr, &[IpAddr]); 2] = [(backend, &[primary, secondary]), (neighbour, &[other])];
        let shared = &*rig;
        let outcomes = on_two_cpus(|index| {
            let (backend, addresses) = workloads[index];
            let holdings =
                addresses.iter().zip(1..).map(|(&address, tag)| (address, Holding::whole(tag))).collect();
            let mut model = Model { backend, holdings, primary: Some(addresses[0]), connections: Vec::new() };
            let (mut passed, mut dropped) = (0, 0);
            for port in 1..=ROUNDS {
                let outer =
                    Ends::new(Talk::Tcp, (addresses[usize::from(port) % addresses.len()], 80), (peer, port));
                let (inner, _) = model.inbound(outer, SYN, 0).unwrap();
                let mut packets = vec![(outer, In, SYN, inner)];
                // The oldest of these are the next to be evicted.
                model.connections.drain(..model.connections.len().saturating_sub(5));
                for inner in model.connections.iter().map(|it| it.inner).collect_vec() {
                    packets.push((inner, Out, SYN | ACK, model.outbound(inner, SYN | ACK).unwrap().0));
                }
                for (ends, direction, flags, expected) in packets {
                    let Some(packet) = send(shared, ends, direction, flags) else {
                        dropped += 1;
                        continue;
                    };
                    assert_eq!(
                        Packet { hops: 64, ..packet }.bytes(),
                        expected.packet(direction, flags).bytes()
                    );
                    passed += 1;
                }
            }
            (passed, dropped)
        });
        check_table(rig);
        let counted: u64 = rig.counters(None).iter().flat_map(|cpu| cpu.drops).sum();
        assert_eq!(counted, outcomes[0].1 + outcomes[1].1);
        assert!(outcomes.iter().all(|&(passed, _)| passed > ROUNDS) && counted > 0, "{outcomes:?}");
    });
}

/// Has two CPUs `open` a flow for each of many ports, and then gives `check` what each CPU got, a batch at a time.
fn race<T: Send>(rig: &Rig, open: impl Fn(usize, u16) -> T + Sync, mut check: impl FnMut([Vec<T>; 2])) {
    for first in (1..=ROUNDS).step_by(BATCH.into()) {
        // The one that is ahead is slowed by its inserts, so the two keep meeting.
        let outcomes = on_two_cpus(|cpu| (first..first + BATCH).map(|port| open(cpu, port)).collect());
        check_table(rig);
        check(outcomes);
        rig.arrays.walk(now(), |_| true).for_each(|mut flow| flow.remove(&rig.arrays));
    }
}

#[test]
fn two_cpus_that_open_one_flow_make_one_entry_and_lose_no_packet() {
    each_family(|rig| {
        rig.give([Holding::whole(1)]);
        let (shared, Cast { public: [public, ..], backend, peers: [peer, _], .. }) = (&*rig, rig.cast);
        let cases =
            [(Talk::Tcp, [In, In]), (Talk::Udp, [In, In]), (Talk::Udp, [Out, Out]), (Talk::Udp, [In, Out])];
        for case @ (talk, directions) in cases {
            let open = |cpu: usize, port| {
                let local = if directions[cpu] == In { public } else { backend };
                send(shared, Ends::new(talk, (local, 80), (peer, port)), directions[cpu], ACK)
            };
            race(shared, open, |packets| {
                let lost = packets.iter().flatten().filter(|packet| packet.is_none()).count();
                assert_eq!(lost, 0, "{case:?}");
                assert_eq!(shared.arrays.walk(now(), |_| true).count(), usize::from(BATCH), "{case:?}");
            });
        }
        let counters = rig.counters(None);
        let counted: u64 =
            counters.iter().map(|cpu| cpu.in_fast_path.packets + cpu.out_fast_path.packets).sum();
        assert_eq!(counted, 2 * u64::from(ROUNDS) * cases.len() as u64);
    });
}

/// The window is too short for two CPUs to meet in, so this puts the table in that state.
#[test]
fn a_remapped_flow_whose_alias_another_cpu_has_yet_to_add_keeps_the_clients_port() {
    each_family(|rig| {
        rig.give([Holding { rules: [((UDP, 2222), (22, None))].into(), ..Holding::closed(1) }]);
        let Cast { public: [public, ..], peers: [peer, _], .. } = rig.cast;
        for _ in 0..2 {
            let arrived = send(rig, Ends::new(Talk::Udp, (public, 2222), (peer, 4000)), In, 0).unwrap();
            assert_eq!([arrived.word(0), arrived.word(2)], [Some(4000), Some(22)]);
            let entries = rig.arrays.walk(now(), |_| true);
            let Ok(mut alias) = entries.filter(|it| it.flow.ports.local == Port::new(22)).exactly_one()
            else {
                panic!("there is not one alias");
            };
            alias.remove(&rig.arrays);
        }
    });
}

#[test]
fn of_two_flows_that_race_for_one_key_each_is_answered_from_its_own_address_or_is_dropped() {
    each_family(|rig| {
        rig.give([Holding::whole(1), Holding::whole(2)]);
        let (shared, Cast { public, backend, peers: [peer, _], .. }) = (&*rig, rig.cast);
        let mut dropped = 0;
        let open = |cpu: usize, port| {
            (port, send(shared, Ends::new(Talk::Udp, (public[cpu], 80), (peer, port)), In, 0))
        };
        race(shared, open, |outcomes| {
            dropped += outcomes.iter().flatten().filter(|(_, arrived)| arrived.is_none()).count() as u64;
            assert!(outcomes[0].iter().zip(&outcomes[1]).all(|(a, b)| a.1.is_some() || b.1.is_some()));
            for (called, packets) in public.into_iter().zip(outcomes) {
                for (port, arrived) in packets {
                    let Some(shown) = arrived.and_then(|packet| packet.word(0)) else { continue };
                    let answer =
                        send(shared, Ends::new(Talk::Udp, (backend, 80), (peer, shown)), Out, 0).unwrap();
                    assert_eq!((answer.source, answer.word(2)), (called, Some(port)));
                }
            }
        });
        let counted: u64 = rig.counters(None).iter().map(|cpu| cpu.drops[Reason::Exhausted as usize]).sum();
        assert_eq!(counted, dropped);
    });
}
