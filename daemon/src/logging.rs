//! JSON lines on standard error. Standard output is kept for records and results.

use tracing_subscriber::EnvFilter;

/// These log several lines for each request, so they stay quiet unless `RUST_LOG` names them.
const QUIET: &str = "hyper_util=warn,kube_client::client=error,kube_runtime=warn,rustls=warn,tower=warn,netlink=error,aya=warn";

pub fn start_logging() {
    let wanted = std::env::var("RUST_LOG").ok().filter(|wanted| !wanted.trim().is_empty());
    let filter = wanted.and_then(|wanted| EnvFilter::try_new(format!("{QUIET},{wanted}")).ok());
    let filter = filter.unwrap_or_else(|| format!("{QUIET},info").into());
    let log = tracing_subscriber::fmt().json().with_span_list(false).with_writer(std::io::stderr);
    log.with_env_filter(filter).init();
}
