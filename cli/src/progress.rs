//! What an object's conditions say of it, and waiting until they say that it works.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::Service;
use mooring_api::{
    Reason,
    attachment::{EndpointAttachment, GUEST_CONFIGURED, PROGRAMMED, PROVISIONED, RESOLVED},
    claim::{BOUND, CLASS_RESOLVED, IPAddressClaim},
    condition::{self, Condition},
};

use crate::{cluster::Answer, output};

const POLL: Duration = Duration::from_millis(200);
/// How long a refusal must stand. The controller may not yet have seen an object made just before.
const REFUSAL_GRACE: Duration = Duration::from_secs(1);
/// What goes by faster than this is not worth a line.
const PRINT_AFTER: Duration = Duration::from_millis(700);

/// Why something does not work, or not yet.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{reason}: {message}")]
pub(crate) struct Obstacle {
    pub(crate) reason: String,
    pub(crate) message: String,
}

impl Obstacle {
    pub(crate) fn pending(message: impl Into<String>) -> Self {
        Self { reason: Reason::Pending.to_string(), message: message.into() }
    }

    pub(crate) fn is(&self, reasons: &[Reason]) -> bool {
        self.reason.parse().is_ok_and(|reason| reasons.contains(&reason))
    }

    /// Whether a Service with this obstacle gets no traffic, even if a NATMap lists its address.
    pub(crate) fn stops_traffic(&self) -> bool {
        use Reason::*;
        self.is(&[FilterLost, InvalidFilter, LimitExceeded, UnsupportedBinding, UnsupportedNetwork])
    }

    /// Whether it lasts until someone changes something.
    fn is_refusal(&self) -> bool {
        use Reason::*;
        self.is(&[
            AllowanceExhausted,
            ApplicationIncarnationChanged,
            ApplicationNotFound,
            AssociationRejected,
            BackendLacksFamily,
            ClassNotFound,
            DatapathContractUnavailable,
            EndpointLineageMismatch,
            EndpointNotFound,
            EndpointNotTenantFacing,
            FamilyConflict,
            FamilyUnavailable,
            FilterLost,
            GatewayNotFound,
            GuardRefused,
            HostNetworkBackend,
            HostnameInUse,
            HostnameNotAllowed,
            InvalidFilter,
            LimitExceeded,
            ListenerInUse,
            MultipleDefaultClasses,
            NoDefaultClass,
            NoMatchingListener,
            NotEntitled,
            NothingToPublish,
            PrimaryConflict,
            RangeUnknown,
            RenderFailed,
            RouteKindUnavailable,
            SchemaTooNarrow,
            Suspended,
            UnsupportedBinding,
            UnsupportedNetwork,
            WaitingForTakeover,
        ])
    }
}

/// The first of these conditions that does not hold. One older than `generation` does not count.
pub(crate) fn first_failing(
    conditions: &[Condition],
    types: &[&str],
    generation: Option<i64>,
) -> Option<Obstacle> {
    types.iter().find_map(|type_| {
        let said = condition::find(conditions, type_);
        match said.filter(|said| generation.is_none() || said.observed_generation >= generation) {
            None => Some(Obstacle::pending("the controller has not answered yet")),
            Some(said) if said.status == "True" => None,
            Some(said) => Some(Obstacle { reason: said.reason.clone(), message: said.message.clone() }),
        }
    })
}

pub(crate) fn of_claim(claim: &IPAddressClaim) -> Option<Obstacle> {
    let conditions = claim.status.as_ref().map_or(&[][..], |status| &status.conditions);
    first_failing(conditions, &[CLASS_RESOLVED, BOUND], claim.metadata.generation)
}

pub(crate) fn attachment_conditions(attachment: &EndpointAttachment) -> &[Condition] {
    attachment.status.as_ref().map_or(&[], |status| &status.conditions)
}

pub(crate) fn of_attachment(attachment: &EndpointAttachment) -> Option<Obstacle> {
    // A load-balanced attachment has `Programmed` only while it fails.
    let is_programmed_too = attachment.spec.method().is_some()
        || condition::find(attachment_conditions(attachment), PROGRAMMED).is_some();
    let types: &[_] =
        if is_programmed_too { &[RESOLVED, PROVISIONED, PROGRAMMED] } else { &[RESOLVED, PROVISIONED] };
    first_failing(attachment_conditions(attachment), types, attachment.metadata.generation)
}

pub(crate) fn service_conditions(service: &Service) -> &[Condition] {
    service.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default()
}

pub(crate) fn is_programmed(service: &Service) -> bool {
    condition::is_true(service_conditions(service), PROGRAMMED)
}

/// A Service that none of our nodes serves has no condition, and so no obstacle.
pub(crate) fn of_service(service: &Service) -> Option<Obstacle> {
    condition::find(service_conditions(service), PROGRAMMED)?;
    first_failing(service_conditions(service), &[PROGRAMMED], None)
}

/// What the Service says of a guest that has yet to use a routed address. Nothing waits for that.
pub(crate) fn of_guest(service: &Service) -> Option<Obstacle> {
    condition::find(service_conditions(service), GUEST_CONFIGURED)?;
    first_failing(service_conditions(service), &[GUEST_CONFIGURED], None)
}

#[derive(Debug, thiserror::Error)]
#[error("{what} is not ready after {limit:?}, though the change is made and may still take effect. {last}")]
pub(crate) struct TimedOut {
    what: String,
    limit: Duration,
    last: Obstacle,
}

/// Polls until there is no obstacle, and prints each one that lasts. A refusal is returned as an [`Obstacle`].
pub(crate) async fn wait(
    what: &str,
    limit: Duration,
    ask: impl AsyncFn() -> Result<Option<Obstacle>>,
) -> Result<()> {
    let start = Instant::now();
    let mut last = None;
    let mut since = start;
    let mut is_printed = false;
    if limit.is_zero() {
        return Ok(());
    }
    loop {
        let obstacle = match ask().await {
            Ok(None) => return Ok(()),
            Ok(Some(obstacle)) => obstacle,
            Err(error) if error.is::<Gone>() || error.downcast_ref().is_some_and(Answer::is_denial) => {
                bail!(error)
            }
            Err(error) => Obstacle::pending(format!("{error:#}")),
        };
        if last.as_ref() != Some(&obstacle) {
            last = Some(obstacle.clone());
            since = Instant::now();
            is_printed = false;
        }
        if obstacle.is_refusal() && since.elapsed() >= REFUSAL_GRACE {
            bail!(obstacle);
        }
        if start.elapsed() >= limit {
            bail!(TimedOut { what: what.into(), limit, last: obstacle });
        }
        if !is_printed && !obstacle.is_refusal() && since.elapsed() >= PRINT_AFTER {
            output::note(&format!("Waiting for {what}: {}", obstacle.message));
            is_printed = true;
        }
        tokio::time::sleep(POLL).await;
    }
}

#[derive(Debug, thiserror::Error)]
#[error("someone has deleted it meanwhile")]
pub(crate) struct Gone;
