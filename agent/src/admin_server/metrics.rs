//! The agent's metrics. Traffic is counted by the kernel, and the meter reads it at each scrape.

use std::sync::Arc;

use anyhow::Result;
use itertools::Itertools;
use mooring_api::nat::NATNodeStatus;
use parking_lot::Mutex;
use prometheus::{
    Histogram, IntCounter, IntGaugeVec, Registry, exponential_buckets, histogram_opts, opts,
    register_int_counter_vec_with_registry, register_int_gauge_vec_with_registry,
};

use tokio::sync::watch::Receiver;

use crate::{
    datapath::{
        fastpath::{FlowTable, Object},
        flows::Losses,
        meter::{Account, Counts, Meter},
        netfilter::conntrack,
    },
    desired::Desired,
    plan::workload_tag,
};

#[derive(Clone)]
pub(crate) struct Metrics {
    node_name: String,
    pub(crate) programming: Histogram,
    pub(crate) errors: IntCounter,
    known: Arc<Mutex<Known>>,
    losses: Receiver<Losses>,
    meter: Arc<Meter>,
}

/// What the metrics need that cannot be read from the kernel.
#[derive(Clone, Default)]
struct Known {
    node: Option<NATNodeStatus>,
    desired: Arc<Desired>,
}

impl Metrics {
    pub(crate) fn new(node_name: &str, losses: Receiver<Losses>, meter: Arc<Meter>) -> Result<Self> {
        Ok(Self {
            node_name: node_name.into(),
            programming: Histogram::with_opts(histogram_opts!(
                "mooring_agent_program_duration_seconds",
                "How long each reconcile that changed the kernel took.",
                exponential_buckets(0.005, 2.0, 13)?
            ))?,
            errors: IntCounter::new(
                "mooring_agent_errors_total",
                "Readings and changes that the kernel refused.",
            )?,
            known: Arc::default(),
            losses,
            meter,
        })
    }

    pub(crate) fn set_node(&self, status: NATNodeStatus) {
        self.known.lock().node = Some(status);
    }

    pub(crate) fn set_desired(&self, desired: Arc<Desired>) {
        self.known.lock().desired = desired;
    }

    pub(crate) fn gather(&self) -> Result<Registry> {
        let Known { node, desired } = self.known.lock().clone();
        let registry = Registry::new_custom(None, Some([("node".into(), self.node_name.clone())].into()))?;
        registry.register(Box::new(self.programming.clone()))?;
        registry.register(Box::new(self.errors.clone()))?;
        describe_traffic(&registry, &self.meter.scrape()?)?;
        if let Some(node) = node {
            describe_node(&registry, &node)?;
        }
        describe_flow_tables(&registry)?;
        describe_losses(&registry, &self.losses.borrow().clone(), &desired)?;
        Ok(registry)
    }
}

fn describe_traffic(registry: &Registry, accounts: &[Account]) -> Result<()> {
    let counter = |name, help, labels: &[&str]| {
        let labels = [&["address", "namespace", "workload", "since"], labels].concat();
        register_int_counter_vec_with_registry!(opts!(name, help), &labels, registry)
    };
    let way = ["direction", "scope"];
    let bytes = counter("mooring_address_bytes_total", "Bytes forwarded, from the IP header on.", &way)?;
    let packets = counter("mooring_address_packets_total", "Packets forwarded.", &way)?;
    let drops = counter("mooring_address_drops_total", "Packets dropped.", &["reason"])?;
    for Account { holder, since, total, .. } in accounts {
        let (address, since) = (holder.address.to_string(), since.to_string());
        let own: [&str; 4] = [&address, &holder.namespace, &holder.workload, &since];
        for (way, traffic) in Counts::WAYS.iter().zip(total.traffic) {
            let labels = [&own[..], way].concat();
            bytes.with_label_values(&labels).inc_by(traffic.bytes);
            packets.with_label_values(&labels).inc_by(traffic.packets);
        }
        for (reason, &count) in &total.drops {
            drops.with_label_values(&[&own[..], &[reason]].concat()).inc_by(count);
        }
    }
    Ok(())
}

