//! Real guests: a Debian kernel, a small initramfs and a QEMU command, under software emulation.
//!
//! xtask's `qemu::install` fetches QEMU and the kernel. Start the command with [`Host::spawn`](crate::Host::spawn),
//! so that its taps are that host's and it ends with the lab.

mod launcher;
mod monitor;
mod root;

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
pub use launcher::{Image, Tap};
pub use monitor::Monitor;
pub use root::Root;

use crate::paths;

/// The root of Debian's QEMU packages, unpacked.
pub fn folder() -> PathBuf {
    paths::cache().join("qemu")
}

/// One of Debian's cloud kernels, unpacked.
pub struct Kernel {
    pub folder: PathBuf,
    /// As `uname -r` prints it.
    pub release: String,
}

impl Kernel {
    /// Where the kernel of a series such as `6.12` is kept.
    pub fn folder_of(series: &str) -> PathBuf {
        paths::cache().join(format!("kernel-{series}"))
    }

    pub fn cached(series: &str) -> Result<Self> {
        let folder = Self::folder_of(series);
        let modules = fs::read_dir(folder.join("lib/modules"));
        let mut modules = modules.with_context(|| format!("Linux {series} is not installed"))?;
        let release = modules.next().context("the kernel has no modules")??.file_name();
        Ok(Self { folder, release: release.to_string_lossy().into() })
    }

    /// A guest with one CPU and no devices, whose console is the command's standard output. `settings`
    /// go on the kernel's command line, from which `/init` gets each `NAME=VALUE` as a variable.
    pub fn boot(&self, initramfs: &Path, megabytes: u32, settings: &str) -> Command {
        let root = folder();
        let libraries = root.join("usr/lib/x86_64-linux-gnu");
        let mut qemu = Command::new(root.join("usr/bin/qemu-system-x86_64"));
        let search = format!("{}:{}/lib/x86_64-linux-gnu", libraries.display(), root.display());
        qemu.env("LD_LIBRARY_PATH", search).env("QEMU_MODULE_DIR", libraries.join("qemu"));
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            qemu.arg("-L").arg(root.join(firmware));
        }
        // Newer instructions, and the defences against speculation, are slow to emulate.
        qemu.args("-accel tcg -cpu Westmere -nodefaults -display none -serial stdio".split(' '));
        qemu.args(["-append", &format!("console=ttyS0 quiet mitigations=off {settings}")]);
        qemu.arg("-kernel").arg(self.folder.join(format!("boot/vmlinuz-{}", self.release)));
        qemu.arg("-initrd").arg(initramfs).args(["-m", &megabytes.to_string()]).stdin(Stdio::null());
        qemu
    }
}

/// The arguments for a network card on a tap that exists already. The monitor knows it by the tap's name.
pub fn tap_card(tap: &str, mac: &str) -> [String; 4] {
    card(tap, &format!("tap,ifname={tap},script=no,downscript=no"), mac)
}

/// The arguments for a network card on any `-netdev` backend. The guest numbers its cards in order.
pub fn card(id: &str, backend: &str, mac: &str) -> [String; 4] {
    let device = format!("virtio-net-pci,netdev={id},mac={mac},romfile=");
    ["-netdev".into(), format!("{backend},id={id}"), "-device".into(), device]
}
