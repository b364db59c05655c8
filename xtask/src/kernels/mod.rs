//! What only other kernels can show: the packet tests on 6.12, and the agent on 6.1, which lacks TCX.
//!
//! For the agent, a QEMU guest takes the place of a lab's only node: it has that node's addresses on
//! the lab's switch, and a namespace of its own for the VM.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    process::{Child, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use kube::Api;
use lab::{
    Cni, Guest, Lab, Node, add_address, eventually_within,
    fakes::placement,
    network::addresses::{LAN, PUBLIC, in_subnet},
    paths,
    qemu::{Kernel, Root, tap_card},
    traffic::Transport,
};
use mooring_api::{
    Family,
    filter::{Filter, PortRange, Protocol},
    nat::{Datapath, Entry, NATNode, NATNodeStatus},
};
use xshell::Shell;

use crate::{
    build,
    qemu::{self, GREETER, RELAY},
};

/// Emulation is slow.
const BOOT: Duration = Duration::from_secs(15 * 60);
const MEGABYTES: u32 = 2048;
const MODULES: &[&str] = &["net/", "crypto/", "drivers/net/", "drivers/virtio/"];

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Series {
    /// The packet tests and the programs' cost, with and without a hardened JIT
    #[value(name = "6.12")]
    WithTcx,
    /// The agent, which must choose nftables and pass traffic
    #[value(name = "6.1")]
    WithoutTcx,
}

pub(crate) async fn run(only: Option<Series>) -> Result<()> {
    build::everything()?;
    let sh = build::shell()?;
    let scratch = sh.create_temp_dir()?;
    let initramfs = scratch.path().join("initramfs");
    if !matches!(only, Some(Series::WithoutTcx)) {
        run_packet_tests(&sh, &qemu::install(&sh, "6.12")?, &initramfs).context("on Linux 6.12")?;
        println!("Linux 6.12: passed");
    }
    if !matches!(only, Some(Series::WithTcx)) {
        run_agent(&qemu::install(&sh, "6.1")?, &initramfs).await.context("on Linux 6.1")?;
        println!("Linux 6.1: passed");
    }
    Ok(())
}

/// A shell, the network tools and the kernel's network modules.
fn network_root(kernel: &Kernel, init: &str) -> Result<Root> {
    let root = Root::new()?;
    root.write("/init", init)?;
    for program in ["/sbin/ip", "/usr/sbin/nft", "/usr/sbin/ethtool"] {
        root.add_program(program, program)?;
    }
    root.add("/etc/protocols", "/etc/protocols")?;
    root.add_modules(kernel, MODULES)?;
    Ok(root)
}

fn run_packet_tests(sh: &Shell, kernel: &Kernel, initramfs: &Path) -> Result<()> {
    let root = network_root(kernel, include_str!("packets.sh"))?;
    root.add_program(packet_tests(sh)?, "/opt/mooring/packets")?;
    for object in [paths::ebpf_object(), paths::bursts_object()] {
        root.add(&object, &object)?;
    }
    root.pack(initramfs)?;
    let mut qemu = kernel.boot(initramfs, MEGABYTES, "panic=-1");
    let console = qemu.arg("-no-reboot").stderr(Stdio::inherit()).output()?.stdout;
    let console = String::from_utf8_lossy(&console);
    print!("{console}");
    ensure!(console.contains("Both runs passed"), "the packet tests failed");
    Ok(())
}

async fn run_agent(kernel: &Kernel, initramfs: &Path) -> Result<()> {
    let lab = Lab::builder().nodes(1).cni(Cni::Veth).without_controller().without_agents().start().await?;
    let node = &lab.nodes()[0];
    let vm = lab.pod("guest/vm", node.name(), &[]).await?;
    lab.publish_ranges().await?;
    node_root(kernel, node, &vm)?.pack(initramfs)?;
    let mut qemu = boot(&lab, kernel, initramfs)?;
    let outcome = check(&lab, &vm, &mut qemu).await;
    qemu.kill()?;
    qemu.wait()?;
    outcome
}

