//! Gratuitous ARP and unsolicited neighbour advertisements, which update the neighbours' caches.
//! The kernel itself answers their questions. Also the probes that ask whether an address is in use.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::{Duration, Instant},
};

use anyhow::Result;
use etherparse::{Icmpv6Type, icmpv6::NeighborAdvertisementHeader};
use tracing::warn;

use crate::{
    datapath::frames::{self, PacketSocket},
    host::{Host, Mac, Proxy},
};

/// The pauses between one announcement's repeats. The last outlasts the second
/// for which a Linux neighbour may refuse to change an entry.
const PAUSES: [Duration; 3] =
    [Duration::from_millis(50), Duration::from_millis(250), Duration::from_millis(1000)];

/// How often an address is announced while an earlier holder may still answer for it.
const CONTESTED_EVERY: Duration = Duration::from_secs(1);

/// An address that we answer for on a running interface. A change to any part starts its announcements over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Presence {
    proxy: Proxy,
    mac: Mac,
    carrier_changes: u32,
    /// The pause after the first few repeats, if they go on.
    every: Option<Duration>,
}

/// Says when to announce what.
#[derive(Default)]
struct Schedule {
    present: BTreeSet<Presence>,
    /// The next time, and how many have been sent.
    due: BTreeMap<Presence, (Instant, usize)>,
}

impl Schedule {
    fn update(&mut self, present: BTreeSet<Presence>, now: Instant) {
        self.due.retain(|presence, _| present.contains(presence));
        self.due.extend(present.difference(&self.present).map(|&gained| (gained, (now, 0))));
        self.present = present;
    }

    fn take_due(&mut self, now: Instant) -> Vec<Presence> {
        let due: Vec<_> = self.due.extract_if(.., |_, (at, _)| *at <= now).collect();
        for &(presence, (_, sent)) in &due {
            let pause = PAUSES.get(sent).copied().or(presence.every);
            self.due.extend(pause.map(|pause| (presence, (now + pause, sent.saturating_add(1)))));
        }
        due.into_iter().map(|(presence, _)| presence).collect()
    }
}

pub(crate) struct Announcer {
    socket: PacketSocket,
    schedule: Schedule,
    every: Option<Duration>,
}

impl Announcer {
    pub(crate) fn open(every: Option<Duration>) -> Result<Self> {
        Ok(Self { socket: PacketSocket::open()?, schedule: Schedule::default(), every })
    }

    /// Starts announcing what the host has gained, and goes quiet on what it has lost.
    pub(crate) fn follow(&mut self, host: &Host, contested: &BTreeSet<IpAddr>) {
        let present = host.ours.proxies.iter().filter_map(|&proxy| {
            let link = host.links.get(&proxy.interface).filter(|link| link.is_running)?;
            let every = contested.contains(&proxy.address).then_some(CONTESTED_EVERY).or(self.every);
            Some(Presence { proxy, mac: link.mac?, carrier_changes: link.carrier_changes, every })
        });
        self.schedule.update(present.collect(), Instant::now());
        self.send_due();
    }

    pub(crate) fn next_due(&self) -> Option<Instant> {
        self.schedule.due.values().map(|&(at, _)| at).min()
    }

    pub(crate) fn send_due(&mut self) {
        for presence in self.schedule.take_due(Instant::now()) {
            let Presence { proxy: Proxy { address, interface }, mac, .. } = presence;
            if let Err(error) =
                announcement(address, mac).and_then(|frame| self.socket.send(interface, &frame))
            {
                warn!(%address, "cannot announce: {error:#}");
            }
        }
    }

    pub(crate) fn probe(&self, Proxy { address, interface }: Proxy, host: &Host) {
        let Some(mac) = host.links.get(&interface).filter(|link| link.is_running).and_then(|link| link.mac)
        else {
            return;
        };
        if let Err(error) = probe(address, mac).and_then(|frame| self.socket.send(interface, &frame)) {
            warn!(%address, "cannot probe: {error:#}");
        }
    }
}

/// It comes from no address, so it changes nobody's cache.
fn probe(address: IpAddr, mac: Mac) -> Result<Vec<u8>> {
    match address {
        IpAddr::V4(address) => frames::arp_request(mac, Ipv4Addr::UNSPECIFIED, address),
        IpAddr::V6(address) => frames::neighbour_solicitation(mac, Ipv6Addr::UNSPECIFIED, address),
    }
}

fn announcement(address: IpAddr, mac: Mac) -> Result<Vec<u8>> {
    match address {
        IpAddr::V4(address) => frames::arp_request(mac, address, address),
        IpAddr::V6(address) => {
            const TARGET_MAC_OPTION: [u8; 2] = [2, 1];
            let header = NeighborAdvertisementHeader { router: false, solicited: false, r#override: true };
            // Not from the address itself: a node that serves it too would drop that as spoofed.
            let [a, b, c, d, e, f] = mac;
            let link_local = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f];
            let body = [&address.octets()[..], &TARGET_MAC_OPTION, &mac].concat();
            frames::to_all_nodes(
                [mac, frames::ALL_NODES_MAC],
                link_local.into(),
                Icmpv6Type::NeighborAdvertisement(header),
                &body,
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HERE: Presence = Presence {
        proxy: Proxy { address: IpAddr::V6(Ipv6Addr::LOCALHOST), interface: 2 },
        mac: [2; 6],
        carrier_changes: 0,
        every: None,
    };

    /// The milliseconds at which it is announced in its first ten seconds.
    fn sent_at(presence: Presence) -> Vec<u64> {
        let (mut schedule, start) = (Schedule::default(), Instant::now());
        let is_sent = |&millis: &u64| {
            let now = start + Duration::from_millis(millis);
            schedule.update([presence].into(), now);
            schedule.take_due(now) == [presence]
        };
        (0..10_000).step_by(50).filter(is_sent).collect()
    }

    #[test]
    fn a_gained_address_is_announced_a_few_times_and_then_only_on_a_timer() {
        assert_eq!(sent_at(HERE), [0, 50, 300, 1300]);
        assert_eq!(
            sent_at(Presence { every: Some(Duration::from_secs(4)), ..HERE }),
            [0, 50, 300, 1300, 5300, 9300]
        );
    }

    #[test]
    fn a_lost_address_goes_quiet_and_a_new_mac_starts_over() {
        let (mut schedule, now) = (Schedule::default(), Instant::now());
        schedule.update([HERE].into(), now);
        let moved = Presence { mac: [4; 6], ..HERE };
        schedule.update([moved].into(), now);
        assert_eq!(schedule.take_due(now), [moved]);
        schedule.update(BTreeSet::new(), now);
        assert_eq!(schedule.take_due(now + Duration::from_secs(9)), []);
    }
}
