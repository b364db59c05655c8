//! How a node's kernel differs from its NATMaps.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
};

use k8s_openapi::api::core::v1::Service;
use mooring_api::{
    Family,
    filter::Filter,
    inspect::Mapping,
    nat::{Announce, Entry, NATMap, NATNodeStatus, Role},
};

use super::finding::Finding;

/// One address as a node is asked to serve it.
#[derive(Clone, Copy)]
pub(super) struct Desired<'a> {
    pub(super) map: &'a NATMap,
    pub(super) entry: &'a Entry,
}

pub(super) fn desired<'a>(maps: impl IntoIterator<Item = &'a NATMap>) -> impl Iterator<Item = Desired<'a>> {
    maps.into_iter().flat_map(|map| map.spec.addresses.iter().map(move |entry| Desired { map, entry }))
}

fn repair(node: &str) -> String {
    format!(
        "the agent repairs this at its next check; if it stays, see the problems in: kubectl mooring node {node}"
    )
}

impl Desired<'_> {
    pub(super) fn node(&self) -> &str {
        &self.map.spec.node_name
    }

    pub(super) fn serves(&self, service: &Service) -> bool {
        service.metadata.uid.as_ref() == Some(&self.entry.service.uid)
    }

    /// Absent when the node only attracts the traffic, for kube-proxy or Cilium to forward.
    pub(super) fn backend(&self) -> Option<IpAddr> {
        self.map.spec.backend(self.entry)
    }

    fn differs(&self, subject: &str, reason: &str, message: &str) -> Finding {
        Finding::broken(subject, reason, message).with_fix(repair(self.node()))
    }

    /// The failure that the agent reports for the address.
    pub(super) fn refusal(&self, subject: &str) -> Option<Finding> {
        let outcomes = &self.map.status.as_ref()?.addresses;
        let outcome =
            outcomes.iter().find(|it| it.address == self.entry.address && it.digest == self.entry.digest)?;
        outcome.failure.as_ref().map(|failure| Finding::broken(subject, failure.reason, &failure.message))
    }

    pub(super) fn translation(&self, subject: &str, actual: Option<&Mapping>) -> Option<Finding> {
        let Entry { address, egress, suspended, .. } = self.entry;
        let backend = self.backend()?;
        let verb = if self.entry.delivery.is_routed() { "route" } else { "translate" };
        let Some(actual) = actual else {
            let message = format!("{} does not {verb} {}", self.node(), self.entry.allocation());
            return Some(self.differs(subject, "NotProgrammed", &message));
        };
        let filter = self.entry.filter.normalised(Family::of(*address));
        let describe =
            |filter: &Filter| format!("{} from {}", filter.describe_ports(), filter.describe_sources());
        // Beside a suspended primary no egress rule applies.
        let is_stopped = self.map.spec.addresses.iter().any(|entry| entry.suspended);
        let is = |holds: bool| if holds { "is" } else { "is not" };
        let difference = if actual.backend != backend {
            let describe = |to: IpAddr| if to == *address { "its guest".into() } else { to.to_string() };
            format!("leads to {}, not to {}", describe(actual.backend), describe(backend))
        } else if actual.allocation() != self.entry.allocation() {
            format!("stands for {}, not for {}", actual.allocation(), self.entry.allocation())
        } else if actual.suspended != *suspended {
            format!("{} suspended", is(actual.suspended))
        } else if *suspended {
            return None;
        } else if actual.filter != filter {
            format!("admits {}, not {}", describe(&actual.filter), describe(&filter))
        } else if actual.limits != self.entry.limits.normalised() {
            format!("has the limits {:?}, not {:?}", actual.limits.to_string(), self.entry.limits.to_string())
        } else if actual.blocked_outbound_ports != self.map.spec.blocked_outbound_ports() {
            "has other blocked ports than its NATMap".into()
        } else if actual.egress != *egress {
            format!("{} the egress primary", is(actual.egress))
        } else if !is_stopped && !actual.egress_for.iter().eq(self.entry.egress_rules().values()) {
            format!("is the source for {:?}, not as its NATMap asks", actual.describe_egress())
        } else {
            return None;
        };
        let message = format!("in the kernel of {}, {address} {difference}", self.node());
        Some(self.differs(subject, "Drift", &message))
    }

    pub(super) fn route(&self, subject: &str, actual: &Mapping) -> Option<Finding> {
        let message =
            format!("{} has no host route that takes {} to the backend", self.node(), actual.allocation());
        actual.routed_to.is_none().then(|| self.differs(subject, "HostRouteMissing", &message))
    }

    pub(super) fn announcement(&self, subject: &str, actual: &Mapping) -> Option<Finding> {
        let is_due = self.entry.announce == Announce::L2 && self.map.spec.role == Role::Active;
        let (reason, verb) = match (is_due, actual.announced_on.is_empty()) {
            (true, true) if !self.entry.suspended => ("NotAnnounced", "does not answer"),
            (false, false) => ("Drift", "should not, but does, answer"),
            _ => return None,
        };
        let message = format!("{} {verb} ARP or NDP for {}", self.node(), actual.address);
        Some(self.differs(subject, reason, &message))
    }
}

