//! `preflight`: whether Mooring can work in this cluster and, once it is installed, what taking over
//! from cozy-proxy would change and what going back would lose.

use anyhow::Result;
use itertools::Itertools;
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use mooring_api::{
    Reason,
    filter::Method,
    keys::{COZY_PROXY_TABLE, annotation},
    nat::{Announce, NATMap, Role},
};
use serde_json::json;

use super::{
    doctor::{self, NodeState},
    drift::{self, Desired},
    explain::needs_local_policy,
    finding::{self, Finding, State},
    path,
    survey::Survey,
};
use crate::{
    cluster::{self, Cluster},
    holding,
    output::{self, Output},
    progress,
};

const CLIENTS_ON_OTHER_NODES: &str = "after the takeover, a pod's call to a public address on another node leaves \
    the pod network with its node's address, which sourceRanges then filters by; check that the router sends such a \
    call back, and that Talos's KubeSpan, which drops the reply, is off";

#[derive(clap::Args)]
pub(crate) struct Preflight {
    /// The namespace that Mooring is or will be installed in [default: the installed release's, or mooring-system]
    #[arg(long, value_parser = cluster::name, value_name = "NAME")]
    release_namespace: Option<String>,
}

impl Preflight {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        let survey = Survey::read(cluster, self.release_namespace.as_deref()).await?;
        let is_installed = survey.may_be_installed();
        let mut findings =
            if is_installed { doctor::of_cluster(cluster, &survey).await? } else { survey.findings() };
        if survey.has_cozy_proxy() {
            findings.push(Finding::warning("cozy-proxy", "ClientsOnOtherNodes", CLIENTS_ON_OTHER_NODES));
        }
        let takeover = match is_installed {
            true => holding::if_installed(takeover(cluster, &survey).await)?,
            false => Vec::new(),
        };
        let step = match (is_installed, takeover.is_empty()) {
            (false, _) => "the install",
            (true, false) => "a takeover",
            (true, true) => "an upgrade",
        };
        findings.extend(takeover);
        output.show(&json!({ "findings": findings }), || {
            finding::print(&findings)?;
            output::line("")?;
            output::line(&match (is_installed, finding::conclude(&findings)) {
                (true, Ok(())) => format!("Nothing stands in the way of {step}."),
                (true, Err(_)) => format!("Fix what is broken before {step}."),
                (false, Ok(())) => {
                    format!("Nothing stands in the way of {step}. Run this again before a takeover.")
                }
                (false, Err(_)) => {
                    format!("Fix what is broken before {step}, or install with the values named.")
                }
            })
        })?;
        finding::conclude(&findings)
    }
}

/// Compares what the agents would serve with what cozy-proxy does. Finds nothing where none runs.
async fn takeover(cluster: &Cluster, survey: &Survey) -> Result<Vec<Finding>> {
    let scope = cluster.chosen_namespace.as_deref();
    let (nodes, maps, services) = tokio::try_join!(
        doctor::node_states(cluster, survey),
        cluster.list::<NATMap>(),
        cluster.list_in::<Service>(scope)
    )?;
    let is_table = |finding: &Finding| finding.reason.as_deref() == Some(COZY_PROXY_TABLE);
    if !survey.has_cozy_proxy() && !nodes.iter().any(|node| node.findings().iter().any(is_table)) {
        return Ok(Vec::new());
    }
    let active = drift::desired(maps.iter().filter(|map| map.spec.role == Role::Active));
    let by_service = active.into_group_map_by(|desired| Some(desired.entry.service.uid.clone()));
    let delegated = services.iter().filter(|it| holding::is_delegated(it) && !holding::shown(it).is_empty());
    let changes = delegated
        .map(|it| of_service(it, by_service.get(&it.uid()).map_or(&[], Vec::as_slice)))
        .collect_vec();
    let unchanged = changes.iter().filter(|findings| findings.is_empty()).count();

    let mut findings = nodes.iter().flat_map(of_node).collect_vec();
    findings
        .push(Finding::ok("Services", format!("{unchanged} of {} would see no difference", changes.len())));
    findings.extend(changes.into_iter().flatten());
    Ok(findings)
}

fn of_node(node: &NodeState) -> Vec<Finding> {
    let mut findings = node.findings();
    // Here the table is what is expected, and its message says how the agent would differ from it.
    for table in findings.iter_mut().filter(|finding| finding.reason.as_deref() == Some(COZY_PROXY_TABLE)) {
        if !table.fix.as_ref().is_some_and(|report| report.contains("would fail")) {
            table.state = State::Warning;
        }
    }
    if findings.is_empty() {
        findings.push(Finding::ok(&node.name, "has no cozy-proxy table, so Mooring serves it"));
    }
    findings
}

