//! Living beside cozy-proxy, and taking a node over from it. It translates every address on
//! every node, and leaves its table behind when it stops.

use std::{collections::BTreeMap, net::IpAddr};

use itertools::Itertools;
use mooring_api::{
    keys::{COZY_PROXY_TABLE, label::TAKEOVER},
    nat::{Failure, FailureReason, Problem},
};

use super::Plan;
use crate::desired::NatMaps;

/// The most addresses that one message names.
const SHOWN: usize = 8;

/// What cozy-proxy's table translates: public address to pod IP.
pub(crate) type Pairs = BTreeMap<IpAddr, IpAddr>;

/// cozy-proxy's table on this node.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct CozyProxy {
    pub(crate) pairs: Pairs,
    /// Before 0.3 it hid each connection's ends from conntrack, so none could be adopted.
    pub(crate) is_too_old: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stance<'a> {
    Serve,
    /// Serve, delete cozy-proxy's table, and adopt its open flows.
    TakeOver,
    StandAside(&'a CozyProxy),
}

/// On a rollback, the agent goes on serving until the restarted cozy-proxy has filled its table.
pub(crate) fn stance(table: Option<&CozyProxy>, is_labelled: bool, is_serving: bool) -> Stance<'_> {
    match table {
        Some(table) if table.is_too_old && !table.pairs.is_empty() => Stance::StandAside(table),
        // With the table gone, this still finishes a takeover that a restart cut short.
        _ if is_labelled => Stance::TakeOver,
        None => Stance::Serve,
        Some(table) if is_serving && table.pairs.is_empty() => Stance::Serve,
        Some(table) => Stance::StandAside(table),
    }
}

/// The plan that programs nothing, and how the real one would have differed from cozy-proxy's table.
pub(crate) fn stand_aside(plan: &Plan, maps: &NatMaps, table: &CozyProxy) -> (Plan, Vec<Problem>) {
    let upgrade = if table.is_too_old { "upgrade cozy-proxy to 0.3 or later, then " } else { "" };
    let message = format!(
        "the table cozy_proxy serves this node; to take over, {upgrade}stop cozy-proxy there and label the Node {TAKEOVER}=true"
    );
    let failure = Failure { reason: FailureReason::NodeError, message: message.clone() };
    let keys = maps
        .iter()
        .flat_map(|(name, map)| map.spec.addresses.iter().map(|entry| (name.clone(), entry.address)));
    let idle = Plan { failures: keys.map(|key| (key, failure.clone())).collect(), ..Plan::default() };

    let (same, different): (Vec<_>, Vec<_>) = plan
        .bindings
        .values()
        .partition(|binding| table.pairs.get(&binding.address) == Some(&binding.backend));
    let mut message = format!("{message}. Addresses that would stay as they are: {}", same.len());
    let changed = different.iter().map(|binding| binding.address).collect_vec();
    let refused = plan.failures.keys().map(|&(_, address)| address).collect_vec();
    for (addresses, fate) in [(changed, "would change"), (refused, "would fail")] {
        if !addresses.is_empty() {
            message +=
                &format!("; that {fate}: {} ({})", addresses.len(), addresses.iter().take(SHOWN).join(", "));
        }
    }
    let too_old =
        "a takeover from cozy-proxy 0.1 or 0.2 would reset every open connection; upgrade it to 0.3 or later";
    let too_old = table.is_too_old.then(|| Problem::new("CozyProxyTooOld", too_old));
    (idle, [Problem::new(COZY_PROXY_TABLE, message)].into_iter().chain(too_old).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::fixtures::{Node, by_name, entry, ip, map};

    fn filled() -> CozyProxy {
        CozyProxy { pairs: [(ip("203.0.113.1"), ip("10.244.0.5"))].into(), is_too_old: false }
    }

    #[test]
    fn the_label_takes_over_and_a_filled_table_takes_back() {
        let (empty, filled) = (CozyProxy::default(), filled());
        assert_eq!(stance(None, false, false), Stance::Serve);
        assert_eq!(stance(Some(&empty), false, false), Stance::StandAside(&empty));
        assert_eq!(stance(Some(&filled), true, false), Stance::TakeOver);
        assert_eq!(stance(Some(&empty), false, true), Stance::Serve);
        assert_eq!(stance(Some(&filled), false, true), Stance::StandAside(&filled));
    }

    #[test]
    fn standing_aside_programs_nothing_and_says_what_would_differ() {
        let vm = map("a", "10.244.0.5", ["203.0.113.1", "203.0.113.2", "2001:db8::1"].map(entry));
        let (idle, problems) = stand_aside(&Node::new().plan(&[&vm]), &by_name(&[&vm]), &filled());
        assert_eq!((idle.bindings.len(), idle.routing.routes.len(), idle.failures.len()), (0, 0, 3));
        let ending = "as they are: 1; that would change: 1 (203.0.113.2); that would fail: 1 (2001:db8::1)";
        assert!(problems[0].message.ends_with(ending), "{problems:?}");
    }
}
