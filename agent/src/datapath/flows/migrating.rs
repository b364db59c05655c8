//! Finds the conntrack entries of migrating workloads, which both nodes read ten times a second.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::Result;

use super::Connection;
use crate::{datapath::netfilter::conntrack::Index, plan::Bindings};

#[derive(Default)]
pub(super) struct Migrating {
    /// The addresses that the index covers, each with its backend.
    covered: BTreeSet<(IpAddr, IpAddr)>,
    index: Option<Index>,
}

impl Migrating {
    /// `bindings` must be all that are migrating, as they share the index.
    pub(super) fn connections(&mut self, bindings: &Bindings) -> Result<Vec<Connection>> {
        let index = match &mut self.index {
            Some(index) => index,
            none => none.insert(Index::new()?),
        };
        let wanted: BTreeSet<_> = bindings.values().map(|it| (it.address, it.backend)).collect();
        if !wanted.is_subset(&self.covered) {
            index.invalidate();
        }
        self.covered = wanted;
        index.find(|connection| connection.flow(bindings).is_some())
    }
}
