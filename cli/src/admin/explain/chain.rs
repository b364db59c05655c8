//! The chain from a claim to the kernel, as a pure function of what was gathered.

use std::net::IpAddr;

use itertools::Itertools;
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use mooring_api::{
    Family, Reason,
    address::{ClaimRef, IPAddress},
    attachment::{EGRESS_PRIMARY, GUEST_CONFIGURED, PROGRAMMED, PROVISIONED, RESOLVED},
    class::Delivery,
    condition,
    filter::Filter,
    inspect::Mapping,
    keys::{COZY_PROXY_TABLE, annotation, label},
    nat::{Announce, Entry, NATNodeStatus},
    range::parse_address,
};

use super::connection::{self, Connection};
use crate::{
    admin::{
        agents::Reply,
        drift::{self, Desired},
        finding::{Finding, State},
        path, workload_path,
    },
    holding::{self, Holding},
    progress::{self, Obstacle},
    tenant,
};

const CHECK_CONTROLLER: &str = "check the controller with: kubectl mooring doctor";

pub(super) struct Facts<'a> {
    /// Absent while the claim has none.
    pub(super) address: Option<IpAddr>,
    pub(super) holding: Option<Holding<'a>>,
    pub(super) record: Option<&'a IPAddress>,
    /// Every Service that shows the address.
    pub(super) showing: Vec<&'a Service>,
    pub(super) serving: Option<ServingNode<'a>>,
    /// A tenant sees only its namespace, and so has the Service's word for what the node does.
    pub(super) is_tenant: bool,
}

/// The node that is asked to serve the address.
pub(super) struct ServingNode<'a> {
    pub(super) desired: Desired<'a>,
    pub(super) report: Option<NATNodeStatus>,
    pub(super) actual: Reply<Option<Mapping>>,
}

/// The addresses in a Service's status and in its `externalIPs`.
pub(in crate::admin) fn shown_by(service: &Service) -> impl Iterator<Item = IpAddr> {
    let external = service.spec.iter().flat_map(|spec| &spec.external_ips).flatten();
    holding::shown(service).into_iter().chain(external.filter_map(|text| parse_address(text).ok()))
}

pub(super) fn shows(service: &Service, address: IpAddr) -> bool {
    shown_by(service).contains(&address)
}

/// The links that hold, and after them the first that does not.
pub(super) fn walk(facts: &Facts, connection: Connection) -> Vec<Finding> {
    let mut chain = Chain { facts, links: Vec::new() };
    let broken = chain.follow(connection).err();
    chain.links.into_iter().chain(broken).collect()
}

struct Chain<'a> {
    facts: &'a Facts<'a>,
    links: Vec<Finding>,
}

/// The error is the broken link.
type Link<T = ()> = Result<T, Finding>;

fn fail_on(broken: Option<Finding>) -> Link {
    broken.map_or(Ok(()), Err)
}

impl<'a> Chain<'a> {
    fn ok(&mut self, subject: &str, message: String) {
        self.links.push(Finding::ok(subject, message));
    }

    fn follow(&mut self, connection: Connection) -> Link {
        let holding = self.facts.holding.ok_or_else(|| self.unheld())?;
        self.claim(&holding)?;
        self.attachment(&holding)?;
        let (service, address) = self.service(&holding)?;
        let filter = match self.placement(service)? {
            Some(serving) => self.node(serving, service)?,
            None => None,
        };
        let filter = filter.unwrap_or_else(|| connection::filter_of(service).normalised(Family::of(address)));
        self.links.push(match filter.describe_sources().as_str() {
            "nobody" if filter.rules.is_empty() => {
                let message =
                    format!("admits nobody, as no source range is {}; add one", Family::of(address));
                Finding::warning("Filter", "FamilyClosed", &message)
            }
            sources => Finding::ok("Filter", format!("admits {} from {sources}", filter.describe_ports())),
        });
        let how = match holding.attachment {
            Some(attachment) => format!("in EndpointAttachment {}", path(attachment)),
            None => format!("on Service {}", path(service)),
        };
        match connection.check(address, &filter, &how) {
            Some(refusal) if refusal.state == State::Broken => return Err(refusal),
            allowed => self.links.extend(allowed),
        }
        self.guest(&holding, service, address)
    }

