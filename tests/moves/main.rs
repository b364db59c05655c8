//! Addresses follow their VM: through migrations, failures and routed networks.
//!
//! A test's name ends in the datapath that it ran on, and then in `ovn` if it ran on real OVN.

mod announcing;
mod api_servers;
mod busy;
mod checks;
mod leader;
mod migrations;
mod nodes;
mod outages;
mod restores;

use std::{
    any::type_name_of_val,
    process::ExitCode,
    sync::{Arc, PoisonError, RwLock},
};

use anyhow::{Result, anyhow};
use lab::{
    Builder, Cni, Lab,
    shared::{SharedLab, block_on, wants_all_of_ovn, wants_all_variants},
};
use libtest_mimic::{Arguments, Trial};
use mooring_api::nat::Datapath;
use tokio::sync::Semaphore;

/// The nodes that cases share, and must leave in working order. Each of the others is one case's.
const SHARED: [&str; 3] = ["node-1", "node-2", "node-3"];
const NODES: u8 = 9;
/// The cases mostly wait for timeouts, so more of them run at once than a small machine has cores.
const THREADS: usize = 7;
/// Each case that runs alone keeps a whole lab busy, and more than a few starve one another.
static LONE_CASES: Semaphore = Semaphore::const_new(3);
const CHAOS_SEED: u64 = 1;
const CHAOS_STEPS: u32 = 20;
const DATAPATHS: [Datapath; 2] = [Datapath::Ebpf, Datapath::Nftables];

