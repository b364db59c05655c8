//! What an attachment's metadata records. No schema prunes it, and it is written before anything is rendered.

use itertools::Itertools;
use mooring_api::routed::Allocation;
use mooring_api::{
    Family,
    keys::{annotation, label},
    record,
};
use serde_json::{Value, json};
use strum::IntoEnumIterator;

use super::{endpoint::Endpoint, gate, member::Member, owned::Owned};
use crate::{
    decision::{Context, Plan},
    index::{Attachment, FilterField, Key, Kind, LOST, Record, Row, Table},
    ledger::restore::live_owners,
};

/// Brings the metadata up to date, and returns whether it has planned a write.
pub(super) fn update(
    cx: &Context,
    attachment: &Row<Attachment>,
    member: &dyn Member,
    plan: &mut Plan,
) -> bool {
    let mut metadata = Value::Null;
    if attachment.recorded_uid.as_ref().is_some_and(|uid| *uid != attachment.meta.uid) {
        let live = live_owners(cx.index, &attachment.meta);
        if live.len() < attachment.meta.owners.len() {
            plan.patch(attachment, json!({ "metadata": { "ownerReferences": live } }));
            return true;
        }
    }
    let shown =
        attachment.status.addresses.iter().filter_map(|text| text.parse().ok()).map(Allocation::first);
    let had = attachment.recorded_addresses.iter().copied().chain(shown);
    let had = had.unique_by(|&ip| Family::of(ip)).collect_vec();
    if had.len() > attachment.recorded_addresses.len() {
        metadata["annotations"][annotation::ADDRESSES] = record::write(&attachment.meta.key, &had).into();
    }
    match attachment.spec.plain_kind().map(|kind| gate::plain(cx, attachment, kind)) {
        Some(Ok(endpoint)) => {
            if let Endpoint::Vm(vm) = endpoint {
                record_owner(attachment, &cx.index.vms, vm, &mut metadata, plan);
            }
            record_uid(cx, attachment, member, &mut metadata);
        }
        Some(Err(_)) => {}
        None => {
            if let Ok(release) = gate::application(cx, attachment) {
                record_owner(attachment, &cx.index.releases, release, &mut metadata, plan);
                record_uid(cx, attachment, member, &mut metadata);
                record_lineage(attachment, &mut metadata);
            }
        }
    }
    if attachment.adopted.is_none() {
        let last_write = attachment.foreign_write.as_ref().map(|(time, _)| time.to_string());
        metadata["annotations"][annotation::ADOPTED] = last_write.unwrap_or("true".into()).into();
    }
    // One that has a Service already is ordered by that.
    let has_service = || !Owned::find(&cx.index.services, attachment, "").all.is_empty();
    if attachment.sequence.is_none() && !has_service() && attachment.status.phase.is_none() {
        metadata["annotations"][annotation::SEQUENCE] = attachment.meta.version.to_string().into();
    }
    let filters = filters(attachment);
    if filters != attachment.recorded_filters {
        // A field may be missing only because the schema has just narrowed.
        if let Some(name) = Kind::AttachmentCrd.only_name().filter(|_| attachment.recorded_filters.is_some())
        {
            plan.confirm(&cx.index.attachment_crds, &Key::cluster(name));
        }
        metadata["annotations"][annotation::FILTERS] = filters.into();
    }
    let differs = !metadata.is_null();
    if differs {
        plan.patch(attachment, json!({ "metadata": metadata }));
    }
    differs
}

/// The annotation that lists the filter fields that the attachment has, and those that it has lost.
fn filters(attachment: &Row<Attachment>) -> Option<String> {
    let lost = attachment.lost_filters();
    let fields = FilterField::iter().filter(|field| attachment.has(*field) || lost.contains(field));
    let list = fields.map(|field| field.to_string()).chain(lost.first().map(|_| LOST.into())).join(",");
    (!list.is_empty()).then_some(list)
}

fn record_owner<T: Record>(
    attachment: &Row<Attachment>,
    table: &Table<T>,
    owner: &Row<T>,
    metadata: &mut Value,
    plan: &mut Plan,
) {
    if gate::recorded_owner(attachment).is_none() {
        // The garbage collector would delete an attachment whose owner has just gone.
        plan.confirm(table, &owner.meta.key);
        let owners = attachment.meta.owners.iter().cloned().chain([owner.as_owner()]);
        metadata["ownerReferences"] = json!(owners.collect_vec());
    }
}

/// A restored attachment keeps the UID of its backup until it has taken its claim back.
fn record_uid(cx: &Context, attachment: &Row<Attachment>, member: &dyn Member, metadata: &mut Value) {
    if !member.is_restoring(cx) && attachment.recorded_uid.as_ref() != Some(&attachment.meta.uid) {
        metadata["annotations"][annotation::UID] = json!(attachment.meta.uid);
    }
}

fn record_lineage(attachment: &Attachment, metadata: &mut Value) {
    let application = &attachment.spec.application_ref;
    if attachment.lineage.as_ref() != Some(application) {
        metadata["labels"] = json!({
            label::APPLICATION_GROUP: application.group,
            label::APPLICATION_KIND: application.kind,
            label::APPLICATION_NAME: application.name,
        });
    }
}
