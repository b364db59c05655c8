//! What every node does for the cluster's suspensions, wherever their workloads run.

use super::Plan;
use crate::{
    desired::Desired,
    host::{BLACKHOLE_TABLE, Route},
};

pub(super) fn add(plan: &mut Plan, desired: &Desired) {
    let config = &desired.node.config;
    plan.suspended_pods = config.suspended_pods.iter().map(|pod| pod.ip).collect();
    plan.suspensions_digest = config.suspensions_digest();
    let blackholes = config.blackholes.iter().filter(|net| net.prefix_len() > 0);
    plan.routing.routes.extend(blackholes.map(|net| Route {
        destination: net.trunc(),
        table: BLACKHOLE_TABLE,
        hop: None,
    }));
}
