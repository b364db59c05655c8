//! The desired state that the agent writes for the programs: addresses, backends and filters.

use bytemuck::{Pod, Zeroable};

use crate::{Address, Port, Slot};

/// A digest that names something, and is the same on every node and after every restart.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Tag(pub u64);

impl Tag {
    /// Owns the flows that reach a backend by some way other than a public address.
    pub const FOREIGN: Self = Self(0);
    /// Names no set of [`Rule`]s.
    pub const NONE: Self = Self(0);
    /// Names the [`Rule`]s that hold the peers which no routed address may call.
    pub const CLOSED: Self = Self(1);
    pub const BITS: u32 = u64::BITS;

    /// Names the counters of a routed address's traffic with the cluster.
    #[inline(always)]
    pub fn internal(self) -> Self {
        Self(!self.0)
    }

    /// The packet mark that asks nftables for this binding's address as source. Never zero.
    #[inline(always)]
    pub fn mark(self) -> u32 {
        self.0 as u32 | 1
    }
}

/// A `bool` for which any byte is valid.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Flag(u8);

impl Flag {
    #[inline(always)]
    pub fn is_set(self) -> bool {
        self.0 != 0
    }
}

impl From<bool> for Flag {
    fn from(set: bool) -> Self {
        Self(set.into())
    }
}

/// One public address as attached to one workload: its DNAT target and its filter.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Binding {
    /// Names this address with this holder. Flows carry it, so removing or
    /// replacing the binding ends them all in one write.
    pub tag: Tag,
    pub workload: Tag,
    /// Names the set of [`Rule`]s. A changed filter is a new set, switched to in one write.
    pub filter: Tag,
    /// Of a routed address, the address itself.
    pub backend: Address,
    /// The index of the interface that the backend is routed through.
    pub interface: u32,
    /// The veth binding: the index of the pod's veth, without which packets are dropped. Zero if unknown.
    pub pod: u32,
    pub whole_ip: Flag,
    pub allow_echo: Flag,
    pub limits_sources: Flag,
    pub suspended: Flag,
    pub slot: Slot,
    /// Whether another node may hold flows of it that this one has yet to fetch.
    pub migrating: Flag,
    pub extras: Extras,
}

/// What a binding has in other maps.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Extras(u8);

impl Extras {
    /// Some [`PortRule`], under its filter's tag.
    pub const PORT_RULES: Self = Self(1);
    /// [`Rule`]s under its own tag, for the peers' ports to which it may open no flow.
    pub const BLOCKED_PORTS: Self = Self(2);
    /// A [`crate::Limiter`].
    pub const LIMITS: Self = Self(4);
    /// Its packets, as [`crate::Traced`].
    pub const TRACED: Self = Self(8);

    pub fn only_if(self, is_present: bool) -> Self {
        Self(self.0 * u8::from(is_present))
    }

    #[inline(always)]
    pub fn has(self, extra: Self) -> bool {
        self.0 & extra.0 != 0
    }
}

impl core::ops::BitOr for Extras {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Binding {
    /// Stands for the whole filter. Never zero, which is the stamp of a flow that has yet to be filtered.
    #[inline(always)]
    pub fn filter_stamp(&self) -> u32 {
        (self.filter.0 as u32) << 3 | 4 | u32::from(self.whole_ip.0) << 1 | u32::from(self.allow_echo.0)
    }
}

/// One pod IP that holds public addresses.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Backend {
    pub workload: Tag,
    /// The primary, where new outbound flows leave from. If there is none, the address that drops count against.
    pub address: Address,
    pub interface: u32,
    pub pod: u32,
    /// Whether `interface` is a bridge, so that packets arrive on its ports instead.
    pub bridged: Flag,
    /// Whether this backend has no other address and no remapped port, so that any reply must be the primary's.
    pub sole: Flag,
    pub slot: Slot,
    pub lacks_primary: Flag,
    /// How many places its [`EgressRule`]s span.
    pub egress_rules: u8,
    /// Names their list, so that a new list takes effect at once, with this entry.
    pub egress_list: u16,
}

impl Backend {
    /// Whether its packets arrive on this interface. On a bridge, any port will do until its veth is known.
    #[inline(always)]
    pub fn is_entered_by(&self, interface: u32) -> bool {
        match self.bridged.is_set() {
            true => self.pod == 0 || interface == self.pod,
            false => interface == self.interface,
        }
    }
}

/// What a filter does with some ports, in place of what it does with the others.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct PortRule {
    /// Names the [`Rule`]s that hold its clients. With [`Tag::NONE`], they are the filter's.
    pub sources: Tag,
    /// Added to the public port, wrapping, to give the backend's.
    pub shift: u16,
    pub padding: [u8; 6],
}

/// A backend's [`EgressRule`]s are tried in the order of their places.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct EgressKey {
    pub backend: Address,
    pub list: u16,
    pub place: u16,
}

impl EgressKey {
    pub const BITS: u32 = 8 * size_of::<Self>() as u32;
}

/// The new outbound flows that leave from one address.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct EgressRule {
    /// Names the [`Rule`]s that hold the peers. With [`Tag::NONE`], any peer matches.
    pub peers: Tag,
    pub public: Address,
    pub first_port: u16,
    pub last_port: u16,
    /// With zero, any protocol and port match.
    pub protocol: u8,
    pub padding: [u8; 3],
}

impl EgressRule {
    /// How many places a backend has.
    pub const PLACES: u8 = 32;
}

/// A key of the rules trie: a prefix of a filter's ports or of its clients' addresses.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Rule {
    filter: [u32; 2],
    /// An IP protocol, or `SOURCE`.
    kind: u32,
    value: Address,
}

/// What a [`Rule`] matches.
pub enum Subject {
    Source(Address),
    Port { protocol: u8, port: Port },
}

impl Rule {
    /// How many bits come before the port or address.
    pub const HEAD_BITS: u32 = 96;
    pub const BITS: u32 = Self::HEAD_BITS + 128;
    const SOURCE: u32 = u32::MAX;

    #[inline(always)]
    pub fn new(filter: Tag, subject: Subject) -> Self {
        let (kind, value) = match subject {
            Subject::Source(address) => (Self::SOURCE, address),
            Subject::Port { protocol, port } => {
                (protocol.into(), Address([bytemuck::cast([port, Port::NONE]), 0, 0, 0]))
            }
        };
        Self { filter: bytemuck::cast(filter), kind, value }
    }

    pub fn filter(&self) -> Tag {
        bytemuck::cast(self.filter)
    }

    pub fn subject(&self) -> Subject {
        match u8::try_from(self.kind) {
            Ok(protocol) => Subject::Port { protocol, port: bytemuck::cast::<_, [Port; 8]>(self.value)[0] },
            Err(_) => Subject::Source(self.value),
        }
    }
}
