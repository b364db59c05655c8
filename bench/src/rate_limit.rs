//! Real iperf3 through a capped address, and through its neighbour's at the same time.

use std::{net::IpAddr, panic::resume_unwind, thread};

use anyhow::Result;
use itertools::Itertools;
use lab::{
    Lab,
    cluster::objects::{Edit, class},
    eventually,
    network::addresses::PUBLIC,
};
use mooring_api::nat::Datapath;
use serde_json::json;

use super::{Measurement, Outcome, Score, Series, stream::Direction, tcp::iperf3};

const CAP: f64 = 100e6;
/// The first seconds spend what the bucket has saved up.
const TIMES: [&str; 4] = ["--omit", "2", "--time", "6"];
/// Well below what the machine can carry, so that only a limit would lower it.
const NEIGHBOURS_RATE: &str = "--bitrate=1G";

pub(crate) async fn run(rounds: usize) -> Result<Vec<Outcome>> {
    let (mut capped, mut neighbours) = (Vec::new(), Vec::new());
    for datapath in [Datapath::Ebpf, Datapath::Nftables] {
        let measure = async |lab: &Lab| {
            let capped_class =
                class("capped", &[PUBLIC.host(1).v4]).with("spec.limits.bitsPerSecond", CAP as u64);
            lab.admin.apply(capped_class).await?;
            lab.admin.apply(class("free", &[PUBLIC.host(2).v4])).await?;
            let addresses = [server(lab, "capped").await?, server(lab, "free").await?];
            for direction in [Direction::In, Direction::Out] {
                let samples: Vec<_> = (0..rounds).map(|_| sample(lab, addresses, direction)).try_collect()?;
                let (variant, column) =
                    (format!("{datapath} {direction}"), |at: usize| samples.iter().map(move |it| it[at]));
                let ours = column(0).map(|bits| 100.0 * (bits - CAP).abs() / CAP).collect();
                capped.push(Measurement { variant: variant.clone(), ours, ..Measurement::default() });
                let [ours, alone] = [1, 2].map(|at| column(at).map(|bits| bits / 1e6).collect());
                let baselines = vec![Series { name: "alone", samples: alone }];
                neighbours.push(Measurement { variant, ours, baselines, ..Measurement::default() });
            }
            Ok(())
        };
        Lab::builder()
            .without_cni_daemon()
            .without_default_class()
            .nodes(1)
            .datapath(datapath)
            .run(measure)
            .await?;
    }
    Ok(vec![
        Outcome { name: "rate-limit", unit: "% off the cap", score: Score::Cost, measurements: capped },
        Outcome {
            name: "rate-limit-neighbour",
            unit: "Mbit/s",
            score: Score::Rate,
            measurements: neighbours,
        },
    ])
}

/// A VM with iperf3 behind an address of this class.
async fn server(lab: &Lab, class: &str) -> Result<IpAddr> {
    let vm = lab.vm(&format!("bench/{class}"), "node-1").await?;
    // It ends with the lab.
    vm.exec(&["iperf3", "--server", "--daemon"])?;
    let address =
        lab.admin.give_address(&vm, class, json!({"className": class, "method": "WholeIP"})).await?;
    eventually("iperf3 answers", async || iperf3(lab, address, Direction::In, &["--bytes", "1M"])).await?;
    Ok(address)
}

/// The capped address's rate, its neighbour's meanwhile, and its neighbour's alone.
fn sample(lab: &Lab, [capped, neighbour]: [IpAddr; 2], direction: Direction) -> Result<[f64; 3]> {
    let paced = || iperf3(lab, neighbour, direction, &[&TIMES[..], &[NEIGHBOURS_RATE]].concat());
    let alone = paced()?;
    thread::scope(|scope| {
        let beside = scope.spawn(paced);
        let own = iperf3(lab, capped, direction, &TIMES)?;
        Ok([own, beside.join().unwrap_or_else(|panic| resume_unwind(panic))?, alone])
    })
}
