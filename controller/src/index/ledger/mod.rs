//! Classes, addresses and claims.

mod address;
mod claim;
mod class;

pub(crate) use address::{Address, Draw};
pub(crate) use claim::Claim;
pub(crate) use class::Class;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use mooring_api::keys::annotation;

use super::{meta::annotation, word};

pub(super) fn recorded_uid(metadata: &ObjectMeta) -> Option<String> {
    word(annotation(metadata, annotation::UID))
}
