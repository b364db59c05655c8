//! A binding's filter, applied to a flow that a peer opens or has opened.

use mooring_ebpf::{
    Binding, Cursor, Direction, Extras, FlowKey, Port, Reason, Style, Subject, Tag, protocol,
};

use crate::{
    flows,
    maps::{self, FlowTable},
    recent,
};

/// Whether the peer of `key` may call this public port. Gives the backend's port for it.
#[inline(always)]
pub(crate) fn check(key: &FlowKey, called: Port, binding: &Binding) -> Result<Port, Reason> {
    let is_open = binding.whole_ip.is_set()
        && !binding.limits_sources.is_set()
        && !binding.extras.has(Extras::PORT_RULES);
    if is_open { Ok(called) } else { look_up(key, called, binding) }
}

/// Filters an open flow again if the filter has changed. One that is refused keeps its entry until
/// that expires, so that the backend's packets cannot reopen it as an outbound flow. So does one
/// whose port now leads elsewhere, but for UDP, whose peer may never call from another port.
#[inline(always)]
pub(crate) fn check_open_flow(flow: &mut Cursor, binding: &Binding) -> Result<(), Reason> {
    let stamp = binding.filter_stamp();
    if flow.flow.filter_stamp != stamp && flow.header.progress().opener() == Direction::In {
        if look_up(&flow.key, flow.flow.ports.local, binding)? != flow.key.local_port {
            if flow.key.protocol == protocol::UDP {
                flows::end(flow);
            }
            return Err(Reason::PortClosed);
        }
        flow.set_filter_stamp(&FlowTable, stamp);
    }
    Ok(())
}

#[inline(never)]
fn look_up(key: &FlowKey, called: Port, binding: &Binding) -> Result<Port, Reason> {
    let has_rules = binding.extras.has(Extras::PORT_RULES) && key.style == Style::PORTS;
    let rule = if has_rules { maps::port_rule(binding.filter, key.protocol, called) } else { None };
    let sources = match rule {
        Some(rule) if rule.sources != Tag::NONE => rule.sources,
        _ if binding.limits_sources.is_set() => binding.filter,
        _ => Tag::NONE,
    };
    if sources != Tag::NONE && !maps::filter_contains(sources, Subject::Source(key.peer)) {
        return Err(Reason::SourceDenied);
    }
    if let Some(rule) = rule {
        return Ok(Port::new(called.number().wrapping_add(rule.shift)));
    }
    let is_open = match key.style {
        _ if binding.whole_ip.is_set() => true,
        Style::PORTS => recent::is_port_open(binding.filter, key.protocol, called),
        Style::ECHO_IN => binding.allow_echo.is_set(),
        _ => false,
    };
    if is_open { Ok(called) } else { Err(Reason::PortClosed) }
}
