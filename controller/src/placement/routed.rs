//! What placement asks of a workload that is to hold its addresses itself, and what it tells it.

use itertools::Itertools;
use mooring_api::{
    Reason,
    attachment::GUEST_CONFIGURED,
    condition::Verdict,
    nat::{Entry, Workload},
};

use crate::{
    decision::{Context, Problem, verdict},
    index::NatMap,
};

pub(super) fn check_binding(cx: &Context, workload: &Workload) -> Result<(), Problem> {
    let Some(binding) = cx.index.vmi_of(workload).and_then(|vmi| vmi.hiding_binding) else { return Ok(()) };
    let message = format!(
        "{} has the {binding} binding, which no routed address gets through; give its interface the bridge \
         binding, or use a translated class",
        workload.name
    );
    Err(Problem::new(Reason::UnsupportedBinding, message))
}

/// `None` until the node has programmed a routed one of these entries.
pub(super) fn guest_configured(entries: &[Entry], map: &NatMap) -> Option<Verdict> {
    let routed = entries.iter().filter(|entry| entry.delivery.is_routed() && map.has_programmed(entry));
    let (missing, seen): (Vec<_>, Vec<_>) =
        routed.partition(|entry| map.outcome(entry).is_some_and(|outcome| outcome.unconfigured));
    let [missing, seen] =
        [missing, seen].map(|entries| entries.iter().map(|it| it.allocation()).join(" and "));
    let said = match (missing.is_empty(), seen.is_empty()) {
        (true, true) => return None,
        (true, false) => Ok(format!("the guest has been seen to use {seen}")),
        (false, _) => Err(Problem::new(
            Reason::GuestNotConfigured,
            format!(
                "the guest has not answered for {missing}; configure it as `kubectl mooring guest-config` shows"
            ),
        )),
    };
    Some(verdict(GUEST_CONFIGURED, Reason::GuestConfigured, said))
}
