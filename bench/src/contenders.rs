//! Nodes that each serve one VM's public addresses in their own way.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use itertools::Itertools;
use lab::{
    Guest, Lab, Node, Part,
    fakes::{cozy_proxy, placement},
    network::addresses::{CROWD, Dual, GUEST_HELD, GUEST_PREFIXES, OUTSIDE, PUBLIC},
    traffic::Transport,
};
use mooring_api::{
    Family,
    class::Delivery,
    filter::{Filter, Method, PortRange, Protocol},
    nat::{Announce, Entry},
};

use super::{Measurement, Series, limit};

pub(crate) const CLIENT_PORT: u16 = 5000;
pub(crate) const VM_PORT: u16 = 9;

#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
pub(crate) enum Way {
    #[strum(serialize = "Mooring")]
    Ebpf,
    #[strum(serialize = "Mooring on nftables")]
    Nftables,
    /// The VM holds an IPv4 address and a /64 itself.
    #[strum(serialize = "Mooring, routed")]
    Routed,
    /// The eBPF datapath less its nftables rules, to show what each half costs.
    #[strum(serialize = "only our programs")]
    ProgramsOnly,
    #[strum(serialize = "only our rules")]
    RulesOnly,
    /// Programs that do nothing but rewrite and redirect.
    #[strum(serialize = "the limit")]
    Limit,
    #[strum(serialize = "cozy-proxy")]
    CozyProxy,
    #[strum(serialize = "conntrack NAT")]
    ConntrackNat,
    /// No rules and no translation: the pod IP itself is routed.
    #[strum(serialize = "bare forwarding")]
    Bare,
    /// Only what the CNI brings.
    #[strum(serialize = "without Mooring")]
    Plain,
}

/// What the measured address allows.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Offer {
    /// Everything, as the VM's only address.
    WholeIp,
    /// A port list and source ranges, beside another address that is the primary.
    Filtered,
}

pub(crate) struct Contender<'a> {
    pub(crate) way: Way,
    pub(crate) node: &'a Node,
    pub(crate) vm: Guest,
    /// What the client sees the VM as.
    pub(crate) public: Dual<IpAddr>,
    /// The programs of [`Way::Limit`], which last as long as this.
    pub(crate) programs: Option<aya::Ebpf>,
}

/// Starts a lab with one node for each of `ways`, and hands them to `work`.
pub(crate) async fn contest<T>(
    ways: &[Way],
    offer: Offer,
    work: impl AsyncFnOnce(&Lab, Vec<Contender>) -> Result<T>,
) -> Result<T> {
    let builder =
        Lab::builder().without_cni_daemon().nodes(ways.len() as u8).without_controller().without_agents();
    let builder = builder.without_cozystack().without_controller_manager();
    builder
        .run(async |lab| {
            lab.publish_ranges().await?;
            let mut contenders = Vec::new();
            for (node, &way) in lab.nodes().iter().zip(ways) {
                contenders.push(Contender::new(lab, node, way, offer).await?);
            }
            work(lab, contenders).await
        })
        .await
}

impl<'a> Contender<'a> {
    async fn new(lab: &'a Lab, node: &'a Node, way: Way, offer: Offer) -> Result<Self> {
        let vm = lab.pod(&format!("bench/on-{}", node.name()), node.name(), &[]).await?;
        let public = match way {
            Way::Bare => vm.addresses,
            Way::Routed => Dual { v6: GUEST_PREFIXES, ..GUEST_HELD }.host(node.number.into()),
            _ => PUBLIC.host(node.number.into()),
        };
        let mut contender = Self { way, node, vm, public, programs: None };
        for family in Family::ALL {
            let (public, backend) = (public.of(family), contender.vm.addresses.of(family));
            lab.router().ip(&format!("route add {public} via {}", node.addresses().of(family)))?;
            match way {
                Way::CozyProxy => drop(node.nft(&cozy_proxy::ruleset(family, &[(public, backend)]))?),
                Way::ConntrackNat => drop(node.nft(&conntrack_nat(public, backend, offer))?),
                _ => {}
            }
        }
        match way {
            Way::Bare => drop(node.nft("flush ruleset\n")?),
            Way::Limit => contender.programs = Some(limit::attach(lab, node, &contender.vm, public)?),
            Way::Ebpf | Way::Nftables => contender.start_agent(lab, offer).await?,
            Way::Routed => contender.route_addresses(lab).await?,
            Way::ProgramsOnly | Way::RulesOnly => {
                contender.start_agent(lab, offer).await?;
                lab.stop(&Part::agent(node.name()))?;
                match way {
                    Way::RulesOnly => node.sh("rm -r /sys/fs/bpf/mooring")?,
                    _ => node.nft("delete table ip mooring\ndelete table ip6 mooring\n")?,
                };
            }
            _ => {}
        }
        Ok(contender)
    }

