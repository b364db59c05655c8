//! The server of `ui`. `cargo xtask test-ui` drives its page.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use lab::{Host, Lab, Process, eventually};
use serde_json::Value;

use crate::plugin::Plugin;

/// A run of `ui` on the lab's `admin` host.
struct Server {
    _process: Process,
    host: Host,
    port: u16,
    token: String,
}

impl Server {
    fn start(lab: &Lab, flags: &[&str]) -> Result<Self> {
        let host = lab.host("admin")?;
        let mut command = host.command("kubectl-mooring");
        let mut child = host.spawn(command.args(["ui", "--port=0"]).args(flags).stdout(Stdio::piped()))?;
        let printed = child.stdout.take().context("no pipe")?;
        let process = child.into();
        let link = BufReader::new(printed).lines().next().context("it printed no link")??;
        let parts = link.strip_prefix("http://127.0.0.1:").and_then(|rest| rest.split_once("/#/?token="));
        let (port, token) = parts.with_context(|| format!("it printed {link}"))?;
        Ok(Self { _process: process, host, port: port.parse()?, token: token.into() })
    }

    fn bearer(&self) -> String {
        format!("-HAuthorization: Bearer {}", self.token)
    }

    /// Gives the response's head and body, which must have this status.
    fn answers(&self, status: u16, path: &str, options: &[&str]) -> Result<String> {
        let url = format!("http://127.0.0.1:{}{path}", self.port);
        let response = self.host.exec(&[&["curl", "-sSi", "--path-as-is", &url], options].concat())?;
        ensure!(response.starts_with(&format!("HTTP/1.1 {status}")), "{path} with {options:?}:\n{response}");
        Ok(response)
    }
}

/// Needs the attachment `t/busy`.
pub(crate) async fn answers_only_its_own_user(lab: &Lab) -> Result<()> {
    const DATA: &str = "/api/addresses";
    lab.tenant("other").await?;
    let admin = Server::start(lab, &[])?;
    let tenant = Server::start(lab, &["--as=tenant-of-other", "-n=other"])?;
    let bearer = &admin.bearer();
    let port = admin.port;

    let listening = admin.host.sh(&format!("ss -Hltn sport = :{port}"))?;
    ensure!(listening.split_whitespace().nth(3) == Some(&format!("127.0.0.1:{port}")), "{listening}");
    Plugin::of_cluster_admin(lab)?.says(1, &format!("ui --port {port}"), "choose another with --port")?;

    let page = admin.answers(200, "/", &[])?;
    ensure!(
        page.contains("content-security-policy: default-src 'none';") && !page.contains(&admin.token),
        "{page}"
    );
    let as_localhost =
        [bearer, &format!("-HHost: localhost:{port}"), &format!("-HOrigin: http://localhost:{port}")];
    ensure!(admin.answers(200, DATA, &as_localhost.map(String::as_str))?.contains("busy"), "it lacks t/busy");

    for path in
        [DATA, "/api/session", "/api/overview", "/api/nodes", "/api/node", "/api/address", "/../Cargo.toml"]
    {
        admin.answers(401, path, &[])?;
    }
    for wrong in [&tenant.bearer(), &bearer[..bearer.len() - 1], "-HAuthorization: Bearer"] {
        admin.answers(401, DATA, &[wrong])?;
    }
    admin.answers(401, &format!("{DATA}?token={}", admin.token), &[])?;
    for foreign in [
        &format!("-HHost: rebound.example:{port}"),
        "-HHost: 127.0.0.1",
        "-HOrigin: http://rebound.example",
        &format!("-HOrigin: http://127.0.0.1:{}", tenant.port),
        "-HOrigin: null",
    ] {
        admin.answers(403, DATA, &[bearer, foreign])?;
        admin.answers(403, "/", &[foreign])?;
    }
    for method in ["-XPOST", "-XDELETE", "-XOPTIONS"] {
        admin.answers(405, DATA, &[bearer, method])?;
    }
    for bad in
        ["addresses?state=asleep", "addresses?namespace=a/b", "node?name=../secrets", "address?name=1.2.3"]
    {
        admin.answers(400, &format!("/api/{bad}"), &[bearer])?;
    }

    let bearer = &tenant.bearer();
    ensure!(tenant.answers(200, DATA, &[bearer])?.contains(r#""all":0"#), "a tenant sees another's address");
    for path in [
        "/api/nodes",
        "/api/node?name=node-1",
        "/api/address?name=busy&namespace=t",
        "/api/history?name=203.0.113.1",
    ] {
        tenant.answers(403, path, &[bearer])?;
    }
    Ok(())
}

/// The page reads only what lies around an address, and `explain` the whole cluster.
pub(crate) async fn finds_the_chains_that_explain_does(lab: &Lab) -> Result<()> {
    let plugin = Plugin::of_cluster_admin(lab)?;
    let server = Server::start(lab, &[])?;
    // Attached, adopted, delegated with no claim, reserved, released, unknown, and waiting.
    for name in ["203.0.113.1", "198.19.4.7", "198.19.3.7", "198.19.1.1", "198.19.1.2", "198.19.9.9", "late"]
    {
        eventually(&format!("both give {name} the same chain"), async || {
            let response =
                server.answers(200, &format!("/api/address?namespace=t&name={name}"), &[&server.bearer()])?;
            let shown: Value = serde_json::from_str(response.lines().last().unwrap_or_default())?;
            let printed = plugin.shell(&format!("kubectl mooring explain -n t {name} -o json"))?.out;
            let printed: Value = serde_json::from_str(&printed)?;
            ensure!(shown["findings"] == printed["findings"], "{shown} is not {printed}");
            Ok(())
        })
        .await?;
    }
    Ok(())
}
