//! The Gateway API's Gateway, as far as addresses and listeners go.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, OwnerReference};
use kube::{CustomResource, Resource};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{condition::Condition, keys::annotation::ADDRESS_CHOICES};

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize)]
#[kube(
    group = "gateway.networking.k8s.io",
    version = "v1",
    kind = "Gateway",
    namespaced,
    status = "GatewayStatus",
    schema = "disabled"
)]
pub struct GatewaySpec {
    #[serde(default)]
    pub listeners: Vec<Listener>,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Listener {
    pub name: String,
    pub port: u16,
    /// Such as `HTTPS`. A Gateway's controller may define more.
    pub protocol: String,
    pub hostname: Option<String>,
    pub tls: ListenerTls,
    pub allowed_routes: AllowedRoutes,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ListenerTls {
    pub mode: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AllowedRoutes {
    pub namespaces: RouteNamespaces,
    /// Empty means the usual kind of the listener's protocol.
    pub kinds: Vec<RouteKind>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RouteNamespaces {
    pub from: FromNamespaces,
    pub selector: Option<LabelSelector>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum FromNamespaces {
    #[default]
    Same,
    All,
    Selector,
    #[serde(other)]
    None,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RouteKind {
    pub kind: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GatewayStatus {
    pub addresses: Vec<GatewayAddress>,
    pub conditions: Vec<Condition>,
    pub listeners: Vec<ListenerStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GatewayAddress {
    pub value: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ListenerStatus {
    pub name: String,
    pub conditions: Vec<Condition>,
}

impl Gateway {
    /// Whether the reference is a Service's to the Gateway that it was made for, in any version.
    /// Istio does not mark it `controller`.
    pub fn is_controller(owner: &OwnerReference) -> bool {
        let group = owner.api_version.split_once('/').map(|(group, _)| group);
        owner.kind == Self::kind(&()) && group == Some(&Self::group(&()))
    }

    /// The field, if any, in which the Gateway asks for an address without a claim.
    pub fn address_choice(&self) -> Option<String> {
        let field = |name| self.spec.fields.get(name).unwrap_or(&Value::Null);
        if field("addresses").as_array().is_some_and(|addresses| !addresses.is_empty()) {
            return Some("spec.addresses".into());
        }
        let copied = &field("infrastructure")["annotations"];
        let key = ADDRESS_CHOICES.into_iter().find(|key| copied.get(key).is_some())?;
        Some(format!("{key} in spec.infrastructure.annotations"))
    }
}
