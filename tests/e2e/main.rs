//! End-to-end tests, with real packets through the lab.
//!
//! A test's name ends in the datapath, pod network and family that it ran on.

mod checks;
mod harness;
mod node;
mod prelude;
mod product;
mod routed;
mod rules;
mod stage;

use std::{collections::BTreeSet, fs, process::ExitCode};

use libtest_mimic::{Arguments, Failed, Trial};
use mooring_api::nat::Datapath;

/// The cases mostly wait, so more of them run at once than a small machine has cores.
const THREADS: usize = 6;

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(THREADS);
    let mut trials = Vec::new();
    for datapath in [Datapath::Ebpf, Datapath::Nftables] {
        trials.extend(node::trials(datapath));
        trials.extend(product::trials(datapath));
        trials.extend(rules::trials(datapath));
        trials.extend(routed::trials(datapath));
    }
    let names = trials.iter().map(|trial| trial.name().into()).collect();
    trials.push(Trial::test("the_docs_cite_real_tests", move || the_docs_cite_real_tests(&names)));
    if lab::shared::wants_all_of_ovn() {
        trials.retain(|trial| trial.name().split("::").any(|part| part == "ovn"));
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn the_docs_cite_real_tests(names: &BTreeSet<String>) -> Result<(), Failed> {
    let page = fs::read_to_string(lab::paths::checkout().join("docs/packet-rules.md"))?;
    let cited: Vec<_> = page.split('`').skip(1).step_by(2).filter(|code| code.contains("::")).collect();
    let exists = |test: &str| names.iter().any(|name| name.starts_with(&format!("{test}::")));
    let unknown: Vec<_> = cited.iter().filter(|test| !exists(test)).collect();
    if cited.is_empty() || !unknown.is_empty() {
        return Err(
            format!("the page cites {} tests, and these do not exist: {unknown:?}", cited.len()).into()
        );
    }
    Ok(())
}
