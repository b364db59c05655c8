//! What the packet rules say, for one workload, as a list of connections searched one by one.

use std::{collections::BTreeMap, net::IpAddr};

use lab::traffic::packet::{ACK, ESP, ICMP, ICMPV6, Packet, SCTP, SYN, TCP, UDP};
use mooring_ebpf::{Direction, Reason};

use crate::cast::{EgressMatch, Holding};

pub(crate) const FIN: u8 = 0x01;
pub(crate) const RST: u8 = 0x04;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Talk {
    Tcp,
    Udp,
    Sctp,
    /// The peer pings the workload, and the peer's port is the identifier.
    PingIn,
    /// The workload pings the peer, and the local port is the identifier.
    PingOut,
    Esp,
}

/// A connection as one side sees it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Ends {
    pub(crate) talk: Talk,
    pub(crate) local: (IpAddr, u16),
    pub(crate) peer: (IpAddr, u16),
}

impl Ends {
    /// Zeroes the ports that this kind of talk does not have.
    pub(crate) fn new(talk: Talk, mut local: (IpAddr, u16), mut peer: (IpAddr, u16)) -> Self {
        local.1 *= u16::from(!matches!(talk, Talk::PingIn | Talk::Esp));
        peer.1 *= u16::from(!matches!(talk, Talk::PingOut | Talk::Esp));
        Self { talk, local, peer }
    }

    pub(crate) fn packet(&self, direction: Direction, flags: u8) -> Packet {
        let (from, to) =
            if direction == Direction::In { (self.peer, self.local) } else { (self.local, self.peer) };
        match self.talk {
            Talk::Tcp => Packet::tcp(from, to, flags),
            Talk::Udp => Packet::udp(from, to, b"odd"),
            Talk::Sctp => Packet::sctp(from, to, false),
            Talk::PingIn | Talk::PingOut => {
                Packet::echo(from.0, to.0, from.1 | to.1, self.is_pong(direction))
            }
            Talk::Esp => Packet::new(from.0, to.0, ESP, &[7; 24]),
        }
    }

    /// The port that the backend was shown, read from a packet that reached it.
    pub(crate) fn shown_port(packet: &Packet) -> Option<u16> {
        packet.word(if matches!(packet.protocol, ICMP | ICMPV6) { 4 } else { 0 })
    }

    /// With the number of its protocol, if that has ports.
    fn port(&self, port: u16) -> Option<(u8, u16)> {
        match self.talk {
            Talk::Tcp => Some((TCP, port)),
            Talk::Udp => Some((UDP, port)),
            Talk::Sctp => Some((SCTP, port)),
            Talk::PingIn | Talk::PingOut | Talk::Esp => None,
        }
    }

