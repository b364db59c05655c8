//! The Gateway API's CRDs, and objects with the defaults spelt out that those lack here.

use std::fs;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::objects::{Edit, object};
use crate::{Lab, paths};

pub const API_VERSION: &str = "gateway.networking.k8s.io/v1";

impl Lab {
    /// Installs the CRDs and the GatewayClass `traefik`.
    pub async fn install_gateway_api(&self) -> Result<()> {
        let crds = fs::read(paths::gateway_crds()).context("the CRDs are missing: run `cargo xtask test`")?;
        for crd in serde_json::from_slice::<Vec<Value>>(&crds)? {
            self.admin.apply(crd).await?;
        }
        self.crds_established().await?;
        let spec = json!({ "controllerName": "traefik.io/gateway-controller" });
        self.admin.apply(object(API_VERSION, "GatewayClass", "traefik", spec)).await.map(drop)
    }
}

pub fn gateway(id: &str, listeners: &[Value]) -> Value {
    object(API_VERSION, "Gateway", id, json!({ "gatewayClassName": "traefik", "listeners": listeners }))
}

/// A listener that admits every namespace. One for `TLS` passes it through.
pub fn listener(protocol: &str, port: u16) -> Value {
    let listener = json!({
        "name": format!("{}-{port}", protocol.to_lowercase()),
        "protocol": protocol,
        "port": port,
        "allowedRoutes": { "namespaces": { "from": "All" } },
    });
    if protocol == "TLS" { listener.with("tls.mode", "Passthrough") } else { listener }
}
