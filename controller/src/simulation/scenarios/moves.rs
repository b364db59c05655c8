use mooring_api::{Reason::*, keys::label::EXCLUDE_FROM_LOAD_BALANCERS};
use serde_json::{Value, json};

use super::{Scene, scenarios};
use crate::{index::Kind::*, simulation::objects::*};

const AGENT: &str = "mooring-system/agent";
const ARRIVED: &str = "2026-01-01T00:00:00Z";

impl Scene {
    /// The VMI `a/guest` on `node-1`, in the pod `first`, with one address through `a/web`.
    fn with_guest() -> Self {
        let mut s = Self::bare("--ledger=false --attachments=false");
        s.add(Vmi, "a/guest", json!({ "status": { "nodeName": "node-1" } }));
        s.launch("first", "node-1");
        let selector = json!({ "spec": { "selector": { "app": "guest" } } });
        s.add(Service, "a/web", merged(merged(delegated(load_balancer()), showing("192.0.2.1")), selector));
        s
    }

    fn launch(&mut self, name: &str, node: &str) {
        self.launch_as(name, pod("guest", node, &["10.244.1.9"]));
    }

    fn launch_as(&mut self, name: &str, pod: Value) {
        let uid = &self.get(Vmi, "a/guest")["metadata"]["uid"];
        let owner = json!({
            "apiVersion": "kubevirt.io/v1",
            "kind": "VirtualMachineInstance",
            "name": "guest",
            "uid": uid,
            "controller": true,
        });
        let owned = json!({ "metadata": { "ownerReferences": [owner] } });
        self.add(Pod, &format!("a/{name}"), merged(pod, owned));
    }

    fn migration(&mut self, state: Value) {
        self.patch(Vmi, "a/guest", json!({ "status": { "migrationState": state } }));
    }

    fn finish(&mut self, pod: &str) {
        self.patch(Pod, &format!("a/{pod}"), json!({ "status": { "phase": "Succeeded" } }));
    }

    /// Each map's node, then its role or `withdrawing`, its peers, and whether it is contested.
    fn sites(&self) -> Vec<String> {
        let site = |map: &Value| {
            let (spec, entry) = (&map["spec"], &map["spec"]["addresses"][0]);
            let role = if entry.is_null() { Some("withdrawing") } else { spec["role"].as_str() };
            let contested = (entry["contested"] == true).then_some("contested");
            let words = [spec["nodeName"].as_str(), role, spec["peers"][0].as_str(), contested];
            words.into_iter().flatten().collect::<Vec<_>>().join(" ")
        };
        let mut sites: Vec<_> = self.all(NatMap).into_iter().map(site).collect();
        sites.sort();
        sites
    }

    /// Plays the agent of one node alone.
    fn confirm(&mut self, node: &str) {
        let is_its = |map: &&Value| map["spec"]["nodeName"] == node;
        let map = self.all(NatMap).into_iter().find(is_its).unwrap().clone();
        let outcome = |it: &Value| {
            json!({
                "address": it["address"],
                "serviceUID": it["service"]["uid"],
                "digest": it["digest"],
                "egress": it["egress"],
            })
        };
        let addresses: Vec<_> =
            map["spec"]["addresses"].as_array().into_iter().flatten().map(outcome).collect();
        let status = json!({
            "observedGeneration": map["metadata"]["generation"],
            "addresses": addresses,
            "hasFlowsOf": map["spec"]["peers"],
        });
        self.patch(NatMap, map["metadata"]["name"].as_str().unwrap(), json!({ "status": status }));
    }

    /// Has a node's agent report that it cannot serve its first address.
    pub(super) fn fail_on(&mut self, node: &str, reason: &str) {
        let mut map =
            self.all(NatMap).into_iter().find(|map| map["spec"]["nodeName"] == node).unwrap().clone();
        map["status"]["addresses"][0]["failure"] = json!({ "reason": reason, "message": "" });
        self.patch(NatMap, map["metadata"]["name"].as_str().unwrap(), json!({ "status": map["status"] }));
    }

