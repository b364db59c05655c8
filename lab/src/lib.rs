//! A Kubernetes cluster in network namespaces, with Mooring installed from its chart.
//!
//! Start one with [`Lab::builder`]. `docs/lab.md` says which parts are real and which are fake.

mod bgp;
mod builder;
pub mod chaos;
pub mod cluster;
pub mod fakes;
mod faults;
mod lab;
pub mod manual;
pub mod network;
mod parts;
pub mod paths;
pub mod qemu;
mod report;
pub mod routed;
pub mod shared;
pub mod traffic;
mod wait;

pub use bgp::ROUTED_CLASS;
pub use builder::Builder;
pub use cluster::{
    api::Cluster,
    api_servers::{ApiServer, ApiServers},
    etcd::Rollback,
    objects::API_VERSION,
};
pub use fakes::{
    cni::{Cni, Port},
    kubelet::Guest,
    migration::{Migration, PodIp},
};
pub use faults::Partition;
pub use lab::{Lab, Node};
pub use network::{fabric::add_address, host::Host, process::Process};
pub use parts::{NAMESPACE, Part};
pub use traffic::{sink::Sink, wire::Wire};
pub use wait::{PATIENCE, blocking, eventually, eventually_within, throughout};
