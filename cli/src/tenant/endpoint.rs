//! Finds what `--to` means: an application's Service, or a plain VM, pod or Service.

use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use k8s_openapi::api::core::v1::{Service, ServicePort};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use mooring_api::{
    attachment::{self, ApplicationRef, EndpointAttachmentSpec, LoadBalancer, PLACEHOLDER_PORT, PlainKind},
    filter::{Method, PortRange, PortRule, Protocol},
    keys::label,
};

use super::{inventory, settings};
use crate::{
    cluster::{self, Cluster},
    holding::{Inventory, attachment_of},
};

#[derive(clap::Args)]
pub(super) struct Target {
    /// The application, VM, pod or Service: NAME, or KIND/NAME such as Postgres/orders, vm/web or pod/db-0
    #[arg(long, value_name = "APPLICATION")]
    pub(super) to: Application,
    /// Which of the application's Services, if it has several
    #[arg(long, value_parser = cluster::name, value_name = "NAME")]
    pub(super) service: Option<String>,
}

#[derive(Clone, derive_more::Display)]
#[display("{}", kind.iter().chain([name]).join("/"))]
pub(super) struct Application {
    kind: Option<String>,
    name: String,
}

impl FromStr for Application {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, name) =
            text.split_once('/').map_or((None, text), |(kind, name)| (Some(kind.trim()), name));
        let is_short_for_vm = |kind: &str| ["vm", "vmi"].contains(&&*kind.to_lowercase());
        let kind = kind.map(|kind| if is_short_for_vm(kind) { "VMInstance" } else { kind });
        Ok(Self { kind: kind.map(String::from), name: cluster::name(name)? })
    }
}

impl Application {
    pub(super) fn means(&self, application: &ApplicationRef) -> bool {
        let is_of_kind = self.kind.as_ref().is_none_or(|kind| kind.eq_ignore_ascii_case(&application.kind));
        (is_of_kind && application.name == self.name)
            || self.plain_kinds().iter().any(|kind| kind.named(&self.name) == *application)
    }

    /// The kinds outside Cozystack that it may be of.
    fn plain_kinds(&self) -> &'static [PlainKind] {
        match self.kind.as_ref().map(|kind| kind.to_lowercase()).as_deref() {
            None => &[PlainKind::VirtualMachine, PlainKind::Pod, PlainKind::Service],
            Some("vminstance" | "virtualmachine" | "virtualmachines") => &[PlainKind::VirtualMachine],
            Some("pod" | "pods" | "po") => &[PlainKind::Pod],
            Some("service" | "services" | "svc") => &[PlainKind::Service],
            Some(_) => &[],
        }
    }
}

/// A Service that an application offers to tenants, or a plain VM, pod or Service.
pub(crate) struct Endpoint {
    pub(crate) application: ApplicationRef,
    /// Only an application has one.
    service: Option<String>,
    /// Absent if it stands for a whole VM, on which any port can be published.
    ports: Option<Vec<PortRange>>,
}

impl Endpoint {
    pub(crate) fn of(service: &Service) -> Option<Self> {
        let is_tenant_facing = service.labels().get(label::TENANT_RESOURCE).is_some_and(|it| it == "true");
        if !is_tenant_facing || attachment_of(&service.metadata).is_some() {
            return None;
        }
        let application = ApplicationRef::of(&service.metadata)?;
        Some(Self { application, service: Some(service.name_any()), ports: ports_of(service) })
    }

    fn new(application: ApplicationRef, service: Option<String>, services: &[Service]) -> Self {
        let is_service = application == PlainKind::Service.named(&application.name);
        let name = service.as_ref().or(is_service.then_some(&application.name));
        let ports = services.iter().find(|it| it.metadata.name.as_ref() == name).and_then(ports_of);
        Self { application, service, ports }
    }

    pub(super) fn of_attachment(spec: &EndpointAttachmentSpec, services: &[Service]) -> Self {
        Self::new(spec.application_ref.clone(), spec.service_name().map(String::from), services)
    }

    /// A number in `ports` opens each protocol that the endpoint has on it. Gives those, unless that is TCP alone.
    pub(super) fn shared(&self, port: u16) -> Option<Vec<PortRange>> {
        let offered = self.ports.iter().flatten().copied().filter(|it| it.port == port).collect_vec();
        offered.iter().any(|it| it.protocol != Protocol::Tcp).then_some(offered)
    }

    /// An attachment's `ports` only choose among the endpoint's, so the others go to `extraPorts`.
    pub(super) fn spec(&self, mut load_balancer: LoadBalancer) -> Result<EndpointAttachmentSpec> {
        let is_offered =
            |port: &u16| self.ports.as_ref().is_none_or(|ports| ports.iter().any(|it| it.port == *port));
        let (offered, others): (Vec<_>, Vec<_>) = load_balancer.ports.iter().copied().partition(is_offered);
        ensure!(
            load_balancer.method.is_some() || others.is_empty(),
            "Service {} has no port {}; choose among {}",
            self.service.as_ref().unwrap_or(&self.application.name),
            others.iter().join(" or "),
            self.ports.iter().flatten().map(|it| it.port).unique().join(", ")
        );
        load_balancer.ports = offered;
        if load_balancer.method == Some(Method::PortList) {
            load_balancer.extra_ports.extend(
                others.into_iter().map(|port| PortRule::from(PortRange::new(Protocol::Tcp, port, port))),
            );
        }
        let filter = settings::filter(&load_balancer);
        filter.clone().with_entries(filter.ports.into_iter().map(PortRule::from).chain(filter.rules))?;
        Ok(EndpointAttachmentSpec { load_balancer: Some(load_balancer), ..self.bare_spec() })
    }

