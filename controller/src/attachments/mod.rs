//! Checks that an EndpointAttachment may publish its endpoint, and has its member render that.

mod endpoint;
mod gate;
mod gateway;
mod load_balancer;
mod member;
mod metadata;
mod owned;
mod slices;
mod status;

pub(crate) use gateway::sweep as sweep_route;
pub(crate) use load_balancer::sweep::sweep as sweep_service;
use member::Member;
use mooring_api::{Reason, attachment::GatewayProtocol};

use crate::{
    decision::{Context, Plan, Problem},
    index::{Attachment, Index, Row},
    neighbours,
};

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
    let gate = gate::check(cx, attachment);
    let Index { http_routes, tls_routes, tcp_routes, .. } = cx.index;
    let member: &dyn Member = match (&attachment.spec.load_balancer, &attachment.spec.gateway) {
        (Some(asked), None) => &load_balancer::Parts::find(cx, attachment, asked, gate.is_ok()),
        (None, Some(asked)) => match asked.protocol {
            GatewayProtocol::Http => &gateway::Parts::find(cx, attachment, asked, http_routes),
            GatewayProtocol::TlsPassthrough => &gateway::Parts::find(cx, attachment, asked, tls_routes),
            GatewayProtocol::Tcp => &gateway::Parts::find(cx, attachment, asked, tcp_routes),
        },
        // Only another's schema lets this be stored.
        _ => return plan.warn(attachment, Reason::InvalidObject, "set one of loadBalancer and gateway"),
    };
    if metadata::update(cx, attachment, member, plan) {
        return;
    }

    let provisioned = match &gate {
        Ok(target) => member.provision(cx, target, plan),
        Err(problem) if member.has_parts() || status::was_provisioned(attachment) => {
            let message = format!("the {} is kept, but {}", member.reservation(), problem.message);
            Err(member.withdraw(Problem::new(Reason::EndpointDetached, message), plan))
        }
        Err(problem) => Err(problem.clone()),
    };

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
    status::report(cx, attachment, member, gate.map(drop), provisioned, plan);
    plan.requests.extend(writes);
    if plan.requests.is_empty() {
        member.remove_duplicates(cx, plan);
    }
}
