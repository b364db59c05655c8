//! Tracks how a set in the kernel differs from the wanted one, so that a change costs only its own size.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::Hash,
    mem,
};

use ahash::AHashMap;
use educe::Educe;
use itertools::Itertools;

/// The writes that would make the kernel's set the wanted one.
#[derive(Debug, Educe)]
#[educe(Default)]
pub(crate) struct Changes<T> {
    pub(super) add: BTreeSet<T>,
    pub(super) remove: BTreeSet<T>,
}

impl<T> Changes<T> {
    pub(super) fn is_empty(&self) -> bool {
        self.add.is_empty() && self.remove.is_empty()
    }
}

#[derive(Educe)]
#[educe(Default)]
pub(super) struct Delta<T> {
    /// Each with how many times it is wanted, since addresses share some.
    wanted: AHashMap<T, usize>,
    /// Whoever takes these out must write them, or else call `observe`.
    pub(super) pending: Changes<T>,
}

impl<T: Ord + Hash + Clone> Delta<T> {
    /// Wants `new` in place of `old`, which an earlier call had as its `new`.
    pub(super) fn replace(&mut self, old: Vec<T>, new: Vec<T>) {
        if old == new {
            return;
        }
        let mut added = Vec::new();
        for item in new {
            let count = self.wanted.entry(item.clone()).or_default();
            *count += 1;
            if *count == 1 && !self.pending.remove.remove(&item) {
                added.push(item);
            }
        }
        // A set is built at once far sooner than item by item.
        let mut added: BTreeSet<_> = added.into_iter().collect();
        if added.len() > self.pending.add.len() {
            mem::swap(&mut added, &mut self.pending.add);
        }
        self.pending.add.extend(added);
        for item in old {
            let Some(count) = self.wanted.get_mut(&item) else { continue };
            *count -= 1;
            if *count == 0 {
                self.wanted.remove(&item);
                if !self.pending.add.remove(&item) {
                    self.pending.remove.insert(item);
                }
            }
        }
    }

    /// Takes a full reading of the kernel's set.
    pub(super) fn observe(&mut self, mut actual: BTreeSet<T>) {
        self.pending.add = self.wanted.keys().filter(|item| !actual.contains(item)).cloned().collect();
        actual.retain(|item| !self.wanted.contains_key(item));
        self.pending.remove = actual;
    }

    /// Notes an item that was written, wanted or not.
    pub(super) fn observe_one(&mut self, item: T) {
        if self.wanted.contains_key(&item) {
            self.pending.add.remove(&item);
        } else {
            self.pending.remove.insert(item);
        }
    }
}

/// The entries of `a` for which `b` has no value that `matches`. One walk through both is far quicker than lookups.
pub(super) fn unmatched<'a, K: Ord, V>(
    a: &'a BTreeMap<K, V>,
    b: &'a BTreeMap<K, V>,
    matches: impl Fn(&V, &V) -> bool,
) -> impl Iterator<Item = (&'a K, &'a V)> {
    let pairs = a.iter().merge_join_by(b, |a, b| a.0.cmp(b.0));
    pairs
        .filter(move |pair| !pair.clone().both().is_some_and(|(a, b)| matches(a.1, b.1)))
        .filter_map(|it| it.left())
}
