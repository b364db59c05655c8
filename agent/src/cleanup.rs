//! `mooring-agent cleanup`: the only thing that takes the datapath off a node.

use std::{net::Ipv4Addr, time::Duration};

use anyhow::Result;
use mooring_daemon::Health;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::timeout,
};

use crate::{
    datapath::{
        fastpath, netfilter,
        routing::{Phase, Router},
    },
    host::{Netlink, Routing, Sysctls},
    state_dir,
};

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    sysctls: Sysctls,
    /// Afterwards keep running, as a DaemonSet's pod must, and answer probes on this port of 127.0.0.1.
    #[arg(long, value_name = "PORT")]
    probe_port: Option<u16>,
}

pub(crate) async fn run(options: Options) -> Result<()> {
    cleanup(options.sysctls).await?;
    let Some(port) = options.probe_port else { return Ok(()) };
    let (health, mut terminated) = (Health::default(), signal(SignalKind::terminate())?);
    health.serve((Ipv4Addr::LOCALHOST, port).into())?;
    loop {
        health.beat(true);
        if timeout(Duration::from_secs(30), terminated.recv()).await.is_ok() {
            return Ok(());
        }
    }
}

async fn cleanup(sysctls: Sysctls) -> Result<()> {
    let _lock = state_dir::lock()?;
    let router = Router { netlink: Netlink::open()?, sysctls };
    let host = router.netlink.read().await?;
    let mut errors = router.apply(Phase::Withdraw, &host, &Routing::default()).await;
    errors.extend(router.apply(Phase::Prune, &host, &Routing::default()).await);
    errors.pop().map_or(Ok(()), Err)?;
    router.set_link(None, &host).await?;
    fastpath::remove_all_but(&[])?;
    netfilter::remove_with_flows()?;
    router.sysctls.restore()?;
    state_dir::clear()
}
