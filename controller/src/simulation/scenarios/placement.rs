use mooring_api::{Reason::*, keys::annotation, limits};
use serde_json::json;

use super::{Scene, scenarios};
use crate::{index::Kind::*, simulation::objects::*};

/// A chart's Service, with an address from someone else's allocator.
fn foreign(ip: &str) -> serde_json::Value {
    merged(delegated(load_balancer()), showing(ip))
}

fn egress(mode: &str) -> serde_json::Value {
    annotations(json!({ annotation::EGRESS: mode }))
}

fn placement_alone(flags: &str) -> Scene {
    Scene::bare(&format!("--ledger=false --attachments=false {flags}"))
}

impl Scene {
    /// Each map's node, addresses and number of withdrawals.
    fn maps(&self) -> Vec<(&str, &str, usize)> {
        let brief = |map: &'_ serde_json::Value| map["spec"]["withdrawing"].as_array().map_or(0, Vec::len);
        let maps = self.all(NatMap).into_iter();
        let mut maps: Vec<_> = maps
            .map(|map| {
                (
                    map["spec"]["nodeName"].as_str().unwrap(),
                    map["spec"]["summary"]["addresses"].as_str().unwrap(),
                    brief(map),
                )
            })
            .collect();
        maps.sort();
        maps
    }
}

