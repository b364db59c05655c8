use mooring_api::{
    Reason::*,
    keys::{METALLB_PROVISIONER, annotation},
};
use serde_json::json;

use super::{Scene, scenarios};
use crate::{
    index::{self, Change, Kind::*},
    simulation::objects::*,
};

const POOL: &str = "metallb-system/reserved";
const FIRST: &str = "ip-192-0-2-1";

fn metallb_class(parameters: serde_json::Value) -> serde_json::Value {
    let spec = json!({ "spec": { "provisioner": METALLB_PROVISIONER, "parameters": parameters } });
    merged(spec, annotations(json!({ annotation::DEFAULT_CLASS: "true" })))
}

pub(super) fn with_pool() -> Scene {
    let mut s = Scene::bare("--provisioner=metallb");
    s.add(
        MetalLbPool,
        POOL,
        json!({ "spec": { "addresses": ["192.0.2.0/28", "2001:db8::1-2001:db8::9"], "autoAssign": false } }),
    );
    s.add(Class, "public", metallb_class(json!({ "pool": "reserved" })));
    s
}

fn pin<'a>(s: &'a Scene, id: &str) -> &'a serde_json::Value {
    &s.get(Service, id)["metadata"]["annotations"][annotation::METALLB_IPS]
}

scenarios!(
    fn a_pool_that_is_absent_open_or_shared_is_refused() {
        let mut s = with_pool();
        s.add(MetalLbPool, "metallb-system/open", json!({ "spec": { "addresses": ["198.18.0.0/24"] } }));
        for (parameters, words) in [
            (json!({ "pool": "absent" }), "no IPAddressPool \"absent\""),
            (json!({ "pool": "open" }), "set autoAssign: false"),
            (json!({ "addresses": ["198.18.0.0/28"] }), "set autoAssign: false"),
            (json!({ "addresses": ["192.0.2.0/24"] }), "holds only part of 192.0.2.0/24"),
            (json!({ "pool": "reserved" }), "class public uses"),
            (json!({ "pool": "reserved", "addresses": ["192.0.2.0/28"] }), "exactly one"),
        ] {
            s.add(Class, "other", metallb_class(parameters));
            s.says(Class, "other", "Accepted", PoolRefused, words);
            s.delete(Class, "other");
        }
    }

    fn listed_addresses_get_a_pool_that_only_grows_and_go_lowest_first() {
        let mut s = with_pool();
        s.add(
            Class,
            "listed",
            merged(
                metallb_class(json!({ "addresses": ["198.18.0.0/30"] })),
                json!({ "spec": { "reclaimPolicy": "Delete" } }),
            ),
        );
        let claim = json!({ "spec": { "className": "listed" } });
        s.add(Claim, "a/x", claim.clone());
        s.delete(Claim, "a/x");
        s.add(Claim, "a/x", claim);
        s.patch(Class, "listed", json!({ "spec": { "parameters": { "addresses": ["198.18.1.0/30"] } } }));
        let pool = &s.get(MetalLbPool, "metallb-system/mooring-listed")["spec"];
        assert_eq!(*pool, json!({ "addresses": ["198.18.0.0/30", "198.18.1.0/30"], "autoAssign": false }));
        assert_eq!((s.phase(Claim, "a/x"), s.addresses(Claim, "a/x")), ("Bound", "198.18.0.1"));
    }

    fn only_a_pin_of_ours_is_removed_and_only_our_placeholders_are_trusted() {
        let mut s = with_pool();
        s.add(Claim, "a/x", json!({ "spec": { "family": "Dual" } }));
        s.add(Service, "a/web", merged(user_of("x"), json!({ "spec": { "ipFamilies": ["IPv6", "IPv4"] } })));
        s.add(
            Service,
            "a/own",
            merged(load_balancer(), annotations(json!({ annotation::METALLB_IPS: "198.18.0.1" }))),
        );
        assert_eq!([pin(&s, "a/web"), pin(&s, "a/own")], ["192.0.2.1,2001:db8::1", "198.18.0.1"]);

        let label =
            json!({ "metadata": { "labels": { mooring_api::keys::label::METALLB_PLACEHOLDER: "true" } } });
        s.add(Service, "b/pretender", merged(merged(load_balancer(), label), showing("192.0.2.1")));
        assert!(s.phase(Address, FIRST) == "Conflict" && s.exists(Service, "b/pretender"));
    }

    fn a_lost_address_occupies_its_family_until_it_is_deleted() {
        let mut s = with_pool();
        s.add(Claim, "a/x", json!({ "spec": {} }));
        let ranges = |range: &str| json!({ "spec": { "addresses": [range] } });
        s.patch(MetalLbPool, POOL, ranges("192.0.2.16/28"));
        s.says(Claim, "a/x", "Bound", AddressLost, FIRST);
        assert_eq!(
            (s.phase(Address, FIRST), s.phase(Claim, "a/x"), s.all(Address).len()),
            ("Lost", "Lost", 1)
        );
        s.patch(MetalLbPool, POOL, ranges("192.0.2.0/28"));
        assert_eq!([s.phase(Address, FIRST), s.phase(Claim, "a/x")], ["Bound", "Bound"]);

        s.patch(MetalLbPool, POOL, ranges("192.0.2.16/28"));
        s.delete(Address, FIRST);
        s.says(Claim, "a/x", "Bound", AddressLost, "had 192.0.2.1");
        s.patch(Claim, "a/x", annotations(json!({ annotation::ADDRESSES: null })));
        assert_eq!((s.phase(Claim, "a/x"), s.addresses(Claim, "a/x")), ("Bound", "192.0.2.17"));
        s.delete(MetalLbPool, POOL);
        s.delete(Claim, "a/x");
        assert!(s.phase(Address, "ip-192-0-2-17") == "Lost" && !s.exists(Claim, "a/x"));
    }

    fn a_service_without_its_claims_address_is_pinned_to_none() {
        let mut s = with_pool();
        s.add(Service, "a/web", user_of("x"));
        assert_eq!(pin(&s, "a/web"), "0.0.0.0", "the claim is missing");
        s.add(Claim, "a/x", json!({ "spec": { "addressName": FIRST } }));
        assert_eq!(pin(&s, "a/web"), "0.0.0.0", "the claim is pending");
        s.add(Address, FIRST, address("192.0.2.1"));
        assert_eq!(pin(&s, "a/web"), "192.0.2.1");
        s.patch(Service, "a/web", showing("192.0.2.1"));

        s.patch(Address, FIRST, annotations(json!({ annotation::SUSPENDED: "abuse" })));
        assert!(pin(&s, "a/web") == "0.0.0.0" && s.ingress("a/web").is_empty());
        s.patch(Address, FIRST, annotations(json!({ annotation::SUSPENDED: null })));
        assert_eq!(pin(&s, "a/web"), "192.0.2.1");
        s.patch(Service, "a/web", annotations(json!({ annotation::CLAIM: null })));
        assert!(pin(&s, "a/web").is_null());
    }

    fn an_open_pools_address_is_kept_only_by_a_service_that_had_it_before_it_named_a_claim() {
        let mut s = with_pool();
        s.add(Service, "a/old", merged(load_balancer(), showing("198.18.0.1")));
        s.pass(60);
        s.patch(Service, "a/old", annotations(json!({ annotation::CLAIM: "x" })));
        s.add(Service, "a/new", merged(user_of("x"), showing("198.18.0.2")));
        assert!(pin(&s, "a/old").is_null() && pin(&s, "a/new") == "0.0.0.0");
    }

    fn a_load_balanced_attachments_service_loses_its_address_with_its_filter() {
        let mut s = with_pool();
        s.add(Attachment, "a/x", attachment(json!({ "ports": [80], "sourceRanges": ["198.18.0.0/16"] })));
        let service = s.rendered("a/x").unwrap();
        s.patch(Service, &service, showing("192.0.2.1"));
        s.restart("--provisioner=metallb --attachments=false --placement=false");
        s.patch(Service, &service, json!({ "spec": { "loadBalancerSourceRanges": null } }));
        s.told(Service, &service, FilterLost, "sourceRanges");
        assert!(pin(&s, &service) == "0.0.0.0" && s.ingress(&service).is_empty());
    }

    fn an_attachment_never_has_a_service_without_a_pin() {
        let mut s = with_pool();
        let allow = |most: u32| json!({ "spec": { "allowances": [{ "maxAddresses": most }] } });
        s.patch(Class, "public", allow(0));
        s.add(Claim, "a/ip", json!({ "spec": {} }));
        s.add(Attachment, "a/x", attachment(json!({ "method": "WholeIP", "claimName": "ip" })));
        assert_eq!(s.rendered("a/x"), None);

        let before = s.store.log[&Service].len();
        s.patch(Class, "public", allow(1));
        assert!(s.rendered("a/x").is_some());
        for change in &s.store.log[&Service][before..] {
            let Change::Applied(seen) = change else { continue };
            let service = seen.body.as_ref().unwrap().downcast_ref::<index::Service>().unwrap();
            let pins = [annotation::METALLB_IPS, annotation::METALLB_LEGACY_IPS];
            assert_eq!(pins.map(|key| service.annotation(key)), [Some("192.0.2.1"); 2]);
        }
        s.delete(Claim, "a/ip");
        s.says(Attachment, "a/x", "Provisioned", ClaimNotFound, "");
        assert_eq!(s.rendered("a/x"), None);
    }

    fn a_service_that_names_a_claim_is_not_served_on_an_open_pools_address() {
        let mut s = with_pool();
        s.add(Claim, "a/x", json!({ "spec": { "addressName": "later" } }));
        s.add(Service, "a/web", merged(delegated(user_of("x")), showing("198.18.0.1")));
        s.says(Service, "a/web", "Programmed", WaitingForAddress, "claim x has not given it");
        assert!(s.all(NatMap).is_empty());

        s.add(Service, "b/web", merged(delegated(load_balancer()), showing("198.18.0.2")));
        s.patch(Service, "b/web", annotations(json!({ annotation::CLAIM: "soon" })));
        assert_eq!(s.map()["summary"]["addresses"], "198.18.0.2", "what it held before, it keeps");
    }

    fn a_workloads_first_address_waits_a_while_for_an_older_one() {
        for is_late in [false, true] {
            let mut s = with_pool();
            s.add(Attachment, "a/www", whole_ip());
            s.add(Attachment, "a/ssh", whole_ip());
            s.patch(Service, &s.rendered("a/ssh").unwrap(), showing("192.0.2.2"));
            assert!(s.all(NatMap).is_empty());
            if is_late {
                s.pass(5);
                assert_eq!(s.map()["summary"]["egress"], "192.0.2.2");
            }
            s.patch(Service, &s.rendered("a/www").unwrap(), showing("192.0.2.1"));
            assert_eq!(s.map()["summary"]["egress"], "192.0.2.1");
        }
    }

    fn an_attachment_waits_for_the_allocator() {
        let mut s = with_pool();
        s.add(Attachment, "a/x", whole_ip());
        s.says(Attachment, "a/x", "Provisioned", WaitingForAddress, "192.0.2.1");
        let service = s.rendered("a/x").unwrap();
        s.patch(Service, &service, showing("192.0.2.1"));
        assert!(s.phase(Attachment, "a/x") == "Attached" && s.map()["addresses"][0]["announce"] == "None");
    }
);
