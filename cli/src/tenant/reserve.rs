//! `reserve` and `release`: the beginning and the end of a claim.

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use kube::ResourceExt;
use mooring_api::claim::{ClaimFamily, IPAddressClaim, IPAddressClaimSpec};

use super::{inventory, on_refusal, report};
use crate::{
    change::{self, Action, Step, Writing},
    cluster::{self, Cluster},
    holding::known_as,
    output::{self, Output},
    progress::{self, Gone, Obstacle},
    selector::{Part, Selector},
};

/// Where a new address comes from.
#[derive(clap::Args)]
pub(super) struct Source {
    /// The class to take the address from, if not the default one
    #[arg(long, value_parser = cluster::name, value_name = "NAME")]
    pub(super) class: Option<String>,
    /// IPv4 unless said; Dual is one address of each family
    #[arg(long, ignore_case = true, value_parser = family())]
    pub(super) family: Option<ClaimFamily>,
}

fn family() -> impl TypedValueParser<Value = ClaimFamily> {
    PossibleValuesParser::new(["IPv4", "IPv6", "Dual"]).map(|word| match &*word.to_lowercase() {
        "ipv4" => ClaimFamily::IPv4,
        "ipv6" => ClaimFamily::IPv6,
        _ => ClaimFamily::Dual,
    })
}

#[derive(clap::Args)]
pub(crate) struct Reserve {
    /// What to call the address: the name of its claim
    #[arg(value_parser = cluster::name)]
    name: String,
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    writing: Writing,
}

impl Reserve {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        let Self { name, source, writing } = self;
        ensure!(
            matches!(name.parse(), Ok(Selector::Name(..))),
            "the class chooses the address, so {name} cannot be asked for; give a name such as web"
        );
        let spec = IPAddressClaimSpec {
            class_name: source.class.unwrap_or_default(),
            family: source.family.unwrap_or_default(),
            ..IPAddressClaimSpec::default()
        };
        let mut claim = IPAddressClaim::new(&name, spec);
        claim.metadata.namespace = Some(cluster.namespace().into());
        let mut steps = vec![Step::new(Action::Create, &claim)];
        if writing.is_dry_run() {
            return change::print(&steps, output);
        }
        let claims: Vec<IPAddressClaim> = cluster.list_in(Some(cluster.namespace())).await?;
        let present =
            claims.iter().find(|it| it.name_any() == name).or(claims.iter().find(|it| known_as(it) == name));
        match present {
            None => change::apply(cluster, &steps).await?,
            Some(present) if is_as_asked(present, &claim.spec) => steps.clear(),
            Some(_) => {
                bail!("claim {name} exists with another class or family; choose another name, or release it")
            }
        }
        let name = present.map_or(name, ResourceExt::name_any);
        let bound = async || Ok(progress::of_claim(&cluster.get(&name).await?.context(Gone)?));
        let stays = format!("claim {name} stays Pending until this is fixed or it is released");
        if let Err(error) = progress::wait(&format!("claim {name}"), writing.timeout, bound).await {
            return Err(on_refusal(cluster, error, &steps, stays).await);
        }
        report(cluster, Part::Claim, &name, output).await
    }
}

/// A claim that left its class to the default is also what naming that class asks for.
fn is_as_asked(present: &IPAddressClaim, asked: &IPAddressClaimSpec) -> bool {
    let resolved = present.status.as_ref().map(|status| status.class_name.clone()).unwrap_or_default();
    *asked == present.spec || *asked == IPAddressClaimSpec { class_name: resolved, ..present.spec.clone() }
}

#[derive(clap::Args)]
pub(crate) struct Release {
    /// The address, or its name
    address: Selector,
    #[command(flatten)]
    writing: Writing,
}

impl Release {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        let inventory = inventory(cluster).await?;
        let holding = inventory.find(&self.address, cluster.namespace())?;
        holding.check_has_address("use `kubectl mooring detach`")?;
        let (Some(claim), None, None) = (holding.claim, holding.attachment, holding.service) else {
            bail!("{} is in use by {}; detach it first", self.address, holding.title());
        };
        holding.check_no_gateway_waits()?;
        let steps = [Step::new(Action::Delete, claim)];
        if self.writing.is_dry_run() {
            return change::print(&steps, output);
        }
        change::apply(cluster, &steps).await?;
        released(cluster, claim, &self.writing, output).await
    }
}

/// Waits until a deleted claim has gone, and says so.
pub(super) async fn released(
    cluster: &Cluster,
    claim: &IPAddressClaim,
    writing: &Writing,
    output: Output,
) -> Result<()> {
    let name = claim.name_any();
    progress::wait(&format!("the release of {name}"), writing.timeout, async || {
        let remains =
            cluster.get::<IPAddressClaim>(&name).await?.filter(|present| present.uid() == claim.uid());
        Ok(remains.map(|_| Obstacle::pending("the controller has not taken the address back yet")))
    })
    .await?;
    let addresses = claim.status.as_ref().map(|status| &*status.address_list).filter(|list| !list.is_empty());
    let said = format!("Released {} ({}).", known_as(claim), addresses.unwrap_or("no address"));
    output.show(&[(); 0], || output::line(&said))
}
