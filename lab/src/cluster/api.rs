//! Clients of the lab's API server, usable from outside the lab's network.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    net::{Ipv4Addr, SocketAddr},
};

use anyhow::{Context, Result, ensure};
use hyper_util::rt::{TokioExecutor, TokioIo};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::{
    Api, Client, Config, Resource,
    api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams},
    client::ConfigExt,
    core::Request,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{
    Host,
    cluster::{control_plane::ETCD, objects::named},
    eventually,
};

/// The API server as one user sees it.
#[derive(Clone)]
pub struct Cluster {
    client: Client,
    config: Config,
    host: Host,
}

impl Cluster {
    /// Connects from inside `host`, whichever thread makes the request.
    pub(crate) fn new(host: &Host, config: Config) -> Result<Self> {
        let from = host.clone();
        let server: SocketAddr =
            config.cluster_url.authority().context("the URL has no host")?.as_str().parse()?;
        let connector = tower::service_fn(move |_| {
            let socket = from.tcp((Ipv4Addr::UNSPECIFIED, 0).into());
            Box::pin(async move {
                let stream = socket?.connect(server).await?;
                stream.set_nodelay(true)?;
                anyhow::Ok(TokioIo::new(stream))
            })
        });
        let https = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
            .build(config.rustls_https_connector_with_connector(connector)?);
        let service = tower::ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .option_layer(config.auth_layer()?)
            .layer(config.extra_headers_layer()?)
            .map_err(tower::BoxError::from)
            .service(https);
        Ok(Self { client: Client::new(service, "default"), config, host: host.clone() })
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// The same server, as `user` sees it.
    pub fn as_user(&self, user: &str) -> Result<Self> {
        let mut config = self.config.clone();
        config.auth_info.impersonate = Some(user.into());
        Self::new(&self.host, config)
    }

    /// The same server, as the bearer of `token` sees it.
    pub fn with_token(&self, token: &str) -> Result<Self> {
        let mut config = self.config.clone();
        config.auth_info.token = Some(token.into());
        Self::new(&self.host, config)
    }

    /// The JSON gateway of the etcd behind the server.
    pub fn etcd(&self) -> Result<Client> {
        let mut config = self.config.clone();
        (config.cluster_url, config.auth_info) = (format!("http://{ETCD}").parse()?, Default::default());
        Ok(Self::new(&self.host, config)?.client)
    }

    /// Creates or updates an object by server-side apply, and returns it as stored.
    pub async fn apply(&self, object: impl Serialize) -> Result<Value> {
        let object = serde_json::to_value(object)?;
        let (api, name) = self.api_of(&object)?;
        let stored = api.patch(&name, &PatchParams::apply("lab").force(), &Patch::Apply(&object)).await;
        Ok(serde_json::to_value(stored.with_context(|| format!("applying {} {name}", object["kind"]))?)?)
    }

    /// Asks in a dry run whether the server would create `object`.
    pub async fn try_create(&self, object: &Value) -> Result<()> {
        let (api, name) = self.api_of(object)?;
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        let created = api.create(&dry_run, &serde_json::from_value(object.clone())?).await;
        created.map(drop).with_context(|| format!("creating {} {name}", object["kind"]))
    }

    /// Merges `status` into the status of `object`.
    pub async fn set_status(&self, object: &Value, status: Value) -> Result<Value> {
        let (api, name) = self.api_of(object)?;
        let patch = Patch::Merge(json!({"status": status}));
        Ok(serde_json::to_value(api.patch_status(&name, &PatchParams::default(), &patch).await?)?)
    }

    /// Deletes `object` with no grace period, if it exists. Does not wait for finalizers.
    pub async fn delete(&self, object: &Value) -> Result<()> {
        let (api, name) = self.api_of(object)?;
        match api.delete(&name, &DeleteParams::background().grace_period(0)).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
            outcome => Ok(outcome.map(drop)?),
        }
    }

    /// Reads `object` again.
    pub async fn get(&self, object: &Value) -> Result<Value> {
        let (api, name) = self.api_of(object)?;
        Ok(serde_json::to_value(api.get(&name).await?)?)
    }

    /// All objects of a kind, in all namespaces.
    pub async fn list<K>(&self) -> Result<Vec<K>>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        Ok(Api::all(self.client()).list(&Default::default()).await?.items)
    }

    /// Creates a namespace that is ready for pods, unless it exists.
    pub async fn namespace(&self, name: &str) -> Result<()> {
        self.apply(named("v1", "Namespace", name)).await?;
        self.apply(named("v1", "ServiceAccount", &format!("{name}/default"))).await.map(drop)
    }

    /// A token of a ServiceAccount, for this TokenRequest's `spec`.
    pub async fn token(&self, namespace: &str, account: &str, spec: Value) -> Result<String> {
        let answer: Value = Api::<ServiceAccount>::namespaced(self.client(), namespace)
            .create_subresource("token", account, &Default::default(), &json!({"spec": spec}))
            .await?;
        Ok(answer["status"]["token"].as_str().context("no token was issued")?.into())
    }

    /// The writes that the server has been asked for, done or refused, by the labels of its metric.
    /// Counts those to Mooring's kinds, and to these resources of the core group.
    /// The IPAddressHistory is left out, since it is renewed like a Lease.
    pub async fn writes(&self, core: &[&str]) -> Result<BTreeMap<String, u64>> {
        let metrics = self.client.request_text(Request::new("").get("metrics", &Default::default())?).await?;
        let is_counted = |(labels, _): &(&str, &str)| {
            let has = |label, values: &[&str]| {
                values.iter().any(|it| labels.contains(&format!(",{label}=\"{it}\"")))
            };
            has("verb", &["POST", "PUT", "PATCH", "APPLY", "DELETE"])
                && !has("resource", &["ipaddresshistories"])
                && (has("group", &["local.sdn.cozystack.io"]) || has("group", &[""]) && has("resource", core))
        };
        let series = metrics
            .lines()
            .filter_map(|line| line.strip_prefix("apiserver_request_total{")?.split_once("} "));
        series.filter(is_counted).map(|(labels, count)| Ok((labels.into(), count.parse()?))).collect()
    }

    pub(crate) async fn ready(&self) -> Result<()> {
        eventually("the API server is ready", async || {
            let request = Request::new("").get("readyz", &Default::default())?;
            let answer = self.client.request_text(request).await?;
            ensure!(answer == "ok", "{answer}");
            Ok(())
        })
        .await
    }

    fn api_of(&self, object: &Value) -> Result<(Api<DynamicObject>, String)> {
        let object: DynamicObject = serde_json::from_value(object.clone())?;
        let kind =
            GroupVersionKind::try_from(object.types.context("the object has no apiVersion and kind")?)?;
        let resource = ApiResource::from_gvk(&kind);
        let api = match &object.metadata.namespace {
            Some(namespace) => Api::namespaced_with(self.client(), namespace, &resource),
            None => Api::all_with(self.client(), &resource),
        };
        Ok((api, object.metadata.name.context("the object has no name")?))
    }
}
