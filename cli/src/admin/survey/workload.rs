//! DaemonSets and Deployments, by which the neighbours and their versions are recognised.

use derive_more::Display;
use itertools::Itertools;
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment},
    core::v1::{Container, PodSpec},
    rbac::v1::ClusterRoleBinding,
};
use kube::api::ObjectMeta;

pub(super) const ARCHITECTURE: &str = "kubernetes.io/arch";

/// A major and a minor version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display)]
#[display("{_0}.{_1}")]
pub(super) struct Version(pub(super) u32, pub(super) u32);

impl Version {
    /// Reads the start of such as `v1.33.4+k3s1` or `6.8-generic`.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (major, rest) = text.trim().trim_start_matches(['v', 'V']).split_once('.')?;
        let minor = rest.split(|it: char| !it.is_ascii_digit()).next()?;
        Some(Self(major.parse().ok()?, minor.parse().ok()?))
    }
}

#[derive(Display)]
#[display("{}/{}", self.namespace(), metadata.name.as_deref().unwrap_or_default())]
pub(super) struct Workload {
    metadata: ObjectMeta,
    pod: PodSpec,
    /// A Deployment that is scaled to zero is no neighbour, but its settings still tell how it is installed.
    runs: bool,
}

impl From<DaemonSet> for Workload {
    fn from(DaemonSet { metadata, spec, .. }: DaemonSet) -> Self {
        Self::new(metadata, spec.and_then(|spec| spec.template.spec), true)
    }
}

impl From<Deployment> for Workload {
    fn from(Deployment { metadata, spec, .. }: Deployment) -> Self {
        let spec = spec.unwrap_or_default();
        Self::new(metadata, spec.template.spec, spec.replicas != Some(0))
    }
}

impl Workload {
    fn new(metadata: ObjectMeta, pod: Option<PodSpec>, runs: bool) -> Self {
        Self { metadata, pod: pod.unwrap_or_default(), runs }
    }

    /// Whether an admin has put it there. A tenant can copy a neighbour's names, labels and image,
    /// but not the rights over the whole cluster without which it could not do that one's work.
    pub(super) fn is_trusted(&self, bindings: &[ClusterRoleBinding]) -> bool {
        let mut subjects = bindings.iter().flat_map(|binding| binding.subjects.iter().flatten());
        self.namespace() == "kube-system"
            || subjects.any(|it| {
                it.kind == "ServiceAccount"
                    && it.name == self.pod.service_account_name.as_deref().unwrap_or("default")
                    && it.namespace.as_deref() == Some(self.namespace())
            })
    }

    pub(super) fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub(super) fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.as_ref()?.get(key).map(String::as_str)
    }

    pub(super) fn is_on_host_network(&self) -> bool {
        self.runs && self.pod.host_network == Some(true)
    }

    pub(super) fn is_moorings_controller(&self) -> bool {
        self.label("app.kubernetes.io/name") == Some("mooring")
            && self.label("app.kubernetes.io/component") == Some("controller")
    }

    /// Whether it runs, and it or its image has this name. A release's name may change the first, and a mirror the second.
    pub(super) fn is_named(&self, name: &str) -> bool {
        let is_it = |(image, _)| image == name || self.metadata.name.as_deref() == Some(name);
        self.runs && self.image().is_some_and(is_it)
    }

    pub(super) fn image_version(&self) -> Option<Version> {
        Version::parse(self.image()?.1)
    }

    /// The last part of the first image's repository, and its tag.
    fn image(&self) -> Option<(&str, &str)> {
        let reference = self.container()?.image.as_deref()?.split('@').next()?.rsplit('/').next()?;
        Some(reference.split_once(':').unwrap_or((reference, "")))
    }

    fn container(&self) -> Option<&Container> {
        self.pod.containers.first()
    }

    /// The values of the arguments `--NAME=VALUE`.
    pub(super) fn flag<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        let arguments = self.container().into_iter().flat_map(|container| container.args.iter().flatten());
        arguments.filter_map(move |it| it.strip_prefix("--")?.strip_prefix(name)?.strip_prefix('='))
    }

    pub(super) fn variable(&self, name: &str) -> Option<&str> {
        self.container()?.env.as_ref()?.iter().find(|variable| variable.name == name)?.value.as_deref()
    }

    /// Those that its node affinity asks for.
    pub(super) fn architectures(&self) -> Option<Vec<String>> {
        let affinity = self.pod.affinity.as_ref()?.node_affinity.as_ref()?;
        let terms =
            &affinity.required_during_scheduling_ignored_during_execution.as_ref()?.node_selector_terms;
        let mut requirements = terms.iter().flat_map(|term| term.match_expressions.iter().flatten());
        requirements.find(|it| it.key == ARCHITECTURE)?.values.clone()
    }
}

/// The first few names, and how many more there are.
pub(super) fn some_of(names: &[String]) -> String {
    const SHOWN: usize = 3;
    let shown = names.iter().take(SHOWN).join(", ");
    match names.len().saturating_sub(SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_deployment_that_is_scaled_to_zero_keeps_its_flags_and_is_no_neighbour() {
        let pod = json!({"containers": [{"name": "a", "image": "a:1.0", "args": ["--ledger=true"]}]});
        let spec = json!({"replicas": 0, "selector": {}, "template": {"spec": pod}});
        let workload = Workload::from(serde_json::from_value::<Deployment>(json!({"spec": spec})).unwrap());
        assert_eq!(workload.flag("ledger").collect_vec(), ["true"]);
        assert!(!workload.is_named("a"));
    }
}
