//! The time from a VM's turning unready until its partner answers on their address.

use std::time::{Duration, Instant};

use anyhow::Result;
use lab::{
    Guest, Lab,
    cluster::objects::{object, plain_attachment},
    network::addresses::CLIENT,
    traffic::{Transport, in_time},
};
use mooring_api::{Family, nat::Datapath};
use serde_json::json;
use tokio::time::{MissedTickBehavior, interval};

use super::{Measurement, Outcome, Score};

const PORT: u16 = 7000;
const PERIOD: Duration = Duration::from_millis(1);

pub(crate) async fn run(rounds: usize) -> Result<Vec<Outcome>> {
    let mut measurements = Vec::new();
    for datapath in [Datapath::Ebpf, Datapath::Nftables] {
        let lab = Lab::builder().without_cni_daemon().nodes(2).datapath(datapath);
        let ours = lab.run(async |lab| measure(lab, rounds).await).await?;
        measurements.push(Measurement { variant: datapath.to_string(), ours, ..Measurement::default() });
    }
    Ok(vec![Outcome { name: "failover", unit: "ms", score: Score::Tail(95), measurements }])
}

async fn measure(lab: &Lab, rounds: usize) -> Result<Vec<f64>> {
    let mut vms = [lab.vm("bench/a", "node-1").await?, lab.vm("bench/b", "node-2").await?];
    let _servers = (vms[0].end(Family::IPv4).serve(&[PORT])?, vms[1].end(Family::IPv4).serve(&[PORT])?);
    let spec = json!({"selector": {"kubevirt.io": "virt-launcher"}, "ports": [{"port": PORT}]});
    lab.admin.apply(object("v1", "Service", "bench/pair", spec)).await?;
    let settings = json!({"method": "WholeIP", "failover": "OnNotReady"});
    let attachment = lab.admin.apply(plain_attachment("bench/vip", "Service", "pair", settings)).await?;
    let address = lab.admin.attached(&attachment).await?;
    let first = lab.client_end(Family::IPv4).call(Transport::Tcp, (address, PORT)).await?.seen.host;
    vms.sort_by_key(|vm| vm.name() != first);

    let set_ready = async |vm: &Guest, status: &str| {
        lab.admin.set_status(&vm.pod, json!({"conditions": [{"type": "Ready", "status": status}]})).await
    };
    // It is connected, so only an answer from the address counts.
    let socket = lab.client().udp((CLIENT.v4, 0).into())?;
    socket.connect((address, PORT)).await?;
    let mut times = Vec::new();
    for _ in 0..rounds {
        let [holder, partner] = &vms;
        let (start, mut ticks, mut answer) = (Instant::now(), interval(PERIOD), [0; 128]);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        set_ready(holder, "False").await?;
        let answered = async {
            while !answer.starts_with(format!("{} ", partner.name()).as_bytes()) {
                tokio::select! {
                    // An ICMP error makes one send or receive fail, which is just a probe that was lost.
                    _ = ticks.tick() => drop(socket.send(b"probe").await),
                    _ = socket.recv(&mut answer) => {}
                }
            }
            Ok(())
        };
        in_time(answered).await?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
        set_ready(holder, "True").await?;
        lab.admin.attached(&attachment).await?;
        vms.reverse();
    }
    Ok(times)
}
