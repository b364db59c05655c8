//! The LoadBalancer Service that stands for an attachment.

use itertools::Itertools;
use mooring_api::{
    Family, Reason,
    attachment::LoadBalancer,
    filter::Method,
    keys::{annotation, label},
    range::parse_cidr,
};
use serde_json::{Map, Value, json};

use super::ports::Ports;
use crate::{
    attachments::{
        gate,
        owned::{self, label_value},
    },
    decision::{Context, Plan, Problem},
    index::{Attachment, Claim, Class, Provisioner, Row, Service},
    placement,
    provisioners::first_pin,
};

pub(super) struct Rendering<'a> {
    pub attachment: &'a Row<Attachment>,
    pub asked: &'a LoadBalancer,
    pub selector: Vec<(String, String)>,
    pub claim: &'a Row<Claim>,
    pub class: &'a Row<Class>,
    pub ports: Ports,
}

/// The labels or annotations that are ours. One with no value must be absent.
type Marks<'a> = Vec<(&'a str, Option<String>)>;

fn object(marks: Marks) -> Map<String, Value> {
    marks.into_iter().map(|(key, value)| (key.into(), value.into())).collect()
}

fn list(items: &[impl std::fmt::Display]) -> Option<String> {
    (!items.is_empty()).then(|| items.iter().join(","))
}

