//! Remapped ports, egress rules and failover.

use itertools::Itertools;
use mooring_api::{Reason::*, keys::annotation};
use serde_json::{Value, json};

use super::{Scene, scenarios};
use crate::{index::Kind::*, simulation::objects::*};

fn readiness(is_ready: bool) -> Value {
    json!({ "status": { "conditions": [{ "type": "Ready", "status": if is_ready { "True" } else { "False" } }] } })
}

fn egress_for(ports: std::ops::Range<u16>) -> Value {
    attachment(
        json!({ "method": "WholeIP", "egressFor": ports.map(|port| json!({ "port": port })).collect_vec() }),
    )
}

scenarios! {
    fn entries_that_overlap_leave_a_service_its_last_good_filter() {
        let mut s = Scene::bare("--ledger=false --attachments=false");
        let extra = |list: &str| annotations(json!({ annotation::EXTRA_PORTS: list }));
        let service = |ip, list| merged(merged(delegated(load_balancer()), showing(ip)), extra(list));
        s.add(Service, "a/web", service("192.0.2.1", " TCP/80:8080 ,tcp/22 @ 198.18.0.0/24\r\n"));
        let good = s.map()["addresses"][0]["filter"].clone();
        assert_eq!((good["rules"].as_array().unwrap().len(), &good["ports"]), (2, &Value::Null));
        s.patch(Service, "a/web", extra("tcp/20-30,tcp/22@198.18.0.0/24"));
        s.says(Service, "a/web", "Programmed", InvalidFilter, "keeps its last good filter");
        s.restart("--ledger=false --attachments=false");
        assert_eq!(s.map()["addresses"][0]["filter"], good);

        s.patch(Service, "a/web", annotations(json!({ annotation::EXTRA_PORTS: "tcp/80:81", annotation::EGRESS_FOR: "smtp" })));
        s.says(Service, "a/web", "Programmed", InvalidFilter, annotation::EGRESS_FOR);
        assert_eq!(s.map()["addresses"][0]["filter"]["rules"][0]["targetPort"], 81);

        s.delete(Service, "a/web");
        s.add(Service, "a/new", service("192.0.2.2", "tcp/22:23,tcp/22:24"));
        s.says(Service, "a/new", "Programmed", InvalidFilter, "admits nothing until this is fixed: the entries tcp/22:23 and tcp/22:24");
        assert_eq!(s.map()["addresses"][0]["filter"], json!({ "method": "PortList", "allowICMP": false }));
    }

    fn egress_rules_rank_by_age_and_the_youngest_are_refused_past_the_limit() {
        let mut s = Scene::new();
        for (name, ports) in [("a/z", 1..21), ("a/y", 1..21), ("a/x", 1..13)] {
            s.add(Attachment, name, egress_for(ports));
        }
        let ranks = |s: &Scene| s.map()["addresses"].as_array().unwrap().iter().map(|it| it["egressRank"].as_u64()).collect_vec();
        assert_eq!(ranks(&s), [Some(0), None, Some(20)]);
        s.says(Attachment, "a/y", "Ready", LimitExceeded, "room for only 32");
        s.delete(Attachment, "a/z");
        assert_eq!((ranks(&s), s.phase(Attachment, "a/y")), (vec![Some(0), Some(20)], "Attached"));
    }

    fn only_a_failover_leaves_a_workload_that_is_not_ready_and_never_for_another_that_is_not() {
        let mut s = Scene::attached();
        let holder = |s: &Scene| s.map()["workload"]["name"].as_str().unwrap().to_owned();
        s.add(Pod, "a/spare", pod("vm", "node-2", &["10.244.2.9"]));
        s.says(Attachment, "a/x", "Ready", MultipleBackends, "set failover");
        s.patch(Pod, "a/vm", readiness(false));
        assert_eq!(holder(&s), "vm");
        s.patch(Attachment, "a/x", wish(json!({ "failover": "OnNotReady" })));
        for (pod, is_ready, wanted) in [("a/vm", true, "spare"), ("a/vm", false, "spare"), ("a/spare", false, "spare"), ("a/vm", true, "vm")] {
            s.patch(Pod, pod, readiness(is_ready));
            assert_eq!((holder(&s).as_str(), s.phase(Attachment, "a/x")), (wanted, "Attached"));
        }
        s.patch(Address, "ip-203-0-113-1", annotations(json!({ annotation::SUSPENDED: "abuse" })));
        s.patch(Pod, "a/spare", readiness(true));
        s.patch(Pod, "a/vm", readiness(false));
        assert_eq!(holder(&s), "vm");
    }
}
