//! Leader election: chooses the one replica that writes, through a Lease.
//!
//! Every write names the version that it replaces, and a term is timed on this process's own
//! clock, so neither a race nor a difference between clocks makes two leaders.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
};
use kube::{Api, Client, api::PostParams};
use mooring_api::keys::CONTROLLER_LEASE as LEASE;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};

/// How long a standby must see the Lease unchanged before it takes it.
const DURATION: Duration = Duration::from_secs(10);
/// How long a renewal lets the leader write. The rest of `DURATION` is for requests under way.
const TERM: Duration = Duration::from_secs(7);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const RETRY_EVERY: Duration = Duration::from_millis(500);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Leadership {
    /// The Lease has not been read yet.
    Unknown,
    /// Sent anew each time that the leader is seen to be alive.
    Standby,
    /// Past `until` the replica waits: it still leads if it renews before another takes over.
    Leader {
        until: Instant,
    },
    Deposed,
}

impl Leadership {
    pub(super) fn may_write(self) -> bool {
        matches!(self, Self::Leader { until } if Instant::now() < until)
    }
}

#[derive(Debug, PartialEq)]
enum Step {
    Hold,
    Wait,
    Leave,
}

/// `holder` has left the Lease as it is for `unchanged_for`.
fn step(me: &str, has_led: bool, holder: Option<&str>, unchanged_for: Duration) -> Step {
    match holder {
        // A name belongs to one pod, so a restarted container need not wait for its earlier self.
        Some(holder) if holder == me => Step::Hold,
        _ if has_led => Step::Leave,
        Some(_) if unchanged_for < DURATION => Step::Wait,
        _ => Step::Hold,
    }
}

#[derive(Clone)]
pub(super) struct LeaderElection {
    leases: Api<Lease>,
    me: String,
    /// Told when the Lease is at an older version than before, so that etcd must have been restored.
    pub(super) went_back: Arc<Notify>,
}

/// What has been read of the Lease.
#[derive(Default)]
struct ObservedLease {
    /// Its last known version, and when that was first read.
    latest: Option<(Option<String>, Instant)>,
    revision: u64,
}

fn revision(lease: &Lease) -> Option<u64> {
    lease.metadata.resource_version.as_ref()?.parse().ok()
}

impl LeaderElection {
    pub(super) fn new(client: Client, me: String) -> Self {
        Self { leases: Api::default_namespaced(client), me, went_back: Arc::default() }
    }

    /// Keeps `leadership` current for as long as it is polled.
    pub(super) async fn run(self, leadership: watch::Sender<Leadership>) {
        let mut seen = ObservedLease::default();
        let mut answered = Instant::now();
        loop {
            let round = timeout(REQUEST_TIMEOUT, self.try_acquire(&leadership, &mut seen)).await;
            if matches!(round, Ok(Ok(_))) {
                answered = Instant::now();
            }
            match round.map_err(anyhow::Error::from).flatten() {
                Ok(Step::Hold) => sleep(RENEW_EVERY).await,
                Ok(Step::Wait) => sleep(RETRY_EVERY).await,
                Ok(Step::Leave) => return leadership.send_modify(|it| *it = Leadership::Deposed),
                Err(error) => {
                    tracing::warn!(%error, "the Lease {LEASE} could not be read or written; trying again");
                    // What keeps us from the API server may keep the leader from it too. But a live
                    // leader rides out a short gap, such as a change from one API server to another.
                    if answered.elapsed() >= REQUEST_TIMEOUT {
                        seen.latest = None;
                    }
                    sleep(RETRY_EVERY).await;
                }
            }
        }
    }

