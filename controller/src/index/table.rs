//! The cached objects of one kind. Every read and change is noted in the dependency tracker.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    rc::Rc,
    sync::Arc,
};

use ipnet::IpNet;
use kube::Resource;
use serde::de::DeserializeOwned;

use super::{
    Change, DependencyTracker, Key, Link, Meta, Observed, OfKind,
    audit::{Edge, Fact},
    links::Links,
    tracker::Dependency,
};

/// One cached object. It dereferences to its record.
#[derive(PartialEq, derive_more::Deref)]
pub(crate) struct Row<T> {
    pub meta: Meta,
    #[deref(forward)]
    record: Arc<T>,
}

/// The small parsed form of one kind of object.
pub(crate) trait Record: OfKind + Sized + PartialEq + Send + Sync + 'static {
    type Object: Resource<DynamicType = ()> + DeserializeOwned;

    /// Whether rows keep their owners and finalizers, which take more room than some records do.
    const KEEPS_OWNERS: bool = true;

    fn parse(object: Self::Object) -> Self;

    /// The ways in which decisions look this record up, besides its key.
    fn links(&self, _: &Meta) -> Vec<Link> {
        Vec::new()
    }

    /// What this record says about who holds an address.
    fn facts(&self) -> Vec<Fact> {
        Vec::new()
    }
}

/// A list that is under way.
#[derive(Default)]
struct Listing {
    found: BTreeSet<Key>,
    newest: u64,
    /// What was in `gone` at its start and has not been found, so that the watch will never tell of it.
    long_gone: BTreeSet<String>,
}

pub(crate) struct Table<T> {
    /// Boxed, since a tree that is filled in order stays half empty.
    rows: BTreeMap<Key, Box<Row<T>>>,
    links: Links,
    /// The spans of addresses that have been searched since they last changed.
    spans: RefCell<BTreeSet<(IpAddr, IpAddr)>>,
    /// Objects whose present form cannot be decoded. An earlier form stays in `rows`.
    undecodable: BTreeMap<Key, Meta>,
    /// The UIDs of objects known to be gone, until the watch says so too.
    gone: BTreeSet<String>,
    /// The version up to which the watch has told us everything.
    watched: u64,
    listing: Listing,
    served: bool,
    tracker: Rc<DependencyTracker>,
}

impl<T: Record> Table<T> {
    pub(super) fn new(tracker: &Rc<DependencyTracker>) -> Self {
        Self {
            rows: BTreeMap::new(),
            links: Links::default(),
            spans: RefCell::default(),
            undecodable: BTreeMap::new(),
            gone: BTreeSet::new(),
            watched: 0,
            listing: Listing::default(),
            served: false,
            tracker: tracker.clone(),
        }
    }

    pub(crate) fn get(&self, key: &Key) -> Option<&Row<T>> {
        self.depend_on(Dependency::Row(key));
        if self.undecodable.contains_key(key) {
            self.tracker.met_undecodable.set(true);
        }
        self.rows.get(key).map(Box::as_ref)
    }

    /// Like `get`, for a cluster-scoped kind.
    pub(crate) fn named(&self, name: &str) -> Option<&Row<T>> {
        self.get(&Key::cluster(name))
    }

