//! Attachments on a shared Gateway: its objects, its controller, what people do with it, and what must hold.

use itertools::Itertools;
use mooring_api::keys::{annotation, label};
use rand::{Rng, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Value, json};

use super::{
    objects::{annotations, attachment, key, merged},
    store::{Store, Stored},
};
use crate::index::{Attachment, Kind};

pub(super) const SHARED: &str = "edge/shared";
pub(super) const ROUTES: [Kind; 3] = [Kind::HttpRoute, Kind::TlsRoute, Kind::TcpRoute];
/// The TCP listener that only the namespace `a` is given.
pub(super) const PRIVATE_PORT: u16 = 2222;

pub(super) fn listener(protocol: &str, port: u16) -> Value {
    json!({
        "name": format!("{}-{port}", protocol.to_lowercase()),
        "protocol": protocol,
        "port": port,
        "tls": { "mode": if protocol == "TLS" { "Passthrough" } else { "Terminate" } },
        "allowedRoutes": { "namespaces": { "from": "All" } },
    })
}

/// A Gateway whose listeners are all ready.
pub(super) fn gateway_with(listeners: &[Value]) -> Value {
    let ready = [condition("Programmed", "True", "Programmed", &Value::Null)];
    let reports = listeners.iter().map(|it| json!({ "name": it["name"], "conditions": ready })).collect_vec();
    json!({
        "spec": { "gatewayClassName": "proxy", "listeners": listeners },
        "status": { "addresses": [{ "value": "192.0.2.1" }], "listeners": reports },
    })
}

pub(super) fn shared_gateway() -> Value {
    let only_a = json!({ "from": "Selector", "selector": { "matchLabels": { "tenant": "a" } } });
    let private = merged(listener("TCP", PRIVATE_PORT), json!({ "allowedRoutes": { "namespaces": only_a } }));
    gateway_with(&[listener("HTTP", 80), listener("TLS", 443), listener("TCP", 5432), private])
}

pub(super) fn condition(type_: &str, status: &str, reason: &str, generation: &Value) -> Value {
    json!({
        "type": type_, "status": status, "reason": reason, "message": "",
        "observedGeneration": generation, "lastTransitionTime": "2026-01-01T00:00:00Z",
    })
}

/// An attachment of the VM `vm`.
pub(super) fn on_gateway(protocol: &str, hostname: &str, port: Option<u16>) -> Value {
    let asked = json!({ "protocol": protocol, "hostname": hostname, "port": port });
    merged(attachment(Value::Null), json!({ "spec": { "loadBalancer": null, "gateway": asked } }))
}

pub(super) fn domains(list: &str) -> Value {
    annotations(json!({ annotation::DOMAINS: list }))
}

impl Store {
    /// Installs the routes' CRDs, and gives `a` and `b` the shared Gateway and a domain each.
    pub(super) fn share_gateway(&mut self) {
        for kind in ROUTES {
            self.add(kind, "edge/other", json!({ "spec": {} }));
        }
        self.add(Kind::Gateway, SHARED, shared_gateway());
        for name in ["a", "b"] {
            let host = json!({ "metadata": { "labels": { label::HOST: format!("{name}.example") } } });
            let given = merged(host, annotations(json!({ annotation::GATEWAY: SHARED })));
            self.patch(Kind::Namespace, &key(name), &given);
        }
    }

    /// Plays a Gateway controller that accepts every route, whoever else has its hostname.
    pub(super) fn accept_routes(&mut self) {
        let answer = |Stored { object, observed }: &Stored| {
            let (parent, generation) =
                (object["spec"]["parentRefs"].get(0)?, &object["metadata"]["generation"]);
            let answered = &object["status"]["parents"][0]["conditions"][0]["observedGeneration"];
            let answer = json!({ "parentRef": parent, "conditions": [condition("Accepted", "True", "Accepted", generation)] });
            (answered != generation)
                .then(|| (observed.meta.key.clone(), json!({ "status": { "parents": [answer] } })))
        };
        for kind in ROUTES {
            for (key, patch) in self.all(kind).filter_map(answer).collect_vec() {
                self.patch(kind, &key, &patch);
            }
        }
    }