impl Rendering<'_> {
    pub(super) fn create(&self, cx: &Context, plan: &mut Plan) {
        let present = |marks: Marks| object(marks.into_iter().filter(|(_, value)| value.is_some()).collect());
        let mut metadata = owned::metadata(self.attachment);
        let pin = first_pin(Provisioner::of(cx, self.class), &self.claim.wanted_ips().collect_vec());
        for (field, marks) in [
            ("labels", self.labels(cx)),
            ("annotations", [self.annotations(cx), self.dns_annotations(cx)].concat()),
        ] {
            let pinned = pin[field].as_object().cloned().unwrap_or_default();
            metadata[field] = present(marks).into_iter().chain(pinned).collect();
        }
        let spec = self.spec(cx, None);
        let recorded = &self.attachment.status.service_name;
        owned::confirm_loss(&cx.index.services, self.attachment, recorded, None, plan);
        let message = format!("created a Service for claim {}", self.claim.meta.key.name());
        let request = plan.create::<Service>(self.attachment.meta.key.namespace(), metadata, spec);
        request.then_note(self.attachment, Reason::Rendered, message);
    }

    /// Puts right the fields that are ours, and leaves the others to whoever set them.
    pub(super) fn update(
        &self,
        cx: &Context,
        service: &Row<Service>,
        plan: &mut Plan,
    ) -> Result<(), Problem> {
        let name = service.meta.key.name();
        let families = self.families().unwrap_or(&service.families);
        let is_class_fixed = service.is_load_balancer && !self.class.keeps(service);
        if is_class_fixed || service.families.first() != families.first() {
            let what = if is_class_fixed { "loadBalancerClass" } else { "first IP family" };
            let message =
                format!("the {what} of Service {name} cannot change; delete it, and it is made again");
            return Err(Problem::new(Reason::RenderFailed, message));
        }
        let labels = self.labels(cx);
        let (annotations, dns) = (self.annotations(cx), self.dns_annotations(cx));
        let is_current = labels.iter().all(|(key, value)| service.label(key) == value.as_deref())
            && annotations.iter().all(|(key, value)| service.annotation(key) == value.as_deref())
            && dns.iter().all(|(key, value)| service.dns_annotations.get(*key) == value.as_ref())
            && (service.is_load_balancer && service.is_local == self.is_local(cx))
            && service.allocates_node_ports == cx.settings.allocate_node_ports
            && (service.families == families && service.requires_dual_stack == (families.len() > 1))
            && (service.selector == self.selector && service.ports == self.ports.listed)
            && service.source_ranges == self.source_ranges();
        if !is_current {
            let spec = self.spec(cx, Some(service));
            let metadata =
                json!({ "labels": object(labels), "annotations": object([annotations, dns].concat()) });
            let message = format!("updated Service {name}");
            let request = plan.patch(service, json!({ "metadata": metadata, "spec": spec }));
            request.then_note(self.attachment, Reason::Rendered, message);
        }
        Ok(())
    }

    /// `None` leaves them to the API server.
    fn families(&self) -> Option<&'static [Family]> {
        (!self.class.needs_no_family()).then(|| self.claim.family.families())
    }

    /// The policy `Local` takes a node port for health checks. Another announcer needs it to find the
    /// backend's node, and kube-proxy to keep the client's address. Our agents need it for neither.
    fn is_local(&self, cx: &Context) -> bool {
        self.asked.method.is_none() || !self.claim.wanted_ips().all(|ip| placement::announces(cx, ip))
    }

    fn labels(&self, cx: &Context) -> Marks<'static> {
        let method = self.asked.method;
        vec![
            (label::ATTACHMENT, Some(label_value(self.attachment.meta.key.name()))),
            (label::EXCLUDE_FROM_BACKUP, Some("true".into())),
            (label::SERVICE_PROXY_NAME, method.map(|_| cx.settings.service_proxy_name.clone())),
        ]
    }

    fn annotations(&self, cx: &Context) -> Marks<'static> {
        let asked = self.asked;
        let is_port_list = asked.method == Some(Method::PortList);
        vec![
            (annotation::CLAIM, Some(self.claim.meta.key.name().into())),
            (annotation::WHOLE_IP, asked.method.map(|_| (!is_port_list).to_string())),
            (annotation::ALLOW_ICMP, is_port_list.then(|| asked.allow_icmp.unwrap_or(true).to_string())),
            (annotation::EGRESS, asked.egress.map(|egress| egress.to_string())),
            (annotation::EXTRA_PORTS, list(&self.ports.extra)),
            (annotation::EGRESS_FOR, list(&asked.egress_for)),
            (annotation::FAILOVER, asked.failover.map(|failover| failover.to_string())),
            (annotation::GUARDED, gate::guards(cx, self.attachment).next().map(|_| "true".into())),
        ]
    }

    /// One that is no longer allowed is taken back.
    fn dns_annotations<'a>(&'a self, cx: &Context<'a>) -> Marks<'a> {
        let (allowed, asked) = (&cx.settings.dns_annotations, &self.attachment.dns_annotations);
        let value = |key| asked.get(key).filter(|_| allowed.contains(key)).cloned();
        allowed.iter().chain(asked.keys()).unique().map(|key| (key.as_str(), value(key))).collect()
    }

    pub(super) fn check_dns_annotations(&self, cx: &Context, plan: &mut Plan) {
        let ignored =
            self.attachment.dns_annotations.keys().filter(|key| !cx.settings.dns_annotations.contains(key));
        if let Some(ignored) = list(&ignored.collect_vec()) {
            let message = format!(
                "the Service does not get {ignored}; an admin can allow that in the chart's attachments.dnsAnnotations"
            );
            plan.warn(self.attachment, Reason::InvalidAnnotation, message);
        }
    }

    /// Text that cannot be read is passed on, for the API server or placement to refuse.
    fn source_ranges(&self) -> Vec<String> {
        let written = self.asked.source_ranges.iter();
        written.map(|text| parse_cidr(text).map_or_else(|_| text.clone(), |net| net.to_string())).collect()
    }

    fn spec(&self, cx: &Context, old: Option<&Service>) -> Value {
        let class = match old.filter(|old| old.is_load_balancer) {
            Some(old) => &old.load_balancer_class,
            None => self.class.preferred_load_balancer_class(),
        };
        let families = self.families().or(old.map(|old| &old.families[..]));
        let selector = owned::selector(old.map_or(&[], |old| &old.selector), &self.selector);
        json!({
            "type": "LoadBalancer",
            "loadBalancerClass": Some(class).filter(|class| !class.is_empty()),
            "externalTrafficPolicy": if self.is_local(cx) { "Local" } else { "Cluster" },
            "allocateLoadBalancerNodePorts": cx.settings.allocate_node_ports,
            "ipFamilyPolicy": if families.is_some_and(|it| it.len() > 1) { "RequireDualStack" } else { "SingleStack" },
            "ipFamilies": families,
            "selector": selector,
            "ports": self.ports.listed,
            "loadBalancerSourceRanges": self.source_ranges(),
        })
    }
}
