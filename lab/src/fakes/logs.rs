//! The fake kubelet's port, from which the API server fetches a pod's log.

use std::{convert::Infallible, sync::Arc};

use anyhow::Result;
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::task::JoinSet;
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer},
};

use crate::Node;

const PORT: u16 = 10250;

impl Node {
    /// Gives `log` as that of every container on this node, until the result is dropped.
    pub fn serve_log(&self, log: String) -> Result<JoinSet<Result<()>>> {
        let address = self.addresses().v4;
        let made = rcgen::generate_simple_self_signed([address.to_string()])?;
        let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
        #[expect(deprecated, reason = "it takes ring, the only provider that is linked")]
        let config = ServerConfig::builder().with_no_client_auth();
        let config = config.with_single_cert(vec![made.cert.der().clone()], key.into())?;
        let acceptor = TlsAcceptor::from(Arc::new(config));
        let listener = self.tcp((address, PORT).into())?.listen(16)?;

        let mut server = JoinSet::new();
        server.spawn(async move {
            let answer =
                |_: Request<Incoming>| std::future::ready(Ok::<_, Infallible>(Response::new(log.clone())));
            loop {
                let stream = TokioIo::new(acceptor.accept(listener.accept().await?.0).await?);
                http1::Builder::new()
                    .keep_alive(false)
                    .serve_connection(stream, service_fn(answer))
                    .await
                    .ok();
            }
        });
        Ok(server)
    }
}