    /// A tenant or an admin does something on the shared Gateway.
    pub(super) fn act_on_gateway(&mut self, random: &mut StdRng) {
        let namespace = *["a", "b"].choose(random).unwrap();
        let id = format!("{namespace}/{}", ["p", "q", "r"].choose(random).unwrap());
        let hostname =
            *["www.a.example", "WWW.b.example.", "both.example", "Both.Example"].choose(random).unwrap();
        match random.random_range(0..14) {
            0..5 => {
                let protocol = ["HTTP", "TLSPassthrough"].choose(random).unwrap();
                self.add(Kind::Attachment, &id, on_gateway(protocol, hostname, None));
            }
            5..8 => {
                let port = *[5432, 5432, PRIVATE_PORT].choose(random).unwrap();
                self.add(
                    Kind::Attachment,
                    &id,
                    on_gateway("TCP", &format!("{namespace}.example"), Some(port)),
                );
            }
            8 => _ = self.delete(Kind::Attachment, &key(&id)),
            9..12 => {
                let list = ["both.example", "both.example", ""].choose(random).unwrap();
                self.patch(Kind::Namespace, &key(namespace), &domains(list));
            }
            12 => {
                self.delete(Kind::Gateway, &key(SHARED));
                self.add(Kind::Gateway, SHARED, shared_gateway());
            }
            _ => {
                let route = self.routes().next().map(|(kind, it)| (kind, it.observed.meta.key.clone()));
                route.into_iter().for_each(|(kind, key)| _ = self.delete(kind, &key));
            }
        }
    }

    /// Those that attachments have made.
    pub(super) fn routes(&self) -> impl Iterator<Item = (Kind, &Stored)> {
        let all = ROUTES.into_iter().flat_map(|kind| self.all(kind).map(move |route| (kind, route)));
        all.filter(|(_, route)| route.observed.meta.is_rendered())
    }

    /// What must hold after every request.
    pub(super) fn check_routes(&self) {
        for (_, Stored { object, observed }) in self.routes() {
            let (namespace, prize) = (observed.meta.key.namespace(), prize_of(object));
            let is_anothers = match namespace {
                "a" => prize.ends_with("b.example"),
                _ => prize.ends_with("a.example") || prize == format!("tcp-{PRIVATE_PORT}"),
            };
            assert!(!is_anothers, "{namespace} has a route for {prize}");
        }
    }

    /// Once nothing is left to do, each hostname and listener has one route: that of the oldest who may have it.
    pub(super) fn check_settled_routes(&self) {
        let has_gateway = self.get(Kind::Gateway, &key(SHARED)).is_some();
        let wishes = self.parsed::<Attachment>().filter(|(meta, _)| has_gateway && !meta.deleting);
        let entitled = wishes.filter_map(|(meta, attachment)| {
            let (asked, namespace) = (attachment.spec.gateway.as_ref()?, meta.key.namespace());
            let given = &self.get(Kind::Namespace, &key(namespace))?.object["metadata"]["annotations"];
            let hostname = asked.hostname.trim_end_matches('.').to_lowercase();
            let (prize, is_entitled) = match asked.port {
                Some(port) => (format!("tcp-{port}"), port != PRIVATE_PORT || namespace == "a"),
                None => {
                    let is_own = hostname == format!("www.{namespace}.example");
                    (hostname.clone(), is_own || given[annotation::DOMAINS] == *hostname)
                }
            };
            is_entitled.then_some((
                prize,
                ((meta.created, attachment.sequence.unwrap_or(u64::MAX), &meta.key), &meta.uid),
            ))
        });
        let winners =
            entitled.into_grouping_map().min().into_iter().map(|(prize, (_, uid))| (prize, Some(uid)));
        let holders = self
            .routes()
            .map(|(_, it)| (prize_of(&it.object), it.observed.meta.controller().map(|owner| &owner.uid)));
        assert_eq!(holders.sorted().collect_vec(), winners.sorted().collect_vec(), "the routes' holders");
        let ready = self.parsed::<Attachment>().filter(|(_, it)| !it.status.url.is_empty());
        assert_eq!(ready.count(), self.routes().count(), "the attachments that show a URL");
    }
}

/// A route's hostname, or else its listener.
fn prize_of(route: &Value) -> String {
    let spec = &route["spec"];
    spec["hostnames"][0].as_str().or(spec["parentRefs"][0]["sectionName"].as_str()).unwrap().into()
}
