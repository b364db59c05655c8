//! Values in the byte order of the wire.

use core::{
    hash::{Hash, Hasher},
    net::{IpAddr, Ipv6Addr},
};

use bytemuck::{Pod, Zeroable};

/// IP protocol numbers.
pub mod protocol {
    pub const ICMP: u8 = 1;
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
    pub const ICMPV6: u8 = 58;
    pub const SCTP: u8 = 132;
    pub const UDP_LITE: u8 = 136;
}

/// An IPv6 address, or an IPv4 one mapped into `::ffff:0:0/96`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Address(pub [u32; 4]);

impl Address {
    pub const NONE: Self = Self([0; 4]);
    /// How many bits come before a mapped IPv4 address.
    pub const V4_OFFSET: u8 = 96;
    const V4_MARKER: u32 = 0xffff_u32.to_be();

    #[inline(always)]
    pub fn v4(wire: u32) -> Self {
        Self([0, 0, Self::V4_MARKER, wire])
    }

    #[inline(always)]
    pub fn is_v4(&self) -> bool {
        self.0[0] | self.0[1] == 0 && self.0[2] == Self::V4_MARKER
    }
}

/// Written out, because the derived comparison becomes a byte loop in BPF.
impl PartialEq for Address {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        let (a, b) = (&self.0, &other.0);
        (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]) == 0
    }
}

impl Hash for Address {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        let mapped = match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped(),
            IpAddr::V6(v6) => v6,
        };
        bytemuck::cast(mapped.octets())
    }
}

impl From<Address> for IpAddr {
    fn from(address: Address) -> Self {
        Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(address)).to_canonical()
    }
}

/// A transport port or an echo identifier.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Port(pub u16);

impl Port {
    pub const NONE: Self = Self(0);

    #[inline(always)]
    pub fn new(number: u16) -> Self {
        Self(number.to_be())
    }

    #[inline(always)]
    pub fn number(self) -> u16 {
        u16::from_be(self.0)
    }
}

/// The flags byte of a TCP header; empty for other protocols.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TcpFlags(pub u8);

impl TcpFlags {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;

    #[inline(always)]
    pub fn has(self, flag: u8) -> bool {
        self.0 & flag != 0
    }

    /// Whether this is the first segment of a connection.
    #[inline(always)]
    pub fn opens(self) -> bool {
        self.0 & (Self::SYN | Self::ACK | Self::RST) == Self::SYN
    }
}
