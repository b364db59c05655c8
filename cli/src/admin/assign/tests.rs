use std::collections::HashMap;

use itertools::Itertools;
use kube::ResourceExt;
use mooring_api::keys::{BUILT_IN_PROVISIONER, annotation};
use serde_json::{Value, from_value, json};

use super::plan::{Ledger, Origin, Request};
use crate::{
    admin::{classes::Class, fixtures, path},
    change::Step,
};

/// `a/web` holds 203.0.113.7 and 2001:db8::/64, and a Service shows 203.0.113.1.
fn ledger() -> Ledger {
    let accepted = json!({
        "type": "Accepted", "status": "True", "reason": "Accepted", "message": "",
        "lastTransitionTime": "2026-01-01T00:00:00Z",
    });
    let parameters = json!({
        "addresses": ["203.0.113.0/24", "2001:db8::/56"], "exclude": ["203.0.113.200"],
        "announce": "None", "ipv6PrefixLength": 64,
    });
    let class = json!({
        "metadata": { "name": "public" },
        "spec": { "provisioner": BUILT_IN_PROVISIONER, "delivery": "Routed", "parameters": parameters },
        "status": { "conditions": [accepted] },
    });
    let address = |(name, address)| {
        let claim = json!({ "namespace": "a", "name": "web", "uid": "old" });
        let spec = json!({
            "className": "public", "address": address, "reclaimPolicy": "Delete",
            "claimRef": claim, "source": { "fromClass": {} },
        });
        let annotations =
            json!({ annotation::MINTED: "true", annotation::UID: "old", "example.com/rack": "4" });
        from_value(json!({ "metadata": { "name": name, "annotations": annotations }, "spec": spec })).unwrap()
    };
    let claim = json!({ "metadata": { "namespace": "a", "name": "web", "uid": "old" }, "spec": { "family": "Dual" } });
    let mut status = fixtures::report();
    status.reserved = from_value(json!([{ "address": "203.0.113.254", "reason": "the gateway" }])).unwrap();
    status.stranded = from_value(json!([{ "address": "203.0.113.9", "namespace": "c" }])).unwrap();
    Ledger {
        classes: vec![Class::new(from_value(class).unwrap(), &HashMap::new())],
        addresses: [("ip-203-0-113-7", "203.0.113.7"), ("ip-2001-db8--0", "2001:db8::/64")]
            .map(address)
            .into(),
        claims: vec![from_value(claim).unwrap()],
        services: vec![fixtures::service()],
        nodes: vec![
            from_value(json!({ "metadata": { "name": "node-1" }, "spec": {}, "status": status })).unwrap(),
        ],
    }
}

fn request(address: &str, origin: Origin) -> Request {
    Request { address: address.parse().unwrap(), origin, namespace: "b".into(), name: None }
}

fn assign(address: &str, may_be_excluded: bool) -> Request {
    request(address, Origin::Free { may_be_excluded })
}

fn transfer(address: &str, from: &str, whole_claim: bool, force: bool) -> Request {
    request(address, Origin::Tenant { namespace: from.into(), whole_claim, force })
}

fn apply(ledger: &mut Ledger, step: &Step) {
    match step.outcome() {
        None => ledger.claims.retain(|it| {
            step.full_title() != format!("ipaddressclaim/{}", path(it).split('/').rev().join(" in "))
        }),
        Some(object) if object["kind"] == "IPAddressClaim" => ledger.claims.push(from_value(object).unwrap()),
        Some(object) => {
            ledger.addresses.retain(|it| object["metadata"]["name"] != it.name_any());
            ledger.addresses.push(from_value(object).unwrap());
        }
    }
}

/// Runs a command again and again, each time stopping after so many writes. Gives the addresses and claims.
fn run(request: &Request, writes: usize) -> (Value, Value) {
    let mut ledger = ledger();
    for _ in 0..10 {
        let steps = ledger.plan(request).unwrap().steps;
        if steps.is_empty() {
            ledger.addresses.sort_by_key(ResourceExt::name_any);
            return (json!(ledger.addresses), json!(ledger.claims));
        }
        for step in steps.iter().take(writes) {
            apply(&mut ledger, step);
            assert!(
                ledger.addresses.iter().all(|it| it.spec.claim_ref.is_some()),
                "{step:?} frees an address"
            );
        }
    }
    panic!("the command never ends");
}

#[test]
fn a_transfer_that_is_stopped_anywhere_ends_the_same_and_passes_nothing_on() {
    let request = transfer("203.0.113.7", "a", true, false);
    let (addresses, claims) = run(&request, usize::MAX);
    for address in addresses.as_array().unwrap() {
        assert_eq!(address["spec"]["claimRef"], json!({ "namespace": "b", "name": "ip-203-0-113-7" }));
        assert_eq!(address["spec"]["reclaimPolicy"], "Retain");
        assert_eq!(address["metadata"]["annotations"], json!({ "example.com/rack": "4" }));
    }
    let only = claims.as_array().unwrap().iter().exactly_one().unwrap();
    assert_eq!([&only["metadata"]["namespace"], &only["spec"]["family"]], ["b", "Dual"]);
    for writes in 1..4 {
        assert_eq!(run(&request, writes), (addresses.clone(), claims.clone()), "after {writes}");
    }
}

#[test]
fn an_assignment_that_is_stopped_ends_the_same() {
    for request in [assign("203.0.113.200", true), assign("2001:db8:0:7::/64", false)] {
        let (addresses, claims) = run(&request, 1);
        let made = addresses
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["spec"]["claimRef"]["namespace"] == "b")
            .unwrap();
        assert_eq!(made["spec"]["address"], request.address.to_string());
        assert_eq!(claims[1]["spec"]["addressName"], made["metadata"]["name"]);
        assert_eq!(run(&request, usize::MAX), (addresses, claims));
    }
}

#[test]
fn what_is_anothers_or_nobodys_to_give_is_refused_with_the_fix() {
    let mut ledger = ledger();
    ledger.addresses[1].annotations_mut().insert(annotation::SUSPENDED.into(), "spam".into());
    let named = Request { namespace: "a".into(), name: Some("web".into()), ..assign("203.0.113.8", false) };
    for (request, words) in [
        (assign("203.0.113.7", false), "transfer --from a"),
        (assign("203.0.113.200", false), "add --excluded"),
        (assign("192.0.2.1", true), "no class's ranges"),
        (assign("203.0.113.255", true), "broadcast"),
        (assign("203.0.113.254", false), "reserved on node-1: the gateway"),
        (assign("203.0.113.9", false), "still serves"),
        (assign("203.0.113.1", false), "Service t/web has"),
        (assign("2001:db8::7", false), "overlaps 2001:db8::/64"),
        (assign("2001:db8:0:7::1", false), "gives out 2001:db8:0:7::/64"),
        (named, "another claim web"),
        (transfer("203.0.113.8", "a", true, true), "use assign"),
        (transfer("203.0.113.7", "c", true, true), "comes from claim a/web"),
        (transfer("203.0.113.7", "a", false, true), "add --whole-claim"),
        (transfer("203.0.113.7", "a", true, false), "2001:db8::/64 is suspended (spam)"),
    ] {
        let error = ledger.plan(&request).unwrap_err().to_string();
        assert!(error.contains(words), "{words}: {error}");
    }
    let forced = ledger.plan(&transfer("203.0.113.7", "a", true, true)).unwrap();
    assert!(!json!(forced.steps.iter().map(Step::outcome).collect_vec()).to_string().contains("spam"));
}
