//! MetalLB's layer 2 speakers, for one Service whose `externalTrafficPolicy` is `Local`.
//!
//! Of the nodes with a ready endpoint, the one whose name has the lowest digest with the address announces.
//! The fake sends no ARP: it changes the router's way to the address, as a gratuitous one would.

use std::net::IpAddr;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{
    Api,
    runtime::{WatchStreamExt, watcher},
};
use mooring_api::Family;
use sha2::{Digest, Sha256};

use crate::Lab;

impl Lab {
    /// Follows the Service `NAMESPACE/NAME`, and returns only with an error.
    pub async fn speak_for(&self, service: &str, address: IpAddr) -> Result<()> {
        let (namespace, name) = service.split_once('/').context("a Service is NAMESPACE/NAME")?;
        let its_slices = watcher::Config::default().labels(&format!("kubernetes.io/service-name={name}"));
        let api = Api::<EndpointSlice>::namespaced(self.admin.client(), namespace);
        let mut slices = std::pin::pin!(watcher(api, its_slices).applied_objects());
        while let Some(slice) = slices.try_next().await? {
            let ready = slice
                .endpoints
                .iter()
                .filter(|it| it.conditions.as_ref().is_some_and(|it| it.ready == Some(true)));
            let nodes = ready.filter_map(|endpoint| endpoint.node_name.as_deref());
            if let Some(node) = nodes.min_by_key(|node| Sha256::digest(format!("{node}#{address}"))) {
                let hop = self.node(node)?.addresses().of(Family::of(address));
                self.router().ip(&format!("route replace {address} via {hop}"))?;
            }
        }
        anyhow::bail!("the watch of {service}'s endpoints has ended")
    }
}