fn main() -> ExitCode {
    let trials = if wants_all_of_ovn() { all_on_ovn() } else { usual() };
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(THREADS);
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn usual() -> Vec<Trial> {
    let venues = DATAPATHS.map(|it| Venue::new(it, Cni::Gateway, Lab::builder().nodes(NODES)));
    let mut trials = Vec::new();
    for venue in &venues {
        trials.extend(moves(venue));
        trials.extend([
            venue.shared(announcing::a_returning_carrier_and_a_new_mac_address_are_announced),
            venue.shared(nodes::an_agent_may_write_only_its_own_nodes_objects),
        ]);
    }
    let repeats = |datapath| datapath == Datapath::Ebpf || wants_all_variants();
    for venue in venues {
        trials.extend(outages(&venue));
        if repeats(venue.datapath) {
            trials
                .push(venue.alone(leader::killing_the_leader_amid_100_attachments_loses_and_duplicates_none));
        }
    }
    for datapath in DATAPATHS.into_iter().filter(|&it| repeats(it)) {
        let venue = Venue::new(datapath, Cni::Ovn, Lab::builder());
        trials.extend([
            venue.shared(migrations::one_migration_may_follow_hard_on_another),
            venue.shared(migrations::connections_open_and_last_while_the_target_pod_has_no_ip),
        ]);
    }
    let fresh = |datapath, lab| Venue::new(datapath, Cni::Gateway, lab);
    let cached = || Lab::builder().with_watch_cache();
    if wants_all_variants() {
        trials.push(fresh(Datapath::Ebpf, Lab::builder()).alone(restores::with_a_revision_bump));
        trials.extend(behind_a_bridge(Datapath::Ebpf, Cni::Gateway));
    }
    trials.extend([
        fresh(Datapath::Nftables, cached()).alone(restores::with_a_revision_bump),
        fresh(Datapath::Ebpf, cached()).alone(restores::without_a_revision_bump),
        fresh(Datapath::Nftables, Lab::builder()).alone(restores::under_a_running_api_server),
    ]);
    let small =
        Venue::new(Datapath::Ebpf, Cni::Gateway, Lab::builder().nodes(1).set("agent.announceEvery=1"));
    trials.extend([
        small.alone(announcing::a_timer_repeats_the_announcement),
        small.alone(api_servers::changes_go_on_when_one_of_three_is_cut_off),
        small.alone(leader::a_restarted_leader_keeps_its_lease_and_a_deposed_one_exits),
        Trial::test("chaos::one_short_seed", || {
            let run = lab::chaos::run(CHAOS_SEED, CHAOS_STEPS, Datapath::Ebpf, drop);
            Ok(block_on(run).map_err(|error| format!("{error:#}"))?)
        }),
    ]);
    trials
}

/// The other cases are about the API server, the election or the uplink, where OVN plays no part.
fn all_on_ovn() -> Vec<Trial> {
    let on = |datapath| {
        let venue = Venue::new(datapath, Cni::Ovn, Lab::builder().nodes(NODES));
        let pending = venue.shared(migrations::connections_open_and_last_while_the_target_pod_has_no_ip);
        moves(&venue)
            .into_iter()
            .chain([pending])
            .chain(behind_a_bridge(datapath, Cni::Ovn))
            .chain(outages(&venue))
    };
    DATAPATHS.into_iter().flat_map(on).collect()
}

/// On a cluster without IPv6, as stock Cozystack is.
fn behind_a_bridge(datapath: Datapath, cni: Cni) -> Vec<Trial> {
    let venue = Venue::new(datapath, cni, Lab::builder().ipv4_only());
    vec![
        venue.shared(migrations::routed_connections_survive_twenty_migrations),
        venue.shared(migrations::a_translated_address_follows_a_guest_behind_a_bridge),
    ]
}

fn moves(venue: &Arc<Venue>) -> Vec<Trial> {
    vec![
        venue.shared(migrations::twenty_migrations_reset_nothing_and_use_no_wrong_source),
        venue.shared(nodes::a_vm_restarted_away_from_a_cut_off_node_takes_its_addresses_along),
        venue.shared(nodes::a_load_balanced_address_fails_over_when_a_lease_lapses),
        venue.shared(nodes::a_silent_nodes_address_goes_to_no_other_namespace_until_the_node_is_deleted),
        venue.shared(migrations::a_target_that_stays_unprogrammed_raises_an_event),
        venue.shared(migrations::bgp_routes_follow_the_vm),
        venue.shared(migrations::an_aborted_migration_leaves_the_addresses_with_the_source),
        venue.shared(migrations::one_migration_may_follow_hard_on_another),
        venue.shared(migrations::roles_ignore_whether_both_pods_are_ready_or_neither),
        venue.shared(migrations::connections_open_and_last_while_egress_has_moved_early),
        venue.shared(migrations::clients_on_both_nodes_keep_their_connections),
        venue.shared(migrations::a_migration_revives_no_flow_that_the_filter_has_ended),
        venue.shared(migrations::the_addresses_follow_a_changed_pod_ip),
    ]
}

fn outages(venue: &Arc<Venue>) -> Vec<Trial> {
    vec![
        venue.alone(migrations::connections_outlast_an_agent_or_the_controller_that_is_down),
        venue.alone(migrations::calling_vms_outlast_an_early_move_to_an_unprogrammed_target),
        venue.alone(outages::a_pod_that_reuses_a_backends_ip_gets_none_of_its_traffic),
        venue.alone(outages::a_pod_that_gets_a_backends_ip_after_a_reboot_gets_none_of_its_traffic),
        venue.alone(outages::traffic_outlives_everything_and_nothing_is_reprogrammed_afterwards),
    ]
}

/// A lab whose cases take turns. It ends with the last of them.
struct Venue {
    datapath: Datapath,
    cni: Cni,
    lab: SharedLab,
    turn: RwLock<()>,
}

trait Case: AsyncFn(&Lab) -> Result<()> + Send + 'static {}
impl<T: AsyncFn(&Lab) -> Result<()> + Send + 'static> Case for T {}

impl Venue {
    fn new(datapath: Datapath, cni: Cni, builder: Builder) -> Arc<Self> {
        let lab = SharedLab::new(builder.datapath(datapath).cni(cni));
        Arc::new(Self { datapath, cni, lab, turn: RwLock::default() })
    }

    /// A case that runs beside the other shared ones.
    fn shared(self: &Arc<Self>, case: impl Case) -> Trial {
        let venue = self.clone();
        Trial::test(self.name(&case), move || {
            let _turn = venue.turn.read().unwrap_or_else(PoisonError::into_inner);
            Ok(venue.perform(case)?)
        })
    }

    /// A case that stops what all need.
    fn alone(self: &Arc<Self>, case: impl Case) -> Trial {
        let venue = self.clone();
        Trial::test(self.name(&case), move || {
            let _turn = venue.turn.write().unwrap_or_else(PoisonError::into_inner);
            let _permit = block_on(LONE_CASES.acquire());
            Ok(venue.perform(case)?)
        })
    }

    fn name(&self, case: &impl Case) -> String {
        let suffix = if self.cni == Cni::Ovn { "::ovn" } else { "" };
        format!("{}::{}{suffix}", type_name_of_val(case).trim_start_matches("moves::"), self.datapath)
    }

    fn perform(&self, case: impl Case) -> Result<()> {
        let lab = self.lab.get(async |_| Ok(()))?;
        block_on(case(lab)).map_err(|error| anyhow!("{error:#}\n{}", lab.report()))
    }
}
