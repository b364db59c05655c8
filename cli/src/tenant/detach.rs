//! `detach` and `move`: both delete an attachment, and neither may cost its address.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use k8s_openapi::api::core::v1::Service;
use kube::{Resource, ResourceExt};
use mooring_api::{
    attachment::{EndpointAttachment, EndpointAttachmentSpec},
    claim::{ASSOCIATED, IPAddressClaim},
    condition,
    keys::{annotation, label},
};
use serde_json::json;

use super::{
    attached,
    endpoint::{Target, title},
    inventory, report,
    reserve::released,
};
use crate::{
    change::{self, Action, Step, Writing},
    cluster::{Answer, Cluster},
    holding::{Holding, Inventory},
    output::{self, Output},
    progress::{self, Gone, Obstacle, TimedOut},
    selector::{Part, Selector},
};

/// The attachment through which the holding is used, if it is used at all.
pub(super) fn attachment<'a>(holding: &Holding<'a>) -> Result<Option<&'a EndpointAttachment>> {
    holding.check_no_gateway_waits()?;
    ensure!(
        holding.attachment.is_some() || holding.service.is_none(),
        "{} has the address without an attachment; change that, or what made it",
        holding.title()
    );
    Ok(holding.attachment)
}

/// Deletes an attachment and keeps its claim, which becomes an ordinary one if it was minted.
///
/// Taking the attachment off the claim's owners first would make the controller mint it another
/// address. So for the moment of the deletion the claim also owns itself, which the garbage
/// collector respects. Stopping after any step leaves the address held.
fn take_off(holding: &Holding, attachment: &EndpointAttachment) -> Vec<Step> {
    let delete = Step::new(Action::Delete, attachment);
    let Some(claim) = holding.minted_claim() else { return vec![delete] };
    let owners =
        || claim.owner_references().iter().filter(|owner| Some(&owner.uid) != claim.metadata.uid.as_ref());
    let with_itself = owners().cloned().chain(claim.owner_ref(&())).collect_vec();
    let others = owners().filter(|owner| Some(&owner.uid) != attachment.metadata.uid.as_ref()).collect_vec();
    let ordinary = json!({
        "ownerReferences": Some(others).filter(|others| !others.is_empty()),
        "labels": { label::ATTACHMENT: null },
        "annotations": { annotation::ATTACHMENT_UID: null, annotation::NAME: attachment.name_any() },
    });
    vec![
        Step::new(Action::Interim(json!({ "metadata": { "ownerReferences": with_itself } })), claim),
        delete,
        Step::new(Action::Patch(json!({ "metadata": ordinary })), claim),
    ]
}

#[derive(clap::Args)]
pub(crate) struct Detach {
    /// The address or the hostname, or its name
    address: Selector,
    /// Give the address up too
    #[arg(long)]
    release: bool,
    #[command(flatten)]
    writing: Writing,
}

impl Detach {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        let inventory = inventory(cluster).await?;
        let holding = inventory.find(&self.address, cluster.namespace())?;
        let steps = self.plan(&inventory, &holding)?;
        if self.writing.is_dry_run() {
            return change::print(&steps, output);
        }
        change::apply(cluster, &steps).await?;
        if let Some(service) = holding.service {
            let stopped = async || remains(cluster, service, holding.claim).await;
            progress::wait(&format!("the detaching of {}", self.address), self.writing.timeout, stopped)
                .await?;
        }
        match holding.claim {
            Some(claim) if self.release => released(cluster, claim, &self.writing, output).await,
            Some(claim) => report(cluster, Part::Claim, &claim.name_any(), output).await,
            None => output.show(&[(); 0], || {
                output::line(&match holding.hostname() {
                    Some(hostname) => format!("Detached {hostname}."),
                    None => format!("Detached {}, which had no address.", self.address),
                })
            }),
        }
    }

    pub(super) fn plan(&self, inventory: &Inventory, holding: &Holding) -> Result<Vec<Step>> {
        let attachment = attachment(holding)?;
        let Some(claim) = holding.claim.filter(|_| self.release) else {
            return Ok(attachment.map(|attachment| take_off(holding, attachment)).unwrap_or_default());
        };
        let is_other_user =
            |other: &Holding| other.claim == Some(claim) && other.metadata() != holding.metadata();
        if let Some(other) = inventory.holdings().into_iter().find(is_other_user) {
            bail!("{} also names claim {}; leave out --release", other.title(), claim.name_any());
        }
        // A minted claim goes with its attachment, and only so is its address freed whatever the class's policy.
        let named = Some(claim).filter(|_| holding.minted_claim().is_none());
        let deletions = [
            attachment.map(|it| Step::new(Action::Delete, it)),
            named.map(|it| Step::new(Action::Delete, it)),
        ];
        Ok(deletions.into_iter().flatten().collect())
    }
}

/// What a tenant can still see of a detached Service.
async fn remains(
    cluster: &Cluster,
    service: &Service,
    claim: Option<&IPAddressClaim>,
) -> Result<Option<Obstacle>> {
    let name = service.name_any();
    let claim: Option<IPAddressClaim> = match claim {
        Some(claim) => cluster.get(&claim.name_any()).await?,
        None => None,
    };
    let conditions = claim.and_then(|claim| claim.status).unwrap_or_default().conditions;
    let is_user = condition::find(&conditions, ASSOCIATED).is_some_and(|said| said.message.contains(&name));
    let exists = cluster.get::<Service>(&name).await?.is_some();
    Ok((exists || is_user).then(|| Obstacle::pending(format!("Service {name} still serves it"))))
}

