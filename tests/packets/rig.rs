//! The shipped programs, loaded in a network namespace with an uplink and a backend interface.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    net::IpAddr,
    os::fd::AsFd,
    process::Command,
    sync::{LazyLock, Mutex, PoisonError},
};

use aya::{
    Ebpf, EbpfLoader,
    maps::{DevMapHash, HashMap, LpmTrie, Map, MapError, PerCpuHashMap, PerCpuValues, lpm_trie::Key},
    programs::SchedClassifier,
};
use bytemuck::Zeroable;
use lab::traffic::packet::{Packet, SCTP};
use mooring_ebpf::*;
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, CpuSet, sched_getcpu, sched_setaffinity, setns, unshare},
    time::ClockId,
    unistd::Pid,
};
use proptest::test_runner::{Config, RngSeed};
use strum::VariantArray;

use crate::{
    cast::{Cast, Holding},
    test_run::test_run,
};

const UPLINK: u32 = 20;
const BACKENDS: u32 = 30;
const POD: u32 = 40;
pub(crate) const BACKEND_MTU: usize = 1400;
pub(crate) const FLOWS: u32 = 2048;
pub(crate) const OWN: Workload = Workload { tag: Tag(7), slot: Slot(3) };
pub(crate) const NEIGHBOUR: Workload = Workload { tag: Tag(8), slot: Slot(u16::MAX) };
const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];

const NETWORK: &str = "
    ip link add wan index 20 address 02:00:00:00:00:01 up type veth peer wan-peer
    ip link add back index 30 address 02:00:00:00:00:01 mtu 1400 up type veth peer back-peer
    ip link set wan-peer up; ip link set back-peer up
    echo 1 > /proc/sys/net/ipv4/ip_forward; echo 1 > /proc/sys/net/ipv6/conf/all/forwarding
    ip route add default dev wan; ip -6 route add default dev wan
    ip route add 10.244.0.0/16 dev back; ip route add fd00::/16 dev back
    ip route add 192.0.2.200 dev back; ip route add 2001:db8:7::/64 dev back";

#[derive(Clone, Copy)]
pub(crate) struct Workload {
    tag: Tag,
    pub(crate) slot: Slot,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Outcome {
    FastPath(Vec<u8>),
    /// On to the stack, with this mark.
    Next(Vec<u8>, u32),
    Dropped(Reason),
}

impl Outcome {
    /// One hop older.
    pub(crate) fn fast_path(packet: &Packet) -> Self {
        Self::FastPath(Packet { hops: packet.hops - 1, ..packet.clone() }.bytes())
    }

    pub(crate) fn next(packet: &Packet) -> Self {
        Self::Next(packet.bytes(), 0)
    }

    /// For nftables to give it the address of this tag.
    pub(crate) fn marked(packet: &Packet, tag: u64) -> Self {
        Self::Next(packet.bytes(), Tag(tag).mark())
    }

    pub(crate) fn packet(&self) -> Option<Packet> {
        match self {
            Self::FastPath(bytes) | Self::Next(bytes, _) => Packet::parse(bytes).ok(),
            Self::Dropped(_) => None,
        }
    }
}

pub(crate) struct Rig {
    object: Ebpf,
    pub(crate) arrays: Mapped,
    pub(crate) cast: Cast,
    filters: u64,
    /// The tags that have counters. Walking that map's empty buckets would take most of the tests' time.
    counted: BTreeSet<u64>,
    /// The payload of each segment, for packets that stand for several.
    pub(crate) segment_size: u32,
}

pub(crate) fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// The verifier is slow under emulation, so the tests take turns on one rig.
static RIG: LazyLock<(File, Mutex<Rig>)> = LazyLock::new(|| {
    on_own_thread(|| {
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).expect("the packet tests need root");
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>).unwrap();
        mount(Some("bpf"), "/sys/fs/bpf", Some("bpf"), MsFlags::empty(), None::<&str>).unwrap();
        sh(NETWORK);
        (File::open("/proc/thread-self/ns/net").unwrap(), Rig::load().into())
    })
});

