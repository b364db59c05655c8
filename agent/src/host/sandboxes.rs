//! Finds the pod behind each veth by asking its network namespace, which works whatever the CNI calls its interfaces.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use futures::TryStreamExt;
use itertools::Itertools;
use jiff::Timestamp;
use nix::time::ClockId;
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage};

use super::{Host, Sandbox, Sandboxes, messages::own_address};

impl Sandboxes {
    pub(crate) async fn read(host: &Host) -> Result<Self> {
        let booted_at = Timestamp::now().checked_sub(Duration::from(ClockId::CLOCK_MONOTONIC.now()?))?;
        let mut found = Self { booted_at, ..Self::default() };
        // Only a strict socket heeds the namespace in a request.
        let (connection, handle, _) = rtnetlink::new_connection_with_strict_check()?;
        let connection = tokio::spawn(connection);
        let veths = host.links.iter().rev().filter_map(|(&index, link)| Some((link.far_namespace?, index)));
        for (namespace, veth) in veths.collect::<BTreeMap<_, _>>() {
            let mut request = handle.address().get();
            request.message_mut().attributes.push(AddressAttribute::TargetNetNsId(namespace));
            // A namespace that fails to answer has just gone.
            let messages: Vec<_> = request.execute().try_collect().await.unwrap_or_default();
            let made_at = booted_at + messages.iter().filter_map(added_after_boot).min().unwrap_or_default();
            for address in messages.iter().filter_map(own_address).unique() {
                found.by_address.entry(address).or_default().push(Sandbox { veth, made_at });
            }
        }
        connection.abort();
        Ok(found)
    }
}

/// The kernel counts hundredths of a second, and starts again after 497 days. An address then looks older than it is.
fn added_after_boot(message: &AddressMessage) -> Option<Duration> {
    message.attributes.iter().find_map(|attribute| match attribute {
        AddressAttribute::CacheInfo(info) => Some(Duration::from_millis(10) * info.cstamp),
        _ => None,
    })
}
