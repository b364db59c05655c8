//! The bindings that set elements spell. Of a tag they hold only the mark, and of the workload nothing.

use std::collections::{BTreeMap, BTreeSet};

use mooring_api::{
    Family,
    egress::EgressRule,
    filter::{Filter, Method, PortRange, PortRule, Protocol, merge},
    restrictions,
};
use mooring_ebpf::Tag;

use super::{
    elements::{Element, Field, RANGE_SETS, Set},
    rate::Rate,
};
use crate::plan::{Binding, Bindings};

pub(in crate::datapath) fn bindings(elements: &BTreeSet<Element>) -> Bindings {
    let (mut bindings, mut holders) = (Bindings::new(), BTreeMap::new());
    let mut blocked = BTreeMap::<_, Vec<_>>::new();
    for Element { set, key, value, .. } in elements {
        match (set, &key[..], value) {
            (Set::Backends, [Field::Net(public)], Some(Field::Net(backend))) => {
                bindings.insert(public.addr(), Binding::closed(public.addr(), backend.addr()));
            }
            (Set::Holders, [backend, mark], Some(public)) => _ = holders.insert((backend, mark), public),
            (Set::Blocked, [Field::Net(pod), protocol, range], _) => {
                blocked.entry(pod.addr()).or_default().extend(ports(protocol, range));
            }
            _ => {}
        }
    }
    for element in elements {
        // The public address is the value of a backend's element, and the first field of any other.
        let public = match element.set {
            Set::Primaries | Set::Holders => element.value.as_ref(),
            Set::EgressRules => {
                element.key.first().zip(element.value.as_ref()).and_then(|it| holders.get(&it).copied())
            }
            _ => element.key.first(),
        };
        if let Some(Field::Net(public)) = public
            && let Some(binding) = bindings.get_mut(&public.addr())
        {
            absorb(binding, element);
        }
    }
    for binding in bindings.values_mut() {
        let family = Family::of(binding.address);
        binding.blocked_ports = blocked.get(&binding.backend).map(|it| merge(it)).unwrap_or_default();
        binding.filter = binding.filter.normalised(family);
        binding.egress_for.retain(|_, rule| rule.normalised(family).map(|normal| *rule = normal).is_some());
    }
    bindings
}

/// Takes the elements in their order.
fn absorb(
    Binding { tag, egress, egress_for, suspended, migrating, filter, limits, .. }: &mut Binding,
    element: &Element,
) -> Option<()> {
    let rate = element.rate.and_then(|rate| match rate {
        Rate::Bytes(bytes) => restrictions::Rate::new(bytes.saturating_mul(8)),
        Rate::Packets(packets) => restrictions::Rate::new(packets),
    });
    match (element.set, element.key.get(1..)?) {
        (Set::BytesOut, _) => limits.bits_per_second = rate,
        (Set::PacketsOut, _) => limits.packets_per_second = rate,
        (Set::FlowsOut, _) => limits.new_flows_per_second = rate,
        (Set::Holders, [Field::Number(mark)]) => *tag = Tag((*mark).into()),
        (Set::Primaries, _) => *egress = true,
        (Set::Suspended, _) => *suspended = true,
        (Set::Migrating, _) => *migrating = true,
        (Set::Whole, _) => filter.method = Method::WholeIP,
        (Set::Echo, _) => filter.allow_icmp = true,
        (Set::Sources, [Field::Net(range)]) => filter.source_ranges.push(*range),
        (Set::Ports, [protocol, port]) => filter.ports.push(ports(protocol, port)?),
        (Set::Narrowed, [protocol, range]) => filter.rules.push(ports(protocol, range)?.into()),
        (Set::PortSources, [protocol, range, Field::Net(source)]) => {
            let range = ports(protocol, range)?;
            filter.rules.iter_mut().find(|rule| rule.range() == range)?.source_ranges.push(*source);
        }
        (Set::Targets, [protocol, port]) => {
            remap(filter, ports(protocol, port)?, ports(protocol, element.value.as_ref()?)?.port)
        }
        (Set::EgressRules, [Field::Number(place), protocol, range, Field::Net(peers)]) => {
            let [_, place, ..] = place.to_be_bytes();
            let rule = egress_for.entry(place).or_insert(EgressRule::new(ports(protocol, range), Vec::new()));
            rule.to.push(*peers);
        }
        (set, [range]) => {
            let (protocol, _) = RANGE_SETS.into_iter().find(|&(_, its_set)| its_set == set)?;
            filter.ports.push(ports(&Field::Number(protocol.number().into()), range)?);
        }
        _ => {}
    }
    Some(())
}

/// A rule has an element for each of its ports, and these come in order.
fn remap(filter: &mut Filter, port: PortRange, target: u16) {
    let shift = target.wrapping_sub(port.port);
    if let Some(narrowed) = filter.rules.iter_mut().find(|rule| rule.range().overlaps(&port)) {
        *narrowed = PortRule::new(narrowed.range(), shift, std::mem::take(&mut narrowed.source_ranges));
        return;
    }
    let is_continued = |last: &&mut PortRule| {
        (last.protocol, last.shift(), last.range().last().checked_add(1))
            == (port.protocol, shift, Some(port.port))
            && last.source_ranges.is_empty()
    };
    match filter.rules.last_mut().filter(is_continued) {
        Some(last) => last.end_port = Some(port.port),
        None => filter.rules.push(PortRule::new(port, shift, Vec::new())),
    }
}

fn ports(protocol: &Field, range: &Field) -> Option<PortRange> {
    let (&Field::Number(protocol), &(Field::Range(first, _) | Field::Number(first))) = (protocol, range)
    else {
        return None;
    };
    let last = if let &Field::Range(_, last) = range { last } else { first };
    Some(PortRange::new(
        Protocol::from_number(protocol.try_into().ok()?)?,
        first.try_into().ok()?,
        last.try_into().ok()?,
    ))
}

#[cfg(test)]
mod tests {
    use mooring_api::nat::Datapath;
    use proptest::prelude::*;

    use super::*;
    use crate::{datapath::netfilter::elements::of_binding, plan::fixtures};

    proptest! {
        #![proptest_config(fixtures::seeded())]

        #[test]
        fn a_binding_reads_back_as_it_was_written(binding in fixtures::any_binding()) {
            let elements = of_binding(&binding, Datapath::Nftables).into_iter().collect();
            let kept = Binding { tag: Tag(binding.tag.mark().into()), workload: Tag(0), ..binding };
            prop_assert_eq!(bindings(&elements), [(kept.address, kept)].into());
        }
    }
}
