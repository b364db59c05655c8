//! Answers kubectl's completion, which runs this program under the name `kubectl_complete-mooring`.

use std::{env, iter, path::Path, time::Duration};

use anyhow::Result;
use clap::{Arg, Command, CommandFactory, FromArgMatches};
use itertools::Itertools;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, ResourceExt};
use mooring_api::nat::NATNode;

use crate::{
    Arguments,
    cluster::{Cluster, Connection, Kind},
    holding::{Holding, Inventory},
    output,
    tenant::Endpoint,
};

const TIMEOUT: Duration = Duration::from_secs(3);
/// Tells the shell not to offer file names.
const NO_FILES: &str = ":4";

/// The words after `kubectl mooring`, if this run is to complete the last of them.
pub(crate) fn request() -> Option<Vec<String>> {
    let mut words = env::args_os().map(|word| word.to_string_lossy().into_owned());
    (Path::new(&words.next()?).file_stem()? == "kubectl_complete-mooring").then(|| words.collect())
}

pub(crate) async fn answer(words: &[String]) -> Result<()> {
    let (partial, typed) = words.split_last().map_or(("", words), |(last, typed)| (last, typed));
    let mut root = Arguments::command().ignore_errors(true);
    let matches = root.try_get_matches_from_mut(iter::once(&String::new()).chain(typed)).unwrap_or_default();
    root.build();
    let command = matches.subcommand_name().and_then(|name| root.find_subcommand(name)).unwrap_or(&root);

    let candidates = match awaiting_value(command, typed.last()) {
        None if partial.starts_with('-') => {
            command.get_arguments().filter_map(|flag| Some(format!("--{}", flag.get_long()?))).collect()
        }
        None if command.has_subcommands() => {
            command.get_subcommands().map(|it| it.get_name().into()).collect()
        }
        flag => match flag.or(command.get_positionals().next()) {
            Some(argument) => values(argument, Connection::from_arg_matches(&matches).ok()).await,
            None => Vec::new(),
        },
    };
    candidates.iter().filter(|it| it.starts_with(partial)).unique().try_for_each(|it| output::line(it))?;
    output::line(NO_FILES)
}

fn awaiting_value<'a>(command: &'a Command, last: Option<&String>) -> Option<&'a Arg> {
    command
        .get_arguments()
        .filter(|flag| flag.get_action().takes_values() && !flag.is_require_equals_set())
        .find(|flag| {
            let spellings =
                [flag.get_long().map(|it| format!("--{it}")), flag.get_short().map(|it| format!("-{it}"))];
            spellings.iter().flatten().any(|spelling| Some(spelling) == last)
        })
}

/// A cluster that is slow or closed to us just has nothing to offer.
async fn values(argument: &Arg, connection: Option<Connection>) -> Vec<String> {
    let fixed = argument.get_possible_values().iter().map(|value| value.get_name().into()).collect_vec();
    let Some(connection) = connection.filter(|_| fixed.is_empty()) else { return fixed };
    let names = async { names(argument.get_id().as_str(), &connection.open().await?).await };
    tokio::time::timeout(TIMEOUT, names).await.ok().and_then(Result::ok).unwrap_or_default()
}

async fn names(argument: &str, cluster: &Cluster) -> Result<Vec<String>> {
    let inventory = || Inventory::read(cluster, Some(cluster.namespace()));
    Ok(match argument {
        "address" => inventory().await?.holdings().iter().map(Holding::name).collect(),
        "guest" => {
            let inventory = inventory().await?;
            let routed = inventory.holdings().into_iter().filter(Holding::is_routed);
            routed
                .map(|it| it.attachment.map_or(it.name(), |it| it.spec.application_ref.name.clone()))
                .collect()
        }
        "to" => {
            let services = inventory().await?.services;
            services.iter().filter_map(Endpoint::of).map(|it| it.application.name).collect()
        }
        "namespace" | "from_namespace" | "to_namespace" => names_of::<Namespace>(cluster).await?,
        "node" => names_of::<NATNode>(cluster).await?,
        _ => Vec::new(),
    })
}

async fn names_of<K: Kind>(cluster: &Cluster) -> Result<Vec<String>> {
    let listed = Api::<K>::all(cluster.client.clone()).list_metadata(&Default::default()).await?;
    Ok(listed.iter().map(ResourceExt::name_any).collect())
}
