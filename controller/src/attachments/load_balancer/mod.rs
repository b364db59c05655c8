//! The member `loadBalancer`: a claim, and a LoadBalancer Service that shows its addresses.

mod claim;
mod ports;
mod render;
mod status;
pub(super) mod sweep;
mod takeover;

use itertools::Itertools;
use mooring_api::{
    Reason,
    attachment::{EndpointAttachmentStatus, LoadBalancer},
    condition::{self, Verdict},
    keys::annotation,
};

use super::{
    endpoint::Endpoint,
    gate,
    member::{Member, Stop},
    owned::{Owned, confirm_loss},
    slices,
    status::was_provisioned,
};
use crate::{
    association,
    decision::{Context, Lock, Plan, Problem},
    index::{Attachment, Claim, Key, Link, Provisioner, Row, Service},
    ledger, placement,
};

pub(super) struct Parts<'a> {
    attachment: &'a Row<Attachment>,
    asked: &'a LoadBalancer,
    services: Owned<'a, Service>,
    claim: Option<&'a Row<Claim>>,
}

impl<'a> Parts<'a> {
    pub(super) fn find(
        cx: &Context<'a>,
        attachment: &'a Row<Attachment>,
        asked: &'a LoadBalancer,
        is_resolved: bool,
    ) -> Self {
        // A named claim is the attachment's only once the gate has let it through.
        let has_claim = is_resolved || attachment.named_claim().is_none() || was_provisioned(attachment);
        let services = Owned::find(&cx.index.services, attachment, &attachment.status.service_name);
        Self { attachment, asked, services, claim: claim::find(cx, attachment).filter(|_| has_claim) }
    }
}

impl Member for Parts<'_> {
    fn reservation(&self) -> &'static str {
        "claim"
    }

    fn has_parts(&self) -> bool {
        self.claim.is_some() || !self.services.all.is_empty()
    }

    fn is_restoring(&self, cx: &Context) -> bool {
        self.claim.is_none() && claim::restore(cx, self.attachment).is_some()
    }

    fn provision(&self, cx: &Context, target: &gate::Target, plan: &mut Plan) -> Result<String, Problem> {
        provision(cx, self, target, plan).map_err(|stop| match stop {
            Stop::Withdraw(problem) => self.withdraw(problem, plan),
            // A Service stays only while its claim has an address.
            Stop::Wait(problem) => match self.services.kept().and_then(Row::<Service>::claim) {
                Some(named) if !self.claim.is_some_and(|claim| claim::has_address(cx, claim)) => {
                    plan.confirm(&cx.index.claims, &named);
                    self.withdraw(problem, plan)
                }
                _ => problem,
            },
        })
    }

    fn withdraw(&self, why: Problem, plan: &mut Plan) -> Problem {
        self.services.withdraw(&why, plan).unwrap_or(why)
    }

    fn describe(
        &self,
        cx: &Context,
        obstacle: Option<Problem>,
        status: &mut EndpointAttachmentStatus,
    ) -> Vec<Verdict> {
        status::describe(cx, self, obstacle, status)
    }

    fn confirm_losses(&self, cx: &Context, plan: &mut Plan) {
        confirm_loss(&cx.index.claims, self.attachment, &self.attachment.status.claim_name, self.claim, plan);
        self.services.confirm_loss(plan);
    }

    fn remove_duplicates(&self, cx: &Context, plan: &mut Plan) {
        Owned::find(&cx.index.claims, self.attachment, &self.attachment.status.claim_name)
            .remove_duplicates(cx, plan);
        self.services.remove_duplicates(cx, plan);
    }
}

fn provision(cx: &Context, parts: &Parts, target: &gate::Target, plan: &mut Plan) -> Result<String, Stop> {
    let attachment = parts.attachment;
    let has_method = parts.asked.method.is_some();
    let withdraw = |reason, message: &str| Stop::Withdraw(Problem::new(reason, message));
    let wait = |reason, message: String| Stop::Wait(Problem::new(reason, message));

    // First, since the Service may have to stay as it is while the pod changes.
    if let (Some(service), Endpoint::Pod(pod)) = (parts.services.kept(), target.endpoint) {
        slices::update(cx, service, pod, plan);
    }
    gate::check_guards(cx, attachment, target).map_err(Stop::Withdraw)?;
    if let Some(service) =
        parts.services.kept().filter(|service| cx.settings.is_delegated(service) && has_method)
    {
        takeover::check_present(cx, attachment, service).map_err(Stop::Withdraw)?;
    }
    check_suspension(cx, parts).map_err(Stop::Wait)?;
    check_filters(attachment).map_err(Stop::Wait)?;
    let ports = ports::of(&attachment.spec, parts.asked, target.endpoint)?;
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
        class.was_accepted() && parts.services.kept().is_some() && Provisioner::of(cx, class).is_some();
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
    let wanted = render::Rendering {
        attachment,
        asked: parts.asked,
        selector: target.endpoint.selector(cx),
        claim,
        class,
        ports,
    };
    wanted.check_dns_annotations(cx, plan);
    let Some(service) = parts.services.kept() else {
        parts.services.check_gone().map_err(Stop::Wait)?;
        claim::check_bound(claim)?;
        gate::check_applied(cx, attachment, target).map_err(Stop::Wait)?;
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
    let mapped = parts.services.kept().filter(|service| cx.settings.is_delegated(service));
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
