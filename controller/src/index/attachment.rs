//! Attachments, with what their annotations record of their past.

use std::{collections::BTreeMap, net::IpAddr};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use mooring_api::{
    attachment::{
        ApplicationRef, Egress, EndpointAttachment, EndpointAttachmentSpec, EndpointAttachmentStatus,
        GatewayProtocol,
    },
    keys::{FIELD_MANAGER, annotation},
    record,
};
use strum::IntoEnumIterator;

use super::{Index, Key, Link, Meta, Record, Row, Service, ledger::recorded_uid, meta, word};

/// In the annotation of filters, says that those missing from the spec were not removed by its tenant.
pub(crate) const LOST: &str = "lost";

/// The fields that say what an address lets through, and that Cozystack's schema lacks.
#[derive(Clone, Copy, PartialEq, strum::Display, strum::EnumIter)]
#[strum(serialize_all = "camelCase")]
pub(crate) enum FilterField {
    SourceRanges,
    ExtraPorts,
    Egress,
    EgressFor,
}

impl FilterField {
    pub(crate) fn is_on(self, service: &Service) -> bool {
        match self {
            Self::SourceRanges => !service.source_ranges.is_empty(),
            Self::ExtraPorts => service.annotation(annotation::EXTRA_PORTS).is_some(),
            Self::Egress => service.annotation(annotation::EGRESS).is_some(),
            Self::EgressFor => service.annotation(annotation::EGRESS_FOR).is_some(),
        }
    }
}

#[derive(PartialEq)]
pub(crate) struct Attachment {
    pub spec: EndpointAttachmentSpec,
    pub lineage: Option<ApplicationRef>,
    pub dns_annotations: BTreeMap<String, String>,
    /// The UID that the attachment's annotation records: its own, or before a restore's.
    pub recorded_uid: Option<String>,
    /// The addresses that its annotation says it has had.
    pub recorded_addresses: Vec<IpAddr>,
    /// Its resourceVersion when we first saw it, since its creation time has only whole seconds.
    pub sequence: Option<u64>,
    /// The annotation that lists its filter fields.
    pub recorded_filters: Option<String>,
    /// Once we have taken it on: the time of the last foreign write before that.
    pub adopted: Option<Timestamp>,
    /// When another controller last wrote its status, and that one's name.
    pub foreign_write: Option<(Timestamp, String)>,
    pub status: EndpointAttachmentStatus,
}

fn foreign_write(metadata: &ObjectMeta) -> Option<(Timestamp, String)> {
    // A person or a restore writes once, and does not contend.
    let contends = |name: &&String| {
        *name != FIELD_MANAGER && !["kubectl", "velero"].iter().any(|tool| name.starts_with(tool))
    };
    let entries = metadata.managed_fields.iter().flatten();
    entries
        .filter(|entry| entry.subresource.as_deref() == Some("status"))
        .filter_map(|entry| Some((entry.time.as_ref()?.0, entry.manager.as_ref().filter(contends)?.clone())))
        .max()
}

impl Record for Attachment {
    type Object = EndpointAttachment;

    fn parse(EndpointAttachment { metadata, spec, status }: EndpointAttachment) -> Self {
        let recorded = |key| meta::annotation(&metadata, key).map(str::trim);
        Self {
            spec,
            lineage: ApplicationRef::of(&metadata),
            dns_annotations: meta::for_dns(&metadata),
            recorded_uid: recorded_uid(&metadata),
            recorded_addresses: record::read(&metadata),
            sequence: recorded(annotation::SEQUENCE).and_then(|text| text.parse().ok()),
            recorded_filters: recorded(annotation::FILTERS).map(String::from),
            adopted: recorded(annotation::ADOPTED).map(|text| text.parse().unwrap_or(Timestamp::UNIX_EPOCH)),
            foreign_write: foreign_write(&metadata),
            status: status.unwrap_or_default(),
        }
    }

    fn links(&self, meta: &Meta) -> Vec<Link> {
        let mut links = Link::obstacle_if(self.other_controller().is_some());
        links.extend(self.named_claim().map(|name| Link::Claim(meta.key.sibling(name))));
        links.extend(self.recorded_addresses.iter().copied().map(Link::Ip));
        links.extend(self.gateway_link());
        let may_be_primary = self.spec.method().is_some()
            && self.spec.egress() != Some(Egress::Never)
            && self.status.delivery.is_translated();
        links.extend(may_be_primary.then(|| self.endpoint_link(meta)));
        links
    }
}

