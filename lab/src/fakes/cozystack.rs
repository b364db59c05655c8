//! The fake Flux, KubeVirt and Kube-OVN: minimal CRDs, and objects shaped as Cozystack's.

use anyhow::{Result, ensure};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};

use crate::{
    Guest, Lab,
    cluster::objects,
    eventually,
    network::addresses::{Families, JOIN, PODS},
};

impl Lab {
    /// Installs the CRDs that Cozystack would have. A lab starts with them unless told not to.
    pub async fn install_cozystack(&self) -> Result<()> {
        self.install_crd("helm.toolkit.fluxcd.io", "v2", "HelmRelease", "Namespaced").await?;
        self.install_kubevirt().await?;
        if self.cni().is_kube_ovn() {
            self.install_crd("kubeovn.io", "v1", "Subnet", "Cluster").await?;
            let protocol = if self.families() == Families::Both { "Dual" } else { "IPv4" };
            for (name, range) in [("ovn-default", PODS), ("join", JOIN)] {
                let subnet = json!({
                    "apiVersion": "kubeovn.io/v1",
                    "kind": "Subnet",
                    "metadata": {"name": name},
                    "spec": {"vpc": "ovn-cluster", "protocol": protocol, "cidrBlock": self.families().list(range)},
                });
                eventually("Subnets are served", async || self.admin.apply(&subnet).await).await?;
            }
        }
        self.crds_established().await
    }

    pub async fn install_kubevirt(&self) -> Result<()> {
        for kind in ["VirtualMachine", "VirtualMachineInstance"] {
            self.install_crd("kubevirt.io", "v1", kind, "Namespaced").await?;
        }
        // KubeVirt's own role of this kind joins Kubernetes' `view`, and so `admin`.
        let rbac = "rbac.authorization.k8s.io";
        let role = json!({
            "apiVersion": format!("{rbac}/v1"),
            "kind": "ClusterRole",
            "metadata": {"name": "kubevirt.io-view", "labels": {format!("{rbac}/aggregate-to-view"): "true"}},
            "rules": [{"apiGroups": ["kubevirt.io"], "resources": ["virtualmachines"], "verbs": ["get", "list"]}],
        });
        self.admin.apply(role).await?;
        self.crds_established().await
    }

    /// Installs a CRD that takes any fields.
    pub async fn install_crd(&self, group: &str, version: &str, kind: &str, scope: &str) -> Result<()> {
        let plural = format!("{}s", kind.to_lowercase());
        let schema =
            json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        // Kubernetes' own groups ask for this.
        let approval = json!({"api-approved.kubernetes.io": "unapproved, a fake of the lab"});
        let crd = json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{group}"), "annotations": approval},
            "spec": {
                "group": group,
                "scope": scope,
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
            },
        });
        self.admin.apply(crd).await.map(drop)
    }

    pub async fn crds_established(&self) -> Result<()> {
        eventually("all CRDs are established", async || {
            for crd in self.admin.list::<CustomResourceDefinition>().await? {
                let conditions = crd.status.and_then(|status| status.conditions).unwrap_or_default();
                let established =
                    conditions.iter().any(|it| it.type_ == "Established" && it.status == "True");
                ensure!(established, "{} is not", crd.spec.names.kind);
            }
            Ok(())
        })
        .await
    }

    /// Starts the `VMInstance` `NAMESPACE/NAME`. Its HelmRelease, placeholder Service and VMI are
    /// all named `vm-instance-NAME`. Makes the namespace if it is missing.
    pub async fn vm(&self, id: &str, node: &str) -> Result<Guest> {
        let (namespace, name) = self.vacancy(id, node).await?;
        let release = format!("vm-instance-{name}");
        let selector =
            json!({"app.kubernetes.io/name": "vm-instance", "app.kubernetes.io/instance": release});
        let lineage = json!({
            "apps.cozystack.io/application.group": "apps.cozystack.io",
            "apps.cozystack.io/application.kind": "VMInstance",
            "apps.cozystack.io/application.name": name,
        });
        let object = |api_version: &str, kind: &str, labels: Value, spec: Value| {
            let metadata = json!({"namespace": namespace, "name": release, "labels": labels});
            json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})
        };

        let values = json!({"values": {"external": false}});
        let helm_release = object("helm.toolkit.fluxcd.io/v2", "HelmRelease", lineage.clone(), values);
        let facing =
            json!({"internal.cozystack.io/tenantresource": "true", "apps.cozystack.io/user-service": "true"});
        let placeholder = json!({"clusterIP": "None", "selector": selector, "ports": [{"port": 65535}]});
        let service = object("v1", "Service", merged([&lineage, &facing]), placeholder);
        let vmi =
            object("kubevirt.io/v1", "VirtualMachineInstance", merged([&lineage, &selector]), json!({}));
        self.admin.apply(&helm_release).await?;
        self.admin.apply(&service).await?;
        self.launch_vmi(id, node, vmi, vec![helm_release, service]).await
    }

    /// Starts the plain VirtualMachine `NAMESPACE/NAME`, and makes it if it is missing. [`Self::remove`] only stops it.
    pub async fn kubevirt_vm(&self, id: &str, node: &str) -> Result<Guest> {
        self.vacancy(id, node).await?;
        let object = |kind, spec| objects::object("kubevirt.io/v1", kind, id, spec);
        self.admin.apply(object("VirtualMachine", json!({}))).await?;
        // Many VMs of one image have the same hostname.
        self.launch_vmi(id, node, object("VirtualMachineInstance", json!({"hostname": "debian"})), Vec::new())
            .await
    }

    /// Makes a VMI and its pod, which has the VMI's labels.
    async fn launch_vmi(
        &self,
        id: &str,
        node: &str,
        mut vmi: Value,
        mut belongings: Vec<Value>,
    ) -> Result<Guest> {
        let uid = self.admin.apply(&vmi).await?["metadata"]["uid"].take();
        let name = vmi["metadata"]["name"].as_str().unwrap_or_default();
        let launcher = json!({
            "kubevirt.io": "virt-launcher",
            "kubevirt.io/created-by": uid,
            "kubevirt.io/nodeName": node,
            "vm.kubevirt.io/name": vmi["spec"]["hostname"].as_str().unwrap_or(name),
        });
        let metadata = json!({
            "namespace": vmi["metadata"]["namespace"],
            "name": format!("virt-launcher-{name}-{:05x}", rand::random_range(0..1 << 20)),
            "labels": merged([&vmi["metadata"]["labels"], &launcher]),
            "annotations": {"kubevirt.io/domain": name},
            "ownerReferences": [
                {"apiVersion": vmi["apiVersion"], "kind": vmi["kind"], "name": name, "uid": uid, "controller": true},
            ],
        });
        belongings.push(vmi.clone());
        let guest = self.run_guest(id, node, metadata, belongings).await?;
        let pod_uid = guest.pod["metadata"]["uid"].as_str().unwrap_or_default();
        vmi["status"] = json!({"phase": "Running", "nodeName": node, "activePods": {pod_uid: node}});
        self.admin.apply(vmi).await?;
        Ok(guest)
    }
}

fn merged<const N: usize>(maps: [&Value; N]) -> Value {
    Value::Object(maps.into_iter().filter_map(Value::as_object).flat_map(Clone::clone).collect())
}
