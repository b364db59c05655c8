//! The member `gateway`: a route on a shared Gateway, and a Service behind it.

mod backend;
mod contest;
mod domain;
mod place;
mod route;
mod status;
mod sweep;

use contest::Contest;
use mooring_api::{
    Reason,
    attachment::{EndpointAttachmentStatus, GatewayProtocol, OnGateway},
    condition::Verdict,
    hostname::Hostname,
};
use place::Place;
pub(crate) use sweep::sweep;

use super::{
    endpoint::Endpoint,
    gate::{self, Target},
    member::{Member, Stop},
    owned::Owned,
};
use crate::{
    decision::{Context, Plan, Problem},
    index::{Attachment, RouteRecord, Row, Service, Table},
    placement::suspension,
};

pub(super) struct Parts<'a, T> {
    attachment: &'a Row<Attachment>,
    asked: &'a OnGateway,
    routes: Owned<'a, T>,
    services: Owned<'a, Service>,
    is_kind_served: bool,
    /// The hostname, if it is the namespace's, and where the route is admitted.
    granted: Result<(Hostname, Place<'a>), Problem>,
}

impl<'a, T: RouteRecord> Parts<'a, T> {
    pub(super) fn find(
        cx: &Context<'a>,
        attachment: &'a Row<Attachment>,
        asked: &'a OnGateway,
        routes: &'a Table<T>,
    ) -> Self {
        Self {
            attachment,
            asked,
            routes: Owned::find(routes, attachment, &attachment.status.route_name),
            services: Owned::find(&cx.index.services, attachment, &attachment.status.service_name),
            is_kind_served: routes.is_served(),
            granted: place::grant(cx, attachment, asked),
        }
    }

    fn check_kind(&self) -> Result<(), Problem> {
        let needed = match self.asked.protocol {
            GatewayProtocol::Http => "1.0 or later",
            GatewayProtocol::TlsPassthrough => "1.5 or later",
            GatewayProtocol::Tcp => "with the experimental channel",
        };
        let message = format!(
            "this cluster has no {} in {}; an admin must install the Gateway API's CRDs, {needed}",
            self.asked.protocol.route_kind(),
            T::KIND.resource().api_version
        );
        self.is_kind_served.then_some(()).ok_or_else(|| Problem::new(Reason::RouteKindUnavailable, message))
    }

    /// What the attachment has won, unless it may have no route.
    fn admit(&self, cx: &Context, target: &Target) -> Result<Contest<'_>, Problem> {
        let attachment = self.attachment;
        gate::check_guards(cx, attachment, target)?;
        check_suspension(cx, attachment, target.endpoint)?;
        self.check_kind()?;
        let (hostname, place) = self.granted.as_ref().map_err(Clone::clone)?;
        let contest = Contest { attachment, protocol: self.asked.protocol, hostname, place };
        contest.check_attachments(cx)?;
        contest.check_routes(cx, self.routes.kept().map(|route| &route.meta))?;
        Ok(contest)
    }

    fn render(&self, cx: &Context, target: &Target, plan: &mut Plan) -> Result<String, Stop> {
        let Self { attachment, asked, routes, services, .. } = self;
        let contest = self.admit(cx, target).map_err(Stop::Withdraw)?;
        let Contest { hostname, place, .. } = contest;
        if routes.kept().is_none() {
            routes.check_gone().map_err(Stop::Wait)?;
            gate::check_applied(cx, attachment, target).map_err(Stop::Wait)?;
            contest.check_announced().map_err(Stop::Wait)?;
        }
        let rules = match target.endpoint {
            Endpoint::Route(own) => {
                services.withdraw(&target.endpoint.nothing_to_publish("has backends of its own"), plan);
                own.spec["rules"].clone()
            }
            endpoint => {
                let port = backend::port(asked, endpoint, place.port).map_err(Stop::Withdraw)?;
                let service =
                    backend::render(cx, attachment, services, endpoint, &port, plan).map_err(Stop::Wait)?;
                route::rules(asked.protocol, service.meta.key.name(), port.port)
            }
        };
        let spec = route::spec(asked.protocol, hostname, place, rules);
        let route = route::render(attachment, routes, spec, plan).map_err(Stop::Wait)?;
        status::acceptance(route, place).map_err(Stop::Wait)
    }
}

/// The Gateway's proxy calls from inside the cluster, where a suspension stops nothing.
fn check_suspension(cx: &Context, attachment: &Row<Attachment>, endpoint: Endpoint) -> Result<(), Problem> {
    let name = attachment.meta.key.namespace();
    let Some(namespace) = cx.index.namespaces.named(name).filter(|it| !it.suspensions.is_empty()) else {
        return Ok(());
    };
    let of_tenant = namespace.suspensions.tenant_notice(name).map(|it| Problem::new(Reason::Suspended, it));
    let of_vm = || endpoint.pods(cx).into_iter().find_map(|pod| suspension::of_workload(cx, &pod.workload()));
    of_tenant.or_else(of_vm).map_or(Ok(()), Err)
}

impl<T: RouteRecord> Member for Parts<'_, T> {
    fn reservation(&self) -> &'static str {
        if self.asked.protocol == GatewayProtocol::Tcp { "port" } else { "hostname" }
    }

    fn has_parts(&self) -> bool {
        !self.routes.all.is_empty() || !self.services.all.is_empty()
    }

    fn provision(&self, cx: &Context, target: &Target, plan: &mut Plan) -> Result<String, Problem> {
        self.render(cx, target, plan).map_err(|stop| match stop {
            Stop::Withdraw(problem) => self.withdraw(problem, plan),
            Stop::Wait(problem) => problem,
        })
    }

    fn withdraw(&self, why: Problem, plan: &mut Plan) -> Problem {
        self.routes.withdraw(&why, plan).or(self.services.withdraw(&why, plan)).unwrap_or(why)
    }

    fn describe(
        &self,
        _: &Context,
        obstacle: Option<Problem>,
        status: &mut EndpointAttachmentStatus,
    ) -> Vec<Verdict> {
        (status.service_name, status.route_name) = (self.services.name(), self.routes.name());
        vec![status::describe(self.asked.protocol, self.granted.as_ref().ok(), obstacle, status)]
    }

    fn confirm_losses(&self, _: &Context, plan: &mut Plan) {
        self.routes.confirm_loss(plan);
        self.services.confirm_loss(plan);
    }

    fn remove_duplicates(&self, cx: &Context, plan: &mut Plan) {
        self.routes.remove_duplicates(cx, plan);
        self.services.remove_duplicates(cx, plan);
    }
}
