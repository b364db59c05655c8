//! Addresses that the guest holds itself. Their programs are the same beside either datapath.

mod isolation;
mod mixed;
mod prefixes;
mod tenants;

use lab::{
    Cni,
    network::addresses::Families::{Both, Ipv4Only},
    shared::wants_all_of_ovn,
};
use libtest_mimic::Trial;
use mooring_api::nat::Datapath;

use crate::{
    harness::{Seating, Venue, pick},
    node::restarts,
    rules,
};

/// One case for each way in which a routed packet meets the node's other work.
const CORE: &[&str] = &[
    "inbound::a_port_list_allows_only_its_ports",
    "clients::a_pod_on_the_same_node",
    "clients::a_process_on_the_same_node",
    "counters::a_dropped_burst_counts_as_its_segments",
    "mixed::one_vm_holds_both_kinds",
    "mixed::both_kinds_call_each_other_on_one_node",
    "isolation::a_pod_sends_from_no_routed_address",
];

pub(crate) fn trials(datapath: Datapath) -> Vec<Trial> {
    let cni = if wants_all_of_ovn() { Cni::Ovn } else { Cni::Gateway };
    let venue = |seating, families, nodes: usize| {
        Venue::routed(seating, datapath, cni, families, |lab| {
            let lab = lab.nodes(nodes as u8);
            if seating == Seating::SharedNodes { lab.with_kube_proxy() } else { lab }
        })
    };
    let shared = venue(Seating::SharedNodes, Both, 3);
    let mut cases = [rules::routed_cases(), isolation::cases(), mixed::cases()].concat();
    if cni == Cni::Gateway {
        cases.extend(rules::routed_cases_with_offloads());
    }
    if datapath == Datapath::Nftables && !wants_all_of_ovn() {
        return shared.for_each_family(&pick(&cases, CORE));
    }
    let product = venue(Seating::Product, Ipv4Only, 2);
    let (each_family, in_ipv6) = (isolation::cases_on_own_node(), prefixes::cases_on_own_node());
    let own_nodes = venue(Seating::OwnNode, Ipv4Only, 2 * each_family.len() + in_ipv6.len());
    [
        // It stops the API server, so it needs a lab of its own.
        venue(Seating::OwnNode, Ipv4Only, 1).once(&restarts::cases()),
        own_nodes.for_each_family(&each_family),
        own_nodes.in_ipv6(&in_ipv6),
        product.for_each_family(&tenants::cases()),
        product.in_ipv6(&tenants::cases_with_prefixes()),
        shared.for_each_family(&cases),
        shared.in_ipv6(&prefixes::cases()),
    ]
    .into_iter()
    .flatten()
    .collect()
}
