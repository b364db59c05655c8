//! The agent's side of each guest's link: router advertisements, and probes for the addresses that it should hold.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv6Addr},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use aya::maps::{HashMap, LpmTrie, MapData, lpm_trie::Key};
use bytemuck::Zeroable;
use etherparse::{IcmpEchoHeader, Icmpv6Type};
use itertools::Itertools;
use mooring_api::{
    limits::PREFIXES_PER_WORKLOAD,
    routed::{Allocation, IPV4_GATEWAY, IPV6_GATEWAY},
};
use mooring_ebpf::{self as layout, Address, ROUTER_MAC, Table, Tag, headers::icmpv6};
use tracing::debug;

use super::Object;
use crate::{
    datapath::frames::{self, PacketSocket},
    host::{Index, Mac},
    plan::{Guest, Plan},
};

/// The longest that a router can offer. A guest keeps its prefixes and its route so long without an agent.
const LIFETIME: u16 = u16::MAX;
const ADVERTISE_EVERY: Duration = Duration::from_secs(600);
/// While the guest has not used one of its addresses. Each audit brings a reconcile, so the next comes in seconds.
const PROBE_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct Guests {
    guests: HashMap<MapData, Index, layout::Guest>,
    macs: HashMap<MapData, Index, Mac>,
    heard: LpmTrie<MapData, Tag, u8>,
    socket: PacketSocket,
    /// Each guest as it was last greeted, and when.
    greeted: BTreeMap<Index, (Guest, Instant)>,
}

impl Guests {
    pub(crate) fn open() -> Result<Self> {
        Ok(Self {
            guests: Object::Routed.open(Table::Guests)?,
            macs: Object::Routed.open(Table::Macs)?,
            heard: Object::Routed.open(Table::Heard)?,
            socket: PacketSocket::open()?.bypassing_hooks()?,
            greeted: BTreeMap::new(),
        })
    }

    /// Brings the maps and the guests up to date. Returns the addresses that their guests have not used yet.
    pub(crate) fn greet(&mut self, plan: &Plan) -> Result<BTreeSet<IpAddr>> {
        self.forget_others(plan)?;
        let mut unconfigured = BTreeSet::new();
        for (&veth, guest) in &plan.guests {
            let allocations = guest.addresses.iter().map(|it| plan.bindings[it].allocation()).collect_vec();
            let entry = entry(guest, &allocations)?;
            let earlier = self.guests.get(&veth, 0).ok();
            if earlier != Some(entry) {
                earlier.iter().try_for_each(|earlier| self.withdraw(veth, earlier, &entry))?;
                self.guests
                    .insert(veth, entry, 0)
                    .context("cannot serve one more pod with routed addresses")?;
            }
            if !guest.is_present {
                self.greeted.remove(&veth);
                continue;
            }
            let unheard = self.unheard(plan, &allocations);
            let pause = if unheard.is_empty() { ADVERTISE_EVERY } else { PROBE_EVERY };
            if self.greeted.get(&veth).is_none_or(|(was, at)| was != guest || at.elapsed() >= pause) {
                self.greeted.insert(veth, (guest.clone(), Instant::now()));
                self.send(veth, &entry.advertisement[..entry.advertisement_len as usize]);
                // The answer for a pod IP shows the guest's MAC before it has any routed address.
                let pod_ip = guest.pod_ips.iter().filter(|it| it.is_ipv4()).map(|&it| Allocation::from(it));
                let recipient = self.recipient(veth, guest);
                for allocation in pod_ip.chain(unheard) {
                    probe(allocation, recipient)?.inspect(|frame| self.send(veth, frame));
                }
            }
            unconfigured.extend(self.unheard(plan, &allocations).into_iter().map(Allocation::first));
        }
        Ok(unconfigured)
    }

    /// The MAC to which a question for all nodes may go. A VM's pod has a bridge, which takes addresses from
    /// advertisements too, and would be mistaken for the guest if it answered. Such a pod always has IPv4.
    fn recipient(&self, veth: Index, guest: &Guest) -> Option<Mac> {
        let may_have_bridge = guest.pod_ips.iter().any(IpAddr::is_ipv4);
        self.macs.get(&veth, 0).ok().or((!may_have_bridge).then_some(frames::ALL_NODES_MAC))
    }

    fn unheard(&self, plan: &Plan, allocations: &[Allocation]) -> Vec<Allocation> {
        let key = |allocation: &Allocation| Key::new(Tag::BITS, plan.bindings[&allocation.first()].tag);
        allocations.iter().copied().filter(|it| self.heard.get(&key(it), 0).is_err()).collect()
    }

    fn forget_others(&mut self, plan: &Plan) -> Result<()> {
        let is_gone = |veth: &Index| !plan.guests.contains_key(veth);
        self.greeted.retain(|veth, _| !is_gone(veth));
        for veth in self.guests.keys().filter_ok(is_gone).collect::<Result<Vec<_>, _>>()? {
            self.withdraw(veth, &self.guests.get(&veth, 0)?, &Zeroable::zeroed())?;
            self.guests.remove(&veth)?;
        }
        for veth in self.macs.keys().filter_ok(is_gone).collect::<Result<Vec<_>, _>>()? {
            self.macs.remove(&veth)?;
        }
        let addresses = plan.guests.values().flat_map(|guest| &guest.addresses);
        let tags: BTreeSet<_> = addresses.map(|address| plan.bindings[address].tag).collect();
        for key in
            self.heard.keys().filter_ok(|key| !tags.contains(&key.data())).collect::<Result<Vec<_>, _>>()?
        {
            self.heard.remove(&key)?;
        }
        Ok(())
    }

