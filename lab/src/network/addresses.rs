//! The lab's address plan. Every address here exists only inside a lab's namespaces.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use itertools::Itertools;
use mooring_api::Family;

/// One value for each address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dual<T> {
    pub v4: T,
    pub v6: T,
}

impl<T: Copy> Dual<T> {
    pub fn of(self, family: Family) -> T {
        match family {
            Family::IPv4 => self.v4,
            Family::IPv6 => self.v6,
        }
    }

    pub fn both(self) -> [T; 2] {
        [self.v4, self.v6]
    }
}

/// Writes both values with a comma between, as Kubernetes flags take them.
impl<T: fmt::Display> fmt::Display for Dual<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{}", self.v4, self.v6)
    }
}

/// The address families that a network has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Families {
    Both,
    Ipv4Only,
}

impl Families {
    pub fn iter(self) -> impl Iterator<Item = Family> {
        Family::ALL.into_iter().filter(move |&family| self == Self::Both || family == Family::IPv4)
    }

    pub fn pick<T: Copy>(self, values: Dual<T>) -> Vec<T> {
        self.iter().map(|family| values.of(family)).collect()
    }

    /// With commas between, as Kubernetes flags take them.
    pub(crate) fn list<T: Copy + fmt::Display>(self, values: Dual<T>) -> String {
        self.pick(values).iter().join(",")
    }
}

impl Dual<IpNet> {
    /// The address `n` places into each range.
    pub fn host(self, n: u32) -> Dual<IpAddr> {
        let nth = |range: IpNet| match range {
            IpNet::V4(range) => Ipv4Addr::from_bits(range.network().to_bits() + n).into(),
            IpNet::V6(range) => Ipv6Addr::from_bits(range.network().to_bits() + u128::from(n)).into(),
        };
        Dual { v4: nth(self.v4), v6: nth(self.v6) }
    }
}

const fn ranges([a, b, c]: [u8; 3], v4_bits: u8, [w, x, y, z]: [u16; 4], v6_bits: u8) -> Dual<IpNet> {
    Dual {
        v4: IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, 0), v4_bits)),
        v6: IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::new(w, x, y, z, 0, 0, 0, 0), v6_bits)),
    }
}

/// The link between `client` and `router`.
pub const OUTSIDE: Dual<IpNet> = ranges([192, 0, 2], 24, [0x2001, 0xdb8, 0xc, 0], 64);
/// Routed to `client`, which answers on every address of it.
pub const CROWD: Dual<IpNet> = ranges([198, 18, 0], 16, [0x2001, 0xdb8, 0xf, 0], 64);
/// The switch that joins `router`, `admin` and the nodes.
pub const LAN: Dual<IpNet> = ranges([198, 51, 100], 24, [0x2001, 0xdb8, 0xa, 0], 64);
/// The range of the default class, on-link for `router`.
pub const PUBLIC: Dual<IpNet> = ranges([203, 0, 113], 24, [0x2001, 0xdb8, 1, 0], 64);
/// The public range on the second uplink. Its first address is the gateway.
pub const SECOND_PUBLIC: Dual<IpNet> = ranges([198, 19, 0], 24, [0x2001, 0xdb8, 2, 0], 64);
/// The range of the class `routed`, which `router` learns by BGP.
pub(crate) const ROUTED: Dual<IpNet> = ranges([198, 19, 1], 24, [0x2001, 0xdb8, 3, 0], 64);
/// Single addresses that guests hold themselves, on-link for `router`.
pub const GUEST_HELD: Dual<IpNet> = ranges([198, 19, 2], 24, [0x2001, 0xdb8, 5, 0], 64);
/// The /48 from which guests get a /64 each. `router` needs a route to each, by BGP or by hand.
pub const GUEST_PREFIXES: IpNet =
    IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::new(0x2001, 0xdb8, 6, 0, 0, 0, 0, 0), 48));
/// Public addresses for whoever needs more than a few.
pub const BULK: Dual<IpNet> = ranges([198, 19, 128], 17, [0x2001, 0xdb8, 4, 0], 64);
pub const PODS: Dual<IpNet> = ranges([10, 244, 0], 16, [0xfd00, 0x10, 0x244, 0], 48);
pub const SERVICES: Dual<IpNet> = ranges([10, 96, 0], 16, [0xfd00, 0x10, 0x96, 0], 112);
/// The link between the nodes' `ovn0` and the pod network's router.
pub const JOIN: Dual<IpNet> = ranges([100, 64, 0], 16, [0xfd00, 0x100, 0x64, 0], 112);
/// The link that carries the `ovn` pod network's tunnels.
pub(crate) const TUNNELS: Dual<IpNet> = ranges([172, 30, 0], 24, [0xfd00, 0x172, 0x30, 0], 64);
/// A private network that a test may give a node, as for storage.
pub const PRIVATE: Dual<IpNet> = ranges([172, 31, 0], 24, [0xfd00, 0x172, 0x31, 0], 64);
/// The addresses and pods of Nodes that have no host. No packet is sent to these.
pub const FAR_LAN: Dual<IpNet> = ranges([172, 16, 0], 16, [0xfd00, 0x172, 0x16, 0], 64);
pub const FAR_PODS: Dual<IpNet> = ranges([10, 16, 0], 12, [0xfd00, 0x10, 0x16, 0], 64);

pub const CLIENT: Dual<IpAddr> = Dual {
    v4: IpAddr::V4(Ipv4Addr::new(192, 0, 2, 10)),
    v6: IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0xc, 0, 0, 0, 0, 0x10)),
};

pub fn admin() -> Dual<IpAddr> {
    LAN.host(5)
}

/// Where the controller's second replica runs.
pub(crate) fn spare() -> Dual<IpAddr> {
    LAN.host(6)
}

/// The pod range of the node with this number.
pub fn pods_of(node: u8) -> Dual<IpNet> {
    ranges([10, 244, node], 24, [0xfd00, 0x10, 0x244, node.into()], 64)
}

/// The podCIDRs of a Node whose pod network ignores them.
pub(crate) fn unused_pods_of(node: u8) -> Dual<IpNet> {
    ranges([10, 200, node], 24, [0xfd00, 0x10, 0x200, node.into()], 64)
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// An address with its subnet's prefix length, as an interface holds it.
pub fn in_subnet(address: IpAddr, subnet: IpNet) -> IpNet {
    IpNet::new_assert(address, subnet.prefix_len())
}
