//! Fills a lab with Nodes, VMs that have an address each, and other pods.
//!
//! The lab's own nodes get real VMs. The others get copies of one that the controller has attached.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt};
use lab::{
    API_VERSION, Guest, Lab, Part,
    cluster::objects::object,
    eventually,
    fakes::kubelet,
    network::addresses::{BULK, Dual, FAR_LAN, FAR_PODS, PUBLIC, SERVICES},
};
use mooring_api::{
    Family,
    address::IPAddress,
    nat::{NATConfig, NATMap, Workload},
};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{
    gauges::settle,
    seeder::{self, Swap, copied_uid, uid_of_copy},
};

const VMS_PER_NODE: u32 = 10;
const PODS_PER_NODE: u32 = 30;
const VMS_PER_TENANT: u32 = 10;
const REPLICAS: u32 = 3;
const VM_KINDS: &str =
    "helmreleases,virtualmachineinstances,pods,services,endpointslices,ipaddressclaims,endpointattachments";

pub(super) struct Population {
    nodes: u32,
    /// The UIDs of the Nodes that have no host behind them.
    far_nodes: Vec<String>,
    /// The model of the other pods.
    pub(super) pod: Value,
    real_addresses: Vec<IpAddr>,
}

/// The namespace and name of a copied VM.
pub(super) fn vm_id(n: u32) -> (String, String) {
    (tenant(n / VMS_PER_TENANT), format!("server-{n}"))
}

fn tenant(n: u32) -> String {
    format!("tenant-{n}")
}

impl Population {
    /// Leaves the controller and the controller manager stopped.
    pub(super) async fn copy_into(lab: &Lab, nodes: u32) -> Result<Self> {
        let ranges = json!({"spec": {"parameters": {"addresses": [PUBLIC.v4, PUBLIC.v6, BULK.v4]}}});
        lab.kubectl(&["patch", "ipaddressclass", "public", "--type=merge", "-p", &ranges.to_string()])?;
        let (vm, address) = attached_vm(lab, "model-tenant/model-vm", "node-1").await?;
        let model = Model::read(lab, vm, address).await?;
        lab.stop(&Part::ControllerManager)?;

        let far = nodes - lab.nodes().len() as u32;
        let far_nodes = stream::iter(0..far).map(|n| add_node(lab, n)).buffered(8).try_collect().await?;
        for n in 0..far {
            lab.admin.namespace(&tenant(n)).await?;
            report_for_agent(lab, n).await?;
        }
        is_internal(lab, far - 1, true).await?;
        settle(lab, &Part::Controller).await?;
        lab.stop(&Part::Controller)?;

        let pod = other_pod(lab).await?;
        let population = Self { nodes, far_nodes, pod, real_addresses: vec![address] };
        let pod = std::slice::from_ref(&population.pod);
        seeder::copy(lab, &model.objects, far * VMS_PER_NODE, |n| population.vm_swaps(&model, n)).await?;
        seeder::copy(lab, pod, nodes * PODS_PER_NODE - 1, |n| population.pod_swaps(n)).await?;
        Ok(population)
    }

    pub(super) async fn start_real_vms(&mut self, lab: &Lab) -> Result<()> {
        // The model is the first.
        for (node, n) in lab.nodes().iter().cartesian_product(0..VMS_PER_NODE).skip(1) {
            let id = format!("real-{0}/{0}-vm-{n}", node.name());
            self.real_addresses.push(attached_vm(lab, &id, node.name()).await?.1);
        }
        Ok(())
    }

    pub(super) async fn ping_real_vms(&self, lab: &Lab) -> Result<()> {
        for &address in &self.real_addresses {
            lab.client_end(Family::IPv4).ping(address, 0).await?;
        }
        Ok(())
    }

    pub(super) fn addresses(&self) -> u32 {
        self.nodes * VMS_PER_NODE
    }

    pub(super) fn far_nodes(&self) -> u32 {
        self.far_nodes.len() as u32
    }

