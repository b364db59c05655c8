//! Instant queries to Prometheus, at its URL or through the API server's service proxy.

use std::{env, str::FromStr, time::Duration};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use http::{StatusCode, Uri};
use itertools::Itertools;
use jiff::Timestamp;
use kube::{Client, Config, client::Body};
use serde::{Deserialize, de::DeserializeOwned};

use crate::{
    cluster::{self, Cluster},
    proxy,
};

/// Prometheus's own limit on a query.
const TIMEOUT: Duration = Duration::from_secs(120);
const FORMS: &str =
    "write a URL such as http://localhost:9090, or a Service such as monitoring/prometheus:9090";

#[derive(Debug, PartialEq)]
pub(super) enum Location {
    Url(Uri),
    /// The path of its proxy on the API server.
    Service(String),
}

impl FromStr for Location {
    type Err = Error;

    /// No error repeats the text, which may hold a password.
    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim().trim_end_matches('/');
        ensure!(
            !text.contains('@'),
            "a password is not supported; name Prometheus's Service, or forward its port"
        );
        ensure!(!text.contains(['?', '#']), "leave out the query; {FORMS}");
        let Some((scheme, rest)) = text.split_once("://") else {
            return service_proxy(text).map(Self::Service).context(FORMS);
        };
        let scheme = scheme.to_ascii_lowercase();
        ensure!(["http", "https"].contains(&&*scheme), FORMS);
        format!("{scheme}://{rest}").parse().ok().map(Self::Url).context(FORMS)
    }
}

/// Reads `NAMESPACE/[https:]NAME:PORT[/PATH]`.
fn service_proxy(text: &str) -> Option<String> {
    let mut segments = text.split('/');
    let namespace = cluster::name(segments.next()?).ok()?;
    let service: Vec<_> = segments.next()?.split(':').map(cluster::name).try_collect().ok()?;
    let is_whole = match &service[..] {
        [scheme, _name, _port] => scheme == "http" || scheme == "https",
        parts => parts.len() == 2,
    };
    let is_plain = |segment: &str| {
        !segment.trim_matches('.').is_empty()
            && segment.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte))
    };
    let proxy = format!("/api/v1/namespaces/{namespace}/services/{}/proxy", service.join(":"));
    (is_whole && segments.clone().all(is_plain)).then(|| segments.fold(proxy, |path, it| path + "/" + it))
}

pub(super) struct Prometheus {
    client: Client,
    path: String,
}

#[derive(Deserialize)]
struct Response<Labels> {
    data: Vector<Labels>,
    /// Thanos and VictoriaMetrics say in these two that a store did not answer.
    #[serde(default)]
    warnings: Vec<String>,
    #[serde(default, rename = "isPartial")]
    is_partial: bool,
}

#[derive(Deserialize)]
struct Vector<Labels> {
    result: Vec<Sample<Labels>>,
}

#[derive(Deserialize)]
struct Sample<Labels> {
    metric: Labels,
    value: (f64, String),
}

/// Prometheus's, or the API server's.
#[derive(Deserialize)]
struct Refusal {
    #[serde(alias = "error")]
    message: String,
}

impl Prometheus {
    /// The user's credentials go only to the API server.
    pub(super) fn open(location: Location, cluster: &Cluster) -> Result<Self> {
        let (mut config, path) = match location {
            Location::Service(path) => (Config::clone(&cluster.config), path),
            Location::Url(url) => {
                let mut config = Config::new(url);
                config.proxy_url = proxy::choose(&config.cluster_url, None, |name| env::var(name).ok())?;
                (config, String::new())
            }
        };
        config.read_timeout = Some(TIMEOUT);
        config.default_retry = false;
        Ok(Self { client: config.try_into()?, path })
    }

