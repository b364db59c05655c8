//! Blocked ports, limits, suspended workloads and blackholes.

use mooring_api::{
    Reason::*,
    keys::{annotation, label},
};
use serde_json::{Value, json};

use super::{Scene, scenarios};
use crate::{index::Kind::*, simulation::objects::*};

const ADDRESS: &str = "ip-203-0-113-1";

fn stopped(s: &Scene) -> Vec<&str> {
    let pods = s.get(NatConfig, "cluster")["spec"]["suspendedPods"].as_array();
    pods.into_iter().flatten().filter_map(|pod| pod["ip"].as_str()).collect()
}

fn tenant_suspension(cause: Value) -> Value {
    merged(
        json!({ "metadata": { "labels": { label::SUSPENDED: cause } } }),
        annotations(json!({ annotation::SUSPENSION_REASON: "spam" })),
    )
}

fn launcher(vm: &str, ip: &str) -> Value {
    let owner = json!({
        "apiVersion": "kubevirt.io/v1", "kind": "VirtualMachineInstance", "name": vm, "uid": ip, "controller": true,
    });
    merged(pod(vm, "node-1", &[ip]), json!({ "metadata": { "ownerReferences": [owner] } }))
}

scenarios! {
    fn an_override_holds_only_for_the_namespace_that_it_names() {
        let mut s = Scene::attached();
        let entry = |s: &Scene| ["blockedOutboundPorts", "limits"].map(|it| s.map()["addresses"][0][it].clone());
        let of_class = [json!([{ "protocol": "TCP", "port": 25 }]), json!({ "bitsPerSecond": 100_000_000 })];
        s.patch(Class, "public", json!({ "spec": { "blockedOutboundPorts": [{ "port": 25 }], "limits": { "bitsPerSecond": "100M" } } }));
        assert_eq!(entry(&s), of_class);
        s.says(Attachment, "a/x", "Programmed", Programmed, "limited to 100M bits/s; outbound tcp/25 blocked");

        let overrides = |overrides| json!({ "spec": { "overrides": overrides } });
        s.patch(Address, ADDRESS, overrides(json!({ "namespace": "a", "blockedOutboundPorts": [] })));
        assert_eq!(entry(&s), [Value::Null, of_class[1].clone()]);
        s.patch(Address, ADDRESS, overrides(json!({ "limits": {} })));
        assert_eq!(entry(&s), [Value::Null, Value::Null]);
        s.patch(Address, ADDRESS, overrides(json!({ "namespace": "b" })));
        assert_eq!(entry(&s), of_class);
    }

    fn a_suspended_tenant_is_stopped_whatever_it_does_with_its_addresses() {
        let mut s = Scene::attached();
        s.add(Pod, "a/on-host", merged(pod("other", "node-1", &["198.51.100.1"]), json!({ "spec": { "hostNetwork": true } })));
        s.patch(Namespace, "a", tenant_suspension("a".into()));
        assert_eq!((stopped(&s), &s.map()["addresses"][0]["suspended"]), (vec!["10.244.1.2", "fd00:1::2"], &json!(true)));
        s.says(Attachment, "a/x", "Ready", Suspended, "suspended the namespace a: \"spam\"");
        s.told(Pod, "a/vm", Suspended, "spam");

        s.delete(Attachment, "a/x");
        assert_eq!(stopped(&s).len(), 2);
        s.add(Attachment, "a/y", whole_ip());
        s.says(Attachment, "a/y", "Ready", Suspended, "spam");
        s.patch(Namespace, "a", tenant_suspension(Value::Null));
        assert_eq!((stopped(&s), s.phase(Attachment, "a/y")), (vec![], "Attached"));
    }

    fn a_suspension_follows_a_vm_through_a_restart_and_spares_its_neighbours() {
        let mut s = Scene::new();
        s.add(Pod, "a/web-1", launcher("web", "10.244.1.7"));
        s.add(Pod, "a/db-1", launcher("db", "10.244.1.8"));
        s.patch(Namespace, "a", annotations(json!({ format!("{}web", annotation::SUSPENDED_VM): "scan", format!("{}vm", annotation::SUSPENDED_VM): "no VM" })));
        assert_eq!(stopped(&s), ["10.244.1.7"]);
        s.delete(Pod, "a/web-1");
        s.add(Pod, "a/web-2", launcher("web", "10.244.1.9"));
        assert_eq!(stopped(&s), ["10.244.1.7", "10.244.1.9"]);
        s.restart("--provisioner=built-in");
        s.pass(30);
        assert_eq!(stopped(&s), ["10.244.1.9"]);

        s.delete(Pod, "a/web-2");
        s.add(Pod, "b/next", pod("next", "node-1", &["10.244.1.9"]));
        assert_eq!(stopped(&s), [] as [&str; 0]);
    }

    fn a_blackholed_address_is_not_announced_and_stays_listed_when_it_is_detached() {
        let mut s = Scene::attached();
        let state = |s: &Scene| (s.map()["addresses"][0]["announce"].clone(), s.get(NatConfig, "cluster")["spec"]["blackholes"].clone());
        s.patch(Address, ADDRESS, annotations(json!({ annotation::BLACKHOLE: " True" })));
        assert_eq!(state(&s), (json!("L2"), Value::Null));
        s.patch(Address, ADDRESS, annotations(json!({ annotation::SUSPENDED: "flood" })));
        assert_eq!(state(&s), (json!("None"), json!(["203.0.113.1/32"])));
        s.delete(Attachment, "a/x");
        assert_eq!(s.get(NatConfig, "cluster")["spec"]["blackholes"], json!(["203.0.113.1/32"]));
    }
}
