//! Turns an EndpointAttachment into a claim and a LoadBalancer Service.

mod claim;
mod endpoint;
mod gate;
mod metadata;
mod ports;
mod render;
mod slices;
mod status;
mod takeover;

use endpoint::Endpoint;
use itertools::Itertools;
use mooring_api::{Reason, condition, keys::annotation};

use crate::{
    association,
    decision::{Context, Lock, Plan, Problem},
    index::{Attachment, Claim, Key, Link, Provisioner, Record, Row, Service, Table},
    ledger, neighbours, placement,
};

/// Why an attachment is not provisioned, and what that means for its Service.
enum Stop {
    /// The Service is removed.
    Withdraw(Problem),
    /// The Service, if there is one, stays as it is, provided that its claim has an address.
    Wait(Problem),
}

/// What an attachment has at present.
struct Parts<'a> {
    attachment: &'a Row<Attachment>,
    /// The one to keep comes first.
    services: Vec<&'a Row<Service>>,
    claim: Option<&'a Row<Claim>>,
}

impl<'a> Parts<'a> {
    fn service(&self) -> Option<&'a Row<Service>> {
        self.services.first().copied().filter(|service| !service.meta.deleting)
    }
}

pub(crate) fn reconcile(cx: &Context, attachment: &Row<Attachment>, plan: &mut Plan) {
    if attachment.meta.deleting || gate::is_in_doubt(cx, attachment) {
        return;
    }
    if let Some(problem) = neighbours::narrow_attachments(cx) {
        return status::stand_aside(cx, attachment, problem, plan);
    }
    if let Some(problem) = neighbours::other_controller(attachment) {
        return plan.warn(attachment, problem.reason, problem.message);
    }
    let services = owned(&cx.index.services, attachment, &attachment.status.service_name);
    let gate = gate::check(cx, attachment);
    // A named claim is the attachment's only once the gate has let it through.
    let has_claim = gate.is_ok() || attachment.named_claim().is_none() || status::was_provisioned(attachment);
    let parts = Parts { attachment, services, claim: claim::find(cx, attachment).filter(|_| has_claim) };
    if metadata::update(cx, &parts, plan) {
        return;
    }

    let provisioned = match &gate {
        Ok(target) => provision(cx, &parts, target, plan),
        Err(problem)
            if parts.claim.is_some() || !parts.services.is_empty() || status::was_provisioned(attachment) =>
        {
            let message = format!("the claim is kept, but {}", problem.message);
            Err(Stop::Withdraw(Problem::new(Reason::EndpointDetached, message)))
        }
        Err(problem) => Err(Stop::Withdraw(problem.clone())),
    };
    let provisioned = provisioned.map_err(|stop| match stop {
        Stop::Withdraw(problem) => withdraw(&parts, problem, plan),
        Stop::Wait(problem) => match parts.service().and_then(Row::<Service>::claim) {
            Some(named) if !parts.claim.is_some_and(|claim| claim::has_address(cx, claim)) => {
                plan.confirm(&cx.index.claims, &named);
                withdraw(&parts, problem, plan)
            }
            _ => problem,
        },
    });

    // The status tells of what has been done, so it waits for the writes, unless they are being refused.
    let is_withdrawing =
        provisioned.as_ref().is_err_and(|problem| problem.reason == Reason::WithdrawalPending);
    let provisioned = match cx.refusal {
        _ if plan.requests.is_empty() => provisioned,
        Some(_) if is_withdrawing => provisioned,
        Some(why) => {
            Err(Problem::new(Reason::RenderFailed, format!("the API server refused a write: {why}")))
        }
        None => return,
    };
    let writes = std::mem::take(&mut plan.requests);
    status::report(cx, &parts, gate.map(drop), provisioned, plan);
    plan.requests.extend(writes);
    if plan.requests.is_empty() {
        remove_duplicates(cx, &parts, plan);
    }
}

