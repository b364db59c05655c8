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
    /// Whether the cluster has suspended pods.
    pub(crate) stops_pods: bool,
    /// Whether an address is being traced.
    pub(crate) traces: bool,
    /// The families that have no public address, and so get no base chain.
    pub(crate) idle: [Option<Family>; 2],
}

impl Ruleset {
    pub(crate) fn digest(self) -> u64 {
        tag([self.batches().concat(), format!("{:?}", self.idle).into_bytes()].concat()).0
    }

    /// Together they replace every rule of their tables, and keep every element.
    pub(super) fn batches(self) -> Vec<&'static [u8]> {
        macro_rules! plain_and_traced {
            ($name:literal) => {
                [
                    &include_bytes!(concat!("compiled/", $name, ".batch"))[..],
                    include_bytes!(concat!("compiled/", $name, "-traced.batch")),
                ]
            };
        }
        let [plain, traced] = match (self.datapath, self.routes_by_source) {
            (Datapath::Ebpf, false) => plain_and_traced!("ebpf"),
            (Datapath::Ebpf, true) => plain_and_traced!("ebpf-by-source"),
            (Datapath::Nftables, false) => plain_and_traced!("nftables"),
            (Datapath::Nftables, true) => plain_and_traced!("nftables-by-source"),
        };
        let main = if self.traces { traced } else { plain };
        let bridge = self.guards_bridges.then_some(&include_bytes!("compiled/bridge.batch")[..]);
        let routed = self.guards_routed.then_some(&include_bytes!("compiled/routed.batch")[..]);
        let suspended = self.stops_pods.then_some(&include_bytes!("compiled/suspended.batch")[..]);
        [main].into_iter().chain(routed).chain(suspended).chain(bridge).collect()
    }
}
