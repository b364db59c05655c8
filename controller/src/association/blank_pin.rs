//! Keeps MetalLB and Cilium from giving an open pool's address to a Service that waits for its claim's.
//!
//! Neither gives anything to a Service that asks for an address which no pool holds, such as `0.0.0.0`.

use jiff::SignedDuration;
use mooring_api::keys::{annotation, label};

use crate::{
    decision::Context,
    index::{Claim, Provisioner, Row, Service},
};

/// An allocator may reach a new Service before we do. Past this age, a Service's address is taken to be in use.
const RACE: SignedDuration = SignedDuration::from_secs(60);

/// The provisioner whose allocator must be kept off a Service that names a claim and has none of its addresses.
pub(super) fn provisioner(
    cx: &Context,
    service: &Row<Service>,
    claim: Option<&Row<Claim>>,
) -> Option<Provisioner> {
    let has_allocator = cx.settings.provisioners.iter().any(|it| it.allocator().is_some());
    if !has_allocator || !service.is_live_load_balancer() || has_own_address(cx, service) {
        return None;
    }
    let classes = match claim.and_then(|claim| cx.index.classes.get(&claim.class()?)) {
        Some(class) => vec![class],
        None => cx.index.classes.all().collect(),
    };
    let suited = classes.into_iter().filter(|class| class.suits(service));
    suited.filter_map(|class| Provisioner::of(cx, class)).find(|it| it.allocator().is_some())
}

/// Whether the Service has asked for an address by itself, or had one before it named the claim.
fn has_own_address(cx: &Context, service: &Row<Service>) -> bool {
    let is_pinned = [service.annotation(annotation::METALLB_PINNED), service.label(label::CILIUM_PINNED)]
        .contains(&Some("true"));
    if is_pinned || service.is_marked() {
        return false;
    }
    // Placement knows which addresses a delegated Service has held, and serves no other.
    let is_established =
        cx.settings.is_delegated(service) || cx.now.duration_since(service.meta.created) > RACE;
    service.chooses_address
        || service.ingress.iter().any(|&ip| is_established || cx.index.address_of(ip).is_some())
}
