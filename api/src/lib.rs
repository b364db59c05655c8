//! Mooring's Kubernetes kinds, well-known keys and domain types. No I/O.

// Clippy takes the repeated keys of `printcolumn` for repeated attributes.
#![allow(clippy::duplicated_attributes)]

pub mod address;
pub mod allowance;
pub mod attachment;
pub mod block;
pub mod claim;
pub mod class;
pub mod condition;
pub mod crd;
pub mod egress;
mod family;
pub mod filter;
pub mod gateway;
pub mod history;
pub mod hostname;
pub mod inspect;
pub mod keys;
pub mod limits;
pub mod nat;
pub mod network;
pub mod pool;
pub mod port;
pub mod range;
mod reason;
pub mod record;
pub mod restrictions;
pub mod routed;
mod schema;
pub mod suspension;

pub use family::Family;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
pub use reason::Reason;

/// The definitions of all our kinds.
pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![
        class::IPAddressClass::crd(),
        address::IPAddress::crd(),
        claim::IPAddressClaim::crd(),
        allowance::IPAddressAllowance::crd(),
        attachment::EndpointAttachment::crd(),
        nat::NATMap::crd(),
        nat::NATNode::crd(),
        nat::NATConfig::crd(),
        history::IPAddressHistory::crd(),
        history::IPAddressHistorySlice::crd(),
    ]
}
