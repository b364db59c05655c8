//! What placement asks of a workload that is to hold its addresses itself, and what it tells it.

use itertools::Itertools;
use mooring_api::{
    Reason,
    attachment::GUEST_CONFIGURED,
    condition::Verdict,
    nat::{Announce, Entry, Workload},
};

use super::{Backend, network};
use crate::{
    decision::{Context, Problem, verdict},
    index::{NatMap, Row, Service},
};

/// What refuses a new routed entry.
pub(super) fn check(
    cx: &Context,
    entry: &Entry,
    service: &Row<Service>,
    backend: &Backend,
) -> Result<(), Problem> {
    if entry.prefix_length.is_some() && entry.announce == Announce::L2 {
        let message = format!(
            "NDP cannot announce the prefix {}; an admin must set its class's announce to Route or None",
            entry.allocation()
        );
        return Err(Problem::new(Reason::UnsupportedNetwork, message));
    }
    check_binding(cx, &backend.workload)?;
    // A node keeps a routed source out of only the ranges that it knows.
    backend.active.ips.iter().try_for_each(|&ip| network::check_range(cx, "pod", ip))?;
    service.cluster_ips.iter().try_for_each(|&ip| network::check_range(cx, "Service", ip))
}

fn check_binding(cx: &Context, workload: &Workload) -> Result<(), Problem> {
    let Some(binding) = cx.index.vmi_of(workload).and_then(|vmi| vmi.hiding_binding) else { return Ok(()) };
    let message = format!(
        "{} has the {binding} binding, which no routed address gets through; give its interface the bridge \
         binding, or use a translated class",
        workload.name
    );
    Err(Problem::new(Reason::UnsupportedBinding, message))
}

/// The condition `GuestConfigured`. `None` until the node has programmed a routed one of these entries.
pub(super) fn guest_configured(entries: &[Entry], map: &NatMap) -> Option<Verdict> {
    let routed = entries.iter().filter(|entry| entry.delivery.is_routed() && map.has_programmed(entry));
    let (missing, seen): (Vec<_>, Vec<_>) =
        routed.partition(|entry| map.outcome(entry).is_some_and(|outcome| outcome.unconfigured));
    let list = |entries: &[&Entry]| entries.iter().map(|entry| entry.allocation()).join(" and ");
    let said = match missing.first() {
        None if seen.is_empty() => return None,
        None => Ok(format!("the guest has been seen to use {}", list(&seen))),
        Some(first) => {
            let message = format!(
                "the guest has not answered for {}; configure it as `kubectl mooring guest-config {}` shows",
                list(&missing),
                first.allocation()
            );
            Err(Problem::new(Reason::GuestNotConfigured, message))
        }
    };
    Some(verdict(GUEST_CONFIGURED, Reason::GuestConfigured, said))
}
