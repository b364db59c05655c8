//! Where a claim's next address comes from.

use std::net::IpAddr;

use mooring_api::{Family, Reason};

use super::{
    allowance, choice,
    reclaim::{is_awaited, is_resting},
    restore, vacant_families,
};
use crate::{
    decision::{Context, Problem},
    index::{Address, Claim, Class, Link, Provisioner, Row, Service},
    provisioners::{self, is_placeholder},
};

/// Once this many resting addresses of a namespace are still expected, its next claim takes one all the same.
/// Otherwise Services that name deleted claims could set a whole class aside.
const AWAITED_LIMIT: usize = 4;

#[derive(Clone, Copy)]
pub(super) enum Supply<'a> {
    /// An address that the claim's own namespace has given up.
    Resting(&'a Row<Address>),
    Available(&'a Row<Address>),
    /// One with no IPAddress, which a node still serves for the namespace after a rollback.
    Stranded(IpAddr),
    /// Whichever the provisioner chooses.
    New,
    /// The claim must wait, as for one address in particular.
    Nothing,
}

/// The supply for each of a claim's vacant families.
pub(super) type Supplies<'a> = Vec<(Family, Supply<'a>)>;

/// Fails if the namespace's allowance has no room for them.
pub(super) fn of<'a>(
    cx: &Context<'a>,
    claim: &Row<Claim>,
    class: &Row<Class>,
) -> Result<Supplies<'a>, Problem> {
    let supply = |family| (family, Search { cx, claim, class, family }.run());
    let supplies: Supplies = vacant_families(cx.index, claim).into_iter().map(supply).collect();
    let new = supplies.iter().filter(|(_, supply)| !matches!(supply, Supply::Resting(_))).count();
    allowance::allow(cx, class, claim, supplies.len(), new).map(|()| supplies)
}

struct Search<'a, 'b> {
    cx: &'b Context<'a>,
    claim: &'b Row<Claim>,
    class: &'b Row<Class>,
    family: Family,
}

