//! Where the programs are attached. Each attachment is a pinned TCX link, so it outlives the agent.

use std::{
    collections::BTreeSet,
    fs, io,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    programs::{
        LinkOrder, SchedClassifier, TcAttachType,
        links::{FdLink, PinnedLink},
        tc::TcAttachOptions,
    },
};
use mooring_ebpf::Program;
use nix::{errno::Errno, libc};
use tracing::info;

use super::Object;
use crate::{
    host::{Host, Index},
    plan::Plan,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Hook {
    program: Program,
    interface: Index,
}

impl Hook {
    /// A node with no address has no hook, and so costs nothing.
    pub(crate) fn of_plan(object: Object, plan: &Plan, host: &Host) -> BTreeSet<Self> {
        let interfaces = match object {
            Object::FastPath => plan.backend_interfaces(),
            Object::Bursts => &plan.backend_interfaces() | &plan.endpoint_interfaces,
            Object::Routed => plan.guests.keys().copied().collect(),
        };
        let at = |program| move |&interface| Self { program, interface };
        let uplinks =
            |program| plan.ethernet_uplinks.iter().filter(|_| !interfaces.is_empty()).map(at(program));
        match object {
            Object::FastPath => {
                let backends = interfaces.iter().flat_map(|&index| Self::of_backend_interface(index, host));
                backends.chain(uplinks(Program::UplinkIngress)).collect()
            }
            Object::Bursts => {
                let backends = interfaces.iter().map(at(Program::BurstDelivered));
                backends.chain(uplinks(Program::BurstArrives)).chain(uplinks(Program::BurstLeaves)).collect()
            }
            Object::Routed => {
                let guests = interfaces.iter().flat_map(|&veth| Self::of_guest(veth, host));
                guests.chain(uplinks(Program::RoutedUplink)).collect()
            }
        }
    }

    pub(crate) fn of_backend_interface(index: Index, host: &Host) -> Vec<Self> {
        let entrances = host.entrances(index);
        let ingress =
            entrances.into_iter().map(|interface| Self { program: Program::BackendIngress, interface });
        ingress.chain([Self { program: Program::BackendEgress, interface: index }]).collect()
    }

    pub(crate) fn of_guest(veth: Index, host: &Host) -> Vec<Self> {
        let router =
            host.router_link().map(|[_, far]| Self { program: Program::RoutedStack, interface: far });
        router.into_iter().chain([Self { program: Program::RoutedGuest, interface: veth }]).collect()
    }

    pub(crate) fn belongs_to(self, object: Object) -> bool {
        object.programs().contains(&self.program)
    }

    /// Whether another program shares the TCX hook at which the fast path takes an interface's packets.
    pub(crate) fn is_ingress_shared(interface: Index) -> Result<bool> {
        let ours = [(Program::BackendIngress, Object::FastPath), (Program::RoutedGuest, Object::Routed)];
        let ours = ours.map(|(program, object)| u32::from(Self { program, interface }.pin(object).exists()));
        Ok(ingress_programs(interface).context("cannot list an interface's programs")? > ours.iter().sum())
    }

    fn side(self) -> TcAttachType {
        match self.program {
            Program::UplinkIngress | Program::BackendIngress | Program::BurstArrives => TcAttachType::Ingress,
            Program::RoutedUplink | Program::RoutedStack | Program::RoutedGuest => TcAttachType::Ingress,
            Program::BackendEgress | Program::BurstDelivered | Program::BurstLeaves => TcAttachType::Egress,
        }
    }

    fn pin(self, object: Object) -> PathBuf {
        object.links_directory().join(format!("{}-{}", <&str>::from(self.program), self.interface))
    }

    fn from_pin_name(name: &str) -> Option<Self> {
        let (program, interface) = name.split_once('-')?;
        Some(Self { program: program.parse().ok()?, interface: interface.parse().ok()? })
    }
}

/// aya's query also opens each program, which takes `CAP_SYS_ADMIN`.
fn ingress_programs(interface: Index) -> io::Result<u32> {
    const BPF_PROG_QUERY: libc::c_int = 16;
    const BPF_TCX_INGRESS: u32 = 46;
    /// The `query` member of `bpf_attr`.
    #[repr(C)]
    #[derive(Default)]
    struct Query {
        interface: Index,
        attach_type: u32,
        flags_and_ids: [u32; 4],
        count: u32,
        unused: [u32; 9],
    }
    let mut query = Query { interface, attach_type: BPF_TCX_INGRESS, ..Query::default() };
    // SAFETY: the kernel writes only within `query`, whose size goes with it and whose pointers are null.
    let status = unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_QUERY, &raw mut query, size_of::<Query>()) };
    match Errno::result(status) {
        // The interface has just gone.
        Ok(_) | Err(Errno::ENODEV | Errno::ENOENT) => Ok(query.count),
        Err(error) => Err(error.into()),
    }
}

