//! One case's share of a lab: its own namespace, workloads and addresses.

use std::{
    cell::RefCell,
    collections::{BTreeMap, btree_map},
    net::IpAddr,
    ops::Deref,
    rc::Rc,
    sync::atomic::{AtomicU32, Ordering},
};

use anyhow::{Context, Result};
use ipnet::IpNet;
use lab::{
    Cluster, Cni, Guest, Lab, Node, Part,
    cluster::objects,
    fakes::placement,
    network::addresses::{CROWD, Dual, GUEST_HELD, PODS, PUBLIC},
    traffic::{End, Server},
};
use mooring_api::{
    Family,
    class::Delivery,
    filter::{Filter, Method, PortRange, Protocol},
    inspect::Mapping,
    nat::{Datapath, Entry},
};
use serde_json::{Value, json};

use crate::harness::Venue;

/// Every workload and outsider listens on both ports, and [`listed`] allows only the first.
pub(crate) const OPEN: u16 = 80;
pub(crate) const UNLISTED: u16 = 81;

#[derive(Default)]
pub(crate) struct Serial(AtomicU32);

impl Serial {
    pub(crate) fn next(&self) -> u32 {
        self.0.fetch_add(1, Ordering::Relaxed)
    }
}

/// What keeps the cases of one lab apart.
#[derive(Default)]
pub(crate) struct Serials {
    pub(crate) nodes: Serial,
    names: Serial,
    outsiders: Serial,
    pub(crate) prefixes: Serial,
    pub(crate) ports: Serial,
    addresses: [Serial; 2],
}

#[derive(Clone)]
pub(crate) struct Stage<'a> {
    pub(crate) lab: &'a Lab,
    /// Where the case's workloads run, unless it says otherwise.
    pub(crate) node: &'a Node,
    pub(crate) family: Family,
    pub(crate) datapath: Datapath,
    pub(crate) cni: Cni,
    pub(crate) delivery: Delivery,
    pub(crate) namespace: String,
    pub(crate) serials: &'a Serials,
    guests: Rc<RefCell<Vec<Guest>>>,
}

impl<'a> Stage<'a> {
    pub(crate) fn new(lab: &'a Lab, venue: &'a Venue, node: &'a Node, family: Family) -> Self {
        let Venue { datapath, cni, delivery, ref serials, .. } = *venue;
        let namespace = format!("case-{}", serials.names.next());
        Self { lab, node, family, datapath, cni, delivery, namespace, serials, guests: Rc::default() }
    }

    pub(crate) fn in_family(&self, family: Family) -> Self {
        Self { family, ..self.clone() }
    }

    pub(crate) fn other_family(&self) -> Self {
        self.in_family(if self.family == Family::IPv4 { Family::IPv6 } else { Family::IPv4 })
    }

    pub(crate) fn translated(&self) -> Self {
        Self { delivery: Delivery::Translated, ..self.clone() }
    }

    pub(crate) fn on(&self, node: &'a Node) -> Self {
        Self { node, ..self.clone() }
    }

    pub(crate) fn on_other_node(&self) -> Self {
        self.on(&self.lab.nodes()[1])
    }

    /// `NAMESPACE/NAME`, in the case's namespace.
    pub(crate) fn id(&self, name: &str) -> String {
        format!("{}/{name}", self.namespace)
    }

    pub(crate) fn agent(&self) -> Part {
        Part::agent(self.node.name())
    }

    pub(crate) async fn start_agent(&self) -> Result<()> {
        self.lab.start(&self.agent()).await
    }

    pub(crate) fn node_ip(&self) -> IpAddr {
        self.node.addresses().of(self.family)
    }

    /// Runs one `ip` command in the case's family.
    pub(crate) fn ip(&self, host: &lab::Host, command: &str) -> Result<String> {
        host.sh(&format!("ip -{} {command}", if self.family == Family::IPv4 { 4 } else { 6 }))
    }

