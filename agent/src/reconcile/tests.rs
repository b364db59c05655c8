use futures::FutureExt;
use mooring_api::{
    filter::Filter,
    nat::{Entry, NATMap},
};
use proptest::{collection::vec, option, prelude::*};

use super::*;
use crate::{
    datapath::fake::Fake,
    plan::fixtures::{self, Node, OVN0, ip, map},
};

const PUBLIC: &str = "203.0.113.1";

/// A contested address is served without duplicate address detection.
fn entry(address: &str) -> Entry {
    Entry { contested: true, ..fixtures::entry(address) }
}

fn vm(number: u8) -> NATMap {
    map(&format!("vm-{number}"), &format!("10.244.0.{number}"), [entry(&format!("203.0.113.{number}"))])
}

fn agent_on(kernel: Fake, datapath: Datapath) -> Reconciler<Fake> {
    let options = Options { preference: Preference::Auto, uplinks: Vec::new(), max_addresses: 100 };
    Reconciler::new(kernel, Choice { datapath, reason: String::new() }, options, VethBindings::default())
}

fn agent(datapath: Datapath) -> Reconciler<Fake> {
    let has_fast_path = datapath == Datapath::Ebpf;
    agent_on(Fake { host: Node::new().host, has_fast_path, ..Fake::default() }, datapath)
}

fn desired(maps: &[NATMap]) -> Desired {
    let node = Node { served_ranges: vec!["203.0.113.0/24".parse().unwrap()], ..Node::new() };
    node.desired(&maps.iter().collect_vec())
}

impl Reconciler<Fake> {
    async fn writes(&mut self, maps: &[NATMap]) -> Vec<(&'static str, usize)> {
        self.reconcile(&desired(maps), |_, _| ()).await.unwrap();
        std::mem::take(&mut self.dataplane.kernel.log)
    }

    async fn steps(&mut self, maps: &[NATMap]) -> String {
        self.writes(maps).await.iter().map(|(name, _)| name).dedup().join(" ")
    }

    async fn audit(&mut self) {
        self.dataplane.audit.start_within(Duration::ZERO);
        self.next_audit().await;
    }
}

#[tokio::test]
async fn the_burst_counter_takes_a_new_holder_only_once_the_last_ones_flows_have_ended() {
    for datapath in [Datapath::Ebpf, Datapath::Nftables] {
        let (mut agent, mut balanced) = (agent(datapath), [vm(1)]);
        agent.dataplane.kernel.has_burst_counter = true;
        balanced[0].spec.backends.clear();
        agent.steps(&balanced).await;
        balanced[0].spec.workload.uid = "next".into();
        assert_eq!(agent.steps(&balanced).await, "EndBalancedFlows Entries Elements");
        assert!(agent.steps(&[]).await.contains("Detach"));
    }
}

#[tokio::test]
async fn a_routed_address_brings_the_router_link_and_takes_it_away() {
    const VETH: Index = 7;
    let mut guest = vm(1);
    guest.spec.addresses[0].delivery = mooring_api::class::Delivery::Routed;
    let maps = [guest];
    for datapath in [Datapath::Ebpf, Datapath::Nftables] {
        let mut agent = agent(datapath);
        let mut node = Node::new();
        node.link(VETH, "pod", "fe80::7/64");
        agent.dataplane.kernel.host = node.host;
        agent.veths.insert(&maps[0].spec, VETH);
        assert!(agent.steps(&maps).await.ends_with("Attach Entries Elements Install"));
        assert!(agent.plan.failures.is_empty() && agent.host.router_link().is_some());

        let mut next = agent_on(agent.dataplane.kernel.clone(), datapath);
        next.veths.insert(&maps[0].spec, VETH);
        assert_eq!(next.steps(&maps).await, "Rules");
        assert!(next.steps(&[]).await.contains("EndFlows"));
        assert_eq!((next.errors.len(), next.dataplane.kernel.host.router_link()), (0, None));
    }
}

#[tokio::test]
async fn an_address_is_announced_last_and_withdrawn_first() {
    let mut agent = agent(Datapath::Ebpf);
    assert_eq!(agent.steps(&[vm(1)]).await, "Rules Attach SpareFlows Entries Elements AdoptFlows Install");
    assert!(!agent.reconcile(&desired(&[vm(1)]), |_, _| ()).await.unwrap());
    assert_eq!(agent.steps(&[]).await, "Withdraw Entries Elements EndFlows Entries Detach Elements Prune");
}

#[tokio::test]
async fn one_more_address_takes_the_same_writes_on_a_full_node() {
    let mut writes = Vec::new();
    for present in [1, 50] {
        let (mut agent, maps) = (agent(Datapath::Ebpf), (1..=present + 1).map(vm).collect_vec());
        agent.writes(&maps[1..]).await;
        writes.push(agent.writes(&maps).await);
    }
    assert_eq!(writes[0], writes[1]);
    assert!(writes[0].contains(&("Entries", 6)), "{writes:?}");
}

