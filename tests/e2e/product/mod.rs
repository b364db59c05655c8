//! The whole path, as a tenant uses it: from attachments and Services to packets.

mod attachments;
mod delegated;
mod late_ip;
mod several;
mod suspensions;
mod takeover;
mod traces;

use lab::{Cni, shared::wants_all_of_ovn};
use libtest_mimic::Trial;
use mooring_api::nat::Datapath;

use crate::harness::{Seating, Venue};

pub(crate) fn trials(datapath: Datapath) -> Vec<Trial> {
    let venue = Venue::new(Seating::Product, datapath, Cni::Gateway, |lab| {
        lab.with_kube_proxy().set("agent.maxFlows=4096")
    });
    let mut trials = venue.once(&attachments::cases());
    trials.extend(venue.for_each_family(&attachments::cases_for_each_family()));
    trials.extend(venue.for_each_family(&several::cases()));
    trials.extend(venue.once(&delegated::cases()));
    trials.extend(venue.once(&suspensions::cases()));
    trials.extend(venue.once(&traces::cases()));
    let mut taken_over = vec![Cni::Gateway];
    if datapath == Datapath::Ebpf || wants_all_of_ovn() {
        taken_over.push(Cni::Ovn);
    }
    for cni in taken_over {
        let before_agents = Venue::new(Seating::Product, datapath, cni, |lab| {
            lab.nodes(2).without_agents().without_default_class()
        });
        trials.extend(before_agents.once(&takeover::cases()));
    }
    if datapath == Datapath::Nftables {
        for cni in [Cni::Cilium, Cni::Calico] {
            let venue = Venue::new(Seating::Product, datapath, cni, |lab| lab.nodes(2).set("datapath=auto"));
            trials.extend(venue.for_each_family(&late_ip::cases()));
        }
    }
    if datapath == Datapath::Ebpf {
        let venue = Venue::new(Seating::Product, datapath, Cni::Gateway, |lab| lab.nodes(1));
        trials.extend(venue.once(&attachments::cases_that_stop_the_controller()));
        let venue = Venue::new(Seating::Product, datapath, Cni::Gateway, |lab| lab.nodes(1).without_agents());
        trials.extend(venue.once(&takeover::cases_beside_cozy_proxy()));
    }
    trials
}
