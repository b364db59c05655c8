//! The suspensions of a tenant and of its VMs. They stand on its Namespace, which it cannot change.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::{
    keys::{annotation, label},
    nat::{Workload, WorkloadKind},
};

/// Each with the admin's reason.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Suspensions {
    pub tenant: Option<String>,
    /// By the VM's name, so that a restart lifts nothing.
    pub vms: BTreeMap<String, String>,
}

impl Suspensions {
    pub fn of(namespace: &ObjectMeta) -> Self {
        let annotations = || namespace.annotations.iter().flatten();
        let is_labelled = namespace.labels.as_ref().is_some_and(|all| all.contains_key(label::SUSPENDED));
        let reason = annotations().find(|(key, _)| *key == annotation::SUSPENSION_REASON);
        let vm = |(key, reason): (&String, &String)| {
            Some((key.strip_prefix(annotation::SUSPENDED_VM)?.to_lowercase(), reason.clone()))
        };
        Self {
            tenant: is_labelled.then(|| reason.map(|(_, reason)| reason.clone()).unwrap_or_default()),
            vms: annotations().filter_map(vm).collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.tenant.is_none() && self.vms.is_empty()
    }

    /// What to tell the tenant of this namespace, if all of it is suspended.
    pub fn tenant_notice(&self, namespace: &str) -> Option<String> {
        Some(format!("an admin has suspended the namespace {namespace}: {:?}", self.tenant.as_ref()?))
    }

    /// What to tell the owner of a workload of this namespace, if it is suspended.
    pub fn notice(&self, Workload { kind, namespace, name, .. }: &Workload) -> Option<String> {
        if self.tenant.is_some() {
            return self.tenant_notice(namespace);
        }
        let reason = self.vms.get(name).filter(|_| *kind == WorkloadKind::VirtualMachineInstance)?;
        Some(format!("an admin has suspended the VM {name}: {reason:?}"))
    }
}
