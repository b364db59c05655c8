use mooring_api::{
    filter::{Call, Filter, PortRule, Protocol},
    nat::{Announce, FailureReason::*, NATMap, Role},
};
use proptest::prelude::*;

use super::{fixtures::*, *};
use crate::host::{ForeignRoute, ForeignRule, HOST_TABLE, Hop, LOOPBACK, Proxy, Sandbox, Sandboxes};

const PUBLIC: &str = "203.0.113.1";

fn failures(plan: &Plan) -> Vec<(&str, FailureReason)> {
    plan.failures.iter().map(|((map, _), failure)| (map.as_str(), failure.reason)).collect()
}

fn hops(plan: &Plan, address: &str) -> Vec<(u32, Option<Hop>)> {
    plan.routing.routes_to(ip(address)).map(|route| (route.table, route.hop)).collect()
}

fn announced_on(plan: &Plan) -> Vec<Index> {
    plan.routing.proxies.iter().map(|proxy| proxy.interface).collect()
}

#[test]
fn an_address_is_routed_the_way_of_its_backend() {
    let mut node = Node::new();
    let vm = map("a", "10.244.0.5", [entry(PUBLIC)]);
    let by = |interface, gateway| [(HOST_TABLE, Some(Hop { interface, gateway: Some(ip(gateway)) }))];
    assert_eq!(hops(&node.plan(&[&vm]), PUBLIC), by(OVN0, "100.64.0.1"));

    node.link(9, "veth9", "169.254.1.1/32");
    node.route("10.244.0.5/32", 9, None);
    assert_eq!(hops(&node.plan(&[&vm]), PUBLIC), by(9, "10.244.0.5"));
}

#[test]
fn the_old_primary_stays_while_the_new_one_is_probed_for() {
    let mut node = Node::new();
    node.program(&[&map("a", "10.244.0.5", [Entry { egress: true, ..entry(PUBLIC) }])]);
    node.dad = Some(Dad::default());
    let plan = node.plan(&[&map(
        "a",
        "10.244.0.5",
        [entry(PUBLIC), Entry { egress: true, ..entry("203.0.113.2") }],
    )]);
    assert!(plan.is_tentative(ip("203.0.113.2")) && plan.failures.is_empty());
    assert_eq!(plan.bindings.values().map(|it| (it.address, it.egress)).collect_vec(), [(ip(PUBLIC), true)]);
}

#[test]
fn a_backend_that_only_an_uplink_leads_to_is_refused() {
    let mut node = Node::new();
    node.route("10.244.0.0/16", ETH0, Some("198.51.100.1"));
    let plan =
        node.plan(&[&map("a", "10.244.0.5", [entry(PUBLIC)]), &map("b", "10.9.0.5", [entry("203.0.113.2")])]);
    assert_eq!(failures(&plan), [("a", NodeError), ("b", NodeError)]);
    assert_eq!((plan.bindings.len(), plan.routing), (0, node.plan(&[]).routing));
}

/// Gives the node a default route in another table, which a rule of this priority selects for `source`.
fn add_table(node: &mut Node, interface: Index, rule: Option<(u32, &str)>) {
    let route = ForeignRoute { metric: 0, table: 80, hop: Hop { interface, gateway: None } };
    node.host.routes.entry("0.0.0.0/0".parse().unwrap()).or_default().push(route);
    node.host.rules.extend(rule.map(|(priority, source)| ForeignRule {
        priority,
        source: source.parse().unwrap(),
        table: 80,
        is_plain: true,
    }));
}

#[test]
fn ciliums_routes_lead_to_the_backend_and_make_no_uplink() {
    let mut node = Node::new();
    node.link(9, "cilium_host", "10.244.0.1/32");
    node.route("10.244.0.0/24", 9, Some("10.244.0.1"));
    add_table(&mut node, 9, None);
    let plan = node.plan(&[&map("a", "10.244.0.5", [entry(PUBLIC)])]);
    assert_eq!(
        hops(&plan, PUBLIC),
        [(HOST_TABLE, Some(Hop { interface: 9, gateway: Some(ip("10.244.0.5")) }))]
    );
    assert_eq!(plan.uplinks, [ETH0].into());
}

#[test]
fn an_admins_source_rule_names_the_uplink_and_comes_after_ours() {
    for (theirs, ours) in [(32_765, 1089), (1089, 1088), (100, 99), (0, 1)] {
        let mut node = Node::new();
        node.link(4, "eth1", "192.0.2.1/32");
        add_table(&mut node, 4, Some((theirs, "203.0.113.0/24")));
        let plan = node.plan(&[&map("a", "10.244.0.5", [entry(PUBLIC), entry("198.19.0.1")])]);
        assert_eq!(announced_on(&plan), [ETH0, 4]);
        assert_eq!(plan.routing.rules.iter().map(|rule| rule.priority).min(), Some(ours));
    }
}

