//! The route that stands for an attachment.

use kube::Resource;
use mooring_api::{
    Reason,
    attachment::GatewayProtocol,
    hostname::Hostname,
    keys::{annotation, label},
};
use serde_json::{Value, json};

use super::place::Place;
use crate::{
    attachments::owned::{self, Owned},
    decision::{Plan, Problem},
    index::{Attachment, RouteRecord, Row, digest},
};

/// The rules that send everything to one Service. They spell out the CRDs' defaults, so that an edit of one shows.
pub(super) fn rules(protocol: GatewayProtocol, service: &str, port: i32) -> Value {
    let backend = json!({ "group": "", "kind": "Service", "name": service, "port": port, "weight": 1 });
    let mut rule = json!({ "backendRefs": [backend] });
    if protocol == GatewayProtocol::Http {
        rule["matches"] = json!([{ "path": { "type": "PathPrefix", "value": "/" } }]);
    }
    json!([rule])
}

pub(super) fn spec(protocol: GatewayProtocol, hostname: &Hostname, place: &Place, rules: Value) -> Value {
    let gateway = &place.gateway.meta.key;
    let mut parent = json!({
        "group": "gateway.networking.k8s.io",
        "kind": "Gateway",
        "namespace": gateway.namespace(),
        "name": gateway.name(),
    });
    match place.listener {
        Some(listener) => parent["sectionName"] = json!(listener.name),
        None => parent["port"] = json!(place.port),
    }
    let mut spec = json!({ "parentRefs": [parent], "rules": rules });
    if protocol != GatewayProtocol::Tcp {
        spec["hostnames"] = json!([hostname.to_string()]);
    }
    spec
}

/// Gives the route, once it has this spec.
pub(super) fn render<'a, T: RouteRecord>(
    attachment: &Row<Attachment>,
    routes: &Owned<'a, T>,
    spec: Value,
    plan: &mut Plan,
) -> Result<&'a Row<T>, Problem> {
    // `holds` cannot see that a field is no longer wanted.
    let wanted = digest(spec.to_string());
    let (kind, annotations) = (T::Object::kind(&()), json!({ annotation::DIGEST: wanted }));
    let (request, message) = match routes.kept() {
        Some(route) if route.digest.as_ref() == Some(&wanted) && holds(&route.spec, &spec) => {
            return Ok(route);
        }
        Some(route) => (
            plan.patch(route, json!({ "metadata": { "annotations": annotations }, "spec": spec })),
            format!("updated {kind} {}", route.meta.key.name()),
        ),
        None => {
            routes.confirm_loss(plan);
            let mut metadata = owned::metadata(attachment);
            metadata["annotations"] = annotations;
            metadata["labels"][label::EXCLUDE_FROM_BACKUP] = "true".into();
            (plan.create::<T>(attachment.meta.key.namespace(), metadata, spec), format!("created its {kind}"))
        }
    };
    request.then_note(attachment, Reason::Rendered, message);
    Err(Problem::new(Reason::WaitingForGateway, format!("the {kind} is being written")))
}

/// Whether `present` has all of `wanted`. It may have more fields, which a newer CRD or a webhook fills in.
fn holds(present: &Value, wanted: &Value) -> bool {
    match (present, wanted) {
        (Value::Object(_), Value::Object(wanted)) => wanted.iter().all(|(key, it)| holds(&present[key], it)),
        (Value::Array(present), Value::Array(wanted)) => {
            present.len() == wanted.len()
                && present.iter().zip(wanted).all(|(present, it)| holds(present, it))
        }
        _ => present == wanted,
    }
}
