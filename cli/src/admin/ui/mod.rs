//! `ui`: a read-only web page, served on loopback with the user's own credentials. Its files are in `cli/web`.

mod address;
mod api;
mod assets;
mod guard;
mod history;
mod maps;
mod meter;
mod nodes;
mod preview;
mod query;
mod refusal;
mod search;
mod server;
mod snapshot;

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use api::Api;
use guard::Guard;
use mooring_api::nat::NATNode;
use serde_json::json;
use snapshot::{Scope, Snapshots};
use tokio::net::TcpListener;

use crate::{
    cluster::{Cluster, is_forbidden},
    holding::if_installed,
    output::{self, Output},
};

#[derive(clap::Args)]
pub(crate) struct Ui {
    /// The port on 127.0.0.1, or 0 for any free one
    #[arg(long, default_value_t = 9735)]
    port: u16,
}

impl Ui {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, self.port)).await.with_context(|| {
            format!("cannot listen on 127.0.0.1:{}; choose another with --port, or 0 for any", self.port)
        })?;
        let local = listener.local_addr()?;
        // Asks for no object, only to learn whether the user may.
        let scope = match if_installed(cluster.list_by::<NATNode>("metadata.name", "-").await) {
            Ok(_) => Scope::Cluster,
            Err(error) if is_forbidden(&error) => Scope::Namespace,
            Err(error) => return Err(error),
        };

        let token = format!("{:032x}", rand::random::<u128>());
        // A browser sends no fragment to any server, and the page takes the token out of it.
        let url = match cluster.chosen_namespace.as_ref().filter(|_| scope == Scope::Cluster) {
            Some(namespace) => format!("http://{local}/#/addresses?namespace={namespace}&token={token}"),
            None => format!("http://{local}/#/?token={token}"),
        };
        output::note("Open this link, and keep it to yourself. It works until you press Ctrl-C.");
        output.show(&json!({ "url": url }), || output::line(&url))?;

        let snapshots = Snapshots::start(cluster.clone(), scope);
        let api = Api::new(cluster, scope, snapshots);
        server::serve(&listener, &Guard::new(local.port(), &token), &api).await;
        Ok(())
    }
}
