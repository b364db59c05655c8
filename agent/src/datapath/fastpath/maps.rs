//! Reads and writes the pinned maps.

use std::{collections::BTreeSet, io::ErrorKind};

use anyhow::{Result, bail};
use aya::maps::{
    DevMapHash, HashMap, LpmTrie, MapData, MapError, PerCpuHashMap, PerCpuValues, lpm_trie::Key,
    xdp::XdpMapError,
};
use bytemuck::Zeroable;
use itertools::Itertools;
use mooring_api::inspect;
use mooring_ebpf::{
    Address, Backend, Binding, Counters, DropKey, EgressKey, EgressRule, Hints, NewLimiter, PortRule, Reason,
    Rule, Slot, Table, Tag, Traffic,
};
use strum::VariantArray;

use super::{Entry, FlowTable, Object, entries::OWN_SLOT};
use crate::datapath::delta::Changes;

pub(crate) struct PinnedMaps {
    object: Object,
    prefixes: LpmTrie<MapData, Address, Address>,
    bindings: HashMap<MapData, Address, Binding>,
    backends: HashMap<MapData, Address, Backend>,
    rules: LpmTrie<MapData, Rule, u8>,
    port_rules: LpmTrie<MapData, Rule, PortRule>,
    egress: LpmTrie<MapData, EgressKey, EgressRule>,
    hairpin: LpmTrie<MapData, Address, u8>,
    counters: PerCpuHashMap<MapData, Tag, Counters>,
    segments: PerCpuHashMap<MapData, Tag, Traffic>,
    drops: PerCpuHashMap<MapData, DropKey, u64>,
    limiters: HashMap<MapData, Tag, NewLimiter>,
    pods: DevMapHash<MapData>,
    uplinks: HashMap<MapData, u32, u8>,
}

pub(super) fn traffic(Traffic { packets, bytes }: Traffic) -> inspect::Traffic {
    inspect::Traffic { packets, bytes }
}

impl PinnedMaps {
    pub(crate) fn open(object: Object) -> Result<Self> {
        Ok(Self {
            object,
            prefixes: object.open(Table::Prefixes)?,
            bindings: object.open(Table::Bindings)?,
            backends: object.open(Table::Backends)?,
            rules: object.open(Table::Rules)?,
            port_rules: object.open(Table::PortRules)?,
            egress: object.open(Table::Egress)?,
            hairpin: object.open(Table::Inside)?,
            counters: object.open(Table::Counters)?,
            segments: object.open(Table::Segments)?,
            drops: object.open(Table::Drops)?,
            limiters: object.open(Table::Limiters)?,
            pods: object.open(Table::Pods)?,
            uplinks: object.open(Table::Uplinks)?,
        })
    }

    pub(crate) fn read(&self) -> Result<BTreeSet<Entry>> {
        let table = FlowTable::open(self.object)?;
        let hints = (0..=u16::MAX).zip(&table.arrays.globals.hints.ours).filter(|(_, hint)| hint.get() != 0);
        let slot =
            |workload, slot| if table.slot(workload) == Some(slot) { OWN_SLOT } else { Slot(u16::MAX) };
        let binding = |(address, it): (_, Binding)| {
            Entry::Binding(address, Binding { slot: slot(it.workload, it.slot), ..it })
        };
        let backend = |(address, it): (_, Backend)| {
            Entry::Backend(address, Backend { slot: slot(it.workload, it.slot), ..it })
        };
        let entries = (self.rules.keys().map_ok(|key| Entry::Rule(key.data(), key.prefix_len())))
            .chain(
                self.port_rules
                    .iter()
                    .map_ok(|(key, rule)| Entry::PortRule(key.data(), key.prefix_len(), rule)),
            )
            .chain(self.egress.iter().map_ok(|(key, rule)| Entry::Egress(key.data(), rule)))
            .chain(self.hairpin.keys().map_ok(|key| Entry::Hairpin(key.data(), key.prefix_len())))
            .chain(self.prefixes.keys().map_ok(|key| Entry::Prefix(key.data(), key.prefix_len())))
            .chain(self.uplinks.keys().map_ok(Entry::Uplink))
            .chain(self.counters.keys().map_ok(Entry::Counters))
            .chain(self.limiters.iter().map_ok(|(binding, it)| Entry::Limiter(binding, it.rates)))
            .chain(self.pods.keys().map_ok(Entry::Pod))
            .chain(table.losses().map(|(workload, _)| Ok(Entry::Share(workload))))
            .chain(hints.map(|(index, _)| Ok(Entry::Hint(index))))
            .chain(self.bindings.iter().map_ok(binding))
            .chain(self.backends.iter().map_ok(backend));
        Ok(entries.try_collect()?)
    }

