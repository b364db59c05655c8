//! `primary`: chooses the address that a VM's own connections leave from.

use anyhow::{Context, Result, ensure};
use kube::ResourceExt;
use mooring_api::attachment::{EGRESS_PRIMARY, Egress, EndpointAttachment};
use serde_json::json;

use super::{attached, detach, inventory, report};
use crate::{
    change::{self, Action, Step, Writing},
    cluster::Cluster,
    holding::{Holding, Inventory},
    output::Output,
    progress::{self, Gone},
    selector::{Part, Selector},
};

#[derive(clap::Args)]
pub(crate) struct Primary {
    /// The address, or its name
    address: Selector,
    #[command(flatten)]
    writing: Writing,
}

impl Primary {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        let inventory = inventory(cluster).await?;
        let address = &self.address;
        let limit = self.writing.timeout;
        let holding = inventory.find(address, cluster.namespace())?;
        holding.check_has_address("attach an address for connections to leave from")?;
        let chosen = detach::attachment(&holding)?
            .with_context(|| format!("{address} is not attached; attach it first"))?;
        ensure!(
            chosen.spec.method().is_some(),
            "{address} is load-balanced, so nothing leaves from it; attach it with --port or --whole-ip"
        );
        ensure!(
            !holding.is_routed(),
            "{address} is routed, so its guest chooses what leaves from it; see `kubectl mooring guest-config {address}`"
        );
        // A demoted address stays the primary until another asks, so no third one comes between.
        let others = other_primaries(&inventory, &holding);
        let demotions = others.iter().map(|other| set_egress(other, Egress::Auto));
        let steps: Vec<_> = demotions.chain([set_egress(chosen, Egress::Primary)]).collect();
        if self.writing.is_dry_run() {
            return change::print(&steps, output);
        }
        change::apply(cluster, &steps).await?;

        let name = chosen.name_any();
        let working = others.into_iter().filter(|other| progress::of_attachment(other).is_none());
        for attachment in working.chain([chosen]) {
            attached(cluster, &attachment.name_any(), limit).await?;
        }
        progress::wait(&format!("attachment {name}"), limit, async || {
            let attachment: EndpointAttachment = cluster.get(&name).await?.context(Gone)?;
            let conditions = progress::attachment_conditions(&attachment);
            Ok(progress::first_failing(conditions, &[EGRESS_PRIMARY], attachment.metadata.generation))
        })
        .await?;
        report(cluster, Part::Attachment, &name, output).await
    }
}

fn set_egress(attachment: &EndpointAttachment, egress: Egress) -> Step {
    Step::new(Action::Patch(json!({ "spec": { "loadBalancer": { "egress": egress } } })), attachment)
}

/// The application's other attachments that ask to be the primary of one of the same families.
pub(super) fn other_primaries<'a>(inventory: &'a Inventory, chosen: &Holding) -> Vec<&'a EndpointAttachment> {
    let families =
        |holding: &Holding| holding.claim.map(|claim| claim.spec.family).unwrap_or_default().families();
    let holdings = inventory.holdings().into_iter().filter(|other| !other.is_routed());
    let alike =
        holdings.filter(|other| families(other).iter().any(|family| families(chosen).contains(family)));
    let is_other_primary = |other: &&EndpointAttachment| {
        other.spec.egress() == Some(Egress::Primary)
            && chosen
                .attachment
                .is_some_and(|it| it != *other && it.spec.application_ref == other.spec.application_ref)
    };
    alike.filter_map(|other| other.attachment).filter(is_other_primary).collect()
}
