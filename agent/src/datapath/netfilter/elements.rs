//! Bindings as set elements.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::iproduct;
use mooring_api::{
    Family,
    filter::{Filter, Method, PortRange, PortRule, Protocol},
    nat::Datapath,
    restrictions::Limits,
};
use mooring_ebpf::ct_mark;

use super::rate::Rate;
use crate::{
    datapath::backend::Backend,
    host::everything,
    plan::{Binding, Plan, Ranges},
};

/// The sets and maps that the agent fills. The files in `rules` give their types.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::IntoStaticStr, strum::VariantArray,
)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Set {
    #[strum(serialize = "internal")]
    ClusterCidrs,
    #[strum(serialize = "inside")]
    HairpinCidrs,
    #[strum(serialize = "routed")]
    RoutedCidrs,
    Uplinks,
    Gateways,
    Public,
    Attracted,
    Balanced,
    Migrating,
    Suspended,
    Backends,
    Primaries,
    Pairs,
    Holders,
    Guarded,
    Entrances,
    Bridged,
    BridgePorts,
    OverShare,
    Whole,
    Echo,
    Ports,
    TcpRanges,
    UdpRanges,
    SctpRanges,
    Limited,
    Sources,
    Ruled,
    Narrowed,
    PortSources,
    Targets,
    EgressRuled,
    EgressRules,
    WithSecondary,
    Zones,
    Marks,
    Marked,
    StandIns,
    SuspendedPods,
    Traced,
    Blocking,
    Blocked,
    Capped,
    BytesIn,
    BytesOut,
    PacketsIn,
    PacketsOut,
    FlowsIn,
    FlowsOut,
}

pub(super) const RANGE_SETS: [(Protocol, Set); 3] =
    [(Protocol::Tcp, Set::TcpRanges), (Protocol::Udp, Set::UdpRanges), (Protocol::Sctp, Set::SctpRanges)];

/// One field of an element.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::From)]
pub(super) enum Field {
    #[from(IpAddr, IpNet)]
    Net(IpNet),
    Number(u32),
    Range(u32, u32),
}

