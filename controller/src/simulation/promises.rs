//! What every history must keep true.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use itertools::Itertools;
use mooring_api::{Family, attachment::AttachmentPhase, claim::ClaimPhase, keys::annotation};

use super::{
    objects::{Saved, V4},
    store::{Store, Stored},
};
use crate::index::{Address, Attachment, Claim, Key, Kind, Meta, NatMap, Service};

/// What the history has shown so far. It goes back with the store.
#[derive(Clone, Default)]
pub(super) struct Memory {
    /// The address of each family that a claim or an attachment, by UID, must keep or do without.
    had: BTreeMap<(String, Family), IpAddr>,
    /// The claims, by UID, that may show an address which is not theirs until a controller notices.
    excused: BTreeSet<(String, IpAddr)>,
}

#[derive(Default)]
pub(super) struct Promises {
    allowance: usize,
    pub has_one_leader: bool,
    pub memory: Memory,
    /// An admin's restore passes over allowances, as may a controller that has missed a rollback.
    may_exceed: bool,
    has_rolled_back: bool,
    /// What the nodes still serve, and for which namespace.
    stranded: Vec<(IpAddr, String)>,
    /// Those of them that no other namespace had when the last controller learnt of them.
    fenced: Vec<(IpAddr, String)>,
}

impl Promises {
    pub(super) fn new(allowance: usize, has_one_leader: bool) -> Self {
        Self { allowance, has_one_leader, ..Self::default() }
    }

    /// An admin is about to tear an object away.
    pub(super) fn excuse_loss(&mut self, store: &Store, kind: Kind, key: &Key) {
        let torn = store.parsed::<Address>().filter(|(meta, _)| kind == Kind::Address && meta.key == *key);
        self.memory.excused.extend(torn.map(|(_, it)| (it.claim_uid.clone(), it.ip.clone().unwrap())));
    }

    /// A tenant is about to edit a record. That frees it of any address but one that a claim shows.
    pub(super) fn note_consent(&mut self, store: &Store, kind: Kind, key: &Key) {
        self.check(store);
        let uid = &store.get(kind, key).expect("an object to edit").observed.meta.uid;
        let claim = store.parsed::<Claim>().find(|(meta, _)| meta.uid == *uid);
        self.memory.had.retain(|(holder, _), ip| holder != uid || claim.is_some_and(|(_, it)| it.shows(*ip)));
    }

    /// The restored object has a new UID, and must keep what its backup both showed and recorded.
    pub(super) fn note_restored(&mut self, store: &Store, saved: &Saved) {
        let uid = &store.get(saved.kind, &saved.key).expect("a restored object").observed.meta.uid;
        let list = |text: &serde_json::Value| {
            text.as_str().unwrap_or_default().split(['=', ',']).flat_map(str::parse).collect::<Vec<IpAddr>>()
        };
        let recorded =
            mooring_api::record::read(&serde_json::from_value(saved.object["metadata"].clone()).unwrap());
        for ip in list(&saved.object["status"]["addressList"]) {
            self.memory.excused.insert((uid.clone(), ip));
            if recorded.contains(&ip) {
                self.memory.had.insert((uid.clone(), Family::of(ip)), ip);
            }
        }
        self.may_exceed |= saved.kind == Kind::Address;
        self.fenced.clear();
    }

    pub(super) fn note_rollback(&mut self, stranded: Vec<(IpAddr, String)>, mut memory: Memory) {
        // A write that tells of a loss since the snapshot may still be on its way.
        memory.excused.append(&mut self.memory.excused);
        (self.may_exceed, self.has_rolled_back) = (true, true);
        (self.stranded, self.memory) = (stranded, memory);
    }

    /// Every controller has listed everything again.
    pub(super) fn note_recovery(&mut self, store: &Store) {
        let is_taken = |ip, namespace: &str| {
            store.parsed::<Claim>().any(|(meta, claim)| {
                let is_bound = |(_, it): (_, &Address)| {
                    it.ip == Ok(ip) && it.claim_uid == meta.uid && it.provisional.is_none()
                };
                meta.key.namespace() != namespace && (claim.shows(ip) || store.parsed().any(is_bound))
            })
        };
        self.fenced =
            self.stranded.iter().filter(|(ip, namespace)| !is_taken(*ip, namespace)).cloned().collect();
    }

    pub(super) fn lift_fence(&mut self) {
        self.fenced.clear();
    }

    /// What must hold after every request.
    pub(super) fn check(&mut self, store: &Store) {
        store.check_routes();
        let addresses = store.parsed::<Address>().map(|(_, address)| address).collect_vec();
        assert!(
            addresses.iter().map(|address| address.ip.as_ref().ok()).all_unique(),
            "an address has two holders: it is in the ledger twice"
        );
        for (meta, claim) in store.parsed::<Claim>().filter(|(meta, _)| !meta.deleting) {
            self.check_claim(meta, claim, &addresses);
        }
        for (meta, attachment) in store.parsed::<Attachment>() {
            let is_attached = attachment.status.phase == Some(AttachmentPhase::Attached);
            for ip in attachment.status.addresses.iter().filter(|_| is_attached).flat_map(|it| it.parse()) {
                let id = (meta.uid.clone(), Family::of(ip));
                assert_eq!(
                    *self.memory.had.get(&id).unwrap_or(&ip),
                    ip,
                    "attachment {} changed its address",
                    meta.key
                );
                self.memory.had.extend(attachment.recorded_addresses.contains(&ip).then_some((id, ip)));
            }
        }
        let committed = addresses
            .iter()
            .filter(|address| address.provisional.is_none())
            .filter_map(|address| address.claim.as_ref());
        let held = committed.counts_by(Key::namespace);
        let is_within = held.values().all(|&count| count <= self.allowance);
        assert!(is_within || self.may_exceed, "an allowance is exceeded: {held:?}");
        if self.has_one_leader && !self.has_rolled_back {
            check_one_namespace_is_served(store);
        }
    }

