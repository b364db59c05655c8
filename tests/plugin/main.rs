//! `kubectl mooring` and the manual, run on the lab's `admin` host against the whole product.
//!
//! The cases of a test share its lab and run in order, since starting one takes longer than they do.

mod admin;
mod assign;
mod backup;
mod bundle;
mod cozystack;
mod distributions;
mod explain;
mod history;
mod hostnames;
mod journey;
mod pages;
mod plain;
mod plugin;
mod preflight;
mod proxy;
mod routed;
mod sharing;
mod tenant;
mod ui;
