//! Reads the node's network: its interfaces, routes, rules and sysctls.

mod messages;
pub(crate) mod netlink;
mod sandboxes;
mod selectors;
mod sysctl;
mod view;

pub(crate) use netlink::{Lookup, Netlink};
pub(crate) use selectors::Selector;
pub(crate) use sysctl::Sysctls;
pub(crate) use view::*;
