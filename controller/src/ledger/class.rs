//! Keeps a class for as long as it has addresses.

use mooring_api::{
    Reason,
    keys::{annotation, finalizer},
};

use crate::{
    decision::{Context, Plan},
    index::{Class, Link, Row},
};

pub(crate) fn reconcile(cx: &Context, class: &Row<Class>, plan: &mut Plan) {
    plan.check_flag(class, annotation::DEFAULT_CLASS, &class.is_default);
    for (at, (selector, _)) in class.allowances.iter().flatten().enumerate() {
        if let Err(error) = selector {
            let message = format!(
                "allowances[{at}] and all after it admit nobody until its selector is fixed: {error}"
            );
            plan.warn(class, Reason::InvalidAllowance, message);
        }
    }
    let is_in_use = || cx.index.addresses.count(&Link::Class(class.meta.key.clone())) > 0;
    if class.meta.deleting && is_in_use() {
        let message = "the class stays until its addresses, Released ones too, are deleted";
        plan.warn(class, Reason::ClassInUse, message);
    } else {
        plan.set_finalizer(class, finalizer::CLASS, !class.meta.deleting);
    }
}
