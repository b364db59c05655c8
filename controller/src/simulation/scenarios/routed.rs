//! Addresses and prefixes that a guest holds itself.

use itertools::Itertools;
use mooring_api::{Reason::*, keys::annotation};
use serde_json::{Value, json};

use super::{Scene, scenarios};
use crate::{index::Kind::*, simulation::objects::*};

const V4_RANGE: &str = "192.0.2.0/29";
const V6_RANGE: &str = "2001:db8:7::/48";
const PREFIX: &str = "2001:db8:7::/64";

fn parameters(parameters: Value) -> Value {
    json!({ "spec": { "parameters": parameters } })
}

fn routed_class(addresses: &[&str], prefix_length: Option<u8>) -> Value {
    let routed = merged(class(addresses), json!({ "spec": { "delivery": "Routed" } }));
    merged(routed, parameters(json!({ "announce": "Route", "ipv6PrefixLength": prefix_length })))
}

fn routed(family: &str) -> Value {
    merged(whole_ip(), wish(json!({ "className": "routed", "family": family })))
}

fn routed_claim(family: &str) -> Value {
    json!({ "spec": { "className": "routed", "family": family } })
}

fn of_routed_class(address: Value) -> Value {
    merged(address, json!({ "spec": { "className": "routed" } }))
}

impl Scene {
    /// With the class `routed` too, which gives out IPv4 addresses and /64s.
    fn routed() -> Self {
        let mut s = Self::new();
        s.add(Class, "routed", routed_class(&[V4_RANGE, V6_RANGE], Some(64)));
        s
    }

    /// With the attachment `a/x` on 192.0.2.1 and the first /64.
    fn routed_attached() -> Self {
        let mut s = Self::routed();
        s.add(Attachment, "a/x", routed("Dual"));
        assert_eq!(s.phase(Attachment, "a/x"), "Attached");
        s
    }

    /// Each entry of the only NATMap: its address, its prefix length, its delivery, and whether it is a primary.
    fn deliveries(&self) -> Vec<String> {
        let describe = |entry: &Value| {
            let length = entry["prefixLength"].as_u64().map(|length| format!("/{length}"));
            let delivery = entry["delivery"].as_str().unwrap_or("Translated");
            let primary = if entry["egress"] == true { " primary" } else { "" };
            format!(
                "{}{} {delivery}{primary}",
                entry["address"].as_str().unwrap(),
                length.unwrap_or_default()
            )
        };
        self.map()["addresses"].as_array().into_iter().flatten().map(describe).collect()
    }

    fn routed_ranges(&self) -> &Value {
        &self.get(NatConfig, "cluster")["spec"]["routedRanges"]
    }

    /// Makes a new claim of IPv6, and gives what it gets.
    fn next_prefix(&mut self) -> String {
        let id = format!("b/claim-{}", self.store.made);
        self.add(Claim, &id, routed_claim("IPv6"));
        self.addresses(Claim, &id).into()
    }

    /// Puts the pod `a/vm` under a new VMI with this interface on the pod network.
    fn boot_with(&mut self, interface: Value) {
        let interfaces =
            [json!({ "name": "other", "bridge": {} }), merged(interface, json!({ "name": "default" }))];
        let networks = json!([{ "name": "other", "multus": {} }, { "name": "default", "pod": {} }]);
        let spec = json!({ "domain": { "devices": { "interfaces": interfaces } }, "networks": networks });
        let name = format!("guest-{}", self.store.made);
        let id = format!("a/{name}");
        self.add(Vmi, &id, json!({ "spec": spec, "status": { "nodeName": "node-1" } }));
        let owner = json!({
            "apiVersion": "kubevirt.io/v1", "kind": "VirtualMachineInstance",
            "name": name, "uid": self.get(Vmi, &id)["metadata"]["uid"], "controller": true,
        });
        self.delete(Pod, "a/vm");
        let owned = json!({ "metadata": { "ownerReferences": [owner] } });
        self.add(Pod, "a/vm", merged(pod("vm", "node-1", &["10.244.1.2"]), owned));
    }
}

/// The decisions, the requests and the stored objects that six claims cost, of which two are deleted on the way.
fn cost_of_claims(class: Value, family: &str) -> (usize, usize, usize) {
    let mut s = Scene::bare("--provisioner=built-in");
    s.add(Class, "routed", merged(class, json!({ "spec": { "reclaimPolicy": "Delete" } })));
    for n in 0..6 {
        let id = format!("a/x{n}");
        s.add(Claim, &id, routed_claim(family));
        assert_eq!(s.phase(Claim, &id), "Bound");
        if n % 3 == 1 {
            s.delete(Claim, &id);
        }
    }
    (s.controller.decisions, s.controller.requests, s.store.objects.len())
}

