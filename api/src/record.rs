//! The annotation in which a claim or an attachment records its addresses: `NAMESPACE/NAME=IP,IP`.
//!
//! Tenants can write it, so it only ever narrows what an object may get.

use std::net::IpAddr;

use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::{Family, keys::annotation, routed::Allocation};

/// At most one address of each family. A copy under another name or namespace has none.
pub fn read(metadata: &ObjectMeta) -> Vec<IpAddr> {
    let text = metadata.annotations.as_ref().and_then(|all| all.get(annotation::ADDRESSES));
    let text = text.map_or("", String::as_str);
    let own = [&metadata.namespace, &metadata.name].map(|part| part.as_deref().unwrap_or_default()).join("/");
    let list = match text.split_once('=') {
        Some((holder, list)) if holder.trim().eq_ignore_ascii_case(&own) => list,
        Some(_) => "",
        None => text,
    };
    let addresses = list.split(',').filter_map(|text| text.parse().ok()).map(Allocation::first);
    addresses.unique_by(|&ip| Family::of(ip)).sorted().collect()
}

/// The annotation's value for `holder`, which is `NAMESPACE/NAME`.
pub fn write(holder: impl std::fmt::Display, addresses: &[IpAddr]) -> Option<String> {
    (!addresses.is_empty()).then(|| format!("{holder}={}", addresses.iter().sorted().join(",")))
}
