use mooring_api::{Reason::*, keys::annotation};
use serde_json::json;

use super::{Scene, scenarios};
use crate::{index::Kind::*, simulation::objects::*};

fn parameters(parameters: serde_json::Value) -> serde_json::Value {
    json!({ "spec": { "parameters": parameters } })
}

scenarios!(
    fn an_edit_does_not_hand_a_range_to_an_older_class_that_was_refused() {
        let mut s = Scene::bare("--provisioner=built-in");
        s.add(Class, "elder", class(&["198.18.0.0/24"]));
        s.add(Class, "serving", class(&["192.0.2.0/24"]));
        s.patch(Class, "elder", class(&["192.0.2.0/28"]));
        s.patch(Class, "serving", json!({ "spec": { "releaseDelay": "1h" } }));
        s.says(Class, "elder", "Accepted", PoolRefused, "class serving uses");
        s.says(Class, "serving", "Accepted", Accepted, "");
    }

    fn a_wrong_class_is_refused_with_the_fix() {
        let mut s = Scene::new();
        s.says(Class, "public", "Accepted", Accepted, "");
        for (wrong, words) in [
            (
                json!({ "addresses": ["192.0.2.7/24"] }),
                "addresses[0]: 192.0.2.7/24 has host bits set; write 192.0.2.0/24",
            ),
            (json!({ "addresses": ["192.0.2.9 - 192.0.2.1"] }), "lower address first"),
            (json!({ "addresses": "192.0.2.0/24" }), "addresses: invalid type"),
            (json!({ "addresses": [] }), "must list"),
            (json!({ "adresses": [] }), "unknown field `adresses`"),
            (json!({ "exclude": ["192.0.2.1", "192.0.2.7/28"] }), "exclude[1]: 192.0.2.7/28 has host bits"),
            (json!({ "exclude": ["192.0.3.1"] }), "exclude[0]: 192.0.3.1/32 is in none of"),
            (json!({ "exclude": ["192.0.2.1-192.0.2.254"] }), "leaves no address"),
            (json!({ "exclude": "192.0.2.1" }), "exclude: invalid type"),
            (json!({ "exclude": vec!["192.0.2.1"; 257] }), "over 256 entries"),
            (json!({ "announce": "BGP" }), "L2, Route or None"),
            (json!({ "interfaces": ["eth0; reboot"] }), "not an interface's name"),
            (json!({ "addresses": ["203.0.113.200-203.0.114.1"] }), "class public uses"),
            (json!({ "addresses": ["198.51.100.0/24"] }), "198.51.100.1/32, which the cluster's"),
            (json!({ "addresses": ["10.96.5.0/24"] }), "10.96.0.0/16"),
            (json!({ "addresses": ["224.0.0.1"] }), "no host can have"),
        ] {
            s.add(Class, "other", merged(class(&["192.0.2.0/24"]), parameters(wrong)));
            s.says(Class, "other", "Accepted", PoolRefused, words);
            s.says(Class, "public", "Accepted", Accepted, "");
            s.delete(Class, "other");
        }
    }

    fn an_excluded_address_stays_with_its_claim_and_goes_to_no_other() {
        let mut s = Scene::attached();
        s.add(Claim, "a/idle", json!({ "spec": {} }));
        s.add(Address, "ip-203-0-113-3", address("203.0.113.3"));
        s.patch(Class, "public", parameters(json!({ "exclude": [" 203.0.113.0 / 29 ", "203.0.113.9"] })));
        assert_eq!([s.phase(Attachment, "a/x"), s.phase(Claim, "a/idle")], ["Attached", "Bound"]);
        assert_eq!(s.map()["addresses"][0]["address"], "203.0.113.1");
        s.told(Address, "ip-203-0-113-3", AddressWithheld, "excluded");

        s.delete(Claim, "a/idle");
        for (claim, ip) in [("a/next", "203.0.113.8"), ("b/next", "203.0.113.10")] {
            s.add(Claim, claim, json!({ "spec": {} }));
            assert_eq!(s.addresses(Claim, claim), ip);
        }
        s.measures("mooring_class_usable_addresses", &["public", "IPv4"], 246.0);
        s.measures("mooring_class_free_addresses", &["public", "IPv4"], 244.0);

        s.patch(Class, "public", parameters(json!({ "exclude": null })));
        s.add(Claim, "b/last", json!({ "spec": {} }));
        assert_eq!(s.addresses(Claim, "b/last"), "203.0.113.3");
    }

    fn what_a_class_excludes_may_be_the_nodes_or_another_classs() {
        let mut s = Scene::bare("--provisioner=built-in");
        let exclude = parameters(json!({ "exclude": ["198.51.100.0/25"] }));
        s.add(Class, "lan", merged(class(&["198.51.100.0/24"]), exclude));
        s.add(Class, "few", class(&["198.51.100.64/30"]));
        s.says(Class, "lan", "Accepted", Accepted, "");
        s.says(Class, "few", "Accepted", Accepted, "");
    }

    fn ranges_are_read_as_people_write_them() {
        let mut s = Scene::bare("--provisioner=built-in");
        let written = default_class(&[" 192.0.2.5 - 192.0.2.6\r\n", "2001:0DB8:0:0:0:0:0:0/64"]);
        s.add(Class, "public", merged(written, parameters(json!({ "announce": " l2 " }))));
        s.add(Claim, "a/x", json!({ "spec": { "family": "Dual" } }));
        assert_eq!(s.addresses(Claim, "a/x"), "192.0.2.5,2001:db8::1");
    }

    fn editing_an_older_class_onto_a_served_one_refuses_the_edit() {
        let mut s = Scene::new();
        s.add(Class, "newer", class(&["192.0.2.0/24"]));
        s.patch(Class, "public", parameters(json!({ "addresses": ["192.0.2.0/25"] })));
        s.says(Class, "public", "Accepted", PoolRefused, "class newer uses");
        s.says(Class, "newer", "Accepted", Accepted, "");
    }

    fn a_claim_resolves_to_the_one_default_and_sticks_to_it() {
        let mut s = Scene::bare("--provisioner=built-in");
        s.add(Claim, "a/x", json!({ "spec": {} }));
        s.says(Claim, "a/x", "ClassResolved", NoDefaultClass, "set className");
        s.add(Claim, "a/named", json!({ "spec": { "className": "absent" } }));
        s.says(Claim, "a/named", "ClassResolved", ClassNotFound, "\"absent\"");

        s.add(Class, "public", default_class(&["2001:db8::/64"]));
        s.says(Claim, "a/x", "ClassResolved", Resolved, "public");
        s.says(Claim, "a/x", "Bound", WaitingForProvisioning, "has no IPv4 range");
        s.add(
            Class,
            "second",
            merged(class(&["192.0.2.0/24"]), annotations(json!({ annotation::DEFAULT_CLASS: " True " }))),
        );
        s.add(Claim, "a/y", json!({ "spec": {} }));
        s.says(Claim, "a/y", "ClassResolved", MultipleDefaultClasses, "public and second");

        s.patch(Class, "public", annotations(json!({ annotation::DEFAULT_CLASS: "yes" })));
        s.told(Class, "public", InvalidAnnotation, "not \"yes\"");
        assert_eq!((s.phase(Claim, "a/x"), s.addresses(Claim, "a/y")), ("Pending", "192.0.2.1"));
    }

    fn a_class_stays_while_it_has_an_address_and_gives_no_more() {
        let mut s = Scene::new();
        s.add(Claim, "a/x", json!({ "spec": {} }));
        s.delete(Class, "public");
        s.delete(Claim, "a/x");
        s.told(Class, "public", ClassInUse, "Released");
        s.add(Claim, "a/y", json!({ "spec": {} }));
        s.says(Claim, "a/y", "Bound", WaitingForProvisioning, "being deleted");
        s.delete(Address, "ip-203-0-113-1");
        assert!(!s.exists(Class, "public"));
    }

    fn allocation_walks_on_round_the_ranges_past_addresses_in_use() {
        let mut s = Scene::bare("--provisioner=built-in");
        let deleting =
            json!({ "spec": { "reclaimPolicy": "Delete", "parameters": { "loadBalancerClass": "ours" } } });
        s.add(Class, "public", merged(default_class(&["192.0.2.0/29"]), deleting));
        s.add(Service, "b/shown", merged(load_balancer(), showing("192.0.2.2")));
        s.add(Service, "b/external", json!({ "spec": { "externalIPs": ["192.0.2.3"] } }));
        s.add(MetalLbPool, "metallb-system/theirs", json!({ "spec": { "addresses": ["192.0.2.4/31"] } }));
        s.add(Claim, "a/first", json!({ "spec": {} }));
        s.delete(Claim, "a/first");
        for name in ["a/x", "a/y", "a/z"] {
            s.add(Claim, name, json!({ "spec": {} }));
        }
        assert_eq!([s.addresses(Claim, "a/x"), s.addresses(Claim, "a/y")], ["192.0.2.6", "192.0.2.1"]);
        s.told(Claim, "a/z", PoolExhausted, "no free IPv4 address");
        s.says(Claim, "a/z", "Bound", WaitingForProvisioning, "no free IPv4 address");
        s.delete(Claim, "a/x");
        assert_eq!(s.addresses(Claim, "a/z"), "192.0.2.6");
    }

    fn shrinking_or_breaking_a_class_takes_nothing_that_is_in_use() {
        let mut s = Scene::new();
        s.add(Attachment, "a/x", whole_ip());
        let before = s.map().clone();
        for edit in [json!({ "addresses": ["192.0.2.0/24"] }), json!({ "addresses": ["nonsense"] })] {
            s.patch(Class, "public", parameters(edit));
            assert_eq!((s.map(), s.phase(Address, "ip-203-0-113-1")), (&before, "Bound"));
        }
        s.says(Attachment, "a/x", "Provisioned", ClassNotAccepted, "public");
    }

    fn beside_metallb_a_built_in_class_needs_its_own_load_balancer_class() {
        let mut s = Scene::new();
        s.add(MetalLbPool, "metallb-system/theirs", json!({ "spec": { "addresses": ["192.0.2.0/24"] } }));
        s.says(Class, "public", "Accepted", PoolRefused, "set parameters.loadBalancerClass");
        let auto_claim = annotations(json!({ annotation::AUTO_CLAIM_CLASS: "true" }));
        s.patch(Class, "public", merged(parameters(json!({ "loadBalancerClass": "ours" })), auto_claim));
        assert_eq!(s.get(Class, "public")["status"]["loadBalancerClass"], "ours");
        s.told(Class, "public", AutoClaimNeedsClass, "loadBalancerClass: ours");
    }

    fn the_first_matching_allowance_applies_and_released_addresses_count() {
        let mut s = Scene::new();
        let only_a = json!({ "namespaceSelector": { "matchLabels": { "tenant": "a" } }, "maxAddresses": 1 });
        s.patch(Class, "public", json!({ "spec": { "allowances": [only_a] } }));
        s.add(Attachment, "b/x", whole_ip());
        s.says(Attachment, "b/x", "Provisioned", NotEntitled, "ask an admin");
        s.add(Claim, "a/dual", json!({ "spec": { "family": "Dual" } }));
        s.says(Claim, "a/dual", "Bound", AllowanceExhausted, "may hold 1");
        s.add(Claim, "a/x", json!({ "spec": {} }));
        s.delete(Claim, "a/x");
        s.add(Address, "spare", address("203.0.113.9"));
        s.add(Claim, "a/y", json!({ "spec": { "addressName": "spare" } }));
        s.says(Claim, "a/y", "Bound", AllowanceExhausted, "Released");

        s.patch(Address, "spare", pre_bound("203.0.113.9", "a/y"));
        assert_eq!(s.phase(Claim, "a/y"), "Bound", "an admin's pre-binding passes");
        s.patch(Class, "public", json!({ "spec": { "allowances": [only_a, {}] } }));
        assert_eq!((s.phase(Attachment, "b/x"), s.phase(Claim, "a/dual")), ("Attached", "Pending"));

        let unreadable =
            json!({ "namespaceSelector": { "matchExpressions": [{ "key": "tenant", "operator": "Is" }] } });
        s.patch(Class, "public", json!({ "spec": { "allowances": [unreadable, {}] } }));
        s.told(Class, "public", InvalidAllowance, "allowances[0]");
        s.says(Claim, "a/dual", "Bound", NotEntitled, "");
        assert_eq!(
            (s.phase(Attachment, "b/x"), s.phase(Claim, "a/y")),
            ("Attached", "Bound"),
            "nothing is revoked"
        );
    }

    fn anothers_provisioner_is_handed_only_entitled_claims_and_left_to_its_work() {
        let mut s = Scene::bare("--provisioner=built-in");
        s.add(
            Class,
            "public",
            merged(
                default_class(&[]),
                json!({ "spec": { "provisioner": "cloud", "allowances": [{ "maxAddresses": 1 }] } }),
            ),
        );
        s.add(Claim, "a/x", json!({ "spec": {} }));
        s.add(Claim, "a/y", json!({ "spec": {} }));
        s.add(Service, "a/web", user_of("x"));
        let handed = |s: &Scene| {
            ["a/x", "a/y"]
                .map(|id| s.get(Claim, id)["metadata"]["annotations"][annotation::PROVISIONER] == "cloud")
        };
        assert_eq!(handed(&s), [true, false]);
        assert!(s.all(Address).is_empty() && s.get(Class, "public")["status"].is_null());

        s.add(Address, "eip", pre_bound("192.0.2.7", "a/x"));
        assert_eq!((handed(&s), s.phase(Claim, "a/x")), ([false, false], "Bound"));
        assert!(s.ingress("a/web").is_empty() && s.get(Address, "eip")["status"]["associatedTo"].is_null());
    }
);
