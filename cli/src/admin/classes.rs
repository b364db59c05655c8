//! `classes`: how much of each class is in use.

use std::{collections::HashMap, net::IpAddr};

use anyhow::Result;
use ipnet::IpNet;
use itertools::Itertools;
use kube::ResourceExt;
use mooring_api::{
    Family,
    address::{AddressPhase, IPAddress},
    block::Block,
    claim::{ClaimPhase, IPAddressClaim},
    class::{ACCEPTED, Delivery, IPAddressClass},
    keys::{BUILT_IN_PROVISIONER, CILIUM_PROVISIONER, METALLB_PROVISIONER, annotation},
    pool::{CiliumLoadBalancerIPPool, IPAddressPool, Pool},
    routed::Allocation,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    cluster::{Cluster, Kind},
    holding::if_installed,
    output::{self, Output},
    progress::{self, Obstacle},
};

/// A class with its ranges, which are unknown if someone else's provisioner serves it.
pub(super) struct Class {
    pub(super) object: IPAddressClass,
    blocks: Vec<Block>,
    /// The same before `exclude`.
    pub(super) listed: Vec<Block>,
    prefix_length: Option<u8>,
}

impl Class {
    pub(super) async fn read_all(cluster: &Cluster) -> Result<Vec<Self>> {
        let classes: Vec<IPAddressClass> = cluster.list().await?;
        let mut pools = read_pools::<IPAddressPool>(cluster, &classes, METALLB_PROVISIONER).await;
        pools.extend(read_pools::<CiliumLoadBalancerIPPool>(cluster, &classes, CILIUM_PROVISIONER).await);
        Ok(classes.into_iter().map(|class| Self::new(class, &pools)).collect())
    }

    pub(super) fn new(object: IPAddressClass, pools: &Pools) -> Self {
        let parameters = &object.spec.parameters;
        let provisioner = object.spec.provisioner.as_str();
        if let Some(pool) = pool_of(&object).and_then(|id| pools.get(&id)) {
            return Self {
                object,
                blocks: pool.blocks.clone(),
                listed: pool.blocks.clone(),
                prefix_length: None,
            };
        }
        let written = parameters
            .get("addresses")
            .filter(|_| [BUILT_IN_PROVISIONER, METALLB_PROVISIONER].contains(&provisioner));
        let written = written.and_then(Value::as_array).into_iter().flatten();
        let mut blocks = written.filter_map(|text| text.as_str()?.parse().ok()).collect_vec();
        let mode = parameters.get("announce").and_then(Value::as_str).unwrap_or("L2");
        if provisioner == BUILT_IN_PROVISIONER && mode.trim().eq_ignore_ascii_case("L2") {
            blocks.iter_mut().for_each(Block::keep_back_router_anycast);
        }
        let length = parameters.get("ipv6PrefixLength").and_then(Value::as_u64);
        let prefix_length = length.and_then(|length| u8::try_from(length).ok());
        if let Some(length) = prefix_length {
            blocks.retain_mut(|block| block.cut_into_prefixes(length).is_ok());
        }
        let exclude = parameters.get("exclude").and_then(|list| Vec::<String>::deserialize(list).ok());
        // The class's status tells of a wrong entry.
        let left = Block::exclude(&blocks, &exclude.unwrap_or_default()).unwrap_or_else(|_| blocks.clone());
        Self { object, blocks: left, listed: blocks, prefix_length }
    }

    pub(super) fn holds(&self, address: IpAddr) -> bool {
        self.blocks.iter().any(|block| block.range.contains(address))
    }

    pub(super) fn excludes(&self, address: IpAddr) -> bool {
        !self.holds(address) && self.listed.iter().any(|block| block.range.contains(address))
    }

    /// The address, or the prefix that the class would give out with it inside.
    pub(super) fn allocation_around(&self, address: IpAddr) -> Allocation {
        let prefix = self.prefix_length.and_then(|length| IpNet::new(address, length).ok());
        Allocation::new(prefix.map_or(address, |it| it.network()), self.prefix_length)
    }

    pub(super) fn is_default(&self) -> bool {
        let value = self.object.annotations().get(annotation::DEFAULT_CLASS);
        value.is_some_and(|it| it.trim().eq_ignore_ascii_case("true"))
    }

    pub(super) fn obstacle(&self) -> Option<Obstacle> {
        let conditions = self.object.status.as_ref().map_or(&[][..], |status| &status.conditions);
        progress::first_failing(conditions, &[ACCEPTED], self.object.metadata.generation)
    }
}

/// Pools, by the provisioner that draws on them and their name.
type Pools = HashMap<(String, String), Pool>;

fn pool_of(class: &IPAddressClass) -> Option<(String, String)> {
    let name = class.spec.parameters.get("pool")?.as_str()?;
    Some((class.spec.provisioner.clone(), name.trim().to_lowercase()))
}

