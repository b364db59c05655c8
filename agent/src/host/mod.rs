//! Reads the node's network: its interfaces, routes, rules and sysctls.

mod distinctions;
pub(crate) mod netlink;
mod sandboxes;
mod sysctl;
mod view;

pub(crate) use distinctions::Distinction;
pub(crate) use netlink::{Lookup, Netlink};
pub(crate) use sysctl::Sysctls;
pub(crate) use view::*;
