//! What each namespace has been shown of the classes.

use mooring_api::allowance::{IPAddressAllowance, IPAddressAllowanceSpec};

use super::{Link, Meta, Record};

#[derive(PartialEq)]
pub(crate) struct Allowance {
    pub spec: IPAddressAllowanceSpec,
}

impl Record for Allowance {
    type Object = IPAddressAllowance;
    const KEEPS_OWNERS: bool = false;

    fn parse(allowance: IPAddressAllowance) -> Self {
        Self { spec: allowance.spec }
    }

    fn links(&self, meta: &Meta) -> Vec<Link> {
        vec![Link::Namespace(meta.key.namespace().into())]
    }
}