    /// With neither member.
    pub(super) fn bare_spec(&self) -> EndpointAttachmentSpec {
        let endpoint = |name| attachment::Endpoint { service_name: Some(name), route_name: None };
        EndpointAttachmentSpec {
            application_ref: self.application.clone(),
            endpoint: self.service.clone().map(endpoint),
            load_balancer: None,
            gateway: None,
        }
    }
}

fn ports_of(service: &Service) -> Option<Vec<PortRange>> {
    let spec = service.spec.as_ref()?;
    let read =
        |it: &ServicePort| format!("{}/{}", it.protocol.as_deref().unwrap_or("TCP"), it.port).parse().ok();
    let ports: Vec<PortRange> = spec.ports.iter().flatten().filter_map(read).collect();
    let is_placeholder =
        |it: &PortRange| spec.cluster_ip.as_deref() == Some("None") && it.port == PLACEHOLDER_PORT;
    (!ports.iter().all(is_placeholder)).then_some(ports)
}

pub(crate) fn title(application: &ApplicationRef) -> String {
    format!("{}/{}", application.kind, application.name)
}

impl Target {
    /// The namespace's inventory, with the plain objects of the target's name.
    pub(super) async fn inventory(&self, cluster: &Cluster) -> Result<Inventory> {
        let mut inventory = inventory(cluster).await?;
        let kinds = self.to.plain_kinds();
        for &kind in kinds {
            let resource =
                ApiResource::from_gvk(&GroupVersionKind::gvk(kind.group(), "v1", &kind.to_string()));
            let api =
                Api::<DynamicObject>::namespaced_with(cluster.client.clone(), cluster.namespace(), &resource);
            let exists = match api.get_metadata(&self.to.name).await {
                Ok(_) => true,
                // Whoever names the kind is believed, if it may not look.
                Err(kube::Error::Api(status)) => status.code == 403 && kinds.len() == 1,
                Err(error) => return Err(cluster::plain(error)),
            };
            inventory.plain.extend(exists.then(|| kind.named(&self.to.name)));
        }
        Ok(inventory)
    }

    /// The endpoints of the one application that is meant. A Cozystack application comes first.
    fn endpoints(&self, inventory: &Inventory) -> Result<Vec<Endpoint>> {
        let Application { kind, name } = &self.to;
        let endpoints = inventory.services.iter().filter_map(Endpoint::of).collect_vec();
        // `kubectl get vm` and `get service` show an application under its Service's name.
        let is_service = endpoints.iter().all(|it| it.application.name != *name);
        let (own, others): (Vec<_>, Vec<_>) = endpoints.into_iter().partition(|it| {
            Some(name) == if is_service { it.service.as_ref() } else { Some(&it.application.name) }
                && kind.as_ref().is_none_or(|kind| kind.eq_ignore_ascii_case(&it.application.kind))
        });
        let titles = |endpoints: &[Endpoint]| {
            endpoints.iter().map(|it| title(&it.application)).sorted().dedup().collect_vec()
        };
        let plain = inventory.plain.iter().map(|it| Endpoint::new(it.clone(), None, &inventory.services));
        let own = if own.is_empty() { plain.collect() } else { own };
        let asked = &self.to;
        match (&titles(&own)[..], &titles(&others)[..]) {
            ([_], _) => Ok(own),
            ([], []) => bail!(
                "this namespace has no application, VM, pod or Service {name} that you can see; check --namespace, or write vm/{name} or pod/{name}"
            ),
            ([], others) => bail!("this namespace has no application {asked}; it has {}", others.join(", ")),
            (several, _) => bail!("{name} could mean {}; name one of those", several.join(" or ")),
        }
    }

    pub(super) fn find(&self, inventory: &Inventory) -> Result<Endpoint> {
        let asked @ Application { name, .. } = &self.to;
        let own = self.endpoints(inventory)?;
        let offered = own.iter().filter_map(|it| it.service.as_ref()).join(", ");
        ensure!(
            self.service.is_none() || !offered.is_empty(),
            "{asked} is no application with Services; leave out --service"
        );
        let chosen = own.into_iter().filter(|it| self.service.is_none() || self.service == it.service);
        chosen.exactly_one().or_else(|_| bail!("choose one of {name}'s Services with --service: {offered}"))
    }

    /// The bare spec for one of the application's HTTPRoutes. A tenant may be unable to list those, so an
    /// application that offers no Service is taken as it is written.
    pub(super) fn spec_of_route(&self, route: &str, inventory: &Inventory) -> Result<EndpointAttachmentSpec> {
        let application_ref = match (self.endpoints(inventory), &self.to.kind) {
            (Ok(own), _) => {
                let offered = own.into_iter().find(|it| it.service.is_some());
                offered
                    .with_context(|| format!("{} is no application; leave out --route", self.to))?
                    .application
            }
            (Err(_), Some(kind)) if self.to.plain_kinds().is_empty() => ApplicationRef {
                group: ApplicationRef::default_group(),
                kind: kind.clone(),
                name: self.to.name.clone(),
            },
            (Err(unknown), _) => return Err(unknown),
        };
        let endpoint = attachment::Endpoint { service_name: None, route_name: Some(route.into()) };
        Ok(EndpointAttachmentSpec {
            application_ref,
            endpoint: Some(endpoint),
            load_balancer: None,
            gateway: None,
        })
    }
}
