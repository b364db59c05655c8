//! `mooring-agent map`: what the kernel holds, read from the kernel alone.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    io::Write,
};

use anyhow::{Context, Result};
use comfy_table::{Table, presets};
use itertools::Itertools;
use mooring_api::{
    Family,
    inspect::{Counters, Mapping, NodeMap, Paths},
    nat::Datapath,
};

use crate::{
    datapath::{
        Choice,
        fastpath::{BurstMaps, Object, PinnedMaps, entries},
        netfilter::{Socket, Tables},
    },
    host::{Lookup, Netlink, outsider},
};

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub(crate) enum Format {
    #[default]
    Table,
    Json,
}

pub(crate) async fn print(format: Format) -> Result<()> {
    let map = read().await?;
    let text = match format {
        Format::Table => format!("Datapath: {}\n{}", map.datapath, table(&map).trim_fmt()),
        Format::Json => serde_json::to_string_pretty(&map)?,
    };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

pub(crate) async fn read() -> Result<NodeMap> {
    let netlink = Netlink::open()?;
    let host = netlink.read().await?;
    let tables = Tables::read(&Socket::open()?)?;
    let Choice { datapath, .. } = Choice::earlier(&tables)
        .context("no agent has run on this node since it booted or was cleaned up")?;
    let maps = (datapath == Datapath::Ebpf).then(|| PinnedMaps::open(Object::FastPath)).transpose()?;
    let routed = Object::Routed.is_pinned().then(|| PinnedMaps::open(Object::Routed)).transpose()?;
    // A node has these only if its kernel lets it.
    let bursts = BurstMaps::open().ok();
    let mut bindings = match &maps {
        Some(maps) => entries::bindings(&maps.read()?),
        None => tables.bindings(),
    };
    if let Some(routed) = &routed {
        bindings.extend(entries::bindings(&routed.read()?));
    }
    let (mut addresses, mut ways_out) = (Vec::new(), BTreeMap::new());
    for binding in bindings.into_values() {
        let mut counters = Counters::default();
        tables.add_counts(binding.address, &mut counters);
        if let Some(maps) = if binding.is_routed() { &routed } else { &maps } {
            maps.add_counts(binding.tag, &mut counters);
        }
        if let Some(bursts) = &bursts {
            bursts.add_counts(binding.address.into(), &mut counters);
        }
        let hop = host.ours.hop_to(binding.address);
        let mut way_out = None;
        if let Some(arrival) = hop.map(|hop| hop.interface) {
            // Addresses that the same rules select go the same way, so the kernel is asked once for them.
            let ruled = host.ruled_sources.iter().chain(host.ours.rules.iter().map(|rule| &rule.source));
            let rules = ruled.filter(|range| range.contains(&binding.address)).collect_vec();
            way_out = match ways_out.entry((binding.address.is_ipv4(), arrival, rules)) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => {
                    let outside = outsider(Family::of(binding.address));
                    *new.insert(match netlink.look_up(binding.address, outside, arrival).await {
                        Lookup::Forwarded(interface) => Some(interface),
                        Lookup::Local | Lookup::Refused(_) => None,
                    })
                }
            };
        }
        let proxies = host.ours.proxies_of(binding.address);
        addresses.push(Mapping {
            address: binding.address,
            prefix_length: binding.allocation().prefix_length(),
            backend: binding.backend,
            egress: binding.egress,
            egress_for: binding.egress_for.into_values().collect(),
            suspended: binding.suspended,
            filter: binding.filter,
            blocked_outbound_ports: binding.blocked_ports,
            limits: binding.limits,
            routed_to: hop.map(|hop| host.name_of(hop.interface)),
            leaves_by: way_out.map(|interface| host.name_of(interface)),
            announced_on: proxies.map(|proxy| host.name_of(proxy.interface)).collect(),
            counters,
        });
    }
    Ok(NodeMap { datapath, addresses })
}

fn table(map: &NodeMap) -> Table {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    table.set_header([
        "ADDRESS",
        "BACKEND",
        "EGRESS",
        "ADMITS",
        "FROM",
        "ROUTE",
        "ANNOUNCED",
        "IN",
        "OUT",
        "FAST-PATH",
        "DROPS",
    ]);
    table.add_rows(map.addresses.iter().map(row));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table
}

fn row(mapping: &Mapping) -> [String; 11] {
    let Mapping { filter, counters, .. } = mapping;
    let or = |text: String, otherwise: &str| if text.is_empty() { otherwise.into() } else { text };
    let allows = if mapping.suspended { "suspended".into() } else { filter.describe_ports() };
    let traffic = |paths: &Paths| {
        let total = paths.total();
        format!("{} ({} B)", total.packets, total.bytes)
    };
    [
        mapping.allocation().to_string(),
        mapping.describe_backend(),
        or(mapping.describe_egress(), "-"),
        allows,
        filter.describe_sources(),
        mapping.routed_to.clone().unwrap_or_else(|| "missing".into()),
        or(mapping.announced_on.join(","), "-"),
        traffic(&counters.inbound),
        traffic(&counters.outbound),
        format!("{} in, {} out", counters.inbound.shortcut.packets, counters.outbound.shortcut.packets),
        or(counters.drops.iter().map(|(reason, packets)| format!("{reason}={packets}")).join(","), "-"),
    ]
}
