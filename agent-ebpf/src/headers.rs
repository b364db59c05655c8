//! Headers as they lie on the wire, and the numbers in them.

use bytemuck::{Pod, Zeroable};

use crate::Address;

/// Where the IP header starts.
pub const ETHERNET_LEN: u32 = 14;
pub const ETHERTYPE_IPV4: u16 = 0x0800;
pub const ETHERTYPE_IPV6: u16 = 0x86dd;
pub const ETHERTYPE_ARP: u16 = 0x0806;
pub const ETHERTYPE_RARP: u16 = 0x8035;
pub const TCP_MIN_LEN: u8 = 20;
pub const UDP_LEN: u32 = 8;
pub const ICMP_LEN: u32 = 8;

/// Where a field lies in its transport header.
pub mod offset {
    pub const SOURCE_PORT: u32 = 0;
    pub const DESTINATION_PORT: u32 = 2;
    pub const ECHO_ID: u32 = 4;
    pub const ICMP_CHECKSUM: u32 = 2;
    pub const UDP_CHECKSUM: u32 = 6;
    pub const SCTP_CHECKSUM: u32 = 8;
    pub const TCP_SEQUENCE: u32 = 4;
    pub const TCP_HEADER_WORDS: u32 = 12;
    pub const TCP_CHECKSUM: u32 = 16;
}

pub mod icmp {
    pub const ECHO_REPLY: u8 = 0;
    pub const UNREACHABLE: u8 = 3;
    pub const REDIRECT: u8 = 5;
    pub const ECHO_REQUEST: u8 = 8;
    pub const TIME_EXCEEDED: u8 = 11;
    pub const PARAMETER_PROBLEM: u8 = 12;
}

pub mod icmpv6 {
    pub const LAST_ERROR: u8 = 127;
    pub const ECHO_REQUEST: u8 = 128;
    pub const ECHO_REPLY: u8 = 129;
    pub const ROUTER_SOLICITATION: u8 = 133;
    pub const ROUTER_ADVERTISEMENT: u8 = 134;
    pub const NEIGHBOUR_SOLICITATION: u8 = 135;
    pub const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
    pub const REDIRECT: u8 = 137;
}

/// For IPv4 over Ethernet.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Arp {
    pub formats: [u16; 3],
    pub operation: u16,
    pub sender_mac: [u16; 3],
    pub sender: [u16; 2],
    pub target_mac: [u16; 3],
    pub target: [u16; 2],
}

impl Arp {
    pub const REQUEST: u16 = 1_u16.to_be();
    pub const REPLY: u16 = 2_u16.to_be();
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ipv4 {
    pub version_and_len: u8,
    pub traffic_class: u8,
    pub total_len: u16,
    pub id: u16,
    pub fragment: u16,
    pub ttl: u8,
    pub protocol: u8,
    pub checksum: u16,
    pub source: u32,
    pub destination: u32,
}

impl Ipv4 {
    /// Values of `version_and_len`: version 4, with a header of 5 words and of 15.
    pub const NO_OPTIONS: u8 = 0x45;
    pub const MOST_OPTIONS: u8 = 0x4f;
    pub const FRAGMENT_OFFSET: u16 = 0x1fff;
    pub const MORE_FRAGMENTS: u16 = 0x2000;

    #[inline(always)]
    pub fn header_len(&self) -> u32 {
        u32::from(self.version_and_len & 0xf) * 4
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ipv6 {
    pub version_and_class: u16,
    pub flow_label: u16,
    pub payload_len: u16,
    pub next_header: u8,
    pub hop_limit: u8,
    pub source: Address,
    pub destination: Address,
}

/// The first eight bytes of any IPv6 extension header.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Extension {
    pub next_header: u8,
    pub len: u8,
    /// A fragment's offset and flags, or a routing header's type and segments left.
    pub detail: u16,
    pub datagram_id: u32,
}
