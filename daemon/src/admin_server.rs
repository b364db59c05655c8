//! The admin server: metrics, maps, flows and traces over TLS, one request a connection, for authorized clients.

use std::{net::SocketAddr, sync::Arc};

use anyhow::Result;
use hyper::{
    Method, Request,
    body::{Body, Incoming},
};
use kube::Client;
use tokio::sync::Semaphore;

use crate::{
    Refusal, Reply,
    auth::{self, Authorizer},
    listener::{self, Peer},
    rate_limit::PerSecond,
    tls,
};

/// Each costs a TLS handshake.
const CONNECTIONS: PerSecond = PerSecond { each: 100, all: 400 };
const MAX_CONCURRENT_REQUESTS: usize = 4;

/// Named by its path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumString)]
pub enum Page {
    #[strum(serialize = "/metrics")]
    Metrics,
    #[strum(serialize = "/map")]
    Map,
    #[strum(serialize = "/flows")]
    Flows,
    #[strum(serialize = "/trace")]
    Trace,
}

/// A running admin server. It serves until the process ends.
#[derive(Clone)]
pub struct AdminServer {
    pub endpoint: SocketAddr,
    /// Of its certificate, whose key exists only in this process.
    pub fingerprint: String,
}

impl AdminServer {
    /// `answer` gets the page and the query string of each permitted request. It may block.
    pub fn open(
        endpoint: SocketAddr,
        client: Client,
        answer: impl Fn(Page, &str) -> Result<Reply, Refusal> + Send + Sync + 'static,
    ) -> Result<Self> {
        let (acceptor, fingerprint) = tls::self_signed(endpoint.ip())?;
        let permits = Arc::new(Semaphore::new(MAX_CONCURRENT_REQUESTS));
        let server = Arc::new(Server { auth: Authorizer::new(client), permits, answer: Arc::new(answer) });
        listener::open(endpoint, CONNECTIONS, move |stream, peer| {
            let handshake = acceptor.accept(stream);
            let server = server.clone();
            async move {
                if let Ok(stream) = handshake.await {
                    listener::serve_one_request(stream, |request| server.answer(request, &peer)).await;
                }
            }
        })?;
        Ok(Self { endpoint, fingerprint })
    }
}

type Handler = dyn Fn(Page, &str) -> Result<Reply, Refusal> + Send + Sync;

struct Server {
    auth: Authorizer,
    permits: Arc<Semaphore>,
    answer: Arc<Handler>,
}

impl Server {
    async fn answer(&self, request: Request<Incoming>, peer: &Peer) -> Result<Reply, Refusal> {
        if !request.body().is_end_stream() {
            return Err(Refusal::HasBody);
        }
        let token = auth::token(request.headers()).ok_or(Refusal::Unauthenticated)?;
        let page = request.uri().path().parse().ok();
        let page = page.filter(|_| request.method() == Method::GET).ok_or(Refusal::NoSuchPage)?;
        self.auth.check(peer.address, token, page).await?;
        peer.set_authenticated();

        let permit = self.permits.clone().acquire_owned().await.map_err(anyhow::Error::from)?;
        let answer = self.answer.clone();
        let query = request.uri().query().unwrap_or_default().to_owned();
        // The permit goes with the work, which outlives a client that hangs up.
        let work = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            answer(page, &query)
        });
        work.await.map_err(anyhow::Error::from)?
    }
}
