//! kube-proxy leaves a Service's connections open when it loses its address. They would count for the next holder.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::Result;

use crate::{
    datapath::{
        delta::Changes,
        netfilter::{Element, conntrack::Conntrack},
    },
    plan::Ranges,
};

const MAX_REMEMBERED: usize = 16_384;

/// The mark of each load-balanced address's last holder on this node. A Service that only lacked
/// a ready pod for a while keeps its connections.
#[derive(Default)]
pub(crate) struct LastHolders(BTreeMap<IpAddr, u32>);

impl LastHolders {
    /// Ends outside clients' connections to the load-balanced addresses that `changes` give a new holder.
    pub(crate) fn end_earlier_flows(&mut self, changes: &Changes<Element>, ranges: &Ranges) -> Result<()> {
        let taken_over = self.taken_over(changes);
        if !taken_over.is_empty() {
            Conntrack::open()?.forget(|it| {
                taken_over.contains(&it.original.destination.ip())
                    && it.is_redirected()
                    && !ranges.is_hairpin(it.original.source.ip())
            })?;
        }
        if self.0.len() > MAX_REMEMBERED {
            self.0.clear();
        }
        self.0.extend(changes.remove.iter().chain(&changes.add).filter_map(Element::balanced_holder));
        Ok(())
    }

    fn taken_over(&self, changes: &Changes<Element>) -> BTreeSet<IpAddr> {
        let leaving: BTreeMap<_, _> = changes.remove.iter().filter_map(Element::balanced_holder).collect();
        let arriving = changes.add.iter().filter_map(Element::balanced_holder);
        let new = arriving.filter(|(address, mark)| match leaving.get(address).or(self.0.get(address)) {
            Some(last) => last != mark,
            // Mooring 0.1.0 attracted an address without noting its holder.
            None => changes.add.contains(&Element::attraction(*address)),
        });
        new.map(|(address, _)| address).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flows_end_for_a_new_holder_and_not_at_an_upgrade_or_a_return() {
        let address = IpAddr::from([203, 0, 113, 1]);
        let (attraction, held) = (Element::attraction(address), |mark| Element::balanced(address, mark));
        for (last, add, remove, ends) in [
            (None, vec![attraction.clone(), held(1)], None, true),
            (Some(3), vec![attraction.clone(), held(1)], None, true),
            (None, vec![held(1)], Some(held(3)), true),
            (Some(1), vec![attraction.clone(), held(1)], None, false),
            (None, vec![held(1)], None, false),
            (Some(1), vec![], Some(held(1)), false),
        ] {
            let changes = Changes { add: add.into_iter().collect(), remove: remove.into_iter().collect() };
            let holders = LastHolders(last.map(|mark| (address, mark)).into_iter().collect());
            assert_eq!(holders.taken_over(&changes).contains(&address), ends, "{last:?}, {changes:?}");
        }
    }
}
