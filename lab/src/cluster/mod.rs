//! The real Kubernetes control plane, Mooring's processes, and clients for their objects.

pub(crate) mod api;
pub(crate) mod api_servers;
mod attachments;
pub(crate) mod control_plane;
pub(crate) mod etcd;
mod expect;
pub mod gateway_api;
pub mod objects;
pub(crate) mod parts;
pub mod release;
