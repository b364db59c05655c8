//! Joins the reconcile to the outside: the desired state goes in, and announcements, statuses and metrics come out.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use itertools::Itertools;
use jiff::Timestamp;
use kube::Client;
use mooring_api::nat::{Datapath, NATNodeStatus, Problem};
use tokio::sync::{Notify, watch};
use tracing::{info, warn};

use crate::{
    admin_server::Admin,
    datapath::{
        Linux,
        fastpath::{FlowTable, Object},
        flows::{self, Fetched, Flows, Losses},
        meter::Meter,
        routing::{Announcement, Announcer},
    },
    desired::{Detector, Listed, NatMaps, Peers, Stage, Store, Watched},
    host::Index,
    plan::{Plan, VethBindings, takeover},
    reconcile::{Options, Reconciler},
    settings::Settings,
    state_dir,
    status::{self, Writer, report},
    timeout::RETRY,
};

pub(crate) struct Agent {
    settings: Settings,
    pub(crate) store: Store,
    pub(crate) reconciler: Reconciler<Linux>,
    pub(crate) announcer: Announcer,
    writer: Writer,
    admin: Admin,
    peers: watch::Sender<Peers>,
    pub(crate) fetched: watch::Receiver<Fetched>,
    pub(crate) losses: watch::Receiver<Losses>,
    pub(crate) traced: watch::Receiver<Option<IpAddr>>,
    /// What was found at start-up, and only a restart can change.
    standing_problems: Vec<Problem>,
}

impl Agent {
    pub(crate) async fn start(client: &Client, settings: Settings, detector: Detector) -> Result<Self> {
        let flows = Flows::default();
        let losses = flows::keep_fair(flows.clone(), settings.max_flows);
        let store = Store::open();
        let meter = Arc::new(Meter::open(store.current.clone()));
        let admin = Admin::open(
            &settings.listeners,
            &settings.node_name,
            client,
            flows.clone(),
            losses.clone(),
            meter.clone(),
        )?;
        if settings.remove_startup_taint {
            let node = settings.node_name.clone();
            tokio::spawn(status::remove_startup_taint(client.clone(), node, admin.health.clone()));
        }
        let object = settings.ebpf_object.as_deref();
        let sysctls = settings.sysctls.clone();
        let (kernel, choice) =
            Linux::open(settings.datapath, object, settings.max_flows, sysctls, flows.clone(), meter)?;
        info!(datapath = %choice.datapath, reason = choice.reason, "starting");
        let mut standing_problems = Vec::new();
        if choice.datapath == Datapath::Ebpf {
            let table = FlowTable::open(Object::FastPath)?;
            if !table.has_size(settings.max_flows) {
                let capacity = table.max_flows();
                let message =
                    format!("the flow table keeps its size of {capacity} until a reboot or a cleanup");
                standing_problems.push(Problem::new("FlowTablesNotResized", message));
            }
        }
        if let Err(error) = &admin.server {
            let message = format!("{error:#}; free the port, or change the chart's agent.port");
            standing_problems.push(Problem::new("PortUnavailable", message));
        }
        let options = Options {
            preference: settings.datapath,
            uplinks: settings.uplinks.clone(),
            max_addresses: settings.max_addresses as usize,
        };
        let mut reconciler = Reconciler::new(kernel, choice, options, VethBindings::saved());
        // The store asks which pods have died before the first reconcile.
        reconciler.read_host().await?;
        let (peers, wanted_peers) = watch::channel(Peers::new());
        let (has_fetched, fetched) = watch::channel(Fetched::new());
        tokio::spawn(flows::share(client.clone(), flows, wanted_peers, has_fetched));
        Ok(Self {
            store,
            reconciler,
            announcer: Announcer::open(settings.announce_every.map(Duration::from_secs))?,
            writer: Writer::start(client, detector),
            traced: admin.tracer.wanted.subscribe(),
            admin,
            peers,
            fetched,
            losses,
            standing_problems,
            settings,
        })
    }

    /// If another host claims one of our addresses, the API is asked through `relist` who is right.
    pub(crate) fn hear(&mut self, heard: &Announcement, listings: u64, relist: &Notify) {
        let Reconciler { host, dad, .. } = &mut self.reconciler;
        if heard.is_from(host) {
            return;
        }
        dad.hear(heard.proxy, heard.mac);
        if self.store.current.is_some() && host.ours.proxies.contains(&heard.proxy) {
            self.store.fencing.hear(heard.proxy.address, listings, Instant::now());
            relist.notify_one();
        }
    }

    pub(crate) async fn reconcile(&mut self, watched: &Watched) {
        let outcome = self.try_reconcile(watched).await;
        if let Err(error) = &outcome {
            warn!("cannot read the kernel: {error:#}");
            self.admin.metrics.errors.inc();
            self.report_node(&Plan::default(), vec![Problem::new("KernelError", format!("{error:#}"))]);
        }
        if outcome.is_err() || !self.reconciler.errors.is_empty() {
            self.reconciler.dataplane.audit.start_within(RETRY);
        }
        self.admin.health.beat(watched.maps.is_some() && outcome.is_ok() && self.reconciler.dataplane.works);
    }

