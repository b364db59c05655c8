//! Schemas that make the API server refuse what our types could not decode. Each stands for a type in
//! `#[schemars(with)]`. They have no doc comments, which would become descriptions in the CRDs.

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

#[derive(JsonSchema)]
#[schemars(with = "String", extend("maxLength" = 49, "x-kubernetes-validations" = [{
    "rule": "isIP(self)",
    "message": "must be an IP address, such as 192.0.2.7 or 2001:db8::7",
}]))]
pub(crate) struct Ip;

#[derive(JsonSchema)]
#[schemars(with = "String", extend("maxLength" = 49, "x-kubernetes-validations" = [{
    "rule": "isCIDR(self)",
    "message": "must be a CIDR, such as 192.0.2.0/24 or 2001:db8::/64",
}]))]
pub(crate) struct Cidr;

// Text that `range::parse_cidr` accepts.
#[derive(JsonSchema)]
#[schemars(with = "String", extend("maxLength" = 64, "x-kubernetes-validations" = [{
    "rule": "isCIDR(self.trim()) || isIP(self.trim())",
    "message": "must be a CIDR, such as 192.0.2.0/24 or 2001:db8::/64",
}, {
    "rule": "!isCIDR(self.trim()) || cidr(self.trim()).masked() == cidr(self.trim())",
    "message": "has host bits set: write the network's first address, or one address with no prefix",
}]))]
pub(crate) struct WrittenCidr;

#[derive(JsonSchema)]
#[schemars(with = "String", extend("maxLength" = 49, "x-kubernetes-validations" = [{
    "rule": "self.matches('^[-+]?(0|([0-9]{1,12}([.][0-9]+)?(ns|us|µs|ms|s|m|h))+)$')",
    "message": "must be a duration in h, m or s, such as 720h or 1h30m",
}]))]
pub(crate) struct GoDuration;

// Text that `hostname::Hostname` accepts.
#[derive(JsonSchema)]
#[schemars(with = "String", extend("maxLength" = 254, "x-kubernetes-validations" = [{
    "rule": "!self.contains('*')",
    "message": "may not be a wildcard: make one attachment for each hostname",
}, {
    "rule": "self.contains('*') || (self.trim() + (self.trim().endsWith('.') ? '' : '.')).matches('^([a-zA-Z0-9]([-a-zA-Z0-9]{0,61}[a-zA-Z0-9])?[.])+$')",
    "message": "must be a DNS name such as shop.example.org, in punycode if it is not ASCII",
}, {
    "rule": "self.trim().size() <= 253 || self.endsWith('.')",
    "message": "may have at most 253 characters",
}, {
    "rule": "(self.trim() + '..').lowerAscii().replace('...', '..') == (oldSelf.trim() + '..').lowerAscii().replace('...', '..')",
    "message": "hostname is immutable: create another attachment",
}]))]
pub(crate) struct WrittenHostname;

// The quantities that mean the same to Kubernetes and to `restrictions::Rate`.
pub(crate) struct Rate;

impl JsonSchema for Rate {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Rate".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "x-kubernetes-int-or-string": true, "x-kubernetes-validations": [{
            "rule": "type(self) == int ? self >= 1 && self <= 100000000000 : \
                self.matches('^[0-9]+(([.][0-9]+)?([kMG]|[KMG]i))?$') && \
                !quantity(self).isLessThan(quantity('1')) && !quantity(self).isGreaterThan(quantity('100G'))",
            "message": "must be a quantity from 1 to 100G with no unit, such as 500, 20k, 100M or 2.5G",
        }] })
    }
}

/// Drops the CEL rules of a type that a NATMap repeats so often that the API server would not afford them.
pub(crate) fn without_cel(schema: &mut Schema) {
    schema.remove("x-kubernetes-validations");
    schemars::transform::transform_subschemas(&mut without_cel, schema);
}

pub(crate) fn free_form_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true })
}