fn node_root(kernel: &Kernel, node: &Node, vm: &Guest) -> Result<Root> {
    let root = network_root(kernel, include_str!("node.sh"))?;
    root.add_server()?;
    root.add_program(paths::binaries().join("mooring-agent"), "/opt/mooring/mooring-agent")?;
    for file in ["/run/lab/kubeconfig", "/run/lab/serving.crt"] {
        root.write(file, &node.exec(&["cat", file])?)?;
    }
    root.write("/node.nft", &node.exec(&["nft", "list", "table", "inet", "cni"])?)?;

    let mut on_node = "link set lo up\nlink set eth0 up\nlink set vm up\n".to_owned();
    let mut on_vm = "link set eth0 up\n".to_owned();
    for family in Family::ALL {
        let [own, router, gateway, pod] =
            [node.addresses(), LAN.host(1), node.pods().host(1), vm.addresses].map(|it| it.of(family));
        let own = in_subnet(own, LAN.of(family));
        on_node += &format!("{}\nroute add default via {router}\n", add_address("eth0", own));
        on_node += &format!("{}\nroute add {pod} dev vm\n", add_address("vm", gateway));
        on_vm += &format!("{}\nroute add default via {gateway} dev eth0 onlink\n", add_address("eth0", pod));
    }
    root.write("/node.ip", &on_node)?;
    root.write("/vm.ip", &on_vm)?;
    Ok(root)
}

/// Builds the packet tests, and returns their executable.
fn packet_tests(sh: &Shell) -> Result<PathBuf> {
    let build = ["--workspace", "--test", "packets", "--no-run", "--message-format=json"];
    let messages = build::host_cargo(sh, "test").args(build).read()?;
    let mut messages =
        serde_json::Deserializer::from_str(&messages).into_iter::<serde_json::Value>().flatten();
    let built =
        messages.find(|message| message["target"]["name"] == "packets" && message["executable"].is_string());
    Ok(serde_json::from_value(built.context("cargo built no packet tests")?["executable"].take())?)
}

fn boot(lab: &Lab, kernel: &Kernel, initramfs: &Path) -> Result<Child> {
    let (node, switch) = (&lab.nodes()[0], lab.host("switch")?);
    let mac = node.mac("eth0")?;
    node.ip("link del eth0")?;
    switch.ip("tuntap add guest mode tap\nlink set guest master lan up")?;
    let mut qemu = kernel.boot(initramfs, MEGABYTES, &format!("panic=-1 NODE={}", node.name()));
    switch.spawn(qemu.arg("-no-reboot").args(tap_card("guest", &mac)))
}

async fn report(lab: &Lab, node: &str, qemu: &mut Child) -> Result<NATNodeStatus> {
    let reports = Api::<NATNode>::all(lab.admin.client());
    let report = eventually_within(BOOT, "the guest's agent reports", async || match qemu.try_wait()? {
        None => reports.get(node).await?.status.map(Some).context("its NATNode has no status"),
        Some(_) => Ok(None),
    });
    let Some(status) = report.await? else { bail!("the guest has stopped: its output above says why") };
    Ok(status)
}

async fn check(lab: &Lab, vm: &Guest, qemu: &mut Child) -> Result<()> {
    let status = report(lab, &vm.node, qemu).await?;
    println!("auto chose {}: {}", status.datapath, status.datapath_reason);
    ensure!(status.datapath == Datapath::Nftables, "auto should have chosen nftables");

    let (primary, listed) = (PUBLIC.host(1), PUBLIC.host(2));
    let filter = Filter { ports: vec![PortRange::new(Protocol::Tcp, GREETER, GREETER)], ..Filter::default() };
    let port_list = |address| Entry { filter: filter.clone(), ..placement::secondary(address) };
    lab.program(vm, &[primary.both().map(placement::primary), listed.both().map(port_list)].concat()).await?;

    for family in Family::ALL {
        let (client, primary, listed) = (lab.client_end(family), primary.of(family), listed.of(family));
        let _server = client.serve(&[GREETER])?;
        for (to, shown) in
            [((primary, GREETER), client.ip), ((listed, GREETER), client.ip), ((primary, RELAY), primary)]
        {
            let mut flow = client.call(Transport::Tcp, to).await?;
            flow.echo(100_000).await?;
            println!("client -> {}: {} saw {}", SocketAddr::from(to), flow.seen.host, flow.seen.peer.ip());
            ensure!(flow.seen.peer.ip() == shown, "it should have seen {shown}");
        }
        client.unanswered(Transport::Tcp, (listed, RELAY)).await?;
    }
    Ok(())
}
