//! The maps outlive the agent. A change that fails one of these tests needs a new `LAYOUT`, and a migration.

use std::{mem::offset_of, net::IpAddr};

use lab::traffic::packet::{Packet, SYN};
use mooring_ebpf::*;

use crate::{
    cast::{Cast, Holding},
    rig::{OWN, each_family, now},
};

macro_rules! assert_layout {
    ($type:ty, $size:expr, $($field:ident: $offset:expr),*) => {
        assert_eq!(size_of::<$type>(), $size, stringify!($type));
        $(assert_eq!(offset_of!($type, $field), $offset, stringify!($type.$field));)*
    };
}

#[test]
fn every_field_is_where_the_layout_v2_has_it() {
    assert_eq!(LAYOUT, "v2");
    assert_layout!(Binding, 56, tag: 0, workload: 8, filter: 16, backend: 24, interface: 40, pod: 44,
        whole_ip: 48, allow_echo: 49, limits_sources: 50, suspended: 51, slot: 52, migrating: 54, extras: 55);
    assert_layout!(Amounts, 24, bytes: 0, packets: 8, flows: 16);
    assert_layout!(Traced, 272, nanoseconds: 0, len: 8, verdict: 12, bytes: 16);
    assert_layout!(NewLimiter, 72, rates: 0);
    assert_eq!(bytemuck::cast::<_, [u64; 2]>(DropKey::new(Tag(1), Reason::RateLimited)), [1, 12]);
    assert_layout!(PortRule, 16, sources: 0, shift: 8);
    assert_layout!(EgressKey, 20, backend: 0, list: 16, place: 18);
    assert_layout!(EgressRule, 32, peers: 0, public: 8, first_port: 24, last_port: 26, protocol: 28);
    assert_layout!(Ports, 4, peer: 0, local: 2);
    assert_layout!(Backend, 40, workload: 0, address: 8, interface: 24, pod: 28, bridged: 32, sole: 33,
        slot: 34, lacks_primary: 36, egress_rules: 37, egress_list: 38);
    assert_layout!(Counters, 144, in_fast_path: 0, in_stack: 16, out_fast_path: 32, drops: 48);
    assert_layout!(FlowKey, 32, workload: 0, peer: 8, local_port: 24, peer_port: 26, protocol: 28, style: 29, alias: 30);
    assert_layout!(Flow, 32, owner: 0, public: 8, ports: 24, filter_stamp: 28);
    assert_layout!(Share, 64, workload: 0, held: 8, established: 16, lost: 24, fragments: 32, is_served: 40, has_aliases: 44);
    assert_layout!(Globals, 327_728, secret: 0, buckets: 32, fair_share: 36, generation: 40, hints: 44);
    assert_layout!(Hints, 327_684, ours: 0, hairpin: 65_536, routed_apart: 196_608, routes_shared_until: 327_680);
    assert_eq!((size_of::<Bucket>(), size_of::<Record>(), Reason::OverShare as u8), (64, 64, 9));
    let rule = Rule::new(Tag(1), Subject::Port { protocol: 6, port: Port::new(0x0102) });
    assert_eq!(bytemuck::cast::<_, [u32; 7]>(rule), [1, 0, 6, 0x0201, 0, 0, 0]);
}

#[test]
fn the_burst_counter_has_its_third_layout() {
    assert_eq!(BURSTS_LAYOUT, "bursts-v3");
    assert_layout!(Segments, 72, holder: 0, has_fast_path: 4, inbound: 8, outbound: 40);
    assert_layout!(ByScope, 32, external: 0, internal: 16);
}

#[test]
fn routed_addresses_have_their_first_layout() {
    assert_eq!((ROUTED_LAYOUT, Reason::DestinationDenied as u8), ("routed-v2", 10));
    assert_layout!(Guest, 356, ipv4: 0, ipv6: 16, prefixes: 32, advertisement_len: 96, advertisement: 100);
}

#[test]
fn a_flow_and_a_hint_are_where_the_layout_v2_puts_them() {
    each_family(|rig| {
        rig.give([Holding::whole(1)]);
        let Cast { public: [public, ..], backend, peers: [peer, _], .. } = rig.cast;
        rig.outbound(&Packet::tcp((backend, 4000), (peer, 80), SYN));
        let is_taken = |&way: &u32| rig.arrays.header(way).unwrap().get() != 0;
        let way = (0..).find(is_taken).unwrap();
        let header = Header(rig.arrays.header(way).unwrap().get());
        assert!(header.slot() == OWN.slot && header.expires_in(now()) > Some(200));
        let found = (way, header.0 >> 26, Address::from(public).hint());
        assert_eq!(
            found,
            if matches!(public, IpAddr::V4(_)) { (88, 16_676_481, 8264) } else { (392, 13_539_201, 57_406) }
        );
    });
}
