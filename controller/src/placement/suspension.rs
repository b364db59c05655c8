//! Finds what an admin has suspended: addresses, VMs and whole tenants.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use mooring_api::{
    Reason,
    nat::{NATConfig, SuspendedPod, Workload},
};

use crate::{
    decision::{Context, Plan, Problem},
    index::{Link, NatConfig},
};

/// How long a pod's IP stays stopped after the pod has left the API. One with no grace period runs on for a moment.
const AFTERLIFE: SignedDuration = SignedDuration::from_secs(30);

pub(crate) fn of_address(cx: &Context, ip: IpAddr) -> Option<Problem> {
    let reason = cx.index.address_of(ip)?.suspended.as_ref()?;
    Some(Problem::new(Reason::Suspended, format!("an admin has suspended {ip}: {reason:?}")))
}

pub(crate) fn of_workload(cx: &Context, workload: &Workload) -> Option<Problem> {
    let notice = cx.index.namespaces.named(&workload.namespace)?.suspensions.notice(workload)?;
    Some(Problem::new(Reason::Suspended, notice))
}

/// Why an address carries no traffic for this workload, if it does not.
pub(super) fn of(cx: &Context, ip: IpAddr, workload: &Workload) -> Option<Problem> {
    of_workload(cx, workload).or_else(|| of_address(cx, ip))
}

/// The NATConfig's list of pod IPs. Each of those pods is told why.
pub(super) fn pods(cx: &Context, config: &NatConfig, plan: &mut Plan) -> Vec<SuspendedPod> {
    let mut stopped = BTreeMap::new();
    for namespace in cx.index.namespaces.linked(&Link::Suspended) {
        for pod in cx.index.pods.linked(&Link::Namespace(namespace.meta.key.name().into())) {
            if let Some(notice) = namespace.suspensions.notice(&pod.workload()) {
                plan.warn(pod, Reason::Suspended, notice);
                stopped.extend(pod.ips.iter().map(|&ip| (ip, None)));
            }
        }
    }
    // The API server keeps whole seconds.
    let later = Timestamp::from_second((cx.now + AFTERLIFE).as_second()).unwrap_or(cx.now);
    for SuspendedPod { ip, until } in &config.spec.suspended_pods {
        let end = until.as_ref().map_or(later, |time| time.0);
        if cx.now < end && cx.index.pods.count(&Link::Ip(*ip)) == 0 {
            plan.revisit_at(end);
            stopped.insert(*ip, Some(Time(end)));
        }
    }
    stopped.into_iter().map(|(ip, until)| SuspendedPod { ip, until }).take(NATConfig::MAX_RANGES).collect()
}

pub(super) fn problem(config: &NatConfig) -> Option<Problem> {
    let most = NATConfig::MAX_RANGES;
    let message =
        format!("only {most} pod IPs can be suspended, and the rest still reach the outside; delete some");
    (config.spec.suspended_pods.len() >= most).then(|| Problem::new(Reason::LimitExceeded, message))
}

pub(super) fn blackholes(cx: &Context) -> Vec<IpNet> {
    let addresses = cx.index.addresses.linked(&Link::Suspended).filter(|it| it.is_blackholed);
    addresses.filter_map(|it| Some(it.allocation()?.net())).sorted().dedup().collect()
}
