//! IPAddressClaims.

use std::net::IpAddr;

use mooring_api::{
    Family,
    claim::{ClaimFamily, ClaimPhase, IPAddressClaim, IPAddressClaimStatus},
    keys::annotation,
    record,
    routed::Allocation,
};

use super::{Address, recorded_uid};
use crate::index::{Key, Link, Meta, Record, Row, meta::annotation, word};

#[derive(PartialEq)]
pub(crate) struct Claim {
    pub class_name: String,
    pub family: ClaimFamily,
    pub address_name: String,
    pub provisioner: Option<String>,
    /// The UID that the claim's annotation records: its own, or before a restore's.
    pub recorded_uid: Option<String>,
    pub attachment_uid: Option<String>,
    /// The annotation that records its addresses, and those of them that are not a copy's.
    pub record: Option<String>,
    pub recorded: Vec<IpAddr>,
    pub status: IPAddressClaimStatus,
}

impl Record for Claim {
    type Object = IPAddressClaim;

    fn parse(IPAddressClaim { metadata, spec, status }: IPAddressClaim) -> Self {
        Self {
            class_name: spec.class_name,
            family: spec.family,
            address_name: spec.address_name,
            provisioner: annotation(&metadata, annotation::PROVISIONER).map(String::from),
            recorded_uid: recorded_uid(&metadata),
            attachment_uid: word(annotation(&metadata, annotation::ATTACHMENT_UID)),
            record: annotation(&metadata, annotation::ADDRESSES).map(String::from),
            recorded: record::read(&metadata),
            status: status.unwrap_or_default(),
        }
    }

    fn links(&self, meta: &Meta) -> Vec<Link> {
        let owner = meta.controller().map(|owner| &owner.uid).or(self.attachment_uid.as_ref());
        let class = self.class().map(|class| meta.key.sibling(class.name()));
        let waiting = class.clone().filter(|_| self.provisioner.is_some() && self.vacancies() > 0);
        let links =
            [owner.map(|uid| Link::owner(uid)), class.map(Link::ClaimsOf), waiting.map(Link::Allowance)];
        let expected = Family::ALL.map(|family| self.expected(family).map(Link::Ip));
        links.into_iter().chain(expected).flatten().collect()
    }
}

impl Claim {
    /// The class that the claim names, or else has resolved to.
    pub(crate) fn class(&self) -> Option<Key> {
        [&self.class_name, &self.status.class_name]
            .into_iter()
            .find(|name| !name.is_empty())
            .map(|name| Key::cluster(name))
    }

    pub(crate) fn is_bound(&self) -> bool {
        self.status.phase == Some(ClaimPhase::Bound)
    }

    /// The addresses that the claim's status shows, each with the key of its IPAddress.
    pub(crate) fn published(&self) -> impl Iterator<Item = (Key, IpAddr)> {
        let listed = self.status.addresses.iter();
        listed.filter_map(|entry| {
            Some((Key::cluster(&entry.name), entry.address.parse().map(Allocation::first).ok()?))
        })
    }

    /// The claim's addresses of the families that it asks for now.
    pub(crate) fn wanted_ips(&self) -> impl Iterator<Item = IpAddr> {
        self.published().map(|(_, ip)| ip).filter(|&ip| self.family.families().contains(&Family::of(ip)))
    }

    pub(crate) fn published_in(&self, family: Family) -> Option<Key> {
        self.published().find(|&(_, ip)| Family::of(ip) == family).map(|(key, _)| key)
    }

    pub(crate) fn shows(&self, ip: IpAddr) -> bool {
        self.published().any(|(_, shown)| shown == ip)
    }

    /// The address that the claim has or has had. The status, which tenants cannot write, outranks the record.
    pub(crate) fn expected(&self, family: Family) -> Option<IpAddr> {
        let mut known = self.published().map(|(_, ip)| ip).chain(self.recorded.iter().copied());
        known.find(|&ip| Family::of(ip) == family)
    }

    /// Whether holding the address would not change the claim's.
    pub(crate) fn accepts(&self, address: &Address) -> bool {
        address.ip.as_ref().is_ok_and(|&ip| self.expected(Family::of(ip)).is_none_or(|it| it == ip))
    }

    /// How many of the families asked for the status does not show.
    pub(crate) fn vacancies(&self) -> usize {
        self.family.families().iter().filter(|&&family| self.published_in(family).is_none()).count()
    }
}

impl Row<Claim> {
    /// The UID that the claim had in the backup that it was restored from.
    pub(crate) fn restored_from(&self) -> Option<&str> {
        self.recorded_uid.as_deref().filter(|uid| *uid != self.meta.uid)
    }
}
