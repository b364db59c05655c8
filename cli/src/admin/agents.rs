//! Reads the agents' admin servers, through the API server's pod proxy.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::{Api, ResourceExt};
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

/// An agent's answer, or why it gave none. Our own lack of a right is an error instead.
pub(super) type Reply<T> = Result<T, Finding>;

pub(super) struct Agents<'a> {
    cluster: &'a Cluster,
    /// By the namespace that the agents run in, each with the time of its issue.
    tokens: Mutex<HashMap<String, (String, Timestamp)>>,
}

pub(super) fn never_reported(subject: &str, node: &str) -> Finding {
    Finding::broken(subject, "AgentDown", &format!("no agent has reported from {node}")).with_fix(FIND_PODS)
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
        let request = http::Request::get(url).header(TOKEN_HEADER, token).body(Vec::new())?;
        let response = timeout(TIMEOUT, self.cluster.client.request_text(request)).await;
        let failure = match response.map(|it| it.map_err(plain)) {
            Ok(Ok(text)) => {
                let unreadable =
                    || format!("cannot read the answer of {name}; use the plugin of the cluster's version");
                return serde_json::from_str(&text).map(Ok).with_context(unreadable);
            }
            Ok(Err(error)) if error.downcast_ref().is_some_and(Answer::is_denial) => {
                return Err(error.context(rights()));
            }
            Ok(Err(error)) => error.to_string().replace("error trying to reach service: ", ""),
            Err(_) => format!("nothing came in {TIMEOUT:?}"),
        };
        let message = format!(
            "the agent of {name} does not answer, so its kernel stays as last programmed ({failure})"
        );
        let fix =
            format!("see why it stopped, or what blocks port {port}: kubectl -n {namespace} logs {pod}");
        Ok(Err(Finding::broken(&name, "AgentDown", &message).with_fix(fix)))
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
