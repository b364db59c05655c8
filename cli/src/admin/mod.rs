//! The commands that read the whole cluster, and look into its nodes.

mod adopt;
mod agents;
mod assign;
mod backup;
mod bundle;
mod classes;
mod doctor;
mod drift;
mod explain;
mod finding;
#[cfg(test)]
mod fixtures;
mod flows;
mod history;
mod node;
mod preflight;
mod resume;
mod survey;
mod suspension;
mod top;
mod trace;
mod traffic;
mod ui;
mod usage;

pub(crate) use adopt::Adopt;
pub(crate) use assign::{Assign, Transfer};
pub(crate) use backup::{Restore, backup};
pub(crate) use bundle::Bundle;
pub(crate) use classes::classes;
pub(crate) use doctor::doctor;
pub(crate) use explain::Explain;
pub(crate) use finding::Faulty;
pub(crate) use flows::Flows;
pub(crate) use history::History;
use kube::{Resource, ResourceExt};
use mooring_api::nat::Workload;
pub(crate) use node::Node;
pub(crate) use preflight::Preflight;
pub(crate) use resume::Resume;
pub(crate) use suspension::Suspend;
pub(crate) use top::Top;
pub(crate) use trace::Trace;
pub(crate) use ui::Ui;
pub(crate) use usage::Usage;

/// `NAMESPACE/NAME`.
fn path(object: &impl Resource) -> String {
    format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any())
}

fn workload_path(workload: &Workload) -> String {
    format!("{}/{}", workload.namespace, workload.name)
}

/// `1 node`, `2 nodes`, `2 classes`.
fn count(number: usize, noun: &str) -> String {
    match number {
        1 => format!("1 {noun}"),
        _ if noun.ends_with('s') => format!("{number} {noun}es"),
        _ => format!("{number} {noun}s"),
    }
}
