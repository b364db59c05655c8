use std::collections::VecDeque;

use mooring_api::Reason::*;
use serde_json::json;

use super::{Scene, scenarios};
use crate::{
    engine::RESYNC_PAUSE,
    index::{Change, Kind::*},
    simulation::{
        objects::*,
        world::{Controller, settings},
    },
};

/// The decisions and requests that one attachment costs among this many others.
fn cost_among(others: u8) -> (usize, usize) {
    let mut s = Scene::new();
    let endpoint = s.get(Service, "a/vm").clone();
    for n in 0..others {
        let (name, node) = (format!("vm{n}"), format!("more-{n}"));
        let id = format!("a/{name}");
        s.store.add(Node, &node, json!({ "spec": { "podCIDRs": [format!("10.245.{n}.0/24")] } }));
        s.store.add(NatNode, &node, nat_node());
        s.store.add(Release, &id, lineage("VMInstance", &name));
        s.store.add(
            Service,
            &id,
            merged(
                merged(endpoint.clone(), lineage("VMInstance", &name)),
                json!({ "spec": { "selector": { "app": name } } }),
            ),
        );
        s.store.add(Pod, &id, pod(&name, &node, &[&format!("10.245.{n}.2")]));
        let own =
            json!({ "spec": { "applicationRef": { "name": name }, "endpoint": { "serviceName": name } } });
        s.store.add(Attachment, &id, merged(whole_ip(), own));
    }
    s.settle();
    s.pass(100);
    let before = (s.controller.decisions, s.controller.requests);
    s.add(Attachment, "a/x", whole_ip());
    assert!(s.all(Attachment).iter().all(|attachment| attachment["status"]["phase"] == "Attached"));
    s.add(
        Node,
        "one-more",
        json!({ "status": { "addresses": [{ "type": "InternalIP", "address": "198.51.100.3" }] } }),
    );
    s.delete(Pod, "a/vm");
    (s.controller.decisions - before.0, s.controller.requests - before.1)
}

