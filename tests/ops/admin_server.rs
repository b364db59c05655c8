//! Who gets what from an agent's TLS port and the controller's.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use kube::Api;
use lab::{Guest, Host, Lab, NAMESPACE, PATIENCE, Part, eventually, network::addresses::LAN};
use mooring_api::{
    Family,
    inspect::NodeMap,
    nat::NATNode,
    port::{AUDIENCE, INSPECTOR},
};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

use crate::{OPEN, whole};

struct Scene<'a> {
    lab: &'a Lab,
    vm: Guest,
    address: IpAddr,
    endpoint: SocketAddr,
    fingerprint: String,
    inspector: String,
}

#[tokio::test(flavor = "multi_thread")]
async fn the_port_serves_only_those_with_the_right_token() -> Result<()> {
    let test = async |lab: &Lab| {
        let vm = lab.vm("t/web", "node-1").await?;
        let _server = vm.end(Family::IPv4).serve(&[OPEN])?;
        let address = lab.admin.give_address(&vm, "web", whole(Family::IPv4)).await?;
        let status = Api::<NATNode>::all(lab.admin.client()).get("node-1").await?.status;
        let port = status.and_then(|status| status.endpoint.zip(status.fingerprint));
        let (endpoint, fingerprint) = port.context("the NATNode names no port")?;
        let scene = Scene {
            lab,
            vm,
            address,
            endpoint,
            fingerprint,
            inspector: token(lab, NAMESPACE, INSPECTOR).await?,
        };

        scene.a_client_talks_only_to_the_published_certificate().await.context("the fingerprint")?;
        scene.others_get_only_a_refusal().await.context("refusals")?;
        scene.an_oversized_request_is_refused_unread().await.context("oversized requests")?;
        scene.made_up_tokens_reach_the_api_server_at_a_bounded_rate().await.context("the rate")?;
        scene.slow_clients_keep_nobody_out_and_are_dropped().await.context("slow clients")
    };
    Lab::builder()
        .nodes(1)
        .set("monitoring.scrapers[0].namespace=t,monitoring.scrapers[0].name=scraper")
        .run(test)
        .await
}

async fn token(lab: &Lab, namespace: &str, account: &str) -> Result<String> {
    lab.admin.token(namespace, account, json!({"audiences": [AUDIENCE]})).await
}

/// Calls with curl, again while it is over its rate or the API server is slow, and returns the status and the body.
async fn call(from: &Host, to: SocketAddr, path: &str, options: &[&str]) -> Result<(u16, String)> {
    let url = format!("https://{to}{path}");
    let curl = [&["curl", "-sSk", "--max-time", "20", "-w", "%{http_code}", &url], options].concat();
    eventually("the port answers", async || {
        let mut body = from.exec(&curl)?;
        let status = body.split_off(body.len() - 3).parse()?;
        ensure!(![429, 503].contains(&status), "{body}");
        Ok((status, body))
    })
    .await
}

fn bearer(token: &str) -> String {
    format!("Authorization: Bearer {token}")
}

