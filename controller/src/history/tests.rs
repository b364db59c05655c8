use std::net::Ipv6Addr;

use itertools::Itertools;
use mooring_api::history::{Dropped, HolderKind};

use super::*;

const IP: &str = "203.0.113.1";
const DAY: i64 = 86_400;

fn time(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn claim(address: &str, namespace: &str, uid: impl ToString) -> Holder {
    let (address, kind) = (address.parse().unwrap(), HolderKind::IPAddressClaim);
    Holder { address, namespace: namespace.into(), kind, name: "web".into(), uid: uid.to_string() }
}

/// A recorder that keeps records for a week, and the slices that it has written.
struct Bench {
    recorder: Recorder,
    slices: BTreeMap<String, IPAddressHistorySliceSpec>,
}

impl Bench {
    fn new() -> Self {
        Self { recorder: Recorder::new(time(0), 7, None, Vec::new(), Vec::new()), slices: BTreeMap::new() }
    }

    fn restart(&mut self, checkpoint: Option<i64>, second: i64, found: &[(Holder, Option<i64>)]) {
        let found = found.iter().cloned().map(|(holder, it)| Sighting { holder, not_before: it.map(time) });
        let stored = self.slices.keys().cloned().collect();
        self.recorder = Recorder::new(time(second), 7, checkpoint.map(time), found.collect(), stored);
    }

    fn hold(&mut self, holder: Holder, from: i64, until: Option<i64>) {
        let address = holder.address.first();
        self.recorder.observe(Observation { address, time: time(from), holders: vec![holder] });
        if let Some(until) = until {
            self.recorder.observe(Observation { address, time: time(until), holders: Vec::new() });
        }
    }

    fn write_and_lose_the_replies(&mut self, second: i64) {
        for name in self.recorder.due() {
            let slice = self.slices.entry(name.clone()).or_default();
            *slice = self.recorder.update(&name, slice, time(second));
        }
    }

    fn write(&mut self, second: i64) {
        self.write_and_lose_the_replies(second);
        self.recorder.due().iter().for_each(|name| self.recorder.written(name));
    }

    fn slice(&self) -> &IPAddressHistorySliceSpec {
        self.slices.values().exactly_one().ok().unwrap()
    }

    /// Each as `NAMESPACE FROM UNTIL`, with a bound as `EARLIEST..LATEST`.
    fn records(&self) -> Vec<String> {
        let moment = |it: Moment| {
            let bounds = [it.earliest, Some(it.latest)].into_iter().dedup();
            bounds.map(|it| it.map_or("?".into(), |it| it.as_second().to_string())).join("..")
        };
        let line = |it: &Record| {
            format!("{} {} {}", it.holder.namespace, moment(it.from), it.until.map_or("-".into(), moment))
        };
        self.slice().records.iter().map(line).collect()
    }
}

#[test]
fn a_write_whose_reply_was_lost_is_not_made_twice() {
    let mut bench = Bench::new();
    bench.restart(None, 5, &[(claim(IP, "a", 1), None)]);
    bench.hold(claim(IP, "b", 2), 10, Some(20));
    bench.write_and_lose_the_replies(21);
    bench.hold(claim(IP, "c", 3), 30, None);
    bench.write(31);
    assert_eq!(bench.records(), ["a ?..5 10", "b 10 20", "c 30 -"]);
}

#[test]
fn what_changed_while_nobody_recorded_gets_bounds_and_the_rest_is_not_written() {
    let mut bench = Bench::new();
    bench.hold(claim(IP, "a", 1), 10, None);
    bench.write(11);
    let before = bench.slices.clone();
    bench.restart(Some(20), 50, &[(claim(IP, "a", 1), Some(10))]);
    bench.write(51);
    assert_eq!(bench.slices, before);

    bench.restart(Some(60), 100, &[(claim(IP, "b", 2), Some(80))]);
    bench.write(101);
    // This leader died before it moved the checkpoint on.
    bench.restart(Some(60), 200, &[]);
    bench.write(201);
    assert_eq!(bench.records(), ["a 10 60..100", "b 80..100 100..200"]);
}

#[test]
fn a_record_expires_by_its_end_however_old_its_start() {
    let mut bench = Bench::new();
    bench.hold(claim(IP, "a", 1), 0, Some(DAY));
    bench.hold(claim(IP, "b", 2), DAY, None);
    bench.write(8 * DAY);
    assert_eq!(bench.records().len(), 2);
    bench.recorder.revisit(IPAddressHistorySlice::name_for(IP.parse().unwrap()));
    bench.write(8 * DAY + 1);
    assert_eq!(bench.records(), ["b 86400 -"]);
}

#[test]
fn churn_pushes_out_only_the_churn_and_leaves_a_summary() {
    let mut bench = Bench::new();
    bench.hold(claim(IP, "victim", 0), 0, Some(0));
    bench.hold(claim(IP, "churner", "long"), 1, Some(90));
    for n in 100..2100 {
        bench.hold(claim(IP, "churner", n), n, Some(n + 1));
        if n % 100 == 99 {
            bench.write(n + 1);
        }
    }
    let records = bench.records();
    assert_eq!((records.len(), &*records[0], &*records[1]), (512, "victim 0 0", "churner 1 90"));
    let summary = Dropped {
        namespace: Some("churner".into()),
        first_address: IP.parse().unwrap(),
        last_address: IP.parse().unwrap(),
        from: Some(time(100)),
        until: time(1590),
        count: 1490,
    };
    assert_eq!(bench.slice().dropped, [summary]);
}

#[test]
fn endless_addresses_and_namespaces_fit_one_object_and_every_lost_record_shows() {
    let mut bench = Bench::new();
    let addresses = (0..).map(|n| IpAddr::from(Ipv6Addr::from_bits((0x2001_0db8 << 96) + n)));
    let addresses = addresses.filter(|&ip| IPAddressHistorySlice::name_for(ip) == "slice-00").take(800);
    let longest = |(n, ip): (i64, IpAddr)| Holder {
        name: "n".repeat(253),
        ..claim(&ip.to_string(), &format!("{n:063}"), format!("{n:036}"))
    };
    let holders = (0..).zip(addresses).map(longest).collect_vec();
    (0..).zip(&holders).for_each(|(n, holder)| bench.hold(holder.clone(), n, Some(n + 1)));
    bench.write(1000);

    let slice = bench.slice();
    assert_eq!((slice.records.len(), slice.dropped.len()), (512, 64));
    assert!(serde_json::to_string(slice).unwrap().len() < 400_000);
    for (n, holder) in (0..).zip(&holders) {
        let covers = |it: &Dropped| {
            it.namespace.as_ref().is_none_or(|namespace| *namespace == holder.namespace)
                && (it.first_address..=it.last_address).contains(&holder.address.first())
                && it.from <= Some(time(n))
                && time(n + 1) <= it.until
        };
        assert!(
            slice.records.iter().any(|it| it.holder == *holder) || slice.dropped.iter().any(covers),
            "{n}"
        );
    }
}

#[test]
fn every_time_without_a_recorder_stays_in_a_gap() {
    let start = |second, days| Recorder::new(time(second), days, None, Vec::new(), Vec::new());
    let gap = |from, until| Gap { from: time(from), until: time(until) };
    let first = start(0, 7);
    let mut history = first.cover(None, time(1));
    for second in [11, 100, 110] {
        history = first.cover(Some(&history), time(second));
    }
    history = start(200, 7).cover(Some(&history), time(201));
    assert_eq!((history.since, &history.gaps[..]), (time(0), &[gap(11, 100), gap(110, 200)][..]));

    let restarts = (3..300).map(|n| n * 100);
    for second in restarts.clone() {
        history = start(second, 7).cover(Some(&history), time(second + 1));
    }
    assert_eq!(history.gaps.len(), IPAddressHistory::MAX_GAPS);
    assert!(
        restarts
            .map(|it| time(it - 50))
            .all(|it| history.gaps.iter().any(|gap| (gap.from..gap.until).contains(&it)))
    );

    // A longer retention brings nothing back.
    history = start(9 * DAY, 7).cover(Some(&history), time(9 * DAY));
    history = start(9 * DAY, 90).cover(Some(&history), time(9 * DAY + 1));
    assert_eq!((history.since, history.gaps.len()), (time(2 * DAY), 1));
}
