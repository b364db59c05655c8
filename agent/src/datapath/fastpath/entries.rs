//! Bindings as map entries, and back.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv6Addr},
};

use bytemuck::Zeroable;
use ipnet::{IpNet, Ipv4Subnets};
use itertools::Itertools;
use mooring_api::{
    Family,
    egress::EgressRule,
    filter::{Filter, Method, PortRange, PortRule, Protocol, merge},
    limits,
    nat::Datapath,
    restrictions::{Limits, Rate},
};
use mooring_ebpf::{self as layout, Address, Amounts, EgressKey, Extras, Port, Rule, Slot, Subject, Tag};

use super::Object;
use crate::{
    datapath::{backend::Backend, delta::Changes},
    host::Index,
    plan::{Binding, Bindings, Plan, Routed, tag},
};

/// One entry of a map that the agent fills. Each kind refers only to kinds before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Entry {
    /// A key of a trie, and how many of its bits count.
    Rule(Rule, u32),
    PortRule(Rule, u32, layout::PortRule),
    Hairpin(Address, u32),
    Uplink(Index),
    Counters(Tag),
    /// A binding's rates.
    Limiter(Tag, Amounts),
    Pod(Index),
    /// A workload's share of the flow table.
    Share(Tag),
    Hint(u16),
    /// This and `Backend` have [`OWN_SLOT`], which stands for whichever slot their workload's share has.
    Binding(Address, layout::Binding),
    /// A routed prefix.
    Prefix(Address, u32),
    Egress(EgressKey, layout::EgressRule),
    Backend(Address, layout::Backend),
    /// The burst counter's entry for an address and its holder's mark. Its only other kind is `Hairpin`.
    Segments {
        address: Address,
        holder: u32,
        has_fast_path: bool,
    },
}

const _: () = assert!(limits::EGRESS_RULES_PER_WORKLOAD == layout::EgressRule::PLACES as usize);

pub(super) const OWN_SLOT: Slot = Slot(0);

impl Entry {
    /// The entry, with the share and the hint that the programs need beside it.
    pub(super) fn with_share_and_hint(self) -> Vec<Self> {
        match self {
            Self::Binding(address, layout::Binding { workload, .. })
            | Self::Backend(address, layout::Backend { workload, .. }) => {
                vec![Self::Share(workload), Self::Hint(address.hint()), self]
            }
            _ => vec![self],
        }
    }

    /// The same for two entries of which one overwrites the other.
    pub(super) fn key(&self) -> Self {
        match *self {
            Self::Binding(address, _) => Self::Binding(address, Zeroable::zeroed()),
            Self::Backend(address, _) => Self::Backend(address, Zeroable::zeroed()),
            Self::Egress(key, _) => Self::Egress(key, Zeroable::zeroed()),
            Self::Limiter(binding, _) => Self::Limiter(binding, Amounts::default()),
            key => key,
        }
    }
}

/// What belongs to no backend.
pub(in crate::datapath) fn shared(object: Object, plan: &Plan) -> Vec<Entry> {
    if object == Object::Routed && plan.guests.is_empty() {
        return Vec::new();
    }
    let closed = if object == Object::Routed { &plan.ranges.closed[..] } else { &[] };
    let hairpin = plan.ranges.hairpin.iter().chain(closed).map(address_prefix);
    let hairpin = hairpin.map(|(bits, address)| Entry::Hairpin(address, bits));
    if object == Object::Bursts {
        return hairpin
            .chain(plan.attracted.iter().map(|(&address, &holder)| segments(address, holder, false)))
            .collect();
    }
    let uplinks = plan.ethernet_uplinks.iter().copied().map(Entry::Uplink);
    hairpin.chain(uplinks).chain(of_ranges(Tag::CLOSED, closed)).collect()
}

fn segments(address: IpAddr, holder: Tag, has_fast_path: bool) -> Entry {
    Entry::Segments { address: address.into(), holder: holder.mark(), has_fast_path }
}

pub(in crate::datapath) fn of_backend(object: Object, datapath: Datapath, backend: &Backend) -> Vec<Entry> {
    let bindings = backend.bindings.iter().filter(|it| it.is_routed() == (object == Object::Routed));
    match object {
        Object::FastPath | Object::Routed => {
            bindings.flat_map(|binding| of_binding(binding, backend)).collect()
        }
        Object::Bursts => {
            bindings.map(|it| segments(it.address, it.tag, datapath == Datapath::Ebpf)).collect()
        }
    }
}

