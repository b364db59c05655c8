//! What every history must keep true.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use itertools::Itertools;
use mooring_api::{Family, keys::annotation};

use super::{
    histories::V4,
    store::{Store, Stored},
};
use crate::index::{Address, Attachment, Claim, Key, Kind, Meta, NatMap, Record, Service};

fn parsed<T: Record>(store: &Store) -> impl Iterator<Item = (&Meta, &T)> {
    store.all(T::KIND).map(|Stored { observed, .. }| {
        (&observed.meta, observed.body.as_ref().unwrap().downcast_ref().unwrap())
    })
}

pub(super) struct Promises {
    allowance: usize,
    pub has_one_leader: bool,
    /// What each claim, by UID, has shown for each family.
    shown: BTreeMap<(String, Family), IpAddr>,
}

impl Promises {
    pub(super) fn new(allowance: usize, has_one_leader: bool) -> Self {
        Self { allowance, has_one_leader, shown: BTreeMap::new() }
    }

    /// What must hold after every request.
    pub(super) fn check(&mut self, store: &Store) {
        let addresses = parsed::<Address>(store).map(|(_, address)| address).collect_vec();
        assert!(
            addresses.iter().map(|address| address.ip.as_ref().ok()).all_unique(),
            "an address has two holders: it is in the ledger twice"
        );
        for (meta, claim) in parsed::<Claim>(store).filter(|(meta, _)| !meta.deleting) {
            for family in Family::ALL {
                let ip = claim.published().map(|(_, ip)| ip).find(|&ip| Family::of(ip) == family);
                let before = match ip {
                    Some(ip) => Some(*self.shown.entry((meta.uid.clone(), family)).or_insert(ip)),
                    None => self.shown.get(&(meta.uid.clone(), family)).copied(),
                };
                assert_eq!(ip, before, "claim {} changed its address", meta.key);
                let is_own = |ip| {
                    addresses.iter().any(|address| address.ip == Ok(ip) && address.claim_uid == meta.uid)
                };
                assert!(
                    ip.is_none_or(is_own),
                    "an address has two holders: claim {} shows {ip:?}, which is not bound to it",
                    meta.key
                );
            }
        }
        let committed = addresses
            .iter()
            .filter(|address| address.provisional.is_none())
            .filter_map(|address| address.claim.as_ref());
        let held = committed.counts_by(Key::namespace);
        assert!(held.values().all(|&count| count <= self.allowance), "an allowance is exceeded: {held:?}");
        if self.has_one_leader {
            check_one_namespace_is_served(store);
        }
    }

    /// What must hold once nothing is left to do.
    pub(super) fn check_settled(&self, store: &Store) {
        check_one_namespace_is_served(store);
        let addresses = parsed::<Address>(store).collect_vec();
        for (meta, address) in &addresses {
            assert!(address.provisional.is_none(), "{} stays provisional", meta.key);
            let holder = parsed::<Claim>(store).find(|(claim, _)| claim.uid == address.claim_uid);
            assert!(!meta.deleting || holder.is_some(), "{} is never deleted", meta.key);
            assert!(
                holder.is_none_or(|(_, claim)| claim.published().any(|(key, _)| key == meta.key)),
                "{} is a surplus",
                meta.key
            );
        }
        let taken = addresses
            .iter()
            .filter_map(|(_, address)| Some((address.family()?, address.claim.as_ref()?.namespace())))
            .collect_vec();
        for (meta, claim) in parsed::<Claim>(store) {
            assert!(!meta.deleting, "claim {} is never deleted", meta.key);
            let held = taken.iter().filter(|(_, namespace)| *namespace == meta.key.namespace()).count();
            let is_full = |family, size| taken.iter().filter(|(of, _)| *of == family).count() == size;
            let has_excuse = held + claim.vacancies() > self.allowance
                || is_full(Family::IPv4, V4.len())
                || is_full(Family::IPv6, 2);
            assert!(
                claim.is_bound() || has_excuse,
                "claim {} waits for nothing: {:?}",
                meta.key,
                claim.status
            );

            let names_it = |it: &&Stored| {
                it.observed.meta.key.namespace() == meta.key.namespace()
                    && it.object["metadata"]["annotations"][annotation::CLAIM] == meta.key.name()
            };
            let shows = |service: &Stored| service.object["status"]["loadBalancer"]["ingress"][0].is_object();
            let mut shown = store.all(Kind::Service).filter(names_it).map(shows).collect_vec();
            for gateway in store.all(Kind::Gateway).filter(names_it) {
                let uid = &gateway.observed.meta.uid;
                let is_its =
                    |it: &&Stored| it.observed.meta.controller().is_some_and(|owner| owner.uid == *uid);
                let services = store.all(Kind::Service).filter(is_its).map(shows).collect_vec();
                // Of several, one may keep what it had.
                shown.extend(services.iter().filter(|&&shows| shows || services.len() == 1));
            }
            let expected = usize::from(claim.is_bound() && !shown.is_empty());
            assert_eq!(
                shown.iter().filter(|&&shows| shows).count(),
                expected,
                "the users of claim {}",
                meta.key
            );
        }
        for (meta, service) in parsed::<Service>(store) {
            for &ip in &service.ingress {
                let address = addresses.iter().find(|(_, address)| address.ip == Ok(ip));
                let user = address.and_then(|(_, address)| address.user());
                let name = meta
                    .controller()
                    .filter(|it| it.kind == "Gateway")
                    .map_or(meta.key.name(), |it| &it.name);
                assert_eq!(user, Some(meta.key.sibling(name)), "the user of {ip}");
            }
        }
        let shown = parsed::<Service>(store)
            .flat_map(|(meta, service)| service.ingress.iter().map(|&ip| (ip, &meta.uid)));
        let served = parsed::<NatMap>(store)
            .flat_map(|(_, map)| &map.spec.addresses)
            .map(|entry| (entry.address, &entry.service.uid));
        assert_eq!(
            shown.collect::<BTreeSet<_>>(),
            served.collect(),
            "the nodes serve what the Services show"
        );
        for (meta, _) in parsed::<Attachment>(store) {
            let is_its = |other: &Meta| other.controller().is_some_and(|owner| owner.uid == meta.uid);
            let made = [Kind::Claim, Kind::Service]
                .map(|kind| store.all(kind).filter(|it| is_its(&it.observed.meta)).count());
            assert!(made <= [1, 1] && made[1] <= 1, "attachment {} keeps duplicates", meta.key);
        }
    }
}

fn check_one_namespace_is_served(store: &Store) {
    let listed = parsed::<NatMap>(store).flat_map(|(_, NatMap { spec, .. })| {
        let ips = spec
            .addresses
            .iter()
            .map(|entry| entry.address)
            .chain(spec.withdrawing.iter().map(|it| it.address));
        ips.map(|ip| (ip, &spec.workload.namespace))
    });
    assert!(
        listed.unique().map(|(ip, _)| ip).all_unique(),
        "an address has two holders: NATMaps of two namespaces list it"
    );
}
