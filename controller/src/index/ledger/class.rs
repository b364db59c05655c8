//! IPAddressClasses.

use std::{net::IpAddr, time::Duration};

use kube::core::Selector;
use mooring_api::{
    address::ReclaimPolicy,
    class::{ACCEPTED, Allowance, Delivery, IPAddressClass, IPAddressClassStatus},
    condition::{self, Condition},
    filter::PortRange,
    keys::{BUILT_IN_PROVISIONER, LOAD_BALANCER_CLASS, annotation},
    restrictions::Limits,
    routed::Allocation,
};

use crate::index::{Flag, Parameters, Record, Row, Service, flag, meta::annotation};

/// An allowance: the namespaces that it covers, and the most that each may hold.
type Share = (Result<Selector, String>, Option<u32>);

#[derive(educe::Educe)]
#[educe(PartialEq)]
pub(crate) struct Class {
    pub provisioner: String,
    pub delivery: Delivery,
    pub reclaim_policy: ReclaimPolicy,
    pub release_delay: Option<Duration>,
    /// Absent for another's provisioner.
    pub parameters: Option<Result<Parameters, String>>,
    pub allowances: Option<Vec<Share>>,
    pub blocked_outbound_ports: Vec<PortRange>,
    pub limits: Limits,
    pub is_default: Flag,
    pub is_auto_claim: Flag,
    /// The status without `lastAddresses`, which changes at every allocation.
    pub status: IPAddressClassStatus,
    #[educe(PartialEq(ignore))]
    pub last_addresses: Vec<IpAddr>,
}

impl Record for Class {
    type Object = IPAddressClass;

    fn parse(IPAddressClass { metadata, spec, status }: IPAddressClass) -> Self {
        let mut status = status.unwrap_or_default();
        let allowance = |entry: Allowance| {
            let selector = Selector::try_from(entry.namespace_selector.unwrap_or_default());
            (selector.map_err(|error| error.0), entry.max_addresses)
        };
        let delay = spec.release_delay.filter(|delay| !delay.is_negative()).map(Duration::from);
        Self {
            parameters: Parameters::parse(&spec.provisioner, spec.delivery, spec.parameters),
            delivery: spec.delivery,
            provisioner: spec.provisioner,
            reclaim_policy: spec.reclaim_policy,
            release_delay: delay.filter(|delay| !delay.is_zero()),
            allowances: spec.allowances.map(|entries| entries.into_iter().map(allowance).collect()),
            blocked_outbound_ports: spec.blocked_outbound_ports,
            limits: spec.limits,
            is_default: flag(annotation(&metadata, annotation::DEFAULT_CLASS)),
            is_auto_claim: flag(annotation(&metadata, annotation::AUTO_CLAIM_CLASS)),
            last_addresses: std::mem::take(&mut status.last_addresses),
            status,
        }
    }
}

impl Row<Class> {
    /// The provisioner's verdict on the present generation, if it has given one.
    pub(crate) fn verdict(&self) -> Option<&Condition> {
        condition::find(&self.status.conditions, ACCEPTED)
            .filter(|verdict| verdict.observed_generation == self.meta.generation)
    }

    pub(crate) fn is_accepted(&self) -> bool {
        self.verdict().is_some_and(|verdict| verdict.status == "True")
    }

    pub(crate) fn is_refused(&self) -> bool {
        self.verdict().is_some_and(|verdict| verdict.status != "True")
    }

    /// Whether the provisioner's last verdict was for it, even if the class has been edited since.
    pub(crate) fn was_accepted(&self) -> bool {
        condition::is_true(&self.status.conditions, ACCEPTED)
    }

    /// The `loadBalancerClass` for a new Service. With none, ServiceLB or a cloud's controller would take it too.
    pub(crate) fn preferred_load_balancer_class(&self) -> &str {
        match &*self.status.load_balancer_class {
            "" if self.provisioner == BUILT_IN_PROVISIONER => LOAD_BALANCER_CLASS,
            named => named,
        }
    }

    pub(crate) fn suits(&self, service: &Service) -> bool {
        [self.status.load_balancer_class.as_str(), self.preferred_load_balancer_class()]
            .contains(&service.load_balancer_class.as_str())
    }

    /// Whether a Service that has one of its addresses may keep it. A Service's `loadBalancerClass` cannot
    /// follow an edit of the class, and only an allocator needs it to.
    pub(crate) fn keeps(&self, service: &Service) -> bool {
        let is_anothers = !["", LOAD_BALANCER_CLASS].contains(&service.load_balancer_class.as_str());
        self.suits(service)
            || (self.provisioner == BUILT_IN_PROVISIONER && service.is_marked() && !is_anothers)
    }

    pub(crate) fn valid_parameters(&self) -> Option<&Parameters> {
        self.parameters.as_ref()?.as_ref().ok()
    }

    /// What it would give out at `ip`.
    pub(crate) fn allocation_at(&self, ip: IpAddr) -> Allocation {
        match self.valid_parameters() {
            Some(Parameters::BuiltIn(parameters)) => Allocation::new(ip, parameters.ipv6_prefix_length),
            _ => ip.into(),
        }
    }

    /// Whether a Service may have its addresses in a family that the cluster lacks. No allocator would give it those.
    pub(crate) fn needs_no_family(&self) -> bool {
        self.delivery.is_routed() && self.provisioner == BUILT_IN_PROVISIONER
    }
}
