//! The ways in which a workload gets an address.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use mooring_api::routed::Allocation;
use serde_json::{Value, json};

use crate::{Cluster, Guest, cluster::objects::attachment, eventually};

impl Cluster {
    /// Creates or changes the EndpointAttachment `name` of `vm`.
    pub async fn attach(&self, vm: &Guest, name: &str, load_balancer: Value) -> Result<Value> {
        self.apply(attachment(&vm.namespace, &vm.name, name, load_balancer)).await
    }

    /// Attaches, waits until traffic can flow, and returns the first address.
    pub async fn give_address(&self, vm: &Guest, name: &str, load_balancer: Value) -> Result<IpAddr> {
        self.attached(&self.attach(vm, name, load_balancer).await?).await
    }

    /// Creates or changes a Service, and fakes the allocator that gives it `address`.
    pub async fn apply_with_ingress(&self, service: Value, address: IpAddr) -> Result<Value> {
        let status = json!({"loadBalancer": {"ingress": [{"ip": address}]}});
        self.set_status(&self.apply(service).await?, status).await
    }

    /// Waits until an attachment's present spec is `Attached`, and returns its first address.
    pub async fn attached(&self, attachment: &Value) -> Result<IpAddr> {
        eventually(&format!("{} is Attached", attachment["metadata"]["name"]), async || {
            let attachment = self.get(attachment).await?;
            let status = &attachment["status"];
            let current = status["observedGeneration"] == attachment["metadata"]["generation"];
            ensure!(current && status["phase"] == "Attached", "its status is {status}");
            let shown = status["addresses"][0].as_str().context("it shows no address")?;
            Ok(shown.parse::<Allocation>()?.first())
        })
        .await
    }
}
