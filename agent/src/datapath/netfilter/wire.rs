//! Set elements in the kernel's form, which is also how `nft` writes them.
//! The numbers are those of `nf_tables.h`.

use std::{
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use anyhow::{Context, Result};
use itertools::Itertools;
use mooring_api::{Family, inspect::Traffic, range::Range};
use netlink_packet_netfilter::{
    NetfilterProtoFamily,
    nftables::{
        DataAttribute, ListAttribute, NfTablesMessage, SetElementAttribute, SetElementFlags, SetElementList,
        SetElementMessage,
    },
};
use rtnetlink::packet_core::DefaultNla;

use super::{
    TABLE,
    elements::{Element, Field, Set},
    netlink::{self, Attributes, Socket, Transaction},
    rate::{EXPRESSION, EXPRESSION_DATA, Rate},
    table_family,
};

const ELEMENTS: u16 = 3;
const KEY: u16 = 1;
const DATA: u16 = 2;
const FLAGS: u16 = 3;
const KEY_END: u16 = 10;
const VALUE: u16 = 1;
const INTERVAL_END: u32 = 1;
const COUNTER_BYTES: u16 = 1;
const COUNTER_PACKETS: u16 = 2;

/// An attribute holds under 64 KiB. The number is even, so that an interval's two ends stay together.
const ELEMENTS_PER_MESSAGE: usize = 512;

/// One element as the kernel holds it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Raw {
    pub(super) key: Vec<u8>,
    /// The last key of a range, in a set whose keys have several fields.
    key_end: Option<Vec<u8>>,
    /// Whether `key` is the first one past a range, in a set whose keys have one field.
    is_interval_end: bool,
    pub(super) value: Option<Vec<u8>>,
    pub(super) count: Option<Traffic>,
    rate: Option<Rate>,
}

#[derive(Clone, Copy)]
enum Type {
    Address,
    Protocol,
    Port,
    /// A mark or an interface's index.
    Word,
    Zone,
}

#[derive(PartialEq)]
enum Shape {
    Exact,
    /// Ranges of one field.
    Intervals,
    /// Ranges of several fields.
    Ranges,
}

impl Set {
    /// The types of its keys' fields, and of its values.
    fn types(self) -> (&'static [Type], Option<Type>) {
        use Type::*;
        match self {
            Self::Uplinks => (&[Word], None),
            Self::Backends | Self::Primaries | Self::StandIns => (&[Address], Some(Address)),
            Self::Pairs | Self::Sources => (&[Address, Address], None),
            Self::Holders => (&[Address, Word], Some(Address)),
            Self::Ports | Self::Narrowed | Self::Blocked => (&[Address, Protocol, Port], None),
            Self::PortSources => (&[Address, Protocol, Port, Address], None),
            Self::Targets => (&[Address, Protocol, Port], Some(Port)),
            Self::EgressRules => (&[Address, Word, Protocol, Port, Address], Some(Word)),
            Self::TcpRanges | Self::UdpRanges | Self::SctpRanges => (&[Address, Port], None),
            Self::Zones => (&[Address], Some(Zone)),
            Self::Marks => (&[Address], Some(Word)),
            Self::Marked | Self::Balanced | Self::Entrances | Self::BridgePorts => (&[Address, Word], None),
            Self::ClusterCidrs
            | Self::HairpinCidrs
            | Self::RoutedCidrs
            | Self::Gateways
            | Self::Public
            | Self::Attracted
            | Self::Migrating
            | Self::Suspended
            | Self::Guarded
            | Self::Bridged
            | Self::OverShare
            | Self::Whole
            | Self::Echo
            | Self::Limited
            | Self::Ruled
            | Self::EgressRuled
            | Self::SuspendedPods
            | Self::Traced
            | Self::Blocking
            | Self::Capped
            | Self::BytesIn
            | Self::BytesOut
            | Self::PacketsIn
            | Self::PacketsOut
            | Self::FlowsIn
            | Self::FlowsOut
            | Self::WithSecondary => (&[Address], None),
        }
    }

