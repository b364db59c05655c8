//! Binds claims to addresses and reclaims them, whichever provisioner serves their class.
//!
//! An address is drawn for a claim in three steps, so that two controllers that
//! draw at once can neither give the claim two nor overrun an allowance:
//!
//! 1. It is created or matched with the claim's reference, marked provisional.
//! 2. Once the watch has caught up with that write, every earlier draw is in the
//!    index. The mark is then removed, or the draw undone if it is one too many.
//! 3. The address becomes `Bound`, and the claim's status shows it. From then on it stays.
//!
//! A namespace's own resting address counts against its allowance already, and skips the first two.
//! Before the third, the claim records the address, and from then on accepts no other.

pub(crate) mod address;
pub(crate) mod allocate;
mod allowance;
mod choice;
pub(crate) mod claim;
pub(crate) mod class;
pub(crate) mod namespace;
mod phase;
mod reclaim;
pub(crate) mod restore;
mod supply;

use mooring_api::{Family, Reason};

use crate::{
    decision::Problem,
    index::{Address, Claim, Class, Index, Link, Row},
};

/// The claim's class: the one it names, else the one it resolved to before, else that of an address
/// which it records and its namespace has, else the default.
pub(crate) fn resolve_class<'a>(index: &'a Index, claim: &Row<Claim>) -> Result<&'a Row<Class>, Problem> {
    let is_own = |address: &&Row<Address>| address.is_of(claim.meta.key.namespace());
    let recorded = || claim.recorded.iter().find_map(|&ip| index.address_of(ip).filter(is_own));
    if let Some(key) = claim.class().or_else(|| Some(recorded()?.class.clone())) {
        let fix = "ask an admin for a class's name, or leave className out for the default";
        let missing =
            || Problem::new(Reason::ClassNotFound, format!("class {:?} does not exist; {fix}", key.name()));
        return index.classes.get(&key).ok_or_else(missing);
    }
    default_class(index)
}

pub(crate) fn default_class(index: &Index) -> Result<&Row<Class>, Problem> {
    let defaults: Vec<_> = index.classes.all().filter(|class| class.is_default == Ok(Some(true))).collect();
    match defaults[..] {
        [only] => Ok(only),
        [] => Err(Problem::new(
            Reason::NoDefaultClass,
            "no class is the default; set className, or have an admin mark one",
        )),
        [first, second, ..] => Err(Problem::new(
            Reason::MultipleDefaultClasses,
            format!(
                "{} and {} are both the default; set className, or have an admin unmark one",
                first.meta.key, second.meta.key
            ),
        )),
    }
}

/// The addresses that name the claim and could serve it, in order of name.
fn naming<'a>(index: &'a Index, claim: &Row<Claim>) -> impl Iterator<Item = &'a Row<Address>> + use<'a> {
    index
        .addresses
        .linked(&Link::Claim(claim.meta.key.clone()))
        .filter(|address| !is_duplicate(index, address))
}

fn is_duplicate(index: &Index, address: &Row<Address>) -> bool {
    address
        .ip
        .as_ref()
        .is_ok_and(|&ip| index.address_of(ip).is_some_and(|first| first.meta.key != address.meta.key))
        || overlapped(index, address).is_some()
}

/// What a new address lies in, or a new prefix holds, and that was there first.
fn overlapped<'a>(index: &'a Index, address: &Row<Address>) -> Option<&'a Row<Address>> {
    let own = address.allocation().filter(|_| address.is_unaccepted())?;
    let mut others = index.prefixes_over(own.first()).chain(index.addresses_within(own.net()));
    others.find(|other| !other.is_unaccepted() || other.meta.seniority() < address.meta.seniority())
}

/// Why a pre-bound address does not suit its claim, whether or not its family is vacant.
fn misfit(index: &Index, address: &Address, claim: &Row<Claim>) -> Option<String> {
    let class = claim.class().or_else(|| Some(resolve_class(index, claim).ok()?.meta.key.clone()));
    if let Some(class) = class.filter(|class| *class != address.class) {
        return Some(format!(
            "the address is of class {}, the claim of class {class}; make them agree",
            address.class
        ));
    }
    if address.ip.as_ref().is_ok_and(|&ip| index.is_stranded_elsewhere(ip, claim.meta.key.namespace())) {
        return Some("a node still serves it for another namespace; see kubectl mooring doctor".into());
    }
    let family = address.family().filter(|family| !claim.family.families().contains(family))?;
    Some(format!("the address is {family}, the claim {}; change the claim's family", claim.family))
}

/// The address that fills one family of the claim, or is about to.
fn occupant<'a>(index: &'a Index, claim: &Row<Claim>, family: Family) -> Option<&'a Row<Address>> {
    let is_coming = |address: &Row<Address>| match address.claim_uid.as_str() {
        _ if address.meta.deleting => false,
        "" => misfit(index, address, claim).is_none(),
        _ => restore::returns_to(index, address, claim),
    };
    naming(index, claim)
        .filter(|address| address.family() == Some(family) && claim.accepts(address))
        .filter(|address| address.is_bound_to(claim) || is_coming(address))
        .min_by_key(|address| {
            (!address.is_bound_to(claim), address.provisional.is_some(), address.meta.seniority())
        })
}

/// The families for which the claim needs an address to be drawn.
fn vacant_families(index: &Index, claim: &Row<Claim>) -> Vec<Family> {
    let is_vacant =
        |family: &Family| claim.published_in(*family).is_none() && occupant(index, claim, *family).is_none();
    claim.family.families().iter().copied().filter(is_vacant).collect()
}