    /// The rows under `link`, in order of key.
    pub(crate) fn linked<'a>(&'a self, link: &Link) -> impl Iterator<Item = &'a Row<T>> + use<'a, T> {
        self.follow(link);
        self.links.get(link).iter().filter_map(|key| self.get(key))
    }

    pub(crate) fn count(&self, link: &Link) -> usize {
        self.follow(link);
        self.peek_count(link)
    }

    /// Like `count`, but a later change does not wake the reader.
    pub(crate) fn peek_count(&self, link: &Link) -> usize {
        self.links.get(link).len()
    }

    /// Whether an object has this key, even one that cannot be decoded. A later change does not wake the reader.
    pub(crate) fn peek_exists(&self, key: &Key) -> bool {
        self.meta(key).is_some()
    }

    /// Wakes the reader when a row joins or leaves `link`.
    pub(crate) fn follow(&self, link: &Link) {
        self.depend_on(Dependency::Members(link));
    }

    /// The addresses from `first` to `last` that rows are linked to. Only a change among those wakes the reader.
    pub(crate) fn ips_between(&self, first: IpAddr, last: IpAddr) -> impl Iterator<Item = IpAddr> {
        self.depend_on(Dependency::Span(first, last));
        self.spans.borrow_mut().insert((first, last));
        self.links.ips_between(first, last)
    }

    /// The addresses in `net` that rows are linked to. A later change does not wake the reader.
    pub(crate) fn peek_ips_in(&self, net: IpNet) -> impl Iterator<Item = IpAddr> {
        self.links.ips_between(net.network(), net.broadcast())
    }

    /// Every row. Any change to the table wakes the reader.
    pub(crate) fn all(&self) -> impl Iterator<Item = &Row<T>> {
        self.depend_on(Dependency::AnyRow);
        self.peek_all()
    }

    /// Like `all`, but a later change does not wake the reader.
    pub(crate) fn peek_all(&self) -> impl Iterator<Item = &Row<T>> {
        self.rows.values().map(Box::as_ref)
    }

    /// Whether the kind exists in this cluster.
    pub(crate) fn is_served(&self) -> bool {
        self.depend_on(Dependency::Served);
        self.served
    }

    /// Whether the table holds every write to this kind that came before `row`'s last.
    pub(crate) fn has_caught_up_with(&self, row: &Row<T>) -> bool {
        self.depend_on(Dependency::Echo(&row.meta.key));
        row.meta.version <= self.watched
    }

    fn depend_on(&self, dependency: Dependency) {
        self.tracker.read.borrow_mut().push(self.tracker.key(T::KIND, dependency));
    }

    fn announce(&self, dependency: Dependency) {
        self.tracker.changed.borrow_mut().push(self.tracker.key(T::KIND, dependency));
    }

    fn put(&mut self, Observed { mut meta, body }: Observed) {
        // Every version of an object shares one copy of its key.
        let key = self.meta(&meta.key).unwrap_or(&meta).key.clone();
        meta.key = key.clone();
        if self.gone.contains(&meta.uid) {
            return;
        }
        if self.meta(&key).is_some_and(|known| known.version >= meta.version) {
            return self.announce(Dependency::Echo(&key));
        }
        let Ok(body) = body else {
            self.announce(Dependency::Row(&key));
            self.undecodable.insert(key, meta);
            return;
        };
        if !T::KEEPS_OWNERS {
            (meta.owners, meta.finalizers) = Default::default();
        }
        let record = body.downcast().expect("a change goes to its kind's table");
        let row = Row { meta, record };
        let was_undecodable = self.undecodable.remove(&key).is_some();
        match self.rows.get_mut(&key) {
            Some(old) if !was_undecodable && **old == row => {
                **old = row;
                self.announce(Dependency::Echo(&key));
            }
            _ => self.replace(key, Some(row.into())),
        }
    }

    fn remove(&mut self, key: &Key) {
        self.undecodable.remove(key);
        self.replace(key.clone(), None);
    }

    fn replace(&mut self, key: Key, new: Option<Box<Row<T>>>) {
        let old = self.rows.remove(&key);
        let links = |row: &Option<Box<Row<T>>>| -> BTreeSet<Link> {
            row.iter().flat_map(|row| row.links(&row.meta)).collect()
        };
        let before = links(&old);
        let after = links(&new);
        for link in before.symmetric_difference(&after) {
            self.announce(Dependency::Members(link));
            self.links.toggle(link, &key);
            if let Link::Ip(ip) = *link {
                let mut spans = self.spans.borrow_mut();
                let changed = spans.extract_if(.., |&(first, last)| (first..=last).contains(&ip));
                changed.for_each(|(first, last)| self.announce(Dependency::Span(first, last)));
            }
        }

        let [before, after] = [&old, &new].map(|row| row.as_ref().map(|row| row.facts()).unwrap_or_default());
        let ended = before.iter().filter(|fact| !after.contains(fact)).map(|fact| (fact.clone(), Edge::End));
        let begun =
            after.iter().filter(|fact| !before.contains(fact)).map(|fact| (fact.clone(), Edge::Begin));
        self.tracker.facts.borrow_mut().extend(ended.chain(begun));

        self.announce(Dependency::Row(&key));
        self.announce(Dependency::AnyRow);
        if let Some(new) = new {
            if old.is_none_or(|old| old.meta.uid != new.meta.uid) {
                self.tracker.added.borrow_mut().push((T::KIND, key.clone()));
            }
            self.rows.insert(key, new);
        }
    }

    fn find(&mut self, object: Observed) {
        let meta = self.meta(&object.meta.key).unwrap_or(&object.meta);
        self.listing.found.insert(meta.key.clone());
        self.listing.newest = self.listing.newest.max(object.meta.version);
        self.listing.long_gone.remove(&object.meta.uid);
        self.put(object);
    }

    fn finish_list(&mut self) {
        let Listing { found, newest, long_gone } = std::mem::take(&mut self.listing);
        self.gone.retain(|uid| !long_gone.contains(uid));
        let known = self.rows.keys().chain(self.undecodable.keys());
        for key in known.cloned().collect::<Vec<_>>() {
            let is_ahead = self.meta(&key).is_some_and(|meta| meta.version > self.watched);
            match (found.contains(&key), is_ahead) {
                (true, true) => self.announce(Dependency::Echo(&key)),
                (true, false) => {}
                // A row that came from a reply may be newer than the list.
                (false, true) => self.tracker.doubted.borrow_mut().push((T::KIND, key)),
                (false, false) => self.remove(&key),
            }
        }
        self.watched = self.watched.max(newest);
    }

    fn set_served(&mut self, served: bool) {
        if std::mem::replace(&mut self.served, served) != served {
            self.announce(Dependency::Served);
        }
    }
}

