//! The connection to the API server, chosen as kubectl chooses it.

use std::{env, fmt::Debug, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use kube::{
    Api, Client, Config, Resource,
    api::{ApiResource, DynamicObject, ListParams},
    config::{KubeConfigOptions, Kubeconfig},
    core::{DeserializeGuard, NamespaceResourceScope, error_boundary::InvalidObject},
};
use serde::de::DeserializeOwned;

use crate::{output, proxy};

const TIMEOUT: Duration = Duration::from_secs(30);
const PAGE: u32 = 500;

#[derive(clap::Args)]
pub(crate) struct Connection {
    /// The namespace to work in
    #[arg(short, long, global = true, value_parser = name)]
    namespace: Option<String>,
    /// Look in every namespace
    #[arg(short = 'A', long, global = true)]
    pub(crate) all_namespaces: bool,
    /// The kubeconfig context to use
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The kubeconfig file to use
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The user to impersonate
    #[arg(long = "as", global = true, value_name = "USER")]
    user: Option<String>,
    /// A group to impersonate
    #[arg(long = "as-group", global = true, value_name = "GROUP", requires = "user")]
    groups: Vec<String>,
}

impl Connection {
    pub(crate) async fn open(self) -> Result<Cluster> {
        let options = KubeConfigOptions { context: self.context, ..KubeConfigOptions::default() };
        // SAFETY: the runtime has one thread, and starts no other before the first request.
        let hidden = unsafe { proxy::HiddenVariables::new() };
        let config = match self.kubeconfig {
            Some(file) => match Kubeconfig::read_from(file) {
                Ok(file) => Config::from_custom_kubeconfig(file, &options).await,
                Err(error) => Err(error),
            },
            None if options.context.is_some() => Config::from_kubeconfig(&options).await,
            None => {
                Config::from_kubeconfig(&options).await.or_else(|error| Config::incluster().or(Err(error)))
            }
        };
        drop(hidden);
        // These errors hold their causes in their own text.
        let mut config =
            config.map_err(|error| anyhow!("{error}; check KUBECONFIG, --kubeconfig and --context"))?;
        config.proxy_url =
            proxy::choose(&config.cluster_url, config.proxy_url.as_ref(), |name| env::var(name).ok())?;
        if self.user.is_some() {
            config.auth_info.impersonate = self.user;
            config.auth_info.impersonate_groups = Some(self.groups);
        }
        config.read_timeout = Some(TIMEOUT);
        // An agent that is down shows as a 503, which is an answer and not worth minutes of retries.
        config.default_retry = false;
        let chosen_namespace = self.namespace.filter(|_| !self.all_namespaces);
        Ok(Cluster { client: config.clone().try_into()?, config: Arc::new(config), chosen_namespace })
    }
}

/// Reads an object's name, in any letter case. Nothing else may become part of a URL.
pub(crate) fn name(text: &str) -> Result<String, String> {
    let name = text.trim().to_ascii_lowercase();
    let is_word = |word: &str| {
        !word.is_empty()
            && word.trim_matches('-') == word
            && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    if name.len() <= 253 && name.split('.').all(is_word) {
        Ok(name)
    } else {
        Err("a name is up to 253 letters, digits, '-' and '.', with a letter or digit at each end".into())
    }
}

/// A kind whose Rust type we know.
pub(crate) trait Kind: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned {}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned> Kind for K {}

#[derive(Clone)]
pub(crate) struct Cluster {
    pub(crate) client: Client,
    /// What the client was made from.
    pub(crate) config: Arc<Config>,
    /// What `--namespace` says.
    pub(crate) chosen_namespace: Option<String>,
}

impl Cluster {
    pub(crate) fn namespace(&self) -> &str {
        self.chosen_namespace.as_deref().unwrap_or(self.client.default_namespace())
    }

    /// Whether a command that spans the cluster, unless told otherwise, is to include a namespace.
    pub(crate) fn covers(&self, namespace: &str) -> bool {
        self.chosen_namespace.as_ref().is_none_or(|chosen| chosen == namespace)
    }

    pub(crate) async fn list<K: Kind>(&self) -> Result<Vec<K>> {
        self.list_where(ListParams::default()).await
    }

    pub(crate) async fn list_where<K: Kind>(&self, selection: ListParams) -> Result<Vec<K>> {
        pages(Api::all(self.client.clone()), selection).await
    }

    /// Those whose `field`, such as `spec.nodeName`, has this value.
    pub(crate) async fn list_by<K: Kind>(&self, field: &str, value: &str) -> Result<Vec<K>> {
        self.list_where(ListParams::default().fields(&format!("{field}={value}"))).await
    }

    /// Every object of a kind as it is stored, even one that our types cannot read.
    pub(crate) async fn list_untyped<K: Kind>(&self) -> Result<Vec<DynamicObject>> {
        let api = Api::all_with(self.client.clone(), &ApiResource::erase::<K>(&()));
        every_page(api, ListParams::default(), &K::kind(&())).await
    }

    /// One object of the namespace that we work in. An empty name, as of an unset field, finds none.
    pub(crate) async fn get<K: Kind<Scope = NamespaceResourceScope>>(&self, name: &str) -> Result<Option<K>> {
        if name.is_empty() { Ok(None) } else { self.get_in(self.namespace(), name).await }
    }

    pub(crate) async fn get_in<K>(&self, namespace: &str, name: &str) -> Result<Option<K>>
    where
        K: Kind<Scope = NamespaceResourceScope>,
    {
        Api::namespaced(self.client.clone(), namespace).get_opt(name).await.map_err(plain)
    }

    /// The objects of one namespace, or of all.
    pub(crate) async fn list_in<K>(&self, namespace: Option<&str>) -> Result<Vec<K>>
    where
        K: Kind<Scope = NamespaceResourceScope>,
    {
        let client = self.client.clone();
        let api = namespace.map_or(Api::all(client.clone()), |namespace| Api::namespaced(client, namespace));
        pages(api, ListParams::default()).await
    }
}

/// An object that cannot be read is reported, and does not hide the others.
async fn pages<K: Kind>(api: Api<DeserializeGuard<K>>, parameters: ListParams) -> Result<Vec<K>> {
    let listed = every_page(api, parameters, &K::kind(&())).await?;
    let warn = |bad: InvalidObject| {
        output::note(&format!(
            "Warning: cannot read {} {}; use the plugin of the cluster's version: {}",
            K::kind(&()),
            bad.metadata.name.unwrap_or_default(),
            bad.error
        ));
    };
    Ok(listed.into_iter().filter_map(|DeserializeGuard(object)| object.map_err(warn).ok()).collect())
}

async fn every_page<T>(api: Api<T>, parameters: ListParams, kind: &str) -> Result<Vec<T>>
where
    T: Clone + Debug + DeserializeOwned,
{
    let mut parameters = parameters.limit(PAGE);
    let mut objects = Vec::new();
    loop {
        let page = api.list(&parameters).await.map_err(|error| match error {
            kube::Error::Api(status) if status.code == 404 => NotInstalled(kind.into()).into(),
            error => plain(error),
        })?;
        objects.extend(page.items);
        parameters.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if parameters.continue_token.is_none() {
            return Ok(objects);
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("this cluster has no kind {0}; install Mooring's chart with that stage on, or check --context")]
pub(crate) struct NotInstalled(String);

/// What the API server answered.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Answer {
    code: u16,
    message: String,
}

impl Answer {
    pub(crate) fn new(code: u16, message: &str) -> Self {
        Self { code, message: message.trim().into() }
    }

    pub(crate) fn is_denial(&self) -> bool {
        matches!(self.code, 401 | 403)
    }

    pub(crate) fn is_conflict(&self) -> bool {
        self.code == 409
    }

    pub(crate) fn is_not_found(&self) -> bool {
        self.code == 404
    }
}

/// Whether the user is known, and lacks the right.
pub(crate) fn is_forbidden(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|answer: &Answer| answer.code == 403)
}

/// Puts kube's errors, which repeat themselves and dump structs, into one sentence.
pub(crate) fn plain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) if status.code == 404 && status.message.contains("page not found") => {
            anyhow!("this cluster does not have the kind; install Mooring's chart, or check --context")
        }
        kube::Error::Api(status) => Answer::new(status.code, &status.message).into(),
        error => anyhow!(
            "no answer from the API server ({}); check that kubectl reaches it",
            anyhow!(error).root_cause()
        ),
    }
}