#[tokio::test]
async fn an_audit_finds_a_flushed_ruleset_and_a_write_does_not_wait_for_one() {
    let mut agent = agent(Datapath::Nftables);
    agent.writes(&[vm(1)]).await;
    agent.dataplane.kernel.flush_ruleset();
    assert_eq!(agent.steps(&[vm(1)]).await, "");
    agent.audit().await;
    assert_eq!(agent.steps(&[vm(1)]).await, "Rules Elements AdoptFlows");

    agent.dataplane.kernel.flush_ruleset();
    assert_eq!(agent.steps(&[vm(1), vm(2)]).await, "Rules Elements AdoptFlows Install");
    assert_eq!(agent.confirm().await.1, []);
}

#[tokio::test]
async fn a_reading_that_a_write_overtook_is_not_believed() {
    let mut agent = agent(Datapath::Nftables);
    agent.writes(&[vm(1)]).await;
    agent.dataplane.audit.start_within(Duration::ZERO);
    tokio::time::sleep(Duration::from_millis(2)).await;
    assert_eq!(agent.next_audit().now_or_never(), None);
    agent.writes(&[]).await;
    agent.next_audit().await;
    assert_eq!(agent.writes(&[]).await, []);
    assert!(agent.dataplane.held.is_empty());
}

#[tokio::test]
async fn what_the_kernel_refuses_is_neither_announced_nor_confirmed_and_harms_no_other_address() {
    let mut agent = agent(Datapath::Ebpf);
    agent.writes(&[vm(2), vm(3)]).await;
    agent.dataplane.kernel.refuses = Some("Elements");
    agent.writes(&[vm(1), vm(2)]).await;
    let (confirmation, problems) = agent.confirm().await;
    assert_eq!(confirmation.unconfirmed, [ip(PUBLIC)].into());
    assert_eq!(confirmation.remnants, [ip("203.0.113.3")].into());
    assert_eq!(problems, [Problem::new("KernelError", "refused Elements")]);
    assert_eq!(agent.host.ours.proxies.iter().map(|it| it.address).collect_vec(), [ip("203.0.113.2")]);

    agent.dataplane.kernel.refuses = None;
    agent.writes(&[vm(1), vm(2)]).await;
    assert_eq!((agent.confirm().await.1, agent.host.ours.proxies.len()), (vec![], 2));
}

#[tokio::test]
async fn a_refusal_after_duplicate_address_detection_stays_reported() {
    let (mut agent, maps) = (agent(Datapath::Ebpf), [map("vm", "10.244.0.1", [fixtures::entry(PUBLIC)])]);
    agent.writes(&maps).await;
    while let Some(now) = agent.dad.next_due().filter(|&now| !agent.dad.conclude(now)) {
        agent.dad.take_probes(now).for_each(drop);
    }
    agent.dataplane.kernel.refuses = Some("Elements");
    for _ in 0..2 {
        agent.writes(&maps).await;
        assert_eq!(agent.errors, ["refused Elements"]);
    }
}

#[tokio::test]
async fn other_pods_events_wait_and_our_own_echo_is_ignored() {
    let mut agent = agent(Datapath::Ebpf);
    agent.writes(&[vm(1)]).await;
    let later = Instant::now() + Duration::from_secs(3600);
    let ours = *agent.host.ours.routes.first().unwrap();
    for (change, is_urgent) in [
        (Change::Added(ours), None),
        (Change::Removed(ours), Some(true)),
        (Change::Interface(OVN0), Some(true)),
        (Change::Interface(99), Some(false)),
        (Change::RouteTo(ip("10.244.0.1")), Some(true)),
        (Change::RouteTo(ip("10.244.0.99")), Some(false)),
    ] {
        agent.notice(&change, later);
        assert_eq!(agent.host_due.take().map(|due| due <= later), is_urgent);
    }
}

/// The last bytes of a backend and of its two addresses, whether the first is its primary, and its filter.
type Spec = (u8, u8, u8, bool, Filter);

/// Few addresses and backends, so that NATMaps often compete.
fn any_change() -> impl Strategy<Value = (usize, Option<Spec>)> {
    (0..4_usize, option::weighted(0.8, (1..5_u8, 1..7_u8, 1..7_u8, any::<bool>(), fixtures::any_filter())))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..fixtures::seeded() })]

    #[test]
    fn after_any_changes_a_new_agent_finds_nothing_to_write(changes in vec(any_change(), 1..8), uses_ebpf: bool) {
        let datapath = if uses_ebpf { Datapath::Ebpf } else { Datapath::Nftables };
        let (mut agent, mut maps) = (agent(datapath), [const { None }; 4]);
        agent.dataplane.kernel.has_burst_counter = true;
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        for (slot, change) in changes {
            maps[slot] = change.map(|(backend, first, second, egress, filter)| {
                let [first, second] = [first, second].map(|host| entry(&format!("203.0.113.{host}")));
                map(&format!("map-{slot}"), &format!("10.244.0.{backend}"), [Entry { egress, filter, ..first }, second])
            });
            let maps = maps.iter().flatten().cloned().collect_vec();
            runtime.block_on(agent.writes(&maps));
            prop_assert_eq!(&agent.errors, &[""; 0]);
            let mut next = agent_on(agent.dataplane.kernel.clone(), datapath);
            let writes = runtime.block_on(next.writes(&maps));
            prop_assert!(writes.iter().all(|it| ["Rules", "AdoptFlows"].contains(&it.0)), "{writes:?}");
        }
    }
}
