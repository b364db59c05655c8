//! Follows the manual's way to serve a range that the provider routes statically to one node.

mod speakers;
mod vm;

use std::{io, net::IpAddr};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use itertools::{Itertools, iproduct};
use lab::{
    Lab, PATIENCE, PodIp,
    cluster::objects::{Edit, class},
    eventually, manual,
    network::addresses::Dual,
    traffic::Transport,
};
use mooring_api::{Family, class::Delivery, nat::Datapath};

pub(crate) use self::speakers::Daemon;
use self::vm::{BYTES, PORT, Vm};
use crate::build;

const PAGE: &str = "docs/networks.md";
/// The provider's next hop.
const ENTRY: &str = "node-1";
/// What the page says is routed to it.
const RANGE: Dual<&str> = Dual { v4: "203.0.113.0/24", v6: "2001:db8:100::/48" };
/// In the range, and in no class.
const IDLE: [&str; 2] = ["203.0.113.250", "2001:db8:100:ffff::1"];

pub(crate) async fn run(daemon: Option<Daemon>, datapath: Option<Datapath>) -> Result<()> {
    build::everything()?;
    let daemons = daemon.map_or(Daemon::value_variants().to_vec(), |it| vec![it]);
    let datapaths = datapath.map_or(vec![Datapath::Ebpf, Datapath::Nftables], |it| vec![it]);
    for (daemon, datapath) in iproduct!(daemons, datapaths) {
        let name = format!("{daemon:?} on {datapath}");
        let lab = Lab::builder().datapath(datapath).with_kube_proxy().without_default_class();
        let outcome = lab.run(async |lab| {
            lay_out(lab).await?;
            let _speakers = daemon.start(lab)?;
            check(lab, &name).await.inspect_err(|_| eprintln!("{}", speakers::report(lab)))
        });
        outcome.await.with_context(|| format!("with {name}"))?;
    }
    Ok(())
}

/// The provider's route, nodes with a distribution's usual settings, the page's commands, and the classes.
async fn lay_out(lab: &Lab) -> Result<()> {
    let entry = lab.node(ENTRY)?;
    for family in Family::ALL {
        lab.router().ip(&format!(
            "route replace {} via {}",
            RANGE.of(family),
            entry.addresses().of(family)
        ))?;
    }
    for (node, setting) in
        iproduct!(lab.nodes(), ["eth0/rp_filter", "eth0/send_redirects", "all/send_redirects"])
    {
        node.sysctl(&format!("ipv4/conf/{setting}"), "1")?;
    }
    manual::section(PAGE, "The entry node's kernel")?.iter().try_for_each(|block| block.run(entry, ""))?;

    let translated = class(vm::class_of(Delivery::Translated), &["203.0.113.0/26", "2001:db8:100::/64"]);
    let routed = class(vm::class_of(Delivery::Routed), &["203.0.113.64/26", "2001:db8:100:100::/56"])
        .with("spec.delivery", "Routed")
        .with("spec.parameters.ipv6PrefixLength", 64);
    for class in [translated, routed] {
        let class = class.with("spec.parameters.announce", "Route");
        eventually("classes are served", async || lab.admin.apply(&class).await).await?;
    }
    Ok(())
}

async fn check(lab: &Lab, name: &str) -> Result<()> {
    let passed = |step: &str| println!("ok  {name}: {step}");
    speakers::sessions_are_up(lab).await?;
    let _servers: Vec<_> = Family::ALL.iter().map(|&it| lab.client_end(it).serve(&[PORT])).try_collect()?;

    let mut vms = Vec::new();
    for delivery in [Delivery::Translated, Delivery::Routed] {
        for node in lab.nodes() {
            let vm = Vm::start(lab, delivery, node.name()).await?;
            vm.talks_to_the_outside(lab).await?;
            vms.push(vm);
        }
        passed(&format!("{delivery:?} addresses work both ways on every node"));
        migrates(lab, &vms[vms.len() - 1])
            .await
            .with_context(|| format!("migrating {delivery:?} addresses"))?;
        passed("their connections outlive migrations to, from and past the entry node");
    }
    for (caller, called) in iproduct!(&vms, &vms).filter(|(a, b)| a.name() != b.name()) {
        caller.calls(called).await?;
    }
    passed("every VM reaches every other");

    for address in IDLE {
        is_unreachable(lab, address.parse()?).await?;
    }
    let leaver = vms.pop().context("there is no VM")?;
    for address in leaver.detach(lab).await? {
        is_unreachable(lab, address).await?;
    }
    passed("idle and detached addresses are unreachable");

    lab.node(ENTRY)?.nft("delete table inet transit\n")?;
    for address in vms[1].public.both() {
        lab.falls_silent((address, PORT)).await?;
    }
    passed("without the notrack rule, TCP does not get past the entry node");
    Ok(())
}

/// Takes a VM from the last node to each of the others, and back.
async fn migrates(lab: &Lab, vm: &Vm) -> Result<()> {
    let mut flows = vm.talks_to_the_outside(lab).await?;
    let mut carry_data = async || {
        for flow in &mut flows {
            flow.echo(BYTES).await?;
        }
        anyhow::Ok(())
    };
    for node in ["node-2", ENTRY, "node-3"] {
        let mut migration = lab.begin_migration(vm.name(), node, PodIp::Kept).await?;
        migration.target_programmed(PATIENCE).await?;
        carry_data().await.with_context(|| format!("while {node} stands by"))?;
        migration.cut_over().await?;
        migration.finish().await?;
        carry_data().await.with_context(|| format!("after the move to {node}"))?;
    }
    vm.talks_to_the_outside(lab).await.map(drop)
}

/// Waits until the client is told so. A packet that went round in a loop would end in the same
/// error number, so this also counts what the entry node sends back to the router.
async fn is_unreachable(lab: &Lab, address: IpAddr) -> Result<()> {
    let ip = if address.is_ipv4() { "ip" } else { "ip6" };
    let is_refused = async || {
        let Err(error) = lab.client_end(Family::of(address)).call(Transport::Tcp, (address, PORT)).await
        else {
            bail!("it answers");
        };
        let kinds = [io::ErrorKind::HostUnreachable, io::ErrorKind::NetworkUnreachable];
        ensure!(error.downcast_ref::<io::Error>().is_some_and(|it| kinds.contains(&it.kind())), "{error:#}");
        Ok(())
    };
    let returned = lab.router().tally("lan", &format!("{ip} daddr {address}"))?;
    eventually(&format!("{address} is unreachable"), is_refused).await?;
    ensure!(returned.count()? == 0, "packets for {address} went back to the router");
    returned.remove()
}