    /// The family of its table, and its name there. The bridge table has the sets of both address families.
    pub(super) fn place(self, family: Family) -> (NetfilterProtoFamily, String) {
        let name = <&str>::from(self);
        match (self, family) {
            (Self::Bridged | Self::BridgePorts, Family::IPv4) => {
                (NetfilterProtoFamily::Bridge, format!("{name}_ip"))
            }
            (Self::Bridged | Self::BridgePorts, Family::IPv6) => {
                (NetfilterProtoFamily::Bridge, format!("{name}_ip6"))
            }
            _ => (table_family(family), name.into()),
        }
    }

    fn shape(self) -> Shape {
        match self {
            Self::ClusterCidrs | Self::HairpinCidrs | Self::RoutedCidrs => Shape::Intervals,
            Self::TcpRanges | Self::UdpRanges | Self::SctpRanges | Self::Sources => Shape::Ranges,
            Self::Narrowed | Self::PortSources | Self::EgressRules | Self::Blocked => Shape::Ranges,
            _ => Shape::Exact,
        }
    }
}

impl Type {
    fn len(self, family: Family) -> usize {
        match self {
            Self::Address if family == Family::IPv6 => 16,
            Self::Address | Self::Word => 4,
            Self::Port | Self::Zone => 2,
            Self::Protocol => 1,
        }
    }

    /// The first and the last value that the field stands for.
    fn encode(self, field: &Field) -> [Vec<u8>; 2] {
        let number = |number: u32| match self {
            Self::Protocol => vec![number as u8],
            Self::Port => (number as u16).to_be_bytes().into(),
            Self::Zone => (number as u16).to_ne_bytes().into(),
            Self::Word | Self::Address => number.to_ne_bytes().into(),
        };
        match *field {
            Field::Net(net) => [net.network(), net.broadcast()].map(octets),
            Field::Number(only) => [only, only].map(number),
            Field::Range(first, last) => [first, last].map(number),
        }
    }

    fn decode(self, first: &[u8], last: &[u8]) -> Option<Field> {
        let number = |bytes: &[u8]| {
            Some(match self {
                Self::Protocol => u32::from(*bytes.first()?),
                Self::Port => u16::from_be_bytes(bytes.try_into().ok()?).into(),
                Self::Zone => u16::from_ne_bytes(bytes.try_into().ok()?).into(),
                Self::Word | Self::Address => u32::from_ne_bytes(bytes.try_into().ok()?),
            })
        };
        match self {
            Self::Address if first == last => address(first).map(Field::from),
            Self::Address => {
                Range::new(address(first)?, address(last)?)?.cidrs().exactly_one().ok().map(Field::Net)
            }
            _ if first == last => number(first).map(Field::Number),
            _ => Some(Field::Range(number(first)?, number(last)?)),
        }
    }
}

/// One element, or the two ends of an interval.
fn encode(element: &Element) -> Vec<Raw> {
    let (key_types, value_type) = element.set.types();
    let (mut key, mut last) = (Vec::new(), Vec::new());
    for (kind, field) in key_types.iter().zip(&element.key) {
        for (bytes, part) in [&mut key, &mut last].into_iter().zip(kind.encode(field)) {
            bytes.extend(part);
            bytes.resize(bytes.len().next_multiple_of(4), 0);
        }
    }
    let value = value_type.zip(element.value.as_ref()).map(|(kind, field)| kind.encode(field)[0].clone());
    let start = Raw { key, value, rate: element.rate, ..Raw::default() };
    match element.set.shape() {
        Shape::Exact => vec![start],
        Shape::Ranges => vec![Raw { key_end: Some(last), ..start }],
        // An interval that reaches the last address has no end.
        Shape::Intervals => {
            let end = step(last, 1).map(|key| Raw { key, is_interval_end: true, ..Raw::default() });
            [start].into_iter().chain(end).collect()
        }
    }
}

