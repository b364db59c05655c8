//! A VM with three addresses, and connections through all of them that never rest.

use std::{
    net::IpAddr,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use anyhow::{Result, ensure};
use ipnet::IpNet;
use lab::{
    Cni, Guest, Lab, Sink,
    network::addresses::{CROWD, Dual},
    routed::{ADDRESS_CLASS, PREFIX_CLASS},
    traffic::{End, Flow, Server, Transport},
};
use mooring_api::{Family, nat::Role};
use serde_json::{Value, json};
use tokio::{sync::watch, task::JoinSet, time::sleep};

use crate::checks::{LISTED, UNLISTED, all_reach, has_roles, is_clean, serve};

const PAUSE: Duration = Duration::from_millis(200);

pub(crate) struct Busy<'a> {
    lab: &'a Lab,
    pub(crate) vm: Guest,
    /// The IPv4 primary, which is whole; a secondary with a port list; the IPv6 primary, with one too.
    pub(crate) addresses: [IpAddr; 3],
    /// The IPv6 prefix that holds the last address, if the addresses are routed.
    prefix: Option<IpNet>,
    outsider: Dual<IpAddr>,
    servers: Vec<Server>,
    wrong_sources: Vec<(String, Sink)>,
    connections: JoinSet<Result<()>>,
    /// How many exchanges each connection has made.
    progress: Vec<watch::Receiver<u64>>,
}

impl<'a> Busy<'a> {
    /// Starts the VM `NAMESPACE/vm` on `node-1`, with no connections yet.
    pub(crate) async fn start(lab: &'a Lab, namespace: &str, class: &str) -> Result<Self> {
        // Kube-OVN sends the guest's packets out by a migration's target before any agent can know of it.
        Self::start_with(lab, namespace, class, lab.cni() == Cni::Ovn).await
    }

    /// With `meets_unready_node`, packets may leave as they are, with the pod's IP.
    pub(crate) async fn start_with(
        lab: &'a Lab,
        namespace: &str,
        class: &str,
        meets_unready_node: bool,
    ) -> Result<Self> {
        let vm = lab.vm(&format!("{namespace}/vm"), "node-1").await?;
        let listed = |family| listed(class, family);
        let addresses = tokio::try_join!(
            lab.admin.give_address(
                &vm,
                "whole",
                json!({"className": class, "method": "WholeIP", "egress": "Primary"})
            ),
            lab.admin.give_address(&vm, "listed", listed(Family::IPv4)),
            lab.admin.give_address(&vm, "six", listed(Family::IPv6)),
        )?;
        let servers = serve(&vm)?;
        Self::watch(lab, vm, addresses.into(), servers, meets_unready_node)
    }

    /// Like [`Self::start`], for a guest behind a bridge whose addresses are routed. The last is the one
    /// that it makes itself in a /64, to which `router` needs a route by BGP.
    pub(crate) async fn start_routed(lab: &'a Lab, namespace: &str) -> Result<Self> {
        lab.add_routed_classes().await?;
        let vm = lab.bridged_vm(&format!("{namespace}/vm"), "node-1").await?;
        let six = lab.admin.attach(&vm, "six", listed(PREFIX_CLASS, Family::IPv6)).await?;
        let (whole, secondary, mut six) = tokio::try_join!(
            lab.admin.give_address(&vm, "whole", json!({"className": ADDRESS_CLASS, "method": "WholeIP"})),
            lab.admin.give_address(&vm, "listed", listed(ADDRESS_CLASS, Family::IPv4)),
            lab.admin.shows(&six, "status.phase", "Attached"),
        )?;
        let prefix = serde_json::from_value(six["status"]["addresses"][0].take())?;
        let ends = [vm.hold(whole)?, vm.hold(secondary)?, vm.autoconfigures(prefix).await?];
        let servers = ends.iter().map(|end| end.serve(&[UNLISTED, LISTED])).collect::<Result<_>>()?;
        let addresses = ends.map(|end| end.ip);
        all_reach(lab, &addresses, &vm).await?;
        Ok(Self { prefix: Some(prefix), ..Self::watch(lab, vm, addresses, servers, false)? })
    }

