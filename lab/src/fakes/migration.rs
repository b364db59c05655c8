//! The fake live migration, in KubeVirt's order.
//!
//! The guest keeps its network namespace, and so its sockets. It gains a veth into the target
//! node, and loses the one into the source. A guest behind a bridge keeps its interface too, and
//! changes launcher pods.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use mooring_api::nat::{NATMap, Role};
use serde_json::{Value, json};

use crate::{
    Cni, Guest, Lab, eventually_within,
    fakes::{cni::Nic, kubelet::running_in},
    traffic::wire::send_rarp,
};

/// The guest's interface into the target node, until it becomes `eth0`.
pub const NEXT: &str = "next0";
/// The longest that [`Lab::migrate`] takes to copy a guest's memory.
const COPY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodIp {
    /// As under Kube-OVN. Only the `gateway` and `ovn` pod networks can do this.
    Kept,
    /// Sockets that are bound to the old address end with the source pod.
    Changed,
}

/// A migration under way. End it with [`Self::finish`] or [`Self::abort`].
#[must_use]
pub struct Migration<'a> {
    source: Guest,
    target: Guest,
    lab: &'a Lab,
    ip: PodIp,
    /// The VMI and the target pod, as last applied.
    vmi: Value,
    pod: Value,
    has_egress_moved: bool,
}

impl Lab {
    /// Live-migrates the VM `NAMESPACE/NAME`. It keeps its pod IPs if the pod network can.
    pub async fn migrate(&self, id: &str, to: &str) -> Result<Guest> {
        let can_keep = self.cni().is_kube_ovn();
        let mut migration =
            self.begin_migration(id, to, if can_keep { PodIp::Kept } else { PodIp::Changed }).await?;
        // KubeVirt goes on whether or not the target is ready for the guest's addresses.
        _ = migration.target_programmed(COPY).await;
        migration.cut_over().await?;
        migration.finish().await
    }

    /// Makes the target pod and, unless [`Lab::withhold_ip`] says otherwise, starts it.
    pub async fn begin_migration(&self, id: &str, to: &str, ip: PodIp) -> Result<Migration<'_>> {
        let source = self.state().guests.get(id).cloned().with_context(|| format!("there is no VM {id}"))?;
        let vmi = source.belongings.iter().find(|object| object["kind"] == "VirtualMachineInstance");
        let vmi = vmi.cloned().with_context(|| format!("{id} is a pod, and only a VM migrates"))?;
        let node = self.node(to)?;
        ensure!(source.node != to, "{id} runs on {to} already: name another node");
        ensure!(
            source.bridged.is_none() || ip == PodIp::Kept,
            "{id} is behind a bridge, and must keep its IPs"
        );

        let number = node.next_pod()?;
        let addresses = if ip == PodIp::Kept { source.addresses } else { node.pods().host(number) };
        let mut pod = target_pod(&source, to);
        if self.cni() == Cni::Ovn {
            pod["metadata"]["annotations"]["ovn.kubernetes.io/ip_address"] =
                node.families.list(addresses).into();
        }
        let stored = self.admin.apply(&pod).await?;
        pod["metadata"]["uid"] = stored["metadata"]["uid"].clone();
        let port = self.pod_network.port(node, number);
        let bridged = source.bridged.as_ref().map(|it| it.with_new_launcher(self)).transpose()?;
        let target = Guest { node: to.into(), addresses, pod: stored, port, bridged, ..source.clone() };
        let mut migration = Migration { source, target, lab: self, ip, vmi, pod, has_egress_moved: false };
        if self.cni() == Cni::Ovn && ip == PodIp::Kept {
            migration.move_egress()?;
        }
        let waits = self.state().without_ip.remove(id);
        if !waits {
            migration.grant_ip().await?;
        }
        Ok(migration)
    }
}

