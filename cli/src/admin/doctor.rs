//! `doctor`: checks the controller, the neighbours, the classes, every node and every address.

use std::collections::HashMap;

use anyhow::Result;
use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Service};
use kube::{ResourceExt, api::ListParams};
use mooring_api::{
    Reason,
    address::{AddressPhase, IPAddress},
    inspect::NodeMap,
    keys::CONTROLLER_LEASE,
    nat::{NATConfig, NATMap, NATNode, NATNodeStatus},
    range::parse_address,
};
use serde_json::json;

use super::{
    agents::{Agents, FIND_PODS, Reply, never_reported},
    classes::{Class, usage},
    count, drift,
    finding::{self, Finding, State},
    path,
    survey::Survey,
};
use crate::{
    cluster::{Cluster, NotInstalled},
    holding::{Inventory, if_installed, key},
    output::Output,
};

/// The most findings of one kind that are listed.
const SHOWN: usize = 10;
/// How far this machine's clock may be from the controller's.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(5);
const SLOW_WITHDRAWAL: SignedDuration = SignedDuration::from_secs(60);

/// A Linux node, with its agent's report and its kernel's map.
pub(super) struct NodeState {
    pub(super) name: String,
    report: Option<NATNodeStatus>,
    kernel: Reply<NodeMap>,
}

pub(super) async fn node_states(cluster: &Cluster, survey: &Survey) -> Result<Vec<NodeState>> {
    let reports = cluster.list::<NATNode>().await?;
    let replies = Agents::new(cluster).get_all(&reports, "/map").await?;
    let mut known: HashMap<_, _> =
        reports.into_iter().zip(replies).map(|(it, reply)| (it.name_any(), (it.status, reply))).collect();
    let node = |name: String| {
        let (report, kernel) =
            known.remove(&name).unwrap_or_else(|| (None, Err(never_reported(&name, &name))));
        NodeState { name, report, kernel }
    };
    Ok(survey.agent_nodes().map(ResourceExt::name_any).map(node).collect())
}

impl NodeState {
    /// What is wrong with the node or its agent.
    pub(super) fn findings(&self) -> Vec<Finding> {
        let problems = self.report.iter().flat_map(|report| drift::problems(&self.name, report));
        self.kernel.as_ref().err().cloned().into_iter().chain(problems).collect()
    }
}

pub(crate) async fn doctor(cluster: &Cluster, output: Output) -> Result<()> {
    let findings = check(cluster).await?;
    output.show(&json!({ "findings": findings }), || finding::print(&findings))?;
    finding::conclude(&findings)
}

pub(super) async fn check(cluster: &Cluster) -> Result<Vec<Finding>> {
    let named = ListParams::default().fields(&format!("metadata.name={CONTROLLER_LEASE}"));
    let (leases, inventory) = tokio::try_join!(cluster.list_where(named), Inventory::read(cluster, None))?;
    let addresses = if_installed(cluster.list().await)?;
    let survey = Survey::read(cluster, None).await?;
    let mut findings = vec![controller(&leases, Timestamp::now())];
    let mut obstacles = of_cluster(cluster, &survey).await?;
    obstacles.retain(|finding| finding.state != State::Ok);
    if obstacles.is_empty() {
        findings.push(Finding::ok("Cluster", "no neighbour stands in the way"));
    }
    findings.extend(obstacles);
    let all_classes = if_installed(Class::read_all(cluster).await)?;
    findings.extend(classes(&all_classes, &addresses));
    findings
        .extend(inventory.services.iter().filter_map(|it| kept_from_claims(it, &all_classes)).take(SHOWN));
    match cluster.list::<NATMap>().await {
        Err(error) if error.is::<NotInstalled>() => {
            findings.push(Finding::ok("Nodes", "placement is switched off"))
        }
        maps => findings.extend(nodes(&node_states(cluster, &survey).await?, &maps?, Timestamp::now())),
    }
    findings.extend(holdings(&inventory, &addresses));
    Ok(findings)
}

