//! Runs the packet tests and the agent on Debian's kernels, in QEMU.
//!
//! The guest takes the place of a lab's only node: it has that node's addresses on the lab's
//! switch, and a namespace of its own for the VM.

mod image;

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Child,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use kube::Api;
use lab::{
    Cni, Guest, Lab, Node,
    addresses::{CLIENT, LAN, PUBLIC},
    eventually_within, paths, placement,
    traffic::Transport,
};
use mooring_api::{
    Family,
    filter::{Filter, PortRange, Protocol},
    nat::{Datapath, Entry, NATNode, NATNodeStatus},
};
use xshell::Shell;

use self::image::{Kernel, Root};
use crate::build;

/// Each series, with the datapath that `auto` must choose on it.
const KERNELS: [(&str, Datapath); 2] = [("6.12", Datapath::Ebpf), ("6.1", Datapath::Nftables)];
/// Emulation is slow, and the packet tests run twice before the agent starts.
const BOOT_AND_TESTS: Duration = Duration::from_secs(30 * 60);
/// The guest's two servers, which `init.sh` describes.
const GREETER: u16 = 80;
const RELAY: u16 = 81;

pub(crate) async fn run(only: Option<&str>) -> Result<()> {
    let kernels: Vec<_> =
        KERNELS.iter().filter(|(series, _)| only.is_none_or(|only| only == *series)).collect();
    ensure!(!kernels.is_empty(), "name the kernel 6.12 or 6.1");
    build::everything()?;
    let sh = build::shell()?;
    for &(series, datapath) in kernels {
        let kernel = Kernel::fetch(&sh, series)?;
        let lab =
            Lab::builder().nodes(1).cni(Cni::Veth).without_controller().without_agents().start().await?;
        let (node, scratch) = (&lab.nodes()[0], sh.create_temp_dir()?);
        let vm = lab.pod("guest/vm", node.name(), &[]).await?;
        lab.publish_ranges().await?;

        let initramfs = scratch.path().join("initramfs");
        root(&sh, &kernel, datapath, node, &vm)?.pack(&initramfs)?;
        let mut qemu = boot(&lab, &kernel, &initramfs)?;
        let outcome = check(&lab, &vm, &mut qemu, datapath).await;
        qemu.kill()?;
        qemu.wait()?;
        outcome.with_context(|| format!("on Linux {series}"))?;
        println!("Linux {series}: passed");
    }
    Ok(())
}

fn root<'a>(sh: &'a Shell, kernel: &Kernel, datapath: Datapath, node: &Node, vm: &Guest) -> Result<Root<'a>> {
    let root = Root::new(sh, kernel)?;
    root.write("/init", include_str!("init.sh"))?;
    root.add_program(&paths::binaries().join("mooring-agent"), "/opt/mooring/mooring-agent")?;
    root.add(&paths::ebpf_object(), "/opt/mooring/mooring-ebpf.o")?;
    if datapath == Datapath::Ebpf {
        root.add_program(&packet_tests(sh)?, "/opt/mooring/packets")?;
        root.add(&paths::ebpf_object(), paths::ebpf_object())?;
    }
    for file in ["/run/lab/kubeconfig", "/run/lab/serving.crt"] {
        root.write(file, &node.exec(&["cat", file])?)?;
    }
    root.write("/node.nft", &node.exec(&["nft", "list", "table", "inet", "cni"])?)?;

    let mut on_node = "link set lo up\nlink set eth0 up\nlink set vm up\n".to_owned();
    let mut on_vm = "link set eth0 up\n".to_owned();
    for family in Family::ALL {
        let [own, router, gateway, pod] =
            [node.addresses(), LAN.host(1), node.pods().host(1), vm.addresses].map(|it| it.of(family));
        let bits = LAN.of(family).prefix_len();
        on_node += &format!("addr add {own}/{bits} dev eth0\nroute add default via {router}\n");
        on_node += &format!("addr add {gateway} dev vm\nroute add {pod} dev vm\n");
        on_vm += &format!("addr add {pod} dev eth0 nodad\nroute add default via {gateway} dev eth0 onlink\n");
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
    let [client4, client6] = CLIENT.both().map(|ip| SocketAddr::new(ip, GREETER));
    let settings =
        format!("console=ttyS0 quiet panic=-1 NODE={} CLIENT4={client4} CLIENT6={client6}", node.name());
    let mut qemu = switch.command("qemu-system-x86_64");
    qemu.args("-accel tcg -cpu max -m 2G -nodefaults -display none -serial stdio -no-reboot".split(' '));
    qemu.args(["-nic", &format!("tap,ifname=guest,script=no,downscript=no,model=virtio-net-pci,mac={mac}")]);
    switch.spawn(
        qemu.arg("-kernel").arg(kernel.image()).arg("-initrd").arg(initramfs).args(["-append", &settings]),
    )
}

/// The agent starts only if the packet tests have passed.
async fn report(lab: &Lab, node: &str, qemu: &mut Child) -> Result<NATNodeStatus> {
    let reports = Api::<NATNode>::all(lab.admin.client());
    let report =
        eventually_within(BOOT_AND_TESTS, "the guest's agent reports", async || match qemu.try_wait()? {
            None => reports.get(node).await?.status.map(Some).context("its NATNode has no status"),
            Some(_) => Ok(None),
        });
    let Some(status) = report.await? else { bail!("the guest has stopped: its output above says why") };
    Ok(status)
}

async fn check(lab: &Lab, vm: &Guest, qemu: &mut Child, datapath: Datapath) -> Result<()> {
    let status = report(lab, &vm.node, qemu).await?;
    println!("auto chose {}: {}", status.datapath, status.datapath_reason);
    ensure!(status.datapath == datapath, "auto should have chosen {datapath}");

    let (primary, listed) = (PUBLIC.host(1), PUBLIC.host(2));
    let filter = Filter { ports: vec![PortRange::new(Protocol::Tcp, GREETER, GREETER)], ..Filter::default() };
    let port_list = |address| Entry { filter: filter.clone(), ..placement::secondary(address) };
    lab.program(vm, &[primary.both().map(placement::primary), listed.both().map(port_list)].concat()).await?;

    for family in Family::ALL {
        let (client, primary, listed) = (lab.caller(family), primary.of(family), listed.of(family));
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
