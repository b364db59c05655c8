//! Removes a guarded application's Service that may not stay, apart from its attachment's reconcile.
//!
//! A tenant can stall that reconcile or orphan the Service, as it can with a route, and then switch its TLS off.

use mooring_api::{
    Reason,
    keys::{annotation, label},
};

use crate::{
    attachments::{gate, owned},
    decision::{Context, Plan},
    index::{Row, Service},
};

pub(crate) fn sweep(cx: &Context, service: &Row<Service>, plan: &mut Plan) {
    if service.annotation(annotation::GUARDED) != Some("true") || service.label(label::ATTACHMENT).is_none() {
        return;
    }
    let Some(attachment) = owned::keeper(cx, service, plan) else { return };
    let allowed = gate::check(cx, attachment).and_then(|target| gate::check_guards(cx, attachment, &target));
    if let Err(problem) = allowed {
        let message = format!("removed Service {}: {}", service.meta.key.name(), problem.message);
        plan.delete(service).then_note(attachment, Reason::Withdrawn, message);
    }
}