/// What the survey finds, and what else the controller reports of the cluster as a whole.
pub(super) async fn of_cluster(cluster: &Cluster, survey: &Survey) -> Result<Vec<Finding>> {
    let mut findings = survey.findings();
    let configs = if_installed(cluster.list::<NATConfig>().await)?;
    for problem in configs.iter().flat_map(|config| &config.status).flat_map(|status| &status.problems) {
        let is_warning = problem.reason.parse() == Ok(Reason::WaitingForTakeover);
        let finding = if is_warning { Finding::warning } else { Finding::broken };
        let finding = finding("Cluster", &problem.reason, &problem.message);
        if !findings.iter().any(|known| known.message == finding.message) {
            findings.push(finding);
        }
    }
    Ok(findings)
}

fn controller(leases: &[Lease], now: Timestamp) -> Finding {
    let leader = leases.iter().filter_map(|lease| lease.spec.as_ref()).find_map(|spec| {
        let term = SignedDuration::from_secs(spec.lease_duration_seconds?.into());
        let is_renewed = now.duration_since(spec.renew_time.as_ref()?.0) < term + CLOCK_SKEW;
        spec.holder_identity.as_ref().filter(|holder| is_renewed && !holder.is_empty())
    });
    let message = match leader {
        Some(leader) => return Finding::ok("Controller", format!("{leader} leads")),
        None if leases.is_empty() => "none has ever run in this cluster",
        None => "no replica renews its Lease, so traffic flows as it is and nothing changes",
    };
    Finding::broken("Controller", "ControllerDown", message).with_fix(FIND_PODS)
}

/// The findings, cut short; or, if there are none, that all is well.
fn group(subject: &str, mut findings: Vec<Finding>, all_well: String) -> Vec<Finding> {
    findings.sort_by_key(|finding| finding.state != State::Broken);
    if findings.len() > SHOWN {
        let more = findings.split_off(SHOWN).len();
        findings.push(Finding::warning(subject, "More", &format!("{more} further findings are not shown")));
    } else if findings.is_empty() {
        findings.push(Finding::ok(subject, all_well));
    }
    findings
}

fn kept_from_claims(service: &Service, classes: &[Class]) -> Option<Finding> {
    let listed = service.spec.as_ref()?.external_ips.iter().flatten().filter_map(|it| parse_address(it).ok());
    let (ip, class) = listed
        .cartesian_product(classes)
        .find(|(ip, class)| class.obstacle().is_none() && class.holds(*ip))?;
    let message = format!(
        "Service {} lists {ip} in externalIPs, so no claim gets it; remove it there, or leave it out of the class",
        path(service)
    );
    let subject = format!("Class {}", class.object.name_any());
    Some(Finding::warning(&subject, Reason::AddressesInUse, &message))
}

fn classes(classes: &[Class], addresses: &[IPAddress]) -> Vec<Finding> {
    let subject = |name: &str| format!("Class {name}");
    let refused = classes
        .iter()
        .filter_map(|it| Some(Finding::blocked(&subject(&it.object.name_any()), &it.obstacle()?)));
    let uses = classes.iter().flat_map(|class| usage(class, addresses, &[]));
    let full = uses.filter_map(|it| {
        let (free, size) = it.free.zip(it.size).filter(|&(free, size)| size > 0 && free <= size / 10)?;
        let message = format!(
            "{free} of {size} {} addresses are free, and {} are Released; add a range, or free those",
            it.family, it.released
        );
        let reason = if free == 0 { "PoolExhausted" } else { "PoolNearlyFull" };
        Some(Finding::warning(&subject(&it.class), reason, &message))
    });
    let mut findings = refused.chain(full).collect_vec();
    let defaults =
        classes.iter().filter(|class| class.is_default()).map(|class| class.object.name_any()).collect_vec();
    match defaults.len() {
        0 => {
            let message = "a claim must name its class; mark one as the default";
            findings.push(Finding::warning("Classes", Reason::NoDefaultClass, message));
        }
        1 => {}
        _ => {
            let message = format!("{} are each the default; unmark all but one", defaults.join(" and "));
            findings.push(Finding::broken("Classes", Reason::MultipleDefaultClasses, &message));
        }
    }
    group("Classes", findings, format!("{} accepted, with room", count(classes.len(), "class")))
}

