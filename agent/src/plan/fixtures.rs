//! A small node, and NATMaps for it.

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use mooring_api::{
    Family,
    egress::EgressRule,
    filter::{Filter, Method, PortRange, PortRule, Protocol},
    limits,
    nat::*,
    restrictions::{Limits, Rate},
};
use proptest::{collection::vec, prelude::*};

use super::{Binding, Bindings, Cache, Dad, Inputs, Plan, Uplink, VethBindings};
pub(crate) use crate::{desired::fixtures::*, property_tests::seeded};
use crate::{
    desired::{Desired, NatMaps, NodeConfig},
    host::{ForeignRoute, Hop, Host, Index, Link, MAIN_TABLE},
};

pub(crate) const ETH0: Index = 2;
pub(crate) const OVN0: Index = 3;

pub(crate) struct Node {
    pub(crate) host: Host,
    pub(crate) held: Arc<Bindings>,
    pub(crate) veths: VethBindings,
    pub(crate) dad: Option<Dad>,
    pub(crate) uplinks: Vec<Uplink>,
    pub(crate) served_ranges: Vec<IpNet>,
    pub(crate) max_addresses: usize,
    pub(crate) has_unreadable: bool,
}

impl Node {
    pub(crate) fn new() -> Self {
        let host = Host { forwarding: Family::ALL.into(), ..Host::default() };
        let mut node = Self {
            host,
            held: Arc::default(),
            veths: VethBindings::default(),
            dad: None,
            uplinks: Vec::new(),
            served_ranges: Vec::new(),
            max_addresses: 100,
            has_unreadable: false,
        };
        node.link(ETH0, "eth0", "198.51.100.11/24");
        node.link(OVN0, "ovn0", "100.64.0.11/16");
        node.route("0.0.0.0/0", ETH0, Some("198.51.100.1"));
        node.route("10.244.0.0/16", OVN0, Some("100.64.0.1"));
        node
    }

    pub(crate) fn link(&mut self, index: Index, name: &str, address: &str) {
        let addresses = vec![address.parse().unwrap()];
        self.host.links.insert(
            index,
            Link {
                name: name.into(),
                mac: Some([2; 6]),
                is_up: true,
                is_running: true,
                mtu: 1500,
                addresses,
                ..Link::default()
            },
        );
    }

    pub(crate) fn route(&mut self, destination: &str, interface: Index, gateway: Option<&str>) {
        let route =
            ForeignRoute { metric: 0, table: MAIN_TABLE, hop: Hop { interface, gateway: gateway.map(ip) } };
        self.host.routes.insert(destination.parse().unwrap(), vec![route]);
    }

    pub(crate) fn desired(&self, maps: &[&NATMap]) -> Desired {
        let config = NATConfigSpec {
            internal_ranges: vec!["10.244.0.0/16".parse().unwrap()],
            served_ranges: self.served_ranges.clone(),
            ..NATConfigSpec::default()
        };
        let node = NodeConfig { has_unreadable: self.has_unreadable, config, ..NodeConfig::default() };
        Desired { maps: by_name(maps), node }
    }

    pub(crate) fn plan(&self, maps: &[&NATMap]) -> Plan {
        let inputs = Inputs {
            traced: None,
            desired: &self.desired(maps),
            host: &self.host,
            held: &self.held,
            veths: &self.veths,
            dad: self.dad.as_ref(),
            datapath: Datapath::Ebpf,
            uplinks: &self.uplinks,
            max_addresses: self.max_addresses,
            over_share: &Default::default(),
        };
        super::plan(inputs, &mut Cache::default())
    }

    /// Lets the kernel hold what these maps ask.
    pub(crate) fn program(&mut self, maps: &[&NATMap]) {
        let plan = self.plan(maps);
        (self.held, self.host.ours) = (plan.bindings, plan.routing);
    }
}

pub(crate) fn by_name(maps: &[&NATMap]) -> NatMaps {
    maps.iter().map(|&map| (map.metadata.name.clone().unwrap(), Arc::new(map.clone()))).collect()
}

/// Ports crowd at both ends of their range, so that they touch and overlap.
pub(crate) fn any_port() -> impl Strategy<Value = u16> {
    prop_oneof![1..40_u16, 65_500..=u16::MAX]
}

pub(crate) fn any_protocol() -> impl Strategy<Value = Protocol> {
    proptest::sample::select(&[Protocol::Tcp, Protocol::Udp, Protocol::Sctp])
}

/// Addresses differ only in their first bits, so that ranges nest.
pub(crate) fn any_address() -> impl Strategy<Value = IpAddr> {
    (any::<bool>(), 1..=u8::MAX).prop_map(|(is_v4, first)| match is_v4 {
        true => IpAddr::from([first, 0, 0, 1]),
        false => IpAddr::from([u16::from(first) << 8, 0, 0, 0, 0, 0, 0, 1]),
    })
}

fn any_ports() -> impl Strategy<Value = PortRange> {
    let ports = (any_protocol(), any_port(), proptest::option::of(any_port()));
    ports.prop_map(|(protocol, port, end_port)| PortRange { protocol, port, end_port })
}

fn any_ranges() -> impl Strategy<Value = Vec<IpNet>> {
    let range = (any_address(), prop_oneof![0..6_u8, Just(32)]);
    vec(range.prop_map(|(address, len)| IpNet::new(address, len).unwrap()), 0..4)
}

pub(crate) fn any_filter() -> impl Strategy<Value = Filter> {
    let rule = (any_protocol(), any_port(), 0..4_u16, proptest::option::of(any_port()), any_ranges());
    let rule = rule.prop_map(|(protocol, port, more, target_port, source_ranges)| PortRule {
        public: PortRange { protocol, port, end_port: Some(port.saturating_add(more)) },
        target_port,
        source_ranges,
    });
    (any::<(bool, bool)>(), vec(any_ports(), 0..8), any_ranges(), vec(rule, 0..6)).prop_map(
        |((is_whole, allow_icmp), ports, source_ranges, rules)| Filter {
            method: if is_whole { Method::WholeIP } else { Method::PortList },
            ports,
            allow_icmp,
            source_ranges,
            rules,
        },
    )
}

pub(crate) fn any_binding() -> impl Strategy<Value = Binding> {
    let ends = proptest::sample::select(&[("203.0.113.1", "10.244.0.5"), ("2001:db8::1", "fd00::5")]);
    let whole_protocol = any_protocol().prop_map(|protocol| PortRange::new(protocol, 0, u16::MAX));
    let rule = (proptest::option::of(prop_oneof![any_ports(), whole_protocol]), any_ranges());
    let rules = vec(rule.prop_map(|(ports, to)| EgressRule::new(ports, to)), 0..4);
    let rates = proptest::array::uniform3(prop_oneof![0..20_u64, Just(limits::RATE)].prop_map(Rate::new));
    (ends, any_filter(), any::<(bool, bool)>(), rules, 0..32_u8, vec(any_ports(), 0..4), rates).prop_map(
        |(
            (public, backend),
            filter,
            (egress, suspended),
            egress_for,
            rank,
            blocked_outbound_ports,
            rates,
        )| {
            let [bits_per_second, packets_per_second, new_flows_per_second] = rates;
            let limits = Limits { bits_per_second, packets_per_second, new_flows_per_second };
            let entry = Entry {
                filter,
                egress,
                suspended,
                egress_for,
                egress_rank: Some(rank),
                blocked_outbound_ports,
                limits,
                ..entry(public)
            };
            Binding::new(&map("a", backend, [entry.clone()]).spec, &entry, ip(backend))
        },
    )
}