scenarios!(
    fn doubt_closes_a_filter_and_says_why() {
        let mut s = placement_alone("");
        s.add(
            Service,
            "a/web",
            merged(
                foreign("192.0.2.7"),
                annotations(
                    json!({ annotation::WHOLE_IP: "True", annotation::EXTRA_PORTS: " UDP/53 , tcp/80," }),
                ),
            ),
        );
        s.told(Service, "a/web", InvalidAnnotation, "wholeIP is \"True\"");
        let ports = json!([{ "protocol": "TCP", "port": 80 }, { "protocol": "UDP", "port": 53 }]);
        assert_eq!(
            s.map()["addresses"][0]["filter"],
            json!({ "method": "PortList", "allowICMP": false, "ports": ports })
        );

        let too_many = (1..=limits::PORTS_PER_ADDRESS).map(|port| format!("udp/{port},")).collect::<String>();
        let open = annotations(json!({ annotation::WHOLE_IP: "true" }));
        for (wrong, reason, words) in [
            (
                annotations(json!({ annotation::EXTRA_PORTS: "udp/0" })),
                InvalidFilter,
                "\"udp/0\" is not a port",
            ),
            (annotations(json!({ annotation::EXTRA_PORTS: too_many })), LimitExceeded, "at most 256"),
            (
                merged(open, json!({ "spec": { "loadBalancerSourceRanges": ["192.0.2.1/24"] } })),
                InvalidFilter,
                "host bits",
            ),
        ] {
            s.patch(Service, "a/web", wrong);
            s.says(Service, "a/web", "Programmed", reason, words);
            assert_eq!(
                s.map()["addresses"][0]["filter"],
                json!({ "method": "PortList", "allowICMP": false })
            );
        }
        s.patch(Service, "a/web", json!({ "spec": { "externalTrafficPolicy": "Cluster" } }));
        s.told(Service, "a/web", TrafficPolicyNotLocal, "");
    }

    fn the_primary_is_the_oldest_marked_else_the_oldest() {
        let mut s = placement_alone("");
        s.add(Service, "a/old", merged(foreign("192.0.2.1"), egress(" never ")));
        s.says(Service, "a/old", "EgressPrimary", Disabled, "");
        assert_eq!(s.map()["summary"]["egress"], "");
        s.add(Service, "a/mid", foreign("192.0.2.2"));
        s.add(Service, "a/new", foreign("192.0.2.3"));
        s.add(Service, "a/six", foreign("2001:db8::1"));
        s.patch(Service, "a/old", egress("Auto"));
        assert_eq!(s.map()["summary"]["egress"], "192.0.2.1,2001:db8::1");
        s.says(Service, "a/mid", "EgressPrimary", Secondary, "192.0.2.1");

        s.patch(Service, "a/new", egress("Primary"));
        s.says(Service, "a/new", "EgressPrimary", EgressPrimary, "192.0.2.3");
        s.patch(Service, "a/mid", egress("Primary"));
        s.says(Service, "a/new", "EgressPrimary", PrimaryConflict, "192.0.2.2");
        s.patch(Service, "a/new", egress("Auto"));
        s.delete(Service, "a/mid");
        assert_eq!(s.map()["summary"]["egress"], "192.0.2.1,2001:db8::1");
    }

    fn a_running_workload_keeps_a_primary_that_an_earlier_release_chose() {
        let mut s = placement_alone("");
        s.add(Service, "a/old", foreign("192.0.2.1"));
        s.add(Service, "a/new", foreign("192.0.2.2"));
        let mut map = s.all(NatMap)[0].clone();
        map["spec"]["addresses"][0]["egress"] = false.into();
        map["spec"]["addresses"][1]["egress"] = true.into();
        s.patch(NatMap, map["metadata"]["name"].as_str().unwrap(), json!({ "spec": map["spec"] }));
        assert_eq!(s.map()["summary"]["egress"], "192.0.2.2");
        s.delete(Pod, "a/vm");
        s.add(Pod, "a/vm", pod("vm", "node-1", &["10.244.1.3"]));
        assert_eq!(s.map()["summary"]["egress"], "192.0.2.1");
    }

    fn a_backend_is_a_pod_of_the_services_own_namespace_with_an_address_of_its_own() {
        let mut s = placement_alone("");
        s.add(Service, "a/web", merged(foreign("192.0.2.7"), json!({ "spec": { "selector": null } })));
        let endpoints = |ips: &[&str]| json!({ "endpoints": [{ "addresses": ips }] });
        let slice = json!({
            "metadata": { "labels": { "kubernetes.io/service-name": "web" } },
            "addressType": "IPv4",
        });
        s.add(Slice, "a/web", merged(slice, endpoints(&["10.244.2.2", "198.51.100.1"])));
        s.says(Service, "a/web", "Programmed", WaitingForBackend, "");
        s.patch(Slice, "a/web", endpoints(&["10.244.2.2", "10.244.1.2"]));
        assert_eq!(s.map()["summary"]["workload"], "a/vm");

        s.add(
            Pod,
            "a/host",
            merged(pod("host", "node-1", &["198.51.100.1"]), json!({ "spec": { "hostNetwork": true } })),
        );
        s.patch(Service, "a/web", json!({ "spec": { "selector": { "app": "host" } } }));
        s.says(Service, "a/web", "Programmed", HostNetworkBackend, "pod host");
        assert!(s.all(NatMap).is_empty());
    }

    fn a_dual_service_is_served_in_the_family_that_its_backend_has() {
        let mut s = Scene::new();
        s.patch(Pod, "a/vm", json!({ "status": { "podIPs": [{ "ip": "10.244.1.2" }], "conditions": [] } }));
        s.add(Attachment, "a/x", attachment(json!({ "method": "WholeIP", "family": "Dual" })));
        s.says(Attachment, "a/x", "Programmed", BackendLacksFamily, "no IPv6 address");
        assert_eq!(s.maps(), [("node-1", "203.0.113.1", 0)]);
    }

    fn an_address_has_one_holder_and_must_be_one_that_may_be_used() {
        let mut s = Scene::with(
            "--foreign-range=192.0.2.0/24 --foreign-range=10.0.0.0/8 --foreign-range=203.0.113.0/24",
        );
        s.add(Service, "a/web", foreign("192.0.2.7"));
        for (ip, words) in [
            ("192.0.2.7", "held by another"),
            ("203.0.113.50", "a class's to give"),
            ("198.18.0.1", "foreignRanges"),
            ("10.244.1.77", "the cluster's"),
            ("198.51.100.1", "the cluster's"),
        ] {
            s.add(Service, "b/web", foreign(ip));
            s.says(Service, "b/web", "Programmed", AddressConflict, words);
            assert_eq!(s.maps(), [("node-1", "192.0.2.7", 0)]);
            s.delete(Service, "b/web");
        }
    }

    fn reserving_an_address_that_a_service_shows_never_interrupts_it() {
        let mut s = Scene::new();
        s.add(Service, "a/web", foreign("192.0.2.7"));
        s.add(Claim, "a/x", json!({ "spec": { "addressName": "old" } }));
        s.add(Address, "old", pre_bound("192.0.2.7", "a/x"));
        s.patch(Service, "a/web", annotations(json!({ annotation::CLAIM: "x" })));
        assert_eq!((s.phase(Address, "old"), s.ingress("a/web")), ("Bound", vec!["192.0.2.7"]));
        assert!(!json!(s.controller.engine.records).to_string().contains("detach"));
    }

    fn a_service_keeps_a_reserved_address_while_its_workload_restarts() {
        let mut s = Scene::new();
        s.add(Service, "a/web", foreign("192.0.2.7"));
        s.add(Address, "old", address("192.0.2.7"));
        s.delete(Pod, "a/vm");
        s.add(Service, "b/web", foreign("192.0.2.7"));
        s.says(Service, "b/web", "Programmed", AddressConflict, "held by another");
        s.add(Pod, "a/vm", pod("vm", "node-1", &["10.244.1.3"]));
        assert_eq!(s.maps(), [("node-1", "192.0.2.7", 0)]);

        s.patch(Service, "a/web", showing("192.0.2.8"));
        s.patch(Service, "a/web", showing("192.0.2.7"));
        s.says(Service, "a/web", "Programmed", AddressConflict, "is reserved");
    }

    fn another_namespace_waits_for_the_old_node_however_long_it_takes() {
        let mut s = Scene::new();
        s.add(Attachment, "a/x", whole_ip());
        s.add(Service, "a/web", foreign("192.0.2.7"));
        s.has_agents = false;
        s.delete(Attachment, "a/x");
        s.delete(Service, "a/web");
        s.add(Service, "b/web", foreign("192.0.2.7"));
        s.pass(1_000_000);
        s.says(Service, "b/web", "Programmed", WaitingForNode, "node-1 to let go");
        assert_eq!((s.maps(), s.all(Claim).len(), s.all(Address).len()), (vec![("node-1", "", 2)], 0, 1));
        s.delete(Node, "node-1");
        assert_eq!((s.maps(), s.all(Address).len()), (vec![("node-2", "192.0.2.7", 0)], 0));
    }

    fn within_a_namespace_a_silent_node_is_waited_for_a_while() {
        let mut s = placement_alone("");
        s.add(Service, "a/web", foreign("192.0.2.7"));
        s.add(Pod, "a/other", pod("other", "node-2", &["10.244.2.9"]));
        s.has_agents = false;
        s.patch(Service, "a/web", json!({ "spec": { "selector": { "app": "other" } } }));
        s.pass(9);
        assert_eq!(s.maps(), [("node-1", "", 1)]);
        s.pass(1);
        assert_eq!(s.maps(), [("node-1", "", 1), ("node-2", "192.0.2.7", 0)]);
    }

    fn a_load_balanced_address_stays_on_its_node_while_that_has_a_ready_pod() {
        let mut s = Scene::new();
        s.add(Claim, "a/x", json!({ "spec": {} }));
        s.add(Service, "a/web", user_of("x"));
        s.add(Pod, "a/other", pod("vm", "node-2", &["10.244.2.9"]));
        assert!(
            s.map()["nodeName"] == "node-1"
                && s.map()["backends"].is_null()
                && s.map()["summary"]["egress"] == ""
        );
        s.patch(Pod, "a/vm", json!({ "status": { "conditions": [] } }));
        assert_eq!(s.maps(), [("node-2", "203.0.113.1", 0)]);
    }

    fn a_suspended_primary_stays_the_primary() {
        let mut s = Scene::new();
        for name in ["a/x", "a/y"] {
            s.add(Attachment, name, whole_ip());
        }
        s.patch(Address, "ip-203-0-113-1", annotations(json!({ annotation::SUSPENDED: "abuse" })));
        s.says(Attachment, "a/x", "Programmed", Suspended, "abuse");
        assert!(
            s.map()["addresses"][0]["suspended"] == true && s.map()["summary"]["egress"] == "203.0.113.1"
        );
        assert_eq!(s.phase(Attachment, "a/y"), "Attached");
    }

    fn no_setting_lets_a_suspended_addresss_workload_call_out() {
        let mut s = Scene::attached();
        s.add(Attachment, "a/y", whole_ip());
        s.add(Claim, "a/ip", json!({ "spec": {} }));
        s.add(Service, "a/web", delegated(user_of("ip")));
        let suspend = |s: &mut Scene, host: u8, why: Option<&str>| {
            s.patch(
                Address,
                &format!("ip-203-0-113-{host}"),
                annotations(json!({ annotation::SUSPENDED: why })),
            );
        };
        suspend(&mut s, 3, Some("abuse"));
        s.says(Attachment, "a/x", "EgressPrimary", Suspended, "203.0.113.3");
        s.patch(Service, "a/web", egress("Never"));
        assert_eq!(s.map()["summary"]["egress"], "203.0.113.3");
        s.patch(Service, "a/web", egress("Auto"));
        suspend(&mut s, 3, None);
        assert_eq!(s.map()["summary"]["egress"], "203.0.113.1");

        suspend(&mut s, 1, Some("abuse"));
        for (id, change) in [
            ("a/x", json!({ "egress": "Never" })),
            ("a/y", json!({ "egress": "Primary" })),
            ("a/x", json!({ "egress": null, "method": null })),
            ("a/x", json!({ "ports": [80] })),
        ] {
            s.patch(Attachment, id, wish(change));
            assert_eq!(s.map()["summary"]["egress"], "203.0.113.1");
        }
        s.delete(Pod, "a/vm");
        s.add(Pod, "a/vm", pod("vm", "node-1", &["10.244.1.3"]));
        assert_eq!(s.map()["summary"]["egress"], "203.0.113.1");
    }

    fn a_nodes_failure_for_one_address_says_nothing_of_the_others() {
        let mut s = placement_alone("");
        s.add(Service, "a/one", foreign("192.0.2.1"));
        s.add(Service, "a/two", foreign("192.0.2.2"));
        let mut map = s.all(NatMap)[0].clone();
        map["status"]["addresses"][1]["failure"] =
            json!({ "reason": "NodeError", "message": "there is no eth1" });
        s.patch(NatMap, map["metadata"]["name"].as_str().unwrap(), json!({ "status": map["status"] }));
        s.says(Service, "a/two", "Programmed", NodeError, "no eth1");
        s.says(Service, "a/one", "Programmed", Programmed, "node-1");
    }

    fn a_tenant_is_told_for_as_long_as_its_workload_is_over_its_share() {
        let mut s = Scene::attached();
        let service = s.rendered("a/x").unwrap();
        let report = |s: &mut Scene, is_over: bool| {
            let mut map = s.all(NatMap)[0].clone();
            map["status"]["addresses"][0]["overShare"] = json!(is_over);
            s.patch(NatMap, map["metadata"]["name"].as_str().unwrap(), json!({ "status": map["status"] }));
        };
        report(&mut s, true);
        s.says(Attachment, "a/x", "OverShare", OverShare, "more flows than its share of node node-1");
        s.told(Service, &service, OverShare, "raise agent.maxFlows");
        assert_eq!(s.phase(Attachment, "a/x"), "Attached");
        report(&mut s, false);
        for (kind, id) in [(Attachment, "a/x"), (Service, &service)] {
            assert!(!s.get(kind, id)["status"].to_string().contains("OverShare"), "{id} still says so");
        }
    }

    fn past_a_workloads_limit_the_newcomer_is_refused() {
        let mut s = placement_alone("");
        s.add(Service, "a/oldest", delegated(load_balancer()));
        for host in 1..=limits::ADDRESSES_PER_WORKLOAD {
            s.store.add(Service, &format!("a/s{host}"), foreign(&format!("192.0.2.{host}")));
        }
        s.settle();
        s.patch(Service, "a/oldest", showing("192.0.2.200"));
        s.says(Service, "a/oldest", "Programmed", LimitExceeded, "64 addresses");
        s.delete(Service, "a/s1");
        s.says(Service, "a/oldest", "Programmed", Programmed, "");
    }

    fn the_config_holds_the_internal_and_the_served_ranges() {
        let mut s = Scene::with("--internal-range=172.16.0.0/12");
        s.add(
            Subnet,
            "join",
            json!({ "spec": { "vpc": "ovn-cluster", "cidrBlock": "100.64.0.0/16,fd00:64::/112" } }),
        );
        s.add(Subnet, "tenants", json!({ "spec": { "vpc": "theirs", "cidrBlock": "8.0.0.0/8" } }));
        s.add(Service, "a/inside", merged(load_balancer(), showing("203.0.113.9")));
        s.add(Service, "a/outside", merged(load_balancer(), showing("192.0.2.7")));
        let internal = "10.96.0.0/16 10.244.1.0/24 10.244.2.0/24 100.64.0.0/16 172.16.0.0/12 198.51.100.1/32 198.51.100.2/32 fd00:1::/64 fd00:2::/64 fd00:64::/112 fd00:96::/112";
        assert_eq!(
            s.get(NatConfig, "cluster")["spec"],
            json!({
                "internalRanges": internal.split(' ').collect::<Vec<_>>(),
                "servedRanges": ["192.0.2.7/32", "203.0.113.0/24", "2001:db8::/64"],
            })
        );
    }
);
