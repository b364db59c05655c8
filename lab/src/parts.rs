//! The lab's long-running programs, which tests stop and start.

use std::{
    fmt,
    fs::{self, File},
    net::IpAddr,
    path::{Path, PathBuf},
    process::Child,
    str::FromStr,
};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment},
    core::v1::{Pod, PodTemplateSpec},
};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    Host, Lab, Process, bgp,
    cluster::control_plane,
    fakes::{container, kubelet},
    network::addresses::{self, Dual},
    paths,
};

/// The namespace that the chart is installed in.
pub const NAMESPACE: &str = "mooring-system";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Part {
    Etcd,
    ApiServer,
    ControllerManager,
    KubeProxy(String),
    Controller,
    /// The controller's other replica, on a host of its own. No lab starts it unasked.
    SecondController,
    Agent(String),
    /// BIRD on `router` or a node, once [`Lab::start_bgp`] has configured it.
    Bird(String),
}

impl Part {
    pub fn agent(node: &str) -> Self {
        Self::Agent(node.into())
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Etcd => f.write_str("etcd"),
            Self::ApiServer => f.write_str("apiserver"),
            Self::ControllerManager => f.write_str("controller-manager"),
            Self::KubeProxy(node) => write!(f, "kube-proxy/{node}"),
            Self::Controller => f.write_str("controller"),
            Self::SecondController => f.write_str("second-controller"),
            Self::Bird(host) => write!(f, "bird/{host}"),
            Self::Agent(node) => write!(f, "agent/{node}"),
        }
    }
}

impl FromStr for Part {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.split_once('/').unwrap_or((text, "")) {
            ("etcd", "") => Self::Etcd,
            ("apiserver", "") => Self::ApiServer,
            ("controller-manager", "") => Self::ControllerManager,
            ("controller", "") => Self::Controller,
            ("second-controller", "") => Self::SecondController,
            ("kube-proxy", node) if !node.is_empty() => Self::KubeProxy(node.into()),
            ("agent", node) if !node.is_empty() => Self::agent(node),
            _ => bail!(
                "name controller, second-controller, agent/NODE, apiserver, etcd, controller-manager or kube-proxy/NODE"
            ),
        })
    }
}

/// A Pod of the chart and its tokens, kept so that it can restart while the API server is down.
#[derive(Clone)]
pub(crate) struct Scheduled {
    pub(crate) pod: Pod,
    tokens: container::Tokens,
}

impl Lab {
    /// Starts a part that is not running. Waits only for the API server to be ready.
    pub async fn start(&self, part: &Part) -> Result<()> {
        self.launch(part).await?;
        if *part == Part::ApiServer { self.admin.ready().await } else { Ok(()) }
    }

    /// Ends a part with SIGKILL.
    pub fn stop(&self, part: &Part) -> Result<()> {
        let process = self.state().processes.remove(part);
        process.map(drop).with_context(|| format!("{part} is not running"))
    }

    /// The process ID of a part, or an error if it has stopped or died.
    pub fn pid(&self, part: &Part) -> Result<u32> {
        let mut state = self.state();
        let Process(child) =
            state.processes.get_mut(part).with_context(|| format!("{part} is not running"))?;
        match child.try_wait()? {
            Some(status) => bail!("{part} has ended with {status}"),
            None => Ok(child.id()),
        }
    }

    /// All that a part has printed, over all its starts.
    pub fn logs(&self, part: &Part) -> Result<String> {
        let log = fs::read(self.log_file(part)).with_context(|| format!("{part} has never run"))?;
        Ok(String::from_utf8_lossy(&log).into())
    }

    /// Gives agents that start from now on another eBPF object, as a new image would.
    pub fn use_ebpf_object(&self, object: PathBuf) {
        self.state().ebpf_object = Some(object);
    }

    /// Has the parts that start from now on take their programs from this folder, and its eBPF object if it has one.
    pub fn use_build(&self, folder: &Path) {
        self.state().binaries = folder.into();
        self.state().ebpf_object = Some(folder.join(container::EBPF_OBJECT)).filter(|object| object.exists());
    }

    /// Installs or upgrades the chart with these `KEY=VALUE` settings on top of the earlier ones.
    /// Each part takes its new spec when it next starts.
    pub fn helm_upgrade(&self, values: &[impl AsRef<str>]) -> Result<()> {
        let chart = paths::chart().display().to_string();
        let mut helm = vec!["helm", "upgrade", "--install", "--reuse-values", "mooring", &chart];
        helm.extend(["--namespace", NAMESPACE, "--create-namespace"]);
        helm.extend(values.iter().flat_map(|value| ["--set", value.as_ref()]));
        self.admin_host.exec(&helm)?;
        self.state().scheduled.clear();
        Ok(())
    }

