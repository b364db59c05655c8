//! The pod networks: real OVN, and fakes of the others.

mod calico;
mod cilium;
mod gateway;
mod ovn;
mod plain;
mod reconcilers;

use std::{net::IpAddr, ops::Deref, sync::Arc};

use anyhow::{Context, Result};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::reconcilers::{Reconciler, Reconcilers};
use crate::{
    Guest, Host, Lab, Node, eventually,
    fakes::binding,
    network::{
        addresses::{self, Dual, Families, PODS},
        fabric::{Fabric, forward},
        ovn::Central,
        sandbox::Sandbox,
    },
};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum, strum::Display,
)]
#[strum(serialize_all = "lowercase")]
pub enum Cni {
    /// Kube-OVN's nodes, with a Linux router in place of OVN.
    #[default]
    Gateway,
    /// Kube-OVN's nodes, with real OVN and Open vSwitch.
    Ovn,
    /// Cilium's devices, routes and marks, under native routing.
    Cilium,
    /// Calico's veths, routes and marks, with no overlay.
    Calico,
    /// A routed veth for each pod, under strict reverse path filtering.
    Veth,
    /// A bridge on each node, with `br_netfilter` on.
    Bridge,
}

impl Cni {
    pub fn is_kube_ovn(self) -> bool {
        matches!(self, Self::Gateway | Self::Ovn)
    }

    /// What a Node's `podCIDRs` say. Cilium and Calico take their pods' IPs from elsewhere.
    pub(crate) fn pod_cidrs(self, node: &Node) -> Dual<IpNet> {
        match self {
            Self::Cilium | Self::Calico => addresses::unused_pods_of(node.number),
            _ => node.pods(),
        }
    }
}

/// The far end of a veth.
#[derive(Clone)]
pub struct Port {
    pub host: Host,
    pub name: String,
}

/// One interface of a pod.
#[derive(Clone, Copy)]
pub(crate) struct Nic<'a> {
    pub(crate) pod: &'a Host,
    pub(crate) name: &'a str,
    pub(crate) addresses: Dual<IpAddr>,
    pub(crate) node: &'a Node,
    /// The veth's other end, on the node.
    pub(crate) peer: &'a str,
}

impl Nic<'_> {
    pub(crate) fn delete(self) -> Result<()> {
        self.pod.ip(&format!("link del {}", self.name)).map(drop)
    }
}

/// What differs between pod networks.
pub(crate) trait Plugin: Send + Sync {
    /// Where the veth of a node's pod with this number leads.
    fn port(&self, node: &Node, number: u32) -> Port {
        Port { host: Host::clone(node), name: format!("pod{}-{number}", node.number) }
    }

    /// Makes the interface, and delivers to it what is sent to its addresses.
    fn add(&self, nic: Nic) -> Result<()>;

    /// Sends the pod's traffic through the interface.
    fn route_out(&self, nic: Nic) -> Result<()> {
        nic.pod.ip(&nic.node.families.default_routes(nic.node.pods().host(1))).map(drop)
    }

    /// Forgets an interface that has been deleted.
    fn release(&self, _nic: Nic) -> Result<()> {
        Ok(())
    }

    /// What the network's daemon does to a node again and again.
    fn reconcilers(&self, _node: &Node) -> Vec<Reconciler> {
        Vec::new()
    }

    /// The network's own objects in the API server. Those that are custom resources are cluster-scoped.
    fn objects(&self, _families: Families, _nodes: &[Node]) -> Vec<Value> {
        Vec::new()
    }

    fn overlay(&self) -> Option<&dyn Overlay> {
        None
    }
}

/// A pod network in which addresses can move between nodes, as Kube-OVN's can.
pub(crate) trait Overlay {
    /// Makes a second interface for the addresses of `source`. No traffic takes it yet.
    fn add_target(&self, source: Nic, target: Nic) -> Result<()>;

    /// Moves all traffic from one interface to the other.
    fn cut_over(&self, source: Nic, target: Nic) -> Result<()>;

    /// Delivers to a guest that has come to `target` with its own interface and routes, and has sent its RARP.
    fn take_in(&self, target: Nic) -> Result<()>;

    /// Ends a migration, once one of its two interfaces has been deleted.
    fn end_migration(&self, kept: Nic, deleted: Nic) -> Result<()>;

    /// Makes the outside traffic of `nic` leave by another node than it did, without a gap.
    fn move_egress(&self, nic: Nic, from: &Node, to: &Node) -> Result<()>;

    fn replace_ovn0(&self, node: &Node) -> Result<()>;

    fn central(&self) -> Option<&Central> {
        None
    }
}

pub(crate) struct PodNetwork {
    cni: Cni,
    pub(crate) families: Families,
    reconcilers: Reconcilers,
    plugin: Box<dyn Plugin>,
}

/// What a pod network is laid over.
pub(crate) struct Underlay<'a> {
    pub(crate) sandbox: &'a Arc<Sandbox>,
    pub(crate) fabric: &'a Fabric,
    pub(crate) admin: &'a Host,
    pub(crate) nodes: &'a [Node],
    pub(crate) families: Families,
}

