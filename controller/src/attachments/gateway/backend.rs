//! The ClusterIP Service behind a route.
//!
//! A VM's own Service lists no port, and a pod has none. Any other could become an ExternalName, which would
//! lead the Gateway out of the namespace. So the route always goes to a Service of ours, with the one port.

use itertools::Itertools;
use k8s_openapi::api::core::v1::ServicePort;
use mooring_api::{
    Reason,
    attachment::{GatewayProtocol, OnGateway},
    filter::Protocol,
    keys::label,
};
use serde_json::{Value, json};

use crate::{
    attachments::{
        endpoint::{self, Endpoint},
        owned::{self, Owned},
        slices,
    },
    decision::{Context, Plan, Problem},
    index::{Attachment, Row, Service},
};

pub(super) fn port(
    asked: &OnGateway,
    endpoint: Endpoint,
    gateways_port: u16,
) -> Result<ServicePort, Problem> {
    endpoint.check_selector()?;
    let number = asked.target_port.unwrap_or(match asked.protocol {
        GatewayProtocol::Http => 80,
        GatewayProtocol::TlsPassthrough => 443,
        GatewayProtocol::Tcp => gateways_port,
    });
    let Some(offered) = endpoint.ports() else { return Ok(endpoint::port(Protocol::Tcp, number)) };
    let tcp = offered.iter().filter(|it| it.protocol.as_deref().is_none_or(|it| it == "TCP")).collect_vec();
    match tcp[..] {
        [] => Err(endpoint.nothing_to_publish("has no TCP port; use loadBalancer for other protocols")),
        [only] if asked.target_port.is_none() => Ok(only.clone()),
        _ => tcp.iter().copied().find(|it| it.port == i32::from(number)).cloned().ok_or_else(|| {
            let ports = tcp.iter().map(|it| it.port).join(", ");
            endpoint
                .nothing_to_publish(&format!("has only the TCP ports {ports}; set gateway.targetPort to one"))
        }),
    }
}

/// Gives the Service, once there is one.
pub(super) fn render<'a>(
    cx: &Context,
    attachment: &Row<Attachment>,
    services: &Owned<'a, Service>,
    endpoint: Endpoint,
    port: &ServicePort,
    plan: &mut Plan,
) -> Result<&'a Row<Service>, Problem> {
    let selector = endpoint.selector(cx);
    let spec =
        |old| json!({ "type": "ClusterIP", "selector": owned::selector(old, &selector), "ports": [port] });
    let Some(service) = services.kept() else {
        services.check_gone()?;
        services.confirm_loss(plan);
        let mut metadata = owned::metadata(attachment);
        metadata["labels"][label::EXCLUDE_FROM_BACKUP] = "true".into();
        let request = plan.create::<Service>(attachment.meta.key.namespace(), metadata, spec(&[]));
        request.then_note(attachment, Reason::Rendered, "created a Service for the route".into());
        return Err(Problem::new(Reason::WaitingForGateway, "the route's Service is being created"));
    };
    if !service.is_cluster_ip || service.selector != selector || service.ports != std::slice::from_ref(port) {
        let mut spec = spec(&service.selector);
        spec["externalName"] = Value::Null;
        let request = plan.patch(service, json!({ "spec": spec }));
        request.then_note(
            attachment,
            Reason::Rendered,
            format!("updated Service {}", service.meta.key.name()),
        );
    }
    if let Endpoint::Pod(pod) = endpoint {
        slices::update(cx, service, pod, plan);
    }
    Ok(service)
}
