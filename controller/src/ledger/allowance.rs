//! How many addresses of a class a namespace may hold.

use kube::core::SelectorExt;
use mooring_api::{Family, Reason};

use super::reclaim::is_resting;
use crate::{
    decision::{Context, Problem},
    index::{Address, Claim, Class, Index, Key, Link, Provisioner, Row},
    provisioners,
};

/// How many addresses of the class the namespace may hold. `None` means no limit.
pub(super) fn limit(index: &Index, class: &Row<Class>, namespace: &str) -> Result<Option<usize>, Problem> {
    let Some(allowances) = &class.allowances else { return Ok(None) };
    let entry = index.namespaces.named(namespace).and_then(|namespace| {
        let mut readable =
            allowances.iter().map_while(|(selector, most)| Some((selector.as_ref().ok()?, *most)));
        readable.find(|(selector, _)| selector.matches(&namespace.labels))
    });
    match entry {
        None | Some((_, Some(0))) => Err(Problem::new(
            Reason::NotEntitled,
            format!("class {} has no allowance for this namespace; ask an admin for one", class.meta.key),
        )),
        Some((_, most)) => Ok(most.map(|most| most as usize)),
    }
}

fn counted(class: &Row<Class>, namespace: &str) -> Link {
    Link::Allowance(Key::new(namespace, class.meta.key.name()))
}

pub(super) fn resting<'a>(cx: &Context<'a>, class: &Row<Class>, namespace: &str) -> Vec<&'a Row<Address>> {
    let links = Family::ALL.map(|family| Link::Resting(Key::new(namespace, class.meta.key.name()), family));
    let released = links.iter().flat_map(|link| cx.index.addresses.linked(link));
    released.filter(|address| is_resting(cx, address)).collect()
}

/// Whether `more` addresses fit. A resting one that its class withholds takes no room.
fn fits(cx: &Context, class: &Row<Class>, namespace: &str, more: usize, most: usize) -> bool {
    let wanted = cx.index.addresses.count(&counted(class, namespace)) + more;
    let is_withheld = |address: &&Row<Address>| provisioners::withheld(cx, address).is_some();
    wanted <= most || wanted <= most + resting(cx, class, namespace).into_iter().filter(is_withheld).count()
}

pub(super) fn has_room(cx: &Context, class: &Row<Class>, namespace: &str, more: usize) -> bool {
    limit(cx.index, class, namespace)
        .is_ok_and(|most| most.is_none_or(|most| fits(cx, class, namespace, more, most)))
}

/// Whether the namespace could hold the addresses that this claim and its older ones record and lack.
pub(super) fn covers_record(cx: &Context, class: &Row<Class>, claim: &Row<Claim>) -> bool {
    let namespace = claim.meta.key.namespace();
    let is_ahead =
        |other: &&Row<Claim>| !other.recorded.is_empty() && other.meta.seniority() < claim.meta.seniority();
    let ahead = |most| cx.index.claims.linked(&counted(class, namespace)).filter(is_ahead).take(most).count();
    limit(cx.index, class, namespace)
        .is_ok_and(|most| most.is_none_or(|most| fits(cx, class, namespace, ahead(most) + 1, most)))
}

/// Whether the claim may draw `wanted` addresses, of which `new` are not its namespace's resting ones.
pub(super) fn allow(
    cx: &Context,
    class: &Row<Class>,
    claim: &Row<Claim>,
    wanted: usize,
    new: usize,
) -> Result<(), Problem> {
    let namespace = claim.meta.key.namespace();
    let Some(most) = limit(cx.index, class, namespace)? else { return Ok(()) };
    let counted = counted(class, namespace);
    let mut promised = 0;
    // Another's provisioner cannot check, so each claim that has been handed to it counts already.
    if Provisioner::of(cx, class).is_none() {
        let is_handed = |claim: &Row<Claim>| claim.provisioner.as_ref() == Some(&class.provisioner);
        let is_ahead = |other: &&Row<Claim>| {
            other.meta.key != claim.meta.key
                && (!is_handed(claim) || other.meta.seniority() < claim.meta.seniority())
        };
        let ahead = cx.index.claims.linked(&counted).filter(is_ahead);
        promised = ahead.map(|other| super::vacant_families(cx.index, other).len()).sum::<usize>();
    }
    // Under a lowered allowance, resting addresses come back only as far as it goes.
    let in_use = || cx.index.addresses.count(&counted).saturating_sub(resting(cx, class, namespace).len());
    if fits(cx, class, namespace, promised + new, most) || new == 0 && in_use() + promised + wanted <= most {
        return Ok(());
    }
    let message = format!(
        "this namespace may hold {most} addresses of class {}, Released ones included; \
         delete a claim to use its address, or ask an admin to free one or to raise the allowance",
        class.meta.key
    );
    Err(Problem::new(Reason::AllowanceExhausted, message))
}
