//! IPAddresses, and finding them by IP.

use std::net::IpAddr;

use ipnet::IpNet;
use mooring_api::{
    Family, Reason,
    address::{AddressPhase, Association, BOUND, IPAddress, IPAddressStatus, ReclaimPolicy},
    condition,
    keys::{annotation, finalizer},
    restrictions::Overrides,
    routed::{Allocation, PREFIX_LENGTHS},
};

use super::{Claim, Class, recorded_uid};
use crate::index::{Flag, Index, Key, Link, Meta, Record, Row, audit::Fact, flag, meta::annotation};

/// How a provisional address came to its claim, which says how to undo that.
#[derive(Clone, Copy, PartialEq, strum::Display, strum::EnumString)]
pub(crate) enum Draw {
    Created,
    Matched,
}

#[derive(PartialEq)]
pub(crate) struct Address {
    /// Of a prefix, the first.
    pub ip: Result<IpAddr, String>,
    pub prefix_length: Option<u8>,
    pub class: Key,
    pub reclaim_policy: ReclaimPolicy,
    pub claim: Option<Key>,
    /// Empty while pre-bound.
    pub claim_uid: String,
    /// The UIDs that a restored claim has had, newest first, with commas between.
    restored_uids: Option<String>,
    /// Whether the ledger has seen it with its claim, or has given up waiting for that.
    pub is_known: bool,
    /// Whether it rests after a minted claim.
    pub is_minted: bool,
    pub is_from_class: bool,
    pub provisional: Option<Draw>,
    pub held: Flag,
    pub suspended: Option<String>,
    pub is_blackholed: bool,
    pub overrides: Option<Box<Overrides>>,
    pub status: IPAddressStatus,
}

impl Record for Address {
    type Object = IPAddress;

    fn parse(IPAddress { metadata, spec, status }: IPAddress) -> Self {
        let allocation = spec.address.parse::<Allocation>().map_err(|error| error.to_string());
        let suspended = annotation(&metadata, annotation::SUSPENDED).map(String::from);
        Self {
            prefix_length: allocation.as_ref().ok().and_then(|it| it.prefix_length()),
            ip: allocation.map(Allocation::first),
            class: Key::cluster(&spec.class_name),
            reclaim_policy: spec.reclaim_policy,
            claim: spec.claim_ref.as_ref().map(|claim| Key::new(&claim.namespace, &claim.name)),
            claim_uid: spec.claim_ref.map(|claim| claim.uid).unwrap_or_default(),
            restored_uids: recorded_uid(&metadata),
            is_known: annotation(&metadata, annotation::ADDRESS_UID)
                .is_some_and(|uid| Some(uid) == metadata.uid.as_deref()),
            is_minted: annotation(&metadata, annotation::MINTED) == Some("true"),
            is_from_class: spec.source.from_class.is_some(),
            provisional: annotation(&metadata, annotation::PROVISIONAL).and_then(|draw| draw.parse().ok()),
            held: flag(annotation(&metadata, annotation::HELD)),
            is_blackholed: suspended.is_some()
                && flag(annotation(&metadata, annotation::BLACKHOLE)) == Ok(Some(true)),
            suspended,
            overrides: spec.overrides.map(Box::new),
            status: status.unwrap_or_default(),
        }
    }

    fn links(&self, meta: &Meta) -> Vec<Link> {
        let mut links = vec![Link::Class(self.class.clone())];
        let Ok(ip) = self.ip else { return links };
        links.push(Link::Ip(ip));
        links.extend(self.suspended.is_some().then_some(Link::Suspended));
        match &self.claim {
            Some(claim) => {
                links.push(Link::Claim(claim.clone()));
                if !(meta.deleting && self.provisional.is_some()) {
                    links.push(Link::Allowance(claim.sibling(self.class.name())));
                }
                if self.is_released() && !meta.deleting && self.is_known && !self.claim_uid.is_empty() {
                    links.push(Link::Resting(claim.sibling(self.class.name()), Family::of(ip)));
                    links.extend(Link::minted_like(claim).filter(|_| self.is_minted));
                }
            }
            None if self.status.phase == Some(AddressPhase::Available) && !meta.deleting => {
                links.push(Link::Available(self.class.clone(), Family::of(ip)));
            }
            None => {}
        }
        links
    }

    fn facts(&self) -> Vec<Fact> {
        Fact::of_address(self)
    }
}

