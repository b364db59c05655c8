//! A controller that deploys Gateways in the cluster, by the Gateway API's rules for those (GEP-1762).
//!
//! It gives each Gateway one LoadBalancer Service, which the Gateway controls. The Service has the label
//! `gateway-name`, the listeners' ports, the labels and annotations of `spec.infrastructure`, and the first of
//! `spec.addresses`. The test starts the proxy: a pod labelled `app=web`.

use anyhow::Result;
use itertools::Itertools;
use serde_json::{Value, json};

use super::items;
use crate::{
    Cluster,
    cluster::objects::{Edit, load_balancer, object},
};

/// A Gateway for port 80. Its class stands for one that gives Services this `loadBalancerClass`.
pub fn gateway(id: &str, load_balancer_class: Option<&str>) -> Value {
    let spec = json!({
        "gatewayClassName": format!("fake.{}", load_balancer_class.unwrap_or_default()),
        "listeners": [{ "name": "http", "protocol": "HTTP", "port": 80 }],
    });
    object("gateway.networking.k8s.io/v1", "Gateway", id, spec)
}

/// The Service of a Gateway as the API server has stored it. Each new Gateway's has another name.
pub fn service_for(gateway: &Value) -> Value {
    let spec = &gateway["spec"];
    let [namespace, name, uid] =
        ["namespace", "name", "uid"].map(|field| gateway["metadata"][field].as_str().unwrap_or_default());
    let owner = json!({
        "apiVersion": gateway["apiVersion"], "kind": "Gateway", "name": name, "uid": uid, "controller": true,
    });
    let class = spec["gatewayClassName"].as_str().and_then(|class| class.strip_prefix("fake."));
    let ports = items(&spec["listeners"])
        .unique_by(|it| it["port"].as_u64())
        .map(|it| json!({ "name": it["name"], "port": it["port"] }));
    load_balancer(&format!("{namespace}/{name}-{uid:.8}"))
        .with("metadata.ownerReferences", json!([owner]))
        .with("metadata.annotations", spec["infrastructure"]["annotations"].clone())
        .with("metadata.labels", spec["infrastructure"]["labels"].clone())
        .labelled("gateway.networking.k8s.io/gateway-name", name)
        .with("spec.ports", ports.collect::<Value>())
        .with("spec.loadBalancerClass", class.filter(|class| !class.is_empty()))
        .with("spec.loadBalancerIP", spec["addresses"][0]["value"].clone())
}

pub(super) async fn reconcile(api: &Cluster, gateways: &[Value], services: &[Value]) -> Result<()> {
    let is_ours =
        |it: &&Value| it["spec"]["gatewayClassName"].as_str().is_some_and(|it| it.starts_with("fake."));
    let missing = gateways.iter().filter(is_ours).map(service_for).filter(|wanted| {
        services.iter().all(|service| service["metadata"]["name"] != wanted["metadata"]["name"])
    });
    let outcomes = futures::future::join_all(missing.map(|service| api.apply(service))).await;
    outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))
}
