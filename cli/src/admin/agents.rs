//! Reads the agents' admin servers, through the API server's pod proxy.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::{Api, ResourceExt, client::Body, core::Status};
use mooring_api::{
    nat::{NATNode, NATNodeStatus, PodRef},
    port::{AUDIENCE, INSPECTOR, TOKEN_HEADER},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::{sync::Mutex, time::timeout};

use super::finding::Finding;
use crate::cluster::{self, Answer, Cluster, plain};

const TIMEOUT: Duration = Duration::from_secs(10);
const AT_ONCE: usize = 32;
/// The shortest life that the API server gives a token.
const TOKEN_SECONDS: u32 = 600;

pub(super) const FIND_PODS: &str =
    "see why its pod does not run: kubectl get pods -A -o wide -l app.kubernetes.io/name=mooring";

/// What an agent was asked for, or why it did not come. Our own lack of a right is an error instead.
pub(super) type Reply<T> = Result<T, Finding>;

pub(super) struct Agents<'a> {
    cluster: &'a Cluster,
    /// By the namespace that the agents run in, each with the time of its issue.
    tokens: Mutex<HashMap<String, (String, Timestamp)>>,
}

pub(super) fn never_reported(subject: &str, node: &str) -> Finding {
    Finding::broken(subject, "AgentDown", &format!("no agent has reported from {node}")).with_fix(FIND_PODS)
}

enum Failure {
    Unreachable(String),
    /// In the agent's own words.
    Refused(String),
}

impl Failure {
    /// The API server reports a pod that it cannot reach in a `Status`, and an agent refuses in plain text.
    fn read(body: &[u8]) -> Self {
        match serde_json::from_slice::<Status>(body) {
            Ok(status) => Self::Unreachable(status.message.replace("error trying to reach service: ", "")),
            Err(_) => Self::Refused(String::from_utf8_lossy(body).trim().into()),
        }
    }

    fn finding(self, node: &str, port: u16, logs: &str) -> Finding {
        match self {
            Self::Unreachable(why) => {
                let message = format!(
                    "the agent of {node} does not answer, so its kernel stays as last programmed ({why})"
                );
                Finding::broken(node, "AgentDown", &message)
                    .with_fix(format!("see why it stopped, or what blocks port {port}: {logs}"))
            }
            Self::Refused(why) => Finding::broken(node, "AgentError", &format!("{node} answers {why:?}"))
                .with_fix(format!("try again, and if it lasts, see why: {logs}")),
        }
    }
}

impl<'a> Agents<'a> {
    pub(super) fn new(cluster: &'a Cluster) -> Self {
        Self { cluster, tokens: Mutex::default() }
    }

    /// The replies come in the order of `nodes`.
    pub(super) async fn get_all<T: DeserializeOwned>(
        &self,
        nodes: &[NATNode],
        path: &str,
    ) -> Result<Vec<Reply<T>>> {
        stream::iter(nodes).map(|node| self.get(node, path)).buffered(AT_ONCE).try_collect().await
    }

    pub(super) async fn get<T: DeserializeOwned>(&self, node: &NATNode, path: &str) -> Result<Reply<T>> {
        let name = node.name_any();
        let Some(NATNodeStatus { pod: Some(pod), endpoint: Some(endpoint), .. }) = &node.status else {
            return Ok(Err(never_reported(&name, &name)));
        };
        let PodRef { namespace, name: pod } = pod;
        let checked = |text| cluster::name(text).map_err(|why| anyhow!("NATNode {name} names no pod: {why}"));
        let namespace = checked(namespace)?;
        let pod = checked(pod)?;
        let port = endpoint.port();
        let rights = || format!("looking into nodes needs the chart's admin Role in {namespace}");

        let url = format!("/api/v1/namespaces/{namespace}/pods/https:{pod}:{port}/proxy{path}");
        let token = match self.token(&namespace).await {
            Err(error) if error.downcast_ref().is_some_and(Answer::is_not_found) => {
                let message = format!(
                    "the chart is gone from {namespace}, so the kernel of {name} stays as last programmed; install it again"
                );
                return Ok(Err(Finding::broken(&name, "AgentDown", &message)));
            }
            token => token.with_context(rights)?,
        };
        let request = http::Request::get(url).header(TOKEN_HEADER, token).body(Body::empty())?;
        let exchange = async {
            let (head, body) = self.cluster.client.send(request).await?.into_parts();
            Ok((head.status, body.collect_bytes().await?))
        };
        let failure = match timeout(TIMEOUT, exchange).await {
            Ok(Ok((code, body))) if code.is_success() => {
                let unreadable =
                    || format!("cannot read the answer of {name}; use the plugin of the cluster's version");
                return serde_json::from_slice(&body).map(Ok).with_context(unreadable);
            }
            Ok(Ok((code @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN), body))) => {
                let (Failure::Unreachable(why) | Failure::Refused(why)) = Failure::read(&body);
                return Err(anyhow!(Answer::new(code.as_u16(), &why)).context(rights()));
            }
            Ok(Ok((_, body))) => Failure::read(&body),
            Ok(Err(error)) => Failure::Unreachable(plain(error).to_string()),
            Err(_) => Failure::Unreachable(format!("nothing came in {TIMEOUT:?}")),
        };
        Ok(Err(failure.finding(&name, port, &format!("kubectl -n {namespace} logs {pod}"))))
    }

    async fn token(&self, namespace: &str) -> Result<String> {
        let mut tokens = self.tokens.lock().await;
        // By the wall clock, which runs on while a laptop sleeps.
        let now = Timestamp::now();
        tokens.retain(|_, (_, issued)| now.duration_since(*issued).as_secs() < i64::from(TOKEN_SECONDS / 2));
        if !tokens.contains_key(namespace) {
            let request = json!({ "spec": { "audiences": [AUDIENCE], "expirationSeconds": TOKEN_SECONDS } });
            let accounts = Api::<ServiceAccount>::namespaced(self.cluster.client.clone(), namespace);
            let answer = accounts.create_subresource("token", INSPECTOR, &Default::default(), &request).await;
            let answer: Value = answer.map_err(plain)?;
            let token = answer["status"]["token"].as_str().context("no token was issued")?;
            tokens.insert(namespace.into(), (token.into(), now));
        }
        Ok(tokens[namespace].0.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_that_refuses_is_not_reported_as_down() {
        let finding = |body: &str| Failure::read(body.as_bytes()).finding("node-1", 9733, "its logs");
        let refused = finding("the agent has yet to read the kernel\n");
        assert_eq!(refused.reason.unwrap(), "AgentError");
        assert_eq!(refused.message, r#"node-1 answers "the agent has yet to read the kernel""#);

        let message = "error trying to reach service: connection refused";
        let down = finding(&json!({ "kind": "Status", "code": 503, "message": message }).to_string());
        assert_eq!(down.reason.unwrap(), "AgentDown");
        assert!(down.message.ends_with("as last programmed (connection refused)"), "{}", down.message);
    }
}
