//! The state of the ledger and of placement, as Prometheus metrics.

use std::{collections::BTreeSet, fmt::Debug, net::IpAddr};

use mooring_api::{Family, address::AddressPhase};
use prometheus::{GaugeVec, Registry, Result, opts, register_gauge_vec_with_registry};
use strum::VariantArray;

use crate::{
    decision::Context,
    index::{Class, Index, Row},
    provisioners::Block,
};

pub(crate) fn describe(cx: &Context, registry: &Registry) -> Result<()> {
    let available = describe_addresses(cx.index, registry)?;
    describe_classes(cx, &available, registry)?;

    let claims = gauge(registry, "mooring_claims", "IPAddressClaims in each phase.", &["phase"])?;
    cx.index.claims.peek_all().for_each(|claim| claims.with_label_values(&[phase(claim.status.phase)]).inc());
    let attachments =
        gauge(registry, "mooring_attachments", "EndpointAttachments in each phase.", &["phase"])?;
    for attachment in cx.index.attachments.peek_all() {
        attachments.with_label_values(&[phase(attachment.status.phase)]).inc();
    }

    let maps = gauge(registry, "mooring_natmaps", "NATMaps on each node.", &["node", "role", "programmed"])?;
    for map in cx.index.nat_maps.peek_all() {
        let role = map.spec.role.to_string();
        let programmed = map.is_confirmed && map.spec.addresses.iter().all(|it| map.has_programmed(it));
        maps.with_label_values(&[&map.spec.node_name, &role, &programmed.to_string()]).inc();
    }
    Ok(())
}

/// Registers the gauges of IPAddresses, and returns the addresses that are Available.
fn describe_addresses(index: &Index, registry: &Registry) -> Result<BTreeSet<IpAddr>> {
    let labels = ["address", "class", "namespace", "claim", "attached", "user_kind"];
    let info =
        gauge(registry, "mooring_address_info", "Each IPAddress, with the claim that it names.", &labels)?;
    let labels = ["class", "phase"];
    let phases =
        gauge(registry, "mooring_class_addresses", "IPAddresses of each class in each phase.", &labels)?;
    for class in index.classes.all() {
        for &each in AddressPhase::VARIANTS {
            phases.with_label_values(&[class.meta.key.name(), &phase(Some(each))]).set(0.0);
        }
    }
    let mut available = BTreeSet::new();
    for address in index.addresses.peek_all() {
        let class = address.class.name();
        phases.with_label_values(&[class, &phase(address.status.phase)]).inc();
        let Ok(ip) = address.ip else { continue };
        if address.status.phase == Some(AddressPhase::Available)
            && index.address_of(ip).is_some_and(|it| it.is_available())
        {
            available.insert(ip);
        }
        let (namespace, claim) = address.claim.as_ref().map_or(("", ""), |key| (key.namespace(), key.name()));
        let attached = address.user().is_some().to_string();
        let kind = address.status.associated_to.as_ref().map_or("", |user| &user.kind);
        info.with_label_values(&[&ip.to_string(), class, namespace, claim, &attached, kind]).set(1.0);
    }
    Ok(available)
}

fn describe_classes(cx: &Context, available: &BTreeSet<IpAddr>, registry: &Registry) -> Result<()> {
    let labels = ["class", "family"];
    let usable =
        gauge(registry, "mooring_class_usable_addresses", "Addresses in a class's ranges.", &labels)?;
    let free = gauge(registry, "mooring_class_free_addresses", "Those that a new claim could get.", &labels)?;
    for class in cx.index.classes.all() {
        for family in Family::ALL {
            let Some((size, taken)) = use_of(cx, class, family, available) else { continue };
            let labels = [class.meta.key.name(), &family.to_string()];
            usable.with_label_values(&labels).set(size);
            free.with_label_values(&labels).set(size - taken as f64);
        }
    }
    Ok(())
}

/// The size of the class's ranges of one family, and how much of them is reserved or shown by a Service.
fn use_of(
    cx: &Context,
    class: &Row<Class>,
    family: Family,
    available: &BTreeSet<IpAddr>,
) -> Option<(f64, usize)> {
    let index = cx.index;
    let blocks = class.valid_parameters()?.blocks(cx);
    let mut taken = BTreeSet::new();
    for block in blocks.iter().filter(|block| block.range.family() == family) {
        let first = block.range.first();
        let last = block.range.last();
        let is_taken = |ip| block.gives(ip) && !available.contains(&ip);
        let known = index.addresses.ips_between(first, last).chain(index.services.ips_between(first, last));
        taken.extend(known.filter(|&ip| is_taken(ip)));
    }
    let size = Block::size(blocks, family);
    (size > 0).then_some((size as f64, taken.len()))
}

/// An object that has no phase yet is pending.
fn phase(phase: Option<impl Debug>) -> String {
    phase.map_or("Pending".into(), |phase| format!("{phase:?}"))
}

fn gauge(registry: &Registry, name: &str, help: &str, labels: &[&str]) -> Result<GaugeVec> {
    register_gauge_vec_with_registry!(opts!(name, help), labels, registry)
}