    /// Lets time pass while these Leases are renewed.
    fn renew(&mut self, leases: &[&str], seconds: i64) {
        for _ in 0..seconds {
            self.pass(1);
            for name in leases {
                self.patch(
                    Lease,
                    &format!("mooring/{name}"),
                    json!({ "metadata": { "labels": { "at": self.store.now } } }),
                );
            }
        }
    }

    /// A load-balanced address on `node-1`, with a second endpoint on `node-2`.
    fn with_load_balancer() -> Self {
        let mut s = Self::new();
        for name in ["leader", "node-1"] {
            s.add(Lease, &format!("mooring/{name}"), json!({}));
        }
        s.add(Pod, AGENT, agent("node-1"));
        s.add(Claim, "a/x", json!({ "spec": {} }));
        s.add(Service, "a/web", user_of("x"));
        s.add(Pod, "a/other", pod("vm", "node-2", &["10.244.2.9"]));
        s
    }
}

fn agent(node: &str) -> Value {
    let labels = json!({ "app.kubernetes.io/name": "mooring", "app.kubernetes.io/component": "agent" });
    let agent = json!({ "metadata": { "labels": labels }, "spec": { "hostNetwork": true } });
    merged(pod("agent", node, &["198.51.100.1"]), agent)
}

fn begun(source: &str, target: &str, node: &str) -> Value {
    json!({
        "sourcePod": source,
        "targetPod": target,
        "targetNode": node,
        "targetNodeDomainReadyTimestamp": null,
    })
}

