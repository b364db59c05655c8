//! Reads what a part has used, and what the API server has been asked.

use std::{fs, time::Duration};

use anyhow::{Context, Result, ensure};
use kube::core::Request;
use lab::{Lab, NAMESPACE, Part, eventually};
use mooring_api::port::{AUDIENCE, INSPECTOR, TOKEN_HEADER};
use nix::{time::clock_getcpuclockid, unistd::Pid};
use serde_json::json;

/// How long a part must use no CPU to count as idle.
const STILLNESS: Duration = Duration::from_millis(200);
/// The CPU that an idle agent may use in that time, since it checks conntrack's size ten times a second.
const AGENT_TICKS: Duration = Duration::from_millis(2);

pub(super) fn cpu_time(lab: &Lab, part: &Part) -> Result<Duration> {
    Ok(clock_getcpuclockid(Pid::from_raw(lab.pid(part)?.try_into()?))?.now()?.into())
}

pub(super) async fn settle(lab: &Lab, part: &Part) -> Result<()> {
    let allowed = if matches!(part, Part::Agent(_)) { AGENT_TICKS } else { Duration::ZERO };
    eventually(&format!("{part} is idle"), async || {
        let before = cpu_time(lab, part)?;
        tokio::time::sleep(STILLNESS).await;
        ensure!(cpu_time(lab, part)? - before <= allowed, "it is busy");
        Ok(())
    })
    .await
}

/// The most that has been resident since the part started, in MB. Its code counts too.
pub(super) fn peak_memory(lab: &Lab, part: &Part) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{}/status", lab.pid(part)?))?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
    Ok(peak.context("the kernel shows no VmHWM")?.parse::<f64>()? * 1024.0 / 1e6)
}

/// How many writes the API server has been asked for, even in vain. Leases and its own bookkeeping are left out.
pub(super) async fn writes(lab: &Lab) -> Result<f64> {
    Ok(lab.admin.writes(&["services", "events", "pods", "nodes"]).await?.values().sum::<u64>() as f64)
}

pub(super) async fn controller_metrics(lab: &Lab, controller: &Part) -> Result<String> {
    let token = lab.admin.token(NAMESPACE, INSPECTOR, json!({"audiences": [AUDIENCE]})).await?;
    let proxy = format!("/api/v1/namespaces/{NAMESPACE}/pods/https:mooring-{controller}:9733/proxy");
    let mut request = Request::new(proxy).get("metrics", &Default::default())?;
    request.headers_mut().insert(TOKEN_HEADER, token.parse()?);
    Ok(lab.admin.client().request_text(request).await?)
}
