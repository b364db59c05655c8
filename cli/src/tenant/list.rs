//! `list`: one line for each use of an address, and for each hostname.

use std::time::Duration;

use anyhow::{Result, ensure};
use itertools::Itertools;
use kube::ResourceExt;
use mooring_api::{
    attachment::{EGRESS_PRIMARY, EndpointAttachment, LoadBalancer, OnGateway, ServingGateway},
    claim::IPAddressClaim,
    condition, egress,
    routed::Allocation,
};
use serde::Serialize;

use super::{endpoint, settings};
use crate::{
    cluster::Cluster,
    holding::{self, Holding, Inventory, key},
    output::{self, Output},
    progress::{self, Obstacle},
    selector::Selector,
};

const WATCH_EVERY: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(crate) struct List {
    /// Only this address or hostname, or the one with this name
    address: Option<Selector>,
    /// Go on, and print each row that changes
    #[arg(short, long)]
    watch: bool,
}

impl List {
    pub(crate) async fn run(self, cluster: &Cluster, all_namespaces: bool, output: Output) -> Result<()> {
        let namespace = Some(cluster.namespace()).filter(|_| !all_namespaces);
        let place = namespace.map_or("any namespace".into(), |name| format!("namespace {name}"));
        let inventory = Inventory::read(cluster, namespace).await?;
        let mut holdings = inventory.holdings();
        if let Some(address) = &self.address {
            holdings.retain(|holding| holding.answers_to(address));
            ensure!(!holdings.is_empty(), "nothing holds {address} in {place}");
        } else if holdings.is_empty() {
            if let Err(error) = cluster.list_in::<IPAddressClaim>(namespace).await {
                output::note(&format!("Warning: {error}"));
            }
            output::note(&format!("No addresses found in {place}."));
        }
        let mut shown = holdings.into_iter().map(Row::of).collect_vec();
        print_from(0, &shown, all_namespaces, output)?;
        if !self.watch {
            return Ok(());
        }
        let mut has_heading = !shown.is_empty();
        loop {
            tokio::time::sleep(WATCH_EVERY).await;
            let inventory = Inventory::read(cluster, namespace).await?;
            let is_asked =
                |holding: &Holding| self.address.as_ref().is_none_or(|address| holding.answers_to(address));
            let now = inventory.holdings().into_iter().filter(is_asked).map(Row::of).collect_vec();
            let changes = changes(&shown, &now);
            if !changes.is_empty() {
                let skipped = if has_heading { shown.len() + 1 } else { 0 };
                print_from(skipped, &[shown, changes].concat(), all_namespaces, output)?;
                has_heading = true;
            }
            shown = now;
        }
    }
}

fn changes(before: &[Row], now: &[Row]) -> Vec<Row> {
    let [earlier, present] =
        [before, now].map(|rows| rows.iter().into_group_map_by(|row| (&row.namespace, &row.name)));
    let is_new =
        |row: &&Row| earlier.get(&(&row.namespace, &row.name)).is_none_or(|rows| !rows.contains(row));
    let gone = before.iter().filter(|row| !present.contains_key(&(&row.namespace, &row.name)));
    now.iter()
        .filter(is_new)
        .cloned()
        .chain(gone.map(|row| Row { status: "Gone".into(), ..row.clone() }))
        .collect()
}

#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Row {
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) addresses: Vec<Allocation>,
    pub(crate) hostname: Option<String>,
    /// Where clients reach the hostname, once its Gateway has accepted it.
    pub(crate) url: Option<String>,
    pub(crate) gateway: Option<ServingGateway>,
    pub(crate) claim: Option<String>,
    pub(crate) class: Option<String>,
    pub(crate) attached_to: Option<String>,
    pub(crate) node: Option<String>,
    egress_primary: bool,
    /// `Attached`, `Reserved`, or the reason for neither.
    pub(crate) status: String,
    message: Option<String>,
    /// The table's column.
    admits: Option<String>,
    settings: Option<Member>,
}

/// An attachment's `loadBalancer` or `gateway`.
#[derive(Clone, PartialEq, Serialize)]
#[serde(untagged)]
enum Member {
    LoadBalancer(LoadBalancer),
    Gateway(OnGateway),
}

impl Member {
    fn of(EndpointAttachment { spec, .. }: &EndpointAttachment) -> Option<Self> {
        spec.load_balancer.clone().map(Self::LoadBalancer).or_else(|| spec.gateway.clone().map(Self::Gateway))
    }

