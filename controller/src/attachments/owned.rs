//! The objects that an attachment makes and controls.

use itertools::Itertools;
use kube::Resource;
use mooring_api::{Reason, keys::label};
use serde_json::{Map, Value, json};

use super::gate;
use crate::{
    decision::{Context, Plan, Problem},
    index::{Attachment, Link, Record, Row, Table, digest},
};

/// What an attachment controls of one kind.
pub(super) struct Owned<'a, T> {
    attachment: &'a Row<Attachment>,
    table: &'a Table<T>,
    /// The name that its status has.
    recorded: &'a str,
    /// The one to keep comes first: the recorded one, else the oldest.
    pub all: Vec<&'a Row<T>>,
}

impl<'a, T: Record> Owned<'a, T> {
    pub(super) fn find(table: &'a Table<T>, attachment: &'a Row<Attachment>, recorded: &'a str) -> Self {
        let is_owned = |row: &&Row<T>| {
            row.meta.key.namespace() == attachment.meta.key.namespace()
                && row.meta.controller().is_some_and(|owner| owner.uid == attachment.meta.uid)
        };
        let rows = table.linked(&Link::owner(&attachment.meta.uid)).filter(is_owned);
        let all = rows
            .sorted_by_key(|row| (row.meta.deleting, row.meta.key.name() != recorded, row.meta.seniority()));
        Self { attachment, table, recorded, all: all.collect() }
    }

    pub(super) fn kept(&self) -> Option<&'a Row<T>> {
        self.all.first().copied().filter(|row| !row.meta.deleting)
    }

    /// The name that the status is to show, or empty if none is kept.
    pub(super) fn name(&self) -> String {
        self.kept().map(|row| row.meta.key.name().into()).unwrap_or_default()
    }

    /// No other is made beside one that is being deleted.
    pub(super) fn check_gone(&self) -> Result<(), Problem> {
        let message =
            format!("the previous {} is still being deleted; see its finalizers", T::Object::kind(&()));
        self.all.is_empty().then_some(()).ok_or_else(|| Problem::new(Reason::WithdrawalPending, message))
    }

    pub(super) fn confirm_loss(&self, plan: &mut Plan) {
        confirm_loss(self.table, self.attachment, self.recorded, self.kept(), plan);
    }

    pub(super) fn remove_duplicates(&self, cx: &Context, plan: &mut Plan) {
        for duplicate in self.all.iter().skip(1).filter(|row| !row.meta.deleting) {
            plan.confirm(&cx.index.attachments, &self.attachment.meta.key);
            plan.delete(duplicate);
        }
    }

    /// Removes them all, and gives what the status is to say while one is left.
    pub(super) fn withdraw(&self, why: &Problem, plan: &mut Plan) -> Option<Problem> {
        let title = |row: &Row<T>| format!("{} {}", T::Object::kind(&()), row.meta.key.name());
        for row in self.all.iter().filter(|row| !row.meta.deleting) {
            let message = format!("removed {}: {}", title(row), why.message);
            plan.delete(row).then_note(self.attachment, Reason::Withdrawn, message);
        }
        let message = format!(
            "{} is not gone yet; it is being removed because {}",
            title(self.all.first()?),
            why.message
        );
        Some(Problem::new(Reason::WithdrawalPending, message))
    }
}

/// The attachment by which a sweep is to judge what it made. What an attachment has abandoned is removed.
pub(super) fn keeper<'a, T: Record>(
    cx: &Context<'a>,
    made: &Row<T>,
    plan: &mut Plan,
) -> Option<&'a Row<Attachment>> {
    if made.meta.deleting {
        return None;
    }
    let attachment = cx.index.attachment_of(made);
    if !made.meta.is_rendered() || attachment.is_some_and(|it| it.meta.deleting) {
        plan.delete(made);
        return None;
    }
    // If the attachment has gone, the garbage collector follows.
    attachment.filter(|it| !gate::is_in_doubt(cx, it))
}

/// Before the attachment gives up on what its status names, the API server must agree that it is lost.
pub(super) fn confirm_loss<T: Record>(
    table: &Table<T>,
    attachment: &Row<Attachment>,
    recorded: &str,
    found: Option<&Row<T>>,
    plan: &mut Plan,
) {
    if !recorded.is_empty() && found.is_none_or(|found| found.meta.key.name() != recorded) {
        plan.confirm(table, &attachment.meta.key.sibling(recorded));
    }
}

/// The metadata of everything that an attachment makes.
pub(super) fn metadata(attachment: &Row<Attachment>) -> Value {
    let name = attachment.meta.key.name();
    let lead = if name.starts_with(|first: char| first.is_ascii_digit()) { "ea-" } else { "" };
    json!({
        "generateName": format!("{:.57}-", format!("{lead}{}", name.replace('.', "-"))),
        "labels": { label::ATTACHMENT: label_value(name) },
        "ownerReferences": [attachment.as_controller()],
    })
}

pub(super) fn label_value(name: &str) -> String {
    if name.len() <= 63 { name.into() } else { format!("{name:.50}-{}", digest(name)) }
}

/// The merge patch that gives a Service the `new` selector in place of the `old`.
pub(super) fn selector(old: &[(String, String)], new: &[(String, String)]) -> Map<String, Value> {
    let dropped = old.iter().map(|(key, _)| (key.clone(), Value::Null));
    dropped.chain(new.iter().map(|(key, value)| (key.clone(), json!(value)))).collect()
}