/// What the engine does with a table, whatever its kind.
pub(crate) trait AnyTable {
    fn apply(&mut self, change: Change);
    /// The newest metadata known, even of an object that cannot be decoded.
    fn meta(&self, key: &Key) -> Option<&Meta>;
    /// Whether its row has this object's version but says something else, as can happen after a rollback of etcd.
    fn contradicts(&self, object: &Observed) -> bool;
    /// Lets the next list replace or remove any row.
    fn forget_versions(&mut self);
}

impl<T: Record> AnyTable for Table<T> {
    fn apply(&mut self, change: Change) {
        match change {
            Change::Applied(object) => {
                self.watched = self.watched.max(object.meta.version);
                self.put(object);
            }
            Change::Deleted(meta) => {
                self.watched = self.watched.max(meta.version);
                self.gone.remove(&meta.uid);
                if self.meta(&meta.key).is_some_and(|known| known.uid == meta.uid) {
                    self.remove(&meta.key);
                }
            }
            Change::Listing => self.listing = Listing { long_gone: self.gone.clone(), ..Listing::default() },
            Change::Found(object) => self.find(object),
            Change::Listed => {
                self.set_served(true);
                self.finish_list();
            }
            // The rows stay: a missing definition never means that there are no addresses.
            Change::Unserved => self.set_served(false),
            Change::Fetched(object) if object.meta.version > self.watched => self.put(object),
            Change::Fetched(_) => {}
            Change::Gone(key, uid) => {
                if self.meta(&key).is_some_and(|known| known.uid == uid) {
                    self.remove(&key);
                    self.gone.insert(uid);
                }
            }
        }
    }

    fn meta(&self, key: &Key) -> Option<&Meta> {
        self.undecodable.get(key).or_else(|| self.rows.get(key).map(|row| &row.meta))
    }

    fn contradicts(&self, Observed { meta, body }: &Observed) -> bool {
        let row = self.rows.get(&meta.key).filter(|row| row.meta.version == meta.version);
        row.is_some_and(|row| {
            let record = body.as_ref().ok().and_then(|body| body.downcast_ref::<T>());
            let has_same_meta =
                if T::KEEPS_OWNERS { row.meta == *meta } else { row.meta.deleting == meta.deleting };
            !has_same_meta || record != Some(&*row.record)
        })
    }

    fn forget_versions(&mut self) {
        let known = self.rows.values_mut().map(|row| &mut row.meta).chain(self.undecodable.values_mut());
        known.for_each(|meta| meta.version = 0);
        (self.watched, self.gone, self.listing) = Default::default();
    }
}
