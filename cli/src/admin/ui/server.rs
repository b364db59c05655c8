//! The HTTP server.

use std::{convert::Infallible, time::Duration};

use futures::{StreamExt, stream};
use http::{HeaderValue, Request, Response, header, request::Parts};
use http_body_util::Full;
use hyper::{
    body::{Bytes, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};

use super::{api::Api, assets, guard::Guard, query::Query, refusal::Refusal};
use crate::output;

const MAX_CONNECTIONS: usize = 128;
/// The most bytes of a request line and its headers. Other programs' cookies for localhost count.
const MAX_HEAD_BYTES: usize = 64 << 10;
const JSON: &str = "application/json";

/// The page loads only its own files, and no script can turn text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(&str, &str); 6] = [
    ("content-security-policy", POLICY),
    ("cache-control", "no-store"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
];

/// Serves until the process ends.
pub(super) async fn serve(listener: &TcpListener, guard: &Guard, api: &Api<'_>) {
    let connections = stream::repeat(listener).then(accept);
    let serve = async |connection| {
        let service = service_fn(async |request: Request<Incoming>| {
            Ok::<_, Infallible>(respond(&request.into_parts().0, guard, api).await)
        });
        let mut http = http1::Builder::new();
        // With a timer, hyper closes connections that send nothing.
        http.timer(TokioTimer::new()).max_buf_size(MAX_HEAD_BYTES);
        // A failure here is the client's.
        _ = http.serve_connection(TokioIo::new(connection), service).await;
    };
    connections.for_each_concurrent(MAX_CONNECTIONS, serve).await;
}

async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((connection, _)) => return connection,
            Err(error) => output::note(&format!("Warning: cannot accept a connection: {error}")),
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

async fn respond(request: &Parts, guard: &Guard, api: &Api<'_>) -> Response<Full<Bytes>> {
    let mut response = answer(request, guard, api).await.unwrap_or_else(|refusal| {
        let mut response = with_body(JSON, json!({ "error": refusal.to_string() }).to_string());
        *response.status_mut() = refusal.status();
        response
    });
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

async fn answer(request: &Parts, guard: &Guard, api: &Api<'_>) -> Result<Response<Full<Bytes>>, Refusal> {
    guard.check_source(request)?;
    if let Some((content_type, text)) = assets::find(request.uri.path()) {
        return Ok(with_body(content_type, text));
    }
    guard.check_token(&request.headers)?;
    let query = Query::parse(request.uri.query().unwrap_or_default());
    Ok(with_body(JSON, api.answer(request.uri.path(), &query).await?.to_string()))
}

fn with_body(content_type: &'static str, body: impl Into<Bytes>) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body.into()));
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