/// Every entry that one of a backend's addresses needs.
pub(in crate::datapath) fn of_binding(
    binding: &Binding,
    Backend { access, bindings }: &Backend,
) -> Vec<Entry> {
    // No route leads to the last index, and no packet comes from it.
    let interface = access.interface.unwrap_or(Index::MAX);
    let pod = access.pod.unwrap_or(0);
    let Filter { method, ports, allow_icmp, source_ranges, rules } = &binding.filter;
    let filter = tag(format!(
        "{};{};{}",
        ports.iter().join(","),
        source_ranges.iter().join(","),
        rules.iter().join(",")
    ));
    let inbound = layout::Binding {
        tag: binding.tag,
        workload: binding.workload,
        filter,
        backend: binding.backend.into(),
        interface,
        pod,
        slot: OWN_SLOT,
        migrating: binding.migrating.into(),
        extras: Extras::PORT_RULES.only_if(!rules.is_empty())
            | Extras::BLOCKED_PORTS.only_if(!binding.blocked_ports.is_empty())
            | Extras::LIMITS.only_if(!binding.limits.is_empty())
            | Extras::TRACED.only_if(binding.is_traced),
        whole_ip: (*method == Method::WholeIP).into(),
        allow_echo: (*allow_icmp).into(),
        limits_sources: (!source_ranges.is_empty()).into(),
        suspended: binding.suspended.into(),
    };
    let shared =
        of_filter(filter, &binding.filter).chain(of_restrictions(binding)).chain(access.pod.map(Entry::Pod));
    if binding.is_routed() {
        return shared.chain(of_routed(binding, inbound)).collect();
    }
    let primary = bindings.iter().find(|it| it.egress);
    let egress_rules = bindings
        .iter()
        .flat_map(|it| it.egress_for.iter().map(|(place, rule)| format!("{place} {} {rule}", it.address)));
    let egress_list = egress_rules.fold(0, |list, rule| list ^ tag(rule).0 as u16);
    let outbound = layout::Backend {
        workload: binding.workload,
        address: primary.unwrap_or(&bindings[0]).address.into(),
        interface,
        pod,
        bridged: access.is_bridged.into(),
        sole: (bindings.len() == 1 && rules.iter().all(|rule| rule.shift() == 0)).into(),
        slot: OWN_SLOT,
        lacks_primary: primary.is_none().into(),
        egress_rules: bindings.iter().flat_map(|it| it.egress_for.keys()).max().map_or(0, |last| last + 1),
        egress_list,
    };
    let own = [
        Entry::Counters(binding.tag),
        Entry::Binding(binding.address.into(), inbound),
        Entry::Backend(binding.backend.into(), outbound),
    ];
    let own = own.into_iter().flat_map(Entry::with_share_and_hint);
    shared.chain(of_egress_rules(binding, egress_list)).chain(own).collect()
}

fn of_restrictions(Binding { tag, blocked_ports, limits, .. }: &Binding) -> impl Iterator<Item = Entry> {
    let per_second = |rate: Option<Rate>| rate.map_or(0, Rate::per_second);
    let rates = Amounts {
        bytes: per_second(limits.bits_per_second) / 8,
        packets: per_second(limits.packets_per_second),
        flows: per_second(limits.new_flows_per_second),
    };
    let blocked = blocked_ports.iter().flat_map(|range| port_keys(*tag, *range));
    blocked
        .map(|(key, bits)| Entry::Rule(key, bits))
        .chain((!limits.is_empty()).then_some(Entry::Limiter(*tag, rates)))
}

fn of_routed(binding: &Binding, entry: layout::Binding) -> impl Iterator<Item = Entry> {
    let first = Address::from(binding.address);
    let own = [
        Entry::Counters(binding.tag),
        Entry::Counters(binding.tag.internal()),
        Entry::Share(binding.workload),
        Entry::Hint(first.site().hint()),
        Entry::Binding(first, entry),
    ];
    own.into_iter().chain(binding.allocation().prefix_length().map(|bits| Entry::Prefix(first, bits.into())))
}

/// The backends that the changes add, and not merely alter.
pub(in crate::datapath) fn new_backends(changes: &Changes<Entry>) -> BTreeSet<IpAddr> {
    let backend =
        |entry: &Entry| if let Entry::Backend(address, _) = *entry { Some(address.into()) } else { None };
    let [added, removed] =
        [&changes.add, &changes.remove].map(|it| it.iter().filter_map(backend).collect::<BTreeSet<_>>());
    &added - &removed
}

