//! Builds the binaries and the eBPF objects.

use std::{
    env,
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use lab::paths;
use xshell::{Cmd, Shell, cmd};

use crate::setup;

pub(crate) const BINARIES: [&str; 3] = ["kubectl-mooring", "mooring-controller", "mooring-agent"];

pub(crate) fn shell() -> Result<Shell> {
    let sh = Shell::new()?;
    sh.change_dir(paths::checkout());
    Ok(sh)
}

/// Installs what is missing, then builds all that a lab runs.
pub(crate) fn everything() -> Result<()> {
    let sh = shell()?;
    setup::everything(&sh)?;
    binaries(&sh)
}

pub(crate) fn binaries(sh: &Shell) -> Result<()> {
    let lock = lock_objects()?;
    // The agent embeds these.
    ebpf_cargo(sh, "build").arg("--bins").run()?;
    install("mooring-bursts", &paths::bursts_object())?;
    install("mooring-ebpf", &paths::ebpf_object())?;
    drop(lock);
    Ok(host_cargo(sh, "build").args(BINARIES.map(|name| format!("--bin={name}"))).run()?)
}

/// Writes the Gateway API's CRDs for the lab.
pub(crate) fn gateway_crds(sh: &Shell) -> Result<()> {
    Ok(sh.write_file(paths::gateway_crds(), crds_cargo(sh, "run").arg("--locked").read()?)?)
}

/// A cargo subcommand on `lab/gateway-crds`, which is a workspace of its own.
pub(crate) fn crds_cargo<'a>(sh: &'a Shell, subcommand: &str) -> Cmd<'a> {
    cargo(sh).env("CARGO_TARGET_DIR", paths::gateway_crds().with_file_name("build")).args([
        subcommand,
        "--manifest-path",
        "lab/gateway-crds/Cargo.toml",
    ])
}

/// Builds the eBPF objects that only tests and benchmarks use.
pub(crate) fn test_objects(sh: &Shell) -> Result<()> {
    let _lock = lock_objects()?;
    ebpf_cargo(sh, "build").arg("--examples").run()?;
    for name in ["bystander", "rewrite_only"] {
        install(&format!("examples/{name}"), &paths::test_object(name))?;
    }
    // The same programs in other instructions, as an upgrade would bring.
    ebpf_cargo(sh, "rustc").args(["--bin", "mooring-ebpf", "--", "-Copt-level=2"]).run()?;
    install("mooring-ebpf", &paths::test_object("rebuilt"))
}

/// Cargo leaves both builds of `mooring-ebpf` at one path, and its own lock ends before [`install`] reads that.
fn lock_objects() -> Result<File> {
    setup::lock(&ebpf_target())
}

/// Leaves an equal object alone, so that the agent is not rebuilt. Ends with a rename, so that a
/// lab that is starting never sees half an object.
fn install(built: &str, destination: &Path) -> Result<()> {
    let object = fs::read(ebpf_target().join("bpfel-unknown-none/ebpf").join(built))?;
    if fs::read(destination).is_ok_and(|present| present == object) {
        return Ok(());
    }
    let fresh = destination.with_extension(std::process::id().to_string());
    shell()?.write_file(&fresh, object)?;
    Ok(fs::rename(fresh, destination)?)
}

/// Cargo, without the variables that describe xtask itself. Some build scripts watch those, and
/// their crates would be rebuilt at every change between this cargo and the user's.
pub(crate) fn cargo(sh: &Shell) -> Cmd<'_> {
    let ours = |name: &String| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    env::vars().map(|(name, _)| name).filter(ours).fold(cmd!(sh, "cargo"), Cmd::env_remove)
}

/// A cargo subcommand in xtask's own profile.
pub(crate) fn host_cargo<'a>(sh: &'a Shell, subcommand: &str) -> Cmd<'a> {
    cargo(sh).arg(subcommand).args(paths::IS_OPTIMISED.then_some("--release"))
}

/// Becomes the optimised xtask, with the same arguments. Returns only if that fails.
pub(crate) fn rerun_optimised() -> Result<()> {
    let sh = shell()?;
    let rerun = cargo(&sh).args(["run", "--release", "--bin", "xtask", "--"]).args(env::args_os().skip(1));
    Err(Command::from(rerun).exec().into())
}

/// A cargo subcommand on the eBPF programs, with their own toolchain, flags and target folder.
pub(crate) fn ebpf_cargo<'a>(sh: &'a Shell, subcommand: &str) -> Cmd<'a> {
    let (rust, linker) = (setup::ebpf_rust(), setup::bpf_linker());
    let path =
        format!("{}/bin:{}/bin:{}", rust.display(), linker.display(), env::var("PATH").unwrap_or_default());
    let architecture = format!("--cfg=bpf_target_arch=\"{}\"", env::consts::ARCH);
    // Without this, the linker turns small moves and fills into calls to byte loops.
    let inline_copies = "-Clink-arg=--disable-expand-memcpy-in-order";
    // With 32-bit arithmetic and jumps, which Linux has had since 5.1.
    let flags = [&architecture, "-Ctarget-cpu=v3", "-Cdebuginfo=2", "-Clink-arg=--btf", inline_copies];
    cargo(sh)
        .env("PATH", path)
        .env_remove("CARGO")
        .env_remove("LD_LIBRARY_PATH")
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("CARGO_TARGET_DIR", ebpf_target())
        .args([subcommand, "--package", "mooring-ebpf", "--features", "programs"])
        .args(["--profile", "ebpf", "--target", "bpfel-unknown-none", "-Zbuild-std=core"])
}

pub(crate) fn ebpf_target() -> PathBuf {
    paths::target().join("bpf")
}
