//! Decides which node serves each public address, and publishes that as NATMaps.
//!
//! A Service chooses its workload ([`service`]). The workload's NATMap is then
//! made from all the Services that chose it ([`map`]), so they change together.

mod announcer;
mod backend;
pub(crate) mod config;
mod egress;
mod handover;
mod holder;
pub(crate) mod map;
mod network;
mod restore;
mod restrictions;
mod routed;
pub(crate) mod service;
mod service_config;
pub(crate) mod suspension;

use std::net::IpAddr;

use backend::{Backend, Site};
use itertools::Itertools;
use mooring_api::{
    Family, Reason,
    attachment::Failover,
    class::Delivery,
    nat::{Announce, Entry, ServiceRef},
};
use serde_json::json;
use service_config::ServiceConfig;
pub(crate) use service_config::contradiction;

use crate::{
    association,
    decision::{Context, Problem},
    index::{Link, Row, Service, digest},
    neighbours,
};

/// The type of the condition that a Service has while it selects several ready workloads.
pub(crate) const MULTIPLE_BACKENDS: &str = "MultipleBackends";

/// What one Service asks of the nodes.
struct Desired<'a> {
    service: &'a Row<Service>,
    config: ServiceConfig,
    backend: Result<Backend, Problem>,
    /// The addresses that it holds and its backend can serve. None is the egress primary yet.
    entries: Vec<Entry>,
    /// Why it gets nothing for its other addresses, or would not get again what it has.
    refusals: Vec<Problem>,
}

impl<'a> Desired<'a> {
    /// Returns `None` for a Service that is no business of our agents.
    fn of(cx: &Context<'a>, service: &'a Row<Service>) -> Option<Self> {
        let is_delegated = cx.settings.is_delegated(service);
        let ips = served_addresses(cx, service);
        if !service.is_live_load_balancer() || (!is_delegated && ips.is_empty()) {
            return None;
        }
        let (config, backend) = match is_delegated {
            true => {
                let config =
                    ServiceConfig::read(service, delivery(cx, service, &ips), last_entry(cx, service));
                // A suspension may be what makes a workload unready, and must stay with it.
                let is_suspended = |&ip| suspension::of_address(cx, ip).is_some();
                let failover = if ips.iter().any(is_suspended) { Failover::Never } else { config.failover };
                let backend = backend::workload(cx, service, failover);
                (config, backend)
            }
            false => (ServiceConfig::default(), announcer::choose(cx, service)),
        };
        let mut desired = Self { service, config, backend, entries: Vec::new(), refusals: Vec::new() };
        for ip in ips {
            match desired.entry(cx, ip).map(|entry| (desired.check_new(cx, &entry), entry)) {
                Ok((Ok(()), entry)) => desired.entries.push(entry),
                Ok((Err(problem), entry)) => {
                    desired.entries.extend((entry.suspended || desired.is_served(cx, ip)).then_some(entry));
                    desired.refusals.push(problem);
                }
                Err(problem) => desired.refusals.push(problem),
            }
        }
        Some(desired)
    }

    /// What refuses a new entry. One that a node serves already stays, since its traffic may well flow,
    /// and so does a suspended one, since it is what stops its workload.
    fn check_new(&self, cx: &Context, entry: &Entry) -> Result<(), Problem> {
        let ip = entry.address;
        if cx.index.is_surveying() && !self.is_served(cx, ip) {
            return Err(restore::survey());
        }
        let backend = self.backend.as_ref().map_err(Problem::clone)?;
        if entry.delivery.is_routed() {
            return routed::check(cx, entry, self.service, backend);
        }
        let is_of_family = |other: &IpAddr| Family::of(*other) == Family::of(ip);
        let Some(own) = backend.active.ips.iter().copied().find(is_of_family) else { return Ok(()) };
        network::check_range(cx, "pod", own)?;
        let mut cluster_ips = self.service.cluster_ips.iter().copied().filter(is_of_family);
        cluster_ips.try_for_each(|it| network::check_range(cx, "Service", it))?;
        network::check_clients(cx, own, &self.config.filter.source_ranges)
    }

    /// Whether a NATMap of its backend has `ip` for this Service.
    fn is_served(&self, cx: &Context, ip: IpAddr) -> bool {
        cx.index.nat_maps.linked(&Link::Ip(ip)).any(|map| {
            self.backend.as_ref().is_ok_and(|backend| backend.workload == map.spec.workload)
                && map.entry_for(ip, &self.service.meta).is_some()
        })
    }