scenarios!(
    fn a_routed_class_gives_out_addresses_and_whole_prefixes() {
        let mut s = Scene::routed_attached();
        assert_eq!(s.addresses(Attachment, "a/x"), format!("192.0.2.1,{PREFIX}"));
        assert_eq!(s.get(Attachment, "a/x")["status"]["delivery"], "Routed");
        assert_eq!(s.get(Allowance, "a/routed")["spec"]["delivery"], "Routed");
        assert_eq!(s.ingress(&s.rendered("a/x").unwrap()), ["192.0.2.1", "2001:db8:7::"]);
        assert_eq!(s.deliveries(), ["192.0.2.1 Routed", "2001:db8:7::/64 Routed"]);
        assert_eq!(s.next_prefix(), "2001:db8:7:1::/64");

        s.add(Class, "single", routed_class(&["2001:db8:8::5-2001:db8:8::9"], None));
        s.add(Attachment, "a/y", merged(routed("IPv6"), wish(json!({ "className": "single" }))));
        assert_eq!(s.deliveries()[2], "2001:db8:8::5 Routed");
    }

    fn a_vm_holds_both_kinds_and_only_a_translated_one_is_its_primary() {
        let mut s = Scene::routed();
        s.add(Attachment, "a/x", merged(routed("IPv4"), wish(json!({ "egress": "Primary" }))));
        s.add(Attachment, "a/y", whole_ip());
        assert_eq!(s.deliveries(), ["192.0.2.1 Routed", "203.0.113.1 Translated primary"]);
        s.says(Attachment, "a/x", "EgressPrimary", Routed, "the guest holds the address");
        assert_eq!([s.phase(Attachment, "a/x"), s.phase(Attachment, "a/y")], ["Attached"; 2]);
    }

    fn routed_ipv6_needs_none_in_the_cluster() {
        let mut s = Scene::routed();
        s.patch(ServiceCidr, "kubernetes", json!({ "spec": { "cidrs": ["10.96.0.0/16"] } }));
        s.delete(Pod, "a/vm");
        s.add(Pod, "a/vm", pod("vm", "node-1", &["10.244.1.2"]));
        s.add(Attachment, "a/x", routed("IPv6"));
        assert_eq!(s.phase(Attachment, "a/x"), "Attached");
        assert_eq!(s.service_of("a/x")["spec"]["ipFamilies"], json!(["IPv4"]));
        assert_eq!(s.deliveries(), ["2001:db8:7::/64 Routed"]);
        s.add(Attachment, "a/y", merged(whole_ip(), wish(json!({ "family": "IPv6" }))));
        s.says(Attachment, "a/y", "Provisioned", FamilyUnavailable, "or a routed class");
    }

    fn a_binding_that_hides_the_guest_is_refused() {
        for (interface, binding) in [
            (json!({ "masquerade": {} }), "masquerade"),
            (json!({ "binding": { "name": "passt" } }), "passt"),
        ] {
            let mut s = Scene::routed();
            s.boot_with(interface);
            s.add(Attachment, "a/x", routed("IPv4"));
            s.add(Attachment, "a/y", whole_ip());
            s.says(
                Attachment,
                "a/x",
                "Programmed",
                UnsupportedBinding,
                &format!("has the {binding} binding"),
            );
            s.says(Attachment, "a/x", "Ready", UnsupportedBinding, "give its interface the bridge binding");
            assert_eq!(s.deliveries(), ["203.0.113.1 Translated primary"]);
            s.boot_with(json!({ "bridge": {} }));
            assert_eq!(s.phase(Attachment, "a/x"), "Attached");
        }
    }

    fn nothing_is_routed_to_a_pod_of_an_unknown_range() {
        let mut s = Scene::routed();
        s.delete(Pod, "a/vm");
        s.add(Pod, "a/vm", pod("vm", "node-1", &["172.20.3.7"]));
        s.add(Attachment, "a/x", routed("IPv6"));
        s.says(Attachment, "a/x", "Programmed", RangeUnknown, "172.20.3.7");
        assert!(s.all(NatMap).is_empty());
    }

    fn a_class_that_cannot_give_its_prefixes_is_refused() {
        for (change, words) in [
            (parameters(json!({ "announce": null })), "set announce to Route or None"),
            (parameters(json!({ "ipv6PrefixLength": 65 })), "no length from 48 to 64"),
            (parameters(json!({ "addresses": ["2001:db8:7::/80"] })), "not made of whole /64 prefixes"),
            (parameters(json!({ "addresses": ["2001:db8::/48"] })), "which class public uses"),
            (json!({ "spec": { "delivery": null } }), "delivery: Routed"),
        ] {
            let mut s = Scene::new();
            s.add(Class, "routed", merged(routed_class(&[V6_RANGE], Some(64)), change));
            s.says(Class, "routed", "Accepted", PoolRefused, words);
            assert!(s.routed_ranges().is_null());
        }
    }

    fn an_imported_prefix_needs_a_routed_class_that_does_not_announce_by_l2() {
        let mut s = Scene::new();
        s.add(Address, "translated", address("2001:db8:9::/64"));
        s.told(Address, "translated", InvalidAddress, "name a class with delivery: Routed");

        s.add(
            Class,
            "routed",
            merged(routed_class(&[V6_RANGE], None), parameters(json!({ "announce": "L2" }))),
        );
        s.add(Address, "imported", of_routed_class(pre_bound(PREFIX, "a/ip")));
        s.add(Claim, "a/ip", routed_claim("IPv6"));
        s.add(Attachment, "a/x", merged(whole_ip(), wish(json!({ "claimName": "ip" }))));
        s.says(Attachment, "a/x", "Programmed", UnsupportedNetwork, "announce to Route or None");
        s.patch(Class, "routed", parameters(json!({ "announce": "None" })));
        assert_eq!(s.deliveries(), ["2001:db8:7::/64 Routed"]);
    }

    fn what_needs_translation_is_refused_and_the_last_filter_stays() {
        for (change, words) in [
            (json!({ "extraPorts": [{ "port": 2222, "targetPort": 22 }] }), "listen on the public port"),
            (json!({ "egressFor": [{ "protocol": "TCP", "port": 25 }] }), "bind the address"),
        ] {
            let mut s = Scene::routed_attached();
            let served =
                |s: &Scene| ["filter", "egressFor"].map(|field| s.map()["addresses"][0][field].clone());
            let before = served(&s);
            s.patch(Attachment, "a/x", wish(change));
            s.says(Attachment, "a/x", "Programmed", InvalidFilter, words);
            assert_eq!(served(&s), before);
        }
    }

    fn a_routed_address_is_not_load_balanced() {
        let mut s = Scene::routed();
        s.add(Attachment, "a/x", attachment(json!({ "className": "routed", "ports": [80] })));
        s.says(Attachment, "a/x", "Provisioned", AssociationRejected, "set method");
        s.add(Claim, "a/ip", routed_claim("IPv4"));
        s.add(Service, "a/web", user_of("ip"));
        s.told(Service, "a/web", AssociationRejected, "cannot be load-balanced");
        assert!(s.ingress("a/web").is_empty() && s.all(NatMap).is_empty());
    }

    fn what_overlaps_an_older_address_is_set_aside_until_that_goes() {
        for (older, newer) in [
            ("2001:db8:7:100::/56", "2001:db8:7:1ff::/64"),
            ("2001:db8:7:1ff::/64", "2001:db8:7:100::/56"),
            ("2001:db8:7:1::/64", "2001:db8:7:1::9"),
            ("2001:db8:7:1::9", "2001:db8:7:1::/64"),
        ] {
            let mut s = Scene::routed();
            s.add(Address, "older", of_routed_class(pre_bound(older, "b/absent")));
            s.add(Address, "newer", of_routed_class(pre_bound(newer, "a/ip")));
            s.told(Address, "newer", DuplicateAddress, "it overlaps IPAddress older");
            s.add(Claim, "a/ip", routed_claim("IPv6"));
            assert_eq!(s.addresses(Claim, "a/ip"), PREFIX, "the claim does not wait for {newer}");

            s.delete(Claim, "a/ip");
            s.delete(Address, "older");
            assert_eq!(s.phase(Address, "newer"), "Released");
        }
    }

    fn a_new_prefix_length_passes_over_all_that_is_held() {
        let mut s = Scene::routed();
        let set_length = |s: &mut Scene, length: Option<u8>| {
            s.patch(Class, "routed", parameters(json!({ "ipv6PrefixLength": length })));
            s.patch(Class, "routed", json!({ "status": { "lastAddresses": null } }));
        };
        s.add(Address, "inner", of_routed_class(pre_bound("2001:db8:7:42::9", "b/absent")));
        set_length(&mut s, Some(56));
        assert_eq!(s.next_prefix(), "2001:db8:7:100::/56");
        set_length(&mut s, Some(57));
        assert_eq!([s.next_prefix(), s.next_prefix()], ["2001:db8:7:80::/57", "2001:db8:7:200::/57"]);

        // One at a time, this would never end.
        s.patch(Class, "routed", parameters(json!({ "addresses": ["2001:db8:7:100::-2001:db8:7:300::"] })));
        set_length(&mut s, None);
        assert_eq!(s.next_prefix(), "2001:db8:7:280::");
    }

    fn a_free_prefix_of_another_length_is_withheld() {
        let mut s = Scene::routed();
        s.add(Address, "wide", of_routed_class(address("2001:db8:7::/56")));
        s.told(Address, "wide", AddressWithheld, "class routed gives out 2001:db8:7::/64 there");
        assert_eq!(s.next_prefix(), "2001:db8:7:100::/64");
    }

    fn a_prefix_with_anothers_address_in_it_is_passed_over() {
        let mut s = Scene::routed();
        s.patch(Class, "routed", parameters(json!({ "loadBalancerClass": "ours" })));
        s.add(Service, "b/foreign", merged(load_balancer(), showing("2001:db8:7::5")));
        let pool = json!({ "spec": { "addresses": ["2001:db8:7:1::100/120"], "autoAssign": false } });
        s.add(MetalLbPool, "metallb-system/theirs", pool);
        assert_eq!(s.next_prefix(), "2001:db8:7:2::/64");
    }

    fn a_held_prefix_stays_fenced_whole_when_its_class_breaks() {
        let ranges = "mooring-system/ranges";
        let mut s = Scene::routed_attached();
        assert_eq!(*s.routed_ranges(), json!([V4_RANGE, V6_RANGE]));
        s.add(Service, ranges, json!({ "spec": {} }));
        s.restart(&format!("--provisioner=built-in --ranges-service={ranges}"));
        s.patch(Class, "routed", parameters(json!({ "addresses": [V4_RANGE] })));
        assert_eq!(*s.routed_ranges(), json!([V4_RANGE, PREFIX]));
        let reserved = &s.get(Service, ranges)["metadata"]["annotations"][annotation::RESERVED_RANGES];
        assert!(reserved.as_str().unwrap().split(',').contains(&PREFIX), "{reserved}");

        s.patch(Class, "routed", parameters(json!({ "announce": "Smoke" })));
        assert_eq!(*s.routed_ranges(), json!(["192.0.2.1/32", PREFIX]));
        s.add(Service, "b/inside", merged(delegated(load_balancer()), showing("2001:db8:7::5")));
        s.says(Service, "b/inside", "Programmed", AddressConflict, "lies in a routed prefix");
        assert_eq!(s.deliveries(), ["192.0.2.1 Routed", "2001:db8:7::/64 Routed"]);
    }

    fn an_address_stays_routed_when_its_class_is_torn_away() {
        let mut s = Scene::routed_attached();
        s.force_delete(Class, "routed");
        assert_eq!(s.deliveries(), ["192.0.2.1 Routed", "2001:db8:7::/64 Routed"]);
    }

    fn a_tenant_is_told_until_its_guest_has_configured_the_address() {
        let mut s = Scene::routed_attached();
        let report = |s: &mut Scene, unconfigured: bool| {
            let mut map = s.all(NatMap)[0].clone();
            map["status"]["addresses"][0]["unconfigured"] = json!(unconfigured);
            s.patch(NatMap, map["metadata"]["name"].as_str().unwrap(), json!({ "status": map["status"] }));
        };
        report(&mut s, true);
        let words = "for 192.0.2.1; configure it as `kubectl mooring guest-config 192.0.2.1` shows";
        s.says(Attachment, "a/x", "GuestConfigured", GuestNotConfigured, words);
        assert_eq!(s.phase(Attachment, "a/x"), "Attached");
        report(&mut s, false);
        s.says(Attachment, "a/x", "GuestConfigured", GuestConfigured, &format!("192.0.2.1 and {PREFIX}"));
        s.delete(Pod, "a/vm");
        assert!(!s.get(Attachment, "a/x")["status"].to_string().contains("GuestConfigured"));
    }

    fn a_prefix_is_recorded_and_restored_in_any_order() {
        let mut before = Scene::routed();
        before.next_prefix();
        before.add(Attachment, "a/x", routed("IPv6"));
        let record = &before.get(Attachment, "a/x")["metadata"]["annotations"][annotation::ADDRESSES];
        assert_eq!(record, "a/x=2001:db8:7:1::");
        let backup = before.store.back_up();
        for order in [Attachment, Claim, Address].into_iter().permutations(3) {
            let mut s = Scene::routed();
            s.store.made += 1000;
            for &kind in &order {
                backup
                    .iter()
                    .filter(|it| it.kind == kind)
                    .for_each(|it| s.store.restore(it, Keeps::default()));
                s.pass(0);
                s.pass(600);
            }
            assert_eq!(s.deliveries(), ["2001:db8:7:1::/64 Routed"], "{order:?}");
            assert_eq!((s.phase(Attachment, "a/x"), s.all(Address).len()), ("Attached", 2), "{order:?}");
        }
    }

    fn a_48_costs_no_more_than_a_29() {
        // Like the /48, it keeps back no first address.
        let small = cost_of_claims(routed_class(&["192.0.2.0-192.0.2.7"], None), "IPv4");
        for length in [Some(64), None] {
            assert_eq!(cost_of_claims(routed_class(&[V6_RANGE], length), "IPv6"), small, "{length:?}");
        }
    }
);
