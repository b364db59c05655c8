//! Keeps an attachment's Service from cozy-proxy, which would cut the workload off with it.

use mooring_api::{
    Reason,
    nat::{Announce, Entry, Role},
};
use strum::IntoEnumIterator;

use crate::{
    decision::{Context, Problem},
    index::{Attachment, FilterField, Link, Pod, Row, Service},
    neighbours,
};

/// Whether a Service may be delegated for these pods. Until their agent has reported, nobody knows
/// whether cozy-proxy runs. Other nodes are not waited for, as some never have an agent.
pub(super) fn check_new(cx: &Context, pods: &[&Row<Pod>]) -> Result<(), Problem> {
    if let Some(problem) = neighbours::cozy_proxy(cx) {
        return Err(problem);
    }
    let Some(first) = pods.first() else {
        let message = "no pod stands behind the endpoint yet; start the workload";
        return Err(Problem::new(Reason::WaitingForBackend, message));
    };
    if pods.iter().any(|pod| cx.index.nat_nodes.named(&pod.node).is_some_and(|it| it.serves())) {
        return Ok(());
    }
    let message = format!("waiting for a first report from the agent on node {}", first.node);
    Err(Problem::new(Reason::WaitingForNode, message))
}

/// Whether a delegated Service may stay. It does harm only where cozy-proxy has the workload's own
/// node, and cannot serve it as it is: one unfiltered IPv4 address that someone else announces.
pub(super) fn check_present(
    cx: &Context,
    attachment: &Attachment,
    service: &Row<Service>,
) -> Result<(), Problem> {
    let mut maps = cx.index.nat_maps.linked(&Link::Service(service.meta.key.clone()));
    let Some(map) = maps.find(|map| map.spec.role == Role::Active) else { return Ok(()) };
    let node = &map.spec.node_name;
    if !cx.index.nat_nodes.named(node).is_some_and(|it| it.has_cozy_proxy) {
        return Ok(());
    }
    let gives_way = |other: &Row<Service>| {
        other.is_rendered() && cx.index.seniority_of(service) < cx.index.seniority_of(other)
    };
    let fits = |entry: &Entry| match entry.service.uid == service.meta.uid {
        true => entry.address.is_ipv4() && entry.announce == Announce::None && !entry.suspended,
        false => cx.index.services.get(&map.service_of(entry)).is_none_or(gives_way),
    };
    if map.spec.addresses.iter().all(fits) && !FilterField::iter().any(|field| attachment.has(field)) {
        return Ok(());
    }
    Err(neighbours::cozy_proxy_on(node))
}
