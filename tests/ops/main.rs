//! The chart, the image, the metrics and the port. These tests need the files of `cargo xtask release`.

mod admin_server;
mod billing;
mod chart;
mod links;
mod monitoring;
mod prometheus;
mod release;

use anyhow::{Context, Result};
use lab::Lab;
use mooring_api::{Family, nat::Datapath};
use serde_json::{Value, json};

/// The port that VMs serve.
const OPEN: u16 = 80;

#[tokio::test(flavor = "multi_thread")]
async fn the_image_carries_traffic_and_prometheus_counts_it_with_ebpf() -> Result<()> {
    the_image_carries_traffic_and_prometheus_counts_it(Datapath::Ebpf).await
}

#[tokio::test(flavor = "multi_thread")]
async fn the_image_carries_traffic_and_prometheus_counts_it_with_nftables() -> Result<()> {
    the_image_carries_traffic_and_prometheus_counts_it(Datapath::Nftables).await
}

async fn the_image_carries_traffic_and_prometheus_counts_it(datapath: Datapath) -> Result<()> {
    let test = async |lab: &Lab| {
        let prometheus = monitoring::start_as_documented(lab).await?;
        monitoring::counts_are_exact(lab, &prometheus).await.context("counts")?;
        release::the_image_carries_traffic(lab, datapath).await.context("the image")?;
        monitoring::all_that_is_promised_has_data(lab, &prometheus).await.context("the dashboard")
    };
    Lab::builder().nodes(1).with_image().datapath(datapath).run(test).await
}

fn whole(family: Family) -> Value {
    json!({"method": "WholeIP", "family": family})
}
