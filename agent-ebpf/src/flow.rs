//! Connection tracking: a flow's key, its state and its timeouts.

use bytemuck::{Pod, Zeroable};

use crate::{Address, Direction, Port, Tag, TcpFlags, protocol};

/// Whole seconds of `CLOCK_MONOTONIC`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Seconds(pub u32);

/// What the two ports of a [`FlowKey`] mean.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Style(u8);

impl Style {
    pub const PORTS: Self = Self(0);
    /// Both are zero.
    pub const PORTLESS: Self = Self(1);
    /// The peer pings, and `peer_port` is the identifier.
    pub const ECHO_IN: Self = Self(2);
    /// The workload pings, and `local_port` is the identifier.
    pub const ECHO_OUT: Self = Self(3);
}

/// A flow as its backend sees it. The public address is not part of the key, so
/// a reply finds it, and two flows that the backend could not tell apart collide.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct FlowKey {
    pub workload: Tag,
    pub peer: Address,
    pub local_port: Port,
    pub peer_port: Port,
    pub protocol: u8,
    pub style: Style,
    /// Nonzero in the key of an alias.
    pub alias: u16,
}

impl FlowKey {
    /// The key of the alias that leads from the ports on the wire to a remapped flow of `owner`.
    #[inline(always)]
    pub fn alias(&self, owner: Tag, Ports { local, peer }: Ports) -> Self {
        Self {
            workload: Tag(self.workload.0 ^ owner.0),
            local_port: local,
            peer_port: peer,
            alias: 1,
            ..*self
        }
    }

    #[inline(always)]
    pub fn ports(&self) -> Ports {
        Ports { peer: self.peer_port, local: self.local_port }
    }

    #[inline(always)]
    pub fn set_ports(&mut self, ports: Ports) {
        (self.peer_port, self.local_port) = (ports.peer, ports.local);
    }
}

/// A flow's two ports, on one side of the translation.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Ports {
    pub peer: Port,
    pub local: Port,
}

/// A flow's translation.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Flow {
    /// The binding's tag, or [`Tag::FOREIGN`].
    pub owner: Tag,
    pub public: Address,
    /// As on the wire. In an alias, as the backend sees them.
    pub ports: Ports,
    /// The [`crate::Binding::filter_stamp`] that the flow last passed, or zero.
    pub filter_stamp: u32,
}

impl Flow {
    #[inline(always)]
    pub fn new(owner: Tag, public: Address, ports: Ports) -> Self {
        Self { owner, public, ports, filter_stamp: 0 }
    }
}

/// A flow's connection state, in six bits.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Progress(pub u8);

impl Progress {
    const OUTBOUND: u8 = 1;
    const ANSWERED: u8 = 1 << 1;
    const CONFIRMED: u8 = 1 << 2;
    const FIN_IN: u8 = 1 << 3;
    const FIN_OUT: u8 = 1 << 4;
    const RESET: u8 = 1 << 5;
    const GRAIN: u32 = 8;

    #[inline(always)]
    pub fn opened(direction: Direction) -> Self {
        Self(if direction == Direction::Out { Self::OUTBOUND } else { 0 })
    }

    /// The state of a flow that is taken over from another node.
    pub fn resumed(opener: Direction, is_answered: bool, is_confirmed: bool) -> Self {
        let bit = |is_set, bit| if is_set { bit } else { 0 };
        Self(Self::opened(opener).0 | bit(is_answered, Self::ANSWERED) | bit(is_confirmed, Self::CONFIRMED))
    }

    /// A flow is confirmed when its opener speaks again after an answer.
    #[inline(always)]
    pub fn after(self, direction: Direction, flags: TcpFlags) -> Self {
        if flags.has(TcpFlags::RST) {
            return Self(self.0 | Self::RESET);
        }
        // Traffic after a reset shows that the reset was forged (RFC 7857, section 2.2).
        let mut bits = self.0 & !Self::RESET;
        if direction != self.opener() {
            bits |= Self::ANSWERED;
        } else if self.has(Self::ANSWERED) && !flags.has(TcpFlags::SYN) {
            bits |= Self::CONFIRMED;
        }
        if flags.has(TcpFlags::FIN) {
            bits |= if direction == Direction::In { Self::FIN_IN } else { Self::FIN_OUT };
        }
        Self(bits)
    }

    #[inline(always)]
    pub fn opener(self) -> Direction {
        if self.has(Self::OUTBOUND) { Direction::Out } else { Direction::In }
    }

    pub fn is_answered(self) -> bool {
        self.has(Self::ANSWERED)
    }

    #[inline(always)]
    pub fn is_closed(self) -> bool {
        self.has(Self::RESET) || self.has(Self::FIN_IN | Self::FIN_OUT)
    }

    /// Whether the flow is confirmed and still open. A closed connection loses its
    /// protection from eviction at once, or short ones would crowd idle ones out.
    #[inline(always)]
    pub fn is_established(self) -> bool {
        self.has(Self::CONFIRMED) && !self.is_closed()
    }

    /// Whether neither side has got past the opening exchange.
    #[inline(always)]
    pub fn is_opening(self) -> bool {
        !self.has(Self::CONFIRMED) && !self.is_closed()
    }

    /// When a flow that sees no more packets is forgotten. None is below the least that
    /// RFC 4787, 5382 and 5508 ask.
    #[inline(always)]
    pub fn expiry(self, key: &FlowKey, now: Seconds) -> Seconds {
        let idle = match key.style {
            Style::PORTS if key.protocol != protocol::TCP => 5 * 60,
            Style::PORTS if self.is_established() => 5 * 24 * 60 * 60,
            Style::PORTS => 4 * 60,
            Style::PORTLESS => 10 * 60,
            _ => 60,
        };
        // Rounded up, so that a busy flow is written to only once in this many seconds.
        Seconds((now.0 + idle + 1).next_multiple_of(Self::GRAIN))
    }

    #[inline(always)]
    fn has(self, bits: u8) -> bool {
        self.0 & bits == bits
    }
}
