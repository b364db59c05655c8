//! What other programs have put in netfilter on this node.

use anyhow::{Context, Result};
use mooring_api::nat::Problem;
use netlink_packet_netfilter::NetfilterProtoFamily;

use super::{
    COZY_PROXY, Socket,
    chains::Chain,
    filters, legacy,
    netlink::Transaction,
    wire::{self, Raw},
};
use crate::plan::takeover::{CozyProxy, Pairs};

/// cozy-proxy's map of public addresses to pod IPs.
const COZY_PROXY_PAIRS: &str = "svc_pod";
/// The chains by which 0.1 and 0.2 are known. Later versions delete them when they start.
const OLD_COZY_PROXY_CHAINS: [&str; 2] = ["raw_prerouting", "early_snat"];

#[derive(Clone, Default)]
pub(crate) struct Survey {
    pub(crate) chains: Vec<Chain>,
    /// A chain of another program that may drop forwarded packets.
    pub(crate) filter: Option<Chain>,
    pub(crate) has_legacy_filter: bool,
    /// Present if cozy-proxy's table is.
    pub(crate) cozy_proxy: Option<CozyProxy>,
}

impl Survey {
    pub(crate) fn take(socket: &Socket) -> Result<Self> {
        let chains = socket.chains()?;
        let filter = filters::find(&chains, |chain| socket.rules(chain))?.cloned();
        let is_cozy = |it: &Chain| it.family == NetfilterProtoFamily::IPv4 && it.table == COZY_PROXY;
        let is_too_old = chains.iter().any(|it| is_cozy(it) && OLD_COZY_PROXY_CHAINS.contains(&&*it.name));
        let pairs = chains.iter().any(is_cozy).then(|| cozy_proxy_pairs(socket)).transpose()?;
        let cozy_proxy = pairs.map(|pairs| CozyProxy { pairs, is_too_old });
        Ok(Self { chains, filter, has_legacy_filter: legacy::has_filter()?, cozy_proxy })
    }

    pub(crate) fn problems(&self) -> impl Iterator<Item = Problem> {
        self.chains.iter().filter(|chain| chain.drops_forwarded_by_default()).map(|chain| {
            let message =
                format!("chain {chain} drops by default; have it accept the public ranges both ways");
            Problem::new("ForwardPolicyDrops", message)
        })
    }
}

fn cozy_proxy_pairs(socket: &Socket) -> Result<Pairs> {
    let pair = |element: Raw| Some((wire::address(&element.key)?, wire::address(&element.value?)?));
    Ok(socket
        .elements(NetfilterProtoFamily::IPv4, COZY_PROXY, COZY_PROXY_PAIRS)?
        .into_iter()
        .filter_map(pair)
        .collect())
}

pub(crate) fn remove_cozy_proxy(socket: &Socket) -> Result<()> {
    let mut transaction = Transaction::default();
    transaction.remove_table(NetfilterProtoFamily::IPv4, COZY_PROXY);
    socket.commit(transaction).context("cannot delete cozy-proxy's table")
}
