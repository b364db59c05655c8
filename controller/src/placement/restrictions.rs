//! An address's blocked ports and rate limits: its class's, unless an admin has overridden them for its holder.

use std::net::IpAddr;

use itertools::Itertools;
use mooring_api::{filter::PortRange, nat::NATMapSpec, restrictions::Limits};

use crate::decision::Context;

pub(super) fn of(cx: &Context, ip: IpAddr, namespace: &str) -> (Vec<PortRange>, Limits) {
    let class = cx.index.class_of(ip);
    let overrides = cx.index.address_of(ip).and_then(|address| address.overrides.as_deref());
    let overrides = overrides.filter(|it| it.namespace.trim().eq_ignore_ascii_case(namespace));
    let blocked = overrides.and_then(|it| it.blocked_outbound_ports.as_ref());
    (
        blocked.or(class.map(|class| &class.blocked_outbound_ports)).cloned().unwrap_or_default(),
        overrides.and_then(|it| it.limits).or(class.map(|class| class.limits)).unwrap_or_default(),
    )
}

/// The end of the message that tells a tenant where an address is served.
pub(super) fn describe(map: &NATMapSpec, limits: Limits) -> String {
    let blocked = map.blocked_outbound_ports();
    let limited = (!limits.is_empty()).then(|| format!("; limited to {limits}"));
    let blocked = (!blocked.is_empty()).then(|| format!("; outbound {} blocked", blocked.iter().join(",")));
    limited.into_iter().chain(blocked).collect()
}
