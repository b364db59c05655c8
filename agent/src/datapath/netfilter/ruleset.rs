//! The rules. They are fixed: all that varies with the cluster is in set elements.
//!
//! `cargo xtask generate` compiles the `.nft` files in `rules` to the netlink batches in `compiled`.

use mooring_api::{Family, nat::Datapath};

use crate::plan::tag;

const _: () = assert!(cfg!(target_endian = "little"), "the batches hold little-endian netlink headers");

/// Which rules a node needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Ruleset {
    pub(crate) datapath: Datapath,
    pub(crate) routes_by_source: bool,
    pub(crate) guards_bridges: bool,
    /// Whether the cluster has routed addresses.
    pub(crate) guards_routed: bool,
    /// The families that have no public address, and so get no base chain.
    pub(crate) idle: [Option<Family>; 2],
}

impl Ruleset {
    pub(crate) fn digest(self) -> u64 {
        tag([self.batches().concat(), format!("{:?}", self.idle).into_bytes()].concat()).0
    }

    /// Each is a transaction that replaces every rule of its tables, and keeps every element.
    pub(super) fn batches(self) -> Vec<&'static [u8]> {
        let main: &[u8] = match (self.datapath, self.routes_by_source) {
            (Datapath::Ebpf, false) => include_bytes!("compiled/ebpf.batch"),
            (Datapath::Ebpf, true) => include_bytes!("compiled/ebpf-by-source.batch"),
            (Datapath::Nftables, false) => include_bytes!("compiled/nftables.batch"),
            (Datapath::Nftables, true) => include_bytes!("compiled/nftables-by-source.batch"),
        };
        let bridge = self.guards_bridges.then_some(&include_bytes!("compiled/bridge.batch")[..]);
        let routed = self.guards_routed.then_some(&include_bytes!("compiled/routed.batch")[..]);
        [main].into_iter().chain(routed).chain(bridge).collect()
    }
}
