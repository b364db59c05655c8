//! The behaviour suite: what a packet gets, written once for both datapaths and both families.

mod announcing;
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
mod services;
mod two_addresses;

use lab::{Cni, shared::wants_all_of_ovn};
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

pub(crate) fn trials(datapath: Datapath) -> Vec<Trial> {
    let everywhere = [
        inbound::cases(),
        outbound::cases(),
        clients::cases(),
        policy::cases(),
        services::cases(),
        fragments::cases(),
    ]
    .concat();
    let on_kube_ovn = [
        two_addresses::cases(),
        errors::cases(),
        checksums::cases(),
        changes::cases(),
        announcing::cases(),
        counters::cases(),
        port_rules::cases(),
        egress_rules::cases(),
    ];
    let all = [everywhere.clone(), on_kube_ovn.concat()].concat();
    let few = pick(&all, REPRESENTATIVE);
    let on = |cni, cases: &[Case]| {
        let venue = Venue::new(Seating::SharedNodes, datapath, cni, |lab| lab.nodes(2).with_kube_proxy());
        venue.for_each_family(&[cases, &pod_networks::cases(cni)].concat())
    };
    let mut trials = on(Cni::Gateway, &[&all[..], &counters::cases_with_offloads()].concat());
    trials.extend(on(Cni::Ovn, if wants_all_of_ovn() { &all } else { &few }));
    trials.extend(on(Cni::Veth, &everywhere));
    trials.extend(on(Cni::Bridge, &everywhere));
    // Beside these two the agent chooses nftables, since eBPF would skip their network policy.
    if datapath == Datapath::Nftables {
        trials.extend(on(Cni::Cilium, &few));
        trials.extend(on(Cni::Calico, &few));
    }
    trials
}
