//! Pods, VMs, VMIs and EndpointSlices: what stands behind a Service.

use std::net::IpAddr;

use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::{
    api::{core::v1 as core, discovery::v1::EndpointSlice},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use mooring_api::{
    Family,
    attachment::PlainKind,
    keys::annotation::DIGEST,
    nat::{Workload, WorkloadKind},
    network::{
        kube_ovn::{ADDRESS_ANNOTATION, SUBNET_ANNOTATION},
        pod_obstacle,
    },
    range::parse_address,
};

use super::{
    Index, Key, Link, Meta, Record, Row, Service, digest, fingerprint, foreign,
    meta::{annotation, label},
};

/// KubeVirt gives it to a VMI's pods, with the VMI's UID. Its labels that hold a name hold the guest's hostname.
pub(crate) const LAUNCHER_LABEL: &str = "kubevirt.io/created-by";
pub(crate) const SLICE_SERVICE: &str = "kubernetes.io/service-name";
pub(crate) const SLICE_MANAGER: &str = "endpointslice.kubernetes.io/managed-by";

/// What the chart labels the agents' pods with.
const AGENT_LABELS: [(&str, &str); 2] =
    [("app.kubernetes.io/name", "mooring"), ("app.kubernetes.io/component", "agent")];

#[derive(PartialEq)]
pub(crate) struct Pod {
    /// A fingerprint of each label, with the namespace.
    labels: Vec<u64>,
    /// A short fingerprint of each label's key.
    label_keys: Vec<u32>,
    pub node: String,
    /// At most one of each family. Empty before the pod starts and once it has finished.
    pub ips: Vec<IpAddr>,
    /// What Kube-OVN has set aside for it while it has no `ips` yet. Tenants can write anything here.
    pub expected_ips: Vec<IpAddr>,
    /// Changes whenever the pod may have a new network namespace.
    pub sandbox: String,
    /// The latest time at which its sandbox is known to have existed.
    pub running_since: Option<Timestamp>,
    pub host_network: bool,
    pub ready: bool,
    /// The Kube-OVN Subnet that it is in.
    pub subnet: Option<String>,
    /// Why its annotations keep it from being served.
    pub obstacle: Option<String>,
    /// The name and UID of the VMI that it launches.
    vmi: Option<(String, String)>,
}

/// When the sandbox became ready, or a container last started in it.
fn last_start(status: &core::PodStatus) -> Option<Timestamp> {
    let containers =
        [&status.init_container_statuses, &status.container_statuses].into_iter().flatten().flatten();
    let states = containers.flat_map(|it| [&it.state, &it.last_state]).flatten();
    let starts = states.flat_map(|it| {
        [it.running.as_ref().map(|it| &it.started_at), it.terminated.as_ref().map(|it| &it.started_at)]
    });
    let is_ready = |it: &&core::PodCondition| it.type_ == "PodReadyToStartContainers" && it.status == "True";
    let ready = status.conditions.iter().flatten().filter(is_ready).map(|it| &it.last_transition_time);
    starts.flatten().chain(ready).flatten().map(|time| time.0).max()
}

fn label_print(namespace: &str, key: &str, value: &str) -> u64 {
    fingerprint((namespace, key, value))
}

fn key_print(key: &str) -> u32 {
    fingerprint(key) as u32
}

impl Record for Pod {
    type Object = core::Pod;
    const KEEPS_OWNERS: bool = false;

    fn parse(core::Pod { metadata, spec, status }: core::Pod) -> Self {
        let spec = spec.unwrap_or_default();
        let status = status.unwrap_or_default();
        let namespace = metadata.namespace.as_deref().unwrap_or_default();
        let finished = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
        let ips = status.pod_ips.iter().flatten().filter_map(|entry| parse_address(&entry.ip).ok());
        let is_ready =
            |condition: &core::PodCondition| condition.type_ == "Ready" && condition.status == "True";
        // No field names the sandbox, but a new one restarts every container.
        let containers = status.container_statuses.iter().flatten();
        let first_container = containers.filter_map(|it| it.container_id.as_deref()).next();
        let labels = metadata.labels.iter().flatten();
        let vmi =
            Some(Workload::of_pod(&metadata)).filter(|it| it.kind == WorkloadKind::VirtualMachineInstance);
        let is_starting = !finished && spec.node_name.is_some() && ips.clone().next().is_none();
        let expected = annotation(&metadata, ADDRESS_ANNOTATION).filter(|_| is_starting).unwrap_or_default();
        Self {
            expected_ips: expected
                .split(',')
                .take(2)
                .filter_map(|ip| parse_address(ip).ok())
                .sorted()
                .collect(),
            vmi: vmi.map(|vmi| (vmi.name, vmi.uid)),
            sandbox: digest(serde_json::json!([metadata.uid, first_container]).to_string()),
            label_keys: labels.clone().map(|(key, _)| key_print(key)).collect(),
            running_since: last_start(&status),
            labels: labels.map(|(key, value)| label_print(namespace, key, value)).collect(),
            subnet: annotation(&metadata, SUBNET_ANNOTATION).map(String::from),
            obstacle: metadata.annotations.as_ref().and_then(pod_obstacle),
            node: spec.node_name.unwrap_or_default(),
            ips: ips.filter(|_| !finished).unique_by(|&ip| Family::of(ip)).sorted().collect(),
            host_network: spec.host_network.unwrap_or(false),
            ready: metadata.deletion_timestamp.is_none() && status.conditions.iter().flatten().any(is_ready),
        }
    }

    fn links(&self, meta: &Meta) -> Vec<Link> {
        if self.ips.is_empty() {
            let vmi = self.vmi.iter().filter(|_| !self.expected_ips.is_empty());
            return vmi.map(|(_, uid)| Link::owner(uid)).collect();
        }
        let own_ips = self.ips.iter().filter(|_| !self.host_network).copied().map(Link::Ip);
        let has = |(key, value): &(&str, &str)| {
            self.labels.contains(&label_print(meta.key.namespace(), key, value))
        };
        let agent =
            (self.ready && AGENT_LABELS.iter().all(has)).then(|| Link::Node(self.node.as_str().into()));
        let namespace = (!self.host_network).then(|| Link::Namespace(meta.key.namespace().into()));
        own_ips.chain(self.labels.iter().copied().map(Link::Labels)).chain(agent).chain(namespace).collect()
    }
}

impl Row<Pod> {
    pub(crate) fn matches(&self, selector: &LabelSelector) -> bool {
        let has = |key: &str, value: &str| {
            self.labels.contains(&label_print(self.meta.key.namespace(), key, value))
        };
        let mut terms = selector.match_expressions.iter().flatten();
        selector.match_labels.iter().flatten().all(|(key, value)| has(key, value))
            && terms.all(|term| {
                let has_one = term.values.iter().flatten().any(|value| has(&term.key, value));
                match &*term.operator {
                    "In" => has_one,
                    "NotIn" => !has_one,
                    "Exists" => self.label_keys.contains(&key_print(&term.key)),
                    "DoesNotExist" => !self.label_keys.contains(&key_print(&term.key)),
                    _ => false,
                }
            })
    }

    /// The VMI that the pod launches, or else the pod itself.
    pub(crate) fn workload(&self) -> Workload {
        let (kind, name, uid) = match &self.vmi {
            Some((name, uid)) => (WorkloadKind::VirtualMachineInstance, name.as_str(), uid),
            None => (WorkloadKind::Pod, self.meta.key.name(), &self.meta.uid),
        };
        Workload { kind, namespace: self.meta.key.namespace().into(), name: name.into(), uid: uid.clone() }
    }
}

/// It outlasts its VMIs, and only its existence matters.
#[derive(PartialEq)]
pub(crate) struct Vm;

impl Record for Vm {
    type Object = foreign::VirtualMachine;
    const KEEPS_OWNERS: bool = false;

    fn parse(_: foreign::VirtualMachine) -> Self {
        Self
    }
}

#[derive(PartialEq)]
pub(crate) struct Vmi {
    pub node: Option<String>,
    /// The target of a migration, from the first sign that the guest runs there.
    pub arrived_on: Option<String>,
    pub arrived_at: Option<Timestamp>,
    /// The launcher pod that the guest has left, or will never reach.
    pub spent_pod: Option<String>,
    /// Its network binding, if that keeps the guest off the pod's link.
    pub hiding_binding: Option<&'static str>,
}

impl Record for Vmi {
    type Object = foreign::VirtualMachineInstance;
    const KEEPS_OWNERS: bool = false;

    fn parse(vmi: foreign::VirtualMachineInstance) -> Self {
        let state = vmi.status.migration_state.unwrap_or_default();
        let arrived_at = state.target_node_domain_ready_timestamp.as_ref().and_then(|it| it.parse().ok());
        let (arrived_on, spent_pod) = match state.target_node_domain_ready_timestamp {
            _ if state.failed => (None, state.target_pod),
            Some(_) => (state.target_node, state.source_pod),
            None => (None, None),
        };
        Self {
            node: vmi.status.node_name,
            arrived_on,
            arrived_at,
            spent_pod,
            hiding_binding: vmi.spec.hiding_binding(),
        }
    }
}

#[derive(PartialEq)]
pub(crate) struct Slice {
    service: Option<String>,
    /// Whether Kubernetes keeps it true to a Service's selector.
    follows_selector: bool,
    /// Only one of ours has it.
    pub digest: Option<Box<str>>,
    ips: Vec<IpAddr>,
}

impl Record for Slice {
    type Object = EndpointSlice;
    const KEEPS_OWNERS: bool = false;

    fn parse(slice: EndpointSlice) -> Self {
        let manager = label(&slice.metadata, SLICE_MANAGER);
        let written = slice.endpoints.iter().flat_map(|endpoint| &endpoint.addresses);
        Self {
            service: label(&slice.metadata, SLICE_SERVICE).map(String::from),
            digest: annotation(&slice.metadata, DIGEST).map(Into::into),
            follows_selector: manager == Some("endpointslice-controller.k8s.io"),
            // Kubernetes still reads `010.0.0.1`. Here it becomes an address that is nobody's pod.
            ips: written.map(|text| parse_address(text).unwrap_or(IpAddr::from([0; 4]))).collect(),
        }
    }

    fn links(&self, meta: &Meta) -> Vec<Link> {
        let is_api_servers = (meta.key.namespace(), meta.key.name()) == ("default", "kubernetes");
        let api_servers = self.ips.iter().filter(|_| is_api_servers).copied().map(Link::Ip);
        self.service.iter().map(|name| Link::Service(meta.key.sibling(name))).chain(api_servers).collect()
    }
}

impl Index {
    /// Whether the EndpointSlice `default/kubernetes` lists `ip`.
    pub(crate) fn is_api_server(&self, ip: IpAddr) -> bool {
        self.slices.count(&Link::Ip(ip)) > 0
    }

    pub(crate) fn vmi_of(&self, Workload { namespace, name, uid, .. }: &Workload) -> Option<&Row<Vmi>> {
        self.vmis.get(&Key::new(namespace, name)).filter(|vmi| vmi.meta.uid == *uid)
    }

    /// The running pods of a namespace that have a label.
    pub(crate) fn pods_labelled<'a, 'b>(
        &'a self,
        namespace: &'b str,
        (key, value): (&str, &str),
    ) -> impl Iterator<Item = &'a Row<Pod>> + use<'a, 'b> {
        let pods = self.pods.linked(&Link::Labels(label_print(namespace, key, value)));
        pods.filter(move |pod| pod.meta.key.namespace() == namespace)
    }

    /// The running pods of the VM of this name.
    pub(crate) fn launchers_of(&self, vm: &Key) -> Vec<&Row<Pod>> {
        let Some(vmi) = self.vmis.get(vm) else { return Vec::new() };
        self.pods_labelled(vm.namespace(), (LAUNCHER_LABEL, vmi.meta.uid.as_str())).collect()
    }

    pub(crate) fn running_pod(&self, key: &Key) -> Vec<&Row<Pod>> {
        self.pods.get(key).filter(|pod| !pod.ips.is_empty()).into_iter().collect()
    }

    /// The running pods behind a Service, all of its own namespace.
    pub(crate) fn pods_behind(&self, service: &Row<Service>) -> Vec<&Row<Pod>> {
        // These follow a restart even while their Service may not be changed, as under a suspension.
        if let Some(attachment) = self.attachment_of(service) {
            match attachment.spec.plain_kind() {
                Some(PlainKind::VirtualMachine) => return self.launchers_of(&attachment.application_key()),
                Some(PlainKind::Pod) => return self.running_pod(&attachment.application_key()),
                Some(PlainKind::Service) | None => {}
            }
        }
        let namespace = service.meta.key.namespace();
        let wanted =
            service.selector.iter().map(|(key, value)| label_print(namespace, key, value)).collect_vec();
        let rarest =
            wanted.iter().map(|&label| Link::Labels(label)).min_by_key(|link| self.pods.peek_count(link));
        let mut pods = match rarest {
            Some(link) => self
                .pods
                .linked(&link)
                .filter(|pod| wanted.iter().all(|label| pod.labels.contains(label)))
                .collect(),
            None => {
                self.written_endpoints(service).flat_map(|ip| self.pods.linked(&Link::Ip(ip))).collect_vec()
            }
        };
        pods.retain(|pod| pod.meta.key.namespace() == namespace);
        pods
    }

    /// The endpoints that someone has given a Service by hand. Tenants can write anything here.
    pub(crate) fn written_endpoints(&self, service: &Row<Service>) -> impl Iterator<Item = IpAddr> {
        let has_selector = !service.selector.is_empty();
        let slices = self.slices.linked(&Link::Service(service.meta.key.clone()));
        slices
            // Kubernetes no longer corrects a slice that is being deleted, and a finalizer can keep it so.
            .filter(move |slice| !(has_selector && slice.follows_selector) || slice.meta.deleting)
            .flat_map(|slice| slice.ips.iter().copied())
    }
}