#[test]
fn a_default_route_in_two_halves_is_one() {
    let mut node = Node::new();
    node.host.routes.remove(&"0.0.0.0/0".parse().unwrap());
    node.route("0.0.0.0/1", ETH0, Some("198.51.100.1"));
    node.route("128.0.0.0/1", ETH0, Some("198.51.100.1"));
    assert_eq!(announced_on(&node.plan(&[&map("a", "10.244.0.5", [entry(PUBLIC)])])), [ETH0]);
}

#[test]
fn l2_prefers_named_interfaces_then_the_uplink_then_the_subnet_then_the_default_route() {
    let mut node = Node::new();
    let mut vm = map("a", "10.244.0.5", [entry(PUBLIC)]);
    assert_eq!(announced_on(&node.plan(&[&vm])), [ETH0]);
    node.link(4, "subnet", "203.0.113.200/24");
    assert_eq!(announced_on(&node.plan(&[&vm])), [4]);
    node.link(5, "vlan", "192.0.2.1/32");
    node.uplinks.push("203.0.113.0/24,vlan,203.0.113.254".parse().unwrap());
    assert_eq!(announced_on(&node.plan(&[&vm])), [5]);
    vm.spec.addresses[0].interfaces = vec!["absent".into(), "eth0".into()];
    assert_eq!(announced_on(&node.plan(&[&vm])), [ETH0]);
}

#[test]
fn only_the_active_role_announces() {
    for (role, announce) in
        [(Role::Standby, Announce::L2), (Role::Draining, Announce::Route), (Role::Active, Announce::None)]
    {
        let mut vm = map("a", "10.244.0.5", [Entry { announce, ..entry(PUBLIC) }]);
        vm.spec.role = role;
        let plan = Node::new().plan(&[&vm]);
        assert_eq!((plan.bindings.len(), hops(&plan, PUBLIC).len(), announced_on(&plan)), (1, 1, vec![]));
    }
}

#[test]
fn a_map_without_backends_only_attracts() {
    let mut balanced = map("a", "10.244.0.5", [entry(PUBLIC)]);
    balanced.spec.backends.clear();
    let plan = Node::new().plan(&[&balanced]);
    assert!(plan.bindings.is_empty());
    assert_eq!(hops(&plan, PUBLIC), [(HOST_TABLE, Some(Hop { interface: LOOPBACK, gateway: None }))]);
    assert_eq!(plan.routing.proxies, [Proxy { address: ip(PUBLIC), interface: ETH0 }].into());
}

#[test]
fn endpoints_lie_behind_the_uplinks_and_the_routes_to_pod_ranges() {
    let mut node = Node::new();
    for (index, name, destination) in [(7, "pod", "10.244.0.9/32"), (8, "storage", "172.20.0.0/24")] {
        node.link(index, name, "fe80::1/64");
        node.route(destination, index, None);
    }
    let mut map = map("a", "10.244.0.5", [entry(PUBLIC)]);
    assert_eq!(node.plan(&[&map]).endpoint_interfaces, [].into());
    map.spec.backends.clear();
    assert_eq!(node.plan(&[&map]).endpoint_interfaces, [ETH0, OVN0].into());
}

#[test]
fn a_newcomer_never_displaces_what_the_node_serves() {
    let holder = map("z", "10.244.0.5", [entry(PUBLIC)]);
    let cases = [
        (map("a", "10.244.0.6", [entry(PUBLIC)]), 100, AddressConflict),
        (map("a", "10.244.0.5", [entry("203.0.113.2")]), 100, AddressConflict),
        (map("a", "10.244.0.6", [entry("203.0.113.2")]), 1, LimitExceeded),
    ];
    for (newcomer, max_addresses, reason) in cases {
        let mut node = Node { max_addresses, ..Node::new() };
        node.program(&[&holder]);
        let plan = node.plan(&[&newcomer, &holder]);
        assert_eq!(failures(&plan), [("a", reason)]);
        assert_eq!(plan.bindings, node.held);
    }
}

#[test]
fn a_bad_entry_is_refused_alone() {
    let cases = [
        ("10.244.0.9", AddressConflict),
        ("224.0.0.1", AddressConflict),
        ("::ffff:203.0.113.1", AddressConflict),
        ("2001:db8::1", BackendLacksFamily),
    ];
    for (address, reason) in cases {
        let plan = Node::new().plan(&[&map("a", "10.244.0.5", [entry(address), entry(PUBLIC)])]);
        assert_eq!(failures(&plan), [("a", reason)], "{address}");
        assert_eq!(plan.bindings.keys().collect_vec(), [&ip(PUBLIC)]);
    }
}