    fn is_pong(&self, direction: Direction) -> bool {
        matches!((self.talk, direction), (Talk::PingIn, Direction::Out) | (Talk::PingOut, Direction::In))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Connection {
    /// The holder's tag. A connection that came some other way has none, and the backend as its outer address.
    holder: Option<u64>,
    pub(crate) outer: Ends,
    pub(crate) inner: Ends,
    /// Every packet so far.
    history: Vec<(Direction, u8)>,
    idle: u32,
}

impl Connection {
    fn note(&mut self, direction: Direction, flags: u8) {
        self.history.push((direction, flags));
        self.idle = 0;
    }

    fn spoken(&self) -> impl Iterator<Item = &(Direction, u8)> {
        self.history.iter().filter(|(_, flags)| flags & RST == 0)
    }

    fn is_confirmed(&self) -> bool {
        let opener = self.history[0].0;
        let mut since_answer = self.spoken().skip_while(|(direction, _)| *direction == opener);
        since_answer.any(|&(direction, flags)| direction == opener && flags & SYN == 0)
    }

    fn is_closed(&self) -> bool {
        let has_finished =
            |side| self.spoken().any(|&(direction, flags)| direction == side && flags & FIN != 0);
        self.history.last().is_some_and(|(_, flags)| flags & RST != 0)
            || (has_finished(Direction::In) && has_finished(Direction::Out))
    }

    fn is_opening(&self) -> bool {
        !self.is_confirmed() && !self.is_closed()
    }

    fn patience(&self) -> u32 {
        match self.outer.talk {
            Talk::Tcp if self.is_confirmed() && !self.is_closed() => 5 * 86_400,
            Talk::Tcp => 240,
            Talk::Udp | Talk::Sctp => 300,
            Talk::PingIn | Talk::PingOut => 60,
            Talk::Esp => 600,
        }
    }
}

/// What should become of a packet: the ends that it gets, and the holder that it counts for.
pub(crate) type Fate = Result<(Ends, Option<u64>), Reason>;

pub(crate) struct Model {
    pub(crate) backend: IpAddr,
    pub(crate) holdings: BTreeMap<IpAddr, Holding>,
    pub(crate) primary: Option<IpAddr>,
    pub(crate) connections: Vec<Connection>,
}

fn opens(flags: u8) -> bool {
    flags & (SYN | ACK | RST) == SYN
}

impl Model {
    pub(crate) fn age(&mut self, seconds: u32) {
        self.connections.iter_mut().for_each(|connection| connection.idle += seconds);
        self.connections.retain(|connection| connection.idle <= connection.patience());
    }

    fn holder(&self, address: IpAddr) -> Option<u64> {
        self.holdings.get(&address).map(|holding| holding.tag)
    }

    fn is_current(&self, connection: &Connection) -> bool {
        connection.holder == self.holder(connection.outer.local.0)
    }

    fn is_suspended(&self, address: IpAddr) -> bool {
        self.holdings.get(&address).is_some_and(|holding| holding.suspended)
    }

    /// The workload may open a connection whose outer ends a remapped one has already. The new one then counts.
    fn by_outer(&self, outer: Ends) -> Option<usize> {
        let matching =
            self.connections.iter().enumerate().filter(|(_, it)| it.outer == outer && self.is_current(it));
        matching
            .min_by_key(|(_, it)| (it.inner.peer, it.inner.local.1) != (outer.peer, outer.local.1))
            .map(|(index, _)| index)
    }

    fn by_inner(&self, inner: Ends) -> Option<usize> {
        self.connections.iter().position(|connection| connection.inner == inner)
    }

    /// Gives the backend's port.
    fn allow(&self, outer: Ends) -> Result<u16, Reason> {
        let Some(holding) = self.holdings.get(&outer.local.0) else { return Ok(outer.local.1) };
        let called = outer.port(outer.local.1);
        let rule = called.and_then(|called| holding.rules.get(&called));
        if rule
            .and_then(|(_, client)| *client)
            .or(holding.only_from)
            .is_some_and(|client| client != outer.peer.0)
        {
            return Err(Reason::SourceDenied);
        }
        let is_listed =
            called.map_or(outer.talk == Talk::PingIn && holding.echo, |it| holding.ports.contains(&it));
        match rule {
            Some(&(target, _)) => Ok(target),
            None if holding.whole || is_listed => Ok(outer.local.1),
            None => Err(Reason::PortClosed),
        }
    }

    /// A connection that the peer opened lasts only while the filter would allow it, and lead it to the same port.
    fn allow_open(&mut self, index: usize) -> Result<(), Reason> {
        let Connection { outer, inner, history, .. } = &self.connections[index];
        if history[0].0 == Direction::In && self.allow(*outer)? != inner.local.1 {
            if outer.talk == Talk::Udp {
                self.connections.remove(index);
            }
            return Err(Reason::PortClosed);
        }
        Ok(())
    }

    /// Whether packets to this address are none of ours.
    fn ignores(&self, address: IpAddr) -> bool {
        self.holder(address).is_none() && (address != self.backend || self.holdings.is_empty())
    }

    /// Remapped ports are random, so `spare_port` is the one that the real programs chose.
    pub(crate) fn inbound(&mut self, outer: Ends, flags: u8, spare_port: u16) -> Fate {
        let holder = self.holder(outer.local.0);
        if self.ignores(outer.local.0) {
            return Ok((outer, None));
        }
        if self.is_suspended(outer.local.0) {
            return Err(Reason::Suspended);
        }
        if let Some(index) = self.by_outer(outer) {
            self.allow_open(index)?;
            let known = &self.connections[index];
            if opens(flags) && !(known.is_opening() && known.history[0].0 == Direction::Out) {
                self.allow(outer)?;
            }
            let known = &mut self.connections[index];
            if opens(flags) && known.is_closed() {
                known.history.clear();
            }
            known.note(Direction::In, flags);
            return Ok((known.inner, holder));
        }
        if outer.is_pong(Direction::In) && holder.is_some() {
            return Err(Reason::UnknownFlow);
        }
        let mut inner = Ends { local: (self.backend, self.allow(outer)?), ..outer };
        if let Some(other) = self.by_inner(inner) {
            if outer.peer.1 != 0 && self.is_current(&self.connections[other]) {
                inner.peer.1 = spare_port;
                assert!(
                    spare_port >= 1024 && self.by_inner(inner).is_none(),
                    "{outer:?} was shown as {inner:?}"
                );
            } else {
                self.connections.remove(other);
            }
        }
        self.connections.push(Connection {
            holder,
            outer,
            inner,
            history: vec![(Direction::In, flags)],
            idle: 0,
        });
        Ok((inner, holder))
    }

    pub(crate) fn outbound(&mut self, inner: Ends, flags: u8) -> Fate {
        if self.holdings.is_empty() {
            return Ok((inner, None));
        }
        let may_open = if inner.talk == Talk::Tcp { opens(flags) } else { !inner.is_pong(Direction::Out) };
        if let Some(index) = self.by_inner(inner) {
            let known = &self.connections[index];
            if self.is_current(known) && (!opens(flags) || known.is_opening()) {
                let fate = self.leave_by(index)?;
                self.connections[index].note(Direction::Out, flags);
                return Ok(fate);
            }
            if !may_open {
                return Err(Reason::UnknownFlow);
            }
            self.connections.remove(index);
        }
        let is_ambiguous = self.holdings.len() > 1 || self.holdings.values().any(Holding::remaps);
        if !may_open && (is_ambiguous || self.primary.is_none()) {
            return Err(Reason::UnknownFlow);
        }
        let matches = |&(port, peer): &EgressMatch| {
            port.is_none_or(|port| inner.port(inner.peer.1) == Some(port))
                && peer.is_none_or(|peer| peer == inner.peer.0)
        };
        let by_rule = self.holdings.iter().find(|(_, holding)| holding.egress_for.iter().any(matches));
        let source = by_rule.map(|(&address, _)| address).or(self.primary);
        if source.is_none() && inner.talk != Talk::Tcp {
            return Ok((inner, None));
        }
        let source = source.unwrap_or(self.backend);
        if self.is_suspended(source) {
            return Err(Reason::Suspended);
        }
        let (outer, holder) = (Ends { local: (source, inner.local.1), ..inner }, self.holder(source));
        self.connections.push(Connection {
            holder,
            outer,
            inner,
            history: vec![(Direction::Out, flags)],
            idle: 0,
        });
        Ok((outer, holder))
    }

    /// An error from outside, about a packet that left with these ends.
    pub(crate) fn inbound_error(&mut self, outer: Ends) -> Fate {
        match (self.by_outer(outer), self.holder(outer.local.0)) {
            _ if self.ignores(outer.local.0) => Ok((outer, None)),
            _ if self.is_suspended(outer.local.0) => Err(Reason::Suspended),
            (Some(index), holder) => self.allow_open(index).map(|()| (self.connections[index].inner, holder)),
            (None, Some(_)) => Err(Reason::UnknownFlow),
            (None, None) => Ok((outer, None)),
        }
    }

    /// An error from the workload's side, about a packet that arrived with these ends.
    pub(crate) fn outbound_error(&mut self, inner: Ends) -> Fate {
        match self.by_inner(inner) {
            _ if self.holdings.is_empty() => Ok((inner, None)),
            Some(index) if self.is_current(&self.connections[index]) => self.leave_by(index),
            _ => Err(Reason::UnknownFlow),
        }
    }

    fn leave_by(&mut self, index: usize) -> Fate {
        let Connection { outer, holder, .. } = self.connections[index];
        if self.is_suspended(outer.local.0) {
            return Err(Reason::Suspended);
        }
        self.allow_open(index).map(|()| (outer, holder))
    }
}
