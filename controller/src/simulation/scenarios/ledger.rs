use mooring_api::{Reason::*, keys::annotation};
use serde_json::json;

use super::{Scene, scenarios};
use crate::{index::Kind::*, simulation::objects::*};

const FIRST: &str = "ip-203-0-113-1";

fn with_claim() -> Scene {
    let mut s = Scene::new();
    s.add(Claim, "a/x", json!({ "spec": {} }));
    s
}

scenarios!(
    fn a_retained_address_waits_for_an_admin_and_is_never_another_namespaces() {
        let mut s = with_claim();
        s.says(Claim, "a/x", "Bound", Bound, "203.0.113.1");
        s.says(Address, FIRST, "Bound", Bound, "a/x");
        s.delete(Claim, "a/x");
        s.add(Claim, "b/x", json!({ "spec": {} }));
        s.pass(1_000_000);
        s.says(Address, FIRST, "Bound", Released, "a/x");
        assert_eq!((s.phase(Address, FIRST), s.addresses(Claim, "b/x")), ("Released", "203.0.113.2"));

        s.patch(Address, FIRST, json!({ "spec": { "claimRef": null } }));
        s.says(Address, FIRST, "Bound", Available, "");
        s.add(Address, "a-smaller-name", address("203.0.113.77"));
        s.add(Claim, "b/y", json!({ "spec": {} }));
        s.add(Claim, "b/z", json!({ "spec": {} }));
        assert_eq!([s.addresses(Claim, "b/y"), s.addresses(Claim, "b/z")], ["203.0.113.77", "203.0.113.1"]);
    }

    fn each_address_follows_its_own_policy() {
        let mut s = Scene::new();
        s.add(Claim, "a/x", json!({ "spec": { "family": "Dual" } }));
        s.patch(Address, FIRST, json!({ "spec": { "reclaimPolicy": "Delete" } }));
        s.delete(Claim, "a/x");
        assert!(!s.exists(Address, FIRST) && !s.exists(Claim, "a/x"));
        assert_eq!(s.phase(Address, "ip-2001-db8--1"), "Released");
    }

    fn the_release_delay_runs_while_an_address_is_held() {
        let mut s = with_claim();
        s.add(Claim, "a/y", json!({ "spec": {} }));
        s.patch(Address, FIRST, annotations(json!({ annotation::HELD: "true" })));
        s.pass(5000);
        s.delete(Claim, "a/x");
        s.delete(Claim, "a/y");
        s.patch(Class, "public", json!({ "spec": { "releaseDelay": "1h" } }));
        s.pass(3599);
        assert_eq!(s.phase(Address, "ip-203-0-113-2"), "Released");
        s.pass(1);
        assert_eq!([s.phase(Address, FIRST), s.phase(Address, "ip-203-0-113-2")], ["Released", "Available"]);
        s.patch(Address, FIRST, annotations(json!({ annotation::HELD: null })));
        s.told(Address, FIRST, ReleaseDelayElapsed, "");
        assert_eq!(s.phase(Address, FIRST), "Available");
    }

    fn a_bound_address_outlives_its_deletion_and_keeps_working() {
        let mut s = with_claim();
        s.add(Service, "a/web", delegated(user_of("x")));
        s.delete(Address, FIRST);
        s.told(Address, FIRST, DeletionBlocked, "claim");
        s.says(Service, "a/web", "Programmed", Programmed, "");
        s.delete(Claim, "a/x");
        assert!(s.all(Address).is_empty() && s.all(NatMap).is_empty() && s.ingress("a/web").is_empty());
    }

    fn an_import_makes_the_claim_and_then_the_address() {
        let mut s = Scene::new();
        s.add(Claim, "a/x", json!({ "spec": { "addressName": "old" } }));
        s.says(Claim, "a/x", "Bound", WaitingForProvisioning, "addressName \"old\"");
        assert!(s.all(Address).is_empty());
        s.add(Address, "old", pre_bound(" 192.0.2.7 ", "a/x"));
        assert_eq!(s.addresses(Claim, "a/x"), "192.0.2.7");
        assert_eq!(s.get(Address, "old")["spec"]["claimRef"]["uid"], s.get(Claim, "a/x")["metadata"]["uid"]);

        s.add(Address, "early", pre_bound("192.0.2.8", "a/absent"));
        assert_eq!(s.phase(Address, "early"), "Released");
        s.add(Claim, "b/thief", json!({ "spec": { "addressName": "early" } }));
        assert_eq!(s.phase(Claim, "b/thief"), "Pending");
    }

    fn a_pre_binding_that_does_not_fit_is_refused() {
        let mut s = with_claim();
        let other_class = json!({ "spec": { "className": "other" } });
        for (name, address, words) in [
            ("second", pre_bound("192.0.2.7", "a/x"), FIRST),
            ("six", pre_bound("2001:db8::7", "a/x"), "the address is IPv6"),
            ("classy", merged(pre_bound("192.0.2.8", "a/x"), other_class), "of class other"),
        ] {
            s.add(Address, name, address);
            s.told(Address, name, PreBindingRefused, words);
            s.told(Claim, "a/x", PreBindingRefused, words);
        }
        assert_eq!(s.addresses(Claim, "a/x"), "203.0.113.1");
    }

    fn an_unreadable_or_repeated_address_is_set_aside() {
        let mut s = with_claim();
        s.add(Address, "typo", address("203.0.113.256"));
        s.told(Address, "typo", InvalidAddress, "not an IP address");
        s.says(Address, "typo", "Bound", Pending, "203.0.113.256");
        s.add(Claim, "b/y", json!({ "spec": { "addressName": "again" } }));
        s.add(Address, "again", pre_bound("::FFFF:203.0.113.1", "b/y"));
        s.told(Address, "again", DuplicateAddress, FIRST);
        assert_eq!([s.phase(Claim, "a/x"), s.phase(Claim, "b/y")], ["Bound", "Pending"]);
        s.delete(Address, "typo");
        s.delete(Address, "again");
        assert_eq!(s.all(Address).len(), 1);
    }

    fn a_surplus_is_reclaimed_and_the_published_address_kept() {
        let mut s = with_claim();
        let uid = s.get(Claim, "a/x")["metadata"]["uid"].clone();
        s.add(
            Address,
            "extra",
            merged(pre_bound("192.0.2.7", "a/x"), json!({ "spec": { "claimRef": { "uid": uid } } })),
        );
        assert_eq!((s.addresses(Claim, "a/x"), s.phase(Address, "extra")), ("203.0.113.1", "Released"));
    }

    fn half_a_dual_claim_shows_and_a_bound_claim_needs_no_class() {
        let mut s = Scene::bare("--provisioner=built-in");
        s.add(Class, "public", default_class(&["203.0.113.0/24"]));
        s.add(Claim, "a/dual", json!({ "spec": { "family": "Dual" } }));
        assert_eq!((s.phase(Claim, "a/dual"), s.addresses(Claim, "a/dual")), ("Pending", "203.0.113.1"));
        s.patch(Claim, "a/dual", json!({ "spec": { "family": "IPv4", "className": "absent" } }));
        s.says(Claim, "a/dual", "ClassResolved", Resolved, "public");
        assert_eq!(s.phase(Claim, "a/dual"), "Bound");
    }

    fn a_restored_claim_takes_its_address_back_and_a_copy_does_not() {
        let mut s = with_claim();
        let backup = s.store.back_up_and_delete(Claim, &key("a/x")).unwrap();
        s.settle();
        for id in ["b/x", "a/x", "a/renamed"] {
            s.add(Claim, id, backup.clone());
        }
        assert_eq!(
            ["a/x", "b/x", "a/renamed"].map(|id| s.addresses(Claim, id)),
            ["203.0.113.1", "203.0.113.2", "203.0.113.3"]
        );
        s.told(Claim, "a/x", Restored, "203.0.113.1");
        let metadata = &s.get(Claim, "a/x")["metadata"];
        assert_eq!(metadata["annotations"][annotation::UID], metadata["uid"]);
    }

    fn one_backup_can_be_restored_again_and_again() {
        let mut s = with_claim();
        let backup = s.store.back_up_and_delete(Claim, &key("a/x")).unwrap();
        for _ in 0..3 {
            s.settle();
            s.add(Claim, "a/x", backup.clone());
            assert_eq!(s.addresses(Claim, "a/x"), "203.0.113.1");
            s.delete(Claim, "a/x");
        }
        // Once another namespace has held the address, the backup has no right to it.
        s.patch(Address, FIRST, json!({ "spec": { "claimRef": null } }));
        s.add(Claim, "b/x", json!({ "spec": {} }));
        s.delete(Claim, "b/x");
        s.add(Claim, "a/x", backup);
        assert_eq!((s.phase(Claim, "a/x"), s.addresses(Claim, "a/x")), ("Lost", ""));
    }

    fn an_available_address_that_another_tenant_shows_is_not_handed_out() {
        let mut s = Scene::new();
        s.add(Service, "a/web", merged(load_balancer(), showing("203.0.113.7")));
        s.add(Address, "old", address("203.0.113.7"));
        for (claim, expected) in [("b/x", "203.0.113.1"), ("a/x", "203.0.113.7")] {
            s.add(Claim, claim, json!({ "spec": {} }));
            assert_eq!(s.addresses(Claim, claim), expected);
        }
    }

    fn a_suspension_outlives_the_claim() {
        let mut s = Scene::new();
        s.patch(Class, "public", json!({ "spec": { "reclaimPolicy": "Delete" } }));
        s.add(Attachment, "a/x", whole_ip());
        s.patch(Address, FIRST, annotations(json!({ annotation::SUSPENDED: "abuse" })));
        s.delete(Attachment, "a/x");
        assert_eq!((s.phase(Address, FIRST), s.all(Claim).len()), ("Released", 0));
        s.patch(Address, FIRST, annotations(json!({ annotation::SUSPENDED: null })));
        assert!(!s.exists(Address, FIRST));
    }

    fn every_change_of_holder_is_recorded() {
        let mut s = Scene::new();
        s.add(Attachment, "a/x", whole_ip());
        let claim = s.all(Claim)[0]["metadata"].clone();
        s.delete(Attachment, "a/x");
        let records = json!(s.controller.engine.records);
        let events: std::collections::BTreeSet<_> =
            records.as_array().unwrap().iter().map(|it| it["event"].as_str().unwrap()).collect();
        assert_eq!(
            events,
            ["bind", "associate", "attach", "primary", "detach", "unprimary", "disassociate", "release"]
                .into()
        );
        let attach = &records[2];
        assert_eq!(
            [&attach["record"], &attach["event"], &attach["address"], &attach["namespace"]],
            ["mooring.address/v1", "attach", "203.0.113.1", "a"]
        );
        assert_eq!(attach["claim"], json!({ "name": claim["name"], "uid": claim["uid"] }));
        assert_eq!(attach["workload"]["uid"], s.get(Pod, "a/vm")["metadata"]["uid"]);

        s.add(Service, "b/unclaimed", merged(delegated(load_balancer()), showing("192.0.2.7")));
        let last = json!(s.controller.engine.records.last());
        assert_eq!([&last["address"], &last["service"]["name"]], ["192.0.2.7", "unclaimed"]);
    }

    fn an_address_that_is_suspended_or_of_no_class_goes_to_nobody() {
        let mut s = Scene::new();
        s.add(
            Address,
            "classless",
            merged(address("192.0.2.7"), json!({ "spec": { "className": "absent" } })),
        );
        s.told(Address, "classless", ClassNotFound, "mend className");
        s.add(
            Address,
            "stopped",
            merged(address("203.0.113.8"), annotations(json!({ annotation::SUSPENDED: "" }))),
        );
        s.add(Claim, "a/x", json!({ "spec": {} }));
        assert_eq!(s.addresses(Claim, "a/x"), "203.0.113.1");
    }
);
