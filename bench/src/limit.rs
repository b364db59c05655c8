//! The contender that only rewrites and redirects, which no datapath on these hooks can beat.

use std::net::IpAddr;

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::Array,
    programs::{SchedClassifier, TcAttachType},
};
use lab::{
    Guest, Lab, Node,
    network::addresses::{Dual, octets},
    paths,
};
use mooring_api::Family;

use super::frames::{header, link};

/// The programs stay attached for as long as the result is kept.
pub(crate) fn attach(lab: &Lab, node: &Node, vm: &Guest, public: Dual<IpAddr>) -> Result<Ebpf> {
    let (uplink, overlay) = (link(node, "eth0")?, link(node, "ovn0")?);
    let (router, gateway) = (link(lab.router(), "lan")?, link(&vm.port.host, "join")?);
    let mut rewrites = Vec::new();
    for family in Family::ALL {
        let (public, backend) = (public.of(family), vm.addresses.of(family));
        for (old, new, from, to) in [(public, backend, overlay, gateway), (backend, public, uplink, router)] {
            let mut rewrite = [0_u8; 48];
            for (at, address) in [(0, octets(old)), (16, octets(new))] {
                rewrite[at..at + address.len()].copy_from_slice(&address);
            }
            rewrite[32..44].copy_from_slice(&header(&from, &to, family)[..12]);
            rewrite[44..].copy_from_slice(&u32::try_from(from.ifindex())?.to_ne_bytes());
            rewrites.push(rewrite);
        }
    }
    node.run(|| {
        let mut object = Ebpf::load_file(paths::test_object("rewrite_only"))?;
        let mut map = Array::<_, [u8; 48]>::try_from(
            object.map_mut("REWRITES").context("the object has no such map")?,
        )?;
        (0..).zip(rewrites).try_for_each(|(index, rewrite)| map.set(index, rewrite, 0))?;
        for (name, interface) in [("inbound", "eth0"), ("outbound", "ovn0")] {
            let program: &mut SchedClassifier =
                object.program_mut(name).context("no such program")?.try_into()?;
            program.load()?;
            program.attach(interface, TcAttachType::Ingress)?;
        }
        Ok(object)
    })
}