/// What the attachment controls, the one to keep first: the one that its status names, else the oldest.
fn owned<'a, T: Record>(
    table: &'a Table<T>,
    attachment: &Row<Attachment>,
    recorded: &str,
) -> Vec<&'a Row<T>> {
    let is_owned = |row: &&Row<T>| {
        row.meta.key.namespace() == attachment.meta.key.namespace()
            && row.meta.controller().is_some_and(|owner| owner.uid == attachment.meta.uid)
    };
    let rows = table.linked(&Link::owner(&attachment.meta.uid)).filter(is_owned);
    rows.sorted_by_key(|row| (row.meta.deleting, row.meta.key.name() != recorded, row.meta.seniority()))
        .collect()
}

/// A lost reply can leave two of something. This runs only once the status names the one to keep.
fn remove_duplicates(cx: &Context, parts: &Parts, plan: &mut Plan) {
    let claims = owned(&cx.index.claims, parts.attachment, &parts.attachment.status.claim_name);
    let claims = claims.into_iter().skip(1).filter(|claim| !claim.meta.deleting).collect_vec();
    let services = parts.services.iter().skip(1).filter(|service| !service.meta.deleting).collect_vec();
    if claims.len() + services.len() > 0 {
        plan.confirm(&cx.index.attachments, &parts.attachment.meta.key);
    }
    for claim in claims {
        plan.delete(claim);
    }
    for service in services {
        plan.delete(service);
    }
}

fn provision(cx: &Context, parts: &Parts, target: &gate::Target, plan: &mut Plan) -> Result<String, Stop> {
    let attachment = parts.attachment;
    let has_method = attachment.spec.load_balancer.method.is_some();
    let withdraw = |reason, message: &str| Stop::Withdraw(Problem::new(reason, message));
    let wait = |reason, message: String| Stop::Wait(Problem::new(reason, message));

    // First, since the Service may have to stay as it is while the pod changes.
    if let (Some(service), Endpoint::Pod(pod)) = (parts.service(), target.endpoint) {
        slices::update(cx, service, pod, plan);
    }
    target
        .release
        .map_or(Ok(()), |release| gate::check_guards(cx, attachment, release))
        .map_err(Stop::Withdraw)?;
    if let Some(service) = parts.service().filter(|service| cx.settings.is_delegated(service) && has_method) {
        takeover::check_present(cx, attachment, service).map_err(Stop::Withdraw)?;
    }
    check_suspension(cx, parts).map_err(Stop::Wait)?;
    check_filters(attachment).map_err(Stop::Wait)?;
    let ports = ports::of(&attachment.spec, target.endpoint)?;
    if has_method && !cx.settings.placement {
        let message = "this cluster has placement switched off; leave method out, or ask an admin";
        return Err(withdraw(Reason::DatapathContractUnavailable, message));
    }
    let claim = claim::obtain(cx, parts, plan)?;

    let bound_class =
        claim.published().find_map(|(key, _)| cx.index.classes.get(&cx.index.addresses.get(&key)?.class));
    let class = bound_class.map_or_else(|| ledger::resolve_class(cx.index, claim), Ok);
    let class = class.map_err(|problem| wait(Reason::ClaimPending, problem.message))?;
    // Our provisioners answer an edit at once, and meanwhile it must not unsettle every attachment of the class.
    let is_under_review =
        class.was_accepted() && parts.service().is_some() && Provisioner::of(cx, class).is_some();
    if !class.is_accepted() && !is_under_review {
        let message =
            format!("class {} is not accepted; an admin can read why in its status", class.meta.key);
        return Err(wait(Reason::ClassNotAccepted, message));
    }
    if class.delivery.is_routed() && !has_method {
        let message = format!(
            "class {} is routed, so its addresses go to one workload; set method, or use another class",
            class.meta.key
        );
        return Err(withdraw(Reason::AssociationRejected, &message));
    }
    if let Some(other) = claim::other_user(cx, parts, claim) {
        return Err(Stop::Withdraw(in_use(&other, claim)));
    }

    let may_delegate = || match has_method {
        true => takeover::check_new(cx, &target.endpoint.pods(cx)).map_err(Stop::Wait),
        false => Ok(()),
    };
    let wanted =
        render::Rendering { attachment, selector: target.endpoint.selector(cx), claim, class, ports };
    wanted.check_dns_annotations(cx, plan);
    let Some(service) = parts.service() else {
        if !parts.services.is_empty() {
            let message = "the previous Service is still being deleted; see its finalizers";
            return Err(wait(Reason::WithdrawalPending, message.into()));
        }
        claim::check_bound(claim)?;
        target
            .release
            .map_or(Ok(()), |release| gate::check_applied(cx, attachment, release))
            .map_err(Stop::Wait)?;
        may_delegate()?;
        check_first(cx, claim, plan).map_err(Stop::Wait)?;
        wanted.create(cx, plan);
        return Err(wait(Reason::WaitingForAddress, "the Service is being created".into()));
    };
    if !cx.settings.is_delegated(service) {
        may_delegate()?;
    }
    wanted.update(cx, service, plan).map_err(Stop::Wait)?;

    if let Some(several) = condition::find(&service.conditions, placement::MULTIPLE_BACKENDS) {
        return Err(wait(Reason::MultipleBackends, several.message.clone()));
    }
    claim::check_bound(claim)?;
    let shown = association::addresses(cx, service);
    if let Some(ip) = claim.wanted_ips().find(|ip| !shown.contains(ip)) {
        let message = match placement::suspension::of_address(cx, ip) {
            Some(suspension) => suspension.message,
            None => format!("Service {} does not show {ip} yet; its events say why", service.meta.key.name()),
        };
        return Err(wait(Reason::WaitingForAddress, message));
    }
    Ok(format!("Service {} shows the claim's addresses", service.meta.key.name()))
}

