//! What the cluster holds when it is upgraded: on each node, a tenant with one of everything.

use std::{
    net::IpAddr,
    sync::atomic::{AtomicU32, Ordering},
};

use anyhow::{Context, Result, ensure};
use lab::{
    Cluster, Guest, Lab,
    cluster::objects::{Edit, address, claim, class, delegated_to},
    eventually,
    network::addresses::{CLIENT, CROWD, Dual, PUBLIC},
    traffic::{Server, Transport::Tcp},
};
use mooring_api::{Family, Reason, keys::annotation};
use serde_json::{Value, json};

pub(super) const OPEN: u16 = 80;
/// The guests listen here too, and no port list has it.
const UNLISTED: u16 = 81;

pub(super) struct Tenants {
    pub(super) all: Vec<Tenant>,
    /// Has no address but those that [`Self::attach_and_detach`] gives it, one on each node.
    newcomers: Vec<(Cluster, Guest)>,
    changes: AtomicU32,
    _servers: Vec<Server>,
}

pub(super) struct Tenant {
    api: Cluster,
    pub(super) vm: Guest,
    /// A minted claim's, whole, and the VM's first.
    pub(super) whole: Dual<IpAddr>,
    /// A named claim's, for one port and for `client` alone.
    pub(super) filtered: Dual<IpAddr>,
    pub(super) balanced: Dual<IpAddr>,
    /// On a Service that the tenant wrote.
    pub(super) delegated: IpAddr,
    /// On a VM of its own, since a suspension also stops its VM's outbound flows.
    suspended: IpAddr,
    abuser: Guest,
    released: IpAddr,
}

impl Tenants {
    pub(super) async fn create(lab: &Lab) -> Result<Self> {
        let public = class("public", &PUBLIC.both())
            .annotated(annotation::DEFAULT_CLASS, "true")
            .with("spec.releaseDelay", "720h")
            .with("spec.allowances", json!([{ "maxAddresses": 32 }]));
        eventually("classes are served", async || lab.admin.apply(&public).await).await?;
        let (mut all, mut newcomers, mut servers) = (Vec::new(), Vec::new(), Vec::new());
        for family in Family::ALL {
            servers.push(lab.client_end(family).serve(&[OPEN])?);
        }
        for node in lab.nodes().iter().map(|node| node.name()) {
            let mut serving_vm = async |namespace: &str, name: &str| {
                let vm = lab.vm(&format!("{namespace}/{name}"), node).await?;
                for family in Family::ALL {
                    servers.push(vm.end(family).serve(&[OPEN, UNLISTED])?);
                }
                anyhow::Ok(vm)
            };
            let [new, old] = ["new", "old"].map(|age| format!("{age}-on-{node}"));
            newcomers.push((lab.tenant(&new).await?, serving_vm(&new, "vm").await?));
            let api = lab.tenant(&old).await?;
            let (vm, abuser) = (serving_vm(&old, "vm").await?, serving_vm(&old, "abuser").await?);
            all.push(Tenant::create(lab, api, vm, abuser).await?);
        }
        Ok(Self { all, newcomers, changes: 0.into(), _servers: servers })
    }

    /// Each address allows whom it did, and each VM leaves from its primary.
    pub(super) async fn check_new_calls(&self, lab: &Lab) -> Result<()> {
        for tenant in &self.all {
            tenant
                .check_new_calls(lab)
                .await
                .with_context(|| format!("new calls of {}", tenant.vm.name()))?;
        }
        Ok(())
    }

    pub(super) async fn attach_and_detach(&self, lab: &Lab) -> Result<()> {
        let name = format!("change-{}", self.changes.fetch_add(1, Ordering::Relaxed));
        for (api, vm) in &self.newcomers {
            let attachment = api.attach(vm, &name, json!({ "method": "PortList", "ports": [OPEN] })).await?;
            let ip = api.attached(&attachment).await?;
            ensure!(self.all.iter().all(|old| old.released != ip), "it was given the Released {ip}");
            lab.reaches((ip, OPEN), vm.name()).await?;
            api.delete(&attachment).await?;
            lab.falls_silent((ip, OPEN)).await?;
        }
        Ok(())
    }

    pub(super) async fn change_old_objects(&self, lab: &Lab) -> Result<()> {
        for tenant in &self.all {
            tenant.change(lab).await.with_context(|| format!("of {}", tenant.vm.name()))?;
        }
        Ok(())
    }
}

fn whole() -> Value {
    json!({ "method": "WholeIP", "family": "Dual" })
}

fn filtered(egress: &str) -> Value {
    let sources = [format!("{}/32", CLIENT.v4), format!("{}/128", CLIENT.v6)];
    let extra = json!([{ "protocol": "UDP", "port": OPEN }]);
    json!({ "claimName": "named", "method": "PortList", "ports": [OPEN], "extraPorts": extra })
        .with("sourceRanges", json!(sources))
        .with("egress", egress)
}

async fn attach_dual(api: &Cluster, vm: &Guest, name: &str, load_balancer: Value) -> Result<Dual<IpAddr>> {
    let attachment = api.attach(vm, name, load_balancer).await?;
    api.attached(&attachment).await?;
    let mut ips: [IpAddr; 2] =
        serde_json::from_value(api.get(&attachment).await?["status"]["addresses"].take())?;
    ips.sort();
    Ok(Dual { v4: ips[0], v6: ips[1] })
}