/// Reads nothing unless a class of `provisioner` names a pool.
async fn read_pools<K: Kind + Into<Pool>>(
    cluster: &Cluster,
    classes: &[IPAddressClass],
    provisioner: &str,
) -> Pools {
    if !classes.iter().filter_map(pool_of).any(|(of, _)| of == provisioner) {
        return Pools::new();
    }
    let pools = if_installed(cluster.list::<K>().await).unwrap_or_else(|error| {
        output::note(&format!("Warning: cannot read the {}s: {error}", K::kind(&())));
        Vec::new()
    });
    pools.into_iter().map(|pool| ((provisioner.into(), pool.name_any()), pool.into())).collect()
}

/// The use of one family of one class.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Usage {
    pub(super) class: String,
    is_default: bool,
    #[serde(skip_serializing_if = "Delivery::is_translated")]
    delivery: Delivery,
    pub(super) family: Family,
    ranges: Vec<String>,
    /// Absent when the ranges are unknown. Stops at the largest 64-bit number.
    pub(super) size: Option<u64>,
    attached: usize,
    idle: usize,
    pub(super) released: usize,
    pub(super) free: Option<u64>,
    /// Claims that have no address yet.
    waiting: usize,
    /// `Accepted`, or the reason why not.
    status: String,
}

pub(super) fn usage(class: &Class, addresses: &[IPAddress], claims: &[IPAddressClaim]) -> Vec<Usage> {
    let name = class.object.name_any();
    let own = addresses.iter().filter(|address| address.spec.class_name == name);
    let own = own.filter_map(|address| Some((address.allocation()?.first(), address))).collect_vec();
    let pending = claims.iter().filter(|claim| {
        claim.status.as_ref().is_some_and(|it| it.class_name == name && it.phase == Some(ClaimPhase::Pending))
    });
    let of_family = |family: Family| {
        let blocks =
            class.blocks.iter().filter(|block| block.range.family() == family).cloned().collect_vec();
        let held =
            own.iter().filter(|(ip, address)| Family::of(*ip) == family && address.spec.claim_ref.is_some());
        let statuses =
            held.clone().map(|(_, address)| address.status.clone().unwrap_or_default()).collect_vec();
        let released = statuses.iter().filter(|status| status.phase == Some(AddressPhase::Released)).count();
        let attached = statuses.iter().filter(|status| status.associated_to.is_some()).count();
        let taken = held.filter(|(ip, _)| blocks.iter().any(|block| block.gives(*ip))).count();
        let size = (!class.blocks.is_empty())
            .then(|| u64::try_from(Block::size(&blocks, family)).unwrap_or(u64::MAX));
        Usage {
            class: name.clone(),
            is_default: class.is_default(),
            delivery: class.object.spec.delivery,
            family,
            ranges: blocks.iter().map(|block| block.range.to_string()).collect(),
            size,
            attached,
            idle: statuses.len().saturating_sub(attached + released),
            released,
            free: size.map(|size| size.saturating_sub(taken as u64)),
            waiting: pending.clone().filter(|claim| claim.spec.family.families().contains(&family)).count(),
            status: class.obstacle().map_or(ACCEPTED.into(), |obstacle| obstacle.reason),
        }
    };
    let [v4, v6] = Family::ALL.map(of_family);
    let is_used = |it: &Usage| !it.ranges.is_empty() || it.attached + it.idle + it.released + it.waiting > 0;
    match (is_used(&v4), is_used(&v6)) {
        (true, true) => vec![v4, v6],
        (false, true) => vec![v6],
        (_, false) => vec![v4],
    }
}

pub(crate) async fn classes(cluster: &Cluster, output: Output) -> Result<()> {
    let (classes, addresses, claims) =
        tokio::try_join!(Class::read_all(cluster), cluster.list(), cluster.list())?;
    let rows = classes.iter().flat_map(|class| usage(class, &addresses, &claims)).collect_vec();
    let number = |number: Option<u64>| match number {
        Some(number) if number > u32::MAX.into() => "plenty".into(),
        number => number.map(|number| number.to_string()).unwrap_or_default(),
    };
    let has_routed = rows.iter().any(|row| row.delivery.is_routed());
    output.show(&rows, || {
        if rows.is_empty() {
            output::note("No classes found.");
            return Ok(());
        }
        output::table(
            &rows,
            &[
                ("CLASS", true, &|row| {
                    format!("{}{}", row.class, if row.is_default { " (default)" } else { "" })
                }),
                ("DELIVERY", has_routed || output.is_wide(), &|row| row.delivery.to_string()),
                ("FAMILY", true, &|row| row.family.to_string()),
                ("SIZE", true, &|row| number(row.size)),
                ("ATTACHED", true, &|row| row.attached.to_string()),
                ("IDLE", true, &|row| row.idle.to_string()),
                ("RELEASED", true, &|row| row.released.to_string()),
                ("FREE", true, &|row| number(row.free)),
                ("WAITING", true, &|row| row.waiting.to_string()),
                ("STATUS", true, &|row| row.status.clone()),
                ("RANGES", output.is_wide(), &|row| row.ranges.join(",")),
            ],
        )
    })
}
