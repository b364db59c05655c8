//! A real Prometheus on the lab's `admin` host, with the scrape job of docs/monitoring.md.

use std::{fs, path::PathBuf, process::Stdio};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use lab::{
    Host, Lab, Process,
    cluster::objects::{Edit, named, object},
    eventually,
    fakes::kubelet,
    manual,
    network::addresses::LAN,
    paths,
};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

const PORT: u16 = 9090;

pub(crate) fn program(name: &str) -> PathBuf {
    paths::prometheus().join("usr/bin").join(name)
}

#[derive(Debug, Deserialize)]
pub(crate) struct Sample {
    pub(crate) metric: Value,
    value: (f64, String),
}

impl Sample {
    pub(crate) fn value(&self) -> f64 {
        self.value.1.parse().unwrap_or(f64::NAN)
    }
}

pub(crate) struct Prometheus {
    _process: Process,
    pid: Pid,
    agents: usize,
    host: Host,
    _folder: TempDir,
}

impl Prometheus {
    /// Debian builds it without Kubernetes discovery, so the job gets a list of targets in its place.
    pub(crate) fn start(lab: &Lab, token: &str) -> Result<Self> {
        let (host, folder) = (lab.host("admin")?, TempDir::new()?);
        let file = |name| folder.path().join(name);
        let blocks = manual::section("docs/monitoring.md", "With a plain Prometheus")?;
        let mut config: Value = serde_saphyr::from_str(&blocks[0].text)?;
        let job = config["scrape_configs"][0].as_object_mut().context("the page has no job")?;
        job.retain(|key, _| !["kubernetes_sd_configs", "relabel_configs"].contains(&key.as_str()));
        let hosts = lab.nodes().iter().map(|node| node.addresses()).chain([LAN.host(5)]);
        let targets: Vec<_> = hosts.map(|host| format!("{}:9733", host.v4)).collect();
        job.insert("static_configs".into(), json!([{"targets": targets}]));
        job["authorization"]["credentials_file"] = json!(file("token"));
        config["global"] = json!({"scrape_interval": "2s"});
        fs::write(file("token"), token)?;
        fs::write(file("config"), config.to_string())?;

        let mut command = host.command(program("prometheus"));
        command.arg("--config.file").arg(file("config")).arg("--storage.tsdb.path").arg(file("data"));
        command.args([&format!("--web.listen-address=:{PORT}"), "--log.level=error"]).stdout(Stdio::null());
        let child = host.spawn(&mut command)?;
        let pid = Pid::from_raw(child.id().try_into()?);
        Ok(Self { _process: child.into(), pid, agents: lab.nodes().len(), host, _folder: folder })
    }

    /// Makes it the Service `monitoring/prometheus`. The API server's proxy leads only to a Pod's address.
    pub(crate) async fn publish(lab: &Lab) -> Result<()> {
        let (id, admin, ports) = ("monitoring/prometheus", LAN.host(5), json!([{"port": PORT}]));
        let spec = json!({"hostNetwork": true, "containers": [{"name": "main", "image": "none"}]});
        let pod = object("v1", "Pod", id, spec);
        let pod = eventually("the namespace takes pods", async || lab.admin.apply(&pod).await).await?;
        lab.admin.set_status(&pod, kubelet::running(admin)).await?;
        lab.admin.apply(object("v1", "Service", id, json!({"ports": ports}))).await?;
        let target = json!({"kind": "Pod", "namespace": "monitoring", "name": "prometheus"});
        let subsets = json!([{"addresses": [{"ip": admin.v4, "targetRef": target}], "ports": ports}]);
        lab.admin.apply(named("v1", "Endpoints", id).with("subsets", subsets)).await.map(drop)
    }

    pub(crate) fn pause(&self) -> Result<()> {
        Ok(kill(self.pid, Signal::SIGSTOP)?)
    }

    pub(crate) fn resume(&self) -> Result<()> {
        Ok(kill(self.pid, Signal::SIGCONT)?)
    }

    /// Waits until it has a sample of each agent from after this call.
    pub(crate) async fn scrapes_every_agent(&self) -> Result<()> {
        let now = Timestamp::now().as_duration().as_secs_f64();
        self.shows(&format!("count(timestamp(mooring_agent_info) > {now})"), self.agents as f64).await
    }

    pub(crate) fn query(&self, query: &str) -> Result<Vec<Sample>> {
        let (url, query) = (format!("http://127.0.0.1:{PORT}/api/v1/query"), format!("query={query}"));
        let answer = self.host.exec(&["curl", "-sS", "--data-urlencode", &query, &url])?;
        let samples = serde_json::from_str::<Value>(&answer)?["data"]["result"].take();
        serde_json::from_value(samples).context(answer)
    }

    /// Waits until a query gives one series, of this value.
    pub(crate) async fn shows(&self, query: &str, wanted: f64) -> Result<()> {
        eventually(&format!("{query} is {wanted}"), async || {
            let samples = self.query(query)?;
            ensure!(matches!(&samples[..], [only] if only.value() == wanted), "it is {samples:?}");
            Ok(())
        })
        .await
    }
}
