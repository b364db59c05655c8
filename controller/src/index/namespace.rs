//! Namespaces, and what an admin or Cozystack has given or done to each.

use std::collections::BTreeMap;

use itertools::Itertools;
use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use mooring_api::{
    hostname::{Hostname, InvalidHostname},
    keys::{annotation, label},
    suspension::Suspensions,
};

use super::{Key, Link, Meta, Record, meta, word};

/// The name of every Gateway that Cozystack makes for a tenant.
const COZYSTACKS_GATEWAY: &str = "cozystack";

#[derive(PartialEq)]
pub(crate) struct Namespace {
    pub labels: BTreeMap<String, String>,
    pub suspensions: Suspensions,
    pub domains: Vec<Hostname>,
    /// What is listed among its domains and is none.
    pub invalid_domains: Vec<InvalidHostname>,
    given_gateway: Option<Key>,
    pub cozystacks_gateway: Option<Key>,
}

impl Namespace {
    /// The Gateway of the attachments that name none.
    pub(crate) fn default_gateway(&self) -> Option<&Key> {
        self.given_gateway.as_ref().or(self.cozystacks_gateway.as_ref())
    }
}

fn given_gateway(metadata: &ObjectMeta) -> Option<Key> {
    let text = word(meta::annotation(metadata, annotation::GATEWAY))?;
    let (namespace, name) = text.split_once('/').unwrap_or((metadata.name.as_deref()?, &text));
    Some(Key::new(namespace.trim(), name.trim()))
}

impl Record for Namespace {
    type Object = core::Namespace;

    fn parse(core::Namespace { metadata, .. }: core::Namespace) -> Self {
        let lists = [meta::label(&metadata, label::HOST), meta::annotation(&metadata, annotation::DOMAINS)];
        let written =
            lists.into_iter().flatten().flat_map(|list| list.split(',')).flat_map(str::split_whitespace);
        let (domains, invalid_domains) = written.map(str::parse).partition_result();
        let owner = word(meta::label(&metadata, label::GATEWAY_OWNER));
        Self {
            suspensions: Suspensions::of(&metadata),
            domains,
            invalid_domains,
            given_gateway: given_gateway(&metadata),
            cozystacks_gateway: owner.map(|namespace| Key::new(&namespace, COZYSTACKS_GATEWAY)),
            labels: metadata.labels.unwrap_or_default(),
        }
    }

    fn links(&self, _: &Meta) -> Vec<Link> {
        let domains = self.domains.iter().cloned().map(Link::Hostname);
        domains.chain((!self.suspensions.is_empty()).then_some(Link::Suspended)).collect()
    }
}