    fn admits(&self, serving: Option<&ServingGateway>) -> String {
        match (self, serving) {
            (Self::LoadBalancer(settings), _) => admits(settings),
            (Self::Gateway(asked), None) => asked.protocol.to_string(),
            (Self::Gateway(asked), Some(it)) => {
                format!("{} via {}/{}", asked.protocol, it.namespace, it.name)
            }
        }
    }
}

impl Row {
    pub(crate) fn of(holding: Holding) -> Self {
        let Holding { claim, attachment, service } = holding;
        let namespace = key(holding.metadata()).0;
        let name = holding.name();
        let attached_to = attachment.map(|attachment| endpoint::title(&attachment.spec.application_ref));
        let attached_to = attached_to.or(holding.gateway().map(|name| format!("Gateway/{name}")));
        let attached_to = attached_to.or(service.map(|service| format!("Service/{}", service.name_any())));
        let (status, message) = match holding.obstacle().or_else(|| unserved(&holding)) {
            Some(Obstacle { reason, message }) => (reason, Some(message)),
            None if attached_to.is_some() => {
                ("Attached".into(), service.and_then(progress::of_guest).map(|it| it.message))
            }
            None => ("Reserved".into(), None),
        };
        let said = |text: Option<&String>| text.filter(|text| !text.is_empty()).cloned();
        let reported = attachment.and_then(|attachment| attachment.status.as_ref());
        let gateway = reported.and_then(|it| it.gateway.as_ref());
        let settings = attachment.and_then(Member::of);
        Self {
            namespace,
            name,
            addresses: holding.addresses(),
            hostname: holding.hostname().map(|it| it.to_string()),
            url: said(reported.map(|it| &it.url)),
            gateway: gateway.cloned(),
            claim: claim.map(ResourceExt::name_any),
            class: said(claim.and_then(|claim| Some(&claim.status.as_ref()?.class_name))),
            attached_to,
            node: said(reported.map(|it| &it.node_name)),
            egress_primary: service
                .is_some_and(|it| condition::is_true(progress::service_conditions(it), EGRESS_PRIMARY)),
            status,
            message,
            admits: settings.as_ref().map(|it| it.admits(gateway)),
            settings,
        }
    }

    /// What clients call.
    fn address(&self) -> String {
        self.url.clone().or(self.hostname.clone()).unwrap_or_else(|| self.addresses.iter().join(","))
    }

    fn egress(&self) -> String {
        match &self.settings {
            Some(Member::LoadBalancer(settings)) => {
                egress::describe(self.egress_primary, &settings.egress_for)
            }
            _ => egress::describe(self.egress_primary, &[]),
        }
    }
}

fn admits(settings: &LoadBalancer) -> String {
    let ports = match settings.method {
        None if settings.ports.is_empty() => "the Service's ports".into(),
        _ => settings::filter(settings).describe_ports(),
    };
    match &settings.source_ranges[..] {
        [] => ports,
        [only] => format!("{ports} from {only}"),
        several => format!("{ports} from {} ranges", several.len()),
    }
}

/// Why a Service shows no address, when no condition of its own says so.
fn unserved(holding: &Holding) -> Option<Obstacle> {
    holding.service.filter(|service| holding.hostname().is_none() && holding::shown(service).is_empty())?;
    let refusal = holding.association_obstacle();
    refusal.or(Some(Obstacle::pending("the Service shows no address; its events say why")))
}

pub(super) fn print<'a>(holdings: impl IntoIterator<Item = Holding<'a>>, output: Output) -> Result<()> {
    print_from(0, &holdings.into_iter().map(Row::of).collect_vec(), false, output)
}

/// The heading is line 0.
fn print_from(first_line: usize, rows: &[Row], with_namespace: bool, output: Output) -> Result<()> {
    let wide = output.is_wide();
    let text = |field: &Option<String>| field.clone().unwrap_or_default();
    output.show(&&rows[first_line.saturating_sub(1)..], || {
        if rows.is_empty() {
            return Ok(());
        }
        output::table_from(
            first_line,
            rows,
            &[
                ("NAMESPACE", with_namespace, &|row| row.namespace.clone()),
                ("NAME", true, &|row| row.name.clone()),
                ("ADDRESS", true, &Row::address),
                ("STATUS", true, &|row| row.status.clone()),
                ("ATTACHED TO", true, &|row| text(&row.attached_to)),
                ("EGRESS", true, &Row::egress),
                ("ADMITS", true, &|row| text(&row.admits)),
                ("CLAIM", wide, &|row| text(&row.claim)),
                ("CLASS", wide, &|row| text(&row.class)),
                ("NODE", wide, &|row| text(&row.node)),
                ("MESSAGE", wide, &|row| text(&row.message)),
            ],
        )
    })
}
