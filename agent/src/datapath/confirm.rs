//! Says, address by address, how the kernel stands to a plan.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use mooring_api::nat::Datapath;

use super::{
    Dataplane, Kernel, backend,
    fastpath::{Hook, entries},
    netfilter::elements,
};
use crate::{
    host::{BLACKHOLE_TABLE, HOST_TABLE, Host, Rule},
    plan::{Binding, Plan},
};

/// The default says that all is well.
#[derive(Default)]
pub(crate) struct Confirmation {
    /// What the kernel refused.
    pub(crate) errors: Vec<String>,
    /// Planned, and not held as planned.
    pub(crate) unconfirmed: BTreeSet<IpAddr>,
    /// Held in some way other than planned.
    pub(crate) remnants: BTreeSet<IpAddr>,
    /// Why the node's own network would keep traffic from an address, however well it is programmed.
    pub(crate) obstacles: BTreeMap<IpAddr, String>,
    /// The routed addresses that their guests have not used yet.
    pub(crate) unconfigured: BTreeSet<IpAddr>,
}

impl<K: Kernel> Dataplane<K> {
    /// The kernel's acknowledgements confirm the whole plan. After `errors`, it takes a new reading to tell.
    pub(crate) fn confirm(&self, plan: &Plan, host: &Host, errors: Vec<String>) -> Confirmation {
        if errors.is_empty() {
            return Confirmation::default();
        }
        let backends = backend::select(plan, &plan.backends.keys().copied().collect());
        let has_rules = self.installed.is_some_and(|(_, rules)| rules == self.actual.tables.rules_digest);
        let in_netfilter = |binding: &Binding| {
            let mut elements = elements::of_binding(binding, self.datapath).into_iter();
            has_rules && !elements.any(|element| self.elements.pending.add.contains(&element))
        };
        let in_ebpf = |binding: &Binding| {
            let backend = &backends[&binding.backend];
            let mut entries = entries::of_binding(binding, backend).into_iter();
            let (hooks, delta) = match binding.routed {
                Some(routed) => (Some(Hook::of_guest(routed.veth, host)), &self.routed),
                None => {
                    (backend.access.interface.map(|it| Hook::of_backend_interface(it, host)), &self.entries)
                }
            };
            hooks.is_some_and(|hooks| hooks.iter().all(|hook| self.actual.hooks.contains(hook)))
                && !entries.any(|entry| delta.pending.add.contains(&entry))
        };
        let is_served = |it: &Binding| match it.is_routed() {
            true => has_rules && in_ebpf(it),
            false => in_netfilter(it) && (self.datapath != Datapath::Ebpf || in_ebpf(it)),
        };
        let misrouted: BTreeSet<_> = plan.routing.differences(&host.ours).collect();
        let is_held = |address: &IpAddr| {
            let is_host_rule = |rule: &Rule| rule.table == HOST_TABLE && rule.source.contains(address);
            plan.bindings.get(address).is_none_or(is_served)
                && !misrouted.contains(address)
                && host.ours.rules.iter().any(is_host_rule)
        };
        let unconfirmed: BTreeSet<_> = plan.addresses().filter(|address| !is_held(address)).collect();

        let translated = self.held.keys().chain(self.in_netfilter.keys()).copied();
        let routed = host.ours.routes.iter().filter(|route| route.table != BLACKHOLE_TABLE);
        let routed = routed.map(|route| route.destination.addr());
        let present = translated.chain(routed).chain(host.ours.proxies.iter().map(|proxy| proxy.address));
        let remnants = present.filter(|&it| !plan.serves(it) || unconfirmed.contains(&it)).collect();
        Confirmation { errors, unconfirmed, remnants, ..Confirmation::default() }
    }
}
