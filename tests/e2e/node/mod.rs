//! Cases that disturb their node: restarts, floods, changing interfaces and repairs.

mod choice;
mod floods;
mod idle_family;
mod limits;
mod neighbours;
mod repairs;
mod reserved;
pub(crate) mod restarts;
mod routing;
pub(crate) mod shares;
mod state_folder;
mod uplinks;

use std::{
    fs,
    os::fd::{AsFd, AsRawFd},
    path::PathBuf,
};

use aya::{
    maps::MapData,
    programs::{SchedClassifier, TcAttachType},
};
use itertools::Itertools;
use kube::Api;
use lab::{Cni, Node, fakes::placement::natmap};
use libtest_mimic::Trial;
use mooring_api::nat::{FailureReason, NATNode, NATNodeStatus};
use nix::libc;

use crate::{
    harness::{Seating, Venue},
    prelude::*,
};

/// Where the eBPF datapath pins its `maps` and `links`.
fn pins() -> String {
    format!("/sys/fs/bpf/mooring/{}", mooring_ebpf::LAYOUT)
}

/// The hooks that the eBPF datapath uses on the `gateway` pod network.
const HOOKS: [(&str, TcAttachType); 3] =
    [("eth0", TcAttachType::Ingress), ("ovn0", TcAttachType::Ingress), ("ovn0", TcAttachType::Egress)];

/// For each of [`HOOKS`], the hashes of its programs' instructions, in running order.
fn programs(node: &Node) -> Result<Vec<Vec<u64>>> {
    let on = |&(interface, side): &(&str, TcAttachType)| {
        Ok(SchedClassifier::query_tcx(interface, side)?.1.iter().map(|program| program.tag()).collect())
    };
    node.run(|| HOOKS.iter().map(on).collect())
}

/// How many entries all of a node's pinned maps hold.
pub(crate) fn entries_in_maps(node: &Node) -> Result<usize> {
    node.run(|| {
        let (mut paths, mut counts) = (vec![PathBuf::from("/sys/fs/bpf/mooring")], Vec::new());
        while let Some(path) = paths.pop() {
            if path.is_dir() {
                paths.extend(fs::read_dir(path)?.map_ok(|it| it.path()).collect::<Result<Vec<_>, _>>()?);
            } else if !path.iter().any(|part| part == "links") {
                counts.push(keys(&MapData::from_pin(path)?)?);
            }
        }
        ensure!(!counts.is_empty(), "{} has pinned no map", node.name());
        Ok(counts.into_iter().sum())
    })
}

/// aya walks only a map whose key has a known type.
fn keys(map: &MapData) -> Result<usize> {
    const BPF_MAP_GET_NEXT_KEY: i32 = 4;
    let mut key = vec![0u8; map.info()?.key_size() as usize];
    let (descriptor, at) = (map.fd().as_fd().as_raw_fd() as u64, key.as_mut_ptr() as u64);
    let has_next = |&count: &usize| {
        let attributes = [descriptor, if count == 0 { 0 } else { at }, at];
        // SAFETY: `key` has the map's key size, and outlives the call.
        unsafe {
            libc::syscall(libc::SYS_bpf, BPF_MAP_GET_NEXT_KEY, &attributes, size_of_val(&attributes)) == 0
        }
    };
    Ok((0..).take_while(has_next).count())
}

async fn report(stage: &Stage<'_>) -> Result<NATNodeStatus> {
    Api::<NATNode>::all(stage.lab.admin.client()).get(stage.node.name()).await?.status.context("no status")
}

/// Waits until the node's NATNode has this problem, with `words` in its message.
async fn problem(stage: &Stage<'_>, reason: &str, words: &str) -> Result<()> {
    eventually(&format!("the agent reports {reason}"), async || {
        let problems = report(stage).await?.problems;
        ensure!(problems.iter().any(|it| it.reason == reason && it.message.contains(words)), "{problems:?}");
        Ok(())
    })
    .await
}

/// Waits until the VM's only address is a `NodeError` whose message has `cause`.
async fn node_error(stage: &Stage<'_>, vm: &Workload, cause: &str) -> Result<()> {
    eventually("the address is reported as failed", async || {
        let failures = stage.lab.failures(&natmap(&vm.guest, &[])).await?;
        let (_, failure) = failures.first().context("it reads as programmed")?;
        ensure!(failure.reason == FailureReason::NodeError && failure.message.contains(cause), "{failure:?}");
        Ok(())
    })
    .await
}

pub(crate) fn trials(datapath: Datapath) -> Vec<Trial> {
    let own_nodes = |count: usize, values: &str| {
        Venue::new(Seating::OwnNode, datapath, Cni::Gateway, |lab| {
            lab.nodes(count as u8).with_second_uplink().set(values)
        })
    };
    let one_node = || Venue::new(Seating::OwnNode, datapath, Cni::Gateway, |lab| lab.nodes(1));
    let each_family = [
        uplinks::cases(),
        routing::cases(datapath),
        repairs::cases(datapath),
        neighbours::cases(datapath),
        reserved::cases(),
        shares::cases(),
    ]
    .into_iter()
    .concat();
    let (once, choices) = (
        [limits::cases(), neighbours::cases_once(), repairs::cases_once(), state_folder::cases()]
            .into_iter()
            .concat(),
        choice::cases(datapath),
    );
    // Small flow tables, as these agents are many.
    let values = format!("agent.maxAddresses={},agent.maxFlows=4096", limits::MAX_ADDRESSES);
    let shared = own_nodes(2 * each_family.len() + once.len(), &values);
    let mut trials = [
        one_node().once(&restarts::cases()),
        one_node().once(&floods::cases()),
        one_node().once(&idle_family::cases()),
        shared.for_each_family(&each_family),
        shared.once(&once),
        own_nodes(choices.len(), "datapath=auto").once(&choices),
    ]
    .into_iter()
    .concat();
    for cni in [Cni::Veth, Cni::Bridge] {
        let venue = Venue::new(Seating::OwnNode, datapath, cni, |lab| lab.nodes(2).set(&values));
        trials.extend(venue.for_each_family(&restarts::cases_on_veths()));
    }
    if datapath == Datapath::Nftables {
        let two_nodes = Venue::new(Seating::OwnNode, datapath, Cni::Gateway, |lab| lab.nodes(2));
        trials.extend(two_nodes.for_each_family(&floods::cases_in_conntrack()));
        let cases = choice::cases_on_veths();
        let on_veths = Venue::new(Seating::OwnNode, datapath, Cni::Veth, |lab| {
            lab.nodes(cases.len() as u8).set("datapath=auto")
        });
        trials.extend(on_veths.once(&cases));
    }
    trials
}
