//! `adopt`: reserves the addresses that Services already show, without touching their traffic.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use mooring_api::{
    Family, Reason,
    address::{ClaimRef, IPAddress, IPAddressSpec, Source},
    claim::{ClaimFamily, IPAddressClaim, IPAddressClaimSpec},
    class::IPAddressClass,
    gateway::Gateway,
    keys::{BUILT_IN_PROVISIONER, LOAD_BALANCER_CLASS, annotation},
};
use serde_json::json;

use super::{
    classes::Class,
    finding::{self, Finding},
    path,
};
use crate::{
    change::{self, Action, Step, Writing},
    cluster::{self, Cluster},
    holding::{self, Inventory},
    output::{self, Output},
    progress::{self, Gone},
};

#[derive(clap::Args)]
pub(crate) struct Adopt {
    /// Only the Services with these names
    #[arg(value_parser = cluster::name, value_name = "SERVICE")]
    services: Vec<String>,
    #[command(flatten)]
    writing: Writing,
}

/// What is known of the cluster's addresses.
struct Ledger<'a> {
    classes: &'a [Class],
    addresses: HashMap<IpAddr, &'a IPAddress>,
    claims: HashMap<String, &'a IPAddressClaim>,
    gateways: &'a [Gateway],
    /// Addresses that more than one Service shows.
    shared: HashSet<IpAddr>,
}

#[derive(Debug)]
struct Adoption {
    reservation: Vec<Step>,
    /// Made once the claim is bound, so that a Service never names a claim that cannot serve it.
    annotation: Step,
    summary: String,
}

impl Adopt {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        let (classes, addresses, inventory) =
            tokio::try_join!(Class::read_all(cluster), cluster.list(), Inventory::read(cluster, None))?;
        let gateways = holding::if_installed(cluster.list().await)?;
        let ledger = Ledger { gateways: &gateways, ..Ledger::new(&classes, &addresses, &inventory) };
        let in_scope =
            inventory.services.iter().filter(|it| cluster.covers(&it.namespace().unwrap_or_default()));
        for name in &self.services {
            ensure!(in_scope.clone().any(|it| it.name_any() == *name), "there is no Service {name}");
        }
        let chosen = in_scope.filter(|it| self.services.is_empty() || self.services.contains(&it.name_any()));

        let mut findings = Vec::new();
        let mut steps = Vec::new();
        for service in chosen.filter(|service| ledger.is_unclaimed(service)) {
            match ledger.plan(service) {
                Err(refusal) => findings.push(refusal),
                Ok(adoption) if self.writing.is_dry_run() => {
                    steps.extend(adoption.reservation.into_iter().chain([adoption.annotation]));
                }
                Ok(adoption) => {
                    self.make(cluster, service, &adoption).await.with_context(|| {
                        format!("stopped at {}; the same command goes on from there", path(service))
                    })?;
                    findings.push(Finding::ok(&path(service), adoption.summary));
                }
            }
        }
        if findings.is_empty() && steps.is_empty() {
            output::note("No Service shows an address without a claim.");
        }
        if self.writing.is_dry_run() {
            findings
                .iter()
                .for_each(|it| output::note(&format!("Would leave {}: {}", it.subject, it.message)));
            change::print(&steps, output)?;
        } else {
            output.show(&json!({ "findings": findings }), || finding::print(&findings))?;
        }
        finding::conclude(&findings)
    }

    async fn make(&self, cluster: &Cluster, service: &Service, adoption: &Adoption) -> Result<()> {
        let (namespace, name) = holding::key(&service.metadata);
        change::apply(cluster, &adoption.reservation).await?;
        let bound = async || Ok(progress::of_claim(&cluster.get_in(&namespace, &name).await?.context(Gone)?));
        progress::wait(&format!("claim {namespace}/{name}"), self.writing.timeout, bound).await?;
        change::apply(cluster, std::slice::from_ref(&adoption.annotation)).await
    }
}

impl<'a> Ledger<'a> {
    fn new(classes: &'a [Class], addresses: &'a [IPAddress], inventory: &'a Inventory) -> Self {
        let by_ip = addresses.iter().filter_map(|it| Some((it.allocation()?.first(), it)));
        Self {
            classes,
            addresses: by_ip.collect(),
            claims: inventory.claims.iter().map(|claim| (path(claim), claim)).collect(),
            gateways: &[],
            shared: inventory.services.iter().flat_map(holding::shown).duplicates().collect(),
        }
    }

