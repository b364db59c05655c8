//! The checks of the plugin's web page, and its tests in a browser.

mod scene;

use std::env;

use anyhow::{Result, ensure};
use lab::{Lab, paths};
use xshell::{Cmd, Shell};

use crate::{build, setup};

/// Format, lints and types.
pub(crate) fn check(sh: &Shell) -> Result<()> {
    install_tools(sh)?;
    Ok(npm(sh).args(["run", "--silent", "check"]).run()?)
}

pub(crate) fn install_browser(sh: &Shell) -> Result<()> {
    setup::debian_packages(sh, &[("chromium", "chromium")])?;
    install_tools(sh)
}

/// The versions and their digests are in `package-lock.json`.
fn install_tools(sh: &Shell) -> Result<()> {
    setup::nodejs(sh)?;
    setup::run_aside(npm(sh).args(["ci", "--prefer-offline", "--no-audit", "--no-fund"]))
}

fn npm(sh: &Shell) -> Cmd<'_> {
    let programs = paths::nodejs().join("bin");
    let path = format!("{}:{}", programs.display(), env::var("PATH").unwrap_or_default());
    sh.cmd(programs.join("npm")).env("PATH", path).arg("--prefix").arg(paths::web())
}

pub(crate) async fn run() -> Result<()> {
    build::everything()?;
    let sh = build::shell()?;
    install_browser(&sh)?;
    setup::servers(&sh)?;
    build::gateway_crds(&sh)?;
    let test = async |lab: &Lab| {
        browse(lab, "empty")?;
        let _traffic = scene::populate(lab).await?;
        browse(lab, "admin")?;
        browse(lab, "tenant")?;
        let _traefik = scene::publish_hostnames(lab).await?;
        browse(lab, "hostnames")?;
        scene::break_nodes(lab).await?;
        browse(lab, "faults")
    };
    Lab::builder().without_default_class().run(test).await
}

/// Runs one file of tests on the lab's `admin` host, from where the browser can reach nothing but the lab.
fn browse(lab: &Lab, name: &str) -> Result<()> {
    let host = lab.host("admin")?;
    let mut node = host.command(paths::nodejs().join("bin/node"));
    node.arg("--test-reporter=spec").arg(paths::web().join(format!("tests/{name}.test.js")));
    let status = host.spawn(node.env("SCREENSHOTS", paths::target().join("ui")))?.wait()?;
    ensure!(status.success(), "the tests of {name}.test.js failed");
    Ok(())
}