/// cozy-proxy serves a Service's first IPv4 address, on every node, and knows only `wholeIP`, `allowICMP` and ports.
fn of_service(service: &Service, served: &[Desired]) -> Vec<Finding> {
    let subject = path(service);
    let first = holding::shown(service).into_iter().find(std::net::IpAddr::is_ipv4);
    let is_unplaced = first.is_some_and(|first| served.iter().all(|desired| desired.entry.address != first));
    match progress::of_service(service) {
        Some(obstacle) if obstacle.is(&[Reason::WaitingForBackend]) => return Vec::new(),
        Some(obstacle) if is_unplaced || obstacle.stops_traffic() => {
            let message = format!("would lose its traffic: {}", obstacle.message);
            return vec![Finding::broken(&subject, obstacle.reason, &message)];
        }
        None if is_unplaced => {
            let message = "would lose its traffic, as no NATMap lists it; check the controller, and the chart's placement.serviceProxyName";
            return vec![Finding::broken(&subject, Reason::WaitingForNode, message)];
        }
        _ => {}
    }
    let mut findings = Vec::new();
    for &Desired { entry, map } in served {
        let address = entry.address;
        findings.extend(needs_local_policy(&subject, service, entry));
        let mut differs = |holds: bool, reason: &str, takeover: String, rollback: &str| {
            if holds {
                let message = format!("with Mooring {takeover}. A rollback {rollback}");
                findings.push(Finding::warning(&subject, reason, &message));
            }
        };
        if Some(address) != first {
            differs(true, "UnservedByCozyProxy", format!("{address} is served"), "stops it");
            continue;
        }
        let ipv4 = map.spec.addresses.iter().filter(|other| other.address.is_ipv4());
        let others = ipv4.filter(|other| other.address != address).count();
        let extra_ports = service.annotations().get(annotation::EXTRA_PORTS);
        let has_extra_ports = entry.filter.method == Method::PortList
            && extra_ports.is_some_and(|ports| !ports.trim().is_empty());
        let sources = entry.filter.describe_sources();
        let ports = entry.filter.describe_ports();
        let change = format!("{address} shares its workload with {others} more");
        differs(others > 0, "SeveralAddresses", change, "keeps only one of them");
        let change = format!("nothing leaves from {address}");
        differs(others == 0 && !entry.egress, "NoEgress", change, "sends from it again");
        let change = format!("only {sources} may call {address}");
        differs(!entry.filter.source_ranges.is_empty(), "SourceRanges", change, "admits anyone");
        differs(has_extra_ports, "ExtraPorts", format!("{address} admits {ports}"), "closes the extra ports");
        let change = format!("{address} remaps or narrows ports");
        differs(!entry.filter.rules.is_empty(), "PortRules", change, "does neither");
        let change = format!("chosen flows leave from {address}");
        differs(!entry.egress_for.is_empty(), "EgressFor", change, "ignores that choice");
        let is_restricted = !entry.blocked_outbound_ports.is_empty() || entry.limits != Default::default();
        differs(
            is_restricted,
            "Restrictions",
            format!("{address} has blocked ports or limits"),
            "lifts them",
        );
        differs(entry.suspended, "Suspended", format!("{address} is suspended"), "lets its traffic flow");
        let change = format!("the agent announces {address}");
        differs(entry.announce != Announce::None, "OwnAnnouncement", change, "leaves it unannounced");
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admin::fixtures::{nat_map, service};

    fn verdicts(service: &Service, maps: &[NATMap]) -> Vec<(State, String)> {
        let findings = of_service(service, &drift::desired(maps).collect_vec());
        findings.into_iter().map(|finding| (finding.state, finding.reason.unwrap())).collect()
    }

    #[test]
    fn only_what_cozy_proxy_does_otherwise_is_named() {
        let mut service = service();
        let mut map = nat_map();
        let warnings = ["SourceRanges", "OwnAnnouncement"].map(|reason| (State::Warning, reason.into()));
        assert_eq!(verdicts(&service, &[map.clone()]), warnings);
        map.spec.addresses[0].announce = Announce::None;
        map.spec.addresses[0].filter.source_ranges.clear();
        assert_eq!(verdicts(&service, &[map.clone()]), []);
        let mut restricted = map.clone();
        restricted.spec.addresses[0].blocked_outbound_ports.push("tcp/25".parse().unwrap());
        restricted.spec.addresses[0].egress_for.push("tcp/25".parse().unwrap());
        let warnings = ["EgressFor", "Restrictions"].map(|reason| (State::Warning, reason.into()));
        assert_eq!(verdicts(&service, &[restricted]), warnings);
        assert_eq!(verdicts(&service, &[]), [(State::Broken, "WaitingForNode".into())]);
        service.spec.as_mut().unwrap().external_traffic_policy = Some("Cluster".into());
        assert_eq!(verdicts(&service, &[map]), [(State::Broken, "TrafficPolicyNotLocal".into())]);
    }
}
