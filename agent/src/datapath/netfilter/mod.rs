//! The netfilter layer: our nftables tables, read whole and changed in single transactions, and conntrack.

mod chains;
pub(crate) mod conntrack;
pub(super) mod counts;
pub(super) mod elements;
mod filters;
mod legacy;
mod monitor;
mod netlink;
mod rate;
pub(super) mod read_back;
mod ruleset;
pub(super) mod survey;
mod trace;
mod wire;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::{Context, Result};
#[cfg(test)]
pub(crate) use chains::Chain;
use conntrack::Conntrack;
pub(crate) use elements::Element;
use elements::Set;
use itertools::Itertools;
pub(crate) use monitor::Monitor;
use mooring_api::{
    Family,
    inspect::{Counters, Traffic},
};
pub(crate) use netlink::Socket;
use netlink::Transaction;
use netlink_packet_netfilter::NetfilterProtoFamily;
pub(crate) use ruleset::Ruleset;
use strum::VariantArray;
pub(crate) use survey::Survey;
pub(crate) use trace::TraceLog;

use super::delta::Changes;
use crate::plan::{Bindings, Ranges, tag};

const TABLE: &str = "mooring";
const COZY_PROXY: &str = "cozy_proxy";

/// The sets whose elements count packets. Drops are named for their `mooring_ebpf::Reason`.
const COUNTER_SETS: [&str; 13] = [
    "in_stack",
    "in_internal",
    "out_stack",
    "out_internal",
    "dropped_PortClosed",
    "dropped_SourceDenied",
    "dropped_Suspended",
    "dropped_UnknownFlow",
    "dropped_Spoofed",
    "dropped_PodGone",
    "dropped_OverShare",
    "dropped_PortBlocked",
    "dropped_RateLimited",
];

/// What our tables hold.
#[derive(Clone, Default)]
pub(crate) struct Tables {
    pub(super) elements: BTreeSet<Element>,
    pub(super) counts: BTreeMap<IpAddr, BTreeMap<&'static str, Traffic>>,
    /// Of the tables, chains and rules, as listed. Any change to them shows here.
    pub(crate) rules_digest: u64,
    /// Whether the table of each family exists.
    pub(crate) are_present: bool,
    /// Whether a set holds something that we cannot have written, and so cannot name to delete it.
    pub(crate) is_garbled: bool,
}

impl Tables {
    /// A table that does not exist holds nothing.
    pub(crate) fn read(socket: &Socket) -> Result<Self> {
        let (mut tables, mut outline) = (Self { are_present: true, ..Self::default() }, Vec::new());
        for family in Family::ALL {
            let its_outline = socket.outline(table_family(family), TABLE)?;
            tables.are_present &= !its_outline.is_empty();
            outline.extend(its_outline);
            for &set in Set::VARIANTS {
                let (its_family, name) = set.place(family);
                let elements = wire::decode(family, set, socket.elements(its_family, TABLE, &name)?);
                tables.is_garbled |= elements.is_none();
                tables.elements.extend(elements.into_iter().flatten());
            }
            tables.read_counts(socket, family)?;
        }
        outline.extend(socket.outline(NetfilterProtoFamily::Bridge, TABLE)?);
        Ok(Self { rules_digest: tag(outline).0, ..tables })
    }

    /// A listing may repeat an element while packets add others.
    fn read_counts(&mut self, socket: &Socket, family: Family) -> Result<()> {
        for set in COUNTER_SETS {
            for element in socket.elements(table_family(family), TABLE, set)? {
                if let Some((address, traffic)) = wire::address(&element.key).zip(element.count) {
                    self.counts.entry(address).or_default().insert(set, traffic);
                }
            }
        }
        Ok(())
    }

    pub(crate) fn bindings(&self) -> Bindings {
        read_back::bindings(&self.elements)
    }

