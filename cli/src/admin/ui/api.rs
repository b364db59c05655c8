//! The data behind each view. `cli/web/src/types.d.ts` has its shapes, which only the page may rely on.

use std::cell::RefCell;

use itertools::Itertools;
use kube::ResourceExt;
use mooring_api::routed::Allocation;
use serde_json::{Value, json};

use super::{
    address, history,
    meter::Meter,
    nodes, preview,
    query::{Page, Query},
    refusal::Refusal,
    search::Search,
    snapshot::{Extent, Row, Scope, Snapshot, Snapshots, State},
};
use crate::{
    admin::{agents::Agents, drift},
    cluster::{self, Cluster},
};

const ROWS_ON_A_PAGE: usize = 50;
/// How many failing addresses, and how many problems of nodes, the overview names.
const NAMED: usize = 8;

pub(super) struct Api<'a> {
    scope: Scope,
    snapshots: Snapshots,
    cluster: &'a Cluster,
    agents: Agents<'a>,
    meter: RefCell<Meter>,
}

impl<'a> Api<'a> {
    pub(super) fn new(cluster: &'a Cluster, scope: Scope, snapshots: Snapshots) -> Self {
        Self { scope, snapshots, cluster, agents: Agents::new(cluster), meter: RefCell::default() }
    }

    pub(super) async fn answer(&self, path: &str, query: &Query) -> Result<Value, Refusal> {
        let Self { scope, snapshots, cluster, agents, meter } = self;
        let tenant = (*scope == Scope::Namespace).then(|| cluster.namespace());
        let kernels = nodes::Kernels { cluster, agents, meter };
        match path {
            "/api/session" => Ok(json!({ "server": cluster.config.cluster_url.host(), "tenant": tenant })),
            "/api/overview" => Ok(overview(&*snapshots.get().await?)),
            "/api/addresses" => {
                let snapshot = snapshots.get().await?;
                match query.text("q").parse() {
                    Ok(address) if snapshot.extent == Extent::FewRows => {
                        let found =
                            preview::of_records(cluster, &preview::record(cluster, address).await?).await?;
                        addresses(&Snapshot::partial(&found, Extent::FewRows), query)
                    }
                    _ => addresses(&snapshot, query),
                }
            }
            "/api/address" => {
                let snapshot = snapshots.get().await?;
                let view = address::view(&kernels, *scope, &snapshot, query).await?;
                if snapshot.extent != Extent::Whole && view["row"].is_null() {
                    // Only the lists can show that nobody has it.
                    return address::view(&kernels, *scope, &*snapshots.get_whole().await?, query).await;
                }
                Ok(view)
            }
            "/api/history" => history::view(cluster, query).await,
            "/api/nodes" | "/api/node" if tenant.is_some() => {
                Err(Refusal::Forbidden("only an admin may look into nodes".into()))
            }
            "/api/nodes" => kernels.all(query).await,
            "/api/node" => kernels.one(query).await,
            _ => Err(Refusal::not_found("there is no such page")),
        }
    }
}

fn overview(snapshot: &Snapshot) -> Value {
    let Snapshot { read_at, rows, classes, allowances, nodes, .. } = snapshot;
    let failing = rows.iter().filter(|row| row.state == State::Failing);
    let problems = nodes.iter().flat_map(|node| {
        node.status.iter().flat_map(|report| drift::problems(&node.name_any(), report).collect_vec())
    });
    json!({
        "readAt": read_at,
        "isPreview": snapshot.extent != Extent::Whole,
        "counts": rows.iter().counts_by(|row| row.state),
        "classes": classes,
        "allowances": allowances,
        "failing": Page::of(failing.collect(), 1, NAMED),
        "nodes": nodes.len(),
        "problems": Page::of(problems.collect(), 1, NAMED),
    })
}

#[derive(Clone, Copy, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
enum Column {
    Address,
    Name,
    Status,
    Target,
    Class,
    Node,
}

#[derive(Clone, Copy, PartialEq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
enum Order {
    Ascending,
    Descending,
}

fn addresses(snapshot: &Snapshot, query: &Query) -> Result<Value, Refusal> {
    let search = Search::parse(query.text("q"));
    let namespace = query.read("namespace", cluster::name)?;
    let class = query.read("class", cluster::name)?;
    let state = query.choice::<State>("state")?;
    let is_wanted = |Row { listed, words, reached_at, .. }: &&Row| {
        namespace.as_ref().is_none_or(|it| *it == listed.namespace)
            && (class.is_none() || class == listed.class)
            && search.matches(reached_at, words)
    };
    let mut rows = snapshot.rows.iter().filter(is_wanted).collect_vec();
    let counts = rows.iter().counts_by(|row| row.state);
    rows.retain(|row| state.is_none_or(|state| state == row.state));
    match query.choice("sort")?.unwrap_or(Column::Address) {
        Column::Address => {}
        Column::Name => rows.sort_by_key(|&row| (&row.listed.namespace, &row.listed.name)),
        Column::Status => rows.sort_by_key(|&row| &row.listed.status),
        Column::Target => rows.sort_by_key(|&row| &row.listed.attached_to),
        Column::Class => rows.sort_by_key(|&row| &row.listed.class),
        Column::Node => rows.sort_by_key(|&row| &row.listed.node),
    }
    if query.choice("order")? == Some(Order::Descending) {
        rows.reverse();
    }
    let classes = snapshot.rows.iter().filter_map(|row| row.listed.class.as_ref()).unique().sorted();
    Ok(json!({
        "readAt": snapshot.read_at,
        "isPreview": snapshot.extent == Extent::FewRows,
        "all": snapshot.rows.len(),
        "counts": counts,
        "classes": classes.collect_vec(),
        "asked": query.text("q").parse::<Allocation>().ok(),
        "table": query.page(rows, ROWS_ON_A_PAGE)?,
    }))
}