    fn gateway_of(&self, service: &Service) -> Option<&'a Gateway> {
        let uid = &holding::gateway_of(service)?.uid;
        let mut gateways = self.gateways.iter();
        gateways.find(|it| it.uid().as_ref() == Some(uid) && it.namespace() == service.namespace())
    }

    fn is_unclaimed(&self, service: &Service) -> bool {
        holding::is_load_balancer(service)
            && service.metadata.deletion_timestamp.is_none()
            && holding::claim_name(service).is_none()
            && self.gateway_of(service).and_then(holding::claim_name).is_none()
            && !holding::shown(service).is_empty()
            && !holding::is_placeholder(service)
    }

    /// Leaves out what an interrupted run has made already.
    fn plan(&self, service: &Service) -> Result<Adoption, Finding> {
        let (namespace, name) = holding::key(&service.metadata);
        let subject = path(service);
        let refuse = |reason: Reason, message: String| Err(Finding::broken(&subject, reason, &message));
        let ips = holding::shown(service).into_iter().sorted().collect_vec();
        let class = self.class(service, &ips)?;
        let list = ips.iter().join(" and ");
        let gateway = self.gateway_of(service);
        if let Some((gateway, field)) = gateway.and_then(|it| Some((path(it), it.address_choice()?))) {
            let message = format!("its Gateway {gateway} names an address; remove {field} first");
            return refuse(Reason::GatewayNamesAddresses, message);
        }
        let family = match ips.iter().map(|&ip| Family::of(ip)).collect_vec()[..] {
            [only] => only.into(),
            [Family::IPv4, Family::IPv6] => ClaimFamily::Dual,
            _ => {
                let message = format!("it shows {list}; leave one address of each family");
                return refuse(Reason::FamilyConflict, message);
            }
        };

        // Naming an address keeps the provisioner from supplying another meanwhile.
        let address_name =
            self.addresses.get(&ips[0]).map_or(IPAddress::name_for(ips[0]), |it| it.name_any());
        let spec = IPAddressClaimSpec { class_name: class.name_any(), family, address_name };
        let mut claim = IPAddressClaim::new(&name, spec);
        claim.metadata.namespace = Some(namespace.clone());
        let mut reservation = match self.claims.get(&subject) {
            None => vec![Step::new(Action::Create, &claim)],
            Some(present) if present.spec == claim.spec => Vec::new(),
            Some(_) => {
                let message = format!(
                    "claim {subject} exists for another address; release it, or import {list} by hand"
                );
                return refuse(Reason::ClaimInUse, message);
            }
        };
        let claim_ref = ClaimRef { namespace, name: name.clone(), uid: String::new() };
        for &ip in &ips {
            let present = self.addresses.get(&ip).map(|&address| (address, address.spec.claim_ref.as_ref()));
            match present {
                _ if self.shared.contains(&ip) => {
                    let message = format!("another Service shows {ip} too; take it from one");
                    return refuse(Reason::AddressConflict, message);
                }
                Some((_, Some(holder)))
                    if format!("{}/{}", holder.namespace, holder.name) == subject
                        && self.claims.contains_key(&subject) => {}
                Some((address, _)) => {
                    let message = format!(
                        "{ip} is IPAddress {} already; see who has it with: kubectl mooring explain {ip}",
                        address.name_any()
                    );
                    return refuse(Reason::AddressConflict, message);
                }
                None => {
                    let spec = IPAddressSpec {
                        class_name: class.name_any(),
                        address: ip.to_string(),
                        reclaim_policy: class.spec.reclaim_policy,
                        claim_ref: Some(claim_ref.clone()),
                        source: Source::from_class(),
                        overrides: None,
                    };
                    reservation
                        .push(Step::new(Action::Create, &IPAddress::new(&IPAddress::name_for(ip), spec)));
                }
            }
        }
        let patch = json!({ "metadata": { "annotations": { annotation::CLAIM: name } } });
        let summary = format!("reserved {list} from class {} as claim {name}", class.name_any());
        // A Gateway outlives its Service.
        let annotation = match gateway {
            Some(gateway) => Step::new(Action::Patch(patch), gateway),
            None => Step::new(Action::Patch(patch), service),
        };
        Ok(Adoption { reservation, annotation, summary })
    }

    /// The class whose ranges hold the addresses, if it will also serve the Service.
    fn class(&self, service: &Service, ips: &[IpAddr]) -> Result<&'a IPAddressClass, Finding> {
        let subject = path(service);
        let list = ips.iter().join(" and ");
        let fitting = self.classes.iter().filter(|class| ips.iter().all(|&ip| class.holds(ip)));
        let Some(class) = fitting.min_by_key(|class| class.obstacle().is_some()) else {
            let message = format!(
                "no class's ranges hold {list}; make such a class to reserve it. For MetalLB's pool, see docs/migration.md"
            );
            return Err(Finding::warning(&subject, Reason::ClassNotFound, &message));
        };
        let name = class.object.name_any();
        if let Some(obstacle) = class.obstacle() {
            let message = format!("class {name} is not accepted: {}", obstacle.message);
            return Err(Finding::broken(&subject, Reason::ClassNotAccepted, &message));
        }
        if class.object.spec.delivery.is_routed() {
            let message = format!(
                "class {name} is routed, and would stop translating {list}; give the range to a translated class"
            );
            return Err(Finding::broken(&subject, Reason::AssociationRejected, &message));
        }
        let served = class.object.status.as_ref().map_or("", |status| &status.load_balancer_class);
        let own =
            service.spec.as_ref().and_then(|spec| spec.load_balancer_class.as_deref()).unwrap_or_default();
        let is_built_in = class.object.spec.provisioner == BUILT_IN_PROVISIONER;
        if served != own && !(is_built_in && served.is_empty() && own == LOAD_BALANCER_CLASS) {
            let message = format!(
                "its loadBalancerClass is {own:?}, and class {name} serves {served:?}; give the range to a class that agrees"
            );
            return Err(Finding::broken(&subject, Reason::AssociationRejected, &message));
        }
        Ok(&class.object)
    }
}

