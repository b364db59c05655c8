//! The Gateway API's routes: ours, applications' own, and any that compete with ours.

use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use mooring_api::{
    attachment::ApplicationRef,
    condition::Condition,
    hostname::Hostname,
    keys::{annotation, label},
};
use serde::Deserialize;
use serde_json::Value;

use super::{
    Index, Key, Link, Meta, Record, Row,
    foreign::{self, ParentRef, RouteParentStatus, RouteStatus},
    meta,
};

#[derive(PartialEq)]
pub(crate) struct Route {
    /// Null unless the route is ours, or one that an attachment may name.
    pub spec: Value,
    pub application: Option<ApplicationRef>,
    pub is_tenant_facing: bool,
    /// Only a route that we rendered has one.
    pub digest: Option<String>,
    /// Without its wildcards, which lose to any exact name.
    hostnames: Vec<Hostname>,
    parents: Vec<ParentRef>,
    answers: Vec<RouteParentStatus>,
}

/// A place on a Gateway that a route may ask for.
#[derive(Clone, Copy)]
pub(crate) struct Section<'a> {
    pub gateway: &'a Key,
    /// `None` for a listener that is yet to be made.
    pub listener: Option<&'a str>,
    pub port: u16,
}

impl ParentRef {
    pub(crate) fn gateway(&self, route: &Meta) -> Option<Key> {
        let namespace = self.namespace.as_deref().unwrap_or(route.key.namespace());
        self.kind.as_deref().is_none_or(|kind| kind == "Gateway").then(|| Key::new(namespace, &self.name))
    }

    pub(crate) fn covers(&self, route: &Meta, section: Section) -> bool {
        self.gateway(route).as_ref() == Some(section.gateway)
            && self.section_name.as_deref().is_none_or(|name| Some(name) == section.listener)
            && self.port.is_none_or(|port| port == section.port)
    }
}

impl Route {
    fn parse(metadata: &ObjectMeta, spec: Value, status: RouteStatus) -> Self {
        let is_tenant_facing = meta::label(metadata, label::TENANT_RESOURCE) == Some("true");
        let is_kept = is_tenant_facing || Meta::parse(metadata).is_rendered();
        let hostnames = spec["hostnames"].as_array().into_iter().flatten();
        Self {
            application: ApplicationRef::of(metadata),
            is_tenant_facing,
            digest: meta::label(metadata, label::ATTACHMENT)
                .and(meta::annotation(metadata, annotation::DIGEST))
                .map(String::from),
            hostnames: hostnames.filter_map(|name| name.as_str()?.parse().ok()).collect(),
            parents: Vec::deserialize(&spec["parentRefs"]).unwrap_or_default(),
            answers: status.parents,
            spec: if is_kept { spec } else { Value::Null },
        }
    }

    pub(crate) fn asks_for_gateway(&self, meta: &Meta, gateway: &Key) -> bool {
        self.parents.iter().any(|parent| parent.gateway(meta).as_ref() == Some(gateway))
    }

    /// Whether it asks for such a parent, and one has accepted it.
    pub(crate) fn is_accepted(&self, is_such: impl Fn(&ParentRef) -> bool) -> bool {
        let mut said = self.answers.iter().filter(|it| is_such(&it.parent_ref)).flat_map(|it| &it.conditions);
        self.parents.iter().any(&is_such) && said.any(|it| it.type_ == "Accepted" && it.status == "True")
    }

    /// What the Gateway has said of the route in this section, of any generation.
    pub(crate) fn answers(&self, meta: &Meta, section: Section) -> impl Iterator<Item = &Condition> {
        self.answers
            .iter()
            .filter(move |it| it.parent_ref.covers(meta, section))
            .flat_map(|it| &it.conditions)
    }

    /// The names of the backends in its rules.
    pub(crate) fn backends(&self) -> impl Iterator<Item = &str> {
        let rules = self.spec["rules"].as_array().into_iter().flatten();
        rules.filter_map(|rule| rule["backendRefs"].as_array()).flatten().filter_map(|it| it["name"].as_str())
    }

    fn links(&self, meta: &Meta) -> Vec<Link> {
        let names = self.hostnames.iter().cloned().map(Link::Hostname);
        names.chain(meta.controller().map(|owner| Link::owner(&owner.uid))).collect()
    }

    /// A TCPRoute has no hostname, and competes for a listener.
    fn tcp_links(&self, meta: &Meta) -> Vec<Link> {
        let gateways = self.parents.iter().filter_map(|parent| parent.gateway(meta)).map(Link::Gateway);
        gateways.chain(self.links(meta)).collect_vec()
    }
}

macro_rules! route_kind {
    ($record:ident, $object:ident, $links:ident) => {
        #[derive(PartialEq, derive_more::Deref)]
        pub(crate) struct $record(Route);

        impl Record for $record {
            type Object = foreign::$object;

            fn parse(route: foreign::$object) -> Self {
                Self(Route::parse(&route.metadata, route.spec, route.status))
            }

            fn links(&self, meta: &Meta) -> Vec<Link> {
                self.0.$links(meta)
            }
        }
    };
}

route_kind!(HttpRoute, HTTPRoute, links);
route_kind!(TlsRoute, TLSRoute, links);
route_kind!(TcpRoute, TCPRoute, tcp_links);

/// Any of the three kinds.
pub(crate) trait RouteRecord: Record + std::ops::Deref<Target = Route> {}
impl<T: Record + std::ops::Deref<Target = Route>> RouteRecord for T {}

impl Index {
    /// The routes of every kind under `link`.
    pub(crate) fn routes(&self, link: &Link) -> impl Iterator<Item = (&Meta, &Route)> + use<'_> {
        fn parts<T: RouteRecord>(row: &Row<T>) -> (&Meta, &Route) {
            (&row.meta, row)
        }
        let http = self.http_routes.linked(link).map(parts);
        http.chain(self.tls_routes.linked(link).map(parts)).chain(self.tcp_routes.linked(link).map(parts))
    }
}
