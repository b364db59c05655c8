//! Shows each namespace the classes that it may use, as IPAddressAllowances.

use itertools::Itertools;
use jiff::{Timestamp, Unit};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use mooring_api::{
    allowance::{IPAddressAllowance, IPAddressAllowanceSpec, Resting},
    keys::label,
};
use serde_json::json;

use super::{allowance, reclaim::rests_until};
use crate::{
    decision::{Context, Plan, replacement},
    index::{Allowance, Class, Key, Link, Namespace, Row},
    provisioners,
};

pub(crate) fn reconcile(cx: &Context, namespace: &Row<Namespace>, plan: &mut Plan) {
    let (allowances, name) = (&cx.index.allowances, namespace.meta.key.name());
    if namespace.meta.deleting || !allowances.is_served() {
        return;
    }
    let mut unwanted = allowances.linked(&Link::Namespace(name.into())).collect_vec();
    for class in cx.index.classes.all().filter(|class| !class.meta.deleting) {
        let Some(spec) = spec(cx, class, name) else { continue };
        let key = Key::new(name, class.meta.key.name());
        unwanted.retain(|it| it.meta.key != key);
        match allowances.get(&key) {
            Some(present) if present.spec == spec => {}
            Some(present) => _ = plan.patch(present, json!({ "spec": replacement(&present.spec, &spec) })),
            None => {
                let metadata = json!({
                    "name": key.name(),
                    "labels": { label::EXCLUDE_FROM_BACKUP: "true" },
                    "ownerReferences": [class.as_owner()],
                });
                plan.create::<Allowance>(name, metadata, json!(spec));
            }
        }
    }
    unwanted.into_iter().filter(|it| !it.meta.deleting).for_each(|it| _ = plan.delete(it));
}

/// `None` if the namespace may not use the class.
fn spec(cx: &Context, class: &Row<Class>, namespace: &str) -> Option<IPAddressAllowanceSpec> {
    let most = allowance::limit(cx.index, class, namespace).ok()?;
    let resting = allowance::resting(cx, class, namespace).into_iter().filter_map(|address| {
        let until = rests_until(cx, address);
        let is_resting =
            until.is_none_or(|end| cx.now < end) && provisioners::withheld(cx, address).is_none();
        // The API server keeps whole seconds.
        let until = until.and_then(|end: Timestamp| end.round(Unit::Second).ok()).map(Time);
        Some(Resting { address: *address.ip.as_ref().ok()?, until }).filter(|_| is_resting)
    });
    let resting = resting.sorted_by_key(|it| it.address).collect_vec();
    Some(IPAddressAllowanceSpec {
        is_default: class.is_default == Ok(Some(true)),
        delivery: class.delivery,
        max_addresses: most.map(|most| most as u32),
        resting_count: resting.len() as u32,
        resting: resting.into_iter().take(IPAddressAllowance::MAX_RESTING).collect(),
    })
}