impl<'a> Search<'a, '_> {
    fn run(&self) -> Supply<'a> {
        let Self { cx, claim, class, family } = *self;
        if cx.index.is_surveying() {
            return Supply::Nothing;
        }
        // Another's ledger knows nothing of records or of resting.
        if !cx.settings.ledger {
            return self.stranded().or_else(|| self.available()).unwrap_or(Supply::New);
        }
        let named = || self.offer(cx.index.addresses.named(&claim.address_name)?);
        if let Some(ip) = claim.expected(family) {
            let own = cx.index.address_of(ip).filter(|address| address.is_of(self.namespace()));
            let found =
                own.and_then(|address| self.offer(address)).or_else(named).or_else(|| self.stranded());
            return found.unwrap_or(Supply::Nothing);
        }
        if !claim.address_name.is_empty() {
            return named().unwrap_or(Supply::Nothing);
        }
        let namesakes = || cx.index.addresses.linked(&Link::Claim(claim.meta.key.clone()));
        let is_being_released = |address: &Row<Address>| {
            matches!(address.ledger_reason(), None | Some(Reason::Bound))
                && address.family() == Some(family)
                && address.provisional.is_none()
                && !address.meta.deleting
        };
        let is_early =
            restore::awaits_address(cx, claim).is_some() && !namesakes().any(|it| self.offer(it).is_some());
        if is_early || namesakes().any(is_being_released) {
            return Supply::Nothing;
        }
        let minted = claim.attachment_uid.as_ref().and(Link::minted_like(&claim.meta.key));
        let mut namesakes = namesakes().chain(minted.iter().flat_map(|link| cx.index.addresses.linked(link)));
        let has_room = || allowance::has_room(cx, class, self.namespace(), 1);
        (namesakes.find_map(|address| self.offer(address)))
            .or_else(|| self.stranded().filter(|_| has_room()))
            .or_else(|| self.resting())
            .or_else(|| self.available())
            .unwrap_or(Supply::New)
    }

    fn namespace(&self) -> &str {
        self.claim.meta.key.namespace()
    }

    /// One that something still expects is taken only for want of any other.
    fn resting(&self) -> Option<Supply<'a>> {
        let link = Link::Resting(self.claim.meta.key.sibling(self.class.meta.key.name()), self.family);
        let all = || self.cx.index.addresses.linked(&link);
        let unexpected = all().filter(|address| !is_awaited(self.cx, address)).find_map(|it| self.offer(it));
        unexpected.or_else(|| {
            let awaited: Vec<_> = all().filter_map(|it| self.offer(it)).take(AWAITED_LIMIT).collect();
            let has_other = || {
                allowance::has_room(self.cx, self.class, self.namespace(), self.claim.vacancies())
                    && (self.available().is_some()
                        || choice::obstacle(self.cx, self.class, self.family).is_none())
            };
            awaited.first().copied().filter(|_| awaited.len() == AWAITED_LIMIT || !has_other())
        })
    }

    fn available(&self) -> Option<Supply<'a>> {
        let link = Link::Available(self.class.meta.key.clone(), self.family);
        self.cx.index.addresses.linked(&link).find_map(|address| self.offer(address))
    }

    fn stranded(&self) -> Option<Supply<'a>> {
        let Self { cx, class, .. } = *self;
        let parameters =
            Provisioner::of(cx, class).and(class.valid_parameters()).filter(|_| !class.meta.deleting);
        let can_be_made = |ip| {
            parameters.is_some_and(|it| it.blocks(cx).iter().any(|block| block.gives(ip)))
                && provisioners::reservation(cx, ip).is_none()
                && !cx.index.is_stranded_elsewhere(ip, self.namespace())
                && self.is_unused_by_others(ip)
        };
        cx.index.stranded_in(self.namespace()).filter(|&ip| self.suits(ip)).find_map(|ip| {
            match cx.index.address_of(ip) {
                Some(address) => self.offer(address),
                None => can_be_made(ip).then_some(Supply::Stranded(ip)),
            }
        })
    }

    fn suits(&self, ip: IpAddr) -> bool {
        Family::of(ip) == self.family
            && self.claim.expected(self.family).is_none_or(|expected| expected == ip)
    }

    /// The address, if the claim may take it.
    fn offer(&self, address: &'a Row<Address>) -> Option<Supply<'a>> {
        let Self { cx, class, .. } = *self;
        let ip = *address.ip.as_ref().ok().filter(|&&ip| self.suits(ip))?;
        let is_open = !class.meta.deleting && (class.is_accepted() || Provisioner::of(cx, class).is_none());
        let is_restored =
            self.claim.recorded.contains(&ip) && address.claim.as_ref() == Some(&self.claim.meta.key);
        let is_fit = is_open
            && address.class == class.meta.key
            && (address.suspended.is_none() || is_restored)
            && !address.is_lost()
            && provisioners::withheld(cx, address).is_none()
            && !cx.index.is_stranded_elsewhere(ip, self.namespace());
        if !is_fit {
            None
        } else if address.is_available() {
            (address.user().is_none() && self.is_unused_by_others(ip)).then_some(Supply::Available(address))
        } else {
            let is_free = cx.settings.ledger && is_resting(cx, address) && !address.is_held();
            (is_free && address.is_of(self.namespace())).then_some(Supply::Resting(address))
        }
    }

    fn is_unused_by_others(&self, ip: IpAddr) -> bool {
        let cx @ Context { index, .. } = self.cx;
        let link = Link::Ip(ip);
        let is_anothers = |service: &Row<Service>| {
            service.meta.key.namespace() != self.namespace() && !is_placeholder(cx, service)
        };
        // Another's provisioner may park its idle addresses on Services that we cannot recognise.
        let is_shown =
            Provisioner::of(cx, self.class).is_some() && index.services.linked(&link).any(is_anothers);
        !is_shown
            && !index.services.linked(&Link::ExternalIp(ip)).any(is_anothers)
            && !index.claims.linked(&link).any(|claim| claim.shows(ip))
            && index.nat_maps.linked(&link).all(|map| map.spec.workload.namespace == self.namespace())
    }
}