fn nodes(states: &[NodeState], maps: &[NATMap], now: Timestamp) -> Vec<Finding> {
    let by_node = maps.iter().into_group_map_by(|map| &map.spec.node_name);
    let mut problems = Vec::new();
    let mut findings = Vec::new();
    for node @ NodeState { name, kernel, .. } in states {
        let own = node.findings();
        let maps = by_node.get(name).map_or(&[][..], Vec::as_slice);
        // A broken node explains its own drift.
        if let (Ok(kernel), Ok(())) = (kernel, finding::conclude(&own)) {
            findings.extend(drift::of_node(name, maps, &kernel.addresses));
        }
        problems.extend(own);
        let withdrawals = maps.iter().flat_map(|map| &map.spec.withdrawing);
        for it in withdrawals.filter(|it| now.duration_since(it.since.0) > SLOW_WITHDRAWAL) {
            let message = format!(
                "{} waits for this node to let go of it; start its agent, or delete the Node if it is gone",
                it.address
            );
            findings.push(Finding::broken(name, Reason::WithdrawalPending, &message));
        }
    }
    let versions =
        states.iter().filter_map(|it| Some(&it.report.as_ref()?.version)).sorted().dedup().collect_vec();
    if versions.len() > 1 {
        let message = format!("the agents run {}; let the upgrade finish", versions.iter().join(" and "));
        findings.push(Finding::warning("Nodes", "MixedVersions", &message));
    }
    // Drift may concern thousands of addresses, and is cut short. A node's own problems never are.
    if problems.is_empty() || !findings.is_empty() {
        let all_well = format!("{} answered, with no problem and no drift", count(states.len(), "agent"));
        problems.extend(group("Nodes", findings, all_well));
    }
    problems
}

/// A conflict or a loss is the admin's to fix. A tenant's address that does not work is only a warning.
fn holdings(inventory: &Inventory, addresses: &[IPAddress]) -> Vec<Finding> {
    let troubled = addresses.iter().filter_map(|address| {
        let (reason, message) = match address.status.as_ref()?.phase? {
            AddressPhase::Conflict => {
                (Reason::AddressConflict, "a Service shows it without holding its claim")
            }
            AddressPhase::Lost => (Reason::AddressLost, "the reservation behind it has vanished"),
            _ => return None,
        };
        let ip = &address.spec.address;
        Some(Finding::broken(ip, reason, message).with_fix(format!("kubectl mooring explain {ip}")))
    });
    let holdings = inventory.holdings();
    let stuck = holdings.iter().filter_map(|holding| {
        let obstacle = holding.obstacle().filter(|it| !it.is(&[Reason::WaitingForBackend]))?;
        let (namespace, name) = key(holding.metadata());
        let finding = Finding::warning(&format!("{namespace}/{name}"), obstacle.reason, &obstacle.message);
        Some(finding.with_fix(format!("kubectl mooring explain -n {namespace} {}", holding.title())))
    });
    let held = holdings.iter().filter(|it| it.hostname().is_none()).count();
    group("Addresses", troubled.chain(stuck).collect(), format!("{held} held, and none is stuck"))
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;
    use crate::admin::fixtures::report;

    #[test]
    fn every_problem_of_every_node_is_shown() {
        let problem = json!({ "reason": "NoRoute", "message": "the cause; the fix" });
        let node = |number: usize| NodeState {
            name: format!("node-{number}"),
            report: Some(NATNodeStatus { problems: vec![from_value(problem.clone()).unwrap()], ..report() }),
            kernel: Err(never_reported("node", "node")),
        };
        let findings = nodes(&(0..=SHOWN).map(node).collect_vec(), &[], Timestamp::UNIX_EPOCH);
        let shown = findings.iter().filter(|finding| finding.reason.as_deref() == Some("NoRoute"));
        assert_eq!(shown.count(), SHOWN + 1);
    }

    #[test]
    fn a_controller_is_up_only_while_its_lease_is_renewed() {
        let spec = json!({ "holderIdentity": "a", "leaseDurationSeconds": 15, "renewTime": "1970-01-01T00:00:00.000000Z" });
        let leases = [from_value(json!({ "metadata": {}, "spec": spec })).unwrap()];
        let reason_at = |second| controller(&leases, Timestamp::from_second(second).unwrap()).reason;
        assert_eq!((reason_at(15), reason_at(30)), (None, Some("ControllerDown".into())));
        assert_eq!(controller(&[], Timestamp::UNIX_EPOCH).reason.unwrap(), "ControllerDown");
    }
}
