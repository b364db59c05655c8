//! Whether a filter would allow the connection that `--from` and `--port` describe.

use std::{net::IpAddr, str::FromStr};

use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use mooring_api::{
    Family,
    filter::{Call, Filter, Method, PortRange, Refusal, describe_clients},
    keys::annotation::{ALLOW_ICMP, EXTRA_PORTS, SOURCE_RANGES, WHOLE_IP},
    range::parse_cidr,
};

use crate::{admin::finding::Finding, holding, tenant};

pub(super) const SUBJECT: &str = "Call";

/// What a client connects to.
#[derive(Clone, Copy, strum::Display)]
pub(in crate::admin) enum Target {
    #[strum(to_string = "echo")]
    Echo,
    #[strum(to_string = "{0}")]
    Port(PortRange),
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if ["echo", "ping", "icmp"].iter().any(|word| word.eq_ignore_ascii_case(text.trim())) {
            return Ok(Self::Echo);
        }
        let port = tenant::port(text).ok().filter(|entry| entry.is_plain() && entry.end_port.is_none());
        port.map(|entry| Self::Port(entry.range()))
            .ok_or("write one port from 1 to 65535, such as 443 or udp/53, or echo")
    }
}

/// What is left out is not checked.
#[derive(Clone, Copy, Default)]
pub(super) struct Connection {
    pub(super) from: Option<IpAddr>,
    pub(super) target: Option<Target>,
}

impl Connection {
    /// `how` says where the filter is changed.
    pub(super) fn check(self, address: IpAddr, filter: &Filter, how: &str) -> Option<Finding> {
        let refused = |reason, message: String| Some(Finding::broken(SUBJECT, reason, &message));
        let call = self.target.map(|target| match target {
            Target::Echo => Call::Echo,
            Target::Port(it) => Call::Port(it.protocol, it.port),
        });
        // With no port, it is enough that the client may call some.
        let rules = filter.rules.iter().map(|rule| Call::Port(rule.protocol, rule.port));
        let calls = call.map_or_else(|| rules.chain([Call::Other]).collect(), |call| vec![call]);
        let is_denied =
            |from| calls.iter().all(|&call| filter.judge(from, call) == Err(Refusal::SourceDenied));
        match (self.from, self.target.zip(call)) {
            (None, None) => None,
            (Some(from), _) if Family::of(from) != Family::of(address) => {
                let family = Family::of(from);
                let message = format!("{from} cannot call {address}; attach an {family} address for it");
                refused("WrongFamily", message)
            }
            (Some(from), _) if is_denied(from) => {
                refused("SourceDenied", format!("{from} is outside the source ranges; add it to them {how}"))
            }
            (_, Some((target, call))) if !filter.is_open(call) => {
                refused("PortClosed", format!("{target} is not among the open ports; open it {how}"))
            }
            (from, _) => {
                let call = call.unwrap_or(Call::Other);
                let from = from.map_or(describe_clients(filter.clients(call)), |from| from.to_string());
                let target = self.target.map_or(filter.describe_ports(), |target| target.to_string());
                let remap = match filter.delivered(call) {
                    delivered @ Call::Port(_, port) if delivered != call => {
                        format!(", and reaches port {port}")
                    }
                    _ => String::new(),
                };
                Some(Finding::ok(SUBJECT, format!("{target} from {from} is admitted{remap}")))
            }
        }
    }
}

/// What a Service says that it allows, for when no node can be asked.
pub(super) fn filter_of(service: &Service) -> Filter {
    let spec = service.spec.clone().unwrap_or_default();
    let annotation = |key| service.annotations().get(key).filter(|_| holding::is_delegated(service));
    let is_set = |key| annotation(key).is_some_and(|value| value == "true");
    let ports = spec.ports.iter().flatten();
    let ports = ports.map(|it| format!("{}/{}", it.protocol.as_deref().unwrap_or("TCP"), it.port));
    let older = service.annotations().get(SOURCE_RANGES).into_iter().flat_map(|list| list.split(','));
    let sources = spec.load_balancer_source_ranges.unwrap_or_else(|| older.map(String::from).collect());
    let extra = annotation(EXTRA_PORTS).into_iter().flat_map(|list| list.split(','));
    Filter {
        method: if is_set(WHOLE_IP) { Method::WholeIP } else { Method::PortList },
        ports: ports.filter_map(|text| text.parse().ok()).collect(),
        allow_icmp: is_set(ALLOW_ICMP),
        source_ranges: sources.iter().filter_map(|it| parse_cidr(it).ok()).collect(),
        rules: extra.filter_map(|text| text.parse().ok()).collect(),
    }
}