/// The bindings that these entries spell.
pub(crate) fn bindings(entries: &BTreeSet<Entry>) -> Bindings {
    let mut tries = Tries::default();
    let (mut bindings, mut rates) = (Bindings::new(), BTreeMap::new());
    for &entry in entries {
        match entry {
            Entry::Rule(key, bits) => tries.0.entry(key.filter()).or_default().push((key, bits, None)),
            Entry::PortRule(key, bits, rule) => {
                tries.0.entry(key.filter()).or_default().push((key, bits, Some(rule)))
            }
            Entry::Limiter(binding, amounts) => _ = rates.insert(binding, amounts),
            Entry::Binding(address, entry) => {
                let Amounts { bytes, packets, flows } = rates.get(&entry.tag).copied().unwrap_or_default();
                let [bits_per_second, packets_per_second, new_flows_per_second] =
                    [bytes.saturating_mul(8), packets, flows].map(Rate::new);
                let limits = Limits { bits_per_second, packets_per_second, new_flows_per_second };
                bindings
                    .insert(address.into(), Binding { limits, ..binding(address.into(), &entry, &tries) });
            }
            Entry::Prefix(first, bits) => {
                let routed = bindings.get_mut(&first.into()).and_then(|it| it.routed.as_mut());
                routed.into_iter().for_each(|it| it.prefix_length = u8::try_from(bits).ok());
            }
            Entry::Egress(key, rule) => {
                let family = Family::of(rule.public.into());
                let ports = Protocol::from_number(rule.protocol)
                    .map(|it| PortRange::new(it, rule.first_port, rule.last_port));
                let read = EgressRule::new(ports, tries.ranges(rule.peers, family)).normalised(family);
                bindings
                    .entry(rule.public.into())
                    .and_modify(|it| it.egress_for.extend(read.map(|read| (key.place as u8, read))));
            }
            Entry::Backend(address, backend) if !backend.lacks_primary.is_set() => {
                bindings
                    .entry(backend.address.into())
                    .and_modify(|it| it.egress |= it.backend == IpAddr::from(address));
            }
            _ => {}
        }
    }
    bindings
}

/// What the two tries hold under each tag: keys, how many of their bits count, and a port rule's value.
#[derive(Default)]
struct Tries(BTreeMap<Tag, Vec<(Rule, u32, Option<layout::PortRule>)>>);

impl Tries {
    fn under(&self, tag: Tag) -> impl Iterator<Item = (Subject, u32, Option<layout::PortRule>)> {
        let held = self.0.get(&tag).into_iter().flatten();
        held.map(|&(key, bits, rule)| (key.subject(), bits.saturating_sub(Rule::HEAD_BITS), rule))
    }

    fn ranges(&self, tag: Tag, family: Family) -> Vec<IpNet> {
        let read = |(subject, bits, _)| match subject {
            Subject::Source(address) => range(address, bits, family),
            Subject::Port { .. } => None,
        };
        self.under(tag).filter_map(read).collect()
    }

    fn ports(&self, tag: Tag) -> impl Iterator<Item = (PortRange, Option<layout::PortRule>)> {
        self.under(tag).filter_map(|(subject, bits, rule)| {
            let Subject::Port { protocol, port } = subject else { return None };
            let last = port.number() | u16::MAX.checked_shr(bits).unwrap_or(0);
            Some((PortRange::new(Protocol::from_number(protocol)?, port.number(), last), rule))
        })
    }
}

fn binding(public: IpAddr, entry: &layout::Binding, tries: &Tries) -> Binding {
    let family = Family::of(public);
    let mut filter = Filter {
        method: if entry.whole_ip.is_set() { Method::WholeIP } else { Method::PortList },
        allow_icmp: entry.allow_echo.is_set(),
        source_ranges: tries.ranges(entry.filter, family),
        ..Filter::default()
    };
    for (ports, rule) in tries.ports(entry.filter) {
        match rule {
            Some(rule) => {
                filter.rules.push(PortRule::new(ports, rule.shift, tries.ranges(rule.sources, family)))
            }
            None => filter.ports.push(ports),
        }
    }
    Binding {
        tag: entry.tag,
        workload: entry.workload,
        filter: filter.normalised(family),
        suspended: entry.suspended.is_set(),
        blocked_ports: merge(&tries.ports(entry.tag).map(|(ports, _)| ports).collect_vec()),
        migrating: entry.migrating.is_set(),
        routed: (entry.backend == public.into()).then_some(Routed { prefix_length: None, veth: entry.pod }),
        ..Binding::closed(public, entry.backend.into())
    }
}

fn of_filter(tag: Tag, filter: &Filter) -> impl Iterator<Item = Entry> {
    let plain = filter.ports.iter().flat_map(move |range| port_keys(tag, *range));
    let rules = filter.rules.iter().flat_map(move |rule| {
        let sources = tag_of(&rule.source_ranges);
        let value = layout::PortRule { sources, shift: rule.shift(), padding: [0; 6] };
        let ports = port_keys(tag, rule.range()).map(move |(key, bits)| Entry::PortRule(key, bits, value));
        ports.chain(of_ranges(sources, &rule.source_ranges))
    });
    plain.map(|(key, bits)| Entry::Rule(key, bits)).chain(rules).chain(of_ranges(tag, &filter.source_ranges))
}

