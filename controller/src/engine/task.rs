//! The tasks: which stage reconciles which object.

use std::rc::Rc;

use mooring_api::nat::Workload;
use tracing::{Span, debug_span};

use crate::{
    association, attachments,
    decision::{Context, Plan, Problem, Subject},
    fence,
    index::{Index, Key, Kind},
    ledger, neighbours, placement, provisioners,
    settings::Settings,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Attachments,
    Ledger,
    Provisioners,
    Association,
    Placement,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Task {
    /// One stage reconciles one object.
    Object(Stage, Kind, Key),
    /// The NATMaps of one workload.
    Workload(Rc<Workload>),
    NatConfig(placement::config::List),
    /// The ranges that the admission policies read.
    FencedRanges,
    /// Finding out whether a cached object still exists.
    Verify(Kind, Key),
    /// Warning of an object for as long as it cannot be decoded.
    Undecodable(Kind, Key),
}

impl Task {
    /// The tasks that no object starts.
    pub(super) fn singletons(settings: &Settings) -> impl Iterator<Item = Self> + use<> {
        use placement::config::List::*;
        let lists = [Internal, Problems, Restore, Routed, NodeAddresses, Served, SuspendedPods, Blackholes];
        let lists = settings.placement.then_some(lists.map(Self::NatConfig));
        lists.into_iter().flatten().chain(settings.ranges_service.is_some().then_some(Self::FencedRanges))
    }

    /// The tasks that a new object starts.
    pub(super) fn started_by(kind: Kind, key: &Key, index: &Index, settings: &Settings) -> Vec<Self> {
        use Stage::*;
        let stages: &[Stage] = match kind {
            Kind::Attachment | Kind::HttpRoute | Kind::TlsRoute | Kind::TcpRoute => &[Attachments],
            Kind::Class => &[Ledger, Provisioners],
            Kind::Address | Kind::Claim => &[Ledger, Provisioners, Association],
            Kind::Service => &[Attachments, Association, Placement],
            Kind::Gateway => &[Association],
            Kind::Namespace => &[Ledger],
            Kind::NatMap => {
                let workload = index.nat_maps.get(key).map(|map| Rc::new(map.spec.workload.clone()));
                return workload.map(Self::Workload).into_iter().collect();
            }
            _ => &[],
        };
        let is_on = |stage: &&Stage| match stage {
            Attachments => settings.attachments,
            Ledger => settings.ledger,
            Provisioners | Association => !settings.provisioners.is_empty(),
            Placement => settings.placement,
        };
        stages.iter().filter(is_on).map(|&stage| Self::Object(stage, kind, key.clone())).collect()
    }

    /// The namespace that the task works for. An address counts as its claim's.
    pub(super) fn namespace<'a>(&'a self, index: &'a Index) -> &'a str {
        match self {
            Self::Object(_, Kind::Address, key) => {
                index.addresses.get(key).and_then(|address| address.claim.as_ref()).map_or("", Key::namespace)
            }
            Self::Object(_, Kind::Namespace, key) => key.name(),
            Self::Object(_, _, key) | Self::Verify(_, key) | Self::Undecodable(_, key) => key.namespace(),
            Self::Workload(workload) => &workload.namespace,
            _ => "",
        }
    }

    /// The span that names this task in the log, from its decision to its last write.
    pub(super) fn span(&self) -> Span {
        match self {
            Self::Object(stage, kind, key) => debug_span!("reconcile", ?stage, ?kind, object = %key),
            Self::Workload(it) => {
                let object = format_args!("{}/{}", it.namespace, it.name);
                debug_span!("reconcile", stage = ?Stage::Placement, kind = ?it.kind, %object)
            }
            task => debug_span!("reconcile", ?task),
        }
    }

    /// Decides what to write. `nominees` are the Services that last chose this task's workload.
    pub(super) fn reconcile(&self, cx: &Context, nominees: &[Key], plan: &mut Plan) -> Subject {
        match self {
            Self::Object(stage, kind, key) => {
                reconcile_object(cx, *stage, *kind, key, plan).unwrap_or(Subject::Gone)
            }
            Self::Workload(workload) => placement::map::reconcile(cx, workload, nominees, plan),
            Self::NatConfig(list) => {
                placement::config::reconcile(cx, *list, plan);
                Subject::Present
            }
            Self::FencedRanges => {
                fence::ranges::publish(cx, plan);
                Subject::Present
            }
            Self::Verify(..) | Self::Undecodable(..) => Subject::Gone,
        }
    }
}

fn reconcile_object(cx: &Context, stage: Stage, kind: Kind, key: &Key, plan: &mut Plan) -> Option<Subject> {
    use Stage::*;
    let Index { attachments, classes, claims, addresses, services, gateways, namespaces, .. } = cx.index;
    let Index { http_routes, tls_routes, tcp_routes, .. } = cx.index;
    // Under another's schema allowances vanish, and its own controller binds the claims.
    let binds = stage == Ledger || (stage, kind) == (Provisioners, Kind::Claim);
    if binds && let Some(Problem { reason, message }) = neighbours::narrow_ledger(cx) {
        match kind {
            Kind::Class => plan.warn(classes.get(key)?, reason, message),
            Kind::Claim if !claims.get(key)?.is_bound() => plan.warn(claims.get(key)?, reason, message),
            Kind::Address => _ = addresses.get(key)?,
            Kind::Namespace => _ = namespaces.get(key)?,
            _ => {}
        }
        return Some(Subject::Present);
    }
    match (stage, kind) {
        (Attachments, Kind::Attachment) => attachments::reconcile(cx, attachments.get(key)?, plan),
        (Attachments, Kind::HttpRoute) => {
            attachments::sweep_route(cx, http_routes, http_routes.get(key)?, plan)
        }
        (Attachments, Kind::TlsRoute) => attachments::sweep_route(cx, tls_routes, tls_routes.get(key)?, plan),
        (Attachments, Kind::TcpRoute) => attachments::sweep_route(cx, tcp_routes, tcp_routes.get(key)?, plan),
        (Attachments, Kind::Service) => attachments::sweep_service(cx, services.get(key)?, plan),
        (Ledger, Kind::Class) => ledger::class::reconcile(cx, classes.get(key)?, plan),
        (Ledger, Kind::Claim) => ledger::claim::reconcile(cx, claims.get(key)?, plan),
        (Ledger, Kind::Address) => ledger::address::reconcile(cx, addresses.get(key)?, plan),
        (Ledger, Kind::Namespace) => ledger::namespace::reconcile(cx, namespaces.get(key)?, plan),
        (Provisioners, Kind::Class) => {
            provisioners::class::reconcile(cx, classes.get(key)?, plan);
            fence::external_ips::report(cx, classes.get(key)?, plan);
        }
        // It runs even where another controller keeps the ledger.
        (Provisioners, Kind::Claim) => ledger::allocate::reconcile(cx, claims.get(key)?, plan),
        (Provisioners, Kind::Address) => provisioners::address::reconcile(cx, addresses.get(key)?, plan),
        (Association, Kind::Claim) => association::claim::reconcile(cx, claims.get(key)?, plan),
        (Association, Kind::Address) => association::address::reconcile(cx, addresses.get(key)?, plan),
        (Association, Kind::Service) => {
            if !fence::external_ips::evict(cx, services.get(key)?, plan) {
                association::service::reconcile(cx, services.get(key)?, plan);
            }
        }
        (Association, Kind::Gateway) => association::gateway::reconcile(cx, gateways.get(key)?, plan),
        (Placement, Kind::Service) => {
            let workload = placement::service::reconcile(cx, services.get(key)?, plan);
            return Some(workload.map_or(Subject::Present, Subject::Nominates));
        }
        _ => return None,
    }
    Some(Subject::Present)
}