impl Address {
    pub(crate) fn allocation(&self) -> Option<Allocation> {
        Some(Allocation::new(*self.ip.as_ref().ok()?, self.prefix_length))
    }

    /// Whether the ledger has yet to look at it, or has set it aside.
    pub(crate) fn is_unaccepted(&self) -> bool {
        matches!(self.ledger_reason(), None | Some(Reason::Pending))
    }

    pub(crate) fn family(&self) -> Option<Family> {
        self.ip.as_ref().ok().copied().map(Family::of)
    }

    /// Its claim's UID, then those that the claim had before each restore.
    pub(crate) fn claim_uids(&self) -> impl Iterator<Item = &str> {
        let is_this_claims = |uids: &&str| uids.split(',').next() == Some(&self.claim_uid);
        self.restored_uids.as_deref().filter(is_this_claims).unwrap_or(&self.claim_uid).split(',')
    }

    /// Whether it names a claim of this namespace.
    pub(crate) fn is_of(&self, namespace: &str) -> bool {
        self.claim.as_ref().is_some_and(|claim| claim.namespace() == namespace)
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.status.phase == Some(AddressPhase::Lost)
    }

    pub(crate) fn is_released(&self) -> bool {
        self.ledger_reason() == Some(Reason::Released)
    }

    /// An unreadable annotation holds it too.
    pub(crate) fn is_held(&self) -> bool {
        !matches!(self.held, Ok(None | Some(false)))
    }

    /// What the ledger last said of the address, even while its phase is the provisioner's.
    pub(crate) fn ledger_reason(&self) -> Option<Reason> {
        condition::find(&self.status.conditions, BOUND)?.reason.parse().ok()
    }

    /// The Service or Gateway that uses the address.
    pub(crate) fn user(&self) -> Option<Key> {
        self.status.associated_to.as_ref().map(|user| Key::new(&user.namespace, &user.name))
    }

    pub(crate) fn is_for_gateway(&self) -> bool {
        self.status.associated_to.as_ref().is_some_and(|user| user.kind == Association::GATEWAY)
    }
}

impl Row<Address> {
    /// Whether the address is being deleted and no binding holds that up.
    pub(crate) fn is_leaving(&self) -> bool {
        self.meta.deleting && !self.meta.has_finalizer(finalizer::ADDRESS)
    }

    pub(crate) fn is_available(&self) -> bool {
        self.claim.is_none() && self.status.phase == Some(AddressPhase::Available) && !self.meta.deleting
    }

    pub(crate) fn is_bound_to(&self, claim: &Row<Claim>) -> bool {
        self.claim.as_ref() == Some(&claim.meta.key) && self.claim_uid == claim.meta.uid && !self.is_leaving()
    }
}

impl Index {
    /// The IPAddress that stands for `ip`. Of several hand-made ones, it is the one in use, else the oldest.
    pub(crate) fn address_of(&self, ip: IpAddr) -> Option<&Row<Address>> {
        self.addresses
            .linked(&Link::Ip(ip))
            .min_by_key(|address| (address.is_unaccepted(), address.meta.seniority()))
    }

    pub(crate) fn class_of(&self, ip: IpAddr) -> Option<&Row<Class>> {
        self.classes.get(&self.address_of(ip)?.class)
    }

    /// The IPAddresses of prefixes that begin before `ip` and hold it. Only those that exist wake the reader.
    pub(crate) fn prefixes_over(&self, ip: IpAddr) -> impl Iterator<Item = &Row<Address>> {
        let firsts = PREFIX_LENGTHS.filter_map(move |length| Some(IpNet::new(ip, length).ok()?.network()));
        let links = firsts.filter(move |&first| first != ip).map(Link::Ip);
        let found = links
            .filter(|link| self.addresses.peek_count(link) > 0)
            .flat_map(|link| self.addresses.linked(&link));
        found.filter(move |address| address.allocation().is_some_and(|it| it.net().contains(&ip)))
    }

    /// The IPAddresses that begin inside a prefix, after its first address. Only those that exist wake the reader.
    pub(crate) fn addresses_within(&self, prefix: IpNet) -> impl Iterator<Item = &Row<Address>> {
        let firsts = self.addresses.peek_ips_in(prefix).filter(move |&ip| ip != prefix.addr());
        firsts.flat_map(|ip| self.addresses.linked(&Link::Ip(ip)))
    }
}