impl Scene<'_> {
    async fn a_client_talks_only_to_the_published_certificate(&self) -> Result<()> {
        let get = |fingerprint: &str, token: &str, path| {
            self.lab.host("admin")?.run(|| {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
                runtime.block_on(mooring_daemon::get(self.endpoint, fingerprint, token, path))
            })
        };
        let map: NodeMap = serde_json::from_slice(&get(&self.fingerprint, &self.inspector, "/map")?)?;
        assert_eq!(map.addresses[0].address, self.address);
        let mismatch = get("sha256:00", &self.inspector, "/map").unwrap_err();
        assert!(format!("{mismatch:#}").contains(&format!("is {}, not", self.fingerprint)), "{mismatch:#}");

        let mounted = format!("/proc/{}/root/var/run/secrets/mooring/token", self.agent()?);
        let agent = fs::read_to_string(mounted)?;
        get(&self.fingerprint, &agent, "/flows")?;
        assert!(format!("{:#}", get(&self.fingerprint, &agent, "/map").unwrap_err()).contains("403"));
        Ok(())
    }

    async fn others_get_only_a_refusal(&self) -> Result<()> {
        let lab = self.lab;
        // The most that a tenant can give its own account.
        lab.kubectl(&[
            "create",
            "rolebinding",
            "all",
            "-n=t",
            "--clusterrole=cluster-admin",
            "--serviceaccount=t:default",
        ])?;
        lab.kubectl(&["create", "serviceaccount", "scraper", "-n=t"])?;
        let (tenant, scraper) = (token(lab, "t", "default").await?, token(lab, "t", "scraper").await?);
        let for_the_api_server = lab.admin.token(NAMESPACE, INSPECTOR, json!({"audiences": []})).await?;
        let controller = SocketAddr::new(LAN.host(5).v4, 9733);

        let pages = [
            (self.endpoint, "/map"),
            (self.endpoint, "/flows"),
            (self.endpoint, "/metrics"),
            (controller, "/metrics"),
        ];
        for (port, path) in pages {
            let scraper_gets = if path == "/metrics" { 200 } else { 403 };
            let clients = [
                ("", 401),
                ("made-up", 401),
                (&for_the_api_server, 401),
                (&tenant, 403),
                (&scraper, scraper_gets),
            ];
            for (token, wanted) in clients {
                let (status, body) = call(&self.vm, port, path, &["-H", &bearer(token)]).await?;
                assert_eq!(status, wanted, "{port}{path}: {body}");
                assert_eq!(body.contains(&self.address.to_string()), wanted == 200, "{body}");
                assert!(wanted == 200 || body.lines().count() == 1, "{body}");
            }
        }
        assert_eq!(call(&self.vm, self.endpoint, "/readyz", &[]).await?.0, 401);
        let probes =
            self.vm.tcp((self.vm.addresses.v4, 0).into())?.connect((self.endpoint.ip(), 9734).into());
        assert_eq!(probes.await.unwrap_err().kind(), std::io::ErrorKind::ConnectionRefused);
        Ok(())
    }

    async fn an_oversized_request_is_refused_unread(&self) -> Result<()> {
        let proof = bearer(&self.inspector);
        // The body is only promised, so an agent that waited for it would never answer.
        let promise = ["-H", &proof, "-H", "Content-Length: 10000000000"];
        assert_eq!(call(&self.vm, self.endpoint, "/map", &promise).await?.0, 413);
        let padding = format!("Padding: {}", "x".repeat(17_000));
        assert_eq!(call(&self.vm, self.endpoint, "/map", &["-H", &proof, "-H", &padding]).await?.0, 431);
        Ok(())
    }

    async fn made_up_tokens_reach_the_api_server_at_a_bounded_rate(&self) -> Result<()> {
        let url = format!("https://{}/map?try=[1-40]", self.endpoint);
        let curl = ["curl", "-sSk", "--parallel", "--parallel-immediate", "-H", &bearer("made-up"), &url];
        eventually("a burst is cut short", async || {
            ensure!(self.vm.exec(&curl)?.contains("too many requests"), "every token was reviewed");
            Ok(())
        })
        .await
    }

    async fn slow_clients_keep_nobody_out_and_are_dropped(&self) -> Result<()> {
        let descriptors = || anyhow::Ok(fs::read_dir(format!("/proc/{}/fd", self.agent()?))?.count());
        let (before, mut stalled) = (descriptors()?, Vec::new());
        for _ in 0..200 {
            let mut stream = self.vm.tcp((self.vm.addresses.v4, 0).into())?.connect(self.endpoint).await?;
            // The start of a TLS record. The agent may have closed the connection already.
            _ = stream.write_all(&[22, 3, 1]).await;
            stalled.push(stream);
        }
        let admin = self.lab.host("admin")?;
        assert_eq!(call(&admin, self.endpoint, "/map", &["-H", &bearer(&self.inspector)]).await?.0, 200);
        let held = descriptors()?;
        assert!(held < before + 100, "the agent holds {held} descriptors, after {before}");
        let second = self.lab.admin.give_address(&self.vm, "second", whole(Family::IPv4)).await?;
        self.lab.reaches((second, OPEN), self.vm.name()).await?;

        let endings = stalled.iter_mut().map(|stream| timeout(PATIENCE, stream.read_u8()));
        let endings = try_join_all(endings).await.context("a stalled connection was kept")?;
        assert!(endings.iter().all(Result::is_err), "a stalled connection was sent something");
        self.lab.probe(&Part::agent("node-1"), "livenessProbe")
    }

    fn agent(&self) -> Result<u32> {
        self.lab.pid(&Part::agent("node-1"))
    }
}
