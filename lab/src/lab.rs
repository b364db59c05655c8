//! A running lab and its hosts.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    ops::Deref,
    path::PathBuf,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU32, Ordering},
    },
};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use itertools::Itertools;
use k8s_openapi::api::core::v1::Service;
use kube::Api;
use mooring_api::inspect::NodeMap;
use serde_json::json;

use crate::{
    Builder, Cluster, Guest, Host, Part, Process,
    cluster::{control_plane, release::Image},
    eventually,
    fakes::cni::PodNetwork,
    network::{
        addresses::{self, Dual, Families, LAN},
        fabric::Fabric,
        sandbox::Sandbox,
    },
    parts::Scheduled,
};

/// Dropping a lab ends its processes and frees all that it made.
pub struct Lab {
    /// The API server, as a cluster admin sees it.
    pub admin: Cluster,
    pub(crate) admin_host: Host,
    pub(crate) nodes: Vec<Node>,
    pub(crate) fabric: Fabric,
    pub(crate) pod_network: PodNetwork,
    pub(crate) sandbox: Arc<Sandbox>,
    pub(crate) state: Mutex<State>,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) processes: BTreeMap<Part, Process>,
    pub(crate) scheduled: BTreeMap<Part, Scheduled>,
    /// The parts whose next Pod is not ready until its probe has passed.
    pub(crate) awaits_probe: BTreeSet<Part>,
    pub(crate) guests: BTreeMap<String, Guest>,
    /// The guests whose next pod, or present one, waits for its IPs.
    pub(crate) without_ip: BTreeSet<String>,
    pub(crate) binaries: PathBuf,
    /// What agents load in place of their built-in programs.
    pub(crate) ebpf_object: Option<PathBuf>,
    pub(crate) spare_host: Option<Host>,
    pub(crate) image: Option<Arc<Image>>,
    pub(crate) api_server: control_plane::Options,
}

impl Lab {
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The host outside the cluster.
    pub fn client(&self) -> &Host {
        &self.fabric.client
    }

    /// The host between `client` and the nodes, with the interfaces `outside`, `lan` and `second`.
    pub fn router(&self) -> &Host {
        &self.fabric.router
    }

    /// Those of the cluster's Nodes, pods and Services.
    pub fn families(&self) -> Families {
        self.pod_network.families
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn node(&self, name: &str) -> Result<&Node> {
        self.nodes.iter().find(|node| node.name() == name).with_context(|| {
            format!(
                "there is no node {name}: name one of {}",
                self.nodes.iter().map(|node| node.name()).join(", ")
            )
        })
    }

    /// Finds `client`, `router`, `switch`, `admin`, a node, or the guest `NAMESPACE/NAME`.
    pub fn host(&self, name: &str) -> Result<Host> {
        let state = self.state();
        let hosts = [self.client(), self.router(), &self.fabric.switch, &self.admin_host]
            .into_iter()
            .chain(self.nodes.iter().map(Deref::deref))
            .chain(state.guests.values().map(Deref::deref));
        hosts.clone().find(|host| host.name() == name).cloned().with_context(|| {
            format!("there is no host {name}: name one of {}", hosts.map(Host::name).join(", "))
        })
    }

    /// Runs kubectl as a cluster admin, and returns what it printed.
    pub fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        self.admin_host.exec(&[&["kubectl"], arguments].concat())
    }

    /// The API server as the user `tenant-of-NAMESPACE` sees it, who holds the role `admin` in `namespace`.
    /// Makes the namespace if it is missing.
    pub async fn tenant(&self, namespace: &str) -> Result<Cluster> {
        let (user, rbac) = (format!("tenant-of-{namespace}"), "rbac.authorization.k8s.io");
        self.admin.namespace(namespace).await?;
        let binding = json!({
            "apiVersion": format!("{rbac}/v1"),
            "kind": "RoleBinding",
            "metadata": {"namespace": namespace, "name": "tenant"},
            "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": "admin"},
            "subjects": [{"apiGroup": rbac, "kind": "User", "name": user}],
        });
        self.admin.apply(binding).await?;
        let tenant = self.admin.as_user(&user)?;
        let services = Api::<Service>::namespaced(tenant.client(), namespace);
        eventually("the tenant's role holds", async || Ok(services.list(&Default::default()).await?)).await?;
        Ok(tenant)
    }

    /// Plugs a node's `eth1`, which has no address, into the second uplink.
    pub fn plug_second_uplink(&self, node: &str) -> Result<()> {
        self.fabric.plug(self.node(node)?, "eth1", "second")
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A Kubernetes node, which is also a [`Host`].
pub struct Node {
    host: Host,
    pub number: u8,
    /// Those of its InternalIPs and its pods. Its `eth0` has both, even in an IPv4-only cluster.
    pub families: Families,
    last_pod: AtomicU32,
}

impl Node {
    pub(crate) fn new(
        sandbox: &Arc<Sandbox>,
        fabric: &Fabric,
        number: u8,
        families: Families,
    ) -> Result<Self> {
        let node = Self {
            host: Host::new(sandbox, &format!("node-{number}"))?,
            number,
            families,
            last_pod: 1.into(),
        };
        fabric.join(&node, node.addresses())?;
        Ok(node)
    }

    /// Those of its `eth0`.
    pub fn addresses(&self) -> Dual<IpAddr> {
        LAN.host(10 + u32::from(self.number))
    }

    /// The ranges of its pods' IPs. Under Cilium and Calico, its Node's `podCIDRs` are others.
    pub fn pods(&self) -> Dual<IpNet> {
        addresses::pods_of(self.number)
    }

    /// What `mooring-agent map` finds in its kernel.
    pub fn map(&self) -> Result<NodeMap> {
        Ok(serde_json::from_str(&self.exec(&["mooring-agent", "map", "-o", "json"])?)?)
    }

    /// The place of a pod IP that has not been used yet.
    pub(crate) fn next_pod(&self) -> Result<u32> {
        let number = self.last_pod.fetch_add(1, Ordering::Relaxed) + 1;
        ensure!(number < 255, "{} has used all its pod IPs: start a new lab", self.name());
        Ok(number)
    }
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}