    /// Gives the VM an outsider, and has `router` count what goes there under a wrong source.
    fn watch(
        lab: &'a Lab,
        vm: Guest,
        addresses: [IpAddr; 3],
        mut servers: Vec<Server>,
        meets_unready_node: bool,
    ) -> Result<Self> {
        static OUTSIDERS: AtomicU32 = AtomicU32::new(1);
        let outsider = CROWD.host(OUTSIDERS.fetch_add(1, Ordering::Relaxed));
        let [whole, secondary, six] = addresses;
        for ip in outsider.both() {
            servers.push(lab.client().at(ip).serve(&[UNLISTED])?);
        }
        let Dual { v4, v6 } = outsider;
        let [not_own, not_own6] = match meets_unready_node {
            true => [format!("ip saddr != {}", vm.addresses.v4), format!("ip6 saddr != {}", vm.addresses.v6)],
            false => Default::default(),
        };
        let wrong = [
            format!("ip daddr {v4} tcp sport {LISTED} ip saddr != {secondary} {not_own}"),
            format!("ip daddr {v4} tcp sport != {LISTED} ip saddr != {whole} {not_own}"),
            format!("ip6 daddr {v6} meta l4proto tcp ip6 saddr != {six} {not_own6}"),
        ];
        let sinks = wrong.into_iter().map(|it| Ok((it.clone(), lab.router().sink("lan", &it)?)));
        let (wrong_sources, connections) = (sinks.collect::<Result<_>>()?, JoinSet::new());
        Ok(Self {
            lab,
            vm,
            addresses,
            prefix: None,
            outsider,
            servers,
            wrong_sources,
            connections,
            progress: Vec::new(),
        })
    }

    /// Opens five connections, `times` over: one to each address, and one out in each family.
    pub(crate) async fn connect(&mut self, times: usize) -> Result<()> {
        let [whole, secondary, six] = self.addresses;
        for _ in 0..times {
            for (address, port) in [(whole, UNLISTED), (secondary, LISTED), (six, LISTED)] {
                let outsider = self.lab.client().at(self.outsider.of(Family::of(address)));
                self.keep(call(&outsider, (address, port), outsider.ip).await?);
            }
            for primary in [whole, six] {
                let family = Family::of(primary);
                let own = if self.prefix.is_some() { self.vm.at(primary) } else { self.vm.end(family) };
                self.keep(call(&own, (self.outsider.of(family), UNLISTED), primary).await?);
            }
        }
        Ok(())
    }

    /// Opens connections to each address from inside the cluster.
    pub(crate) async fn connect_from(&mut self, client: impl Fn(Family) -> End) -> Result<()> {
        for address in self.addresses {
            self.keep(client(Family::of(address)).call(Transport::Tcp, (address, LISTED)).await?);
        }
        Ok(())
    }

    fn keep(&mut self, mut flow: Flow) {
        let (counter, progress) = watch::channel(0);
        self.progress.push(progress);
        self.connections.spawn(async move {
            sleep(PAUSE.mul_f64(rand::random())).await;
            loop {
                flow.echo(64).await?;
                counter.send_modify(|count| *count += 1);
                sleep(PAUSE).await;
            }
        });
    }

    /// Waits until every connection has begun and ended a new exchange, with nothing amiss so far.
    pub(crate) async fn carries_on(&mut self) -> Result<()> {
        let goals: Vec<_> = self.progress.iter().map(|progress| *progress.borrow() + 2).collect();
        let mut all_live = true;
        for (progress, goal) in self.progress.iter_mut().zip(goals) {
            all_live = all_live && progress.wait_for(|&count| count >= goal).await.is_ok();
        }
        for (what, sink) in &self.wrong_sources {
            let count = sink.count()?;
            ensure!(count == 0, "{count} packets left under a wrong source: {what}");
        }
        // A connection's task ends only with an error.
        let broken =
            if all_live { self.connections.try_join_next() } else { self.connections.join_next().await };
        broken.unwrap_or(Ok(Ok(())))?
    }

    /// Waits until the VM's node alone has its addresses.
    pub(crate) async fn settles(&mut self) -> Result<()> {
        has_roles(self.lab, &self.vm.namespace, &[(&self.vm.node, Role::Active)]).await?;
        let mapped: Vec<_> = self.addresses.into_iter().chain(self.prefix.map(|it| it.addr())).collect();
        for node in crate::SHARED.into_iter().filter(|node| *node != self.vm.node) {
            is_clean(self.lab, node, &mapped).await?;
        }
        self.connect(1).await?;
        self.carries_on().await
    }

    /// Serves on the VM's present pod IPs too.
    pub(crate) fn serve_anew(&mut self) -> Result<()> {
        self.servers.extend(serve(&self.vm)?);
        Ok(())
    }
}

fn listed(class: &str, family: Family) -> Value {
    json!({"className": class, "family": family, "method": "PortList", "ports": [LISTED]})
}

async fn call(from: &End, to: (IpAddr, u16), seen_as: IpAddr) -> Result<Flow> {
    let flow = from.call(Transport::Tcp, to).await?;
    ensure!(flow.seen.peer.ip() == seen_as, "{} saw {}, not {seen_as}", flow.seen.host, flow.seen.peer);
    Ok(flow)
}