    async fn try_acquire(
        &self,
        leadership: &watch::Sender<Leadership>,
        seen: &mut ObservedLease,
    ) -> anyhow::Result<Step> {
        let started = Instant::now();
        let lease = self.leases.get_opt(LEASE).await?.unwrap_or_default();
        let version = &lease.metadata.resource_version;
        let old = lease.spec.clone().unwrap_or_default();
        if revision(&lease).is_some_and(|found| found < std::mem::replace(&mut seen.revision, found)) {
            // The holder that it names now may be long gone, so a leader stands by and is not deposed.
            leadership.send_replace(Leadership::Standby);
            self.went_back.notify_one();
            return Ok(Step::Wait);
        }
        seen.latest.take_if(|(known, _)| known != version);
        let is_renewed = seen.latest.is_none();
        let (_, since) = seen.latest.get_or_insert_with(|| (version.clone(), Instant::now()));

        let has_led = matches!(*leadership.borrow(), Leadership::Leader { .. });
        let holder = old.holder_identity.as_deref().filter(|holder| !holder.is_empty());
        let step = step(&self.me, has_led, holder, started.saturating_duration_since(*since));
        match step {
            Step::Hold => {
                seen.revision = revision(&self.write(lease, self.held(old)).await?).unwrap_or_default();
                leadership.send_replace(Leadership::Leader { until: started + TERM });
            }
            Step::Wait if is_renewed => _ = leadership.send_replace(Leadership::Standby),
            Step::Wait | Step::Leave => {}
        }
        Ok(step)
    }

    fn held(&self, old: LeaseSpec) -> LeaseSpec {
        let now = Some(MicroTime(Timestamp::now()));
        let is_new = old.holder_identity.as_ref() != Some(&self.me);
        LeaseSpec {
            holder_identity: Some(self.me.clone()),
            lease_duration_seconds: Some(DURATION.as_secs() as i32),
            acquire_time: if is_new { now.clone() } else { old.acquire_time },
            renew_time: now,
            lease_transitions: Some(old.lease_transitions.map_or(0, |n| n.saturating_add(is_new.into()))),
            ..LeaseSpec::default()
        }
    }

    async fn write(&self, old: Lease, spec: LeaseSpec) -> kube::Result<Lease> {
        let metadata = ObjectMeta { name: Some(LEASE.into()), ..old.metadata };
        let lease = Lease { metadata, spec: Some(spec) };
        match lease.metadata.resource_version {
            Some(_) => self.leases.replace(LEASE, &PostParams::default(), &lease).await,
            None => self.leases.create(&PostParams::default(), &lease).await,
        }
    }

    /// Frees the Lease if it is ours, so that a standby need not wait for it to lapse.
    pub(super) async fn resign(&self) {
        let release = async {
            loop {
                let lease = self.leases.get(LEASE).await?;
                let mut spec = lease.spec.clone().unwrap_or_default();
                if spec.holder_identity.take().as_ref() != Some(&self.me) {
                    return Ok(());
                }
                match self.write(lease, spec).await {
                    // Our last renewal was still on its way.
                    Err(kube::Error::Api(status)) if status.is_conflict() => {}
                    outcome => return outcome.map(drop),
                }
            }
        };
        let outcome = timeout(REQUEST_TIMEOUT, release).await;
        if !matches!(outcome, Ok(Ok(()))) {
            tracing::warn!(?outcome, "the Lease {LEASE} was not freed, and will lapse");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_free_lapsed_or_own_lease_is_taken_and_a_leader_that_lost_it_leaves() {
        let early = DURATION - Duration::from_millis(1);
        let late = DURATION;
        for (has_led, holder, unchanged_for, expected) in [
            (false, None, Duration::ZERO, Step::Hold),
            (false, Some("me"), Duration::ZERO, Step::Hold),
            (false, Some("other"), early, Step::Wait),
            (false, Some("other"), late, Step::Hold),
            (true, Some("me"), late, Step::Hold),
            (true, Some("other"), late, Step::Leave),
            (true, None, Duration::ZERO, Step::Leave),
        ] {
            assert_eq!(step("me", has_led, holder, unchanged_for), expected, "{has_led} {holder:?}");
        }
    }
}