impl Field {
    fn ports(range: PortRange) -> Self {
        range
            .end_port
            .map_or(Self::Number(range.port.into()), |last| Self::Range(range.port.into(), last.into()))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Element {
    pub(super) family: Family,
    pub(super) set: Set,
    pub(super) key: Vec<Field>,
    /// Only a map's elements have one.
    pub(super) value: Option<Field>,
    /// With one, a lookup finds the element only for the packets that are over it.
    pub(super) rate: Option<Rate>,
}

impl Element {
    /// An element that is just an address or a range.
    pub(super) fn single(set: Set, net: impl Into<IpNet>) -> Self {
        let net = net.into();
        Self { family: Family::of(net.addr()), set, key: vec![Field::Net(net)], value: None, rate: None }
    }

    /// Stops an address's traffic, open flows included.
    pub(in crate::datapath) fn suspension(address: IpAddr) -> Self {
        Self::single(Set::Suspended, address)
    }

    pub(in crate::datapath) fn attraction(address: IpAddr) -> Self {
        Self::single(Set::Attracted, address)
    }

    /// Says whose traffic a load-balanced address's counters count.
    pub(in crate::datapath) fn balanced(address: IpAddr, mark: u32) -> Self {
        Self { key: vec![address.into(), Field::Number(mark)], ..Self::single(Set::Balanced, address) }
    }

    /// The public address and the mark of its holder, if this element pairs them.
    pub(in crate::datapath) fn holder(&self) -> Option<(IpAddr, u32)> {
        match (self.set, &self.key[..], &self.value) {
            (Set::Holders, [_, Field::Number(mark)], Some(Field::Net(public)))
            | (Set::Balanced, [Field::Net(public), Field::Number(mark)], _) => Some((public.addr(), *mark)),
            _ => None,
        }
    }

    pub(in crate::datapath) fn balanced_holder(&self) -> Option<(IpAddr, u32)> {
        self.holder().filter(|_| self.set == Set::Balanced)
    }

    /// The public address whose DNAT or SNAT starts when this element is added.
    pub(in crate::datapath) fn starts_translation(&self) -> Option<IpAddr> {
        match (self.set, self.key.first(), &self.value) {
            (Set::Backends, Some(Field::Net(public)), _) | (Set::Primaries, _, Some(Field::Net(public))) => {
                Some(public.addr())
            }
            _ => None,
        }
    }
}

pub(super) fn of_ranges(ranges: &Ranges) -> impl Iterator<Item = Element> {
    let sets = [
        (Set::ClusterCidrs, &ranges.cluster),
        (Set::HairpinCidrs, &ranges.hairpin),
        (Set::RoutedCidrs, &ranges.routed),
    ];
    sets.into_iter().flat_map(|(set, ranges)| ranges.iter().map(move |&range| Element::single(set, range)))
}

/// What belongs to no backend.
pub(in crate::datapath) fn shared(plan: &Plan) -> Vec<Element> {
    let uplink = |(family, &index)| Element {
        family,
        set: Set::Uplinks,
        key: vec![Field::Number(index)],
        value: None,
        rate: None,
    };
    of_ranges(&plan.ranges)
        .chain(plan.attracted.keys().copied().map(Element::attraction))
        .chain(plan.attracted.iter().map(|(&address, holder)| Element::balanced(address, holder.mark())))
        .chain(plan.gateways.iter().map(|&address| Element::single(Set::Gateways, address)))
        .chain(plan.over_share.iter().map(|&address| Element::single(Set::OverShare, address)))
        .chain(plan.traced.map(|address| Element::single(Set::Traced, address)))
        .chain(plan.suspended_pods.iter().map(|&ip| Element::single(Set::SuspendedPods, ip)))
        .chain(plan.blocked_pods.iter().flat_map(|(&ip, ports)| of_blocked_ports(ip, ports)))
        .chain(iproduct!(Family::ALL, &plan.uplinks).map(uplink))
        .collect()
}

pub(in crate::datapath) fn of_backend(backend: &Backend, datapath: Datapath) -> Vec<Element> {
    if backend.bindings[0].is_routed() {
        return Vec::new();
    }
    let mut elements: Vec<_> =
        backend.bindings.iter().flat_map(|binding| of_binding(binding, datapath)).collect();
    let Binding { address, backend: ip, ref blocked_ports, .. } = backend.bindings[0];
    if datapath == Datapath::Nftables || !blocked_ports.is_empty() {
        elements.push(Element { value: Some(address.into()), ..Element::single(Set::StandIns, ip) });
    }
    if let Some(veth) = backend.access.pod.filter(|_| backend.access.is_guarded) {
        let [guarded, entrances] = if backend.access.is_bridged {
            [Set::Bridged, Set::BridgePorts]
        } else {
            [Set::Guarded, Set::Entrances]
        };
        let entrance =
            Element { key: vec![ip.into(), Field::Number(veth)], ..Element::single(entrances, ip) };
        elements.extend([Element::single(guarded, ip), entrance]);
    }
    elements
}

pub(in crate::datapath) fn of_binding(binding: &Binding, datapath: Datapath) -> Vec<Element> {
    let (public, backend) = (|| Field::from(binding.address), || Field::from(binding.backend));
    let mark = || Field::Number(binding.tag.mark());
    let Filter { method, ports, allow_icmp, source_ranges, rules } = &binding.filter;
    let is_whole = *method == Method::WholeIP;

    let mut elements = Vec::new();
    let family = Family::of(binding.address);
    let mut add = |set, key, value| elements.push(Element { family, set, key, value, rate: None });
    add(Set::Backends, vec![public()], Some(backend()));
    add(Set::Pairs, vec![backend(), public()], None);
    add(Set::Holders, vec![backend(), mark()], Some(public()));
    if binding.egress {
        add(Set::Primaries, vec![backend()], Some(public()));
    }
    let memberships = [
        (Set::Public, true),
        (Set::Suspended, binding.suspended),
        (Set::Migrating, binding.migrating),
        (Set::Whole, is_whole),
        (Set::Echo, *allow_icmp),
        (Set::Limited, !source_ranges.is_empty()),
        (Set::Ruled, !rules.is_empty()),
    ];
    for (set, _) in memberships.into_iter().filter(|&(_, is_member)| is_member) {
        add(set, vec![public()], None);
    }
    for &range in source_ranges {
        add(Set::Sources, vec![public(), Field::Net(range)], None);
    }
    for rule in rules {
        let (range, protocol) = (rule.range(), Field::Number(rule.protocol.number().into()));
        let key = vec![public(), protocol.clone(), Field::ports(range)];
        for &source in &rule.source_ranges {
            add(Set::PortSources, [&key[..], &[source.into()]].concat(), None);
        }
        if !rule.source_ranges.is_empty() {
            add(Set::Narrowed, key, None);
        }
        for port in (range.port..=range.last()).filter(|_| rule.shift() != 0) {
            let target = Field::Number(port.wrapping_add(rule.shift()).into());
            add(Set::Targets, vec![public(), protocol.clone(), Field::Number(port.into())], Some(target));
        }
    }
    for (&place, rule) in &binding.egress_for {
        add(Set::EgressRuled, vec![backend()], None);
        let [protocol, ports] = match rule.ports() {
            Some(range) => [Field::Number(range.protocol.number().into()), Field::ports(range)],
            None => [Field::Range(0, u8::MAX.into()), Field::Range(0, u16::MAX.into())],
        };
        let anyone = rule.to.is_empty().then(|| everything(family));
        for peers in rule.to.iter().copied().chain(anyone) {
            let place = Field::Number(ct_mark::egress_rule(place));
            add(
                Set::EgressRules,
                vec![backend(), place, protocol.clone(), ports.clone(), peers.into()],
                Some(mark()),
            );
        }
    }
    let remapped =
        rules.iter().filter(|rule| !is_whole && rule.source_ranges.is_empty()).map(PortRule::range);
    let open = ports.iter().copied().chain(remapped);
    for (protocol, set) in RANGE_SETS {
        for range in open.clone().filter(|range| range.protocol == protocol) {
            let (first, number) = (range.port.into(), protocol.number().into());
            match range.end_port {
                Some(last) => add(set, vec![public(), Field::Range(first, last.into())], None),
                None => add(Set::Ports, vec![public(), Field::Number(number), Field::Number(first)], None),
            }
        }
    }
    if datapath == Datapath::Nftables && is_whole && !binding.egress {
        // From the upper half, far from the zones that OVN hands out.
        let zone = 0x8000 | (binding.tag.mark() >> 17);
        add(Set::WithSecondary, vec![backend()], None);
        add(Set::Zones, vec![public()], Some(Field::Number(zone)));
        add(Set::Marks, vec![public()], Some(mark()));
        add(Set::Marked, vec![public(), mark()], None);
    }
    elements.extend(of_blocked_ports(binding.backend, &binding.blocked_ports));
    if datapath == Datapath::Nftables {
        elements.extend(of_limits(binding.address, binding.limits));
    }
    elements
}

fn of_blocked_ports(pod: IpAddr, ports: &[PortRange]) -> impl Iterator<Item = Element> {
    let blocked = ports.iter().map(move |&range| Element {
        key: vec![pod.into(), Field::Number(range.protocol.number().into()), Field::ports(range)],
        ..Element::single(Set::Blocked, pod)
    });
    blocked.chain((!ports.is_empty()).then(|| Element::single(Set::Blocking, pod)))
}

fn of_limits(address: IpAddr, limits: Limits) -> impl Iterator<Item = Element> {
    let rates = [
        (limits.bits_per_second.map(|it| Rate::Bytes(it.per_second() / 8)), [Set::BytesIn, Set::BytesOut]),
        (
            limits.packets_per_second.map(|it| Rate::Packets(it.per_second())),
            [Set::PacketsIn, Set::PacketsOut],
        ),
        (limits.new_flows_per_second.map(|it| Rate::Packets(it.per_second())), [Set::FlowsIn, Set::FlowsOut]),
    ];
    let limited = rates.into_iter().filter(|(rate, _)| rate.is_some());
    let elements = limited
        .flat_map(move |(rate, sets)| sets.map(|set| Element { rate, ..Element::single(set, address) }));
    elements.chain((!limits.is_empty()).then(|| Element::single(Set::Capped, address)))
}
