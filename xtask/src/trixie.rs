//! Fetches programs that are too old in Debian 12 from Debian 13.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use lab::paths;
use xshell::{Shell, cmd};

use crate::setup;

/// The sets that this nft makes crash every nft before 1.1.2.
pub(crate) fn nft(sh: &Shell) -> Result<()> {
    let packages = "nftables libnftables1 libnftnl11 libmnl0 libxtables12 libjansson4 libgmp10 libedit2 \
                    libtinfo6 libbsd0 libmd0";
    unpack(sh, &paths::newer_nft(), packages)
}

/// An FRR that can export a routing table other than the main one. Returns its root.
pub(crate) fn frr(sh: &Shell) -> Result<PathBuf> {
    let root = paths::cache().join("frr-trixie");
    let packages = "frr libyang3 libcap2 libcares2 libcrypt1 libjson-c5 liblua5.3-0 libprotobuf-c1 libunwind8 \
                    liblzma5 libpcre2-8-0 libxxhash0 libgcc-s1";
    unpack(sh, &root, packages).map(|()| root)
}

/// Adds Debian 13's C library, since they need a newer one than the machine may have.
fn unpack(sh: &Shell, root: &Path, packages: &str) -> Result<()> {
    let _lock = setup::lock_cache()?;
    setup::once(root, || {
        cmd!(sh, "apt-get update --quiet=2").run()?;
        let mirrors = cmd!(sh, "apt-get indextargets --format '$(REPO_URI)' 'Label: Debian'").read()?;
        let mirror = mirrors.lines().next().context("the tests need a Debian mirror: run them on Debian")?;
        // Sources and lists of its own keep Debian 13 from the machine's apt.
        let scratch = sh.create_temp_dir()?;
        let _inside = sh.push_dir(scratch.path());
        let keyring = "/usr/share/keyrings/debian-archive-keyring.gpg";
        sh.write_file("sources.list", format!("deb [signed-by={keyring}] {mirror} trixie main\n"))?;
        sh.create_dir("lists/partial")?;
        let here = scratch.path().display();
        let options = [
            format!("-oDir::Etc::SourceList={here}/sources.list"),
            format!("-oDir::State::Lists={here}/lists"),
            format!("-oDir::Cache={here}"),
            "-oDir::Etc::SourceParts=-".into(),
            "-oAPT::Sandbox::User=root".into(),
        ];
        let apt = || cmd!(sh, "apt-get --quiet=2").args(&options);
        apt().arg("update").run()?;
        let names = packages.split_whitespace().chain(["libc6"]);
        apt().arg("download").args(names.map(|name| format!("{name}/trixie"))).run()?;
        setup::extract_all(sh, scratch.path(), root)
    })
}
