//! Runs many named cases on few labs.

use std::{any::type_name_of_val, sync::Arc};

use anyhow::{Result, anyhow};
use lab::{
    Builder, Cni, Lab, Part,
    network::addresses::Families,
    shared::{SharedLab, block_on},
};
use libtest_mimic::Trial;
use mooring_api::{Family, class::Delivery, nat::Datapath};

use crate::stage::{Serials, Stage};

type Body = dyn Fn(&Stage) -> Result<()> + Send + Sync;

/// An `async fn(&Stage) -> Result<()>`, named after its module and itself.
#[derive(Clone)]
pub(crate) struct Case {
    name: String,
    body: Arc<Body>,
}

impl Case {
    pub(crate) fn new(body: impl AsyncFn(&Stage) -> Result<()> + Send + Sync + 'static) -> Self {
        let path: Vec<_> = type_name_of_val(&body).split("::").collect();
        let name = path[path.len() - 2..].join("::");
        Self { name, body: Arc::new(move |stage| block_on(body(stage))) }
    }
}

/// The cases with these names.
pub(crate) fn pick(cases: &[Case], names: &[&str]) -> Vec<Case> {
    let find =
        |name| cases.iter().find(|case| case.name == name).unwrap_or_else(|| panic!("no case is {name}"));
    names.iter().copied().map(find).cloned().collect()
}

macro_rules! cases {
    ($($case:path),* $(,)?) => { vec![$($crate::harness::Case::new($case)),*] };
}
pub(crate) use cases;

/// Who writes the NATMaps, and what a case may disturb.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Seating {
    /// The controller runs. Cases share the nodes.
    Product,
    /// Cases write NATMaps, and share the nodes.
    SharedNodes,
    /// Cases write NATMaps. Each has a node to itself, and starts its agent.
    OwnNode,
}

/// A lab that gives each case a [`Stage`]. It ends with the last of them.
pub(crate) struct Venue {
    pub(crate) datapath: Datapath,
    pub(crate) cni: Cni,
    /// Of the addresses that its cases ask for.
    pub(crate) delivery: Delivery,
    /// What its trials' names begin with.
    prefix: &'static str,
    pub(crate) serials: Serials,
    seating: Seating,
    lab: SharedLab,
}

impl Venue {
    pub(crate) fn new(
        seating: Seating,
        datapath: Datapath,
        cni: Cni,
        adjust: impl FnOnce(Builder) -> Builder,
    ) -> Arc<Self> {
        Arc::new(Self::translated(seating, datapath, cni, adjust))
    }

    /// One whose VMs are behind a bridge, and hold their addresses themselves.
    pub(crate) fn routed(
        seating: Seating,
        datapath: Datapath,
        cni: Cni,
        families: Families,
        adjust: impl FnOnce(Builder) -> Builder,
    ) -> Arc<Self> {
        let (prefix, venue) = match families {
            Families::Both => ("routed::", Self::translated(seating, datapath, cni, adjust)),
            Families::Ipv4Only => (
                "routed::ipv4_only::",
                Self::translated(seating, datapath, cni, |lab| adjust(lab).ipv4_only()),
            ),
        };
        Arc::new(Self { delivery: Delivery::Routed, prefix, ..venue })
    }

    fn translated(
        seating: Seating,
        datapath: Datapath,
        cni: Cni,
        adjust: impl FnOnce(Builder) -> Builder,
    ) -> Self {
        let builder = adjust(Lab::builder().cni(cni).datapath(datapath));
        let builder = match seating {
            Seating::Product => builder,
            Seating::SharedNodes => builder.without_controller().without_cozystack(),
            Seating::OwnNode => {
                builder.without_controller().without_cozystack().without_agents().without_controller_manager()
            }
        };
        let lab = SharedLab::new(builder);
        Self {
            datapath,
            cni,
            delivery: Delivery::Translated,
            prefix: "",
            seating,
            serials: Serials::default(),
            lab,
        }
    }

    /// One trial for each case and family.
    pub(crate) fn for_each_family(self: &Arc<Self>, cases: &[Case]) -> Vec<Trial> {
        let in_family =
            |case, family: Family| self.trial(case, family, &format!("::{family}").to_lowercase());
        cases.iter().flat_map(|case| Family::ALL.map(|family| in_family(case, family))).collect()
    }

    /// One trial for each of these cases, which choose their families themselves.
    pub(crate) fn once(self: &Arc<Self>, cases: &[Case]) -> Vec<Trial> {
        cases.iter().map(|case| self.trial(case, Family::IPv4, "")).collect()
    }

    /// One trial for each of these cases, which are about IPv6 alone.
    pub(crate) fn in_ipv6(self: &Arc<Self>, cases: &[Case]) -> Vec<Trial> {
        cases.iter().map(|case| self.trial(case, Family::IPv6, "")).collect()
    }

    fn trial(self: &Arc<Self>, case: &Case, family: Family, suffix: &str) -> Trial {
        let (venue, body) = (self.clone(), case.body.clone());
        let name = format!("{}{}::{}::{}{suffix}", self.prefix, case.name, self.datapath, self.cni);
        Trial::test(name, move || Ok(venue.perform(&*body, family).map_err(|error| format!("{error:#}"))?))
    }

    fn perform(&self, body: &Body, family: Family) -> Result<()> {
        let lab = self.lab.get(async |lab| self.prepare(lab).await)?;
        let seat = if self.seating == Seating::OwnNode { self.serials.nodes.next() as usize } else { 0 };
        let stage = Stage::new(lab, self, &lab.nodes()[seat], family);
        let outcome = body(&stage).map_err(|error| {
            let report =
                if self.seating == Seating::Product { lab.report() } else { lab.report_on(stage.node) };
            anyhow!("{error:#}\n{report}")
        });
        if self.seating == Seating::OwnNode {
            // The case may have stopped it already.
            _ = lab.stop(&Part::agent(stage.node.name()));
        }
        let cleared = block_on(stage.clear());
        outcome.and(cleared)
    }

    async fn prepare(&self, lab: &Lab) -> Result<()> {
        // A veth trusts offloaded checksums. With offload off on the last hop, they get checked.
        lab.router().sh("ethtool -K outside tx off")?;
        match (self.seating, self.delivery) {
            (Seating::Product, Delivery::Translated) => Ok(()),
            (Seating::Product, Delivery::Routed) => lab.add_routed_classes().await,
            (_, Delivery::Translated) => lab.publish_ranges().await,
            (_, Delivery::Routed) => lab.publish_routed_ranges().await,
        }
    }
}