impl PodNetwork {
    /// Without `has_daemon`, the nodes get a plain masquerade rule in place of the network's reconcilers.
    pub(crate) fn new(cni: Cni, has_daemon: bool, underlay: &Underlay) -> Result<Self> {
        let Underlay { nodes, families, .. } = *underlay;
        for node in nodes {
            forward(node)?;
            node.nft(DROP_INVALID)?;
            if !has_daemon || matches!(cni, Cni::Veth | Cni::Bridge) {
                node.nft(&plain_masquerade(cni))?;
            }
            if !cni.is_kube_ovn() {
                let others = nodes.iter().filter(|other| other.number != node.number);
                node.ip(&others
                    .map(|other| families.routes(other.pods(), other.addresses()))
                    .collect::<String>())?;
            }
        }
        let plugin: Box<dyn Plugin> = match cni {
            Cni::Gateway => Box::new(gateway::Gateway::new(underlay)?),
            Cni::Ovn => Box::new(ovn::Ovn::new(underlay)?),
            Cni::Cilium => Box::new(cilium::Cilium::new(nodes)?),
            Cni::Calico => Box::new(calico::Calico::new(nodes)?),
            Cni::Veth => Box::new(plain::Veth::new(nodes)?),
            Cni::Bridge => Box::new(plain::Bridge::new(nodes)?),
        };
        let tended = if has_daemon { nodes } else { &[] };
        let reconcilers =
            Reconcilers::start(tended.iter().map(|node| (Host::clone(node), plugin.reconcilers(node))))?;
        Ok(Self { cni, families, reconcilers, plugin })
    }

    /// Gives `pod` an `eth0` that carries all its traffic.
    pub(crate) fn plug(&self, pod: &Host, addresses: Dual<IpAddr>, node: &Node, port: &Port) -> Result<()> {
        let nic = Nic { pod, name: "eth0", addresses, node, peer: &port.name };
        self.add(nic)?;
        self.route_out(nic)?;
        port.host.await_ipv6(&port.name)?;
        pod.await_ipv6(nic.name)
    }

    pub(crate) fn kube_ovn(&self) -> Result<&dyn Overlay> {
        self.overlay().with_context(|| format!("this needs the gateway or ovn pod network, not {}", self.cni))
    }
}

impl Deref for PodNetwork {
    type Target = dyn Plugin;

    fn deref(&self) -> &Self::Target {
        &*self.plugin
    }
}

impl Lab {
    pub fn cni(&self) -> Cni {
        self.pod_network.cni
    }

    /// OVN's databases, on the `ovn` pod network.
    pub fn ovn(&self) -> Result<&Central> {
        self.pod_network.overlay().and_then(Overlay::central).context("this needs the ovn pod network")
    }

    /// Does at once what the pod network's daemon does to a node every few seconds: removes foreign
    /// routes, and puts missing rules back.
    pub fn reconcile_cni(&self, node: &str) -> Result<()> {
        self.pod_network.reconcilers.run_on(self.node(node)?)
    }

    /// Keeps the pod network's daemon from undoing a test's changes to a node, until the result is dropped.
    #[must_use]
    pub fn pause_cni(&self, node: &Node) -> impl Send + use<> {
        self.pod_network.reconcilers.pause_on(node)
    }

    /// Deletes a node's `ovn0` and makes a new one, as a restart of Open vSwitch may.
    pub fn replace_ovn0(&self, node: &str) -> Result<()> {
        self.pod_network.kube_ovn()?.replace_ovn0(self.node(node)?)
    }

    /// Takes a guest's `eth0` away. The API server is told nothing.
    pub fn unplug(&self, guest: &Guest) -> Result<()> {
        let nic = self.nic(guest, "eth0")?;
        nic.delete()?;
        self.pod_network.release(nic)
    }

    /// The interface `name`, or for a guest behind a bridge the one of its launcher pod.
    pub(crate) fn nic<'a>(&'a self, guest: &'a Guest, name: &'a str) -> Result<Nic<'a>> {
        let node = self.node(&guest.node)?;
        let (pod, name) =
            guest.bridged.as_ref().map_or((&guest.host, name), |it| (&it.launcher, binding::POD_LINK));
        Ok(Nic { pod, name, addresses: guest.addresses, node, peer: &guest.port.name })
    }

    /// Writes the pod network's own objects, with CRDs for them.
    pub(crate) async fn publish_pod_network(&self) -> Result<()> {
        for object in self.pod_network.objects(self.families(), self.nodes()) {
            let text = |field: &str| object[field].as_str().unwrap_or_default();
            if let Some((group, version)) = text("apiVersion").split_once('/') {
                self.install_crd(group, version, text("kind"), "Cluster").await?;
            }
            eventually("the pod network's kinds are served", async || self.admin.apply(&object).await)
                .await?;
        }
        Ok(())
    }

    /// Why the daemon's last reconciler on a node failed, if it did.
    pub(crate) fn cni_failure(&self, node: &Node) -> Option<String> {
        self.pod_network.reconcilers.failure_on(node)
    }
}

/// kube-proxy's iptables mode and most host firewalls have this rule.
const DROP_INVALID: &str = "table inet cni {
    chain forward {
        type filter hook forward priority filter
        ct state invalid counter drop
    }
}\n";

fn plain_masquerade(cni: Cni) -> String {
    let Dual { v4, v6 } = PODS;
    let exempt = match cni.is_kube_ovn() {
        // Kube-OVN masquerades even between pods, but not TCP that it first sees in mid-stream.
        true => "tcp flags & syn == 0 return".to_owned(),
        false => format!("ip daddr {v4} return; ip6 daddr {v6} return"),
    };
    format!(
        "table inet cni {{
            chain postrouting {{
                type nat hook postrouting priority srcnat
                {exempt}
                ip saddr {v4} masquerade
                ip6 saddr {v6} masquerade
            }}
        }}\n"
    )
}
