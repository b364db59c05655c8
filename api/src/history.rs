//! Who held each address, and when.
//!
//! The records are spread by address over a fixed number of slices, each of a bounded size. So no
//! churn can add objects without end, and one address's history is read with a few requests.

use std::net::IpAddr;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{nat::WorkloadKind, routed::Allocation};

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "local.sdn.cozystack.io",
    version = "v1alpha1",
    kind = "IPAddressHistory",
    plural = "ipaddresshistories",
    doc = "The time that the IPAddressHistorySlices cover. The controller writes the only one, named `cluster`.",
    derive = "PartialEq",
    printcolumn(name = "Since", type_ = "string", json_path = ".spec.since"),
    printcolumn(name = "Until", type_ = "string", json_path = ".spec.until")
)]
#[serde(rename_all = "camelCase")]
pub struct IPAddressHistorySpec {
    /// How long a record is kept after it ends.
    #[schemars(with = "i32", range(min = 1, max = u16::MAX))]
    pub retention_days: u16,
    /// What ended before this was never recorded, or has expired.
    #[schemars(with = "Time")]
    pub since: Timestamp,
    /// Every change that the controller saw before this is in the slices.
    #[schemars(with = "Time")]
    pub until: Timestamp,
    /// When no controller recorded, oldest first. What both began and ended in a gap has no record.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = IPAddressHistory::MAX_GAPS))]
    pub gaps: Vec<Gap>,
}

impl IPAddressHistory {
    pub const NAME: &str = "cluster";
    pub const MAX_GAPS: usize = 128;
    /// How often the controller moves `until` on.
    pub const RENEW_EVERY: SignedDuration = SignedDuration::from_secs(10);
    /// An `until` older than this means that no controller records.
    pub const STALE_AFTER: SignedDuration = SignedDuration::from_secs(30);
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Gap {
    /// The last time that is known to be recorded.
    #[schemars(with = "Time")]
    pub from: Timestamp,
    /// When recording began again.
    #[schemars(with = "Time")]
    pub until: Timestamp,
}

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "local.sdn.cozystack.io",
    version = "v1alpha1",
    kind = "IPAddressHistorySlice",
    doc = "Who held some of the addresses, and when. The controller writes it, and `kubectl mooring history` reads it.",
    derive = "PartialEq"
)]
pub struct IPAddressHistorySliceSpec {
    /// In the order that they began.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub records: Vec<Record>,
    /// What is still known of the records that were dropped for want of room.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = IPAddressHistorySlice::MAX_SUMMARIES))]
    pub dropped: Vec<Dropped>,
    /// The last change that was written, so that a retry does not write it twice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cursor: Option<Cursor>,
}

impl IPAddressHistorySlice {
    /// Those that have not ended are as many as the addresses in use, and are never dropped.
    pub const MAX_ENDED_RECORDS: usize = 512;
    pub const MAX_SUMMARIES: usize = 64;

    /// The slice of an address, or of a prefix that starts there: one of 256. Stored records depend on this.
    pub fn name_for(first: IpAddr) -> String {
        let hash = |octets: &[u8]| octets.iter().fold(0u8, |sum, &it| sum.wrapping_mul(31).wrapping_add(it));
        let number = match first {
            IpAddr::V4(ip) => hash(&ip.octets()),
            IpAddr::V6(ip) => hash(&ip.octets()),
        };
        format!("slice-{number:02x}")
    }
}

/// One holder's time with one address.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Record {
    #[serde(flatten)]
    pub holder: Holder,
    pub from: Moment,
    /// Absent while it lasts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<Moment>,
}

/// A claim that is bound to an address, or a workload that the address is placed on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Holder {
    /// An address or a prefix.
    #[schemars(with = "String")]
    pub address: Allocation,
    pub namespace: String,
    pub kind: HolderKind,
    pub name: String,
    pub uid: String,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, strum::Display,
)]
pub enum HolderKind {
    IPAddressClaim,
    VirtualMachineInstance,
    Pod,
    Service,
}

impl From<WorkloadKind> for HolderKind {
    fn from(kind: WorkloadKind) -> Self {
        match kind {
            WorkloadKind::VirtualMachineInstance => Self::VirtualMachineInstance,
            WorkloadKind::Pod => Self::Pod,
            WorkloadKind::Service => Self::Service,
        }
    }
}

/// The bounds of a change's time. They are equal if a controller saw it happen.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Moment {
    /// Absent if unknown.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Time>")]
    pub earliest: Option<Timestamp>,
    /// When a controller saw it, or found that it had happened.
    #[schemars(with = "Time")]
    pub latest: Timestamp,
}

impl From<Timestamp> for Moment {
    fn from(time: Timestamp) -> Self {
        Self { earliest: Some(time), latest: time }
    }
}

/// Some records of one namespace and family, which all lay within these addresses and times.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Dropped {
    /// Absent if they were of several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    #[schemars(with = "String")]
    pub first_address: IpAddr,
    #[schemars(with = "String")]
    pub last_address: IpAddr,
    /// The earliest start. Absent if unknown.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Time>")]
    pub from: Option<Timestamp>,
    /// The latest end.
    #[schemars(with = "Time")]
    pub until: Timestamp,
    #[schemars(with = "i64", range(min = 1))]
    pub count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cursor {
    /// When the controller that wrote it began to record.
    #[schemars(with = "Time")]
    pub started: Timestamp,
    #[schemars(with = "i64", range(min = 0))]
    pub sequence: u64,
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn neighbours_are_spread_evenly_and_an_address_never_changes_its_slice() {
        let name = |text: String| IPAddressHistorySlice::name_for(text.parse().unwrap());
        assert!((0..=255).map(|n| name(format!("192.0.2.{n}"))).all_unique());
        assert!((0..=255).map(|n| name(format!("2001:db8:0:{n:x}::"))).all_unique());
        assert_eq!(name("203.0.113.1".into()), "slice-05");
    }
}