    /// The values must be counts.
    pub(super) async fn query<L: DeserializeOwned>(
        &self,
        query: &str,
        at: Timestamp,
    ) -> Result<Vec<(L, u64)>> {
        let parameters = [("query", query), ("time", &format!("{at:.3}"))];
        let parameters = form_urlencoded::Serializer::new(String::new()).extend_pairs(parameters).finish();
        let request =
            http::Request::get(format!("{}/api/v1/query?{parameters}", self.path)).body(Body::empty())?;
        let exchange = async {
            let (head, body) = self.client.send(request).await?.into_parts();
            anyhow::Ok((head.status, body.collect_bytes().await?))
        };
        let (status, body) = exchange.await.map_err(|error| {
            anyhow!(
                "no answer from Prometheus ({}); check --prometheus, or ask for less with -n",
                error.root_cause()
            )
        })?;
        read(status, &body)
    }
}

fn read<L: DeserializeOwned>(status: StatusCode, body: &[u8]) -> Result<Vec<(L, u64)>> {
    if !status.is_success() {
        let cause = serde_json::from_slice(body).map_or(status.to_string(), |it: Refusal| it.message);
        let fix = match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                "you need the right to get services/proxy of Prometheus's Service, or a URL that asks for no login"
            }
            StatusCode::UNPROCESSABLE_ENTITY => "ask for one tenant at a time, with -n",
            _ => "check --prometheus, its port and its path",
        };
        bail!("cannot query Prometheus ({cause}); {fix}");
    }
    let Response { data, warnings, is_partial } = serde_json::from_slice(body)
        .context("the answer is not Prometheus's; check --prometheus and its path")?;
    ensure!(
        warnings.is_empty() && !is_partial,
        "Prometheus gave only part of its data {warnings:?}, which would make a wrong bill; try again later"
    );
    let count = |Sample { metric, value: (_, text) }| {
        let number = text.parse().ok().filter(|it: &f64| it.is_finite() && *it >= 0.0);
        Ok((metric, number.with_context(|| format!("Prometheus gave {text:?} as a count"))? as u64))
    };
    data.result.into_iter().map(count).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_location_is_a_url_or_a_service_and_leads_nowhere_else() {
        let proxy = |rest| Location::Service(format!("/api/v1/namespaces/monitoring/services/{rest}"));
        for (written, location) in [
            (" Monitoring/Prometheus:9090/\r\n", proxy("prometheus:9090/proxy")),
            ("monitoring/https:vm:web/select/0/prometheus", proxy("https:vm:web/proxy/select/0/prometheus")),
            (
                "HTTP://[2001:db8::1]:9090/prom/",
                Location::Url(Uri::from_static("http://[2001:db8::1]:9090/prom")),
            ),
        ] {
            assert_eq!(written.parse::<Location>().unwrap(), location);
        }
        for written in [
            "",
            "localhost:9090",
            "monitoring/prometheus",
            "monitoring/prometheus:9090/../../secrets",
            "monitoring/prometheus:9090/%2e%2e",
            "http://example.com/graph?secret",
            "https://user:secret@example.com",
            "ftp://example.com",
            "http://",
        ] {
            let error = format!("{:#}", written.parse::<Location>().unwrap_err());
            assert!(error.contains("Service") && !error.contains("secret"), "{written}: {error}");
        }
    }

    #[test]
    fn only_a_whole_answer_of_counts_is_believed() {
        let answer = |value, warnings: &[&str]| json!({"data": {"result": [{"metric": {}, "value": [1.5, value]}]}, "warnings": warnings});
        let read = |status, body: Value| read::<Value>(status, body.to_string().as_bytes());
        assert_eq!(read(StatusCode::OK, answer("1.5e+15", &[])).unwrap()[0].1, 1_500_000_000_000_000);
        for (status, body, cause) in [
            (StatusCode::OK, answer("NaN", &[]), "as a count"),
            (StatusCode::OK, answer("1", &["store down"]), "store down"),
            (StatusCode::OK, json!("<html>"), "not Prometheus's"),
            (StatusCode::UNPROCESSABLE_ENTITY, json!({"error": "too many samples"}), "too many samples"),
            (StatusCode::BAD_GATEWAY, json!("<html>"), "502"),
        ] {
            assert!(read(status, body).unwrap_err().to_string().contains(cause), "{cause}");
        }
    }
}
