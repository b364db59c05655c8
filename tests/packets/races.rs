//! Several CPUs at work on one bucket.

use std::{net::IpAddr, thread};

use itertools::Itertools;
use lab::traffic::packet::{ACK, Packet, SYN};
use mooring_ebpf::{Arrays, Direction, Program, Reason};
use nix::{sched::sched_getaffinity, unistd::Pid};

use crate::{
    cast::{Cast, Holding},
    model::{Ends, Model, Talk},
    rig::{NEIGHBOUR, OWN, Rig, each_family, now, stay_on},
};

const ROUNDS: u16 = 6000;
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
    let program = if direction == Direction::In { Program::UplinkIngress } else { Program::BackendIngress };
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
                let mut packets = vec![(outer, Direction::In, SYN, inner)];
                // The oldest of these are the next to be evicted.
                model.connections.drain(..model.connections.len().saturating_sub(5));
                for inner in model.connections.iter().map(|it| it.inner).collect_vec() {
                    packets.push((
                        inner,
                        Direction::Out,
                        SYN | ACK,
                        model.outbound(inner, SYN | ACK).unwrap().0,
                    ));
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

#[test]
fn two_cpus_that_open_one_flow_make_one_entry() {
    each_family(|rig| {
        rig.give([Holding::whole(1)]);
        let Cast { public: [public, ..], peers: [peer, _], .. } = rig.cast;
        let shared = &*rig;
        for first in (0..ROUNDS).step_by(200) {
            // The one that is ahead is slowed by its inserts, so the two keep meeting.
            on_two_cpus(|_| {
                for port in first..first + 200 {
                    send(shared, Ends::new(Talk::Tcp, (public, 80), (peer, port)), Direction::In, ACK);
                }
            });
            check_table(shared);
            // Only where both CPUs backed off is a flow missing.
            assert!(shared.arrays.walk(now(), |_| true).count() > 100);
            shared.arrays.walk(now(), |_| true).for_each(|mut flow| flow.remove(&shared.arrays));
        }
        let counters = rig.counters(None);
        let drops = |reason: Reason| counters.iter().map(|cpu| cpu.drops[reason as usize]).sum::<u64>();
        let delivered: u64 = counters.iter().map(|cpu| cpu.in_fast_path.packets).sum();
        assert_eq!(delivered + drops(Reason::Exhausted), 2 * u64::from(ROUNDS));
    });
}
