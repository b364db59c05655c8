//! Reads the packets that nftables logs for a trace. Each has the name of the set that counted it.

use std::io::ErrorKind;

use anyhow::{Context, Result};
use etherparse::LaxIpSlice;
use jiff::Timestamp;
use mooring_api::inspect::{Trace, TracedPacket};
use mooring_ebpf::TRACE_GROUP;
use netlink_packet_netfilter::{
    NetfilterProtoFamily,
    nflog::{ConfigCmd, config_request},
};
use nix::{
    libc,
    sys::socket::{setsockopt, sockopt},
};
use rtnetlink::sys::{Socket, protocols::NETLINK_NETFILTER};

use super::netlink::Object;
use crate::datapath::netlink;

/// The attributes of `nfnetlink_log.h`.
const PAYLOAD: u16 = 9;
const PREFIX: u16 = 10;
const BUFFER_LEN: usize = 8 << 20;
/// So that a flood cannot hold the reader for good.
const DATAGRAMS_AT_ONCE: usize = 4096;

/// The kernel gives up the group when this is dropped.
pub(crate) struct TraceLog(Socket);

impl TraceLog {
    pub(crate) fn open() -> Result<Self> {
        let socket = Socket::new(NETLINK_NETFILTER)?;
        setsockopt(&socket, sockopt::RcvBufForce, &BUFFER_LEN)?;
        let bind = config_request(NetfilterProtoFamily::Unspec, TRACE_GROUP, vec![ConfigCmd::Bind.into()]);
        let refusal = netlink::send_batch(&socket, &netlink::encode(bind, 0))?.pop();
        let bound = refusal.map_or(Ok(Self(socket)), |(_, error)| Err(error));
        bound.with_context(|| format!("cannot listen to the nflog group {TRACE_GROUP}; load nfnetlink_log"))
    }

    pub(crate) fn drain(&self, trace: &mut Trace) -> Result<()> {
        for _ in 0..DATAGRAMS_AT_ONCE {
            match netlink::receive(&self.0, libc::MSG_DONTWAIT) {
                Ok(datagram) => {
                    let objects = netlink::messages(&datagram).filter_map(|message| Object::of(&message));
                    trace.packets.extend(objects.filter_map(|object| packet(&object)));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => trace.has_gap = true,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

fn packet(object: &Object) -> Option<TracedPacket> {
    let (bytes, set) = (object.attributes().get(PAYLOAD)?.0, object.attributes().text(PREFIX)?);
    // The log does not say how much it has cut off.
    let stated = LaxIpSlice::from_slice(bytes).map(|(ip, _)| match ip {
        LaxIpSlice::Ipv4(ip) => ip.header().total_len().into(),
        LaxIpSlice::Ipv6(ip) => ip.header().header_len() + usize::from(ip.header().payload_length()),
    });
    Some(TracedPacket {
        time: Timestamp::now(),
        length: stated.unwrap_or(0).max(bytes.len()) as u32,
        dropped: set.strip_prefix("dropped_").map(String::from),
        bytes: k8s_openapi::ByteString(bytes.into()),
    })
}
