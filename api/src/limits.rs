//! Stated limits. Past one, the object concerned is refused and no other is harmed.
//!
//! Together they keep a workload's NATMap within what etcd stores.

pub const ADDRESSES_PER_WORKLOAD: usize = 64;
pub const PORTS_PER_ADDRESS: usize = 256;
/// Those of the address and of its entries together.
pub const SOURCE_RANGES_PER_ADDRESS: usize = 128;
/// Entries with a target or source ranges.
pub const RULES_PER_ADDRESS: usize = 64;
pub const RANGES_PER_ENTRY: usize = 32;
/// nftables cannot add to a port, so it has an element for each.
pub const REMAPPED_PORTS_PER_ADDRESS: usize = 1024;
/// In each family, over all its addresses. A new outbound flow is tried against each.
pub const EGRESS_RULES_PER_WORKLOAD: usize = 32;
pub const RANGES_PER_EGRESS_RULE: usize = 32;
/// A guest is told of each in its router advertisements.
pub const PREFIXES_PER_WORKLOAD: usize = 4;
/// Entries of `parameters.exclude`. Each can split a range in two.
pub const EXCLUSIONS_PER_CLASS: usize = 256;
/// Ranges, in a class or in an address's overrides.
pub const BLOCKED_PORTS: usize = 32;
/// nftables cannot count much more than this many bits a second.
pub const RATE: u64 = 100_000_000_000;
