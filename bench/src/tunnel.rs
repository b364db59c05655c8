//! The node's own tunnel traffic: UDP to and from Geneve's port, which no pod sends.

use std::net::{SocketAddr, UdpSocket};

use anyhow::{Result, ensure};
use itertools::{Itertools, iproduct};
use lab::{Lab, Port, Sink, traffic::packet::Packet};
use mooring_api::Family;
use socket2::Type;

use super::{
    Measurement,
    contenders::{Contender, in_turns, measurement},
    frames::Injector,
    stream::{Direction, PACKETS_PER_ROUND},
};

const GENEVE: u16 = 6081;

/// These figures have no floor taken off, since a socket's own cost cannot be measured apart from the node's rules.
pub(crate) fn measure(lab: &Lab, contenders: &[Contender], rounds: usize) -> Result<Vec<Measurement>> {
    let ways = contenders.iter().map(|contender| contender.way).collect_vec();
    let variant = |(family, direction)| {
        let streams: Vec<_> = contenders.iter().map(|it| stream(lab, it, family, direction)).try_collect()?;
        let samples = in_turns(streams.len(), rounds, |turn| {
            let (injector, packet, _) = &streams[turn];
            let time = injector.send(std::slice::from_ref(packet), PACKETS_PER_ROUND as usize)?;
            Ok(time.as_nanos() as f64 / f64::from(PACKETS_PER_ROUND))
        })?;
        for (.., sink) in streams {
            let (arrived, sent) = (sink.count()?, (rounds as u64 + 1) * u64::from(PACKETS_PER_ROUND));
            ensure!(arrived == sent + 1, "{arrived} of {sent} tunnel packets and their first arrived");
            sink.remove()?;
        }
        Ok(measurement(format!("{family} tunnel {direction}"), &ways, 1, samples))
    };
    iproduct!(Family::ALL, [Direction::In, Direction::Out]).map(variant).collect()
}

/// What sends, what it sends, and where that ends. One packet has gone that way already, and left conntrack an
/// entry that is never answered, as a tunnel's is not.
fn stream(
    lab: &Lab,
    contender: &Contender,
    family: Family,
    direction: Direction,
) -> Result<(Injector, Vec<u8>, Sink)> {
    let node = contender.node;
    let uplink = Port { host: lab.host("switch")?, name: format!("{}-lan", node.name()) };
    let (own, other) = (node.addresses().of(family), lab::network::addresses::LAN.host(1).of(family));
    let (matching, data) = (format!("udp dport {GENEVE}"), vec![0; 36]);
    let (injector, packet, sink) = match direction {
        Direction::In => {
            let packet = Packet::udp((other, 50_000), (own, GENEVE), &data).bytes();
            (Injector::new(&uplink, node, "eth0", family)?, packet, node.sink_at_input(&matching)?)
        }
        Direction::Out => {
            let socket = UdpSocket::from(node.bound(SocketAddr::new(own, 0), Type::DGRAM, None)?);
            socket.connect((other, GENEVE))?;
            (Injector::of_socket(socket.into()), data, uplink.host.sink(&uplink.name, &matching)?)
        }
    };
    injector.send(std::slice::from_ref(&packet), 1)?;
    Ok((injector, packet, sink))
}
