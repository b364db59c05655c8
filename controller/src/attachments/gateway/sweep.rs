//! Removes a route that may not stay, apart from its attachment's reconcile.
//!
//! A tenant can stall that reconcile, with a finalizer or with metadata that no patch fits, or orphan the route.
//! None of this may carry a site past a suspension or the loss of its domain.

use mooring_api::Reason;

use super::Parts;
use crate::{
    attachments::{gate, owned},
    decision::{Context, Plan},
    index::{RouteRecord, Row, Table},
};

pub(crate) fn sweep<T: RouteRecord>(cx: &Context, routes: &Table<T>, route: &Row<T>, plan: &mut Plan) {
    if route.digest.is_none() {
        return;
    }
    let Some(attachment) = owned::keeper(cx, route, plan) else { return };
    let Some(asked) = &attachment.spec.gateway else { return };
    let parts = Parts::find(cx, attachment, asked, routes);
    let admitted = gate::check(cx, attachment).and_then(|target| parts.admit(cx, &target));
    // A stalled attachment may be entitled to another place than the one that its route still has.
    let why = match admitted {
        Ok(contest) if route.asks_for_gateway(&route.meta, &contest.place.gateway.meta.key) => return,
        Ok(_) => "the attachment has moved to another Gateway".into(),
        Err(problem) => problem.message,
    };
    let message = format!("removed its route {}: {why}", route.meta.key.name());
    plan.delete(route).then_note(attachment, Reason::Withdrawn, message);
}
