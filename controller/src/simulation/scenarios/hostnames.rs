//! Attachments on a shared Gateway.

use mooring_api::{
    Reason::*,
    keys::{annotation, label},
};
use serde_json::{Value, json};

use super::{Scene, scenarios};
use crate::{
    index::Kind::*,
    simulation::{objects::*, routes::*},
};

fn site(hostname: &str) -> Value {
    on_gateway("HTTP", hostname, None)
}

fn labels(labels: Value) -> Value {
    json!({ "metadata": { "labels": labels } })
}

impl Scene {
    fn shared() -> Self {
        let mut scene = Self::new();
        scene.store.share_gateway();
        scene.settle();
        scene
    }

    fn url(&self, attachment: &str) -> &str {
        self.get(Attachment, attachment)["status"]["url"].as_str().unwrap_or_default()
    }

    /// The name and the spec of the only route that attachments have made.
    #[track_caller]
    fn route(&self) -> (String, &Value) {
        let [(_, route)] = self.store.routes().collect::<Vec<_>>()[..] else {
            panic!("there is not one route")
        };
        (route.observed.meta.key.to_string(), &route.object["spec"])
    }

    fn has_no_route(&self) -> bool {
        self.store.routes().next().is_none()
    }

    fn listen(&mut self, listeners: &[Value]) {
        self.patch(Gateway, SHARED, gateway_with(listeners));
    }
}

