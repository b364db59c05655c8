//! A binding's filter, applied to a flow that a peer opens or has opened.

use mooring_ebpf::{Binding, Cursor, Direction, FlowKey, Reason, Style, Subject};

use crate::{
    maps::{self, FlowTable},
    recent,
};

/// Whether the peer may open this flow.
#[inline(always)]
pub(crate) fn check(key: &FlowKey, binding: &Binding) -> Result<(), Reason> {
    if binding.whole_ip.is_set() && !binding.limits_sources.is_set() { Ok(()) } else { look_up(key, binding) }
}

/// Filters an open flow again if the filter has changed. One that is refused keeps its entry until
/// that expires, so that the backend's packets cannot reopen it as an outbound flow.
#[inline(always)]
pub(crate) fn check_open_flow(flow: &Cursor, binding: &Binding) -> Result<(), Reason> {
    let stamp = binding.filter_stamp();
    if flow.flow.filter_stamp != stamp && flow.header.progress().opener() == Direction::In {
        look_up(&flow.key, binding)?;
        flow.set_filter_stamp(&FlowTable, stamp);
    }
    Ok(())
}

#[inline(never)]
fn look_up(key: &FlowKey, binding: &Binding) -> Result<(), Reason> {
    if binding.limits_sources.is_set() && !maps::filter_contains(binding.filter, Subject::Source(key.peer)) {
        return Err(Reason::SourceDenied);
    }
    let is_open = match key.style {
        _ if binding.whole_ip.is_set() => true,
        Style::PORTS => recent::is_port_open(binding.filter, key.protocol, key.local_port),
        Style::ECHO_IN => binding.allow_echo.is_set(),
        _ => false,
    };
    if is_open { Ok(()) } else { Err(Reason::PortClosed) }
}
