//! The manifests that the tests apply.

use std::net::IpAddr;

use mooring_api::{
    address::IPAddress,
    keys::{self, annotation},
};
use serde::Serialize;
use serde_json::{Value, json};

use crate::Guest;

pub const API_VERSION: &str = "local.sdn.cozystack.io/v1alpha1";

/// An object with only its name, which `id` gives as `NAME` or `NAMESPACE/NAME`.
pub fn named(api_version: &str, kind: &str, id: &str) -> Value {
    let metadata = match id.split_once('/') {
        Some((namespace, name)) => json!({ "namespace": namespace, "name": name }),
        None => json!({ "name": id }),
    };
    json!({ "apiVersion": api_version, "kind": kind, "metadata": metadata })
}

pub fn object(api_version: &str, kind: &str, id: &str, spec: Value) -> Value {
    named(api_version, kind, id).with("spec", spec)
}

pub trait Edit {
    /// Sets the member at a path such as `spec.ports`.
    fn with(self, path: &str, value: impl Into<Value>) -> Value;
    fn annotated(self, key: &str, value: &str) -> Value;
    fn labelled(self, key: &str, value: &str) -> Value;
}

impl Edit for Value {
    fn with(mut self, path: &str, value: impl Into<Value>) -> Value {
        *path.split('.').fold(&mut self, |parent, member| &mut parent[member]) = value.into();
        self
    }

    fn annotated(mut self, key: &str, value: &str) -> Value {
        self["metadata"]["annotations"][key] = value.into();
        self
    }

    fn labelled(mut self, key: &str, value: &str) -> Value {
        self["metadata"]["labels"][key] = value.into();
        self
    }
}

/// A built-in class.
pub fn class(name: &str, addresses: &[impl Serialize]) -> Value {
    let spec = json!({ "provisioner": keys::BUILT_IN_PROVISIONER, "parameters": { "addresses": addresses } });
    object(API_VERSION, "IPAddressClass", name, spec)
}

pub fn claim(id: &str, spec: Value) -> Value {
    object(API_VERSION, "IPAddressClaim", id, spec)
}

pub fn address(ip: IpAddr, class: &str) -> Value {
    let spec = json!({ "className": class, "address": ip, "source": { "fromClass": {} } });
    object(API_VERSION, "IPAddress", &IPAddress::name_for(ip), spec)
}

pub fn attachment(namespace: &str, vm: &str, name: &str, load_balancer: Value) -> Value {
    let spec = json!({
        "applicationRef": { "kind": "VMInstance", "name": vm },
        "endpoint": { "serviceName": format!("vm-instance-{vm}") },
        "loadBalancer": load_balancer,
    });
    object(API_VERSION, "EndpointAttachment", &format!("{namespace}/{name}"), spec)
}

/// Of a VirtualMachine, a Pod or a Service.
pub fn plain_attachment(id: &str, kind: &str, name: &str, load_balancer: Value) -> Value {
    let group = if kind == "VirtualMachine" { "kubevirt.io" } else { "" };
    let spec = json!({"applicationRef": {"group": group, "kind": kind, "name": name}, "loadBalancer": load_balancer});
    object(API_VERSION, "EndpointAttachment", id, spec)
}

/// A LoadBalancer Service for port 80 of the pods labelled `app=web`.
pub fn load_balancer(id: &str) -> Value {
    let spec = json!({
        "type": "LoadBalancer",
        "externalTrafficPolicy": "Local",
        "allocateLoadBalancerNodePorts": false,
        "selector": { "app": "web" },
        "ports": [{ "port": 80 }],
    });
    object("v1", "Service", id, spec)
}

pub fn user_of(claim: &str, id: &str) -> Value {
    load_balancer(id).annotated(annotation::CLAIM, claim)
}

pub fn delegated(service: Value) -> Value {
    service.labelled(keys::label::SERVICE_PROXY_NAME, "cozy-proxy")
}

/// A delegated Service for port 80 of a VM, as Cozystack's VM chart writes it.
pub fn delegated_to(vm: &Guest, name: &str) -> Value {
    let selector = json!({ "app.kubernetes.io/instance": format!("vm-instance-{}", vm.name) });
    delegated(load_balancer(&format!("{}/{name}", vm.namespace))).with("spec.selector", selector)
}
