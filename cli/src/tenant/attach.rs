//! `attach`: publishes an application on an address, or under a hostname.

use anyhow::{Context, Result, bail, ensure};
use clap::{
    ArgGroup,
    builder::{PossibleValuesParser, TypedValueParser},
};
use ipnet::IpNet;
use itertools::Itertools;
use kube::ResourceExt;
use mooring_api::{
    attachment::{Egress, EndpointAttachment, EndpointAttachmentSpec, Failover, LoadBalancer},
    egress::EgressRule,
    filter::{Method, PortRule},
    range::parse_cidr,
};

use super::{
    attached,
    endpoint::{Target, title},
    hostname::{self, Publication},
    on_refusal, report,
    reserve::Source,
    settings,
};
use crate::{
    change::{self, Action, Step, Writing},
    cluster::Cluster,
    holding::{Holding, Inventory, known_as},
    output::Output,
    selector::{Part, Selector},
};

#[derive(clap::Args)]
#[command(group = ArgGroup::new("mode").args(["ports", "whole_ip", "load_balance", "hostname"]).required(true).multiple(true))]
#[command(mut_arg("class", |it| it.requires("new")), mut_arg("family", |it| it.requires("new")))]
pub(crate) struct Attach {
    /// A reserved address or its name; with --new or --hostname, a name for the attachment
    #[arg(required_unless_present = "hostname")]
    address: Option<Selector>,
    #[command(flatten)]
    target: Target,
    /// Allow only these ports, such as 443,udp/51820,30000-30100. 2222:22 remaps one, and 22@192.0.2.0/24 gives it clients of its own
    #[arg(short, long = "port", value_delimiter = ',', value_parser = settings::port, value_name = "PORTS")]
    ports: Vec<PortRule>,
    /// Allow every protocol and port
    #[arg(long, conflicts_with = "load_balance")]
    whole_ip: bool,
    /// Spread clients over the application's pods, instead of mapping the address to one
    #[arg(long, conflicts_with_all = ["no_ping", "egress", "egress_for", "failover"])]
    load_balance: bool,
    /// Allow only clients from these CIDRs
    #[arg(long = "from", value_delimiter = ',', value_parser = parse_cidr, value_name = "CIDRS")]
    source_ranges: Vec<IpNet>,
    /// With --port, refuse echo requests
    #[arg(long, conflicts_with = "whole_ip")]
    no_ping: bool,
    /// Whether the VM's own connections leave from this address
    #[arg(long, ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(["Auto", "Primary", "Never"]).try_map(|it| it.parse::<Egress>()))]
    egress: Option<Egress>,
    /// Have the VM's own connections to these ports or CIDRs leave from this address, such as tcp/25,192.0.2.0/24
    #[arg(long, value_delimiter = ',', value_parser = settings::egress_rule, value_name = "TARGETS")]
    egress_for: Vec<EgressRule>,
    /// With --overwrite, drop what --egress-for has set
    #[arg(long, conflicts_with = "egress_for")]
    no_egress_for: bool,
    /// Of a Service's several workloads, move to a ready one when the holder is not
    #[arg(long, ignore_case = true, num_args = 0..=1, require_equals = true, default_missing_value = "OnNotReady")]
    #[arg(value_parser = PossibleValuesParser::new(["Never", "OnNotReady"]).try_map(|it| it.parse::<Failover>()))]
    failover: Option<Failover>,
    /// Take a new address, which goes with the VM or application. A pod's or Service's stays until `detach --release`
    #[arg(long)]
    new: bool,
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    publication: Publication,
    /// Replace the settings of an address or hostname that is attached already
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    writing: Writing,
}