/// At most one finding for each address of one node.
pub(super) fn of_node(node: &str, maps: &[&NATMap], kernel: &[Mapping]) -> Vec<Finding> {
    let by_address: HashMap<_, _> = kernel.iter().map(|actual| (actual.address, actual)).collect();
    let lacking = desired(maps.iter().copied()).filter_map(|desired| {
        let subject = desired.entry.allocation().to_string();
        let actual = by_address.get(&desired.entry.address).copied();
        (desired.refusal(&subject))
            .or_else(|| desired.translation(&subject, actual))
            .or_else(|| desired.route(&subject, actual?))
            .or_else(|| desired.announcement(&subject, actual?))
    });
    let listed: HashSet<_> = desired(maps.iter().copied()).map(|desired| desired.entry.address).collect();
    let surplus = kernel.iter().filter(|it| !listed.contains(&it.address)).map(|actual| {
        let address = actual.allocation();
        let message = format!("{node} still serves {address}, which no NATMap asks for");
        Finding::broken(&address.to_string(), "Leftover", &message).with_fix(repair(node))
    });
    lacking.chain(surplus).collect()
}

/// A node's problems. Those that stop no traffic, or may not, are warnings.
pub(super) fn problems<'a>(
    subject: &'a str,
    report: &'a NATNodeStatus,
) -> impl Iterator<Item = Finding> + 'a {
    report.problems.iter().map(move |problem| {
        let is_warning = matches!(&*problem.reason, "FlowTablesNotResized" | "ForwardPolicyDrops");
        let finding = if is_warning { Finding::warning } else { Finding::broken };
        finding(subject, &problem.reason, &problem.message)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admin::fixtures::{ip, mapping, nat_map, routed_map, routed_mapping};

    #[test]
    fn each_way_of_differing_is_named() {
        let map = nat_map();
        let reasons = |kernel: &[Mapping]| -> Vec<_> {
            of_node("node-1", &[&map], kernel).into_iter().filter_map(|finding| finding.reason).collect()
        };
        // The kernel holds the filter in its normal form, which is no drift.
        assert_ne!(mapping().filter, map.spec.addresses[0].filter);
        assert_eq!(reasons(&[mapping()]), [""; 0]);
        assert_eq!(
            reasons(&[Mapping { address: ip("203.0.113.9"), ..mapping() }]),
            ["NotProgrammed", "Leftover"]
        );
        for (actual, reason) in [
            (Mapping { backend: ip("10.244.1.9"), ..mapping() }, "Drift"),
            (Mapping { filter: Filter::default(), ..mapping() }, "Drift"),
            (Mapping { egress: false, ..mapping() }, "Drift"),
            (Mapping { suspended: true, ..mapping() }, "Drift"),
            (Mapping { routed_to: None, ..mapping() }, "HostRouteMissing"),
            (Mapping { announced_on: Vec::new(), ..mapping() }, "NotAnnounced"),
        ] {
            assert_eq!(reasons(&[actual]), [reason]);
        }
    }

    #[test]
    fn a_routed_prefix_must_be_routed_and_whole() {
        let map = routed_map();
        let messages = |actual| -> Vec<_> {
            of_node("node-1", &[&map], &[actual]).into_iter().map(|finding| finding.message).collect()
        };
        assert_eq!(messages(routed_mapping()), [""; 0]);
        for (actual, words) in [
            (Mapping { prefix_length: None, ..routed_mapping() }, "not for 2001:db8:7::/64"),
            (Mapping { backend: ip("fd00::2"), ..routed_mapping() }, "leads to fd00::2, not to its guest"),
            (mapping(), "does not route 2001:db8:7::/64"),
        ] {
            assert!(messages(actual)[0].contains(words), "{words}");
        }
    }
}
