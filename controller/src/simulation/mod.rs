//! The real engine and decisions against an API server in memory.
//!
//! [`scenarios`] tell one story each with no faults. [`histories`] are random, and full of them.

mod histories;
mod objects;
mod promises;
mod routes;
mod scenarios;
mod store;
mod upsets;
mod world;
