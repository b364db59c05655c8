//! `history`: who held an address, and when.

use anyhow::{Context, Result};
use futures::future::try_join_all;
use ipnet::IpNet;
use itertools::Itertools;
use jiff::Timestamp;
use kube::Api;
use mooring_api::{
    history::{Dropped, Gap, IPAddressHistory, IPAddressHistorySlice, IPAddressHistorySpec, Moment, Record},
    range::Range,
    routed::{Allocation, PREFIX_LENGTHS},
};
use serde::Serialize;

use super::count;
use crate::{
    cluster::{Cluster, plain},
    output::{self, Output},
    selector,
    time::{self, Period, utc},
};

#[derive(clap::Args)]
pub(crate) struct History {
    /// An IP address or a prefix, which need not exist any more
    #[arg(value_parser = selector::ip_or_prefix, value_name = "ADDRESS")]
    ip: Allocation,
    /// Only who held it then, such as '2026-01-31 14:05 UTC', 'last tuesday' or '2h ago'
    #[arg(long, value_parser = time::past, value_name = "TIME", allow_hyphen_values = true)]
    at: Option<Period>,
}

/// What the cluster knows of one address's holders, and what it may have missed.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct AddressHistory {
    address: Allocation,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) at: Option<Period>,
    /// Oldest first.
    pub(super) records: Vec<Entry>,
    /// The summaries that may stand for further records.
    dropped: Vec<Dropped>,
    /// When no controller recorded. The last reaches to now if none does.
    gaps: Vec<Gap>,
    recorded_since: Timestamp,
    recorded_until: Timestamp,
    retention_days: u16,
}

#[derive(Debug, Serialize)]
pub(super) struct Entry {
    #[serde(flatten)]
    pub(super) record: Record,
    /// Whether it held the address at the time asked for, wherever within their bounds its ends lie.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) certain: Option<bool>,
}

/// Reads the history of an address, or with `at` the part of it that touches that time.
pub(super) async fn read(
    cluster: &Cluster,
    address: Allocation,
    at: Option<Period>,
) -> Result<AddressHistory> {
    // First, so that the slices have all that it vouches for.
    let coverage = Api::<IPAddressHistory>::all(cluster.client.clone()).get_opt(IPAddressHistory::NAME).await;
    let coverage = coverage.map_err(plain)?.context(
        "this cluster has recorded no history; upgrade the chart with history.enabled=true, and see that the controller runs",
    )?;
    let slices = match address.prefix_length() {
        // Whatever lies in a prefix may be in any slice.
        Some(_) => cluster.list().await?,
        None => {
            let api = Api::<IPAddressHistorySlice>::all(cluster.client.clone());
            let around = PREFIX_LENGTHS.filter_map(|length| IpNet::new(address.first(), length).ok());
            let firsts = around.map(|net| net.network()).chain([address.first()]);
            let names = firsts.map(IPAddressHistorySlice::name_for).unique().collect_vec();
            let found = try_join_all(names.iter().map(|name| api.get_opt(name))).await.map_err(plain)?;
            found.into_iter().flatten().collect()
        }
    };
    Ok(AddressHistory::select(address, at, coverage.spec, slices, Timestamp::now()))
}

impl AddressHistory {
    fn select(
        address: Allocation,
        at: Option<Period>,
        coverage: IPAddressHistorySpec,
        slices: Vec<IPAddressHistorySlice>,
        now: Timestamp,
    ) -> Self {
        let IPAddressHistorySpec { retention_days, since, until: recorded_until, mut gaps } = coverage;
        let is_stale = now.duration_since(recorded_until) > IPAddressHistory::STALE_AFTER;
        gaps.extend(is_stale.then_some(Gap { from: recorded_until, until: now }));
        let touches = |from: Option<Timestamp>, until: Option<Timestamp>| {
            at.is_none_or(|at| from.is_none_or(|it| it < at.end) && until.is_none_or(|it| at.start <= it))
        };
        gaps.retain(|gap| touches(Some(gap.from), Some(gap.until)));

        let wanted = Range::from(address.net());
        let (records, dropped): (Vec<_>, Vec<_>) =
            slices.into_iter().map(|slice| (slice.spec.records, slice.spec.dropped)).unzip();
        let records = records.into_iter().flatten().filter(|it| {
            wanted.overlaps(&it.holder.address.net().into())
                && touches(it.from.earliest, it.until.map(|until| until.latest))
        });
        let entry = |record: Record| {
            let seen_until = match record.until {
                Some(until) => Some(until.earliest.unwrap_or(record.from.latest)),
                None => is_stale.then_some(recorded_until.max(record.from.latest)),
            };
            Entry { certain: at.map(|_| touches(Some(record.from.latest), seen_until)), record }
        };
        let dropped = dropped.into_iter().flatten().filter(|it| {
            it.first_address <= wanted.last()
                && wanted.first() <= it.last_address
                && touches(it.from, Some(it.until))
        });
        Self {
            address,
            at,
            records: records.sorted_by_key(|it| it.from.latest).map(entry).collect(),
            dropped: dropped.collect(),
            gaps,
            recorded_since: since,
            recorded_until,
            retention_days,
        }
    }

