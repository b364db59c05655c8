//! The fake kubelet: Nodes, and Pods with a network namespace but no containers.

use std::{net::IpAddr, ops::Deref};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{
    Host, Lab, Node, Port,
    fakes::binding::Bridged,
    network::addresses::{Dual, Families},
};

/// A running pod or VM. It is also the [`Host`] that its programs would run on.
#[derive(Clone)]
pub struct Guest {
    pub namespace: String,
    pub name: String,
    pub node: String,
    /// Its pod IPs, of which it has those of `families`.
    pub addresses: Dual<IpAddr>,
    pub families: Families,
    /// Its Pod, as first stored.
    pub pod: Value,
    /// Where its `eth0` leads. Its node has the veth's far end, under the same name.
    pub port: Port,
    /// What else goes when it is removed.
    pub(crate) belongings: Vec<Value>,
    pub(crate) host: Host,
    pub(crate) bridged: Option<Bridged>,
}

impl Deref for Guest {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Lab {
    /// Starts a plain pod, given as `NAMESPACE/NAME`. Makes the namespace if it is missing.
    pub async fn pod(&self, id: &str, node: &str, labels: &[(&str, &str)]) -> Result<Guest> {
        let (namespace, name) = self.vacancy(id, node).await?;
        let labels: Value = labels.iter().copied().collect();
        let metadata = json!({"namespace": namespace, "name": name, "labels": labels});
        self.run_guest(id, node, metadata, Vec::new()).await
    }

    /// Removes a pod or a VM, with the objects that were made for it.
    pub async fn remove(&self, id: &str) -> Result<()> {
        let guest = self.state().guests.remove(id).with_context(|| format!("there is no VM or pod {id}"))?;
        let is_plugged = !self.state().without_ip.remove(id);
        if is_plugged {
            self.unplug(&guest)?;
        }
        for object in guest.belongings.iter().chain([&guest.pod]) {
            self.admin.delete(object).await?;
        }
        Ok(())
    }

    /// Starts a pod as only its node's kernel sees it: a network namespace, plugged into the pod network.
    /// It has no Pod, and ends when its `eth0` is deleted.
    ///
    /// Give each a new `serial`. It takes one of the node's last hundred pod IPs, in turn.
    pub fn pod_sandbox(&self, node: &Node, serial: u32) -> Result<Host> {
        let host = Host::new(&self.sandbox, &format!("sandbox-{serial}"))?;
        let addresses = node.pods().host(155 + serial % 100);
        // Past the numbers of the guests' ports.
        let port = self.pod_network.port(node, 256 + serial);
        self.pod_network.plug(&host, addresses, node, &port)?;
        Ok(host)
    }

    /// Checks that a guest can start, and returns its namespace, which now exists, and its name.
    pub(crate) async fn vacancy<'a>(&self, id: &'a str, node: &str) -> Result<(&'a str, &'a str)> {
        let (namespace, name) =
            id.split_once('/').with_context(|| format!("write {id} as NAMESPACE/NAME"))?;
        ensure!(!self.state().guests.contains_key(id), "{id} exists already");
        self.node(node)?;
        if !self.state().guests.values().any(|guest| guest.namespace == namespace) {
            self.admin.namespace(namespace).await?;
        }
        Ok((namespace, name))
    }

    pub(crate) async fn run_guest(
        &self,
        id: &str,
        node: &str,
        metadata: Value,
        belongings: Vec<Value>,
    ) -> Result<Guest> {
        let spec = json!({"nodeName": node, "containers": [{"name": "main", "image": "none"}]});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
        let pod = self.admin.apply(pod).await?;

        let (node, host) = (self.node(node)?, Host::new(&self.sandbox, id)?);
        let number = node.next_pod()?;
        let addresses = node.pods().host(number);
        let port = self.pod_network.port(node, number);

        let (namespace, name) = id.split_once('/').unwrap_or_default();
        let guest = Guest {
            namespace: namespace.into(),
            name: name.into(),
            node: node.name().into(),
            addresses,
            families: node.families,
            pod,
            port,
            belongings,
            host,
            bridged: None,
        };
        self.state().guests.insert(id.into(), guest.clone());
        let waits = self.state().without_ip.contains(id);
        if waits { Ok(guest) } else { self.start_sandbox(guest).await }
    }

    /// Leaves the next pod of the guest `NAMESPACE/NAME` pending, with no interface and no IPs,
    /// until [`Self::grant_ip`]. For a migration's target pod, that is [`crate::Migration::grant_ip`].
    pub fn withhold_ip(&self, id: &str) {
        self.state().without_ip.insert(id.into());
    }

    pub async fn grant_ip(&self, id: &str) -> Result<Guest> {
        let guest = self.state().guests.get(id).cloned().with_context(|| format!("there is no pod {id}"))?;
        ensure!(self.state().without_ip.remove(id), "{id} has its IPs already");
        self.start_sandbox(guest).await
    }

    async fn start_sandbox(&self, mut guest: Guest) -> Result<Guest> {
        self.pod_network.plug(&guest, guest.addresses, self.node(&guest.node)?, &guest.port)?;
        guest.pod = self.admin.set_status(&guest.pod, running_in(guest.families, guest.addresses)).await?;
        self.state().guests.insert(guest.name().into(), guest.clone());
        Ok(guest)
    }

    pub(crate) async fn register(&self, node: &Node) -> Result<()> {
        let pod_cidrs = self.cni().pod_cidrs(node);
        let labels = json!({"kubernetes.io/hostname": node.name(), "kubernetes.io/os": "linux"});
        let object = json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": node.name(), "labels": labels},
            "spec": {"podCIDR": pod_cidrs.v4, "podCIDRs": node.families.pick(pod_cidrs)},
        });
        let internal = |family| json!({"type": "InternalIP", "address": node.addresses().of(family)});
        let status = json!({
            "addresses": node.families.iter().map(internal).collect::<Value>(),
            "conditions": [{"type": "Ready", "status": "True"}],
        });
        self.admin.set_status(&self.admin.apply(object).await?, status).await.map(drop)
    }
}

/// The status of a Pod that runs and is ready.
pub fn running(addresses: Dual<IpAddr>) -> Value {
    running_in(Families::Both, addresses)
}

pub(crate) fn running_in(families: Families, addresses: Dual<IpAddr>) -> Value {
    json!({
        "phase": "Running",
        "podIP": addresses.v4,
        "podIPs": families.iter().map(|family| json!({"ip": addresses.of(family)})).collect::<Value>(),
        "conditions": [{"type": "Ready", "status": "True"}],
    })
}
