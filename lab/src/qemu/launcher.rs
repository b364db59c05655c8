//! A VM's pod as KubeVirt's bridge binding leaves it for QEMU, and the small guest that boots there.

use std::{path::PathBuf, process::Command};

use anyhow::Result;
use itertools::Itertools;
use tempfile::TempDir;

use super::{Kernel, Root, tap_card};
use crate::{
    Guest, Process,
    fakes::binding::BRIDGE_IP,
    network::{
        addresses::PODS,
        fabric::bridge,
        ovn::{LogicalPort, MTU},
    },
};

const MEGABYTES: u32 = 160;

/// A guest with a virtio driver and [`Root::add_server`].
pub struct Image {
    kernel: Kernel,
    folder: TempDir,
}

impl Image {
    /// `files` are paths with their content, and must have `/init`.
    pub fn build(kernel: Kernel, files: &[(&str, &str)]) -> Result<Self> {
        let image = Self { kernel, folder: TempDir::new()? };
        let root = Root::new()?;
        files.iter().try_for_each(|(path, content)| root.write(path, content))?;
        root.add_server()?;
        root.add_modules(&image.kernel, &["virtio_pci", "virtio_net"])?;
        root.pack(&image.initramfs())?;
        Ok(image)
    }

    /// As [`Kernel::boot`], with a card on `tap` that has the pod's MAC address. The guest finds its name in `NAME`.
    pub fn boot(&self, tap: &Tap, settings: &str) -> Command {
        let settings = format!("NAME={} {settings}", tap.vm.name());
        let mut qemu = self.kernel.boot(&self.initramfs(), MEGABYTES, &settings);
        qemu.args(tap_card(&tap.name, &tap.guest_mac()));
        qemu
    }

    fn initramfs(&self) -> PathBuf {
        self.folder.path().join("initramfs")
    }
}

/// A tap that is bridged to an interface of a VM's pod, on the `ovn` pod network.
pub struct Tap<'a> {
    pub name: String,
    bridge: String,
    vm: &'a Guest,
}

impl<'a> Tap<'a> {
    /// `number` is 0 for a VM's first, and counts its migrations.
    pub fn new(vm: &'a Guest, interface: &str, number: usize) -> Result<Self> {
        if number == 0 {
            // KubeVirt leaves the pod's IPs on an interface that is down, where the agent finds them.
            let park = |family| format!("addr add {} dev parked", vm.addresses.of(family));
            vm.sysctl("ipv4/conf/all/arp_ignore", "1")?;
            vm.ip(&format!("link add parked type bridge\n{}", vm.families.iter().map(park).join("\n")))?;
        }
        let (name, switch) = (format!("tap{number}"), format!("br{number}"));
        vm.ip(&format!(
            "{}addr flush dev {interface}
            link set {interface} address 02:01:00:00:00:01 master {switch}
            tuntap add {name} mode tap
            link set {name} mtu {MTU} master {switch} up",
            bridge(&switch)
        ))?;
        Ok(Self { name, bridge: switch, vm })
    }

    pub fn guest_mac(&self) -> String {
        LogicalPort::new(self.vm.addresses).mac()
    }

    /// Offers the guest the pod's IPv4 address, gateway and MTU, as virt-launcher does.
    pub fn serve_dhcp(&self) -> Result<Process> {
        let Self { bridge, vm, .. } = self;
        let (address, file) = (vm.addresses.v4, "/run/udhcpd.conf");
        vm.ip(&format!("addr add {BRIDGE_IP} dev {bridge}"))?;
        let settings = [
            format!("interface {bridge}"),
            format!("start {address}"),
            format!("end {address}"),
            format!("static_lease {} {address}", self.guest_mac()),
            format!("option subnet {}", PODS.v4.netmask()),
            format!("option router {}", PODS.host(1).v4),
            format!("option mtu {MTU}"),
            "max_leases 1\nlease_file /run/udhcpd.leases\npidfile /run/udhcpd.pid\n".into(),
        ];
        vm.sh("touch /run/udhcpd.leases")?;
        vm.feed(&["tee", file], &settings.join("\n"))?;
        Ok(vm.spawn(vm.command("busybox").args(["udhcpd", "-f", file]))?.into())
    }
}
