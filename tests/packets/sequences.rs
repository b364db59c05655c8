//! Generated sequences of packets and changes, on which the programs and the model must agree.

use std::{cell::RefCell, collections::BTreeMap};

use lab::traffic::packet::{ACK, IcmpError, Packet, SCTP, SYN, TCP, UDP};
use mooring_ebpf::Direction;
use proptest::{collection::vec, option, prelude::*, sample::select, test_runner::TestRunner};

use crate::{
    cast::Holding,
    model::{Ends, FIN, Fate, Model, RST, Talk},
    rig::{Outcome, Rig, each_family, seeded},
};

/// So few that flows meet, and all below any port that a remap may choose.
const PORTS: [u16; 2] = [53, 80];

type ProtocolPort = (u8, u16);

#[derive(Clone, Debug)]
enum Step {
    Send {
        direction: Direction,
        whom: Whom,
        flags: u8,
        is_error: bool,
        detour: Detour,
    },
    /// Attaches an address or changes its filter, for the same holder or a new one.
    Hold {
        address: usize,
        is_new_holder: bool,
        whole: bool,
        echo: bool,
        ports: Vec<(u8, u16)>,
        limited: bool,
        suspended: bool,
        /// A protocol and port, its target, and the peer that it is kept to.
        rules: Vec<((u8, u16), u16, Option<usize>)>,
        egress_for: Vec<(Option<ProtocolPort>, Option<usize>)>,
    },
    Detach(usize),
    Primary(usize),
    Wait(u32),
}

#[derive(Clone, Debug)]
enum Whom {
    Known(prop::sample::Index),
    /// An `address` past the public ones means the backend, reached some other way.
    Any {
        talk: Talk,
        address: usize,
        peer: usize,
        local_port: u16,
        peer_port: u16,
    },
}

/// What keeps a packet off the fast path.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Detour {
    None,
    LastHop,
    Options,
}

fn step() -> impl Strategy<Value = Step> {
    let talk = select(&[Talk::Tcp, Talk::Tcp, Talk::Udp, Talk::Sctp, Talk::PingIn, Talk::PingOut, Talk::Esp]);
    let peer = prop_oneof![4 => Just(0), 1 => Just(1)];
    let unknown = (talk, 0..4_usize, peer, select(&PORTS), select(&PORTS)).prop_map(
        |(talk, address, peer, local_port, peer_port)| Whom::Any {
            talk,
            address,
            peer,
            local_port,
            peer_port,
        },
    );
    let send = (
        select(&[Direction::In, Direction::Out]),
        prop_oneof![any::<prop::sample::Index>().prop_map(Whom::Known), unknown],
        select(&[SYN, SYN, SYN | ACK, ACK, ACK, ACK, FIN | ACK, RST]),
        prop::bool::weighted(0.15),
        prop_oneof![4 => Just(Detour::None), 1 => select(&[Detour::LastHop, Detour::Options])],
    );
    let (port, peer) =
        (|| (select(&[TCP, TCP, UDP, SCTP]), select(&PORTS)), || option::weighted(0.3, 0..2_usize));
    let rules =
        (vec((port(), select(&PORTS), peer()), 0..6), vec((option::weighted(0.7, port()), peer()), 0..3));
    let hold = (
        0..3_usize,
        any::<[bool; 3]>(),
        vec(port(), 0..5),
        prop::bool::weighted(0.2),
        prop::bool::weighted(0.1),
        rules,
    );
    prop_oneof![
        40 => send.prop_map(|(direction, whom, flags, is_error, detour)| Step::Send { direction, whom, flags, is_error, detour }),
        3 => hold.prop_map(|(address, [is_new_holder, whole, echo], ports, limited, suspended, (rules, egress_for))| {
            Step::Hold { address, is_new_holder, whole, echo, ports, limited, suspended, rules, egress_for }
        }),
        1 => (0..3_usize).prop_map(Step::Detach),
        2 => (0..3_usize).prop_map(Step::Primary),
        // No sum of these comes near a timeout, so the time that the test itself takes cannot matter.
        1 => select(&[140, 3_600, 6 * 86_400]).prop_map(Step::Wait),
    ]
}

#[test]
fn the_programs_agree_with_the_model() {
    each_family(|rig| {
        let (rig, seen) = (RefCell::new(rig), RefCell::new(BTreeMap::new()));
        let agree = |steps: Vec<Step>| {
            run_steps(&mut rig.borrow_mut(), &steps, &mut seen.borrow_mut());
            Ok(())
        };
        TestRunner::new(seeded(200)).run(&vec(step(), 1..150), agree).unwrap();
        // Agreement means little unless the sequences reach every kind of outcome.
        let seen = seen.into_inner();
        for kind in [
            "fast path",
            "stack",
            "remapped",
            "target port",
            "egress rule",
            "PortClosed",
            "SourceDenied",
            "Suspended",
            "UnknownFlow",
        ] {
            assert!(seen.get(kind) >= Some(&20), "too few of {kind} in {seen:?}");
        }
    });
}

