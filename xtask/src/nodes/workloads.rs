//! A real pod on each node, its public addresses, and the traffic that they must carry.

use std::{
    io::ErrorKind::ConnectionRefused,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use lab::{
    API_VERSION, Lab,
    cluster::objects::{Edit, claim, delegated, named, object, user_of},
    network::addresses::Dual,
    traffic::{Flow, Transport},
};
use mooring_api::Family;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{disks::SERVER_IMAGE, machine::Machine, wait::patiently};
use crate::qemu::{GREETER, RELAY};

const NAMESPACE: &str = "tenant";
/// A port of the pods' server that the Services do not list.
const UNLISTED: u16 = 82;
/// How long a call must go unanswered to count as dropped, under emulation.
const SILENCE: Duration = Duration::from_secs(4);
/// Enough for many segments, and for the cards to merge and split them.
const BULK: usize = 100_000;

/// A pod with a public address of each family.
pub(super) struct Workload {
    name: &'static str,
    pub(super) addresses: Dual<IpAddr>,
    /// Whether its addresses allow only [`GREETER`] and [`RELAY`].
    is_filtered: bool,
}

impl Workload {
    /// A pod of a Cozystack application, with a whole address of each family through two attachments.
    pub(super) async fn attached(lab: &Lab, node: &str) -> Result<Self> {
        let name = "attached";
        start_pod(lab, name, node).await?;
        let lineage = json!({
            "apps.cozystack.io/application.group": "apps.cozystack.io",
            "apps.cozystack.io/application.kind": "Web",
            "apps.cozystack.io/application.name": name,
        });
        let release = named("helm.toolkit.fluxcd.io/v2", "HelmRelease", &id(name));
        lab.admin.apply(release.with("metadata.labels", lineage.clone())).await?;
        let endpoint = object("v1", "Service", &id(name), service_spec(name))
            .with("metadata.labels", lineage)
            .labelled("internal.cozystack.io/tenantresource", "true")
            .labelled("apps.cozystack.io/user-service", "true");
        lab.admin.apply(endpoint).await?;

        let attach = async |family: Family| {
            let spec = json!({
                "applicationRef": {"kind": "Web", "name": name},
                "endpoint": {"serviceName": name},
                "loadBalancer": {"method": "WholeIP", "family": family},
            });
            let id = id(&family.to_string().to_lowercase());
            let attachment = lab.admin.apply(object(API_VERSION, "EndpointAttachment", &id, spec)).await?;
            patiently("it is attached", async || lab.admin.attached(&attachment).await).await
        };
        let addresses = Dual { v4: attach(Family::IPv4).await?, v6: attach(Family::IPv6).await? };
        Ok(Self { name, addresses, is_filtered: false })
    }

    /// A pod behind a delegated Service, which lists two ports.
    pub(super) async fn delegated(lab: &Lab, node: &str) -> Result<Self> {
        let name = "delegated";
        start_pod(lab, name, node).await?;
        lab.admin.apply(claim(&id(name), json!({"family": "Dual"}))).await?;
        let mut service = delegated(user_of(name, &id(name)));
        for (field, value) in service_spec(name).as_object().into_iter().flatten() {
            service["spec"][field] = value.clone();
        }
        lab.admin.apply(&service).await?;
        let addresses = patiently("the Service is programmed", async || {
            let status = lab.admin.get(&service).await?["status"].take();
            let mut conditions = status["conditions"].as_array().into_iter().flatten();
            ensure!(conditions.any(|it| it["type"] == "Programmed" && it["status"] == "True"), "{status}");
            let ingress = status["loadBalancer"]["ingress"].as_array().into_iter().flatten();
            let ips: Vec<IpAddr> = ingress.filter_map(|it| it["ip"].as_str()?.parse().ok()).collect();
            let of =
                |family| ips.iter().copied().find(|&ip| Family::of(ip) == family).context(status.to_string());
            Ok(Dual { v4: of(Family::IPv4)?, v6: of(Family::IPv6)? })
        })
        .await?;
        Ok(Self { name, addresses, is_filtered: true })
    }

    /// Opens a connection in each direction and family, after the router has forgotten who has the
    /// addresses. The pod must see the client's own address, and the client the public one.
    pub(super) async fn connect(&self, lab: &Lab) -> Result<Vec<Flow>> {
        let mut flows = Vec::new();
        for address in self.addresses.both() {
            lab.router().ip(&format!("neigh flush to {address}"))?;
            flows.push(lab.call(Transport::Tcp, (address, GREETER), self.name).await?);
            let relayed = lab.client_end(Family::of(address)).call(Transport::Tcp, (address, RELAY)).await?;
            let source = relayed.seen.peer.ip();
            ensure!(source == address, "the pod {} calls from {source}, not {address}", self.name);
            flows.push(relayed);
        }
        Ok(flows)
    }

    /// Checks bulk data in both directions, and the filter.
    pub(super) async fn carries_traffic(&self, lab: &Lab) -> Result<()> {
        echo(&mut self.connect(lab).await?, BULK).await?;
        for address in self.addresses.both() {
            if self.is_filtered {
                is_unanswered(lab, address, UNLISTED).await?;
            } else {
                lab.call(Transport::Tcp, (address, UNLISTED), self.name).await?;
                lab.client_end(Family::of(address)).ping(address, 0).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn is_unreachable(&self, lab: &Lab) -> Result<()> {
        let [v4, v6] = self.addresses.both().map(|address| is_unanswered(lab, address, GREETER));
        tokio::try_join!(v4, v6).map(drop)
    }

    /// The addresses that the client sees when the pod calls it, asked for over the pod network.
    pub(super) async fn sources(&self, lab: &Lab, from: &Machine) -> Result<Vec<IpAddr>> {
        let pod = lab.admin.get(&named("v1", "Pod", &id(self.name))).await?;
        let mut sources = Vec::new();
        for ip in pod["status"]["podIPs"].as_array().into_iter().flatten() {
            let ip: IpAddr = serde_json::from_value(ip["ip"].clone())?;
            let greeting =
                from.sh(&format!("timeout 30 bash -c 'head -n 1 < /dev/tcp/{ip}/{RELAY}'")).await?;
            let peer = greeting.split_whitespace().nth(1).context("the client did not answer")?;
            sources.push(peer.parse::<SocketAddr>()?.ip());
        }
        Ok(sources)
    }
}

/// Sends this many bytes there and back on each flow.
pub(super) async fn echo(flows: &mut [Flow], size: usize) -> Result<()> {
    for flow in flows {
        flow.echo(size).await?;
    }
    Ok(())
}

/// Waits only for the handshake, since a busy node's kernel answers long before its server does.
async fn is_unanswered(lab: &Lab, address: IpAddr, port: u16) -> Result<()> {
    let client = lab.client_end(Family::of(address));
    let socket = client.host.tcp((client.ip, 0).into())?;
    let is_answered = match timeout(SILENCE, socket.connect((address, port).into())).await {
        Ok(Ok(_)) => true,
        Ok(Err(error)) => error.kind() == ConnectionRefused,
        Err(_) => false,
    };
    ensure!(!is_answered, "port {port} of {address} answers");
    Ok(())
}

fn id(name: &str) -> String {
    format!("{NAMESPACE}/{name}")
}

fn service_spec(name: &str) -> Value {
    json!({
        "ipFamilyPolicy": "RequireDualStack",
        "selector": {"app": name},
        "ports": [{"name": "greeter", "port": GREETER}, {"name": "relay", "port": RELAY}],
    })
}

/// Returns once its server listens.
async fn start_pod(lab: &Lab, name: &str, node: &str) -> Result<()> {
    lab.admin.namespace(NAMESPACE).await?;
    let container = json!({
        "name": "server",
        "image": SERVER_IMAGE,
        "command": ["/server", name],
        "startupProbe": {"tcpSocket": {"port": GREETER}, "periodSeconds": 3, "failureThreshold": 100},
    });
    let spec = json!({"nodeName": node, "automountServiceAccountToken": false, "containers": [container]});
    let pod = lab.admin.apply(object("v1", "Pod", &id(name), spec).labelled("app", name)).await?;
    patiently(&format!("the pod {name} is ready"), async || {
        let status = lab.admin.get(&pod).await?["status"].take();
        ensure!(status["containerStatuses"][0]["ready"] == true, "{status}");
        Ok(())
    })
    .await
}