scenarios!(
    fn a_change_costs_the_same_in_a_larger_cluster() {
        assert_eq!(cost_among(4), cost_among(40));
    }

    fn a_change_that_concerns_nobody_is_no_reason_to_decide_anything() {
        let mut s = Scene::new();
        s.add(Attachment, "a/x", whole_ip());
        s.add(Service, "a/foreign", merged(load_balancer(), showing("192.0.2.7")));
        s.pass(100);
        let before = s.controller.decisions;
        s.add(Subnet, "tenants", json!({ "spec": { "vpc": "theirs", "cidrBlock": "8.0.0.0/8" } }));
        s.add(Pod, "a/other", pod("other", "node-1", &["10.244.1.9"]));
        s.patch(Node, "node-1", json!({ "status": { "phase": "Running" } }));
        assert_eq!(s.controller.decisions, before);
        // The Service's own three stages, and not the NATConfig.
        s.add(Service, "a/inner", json!({ "spec": {} }));
        assert_eq!(s.controller.decisions, before + 3);
    }

    fn an_object_that_cannot_be_decoded_is_reported_and_never_taken_as_absent() {
        let mut s = Scene::new();
        s.patch(Class, "public", json!({ "spec": { "reclaimPolicy": "Delete" } }));
        s.add(Claim, "a/x", json!({ "spec": {} }));
        s.add(Service, "a/web", delegated(user_of("x")));
        s.patch(Claim, "a/x", json!({ "spec": { "family": "IPv7" } }));
        s.controller = Controller::start(&settings("--provisioner=built-in"), &s.store);
        s.add(Claim, "a/y", json!({ "spec": {} }));
        s.told(Claim, "a/x", InvalidObject, "IPv7");
        assert_eq!([s.phase(Address, "ip-203-0-113-1"), s.phase(Claim, "a/y")], ["Bound", "Bound"]);
        assert_eq!(s.map()["summary"]["addresses"], "203.0.113.1");

        s.patch(Claim, "a/x", json!({ "spec": { "family": "IPv4" } }));
        s.delete(Claim, "a/x");
        s.delete(Service, "a/web");
        assert!(s.all(NatMap).is_empty() && !s.exists(Address, "ip-203-0-113-1"));
    }

    fn a_namespaces_backlog_does_not_hold_up_anothers_attachment() {
        let mut s = Scene::new();
        for n in 0..200 {
            s.store.add(Claim, &format!("b/x{n}"), json!({ "spec": {} }));
        }
        let (mut jobs, mut requests) = (VecDeque::new(), [0; 2]);
        for step in 0.. {
            if step == 300 {
                s.store.add(Attachment, "a/x", whole_ip());
                requests = [0; 2];
            }
            if step > 300 && s.phase(Attachment, "a/x") == "Attached" {
                break;
            }
            // The API server answers in order, while the controller keeps it as busy as it may.
            s.store.confirm_maps();
            while let Some(&kind) = s.controller.lagging(&s.store).first() {
                s.controller.deliver(kind, &s.store);
            }
            jobs.extend(std::iter::from_fn(|| s.controller.next_job(&s.store)));
            let job = jobs.pop_front().expect("work is left");
            requests[usize::from(job.request().key.namespace() == "b")] += 1;
            let reply = s.store.perform(job.request());
            jobs.extend(s.controller.engine.answer(job, reply, s.store.now));
        }
        assert!(requests.iter().sum::<usize>() < 80 && requests[1] > 0, "{requests:?}");
    }

    fn claims_that_wait_on_a_full_class_add_nothing_to_anothers_attachment() {
        let cost_beside = |claims| {
            let mut s = Scene::new();
            s.add(Class, "full", class(&["192.0.2.1"]));
            for n in 0..claims {
                s.store.add(Claim, &format!("b/x{n}"), json!({ "spec": { "className": "full" } }));
            }
            s.settle();
            let before = s.controller.decisions;
            s.store.add(Attachment, "a/x", whole_ip());
            s.settle();
            assert_eq!(s.phase(Attachment, "a/x"), "Attached");
            s.delete(Attachment, "a/x");
            s.controller.decisions - before
        };
        assert_eq!(cost_beside(2), cost_beside(40));
    }

    fn a_resync_takes_one_task_at_a_time_and_writes_nothing_that_is_right() {
        let mut s = Scene::attached();
        s.pass(100);
        let requests = s.controller.requests;
        let mut steps = 0;
        while s.controller.engine.resync(s.store.now) < RESYNC_PAUSE {
            s.controller.engine.resync(s.store.now);
            s.measures("mooring_controller_queue_depth", &[], 1.0);
            s.settle();
            steps += 1;
        }
        assert!(steps > 12 && s.controller.requests == requests, "{steps}");
        s.measures("mooring_controller_retries_total", &[], 0.0);
        s.store.refuses = Some(Claim);
        s.store.add(Attachment, "a/y", whole_ip());
        s.settle();
        s.measures("mooring_controller_retries_total", &[], 3.0);
    }

    fn a_warning_is_renewed_for_as_long_as_its_cause_lasts() {
        let mut s = Scene::new();
        s.add(Service, "a/web", user_of("missing"));
        s.add(Claim, "a/odd", json!({ "spec": { "family": "IPv7" } }));
        s.store.refuses = Some(NatMap);
        s.add(Service, "b/web", merged(delegated(load_balancer()), showing("192.0.2.7")));
        // The API server drops an event after an hour.
        for _ in 0..3 {
            s.controller.engine.events.clear();
            s.pass(1800);
            s.told(Service, "a/web", ClaimNotFound, "missing");
            s.told(Claim, "a/odd", InvalidObject, "IPv7");
            s.told(Service, "b/web", WriteRefused, "exceeded quota");
        }

        s.store.refuses = None;
        s.add(Claim, "a/missing", json!({ "spec": {} }));
        s.patch(Claim, "a/odd", json!({ "spec": { "family": "IPv4" } }));
        s.pass(20);
        s.controller.engine.events.clear();
        s.pass(3600);
        assert_eq!(s.controller.engine.events, []);
    }

    fn no_timer_wakes_the_loop_while_the_kinds_are_listed_again() {
        let mut s = Scene::new();
        s.store.refuses = Some(Claim);
        s.add(Attachment, "a/x", whole_ip());
        assert!(s.controller.engine.deadline().is_some());
        s.controller.start_over(&s.store);
        assert_eq!(s.controller.engine.deadline(), None);
    }

    fn switching_a_provisioner_off_or_losing_fluxs_crd_takes_no_address() {
        let mut s = Scene::new();
        s.add(Attachment, "a/x", whole_ip());
        s.store.patch(Release, &key("a/vm"), &json!({ "metadata": { "labels": null } }));
        s.controller = Controller::start(&settings("--provisioner=metallb"), &s.store);
        s.controller.engine.observe(Release, Change::Unserved, s.store.now);
        s.settle();
        assert_eq!(s.map()["summary"]["addresses"], "203.0.113.1");
    }
);

#[test]
fn an_attachment_can_be_followed_in_the_debug_log() {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let log = std::thread::spawn(move || std::io::read_to_string(&mut reader).unwrap());
    let subscriber = tracing_subscriber::fmt().with_ansi(false).with_max_level(tracing::Level::DEBUG);
    // With only one dispatcher, another test's thread could switch a log line off for all.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let subscriber = subscriber.with_writer(std::sync::Mutex::new(writer)).finish();
    let s = tracing::subscriber::with_default(subscriber, Scene::attached);
    let log = log.join().unwrap();
    let claim = s.claim_of("a/x");
    let service = s.rendered("a/x").unwrap();
    let mut lines = log.lines();
    for step in [
        ["watch event", "kind=Attachment", "object=a/x"],
        ["object=a/x}", "create kind=Claim", &claim],
        [&claim, "create kind=Address", "203.0.113.1"],
        [&claim[2..], "create kind=Service", &service],
        [&service[2..], "create kind=NatMap", "203.0.113.1"],
        ["watch event", "kind=NatMap", "object=a-vm"],
        ["patch_status kind=Attachment object=a/x", "node-1", "Attached"],
    ] {
        assert!(lines.any(|line| step.iter().all(|word| line.contains(word))), "{step:?} in {log}");
    }
}
