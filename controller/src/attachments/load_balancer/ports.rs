//! The ports of an attachment's Service.

use itertools::Itertools;
use k8s_openapi::{api::core::v1::ServicePort, apimachinery::pkg::util::intstr::IntOrString};
use mooring_api::{
    Reason,
    attachment::{EndpointAttachmentSpec, LoadBalancer, PLACEHOLDER_PORT},
    filter::{Filter, Method, PortRange, PortRule, Protocol},
    range::parse_cidr,
};

use crate::{
    attachments::{
        endpoint::{Endpoint, port},
        member::Stop,
    },
    decision::Problem,
    placement,
};

pub(super) struct Ports {
    /// For its `spec.ports`.
    pub listed: Vec<ServicePort>,
    /// For its annotation of extra ports.
    pub extra: Vec<PortRule>,
}

pub(super) fn of(
    spec: &EndpointAttachmentSpec,
    asked: &LoadBalancer,
    endpoint: Endpoint,
) -> Result<Ports, Stop> {
    let nothing = |why: String| Stop::Withdraw(endpoint.nothing_to_publish(&why));
    endpoint.check_selector().map_err(Stop::Withdraw)?;
    let is_asked = |port: &&ServicePort| asked.ports.iter().any(|&number| port.port == i32::from(number));
    let mut listed = match (endpoint.ports(), &asked.ports[..], asked.method) {
        (_, [], Some(Method::PortList)) => Vec::new(),
        (None, [], Some(Method::WholeIP)) => vec![port(Protocol::Tcp, PLACEHOLDER_PORT)],
        (None, numbers, _) => numbers.iter().sorted().map(|&number| port(Protocol::Tcp, number)).collect(),
        (Some(offered), [], _) => offered.into(),
        (Some(offered), ..) => offered.iter().filter(is_asked).cloned().collect(),
    };
    let mut extra = asked.extra_ports.clone();
    if let Some(method) = asked.method {
        let mut plain = listed.iter().filter_map(range).map(PortRule::from).collect_vec();
        let source_ranges =
            asked.source_ranges.iter().filter_map(|text| parse_cidr(text).ok()).unique().collect();
        let filter = Filter { method, source_ranges, ..Filter::default() };
        filter
            .with_entries(plain.iter().chain(&extra).cloned())
            .map_err(|it| Stop::Wait(placement::contradiction(&it, true)))?;
        // Under cozy-proxy a target port is ignored, and Cozystack's applications count on that.
        if let Some(offered) = endpoint.ports().filter(|_| spec.plain_kind().is_some()) {
            plain.retain(|port| !extra.iter().any(|entry| entry.range().overlaps(&port.range())));
            plain.iter_mut().chain(&mut extra).try_for_each(|entry| aim(entry, offered)).map_err(|why| {
                Stop::Wait(Problem::new(Reason::InvalidFilter, format!("{} {why}", endpoint.title())))
            })?;
            extra.extend(plain.into_iter().filter(|entry| !entry.is_plain()));
        }
    }
    // A Service needs a port and each one is admitted, so take one that is admitted anyway.
    if listed.is_empty() && asked.ports.is_empty() {
        listed.extend(asked.extra_ports.first().map(|extra| port(extra.protocol, extra.port)));
    }
    match endpoint.ports() {
        _ if !listed.is_empty() => Ok(Ports { listed, extra }),
        None => Err(nothing("lists no ports of its own; set ports, or method WholeIP".into())),
        Some(offered) => Err(nothing(format!(
            "has only the ports {}; list some of those",
            offered.iter().map(|it| it.port).join(", ")
        ))),
    }
}

/// Leads an entry for one of the Service's ports to that port's target, unless it names its own.
fn aim(entry: &mut PortRule, offered: &[ServicePort]) -> Result<(), String> {
    let public = entry.range();
    let port = offered.iter().find(|port| entry.target_port.is_none() && range(port) == Some(public));
    match port.and_then(|port| port.target_port.as_ref()) {
        Some(IntOrString::Int(target)) => {
            entry.target_port = u16::try_from(*target).ok().filter(|&it| it != public.port)
        }
        Some(IntOrString::String(name)) => {
            return Err(format!(
                "leads {public} to a port named {name:?}; list it in extraPorts with that port's number as its targetPort"
            ));
        }
        None => {}
    }
    Ok(())
}

fn range(port: &ServicePort) -> Option<PortRange> {
    PortRange::try_from(port).ok()
}
