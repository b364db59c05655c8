//! Fakes of the programs that the lab does not run. Each does to the API server and to the kernel
//! what the real one would.

pub(crate) mod binding;
pub(crate) mod cni;
pub(crate) mod container;
pub mod controllers;
pub mod cozy_proxy;
pub(crate) mod cozystack;
pub mod kube_ovn;
pub mod kubelet;
mod logs;
pub mod migration;
pub mod placement;
mod rollout;
mod speaker;
