//! Standard `status.conditions`, keyed by type.

use jiff::Timestamp;
pub use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

/// The type of the condition that sums up a claim or an attachment, for `kubectl wait`, Flux and Argo CD.
pub const READY: &str = "Ready";

/// What a condition says, before it has a time and a generation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub type_: &'static str,
    pub holds: bool,
    pub reason: String,
    pub message: String,
}

impl Verdict {
    pub fn holds(type_: &'static str, reason: impl ToString, message: impl Into<String>) -> Self {
        Self { type_, holds: true, reason: reason.to_string(), message: message.into() }
    }

    pub fn fails(type_: &'static str, reason: impl ToString, message: impl Into<String>) -> Self {
        Self { holds: false, ..Self::holds(type_, reason, message) }
    }

    /// Records the verdict. The transition time moves only when the status flips,
    /// so recording the same verdict again changes nothing.
    pub fn record(self, conditions: &mut Vec<Condition>, generation: Option<i64>, now: Timestamp) {
        let status = if self.holds { "True" } else { "False" };
        let since = find(conditions, self.type_)
            .filter(|old| old.status == status)
            .map_or(Time(now), |old| old.last_transition_time.clone());
        let new = Condition {
            type_: self.type_.into(),
            status: status.into(),
            reason: self.reason,
            message: self.message,
            observed_generation: generation,
            last_transition_time: since,
        };
        match conditions.iter_mut().find(|old| old.type_ == new.type_) {
            Some(old) => *old = new,
            None => conditions.push(new),
        }
    }
}

/// Drops the conditions of these `types` that have no verdict any more.
pub fn drop_stale(conditions: &mut Vec<Condition>, types: &[&str], verdicts: &[Verdict]) {
    let has_verdict = |old: &Condition| verdicts.iter().any(|new| new.type_ == old.type_);
    conditions.retain(|old| !types.contains(&old.type_.as_str()) || has_verdict(old));
}

pub fn find<'a>(conditions: &'a [Condition], type_: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.type_ == type_)
}

pub fn is_true(conditions: &[Condition], type_: &str) -> bool {
    find(conditions, type_).is_some_and(|condition| condition.status == "True")
}