scenarios!(
    fn a_migration_there_and_back_takes_each_node_through_its_roles() {
        let mut s = Scene::with_guest();
        let first_sandbox = s.map()["sandbox"].clone();
        s.launch("second", "node-2");
        assert_eq!(s.sites(), ["node-1 Active node-2", "node-2 Standby node-1"]);
        s.migration(begun("first", "second", "node-2"));
        s.patch(Pod, "a/first", json!({ "status": { "conditions": [] } }));
        assert_eq!(s.sites(), ["node-1 Active node-2", "node-2 Standby node-1"]);
        s.migration(json!({ "targetNodeDomainReadyTimestamp": ARRIVED }));
        assert_eq!(s.sites(), ["node-1 Draining node-2", "node-2 Active node-1"]);
        s.patch(Vmi, "a/guest", json!({ "status": { "nodeName": "node-2" } }));
        s.finish("first");
        assert_eq!(s.sites(), ["node-2 Active"]);

        // The first migration's state still stands when the next one's pod appears.
        s.launch("third", "node-1");
        assert_eq!(s.sites(), ["node-1 Standby node-2", "node-2 Active node-1"]);
        s.migration(begun("second", "third", "node-1"));
        s.migration(json!({ "targetNodeDomainReadyTimestamp": ARRIVED }));
        s.finish("second");
        assert_eq!(s.sites(), ["node-1 Active"]);
        assert_ne!(s.map()["sandbox"], first_sandbox);
        s.never_told(MultipleBackends);
    }

    fn a_failover_gives_a_migrations_target_time_for_its_first_probe() {
        let mut s = Scene::with_guest();
        s.patch(
            Service,
            "a/web",
            annotations(json!({ mooring_api::keys::annotation::FAILOVER: "OnNotReady" })),
        );
        s.launch("second", "node-2");
        s.patch(Pod, "a/second", json!({ "status": { "conditions": [] } }));
        s.add(Pod, "a/spare", pod("guest", "node-1", &["10.244.1.77"]));
        s.migration(begun("first", "second", "node-2"));
        s.migration(json!({ "targetNodeDomainReadyTimestamp": ARRIVED }));
        s.finish("first");
        assert_eq!(s.sites(), ["node-2 Active"]);
        s.pass(30);
        assert_eq!(s.map()["workload"]["name"], "spare");
    }

    fn a_failed_migration_leaves_the_addresses_with_the_source() {
        let mut s = Scene::with_guest();
        s.launch("second", "node-2");
        s.migration(begun("first", "second", "node-2"));
        s.migration(json!({ "targetNodeDomainReadyTimestamp": ARRIVED }));
        s.migration(json!({ "failed": true }));
        assert_eq!(s.sites(), ["node-1 Active node-2", "node-2 Draining node-1"]);
        s.finish("second");
        assert_eq!(s.sites(), ["node-1 Active"]);
    }

    fn a_restarted_container_may_have_a_new_sandbox() {
        let mut s = Scene::with_guest();
        let before = s.map()["sandbox"].clone();
        s.patch(Pod, "a/first", json!({ "status": { "conditions": [] } }));
        assert_eq!(s.map()["sandbox"], before);
        s.patch(Pod, "a/first", json!({ "status": { "containerStatuses": [{ "containerID": "cri://2" }] } }));
        assert_ne!(s.map()["sandbox"], before);
    }

    fn a_silent_source_is_contested_until_it_confirms() {
        let mut s = Scene::with_guest();
        s.launch("second", "node-2");
        s.has_agents = false;
        s.migration(begun("first", "second", "node-2"));
        s.migration(json!({ "targetNodeDomainReadyTimestamp": ARRIVED }));
        s.says(Service, "a/web", "Programmed", Programmed, "node-2");
        s.finish("first");
        s.says(Service, "a/web", "Programmed", WaitingForNode, "node-2");
        assert_eq!(s.sites(), ["node-1 Draining node-2", "node-2 Active node-1 contested"]);
        s.confirm("node-2");
        assert_eq!(s.sites(), ["node-1 withdrawing", "node-2 Active contested"]);
        s.confirm("node-2");
        s.says(Service, "a/web", "Programmed", Programmed, "node node-1 has not confirmed");
        s.confirm("node-1");
        assert_eq!(s.sites(), ["node-2 Active"]);
    }

    fn a_target_stands_by_once_kube_ovn_has_given_it_the_vms_own_address() {
        let mut s = Scene::with_guest();
        let expecting = |ip: &str| annotations(json!({ "ovn.kubernetes.io/ip_address": ip }));
        s.launch_as("second", merged(pod("guest", "node-2", &[]), expecting("10.244.2.2")));
        assert_eq!(s.sites(), ["node-1 Active"]);
        s.patch(Pod, "a/second", expecting("10.244.1.9"));
        assert_eq!(s.sites(), ["node-1 Active node-2", "node-2 Standby node-1"]);
        s.finish("second");
        assert_eq!(s.sites(), ["node-1 Active"]);
    }

    fn a_load_balanced_address_leaves_an_excluded_node_if_another_can_serve() {
        let mut s = Scene::with_load_balancer();
        let excluded =
            |value: Value| json!({ "metadata": { "labels": { EXCLUDE_FROM_LOAD_BALANCERS: value } } });
        s.patch(Node, "node-1", excluded("false".into()));
        assert_eq!(s.sites(), ["node-1 Active"]);
        s.patch(Node, "node-1", excluded("".into()));
        assert_eq!(s.sites(), ["node-2 Active"]);

        s.delete(Pod, "a/other");
        s.says(Service, "a/web", "Programmed", Programmed, "node-1, which is excluded");
        s.patch(Service, "a/web", json!({ "spec": { "externalTrafficPolicy": "Cluster" } }));
        assert_eq!(s.sites(), ["node-2 Active"]);
    }

    fn a_load_balanced_address_leaves_a_node_that_fails_it_and_does_not_go_back() {
        let mut s = Scene::with_load_balancer();
        s.fail_on("node-1", "NodeError");
        assert_eq!(s.sites(), ["node-2 Active"]);
        s.add(Lease, "mooring/node-2", json!({}));
        s.patch(Node, "node-2", json!({ "metadata": { "labels": { EXCLUDE_FROM_LOAD_BALANCERS: "" } } }));
        s.renew(&["leader", "node-1", "node-2"], 20);
        assert_eq!(s.sites(), ["node-2 Active"]);

        // With none left, it waits a while before it tries the first again.
        s.fail_on("node-2", "NodeError");
        s.says(Service, "a/web", "Programmed", NodeError, "node-2");
        s.renew(&["leader", "node-1", "node-2"], 300);
        s.says(Service, "a/web", "Programmed", Programmed, "node-1");
    }

    fn a_service_that_an_excluded_node_has_passed_on_does_not_follow_other_nodes() {
        let mut s = Scene::with_load_balancer();
        s.delete(Pod, "a/other");
        s.patch(Service, "a/web", json!({ "spec": { "externalTrafficPolicy": "Cluster" } }));
        let cost_of = |s: &mut Scene, node| {
            let before = s.controller.decisions;
            s.store.add(Node, node, json!({}));
            s.settle();
            s.controller.decisions - before
        };
        let usual = cost_of(&mut s, "node-3");
        s.patch(Node, "node-1", json!({ "metadata": { "labels": { EXCLUDE_FROM_LOAD_BALANCERS: "" } } }));
        assert_eq!(cost_of(&mut s, "node-4"), usual);
    }

    fn a_standby_that_stays_unprogrammed_is_told_of() {
        let mut s = Scene::with_guest();
        s.has_agents = false;
        s.launch("second", "node-2");
        s.pass(14);
        s.never_told(StandbyNotProgrammed);
        s.pass(1);
        s.told(Service, "a/web", StandbyNotProgrammed, "node node-2");
    }

    fn a_deleted_pod_on_a_silent_node_gives_way_to_a_ready_one() {
        let mut s = Scene::with_guest();
        s.has_agents = false;
        s.patch(Pod, "a/first", json!({ "metadata": { "finalizers": ["kubelet"] } }));
        s.delete(Pod, "a/first");
        assert_eq!(s.sites(), ["node-1 Active"]);
        s.add(Pod, "a/successor", pod("guest", "node-2", &["10.244.2.9"]));
        assert_eq!(s.sites(), ["node-1 withdrawing"]);
        s.pass(10);
        s.confirm("node-2");
        assert_eq!(s.sites(), ["node-1 withdrawing", "node-2 Active contested"]);
        s.delete(Node, "node-1");
        assert_eq!(s.sites(), ["node-2 Active"]);
    }

    fn a_load_balanced_address_leaves_a_node_whose_lease_lapses_and_does_not_return() {
        let mut s = Scene::with_load_balancer();
        s.renew(&["leader", "node-1"], 30);
        s.has_agents = false;
        s.renew(&["leader"], 9);
        assert_eq!(s.sites(), ["node-1 Active"]);
        s.renew(&["leader"], 1);
        assert_eq!(s.sites(), ["node-1 withdrawing", "node-2 Active contested"]);
        s.renew(&["leader"], 30);
        assert_eq!(s.sites(), ["node-1 withdrawing", "node-2 Active contested"]);
    }

    fn a_load_balanced_address_stays_while_the_kubelet_says_that_only_the_agent_is_away() {
        let mut s = Scene::with_load_balancer();
        s.add(Pod, "b/look-alike", agent("node-1"));
        s.renew(&["leader", "node-1"], 15);
        s.has_agents = false;
        s.patch(Pod, AGENT, json!({ "status": { "conditions": [] } }));
        s.renew(&["leader"], 15);
        s.delete(Pod, AGENT);
        s.renew(&["leader"], 60);
        assert_eq!(s.sites(), ["node-1 Active"]);

        let silent = json!({ "status": { "conditions": [{ "type": "Ready", "status": "Unknown" }] } });
        s.patch(Node, "node-1", silent);
        assert_eq!(s.sites(), ["node-1 withdrawing", "node-2 Active contested"]);
    }

    fn an_outage_of_the_api_server_lapses_no_lease() {
        let mut s = Scene::with_load_balancer();
        s.renew(&["leader", "node-1"], 15);
        s.pass(600);
        s.renew(&["leader"], 5);
        s.renew(&["leader", "node-1"], 15);
        assert_eq!(s.sites(), ["node-1 Active"]);
        assert!(!json!(s.controller.engine.records).to_string().contains("node-2"));
    }
);