/// An object whose programs the kernel has accepted.
pub(crate) struct Loaded {
    pub(crate) object: Object,
    ebpf: Ebpf,
    detached_at: Option<Instant>,
}

impl Loaded {
    pub(super) fn verify(object: Object, ebpf: Ebpf) -> Result<Self> {
        let mut loaded = Self { object, ebpf, detached_at: None };
        for program in object.programs() {
            loaded.program(program)?.load().with_context(|| format!("the kernel refused {program:?}"))?;
        }
        Ok(loaded)
    }

    /// Pins again whatever map has lost its pin, and points every pinned link at these programs, in place.
    /// Returns the links that work.
    pub(crate) fn adopt_pins(&mut self) -> Result<BTreeSet<Hook>> {
        let object = self.object;
        object.make_directories()?;
        for &table in object.tables().iter().filter(|&&table| !object.map_pin(table).exists()) {
            self.ebpf.map(table.into()).context("the eBPF object lacks a map")?.pin(object.map_pin(table))?;
        }
        let mut hooks = BTreeSet::new();
        for entry in fs::read_dir(object.links_directory())? {
            let Some(hook) = entry?.file_name().to_str().and_then(Hook::from_pin_name) else { continue };
            match self.adopt(hook) {
                Ok(()) => drop(hooks.insert(hook)),
                Err(error) => {
                    info!("forgetting {hook:?}, which was detached or has lost its interface: {error:#}");
                    self.detach(hook)?;
                }
            }
        }
        Ok(hooks)
    }

    fn adopt(&mut self, hook: Hook) -> Result<()> {
        let link = FdLink::from(PinnedLink::from_pin(hook.pin(self.object))?);
        let program = self.program(hook.program)?;
        let id = program.attach_to_link(link.try_into()?)?;
        // Only the pin holds the link, so that removing the pin detaches it.
        drop(program.take_link(id)?);
        Ok(())
    }

    /// Attaches ahead of other programs, since some of them end the chain.
    pub(crate) fn attach(&mut self, hook: Hook, host: &Host) -> Result<()> {
        let (name, side, pin) = (host.name_of(hook.interface), hook.side(), hook.pin(self.object));
        let program = self.program(hook.program)?;
        let mut attach = || {
            let id =
                program.attach_with_options(&name, side, TcAttachOptions::TcxOrder(LinkOrder::first()))?;
            FdLink::try_from(program.take_link(id)?)?.pin(&pin)?;
            anyhow::Ok(())
        };
        attach().with_context(|| format!("cannot attach to {name}"))
    }

    pub(crate) fn detach(&mut self, hook: Hook) -> Result<()> {
        self.detached_at = Some(Instant::now());
        fs::remove_file(hook.pin(self.object)).with_context(|| format!("cannot detach {hook:?}"))
    }

    /// The kernel frees a link a moment after its pin has gone. Until then it looks like another program's.
    pub(crate) fn has_just_detached(&self) -> bool {
        self.detached_at.is_some_and(|at| at.elapsed() < Duration::from_secs(1))
    }

    fn program(&mut self, program: Program) -> Result<&mut SchedClassifier> {
        let name = program.into();
        Ok(self
            .ebpf
            .program_mut(name)
            .with_context(|| format!("the eBPF object has no program {name}"))?
            .try_into()?)
    }
}