    async fn launch(&self, part: &Part) -> Result<()> {
        ensure!(self.pid(part).is_err(), "{part} is running already");
        let admin = &self.admin_host;
        let child = match part {
            Part::Etcd => self.run_program(part, admin, &control_plane::etcd()),
            Part::ApiServer => {
                let command = control_plane::apiserver(self.state().api_server, self.families());
                self.run_program(part, admin, &command)
            }
            Part::ControllerManager => self.run_program(part, admin, &control_plane::controller_manager()),
            Part::KubeProxy(node) => {
                self.run_program(part, self.node(node)?, &control_plane::kube_proxy(self.families()))
            }
            Part::Bird(host) => self.run_program(part, &self.host(host)?, &bgp::bird(host)),
            Part::Controller | Part::SecondController => {
                let files = [("mooring-controller", self.state().binaries.join("mooring-controller"))];
                let (host, addresses) = match part {
                    Part::Controller => (admin.clone(), addresses::admin()),
                    _ => (self.spare_host()?, addresses::spare()),
                };
                self.run_pod(part, &host, addresses, &files).await
            }
            Part::Agent(node) => {
                let (node, object) = (self.node(node)?, self.state().ebpf_object.clone());
                let mut files = vec![("mooring-agent", self.state().binaries.join("mooring-agent"))];
                files.extend(object.map(|object| (container::EBPF_OBJECT, object)));
                self.run_pod(part, node, node.addresses(), &files).await
            }
        };
        let process = Process(child.with_context(|| format!("starting {part}"))?);
        self.state().processes.insert(part.clone(), process);
        Ok(())
    }

    fn spare_host(&self) -> Result<Host> {
        let mut state = self.state();
        if let Some(host) = &state.spare_host {
            return Ok(host.clone());
        }
        let host = Host::new(&self.sandbox, "spare")?;
        self.fabric.join(&host, addresses::spare())?;
        Ok(state.spare_host.insert(host).clone())
    }

    fn run_program(&self, part: &Part, host: &Host, line: &str) -> Result<Child> {
        let (mut words, log) = (line.split_whitespace(), self.open_log(part)?);
        let mut command = host.command(words.next().unwrap_or_default());
        host.spawn(command.args(words).stdout(log.try_clone()?).stderr(log))
    }

    async fn run_pod(
        &self,
        part: &Part,
        host: &Host,
        addresses: Dual<IpAddr>,
        files: &[(&str, PathBuf)],
    ) -> Result<Child> {
        let known = self.state().scheduled.get(part).cloned();
        let scheduled = match known {
            Some(scheduled) => scheduled,
            None => self.schedule(part, host, addresses).await?,
        };
        self.state().scheduled.insert(part.clone(), scheduled.clone());
        let image = self.state().image.clone();
        container::start(
            host,
            &scheduled.pod,
            &scheduled.tokens,
            image.as_deref(),
            files,
            self.open_log(part)?,
        )
    }

    /// Makes the Pod that the chart's Deployment or DaemonSet would, and a token bound to it.
    async fn schedule(&self, part: &Part, host: &Host, addresses: Dual<IpAddr>) -> Result<Scheduled> {
        let mut pod = serde_json::to_value(self.template(part).await?)?;
        pod["apiVersion"] = "v1".into();
        pod["kind"] = "Pod".into();
        pod["metadata"]["namespace"] = NAMESPACE.into();
        pod["metadata"]["name"] = format!("mooring-{part}").replace('/', "-").into();
        pod["spec"]["nodeName"] = host.name().into();
        self.admin.delete(&pod).await?;
        let pod = self.admin.apply(pod).await?;
        let mut status = kubelet::running_in(self.families(), addresses);
        if self.state().awaits_probe.remove(part) {
            status["conditions"][0]["status"] = "False".into();
        }
        let pod: Pod = serde_json::from_value(self.admin.set_status(&pod, status).await?)?;

        let account = pod.spec.as_ref().and_then(|spec| spec.service_account_name.as_deref());
        let bound_to = json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name_any(), "uid": pod.uid()});
        let mut tokens = container::Tokens::new();
        for audience in container::audiences(&pod) {
            let spec = json!({
                "audiences": audience.as_slice(),
                "expirationSeconds": 365 * 24 * 3600,
                "boundObjectRef": bound_to,
            });
            tokens.insert(audience, self.admin.token(NAMESPACE, account.unwrap_or("default"), spec).await?);
        }
        Ok(Scheduled { pod, tokens })
    }

    async fn template(&self, part: &Part) -> Result<PodTemplateSpec> {
        let template = if matches!(part, Part::Controller | Part::SecondController) {
            self.admin.list::<Deployment>().await?.pop().and_then(|it| it.spec).map(|spec| spec.template)
        } else {
            self.admin.list::<DaemonSet>().await?.pop().and_then(|it| it.spec).map(|spec| spec.template)
        };
        template.with_context(|| format!("the chart renders nothing for {part}"))
    }

    fn log_file(&self, part: &Part) -> PathBuf {
        self.sandbox.file(&format!("{part}.log").replace('/', "-"))
    }

    fn open_log(&self, part: &Part) -> Result<File> {
        Ok(File::options().create(true).append(true).open(self.log_file(part))?)
    }
}
