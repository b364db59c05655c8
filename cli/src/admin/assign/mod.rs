//! `assign` and `transfer`: give one address in particular to a namespace.
//!
//! Both pre-bind it to a new claim, and leave the binding to the ledger. Each round of writes is
//! planned from what the cluster holds, so the same command goes on after an interruption.

mod plan;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result, bail, ensure};
use kube::Api;
use mooring_api::{address::IPAddress, claim::IPAddressClaim, routed::Allocation};
use plan::{Ledger, Origin, Plan, Request};

use super::classes::Class;
use crate::{
    change::{self, Writing},
    cluster::{self, Answer, Cluster, plain},
    holding::if_installed,
    output::Output,
    progress::{self, Gone, Obstacle},
    selector::{self, Part},
    tenant,
};

/// Three are enough, unless others write to the same objects meanwhile.
const ROUNDS: usize = 10;

#[derive(clap::Args)]
struct Destination {
    /// The IP address or prefix
    #[arg(value_parser = selector::ip_or_prefix, value_name = "ADDRESS")]
    ip: Allocation,
    /// The namespace that gets it
    #[arg(long = "to", value_parser = cluster::name, value_name = "NAMESPACE")]
    to_namespace: String,
    /// What to call its new claim, if not after the address
    #[arg(long, value_parser = cluster::name)]
    name: Option<String>,
}

#[derive(clap::Args)]
pub(crate) struct Assign {
    #[command(flatten)]
    destination: Destination,
    /// Give it out though its class excludes it
    #[arg(long)]
    excluded: bool,
    #[command(flatten)]
    writing: Writing,
}

#[derive(clap::Args)]
pub(crate) struct Transfer {
    /// The namespace that has it now, and whose claim is deleted
    #[arg(long = "from", value_parser = cluster::name, value_name = "NAMESPACE")]
    from_namespace: String,
    #[command(flatten)]
    destination: Destination,
    /// Transfer both addresses of a Dual claim
    #[arg(long)]
    whole_claim: bool,
    /// Take it even if it is in use, suspended or held
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    writing: Writing,
}

impl Assign {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        let origin = Origin::Free { may_be_excluded: self.excluded };
        give(cluster, &self.destination.request(origin), &self.writing, output).await
    }
}

impl Transfer {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        let Self { from_namespace: namespace, destination, whole_claim, force, writing } = self;
        ensure!(namespace != destination.to_namespace, "--from and --to are the same; name two namespaces");
        let origin = Origin::Tenant { namespace, whole_claim, force };
        give(cluster, &destination.request(origin), &writing, output).await
    }
}

impl Destination {
    fn request(self, origin: Origin) -> Request {
        Request { address: self.ip, origin, namespace: self.to_namespace, name: self.name }
    }
}

async fn read(cluster: &Cluster, request: &Request) -> Result<Ledger> {
    let (classes, addresses, nodes) = tokio::try_join!(Class::read_all(cluster), cluster.list(), async {
        if_installed(cluster.list().await)
    })?;
    // After the addresses, so that a claim which one of them is bound to is not missed.
    let mut claims = cluster.list_in(Some(&request.namespace)).await?;
    let mut services = Vec::new();
    match &request.origin {
        Origin::Tenant { namespace, .. } => claims.extend(cluster.list_in(Some(namespace)).await?),
        Origin::Free { .. } => services = cluster.list().await?,
    }
    Ok(Ledger { classes, addresses, claims, services, nodes })
}

async fn give(cluster: &Cluster, request: &Request, writing: &Writing, output: Output) -> Result<()> {
    let plan = read(cluster, request).await?.plan(request)?;
    if writing.is_dry_run() {
        return change::print(&plan.steps, output);
    }
    let Plan { address, claim, .. } = carry_out(cluster, request, plan).await?;
    let what = format!("claim {}/{claim}", request.namespace);
    let theirs = Cluster { chosen_namespace: Some(request.namespace.clone()), ..cluster.clone() };
    progress::wait(&what, writing.timeout, async || obstacle(&theirs, &address, &claim).await).await?;
    tenant::report(&theirs, Part::Claim, &claim, output).await
}

/// Gives the last plan, which has no steps.
async fn carry_out(cluster: &Cluster, request: &Request, mut plan: Plan) -> Result<Plan> {
    let is_race = |error: &anyhow::Error| error.downcast_ref().is_some_and(Answer::is_conflict);
    // A missing namespace, a quota or a lacking right shows before anything is written.
    match change::dry_run_on_server(cluster, &plan.steps).await {
        Err(error) if !is_race(&error) => return Err(error.context("nothing was changed")),
        _ => {}
    }
    for _ in 0..ROUNDS {
        if plan.steps.is_empty() {
            return Ok(plan);
        }
        let round = async {
            change::apply(cluster, &plan.steps)
                .await
                .or_else(|it| if is_race(&it) { Ok(()) } else { Err(it) })?;
            read(cluster, request).await?.plan(request)
        };
        plan = round.await.context("stopped part-way; the same command goes on from there")?;
    }
    bail!("someone else keeps changing {} or its claims; the same command goes on from here", request.address)
}

/// Nothing is a refusal: until the ledger sees the pre-binding, the claim may say that its allowance has no room.
async fn obstacle(theirs: &Cluster, address: &str, claim: &str) -> Result<Option<Obstacle>> {
    let address = Api::<IPAddress>::all(theirs.client.clone()).get_opt(address).await.map_err(plain)?;
    let status = address.context(Gone)?.status.unwrap_or_default();
    if let Some(user) = status.associated_to.filter(|user| user.namespace != theirs.namespace()) {
        let message = format!("{} {}/{} still has the address", user.kind, user.namespace, user.name);
        return Ok(Some(Obstacle::pending(message)));
    }
    let claim: IPAddressClaim = theirs.get(claim).await?.context(Gone)?;
    let of_address = progress::first_failing(&status.conditions, &[mooring_api::address::BOUND], None);
    Ok(of_address.or(progress::of_claim(&claim)).map(|it| Obstacle::pending(it.message)))
}