    /// Whether the guest uses the address, if that is routed.
    fn guest(&mut self, holding: &Holding, service: &Service, address: IpAddr) -> Link {
        let Some(missing) = progress::of_guest(service) else {
            let said = condition::find(progress::service_conditions(service), GUEST_CONFIGURED);
            self.links.extend(said.map(|said| Finding::ok("Guest", said.message.clone())));
            return Ok(());
        };
        let broken = Finding::blocked("Guest", &missing);
        // One condition speaks for both addresses of a pair.
        let own = holding.around(address.into());
        if broken.message.split(' ').any(|word| word.parse().ok() == own) {
            return Err(broken);
        }
        self.links.push(Finding { state: State::Warning, ..broken });
        Ok(())
    }

    fn unheld(&self) -> Finding {
        let Facts { record, showing, .. } = self.facts;
        if let Some(service) = showing.first() {
            let message = format!(
                "Service {} shows it, but names no claim and lacks the label {}; Mooring serves it once it has either",
                path(*service),
                label::SERVICE_PROXY_NAME
            );
            return Finding::broken("Claim", "NotDelegated", &message);
        }
        let Some(record) = record else {
            let message = "no claim holds it and no Service shows it; check the address and --context";
            return Finding::broken("Claim", "Unknown", message);
        };
        let Some(ClaimRef { namespace, name, .. }) = &record.spec.claim_ref else {
            let message = "no claim holds it; any claim of its class may take it";
            return Finding::broken("Claim", Reason::Available, message);
        };
        let fix = format!("to free it, remove spec.claimRef from IPAddress {}", record.name_any());
        Finding::broken("Claim", Reason::Released, &format!("claim {namespace}/{name} gave it up; {fix}"))
    }

    fn claim(&mut self, holding: &Holding) -> Link {
        let Some(claim) = holding.claim else {
            if let (None, Some(service)) = (holding.attachment, holding.service) {
                if let Some(name) = holding::claim_name(service) {
                    let path = path(service);
                    let message =
                        format!("Service {path} names claim {name:?}, which is missing; reserve it");
                    return Err(Finding::broken("Claim", Reason::ClaimNotFound, &message));
                }
                self.ok("Claim", "none, so the address lasts only as long as its Service".into());
            }
            return Ok(());
        };
        let class = claim.status.as_ref().map_or("", |status| &status.class_name);
        if let Some(obstacle) = progress::of_claim(claim) {
            let namespace = claim.namespace().unwrap_or_default();
            let broken = Finding::blocked("Claim", &obstacle);
            return Err(match obstacle.reason.parse() {
                Ok(Reason::NotEntitled | Reason::AllowanceExhausted) => broken.with_fix(format!(
                    "allow namespace {namespace} more in spec.allowances of IPAddressClass {class}"
                )),
                Ok(Reason::WaitingForProvisioning | Reason::PoolExhausted)
                    if obstacle.message.contains("no free") =>
                {
                    Finding { reason: Some(Reason::PoolExhausted.to_string()), ..broken }.with_fix(format!(
                        "add a range to IPAddressClass {class}, or free its Released addresses"
                    ))
                }
                _ => unanswered(broken, &obstacle),
            });
        }
        if let Some((record, why)) =
            self.facts.record.and_then(|it| Some((it, it.annotations().get(annotation::SUSPENDED)?)))
        {
            let fix = format!("lift it with `kubectl mooring resume {}`", record.spec.address);
            let message = format!("an admin has suspended the address: {why:?}");
            return Err(Finding::broken("Claim", Reason::Suspended, &message).with_fix(fix));
        }
        self.ok("Claim", format!("{} holds it, from class {class}", path(claim)));
        Ok(())
    }

    fn attachment(&mut self, holding: &Holding) -> Link {
        let Some(attachment) = holding.attachment else { return Ok(()) };
        let conditions = progress::attachment_conditions(attachment);
        let obstacle =
            progress::first_failing(conditions, &[RESOLVED, PROVISIONED], attachment.metadata.generation);
        // The present backend goes on being served, and a stopped one is the next link's fault.
        if let Some(obstacle) =
            obstacle.as_ref().filter(|it| !it.is(&[Reason::MultipleBackends, Reason::WaitingForBackend]))
        {
            return Err(unanswered(Finding::blocked("Attachment", obstacle), obstacle));
        }
        let application = tenant::title(&attachment.spec.application_ref);
        self.ok("Attachment", format!("{} gives it to {application}", path(attachment)));
        let stopped = obstacle.as_ref().filter(|it| it.is(&[Reason::WaitingForBackend]));
        fail_on(stopped.map(|it| Finding::blocked("Pod", it)))?;
        self.links.extend(obstacle.map(|it| Finding::warning("Attachment", it.reason, &it.message)));
        Ok(())
    }