fn run_steps(rig: &mut Rig, steps: &[Step], seen: &mut BTreeMap<&'static str, u32>) {
    let cast = rig.cast;
    let holdings = [(cast.public[0], Holding::whole(1)), (cast.public[1], Holding::whole(2))].into();
    let mut model =
        Model { backend: cast.backend, holdings, primary: Some(cast.public[0]), connections: Vec::new() };
    rig.reset();
    rig.hold(&model.holdings, model.primary);
    for (new_tag, step) in (3..).zip(steps) {
        match step.clone() {
            Step::Send { direction, whom, flags, is_error, detour } => {
                let ends = resolve(rig, &model, direction, whom);
                let flags = if ends.talk == Talk::Tcp { flags } else { 0 };
                *seen.entry(send(rig, &mut model, direction, ends, flags, is_error, detour)).or_default() +=
                    1;
                continue;
            }
            Step::Hold {
                address,
                is_new_holder,
                whole,
                echo,
                ports,
                limited,
                suspended,
                rules,
                egress_for,
            } => {
                let address = cast.public[address];
                let tag = model
                    .holdings
                    .get(&address)
                    .filter(|_| !is_new_holder)
                    .map_or(new_tag, |holding| holding.tag);
                let only_from = limited.then_some(cast.peers[1]);
                let peer = |peer: Option<usize>| peer.map(|peer| cast.peers[peer]);
                let rules =
                    rules.into_iter().map(|(port, target, client)| (port, (target, peer(client)))).collect();
                let egress_for = egress_for.into_iter().map(|(port, to)| (port, peer(to))).collect();
                model.holdings.insert(
                    address,
                    Holding { tag, whole, echo, ports, only_from, suspended, rules, egress_for },
                );
            }
            Step::Detach(address) => drop(model.holdings.remove(&cast.public[address])),
            Step::Primary(address) => model.primary = Some(cast.public[address]),
            Step::Wait(seconds) => {
                model.age(seconds);
                rig.age(seconds);
            }
        }
        model.primary.take_if(|primary| !model.holdings.contains_key(primary));
        rig.hold(&model.holdings, model.primary);
    }
}

/// The ends of the packet, as its sender sees them.
fn resolve(rig: &Rig, model: &Model, direction: Direction, whom: Whom) -> Ends {
    let cast = rig.cast;
    match whom {
        Whom::Known(index) if !model.connections.is_empty() => {
            let connection = index.get(&model.connections);
            if direction == Direction::In { connection.outer } else { connection.inner }
        }
        Whom::Known(_) => resolve(
            rig,
            model,
            direction,
            Whom::Any { talk: Talk::Tcp, address: 0, peer: 0, local_port: 80, peer_port: 53 },
        ),
        Whom::Any { talk, address, peer, local_port, peer_port } => {
            let called = cast.public.get(address).filter(|_| direction == Direction::In);
            Ends::new(talk, (*called.unwrap_or(&cast.backend), local_port), (cast.peers[peer], peer_port))
        }
    }
}

/// Sends one packet through both, and names the kind of outcome.
fn send(
    rig: &mut Rig,
    model: &mut Model,
    direction: Direction,
    ends: Ends,
    flags: u8,
    is_error: bool,
    detour: Detour,
) -> &'static str {
    let cast = rig.cast;
    let build = |ends: Ends, own_address| {
        let packet = match (is_error, direction) {
            (false, _) => Ends { local: (own_address, ends.local.1), ..ends }.packet(direction, flags),
            (true, Direction::In) => Packet::icmp_error(
                cast.router,
                IcmpError::TooBig { mtu: 1280 },
                &inner_packet(ends, Direction::Out),
            ),
            (true, Direction::Out) => Packet::icmp_error(
                own_address,
                IcmpError::PortUnreachable,
                &inner_packet(ends, Direction::In),
            ),
        };
        Packet {
            hops: if detour == Detour::LastHop { 1 } else { 64 },
            options: detour == Detour::Options,
            ..packet
        }
    };
    let (sent, connections) = (build(ends, ends.local.0), model.connections.len());
    let outcome = if direction == Direction::In { rig.inbound(&sent) } else { rig.outbound(&sent) };
    let fate: Fate = match (direction, is_error) {
        (Direction::In, false) => {
            let shown = outcome.packet().and_then(|packet| Ends::shown_port(&packet));
            model.inbound(ends, flags, shown.unwrap_or(0))
        }
        (Direction::In, true) => model.inbound_error(ends),
        (Direction::Out, false) => model.outbound(ends, flags),
        (Direction::Out, true) => model.outbound_error(ends),
    };
    let (expected, kind) = match fate {
        Err(reason) => (Outcome::Dropped(reason), reason.into()),
        Ok((new, Some(_))) if detour == Detour::None => {
            (Outcome::fast_path(&build(new, new.local.0)), "fast path")
        }
        Ok((new, Some(tag))) if direction == Direction::Out => {
            (Outcome::marked(&build(new, cast.backend), tag), "stack")
        }
        Ok((new, _)) => (Outcome::next(&build(new, new.local.0)), "stack"),
    };
    assert_eq!(outcome, expected, "{direction:?} {sent:?}\nwith {:#?}", model.connections);
    let is_new = model.connections.len() > connections && direction == Direction::Out;
    match fate {
        Ok((new, _)) if new.peer != ends.peer => "remapped",
        Ok((new, _)) if new.local.1 != ends.local.1 => "target port",
        Ok((new, Some(_))) if is_new && Some(new.local.0) != model.primary => "egress rule",
        _ => kind,
    }
}

/// An ICMP error carries SCTP only as far as its ports, as the CRC that follows is checked by nobody.
fn inner_packet(ends: Ends, direction: Direction) -> Packet {
    let mut packet = ends.packet(direction, ACK);
    if ends.talk == Talk::Sctp {
        packet.payload.truncate(8);
    }
    packet
}