    /// Deals pods out to the far nodes. Gives the node, and the pod IPs from place `first` of its range on.
    fn place(&self, n: u32, first: u32) -> (u32, Dual<IpAddr>) {
        let node = n % self.far_nodes();
        (node, FAR_PODS.host((node << 8) + first + n / self.far_nodes()))
    }

    fn vm_swaps(&self, model: &Model, n: u32) -> Vec<Swap> {
        let ((namespace, name), (node, ips)) = (vm_id(n), self.place(n, 2));
        let (public, (pod_uid, new_pod_uid)) = (BULK.host(n + 1).v4, uid_of_copy(&model.vm.pod, n));
        let swap = |old: &dyn ToString, new: &dyn ToString| (old.to_string(), new.to_string());
        // The controller would rewrite a NATMap whose digests were the model's.
        let sandbox = |uid| digest(json!([uid, null]));
        let setting = |ips: Dual<IpAddr>| digest(json!([ips.both(), false, "L2", []]));
        let workload = Workload { uid: copied_uid(&model.workload.uid, n), ..model.workload.clone() };
        // Other swaps see to the namespace and the name that it starts with.
        let end_of_name = |workload, node: &str| {
            NATMap::name_for(workload, node).rsplit('-').next().unwrap_or_default().to_owned()
        };
        vec![
            swap(&model.vm.namespace, &namespace),
            swap(&model.vm.name, &name),
            swap(&model.vm.node, &node_name(node)),
            swap(&model.node_uid, &self.far_nodes[node as usize]),
            swap(&model.vm.addresses.v4, &ips.v4),
            swap(&model.vm.addresses.v6, &ips.v6),
            swap(&model.address, &public),
            swap(&IPAddress::name_for(model.address), &IPAddress::name_for(public)),
            swap(&model.cluster_ip, &model.cluster_ip_of_copy(n)),
            (sandbox(pod_uid), sandbox(new_pod_uid)),
            (setting(model.vm.addresses), setting(ips)),
            (end_of_name(&model.workload, &model.vm.node), end_of_name(&workload, &node_name(node))),
        ]
    }

    fn pod_swaps(&self, n: u32) -> Vec<Swap> {
        let ((node, ips), application) = (self.place(n, 64), n / REPLICAS);
        let text = |pointer| self.pod.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned();
        vec![
            (text("/metadata/namespace"), tenant(n / PODS_PER_NODE % self.far_nodes())),
            ("model-app".into(), format!("shop-{application}")),
            ("model-hash".into(), format!("{application:010x}")),
            ("model-replica".into(), format!("{n:05x}")),
            (text("/spec/nodeName"), node_name(node)),
            (text("/status/podIPs/0/ip"), ips.v4.to_string()),
            (text("/status/podIPs/1/ip"), ips.v6.to_string()),
        ]
    }
}

/// A VM with one attached address, and all that the API server stores for it.
struct Model {
    vm: Guest,
    address: IpAddr,
    node_uid: String,
    workload: Workload,
    cluster_ip: Ipv4Addr,
    objects: Vec<Value>,
}

impl Model {
    async fn read(lab: &Lab, vm: Guest, address: IpAddr) -> Result<Self> {
        let get = |what: &[&str]| {
            let found = lab.kubectl(
                &[&["get", "-n", &vm.namespace, "-o=json", "--show-managed-fields"], what].concat(),
            )?;
            anyhow::Ok(serde_json::from_str::<Value>(&found)?)
        };
        let kinds = format!("{VM_KINDS},ipaddresses.local.sdn.cozystack.io,natmaps");
        let mut objects: Vec<Value> = eventually("both Services have an EndpointSlice", async || {
            let objects: Vec<Value> = serde_json::from_value(get(&[&kinds])?["items"].take())?;
            ensure!(objects.iter().filter(|it| it["endpoints"][0].is_object()).count() == 2, "they have not");
            Ok(objects)
        })
        .await?;
        let service = objects.iter().map(|it| &it["spec"]).find(|spec| spec["type"] == "LoadBalancer");
        let service = service.context("the attachment has no Service")?;
        let cluster_ip: Ipv4Addr = serde_json::from_value(service["clusterIP"].clone())?;
        // The copies would have to share it, and a cluster has only 2,768.
        ensure!(
            !service.to_string().to_lowercase().contains("nodeport\":"),
            "the Service takes a node port: {service}"
        );
        objects.insert(0, get(&["ipaddresses.networking.k8s.io", &cluster_ip.to_string()])?);
        let node_uid = serde_json::from_value(get(&["node", &vm.node])?["metadata"]["uid"].take())?;
        let map = objects.iter().find(|it| it["kind"] == "NATMap").context("the VM has no NATMap")?;
        let workload = serde_json::from_value(map["spec"]["workload"].clone())?;
        Ok(Self { vm, address, node_uid, workload, cluster_ip, objects })
    }

