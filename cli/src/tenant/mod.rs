//! The commands that need no more than a tenant's role: claims, attachments, and reading Services.

mod attach;
mod classes;
mod detach;
mod endpoint;
mod guest_config;
mod hostname;
mod list;
mod netplan;
mod ports;
mod primary;
mod reserve;
mod settings;
#[cfg(test)]
mod tests;

use std::time::Duration;

use anyhow::{Context, Result};
pub(crate) use attach::Attach;
pub(crate) use classes::{Row as AllowanceUsage, classes, usage as allowance_usage};
pub(crate) use detach::{Detach, Move};
pub(crate) use endpoint::{Endpoint, title};
pub(crate) use guest_config::GuestConfig;
use itertools::Itertools;
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
pub(crate) use list::{List, Row as Listed};
use mooring_api::{Reason, attachment::EndpointAttachment, claim::IPAddressClaim};
pub(crate) use ports::{Change, Ports};
pub(crate) use primary::Primary;
pub(crate) use reserve::{Release, Reserve};
pub(crate) use settings::port;

use crate::{
    change::{self, Step},
    cluster::Cluster,
    holding::{Holding, Inventory},
    output::{self, Output},
    progress::{self, Gone, Obstacle},
    selector::{Part, Selector},
};

async fn inventory(cluster: &Cluster) -> Result<Inventory> {
    Inventory::read(cluster, Some(cluster.namespace())).await
}

/// Waits until traffic can flow through an attachment.
async fn attached(cluster: &Cluster, name: &str, limit: Duration) -> Result<()> {
    progress::wait(&format!("attachment {name}"), limit, async || {
        let attachment: EndpointAttachment = cluster.get(name).await?.context(Gone)?;
        let status = attachment.status.clone().unwrap_or_default();
        let claim: Option<IPAddressClaim> = cluster.get(&status.claim_name).await?;
        let service: Option<Service> = cluster.get(&status.service_name).await?;
        let holding =
            Holding { claim: claim.as_ref(), attachment: Some(&attachment), service: service.as_ref() };
        Ok(holding.obstacle())
    })
    .await
}

/// Says what a refusal by the controller leaves behind. A class that does not exist was most likely mistyped,
/// and an attachment's cannot be changed, so then the command is undone.
async fn on_refusal(cluster: &Cluster, error: anyhow::Error, steps: &[Step], left: String) -> anyhow::Error {
    let Some(obstacle) = error.downcast_ref::<Obstacle>() else { return error };
    let undo = steps.iter().filter_map(Step::undo_creation).collect_vec();
    if !obstacle.is(&[Reason::ClassNotFound])
        || undo.is_empty()
        || change::apply(cluster, &undo).await.is_err()
    {
        return error.context(left);
    }
    let names =
        classes::allowances(cluster).await.unwrap_or_default().iter().map(ResourceExt::name_any).join(", ");
    error.context(if names.is_empty() {
        "nothing was kept".into()
    } else {
        format!("nothing was kept, and --class takes {names}")
    })
}

/// Prints how things stand after a change, as `list` would.
pub(crate) async fn report(cluster: &Cluster, part: Part, name: &str, output: Output) -> Result<()> {
    let inventory = inventory(cluster).await?;
    let selector = Selector::Name(Some(part), name.into());
    let holdings =
        inventory.holdings().into_iter().filter(|holding| holding.answers_to(&selector)).collect_vec();
    for said in holdings.iter().filter_map(|holding| progress::of_guest(holding.service?)) {
        output::note(&format!("Note: {}.", said.message));
    }
    list::print(holdings.iter().copied(), output)?;
    holdings.iter().filter_map(hostname::dns_advice).for_each(|advice| output::note(&advice));
    Ok(())
}
