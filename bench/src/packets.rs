//! A node's CPU time for each packet.

use std::ops::Range;

use anyhow::{Result, ensure};
use itertools::{Itertools, iproduct};
use lab::{Lab, fakes::cozy_proxy};
use mooring_api::{Family, limits::ADDRESSES_PER_WORKLOAD};

use super::{
    Measurement, Outcome, Score, bulk,
    contenders::{Contender, Offer, Way, contest, in_turns, measurement},
    programs,
    stream::{Direction, MANY_FLOWS, MANY_VMS, Peers, Stream, Traffic},
    tunnel,
};

const FULL_NODE_ADDRESSES: usize = 16_384;
const FULL_NODE_FLOWS: u32 = 256_000;

const BOTH_WAYS: &[Direction] = &[Direction::In, Direction::Out];

// In each list of ways, the second is the baseline and the last node measures the floor.

pub(crate) async fn whole_ip(rounds: usize) -> Result<Vec<Outcome>> {
    let ways = [Way::Ebpf, Way::CozyProxy, Way::Limit, Way::ConntrackNat, Way::Bare, Way::Plain];
    contest(&ways, Offer::WholeIp, async |lab, contenders| {
        Ok(outcome("packet-whole-ip", measure(lab, &contenders, Peers::Client, BOTH_WAYS, rounds).await?))
    })
    .await
}

/// A routed IPv4 address and an address of a routed /64, beside translated ones.
pub(crate) async fn routed(rounds: usize) -> Result<Vec<Outcome>> {
    contest(&[Way::Routed, Way::Ebpf, Way::Plain], Offer::WholeIp, async |lab, contenders| {
        let measurements = measure(lab, &contenders, Peers::Client, BOTH_WAYS, rounds).await?;
        Ok(outcome("packet-routed", with_baseline_named("translated", measurements)))
    })
    .await
}

pub(crate) async fn nftables(rounds: usize) -> Result<Vec<Outcome>> {
    let ways = [Way::Nftables, Way::CozyProxy, Way::ConntrackNat, Way::Plain];
    contest(&ways, Offer::WholeIp, async |lab, contenders| {
        Ok(outcome("packet-nftables", measure(lab, &contenders, Peers::Client, BOTH_WAYS, rounds).await?))
    })
    .await
}

pub(crate) async fn many_flows(rounds: usize) -> Result<Vec<Outcome>> {
    contest(&[Way::Ebpf, Way::CozyProxy, Way::Plain], Offer::WholeIp, async |lab, contenders| {
        let (ours, theirs) = (&contenders[0], &contenders[1]);
        bulk::create(lab, bulk::dual_stack_natmaps(&ours.vm, 0..MANY_VMS)).await?;
        bulk::programmed(lab, ours.node, 2 * (MANY_VMS as usize + 1)).await?;
        for family in Family::ALL {
            let pair = |vm| bulk::addresses(vm).map(|it| it.of(family)).into();
            let mut pairs = (0..MANY_VMS).map(pair).collect_vec();
            pairs.push((theirs.public.of(family), theirs.vm.addresses.of(family)));
            let ip = if family == Family::IPv4 { "ip" } else { "ip6" };
            theirs
                .node
                .nft(&format!("delete table {ip} cozy_proxy\n{}", cozy_proxy::ruleset(family, &pairs)))?;
        }
        Ok(outcome("packet-many-flows", measure(lab, &contenders, Peers::Many, BOTH_WAYS, rounds).await?))
    })
    .await
}

/// A new outbound flow leaves from the primary, so the filtered secondary address has only inbound ones.
pub(crate) async fn new_flows(rounds: usize) -> Result<Vec<Outcome>> {
    let mut measurements = Vec::new();
    for (offer, directions, suffix) in
        [(Offer::WholeIp, BOTH_WAYS, ""), (Offer::Filtered, &[Direction::In], ", filtered")]
    {
        let ways = [Way::Ebpf, Way::CozyProxy, Way::Limit, Way::Plain];
        let measured = contest(&ways, offer, async |lab, contenders| {
            fill_flow_table(lab, &contenders[0]).await?;
            measure(lab, &contenders, Peers::New, directions, rounds).await
        });
        measurements
            .extend(measured.await?.into_iter().map(|it| Measurement { variant: it.variant + suffix, ..it }));
    }
    Ok(outcome("packet-new-flows", measurements))
}

/// Opens flows until nearly every new one has to evict another.
async fn fill_flow_table(lab: &Lab, ours: &Contender<'_>) -> Result<()> {
    const WAYS: u32 = 2 * 262_144;
    const FIRST: u32 = 1 << 29;
    ours.establish(lab, Family::IPv4).await?;
    let traffic = Traffic { family: Family::IPv4, direction: Direction::In, peers: Peers::New };
    let mut flood = Stream::new(lab, ours, traffic, false)?;
    flood.send(FIRST..FIRST + WAYS / 4 * 5)?;
    flood.check_arrival()?;
    let (held, _) = programs::flow_table_usage(ours.node)?;
    ensure!(held > u64::from(WAYS) / 100 * 99, "the flow table has only {held} entries");
    Ok(())
}