    fn check_claim(&mut self, meta: &Meta, claim: &Claim, addresses: &[&Address]) {
        let Memory { had, excused } = &mut self.memory;
        let is_excused = |ip| excused.contains(&(meta.uid.clone(), ip));
        for family in Family::ALL {
            let id = (meta.uid.clone(), family);
            let Some((_, ip)) = claim.published().find(|&(_, ip)| Family::of(ip) == family) else {
                let Some(&before) = had.get(&id) else { continue };
                assert!(is_excused(before), "claim {} lost {before}, which nobody tore away", meta.key);
                continue;
            };
            assert_eq!(*had.entry(id).or_insert(ip), ip, "claim {} changed its address", meta.key);
            assert!(
                addresses.iter().any(|it| it.ip == Ok(ip) && it.claim_uid == meta.uid) || is_excused(ip),
                "an address has two holders: claim {} shows {ip}, which is not bound to it",
                meta.key
            );
            assert!(
                !self.fenced.iter().any(|(fenced, owner)| *fenced == ip && owner != meta.key.namespace()),
                "an address has two holders: claim {} got {ip}, which a node serves for another",
                meta.key
            );
        }
    }

    /// What must hold once nothing is left to do.
    pub(super) fn check_settled(&self, store: &Store) {
        check_one_namespace_is_served(store);
        store.check_settled_routes();
        let addresses = store.parsed::<Address>().collect_vec();
        for (meta, address) in &addresses {
            assert!(address.provisional.is_none(), "{} stays provisional", meta.key);
            let holder = store.parsed::<Claim>().find(|(claim, _)| claim.uid == address.claim_uid);
            assert!(!meta.deleting || holder.is_some(), "{} is never deleted", meta.key);
            assert!(
                address.is_released()
                    || holder.is_none_or(|(_, claim)| claim.published().any(|(key, _)| key == meta.key)),
                "{} is a surplus",
                meta.key
            );
        }
        let taken = addresses
            .iter()
            .filter_map(|(_, address)| Some((address.family()?, address.claim.as_ref()?.namespace())))
            .collect_vec();
        for (meta, claim) in store.parsed::<Claim>() {
            assert!(!meta.deleting, "claim {} is never deleted", meta.key);
            for (key, ip) in claim.published() {
                let is_own =
                    addresses.iter().any(|(it, address)| it.key == key && address.claim_uid == meta.uid);
                assert!(is_own, "an address has two holders: claim {} goes on showing {ip}", meta.key);
            }
            let wanted = claim.family.families().iter();
            let missing = wanted
                .filter_map(|&family| claim.expected(family))
                .filter(|&ip| !claim.shows(ip))
                .collect_vec();
            assert!(
                missing.is_empty() || claim.status.phase == Some(ClaimPhase::Lost),
                "claim {} hides its loss",
                meta.key
            );
            let is_left = |ip: &IpAddr| {
                let address = addresses.iter().find(|(_, address)| address.ip == Ok(*ip));
                address.is_some_and(|(_, it)| it.is_released() && it.claim.as_ref() == Some(&meta.key))
            };
            assert!(
                self.may_exceed || !missing.iter().any(is_left),
                "claim {} does not take its address back",
                meta.key
            );
            let held = taken.iter().filter(|(_, namespace)| *namespace == meta.key.namespace()).count();
            let is_full = |family, size| taken.iter().filter(|(of, _)| *of == family).count() == size;
            let has_excuse = !missing.is_empty()
                || held + claim.vacancies() > self.allowance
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
            // A user keeps the one address that it has of a claim that lacks another.
            let least = usize::from(
                claim.is_bound() && claim.published_in(Family::IPv4).is_some() && !shown.is_empty(),
            );
            let most = usize::from(!claim.status.addresses.is_empty());
            let users = shown.iter().filter(|&&shows| shows).count();
            assert!((least..=most).contains(&users), "claim {} has {users} users", meta.key);
        }
        for (meta, service) in store.parsed::<Service>() {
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
        let shown = store
            .parsed::<Service>()
            .flat_map(|(meta, service)| service.ingress.iter().map(|&ip| (ip, &meta.uid)));
        let served = store
            .parsed::<NatMap>()
            .flat_map(|(_, map)| &map.spec.addresses)
            .map(|entry| (entry.address, &entry.service.uid));
        assert_eq!(
            shown.collect::<BTreeSet<_>>(),
            served.collect(),
            "the nodes serve what the Services show"
        );
        for (meta, _) in store.parsed::<Attachment>() {
            let is_its = |other: &Meta| {
                other.key.namespace() == meta.key.namespace()
                    && other.controller().is_some_and(|owner| owner.uid == meta.uid)
            };
            let made = [Kind::Claim, Kind::Service]
                .map(|kind| store.all(kind).filter(|it| is_its(&it.observed.meta)).count());
            assert!(made <= [1, 1] && made[1] <= 1, "attachment {} keeps duplicates", meta.key);
        }
    }
}

fn check_one_namespace_is_served(store: &Store) {
    let listed = store.parsed::<NatMap>().flat_map(|(_, NatMap { spec, .. })| {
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