    /// nftables' name for the case's family.
    pub(crate) fn nft_family(&self) -> &'static str {
        if self.family == Family::IPv4 { "ip" } else { "ip6" }
    }

    /// Makes the router ask again who has an address.
    pub(crate) fn forget(&self, address: IpAddr) -> Result<()> {
        self.ip(self.lab.router(), &format!("neigh flush to {address}")).map(drop)
    }

    /// A public address that no other case uses.
    pub(crate) fn address(&self) -> IpAddr {
        self.address_in(if self.delivery.is_routed() { GUEST_HELD } else { PUBLIC })
    }

    pub(crate) fn address_in(&self, range: Dual<IpNet>) -> IpAddr {
        let place = 2 + self.serials.addresses[self.family as usize].next();
        assert!(place < 255, "this lab's cases have used up its public range");
        range.host(place).of(self.family)
    }

    /// An address of `client` that no other case uses.
    pub(crate) fn outsider(&self) -> Result<Peer> {
        Peer::new(self.lab.client().at(CROWD.host(1 + self.serials.outsiders.next()).of(self.family)))
    }

    /// A workload with no public address, labelled `name` with its name.
    pub(crate) async fn pod(&self) -> Result<Workload> {
        self.workload(self.start_pod().await?)
    }

    /// Like [`Self::pod`], with a guest behind a bridge where addresses are routed.
    pub(crate) async fn guest(&self) -> Result<Workload> {
        let pod = self.start_pod().await?;
        if self.delivery.is_translated() {
            return self.workload(pod);
        }
        let guest = self.lab.put_behind_bridge(pod)?;
        // The userspace switch sees a frame before any tc hook does. So it would refuse the guest's
        // question for its usual gateway from a routed source, which the kernel's switch gets rewritten.
        for family in self.lab.families().iter().filter(|_| self.cni == Cni::Ovn) {
            guest.end(family).ping(PODS.host(1).of(family), 0).await?;
        }
        self.workload(guest)
    }

    async fn start_pod(&self) -> Result<Guest> {
        let name = format!("pod-{}", self.serials.names.next());
        let guest = self.lab.pod(&self.id(&name), self.node.name(), &[("name", &name)]).await?;
        // As on the way to `client`, so that the workload checks what it gets.
        self.node.exec(&["ethtool", "-K", &guest.port.name, "tx", "off"])?;
        Ok(guest)
    }

    fn workload(&self, guest: Guest) -> Result<Workload> {
        self.guests.borrow_mut().push(guest.clone());
        let main = guest.end(self.family);
        let (pod, held) = (Peer::new(main.clone())?, RefCell::default());
        Ok(Workload { guest, entries: Vec::new(), delivery: self.delivery, main, pod, held })
    }

    /// A workload with one new public address for each grant, all programmed.
    pub(crate) async fn vm<const N: usize>(&self, grants: [Grant; N]) -> Result<(Workload, [IpAddr; N])> {
        let mut vm = self.guest().await?;
        let addresses = grants.map(|grant| vm.add(self.address(), grant));
        self.program(&vm).await?;
        Ok((vm, addresses))
    }

    /// A Cozystack VM with a server in the case's family, and its owner's view of the cluster.
    pub(crate) async fn tenant_vm(&self, name: &str, node: &str) -> Result<(Cluster, Guest, Peer)> {
        let vm = self.lab.vm(&self.id(name), node).await?;
        let peer = Peer::new(vm.end(self.family))?;
        Ok((self.lab.tenant(&self.namespace).await?, vm, peer))
    }

    /// A claim for an address of the case's family.
    pub(crate) fn claim(&self, name: &str) -> Value {
        objects::claim(&self.id(name), json!({"family": self.family}))
    }

    /// Waits until the workload's node serves exactly its present entries. The workload first configures
    /// each new routed address.
    pub(crate) async fn program(&self, vm: &Workload) -> Result<()> {
        for entry in vm.entries.iter().filter(|it| it.delivery.is_routed() && it.prefix_length.is_none()) {
            if let btree_map::Entry::Vacant(place) = vm.held.borrow_mut().entry(entry.address) {
                place.insert(Peer::new(vm.guest.hold(entry.address)?)?);
            }
        }
        self.lab.program(&vm.guest, &vm.entries).await
    }

    /// What the node's kernel holds for an address.
    pub(crate) fn mapping(&self, address: IpAddr) -> Result<Mapping> {
        let mapping = self.node.map()?.addresses.into_iter().find(|mapping| mapping.address == address);
        mapping.with_context(|| format!("the map of {} lacks {address}", self.node.name()))
    }

    pub(crate) fn drops(&self, address: IpAddr) -> Result<u64> {
        Ok(self.mapping(address)?.counters.drops.values().sum())
    }

    /// Deletes the case's NATMaps, which keeps later reports short.
    pub(crate) async fn clear(self) -> Result<()> {
        for guest in self.guests.take() {
            self.lab.admin.delete(&serde_json::to_value(placement::natmap(&guest, &[]))?).await?;
            // The userspace datapath polls every port, and with a hundred it takes a whole core.
            if self.cni == Cni::Ovn {
                self.lab.unplug(&guest)?;
            }
        }
        Ok(())
    }
}

