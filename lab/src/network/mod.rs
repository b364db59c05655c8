//! Hosts as network namespaces, and the real switches and routers between them.

pub mod addresses;
pub(crate) mod fabric;
pub(crate) mod host;
pub mod ovn;
pub(crate) mod process;
pub(crate) mod routes;
pub mod sandbox;