#[derive(clap::Args)]
pub(crate) struct Move {
    /// The address, or its name
    address: Selector,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    writing: Writing,
}

/// An attachment's application cannot change, so a move replaces the attachment.
pub(super) struct Replacement {
    pub(super) removal: Vec<Step>,
    pub(super) new: EndpointAttachment,
    /// The old one, for when the new one is refused.
    old: EndpointAttachment,
}

impl Move {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        let inventory = self.target.inventory(cluster).await?;
        let Replacement { mut removal, new, old } = self.plan(&inventory, cluster.namespace())?;
        let name = new.name_any();
        let limit = self.writing.timeout;
        let creation = (!removal.is_empty()).then(|| Step::new(Action::Create, &new));
        if self.writing.is_dry_run() {
            removal.extend(creation);
            return change::print(&removal, output);
        }
        // Not everyone may attach these kinds. The old attachment still has the name, and counts in a quota.
        if new.spec.plain_kind().is_some()
            && let Err(refusal) = change::dry_run_on_server(cluster, creation.as_slice()).await
            && refusal
                .downcast_ref()
                .is_some_and(|it: &Answer| it.is_denial() && !it.to_string().contains("exceeded quota"))
        {
            return Err(refusal);
        }
        change::apply(cluster, &removal)
            .await
            .context("the move stopped with the address still held; see `list`")?;
        let arrival = async {
            change::apply(cluster, creation.as_slice()).await?;
            attached(cluster, &name, limit).await
        };
        match arrival.await {
            Err(refusal) if creation.is_some() && !refusal.is::<TimedOut>() && !refusal.is::<Gone>() => {
                let origin = title(&old.spec.application_ref);
                let claim = old.spec.named_claim();
                let outcome = match self.put_back(cluster, &new, &old).await {
                    Ok(()) => format!("the move failed, and {} is back on {origin}", self.address),
                    Err(error) => format!(
                        "the move failed, as did the way back ({error:#}), but claim {} keeps the address",
                        claim.unwrap_or_default()
                    ),
                };
                Err(refusal.context(outcome))
            }
            outcome => {
                outcome?;
                report(cluster, Part::Attachment, &name, output).await
            }
        }
    }

    async fn put_back(
        &self,
        cluster: &Cluster,
        new: &EndpointAttachment,
        old: &EndpointAttachment,
    ) -> Result<()> {
        let name = old.name_any();
        let refused =
            cluster.get::<EndpointAttachment>(&name).await?.filter(|present| present.spec == new.spec);
        let steps =
            refused.iter().map(|it| Step::new(Action::Delete, it)).chain([Step::new(Action::Create, old)]);
        change::apply(cluster, &steps.collect_vec()).await?;
        attached(cluster, &name, self.writing.timeout).await
    }

    pub(super) fn plan(&self, inventory: &Inventory, namespace: &str) -> Result<Replacement> {
        let address = &self.address;
        let holding = inventory.find(&self.address, namespace)?;
        holding.check_has_address("detach it, and attach it to the other application")?;
        let present = attachment(&holding)?
            .with_context(|| format!("{address} is not attached; use `kubectl mooring attach`"))?;
        let claim = holding.claim.filter(|claim| claim.metadata.deletion_timestamp.is_none());
        let claim =
            claim.with_context(|| format!("{address} has no claim, and so no address to move; detach it"))?;
        ensure!(
            present.finalizers().is_empty(),
            "{address} has the finalizer {}, which would keep it from being replaced; remove that first",
            present.finalizers().join(", ")
        );

        let mut kept = present.spec.clone();
        let settings = kept.load_balancer.get_or_insert_default();
        (settings.class_name, settings.claim_name) = (None, Some(claim.name_any()));
        let spec = self.target.find(inventory)?.spec(settings.clone())?;
        let is_there = spec.application_ref == kept.application_ref && spec.endpoint == kept.endpoint;
        Ok(Replacement {
            removal: if is_there { Vec::new() } else { take_off(&holding, present) },
            new: successor(present, spec),
            old: successor(present, kept),
        })
    }
}

/// Has the name, labels and annotations that people gave `present`, and none of what tools recorded on it.
fn successor(present: &EndpointAttachment, spec: EndpointAttachmentSpec) -> EndpointAttachment {
    let recorded = [
        label::APPLICATION_GROUP,
        label::APPLICATION_KIND,
        label::APPLICATION_NAME,
        annotation::UID,
        "kubectl.kubernetes.io/last-applied-configuration",
    ];
    let mut successor = EndpointAttachment::new(&present.name_any(), spec);
    successor.metadata.namespace = present.namespace();
    [successor.metadata.labels, successor.metadata.annotations] = [present.labels(), present.annotations()]
        .map(|marks| {
            let mut marks = marks.clone();
            marks.retain(|key, _| !recorded.contains(&key.as_str()));
            Some(marks).filter(|marks| !marks.is_empty())
        });
    successor
}
