//! JSON lines on standard error. Standard output is kept for records and results.

use tracing_subscriber::EnvFilter;

/// These log several lines for each request, so they stay quiet unless `RUST_LOG` names them.
const QUIET: &str = "hyper_util=warn,kube_client::client=error,kube_runtime=warn,rustls=warn,tower=warn,netlink=error,aya=warn";

pub fn start_logging() {
    let log = tracing_subscriber::fmt().json().with_span_list(false).with_writer(std::io::stderr);
    log.with_env_filter(filter(&std::env::var("RUST_LOG").unwrap_or_default())).init();
}

fn filter(wanted: &str) -> EnvFilter {
    let chosen = EnvFilter::try_new(format!("{QUIET},{wanted}")).ok().filter(|_| !wanted.trim().is_empty());
    chosen.unwrap_or_else(|| format!("{QUIET},info").into())
}

#[cfg(test)]
mod tests {
    use tracing_subscriber::filter::LevelFilter;

    use super::*;

    #[test]
    fn a_blank_or_bad_filter_logs_at_info() {
        for wanted in ["", " ", "a=b=c"] {
            assert_eq!(filter(wanted).max_level_hint(), Some(LevelFilter::INFO), "{wanted:?}");
        }
        assert_eq!(filter("debug").max_level_hint(), Some(LevelFilter::DEBUG));
    }
}
