//! Where the checkout, the build's output and the pinned tools are.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
};

pub const KUBERNETES_VERSION: &str = "1.34.3";
pub const TRAEFIK_VERSION: &str = "3.7.1";
pub const NODEJS_VERSION: &str = "22.22.3";

pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the lab is a folder of the checkout")
}

pub fn chart() -> PathBuf {
    checkout().join("charts/mooring")
}

/// The plugin's web page, with its checks and its tests.
pub fn web() -> PathBuf {
    checkout().join("cli/web")
}

pub fn target() -> PathBuf {
    checkout().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// Whether this program was built with `--release`, as are then the binaries that its labs run.
pub const IS_OPTIMISED: bool = matches!(env!("PROFILE").as_bytes(), b"release");

pub fn binaries() -> PathBuf {
    target().join(env!("PROFILE"))
}

/// The eBPF object. The agent embeds it from this path, wherever cargo builds.
pub fn ebpf_object() -> PathBuf {
    checkout().join("target/mooring-ebpf.o")
}

/// The burst counter's object, which the agent embeds too.
pub fn bursts_object() -> PathBuf {
    checkout().join("target/mooring-bursts.o")
}

/// An eBPF object that only tests use, which `cargo xtask test` builds.
pub fn test_object(name: &str) -> PathBuf {
    binaries().join(format!("test-{name}.o"))
}

/// The folder of the pinned tools, which all checkouts share.
pub fn cache() -> PathBuf {
    let home = || env::home_dir().unwrap_or_default().join(".cache");
    env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("mooring")
}

pub fn kubernetes() -> PathBuf {
    cache().join(format!("kubernetes-{KUBERNETES_VERSION}"))
}

pub fn nodejs() -> PathBuf {
    cache().join(format!("nodejs-{NODEJS_VERSION}"))
}

/// The root of Debian's Prometheus packages, unpacked.
pub fn prometheus() -> PathBuf {
    cache().join("prometheus")
}

/// The root of Debian's nginx, OpenSSH and vsftpd packages, unpacked. A new list needs a new number.
pub fn servers() -> PathBuf {
    cache().join("servers-2")
}

pub fn traefik() -> PathBuf {
    cache().join(format!("traefik-{TRAEFIK_VERSION}"))
}

/// What `lab/gateway-crds` prints.
pub fn gateway_crds() -> PathBuf {
    target().join("gateway-crds/crds.json")
}

/// The root of Debian 13's nft with its libraries, unpacked.
pub fn newer_nft() -> PathBuf {
    cache().join("nft-trixie")
}

/// The root of Debian's OVN and Open vSwitch packages, unpacked.
pub fn ovn() -> PathBuf {
    cache().join("ovn")
}

pub(crate) const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// `PATH` on the lab's hosts.
pub(crate) fn search_path() -> OsString {
    let inherited = env::var("PATH").unwrap_or_default();
    let ovn = under_ovn(&["usr/bin", "usr/sbin", "usr/lib/openvswitch-switch"]);
    format!("{}:{}/bin:{SYSTEM_PATH}:{ovn}:{inherited}", binaries().display(), kubernetes().display()).into()
}

/// `LD_LIBRARY_PATH` on the lab's hosts, for the libraries that OVN needs and the machine lacks.
pub(crate) fn library_path() -> OsString {
    under_ovn(&["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"]).into()
}

fn under_ovn(folders: &[&str]) -> String {
    folders.iter().map(|folder| ovn().join(folder).display().to_string()).collect::<Vec<_>>().join(":")
}
