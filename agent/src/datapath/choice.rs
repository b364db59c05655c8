//! Chooses the datapath. `auto` starts on eBPF where it can, and leaves it for good at any sign of a packet filter.

use std::collections::BTreeSet;

use aya::util::KernelVersion;
use mooring_api::nat::Datapath;
use serde::{Deserialize, Serialize};

use super::{
    fastpath,
    netfilter::{Survey, Tables},
};
use crate::{
    host::{Host, Index},
    plan::Plan,
    state_dir,
};

const STATE: &str = "datapath";

/// CNIs whose network policy the fast path would skip: how their chains' names start, and their interfaces'.
/// These give them away before their first policy does.
const SKIPPED_POLICY: [(&str, &[&str], &[&str]); 3] = [
    ("Calico", &["cali-", "filter-cali-"], &["cali", "vxlan.calico"]),
    ("kube-router", &["KUBE-ROUTER-", "KUBE-NWPLCY-"], &["kube-bridge"]),
    // Chained behind another CNI, it has none of these.
    ("Cilium", &[], &["lxc", "cilium_vxlan", "cilium_geneve"]),
];
/// Cilium's probe, which it has even when chained.
const NOT_A_POD: &str = "lxc_health";

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub(crate) enum Preference {
    #[default]
    Auto,
    Ebpf,
    Nftables,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Choice {
    pub(crate) datapath: Datapath,
    pub(crate) reason: String,
}

impl Choice {
    /// The one that an agent has made since the node booted. Without its file, the kernel shows which.
    pub(crate) fn earlier(tables: &Tables) -> Option<Self> {
        let found = |datapath| Self { datapath, reason: "an earlier agent chose it".into() };
        state_dir::load(STATE)
            .or_else(|| fastpath::is_pinned().then(|| found(Datapath::Ebpf)))
            .or_else(|| tables.are_present.then(|| found(Datapath::Nftables)))
    }

    pub(crate) fn save(&self) {
        state_dir::save(STATE, self);
    }
}

pub(super) fn has_tcx(kernel: KernelVersion) -> bool {
    kernel >= KernelVersion::new(6, 6, 0)
}

/// `auto` keeps an earlier choice, which the node's open flows depend on.
pub(super) fn choose(preference: Preference, earlier: Option<&Choice>, kernel: KernelVersion) -> Choice {
    let choice = |datapath, reason: &str| Choice { datapath, reason: reason.into() };
    match (preference, earlier) {
        (Preference::Ebpf, _) => choice(Datapath::Ebpf, "the chart asks for it"),
        (Preference::Nftables, _) => choice(Datapath::Nftables, "the chart asks for it"),
        (Preference::Auto, Some(earlier)) => earlier.clone(),
        _ if !has_tcx(kernel) => {
            choice(Datapath::Nftables, &format!("kernel {kernel} has no TCX, which came in 6.6"))
        }
        _ => choice(Datapath::Ebpf, "the kernel has TCX, and the fast path skips no network policy"),
    }
}

/// What on this node may filter packets where the fast path would skip it, if its chains or interfaces show any.
pub(crate) fn skipped_policy(host: &Host, survey: &Survey) -> Option<String> {
    let starts = |name: &str, prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    let cni = SKIPPED_POLICY.into_iter().find(|(_, its_chains, its_links)| {
        survey.chains.iter().any(|chain| starts(&chain.name, its_chains))
            || host.links.values().any(|link| link.name != NOT_A_POD && starts(&link.name, its_links))
    });
    let chain = || survey.filter.as_ref().map(|chain| format!("the nftables chain {chain}"));
    let legacy = || survey.has_legacy_filter.then(|| "a rule in legacy iptables".into());
    cni.map(|(name, ..)| name.into()).or_else(chain).or_else(legacy)
}

/// The interfaces on which the fast path would skip another program's tc hook, if there is one.
pub(crate) fn hooked_entrances(plan: &Plan, host: &Host) -> BTreeSet<Index> {
    // Kube-OVN's policy, and that of a Cilium chained behind it, lies on the far side of `ovn0`.
    let unknown = plan.backend_interfaces().into_iter().filter(|&index| host.name_of(index) != "ovn0");
    unknown.flat_map(|index| host.entrances(index).into_iter().chain([index])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::datapath::netfilter::Chain;

    fn auto(earlier: Option<&Choice>, minor: u8) -> Choice {
        choose(Preference::Auto, earlier, KernelVersion::new(6, minor, 0))
    }

    #[test]
    fn auto_takes_ebpf_unless_the_kernel_lacks_tcx() {
        assert_eq!(auto(None, 6).datapath, Datapath::Ebpf);
        assert_eq!(auto(None, 5).datapath, Datapath::Nftables);
        assert!(auto(None, 5).reason.contains("TCX"));
    }

    #[test]
    fn a_cni_is_known_by_its_chains() {
        for (chain, cni) in [
            ("FORWARD", None),
            ("cali-FORWARD", Some("Calico")),
            ("KUBE-ROUTER-FORWARD", Some("kube-router")),
        ] {
            let survey = Survey { chains: vec![Chain::named("filter", chain)], ..Survey::default() };
            assert_eq!(skipped_policy(&Host::default(), &survey).as_deref(), cni);
        }
    }

    #[test]
    fn auto_never_returns_to_ebpf_but_the_chart_may() {
        let earlier = auto(None, 5);
        assert_eq!(auto(Some(&earlier), 12), earlier);
        let asked = choose(Preference::Ebpf, Some(&earlier), KernelVersion::new(6, 12, 0));
        assert_eq!(asked.datapath, Datapath::Ebpf);
    }
}