    /// Takes back whatever the `earlier` advertisement gave, and the `next` does not.
    fn withdraw(&self, veth: Index, earlier: &layout::Guest, next: &layout::Guest) -> Result<()> {
        let lost =
            earlier.prefixes.into_iter().filter(|it| *it != Address::NONE && !next.prefixes.contains(it));
        let (lost, stays_router) = (lost.collect_vec(), next.advertisement_len != 0);
        if !lost.is_empty() || (earlier.advertisement_len != 0 && !stays_router) {
            let options = lost.into_iter().flat_map(|prefix| prefix_option(prefix, 0)).collect_vec();
            self.send(veth, &advertisement(if stays_router { LIFETIME } else { 0 }, &options)?);
        }
        Ok(())
    }

    /// A pod may go at any moment, so a failure is no fault of the node.
    fn send(&self, veth: Index, frame: &[u8]) {
        if !frame.is_empty()
            && let Err(error) = self.socket.send(veth, frame)
        {
            debug!(veth, "cannot reach a guest: {error:#}");
        }
    }
}

fn entry(guest: &Guest, allocations: &[Allocation]) -> Result<layout::Guest> {
    const MTU_OPTION: [u8; 4] = [5, 1, 0, 0];
    let pod_ip = |is_ipv4| {
        guest.pod_ips.iter().find(|it| it.is_ipv4() == is_ipv4).map_or(Address::NONE, |&it| it.into())
    };
    let mut prefixes = [Address::NONE; PREFIXES_PER_WORKLOAD];
    let mut options = [MTU_OPTION, guest.mtu.to_be_bytes()].concat();
    for (place, prefix) in
        prefixes.iter_mut().zip(allocations.iter().filter(|it| it.prefix_length().is_some()))
    {
        *place = prefix.first().into();
        options.extend(prefix_option(*place, LIFETIME));
    }
    let mut entry = layout::Guest { ipv4: pod_ip(true), ipv6: pod_ip(false), prefixes, ..Zeroable::zeroed() };
    if allocations.iter().any(|it| it.first().is_ipv6()) {
        let frame = advertisement(LIFETIME, &options)?;
        entry.advertisement[..frame.len()].copy_from_slice(&frame);
        entry.advertisement_len = frame.len() as u32;
    }
    Ok(entry)
}

/// With low preference, so that a router of the pod network keeps the pod IP's traffic.
fn advertisement(router_lifetime: u16, options: &[u8]) -> Result<Vec<u8>> {
    const LOW_PREFERENCE: u8 = 0x18;
    const UNSPECIFIED_TIMERS: [u8; 8] = [0; 8];
    const SOURCE_MAC_OPTION: [u8; 2] = [1, 1];
    let [high, low] = router_lifetime.to_be_bytes();
    let bytes5to8 = [0, LOW_PREFERENCE, high, low];
    let kind = Icmpv6Type::Unknown { type_u8: icmpv6::ROUTER_ADVERTISEMENT, code_u8: 0, bytes5to8 };
    let body = [&UNSPECIFIED_TIMERS[..], &SOURCE_MAC_OPTION, &ROUTER_MAC, options].concat();
    frames::to_all_nodes([ROUTER_MAC, frames::ALL_NODES_MAC], IPV6_GATEWAY, kind, &body)
}

/// Offers a prefix's first /64 for SLAAC. It is not on-link, so the guest sends everything to its router.
fn prefix_option(first: Address, lifetime: u16) -> Vec<u8> {
    const AUTONOMOUS: u8 = 0x40;
    let lifetime = u32::from(lifetime).to_be_bytes();
    [&[3, 4, 64, AUTONOMOUS][..], &lifetime, &lifetime, &[0; 4], bytemuck::bytes_of(&first)].concat()
}

/// A frame that a guest answers from the address, if it holds it. A prefix has none without a `recipient`.
fn probe(allocation: Allocation, recipient: Option<Mac>) -> Result<Option<Vec<u8>>> {
    match allocation.first() {
        IpAddr::V4(address) => frames::arp_request(ROUTER_MAC, IPV4_GATEWAY, address).map(Some),
        // Nobody knows which address of its prefix the guest has taken, but it answers a neighbour in it from that one.
        IpAddr::V6(first) if allocation.prefix_length().is_some() => {
            let echo = Icmpv6Type::EchoRequest(IcmpEchoHeader { id: 0, seq: 0 });
            let neighbour = Ipv6Addr::from_bits(first.to_bits() | u128::from(u64::MAX - 1));
            recipient.map(|mac| frames::to_all_nodes([ROUTER_MAC, mac], neighbour, echo, &[])).transpose()
        }
        IpAddr::V6(address) => frames::neighbour_solicitation(ROUTER_MAC, IPV6_GATEWAY, address).map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_programs_answer_for_the_gateways_that_the_api_names() {
        assert_eq!(
            (layout::ROUTER_IPV4, layout::ROUTER_IPV6),
            (IPV4_GATEWAY.octets(), IpAddr::from(IPV6_GATEWAY).into())
        );
    }

    #[test]
    fn the_most_prefixes_fit_one_advertisement_and_ipv4_gets_none() {
        let prefixes = (0..PREFIXES_PER_WORKLOAD).map(|n| format!("2001:db8:{n}::/48").parse().unwrap());
        let [ipv6, ipv4] = [prefixes.collect(), vec!["192.0.2.7".parse().unwrap()]];
        let lens = [ipv6, ipv4].map(|it: Vec<_>| entry(&Guest::default(), &it).unwrap().advertisement_len);
        assert_eq!(lens, [14 + 40 + 16 + 8 + 8 + 4 * 32, 0]);
    }
}
