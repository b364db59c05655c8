//! Real TCP between the client and a VM, with every host of the lab on the same CPUs.

use std::{
    io::{Read, Write},
    net::{IpAddr, SocketAddr, TcpListener, TcpStream},
    time::Instant,
};

use anyhow::{Context, Result};
use itertools::{Itertools, iproduct};
use lab::{Lab, eventually, traffic::ANSWER};
use mooring_api::Family;
use serde_json::Value;
use socket2::SockRef;

use super::{
    Outcome, Score,
    contenders::{Contender, Offer, VM_PORT, Way, contest, in_turns, measurement},
    stream::Direction,
};

/// The second and third are the baselines.
const WAYS: &[Way] = &[Way::Ebpf, Way::CozyProxy, Way::ConntrackNat, Way::Nftables, Way::Bare];
/// Short rounds keep the contenders close in time, so that the machine's drift meets them all.
const BYTES_PER_ROUND: &str = "256M";
const CONNECTIONS_PER_ROUND: u32 = 500;

pub(crate) async fn stream(rounds: usize) -> Result<Vec<Outcome>> {
    contest(WAYS, Offer::WholeIp, async |lab, contenders| {
        for Contender { vm, .. } in &contenders {
            // It ends with the lab.
            vm.exec(&["iperf3", "--server", "--daemon"])?;
        }
        for contender in &contenders {
            eventually("iperf3 answers", async || gigabits(lab, contender, Family::IPv4, Direction::In))
                .await?;
        }
        let variant = |(family, direction)| {
            let sample = |turn: usize| gigabits(lab, &contenders[turn], family, direction);
            anyhow::Ok(measurement(
                format!("{family} {direction}"),
                WAYS,
                2,
                in_turns(WAYS.len(), rounds, sample)?,
            ))
        };
        let measurements =
            iproduct!(Family::ALL, [Direction::In, Direction::Out]).map(variant).try_collect()?;
        Ok(vec![Outcome { name: "tcp-stream", unit: "Gbit/s", score: Score::Rate, measurements }])
    })
    .await
}

fn gigabits(lab: &Lab, contender: &Contender, family: Family, direction: Direction) -> Result<f64> {
    // Both ends share one CPU, so the rate shows the whole path's cost and not the scheduler's luck.
    let options = ["--bytes", BYTES_PER_ROUND, "--affinity", "0,0", "--zerocopy"];
    Ok(iperf3(lab, contender.public.of(family), direction, &options)? / 1e9)
}

/// The bits a second that the receiver got.
pub(crate) fn iperf3(lab: &Lab, server: IpAddr, direction: Direction, options: &[&str]) -> Result<f64> {
    let server = server.to_string();
    let mut words = vec!["iperf3", "--client", &server, "--connect-timeout", "5000", "--json"];
    words.extend(options);
    words.extend((direction == Direction::Out).then_some("--reverse"));
    let report: Value = serde_json::from_str(&lab.client().exec(&words)?)?;
    let bits = report["end"]["sum_received"]["bits_per_second"].as_f64();
    bits.with_context(|| format!("iperf3: {}", report["error"]))
}

pub(crate) async fn connect_request_response(rounds: usize) -> Result<Vec<Outcome>> {
    contest(WAYS, Offer::WholeIp, async |lab, contenders| {
        let variant = |family| {
            let listen = |Contender { vm, .. }: &Contender| {
                let listener = vm.run(|| Ok(TcpListener::bind((vm.addresses.of(family), VM_PORT))?))?;
                SockRef::from(&listener).set_read_timeout(Some(ANSWER))?;
                anyhow::Ok(listener)
            };
            let listeners: Vec<_> = contenders.iter().map(listen).try_collect()?;
            let sample = |turn: usize| {
                let (to, listener) = ((contenders[turn].public.of(family), VM_PORT).into(), &listeners[turn]);
                lab.client().run(|| {
                    let start = Instant::now();
                    (0..CONNECTIONS_PER_ROUND).try_for_each(|_| exchange(to, listener))?;
                    Ok(f64::from(CONNECTIONS_PER_ROUND) / start.elapsed().as_secs_f64())
                })
            };
            anyhow::Ok(measurement(family.to_string(), WAYS, 2, in_turns(WAYS.len(), rounds, sample)?))
        };
        let measurements = Family::ALL.into_iter().map(variant).try_collect()?;
        Ok(vec![Outcome { name: "tcp-crr", unit: "connections/s", score: Score::Rate, measurements }])
    })
    .await
}

/// One thread drives both ends, as each packet has arrived by the time that its sending returns.
fn exchange(to: SocketAddr, listener: &TcpListener) -> Result<()> {
    let mut client = TcpStream::connect_timeout(&to, ANSWER)?;
    client.set_read_timeout(Some(ANSWER))?;
    let (mut server, mut byte) = (listener.accept()?.0, [0]);
    client.write_all(&byte)?;
    server.read_exact(&mut byte)?;
    server.write_all(&byte)?;
    Ok(client.read_exact(&mut byte)?)
}