/// An address with a server on [`OPEN`] and [`UNLISTED`].
pub(crate) struct Peer {
    end: End,
    _server: Server,
}

impl Peer {
    pub(crate) fn new(end: End) -> Result<Self> {
        Ok(Self { _server: end.serve(&[OPEN, UNLISTED])?, end })
    }
}

impl Deref for Peer {
    type Target = End;

    fn deref(&self) -> &End {
        &self.end
    }
}

/// It stands for the address that it calls from: its pod IP, or a routed address that is granted as its primary.
pub(crate) struct Workload {
    pub(crate) guest: Guest,
    /// What [`Stage::program`] will give it.
    pub(crate) entries: Vec<Entry>,
    /// Of the addresses that it is given next.
    pub(crate) delivery: Delivery,
    /// Its pod IP.
    pub(crate) pod: Peer,
    main: End,
    /// The routed addresses that it has configured. It gives none up.
    held: RefCell<BTreeMap<IpAddr, Peer>>,
}

impl Workload {
    pub(crate) fn add(&mut self, address: IpAddr, Grant { filter, egress }: Grant) -> IpAddr {
        let delivery = self.delivery;
        if egress && delivery.is_routed() {
            self.main = self.guest.at(address);
        }
        let egress = egress && delivery.is_translated();
        self.entries.push(Entry { filter, egress, delivery, ..placement::secondary(address) });
        address
    }

    /// Where what is sent to one of its public addresses arrives.
    pub(crate) fn behind(&self, address: IpAddr) -> End {
        End::clone(self.held.borrow().get(&address).unwrap_or(&self.pod))
    }

    /// A LoadBalancer Service for its port [`OPEN`], TCP and UDP, that keeps its clients' addresses.
    pub(crate) fn service(&self) -> Value {
        let spec = json!({
            "type": "LoadBalancer",
            "externalTrafficPolicy": "Local",
            "ipFamilies": [Family::of(self.ip)],
            "selector": {"name": self.guest.name},
            "ports": [{"name": "tcp", "port": OPEN}, {"name": "udp", "port": OPEN, "protocol": "UDP"}],
        });
        objects::object("v1", "Service", self.guest.name(), spec)
    }

    /// Makes the second address the primary, in place of the first.
    pub(crate) fn swap_primary(&mut self) {
        (self.entries[0].egress, self.entries[1].egress) = (false, true);
    }
}

impl Deref for Workload {
    type Target = End;

    fn deref(&self) -> &End {
        &self.main
    }
}

/// How a workload holds an address. It is a secondary unless made [`Grant::primary`].
#[derive(Clone)]
pub(crate) struct Grant {
    pub(crate) filter: Filter,
    egress: bool,
}

pub(crate) fn whole() -> Grant {
    Grant { filter: Filter { method: Method::WholeIP, ..Filter::default() }, egress: false }
}

/// A port list with nothing on it, and ICMP off.
pub(crate) fn closed() -> Grant {
    Grant { filter: Filter::default(), egress: false }
}

/// A port list with [`OPEN`] for TCP and UDP, and ICMP off.
pub(crate) fn listed() -> Grant {
    closed().ports(Protocol::Tcp, OPEN, OPEN).ports(Protocol::Udp, OPEN, OPEN)
}

impl Grant {
    pub(crate) fn primary(self) -> Self {
        Self { egress: true, ..self }
    }

    pub(crate) fn ports(mut self, protocol: Protocol, first: u16, last: u16) -> Self {
        self.filter.ports.push(PortRange::new(protocol, first, last));
        self
    }

    /// One for TCP and one for UDP, such as `2222:80@192.0.2.1`.
    pub(crate) fn entry(mut self, text: &str) -> Self {
        self.filter
            .rules
            .extend(["tcp", "udp"].map(|protocol| format!("{protocol}/{text}").parse().unwrap()));
        self
    }

    pub(crate) fn with_icmp(mut self) -> Self {
        self.filter.allow_icmp = true;
        self
    }

    pub(crate) fn only_from(mut self, range: impl Into<IpNet>) -> Self {
        self.filter.source_ranges.push(range.into());
        self
    }
}
