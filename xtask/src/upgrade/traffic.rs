//! The connections that are open while the cluster is upgraded.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{
    Lab,
    traffic::{
        Flow,
        Transport::{self, Tcp, Udp},
    },
};
use mooring_api::Family;

use super::tenants::{OPEN, Tenants};

/// Each kind of TCP connection is opened until there are this many busy ones, and as many idle ones.
const OF_EACH: usize = 500;

/// Sent through the first address before the upgrade. All that is sent later comes to much less.
pub(super) const BULK_BYTES: usize = 30_000_000;

pub(super) struct Connections {
    /// Carry data throughout, so that a moment's wrong rule resets them.
    busy: Vec<Flow>,
    /// Silent until the end, so that only state that was handed over keeps them.
    idle: Vec<Flow>,
    /// Speak after each step. They would expire if idle, and repeat no datagram.
    datagrams: Vec<Flow>,
}

impl Connections {
    pub(super) async fn open(lab: &Lab, tenants: &Tenants) -> Result<Self> {
        for tenant in &tenants.all {
            for ip in tenant.balanced.both() {
                lab.reaches((ip, OPEN), tenant.vm.name()).await?;
            }
        }
        let mut connections =
            Self { busy: Vec::new(), idle: Vec::new(), datagrams: flows(lab, tenants, Udp).await? };
        while connections.busy.len() < OF_EACH {
            connections.busy.extend(flows(lab, tenants, Tcp).await?);
            connections.idle.extend(flows(lab, tenants, Tcp).await?);
        }
        connections.busy[0].echo(BULK_BYTES).await?;
        for tenant in &tenants.all {
            tenant.change_primary(lab).await?;
        }
        tenants.check_new_calls(lab).await?;
        Ok(connections)
    }

    pub(super) fn len(&self) -> usize {
        self.busy.len() + self.idle.len() + self.datagrams.len()
    }

    pub(super) async fn keep_busy_during(&mut self, step: impl Future<Output = Result<()>>) -> Result<()> {
        echo(&mut self.datagrams).await.context("before the step")?;
        let is_done = std::cell::Cell::new(false);
        let step = async {
            let outcome = step.await;
            is_done.set(true);
            outcome
        };
        let traffic = async {
            while !is_done.get() {
                tokio::time::sleep(Duration::from_millis(50)).await;
                echo(&mut self.busy).await?;
            }
            Ok(())
        };
        tokio::try_join!(step, traffic)?;
        echo(&mut self.datagrams).await
    }

    pub(super) async fn wake_idle(&mut self) -> Result<()> {
        echo(&mut self.idle).await.context("of those that were idle")
    }
}

/// To each kind of address, from each VM to the outside, and from each VM to its own and the other's address.
async fn flows(lab: &Lab, tenants: &Tenants, transport: Transport) -> Result<Vec<Flow>> {
    let mut flows = Vec::new();
    for tenant in &tenants.all {
        let mut inbound = [tenant.whole.both(), tenant.filtered.both()].concat();
        if transport == Tcp {
            inbound.extend(tenant.balanced.both());
            inbound.push(tenant.delegated);
        }
        for ip in inbound {
            flows.push(lab.call(transport, (ip, OPEN), tenant.vm.name()).await?);
        }
        for family in Family::ALL {
            let public = tenants.all.iter().map(|other| other.whole.of(family));
            for ip in public.chain([lab.client_end(family).ip]) {
                flows.push(tenant.vm.end(family).call(transport, (ip, OPEN)).await?);
            }
        }
    }
    echo(&mut flows).await?;
    Ok(flows)
}

/// Names every flow that fails, since the pattern among them says where to look.
async fn echo(flows: &mut [Flow]) -> Result<()> {
    let outcomes = futures::future::join_all(flows.iter_mut().map(|flow| flow.echo(100))).await;
    let lost: Vec<_> =
        outcomes.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
    ensure!(
        lost.is_empty(),
        "{} of {} connections were lost:\n  {}",
        lost.len(),
        flows.len(),
        lost.join("\n  ")
    );
    Ok(())
}
