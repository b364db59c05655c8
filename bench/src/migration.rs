//! The gap in a 1 ms probe while a VM migrates.

use std::{
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use lab::{
    Guest, Lab, PATIENCE, PodIp, ROUTED_CLASS,
    cluster::objects,
    network::addresses::{BULK, Dual},
    traffic::{ANSWER, End},
};
use mooring_api::{
    Family, Reason,
    nat::{Datapath, PROGRAMMED},
};
use serde_json::json;
use tokio::{
    net::UdpSocket,
    time::{MissedTickBehavior, interval, sleep},
};

use super::{
    Measurement, Outcome, Score,
    contenders::{Contender, Way},
    stream::{Direction, Peers, Stream, Traffic},
};

const NODES: [&str; 2] = ["node-1", "node-2"];
const PORT: u16 = 7000;
const PERIOD: Duration = Duration::from_millis(1);
/// How long the guest's memory takes to copy, once the target is programmed.
const COPY: Duration = Duration::from_millis(300);
/// How long the probes go on after the source pod has ended.
const AFTERWARDS: Duration = Duration::from_millis(500);
/// On each node, half are another VM's and half a plain pod's.
const OTHER_FLOWS: u32 = 200_000;

pub(crate) async fn gap(rounds: usize) -> Result<Vec<Outcome>> {
    let (mut ours, mut metallb) = (Vec::new(), Vec::new());
    for datapath in [Datapath::Ebpf, Datapath::Nftables] {
        let named = |name, measurement| Measurement { variant: format!("{datapath}, {name}"), ..measurement };
        let all = Lab::builder().without_cni_daemon().nodes(2).datapath(datapath).run(async |lab| {
            lab.start_bgp(&NODES).await?;
            let neighbour = lab.pod("bench/neighbour", NODES[0], &[]).await?;
            for (name, class) in [("L2", "public"), ("BGP", ROUTED_CLASS)] {
                let (vm, address) = attached(lab, class, class).await?;
                ours.push(named(name, measure(lab, &neighbour, &vm, address, rounds).await?));
            }
            metallb.push(named("MetalLB", under_metallb(lab, &neighbour, rounds).await?));
            open_other_flows(lab).await?;
            let (vm, address) = attached(lab, "crowded", "public").await?;
            ours.push(named(
                "L2, 200,000 other flows",
                measure(lab, &neighbour, &vm, address, rounds).await?,
            ));
            Ok(())
        });
        all.await?;
    }
    let outcome = |name, measurements| Outcome { name, unit: "ms", score: Score::Tail(95), measurements };
    Ok(vec![outcome("migration-gap", ours), outcome("migration-gap-metallb", metallb)])
}

/// A VM, and its filtered secondary address, which needs the flow's state to follow the VM.
async fn attached(lab: &Lab, name: &str, class: &str) -> Result<(Guest, IpAddr)> {
    let vm = lab.vm(&format!("bench/{name}"), NODES[0]).await?;
    let primary = json!({"className": class, "method": "WholeIP"});
    lab.admin.give_address(&vm, &format!("{name}-primary"), primary).await?;
    let ports = json!([{"protocol": "UDP", "port": PORT}]);
    let secondary = json!({"className": class, "method": "PortList", "extraPorts": ports});
    let address = lab.admin.give_address(&vm, name, secondary).await?;
    Ok((vm, address))
}

/// The address is a delegated Service's, of no class.
async fn under_metallb(lab: &Lab, neighbour: &Guest, rounds: usize) -> Result<Measurement> {
    const SERVICE: &str = "bench/metallb-external";
    let (vm, address) = (lab.vm("bench/metallb", NODES[0]).await?, BULK.host(1).v4);
    let spec = json!({
        "type": "LoadBalancer",
        "externalTrafficPolicy": "Local",
        "selector": {"apps.cozystack.io/application.name": vm.name},
        "ports": [{"port": PORT, "protocol": "UDP"}],
    });
    let service = objects::delegated(objects::object("v1", "Service", SERVICE, spec));
    let service = lab.admin.apply_with_ingress(service, address).await?;
    lab.admin.says(&service, PROGRAMMED, Reason::Programmed).await?;
    tokio::select! {
        Err(error) = lab.speak_for(SERVICE, address) => Err(error),
        measured = measure(lab, neighbour, &vm, address, rounds) => measured,
    }
}

async fn open_other_flows(lab: &Lab) -> Result<()> {
    for node in lab.nodes() {
        node.sysctl("netfilter/nf_conntrack_udp_timeout", "3600")?;
        let vm = lab.vm(&format!("bench/busy-on-{}", node.name()), node.name()).await?;
        let address = lab.admin.give_address(&vm, &vm.name, json!({"method": "WholeIP"})).await?;
        let pod = lab.pod(&format!("bench/plain-on-{}", node.name()), node.name(), &[]).await?;
        for (vm, public) in [(vm, Dual { v4: address, v6: address }), (pod, node.addresses())] {
            let sender = Contender { way: Way::Plain, node, vm, public, programs: None };
            let traffic = Traffic { family: Family::IPv4, direction: Direction::Out, peers: Peers::New };
            let mut stream = Stream::new(lab, &sender, traffic, false)?;
            stream.send(0..OTHER_FLOWS / 2)?;
            stream.check_arrival()?;
        }
    }
    Ok(())
}

/// The floor is the gap that a neighbouring pod sees at the same time, which is the guest's own pause.
async fn measure(
    lab: &Lab,
    neighbour: &Guest,
    vm: &Guest,
    address: IpAddr,
    rounds: usize,
) -> Result<Measurement> {
    let _server = vm.end(Family::IPv4).serve(&[PORT])?;
    let mut outside = Probe::new(&lab.client_end(Family::IPv4), (address, PORT).into()).await?;
    let mut inside = Probe::new(&neighbour.end(Family::IPv4), (vm.addresses.v4, PORT).into()).await?;
    let mut measurement = Measurement::default();
    for round in 1..=rounds {
        let mut migration = lab.begin_migration(vm.name(), NODES[round % 2], PodIp::Kept).await?;
        migration.target_programmed(PATIENCE).await?;
        let (stop, stopped) = tokio::sync::watch::channel(false);
        let probes = [outside, inside].map(|probe| tokio::spawn(probe.longest_gap(stopped.clone())));
        sleep(COPY).await;
        // The source pod ends as soon as it can, so no slowness hides behind a draining node.
        migration.cut_over().await?;
        migration.finish().await?;
        sleep(AFTERWARDS).await;
        stop.send(true)?;
        let [first, second] = probes;
        let (ours, floor);
        ((outside, ours), (inside, floor)) = (first.await??, second.await??);
        measurement.ours.push(ours.as_secs_f64() * 1e3);
        measurement.floor.push(floor.as_secs_f64() * 1e3);
    }
    Ok(measurement)
}

/// A connected socket, so only an answer from the address that was called counts.
struct Probe(UdpSocket);

impl Probe {
    async fn new(from: &End, to: SocketAddr) -> Result<Self> {
        let socket = from.host.udp((from.ip, 0).into())?;
        socket.connect(to).await?;
        Ok(Self(socket))
    }

    /// The longest time between two answers, up to the first that comes after `stopped`.
    async fn longest_gap(self, stopped: tokio::sync::watch::Receiver<bool>) -> Result<(Self, Duration)> {
        let mut ticks = interval(PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let (mut last, mut longest, mut answer) = (Instant::now(), Duration::ZERO, [0; 128]);
        loop {
            tokio::select! {
                // An ICMP error makes one send or receive fail, which is just a probe that was lost.
                _ = ticks.tick() => drop(self.0.send(b"probe").await),
                Ok(_) = self.0.recv(&mut answer) => {
                    longest = longest.max(std::mem::replace(&mut last, Instant::now()).elapsed());
                    if *stopped.borrow() {
                        return Ok((self, longest));
                    }
                }
            }
            ensure!(last.elapsed() < ANSWER, "the probe of {} is no longer answered", self.0.peer_addr()?);
        }
    }
}
