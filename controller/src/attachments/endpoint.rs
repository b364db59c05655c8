//! What an attachment publishes: a Service's pods, a VM, or one pod.

use k8s_openapi::api::core::v1::ServicePort;
use mooring_api::attachment::PLACEHOLDER_PORT;

use crate::{
    decision::Context,
    index::{LAUNCHER_LABEL, Pod, Row, Service, Vm},
};

#[derive(Clone, Copy)]
pub(super) enum Endpoint<'a> {
    Service(&'a Row<Service>),
    Vm(&'a Row<Vm>),
    Pod(&'a Row<Pod>),
}

impl<'a> Endpoint<'a> {
    pub(super) fn title(self) -> String {
        match self {
            Self::Service(it) => format!("Service {}", it.meta.key.name()),
            Self::Vm(it) => format!("VirtualMachine {}", it.meta.key.name()),
            Self::Pod(it) => format!("Pod {}", it.meta.key.name()),
        }
    }

    /// `None` if any port can be published, as of a VM.
    pub(super) fn ports(self) -> Option<&'a [ServicePort]> {
        let Self::Service(service) = self else { return None };
        let is_placeholder =
            |port: &ServicePort| service.is_headless && port.port == i32::from(PLACEHOLDER_PORT);
        (!service.ports.iter().all(is_placeholder)).then_some(&service.ports)
    }

    /// No label is sure to name one pod, so a pod's Service has an EndpointSlice of ours instead.
    pub(super) fn selector(self, cx: &Context) -> Vec<(String, String)> {
        match self {
            Self::Service(service) => service.selector.clone(),
            Self::Vm(vm) => {
                let running = cx.index.vmis.get(&vm.meta.key).map_or("stopped", |vmi| &vmi.meta.uid);
                vec![(LAUNCHER_LABEL.into(), running.into())]
            }
            Self::Pod(_) => Vec::new(),
        }
    }

    pub(super) fn pods(self, cx: &Context<'a>) -> Vec<&'a Row<Pod>> {
        match self {
            Self::Service(service) => cx.index.pods_behind(service),
            Self::Vm(vm) => cx.index.launchers_of(&vm.meta.key),
            Self::Pod(pod) => cx.index.running_pod(&pod.meta.key),
        }
    }
}