fn of_egress_rules(binding: &Binding, list: u16) -> impl Iterator<Item = Entry> {
    binding.egress_for.iter().flat_map(move |(&place, rule)| {
        let (peers, ports) = (tag_of(&rule.to), rule.ports());
        let value = layout::EgressRule {
            peers,
            public: binding.address.into(),
            first_port: ports.map_or(0, |it| it.port),
            last_port: ports.map_or(0, |it| it.last()),
            protocol: ports.map_or(0, |it| it.protocol.number()),
            padding: [0; 3],
        };
        let key = EgressKey { backend: binding.backend.into(), list, place: place.into() };
        of_ranges(peers, &rule.to).chain([Entry::Egress(key, value)])
    })
}

fn tag_of(ranges: &[IpNet]) -> Tag {
    if ranges.is_empty() { Tag::NONE } else { tag(ranges.iter().join(",")) }
}

fn of_ranges(tag: Tag, ranges: &[IpNet]) -> impl Iterator<Item = Entry> {
    let entry =
        move |(bits, address)| Entry::Rule(Rule::new(tag, Subject::Source(address)), Rule::HEAD_BITS + bits);
    ranges.iter().map(address_prefix).map(entry)
}

/// A range of ports splits into prefixes just as a range of addresses does.
fn port_keys(tag: Tag, range: PortRange) -> impl Iterator<Item = (Rule, u32)> {
    Ipv4Subnets::new(u32::from(range.port).into(), u32::from(range.last()).into(), 16).map(move |block| {
        let subject = Subject::Port {
            protocol: range.protocol.number(),
            port: Port::new(block.addr().to_bits() as u16),
        };
        (Rule::new(tag, subject), Rule::HEAD_BITS + u32::from(block.prefix_len()) - 16)
    })
}

pub(super) fn address_prefix(range: &IpNet) -> (u32, Address) {
    let offset = if range.addr().is_ipv4() { Address::V4_OFFSET } else { 0 };
    ((offset + range.prefix_len()).into(), range.network().into())
}

fn range(address: Address, bits: u32, family: Family) -> Option<IpNet> {
    let bits = u8::try_from(bits).ok()?;
    match family {
        Family::IPv4 => IpNet::new(address.into(), bits.checked_sub(Address::V4_OFFSET)?).ok(),
        Family::IPv6 => IpNet::new(Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(address)).into(), bits).ok(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::plan::{Access, fixtures};

    proptest! {
        #![proptest_config(fixtures::seeded())]

        #[test]
        fn a_binding_reads_back_as_it_was_written(binding in fixtures::any_binding()) {
            let access = Access { interface: Some(7), pod: None, is_bridged: false, is_guarded: false };
            let entries = of_backend(Object::FastPath, Datapath::Ebpf, &Backend { access, bindings: vec![binding.clone()] }).into_iter().collect();
            prop_assert_eq!(bindings(&entries), [(binding.address, binding)].into());
        }

        #[test]
        fn a_routed_binding_reads_back_too(binding in fixtures::any_binding(), length in proptest::option::of(48..=64_u8)) {
            let (address, prefix_length) = match binding.address {
                IpAddr::V6(_) => (fixtures::ip("2001:db8:7::"), length),
                address => (address, None),
            };
            let routed = Some(Routed { prefix_length, veth: 9 });
            let binding = Binding { address, backend: address, routed, egress: false, egress_for: BTreeMap::new(), ..binding };
            let access = Access { interface: Some(7), pod: Some(9), is_bridged: false, is_guarded: false };
            let backend = Backend { access, bindings: vec![binding.clone()] };
            prop_assert_eq!(of_backend(Object::FastPath, Datapath::Ebpf, &backend), []);
            prop_assert_eq!(bindings(&of_backend(Object::Routed, Datapath::Ebpf, &backend).into_iter().collect()), [(address, binding)].into());
        }

        #[test]
        fn a_changed_list_of_egress_rules_overwrites_none_that_is_in_use(mut binding in fixtures::any_binding()) {
            let keys = |binding: &Binding| {
                let access = Access { interface: Some(7), pod: None, is_bridged: false, is_guarded: false };
                let entries = of_backend(Object::FastPath, Datapath::Ebpf, &Backend { access, bindings: vec![binding.clone()] });
                entries.iter().filter(|it| matches!(it, Entry::Egress(..))).map(Entry::key).collect::<BTreeSet<_>>()
            };
            let before = keys(&binding);
            binding.egress_for.pop_first();
            prop_assert!(before.is_disjoint(&keys(&binding)));
        }
    }
}