    fn service(&mut self, holding: &Holding<'a>) -> Link<(&'a Service, IpAddr)> {
        let Some(service) = holding.service else {
            fail_on(holding.waiting_gateway().map(|said| Finding::blocked("Gateway", &said)))?;
            let (namespace, name) = holding::key(holding.metadata());
            if holding.attachment.is_some() {
                let message = format!("the attachment has none; {CHECK_CONTROLLER}");
                return Err(Finding::broken("Service", Reason::Pending, &message));
            }
            let message = "the address is reserved, and attached to nothing";
            let fix = format!("kubectl mooring attach -n {namespace} {name} --to APPLICATION --port PORTS");
            return Err(Finding::broken("Attachment", Reason::Idle, message).with_fix(fix));
        };
        let Some(address) = self.facts.address.filter(|address| holding::shown(service).contains(address))
        else {
            let refusal = holding.association_obstacle();
            let message = format!("{} does not show the address; see its events", path(service));
            let fallback = || Finding::broken("Service", Reason::WaitingForAddress, &message);
            return Err(refusal.map_or_else(fallback, |refusal| Finding::blocked("Service", &refusal)));
        };
        let others = self.facts.showing.iter().filter(|other| other.uid() != service.uid());
        let others = others.map(|other| path(*other)).join(" and ");
        if !others.is_empty() {
            let message = format!("both {} and {others} show {address}", path(service));
            let loser =
                if self.facts.serving.is_some() || holding.claim.is_some() { others } else { path(service) };
            return Err(Finding::broken("Service", Reason::AddressConflict, &message)
                .with_fix(format!("take the address from {loser}")));
        }
        if let Some(gateway) = holding.gateway() {
            self.ok("Gateway", format!("{gateway} has it through the Service that it owns"));
        }
        self.ok("Service", format!("{} shows it, and no other does", path(service)));
        Ok((service, address))
    }

    /// `None` if none of our nodes serves the address.
    fn placement(&mut self, service: &Service) -> Link<Option<&'a ServingNode<'a>>> {
        let obstacle = progress::of_service(service);
        let Some(serving) = &self.facts.serving else {
            let of_pod = [
                Reason::WaitingForBackend,
                Reason::HostNetworkBackend,
                Reason::BackendLacksFamily,
                Reason::UnsupportedBinding,
            ];
            return match obstacle {
                Some(obstacle) => {
                    Err(Finding::blocked(if obstacle.is(&of_pod) { "Pod" } else { "NATMap" }, &obstacle))
                }
                None if self.facts.is_tenant && progress::is_programmed(service) => {
                    for (subject, type_) in [("Node", PROGRAMMED), ("Route out", EGRESS_PRIMARY)] {
                        let said = condition::find(progress::service_conditions(service), type_);
                        self.links.extend(said.map(|said| Finding::ok(subject, said.message.clone())));
                    }
                    let rules = service.annotations().get(annotation::EGRESS_FOR);
                    self.links.extend(rules.map(|it| {
                        Finding::ok("Route out", format!("those to {it} leave from this address"))
                    }));
                    Ok(None)
                }
                None if holding::is_delegated(service) => {
                    let message = format!("none lists the address; {CHECK_CONTROLLER}");
                    Err(Finding::broken("NATMap", Reason::Pending, &message))
                }
                None => {
                    let message = "another system announces the address and kube-proxy or Cilium forwards it, unseen from here";
                    self.links.push(Finding::warning("Announcer", "NotChecked", message));
                    Ok(None)
                }
            };
        };
        let map = serving.desired.map;
        let node = serving.desired.node();
        let message = match serving.desired.backend() {
            Some(_) if serving.desired.entry.delivery.is_routed() => {
                format!("{} runs on {node}", workload_path(&map.spec.workload))
            }
            Some(backend) => format!("{} runs on {node} at {backend}", workload_path(&map.spec.workload)),
            None => format!("one is ready on {node}"),
        };
        self.ok("Pod", message);
        let closed = obstacle.filter(|it| it.stops_traffic() || it.is(&[Reason::Suspended]));
        fail_on(closed.map(|it| Finding::blocked("NATMap", &it)))?;
        self.ok("NATMap", format!("{} is {} on {node}", map.name_any(), map.spec.role));
        Ok(Some(serving))
    }

