//! Attachments of plain VMs, pods and Services.

use mooring_api::Reason::*;
use serde_json::{Value, json};

use super::{Scene, scenarios};
use crate::{index::Kind::*, simulation::objects::*};

fn plain(kind: &str, name: &str, load_balancer: Value) -> Value {
    let group = if kind == "VirtualMachine" { "kubevirt.io" } else { "" };
    json!({ "spec": { "applicationRef": { "group": group, "kind": kind, "name": name }, "loadBalancer": load_balancer } })
}

impl Scene {
    /// Starts the VM `a/plain`.
    fn boot(&mut self, ip: &str) {
        self.add(Vmi, "a/plain", json!({}));
        let uid = self.get(Vmi, "a/plain")["metadata"]["uid"].clone();
        let labels = json!({ "metadata": { "labels": { "kubevirt.io/created-by": uid } } });
        self.add(Pod, "a/launcher", merged(pod("other", "node-1", &[ip]), labels));
    }

    fn halt(&mut self) {
        self.delete(Pod, "a/launcher");
        self.delete(Vmi, "a/plain");
    }
}

scenarios! {
    fn a_stopped_vm_keeps_its_attachment_and_a_new_vm_inherits_none() {
        let mut s = Scene::new();
        s.add(Attachment, "a/x", plain("VirtualMachine", "plain", json!({ "method": "WholeIP" })));
        s.says(Attachment, "a/x", "Ready", ApplicationNotFound, "no VirtualMachine \"plain\"");
        s.add(Vm, "a/plain", json!({}));
        s.says(Attachment, "a/x", "Ready", WaitingForBackend, "start the workload");
        for ip in ["10.244.1.8", "10.244.1.9"] {
            s.boot(ip);
            s.says(Attachment, "a/x", "Ready", Attached, "203.0.113.1");
            assert_eq!(s.map()["backends"], json!([ip]));
            s.halt();
            s.says(Attachment, "a/x", "Ready", WaitingForBackend, "");
        }
        assert_eq!(s.get(Attachment, "a/x")["metadata"]["ownerReferences"][0]["kind"], "VirtualMachine");
        s.delete(Vm, "a/plain");
        s.add(Vm, "a/plain", json!({}));
        s.boot("10.244.1.10");
        assert_eq!(s.all(NatMap).len(), 0);
    }

    fn a_restart_does_not_shed_a_suspension() {
        let mut s = Scene::new();
        s.add(Vm, "a/plain", json!({}));
        s.boot("10.244.1.8");
        s.add(Attachment, "a/x", plain("VirtualMachine", "plain", json!({ "method": "WholeIP" })));
        s.patch(Address, "ip-203-0-113-1", annotations(json!({ mooring_api::keys::annotation::SUSPENDED: "abuse" })));
        s.halt();
        s.boot("10.244.1.9");
        assert_eq!((&s.map()["backends"][0], &s.map()["addresses"][0]["suspended"]), (&json!("10.244.1.9"), &json!(true)));
    }

    fn a_pod_is_followed_by_its_name_and_not_by_its_labels() {
        let mut s = Scene::new();
        s.add(Pod, "a/db-0", pod("vm", "node-2", &["10.244.2.8"]));
        s.add(Attachment, "a/x", plain("Pod", "db-0", json!({ "method": "PortList", "ports": [5432] })));
        for ip in ["10.244.2.8", "10.244.2.9"] {
            assert_eq!((s.phase(Attachment, "a/x"), &s.map()["backends"]), ("Attached", &json!([ip])));
            let slice = s.get(Slice, &format!("{}-ipv4", s.rendered("a/x").unwrap()));
            assert_eq!((&slice["endpoints"][0]["addresses"][0], &slice["ports"][0]["port"]), (&json!(ip), &json!(5432)));
            s.delete(Pod, "a/db-0");
            assert_eq!((s.phase(Attachment, "a/x"), s.addresses(Attachment, "a/x")), ("Detached", "203.0.113.1"));
            s.add(Pod, "a/db-0", pod("vm", "node-2", &["10.244.2.9"]));
        }
    }

    fn a_services_target_ports_count_and_another_attachments_service_is_refused() {
        let mut s = Scene::new();
        let ports = json!([{ "port": 80, "targetPort": 8080 }, { "port": 443, "targetPort": "https" }]);
        s.add(Service, "a/web", json!({ "spec": { "selector": { "app": "vm" }, "ports": ports } }));
        s.add(Attachment, "a/x", plain("Service", "web", json!({ "method": "PortList", "ports": [80, 443] })));
        s.says(Attachment, "a/x", "Ready", InvalidFilter, "named \"https\"");
        s.patch(Attachment, "a/x", wish(json!({ "ports": [80] })));
        assert_eq!(s.map()["addresses"][0]["filter"]["rules"], json!([{ "protocol": "TCP", "port": 80, "targetPort": 8080 }]));
        s.patch(Attachment, "a/x", wish(json!({ "ports": null, "extraPorts": [{ "port": 80, "sourceRanges": ["192.0.2.0/24"] }] })));
        let narrowed = json!([{ "protocol": "TCP", "port": 80, "targetPort": 8080, "sourceRanges": ["192.0.2.0/24"] }]);
        assert_eq!(s.map()["addresses"][0]["filter"]["rules"], narrowed);
        s.patch(Attachment, "a/x", wish(json!({ "ports": [443] })));
        assert_eq!(s.map()["addresses"][0]["filter"]["rules"], narrowed);
        let rendered = s.get(Attachment, "a/x")["status"]["serviceName"].as_str().unwrap().to_owned();
        s.add(Attachment, "a/y", plain("Service", &rendered, json!({})));
        s.says(Attachment, "a/y", "Resolved", EndpointNotTenantFacing, "another attachment's");
    }

    fn only_the_allowed_annotations_of_external_dns_reach_the_service() {
        let [hostname, target] = ["hostname", "target"].map(|it| format!("external-dns.alpha.kubernetes.io/{it}"));
        let mut s = Scene::with(&format!("--dns-annotation={hostname}"));
        s.add(Attachment, "a/x", merged(whole_ip(), annotations(json!({ &hostname: "a.example", &target: "192.0.2.1" }))));
        let copied = |s: &Scene| [&hostname, &target].map(|key| s.service_of("a/x")["metadata"]["annotations"][key].clone());
        assert_eq!(copied(&s), [json!("a.example"), Value::Null]);
        s.told(Attachment, "a/x", InvalidAnnotation, &target);
        for value in [json!("b.example"), Value::Null] {
            s.patch(Attachment, "a/x", annotations(json!({ &hostname: value })));
            assert_eq!(copied(&s), [value, Value::Null]);
        }
        s.patch(Attachment, "a/x", annotations(json!({ &hostname: "c.example" })));
        s.restart("");
        assert_eq!(copied(&s), [Value::Null, Value::Null]);
    }

    fn a_namespace_is_shown_only_its_own_classes_and_resting_addresses() {
        let mut s = Scene::new();
        let allowances = json!([{ "namespaceSelector": { "matchLabels": { "tenant": "a" } }, "maxAddresses": 2 }]);
        s.patch(Class, "public", json!({ "spec": { "allowances": allowances, "releaseDelay": "1h" } }));
        assert!(!s.exists(Allowance, "b/public"));
        s.add(Claim, "a/x", json!({ "spec": {} }));
        s.says(Claim, "a/x", "Ready", Bound, "203.0.113.1");
        s.delete(Claim, "a/x");
        let resting = json!([{ "address": "203.0.113.1", "until": "2026-01-01T01:00:02Z" }]);
        let shown = json!({ "isDefault": true, "maxAddresses": 2, "resting": resting, "restingCount": 1 });
        assert_eq!(s.get(Allowance, "a/public")["spec"], shown);
        s.pass(3600);
        assert_eq!(s.get(Allowance, "a/public")["spec"]["restingCount"], 0);
    }
}
