//! The controller and its chart against the real API server.
//!
//! Decisions are tested in the controller's own simulation. These tests are for what
//! only the real thing shows: CEL, admission, RBAC, quota, garbage collection and traffic.

mod attachments;
#[path = "../../api/examples/provisioner/provision.rs"]
mod example;
mod fences;
mod hostnames;
mod ledger;
mod neighbours;
mod provisioners;
mod race;
mod restore;
mod scenarios;
mod schema;
mod stages;
mod tenants;
