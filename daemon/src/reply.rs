//! The HTTP responses of the admin server and the probes.

use http_body_util::Full;
use hyper::{
    Response, StatusCode,
    body::Bytes,
    header::{CONTENT_TYPE, HeaderValue},
};
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};
use serde::Serialize;

pub struct Reply(pub(crate) Response<Full<Bytes>>);

impl Reply {
    pub fn json(value: &impl Serialize) -> anyhow::Result<Self> {
        Ok(Self::new("application/json", serde_json::to_vec(value)?))
    }

    pub fn metrics(registry: &Registry) -> anyhow::Result<Self> {
        Ok(Self::new(TEXT_FORMAT, TextEncoder::new().encode_to_string(&registry.gather())?))
    }

    pub(crate) fn line(text: &str) -> Self {
        Self::new("text/plain; charset=utf-8", format!("{text}\n"))
    }

    fn new(content_type: &'static str, body: impl Into<Bytes>) -> Self {
        let mut response = Response::new(Full::new(body.into()));
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        Self(response)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("show a ServiceAccount token for the audience mooring")]
    Unauthenticated,
    #[error("this ServiceAccount may not read this page")]
    Forbidden,
    #[error("no such page")]
    NoSuchPage,
    #[error("send no body")]
    HasBody,
    #[error("too many requests; try again in a second")]
    TooMany,
    #[error("cannot check the token now")]
    CannotCheck,
    /// This and the next show their text to the client, so it may reveal internals only to an authenticated one.
    #[error("{0}")]
    BadQuery(String),
    #[error("{0:#}")]
    Failed(#[from] anyhow::Error),
}

impl From<Refusal> for Reply {
    fn from(refusal: Refusal) -> Self {
        let mut reply = Self::line(&refusal.to_string());
        *reply.0.status_mut() = match refusal {
            Refusal::Unauthenticated => StatusCode::UNAUTHORIZED,
            Refusal::Forbidden => StatusCode::FORBIDDEN,
            Refusal::NoSuchPage => StatusCode::NOT_FOUND,
            Refusal::HasBody => StatusCode::PAYLOAD_TOO_LARGE,
            Refusal::TooMany => StatusCode::TOO_MANY_REQUESTS,
            Refusal::CannotCheck => StatusCode::SERVICE_UNAVAILABLE,
            Refusal::BadQuery(_) => StatusCode::BAD_REQUEST,
            Refusal::Failed(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        reply
    }
}