    async fn start_agent(&self, lab: &Lab, offer: Offer) -> Result<()> {
        if self.way == Way::Nftables {
            // A chain with one of Calico's names, on no hook, has `auto` choose nftables.
            self.node.nft("add table ip filter\nadd chain ip filter cali-FORWARD\n")?;
        }
        lab.start(&Part::agent(self.node.name())).await?;
        let entries = match offer {
            Offer::WholeIp => self.public.both().map(placement::primary).into(),
            Offer::Filtered => {
                let primaries = PUBLIC.host(100 + u32::from(self.node.number)).both().map(placement::primary);
                let filtered = |address| Entry { filter: filter(address), ..placement::secondary(address) };
                [primaries, self.public.both().map(filtered)].concat()
            }
        };
        lab.program(&self.vm, &entries).await
    }

    async fn route_addresses(&self, lab: &Lab) -> Result<()> {
        lab.publish_routed_ranges().await?;
        lab.start(&Part::agent(self.node.name())).await?;
        let routed = |address| Entry { delivery: Delivery::Routed, ..placement::secondary(address) };
        let prefix =
            Entry { prefix_length: Some(64), announce: Announce::None, ..routed(GUEST_PREFIXES.addr()) };
        lab.program(&self.vm, &[routed(self.public.v4), prefix]).await?;
        self.public.both().into_iter().try_for_each(|address| self.vm.hold(address).map(drop))
    }

    /// What the VM's sockets bind.
    pub(crate) fn backend(&self) -> Dual<IpAddr> {
        if self.way == Way::Routed { self.public } else { self.vm.addresses }
    }

    /// Opens the measured flow for real, which also fills the neighbour caches.
    pub(crate) async fn establish(&self, lab: &Lab, family: Family) -> Result<()> {
        let (client, vm) = (lab.client_end(family), self.vm.at(self.backend().of(family)));
        let is_masqueraded = self.public.of(family) == self.node.addresses().of(family);
        let (opener, from, answerer, to) = match is_masqueraded {
            true => (&vm, VM_PORT, &client, SocketAddr::new(client.ip, CLIENT_PORT)),
            false => (&client, CLIENT_PORT, &vm, SocketAddr::new(self.public.of(family), VM_PORT)),
        };
        let server = answerer.serve(&[to.port()])?;
        opener.call_from(from, Transport::Udp, to).await?.echo(1).await?;
        server.stop().await;
        Ok(())
    }
}

/// Eight ports and two source ranges.
fn filter(address: IpAddr) -> Filter {
    let ports = [VM_PORT, 22, 80, 443].into_iter().cartesian_product([Protocol::Tcp, Protocol::Udp]);
    Filter {
        rules: Vec::new(),
        method: Method::PortList,
        ports: ports.map(|(port, protocol)| PortRange::new(protocol, port, port)).collect(),
        allow_icmp: false,
        source_ranges: [OUTSIDE, CROWD].map(|range| range.of(Family::of(address))).into(),
    }
}

/// The least that conntrack needs: a map each way, and a filter that only a flow's first packet meets.
fn conntrack_nat(public: IpAddr, backend: IpAddr, offer: Offer) -> String {
    let ip = if public.is_ipv4() { "ip" } else { "ip6" };
    let Filter { ports, source_ranges, .. } = filter(public);
    let ports = ports.iter().map(|range| format!("{} . {}", range.protocol.number(), range.port)).join(", ");
    let sources = source_ranges.iter().join(", ");
    let allowed = match offer {
        Offer::WholeIp => String::new(),
        Offer::Filtered => format!("{ip} saddr {{ {sources} }} meta l4proto . th dport {{ {ports} }}"),
    };
    format!(
        "table {ip} nat {{
            chain arriving {{
                type nat hook prerouting priority dstnat
                {allowed} dnat to {ip} daddr map {{ {public} : {backend} }}
            }}
            chain leaving {{
                type nat hook postrouting priority 90
                snat to {ip} saddr map {{ {backend} : {public} }}
            }}
        }}\n"
    )
}

/// Takes one sample of each of `count` contestants in each round, with a different one first,
/// after a round to warm up.
pub(crate) fn in_turns(
    count: usize,
    rounds: usize,
    mut sample: impl FnMut(usize) -> Result<f64>,
) -> Result<Vec<Vec<f64>>> {
    (0..count).try_for_each(|turn| sample(turn).map(drop))?;
    let mut samples = vec![Vec::new(); count];
    for round in 0..rounds {
        for turn in (round..round + count).map(|turn| turn % count) {
            samples[turn].push(sample(turn)?);
        }
    }
    Ok(samples)
}

/// The first of `ways` is ours, `baselines` counts the baselines after it, and the rest are references.
pub(crate) fn measurement(
    variant: String,
    ways: &[Way],
    baselines: usize,
    samples: Vec<Vec<f64>>,
) -> Measurement {
    let mut series = ways.iter().zip(samples).map(|(way, samples)| Series { name: way.into(), samples });
    Measurement {
        variant,
        ours: series.next().map(|ours| ours.samples).unwrap_or_default(),
        baselines: series.by_ref().take(baselines).collect(),
        references: series.collect(),
        floor: Vec::new(),
    }
}
