//! Chooses a new outbound flow's address by its backend's egress rules.

use mooring_ebpf::{Address, Cursor, EgressRule, Subject, Tag};

use crate::maps;

/// Puts the address of the first rule that matches the cursor's key into its flow. False if none does.
#[inline(always)]
pub(crate) fn choose(cursor: &mut Cursor, backend: &Address, list: u16, places: u32) -> bool {
    for place in 0..places.min(EgressRule::PLACES.into()) {
        let Some(rule) = maps::egress_rule(backend, list, place as u16) else { continue };
        let key = &cursor.key;
        let has_port = rule.protocol == 0
            || (rule.protocol == key.protocol
                && (rule.first_port..=rule.last_port).contains(&key.peer_port.number()));
        if has_port
            && (rule.peers == Tag::NONE || maps::filter_contains(rule.peers, Subject::Source(key.peer)))
        {
            cursor.flow.public = rule.public;
            return true;
        }
    }
    false
}