    /// Why the records may not be the whole truth, in sentences.
    pub(super) fn caveats(&self) -> Vec<String> {
        let mut caveats = Vec::new();
        if self.at.is_none_or(|at| at.start < self.recorded_since) {
            caveats.push(format!(
                "The history reaches back to {}, and keeps a record for {} after it ends.",
                utc(self.recorded_since),
                count(self.retention_days.into(), "day")
            ));
        }
        caveats.extend(self.dropped.iter().map(|it| {
            format!(
                "For want of room, {} of {} between {} and {} had to go, for {}.",
                count(it.count as usize, "record"),
                it.namespace.as_ref().map_or("several namespaces".into(), |name| format!("namespace {name}")),
                it.from.map_or("an unknown time".into(), utc),
                utc(it.until),
                match it.first_address == it.last_address {
                    true => it.first_address.to_string(),
                    false => format!("some addresses from {} to {}", it.first_address, it.last_address),
                }
            )
        }));
        if let [earlier @ .., last] = &self.gaps[..] {
            let more = match earlier.len() {
                0 => String::new(),
                number => format!(", nor in {} before that (see -o json)", count(number, "gap")),
            };
            caveats.push(format!(
                "No controller recorded from {} to {}{more}. A holder that came and went meanwhile is missing.",
                utc(last.from),
                utc(last.until)
            ));
        }
        caveats
    }
}

pub(super) fn moment(Moment { earliest, latest }: Moment) -> String {
    match earliest.map(utc) {
        Some(earliest) if earliest == utc(latest) => earliest,
        Some(earliest) => format!("between {earliest} and {}", utc(latest)),
        None => format!("before {}", utc(latest)),
    }
}

impl History {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        let history = read(cluster, self.ip, self.at).await?;
        output.show(&history, || {
            if let Some(Period { start, end }) = self.at {
                output::note(&match end.duration_since(start).as_secs() {
                    ..=1 => format!("At {}:", utc(start)),
                    _ => format!("From {} until {}:", utc(start), utc(end)),
                });
            }
            let rows = &history.records;
            let has_others = rows.iter().any(|row| row.record.holder.address != self.ip);
            if rows.is_empty() {
                output::note(&format!("No holder of {} is on record.", self.ip));
            } else {
                output::table(
                    rows,
                    &[
                        ("ADDRESS", has_others, &|row| row.record.holder.address.to_string()),
                        ("NAMESPACE", true, &|row| row.record.holder.namespace.clone()),
                        ("KIND", true, &|row| row.record.holder.kind.to_string()),
                        ("NAME", true, &|row| row.record.holder.name.clone()),
                        ("FROM", true, &|row| moment(row.record.from)),
                        ("UNTIL", true, &|row| row.record.until.map(moment).unwrap_or_default()),
                        ("CERTAIN", self.at.is_some(), &|row| {
                            if row.certain == Some(true) { "yes" } else { "no" }.into()
                        }),
                        ("UID", output.is_wide(), &|row| row.record.holder.uid.clone()),
                    ],
                )?;
            }
            Ok(())
        })?;
        history.caveats().iter().for_each(|caveat| output::note(caveat));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn hour(hour: i64) -> Timestamp {
        Timestamp::from_second(hour * 3600).unwrap()
    }

    /// Recorded from hour 1 to hour 9, but for 5 to 7, and asked for at `now`.
    fn select(address: &str, at: Option<i64>, now: i64) -> AddressHistory {
        let between = |earliest, latest| json!({ "earliest": hour(earliest), "latest": hour(latest) });
        let record = |address, namespace, from, until| {
            json!({
                "address": address, "namespace": namespace, "kind": "IPAddressClaim", "name": "web", "uid": "",
                "from": from, "until": until,
            })
        };
        let records = [
            record("192.0.2.1", "a", between(2, 2), between(5, 7)),
            record("192.0.2.1", "b", between(5, 7), json!(null)),
            record("2001:db8::/64", "c", json!({ "latest": hour(1) }), json!(null)),
        ];
        let dropped = json!({
            "namespace": "d", "firstAddress": "192.0.2.2", "lastAddress": "192.0.2.9",
            "from": hour(2), "until": hour(3), "count": 7,
        });
        let slice = from_value(json!({ "records": records, "dropped": [dropped] })).unwrap();
        let gaps = vec![Gap { from: hour(5), until: hour(7) }];
        let coverage = IPAddressHistorySpec { retention_days: 90, since: hour(1), until: hour(9), gaps };
        let at = at.map(|it| Period { start: hour(it), end: hour(it) + jiff::SignedDuration::from_secs(1) });
        let slices = vec![IPAddressHistorySlice::new("slice", slice)];
        AddressHistory::select(address.parse().unwrap(), at, coverage, slices, hour(now))
    }

    #[test]
    fn an_answer_is_certain_only_within_what_was_seen_and_says_what_may_be_missing() {
        for (address, at, now, holders, caveat) in [
            ("192.0.2.1", Some(1), 9, "", ""),
            ("192.0.2.1", Some(3), 9, "a", ""),
            ("192.0.2.1", Some(6), 9, "a? b?", "No controller recorded from 1970-01-01T05:00:00Z"),
            ("192.0.2.1", Some(9), 9, "b", ""),
            ("192.0.2.1", Some(11), 12, "b?", "No controller recorded from 1970-01-01T09:00:00Z"),
            ("192.0.2.1", None, 12, "a b", "nor in 1 gap before"),
            ("192.0.2.5", Some(3), 9, "", "7 records of namespace d"),
            ("192.0.2.5", Some(4), 9, "", ""),
            ("2001:db8::7", Some(0), 9, "c?", "reaches back to 1970-01-01T01:00:00Z"),
            ("2001:db8::/48", Some(2), 9, "c", ""),
        ] {
            let history = select(address, at, now);
            let mark = |it: &Entry| if it.certain == Some(false) { "?" } else { "" };
            let found =
                history.records.iter().map(|it| it.record.holder.namespace.clone() + mark(it)).join(" ");
            let caveats = history.caveats().join(" ");
            assert_eq!(found, holders, "{address} at {at:?}");
            assert!(caveats.contains(caveat) && caveats.is_empty() == caveat.is_empty(), "{at:?}: {caveats}");
        }
    }
}