/// `None` if some element is of a form that we never write.
pub(super) fn decode(family: Family, set: Set, elements: Vec<Raw>) -> Option<Vec<Element>> {
    if set.shape() == Shape::Intervals {
        return decode_intervals(set, elements);
    }
    let (key_types, value_type) = set.types();
    let element = |raw: &Raw| {
        let (last, mut at, mut key) = (raw.key_end.as_ref().unwrap_or(&raw.key), 0, Vec::new());
        for kind in key_types {
            let place = at..at + kind.len(family);
            at = place.end.next_multiple_of(4);
            key.push(kind.decode(raw.key.get(place.clone())?, last.get(place)?)?);
        }
        let value = match value_type.zip(raw.value.as_ref()) {
            Some((kind, bytes)) => Some(kind.decode(bytes, bytes)?),
            None => None,
        };
        Some(Element { family, set, key, value, rate: raw.rate })
    };
    elements.iter().map(element).collect()
}

fn decode_intervals(set: Set, mut ends: Vec<Raw>) -> Option<Vec<Element>> {
    // Where one interval follows another, the first one's end has the second one's key.
    ends.sort_by(|a, b| (&a.key, !a.is_interval_end).cmp(&(&b.key, !b.is_interval_end)));
    let mut elements = Vec::new();
    for (place, start) in ends.iter().enumerate().filter(|(_, end)| !end.is_interval_end) {
        let last = match ends.get(place + 1) {
            Some(next) => step(next.key.clone(), -1)?,
            None => vec![u8::MAX; start.key.len()],
        };
        let nets = Range::new(address(&start.key)?, address(&last)?)?.cidrs();
        elements.extend(nets.map(|net| Element::single(set, net)));
    }
    Some(elements)
}

/// The next or the previous big-endian number, unless there is none.
fn step(mut number: Vec<u8>, by: i8) -> Option<Vec<u8>> {
    for byte in number.iter_mut().rev() {
        let carries;
        (*byte, carries) = byte.overflowing_add_signed(by);
        if !carries {
            return Some(number);
        }
    }
    None
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(v4) => v4.octets().into(),
        IpAddr::V6(v6) => v6.octets().into(),
    }
}

pub(super) fn address(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(|octets| Ipv4Addr::from(octets).into());
    v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(|octets| Ipv6Addr::from(octets).into())).ok()
}

impl Raw {
    fn read(element: Attributes) -> Option<Self> {
        let bytes = |kind| Some(element.get(kind)?.get(VALUE)?.0.to_vec());
        let rate = Rate::read(element);
        let count = || {
            let counter = element.get(EXPRESSION).filter(|_| rate.is_none())?.get(EXPRESSION_DATA)?;
            Some(Traffic { packets: counter.u64(COUNTER_PACKETS)?, bytes: counter.u64(COUNTER_BYTES)? })
        };
        Some(Self {
            key: bytes(KEY)?,
            key_end: bytes(KEY_END),
            is_interval_end: element.u32(FLAGS).is_some_and(|flags| flags & INTERVAL_END != 0),
            value: bytes(DATA),
            count: count(),
            rate,
        })
    }

    fn write(self) -> ListAttribute<SetElementAttribute> {
        use SetElementAttribute::{Data, Flags, Key, KeyEnd};
        let attributes = [
            Some(Key(DataAttribute::Value(self.key))),
            self.key_end.map(|last| KeyEnd(vec![DefaultNla::new(VALUE, last)])),
            self.is_interval_end.then_some(Flags(SetElementFlags::from_bits_retain(INTERVAL_END))),
            self.value.map(|value| Data(DataAttribute::Value(value))),
            self.rate.map(Rate::write),
        ];
        ListAttribute::Element(attributes.into_iter().flatten().collect())
    }
}

impl Socket {
    pub(super) fn elements(&self, family: NetfilterProtoFamily, table: &str, set: &str) -> Result<Vec<Raw>> {
        let lists = self.dump(family, NfTablesMessage::GetSetElement(naming(table, set)))?;
        Ok(lists.iter().flat_map(|list| list.attributes().list(ELEMENTS)).filter_map(Raw::read).collect())
    }