#[cfg(test)]
mod tests {
    use mooring_api::keys::METALLB_PROVISIONER;
    use serde_json::from_value;

    use super::*;
    use crate::admin::fixtures::service;

    fn class(range: &str, load_balancer_class: &str) -> Class {
        let accepted = json!({
            "type": "Accepted", "status": "True", "reason": "Accepted", "message": "",
            "lastTransitionTime": "2026-01-01T00:00:00Z",
        });
        let class = json!({
            "metadata": { "name": "public" },
            "spec": { "provisioner": METALLB_PROVISIONER, "parameters": { "addresses": [range] } },
            "status": { "loadBalancerClass": load_balancer_class, "conditions": [accepted] },
        });
        Class::new(from_value(class).unwrap(), &HashMap::new())
    }

    fn plan(class: Class, addresses: &[IPAddress], inventory: &Inventory) -> Result<Adoption, String> {
        Ledger::new(&[class], addresses, inventory)
            .plan(&service())
            .map_err(|refusal| refusal.reason.unwrap())
    }

    #[test]
    fn an_interrupted_adoption_goes_on_and_anothers_address_is_left() {
        let class = || class("203.0.113.0/24", "");
        let mut inventory = Inventory::default();
        let steps = plan(class(), &[], &inventory).unwrap().reservation;
        let addresses = [from_value(steps[1].outcome().unwrap()).unwrap()];
        assert_eq!(plan(class(), &addresses, &inventory).unwrap_err(), "AddressConflict");
        inventory.claims.push(from_value(steps[0].outcome().unwrap()).unwrap());
        assert_eq!(plan(class(), &[], &inventory).unwrap().reservation.len(), 1);
        assert_eq!(plan(class(), &addresses, &inventory).unwrap().reservation.len(), 0);
    }

    #[test]
    fn the_claim_of_a_gateways_service_is_named_on_the_gateway() {
        let gateway = |spec| -> [Gateway; 1] {
            let metadata = json!({ "namespace": "t", "name": "edge", "uid": "edge" });
            [from_value(json!({ "metadata": metadata, "spec": spec })).unwrap()]
        };
        let plain = gateway(json!({ "listeners": [] }));
        let fixed = gateway(json!({ "addresses": [{}] }));
        let classes = [class("203.0.113.0/24", "")];
        let inventory = Inventory::default();
        let mut service = service();
        service.owner_references_mut().extend(kube::Resource::controller_owner_ref(&plain[0], &()));
        let ledger = |gateways| Ledger { gateways, ..Ledger::new(&classes, &[], &inventory) };

        let annotated = ledger(&plain).plan(&service).unwrap().annotation.outcome().unwrap();
        assert!(annotated["kind"] == "Gateway" && annotated["spec"] == json!({ "listeners": [] }));
        assert_eq!(ledger(&fixed).plan(&service).unwrap_err().reason.unwrap(), "GatewayNamesAddresses");
        let mut adopted = plain.clone();
        *adopted[0].annotations_mut() = from_value(annotated["metadata"]["annotations"].clone()).unwrap();
        assert!(ledger(&plain).is_unclaimed(&service) && !ledger(&adopted).is_unclaimed(&service));
    }

    #[test]
    fn nothing_is_reserved_that_the_service_could_not_keep() {
        let alone = Inventory::default();
        let twice = Inventory { services: vec![service(); 2], ..Inventory::default() };
        assert_eq!(plan(class("192.0.2.0/24", ""), &[], &alone).unwrap_err(), "ClassNotFound");
        assert_eq!(plan(class("203.0.113.0/24", "other"), &[], &alone).unwrap_err(), "AssociationRejected");
        assert_eq!(plan(class("203.0.113.0/24", ""), &[], &twice).unwrap_err(), "AddressConflict");
    }
}
