//! The attachment's member `gateway`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

use crate::schema;

/// Publishes the endpoint under a hostname or a port of a Gateway, whose address others share.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self.protocol == oldSelf.protocol",
    "message": "protocol is immutable: create another attachment",
}, {
    // The older of two attachments gets a TCP listener, so an old one must not be able to move to another's.
    "rule": "self.protocol != 'TCP' || self.?port.orValue(0) == oldSelf.?port.orValue(0) && \
        (has(self.gatewayRef) ? has(oldSelf.gatewayRef) && self.gatewayRef == oldSelf.gatewayRef : !has(oldSelf.gatewayRef))",
    "message": "with protocol TCP, port and gatewayRef are immutable: create another attachment",
}]))]
pub struct OnGateway {
    /// A name under one of the namespace's domains.
    #[schemars(with = "schema::WrittenHostname")]
    pub hostname: String,
    pub protocol: GatewayProtocol,
    /// Absent means the namespace's own default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gateway_ref: Option<GatewayRef>,
    /// The Gateway's port, where several would do, or for HTTP without TLS on a Gateway that has both.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 1, max = 65535))]
    pub port: Option<u16>,
    /// The endpoint's port. Absent means a Service's only one, else 80 for HTTP, 443 for TLS, and the Gateway's for TCP.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 1, max = 65535))]
    pub target_port: Option<u16>,
}

/// `HTTP` ends TLS at the Gateway, `TLSPassthrough` leaves it to the endpoint, and `TCP` takes a whole port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Display, EnumString)]
#[strum(ascii_case_insensitive)]
pub enum GatewayProtocol {
    #[serde(rename = "TLSPassthrough")]
    #[strum(to_string = "TLSPassthrough")]
    TlsPassthrough,
    #[serde(rename = "TCP")]
    #[strum(to_string = "TCP")]
    Tcp,
    #[serde(rename = "HTTP")]
    #[strum(to_string = "HTTP")]
    Http,
}

impl GatewayProtocol {
    pub fn route_kind(self) -> &'static str {
        match self {
            Self::TlsPassthrough => "TLSRoute",
            Self::Tcp => "TCPRoute",
            Self::Http => "HTTPRoute",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GatewayRef {
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
    /// Absent means that of the default Gateway if it has this name, and else the attachment's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 63))]
    pub namespace: Option<String>,
}

/// The Gateway and port that admit the attachment, or that last did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ServingGateway {
    pub namespace: String,
    pub name: String,
    #[schemars(with = "i32", range(min = 1, max = 65535))]
    pub port: u16,
    /// Where the hostname's DNS records should point.
    #[serde(default)]
    pub addresses: Vec<String>,
}