    /// Writes what an entry refers to before the entry, and removes it after.
    pub(crate) fn apply(&mut self, changes: &Changes<Entry>) -> Result<()> {
        let overwritten: BTreeSet<_> = changes.add.iter().map(Entry::key).collect();
        let gone = changes.remove.iter().rev().filter(|entry| !overwritten.contains(&entry.key()));
        // No program misses these, so they go first and leave room in a full map.
        let goes_first = |entry: &&Entry| {
            matches!(entry, Entry::Backend(..) | Entry::Binding(..) | Entry::Uplink(_) | Entry::Limiter(..))
        };
        let (first, last): (Vec<_>, Vec<_>) = gone.partition(goes_first);
        let mut table = FlowTable::open(self.object)?;
        first.into_iter().try_for_each(|&entry| self.remove(entry, &table))?;
        let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)?;
        changes.add.iter().try_for_each(|&entry| self.insert(entry, &mut table, cpus))?;
        table.arrays.invalidate_caches();
        // A packet that missed one of these would pass a narrowed port, or leave from the wrong address.
        if last.iter().any(|entry| matches!(entry, Entry::PortRule(..) | Entry::Egress(..))) {
            wait_for_running_programs();
        }
        last.into_iter().try_for_each(|&entry| self.remove(entry, &table))?;
        table.set_fair_share();
        if changes.add.iter().chain(&changes.remove).any(|entry| matches!(entry, Entry::Hairpin(..))) {
            self.hint_at_hairpin_cidrs(&table)?;
        }
        Ok(())
    }

    pub(super) fn hint_at_hairpin_cidrs(&self, table: &FlowTable) -> Result<()> {
        let hints = &table.arrays.globals.hints.hairpin;
        let mut wanted = vec![0; hints.len()];
        for cidr in self.hairpin.keys() {
            let cidr = cidr?;
            Hints::blocks(cidr.data(), cidr.prefix_len()).for_each(|block| wanted[block] = 1);
        }
        hints.iter().zip(wanted).for_each(|(hint, value)| hint.set(value));
        Ok(())
    }

    fn insert(&mut self, entry: Entry, table: &mut FlowTable, cpus: usize) -> Result<()> {
        match entry {
            Entry::Rule(rule, bits) => self.rules.insert(&Key::new(bits, rule), 0, 0)?,
            Entry::PortRule(key, bits, rule) => self.port_rules.insert(&Key::new(bits, key), rule, 0)?,
            Entry::Egress(key, rule) => self.egress.insert(&Key::new(EgressKey::BITS, key), rule, 0)?,
            Entry::Hairpin(address, bits) => self.hairpin.insert(&Key::new(bits, address), 0, 0)?,
            Entry::Prefix(first, bits) => self.prefixes.insert(&Key::new(bits, first), first, 0)?,
            Entry::Uplink(index) => self.uplinks.insert(index, 0, 0)?,
            Entry::Counters(tag) => {
                self.counters.insert(tag, PerCpuValues::try_from(vec![Counters::zeroed(); cpus])?, 0)?
            }
            Entry::Limiter(binding, rates) => self.limiters.insert(binding, NewLimiter::from(rates), 0)?,
            Entry::Pod(veth) => match self.pods.insert(veth, veth, None, 0) {
                // The pod has just gone. Its bindings are rightly dead, and its link's event will withdraw them.
                Err(XdpMapError::MapError(MapError::SyscallError(refusal)))
                    if refusal.io_error.kind() == ErrorKind::InvalidInput => {}
                inserted => inserted?,
            },
            Entry::Share(workload) => _ = table.serve(workload)?,
            Entry::Hint(index) => table.arrays.globals.hints.ours[usize::from(index)].set(1),
            Entry::Binding(address, it) => {
                self.bindings.insert(address, Binding { slot: table.serve(it.workload)?, ..it }, 0)?
            }
            Entry::Backend(address, it) => {
                self.backends.insert(address, Backend { slot: table.serve(it.workload)?, ..it }, 0)?
            }
            Entry::Segments { .. } => bail!("the fast path has no map for {entry:?}"),
        }
        Ok(())
    }

    fn remove(&mut self, entry: Entry, table: &FlowTable) -> Result<()> {
        match entry {
            Entry::Rule(rule, bits) => self.rules.remove(&Key::new(bits, rule))?,
            Entry::PortRule(key, bits, _) => self.port_rules.remove(&Key::new(bits, key))?,
            Entry::Egress(key, _) => self.egress.remove(&Key::new(EgressKey::BITS, key))?,
            Entry::Hairpin(address, bits) => self.hairpin.remove(&Key::new(bits, address))?,
            Entry::Prefix(first, bits) => self.prefixes.remove(&Key::new(bits, first))?,
            Entry::Uplink(index) => self.uplinks.remove(&index)?,
            Entry::Counters(tag) => {
                // Most bindings have none.
                _ = self.segments.remove(&tag);
                later_reasons().for_each(|reason| _ = self.drops.remove(&DropKey::new(tag, reason)));
                self.counters.remove(&tag)?
            }
            Entry::Limiter(binding, _) => self.limiters.remove(&binding)?,
            // The kernel is first to remove the entry of a pod that has gone.
            Entry::Pod(veth) => _ = self.pods.remove(veth),
            Entry::Share(workload) => table.dismiss(workload),
            Entry::Hint(index) => table.arrays.globals.hints.ours[usize::from(index)].set(0),
            Entry::Binding(address, _) => self.bindings.remove(&address)?,
            Entry::Backend(address, _) => self.backends.remove(&address)?,
            Entry::Segments { .. } => bail!("the fast path has no map for {entry:?}"),
        }
        Ok(())
    }

    /// The tags that have counters.
    pub(crate) fn counted(&self) -> Result<Vec<Tag>> {
        Ok(self.counters.keys().try_collect()?)
    }

    pub(crate) fn add_counts(&self, tag: Tag, total: &mut inspect::Counters) {
        // Only a routed address has these.
        for cpu in self.counters.get(&tag.internal(), 0).iter().flat_map(|values| values.iter()) {
            total.inbound.internal += traffic(cpu.in_stack);
            total.outbound.internal += traffic(cpu.out_fast_path);
        }
        for &cpu in self.segments.get(&tag, 0).iter().flat_map(|values| values.iter()) {
            total.outbound.stack += traffic(cpu);
        }
        for reason in later_reasons() {
            if let Ok(cpus) = self.drops.get(&DropKey::new(tag, reason), 0) {
                *total.drops.entry(<&str>::from(reason).into()).or_default() += cpus.iter().sum::<u64>();
            }
        }
        // The binding may have gone since it was listed.
        for cpu in self.counters.get(&tag, 0).iter().flat_map(|values| values.iter()) {
            total.inbound.shortcut += traffic(cpu.in_fast_path);
            total.inbound.stack += traffic(cpu.in_stack);
            total.outbound.shortcut += traffic(cpu.out_fast_path);
            for (&reason, drops) in Reason::VARIANTS.iter().zip(cpu.drops).filter(|&(_, drops)| drops > 0) {
                *total.drops.entry(<&str>::from(reason).into()).or_default() += drops;
            }
        }
    }
}

/// Those that [`Counters`] has no room for.
fn later_reasons() -> impl Iterator<Item = Reason> {
    Reason::VARIANTS.iter().copied().skip(Counters::REASONS)
}

/// Waits for an RCU grace period. A kernel with `nohz_full` refuses, and leaves a gap of microseconds.
fn wait_for_running_programs() {
    // SAFETY: The call takes no pointer, and only waits.
    unsafe { nix::libc::syscall(nix::libc::SYS_membarrier, nix::libc::MEMBARRIER_CMD_GLOBAL, 0, 0) };
}
