//! What an attachment publishes: a Service's pods, a VM, one pod, or an HTTPRoute's backends.

use k8s_openapi::{api::core::v1::ServicePort, apimachinery::pkg::util::intstr::IntOrString};
use mooring_api::{Reason, attachment::PLACEHOLDER_PORT, filter::Protocol};

use crate::{
    decision::{Context, Problem},
    index::{HttpRoute, LAUNCHER_LABEL, Pod, Row, Service, Vm},
};

#[derive(Clone, Copy)]
pub(super) enum Endpoint<'a> {
    Service(&'a Row<Service>),
    Vm(&'a Row<Vm>),
    Pod(&'a Row<Pod>),
    Route(&'a Row<HttpRoute>),
}

impl<'a> Endpoint<'a> {
    pub(super) fn title(self) -> String {
        match self {
            Self::Service(it) => format!("Service {}", it.meta.key.name()),
            Self::Vm(it) => format!("VirtualMachine {}", it.meta.key.name()),
            Self::Pod(it) => format!("Pod {}", it.meta.key.name()),
            Self::Route(it) => format!("HTTPRoute {}", it.meta.key.name()),
        }
    }

    pub(super) fn nothing_to_publish(self, why: &str) -> Problem {
        Problem::new(Reason::NothingToPublish, format!("{} {why}", self.title()))
    }

    /// Whether a Service of ours can stand for it.
    pub(super) fn check_selector(self) -> Result<(), Problem> {
        match self {
            Self::Service(service) if !service.selector.is_empty() => Ok(()),
            Self::Vm(_) | Self::Pod(_) => Ok(()),
            _ => {
                Err(self.nothing_to_publish("has no selector; name one that selects the application's pods"))
            }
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
            Self::Pod(_) | Self::Route(_) => Vec::new(),
        }
    }

    pub(super) fn pods(self, cx: &Context<'a>) -> Vec<&'a Row<Pod>> {
        match self {
            Self::Service(service) => cx.index.pods_behind(service),
            Self::Vm(vm) => cx.index.launchers_of(&vm.meta.key),
            Self::Pod(pod) => cx.index.running_pod(&pod.meta.key),
            Self::Route(route) => {
                let services =
                    route.backends().filter_map(|name| cx.index.services.get(&route.meta.key.sibling(name)));
                services.flat_map(|service| cx.index.pods_behind(service)).collect()
            }
        }
    }
}

/// A port of a Service that leads to the same number.
pub(super) fn port(protocol: Protocol, number: u16) -> ServicePort {
    ServicePort {
        name: Some(format!("port-{number}")),
        protocol: Some(protocol.to_string().to_uppercase()),
        port: number.into(),
        target_port: Some(IntOrString::Int(number.into())),
        ..ServicePort::default()
    }
}
