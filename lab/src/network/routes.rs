//! Routes as `ip -json route show` lists them.

use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;
use mooring_api::Family;
use serde::Deserialize;

use crate::{Host, network::fabric::EVERYWHERE};

pub(crate) struct Route {
    pub(crate) destination: IpNet,
    /// Empty in a listing of one device.
    pub(crate) device: String,
    pub(crate) gateway: Option<IpAddr>,
    pub(crate) source: Option<IpAddr>,
    pub(crate) has_link_scope: bool,
}

impl Route {
    pub(crate) fn is_link_local(&self) -> bool {
        match self.destination.addr() {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        }
    }
}

#[derive(Deserialize)]
struct Listed {
    dst: String,
    #[serde(default)]
    dev: String,
    gateway: Option<IpAddr>,
    prefsrc: Option<IpAddr>,
    scope: Option<String>,
}

pub(crate) fn parse(family: Family, listing: &str) -> Result<Vec<Route>> {
    let route = |listed: Listed| {
        let destination = match listed.dst.as_str() {
            "default" => EVERYWHERE.of(family).parse()?,
            range if range.contains('/') => range.parse()?,
            address => address.parse::<IpAddr>()?.into(),
        };
        Ok(Route {
            destination,
            device: listed.dev,
            gateway: listed.gateway,
            source: listed.prefsrc,
            has_link_scope: listed.scope.as_deref() == Some("link"),
        })
    };
    serde_json::from_str::<Vec<Listed>>(listing)?.into_iter().map(route).collect()
}

/// Runs `ip` commands, if there are any, and goes on past one that fails.
pub(crate) fn apply(node: &Host, commands: &str) -> Result<()> {
    if !commands.is_empty() {
        node.feed(&["ip", "-force", "-batch", "-"], commands)?;
    }
    Ok(())
}
