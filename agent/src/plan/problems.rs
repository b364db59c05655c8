//! What is wrong with the node itself, as its network shows it.

use itertools::Itertools;
use mooring_api::{Family, nat::Problem};

use super::{Plan, Uplink};
use crate::host::{Host, Sysctls};

/// Why no backend on this node can be served, if its CNI is the cause.
pub(super) fn unsupported_cni(host: &Host) -> Option<&'static str> {
    host.index_of("bpfin.cali").map(|_| {
        "Calico's eBPF dataplane forwards a pod's replies without netfilter, where they would be translated; \
         switch Calico to its iptables or nftables dataplane"
    })
}

pub(crate) fn node_problems(plan: &Plan, host: &Host, uplinks: &[Uplink]) -> Vec<Problem> {
    // A node that serves no IPv6 need not forward it.
    let is_needed = |family: &Family| *family == Family::IPv4 || plan.bindings.keys().any(|it| it.is_ipv6());
    let off = Family::ALL.into_iter().filter(|family| !host.forwarding.contains(family)).filter(is_needed);
    let mut problems =
        off.map(|it| Problem::new("ForwardingOff", Sysctls::forwarding_advice(it))).collect_vec();
    problems.extend(unsupported_cni(host).map(|why| Problem::new("UnsupportedCNI", why)));
    if host.lacks_bridge_rules && plan.backends.values().any(|access| access.is_bridged) {
        let message =
            "a pod on a bridge can send as another's backend; use a kernel with CONFIG_NF_TABLES_BRIDGE";
        problems.push(Problem::new("BridgeUnguarded", message));
    }
    let names = uplinks.iter().map(|uplink| &uplink.interface).unique();
    for name in names.filter(|name| host.index_of(name).is_none()) {
        let message = format!("there is no interface {name}; create it, or correct the chart's uplinks");
        problems.push(Problem::new("UplinkMissing", message));
    }
    problems
}
