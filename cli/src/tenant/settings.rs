//! An attachment's settings: reading them from the command line, and comparing old ones with new.

use anyhow::Context;
use ipnet::IpNet;
use itertools::{Itertools, iproduct};
use mooring_api::{
    attachment::{EndpointAttachment, EndpointAttachmentSpec, LoadBalancer},
    egress::EgressRule,
    filter::{Call, Filter, InvalidRule, Method, PortRange, PortRule, Protocol, describe_clients},
    range::parse_cidr,
};
use serde_json::{Value, json};

use crate::{change::Step, output};

/// Ports are TCP unless a protocol stands before or, as for Docker, after them.
fn with_protocol(text: &str) -> String {
    let (ports, ranges) = text.split_at(text.find('@').unwrap_or(text.len()));
    match ports.split_once('/') {
        Some((ports, protocol)) if protocol.trim().parse::<Protocol>().is_ok() => {
            format!("{protocol}/{ports}{ranges}")
        }
        Some(_) => text.into(),
        None => format!("tcp/{text}"),
    }
}

pub(crate) fn port(text: &str) -> Result<PortRule, String> {
    with_protocol(text).parse().map_err(|error| match error {
        InvalidRule::Ports(_) if parse_cidr(text).is_ok() => {
            "give clients after a port, each with its own @, as 22@192.0.2.0/24@198.51.100.0/24".into()
        }
        InvalidRule::Ports(_) => "write a port from 1 to 65535, such as 443, udp/51820 or 30000-30100".into(),
        other => other.to_string(),
    })
}

pub(super) fn egress_rule(text: &str) -> Result<EgressRule, String> {
    text.parse().or_else(|_| with_protocol(text).parse()).map_err(|error| match error {
        InvalidRule::Range(error) => error.to_string(),
        _ => "write a port, a protocol or a CIDR, such as tcp/25, udp, 192.0.2.0/24 or tcp/25@192.0.2.0/24"
            .into(),
    })
}

/// One plain TCP port goes in `ports`, which Cozystack's schema has too.
pub(super) fn add(settings: &mut LoadBalancer, entry: PortRule) {
    if entry.is_plain() && entry.protocol == Protocol::Tcp && entry.end_port.is_none() {
        settings.ports.push(entry.port);
    } else {
        settings.extra_ports.push(entry);
    }
}

/// With no check. A load-balanced attachment that lists no port has all of its Service's, and counts as whole.
pub(super) fn filter(settings: &LoadBalancer) -> Filter {
    let method =
        settings.method.unwrap_or(if settings.ports.is_empty() { Method::WholeIP } else { Method::PortList });
    let listed = settings.ports.iter().map(|&port| PortRange::new(Protocol::Tcp, port, port));
    let (plain, rules): (Vec<_>, Vec<_>) =
        settings.extra_ports.iter().cloned().sorted().partition(PortRule::is_plain);
    Filter {
        method,
        ports: listed.chain(plain.iter().map(PortRule::range)).sorted().collect(),
        allow_icmp: settings.method.is_some() && settings.allow_icmp.unwrap_or(true),
        source_ranges: settings.source_ranges.iter().filter_map(|text| parse_cidr(text).ok()).collect(),
        rules,
    }
}

/// The settings of an attachment that has an address of its own.
pub(super) fn of(spec: &EndpointAttachmentSpec) -> anyhow::Result<&LoadBalancer> {
    spec.load_balancer.as_ref().context("the attachment has no loadBalancer; detach it, and attach it again")
}

/// The merge patch from one spec to another.
pub(super) fn patch(old: &EndpointAttachmentSpec, new: &EndpointAttachmentSpec) -> Value {
    let mut spec = json!(new);
    null_removed(&json!(old), &mut spec);
    json!({ "spec": spec })
}

/// A merge patch keeps each field that it does not set to null.
fn null_removed(old: &Value, new: &mut Value) {
    if let (Value::Object(old), Value::Object(new)) = (old, new) {
        for (field, value) in old {
            null_removed(value, new.entry(field).or_insert(Value::Null));
        }
    }
}

/// Says what changes to attachments let in that was kept out on purpose.
pub(super) fn warn_of_widening(steps: &[Step]) {
    for (old, new) in steps.iter().filter_map(Step::before_and_after::<EndpointAttachment>) {
        let (Some(old), Some(new)) = (&old.spec.load_balancer, &new.spec.load_balancer) else { continue };
        for widening in widenings(&filter(old), &filter(new)) {
            output::note(&format!("Warning: {widening}."));
        }
    }
}

fn widenings(old: &Filter, new: &Filter) -> Vec<String> {
    let has_more_clients = |call| {
        let before = IpNet::aggregate(&old.clients(call).to_vec());
        let is_new = |range: &IpNet| !before.iter().any(|it| it.contains(range));
        !before.is_empty() && (new.clients(call).is_empty() || new.clients(call).iter().any(is_new))
    };
    let clients = |call| {
        format!(
            "{}, and not only to {}",
            describe_clients(new.clients(call)),
            describe_clients(old.clients(call))
        )
    };
    let mut said = Vec::new();
    if new.is_open(Call::Other) && !old.is_open(Call::Other) {
        said.push("this opens every protocol and port".into());
    } else if new.is_open(Call::Echo) && !old.is_open(Call::Echo) {
        said.push("this lets ping in; --no-ping keeps it out".into());
    }
    if has_more_clients(Call::Other) {
        said.push(format!("this opens the address to {}; --from limits its clients", clients(Call::Other)));
    }
    let rules = || old.rules.iter().chain(&new.rules).map(PortRule::range);
    let edges = rules()
        .chain(old.ports.clone())
        .chain(new.ports.clone())
        .flat_map(|it| [it.port, it.last().saturating_add(1)]);
    let edges = edges.sorted().dedup().collect_vec();
    let widened = iproduct!(rules(), edges).filter(|(range, port)| range.contains(range.protocol, *port));
    let widened = widened.map(|(range, port)| (range, Call::Port(range.protocol, port)));
    let widened =
        widened.filter(|&(_, call)| old.is_open(call) && new.is_open(call) && has_more_clients(call));
    said.extend(widened.map(|(range, call)| format!("this opens {range} to {}", clients(call))).unique());
    said
}
