use mooring_api::{
    Reason::*,
    keys::{annotation, label},
    limits::PORTS_PER_ADDRESS,
};
use serde_json::{Value, json};

use super::{Scene, scenarios};
use crate::{index::Kind::*, simulation::objects::*};

fn tls(required: Value) -> Value {
    json!({ "spec": { "values": { "tls": { "required": required } } } })
}

/// Cozystack's definition of a VMInstance whose chart has this one value under `tls`.
fn definition(value: &str) -> Value {
    let schema = json!({ "properties": { "tls": { "properties": { value: { "type": "boolean" } } } } });
    json!({ "spec": { "application": { "kind": "VMInstance", "openAPISchema": schema.to_string() } } })
}

impl Scene {
    /// Plays Flux, which has installed the release's present values.
    fn apply_release(&mut self) {
        let generation = self.get(Release, "a/vm")["metadata"]["generation"].clone();
        let status = json!({ "observedGeneration": generation, "conditions": [{ "type": "Ready", "status": "True" }] });
        self.patch(Release, "a/vm", json!({ "status": status }));
    }
}

scenarios!(
    fn a_minted_claim_and_its_address_go_with_the_attachment() {
        let mut s = Scene::attached();
        s.says(Attachment, "a/x", "Resolved", Resolved, "");
        s.says(Attachment, "a/x", "Provisioned", Provisioned, "");
        s.told(Attachment, "a/x", ClaimMinted, "");
        s.told(Attachment, "a/x", Rendered, "");
        s.never_told(ClaimNotBound);
        assert_eq!(s.get(Attachment, "a/x")["status"]["nodeName"], "node-1");
        s.delete(Release, "a/vm");
        assert!([Attachment, Claim, Address, NatMap].into_iter().all(|kind| s.all(kind).is_empty()));
    }

    fn the_service_says_what_the_attachment_says_and_keeps_others_edits() {
        let mut s = Scene::new();
        let id = format!("a/9.{}", "n".repeat(70));
        s.add(
            Attachment,
            &id,
            attachment(json!({
                "method": "PortList", "family": "Dual", "ports": [443, 22], "egress": "Primary",
                "extraPorts": [{ "protocol": "UDP", "port": 51820 }, { "port": 30000, "endPort": 30100 }],
                "sourceRanges": [" 2001:DB8:C::/48", "192.0.2.10"],
            })),
        );
        let (metadata, spec) = (&s.service_of(&id)["metadata"], &s.service_of(&id)["spec"]);
        assert_eq!(metadata["generateName"], format!("ea-9-{}-", "n".repeat(52)));
        assert_eq!(metadata["labels"][label::ATTACHMENT].as_str().unwrap().len(), 63);
        assert_eq!(metadata["labels"]["velero.io/exclude-from-backup"], "true");
        let marks =
            [annotation::WHOLE_IP, annotation::ALLOW_ICMP, annotation::EGRESS, annotation::EXTRA_PORTS];
        assert_eq!(
            marks.map(|key| &metadata["annotations"][key]),
            ["false", "true", "Primary", "udp/51820,tcp/30000-30100"]
        );
        assert_eq!(
            spec["ports"][0],
            json!({ "name": "port-22", "protocol": "TCP", "port": 22, "targetPort": 22 })
        );
        assert_eq!(
            (&spec["ipFamilyPolicy"], &spec["ipFamilies"]),
            (&json!("RequireDualStack"), &json!(["IPv4", "IPv6"]))
        );
        assert_eq!(
            s.map()["addresses"][0]["filter"]["sourceRanges"],
            json!(["192.0.2.10/32", "2001:db8:c::/48"])
        );

        let edit =
            json!({ "metadata": { "annotations": { "theirs": "kept", annotation::WHOLE_IP: "true" } } });
        s.patch(Service, &s.rendered(&id).unwrap(), edit);
        s.patch(Attachment, &id, wish(json!({ "ports": null, "egress": null })));
        let annotations = &s.service_of(&id)["metadata"]["annotations"];
        assert_eq!(
            ["theirs", annotation::WHOLE_IP, annotation::EGRESS].map(|key| annotations[key].as_str()),
            [Some("kept"), Some("false"), None]
        );
        let ports = json!([{ "protocol": "TCP", "port": 30000, "endPort": 30100 }, { "protocol": "UDP", "port": 51820 }]);
        assert_eq!(s.map()["addresses"][0]["filter"]["ports"], ports);
    }

    fn selector_and_ports_track_the_endpoint() {
        let mut s = Scene::new();
        s.add(Attachment, "a/x", attachment(json!({})));
        s.says(Attachment, "a/x", "Provisioned", NothingToPublish, "set ports");
        assert!(s.all(Claim).is_empty());
        let ports =
            json!([{ "name": "sql", "port": 5432, "targetPort": "db" }, { "name": "metrics", "port": 9187 }]);
        s.patch(Service, "a/vm", json!({ "spec": { "ports": ports } }));
        assert_eq!((s.phase(Attachment, "a/x"), &s.service_of("a/x")["spec"]["ports"]), ("Attached", &ports));

        s.patch(Attachment, "a/x", wish(json!({ "ports": [5432, 1] })));
        s.patch(Service, "a/vm", json!({ "spec": { "selector": { "app": null, "role": "primary" } } }));
        let spec = &s.service_of("a/x")["spec"];
        assert_eq!((&spec["ports"], &spec["selector"]), (&json!([ports[0]]), &json!({ "role": "primary" })));
        s.patch(Service, "a/vm", json!({ "spec": { "selector": null } }));
        s.says(Attachment, "a/x", "Provisioned", NothingToPublish, "no selector");
        assert!(s.rendered("a/x").is_none() && s.all(Claim).len() == 1);
    }

    fn the_gate_admits_only_the_applications_own_tenant_facing_service() {
        let mut s = Scene::new();
        s.add(
            Attachment,
            "a/x",
            merged(whole_ip(), json!({ "spec": { "applicationRef": { "name": "other" } } })),
        );
        s.says(Attachment, "a/x", "Resolved", ApplicationNotFound, "VMInstance \"other\"");
        s.says(Attachment, "a/x", "Provisioned", ApplicationNotFound, "");
        s.add(Release, "a/other", lineage("VMInstance", "other"));
        s.says(Attachment, "a/x", "Resolved", EndpointLineageMismatch, "");
        s.patch(Attachment, "a/x", json!({ "spec": { "endpoint": { "serviceName": "other" } } }));
        s.says(Attachment, "a/x", "Resolved", EndpointNotFound, "");

        let facing = json!({ "metadata": { "labels": { label::TENANT_RESOURCE: "true" } } });
        let owner = json!({
            "apiVersion": "v",
            "kind": "EndpointAttachment",
            "name": "x",
            "uid": s.get(Pod, "a/vm")["metadata"]["uid"],
            "controller": true,
        });
        for hidden in [
            json!({ "metadata": { "labels": { label::TENANT_RESOURCE: "True" } } }),
            merged(
                facing.clone(),
                json!({ "metadata": { "labels": { "cluster.x-k8s.io/tenant-service-name": "" } } }),
            ),
            merged(facing, json!({ "metadata": { "ownerReferences": [owner] } })),
        ] {
            s.add(
                Service,
                "a/other",
                merged(merged(load_balancer(), lineage("VMInstance", "other")), hidden),
            );
            s.says(Attachment, "a/x", "Resolved", EndpointNotTenantFacing, "");
            s.delete(Service, "a/other");
        }
        assert!(s.phase(Attachment, "a/x") == "Pending" && s.all(Claim).is_empty());
    }

    fn a_recreated_application_inherits_nothing() {
        let mut s = Scene::attached();
        s.add(Release, "a/again", lineage("VMInstance", "vm"));
        assert_eq!(s.phase(Attachment, "a/x"), "Attached");
        s.patch(Release, "a/vm", json!({ "metadata": { "labels": null } }));
        s.says(Attachment, "a/x", "Resolved", ApplicationIncarnationChanged, "new attachment");
        assert!(s.all(NatMap).is_empty());
    }

    fn losing_the_endpoint_detaches_and_keeps_the_address() {
        let mut s = Scene::attached();
        let (endpoint, service) = (s.get(Service, "a/vm").clone(), s.rendered("a/x").unwrap());
        s.patch(Service, &service, json!({ "metadata": { "finalizers": ["example.com/slow"] } }));
        s.delete(Service, "a/vm");
        s.told(Attachment, "a/x", Withdrawn, "does not exist");
        s.says(Attachment, "a/x", "Provisioned", WithdrawalPending, "");
        s.patch(Service, &service, json!({ "metadata": { "finalizers": null } }));
        s.says(Attachment, "a/x", "Provisioned", EndpointDetached, "claim is kept");
        assert!(s.phase(Attachment, "a/x") == "Detached" && s.all(NatMap).is_empty());
        s.add(Service, "a/vm", endpoint);
        assert_eq!((s.phase(Attachment, "a/x"), s.addresses(Attachment, "a/x")), ("Attached", "203.0.113.1"));
    }

    fn a_named_claim_has_one_user_at_a_time_and_outlives_them() {
        let mut s = Scene::new();
        let named = merged(whole_ip(), wish(json!({ "claimName": "ip" })));
        s.add(Attachment, "a/x", named.clone());
        s.says(Attachment, "a/x", "Provisioned", ClaimNotFound, "\"ip\"");
        s.add(Claim, "a/ip", json!({ "spec": { "addressName": "later" } }));
        s.says(Attachment, "a/x", "Provisioned", ClaimPending, "addressName");
        assert!(s.rendered("a/x").is_none());
        s.add(Address, "later", address("203.0.113.9"));

        s.add(Attachment, "a/six", merged(named.clone(), wish(json!({ "family": "IPv6" }))));
        s.says(Attachment, "a/six", "Provisioned", FamilyConflict, "");
        s.add(Attachment, "a/y", named);
        s.says(Attachment, "a/y", "Provisioned", ClaimInUse, "detach it first");
        assert!(s.rendered("a/y").is_none() && s.rendered("a/six").is_none());
        s.delete(Attachment, "a/x");
        assert_eq!((s.phase(Attachment, "a/y"), s.addresses(Attachment, "a/y")), ("Attached", "203.0.113.9"));

        s.patch(Claim, "a/ip", json!({ "spec": { "family": "IPv6" } }));
        s.says(Attachment, "a/y", "Provisioned", RenderFailed, "first IP family");
    }

    fn what_the_cluster_lacks_is_refused_before_anything_is_minted() {
        let mut s = Scene::with("--placement=false");
        s.patch(ServiceCidr, "kubernetes", json!({ "spec": { "cidrs": ["10.96.0.0/16"] } }));
        s.add(Attachment, "a/x", whole_ip());
        s.says(Attachment, "a/x", "Provisioned", DatapathContractUnavailable, "");
        s.add(Attachment, "a/y", attachment(json!({ "family": "Dual", "ports": [80] })));
        s.says(Attachment, "a/y", "Provisioned", FamilyUnavailable, "IPv6");
        assert!(s.all(Claim).is_empty());
    }

    fn a_guard_that_fails_later_removes_the_service_and_keeps_the_claim() {
        let mut s = Scene::with("--guard=VMInstance=tls.required");
        s.add(Definition, "vm-instance", definition("required"));
        s.patch(
            Release,
            "a/vm",
            merged(tls(json!("true")), json!({ "spec": { "values": { "tls.required": true } } })),
        );
        s.add(Attachment, "a/x", whole_ip());
        s.says(Attachment, "a/x", "Provisioned", GuardRefused, "tls.required");
        assert!(s.all(Claim).is_empty());
        s.patch(Release, "a/vm", tls(json!(true)));
        s.apply_release();
        assert_eq!(s.phase(Attachment, "a/x"), "Attached");
        s.patch(Release, "a/vm", tls(json!(false)));
        assert!(s.rendered("a/x").is_none() && s.addresses(Attachment, "a/x") == "203.0.113.1");
    }

    fn a_tenant_cannot_escape_a_guard_by_stalling_or_leaving_its_attachment() {
        let forged = json!([{ "manager": "other", "subresource": "status", "time": "2099-01-01T00:00:00Z" }]);
        let stuck = json!({ "finalizers": [STUCK] });
        for metadata in [json!({ "ownerReferences": null }), json!({ "managedFields": forged }), stuck] {
            let mut s = Scene::with("--guard=VMInstance=tls.required");
            s.add(Definition, "vm-instance", definition("required"));
            s.patch(Release, "a/vm", tls(json!(true)));
            s.apply_release();
            s.add(Attachment, "a/x", whole_ip());
            let service = s.rendered("a/x").unwrap();
            let (kind, id) = if metadata.get("ownerReferences").is_some() {
                (Service, &*service)
            } else {
                (Attachment, "a/x")
            };
            s.patch(kind, id, json!({ "metadata": metadata }));
            if metadata.get("finalizers").is_some() {
                s.delete(Attachment, "a/x");
            }
            s.patch(Release, "a/vm", tls(json!(false)));
            assert!(!s.exists(Service, &service));
        }
    }

    fn a_guard_is_not_met_by_a_value_that_the_chart_ignores_or_has_yet_to_apply() {
        let mut s = Scene::with("--guard=VMInstance=tls.required");
        s.patch(Release, "a/vm", tls(true.into()));
        s.add(Attachment, "a/x", whole_ip());
        s.says(Attachment, "a/x", "Provisioned", GuardRefused, "has no value tls.required");
        s.add(Definition, "vm-instance", definition("enabled"));
        s.says(Attachment, "a/x", "Provisioned", GuardRefused, "has no value tls.required");
        assert!(s.all(Claim).is_empty());

        s.patch(Definition, "vm-instance", definition("required"));
        s.says(Attachment, "a/x", "Provisioned", WaitingForBackend, "HelmRelease vm");
        assert!(s.rendered("a/x").is_none());
        s.apply_release();
        // A later upgrade of the release interrupts nothing.
        s.patch(Release, "a/vm", json!({ "spec": { "values": { "replicas": 3 } } }));
        assert_eq!(s.phase(Attachment, "a/x"), "Attached");
    }

    fn only_a_service_that_needs_the_policy_local_takes_a_node_port() {
        let mut s = Scene::attached();
        let policy = |s: &Scene| s.service_of("a/x")["spec"]["externalTrafficPolicy"].clone();
        assert_eq!(policy(&s), "Cluster");
        s.never_told(TrafficPolicyNotLocal);
        s.patch(Attachment, "a/x", wish(json!({ "method": null, "ports": [80] })));
        assert_eq!(policy(&s), "Local");
        s.patch(Attachment, "a/x", wish(json!({ "method": "PortList" })));
        assert_eq!(policy(&s), "Cluster");
        s.patch(Class, "public", json!({ "spec": { "parameters": { "announce": "None" } } }));
        assert_eq!(policy(&s), "Local");
    }

    fn a_namespace_gets_no_more_services_than_addresses() {
        for wish in [json!({ "ports": [80] }), json!({ "ports": [80], "claimName": "ip" })] {
            let mut s = Scene::new();
            s.patch(Class, "public", json!({ "spec": { "allowances": [{ "maxAddresses": 1 }] } }));
            if wish["claimName"].is_string() {
                s.add(Claim, "a/ip", json!({ "spec": {} }));
            }
            for n in 0..40 {
                s.store.add(Attachment, &format!("a/x{n}"), attachment(wish.clone()));
            }
            s.settle();
            let events = &s.controller.engine.events;
            assert_eq!(events.iter().filter(|event| event.reason == Rendered).count(), 1);
        }
    }

    fn as_many_port_ranges_as_the_limit_are_served() {
        let mut s = Scene::new();
        let ranges =
            (0..PORTS_PER_ADDRESS).map(|n| json!({ "port": 1000 + 10 * n, "endPort": 1005 + 10 * n }));
        let ranges: Vec<_> = ranges.collect();
        s.add(Attachment, "a/x", attachment(json!({ "method": "PortList", "extraPorts": ranges })));
        assert_eq!(s.phase(Attachment, "a/x"), "Attached");
        s.patch(Attachment, "a/x", wish(json!({ "ports": [22] })));
        s.says(Attachment, "a/x", "Ready", LimitExceeded, "there are 257");
    }

    fn a_refused_write_is_reported_and_tried_again() {
        let mut s = Scene::new();
        s.store.refuses = Some(Service);
        s.add(Attachment, "a/x", whole_ip());
        s.says(Attachment, "a/x", "Provisioned", RenderFailed, "exceeded quota");
        s.told(Attachment, "a/x", WriteRefused, "exceeded quota");
        s.store.refuses = None;
        s.pass(11);
        assert_eq!(s.phase(Attachment, "a/x"), "Attached");
    }

    fn an_attachment_waits_for_a_first_pod_and_keeps_serving_among_several() {
        let mut s = Scene::new();
        s.delete(Pod, "a/vm");
        s.add(Attachment, "a/x", whole_ip());
        s.says(Attachment, "a/x", "Provisioned", WaitingForBackend, "");
        assert!(s.rendered("a/x").is_none());
        s.add(Pod, "a/second", pod("vm", "node-2", &["10.244.2.9"]));
        s.add(Pod, "a/first", pod("vm", "node-1", &["10.244.1.9"]));
        s.says(Attachment, "a/x", "Provisioned", MultipleBackends, "only second is served");
        s.says(Attachment, "a/x", "Programmed", Programmed, "node-2");
        s.delete(Pod, "a/second");
        s.delete(Pod, "a/first");
        s.says(Attachment, "a/x", "Programmed", WaitingForBackend, "");
        assert!(s.rendered("a/x").is_some());
    }

    fn the_oldest_attachment_is_the_primary_however_late_the_pod_and_after_each_restart() {
        for names in [["www", "ssh"], ["ssh", "www"]] {
            let mut s = Scene::new();
            s.delete(Pod, "a/vm");
            // Within one second, which is all that a creation time can tell apart.
            for name in names {
                s.store.add(Attachment, &format!("a/{name}"), whole_ip());
            }
            s.pass(5);
            let oldest = format!("a/{}", names[0]);
            for start in 3..6 {
                let before = s.controller.engine.records.len();
                s.add(Pod, "a/vm", pod("vm", "node-1", &[&format!("10.244.1.{start}")]));
                assert_eq!(s.map()["summary"]["egress"], s.addresses(Attachment, &oldest));
                let records = json!(s.controller.engine.records[before..]).to_string();
                assert!(!records.contains("unprimary"), "not even for a moment: {records}");
                s.delete(Service, &s.rendered(&oldest).unwrap());
                assert_eq!(s.map()["summary"]["egress"], s.addresses(Attachment, &oldest));
                s.delete(Pod, "a/vm");
            }
        }
    }

    fn an_attachment_is_not_attached_on_a_dead_node_but_is_while_only_the_agent_is_away() {
        let mut s = Scene::attached();
        s.add(Attachment, "a/balanced", attachment(json!({ "ports": [80] })));
        let ready = |status| json!({ "status": { "conditions": [{ "type": "Ready", "status": status }] } });
        let phases = |s: &Scene| ["a/x", "a/balanced"].map(|id| s.phase(Attachment, id).to_owned());
        s.has_agents = false;
        s.patch(Node, "node-1", ready("False"));
        s.pass(600);
        assert_eq!(phases(&s), ["Attached"; 2]);

        s.patch(Node, "node-1", ready("Unknown"));
        s.patch(Pod, "a/vm", ready("False"));
        for id in ["a/x", "a/balanced"] {
            s.says(Attachment, id, "Programmed", NodeNotReady, "node node-1");
        }
        assert_eq!(phases(&s), ["Pending"; 2]);
        // The node may only be cut off from the API server, so the VM's address is not withdrawn.
        assert!(s.all(NatMap).iter().any(|map| map["spec"]["summary"]["addresses"] == "203.0.113.1"));
        s.has_agents = true;
        s.patch(Node, "node-1", ready("True"));
        s.patch(Pod, "a/vm", ready("True"));
        assert_eq!(phases(&s), ["Attached"; 2]);
    }

    fn a_load_balanced_attachment_is_attached_only_while_a_node_announces_it() {
        let mut s = Scene::new();
        s.has_agents = false;
        s.add(Attachment, "a/x", attachment(json!({ "ports": [80] })));
        s.says(Attachment, "a/x", "Programmed", WaitingForNode, "node-1");
        assert_eq!(s.phase(Attachment, "a/x"), "Pending");
        s.has_agents = true;
        s.settle();
        assert_eq!(s.phase(Attachment, "a/x"), "Attached");
        s.fail_on("node-1", "AddressConflict");
        s.says(Attachment, "a/x", "Programmed", AddressConflict, "node-1");
        s.patch(Pod, "a/vm", json!({ "status": { "conditions": [] } }));
        s.says(Attachment, "a/x", "Programmed", WaitingForBackend, "ready");
        assert_eq!(s.phase(Attachment, "a/x"), "Pending");
    }

    fn an_edit_is_not_attached_until_the_node_has_it() {
        let mut s = Scene::attached();
        s.has_agents = false;
        s.add(Attachment, "a/y", whole_ip());
        assert_eq!([s.phase(Attachment, "a/x"), s.phase(Attachment, "a/y")], ["Attached", "Pending"]);
        s.has_agents = true;
        s.settle();

        s.has_agents = false;
        let before = s.store.log[&Attachment].len();
        s.patch(Attachment, "a/y", wish(json!({ "egress": "Primary" })));
        s.says(Attachment, "a/x", "Programmed", WaitingForNode, "node-1");
        s.says(Attachment, "a/y", "Programmed", WaitingForNode, "node-1");
        for change in &s.store.log[&Attachment][before..] {
            let crate::index::Change::Applied(seen) = change else { continue };
            let status =
                &seen.body.as_ref().unwrap().downcast_ref::<crate::index::Attachment>().unwrap().status;
            assert!(
                status.observed_generation == Some(1) || json!(status.phase) == "Pending",
                "not even for a moment"
            );
        }
    }

    fn a_restored_attachment_adopts_its_minted_claim_even_if_that_comes_later() {
        let mut s = Scene::attached();
        let claim = s.claim_of("a/x");
        s.store.patch(Claim, &key(&claim), &json!({ "metadata": { "ownerReferences": null } }));
        let claim_backup = s.store.back_up_and_delete(Claim, &key(&claim)).unwrap();
        let backup = s.store.back_up_and_delete(Attachment, &key("a/x")).unwrap();
        s.settle();

        s.add(Attachment, "b/x", backup.clone());
        s.add(Attachment, "a/x", backup);
        s.add(Claim, &claim, claim_backup);
        s.told(Attachment, "a/x", Restored, "");
        s.pass(30);
        assert_eq!(
            [s.addresses(Attachment, "a/x"), s.addresses(Attachment, "b/x")],
            ["203.0.113.1", "203.0.113.2"]
        );
        s.delete(Attachment, "a/x");
        assert!(!s.exists(Claim, &claim));
    }

    fn an_attachment_that_never_resolved_is_not_detached_from_the_claim_it_names() {
        let mut s = Scene::new();
        s.add(Claim, "a/ip", json!({ "spec": {} }));
        s.delete(Service, "a/vm");
        s.add(Attachment, "a/x", attachment(json!({ "claimName": "ip" })));
        s.says(Attachment, "a/x", "Provisioned", EndpointNotFound, "");
        assert_eq!((s.phase(Attachment, "a/x"), s.addresses(Attachment, "a/x")), ("Pending", ""));
    }
);