    async fn try_reconcile(&mut self, watched: &Watched) -> Result<()> {
        let started = Instant::now();
        let Some(desired) = self.store.update(watched, |map| self.reconciler.has_died(map)) else {
            return self.wait_for_config(watched).await;
        };
        self.admin.metrics.set_desired(desired.clone());
        self.reconciler.dataplane.kernel.meter.set_desired(desired.clone());
        self.reconciler.over_share.clone_from(&self.losses.borrow().over_share);
        self.reconciler.traced = *self.traced.borrow_and_update();
        if self.reconciler.reconcile(&desired, |proxy, host| self.announcer.probe(proxy, host)).await? {
            info!(addresses = self.reconciler.plan.bindings.len(), "changed the kernel");
            self.admin.metrics.programming.observe(started.elapsed().as_secs_f64());
        }
        let Reconciler { plan, errors, dataplane, .. } = &self.reconciler;
        self.admin.tracer.confirm(plan.traced, errors.last().filter(|_| !dataplane.works));
        if self.reconciler.dataplane.works {
            self.reconciler.dataplane.kernel.meter.set_applied(desired.clone());
        }
        // A saved state may be stale, and announcing it could pull an address back from its new node.
        if watched.maps.is_some() {
            self.announcer.follow(&self.reconciler.host, &desired.contested());
        }
        self.peers.send_if_modified(|peers| std::mem::replace(peers, desired.peers()) != *peers);

        let (confirmation, problems) = self.reconciler.confirm().await;
        let plan = &self.reconciler.plan;
        self.admin.metrics.errors.inc_by(confirmation.errors.len() as u64);
        // While a restore of etcd has frozen the desired state, the plan is not about the cluster's NATMaps.
        let maps =
            watched.maps.iter().filter(|_| !desired.node.recovery.is_frozen()).flat_map(Listed::values);
        // Conditions keep whole seconds.
        let now = Timestamp::from_second(Timestamp::now().as_second())?;
        let fetched = self.fetched.borrow().clone();
        let outdated = |map| report::outdated(map, plan, &confirmation, &fetched, now);
        // Someone waits for a new NATMap's status, and checking all the others takes milliseconds on a full node.
        let (new, others): (Vec<_>, Vec<_>) =
            maps.partition(|map| map.as_ref().is_ok_and(|map| map.status.is_none()));
        let mut statuses = new.into_iter().filter_map(outdated).collect_vec();
        if !statuses.is_empty() {
            self.writer.set_maps(statuses.clone());
        }
        statuses.extend(others.into_iter().filter_map(outdated));
        self.writer.set_maps(statuses);
        self.report_node(plan, problems);
        Ok(())
    }

    async fn wait_for_config(&mut self, watched: &Watched) -> Result<()> {
        self.reconciler.refresh().await?;
        if watched.maps.is_some() && watched.config.is_none() {
            // The controller takes a report without cozy-proxy's problem to mean that it is gone.
            let table = self.reconciler.dataplane.survey().cozy_proxy.as_ref();
            let mut problems = table
                .map_or_else(Vec::new, |it| takeover::stand_aside(&Plan::default(), &NatMaps::new(), it).1);
            let message =
                "nothing is changed until placement has written the NATConfig; check the controller";
            problems.push(Problem::new("NoConfig", message));
            self.report_node(&Plan::default(), problems);
        }
        Ok(())
    }

    fn report_node(&self, plan: &Plan, mut problems: Vec<Problem>) {
        let Reconciler { host, choice, dad, dataplane, .. } = &self.reconciler;
        let names =
            |indexes: &BTreeSet<Index>| indexes.iter().map(|&index| host.name_of(index)).sorted().collect();
        problems.extend(self.standing_problems.iter().cloned());
        if let Err(error) = state_dir::flush() {
            let message =
                format!("{error:#}; make room there, or the next agent will need the API server to start");
            problems.push(Problem::new("StateFolderUnwritable", message));
        }
        let node = self.store.current.as_ref().map(|desired| &desired.node);
        let served = node.map_or(&[][..], |node| &node.config.served_ranges);
        let server = self.admin.server.as_ref().ok();
        let status = NATNodeStatus {
            version: env!("CARGO_PKG_VERSION").into(),
            datapath: choice.datapath,
            datapath_reason: choice.reason.clone(),
            uplinks: names(&plan.uplinks),
            backend_interfaces: names(&plan.backend_interfaces()),
            addresses: (plan.bindings.len() + plan.attracted.len()) as u32,
            max_addresses: self.settings.max_addresses,
            suspensions: if dataplane.works { plan.suspensions_digest.clone() } else { String::new() },
            problems,
            endpoint: server.map(|server| server.endpoint),
            fingerprint: server.map(|server| server.fingerprint.clone()),
            pod: self.admin.pod.clone(),
            other_addresses: node.map(|node| report::other_addresses(&node.config, host)).unwrap_or_default(),
            reserved: report::reserved(served, host, &self.settings.uplinks, dad),
            stranded: self.store.stranded.clone(),
            last_restore: node.and_then(|node| node.recovery.last_restore.clone()),
            noticed_restore: node.is_some_and(|node| node.recovery.stage == Stage::Noticed),
            changes: self.store.changes,
        };
        self.admin.metrics.set_node(status.clone());
        self.writer.set_node(status);
    }
}
