//! The kernel settings that we read, and those that we change and can put back.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::ErrorKind,
    path::PathBuf,
};

use anyhow::{Context, Result};
use mooring_api::Family;

use super::{Host, Proxy};
use crate::state_dir;

/// The state file that holds each setting's value from before we changed it.
const ORIGINALS: &str = "sysctls";

#[derive(Clone, clap::Args)]
pub(crate) struct Sysctls {
    /// A folder whose `net` is a writable /proc/sys/net. A container's own is read-only.
    #[arg(long = "sysctl-root", value_name = "PATH", default_value = "/proc/sys")]
    root: PathBuf,
}

impl Sysctls {
    /// The families that the node forwards.
    pub(crate) fn forwarding(&self) -> BTreeSet<Family> {
        let is_on =
            |family: &Family| self.read(Self::forwarding_key(*family)).is_ok_and(|value| value != "0");
        Family::ALL.into_iter().filter(is_on).collect()
    }

    pub(crate) fn forwarding_advice(family: Family) -> String {
        let setting = Self::forwarding_key(family).replace('/', ".");
        let caution = match family {
            Family::IPv4 => "",
            Family::IPv6 => ", and first accept_ra=2 on an uplink that learns its route from advertisements",
        };
        format!("the node does not forward {family}; set {setting}=1{caution}")
    }

    /// The setting that keeps an interface from forwarding, and so from answering for others, if one does.
    pub(crate) fn forwarding_off(&self, family: Family, interface: &str) -> Option<String> {
        let key = format!("net/{}/conf/{interface}/forwarding", family.to_string().to_lowercase());
        self.read(&key).is_ok_and(|value| value == "0").then_some(key)
    }

    fn forwarding_key(family: Family) -> &'static str {
        match family {
            Family::IPv4 => "net/ipv4/ip_forward",
            Family::IPv6 => "net/ipv6/conf/all/forwarding",
        }
    }

    /// Makes the kernel answer for these proxy neighbours, and at once.
    pub(crate) fn enable_proxies(&self, proxies: &BTreeSet<Proxy>, host: &Host) -> Result<()> {
        let interfaces: BTreeSet<_> =
            proxies.iter().map(|proxy| (Family::of(proxy.address), proxy.interface)).collect();
        for (family, interface) in interfaces {
            let folder = family.to_string().to_lowercase();
            self.set(format!("net/{folder}/neigh/{}/proxy_delay", host.name_of(interface)), "0")?;
            if family == Family::IPv6 {
                // Unicast probes heed only the setting for all interfaces.
                self.set("net/ipv6/conf/all/proxy_ndp".into(), "1")?;
            }
        }
        Ok(())
    }

    /// The kernel keeps 4 MiB of incomplete datagrams for 30 or 60 s, so a trickle of them stops all reassembly.
    /// With these settings, a workload that uses its whole ration of fragments takes about a fifth of the room.
    pub(crate) fn ready_reassembly(&self, family: Family) -> Result<()> {
        const ROOM: u64 = 256 << 20;
        const SECONDS: u64 = 2;
        let [room, seconds] = match family {
            Family::IPv4 => ["net/ipv4/ipfrag_high_thresh", "net/ipv4/ipfrag_time"],
            Family::IPv6 => {
                ["net/netfilter/nf_conntrack_frag6_high_thresh", "net/netfilter/nf_conntrack_frag6_timeout"]
            }
        };
        self.set(room.into(), &ROOM.max(self.read(room)?.parse()?).to_string())?;
        self.set(seconds.into(), &SECONDS.min(self.read(seconds)?.parse()?).to_string())
    }

    pub(crate) fn restore(&self) -> Result<()> {
        for (key, value) in originals() {
            match fs::write(self.root.join(&key), value) {
                // The interface is gone, and its settings with it.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                written => written.with_context(|| format!("cannot restore the sysctl {key}"))?,
            }
        }
        Ok(())
    }

    fn set(&self, key: String, value: &str) -> Result<()> {
        let present = self.read(&key)?;
        if present == value {
            return Ok(());
        }
        let mut originals = originals();
        originals.entry(key.clone()).or_insert(present);
        state_dir::save(ORIGINALS, &originals);
        fs::write(self.root.join(&key), value)
            .with_context(|| format!("cannot set the sysctl {key}; --sysctl-root must be writable"))
    }

    fn read(&self, key: &str) -> Result<String> {
        let value = fs::read_to_string(self.root.join(key))
            .with_context(|| format!("cannot read the sysctl {key}"))?;
        Ok(value.trim().into())
    }
}

fn originals() -> BTreeMap<String, String> {
    state_dir::load(ORIGINALS).unwrap_or_default()
}
