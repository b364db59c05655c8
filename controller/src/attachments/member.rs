//! What differs between the ways to publish an endpoint.

use mooring_api::{attachment::EndpointAttachmentStatus, condition::Verdict};

use super::gate::Target;
use crate::decision::{Context, Plan, Problem};

/// An attachment's `loadBalancer` or `gateway`, with the objects that it has at present.
pub(super) trait Member {
    /// What the attachment keeps while its endpoint is away, as a message calls it.
    fn reservation(&self) -> &'static str;

    fn has_parts(&self) -> bool;

    /// Whether it came from a backup, and has yet to take back what it had.
    fn is_restoring(&self, _: &Context) -> bool {
        false
    }

    /// Plans what the endpoint needs, and gives what the condition `Provisioned` is to say.
    fn provision(&self, cx: &Context, target: &Target, plan: &mut Plan) -> Result<String, Problem>;

    /// Removes what carries traffic, and gives what the status is to say meanwhile.
    fn withdraw(&self, why: Problem, plan: &mut Plan) -> Problem;

    /// Fills its fields of the status, and gives its further conditions.
    fn describe(
        &self,
        cx: &Context,
        obstacle: Option<Problem>,
        status: &mut EndpointAttachmentStatus,
    ) -> Vec<Verdict>;

    /// Has the API server agree that what the status names, and the index lacks, is lost.
    fn confirm_losses(&self, cx: &Context, plan: &mut Plan);

    /// A lost reply can leave two of something. This runs only once the status names the one to keep.
    fn remove_duplicates(&self, cx: &Context, plan: &mut Plan);
}

/// Why an attachment is not provisioned, and what that means for what it has rendered.
pub(super) enum Stop {
    /// What it has rendered is removed.
    Withdraw(Problem),
    /// What it has rendered stays as it is.
    Wait(Problem),
}