/// A copy of the source pod, whose label `kubevirt.io/nodeName` still names the source's node.
fn target_pod(source: &Guest, node: &str) -> Value {
    let old = &source.pod["metadata"];
    let mut metadata = json!({
        "namespace": source.namespace,
        "name": format!("virt-launcher-vm-instance-{}-{:05x}", source.name, rand::random_range(0..1 << 20)),
        "labels": old["labels"],
        "annotations": {"kubevirt.io/domain": old["annotations"]["kubevirt.io/domain"]},
        "ownerReferences": old["ownerReferences"],
    });
    metadata["labels"]["kubevirt.io/migrationJobUID"] = format!("{:032x}", rand::random::<u128>()).into();
    let spec = json!({"nodeName": node, "containers": [{"name": "main", "image": "none"}]});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
}

fn readiness(is_ready: bool) -> Value {
    json!([{"type": "Ready", "status": if is_ready { "True" } else { "False" }}])
}

impl Migration<'_> {
    /// Starts the target pod, and then names it in the VMI's `migrationState`.
    pub async fn grant_ip(&mut self) -> Result<()> {
        let Lab { admin, pod_network, .. } = self.lab;
        let [source, target] = self.nics()?;
        match (self.ip, &self.target.bridged) {
            (PodIp::Kept, None) => pod_network.kube_ovn()?.add_target(source, target)?,
            (PodIp::Kept, Some(bridged)) => {
                pod_network.kube_ovn()?.add_target(source, Nic { name: "eth0", ..target })?;
                bridged.bind(&self.target.port.name)?;
            }
            (PodIp::Changed, _) => pod_network.add(target)?,
        }
        let mut status = running_in(self.target.families, self.target.addresses);
        status["conditions"] = readiness(false);
        self.target.pod = admin.set_status(&self.target.pod, status).await?;

        let metadata = &self.pod["metadata"];
        let to = self.target.node.as_str();
        self.vmi["status"] = admin.get(&self.vmi).await?["status"].take();
        self.vmi["status"]["activePods"][metadata["uid"].as_str().unwrap_or_default()] = to.into();
        self.vmi["status"]["migrationState"] = json!({
            "migrationUid": metadata["labels"]["kubevirt.io/migrationJobUID"],
            "sourceNode": self.source.node,
            "sourcePod": self.source.pod["metadata"]["name"],
            "targetNode": to,
            "targetPod": metadata["name"],
        });
        self.vmi["metadata"]["labels"]["kubevirt.io/migrationTargetNodeName"] = to.into();
        admin.apply(&self.vmi).await.map(drop)
    }

    /// Stands for the copying of memory, which takes longer than programming a node.
    pub async fn target_programmed(&self, limit: Duration) -> Result<()> {
        let vmi = &self.pod["metadata"]["ownerReferences"][0]["uid"];
        eventually_within(limit, "the migration's target is programmed", async || {
            let mut maps = self.lab.admin.list::<NATMap>().await?;
            maps.retain(|map| map.spec.workload.uid == *vmi && !map.spec.addresses.is_empty());
            let is_programmed = |map: &NATMap| {
                map.status.as_ref().is_some_and(|status| {
                    status.observed_generation == map.metadata.generation
                        && status.addresses.iter().all(|outcome| outcome.failure.is_none())
                })
            };
            let is_target =
                |map: &NATMap| map.spec.node_name == self.target.node && map.spec.role == Role::Standby;
            let has_target = maps.is_empty() || maps.iter().any(is_target);
            ensure!(has_target && maps.iter().all(is_programmed), "its NATMaps are {maps:?}");
            Ok(())
        })
        .await
    }

    /// Sends the guest's outside traffic through the target node while it still runs on the source.
    /// Kube-OVN does so once the target pod has a node, and so on `ovn` it has been done already.
    pub fn move_egress(&mut self) -> Result<()> {
        if !self.has_egress_moved {
            let [source, target] = self.nics()?;
            self.lab.pod_network.kube_ovn()?.move_egress(source, source.node, target.node)?;
            self.has_egress_moved = true;
        }
        Ok(())
    }

    /// The guest's interfaces into the source node and the target node.
    fn nics(&self) -> Result<[Nic<'_>; 2]> {
        Ok([self.lab.nic(&self.source, "eth0")?, self.lab.nic(&self.target, NEXT)?])
    }

    /// Deletes the interface that the guest no longer needs.
    fn unplug(&self, kept: Nic, spent: Nic) -> Result<()> {
        spent.delete()?;
        match self.ip {
            PodIp::Kept => self.lab.pod_network.kube_ovn()?.end_migration(kept, spent),
            PodIp::Changed => self.lab.pod_network.release(spent),
        }
    }

    pub async fn set_ready(&self, source: bool, target: bool) -> Result<()> {
        for (guest, is_ready) in [(&self.source, source), (&self.target, target)] {
            self.lab.admin.set_status(&guest.pod, json!({"conditions": readiness(is_ready)})).await?;
        }
        Ok(())
    }

    /// The guest runs on the target, and the VMI gives the first sign of it.
    pub async fn cut_over(&mut self) -> Result<()> {
        let [source, target] = self.nics()?;
        match (self.ip, &self.target.bridged) {
            (PodIp::Kept, None) => self.lab.pod_network.kube_ovn()?.cut_over(source, target)?,
            (PodIp::Kept, Some(bridged)) => {
                bridged.switch(source.peer, target.peer)?;
                send_rarp(&self.target, "eth0")?;
                self.lab.pod_network.kube_ovn()?.take_in(target)?;
            }
            (PodIp::Changed, _) => self.lab.pod_network.route_out(target)?,
        }
        self.report_arrival().await
    }

    /// The half of [`Self::cut_over`] that is KubeVirt's, for a real guest that has moved by itself.
    pub async fn report_arrival(&mut self) -> Result<()> {
        let now = Timestamp::now();
        self.vmi["status"]["migrationState"]["targetNodeDomainReadyTimestamp"] = json!(now);
        self.lab.admin.apply(&self.vmi).await?;
        self.pod["metadata"]["annotations"]["kubevirt.io/migration-target-ready-timestamp"] =
            now.strftime("%F %T +0000 UTC").to_string().into();
        self.lab.admin.apply(&self.pod).await.map(drop)
    }

    /// After [`Self::cut_over`]: the VMI names its new node, and the source pod ends.
    pub async fn finish(mut self) -> Result<Guest> {
        let admin = &self.lab.admin;
        self.vmi["status"]["nodeName"] = self.target.node.clone().into();
        self.vmi["status"]["migrationState"]["completed"] = true.into();
        admin.apply(&self.vmi).await?;
        self.pod["metadata"]["labels"]["kubevirt.io/nodeName"] = self.target.node.clone().into();
        admin.apply(&self.pod).await?;
        self.target.pod = admin.set_status(&self.pod, json!({"conditions": readiness(true)})).await?;

        let [source, target] = self.nics()?;
        self.unplug(target, source)?;
        if self.target.bridged.is_none() {
            self.target.ip(&format!("link set {NEXT} name eth0"))?;
        }
        self.end(&self.source, "Succeeded", self.target.clone()).await
    }

    /// Before [`Self::cut_over`]: the migration fails, and the target pod ends.
    pub async fn abort(mut self) -> Result<Guest> {
        self.vmi["status"]["migrationState"]["failed"] = true.into();
        self.vmi["status"]["migrationState"]["completed"] = true.into();
        self.lab.admin.apply(&self.vmi).await?;
        let [source, target] = self.nics()?;
        if self.has_egress_moved {
            self.lab.pod_network.kube_ovn()?.move_egress(source, target.node, source.node)?;
        }
        self.unplug(source, target)?;
        self.end(&self.target, "Failed", self.source.clone()).await
    }

    /// A finished launcher pod stays until its VM goes.
    async fn end(&self, spent: &Guest, phase: &str, mut guest: Guest) -> Result<Guest> {
        let status = json!({"phase": phase, "conditions": readiness(false)});
        guest.belongings.push(self.lab.admin.set_status(&spent.pod, status).await?);
        self.lab.state().guests.insert(guest.name().into(), guest.clone());
        Ok(guest)
    }
}
