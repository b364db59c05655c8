//! Installs what a fresh machine lacks.

use std::{
    env,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use lab::paths::{self, KUBERNETES_VERSION, NODEJS_VERSION, TRAEFIK_VERSION};
use xshell::{Cmd, Shell, cmd};

const RUST_VERSION: &str = "1.95.0";
const BPF_LINKER_VERSION: &str = "0.10.3";
/// The workflow for pull requests names the same version.
const CARGO_DENY_VERSION: &str = "0.19.0";

/// The programs that the lab runs, each with the Debian package that has it.
const LAB_PROGRAMS: &[(&str, &str)] = &[
    ("ip", "iproute2"),
    ("nft", "nftables"),
    ("conntrack", "conntrack"),
    ("iptables-nft-restore", "iptables"),
    ("ipset", "ipset"),
    ("bird", "bird2"),
    ("ethtool", "ethtool"),
    ("curl", "curl"),
    ("jq", "jq"),
    ("nsenter", "util-linux"),
];

const OVN_PACKAGES: &[&str] =
    &["ovn-central", "ovn-host", "ovn-common", "openvswitch-switch", "openvswitch-common"];

/// A Rust with its library's source, which the eBPF target needs.
pub(crate) fn ebpf_rust() -> PathBuf {
    paths::cache().join(format!("rust-{RUST_VERSION}"))
}

pub(crate) fn bpf_linker() -> PathBuf {
    paths::cache().join(format!("bpf-linker-{BPF_LINKER_VERSION}"))
}

pub(crate) fn everything(sh: &Shell) -> Result<()> {
    ensure!(nix::unistd::geteuid().is_root(), "the lab makes network namespaces: run this as root");
    let _lock = lock_cache()?;
    debian_packages(sh, LAB_PROGRAMS)?;
    once(&paths::ovn(), || unpack_debian(sh, &paths::ovn(), OVN_PACKAGES, Dependencies::Missing))?;
    conda_packages(
        sh,
        &paths::kubernetes(),
        &format!(
            "kubernetes-server={KUBERNETES_VERSION} kubernetes-client={KUBERNETES_VERSION} \
             etcd=3.4.16 kubernetes-helm=4.2"
        ),
    )?;
    conda_packages(sh, &ebpf_rust(), &format!("rust={RUST_VERSION} rust-src={RUST_VERSION}"))?;
    let root = bpf_linker();
    // LLVM does its work, so optimising the linker itself would only cost minutes.
    let install = cmd!(sh, "cargo install --locked --debug bpf-linker@{BPF_LINKER_VERSION} --root {root}");
    once(&root, || run_aside(install.env("CARGO_PROFILE_DEV_DEBUG", "false")))
}

pub(crate) fn prometheus(sh: &Shell) -> Result<()> {
    let _lock = lock_cache()?;
    let root = paths::prometheus();
    // Later releases than Debian 12 have promtool in a package of its own.
    let packages = ["?or(?exact-name(prometheus),?exact-name(promtool))"];
    once(&root, || unpack_debian(sh, &root, &packages, Dependencies::None))
}

/// The real servers that tests run in a guest, and the reader of their captures.
pub(crate) fn servers(sh: &Shell) -> Result<()> {
    let _lock = lock_cache()?;
    debian_packages(sh, &[("tshark", "tshark")])?;
    conda_packages(sh, &paths::traefik(), &format!("traefik={TRAEFIK_VERSION}"))?;
    let (root, packages) = (paths::servers(), ["nginx", "openssh-server", "openssh-client", "vsftpd"]);
    once(&root, || unpack_debian(sh, &root, &packages, Dependencies::Missing))
}

/// Returns the program's path.
pub(crate) fn cargo_deny(sh: &Shell) -> Result<PathBuf> {
    let _lock = lock_cache()?;
    let root = paths::cache().join(format!("cargo-deny-{CARGO_DENY_VERSION}"));
    conda_packages(sh, &root, &format!("cargo-deny={CARGO_DENY_VERSION}"))?;
    Ok(root.join("bin/cargo-deny"))
}

pub(crate) fn nodejs(sh: &Shell) -> Result<()> {
    let _lock = lock_cache()?;
    conda_packages(sh, &paths::nodejs(), &format!("nodejs={NODEJS_VERSION}"))
}

/// Which of the packages that others depend on are unpacked with them.
#[derive(Clone, Copy)]
pub(crate) enum Dependencies {
    None,
    /// Those that this machine lacks, for programs that run on it.
    Missing,
    /// All, for a root file system.
    All,
}

/// Downloads Debian packages and unpacks them under `root`. No package script runs, so no daemon
/// starts on the machine.
pub(crate) fn unpack_debian(
    sh: &Shell,
    root: &Path,
    packages: &[&str],
    dependencies: Dependencies,
) -> Result<()> {
    ensure!(installed("apt-get"), "this needs Debian or Ubuntu, to download {}", packages.join(" "));
    let downloads = sh.create_temp_dir()?;
    let folder = downloads.path();
    let _inside = sh.push_dir(folder);
    run_aside(cmd!(sh, "apt-get update"))?;
    let apt = cmd!(sh, "apt-get --yes --no-install-recommends -o APT::Sandbox::User=root");
    let into_folder = format!("-oDir::Cache::archives={}", folder.display());
    let install = ["install", "--download-only", "--reinstall", &into_folder];
    let download = match dependencies {
        Dependencies::None => apt.arg("download"),
        Dependencies::Missing => apt.args(install),
        Dependencies::All => apt.args(install).arg("-oDir::State::status=/dev/null"),
    };
    run_aside(download.args(packages))?;
    extract_all(sh, folder, root)
}

/// Unpacks every Debian package in `folder` into `root`.
pub(crate) fn extract_all(sh: &Shell, folder: &Path, root: &Path) -> Result<()> {
    sh.create_dir(root)?;
    for archive in sh.read_dir(folder)? {
        if archive.extension().is_some_and(|extension| extension == "deb") {
            cmd!(sh, "dpkg-deb --extract {archive} {root}").quiet().run()?;
        }
    }
    Ok(())
}

/// Keeps other checkouts out of the cache until the result is dropped.
pub(crate) fn lock_cache() -> Result<File> {
    lock(&paths::cache())
}

/// Waits for the lock of `folder`, and holds it until the result is dropped.
pub(crate) fn lock(folder: &Path) -> Result<File> {
    fs::create_dir_all(folder)?;
    let lock = File::create(folder.join("lock"))?;
    lock.lock()?;
    Ok(lock)
}

/// Has `install` fill `folder`, unless an earlier run got to the end of that.
pub(crate) fn once(folder: &Path, install: impl FnOnce() -> Result<()>) -> Result<()> {
    let done = folder.join(".installed");
    if done.exists() {
        return Ok(());
    }
    eprintln!("Installing {}", folder.display());
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    install()?;
    Ok(fs::write(done, "")?)
}

pub(crate) fn debian_packages(sh: &Shell, programs: &[(&str, &str)]) -> Result<()> {
    let missing: Vec<_> =
        programs.iter().filter(|(program, _)| !installed(program)).map(|&(_, package)| package).collect();
    if missing.is_empty() {
        return Ok(());
    }
    ensure!(installed("apt-get"), "install these packages, then try again: {}", missing.join(" "));
    run_aside(cmd!(sh, "apt-get update"))?;
    let install = cmd!(sh, "apt-get install --yes --no-install-recommends {missing...}");
    run_aside(install.env("DEBIAN_FRONTEND", "noninteractive"))
}

fn conda_packages(sh: &Shell, prefix: &Path, packages: &str) -> Result<()> {
    once(prefix, || {
        let conda = ["micromamba", "mamba", "conda"].into_iter().find(|program| installed(program));
        let conda = conda.context("install micromamba, mamba or conda, then try again")?;
        let packages = packages.split_whitespace();
        let channel = ["--override-channels", "--channel", "conda-forge"];
        run_aside(cmd!(sh, "{conda} create --yes --prefix {prefix} {channel...} {packages...}"))
    })
}

/// An installer's progress goes to standard error, since programs read a task's standard output.
pub(crate) fn run_aside(installer: Cmd) -> Result<()> {
    let line = installer.to_string();
    eprintln!("$ {line}");
    let status = Command::from(installer).stdout(io::stderr()).status()?;
    ensure!(status.success(), "`{line}` ended with {status}");
    Ok(())
}

fn installed(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).chain(["/usr/sbin".into()]).any(|folder| folder.join(program).exists())
}
