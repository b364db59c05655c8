//! `classes`, as a tenant sees it: those that its namespace may use, and how much of each it holds.

use anyhow::Result;
use itertools::Itertools;
use jiff::Timestamp;
use kube::ResourceExt;
use mooring_api::{
    allowance::{IPAddressAllowance, IPAddressAllowanceSpec, Resting},
    claim::IPAddressClaim,
};
use serde::Serialize;

use crate::{
    cluster::Cluster,
    output::{self, Output},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Row {
    class: String,
    held: usize,
    #[serde(flatten)]
    allowance: IPAddressAllowanceSpec,
}

pub(super) async fn allowances(cluster: &Cluster) -> Result<Vec<IPAddressAllowance>> {
    cluster.list_in(Some(cluster.namespace())).await
}

pub(crate) async fn usage(cluster: &Cluster) -> Result<Vec<Row>> {
    let namespace = cluster.namespace();
    let (allowances, claims) =
        tokio::try_join!(allowances(cluster), cluster.list_in::<IPAddressClaim>(Some(namespace)))?;
    let row = |allowance: IPAddressAllowance| {
        let class = allowance.name_any();
        let statuses = claims.iter().filter_map(|claim| claim.status.as_ref());
        let held = statuses.filter(|it| it.class_name == class).map(|it| it.addresses.len()).sum();
        Row { class, held, allowance: allowance.spec }
    };
    Ok(allowances.into_iter().map(row).collect())
}

pub(crate) async fn classes(cluster: &Cluster, output: Output) -> Result<()> {
    let namespace = cluster.namespace();
    let rows = usage(cluster).await?;
    let has_routed = rows.iter().any(|row| row.allowance.delivery.is_routed());
    output.show(&rows, || {
        if rows.is_empty() {
            output::note(&format!("Namespace {namespace} may use no class; ask an admin for an allowance."));
            return Ok(());
        }
        output::table(
            &rows,
            &[
                ("CLASS", true, &|row| {
                    format!("{}{}", row.class, if row.allowance.is_default { " (default)" } else { "" })
                }),
                ("DELIVERY", has_routed || output.is_wide(), &|row| row.allowance.delivery.to_string()),
                ("ALLOWED", true, &|row| {
                    row.allowance.max_addresses.map_or("any number".into(), |most| most.to_string())
                }),
                ("HELD", true, &|row| row.held.to_string()),
                ("RESTING", true, &|row| resting(&row.allowance)),
            ],
        )
    })
}

fn resting(allowance: &IPAddressAllowanceSpec) -> String {
    let describe = |Resting { address, until }: &Resting| match until {
        Some(end) => {
            format!("{address} for {}", output::duration(Timestamp::now().duration_until(end.0).as_secs()))
        }
        None => address.to_string(),
    };
    let unlisted = (allowance.resting_count as usize).saturating_sub(allowance.resting.len());
    allowance
        .resting
        .iter()
        .map(describe)
        .chain((unlisted > 0).then(|| format!("{unlisted} more")))
        .join(", ")
}
