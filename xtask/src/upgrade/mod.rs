//! Installs the last release in a lab, fills it, and upgrades it to this checkout under traffic.

mod objects;
mod released;
mod tenants;
mod traffic;

use std::{collections::BTreeSet, path::Path};

use anyhow::{Context, Result, ensure};
use aya::programs::{ProgramInfo, SchedClassifier, TcAttachType, loaded_programs};
use itertools::iproduct;
use lab::{Lab, NAMESPACE, Part, eventually, paths};
use mooring_api::nat::Datapath;
use mooring_ebpf::{BURSTS_LAYOUT, LAYOUT};

use self::{objects::Snapshot, tenants::Tenants, traffic::Connections};
use crate::build;

pub(crate) async fn run(only: Option<Datapath>) -> Result<()> {
    let sh = build::shell()?;
    build::everything()?;
    let released = released::folder(&sh)?;
    for datapath in only.map_or(vec![Datapath::Ebpf, Datapath::Nftables], |it| vec![it]) {
        // The pod network's daemon would delete the released agent's routes.
        let lab = Lab::builder().nodes(2).with_kube_proxy().without_cni_daemon().without_chart();
        let outcome =
            lab.without_controller_manager().run(async |lab| upgrade(lab, &released, datapath).await);
        outcome.await.with_context(|| format!("on {datapath}"))?;
    }
    Ok(())
}

async fn upgrade(lab: &Lab, released: &Path, datapath: Datapath) -> Result<()> {
    let passed = |step: &str| println!("ok  {datapath}: {step}");
    install(lab, released, datapath).await.context("installing the last release")?;
    let tenants = Tenants::create(lab).await.context("filling the last release")?;
    let mut connections = Connections::open(lab, &tenants).await.context("calling on the last release")?;
    let old_programs = attached_programs(lab)?;
    ensure!(
        old_programs.is_empty() == (datapath == Datapath::Nftables),
        "it has the programs {old_programs:?}"
    );
    let before = Snapshot::take(lab)?;
    passed(&format!("the last release has {} objects and {} connections", before.len(), connections.len()));

    // The old controller meets a new agent, and then the new controller an old one.
    lab.use_build(&paths::binaries());
    for part in [None, Some(Part::agent("node-1")), Some(Part::Controller), Some(Part::agent("node-2"))] {
        let name = part.as_ref().map_or("the chart".into(), Part::to_string);
        let step = async {
            match &part {
                None => helm(lab, &paths::chart(), "--reset-then-reuse-values").await?,
                Some(part) => lab.replace(part).await?,
            }
            tenants.attach_and_detach(lab).await.context("a change does not work")
        };
        let checked = async {
            connections.keep_busy_during(step).await?;
            before.check(lab).await?;
            tenants.check_new_calls(lab).await?;
            uses(lab, datapath).await
        };
        checked.await.with_context(|| format!("after upgrading {name}"))?;
        passed(&format!("upgraded {name}"));
    }

    nothing_old_is_left(lab, datapath, &old_programs).await?;
    passed("no program or pin of the last release is left");
    let first = &tenants.all[0];
    let mapping =
        lab.node(&first.vm.node)?.map()?.addresses.into_iter().find(|it| it.address == first.whole.v4);
    let counted = mapping.context("the first address is gone")?.counters.inbound.total().bytes;
    ensure!(counted >= traffic::BULK_BYTES as u64, "its count has fallen to {counted} bytes");
    passed("the counters have carried on");
    connections.wake_idle().await.context("after the upgrade")?;
    lab.host("admin")?.sh("kubectl-mooring doctor").context("after the upgrade, doctor finds a fault")?;
    passed("idle connections live, and doctor finds no fault");
    tenants.change_old_objects(lab).await.context("changing what the last release made")?;
    passed("what the last release made can be changed and deleted");
    Ok(())
}

/// The ids of the programs on the nodes' hooks.
fn attached_programs(lab: &Lab) -> Result<BTreeSet<u32>> {
    let hooks =
        [("eth0", TcAttachType::Ingress), ("ovn0", TcAttachType::Ingress), ("ovn0", TcAttachType::Egress)];
    let mut ids = BTreeSet::new();
    for (node, (interface, side)) in iproduct!(lab.nodes(), hooks) {
        ids.extend(
            node.run(|| Ok(SchedClassifier::query_tcx(interface, side)?.1))?.iter().map(ProgramInfo::id),
        );
    }
    Ok(ids)
}

async fn nothing_old_is_left(lab: &Lab, datapath: Datapath, old_programs: &BTreeSet<u32>) -> Result<()> {
    for node in lab.nodes() {
        let layouts = node.sh("[ ! -e /sys/fs/bpf/mooring ] || ls /sys/fs/bpf/mooring")?;
        let wanted = [BURSTS_LAYOUT].into_iter().chain((datapath == Datapath::Ebpf).then_some(LAYOUT));
        ensure!(layouts.lines().eq(wanted), "{} has pins under {layouts:?}", node.name());
    }
    let attached = attached_programs(lab)?;
    // The fast path has three. The burst counter has two on these hooks.
    let each = if datapath == Datapath::Ebpf { 3 + 2 } else { 2 };
    ensure!(attached.len() == each * lab.nodes().len(), "the hooks have the programs {attached:?}");
    eventually("the kernel has freed the old programs", async || {
        let left =
            loaded_programs().flatten().map(|it| it.id()).filter(|id| old_programs.contains(id)).count();
        ensure!(left == 0, "{left} are still loaded");
        Ok(())
    })
    .await
}

async fn install(lab: &Lab, released: &Path, datapath: Datapath) -> Result<()> {
    // The default, `auto`, takes eBPF in the lab.
    let values = if datapath == Datapath::Ebpf { "" } else { "--set datapath=nftables" };
    helm(lab, &released.join("chart"), &format!("--install --create-namespace {values}")).await?;
    lab.admin.namespace(NAMESPACE).await?;
    // Its garbage collector looks for new kinds only twice a minute, so it starts after them.
    lab.start(&Part::ControllerManager).await?;
    lab.use_build(released);
    lab.roll_out().await?;
    uses(lab, datapath).await
}

/// Runs on a thread of its own, so that traffic goes on meanwhile.
async fn helm(lab: &Lab, chart: &Path, options: &str) -> Result<()> {
    let admin = lab.host("admin")?;
    let line = format!("helm upgrade mooring '{}' --namespace {NAMESPACE} {options}", chart.display());
    tokio::task::spawn_blocking(move || admin.sh(&line)).await??;
    lab.crds_established().await
}

async fn uses(lab: &Lab, datapath: Datapath) -> Result<()> {
    eventually(&format!("both nodes use {datapath}"), async || {
        let used = lab.kubectl(&["get", "natnodes", "-ojsonpath={.items[*].status.datapath}"])?;
        ensure!(used == format!("{datapath} {datapath}"), "they use {used:?}");
        Ok(())
    })
    .await
}
