//! Classes, addresses and claims.

use std::{net::IpAddr, time::Duration};

use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::core::Selector;
use mooring_api::{
    Family, Reason,
    address::{AddressPhase, Association, BOUND, IPAddress, IPAddressStatus, ReclaimPolicy},
    claim::{ClaimFamily, ClaimPhase, IPAddressClaim, IPAddressClaimStatus},
    class::{ACCEPTED, Allowance, Delivery, IPAddressClass, IPAddressClassStatus},
    condition::{self, Condition},
    filter::PortRange,
    keys::{BUILT_IN_PROVISIONER, LOAD_BALANCER_CLASS, annotation, finalizer},
    record,
    restrictions::{Limits, Overrides},
    routed::{Allocation, PREFIX_LENGTHS},
};

use super::{
    Flag, Index, Key, Link, Meta, Parameters, Record, Row, Service, audit::Fact, flag, meta::annotation, word,
};

/// An allowance: the namespaces that it covers, and the most that each may hold.
type Share = (Result<Selector, String>, Option<u32>);

#[derive(educe::Educe)]
#[educe(PartialEq)]
pub(crate) struct Class {
    pub provisioner: String,
    pub delivery: Delivery,
    pub reclaim_policy: ReclaimPolicy,
    pub release_delay: Option<Duration>,
    /// Absent for another's provisioner.
    pub parameters: Option<Result<Parameters, String>>,
    pub allowances: Option<Vec<Share>>,
    pub blocked_outbound_ports: Vec<PortRange>,
    pub limits: Limits,
    pub is_default: Flag,
    pub is_auto_claim: Flag,
    /// The status without `lastAddresses`, which changes at every allocation.
    pub status: IPAddressClassStatus,
    #[educe(PartialEq(ignore))]
    pub last_addresses: Vec<IpAddr>,
}

impl Record for Class {
    type Object = IPAddressClass;

    fn parse(IPAddressClass { metadata, spec, status }: IPAddressClass) -> Self {
        let mut status = status.unwrap_or_default();
        let allowance = |entry: Allowance| {
            let selector = Selector::try_from(entry.namespace_selector.unwrap_or_default());
            (selector.map_err(|error| error.0), entry.max_addresses)
        };
        let delay = spec.release_delay.filter(|delay| !delay.is_negative()).map(Duration::from);
        Self {
            parameters: Parameters::parse(&spec.provisioner, spec.delivery, spec.parameters),
            delivery: spec.delivery,
            provisioner: spec.provisioner,
            reclaim_policy: spec.reclaim_policy,
            release_delay: delay.filter(|delay| !delay.is_zero()),
            allowances: spec.allowances.map(|entries| entries.into_iter().map(allowance).collect()),
            blocked_outbound_ports: spec.blocked_outbound_ports,
            limits: spec.limits,
            is_default: flag(annotation(&metadata, annotation::DEFAULT_CLASS)),
            is_auto_claim: flag(annotation(&metadata, annotation::AUTO_CLAIM_CLASS)),
            last_addresses: std::mem::take(&mut status.last_addresses),
            status,
        }
    }
}

impl Row<Class> {
    /// The provisioner's verdict on the present generation, if it has given one.
    pub(crate) fn verdict(&self) -> Option<&Condition> {
        condition::find(&self.status.conditions, ACCEPTED)
            .filter(|verdict| verdict.observed_generation == self.meta.generation)
    }

    pub(crate) fn is_accepted(&self) -> bool {
        self.verdict().is_some_and(|verdict| verdict.status == "True")
    }

    pub(crate) fn is_refused(&self) -> bool {
        self.verdict().is_some_and(|verdict| verdict.status != "True")
    }

    /// Whether the provisioner's last verdict was for it, even if the class has been edited since.
    pub(crate) fn was_accepted(&self) -> bool {
        condition::is_true(&self.status.conditions, ACCEPTED)
    }

    /// The `loadBalancerClass` for a new Service. With none, ServiceLB or a cloud's controller would take it too.
    pub(crate) fn preferred_load_balancer_class(&self) -> &str {
        match &*self.status.load_balancer_class {
            "" if self.provisioner == BUILT_IN_PROVISIONER => LOAD_BALANCER_CLASS,
            named => named,
        }
    }

    pub(crate) fn suits(&self, service: &Service) -> bool {
        [self.status.load_balancer_class.as_str(), self.preferred_load_balancer_class()]
            .contains(&service.load_balancer_class.as_str())
    }

    /// Whether a Service that has one of its addresses may keep it. A Service's `loadBalancerClass` cannot
    /// follow an edit of the class, and only an allocator needs it to.
    pub(crate) fn keeps(&self, service: &Service) -> bool {
        let is_anothers = !["", LOAD_BALANCER_CLASS].contains(&service.load_balancer_class.as_str());
        self.suits(service)
            || (self.provisioner == BUILT_IN_PROVISIONER && service.is_marked() && !is_anothers)
    }

    pub(crate) fn valid_parameters(&self) -> Option<&Parameters> {
        self.parameters.as_ref()?.as_ref().ok()
    }

    /// What it would give out at `ip`.
    pub(crate) fn allocation_at(&self, ip: IpAddr) -> Allocation {
        match self.valid_parameters() {
            Some(Parameters::BuiltIn(parameters)) => Allocation::new(ip, parameters.ipv6_prefix_length),
            _ => ip.into(),
        }
    }

    /// Whether a Service may have its addresses in a family that the cluster lacks. No allocator would give it those.
    pub(crate) fn needs_no_family(&self) -> bool {
        self.delivery.is_routed() && self.provisioner == BUILT_IN_PROVISIONER
    }
}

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

pub(super) fn recorded_uid(metadata: &ObjectMeta) -> Option<String> {
    word(annotation(metadata, annotation::UID))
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