#[test]
fn a_passing_node_fault_is_reported_and_keeps_the_binding() {
    let faults: [fn(&mut Node); 3] = [
        |node| node.host.forwarding.clear(),
        |node| node.host.links.get_mut(&ETH0).unwrap().is_running = false,
        |node| node.uplinks.push("203.0.113.0/24,absent,203.0.113.254".parse().unwrap()),
    ];
    for fault in faults {
        let mut node = Node::new();
        fault(&mut node);
        let plan = node.plan(&[&map("a", "10.244.0.5", [entry(PUBLIC)])]);
        assert_eq!((failures(&plan), plan.bindings.len()), (vec![("a", NodeError)], 1));
    }
}

#[test]
fn an_unreadable_map_keeps_its_addresses_and_holds_up_no_withdrawal() {
    let (kept, mut other) =
        (map("a", "10.244.0.5", [entry(PUBLIC)]), map("b", "10.244.0.6", [entry("203.0.113.2")]));
    let mut node = Node::new();
    node.program(&[&kept, &other]);
    let address = other.spec.addresses.remove(0).address;
    let since = k8s_openapi::apimachinery::pkg::apis::meta::v1::Time(jiff::Timestamp::UNIX_EPOCH);
    other.spec.withdrawing.push(mooring_api::nat::Withdrawal { address, since });
    assert!(node.plan(&[&other]).bindings.is_empty());

    node.has_unreadable = true;
    let (plan, alone) = (node.plan(&[&other]), Node::new().plan(&[&kept]));
    assert_eq!((plan.bindings, plan.routing), (alone.bindings, alone.routing));
}

#[test]
fn a_mapping_dies_with_its_veth_until_placement_names_a_new_sandbox() {
    let mut node = Node::new();
    let mut vm = map("a", "10.244.0.5", [entry(PUBLIC)]);
    let run_pod = |node: &mut Node, vm: &NATMap, veth| {
        node.host.links.retain(|&index, _| index < 9);
        node.link(veth, "veth", "169.254.1.1/32");
        let by_address = [(ip("10.244.0.5"), vec![Sandbox { veth, made_at: Default::default() }])].into();
        let unbound = Vec::from_iter(node.veths.is_unbound(&vm.spec).then_some(&vm.spec));
        node.veths.bind(&unbound, &Sandboxes { by_address, ..Sandboxes::default() });
        node.plan(&[vm]).backends.values().map(|access| access.pod).collect_vec()
    };
    assert_eq!(run_pod(&mut node, &vm, 9), [Some(9)]);
    assert_eq!(run_pod(&mut node, &vm, 10), []);
    vm.spec.sandbox = "another".into();
    assert_eq!(run_pod(&mut node, &vm, 10), [Some(10)]);
}

#[test]
fn a_backend_has_one_primary_whatever_its_map_says() {
    let primaries = [PUBLIC, "203.0.113.2"].map(|address| Entry { egress: true, ..entry(address) });
    let plan = Node::new().plan(&[&map("a", "10.244.0.5", primaries)]);
    assert_eq!(plan.bindings.values().map(|binding| binding.egress).collect_vec(), [true, false]);
}

/// Pinned flows and counters are found by these, so an upgrade must not change them.
#[test]
fn tags_are_those_of_the_first_layout() {
    let plan = Node::new().plan(&[&map("a", "10.244.0.5", [entry(PUBLIC)])]);
    let binding = &plan.bindings[&ip(PUBLIC)];
    assert_eq!((binding.tag, binding.workload), (Tag(0xc3b5_334b_8b59_5764), Tag(0x5fd3_e68b_25b8_6401)));
}

/// The guest's port for a call, if it is admitted. Of rules that overlap, the first counts.
fn verdict(filter: &Filter, client: IpAddr, protocol: Protocol, port: u16) -> Option<Call> {
    let (plain, rules): (Vec<_>, Vec<_>) = filter.rules.iter().cloned().partition(PortRule::is_plain);
    let ports = filter.ports.iter().copied().chain(plain.iter().map(PortRule::range)).collect();
    let mut sound = Filter { ports, rules: Vec::new(), ..filter.clone() };
    for rule in rules {
        let entries = sound.rules.iter().chain([&rule]).cloned();
        let is_new = !sound.rules.contains(&rule);
        if is_new && Filter::default().with_entries(entries).is_ok() {
            sound.rules.push(rule);
        }
    }
    sound.judge(client, Call::Port(protocol, port)).ok()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn normalising_a_filter_changes_no_verdict(
        filter in any_filter(),
        calls in proptest::collection::vec((any_address(), any_protocol(), any_port()), 50),
    ) {
        for (client, protocol, port) in calls {
            let normal = filter.normalised(Family::of(client));
            prop_assert_eq!(verdict(&normal, client, protocol, port), verdict(&filter, client, protocol, port));
            prop_assert_eq!(&normal.normalised(Family::of(client)), &normal);
        }
    }
}
