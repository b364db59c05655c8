//! Brings the kernel to a plan, by writing only what differs from what was last applied.
//!
//! There are three layers: `netfilter` is always there, `fastpath` where it is safe, and `routing` brings
//! them the traffic. `apply` orders their writes, and reaches them only through the trait [`Kernel`].

mod apply;
mod audit;
mod backend;
pub(crate) mod choice;
mod confirm;
mod delta;
#[cfg(test)]
pub(crate) mod fake;
pub(crate) mod fastpath;
pub(crate) mod flows;
mod frames;
mod kernel;
mod linux;
pub(crate) mod meter;
pub(crate) mod netfilter;
mod netlink;
pub(crate) mod routing;

pub(crate) use apply::Dataplane;
pub(crate) use choice::{Choice, Preference};
pub(crate) use confirm::Confirmation;
pub(crate) use kernel::Kernel;
pub(crate) use linux::Linux;
