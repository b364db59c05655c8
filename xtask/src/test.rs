//! Every check and every test.

use std::{
    io::{self, Write},
    panic::resume_unwind,
    process::Command,
    thread,
};

use anyhow::{Result, ensure};
use lab::paths;
use xshell::{Shell, cmd};

use crate::{build, generate, release, setup, trixie, ui};

/// With a filter, runs only the tests whose names contain it, and no lints.
pub(crate) fn run(filter: Option<&str>, all_variants: bool) -> Result<()> {
    let sh = build::shell()?;
    let _all = all_variants.then(|| sh.push_env(lab::shared::ALL_VARIANTS, "1"));
    build::everything()?;
    build::test_objects(&sh)?;
    build::gateway_crds(&sh)?;
    setup::prometheus(&sh)?;
    setup::servers(&sh)?;
    trixie::nft(&sh)?;
    release::pack(&sh, &release::Options::default())?;
    if filter.is_none() {
        build::cargo(&sh).args(["fmt", "--all", "--check"]).run()?;
        build::crds_cargo(&sh, "fmt").arg("--check").run()?;
        generate::run(true)?;
        shell_scripts(&sh)?;
        ui::check(&sh)?;
        dependencies(&sh)?;
        sh.cmd(paths::kubernetes().join("bin/helm")).args(["lint", "--quiet"]).arg(paths::chart()).run()?;
        let strict = ["--", "-D", "warnings"];
        build::host_cargo(&sh, "clippy").args(["--workspace", "--all-targets"]).args(strict).run()?;
        build::crds_cargo(&sh, "clippy").args(strict).run()?;
        build::ebpf_cargo(&sh, "clippy").args(["--bins", "--examples"]).args(strict).run()?;
    }
    tests(&sh, filter)
}

/// Every case that has a form for real OVN, of which [`run`] runs only a few.
pub(crate) fn ovn(filter: Option<&str>) -> Result<()> {
    let sh = build::shell()?;
    build::everything()?;
    build::test_objects(&sh)?;
    setup::servers(&sh)?;
    let suites = ["--workspace", "--no-fail-fast", "--test", "e2e", "--test", "moves"];
    Ok(build::host_cargo(&sh, "test").args(suites).args(filter).env(lab::shared::ALL_OF_OVN, "1").run()?)
}

fn shell_scripts(sh: &Shell) -> Result<()> {
    setup::debian_packages(sh, &[("shellcheck", "shellcheck")])?;
    let found = cmd!(sh, "find . -name target -prune -o -name node_modules -prune -o -name '*.sh' -print")
        .quiet()
        .read()?;
    let scripts = found.lines();
    Ok(cmd!(sh, "shellcheck .ci/run {scripts...}").run()?)
}

/// Checks `deny.toml`, without the advisories: they need the network, and change while the code does not.
fn dependencies(sh: &Shell) -> Result<()> {
    let deny = setup::cargo_deny(sh)?;
    // cargo-deny also reads the crates of other platforms, which no build has downloaded.
    build::cargo(sh).args(["fetch", "--locked"]).run()?;
    Ok(cmd!(sh, "{deny} --frozen check licenses bans sources").run()?)
}

/// The labs spend much of their time waiting, so the unit tests and the simulation run beside
/// them at the lowest priority.
fn tests(sh: &Shell, filter: Option<&str>) -> Result<()> {
    let test = |targets: &[&str]| {
        build::host_cargo(sh, "test").args(["--workspace", "--no-fail-fast"]).args(targets).args(filter)
    };
    test(&["--no-run"]).run()?;
    let mut units = Command::from(test(&["--lib", "--bins"]));
    let (labs, units) = thread::scope(|scope| {
        let units = scope.spawn(|| {
            // SAFETY: it takes no pointer. On Linux it affects only this thread and its children.
            unsafe { nix::libc::nice(19) };
            units.output()
        });
        (test(&["--test", "*"]).run(), units.join())
    });
    let units = units.unwrap_or_else(|panic| resume_unwind(panic))?;
    io::stderr().write_all(&units.stderr)?;
    io::stdout().write_all(&units.stdout)?;
    ensure!(units.status.success(), "the unit tests failed");
    labs?;
    Ok(test(&["--doc"]).run()?)
}