fn describe_losses(registry: &Registry, losses: &Losses, desired: &Desired) -> Result<()> {
    let options = opts!("mooring_workload_flows_lost_total", "Flows evicted or refused for want of a share.");
    let lost = register_int_counter_vec_with_registry!(options, &["namespace", "workload"], registry)?;
    // After a restore of etcd, a workload may have a kept NATMap beside the cluster's.
    let workloads = desired.maps.values().map(|map| &map.spec.workload).unique_by(|&it| workload_tag(it));
    // From zero, or Prometheus would see no increase at the first loss.
    for workload in workloads {
        let total = losses.totals.get(&workload_tag(workload)).copied().unwrap_or(0);
        lost.with_label_values(&[&workload.namespace, &workload.name]).inc_by(total);
    }
    Ok(())
}

fn gauge(registry: &Registry, name: &str, help: &str, labels: &[&str]) -> Result<IntGaugeVec> {
    Ok(register_int_gauge_vec_with_registry!(opts!(name, help), labels, registry)?)
}

fn describe_node(registry: &Registry, node: &NATNodeStatus) -> Result<()> {
    let labels = ["version", "datapath"];
    gauge(registry, "mooring_agent_info", "The agent's version and datapath.", &labels)?
        .with_label_values(&[&node.version, &node.datapath.to_string()])
        .set(1);
    for (name, help, value) in [
        ("mooring_agent_addresses", "Addresses that the node serves.", node.addresses),
        ("mooring_agent_max_addresses", "Addresses that it can serve.", node.max_addresses),
    ] {
        gauge(registry, name, help, &[])?.with_label_values::<&str>(&[]).set(value.into());
    }
    let problems = gauge(registry, "mooring_agent_problems", "Problems on the node's NATNode.", &["reason"])?;
    node.problems.iter().for_each(|problem| problems.with_label_values(&[&problem.reason]).inc());
    Ok(())
}

fn describe_flow_tables(registry: &Registry) -> Result<()> {
    let used = gauge(registry, "mooring_agent_flows", "Entries in each flow table.", &["table"])?;
    let capacity = gauge(registry, "mooring_agent_max_flows", "The size of each flow table.", &["table"])?;
    let conntrack = conntrack::usage().map(|(used, size)| ("conntrack", used, size));
    // The nftables datapath has no such table.
    let in_ebpf = FlowTable::open(Object::FastPath).into_iter().flat_map(|table| {
        let parts = ["confirmed", "transient"].into_iter().zip(table.usage());
        parts.map(move |(name, used)| (name, used as u32, table.max_flows()))
    });
    let routed = FlowTable::open(Object::Routed).ok();
    let routed = routed.map(|table| ("routed", table.usage().iter().sum::<u64>() as u32, table.max_flows()));
    for (table, entries, size) in in_ebpf.chain(routed).chain(conntrack) {
        used.with_label_values(&[table]).set(i64::from(entries));
        capacity.with_label_values(&[table]).set(i64::from(size));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::fixtures::map;

    #[test]
    fn a_workload_with_two_natmaps_has_its_lost_flows_counted_once() {
        let map = Arc::new(map("a", "10.244.0.5", []));
        let losses = Losses { totals: [(workload_tag(&map.spec.workload), 7)].into(), ..Losses::default() };
        let maps = ["a", "a*"].map(|name| (name.to_owned(), map.clone())).into();
        let registry = Registry::new();
        describe_losses(&registry, &losses, &Desired { maps, ..Desired::default() }).unwrap();
        let text = prometheus::TextEncoder::new().encode_to_string(&registry.gather()).unwrap();
        assert!(text.ends_with("} 7\n"), "{text}");
    }
}
