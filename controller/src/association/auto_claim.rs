//! Gives a claim to a LoadBalancer Service that asks for no address in particular.

use mooring_api::{Family, Reason, claim::ClaimFamily, keys::annotation};
use serde_json::json;

use crate::{
    decision::{Context, Lock, Plan, Problem},
    index::{Claim, Class, Key, Link, Provisioner, Row, Service, flag, word},
};

pub(super) fn reconcile(cx: &Context, service: &Row<Service>, plan: &mut Plan) {
    let has_address = !service.ingress.is_empty() || service.has_ingress_hostname || service.chooses_address;
    if !service.is_live_load_balancer() || has_address {
        return;
    }
    // A Gateway that has yet to be seen may name a claim.
    if service.made_for().is_some() && cx.index.gateway_of(service).is_none_or(|it| it.claim().is_some()) {
        return;
    }
    let asked = flag(service.annotation(annotation::AUTO_CLAIM));
    plan.check_flag(service, annotation::AUTO_CLAIM, &asked);
    if !matches!(asked, Ok(None | Some(true))) {
        return;
    }
    match class(cx, service) {
        Ok(Some(class)) => claim(cx, service, class, plan),
        Ok(None) => {}
        Err(problem) => plan.warn(service, problem.reason, problem.message),
    }
}

/// Returns `None` for a Service that is some other load balancer's.
fn class<'a>(cx: &Context<'a>, service: &Row<Service>) -> Result<Option<&'a Row<Class>>, Problem> {
    let suits = |class: &Row<Class>| class.is_accepted() && class.suits(service);
    let is_ours = |class: &&Row<Class>| Provisioner::of(cx, class).is_some();
    let Some(name) = word(service.annotation(annotation::CLASS)) else {
        let marked: Vec<_> =
            cx.index.classes.all().filter(|class| class.is_auto_claim == Ok(Some(true))).collect();
        return match marked[..] {
            [first, second, ..] if marked.iter().any(is_ours) => Err(Problem::new(
                Reason::MultipleAutoClaimClasses,
                format!(
                    "{} and {} both auto-claim; name one in the annotation {}",
                    first.meta.key,
                    second.meta.key,
                    annotation::CLASS
                ),
            )),
            _ => Ok(marked.into_iter().find(is_ours).filter(|class| suits(class))),
        };
    };
    let class = cx.index.classes.named(&name).ok_or_else(|| {
        Problem::new(
            Reason::ClassNotFound,
            format!("class {name:?} does not exist; fix the annotation {}", annotation::CLASS),
        )
    })?;
    if is_ours(&class) && !suits(class) {
        let wanted = &class.status.load_balancer_class;
        let message =
            format!("class {name} must be accepted, and the Service's loadBalancerClass must be {wanted:?}");
        return Err(Problem::new(Reason::AssociationRejected, message));
    }
    Ok(Some(class).filter(is_ours))
}

fn claim(cx: &Context, service: &Row<Service>, class: &Row<Class>, plan: &mut Plan) {
    let key = &service.meta.key;
    let family = match service.families.first() {
        _ if service.requires_dual_stack => ClaimFamily::Dual,
        first => first.copied().unwrap_or(Family::IPv4).into(),
    };
    let namesake = cx.index.claims.get(key);
    let own =
        namesake.filter(|claim| claim.meta.controller().is_some_and(|owner| owner.uid == service.meta.uid));
    match own.or_else(|| idle_claim(cx, key, class, family, plan)) {
        Some(claim) => {
            let name = claim.meta.key.name();
            let message = format!("given claim {name} of class {}", class.meta.key);
            let patch = json!({ "metadata": { "annotations": { annotation::CLAIM: name } } });
            plan.patch(service, patch).then_note(service, Reason::AutoClaimed, message);
        }
        None if namesake.is_some() => {
            let fix = format!("name it or another in the annotation {}", annotation::CLAIM);
            let message = format!("claim {} is not this Service's; {fix}", key.name());
            plan.warn(service, Reason::AutoClaimNameTaken, message);
        }
        None => {
            let metadata = json!({ "name": key.name(), "ownerReferences": [service.as_controller()] });
            let spec = json!({ "className": class.meta.key.name(), "family": family });
            plan.create::<Claim>(key.namespace(), metadata, spec);
        }
    }
}

/// The namespace's oldest claim of the class that nothing uses, where the platform makes the claims.
fn idle_claim<'a>(
    cx: &Context<'a>,
    service: &Key,
    class: &Row<Class>,
    family: ClaimFamily,
    plan: &mut Plan,
) -> Option<&'a Row<Claim>> {
    if !cx.settings.reuse_idle_claims {
        return None;
    }
    plan.locks.push(Lock::IdleClaims(service.namespace().into()));
    let is_idle = |claim: &&Row<Claim>| {
        let named = Link::Claim(claim.meta.key.clone());
        claim.is_bound()
            && !claim.meta.deleting
            && claim.meta.controller().is_none()
            // A restored one may be waiting for its attachment.
            && claim.attachment_uid.is_none()
            && family.families().iter().all(|&family| claim.published_in(family).is_some())
            && cx.index.services.count(&named)
                + cx.index.gateways.count(&named)
                + cx.index.attachments.count(&named)
                == 0
    };
    let of_class = cx.index.claims.linked(&Link::ClaimsOf(service.sibling(class.meta.key.name())));
    of_class.filter(is_idle).min_by_key(|claim| claim.meta.seniority())
}