    fn entry(&self, cx: &Context, ip: IpAddr) -> Result<Entry, Problem> {
        holder::check(cx, self.service, ip)?;
        neighbours::check_filters(cx, self.service)?;
        let backend = self.backend.as_ref().map_err(Problem::clone)?;
        restore::check_stranded(cx, ip, &backend.workload.namespace, &backend.active.node)?;
        let suspended = match suspension::of(cx, ip, &backend.workload) {
            Some(problem) if backend.active.ips.is_empty() => return Err(problem),
            suspension => suspension.is_some(),
        };
        let family = Family::of(ip);
        let delivery = delivery(cx, self.service, &[ip]);
        let has_family = backend.active.ips.iter().any(|&own| Family::of(own) == family);
        if !backend.active.ips.is_empty() && !has_family && delivery.is_translated() {
            let message = format!(
                "{} has no {family} address, so {ip} is not served; give its network that family",
                backend.workload.name
            );
            return Err(Problem::new(Reason::BackendLacksFamily, message));
        }
        let is_blackholed = cx.index.address_of(ip).is_some_and(|address| address.is_blackholed);
        let (announce, interfaces) = if is_blackholed { Default::default() } else { announcement(cx, ip) };
        // Only kube-proxy or Cilium sees a load-balanced address's flows.
        let (blocked_outbound_ports, limits) = match backend.active.ips.is_empty() {
            true => Default::default(),
            false => restrictions::of(cx, ip, &backend.workload.namespace),
        };
        let mut setting = json!([backend.active.ips, suspended, announce, interfaces]).to_string();
        // An address without restrictions keeps its digest through an upgrade, and so stays Programmed.
        setting.extend(blocked_outbound_ports.iter().map(ToString::to_string).chain([limits.to_string()]));
        let setting = digest(setting);
        Ok(Entry {
            address: ip,
            delivery,
            prefix_length: cx.index.address_of(ip).and_then(|address| address.prefix_length),
            service: ServiceRef {
                name: self.service.meta.key.name().into(),
                uid: self.service.meta.uid.clone(),
            },
            digest: format!("{}-{setting}", self.config.digest()),
            filter: self.config.filter.clone(),
            egress: false,
            egress_for: self.config.egress_for.clone(),
            egress_rank: None,
            suspended,
            blocked_outbound_ports,
            limits,
            announce,
            contested: false,
            interfaces,
        })
    }
}

/// A routed address whose class has been torn away does not turn into a translated one.
fn delivery(cx: &Context, service: &Row<Service>, ips: &[IpAddr]) -> Delivery {
    let of_class = ips.iter().find_map(|&ip| Some(cx.index.class_of(ip)?.delivery));
    let served =
        |&ip| cx.index.nat_maps.linked(&Link::Ip(ip)).find_map(|map| map.entry_for(ip, &service.meta));
    let as_served = || Some(ips.iter().find_map(served)?.delivery);
    of_class.or_else(as_served).unwrap_or_default()
}

fn last_entry<'a>(cx: &Context<'a>, service: &Row<Service>) -> Option<&'a Entry> {
    let maps = cx.index.nat_maps.linked(&Link::Service(service.meta.key.clone()));
    maps.flat_map(|map| &map.spec.addresses).find(|entry| entry.service.uid == service.meta.uid)
}

/// Whether our agents translate or announce any address of the Service.
pub(crate) fn serves(cx: &Context, service: &Row<Service>) -> bool {
    cx.settings.placement && !served_addresses(cx, service).is_empty()
}

fn served_addresses(cx: &Context, service: &Row<Service>) -> Vec<IpAddr> {
    let is_ours_to_announce = |ip: &IpAddr| {
        cx.index.address_of(*ip).is_some_and(|it| cx.index.is_user(it, service)) && announces(cx, *ip)
    };
    let ips = association::addresses(cx, service).into_iter();
    ips.filter(|ip| cx.settings.is_delegated(service) || is_ours_to_announce(ip)).sorted().dedup().collect()
}

/// Whether a node has confirmed each of the Service's addresses under the settings that it has now.
pub(crate) fn is_confirmed(cx: &Context, service: &Row<Service>) -> bool {
    let ips = association::addresses(cx, service);
    let config = ServiceConfig::read(service, delivery(cx, service, &ips), None).digest();
    ips.into_iter().all(|ip| {
        cx.index.nat_maps.linked(&Link::Ip(ip)).any(|map| {
            let entry = map.entry_for(ip, &service.meta);
            entry.is_some_and(|entry| entry.digest.starts_with(&config) && map.has_programmed(entry))
        })
    })
}

/// Whether our agents attract the address's traffic themselves.
pub(crate) fn announces(cx: &Context, ip: IpAddr) -> bool {
    announcement(cx, ip).0 != Announce::None
}

fn announcement(cx: &Context, ip: IpAddr) -> (Announce, Vec<String>) {
    match cx.index.class_of(ip).and_then(|class| class.parameters.as_ref()) {
        Some(Ok(parameters)) => {
            let (announce, interfaces) = parameters.announcement();
            (announce, interfaces.to_vec())
        }
        // A mistake in a class's parameters does not silence the addresses in use.
        Some(Err(_)) => {
            let present = cx.index.nat_maps.linked(&Link::Ip(ip)).find_map(|map| map.entry(ip));
            present.map(|entry| (entry.announce, entry.interfaces.clone())).unwrap_or_default()
        }
        None => Default::default(),
    }
}
