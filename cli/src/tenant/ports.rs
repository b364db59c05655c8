//! `open` and `close`: change some ports of an attached address, and leave the rest.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use kube::ResourceExt;
use mooring_api::{
    attachment::LoadBalancer,
    filter::{Method, PortRange, PortRule, Protocol},
};

use super::{attached, detach, endpoint::Endpoint, inventory, report, settings};
use crate::{
    change::{self, Action, Step, Writing},
    cluster::{Answer, Cluster},
    holding::Inventory,
    output::{self, Output},
    selector::{Part, Selector},
};

/// How often the change is worked out again when someone else has written the attachment meanwhile.
const TRIES: u8 = 5;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Change {
    Open,
    Close,
}

#[derive(clap::Args)]
pub(crate) struct Ports {
    /// The address, or its name
    address: Selector,
    /// Such as 443, udp/51820, 30000-30100, 2222:22 or 22@192.0.2.0/24
    #[arg(short, long = "port", required = true, value_delimiter = ',', value_parser = settings::port, value_name = "PORTS")]
    ports: Vec<PortRule>,
    #[command(flatten)]
    writing: Writing,
}

impl Ports {
    pub(crate) async fn run(self, change: Change, cluster: &Cluster, output: Output) -> Result<()> {
        let mut tries = 1..TRIES;
        let name = loop {
            let inventory = inventory(cluster).await?;
            let (name, steps) = self.plan(change, &inventory, cluster.namespace())?;
            let outcome = if self.writing.is_dry_run() {
                change::print(&steps, output)
            } else {
                change::apply(cluster, &steps).await
            };
            match outcome {
                Err(error)
                    if error.downcast_ref().is_some_and(Answer::is_conflict) && tries.next().is_some() => {}
                outcome => {
                    outcome?;
                    settings::warn_of_widening(&steps);
                    break name;
                }
            }
        };
        if self.writing.is_dry_run() {
            return Ok(());
        }
        attached(cluster, &name, self.writing.timeout).await?;
        report(cluster, Part::Attachment, &name, output).await
    }

    pub(super) fn plan(
        &self,
        change: Change,
        inventory: &Inventory,
        namespace: &str,
    ) -> Result<(String, Vec<Step>)> {
        let address = &self.address;
        let holding = inventory.find(address, namespace)?;
        holding.check_has_address("change its port with `kubectl mooring attach --hostname --overwrite`")?;
        let present = detach::attachment(&holding)?
            .with_context(|| format!("{address} is not attached; use `kubectl mooring attach`"))?;
        let mut wanted = settings::of(&present.spec)?.clone();
        ensure!(
            wanted.method.is_some(),
            "{address} is load-balanced; give all its ports to `kubectl mooring attach --overwrite`"
        );
        let endpoint = Endpoint::of_attachment(&present.spec, &inventory.services);
        if wanted.method == Some(Method::PortList) {
            let shared = wanted.ports.iter().filter_map(|&port| endpoint.shared(port)).flatten();
            wanted.extra_ports.extend(shared.map(PortRule::from));
            wanted.ports.retain(|&port| endpoint.shared(port).is_none());
        }
        let before = settings::filter(&wanted);
        for entry in &self.ports {
            match change {
                Change::Open => open(&mut wanted, entry.clone(), &endpoint),
                Change::Close => {
                    close(&mut wanted, entry).with_context(|| format!("cannot close {entry} of {address}"))?
                }
            }
        }
        ensure!(
            wanted.method == Some(Method::WholeIP) || wanted.ports.len() + wanted.extra_ports.len() > 0,
            "that would close every port of {address}; use `kubectl mooring detach`"
        );
        wanted.ports.sort();
        wanted.extra_ports.sort();
        let spec = endpoint.spec(wanted)?;
        let mut patch = settings::patch(&present.spec, &spec);
        // A merge patch replaces whole lists, which must not undo another's change.
        patch["metadata"]["resourceVersion"] = present.resource_version().into();
        let is_same = settings::filter(settings::of(&spec)?) == before;
        Ok((
            present.name_any(),
            (!is_same).then(|| Step::new(Action::Patch(patch), present)).into_iter().collect(),
        ))
    }
}

fn is_alike(a: &PortRule, b: &PortRule) -> bool {
    a.range() == b.range() && !a.source_ranges.is_empty() && !b.source_ranges.is_empty()
}

/// An entry takes the place of whatever had its ports, and keeps their target unless it names one.
/// More clients for an entry that has some join those.
fn open(settings: &mut LoadBalancer, mut entry: PortRule, endpoint: &Endpoint) {
    let holds =
        |old: &&PortRule| entry.target_port.is_none() && entry.range().without(&old.range()).is_empty();
    if let Some(old) = settings.extra_ports.iter().find(holds) {
        entry = PortRule::new(entry.range(), old.shift(), entry.source_ranges);
    }
    let joins = |old: &&mut PortRule| is_alike(old, &entry) && old.shift() == entry.shift();
    if let Some(old) = settings.extra_ports.iter_mut().find(joins) {
        old.source_ranges = old.source_ranges.iter().chain(&entry.source_ranges).copied().unique().collect();
        return;
    }
    let covers = |old: &PortRule| old.is_plain() && entry.range().without(&old.range()).is_empty();
    if entry.is_plain() && settings.extra_ports.iter().any(covers) {
        return;
    }
    remove(settings, entry.range());
    match endpoint.shared(entry.port) {
        _ if entry.is_plain() && settings.method != Some(Method::PortList) => {}
        Some(_) => settings.extra_ports.push(entry),
        None => settings::add(settings, entry),
    }
}

fn close(settings: &mut LoadBalancer, entry: &PortRule) -> Result<()> {
    if !entry.source_ranges.is_empty() {
        let old = settings.extra_ports.iter_mut().find(|old| is_alike(old, entry));
        let Some(old) = old.filter(|old| entry.source_ranges.iter().all(|it| old.source_ranges.contains(it)))
        else {
            bail!("no entry lists just those ports with those clients; see `kubectl mooring list`");
        };
        old.source_ranges.retain(|range| !entry.source_ranges.contains(range));
        if !old.source_ranges.is_empty() {
            return Ok(());
        }
    }
    ensure!(
        settings.method == Some(Method::PortList),
        "a whole address has no closed ports; keep one to some clients with `open --port PORT@CIDR`, or list those to allow with `attach --overwrite`"
    );
    remove(settings, entry.range());
    let leads_there = |it: &&PortRule| {
        let target = |port: u16| port.wrapping_add(it.shift());
        it.shift() != 0
            && PortRange::new(it.protocol, target(it.port), target(it.range().last()))
                .overlaps(&entry.range())
    };
    if let Some(other) = settings.extra_ports.iter().find(leads_there) {
        output::note(&format!("Warning: {other} still leads there; close it by its public port."));
    }
    Ok(())
}

fn remove(settings: &mut LoadBalancer, hole: PortRange) {
    settings.ports.retain(|&port| !hole.contains(Protocol::Tcp, port));
    let rest = |old: &PortRule| {
        old.range().without(&hole).into_iter().map(|part| old.narrowed_to(part)).collect_vec()
    };
    settings.extra_ports = settings.extra_ports.iter().flat_map(rest).collect();
}