/// Runs a test once for each family, in the rig's network namespace.
pub(crate) fn each_family(test: impl Fn(&mut Rig) + Sync) {
    let (namespace, rig) = &*RIG;
    on_own_thread(|| {
        setns(namespace, CloneFlags::CLONE_NEWNET).unwrap();
        // The stack sends a datagram's fragments on one CPU, and the programs rely on that.
        stay_on(sched_getcpu().unwrap());
        // A failed test leaves nothing that `reset` does not clear.
        let mut rig = rig.lock().unwrap_or_else(PoisonError::into_inner);
        for cast in Cast::both() {
            rig.cast = cast;
            rig.reset();
            if rig.map::<DevMapHash<_>>(Table::Pods).get(POD, 0).is_err() {
                sh("ip link add pod index 40 type veth peer pod-peer");
                rig.map::<DevMapHash<_>>(Table::Pods).insert(POD, POD, None, 0).unwrap();
            }
            test(&mut rig);
        }
    });
}

pub(crate) fn stay_on(cpu: usize) {
    let mut only = CpuSet::new();
    only.set(cpu).unwrap();
    sched_setaffinity(Pid::from_raw(0), &only).unwrap();
}

pub(crate) fn now() -> Seconds {
    Seconds(ClockId::CLOCK_MONOTONIC_COARSE.now().unwrap().tv_sec() as u32)
}