    pub(crate) fn add_counts(&self, address: IpAddr, counters: &mut Counters) {
        for (&set, &traffic) in self.counts.get(&address).into_iter().flatten() {
            match set {
                "in_stack" => counters.inbound.stack += traffic,
                "in_internal" => counters.inbound.internal += traffic,
                "out_stack" => counters.outbound.stack += traffic,
                "out_internal" => counters.outbound.internal += traffic,
                _ => {
                    *counters.drops.entry(set.trim_start_matches("dropped_").into()).or_default() +=
                        traffic.packets
                }
            }
        }
    }
}

/// Makes the changes in one transaction, which also zeroes the counters of `stale_counts`.
pub(super) fn apply(
    socket: &Socket,
    changes: &Changes<Element>,
    ranges: &Ranges,
    stale_counts: &BTreeSet<IpAddr>,
) -> Result<()> {
    // The kernel may hold an interval in other pieces than it was read as, so these sets are filled anew.
    let changed = changes.add.iter().chain(&changes.remove);
    let intervals =
        changed.filter(|it| matches!(it.set, Set::ClusterCidrs | Set::HairpinCidrs | Set::RoutedCidrs));
    let refilled: BTreeSet<_> = intervals.map(|element| (element.family, element.set)).collect();
    let is_refilled = |element: &Element| refilled.contains(&(element.family, element.set));

    let mut transaction = Transaction::default();
    refilled.iter().for_each(|&(family, set)| transaction.flush(family, set));
    transaction.delete(changes.remove.iter().filter(|element| !is_refilled(element)));
    transaction.add(elements::of_ranges(ranges).filter(is_refilled).collect::<BTreeSet<_>>().iter());
    transaction.add(changes.add.iter().filter(|element| !is_refilled(element)));
    for (family, addresses) in stale_counts.iter().copied().into_group_map_by(|&address| Family::of(address))
    {
        COUNTER_SETS.into_iter().for_each(|set| transaction.forget(family, set, &addresses));
    }
    socket.commit(transaction).context("cannot change the nftables sets")
}

pub(super) fn install(socket: &Socket, ruleset: Ruleset) -> Result<()> {
    let transaction = Transaction::of_batches(&ruleset.batches());
    socket.commit(transaction).context("cannot install the nftables rules")?;
    let idle = ruleset.idle.into_iter().flatten().map(table_family).collect_vec();
    let mut transaction = Transaction::default();
    for chain in socket.chains()? {
        if chain.table == TABLE && chain.hook.is_some() && idle.contains(&chain.family) {
            transaction.remove_chain(chain);
        }
    }
    socket.commit(transaction).context("cannot remove an idle family's chains")
}

pub(super) fn remove(socket: &Socket) -> Result<()> {
    let mut transaction = Transaction::default();
    Family::ALL.into_iter().for_each(|family| transaction.remove_table(table_family(family), TABLE));
    // A kernel may lack this family.
    if !socket.outline(NetfilterProtoFamily::Bridge, TABLE)?.is_empty() {
        transaction.remove_table(NetfilterProtoFamily::Bridge, TABLE);
    }
    socket.commit(transaction).context("cannot remove the nftables tables")
}

pub(super) fn has_tables(socket: &Socket) -> Result<bool> {
    let outlines = Family::ALL.into_iter().map(|family| socket.outline(table_family(family), TABLE));
    outlines.process_results(|mut outlines| outlines.all(|outline| !outline.is_empty()))
}

pub(super) fn has_bridge_family(socket: &Socket) -> bool {
    let mut transaction = Transaction::default();
    transaction.remove_table(NetfilterProtoFamily::Bridge, "mooring_probe");
    socket.commit(transaction).is_ok()
}

/// Removes our tables, and the flows that they translated.
pub(crate) fn remove_with_flows() -> Result<()> {
    let socket = Socket::open()?;
    let addresses = Tables::read(&socket)?.bindings().into_keys().collect();
    remove(&socket)?;
    Conntrack::open()?.forget(|flow| flow.uses_any(&addresses)).map(drop)
}

fn table_family(family: Family) -> NetfilterProtoFamily {
    match family {
        Family::IPv4 => NetfilterProtoFamily::IPv4,
        Family::IPv6 => NetfilterProtoFamily::IPv6,
    }
}
