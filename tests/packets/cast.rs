//! The addresses that the tests use, and the settings that a holder may give one.

use std::{collections::BTreeMap, net::IpAddr};

/// The addresses of one family.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cast {
    pub(crate) public: [IpAddr; 3],
    pub(crate) backend: IpAddr,
    /// The backend of another workload.
    pub(crate) neighbour: IpAddr,
    pub(crate) peers: [IpAddr; 2],
    pub(crate) router: IpAddr,
    /// Another pod, or a router of the pod network.
    pub(crate) insider: IpAddr,
}

impl Cast {
    pub(crate) fn both() -> [Self; 2] {
        let cast = |texts: [&str; 9]| {
            let [a, b, c, backend, neighbour, p, q, router, insider] =
                texts.map(|text| text.parse().unwrap());
            Self { public: [a, b, c], backend, neighbour, peers: [p, q], router, insider }
        };
        [
            cast([
                "203.0.113.1",
                "203.0.113.2",
                "203.0.113.255",
                "10.244.0.5",
                "10.244.0.6",
                "192.0.2.10",
                "192.0.2.11",
                "198.51.100.1",
                "10.244.9.9",
            ]),
            cast([
                "2001:db8:1::1",
                "2001:db8:1::2",
                "2001:db8:1::ffff:ffff",
                "fd00::5",
                "fd00::6",
                "2001:db8:c::10",
                "2001:db8:c::11",
                "2001:db8:a::1",
                "fd00::99",
            ]),
        ]
    }
}

/// One holder's settings for an address.
#[derive(Clone, Debug, Default)]
pub(crate) struct Holding {
    pub(crate) tag: u64,
    pub(crate) whole: bool,
    pub(crate) echo: bool,
    pub(crate) ports: Vec<(u8, u16)>,
    pub(crate) only_from: Option<IpAddr>,
    pub(crate) suspended: bool,
    /// By protocol and public port: the target port, and the only client if it has one of its own.
    pub(crate) rules: BTreeMap<(u8, u16), (u16, Option<IpAddr>)>,
    /// The protocol and port, and the peer, of flows that leave from it. Lower addresses' come first.
    pub(crate) egress_for: Vec<EgressMatch>,
}

pub(crate) type EgressMatch = (Option<(u8, u16)>, Option<IpAddr>);

impl Holding {
    pub(crate) fn remaps(&self) -> bool {
        self.rules.iter().any(|((_, port), (target, _))| port != target)
    }

    pub(crate) fn whole(tag: u64) -> Self {
        Self { tag, whole: true, ..Self::default() }
    }

    pub(crate) fn closed(tag: u64) -> Self {
        Self { tag, ..Self::default() }
    }
}