impl Attach {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        let (name, steps) = self.plan(&self.target.inventory(cluster).await?, cluster.namespace())?;
        settings::warn_of_widening(&steps);
        if self.writing.is_dry_run() {
            return change::print(&steps, output);
        }
        change::apply(cluster, &steps).await?;
        let stays = format!("attachment {name} stays Pending until this is fixed or it is detached");
        if let Err(error) = attached(cluster, &name, self.writing.timeout).await {
            return Err(on_refusal(cluster, error, &steps, stays).await);
        }
        report(cluster, Part::Attachment, &name, output).await
    }

    /// Gives the attachment's name, and the steps that make it as asked.
    pub(super) fn plan(&self, inventory: &Inventory, namespace: &str) -> Result<(String, Vec<Step>)> {
        if let Some(hostname) = &self.publication.hostname {
            let spec = self.publication.spec(hostname, &self.target, inventory)?;
            return match hostname::choose(self.address.as_ref(), hostname, inventory)? {
                (name, Some(present)) => Ok((name, hostname::amend(present, spec, self.overwrite)?)),
                (name, None) => Ok(creation(name, spec, namespace)),
            };
        }
        let address = self.address.as_ref().context("name an address, or give --hostname")?;
        let endpoint = self.target.find(inventory)?;
        let mut spec = endpoint.spec(self.settings()?)?;
        let is_known = inventory.holdings().iter().any(|holding| holding.answers_to(address));
        let name = match address {
            Selector::Name(None | Some(Part::Attachment), name) if !is_known && self.new => name.clone(),
            _ if !is_known && self.new => {
                bail!("the class chooses a new address; give --new a name such as web")
            }
            _ if !is_known => {
                bail!("namespace {namespace} has no address {address}; reserve it first, or add --new")
            }
            _ => match inventory.find(address, namespace)? {
                holding @ Holding { attachment: Some(present), .. } => {
                    holding.check_has_address("choose another name")?;
                    let steps = self.amend(address, present, EndpointAttachment::new("", spec))?;
                    return Ok((present.name_any(), steps));
                }
                Holding { claim: Some(claim), service: None, .. } => {
                    ensure!(
                        !self.new,
                        "{address} is reserved already; leave out --new, or choose another name"
                    );
                    spec.load_balancer.get_or_insert_default().claim_name = Some(claim.name_any());
                    known_as(claim)
                }
                holding => bail!("{address} is in use by {}; take it from there first", holding.title()),
            },
        };
        Ok(creation(name, spec, namespace))
    }

    fn settings(&self) -> Result<LoadBalancer> {
        let method = if self.whole_ip { Method::WholeIP } else { Method::PortList };
        let mut settings = LoadBalancer {
            class_name: self.source.class.clone(),
            family: self.source.family,
            method: (!self.load_balance).then_some(method),
            allow_icmp: self.no_ping.then_some(false),
            egress: self.egress,
            source_ranges: self.source_ranges.iter().unique().map(ToString::to_string).collect(),
            egress_for: self.egress_for.iter().cloned().sorted().dedup().collect(),
            failover: self.failover,
            ..LoadBalancer::default()
        };
        if let Some(plain) = self.ports.iter().find(|entry| self.whole_ip && entry.is_plain()) {
            bail!(
                "--whole-ip opens {plain} already; with it, --port only remaps or narrows, as 2222:22 or 22@192.0.2.0/24"
            );
        }
        // The same ports with other clients are one entry.
        let join = |a: PortRule, b: PortRule| {
            let is_alike = (a.range(), a.shift()) == (b.range(), b.shift()) && !a.source_ranges.is_empty();
            let source_ranges = a.source_ranges.iter().chain(&b.source_ranges).copied().unique().collect();
            if is_alike { Ok(PortRule { source_ranges, ..a }) } else { Err((a, b)) }
        };
        self.ports
            .iter()
            .cloned()
            .sorted()
            .dedup()
            .coalesce(join)
            .for_each(|entry| settings::add(&mut settings, entry));
        ensure!(
            !self.load_balance || settings.extra_ports.is_empty(),
            "--load-balance chooses among the Service's ports by number; write plain numbers"
        );
        Ok(settings)
    }

    /// The same command again changes nothing, and another must say that it means to.
    fn amend(
        &self,
        address: &Selector,
        present: &EndpointAttachment,
        mut wanted: EndpointAttachment,
    ) -> Result<Vec<Step>> {
        let old = settings::of(&present.spec)?;
        let new = wanted.spec.load_balancer.get_or_insert_default();
        ensure!(
            present.spec.application_ref == wanted.spec.application_ref,
            "{address} is attached to {}; use `kubectl mooring move`",
            title(&present.spec.application_ref)
        );
        ensure!(
            !self.new
                || (old.claim_name.is_none() && old.class_name == new.class_name && old.family == new.family),
            "{address} exists with another claim, class or family, and those cannot change; leave out --new to keep \
             them, choose another name, or give its address up with `kubectl mooring detach {address} --release`"
        );
        new.class_name = old.class_name.clone();
        new.claim_name = old.claim_name.clone();
        new.family = old.family;
        // A change of ports must not undo these.
        if new.method.is_some() {
            new.egress = new.egress.or(old.egress);
            new.failover = new.failover.or(old.failover);
            if new.egress_for.is_empty() && !self.no_egress_for {
                new.egress_for = old.egress_for.clone();
            }
        }
        if wanted.spec == present.spec {
            return Ok(Vec::new());
        }
        ensure!(
            self.overwrite,
            "{address} is attached with other settings; add --overwrite to replace its ports, clients and ping"
        );
        Ok(vec![Step::new(Action::Patch(settings::patch(&present.spec, &wanted.spec)), present)])
    }
}

fn creation(name: String, spec: EndpointAttachmentSpec, namespace: &str) -> (String, Vec<Step>) {
    let mut attachment = EndpointAttachment::new(&name, spec);
    attachment.metadata.namespace = Some(namespace.into());
    (name, vec![Step::new(Action::Create, &attachment)])
}
