//! The provisioners that Mooring has, and the parameters that a class gives each.

use mooring_api::{
    block::Block,
    class::Delivery,
    keys::{BUILT_IN_PROVISIONER, CILIUM_PROVISIONER, METALLB_PROVISIONER},
    nat::Announce,
    routed::PREFIX_LENGTHS,
};
use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Provisioner {
    BuiltIn,
    #[value(name = "metallb")]
    MetalLb,
    Cilium,
}

/// A program that gives a Service the addresses that its annotation asks for.
#[derive(Clone, Copy, PartialEq, strum::Display)]
pub(crate) enum Allocator {
    #[strum(to_string = "MetalLB")]
    MetalLb,
    Cilium,
}

/// A class's `spec.parameters`.
#[derive(PartialEq)]
pub(crate) enum Parameters {
    BuiltIn(BuiltInParameters),
    Pooled(PooledParameters),
}

impl Parameters {
    /// Returns `None` for another's provisioner.
    pub(super) fn parse(
        provisioner: &str,
        delivery: Delivery,
        written: Map<String, Value>,
    ) -> Option<Result<Self, String>> {
        match provisioner {
            BUILT_IN_PROVISIONER => Some(BuiltInParameters::parse(written, delivery).map(Self::BuiltIn)),
            METALLB_PROVISIONER => Some(PooledParameters::for_metallb(written).map(Self::Pooled)),
            CILIUM_PROVISIONER => Some(PooledParameters::for_cilium(written).map(Self::Pooled)),
            _ => None,
        }
    }
}

#[derive(PartialEq)]
pub(crate) struct BuiltInParameters {
    pub blocks: Vec<Block>,
    pub announce: Announce,
    pub interfaces: Vec<String>,
    pub ipv6_prefix_length: Option<u8>,
    pub load_balancer_class: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct ForBuiltIn {
    addresses: Vec<String>,
    exclude: Vec<String>,
    announce: Option<String>,
    interfaces: Vec<String>,
    ipv6_prefix_length: Option<u8>,
    load_balancer_class: String,
}

impl BuiltInParameters {
    fn parse(written: Map<String, Value>, delivery: Delivery) -> Result<Self, String> {
        let written: ForBuiltIn = read_parameters(written)?;
        let mode = written.announce.as_deref().map_or("L2", str::trim);
        let announce = [Announce::L2, Announce::Route, Announce::None]
            .into_iter()
            .find(|announce| announce.to_string().eq_ignore_ascii_case(mode))
            .ok_or_else(|| format!("parameters: announce must be L2, Route or None, not {mode:?}"))?;

        let interfaces: Vec<String> = written.interfaces.iter().map(|name| name.trim().into()).collect();
        let is_valid = |name: &str| {
            (1..16).contains(&name.len())
                && name.bytes().all(|byte| byte.is_ascii_graphic() && !b"/:".contains(&byte))
        };
        if let Some(name) = interfaces.iter().find(|name| !is_valid(name)) {
            return Err(format!(
                "parameters: interfaces: {name:?} is not an interface's name; write one such as eth0"
            ));
        }
        if announce != Announce::L2 && !interfaces.is_empty() {
            return Err("parameters: interfaces is only for announce L2; remove it".into());
        }

        let mut blocks = Block::parse_list(&written.addresses)?;
        if let Some(length) = written.ipv6_prefix_length {
            check_prefixes(length, delivery, announce)
                .and_then(|()| blocks.iter_mut().try_for_each(|block| block.cut_into_prefixes(length)))
                .map_err(|why| format!("parameters: ipv6PrefixLength: {why}"))?;
        }
        if announce == Announce::L2 {
            blocks.iter_mut().for_each(Block::keep_back_router_anycast);
        }
        Ok(Self {
            blocks: Block::exclude(&blocks, &written.exclude)?,
            announce,
            interfaces,
            ipv6_prefix_length: written.ipv6_prefix_length,
            load_balancer_class: written.load_balancer_class.trim().into(),
        })
    }
}

fn check_prefixes(length: u8, delivery: Delivery, announce: Announce) -> Result<(), String> {
    if delivery.is_translated() {
        Err("only a guest can hold a prefix; make the class anew with delivery: Routed".into())
    } else if !PREFIX_LENGTHS.contains(&length) {
        Err(format!("{length} is no length from 48 to 64; write one such as 64"))
    } else if announce == Announce::L2 {
        Err("NDP cannot announce a prefix; have the router route the range, and set announce to Route or None".into())
    } else {
        Ok(())
    }
}

const CILIUM_CLASSES: [&str; 2] = ["io.cilium/bgp-control-plane", "io.cilium/l2-announcer"];

#[derive(PartialEq)]
pub(crate) struct PooledParameters {
    pub allocator: Allocator,
    pub source: PoolSource,
    /// Absent where the allocator has one for all classes.
    pub load_balancer_class: Option<String>,
}

#[derive(PartialEq)]
pub(crate) enum PoolSource {
    /// The name of an admin's pool.
    Pool(String),
    /// Ranges, for which we make a MetalLB pool unless one holds them already.
    Addresses(Vec<Block>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ForMetalLb {
    pool: Option<String>,
    addresses: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct ForCilium {
    pool: String,
    load_balancer_class: String,
}

impl PooledParameters {
    fn for_metallb(written: Map<String, Value>) -> Result<Self, String> {
        let source = match read_parameters(written)? {
            ForMetalLb { pool: Some(name), addresses: None } => PoolSource::Pool(name.trim().to_lowercase()),
            ForMetalLb { pool: None, addresses: Some(list) } => {
                PoolSource::Addresses(Block::parse_list(&list)?)
            }
            _ => return Err("parameters: set exactly one of pool and addresses".into()),
        };
        Ok(Self { allocator: Allocator::MetalLb, source, load_balancer_class: None })
    }

    fn for_cilium(written: Map<String, Value>) -> Result<Self, String> {
        let ForCilium { pool, load_balancer_class } = read_parameters(written)?;
        let [pool, class] = [pool, load_balancer_class].map(|text| text.trim().to_lowercase());
        if pool.is_empty() {
            return Err("parameters: set pool to the name of a CiliumLoadBalancerIPPool".into());
        }
        if !class.is_empty() && !CILIUM_CLASSES.contains(&&*class) {
            let known = CILIUM_CLASSES.join(" or ");
            return Err(format!(
                "parameters: Cilium ignores loadBalancerClass {class:?}; set {known}, or none"
            ));
        }
        Ok(Self {
            allocator: Allocator::Cilium,
            source: PoolSource::Pool(pool),
            load_balancer_class: Some(class),
        })
    }
}

fn read_parameters<T: serde::de::DeserializeOwned>(written: Map<String, Value>) -> Result<T, String> {
    serde_path_to_error::deserialize(Value::Object(written)).map_err(|error| format!("parameters: {error}"))
}