pub(crate) async fn stateful(rounds: usize) -> Result<Vec<Outcome>> {
    let ways = [Way::Ebpf, Way::ConntrackNat, Way::Nftables, Way::Bare, Way::Plain];
    contest(&ways, Offer::Filtered, async |lab, contenders| {
        Ok(outcome("packet-stateful", measure(lab, &contenders, Peers::Client, BOTH_WAYS, rounds).await?))
    })
    .await
}

/// A masqueraded flow of another pod, and the node's own tunnel, on a node that serves a VM.
pub(crate) async fn bystander(rounds: usize) -> Result<Vec<Outcome>> {
    use Way::*;
    let ways = [Ebpf, CozyProxy, Plain, ProgramsOnly, RulesOnly, Nftables, Plain];
    contest(&ways, Offer::WholeIp, async |lab, contenders| {
        let mut pods = Vec::new();
        for Contender { way, node, .. } in contenders {
            let vm = lab.pod(&format!("bench/beside-{}", node.name()), node.name(), &[]).await?;
            pods.push(Contender { way, node, vm, public: node.addresses(), programs: None });
        }
        let mut measurements = measure(lab, &pods, Peers::Client, BOTH_WAYS, rounds).await?;
        measurements.extend(tunnel::measure(lab, &pods[..pods.len() - 1], rounds)?);
        Ok(outcome("packet-bystander", measurements))
    })
    .await
}

pub(crate) async fn full_node(rounds: usize) -> Result<Vec<Outcome>> {
    contest(&[Way::Ebpf, Way::Ebpf, Way::Plain], Offer::WholeIp, async |lab, contenders| {
        let full = &contenders[0];
        let others = FULL_NODE_ADDRESSES - full.public.both().len();
        bulk::create(lab, bulk::natmaps(&full.vm, 0..others as u32, ADDRESSES_PER_WORKLOAD)).await?;
        bulk::programmed(lab, full.node, FULL_NODE_ADDRESSES).await?;
        for (index, family) in (0..).zip(Family::ALL) {
            full.establish(lab, family).await?;
            confirm(
                lab,
                full,
                family,
                Peers::New,
                index * FULL_NODE_FLOWS / 2..(index + 1) * FULL_NODE_FLOWS / 2,
            )?;
        }
        let (_, confirmed) = programs::flow_table_usage(full.node)?;
        ensure!(confirmed >= FULL_NODE_FLOWS.into(), "the node holds only {confirmed} established flows");

        let measurements = measure(lab, &contenders, Peers::Client, BOTH_WAYS, rounds).await?;
        Ok(outcome("packet-full-node", with_baseline_named("with one address", measurements)))
    })
    .await
}

/// Opens the flows with these numbers, answers them, and sends each a third packet.
fn confirm(lab: &Lab, contender: &Contender, family: Family, peers: Peers, flows: Range<u32>) -> Result<()> {
    let stream = |direction| Stream::new(lab, contender, Traffic { family, direction, peers }, false);
    let (mut calls, mut answers) = (stream(Direction::In)?, stream(Direction::Out)?);
    calls.send(flows.clone())?;
    answers.send(flows.clone())?;
    calls.send(flows)?;
    [calls, answers].into_iter().try_for_each(Stream::check_arrival)
}

async fn measure(
    lab: &Lab,
    contenders: &[Contender<'_>],
    peers: Peers,
    directions: &[Direction],
    rounds: usize,
) -> Result<Vec<Measurement>> {
    let ways = contenders.iter().map(|contender| contender.way).collect_vec();
    let (floor, mut measurements) = (ways.len() - 1, Vec::new());
    for (family, direction) in iproduct!(Family::ALL, directions.iter().copied()) {
        // Just before its turn, since an idle UDP flow is soon forgotten.
        for contender in &contenders[..floor] {
            contender.establish(lab, family).await?;
            if peers == Peers::Many {
                confirm(lab, contender, family, peers, 0..MANY_FLOWS)?;
            }
        }
        let traffic = Traffic { family, direction, peers };
        let stream = |(place, contender)| Stream::new(lab, contender, traffic, place == floor);
        let mut streams: Vec<_> = contenders.iter().enumerate().map(stream).try_collect()?;
        let mut samples = in_turns(streams.len(), rounds, |turn| streams[turn].cost())?;
        streams.into_iter().try_for_each(Stream::check_arrival)?;
        let floor = samples.pop().unwrap_or_default();
        measurements
            .push(Measurement { floor, ..measurement(format!("{family} {direction}"), &ways, 1, samples) });
    }
    Ok(measurements)
}

/// For a baseline that is Mooring too.
fn with_baseline_named(name: &'static str, mut measurements: Vec<Measurement>) -> Vec<Measurement> {
    measurements.iter_mut().flat_map(|it| &mut it.baselines).for_each(|baseline| baseline.name = name);
    measurements
}

fn outcome(name: &'static str, measurements: Vec<Measurement>) -> Vec<Outcome> {
    vec![Outcome { name, unit: "ns/packet", score: Score::Cost, measurements }]
}