fn set_suspended(lab: &Lab, ip: IpAddr, change: &str) -> Result<()> {
    let name = mooring_api::address::IPAddress::name_for(ip);
    let annotation = format!("{}{change}", annotation::SUSPENDED);
    lab.kubectl(&["annotate", "ipaddresses.local.sdn.cozystack.io", &name, &annotation]).map(drop)
}

impl Tenant {
    async fn create(lab: &Lab, api: Cluster, vm: Guest, abuser: Guest) -> Result<Self> {
        let claim = |name: &str, family: &str| {
            claim(&format!("{}/{name}", vm.namespace), json!({ "family": family }))
        };
        let whole = attach_dual(&api, &vm, "whole", whole()).await?;
        // Ages are in whole seconds, and this address must be the oldest.
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        api.apply(claim("named", "Dual")).await?;
        let filtered = attach_dual(&api, &vm, "filtered", filtered("Auto")).await?;
        let balanced =
            attach_dual(&api, &vm, "balanced", json!({ "family": "Dual", "ports": [OPEN] })).await?;

        let delegated = api.bound(&api.apply(claim("by-hand", "IPv4")).await?).await?;
        let service = api.apply(delegated_to(&vm, "by-hand").annotated(annotation::CLAIM, "by-hand")).await?;
        api.says(&service, "Programmed", Reason::Programmed).await?;

        let attachment = api.attach(&abuser, "suspended", json!({ "method": "WholeIP" })).await?;
        let suspended = api.attached(&attachment).await?;
        set_suspended(lab, suspended, "=abuse")?;
        api.says(&attachment, "Programmed", Reason::Suspended).await?;

        api.bound(&api.apply(claim("idle", "IPv6")).await?).await?;
        let given_up = api.apply(claim("given-up", "IPv4")).await?;
        let released = api.bound(&given_up).await?;
        api.delete(&given_up).await?;
        api.gone(&given_up).await?;
        lab.admin.shows(&address(released, "public"), "status.phase", "Released").await?;
        Ok(Self { api, vm, whole, filtered, balanced, delegated, suspended, abuser, released })
    }

    /// Makes the filtered addresses the primaries. Open connections then keep theirs only by remembered state.
    pub(super) async fn change_primary(&self, lab: &Lab) -> Result<()> {
        attach_dual(&self.api, &self.vm, "filtered", filtered("Primary")).await?;
        eventually("the primary has changed", async || self.leaves_from(lab, self.filtered).await).await
    }

    async fn leaves_from(&self, lab: &Lab, primary: Dual<IpAddr>) -> Result<()> {
        for family in Family::ALL {
            let seen = self.vm.end(family).call(Tcp, (lab.client_end(family).ip, OPEN)).await?.seen.peer.ip();
            ensure!(seen == primary.of(family), "it leaves from {seen}, and not from {}", primary.of(family));
        }
        Ok(())
    }

    async fn check_new_calls(&self, lab: &Lab) -> Result<()> {
        let vm = self.vm.name();
        for family in Family::ALL {
            let filtered = self.filtered.of(family);
            lab.call(Tcp, (self.whole.of(family), UNLISTED), vm).await?;
            lab.call(Tcp, (filtered, OPEN), vm).await?;
            lab.call(Tcp, (self.balanced.of(family), OPEN), vm).await?;
            lab.client_end(family).unanswered(Tcp, (filtered, UNLISTED)).await?;
            lab.client().at(CROWD.host(1).of(family)).unanswered(Tcp, (filtered, OPEN)).await?;
        }
        lab.call(Tcp, (self.delegated, OPEN), vm).await?;
        lab.client_end(Family::IPv4).unanswered(Tcp, (self.suspended, OPEN)).await?;
        self.leaves_from(lab, self.filtered).await
    }

    async fn change(&self, lab: &Lab) -> Result<()> {
        let (api, vm) = (&self.api, &self.vm);
        set_suspended(lab, self.suspended, "-")?;
        lab.reaches((self.suspended, OPEN), self.abuser.name()).await.context("lifting a suspension")?;

        let attachment =
            api.attach(vm, "filtered", filtered("Primary").with("ports", json!([UNLISTED]))).await?;
        for ip in self.filtered.both() {
            lab.reaches((ip, UNLISTED), vm.name()).await.context("opening a port")?;
        }
        api.delete(&attachment).await?;
        eventually("the oldest address is the primary", async || self.leaves_from(lab, self.whole).await)
            .await?;
        eventually("the node keeps nothing of a detached address", async || {
            let held =
                lab.node(&vm.node)?.sh("ip route show table all; ip neigh show proxy; nft list ruleset")?;
            let is_detached = |word: &str| word.parse().is_ok_and(|ip| self.filtered.both().contains(&ip));
            let mut traces = held.lines().filter(|line| line.split([' ', ',']).any(is_detached));
            traces.next().map_or(Ok(()), |line| anyhow::bail!("it has: {}", line.trim()))
        })
        .await?;

        let again = attach_dual(api, vm, "again", filtered("Auto")).await?;
        ensure!(again == self.filtered, "the claim had {}, and has {again}", self.filtered);
        lab.reaches((again.v4, OPEN), vm.name()).await.map(drop)
    }
}