/// So that no thread of the test runner changes its namespaces.
fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub(crate) fn sh(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

impl Rig {
    fn load() -> Self {
        let mut loader = EbpfLoader::new();
        // Emptying a map walks all its buckets.
        let small = [(Table::Bindings, 8), (Table::Backends, 8)];
        for (table, size) in Table::sizes(FLOWS).into_iter().chain(small) {
            loader.map_max_entries(table.into(), size);
        }
        let mut object = loader
            .btf(None)
            .load_file(lab::paths::ebpf_object())
            .expect("`cargo xtask build` makes the object");
        let arrays = Mapped::open("/sys/fs/bpf".as_ref()).unwrap();
        arrays.set_up([1, 2, 3, 4, 5, 6, 7, 8].map(|word: u32| word.wrapping_mul(0x9e37_79b9)));
        for (_, program) in object.programs_mut() {
            <&mut SchedClassifier>::try_from(program).unwrap().load().unwrap();
        }
        let mut rig = Self {
            object,
            arrays,
            cast: Cast::both()[0],
            filters: Tag::CLOSED.0,
            counted: BTreeSet::new(),
            segment_size: 0,
        };
        rig.map::<HashMap<_, u32, u8>>(Table::Uplinks).insert(UPLINK, 0, 0).unwrap();
        let mut inside: LpmTrie<_, Address, u8> = rig.map(Table::Inside);
        let hairpin = [("10.244.0.0", 112), ("203.0.113.0", 120), ("fd00::", 16), ("2001:db8:1::", 64)]
            .map(|(range, bits)| (Address::from(range.parse::<IpAddr>().unwrap()), bits));
        for (range, bits) in hairpin {
            inside.insert(&Key::new(bits, range), 0, 0).unwrap();
        }
        for block in hairpin.into_iter().flat_map(|(range, bits)| Hints::blocks(range, bits)) {
            rig.arrays.globals.hints.hairpin[block].set(1);
        }
        rig
    }

    fn map<'a, M: TryFrom<&'a mut Map, Error = MapError>>(&'a mut self, table: Table) -> M {
        self.object.map_mut(table.into()).unwrap().try_into().unwrap()
    }

    fn empty<K: aya::Pod, V: aya::Pod>(&mut self, table: Table) {
        let mut map: HashMap<_, K, V> = self.map(table);
        map.keys().collect::<Vec<_>>().into_iter().for_each(|key| map.remove(&key.unwrap()).unwrap());
    }

    /// Forgets every address, flow and count.
    pub(crate) fn reset(&mut self) {
        self.arrays.walk(now(), |_| true).for_each(|mut flow| flow.remove(&self.arrays));
        for slot in [OWN.slot, NEIGHBOUR.slot] {
            let share = self.arrays.share(slot).unwrap();
            assert_eq!((share.held.get(), share.established.get()), (0, 0), "a share has lost count");
            share.lost.set(0);
            share.has_aliases.set(0);
            share.is_served.set(1);
        }
        self.arrays.globals.fair_share.set(FLOWS / 2);
        self.arrays.globals.buckets.set(buckets_for(FLOWS));
        self.counted.clear();
        self.hold(&BTreeMap::new(), None);
        self.segment_size = 0;
    }

    /// Gives the backend the first of the cast's public addresses, with the very first as its primary.
    pub(crate) fn give<const N: usize>(&mut self, holdings: [Holding; N]) {
        self.hold(&self.cast.public.into_iter().zip(holdings).collect(), Some(self.cast.public[0]));
    }

    pub(crate) fn hold(&mut self, holdings: &BTreeMap<IpAddr, Holding>, primary: Option<IpAddr>) {
        self.empty::<Address, Binding>(Table::Bindings);
        self.empty::<Address, Backend>(Table::Backends);
        self.add_workload(OWN, self.cast.backend, holdings, primary);
        self.arrays.invalidate_caches();
    }

    /// Gives the workload only a routed IPv4 address or a /64, with the pods closed to it. Returns an address that is its own.
    pub(crate) fn route(&mut self, holding: Holding) -> IpAddr {
        let (texts, pod_bits) = match self.cast.backend {
            IpAddr::V4(_) => (["192.0.2.200", "192.0.2.200", "10.244.0.0"], 112),
            IpAddr::V6(_) => (["2001:db8:7::", "2001:db8:7::a:b", "fd00::"], 16),
        };
        let [first, own, pods] = texts.map(|text| text.parse::<IpAddr>().unwrap());
        let closed =
            Key::new(Rule::HEAD_BITS + pod_bits, Rule::new(Tag::CLOSED, Subject::Source(pods.into())));
        self.map::<LpmTrie<_, Rule, u8>>(Table::Rules).insert(&closed, 0, 0).unwrap();
        if first != own {
            let (first, mut prefixes) =
                (first.into(), self.map::<LpmTrie<_, Address, Address>>(Table::Prefixes));
            prefixes.insert(&Key::new(64, first), first, 0).unwrap();
        }
        self.empty::<Address, Binding>(Table::Bindings);
        self.add_workload(OWN, first, &[(first, holding)].into(), None);
        self.arrays.invalidate_caches();
        own
    }

    /// Gives another workload the cast's last public address, whole.
    pub(crate) fn add_neighbour(&mut self) {
        let Cast { public: [.., public], neighbour, .. } = self.cast;
        self.add_workload(NEIGHBOUR, neighbour, &[(public, Holding::whole(99))].into(), Some(public));
    }

    fn add_workload(
        &mut self,
        Workload { tag: workload, slot }: Workload,
        backend: IpAddr,
        holdings: &BTreeMap<IpAddr, Holding>,
        primary: Option<IpAddr>,
    ) {
        for &address in holdings.keys().chain([&backend]) {
            self.arrays.globals.hints.ours[usize::from(Address::from(address).hint())].set(1);
        }
        let backend = Address::from(backend);
        for (&public, holding) in holdings {
            let (tag, filter) = (Tag(holding.tag), self.add_filter(holding));
            if self.counted.insert(holding.tag) {
                let mut counters: PerCpuHashMap<_, Tag, Counters> = self.map(Table::Counters);
                let zeroes = vec![Counters::zeroed(); aya::util::nr_cpus().unwrap()];
                counters.insert(tag, PerCpuValues::try_from(zeroes).unwrap(), 0).unwrap();
            }
            let binding = Binding {
                tag,
                workload,
                slot,
                filter,
                backend,
                interface: BACKENDS,
                pod: POD,
                migrating: false.into(),
                extras: Extras::PORT_RULES.only_if(!holding.rules.is_empty()),
                whole_ip: holding.whole.into(),
                allow_echo: holding.echo.into(),
                limits_sources: holding.only_from.is_some().into(),
                suspended: holding.suspended.into(),
            };
            self.map::<HashMap<_, Address, Binding>>(Table::Bindings)
                .insert(Address::from(public), binding, 0)
                .unwrap();
        }
        let mut egress_rules = 0;
        for (&public, &(port, peer)) in
            holdings.iter().flat_map(|(public, it)| it.egress_for.iter().map(move |rule| (public, rule)))
        {
            let (protocol, port) = port.unwrap_or_default();
            let rule = EgressRule {
                peers: self.add_source(peer),
                public: public.into(),
                first_port: port,
                last_port: port,
                protocol,
                padding: [0; 3],
            };
            let key = Key::new(EgressKey::BITS, EgressKey { backend, list: 7, place: egress_rules });
            self.map::<LpmTrie<_, EgressKey, EgressRule>>(Table::Egress).insert(&key, rule, 0).unwrap();
            egress_rules += 1;
        }
        if let Some(&first) = holdings.keys().next() {
            let entry = Backend {
                workload,
                slot,
                address: primary.unwrap_or(first).into(),
                lacks_primary: primary.is_none().into(),
                interface: BACKENDS,
                pod: POD,
                sole: (holdings.len() == 1 && !holdings[&first].remaps()).into(),
                egress_rules: egress_rules as u8,
                egress_list: 7,
                ..Backend::zeroed()
            };
            self.map::<HashMap<_, Address, Backend>>(Table::Backends).insert(backend, entry, 0).unwrap();
        }
    }

    fn add_source(&mut self, only_from: Option<IpAddr>) -> Tag {
        only_from.map_or(Tag::NONE, |_| self.add_filter(&Holding { only_from, ..Holding::default() }))
    }

    fn add_filter(&mut self, holding: &Holding) -> Tag {
        self.filters += 1;
        let filter = Tag(self.filters);
        for (&(protocol, port), &(target, client)) in &holding.rules {
            let rule = PortRule {
                sources: self.add_source(client),
                shift: target.wrapping_sub(port),
                padding: [0; 6],
            };
            let key = Key::new(
                Rule::HEAD_BITS + 16,
                Rule::new(filter, Subject::Port { protocol, port: Port::new(port) }),
            );
            self.map::<LpmTrie<_, Rule, PortRule>>(Table::PortRules).insert(&key, rule, 0).unwrap();
        }
        let mut rules: LpmTrie<_, Rule, u8> = self.map(Table::Rules);
        let ports = holding
            .ports
            .iter()
            .map(|&(protocol, port)| (16, Subject::Port { protocol, port: Port::new(port) }));
        for (bits, subject) in
            ports.chain(holding.only_from.map(|client| (128, Subject::Source(client.into()))))
        {
            rules.insert(&Key::new(Rule::HEAD_BITS + bits, Rule::new(filter, subject)), 0, 0).unwrap();
        }
        filter
    }

    /// Makes every flow this many seconds older.
    pub(crate) fn age(&mut self, seconds: u32) {
        let now = now();
        for mut flow in self.arrays.walk(now, |_| true) {
            let left = flow.header.expires_in(now).unwrap_or(0).saturating_sub(seconds);
            flow.update(&self.arrays, flow.header.progress(), Seconds(now.0 + left));
        }
    }

    /// Every CPU's counters of every binding, or of one.
    pub(crate) fn counters(&mut self, only: Option<u64>) -> Vec<Counters> {
        let tags = only.map_or_else(|| self.counted.clone(), |tag| [tag].into());
        let counters: PerCpuHashMap<_, Tag, Counters> = self.map(Table::Counters);
        tags.into_iter().flat_map(|tag| counters.get(&Tag(tag), 0).unwrap().to_vec()).collect()
    }

    fn drops(&mut self) -> Vec<u64> {
        let counters = self.counters(None);
        (0..Counters::REASONS).map(|reason| counters.iter().map(|cpu| cpu.drops[reason]).sum()).collect()
    }

    /// A packet from the uplink. What the fast path leaves to the stack is then shown to the backend interface.
    pub(crate) fn inbound(&mut self, packet: &Packet) -> Outcome {
        self.inbound_bytes(&packet.bytes())
    }

    pub(crate) fn inbound_bytes(&mut self, bytes: &[u8]) -> Outcome {
        match self.run(Program::UplinkIngress, bytes, 0) {
            Outcome::Next(untouched, mark) => {
                assert_eq!((&untouched[..], mark), (bytes, 0), "the stack must see only public addresses");
                self.run(Program::BackendEgress, bytes, 0)
            }
            Outcome::FastPath(sent) => {
                assert_eq!(
                    self.run(Program::BackendEgress, &sent, mark::TRANSLATED),
                    Outcome::Next(sent.clone(), 0)
                );
                Outcome::FastPath(sent)
            }
            dropped => dropped,
        }
    }

    pub(crate) fn outbound(&mut self, packet: &Packet) -> Outcome {
        self.run(Program::BackendIngress, &packet.bytes(), 0)
    }

    pub(crate) fn program(&self, program: Program) -> &SchedClassifier {
        self.object.program(program.into()).unwrap().try_into().unwrap()
    }

    /// A packet's frame, and its `__sk_buff`.
    pub(crate) fn input(&self, program: Program, bytes: &[u8]) -> (Vec<u8>, [u32; 48]) {
        const INTERFACE: usize = 10;
        const SEGMENT_SIZE: usize = 44;
        let mut context = [0; 48];
        context[INTERFACE] = match program {
            Program::UplinkIngress | Program::RoutedUplink => UPLINK,
            Program::RoutedGuest => POD,
            _ => BACKENDS,
        };
        context[SEGMENT_SIZE] = self.segment_size;
        let ether_type = if self.cast.backend.is_ipv4() { [0x08, 0x00] } else { [0x86, 0xdd] };
        ([&MAC[..], &MAC, &ether_type, bytes].concat(), context)
    }

    /// The verdict, the packet and its mark. Several threads may call this at once.
    pub(crate) fn run_uncounted(&self, program: Program, bytes: &[u8], mark: u32) -> (i32, Vec<u8>, u32) {
        const MARK: usize = 2;
        let (classifier, (mut frame, mut context)) = (self.program(program), self.input(program, bytes));
        context[MARK] = mark;
        // A card's sum does not cover SCTP's CRC or a UDP checksum of zero, so nothing updates it for those.
        let checks_card_sum =
            Packet::parse(bytes).is_ok_and(|it| it.protocol != SCTP && it.word(6) != Some(0));
        let verdict = test_run(classifier.fd().unwrap().as_fd(), &mut frame, &mut context, checks_card_sum);
        (verdict, frame.split_off(14), context[MARK])
    }

    /// Fails unless a dropped packet was counted once, and any other not at all.
    pub(crate) fn run(&mut self, program: Program, bytes: &[u8], mark: u32) -> Outcome {
        let before = self.drops();
        let (verdict, out, mark) = self.run_uncounted(program, bytes, mark);
        let counted = (Reason::VARIANTS.iter().zip(before).zip(self.drops()))
            .flat_map(|((&reason, before), after)| (before..after).map(move |_| reason));

        match (verdict, &counted.collect::<Vec<_>>()[..]) {
            (-1, []) => Outcome::Next(out, mark),
            (2, &[reason]) => Outcome::Dropped(reason),
            (7, []) => {
                let is_marked = mark == mark::TRANSLATED;
                assert_eq!(
                    is_marked,
                    program == Program::UplinkIngress,
                    "only an inbound fast path is marked"
                );
                Outcome::FastPath(out)
            }
            (verdict, counted) => panic!("verdict {verdict} with the drops {counted:?}"),
        }
    }
}