impl Attachment {
    /// The same for all attachments of one endpoint.
    fn endpoint_link(&self, meta: &Meta) -> Link {
        let ApplicationRef { kind, name, .. } = &self.spec.application_ref;
        let endpoint = self.spec.service_name().map_or_else(|| format!("{kind}/{name}"), String::from);
        Link::Service(meta.key.sibling(&endpoint))
    }

    /// The same for all attachments that may compete with it on a Gateway. Which Gateway is a namespace's
    /// default can change, so the status tells.
    fn gateway_link(&self) -> Option<Link> {
        let asked = self.spec.gateway.as_ref()?;
        match asked.protocol {
            GatewayProtocol::Tcp => self
                .status
                .gateway
                .as_ref()
                .map(|it| Link::Listener(Key::new(&it.namespace, &it.name), it.port)),
            _ => asked.hostname.parse().ok().map(Link::Hostname),
        }
    }

    pub(crate) fn named_claim(&self) -> Option<&str> {
        self.spec.named_claim()
    }

    /// The controller that has written the status since we took the attachment on.
    pub(crate) fn other_controller(&self) -> Option<&str> {
        let (time, name) = self.foreign_write.as_ref()?;
        (*time > self.adopted?).then_some(name)
    }

    pub(crate) fn has(&self, field: FilterField) -> bool {
        self.spec.load_balancer.as_ref().is_some_and(|asked| match field {
            FilterField::SourceRanges => !asked.source_ranges.is_empty(),
            FilterField::ExtraPorts => !asked.extra_ports.is_empty(),
            FilterField::Egress => asked.egress.is_some(),
            FilterField::EgressFor => !asked.egress_for.is_empty(),
        })
    }

    /// Whether the annotation of filters lists this item.
    pub(crate) fn records(&self, item: impl ToString) -> bool {
        let mut items = self.recorded_filters.iter().flat_map(|list| list.split(','));
        items.any(|it| word(Some(it)) == word(Some(&item.to_string())))
    }
}

impl Row<Attachment> {
    pub(crate) fn application_key(&self) -> Key {
        self.meta.key.sibling(&self.spec.application_ref.name)
    }

    /// Sorts the oldest first.
    fn age(&self) -> (Timestamp, Option<u64>) {
        (self.meta.created, self.sequence)
    }

    /// Whether it wins a hostname or a listener from `other`. One that we have yet to see is the youngest of its second.
    pub(crate) fn precedes(&self, other: &Self) -> bool {
        let rank = |it: &Self| (it.meta.created, it.sequence.unwrap_or(u64::MAX), it.meta.key.clone());
        rank(self) < rank(other)
    }

    /// The fields that have left the spec with no edit. A schema prunes them without a new generation.
    pub(crate) fn lost_filters(&self) -> Vec<FilterField> {
        let is_edit = self.status.observed_generation != self.meta.generation && !self.records(LOST);
        FilterField::iter().filter(|&field| !is_edit && self.records(field) && !self.has(field)).collect()
    }
}

impl Row<Service> {
    pub(crate) fn is_rendered(&self) -> bool {
        self.meta.is_rendered()
    }
}

impl Index {
    /// The attachment that a Service or a route was rendered for.
    pub(crate) fn attachment_of<T>(&self, made: &Row<T>) -> Option<&Row<Attachment>> {
        let owner = made.meta.controller().filter(|_| made.meta.is_rendered())?;
        self.attachments.get(&made.meta.key.sibling(&owner.name)).filter(|it| it.meta.uid == owner.uid)
    }

    /// The older attachments of the same endpoint that have a claim's addresses and could be the primary.
    pub(crate) fn elders_of<'a>(
        &'a self,
        attachment: &'a Row<Attachment>,
    ) -> impl Iterator<Item = &'a Row<Attachment>> {
        self.attachments.linked(&attachment.endpoint_link(&attachment.meta)).filter(|other| {
            other.age() < attachment.age() && !other.status.addresses.is_empty() && !other.meta.deleting
        })
    }

    /// Sorts Services by when they were asked for, the oldest first. An attachment's Service may be
    /// made much later than the attachment, and in any order.
    pub(crate) fn seniority_of<'a>(&self, service: &'a Row<Service>) -> impl Ord + use<'a> {
        let attachment = self.attachment_of(service);
        let asked = attachment.map_or((service.meta.created, None), Row::<Attachment>::age);
        (asked, service.meta.seniority())
    }
}
