//! The eBPF programs by themselves: their size, and their time under `BPF_PROG_RUN`.

use anyhow::{Context, Result, ensure};
use aya::programs::{ProgramInfo, SchedClassifier, TcAttachType, TestRun, TestRunOptions};
use itertools::{Itertools, iproduct};
use lab::Node;
use mooring_api::Family;
use mooring_ebpf::{LAYOUT, Mapped, Program};

use super::{
    Measurement, Outcome, Score,
    contenders::{Contender, Offer, Way, contest},
    frames,
    stream::{Direction, Peers, Traffic},
};

const HOOKS: [(Program, &str, TcAttachType); 3] = [
    (Program::UplinkIngress, "eth0", TcAttachType::Ingress),
    (Program::BackendIngress, "ovn0", TcAttachType::Ingress),
    (Program::BackendEgress, "ovn0", TcAttachType::Egress),
];
/// A run changes its packet, so each is a system call of its own.
const RUNS_PER_ROUND: u32 = 2000;
const REDIRECT: u32 = 7;

pub(crate) async fn run(rounds: usize) -> Result<Vec<Outcome>> {
    contest(&[Way::Ebpf], Offer::WholeIp, async |lab, contenders| {
        let ours = &contenders[0];
        for family in Family::ALL {
            ours.establish(lab, family).await?;
        }
        let times = iproduct!(Family::ALL, [Direction::In, Direction::Out]).map(|(family, direction)| {
            let traffic = Traffic { family, direction, peers: Peers::Client };
            let samples = ours.node.run(|| time(ours, traffic, rounds))?;
            anyhow::Ok(Measurement {
                variant: format!("{family} {direction}"),
                ours: samples,
                ..Default::default()
            })
        });
        let sizes = HOOKS.into_iter().map(|(program, interface, side)| {
            let bytes =
                ours.node.run(|| attached(program, interface, side)?.size_translated().context("no size"))?;
            let variant = <&str>::from(program).into();
            anyhow::Ok(Measurement { variant, ours: vec![(bytes / 8).into()], ..Default::default() })
        });
        let outcome = |name, unit, measurements| Outcome { name, unit, score: Score::Cost, measurements };
        Ok(vec![
            outcome("ebpf-run", "ns/packet", times.try_collect()?),
            outcome("ebpf-run-size", "instructions", sizes.try_collect()?),
        ])
    })
    .await
}

fn attached(program: Program, interface: &str, side: TcAttachType) -> Result<ProgramInfo> {
    let mut all = SchedClassifier::query_tcx(interface, side)?.1.into_iter();
    all.find(|it| it.name_as_str() == Some(program.into())).context("the program is not attached")
}

/// Runs on the node, so that the program finds its routes.
fn time(ours: &Contender, traffic: Traffic, rounds: usize) -> Result<Vec<f64>> {
    const INTERFACE: usize = 10;
    let (name, interface, side) = HOOKS[usize::from(traffic.direction == Direction::Out)];
    let program =
        SchedClassifier::from_program_info(attached(name, interface, side)?, <&str>::from(name).into())?;
    let link = frames::link(ours.node, interface)?;
    let [packet, _] = traffic.packet(ours, 0);
    let frame = [frames::header(&link, &link, traffic.family), packet.bytes()].concat();
    let mut context = [0_u32; 48];
    context[INTERFACE] = link.ifindex().try_into()?;
    let run = || {
        let (data_in, ctx_in) = (Some(&frame[..]), Some(bytemuck::cast_slice(&context)));
        let result = program.test_run(TestRunOptions { data_in, ctx_in, ..TestRunOptions::new() })?;
        ensure!(result.return_value == REDIRECT, "the packet did not take the fast path");
        Ok(result.duration.as_nanos() as f64 / f64::from(RUNS_PER_ROUND))
    };
    (0..rounds).map(|_| (0..RUNS_PER_ROUND).map(|_| run()).sum()).collect()
}

/// How many entries the node's flow table has, and how many of them are established.
pub(crate) fn flow_table_usage(node: &Node) -> Result<(u64, u64)> {
    let arrays = node.run(|| Ok(Mapped::open(format!("/sys/fs/bpf/mooring/{LAYOUT}/maps").as_ref())?))?;
    let counts = arrays.shares().map(|(_, share)| (share.held.get(), share.established.get()));
    Ok(counts.fold((0, 0), |sum, count| (sum.0 + count.0, sum.1 + count.1)))
}