scenarios! {
    fn a_route_and_its_service_come_and_go_with_the_attachment() {
        let mut s = Scene::shared();
        s.add(Attachment, "a/x", site(" WWW.A.Example. "));
        s.says(Attachment, "a/x", "Ready", Attached, "http://www.a.example");
        assert_eq!(s.get(Attachment, "a/x")["status"]["gateway"]["addresses"], json!(["192.0.2.1"]));
        let ((route, spec), service) = (s.route(), s.service_of("a/x"));
        assert_eq!((&spec["hostnames"], &spec["parentRefs"][0]["sectionName"]), (&json!(["www.a.example"]), &json!("http-80")));
        assert_eq!(spec["rules"][0]["backendRefs"][0]["name"], service["metadata"]["name"]);
        assert_eq!((&service["spec"]["type"], &service["spec"]["selector"]), (&json!("ClusterIP"), &json!({ "app": "vm" })));
        assert!(s.all(Claim).is_empty());

        s.patch(HttpRoute, &route, json!({ "spec": { "hostnames": ["www.b.example"] } }));
        assert_eq!(s.route().1["hostnames"], json!(["www.a.example"]));
        s.delete(HttpRoute, &route);
        assert_ne!(s.route().0, route);
        s.delete(Release, "a/vm");
        assert!(s.has_no_route() && s.all(Service).len() == 2);
    }

    fn each_missing_part_is_named_and_heals() {
        let mut s = Scene::new();
        s.add(Attachment, "a/x", on_gateway("TLSPassthrough", "db.a.example", None));
        s.says(Attachment, "a/x", "Ready", RouteKindUnavailable, "no TLSRoute");
        s.add(TlsRoute, "edge/other", json!({ "spec": {} }));
        s.says(Attachment, "a/x", "Ready", HostnameNotAllowed, annotation::DOMAINS);
        s.patch(Namespace, "a", domains("*.a.example"));
        s.says(Attachment, "a/x", "Ready", HostnameNotAllowed, "is no hostname");
        s.patch(Namespace, "a", domains("other.example,\r\n A.Example."));
        s.says(Attachment, "a/x", "Ready", GatewayNotFound, "no default Gateway");
        s.patch(Namespace, "a", annotations(json!({ annotation::GATEWAY: " Edge/Shared " })));
        s.says(Attachment, "a/x", "Ready", GatewayNotFound, "edge/shared");
        s.add(Gateway, SHARED, gateway_with(&[listener("HTTPS", 443)]));
        s.says(Attachment, "a/x", "Ready", NoMatchingListener, "Passthrough");
        assert!(s.has_no_route());

        s.has_agents = false;
        s.listen(&[listener("TLS", 443)]);
        s.says(Attachment, "a/x", "Ready", WaitingForGateway, "has not answered");
        let (route, spec) = s.route();
        let refusal = [condition("Accepted", "False", "UnsupportedValue", &json!(1))];
        let answer = json!({ "parentRef": spec["parentRefs"][0], "conditions": refusal });
        s.patch(TlsRoute, &route, json!({ "status": { "parents": [answer] } }));
        s.says(Attachment, "a/x", "Ready", RouteNotAccepted, "UnsupportedValue");
        s.has_agents = true;
        s.patch(TlsRoute, &route, json!({ "status": null }));
        assert_eq!(s.url("a/x"), "tls://db.a.example:443");
        s.patch(Gateway, SHARED, json!({ "status": { "listeners": [] } }));
        s.says(Attachment, "a/x", "Ready", GatewayNotProgrammed, "Pending");
    }

    fn a_hostname_belongs_to_the_most_specific_domain() {
        let mut s = Scene::shared();
        s.patch(Namespace, "a", domains("example"));
        for (id, hostname) in [("a/x", "www.b.example"), ("a/y", "b.example")] {
            s.add(Attachment, id, site(hostname));
            s.says(Attachment, id, "Ready", HostnameNotAllowed, "given to another namespace");
        }
        s.add(Attachment, "b/x", site("notb.example"));
        s.says(Attachment, "b/x", "Ready", HostnameNotAllowed, "use a name under b.example");
        s.add(Attachment, "a/z", site("www.c.example"));
        assert_eq!(s.route().1["hostnames"], json!(["www.c.example"]));

        s.patch(Namespace, "b", domains("c.example"));
        assert!(s.has_no_route() && s.url("a/z").is_empty());
        s.add(Attachment, "b/z", site("www.c.example"));
        assert_eq!(s.url("b/z"), "http://www.c.example");
    }

    fn the_older_attachment_keeps_a_hostname_even_while_its_endpoint_is_away() {
        let mut s = Scene::shared();
        for namespace in ["a", "b"] {
            s.patch(Namespace, namespace, domains("both.example"));
        }
        s.add(Attachment, "b/z", site("both.example"));
        s.add(Attachment, "a/x", on_gateway("TLSPassthrough", "BOTH.example.", None));
        s.says(Attachment, "a/x", "Ready", HostnameInUse, "of another namespace");
        s.delete(Service, "b/vm");
        s.says(Attachment, "b/z", "Provisioned", EndpointDetached, "hostname is kept");
        assert!(s.has_no_route());
        s.delete(Attachment, "b/z");
        assert_eq!(s.url("a/x"), "tls://both.example:443");
    }

    fn an_older_route_of_anybodys_is_not_shadowed() {
        let mut s = Scene::shared();
        let parents = json!([{ "namespace": "edge", "name": "shared" }]);
        s.add(HttpRoute, "a/own", json!({ "spec": { "hostnames": ["www.a.example"], "parentRefs": parents } }));
        s.add(Attachment, "a/x", site("www.a.example"));
        s.says(Attachment, "a/x", "Ready", HostnameInUse, "older route own");
        assert!(s.has_no_route());
        s.delete(HttpRoute, "a/own");
        assert_eq!(s.url("a/x"), "http://www.a.example");
    }

    fn a_route_that_moves_gives_way_to_an_older_one_on_any_listener() {
        let mut s = Scene::shared();
        s.add(Gateway, "edge/second", gateway_with(&[listener("HTTP", 80), listener("HTTPS", 443)]));
        let parents = json!([{ "name": "second", "sectionName": "https-443" }]);
        s.add(HttpRoute, "edge/own", json!({ "spec": { "hostnames": ["www.a.example"], "parentRefs": parents } }));
        s.add(Attachment, "a/x", on_gateway("HTTP", "www.a.example", Some(80)));
        assert_eq!(s.url("a/x"), "http://www.a.example");
        s.patch(Attachment, "a/x", json!({ "spec": { "gateway": { "gatewayRef": { "namespace": "edge", "name": "second" } } } }));
        s.says(Attachment, "a/x", "Ready", HostnameInUse, "older route");
        assert!(s.has_no_route());
    }

    fn a_tenant_cannot_keep_a_route_by_stalling_or_leaving_its_attachment() {
        let served = || {
            let mut s = Scene::shared();
            s.add(Attachment, "a/x", site("www.a.example"));
            (s.route().0, s)
        };
        let (route, mut s) = served();
        s.patch(HttpRoute, &route, json!({ "metadata": { "ownerReferences": null } }));
        assert!(!s.exists(HttpRoute, &route));

        // The new owner exists, so the garbage collector would leave the route.
        let (route, mut s) = served();
        let uid = s.get(Pod, "a/vm")["metadata"]["uid"].clone();
        let owner = json!({ "apiVersion": "v1", "kind": "Pod", "name": "vm", "uid": uid, "controller": true });
        s.patch(HttpRoute, &route, json!({ "metadata": { "ownerReferences": [owner] } }));
        assert!(!s.exists(HttpRoute, &route));

        let (_, mut s) = served();
        s.patch(Attachment, "a/x", json!({ "metadata": { "finalizers": [STUCK] } }));
        s.delete(Attachment, "a/x");
        assert!(s.has_no_route());

        let forged = json!([{ "manager": "other", "subresource": "status", "time": "2099-01-01T00:00:00Z" }]);
        for loss in [json!({ label::SUSPENDED: "a" }), json!({ label::HOST: null })] {
            let (_, mut s) = served();
            s.patch(Attachment, "a/x", json!({ "metadata": { "managedFields": forged } }));
            s.told(Attachment, "a/x", OtherController, "");
            s.patch(Namespace, "a", labels(loss));
            assert!(s.has_no_route());
        }
    }

    fn the_routes_service_cannot_be_pointed_out_of_the_namespace() {
        let mut s = Scene::shared();
        s.add(Attachment, "a/x", site("www.a.example"));
        let outwards = json!({ "spec": { "type": "ExternalName", "externalName": "vm.b.svc" } });
        s.patch(Service, &s.rendered("a/x").unwrap(), outwards);
        let spec = &s.service_of("a/x")["spec"];
        assert_eq!((&spec["type"], &spec["externalName"]), (&json!("ClusterIP"), &Value::Null));
    }

    fn a_suspended_vm_loses_its_route() {
        let mut s = Scene::shared();
        let owner = json!({
            "apiVersion": "kubevirt.io/v1", "kind": "VirtualMachineInstance", "name": "vm", "uid": "u", "controller": true,
        });
        s.patch(Pod, "a/vm", json!({ "metadata": { "ownerReferences": [owner] } }));
        s.add(Attachment, "a/x", site("www.a.example"));
        assert_eq!(s.url("a/x"), "http://www.a.example");
        s.patch(Namespace, "a", annotations(json!({ "suspended-vm.local.sdn.cozystack.io/vm": "spam" })));
        s.says(Attachment, "a/x", "Ready", Suspended, "spam");
        assert!(s.has_no_route());
    }

    fn a_tcp_listener_goes_to_the_oldest_that_it_admits() {
        let mut s = Scene::shared();
        s.add(Attachment, "b/p", on_gateway("TCP", "b.example", Some(PRIVATE_PORT)));
        s.says(Attachment, "b/p", "Ready", NoMatchingListener, "on port 2222");
        s.add(Attachment, "a/p", on_gateway("TCP", "a.example", Some(PRIVATE_PORT)));
        assert_eq!(s.url("a/p"), "tcp://a.example:2222");

        s.add(Attachment, "a/x", on_gateway("TCP", "a.example", None));
        s.says(Attachment, "a/x", "Ready", NoMatchingListener, "ports 5432, 2222");
        s.add(Attachment, "b/x", on_gateway("TCP", "b.example", None));
        s.add(Attachment, "a/y", on_gateway("TCP", "a.example", Some(5432)));
        s.says(Attachment, "a/y", "Ready", ListenerInUse, "port 5432");
        s.listen(&[listener("TCP", 3306), listener("TCP", 5432)]);
        assert_eq!(s.url("b/x"), "tcp://b.example:5432");
        s.delete(Attachment, "b/x");
        assert_eq!(s.url("a/y"), "tcp://a.example:5432");
    }

    fn a_site_never_falls_back_to_plain_text() {
        let mut s = Scene::shared();
        let https = |hostname: &str| merged(listener("HTTPS", 443), json!({ "hostname": hostname }));
        s.listen(&[listener("HTTP", 80), https("*.b.example")]);
        s.add(Attachment, "a/x", site("www.a.example"));
        s.says(Attachment, "a/x", "Ready", NoMatchingListener, "no HTTPS listener for www.a.example");
        s.listen(&[listener("HTTP", 80), https("*.a.example")]);
        assert_eq!(s.url("a/x"), "https://www.a.example");
        s.patch(Attachment, "a/x", json!({ "spec": { "gateway": { "port": 80 } } }));
        assert_eq!(s.url("a/x"), "http://www.a.example");
    }

    fn cozystack_makes_its_https_listener_once_a_route_asks() {
        let mut s = Scene::shared();
        s.patch(Namespace, "a", labels(json!({ label::GATEWAY_OWNER: "root" })));
        s.patch(Namespace, "a", annotations(json!({ annotation::GATEWAY: null })));
        s.add(Gateway, "root/cozystack", gateway_with(&[listener("HTTP", 80)]));
        s.add(Attachment, "a/x", site("www.a.example"));
        assert_eq!(s.route().1["parentRefs"][0]["port"], 443);
        s.patch(Gateway, "root/cozystack", gateway_with(&[listener("HTTP", 80), listener("HTTPS", 443)]));
        s.says(Attachment, "a/x", "Ready", Attached, "https://www.a.example");
    }

    fn an_applications_route_passes_the_gate_and_its_rules_are_followed() {
        let mut s = Scene::shared();
        let named = json!({ "spec": { "endpoint": { "serviceName": null, "routeName": "ui" } } });
        s.add(Attachment, "a/x", merged(site("ui.a.example"), named));
        s.says(Attachment, "a/x", "Resolved", EndpointNotFound, "endpoint.routeName");
        let rules = |port| json!({ "spec": { "rules": [{ "backendRefs": [{ "name": "vm", "port": port }] }] } });
        s.add(HttpRoute, "a/ui", rules(80));
        s.says(Attachment, "a/x", "Resolved", EndpointLineageMismatch, "HTTPRoute");
        s.patch(HttpRoute, "a/ui", lineage("VMInstance", "vm"));
        s.says(Attachment, "a/x", "Resolved", EndpointNotTenantFacing, "");
        s.patch(HttpRoute, "a/ui", labels(json!({ label::TENANT_RESOURCE: "true" })));
        s.patch(HttpRoute, "a/ui", rules(8080));
        assert_eq!((&s.route().1["rules"], s.rendered("a/x")), (&rules(8080)["spec"]["rules"], None));
        s.patch(HttpRoute, "a/ui", labels(json!({ label::TENANT_RESOURCE: null })));
        assert!(s.has_no_route());
    }

    fn a_guard_and_a_suspension_withdraw_the_route() {
        let mut s = Scene::shared();
        s.add(Attachment, "a/x", site("www.a.example"));
        s.patch(Namespace, "a", labels(json!({ label::SUSPENDED: "a" })));
        s.says(Attachment, "a/x", "Ready", Suspended, "");
        assert!(s.has_no_route());
        s.patch(Namespace, "a", labels(json!({ label::SUSPENDED: null })));
        assert_eq!(s.url("a/x"), "http://www.a.example");
        s.restart("--provisioner=built-in --guard=VMInstance=tls.required");
        s.says(Attachment, "a/x", "Ready", GuardRefused, "tls.required");
        assert!(s.has_no_route());
    }
}
