//! `guest-config`: what a VM must configure to hold its routed addresses.

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use mooring_api::{attachment::Egress, routed::Allocation};
use serde_json::json;

use super::{
    endpoint::{Application, title},
    inventory,
    netplan::Guest,
};
use crate::{
    cluster::Cluster,
    holding::{Holding, Inventory},
    output::{self, Output},
    selector::Selector,
};

#[derive(clap::Args)]
pub(crate) struct GuestConfig {
    /// The VM, as NAME or KIND/NAME, or one of its addresses
    #[arg(value_name = "NAME")]
    guest: String,
    /// The guest's interface on the pod network
    #[arg(long, default_value = "enp1s0", value_parser = interface, value_name = "NAME")]
    interface: String,
    /// Print just this one, to save as a file
    #[arg(long, ignore_case = true)]
    only: Option<Format>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Netplan,
    CloudInit,
}

fn interface(text: &str) -> Result<String, &'static str> {
    let name = text.trim();
    let is_name = name.len() < 16
        && name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it));
    is_name.then(|| name.into()).ok_or("write a name that `ip link` shows in the guest, such as eth0")
}

impl GuestConfig {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        let guest = self.find(&inventory(cluster).await?, cluster.namespace())?;
        let netplan = guest.netplan();
        let cloud_init = guest.cloud_init();
        let data = json!({ "addresses": guest.addresses, "netplan": netplan, "cloudInit": cloud_init });
        let text = match self.only {
            Some(Format::Netplan) => netplan,
            Some(Format::CloudInit) => cloud_init,
            None => format!("{netplan}---\n{cloud_init}"),
        };
        output.show(&data, || text.lines().try_for_each(output::line))
    }

    pub(super) fn find(&self, inventory: &Inventory, namespace: &str) -> Result<Guest> {
        let name = self.guest.trim();
        let holdings = inventory.holdings();
        let named = self.named(&holdings, namespace)?;
        let own = holdings.iter().filter(|other| have_one_guest(&named, other)).collect_vec();
        let routed = own.iter().filter(|holding| holding.is_routed());
        let addresses = routed.flat_map(|holding| holding.addresses()).sorted().dedup().collect_vec();
        ensure!(
            !addresses.is_empty(),
            "{name} has no routed address, and a translated one needs nothing in the guest; \
             attach one of a class that `kubectl mooring classes` shows as Routed"
        );
        Ok(Guest { interface: self.interface.clone(), addresses, source: source(&own) })
    }

    /// One holding of the guest that the name means.
    fn named<'a>(&self, holdings: &[Holding<'a>], namespace: &str) -> Result<Holding<'a>> {
        let name = self.guest.trim();
        let selector = name.parse::<Selector>();
        let application = name.parse::<Application>().ok().filter(|_| !name.contains(':'));
        if let (Err(why), None) = (&selector, &application) {
            bail!("{why}");
        }
        let is_named = |holding: &&Holding| {
            let pair = application.as_ref().zip(holding.attachment);
            pair.is_some_and(|(asked, attachment)| asked.means(&attachment.spec.application_ref))
                || selector.as_ref().is_ok_and(|selector| holding.answers_to(selector))
        };
        let (hostnames, named): (Vec<&Holding>, Vec<_>) =
            holdings.iter().filter(is_named).partition(|it| it.hostname().is_some());
        let in_use = named.iter().filter(|it| it.attachment.is_some() || it.service.is_some()).collect_vec();
        let Some(&&&first) = in_use.first() else {
            ensure!(named.is_empty(), "{name} is not attached; attach it first");
            hostnames.iter().try_for_each(|it| it.check_has_address("it needs nothing in the guest"))?;
            bail!(
                "namespace {namespace} has no address {name}, and none on a VM of that name; check --namespace, \
                 or see `kubectl mooring list`"
            );
        };
        if let Some(other) = in_use.iter().find(|other| !have_one_guest(&first, other)) {
            let describe =
                |it: &Holding| it.attachment.map_or(it.title(), |it| title(&it.spec.application_ref));
            bail!("{name} could mean {} or {}; name one of those", describe(&first), describe(other));
        }
        Ok(first)
    }
}

fn have_one_guest(a: &Holding, b: &Holding) -> bool {
    if let (Some(a), Some(b)) = (a.attachment, b.attachment) {
        return a.spec.application_ref == b.spec.application_ref;
    }
    let selector = |it: &Holding| it.service?.spec.as_ref()?.selector.clone().filter(|it| !it.is_empty());
    a.title() == b.title() || (selector(a).is_some() && selector(a) == selector(b))
}

/// The routed IPv4 address that the guest's own flows are to leave from: the one marked `Primary`, else the oldest.
/// There is none if a translated address is marked so.
fn source(holdings: &[&Holding]) -> Option<Allocation> {
    let egress = |holding: &Holding| holding.attachment.and_then(|it| it.spec.egress());
    let ipv4 = |holding: &Holding| holding.addresses().into_iter().find(|it| it.first().is_ipv4());
    let willing = holdings.iter().filter(|holding| match egress(holding) {
        Some(Egress::Primary) => ipv4(holding).is_some(),
        Some(Egress::Never) => false,
        Some(Egress::Auto) | None => holding.is_routed() && ipv4(holding).is_some(),
    });
    let chosen =
        willing.min_by_key(|it| (egress(it) != Some(Egress::Primary), &it.metadata().creation_timestamp))?;
    ipv4(chosen).filter(|_| chosen.is_routed())
}