    /// Gives the kernel's filter, if the node translates or routes.
    fn node(&mut self, serving: &ServingNode, service: &Service) -> Link<Option<Filter>> {
        let desired = serving.desired;
        let node = serving.desired.node();
        let actual =
            serving.actual.as_ref().map_err(|it| Finding { subject: "Agent".into(), ..it.clone() })?;
        let refusal = desired.refusal("Kernel");
        if let Some(report) = &serving.report {
            self.ok("Agent", format!("answers on {node}, with the {} datapath", report.datapath));
            for problem in drift::problems("Node", report) {
                // Another problem of the node breaks this address only if the agent says so.
                let is_cause = refusal.as_ref().is_some_and(|it| it.message == problem.message);
                if is_cause || problem.reason.as_deref() == Some(COZY_PROXY_TABLE) {
                    return Err(problem);
                }
                self.links.push(Finding { state: State::Warning, ..problem });
            }
        }
        // The agent refuses an address whose replies have no route, which is the fault of a later link.
        let lacks_route_out =
            actual.as_ref().is_some_and(|it| it.routed_to.is_some() && it.leaves_by.is_none());
        let refusal = match refusal {
            Some(refusal) if lacks_route_out => {
                Some(Finding { subject: "Route out".into(), reason: Some("NoReturnRoute".into()), ..refusal })
            }
            other => other,
        };
        fail_on(refusal.or_else(|| desired.translation("Kernel", actual.as_ref())))?;
        let Some(actual) = actual else {
            let message = format!("{node} attracts the traffic, and kube-proxy or Cilium forwards it");
            self.ok("Announcer", message);
            return Ok(None);
        };
        let message = match desired.entry.delivery {
            Delivery::Translated => format!("translates {} to {}", actual.address, actual.backend),
            Delivery::Routed => format!("routes {} to the guest, untranslated", actual.allocation()),
        };
        self.ok("Kernel", message);
        fail_on(desired.route("Route in", actual))?;
        self.ok("Route in", format!("leads to the backend through {}", actual.routed_to.iter().join("")));

        fail_on(desired.announcement("Announcer", actual))?;
        fail_on(needs_local_policy("Announcer", service, desired.entry))?;
        let protocol = if actual.address.is_ipv4() { "ARP" } else { "NDP" };
        let message = match desired.entry.announce {
            Announce::L2 => format!("{node} answers {protocol} on {}", actual.announced_on.join(", ")),
            Announce::Route => format!("{node} offers a route for its routing daemon to export"),
            Announce::None => format!("MetalLB, Cilium or the network must bring the traffic to {node}"),
        };
        self.ok("Announcer", message);
        self.route_out(serving, actual)?;
        Ok(Some(actual.filter.clone()))
    }

    fn route_out(&mut self, serving: &ServingNode, actual: &Mapping) -> Link {
        let node = serving.desired.node();
        let address = actual.address;
        let Some(interface) = &actual.leaves_by else {
            let message = format!(
                "{node} has no route to the outside for {address}; give it a default route, or name the range in the chart's uplinks"
            );
            return Err(Finding::broken("Route out", "NoReturnRoute", &message));
        };
        let own = match &actual.egress_for[..] {
            _ if actual.egress => ", as do the workload's own connections".into(),
            [] => String::new(),
            rules => format!(", as do the workload's own connections to {}", rules.iter().join(", ")),
        };
        self.ok("Route out", format!("replies leave by {interface}{own}"));
        let inbound = actual.counters.inbound.total();
        let outbound = actual.counters.outbound.total();
        if inbound.packets > 0 && outbound.packets == 0 {
            let message =
                "packets have come in and none has left; check the guest's firewall and the network policies";
            self.links.push(Finding::warning("Route out", "NoReplies", message));
        }
        Ok(())
    }
}

/// Adds the fix for an object that the controller has not reconciled yet.
pub(super) fn unanswered(broken: Finding, obstacle: &Obstacle) -> Finding {
    if obstacle.is(&[Reason::Pending]) { broken.with_fix(CHECK_CONTROLLER) } else { broken }
}

/// Only the backend's node translates, so whoever else announces must be told to send the traffic there.
pub(in crate::admin) fn needs_local_policy(
    subject: &str,
    service: &Service,
    entry: &Entry,
) -> Option<Finding> {
    let policy = service.spec.as_ref().and_then(|spec| spec.external_traffic_policy.as_deref());
    (entry.announce == Announce::None && policy != Some("Local")).then(|| {
        let message = format!(
            "traffic for {} may be sent to any node, and only the backend's serves it; set externalTrafficPolicy: Local on Service {}",
            entry.address,
            path(service)
        );
        Finding::broken(subject, Reason::TrafficPolicyNotLocal, &message)
    })
}
