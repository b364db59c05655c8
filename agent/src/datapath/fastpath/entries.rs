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
    filter::{Filter, Method, PortRange, Protocol},
};
use mooring_ebpf::{self as layout, Address, Port, Rule, Slot, Subject, Tag};

use super::Object;
use crate::{
    datapath::{backend::Backend, delta::Changes},
    host::Index,
    plan::{Binding, Bindings, Plan, tag},
};

/// One entry of a map that the agent fills. Each kind refers only to kinds before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Entry {
    /// A key of a trie, and how many of its bits count.
    Rule(Rule, u32),
    Hairpin(Address, u32),
    Uplink(Index),
    Counters(Tag),
    Pod(Index),
    /// A workload's share of the flow table.
    Share(Tag),
    Hint(u16),
    /// This and the next have [`OWN_SLOT`], which stands for whichever slot their workload's share has.
    Binding(Address, layout::Binding),
    Backend(Address, layout::Backend),
    /// The burst counter's entry for an address and its holder. Its only other kind is `Hairpin`.
    Segments(Address, Tag),
}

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
            key => key,
        }
    }
}

/// What belongs to no backend.
pub(in crate::datapath) fn shared(object: Object, plan: &Plan) -> Vec<Entry> {
    let hairpin =
        plan.ranges.hairpin.iter().map(address_prefix).map(|(bits, address)| Entry::Hairpin(address, bits));
    let uplinks = plan.ethernet_uplinks.iter().filter(|_| object == Object::FastPath);
    hairpin.chain(uplinks.copied().map(Entry::Uplink)).collect()
}

pub(in crate::datapath) fn of_backend(object: Object, backend: &Backend) -> Vec<Entry> {
    let bindings = backend.bindings.iter();
    match object {
        Object::FastPath => bindings.flat_map(|binding| of_binding(binding, backend)).collect(),
        // nftables holds only a tag's mark.
        Object::Bursts => {
            bindings.map(|it| Entry::Segments(it.address.into(), Tag(it.tag.mark().into()))).collect()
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
    let Filter { method, ports, allow_icmp, source_ranges } = &binding.filter;
    let filter = tag(format!("{};{}", ports.iter().join(","), source_ranges.iter().join(",")));
    let inbound = layout::Binding {
        tag: binding.tag,
        workload: binding.workload,
        filter,
        backend: binding.backend.into(),
        interface,
        pod,
        slot: OWN_SLOT,
        migrating: binding.migrating.into(),
        padding: 0,
        whole_ip: (*method == Method::WholeIP).into(),
        allow_echo: (*allow_icmp).into(),
        limits_sources: (!source_ranges.is_empty()).into(),
        suspended: binding.suspended.into(),
    };
    let primary = bindings.iter().find(|it| it.egress);
    let outbound = layout::Backend {
        workload: binding.workload,
        address: primary.unwrap_or(&bindings[0]).address.into(),
        interface,
        pod,
        bridged: access.is_bridged.into(),
        sole: (bindings.len() == 1).into(),
        slot: OWN_SLOT,
        lacks_primary: primary.is_none().into(),
        padding: [0; 3],
    };
    let own = [
        Entry::Counters(binding.tag),
        Entry::Binding(binding.address.into(), inbound),
        Entry::Backend(binding.backend.into(), outbound),
    ];
    let own = own.into_iter().flat_map(Entry::with_share_and_hint);
    rules(filter, &binding.filter).chain(access.pod.map(Entry::Pod)).chain(own).collect()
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
    let mut rules = BTreeMap::<_, Vec<_>>::new();
    let mut bindings = Bindings::new();
    for &entry in entries {
        match entry {
            Entry::Rule(rule, bits) => rules.entry(rule.filter()).or_default().push((rule, bits)),
            Entry::Binding(address, entry) => {
                let its_rules = rules.get(&entry.filter).map_or(&[][..], Vec::as_slice);
                bindings.insert(address.into(), binding(address.into(), &entry, its_rules));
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

fn binding(public: IpAddr, entry: &layout::Binding, rules: &[(Rule, u32)]) -> Binding {
    let family = Family::of(public);
    let method = if entry.whole_ip.is_set() { Method::WholeIP } else { Method::PortList };
    let mut filter = Filter { method, allow_icmp: entry.allow_echo.is_set(), ..Filter::default() };
    for (rule, bits) in rules {
        let bits = bits.saturating_sub(Rule::HEAD_BITS);
        match rule.subject() {
            Subject::Source(address) => filter.source_ranges.extend(range(address, bits, family)),
            Subject::Port { protocol, port } => {
                let last = port.number() | u16::MAX.checked_shr(bits).unwrap_or(0);
                let protocol = Protocol::from_number(protocol);
                filter.ports.extend(protocol.map(|protocol| PortRange::new(protocol, port.number(), last)));
            }
        }
    }
    Binding {
        tag: entry.tag,
        workload: entry.workload,
        filter: filter.normalised(family),
        suspended: entry.suspended.is_set(),
        migrating: entry.migrating.is_set(),
        ..Binding::closed(public, entry.backend.into())
    }
}

fn rules(tag: Tag, filter: &Filter) -> impl Iterator<Item = Entry> {
    let sources = filter
        .source_ranges
        .iter()
        .map(address_prefix)
        .map(|(bits, address)| (bits, Subject::Source(address)));
    let ports = filter.ports.iter().flat_map(|range| {
        // A range of ports splits into prefixes just as a range of addresses does.
        let blocks = Ipv4Subnets::new(u32::from(range.port).into(), u32::from(range.last()).into(), 16);
        blocks.map(|block| {
            let port = Port::new(block.addr().to_bits() as u16);
            (u32::from(block.prefix_len()) - 16, Subject::Port { protocol: range.protocol.number(), port })
        })
    });
    sources
        .chain(ports)
        .map(move |(bits, subject)| Entry::Rule(Rule::new(tag, subject), Rule::HEAD_BITS + bits))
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
            let entries = of_backend(Object::FastPath, &Backend { access, bindings: vec![binding.clone()] }).into_iter().collect();
            prop_assert_eq!(bindings(&entries), [(binding.address, binding)].into());
        }
    }
}
