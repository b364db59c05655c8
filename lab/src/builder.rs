//! Choosing what a lab has, and starting it.

use std::{
    fs::File,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result};
use kube::{Api, Config, config::Kubeconfig};
use mooring_api::{
    keys,
    nat::{Datapath, NATNode},
};

use crate::{
    Cluster, Cni, Host, Lab, Node, Part,
    cluster::{
        control_plane,
        objects::{Edit, class},
        release::Image,
    },
    eventually,
    fakes::cni::{PodNetwork, Underlay},
    lab::State,
    network::{
        addresses::{self, Families, PUBLIC, SECOND_PUBLIC},
        fabric::Fabric,
        sandbox::Sandbox,
    },
    paths,
};

/// By default: three nodes on the `gateway` pod network, the controller, the agents, Cozystack's
/// CRDs and the default class `public`, but no kube-proxy.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    nodes: u8,
    cni: Cni,
    cni_daemon: bool,
    families: Families,
    values: Vec<String>,
    controller: bool,
    agents: bool,
    kube_proxy: bool,
    controller_manager: bool,
    cozystack: bool,
    default_class: bool,
    second_uplink: bool,
    chart: bool,
    image: bool,
    api_server: control_plane::Options,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            nodes: 3,
            cni: Cni::default(),
            cni_daemon: true,
            families: Families::Both,
            values: Vec::new(),
            controller: true,
            agents: true,
            kube_proxy: false,
            controller_manager: true,
            cozystack: true,
            default_class: true,
            second_uplink: false,
            chart: true,
            image: false,
            api_server: control_plane::Options::default(),
        }
    }
}

impl Builder {
    /// Nodes are named `node-1`, `node-2` and so on.
    pub fn nodes(self, nodes: u8) -> Self {
        Self { nodes, ..self }
    }

    pub fn cni(self, cni: Cni) -> Self {
        Self { cni, ..self }
    }

    /// For benchmarks: the nodes get one masquerade rule, and nothing repairs or sweeps them.
    pub fn without_cni_daemon(self) -> Self {
        Self { cni_daemon: false, ..self }
    }

    pub fn datapath(self, datapath: Datapath) -> Self {
        self.set(format!("datapath={datapath}"))
    }

    /// Passes `KEY=VALUE` to helm's `--set`.
    pub fn set(mut self, value: impl Into<String>) -> Self {
        self.values.push(value.into());
        self
    }

    /// Leaves the controller for the test to start, or to fake.
    pub fn without_controller(self) -> Self {
        Self { controller: false, ..self }
    }

    /// Leaves the agents for the test to start, or to fake.
    pub fn without_agents(self) -> Self {
        Self { agents: false, ..self }
    }

    /// Leaves out the CRDs of Flux, KubeVirt and Kube-OVN.
    pub fn without_cozystack(self) -> Self {
        Self { cozystack: false, ..self }
    }

    pub fn without_default_class(self) -> Self {
        Self { default_class: false, ..self }
    }

    /// Leaves out garbage collection, EndpointSlices, quota and tenants' roles.
    pub fn without_controller_manager(self) -> Self {
        Self { controller_manager: false, ..self }
    }

    /// Leaves Mooring for the test to install, and then to start with [`Lab::roll_out`].
    pub fn without_chart(self) -> Self {
        Self { chart: false, controller: false, agents: false, default_class: false, ..self }
    }

    /// Runs the controller and the agents from the released image, with none of the machine's files.
    pub fn with_image(self) -> Self {
        Self { image: true, ..self }
    }

    /// Gives Nodes, pods and Services no IPv6, as on stock Cozystack. The nodes' uplinks keep theirs.
    pub fn ipv4_only(mut self) -> Self {
        self.families = Families::Ipv4Only;
        self
    }

    /// Has the API server answer lists and watches from its cache, as real ones do.
    pub fn with_watch_cache(mut self) -> Self {
        self.api_server.watch_cache = true;
        self
    }

    pub fn with_kube_proxy(self) -> Self {
        Self { kube_proxy: true, ..self }
    }

