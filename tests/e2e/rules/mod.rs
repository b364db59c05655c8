//! The behaviour suite: what a packet gets, written once for both datapaths and both families.

mod announcing;
mod balanced;
mod changes;
mod checksums;
mod clients;
mod counters;
mod egress_rules;
mod errors;
mod fragments;
mod inbound;
mod outbound;
mod pod_networks;
mod policy;
mod port_rules;
mod restrictions;
pub(crate) mod services;
mod two_addresses;

use lab::{
    Cni,
    shared::{wants_all_of_ovn, wants_all_variants},
};
use libtest_mimic::Trial;
use mooring_api::nat::Datapath;

use crate::harness::{Case, Seating, Venue, pick};

/// One case for each way that a packet can take through the pod network.
const REPRESENTATIVE: &[&str] = &[
    "inbound::whole_ip_shows_the_client",
    "inbound::replies_pass_any_filter",
    "outbound::without_a_primary_the_cni_decides",
    "outbound::inside_stays_inside",
    "clients::the_workload_itself",
    "clients::a_vm_on_another_node",
    "clients::a_pod_on_the_same_node",
    "clients::a_process_on_the_same_node",
    "policy::ingress_policy_sees_the_real_client",
    "policy::egress_policy_sees_the_backend",
    "services::a_cluster_ip_call_stays_inside",
    "fragments::the_workloads_own_leave_from_its_primary",
];

/// Those that hold for routed addresses as they are.
const ALSO_ROUTED: &[&str] = &[
    "inbound::whole_ip_shows_the_client",
    "inbound::whole_ip_passes_sctp_esp_and_gre",
    "inbound::a_port_list_allows_only_its_ports",
    "inbound::a_port_list_allows_only_its_protocols",
    "inbound::echo_needs_allow_icmp",
    "inbound::replies_pass_any_filter",
    "inbound::source_ranges_narrow_both_methods",
    "inbound::an_empty_list_allows_nothing",
    "inbound::options_and_extension_headers_hide_no_port",
    "errors::an_error_from_any_router_passes_any_filter",
    "errors::an_error_about_no_flow_is_dropped",
    "errors::the_workloads_error_quotes_the_public_address",
    "errors::an_error_finds_a_client_inside_the_cluster",
    "errors::the_node_is_a_hop",
    "errors::the_nodes_too_big_quotes_what_the_sender_knows",
    "errors::ten_megabytes_cross_a_narrow_hop_each_way",
    "errors::a_truncated_packet_is_dropped_and_counted",
    "fragments::any_order_reaches_an_open_port",
    "fragments::no_piece_reaches_a_closed_port",
    "fragments::the_workloads_own_leave_from_its_primary",
    "checksums::large_segments_arrive_intact",
    "clients::a_vm_on_the_same_node",
    "clients::a_vm_on_another_node",
    "clients::a_pod_on_the_same_node",
    "clients::a_pod_on_another_node",
    "clients::a_process_on_the_same_node",
    "clients::a_process_on_another_node",
    "clients::an_outsider_cannot_pose_as_a_public_address",
    "changes::another_address_comes_and_goes",
    "changes::closing_a_port_stops_new_flows",
    "changes::a_narrower_filter_ends_the_flows_that_it_refuses",
    "changes::the_next_holder_inherits_no_flow",
    "changes::suspension_stops_both_ways",
    "announcing::the_node_answers_without_owning_the_address",
    "announcing::a_move_updates_the_routers_cache",
    "announcing::an_address_that_others_announce_is_only_delivered",
    "counters::packets_and_bytes_are_exact",
    "restrictions::a_blocked_port_is_closed_only_outwards_and_only_while_it_is_listed",
    "restrictions::a_blocked_port_is_closed_to_every_source_of_the_workload",
    "restrictions::packets_past_the_limit_are_dropped_and_counted",
    "restrictions::flows_past_the_limit_are_refused_and_open_ones_go_on",
];

pub(crate) fn routed_cases() -> Vec<Case> {
    pick(&all(), ALSO_ROUTED)
}

/// Those for routed addresses that need offloads.
pub(crate) fn routed_cases_with_offloads() -> Vec<Case> {
    [counters::cases_for_programs(), counters::cases_between_nodes(), counters::cases_only_routed()].concat()
}

fn everywhere() -> Vec<Case> {
    [
        inbound::cases(),
        outbound::cases(),
        clients::cases(),
        policy::cases(),
        services::cases(),
        fragments::cases(),
    ]
    .concat()
}

fn all() -> Vec<Case> {
    let on_kube_ovn = [
        two_addresses::cases(),
        errors::cases(),
        checksums::cases(),
        changes::cases(),
        announcing::cases(),
        counters::cases(),
        port_rules::cases(),
        egress_rules::cases(),
        restrictions::cases(),
    ];
    [everywhere(), on_kube_ovn.concat()].concat()
}

pub(crate) fn trials(datapath: Datapath) -> Vec<Trial> {
    let (everywhere, all) = (everywhere(), all());
    let few = pick(&all, REPRESENTATIVE);
    let venue = |cni| Venue::new(Seating::SharedNodes, datapath, cni, |lab| lab.nodes(2).with_kube_proxy());
    let on = |cni, cases: &[Case]| venue(cni).for_each_family(&[cases, &pod_networks::cases(cni)].concat());
    let mut on_gateway =
        [&all[..], &counters::cases_with_offloads(), &counters::cases_between_nodes(), &balanced::cases()]
            .concat();
    let mut trials = Vec::new();
    if datapath == Datapath::Ebpf {
        on_gateway.extend(counters::cases_for_programs());
    }
    trials.extend(on(Cni::Gateway, &on_gateway));
    trials.extend(on(Cni::Ovn, if wants_all_of_ovn() { &all } else { &few }));
    let plain = if wants_all_variants() { &everywhere } else { &few };
    trials.extend(on(Cni::Veth, plain));
    trials.extend(on(Cni::Bridge, &[&plain[..], &balanced::cases()].concat()));
    // Beside these two the agent chooses nftables, since eBPF would skip their network policy.
    if datapath == Datapath::Nftables {
        trials.extend(on(Cni::Cilium, &few));
        trials.extend(on(Cni::Calico, &few));
    }
    trials
}
