//! The real Kubernetes control plane, and clients for its objects.

pub(crate) mod api;
pub(crate) mod api_servers;
mod attachments;
pub(crate) mod control_plane;
pub(crate) mod etcd;
mod expect;
pub mod gateway_api;
pub mod objects;
pub mod release;