    /// Gives each node an `eth1` on the second uplink, and names it in the chart's `uplinks`.
    pub fn with_second_uplink(mut self) -> Self {
        let gateways = SECOND_PUBLIC.host(1).both();
        for (index, (cidr, gateway)) in SECOND_PUBLIC.both().into_iter().zip(gateways).enumerate() {
            let key = format!("uplinks[{index}]");
            self = self.set(format!("{key}.cidr={cidr},{key}.interface=eth1,{key}.gateway={gateway}"));
        }
        Self { second_uplink: true, ..self }
    }

    /// Starts a lab for one test. If the test fails, the lab prints its [report](Lab::report).
    pub async fn run<T>(self, test: impl AsyncFnOnce(&Lab) -> Result<T>) -> Result<T> {
        let lab = self.start().await?;
        test(&lab).await.inspect_err(|_| eprintln!("{}", lab.report()))
    }

    /// Starts a lab, and returns once every agent has reported.
    pub async fn start(self) -> Result<Lab> {
        let lab = self.wire().await?;
        self.boot(&lab).await.inspect_err(|_| eprintln!("{}", lab.report()))?;
        Ok(lab)
    }

    /// Makes the hosts and their links.
    async fn wire(&self) -> Result<Lab> {
        File::open(paths::kubernetes()).context("the lab's tools are missing: run `cargo xtask build`")?;
        let sandbox = Arc::new(Sandbox::new()?);
        let (fabric, admin_host) = (Fabric::new(&sandbox)?, Host::new(&sandbox, "admin")?);
        fabric.join(&admin_host, addresses::admin())?;
        let nodes = (1..=self.nodes)
            .map(|n| Node::new(&sandbox, &fabric, n, self.families))
            .collect::<Result<Vec<_>>>()?;
        let underlay = Underlay {
            sandbox: &sandbox,
            fabric: &fabric,
            admin: &admin_host,
            nodes: &nodes,
            families: self.families,
        };
        let pod_network = PodNetwork::new(self.cni, self.cni_daemon, &underlay)?;

        control_plane::write_credentials(&sandbox)?;
        let kubeconfig = Kubeconfig::read_from(sandbox.file("kubeconfig"))?;
        let config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await?;
        let admin = Cluster::new(&admin_host, config)?;
        let image = self.image.then(Image::unpack).transpose()?.map(Arc::new);
        let state = Mutex::new(State { binaries: paths::binaries(), image, ..State::default() });
        Ok(Lab { admin, admin_host, nodes, fabric, pod_network, sandbox, state })
    }

    async fn boot(&self, lab: &Lab) -> Result<()> {
        lab.state().api_server = self.api_server;
        lab.start(&Part::Etcd).await?;
        lab.start(&Part::ApiServer).await?;
        for node in lab.nodes() {
            lab.register(node).await?;
            if self.second_uplink {
                lab.plug_second_uplink(node.name())?;
            }
            if self.kube_proxy {
                lab.start(&Part::KubeProxy(node.name().into())).await?;
            }
        }
        lab.publish_pod_network().await?;
        if self.cozystack {
            lab.install_cozystack().await?;
        }
        if self.chart {
            lab.helm_upgrade(&self.values)?;
            lab.crds_established().await?;
            lab.admin.namespace(crate::NAMESPACE).await?;
        }
        // Its garbage collector looks for new kinds only twice a minute, so it starts after them.
        if self.controller_manager {
            lab.start(&Part::ControllerManager).await?;
        }
        if self.default_class {
            let class = class("public", &PUBLIC.both()).annotated(keys::annotation::DEFAULT_CLASS, "true");
            eventually("classes are served", async || lab.admin.apply(&class).await).await?;
        }
        if self.controller {
            lab.start(&Part::Controller).await?;
        }
        if self.agents {
            for node in lab.nodes() {
                lab.start(&Part::agent(node.name())).await?;
            }
            for node in lab.nodes() {
                agent_reported(lab, node.name()).await?;
            }
        }
        Ok(())
    }
}

/// Waits for an agent's first report, but not for an agent that has died.
async fn agent_reported(lab: &Lab, node: &str) -> Result<()> {
    let reports = Api::<NATNode>::all(lab.admin.client());
    eventually(&format!("the agent of {node} reports"), async || match lab.pid(&Part::agent(node)) {
        Ok(_) => reports.get(node).await?.status.map(|_| Ok(())).context("its NATNode has no status"),
        Err(death) => Ok(Err(death)),
    })
    .await?
}