/// A suspended address stops its workload only while it is mapped onto it, so no edit may undo that.
fn check_suspension(cx: &Context, parts: &Parts) -> Result<(), Problem> {
    let mapped = parts.service().filter(|service| cx.settings.is_delegated(service));
    let mut ips = mapped.into_iter().flat_map(|service| association::addresses(cx, service));
    ips.find_map(|ip| placement::suspension::of_address(cx, ip)).map_or(Ok(()), Err)
}

/// Of the attachments that name one claim, only one gets a Service, which may take a node port.
fn check_first(cx: &Context, claim: &Row<Claim>, plan: &mut Plan) -> Result<(), Problem> {
    let mut naming = cx.index.services.linked(&Link::Claim(claim.meta.key.clone()));
    if let Some(other) = naming.find(|service| service.is_rendered() && !service.meta.deleting) {
        return Err(in_use(&other.meta.key, claim));
    }
    plan.locks.extend(claim.wanted_ips().map(Lock::Address));
    Ok(())
}

fn in_use(service: &Key, claim: &Row<Claim>) -> Problem {
    let message = format!("Service {} uses claim {}; detach it first", service.name(), claim.meta.key.name());
    Problem::new(Reason::ClaimInUse, message)
}

/// Rendering what is left of a pruned attachment would open its address.
fn check_filters(attachment: &Row<Attachment>) -> Result<(), Problem> {
    let lost = attachment.lost_filters();
    if lost.is_empty() {
        return Ok(());
    }
    let message = format!(
        "a narrower schema dropped loadBalancer's {}, so the Service is left as it is; set that again, or \
         remove the annotation {} to do without",
        lost.iter().join(" and "),
        annotation::FILTERS
    );
    Err(Problem::new(Reason::FilterLost, message))
}

/// Removes the attachment's Service, and gives what its status is to say meanwhile.
fn withdraw(parts: &Parts, why: Problem, plan: &mut Plan) -> Problem {
    for service in parts.services.iter().filter(|service| !service.meta.deleting) {
        let message = format!("removed Service {}: {}", service.meta.key.name(), why.message);
        plan.delete(service).then_note(parts.attachment, Reason::Withdrawn, message);
    }
    match parts.services.first() {
        Some(service) => Problem::new(
            Reason::WithdrawalPending,
            format!(
                "Service {} is not gone yet; it is being removed because {}",
                service.meta.key.name(),
                why.message
            ),
        ),
        None => why,
    }
}
