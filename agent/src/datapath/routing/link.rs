//! The router link: a veth pair by which the node's stack exchanges packets with routed addresses.
//!
//! Routes lead into its near end, and a program at its far end hands each packet to a pod. Only a
//! program at an ingress can do that without passing the CNI's own hooks.

use anyhow::{Context, Result};
use mooring_ebpf::ROUTER_MAC;
use rtnetlink::{LinkUnspec, LinkVeth};

use super::Router;
use crate::{
    host::{Host, Index, ROUTER_LINK},
    timeout::{KERNEL, within},
};

impl Router {
    /// With no MTU, removes the link. Says whether anything changed.
    pub(crate) async fn set_link(&self, mtu: Option<u32>, host: &Host) -> Result<bool> {
        let [near, _] = ROUTER_LINK;
        let is_ready = |ends: [Index; 2]| ends.iter().all(|end| Some(host.links[end].mtu) == mtu);
        let changed = match (mtu, host.index_of(near)) {
            (None, None) => return Ok(false),
            (None, Some(index)) => within(KERNEL, self.netlink.0.link().del(index).execute()).await,
            (Some(_), _) if host.router_link().is_some_and(is_ready) => return Ok(false),
            (Some(mtu), index) => within(KERNEL, self.bring_up(mtu, index.is_some())).await,
        };
        changed.map(|()| true).with_context(|| format!("cannot change the interface {near}"))
    }

    async fn bring_up(&self, mtu: u32, exists: bool) -> Result<(), rtnetlink::Error> {
        let (links, [near, far]) = (self.netlink.0.link(), ROUTER_LINK);
        if !exists {
            links.add(LinkVeth::new(near, far).address(ROUTER_MAC.into()).down().build()).execute().await?;
        }
        for name in [far, near] {
            links.change(LinkUnspec::new_with_name(name).mtu(mtu).arp(false).up().build()).execute().await?;
        }
        Ok(())
    }
}
