//! A real guest with nothing but DHCP and SLAAC gets IPv6, on an IPv4-only cluster with real OVN.

use std::{
    net::{IpAddr, Ipv6Addr},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use lab::{
    Cni, Guest, Lab, Process, eventually, eventually_within,
    qemu::{Image, Tap},
    routed::PREFIX_CLASS,
    traffic::Transport,
};
use mooring_api::{Family, routed::Allocation};
use serde_json::{Value, json};

use crate::{
    build,
    qemu::{self, GREETER, RELAY},
};

/// Emulation is slow.
const BOOT: Duration = Duration::from_secs(600);
/// Many full segments, so that a wrong MTU or checksum shows.
const BYTES: usize = 100_000;

pub(crate) async fn run() -> Result<()> {
    build::everything()?;
    let kernel = qemu::install(&build::shell()?, "6.12")?;
    let files = [("/init", include_str!("init.sh")), ("/lease", include_str!("lease.sh"))];
    let image = Image::build(kernel, &files)?;
    Lab::builder().nodes(2).cni(Cni::Ovn).ipv4_only().run(async |lab| check(lab, &image).await).await
}

async fn check(lab: &Lab, image: &Image) -> Result<()> {
    lab.start_bgp(&["node-1", "node-2"]).await?;
    lab.add_routed_classes().await?;
    let vm = lab.vm("shop/guest", "node-1").await?;
    let pod_ips = &vm.pod["status"]["podIPs"];
    ensure!(*pod_ips == json!([{"ip": vm.addresses.v4}]), "the pod should have only IPv4, and has {pod_ips}");
    let tap = Tap::new(&vm, "eth0", 0)?;
    let _servers =
        [lab.client_end(Family::IPv4).serve(&[GREETER])?, lab.client_end(Family::IPv6).serve(&[GREETER])?];

    // Attached before the guest boots, so that it has to solicit the advertisement.
    let first = Prefix::attach(lab, &tap, &vm, "first").await?;
    let translated = lab.admin.give_address(&vm, "four", json!({"method": "WholeIP"})).await?;
    let _dhcp = tap.serve_dhcp()?;
    let _qemu = Process::from(vm.spawn(&mut image.boot(&tap, ""))?);
    let answers = async || lab.call(Transport::Tcp, (translated, GREETER), vm.name()).await;
    eventually_within(BOOT, "the guest answers on the address that DHCP gave it", answers).await?;
    println!("ok  the guest has its pod IP by DHCP, and answers on {translated}");
    first.serves(lab, &vm).await.context("with the prefix that it booted with")?;

    // A running guest solicits no more, so this one depends on the agent's own advertisement.
    let second = Prefix::attach(lab, &tap, &vm, "second").await?;
    lab.admin.delete(&first.attachment).await?;
    lab.falls_silent((first.guest, GREETER)).await?;
    second.serves(lab, &vm).await.context("with a prefix that replaced the first")
}

/// A /64 of the VM's.
struct Prefix {
    attachment: Value,
    allocation: Allocation,
    /// The address that SLAAC makes of it.
    guest: IpAddr,
}

impl Prefix {
    async fn attach(lab: &Lab, tap: &Tap<'_>, vm: &Guest, name: &str) -> Result<Self> {
        let wanted = json!({"method": "WholeIP", "family": "IPv6", "className": PREFIX_CLASS});
        let attachment = lab.admin.attach(vm, name, wanted).await?;
        let first = lab.admin.attached(&attachment).await?;
        let IpAddr::V6(network) = first else { bail!("{first} is no IPv6 prefix") };
        let guest = Ipv6Addr::from_bits(network.to_bits() | u128::from(eui_64(&tap.guest_mac())?)).into();
        Ok(Self { attachment, allocation: Allocation::new(first, Some(64)), guest })
    }

    async fn serves(&self, lab: &Lab, vm: &Guest) -> Result<()> {
        let Self { allocation, guest, .. } = *self;
        lab.reaches((guest, GREETER), vm.name()).await?.echo(BYTES).await?;
        lab.client_end(Family::IPv6).ping(guest, 0).await?;
        println!("ok  it answers on {guest}, and sees the client's own address");

        // The relay's socket is not bound, so the guest's kernel chooses the source and the route.
        let mut flow = eventually("the guest calls out from its prefix", async || {
            let flow = lab.client_end(Family::IPv6).call(Transport::Tcp, (guest, RELAY)).await?;
            ensure!(flow.seen.host == lab.client().name() && flow.seen.peer.ip() == guest, "{:?}", flow.seen);
            Ok(flow)
        })
        .await?;
        flow.echo(BYTES).await?;
        println!("ok  it reaches the outside from {allocation}");
        Ok(())
    }
}

/// The interface identifier that Linux makes of a MAC address by default (RFC 4291, appendix A).
fn eui_64(mac: &str) -> Result<u64> {
    let [_, _, a, b, c, d, e, f] = u64::from_str_radix(&mac.replace(':', ""), 16)?.to_be_bytes();
    Ok(u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f]))
}