    /// In the half of the range that the model's is not in.
    fn cluster_ip_of_copy(&self, n: u32) -> IpAddr {
        SERVICES.host(if self.cluster_ip.octets()[2] < 128 { 1 << 15 } else { 1 << 10 } + n).v4
    }
}

fn digest(value: Value) -> String {
    Sha256::digest(value.to_string())[..6].iter().map(|byte| format!("{byte:02x}")).collect()
}

async fn attached_vm(lab: &Lab, id: &str, node: &str) -> Result<(Guest, IpAddr)> {
    let vm = lab.vm(id, node).await?;
    let address = lab.admin.give_address(&vm, &vm.name, json!({"method": "WholeIP"})).await?;
    Ok((vm, address))
}

pub(super) fn node_name(n: u32) -> String {
    format!("far-{n}")
}

/// No two are adjacent, so that the NATConfig cannot join them.
fn node_addresses(n: u32) -> Dual<IpAddr> {
    FAR_LAN.host(2 * n + 1)
}

/// Gives the Node's UID.
pub(super) async fn add_node(lab: &Lab, n: u32) -> Result<String> {
    let first = FAR_PODS.host(n << 8);
    let addresses = node_addresses(n).both().map(|address| json!({"type": "InternalIP", "address": address}));
    let node: Node = serde_json::from_value(json!({
        "metadata": {"name": node_name(n), "labels": {"kubernetes.io/hostname": node_name(n)}},
        "spec": {"podCIDRs": [format!("{}/24", first.v4), format!("{}/120", first.v6)]},
        "status": {"addresses": addresses, "conditions": [{"type": "Ready", "status": "True"}]},
    }))?;
    Ok(Api::all(lab.admin.client()).create(&Default::default(), &node).await?.uid().unwrap_or_default())
}

/// An attachment gets no Service until the agent of its VM's node has reported.
async fn report_for_agent(lab: &Lab, node: u32) -> Result<()> {
    let report = lab.admin.apply(object(API_VERSION, "NATNode", &node_name(node), json!({}))).await?;
    let status = json!({
        "version": "fake", "datapath": "ebpf", "datapathReason": "", "addresses": VMS_PER_NODE, "maxAddresses": 16_384,
    });
    lab.admin.set_status(&report, status).await.map(drop)
}

/// Waits until the NATConfig has a far node's address, or no longer has.
pub(super) async fn is_internal(lab: &Lab, node: u32, wanted: bool) -> Result<()> {
    let configs = Api::<NATConfig>::all(lab.admin.client());
    eventually("the NATConfig follows the Nodes", async || {
        let ranges = configs.get(NATConfig::NAME).await?.spec.internal_ranges;
        ensure!(ranges.contains(&node_addresses(node).v4.into()) == wanted, "it does not");
        Ok(())
    })
    .await
}

/// A running pod of a Deployment, with all that a kubelet would say of it.
async fn other_pod(lab: &Lab) -> Result<Value> {
    let mut pod: Value = serde_saphyr::from_str(include_str!("pod.yaml"))?;
    let mut status = kubelet::running(lab.node("node-1")?.pods().host(250));
    for (field, value) in pod["status"].take().as_object().into_iter().flatten() {
        status[field] = value.clone();
    }
    lab.admin.set_status(&lab.admin.apply(pod).await?, status).await
}