    /// What one of our sets has counted for an address, if a packet has added it.
    pub(super) fn count(&self, set: &str, address: IpAddr) -> Result<Option<Traffic>> {
        let (mut message, key) = (naming(TABLE, set), Raw { key: octets(address), ..Raw::default() });
        message.attributes.push(SetElementList::Elements(vec![key.write()]));
        let family = table_family(Family::of(address));
        match self.get(&netlink::encode(family, NfTablesMessage::GetSetElement(message), 0)) {
            Ok(list) => Ok(list.attributes().list(ELEMENTS).find_map(|element| Raw::read(element)?.count)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).context("cannot read an nftables counter"),
        }
    }
}

type Verb = fn(SetElementMessage) -> NfTablesMessage;

impl Transaction {
    /// The elements must come sorted.
    pub(super) fn add<'a>(&mut self, elements: impl Iterator<Item = &'a Element>) {
        for ((family, set), elements) in &elements.chunk_by(|element| (element.family, element.set)) {
            let (family, set) = set.place(family);
            self.change(NfTablesMessage::NewSetElement, family, &set, elements.flat_map(encode));
        }
    }

    pub(super) fn delete<'a>(&mut self, elements: impl Iterator<Item = &'a Element>) {
        for ((family, set), elements) in &elements.chunk_by(|element| (element.family, element.set)) {
            let keys = elements.flat_map(encode).map(|raw| Raw { value: None, rate: None, ..raw });
            let (family, set) = set.place(family);
            self.change(NfTablesMessage::DeleteSetElement, family, &set, keys);
        }
    }

    pub(super) fn flush(&mut self, family: Family, set: Set) {
        self.push(table_family(family), NfTablesMessage::DeleteSetElement(naming(TABLE, set.into())));
    }

    /// Removes addresses from a set that packets fill. Adding them first makes sure that they exist.
    pub(super) fn forget(&mut self, family: Family, set: &str, addresses: &[IpAddr]) {
        for verb in [NfTablesMessage::NewSetElement, NfTablesMessage::DeleteSetElement] {
            let keys = addresses.iter().map(|&address| Raw { key: octets(address), ..Raw::default() });
            self.change(verb, table_family(family), set, keys);
        }
    }

    fn change(
        &mut self,
        verb: Verb,
        family: NetfilterProtoFamily,
        set: &str,
        elements: impl Iterator<Item = Raw>,
    ) {
        for chunk in &elements.chunks(ELEMENTS_PER_MESSAGE) {
            let mut message = naming(TABLE, set);
            message.attributes.push(SetElementList::Elements(chunk.map(Raw::write).collect()));
            self.push(family, verb(message));
        }
    }
}

fn naming(table: &str, set: &str) -> SetElementMessage {
    SetElementMessage {
        attributes: vec![SetElementList::Table(table.into()), SetElementList::Set(set.into())],
    }
}

#[cfg(test)]
mod tests {
    use ipnet::IpNet;
    use mooring_api::nat::Datapath;
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::{datapath::netfilter::elements::of_binding, plan::fixtures};

    proptest! {
        #![proptest_config(fixtures::seeded())]

        #[test]
        fn an_element_reads_back_as_it_was_written(binding in fixtures::any_binding()) {
            for element in of_binding(&binding, Datapath::Nftables) {
                prop_assert_eq!(decode(element.family, element.set, encode(&element)), Some(vec![element]));
            }
        }

        #[test]
        fn intervals_read_back_though_they_touch_or_reach_either_end(starts in vec((0..=255_u8, 1..9_u8), 1..8)) {
            let net = |&(first, len): &(u8, u8)| IpNet::new([first, 0, 0, 0].into(), len).unwrap().trunc();
            let nets = IpNet::aggregate(&starts.iter().map(net).collect());
            let elements = nets.into_iter().map(|net| Element::single(Set::HairpinCidrs, net)).collect_vec();
            // The kernel lists them in descending order.
            let listed = elements.iter().flat_map(encode).rev().collect();
            prop_assert_eq!(decode(Family::IPv4, Set::HairpinCidrs, listed), Some(elements));
        }
    }
}
