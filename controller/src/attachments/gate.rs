//! An attachment may publish only a tenant-facing Service or HTTPRoute of the very application that it names. One that names a
//! plain VM, pod or Service has no such gate, since admission allows it only to those who may create Services.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use mooring_api::{Reason, attachment::PlainKind, keys::label};

use super::endpoint::Endpoint;
use crate::{
    decision::{Context, Problem},
    index::{Attachment, Release, Row},
    settings::Guard,
};

pub(super) struct Target<'a> {
    /// Only a Cozystack application has one.
    pub release: Option<&'a Row<Release>>,
    pub endpoint: Endpoint<'a>,
}

/// A pod or a Service is followed by its name, and so owns no attachment.
pub(super) fn recorded_owner(attachment: &Row<Attachment>) -> Option<&OwnerReference> {
    let kind = match attachment.spec.plain_kind() {
        None => "HelmRelease",
        Some(PlainKind::VirtualMachine) => "VirtualMachine",
        Some(PlainKind::Pod | PlainKind::Service) => return None,
    };
    // A release that merely deployed the attachment would be its controller.
    attachment.meta.owners.iter().find(|owner| owner.kind == kind && owner.controller != Some(true))
}

/// A CRD's going missing does not say that the application has.
pub(super) fn is_in_doubt(cx: &Context, attachment: &Row<Attachment>) -> bool {
    recorded_owner(attachment).is_some_and(|_| match attachment.spec.plain_kind() {
        None => !cx.index.releases.is_served(),
        Some(_) => !cx.index.vms.is_served(),
    })
}

fn title(attachment: &Attachment) -> String {
    let application = &attachment.spec.application_ref;
    format!("{} {:?}", application.kind.escape_debug(), application.name)
}

fn not_found(attachment: &Attachment) -> Problem {
    let message =
        format!("there is no {} in this namespace; create it, or check applicationRef", title(attachment));
    Problem::new(Reason::ApplicationNotFound, message)
}

fn made_again(attachment: &Attachment) -> Problem {
    let message = format!("{} was deleted and made again; create a new attachment for it", title(attachment));
    Problem::new(Reason::ApplicationIncarnationChanged, message)
}

pub(super) fn plain<'a>(
    cx: &Context<'a>,
    attachment: &Row<Attachment>,
    kind: PlainKind,
) -> Result<Endpoint<'a>, Problem> {
    let key = attachment.application_key();
    let found = match kind {
        PlainKind::VirtualMachine => cx.index.vms.get(&key).map(Endpoint::Vm),
        PlainKind::Pod => cx.index.pods.get(&key).map(Endpoint::Pod),
        PlainKind::Service => cx.index.services.get(&key).map(Endpoint::Service),
    };
    match found.ok_or_else(|| not_found(attachment))? {
        Endpoint::Vm(vm) if recorded_owner(attachment).is_some_and(|owner| owner.uid != vm.meta.uid) => {
            Err(made_again(attachment))
        }
        Endpoint::Service(service) if service.is_rendered() => {
            let message = format!("{} is another attachment's; name what that publishes", title(attachment));
            Err(Problem::new(Reason::EndpointNotTenantFacing, message))
        }
        endpoint => Ok(endpoint),
    }
}

pub(super) fn application<'a>(
    cx: &Context<'a>,
    attachment: &Row<Attachment>,
) -> Result<&'a Row<Release>, Problem> {
    let releases = cx.index.releases_of(attachment.meta.key.namespace(), &attachment.spec.application_ref);
    let oldest =
        releases.iter().copied().min_by_key(|it| it.meta.seniority()).ok_or_else(|| not_found(attachment))?;
    let Some(owner) = recorded_owner(attachment) else { return Ok(oldest) };
    releases.into_iter().find(|release| release.meta.uid == owner.uid).ok_or_else(|| made_again(attachment))
}

fn endpoint<'a>(cx: &Context<'a>, attachment: &Row<Attachment>) -> Result<Endpoint<'a>, Problem> {
    let (kind, field, name) = match attachment.spec.route_name() {
        Some(name) => ("HTTPRoute", "routeName", name),
        None => ("Service", "serviceName", attachment.spec.service_name().unwrap_or_default()),
    };
    let key = attachment.meta.key.sibling(name);
    let found = match attachment.spec.route_name() {
        Some(_) => {
            cx.index.http_routes.get(&key).map(|it| {
                (Endpoint::Route(it), &it.application, it.is_tenant_facing && !it.meta.is_rendered())
            })
        }
        None => cx.index.services.get(&key).map(|it| {
            let is_labelled = it.label(label::TENANT_RESOURCE) == Some("true");
            (Endpoint::Service(it), &it.application, is_labelled && !it.is_guest_mirror && !it.is_rendered())
        }),
    };
    let refused = |reason, why: &str| Err(Problem::new(reason, format!("{kind} {name:?} {why}")));
    let Some((endpoint, application, is_tenant_facing)) = found else {
        let message = format!("does not exist in this namespace; check endpoint.{field}");
        return refused(Reason::EndpointNotFound, &message);
    };
    if application.as_ref() != Some(&attachment.spec.application_ref) {
        let message = format!("is not this application's; name one of its own {kind}s");
        return refused(Reason::EndpointLineageMismatch, &message);
    }
    if !is_tenant_facing {
        let message = "is not one that the application offers to tenants; name one that is";
        return refused(Reason::EndpointNotTenantFacing, message);
    }
    Ok(endpoint)
}

pub(super) fn check<'a>(cx: &Context<'a>, attachment: &Row<Attachment>) -> Result<Target<'a>, Problem> {
    Ok(match attachment.spec.plain_kind() {
        Some(kind) => Target { release: None, endpoint: plain(cx, attachment, kind)? },
        None => Target { release: Some(application(cx, attachment)?), endpoint: endpoint(cx, attachment)? },
    })
}

pub(super) fn guards<'a>(cx: &Context<'a>, attachment: &'a Attachment) -> impl Iterator<Item = &'a Guard> {
    cx.settings.guards.iter().filter(|guard| guard.kind == attachment.spec.application_ref.kind)
}

/// Cozystack stores any value that a tenant sets, so one counts only if the kind's chart declares it.
pub(super) fn check_guards(cx: &Context, attachment: &Attachment, target: &Target) -> Result<(), Problem> {
    let Some(release) = target.release else { return Ok(()) };
    guards(cx, attachment).try_for_each(|Guard { kind, value }| {
        let mut definitions = cx.index.definitions.all().filter(|it| it.kind == *kind).peekable();
        let is_declared = definitions.peek().is_some() && definitions.all(|it| it.switches.contains(value));
        let message = match (is_declared, release.true_values.contains(value)) {
            (true, true) => return Ok(()),
            (true, false) => {
                format!("a {kind} is published only while its value {value} is true; set it in the application")
            }
            (false, _) => format!(
                "this cluster's {kind} has no value {value}, without which it is not published; an admin must \
                 upgrade Cozystack, or take the kind out of the chart's attachments.guards"
            ),
        };
        Err(Problem::new(Reason::GuardRefused, message))
    })
}

/// A guarded value protects nothing until it is installed. Later upgrades of the release do not matter.
pub(super) fn check_applied(cx: &Context, attachment: &Attachment, target: &Target) -> Result<(), Problem> {
    let Some(release) = target.release else { return Ok(()) };
    let Some(guard) = guards(cx, attachment).next().filter(|_| !release.is_applied) else { return Ok(()) };
    let message =
        format!("waiting for HelmRelease {} to be Ready with {}", release.meta.key.name(), guard.value);
    Err(Problem::new(Reason::WaitingForBackend, message))
}
