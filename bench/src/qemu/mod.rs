//! A real QEMU guest migrates on real OVN under open connections, none of which may be reset.
//!
//! Each stall is measured twice: through Mooring, and from a pod on a third node to the guest's pod
//! IP. The second has everything in it but Mooring.

mod launcher;
mod probes;

use std::{
    ops::Range,
    panic::resume_unwind,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use lab::{
    Cni, Guest, Lab, PATIENCE, PodIp, eventually_within,
    fakes::migration::NEXT,
    qemu::Image,
    traffic::{Transport, in_time},
};
use mooring_api::{Family, nat::Datapath};
use serde_json::json;
use tokio::time::sleep;

use self::{
    launcher::{Activation, Launcher, watch_activation},
    probes::{Answers, Probes},
};
use super::{Measurement, Outcome, Score, Series};

/// The series of the guest's kernel.
pub const KERNEL: &str = "6.12";
const NODES: [&str; 2] = ["node-1", "node-2"];
const BOOT: Duration = Duration::from_secs(300);
/// How long the probes go on after the source pod has ended.
const AFTERWARDS: Duration = Duration::from_secs(1);
/// The guest's server greets on the first two ports. On the third it calls `client` on the first.
const OPEN: u16 = 80;
const LISTED: u16 = 82;
const RELAY: u16 = 81;

/// The probes that take one way to the guest.
struct Way {
    ping: Answers,
    connections: Vec<Answers>,
}

impl Way {
    fn ping_gap(&self, period: &Range<SystemTime>) -> Duration {
        self.ping.longest_gap(period)
    }

    fn tcp_gap(&self, period: &Range<SystemTime>) -> Duration {
        self.connections.iter().map(|answers| answers.longest_gap(period)).max().unwrap_or_default()
    }
}

/// The times of one migration.
struct Round {
    /// From the target pod's creation until its node is programmed.
    preparation: Range<SystemTime>,
    /// From the source's `STOP` to the target's `RESUME`.
    downtime: Range<SystemTime>,
    activation: Activation,
    /// What QEMU used from `RESUME` until the first ping to the pod IP was answered.
    warm_up: Duration,
    end: SystemTime,
}

struct Run {
    datapath: Datapath,
    rounds: Vec<Round>,
    mooring: Way,
    pod_ip: Way,
}

pub(super) async fn migrations(rounds: usize) -> Result<Vec<Outcome>> {
    let image = launcher::image()?;
    let mut stalls = Vec::new();
    let mut steps = Vec::new();
    for datapath in [Datapath::Ebpf, Datapath::Nftables] {
        let lab = Lab::builder().cni(Cni::Ovn).datapath(datapath);
        let run = lab.run(async |lab| measure(lab, &image, datapath, rounds).await).await?;
        stalls.extend(run.stalls()?);
        steps.push(run.steps()?);
    }
    let outcome = |name, measurements| Outcome { name, unit: "ms", score: Score::Tail(100), measurements };
    Ok(vec![outcome("migration-qemu", stalls), outcome("migration-qemu-steps", steps)])
}

async fn measure(lab: &Lab, image: &Image, datapath: Datapath, count: usize) -> Result<Run> {
    let vm = lab.vm("bench/guest", NODES[0]).await?;
    let mut launcher = Launcher::start(image, &vm, "eth0", 0)?;
    let _server = lab.client_end(Family::IPv4).serve(&[OPEN])?;
    let mut probes = Probes::default();
    let pod_ip = probe_from_inside(lab, &vm, &mut probes).await?;
    let mooring = probe_from_outside(lab, &vm, &mut probes).await?;
    probes.carry_on().await?;

    let mut rounds = Vec::new();
    for number in 1..=count {
        let round = migrate(lab, image, &vm, &mut launcher, number, &mut probes, &pod_ip.ping).await;
        rounds.push(round.with_context(|| format!("in migration {number} on {datapath}"))?);
    }
    Ok(Run { datapath, rounds, mooring, pod_ip })
}

async fn probe_from_inside(lab: &Lab, vm: &Guest, probes: &mut Probes) -> Result<Way> {
    let pod = lab.pod("bench/neighbour", "node-3", &[]).await?;
    let call = async |family| pod.end(family).call(Transport::Tcp, (vm.addresses.of(family), OPEN)).await;
    eventually_within(BOOT, "the guest has booted", async || call(Family::IPv6).await).await?;
    let mut connections = Vec::new();
    // As many as through Mooring, since the slowest of them counts.
    for family in [Family::IPv4, Family::IPv4, Family::IPv4, Family::IPv6] {
        connections.push(probes.keep_busy(call(family).await?));
    }
    Ok(Way { ping: probes.ping(&pod.end(Family::IPv4), vm.addresses.v4)?, connections })
}

/// Connections in to a primary, a filtered secondary and an IPv6 address, and one that the guest opens.
async fn probe_from_outside(lab: &Lab, vm: &Guest, probes: &mut Probes) -> Result<Way> {
    let primary = lab.admin.give_address(vm, "primary", json!({"method": "WholeIP"})).await?;
    let listed =
        lab.admin.give_address(vm, "listed", json!({"method": "PortList", "ports": [LISTED]})).await?;
    let six = lab.admin.give_address(vm, "six", json!({"method": "WholeIP", "family": "IPv6"})).await?;
    let mut connections = Vec::new();
    for to in [(primary, OPEN), (listed, LISTED), (primary, RELAY), (six, OPEN)] {
        let flow = lab.client_end(Family::of(to.0)).call(Transport::Tcp, to).await?;
        connections.push(probes.keep_busy(flow));
    }
    Ok(Way { ping: probes.ping(&lab.client_end(Family::IPv4), listed)?, connections })
}

async fn migrate(
    lab: &Lab,
    image: &Image,
    vm: &Guest,
    source: &mut Launcher,
    number: usize,
    probes: &mut Probes,
    ping: &Answers,
) -> Result<Round> {
    let start = SystemTime::now();
    let mut migration = lab.begin_migration(vm.name(), NODES[number % 2], PodIp::Kept).await?;
    migration.target_programmed(PATIENCE).await?;
    let preparation = start..SystemTime::now();
    let mut target = Launcher::start(image, vm, NEXT, number)?;
    // So that no stall of the preparation is counted for the switch-over.
    probes.carry_on().await?;

    let watcher = watch_activation(vm, NEXT)?;
    source.migrate_to(&target)?;
    let downtime = source.time_of("STOP")?..target.time_of("RESUME")?;
    let warm_up = tokio::spawn(cpu_until_answered(target.cpu_clock(), ping.clone()));
    migration.report_arrival().await?;
    let activation = watcher.join().unwrap_or_else(|panic| resume_unwind(panic))?;
    *source = target;
    migration.finish().await?;
    sleep(AFTERWARDS).await;
    let end = SystemTime::now();
    probes.carry_on().await?;
    Ok(Round { preparation, downtime, activation, warm_up: warm_up.await??, end })
}

async fn cpu_until_answered(clock: impl Fn() -> Result<Duration>, ping: Answers) -> Result<Duration> {
    let before = clock()?;
    let now = SystemTime::now();
    in_time(async {
        while ping.first_after(now).is_err() {
            sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    })
    .await?;
    Ok(clock()? - before)
}

impl Run {
    fn stalls(&self) -> Result<Vec<Measurement>> {
        let rounds = || self.rounds.iter();
        let preparation: Vec<_> = rounds().map(|round| round.preparation.clone()).collect();
        let switch_over: Vec<_> = rounds().map(|round| round.downtime.start..round.end).collect();
        let mut hand_over = Vec::new();
        for round in rounds() {
            hand_over.push(self.mooring.ping.first_after(round.activation.open)?..round.end);
        }
        let downtime: Vec<_> = rounds().map(|it| between(it.downtime.start, it.downtime.end)).collect();
        type Gap = fn(&Way, &Range<SystemTime>) -> Duration;
        let measurement = |what: &str, gap: Gap, periods: &[Range<SystemTime>], floor: &[f64]| {
            let samples = |way| periods.iter().map(|period| gap(way, period).as_secs_f64() * 1e3).collect();
            Measurement {
                variant: format!("{}, {what}", self.datapath),
                ours: samples(&self.mooring),
                baselines: vec![Series { name: "pod IP", samples: samples(&self.pod_ip) }],
                references: Vec::new(),
                floor: floor.into(),
            }
        };
        Ok(vec![
            measurement("preparation, ping", Way::ping_gap, &preparation, &[]),
            measurement("preparation, TCP", Way::tcp_gap, &preparation, &[]),
            measurement("switch-over, ping", Way::ping_gap, &switch_over, &downtime),
            measurement("switch-over, TCP", Way::tcp_gap, &switch_over, &downtime),
            measurement("hand-over alone, ping", Way::ping_gap, &hand_over, &[]),
        ])
    }

    /// How long after the guest resumed each step of a switch-over came. Ours is the first answer.
    fn steps(&self) -> Result<Measurement> {
        let after_resume = |time: &dyn Fn(&Round) -> Result<SystemTime>| -> Result<Vec<f64>> {
            self.rounds.iter().map(|round| Ok(between(round.downtime.end, time(round)?))).collect()
        };
        let answer = |way: &Way| after_resume(&|round| way.ping.first_after(round.activation.open));
        let downtime = self.rounds.iter().map(|it| between(it.downtime.start, it.downtime.end)).collect();
        let warm_up = self.rounds.iter().map(|round| round.warm_up.as_secs_f64() * 1e3).collect();
        Ok(Measurement {
            variant: self.datapath.to_string(),
            ours: answer(&self.mooring)?,
            baselines: vec![Series { name: "pod IP", samples: answer(&self.pod_ip)? }],
            references: vec![
                Series { name: "RARP sent", samples: after_resume(&|round| Ok(round.activation.rarp))? },
                Series { name: "port open", samples: after_resume(&|round| Ok(round.activation.open))? },
                Series { name: "QEMU's CPU meanwhile", samples: warm_up },
                Series { name: "downtime before", samples: downtime },
            ],
            floor: Vec::new(),
        })
    }
}

/// In milliseconds, and 0 if `to` came first.
fn between(from: SystemTime, to: SystemTime) -> f64 {
    to.duration_since(from).unwrap_or_default().as_secs_f64() * 1e3
}
