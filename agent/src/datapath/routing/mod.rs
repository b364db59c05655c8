//! The routing layer: our routes, rules and proxy neighbours, and the announcements that go with them.

mod announce;
mod link;
mod listen;
mod probe;
mod request;

pub(crate) use announce::Announcer;
use anyhow::Error;
use itertools::{Itertools, chain};
pub(crate) use listen::{Announcement, Listener};
use mooring_api::Family;
use request::Request;

use crate::host::{EXPORT_TABLE, Hop, Host, Netlink, POD_TABLE, Route, Routing, Sysctls};

/// The steps from one routing to another, in their order.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Phase {
    /// Stops attracting what is no longer wanted, announcements first.
    Withdraw,
    /// Has the kernel answer for proxy neighbours, and withstand floods of fragments.
    Sysctls,
    /// Adds what is missing, announcements last.
    Install,
    /// Removes what the datapath needed until now, and what `Install` has replaced without a gap.
    Prune,
}

pub(crate) struct Router {
    pub(crate) netlink: Netlink,
    pub(crate) sysctls: Sysctls,
}

impl Router {
    /// Tries all, and returns what failed.
    pub(crate) async fn apply(&self, phase: Phase, host: &Host, wanted: &Routing) -> Vec<Error> {
        let held = &host.ours;
        let unwanted_routes = held.routes.difference(&wanted.routes).copied();
        let requests = match phase {
            Phase::Withdraw => chain!(
                held.proxies.difference(&wanted.proxies).copied().map(Request::RemoveProxy),
                unwanted_routes.filter(|route| !goes_last(route, wanted)).map(Request::RemoveRoute),
            )
            .collect(),
            Phase::Sysctls => {
                let has_routes = |family: &Family| {
                    wanted.routes.iter().any(|it| Family::of(it.destination.addr()) == *family)
                };
                let reassembly =
                    Family::ALL.into_iter().filter(has_routes).map(|it| self.sysctls.ready_reassembly(it));
                return reassembly
                    .chain([self.sysctls.enable_proxies(&wanted.proxies, host)])
                    .filter_map(Result::err)
                    .collect();
            }
            Phase::Install => {
                // An unreachable route would take effect if it came before the one that it stands behind.
                let routes = wanted.routes.difference(&held.routes).sorted_by_key(|it| it.hop.is_none());
                let rules = wanted.rules.difference(&held.rules).cloned().map(Request::AddRule);
                let proxies = wanted.proxies.difference(&held.proxies).copied().map(Request::AddProxy);
                chain!(routes.copied().map(Request::AddRoute), rules, proxies).collect()
            }
            Phase::Prune => {
                let rules = held.rules.difference(&wanted.rules).cloned().map(Request::RemoveRule);
                let routes = unwanted_routes.filter(|it| goes_last(it, wanted) && !is_replaced(it, wanted));
                rules.chain(routes.map(Request::RemoveRoute)).collect()
            }
        };
        request::make(requests).await
    }
}

/// Whether a wanted route takes over this one's job, in its place or in another table, or the datapath
/// needs this one for as long as it holds the address.
fn goes_last(route: &Route, wanted: &Routing) -> bool {
    let is_host_route = route.table != EXPORT_TABLE && route.destination.prefix_len() > 0;
    route.table == POD_TABLE
        || is_replaced(route, wanted)
        || (is_host_route && wanted.hop_to(route.destination.addr()).is_some())
}

/// Whether adding a wanted route will overwrite this one, which leaves no gap.
fn is_replaced(route: &Route, wanted: &Routing) -> bool {
    let same_slot = |next: &Route| (next.destination, next.table) == (route.destination, route.table);
    let first_with_hop = Route { hop: Some(Hop { interface: 0, gateway: None }), ..*route };
    route.hop.is_some() && wanted.routes.range(first_with_hop..).next().is_some_and(same_slot)
}
