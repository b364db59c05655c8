//! A set element's own `limit rate over`, in the kernel's form. The numbers are those of `nf_tables.h`.

use netlink_packet_netfilter::nftables::SetElementAttribute;
use rtnetlink::packet_core::DefaultNla;

use super::netlink::{Attributes, nested};

/// Of an element.
pub(super) const EXPRESSION: u16 = 7;
const NAME: u16 = 1;
pub(super) const EXPRESSION_DATA: u16 = 2;
const RATE: u16 = 1;
const UNIT_SECONDS: u16 = 2;
const BURST: u16 = 3;
const COUNTS_BYTES: u16 = 4;
const IS_INVERTED: u16 = 5;

/// So many a second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Rate {
    Bytes(u64),
    Packets(u64),
}

impl Rate {
    pub(super) fn read(element: Attributes) -> Option<Self> {
        let limit =
            element.get(EXPRESSION).filter(|it| it.text(NAME) == Some("limit"))?.get(EXPRESSION_DATA)?;
        let unit = if limit.u32(COUNTS_BYTES)? == 1 { Self::Bytes } else { Self::Packets };
        limit.u64(RATE).map(unit)
    }

    /// Either kind saves up one second's worth.
    pub(super) fn write(self) -> SetElementAttribute {
        let (rate, burst, counts_bytes) = match self {
            // Here the burst comes on top, and lets an offloaded packet pass even the lowest limit.
            Self::Bytes(rate) => (rate, u16::MAX.into(), 1_u32),
            Self::Packets(rate) => (rate, rate.try_into().unwrap_or(u32::MAX), 0),
        };
        let limit = [
            DefaultNla::new(RATE, rate.to_be_bytes().into()),
            DefaultNla::new(UNIT_SECONDS, 1_u64.to_be_bytes().into()),
            DefaultNla::new(BURST, burst.to_be_bytes().into()),
            DefaultNla::new(COUNTS_BYTES, counts_bytes.to_be_bytes().into()),
            DefaultNla::new(IS_INVERTED, 1_u32.to_be_bytes().into()),
        ];
        let expression = [DefaultNla::new(NAME, b"limit\0".into()), nested(EXPRESSION_DATA, &limit)];
        SetElementAttribute::Other(nested(EXPRESSION, &expression))
    }
}
