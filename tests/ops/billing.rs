//! `kubectl mooring usage`, through a real Prometheus, against what the two ends of the traffic received.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use jiff::Timestamp;
use lab::{
    Guest, Lab, Part, Sink,
    cluster::objects::{Edit, claim, class, user_of},
    eventually, manual,
    network::addresses::{CLIENT, PUBLIC},
    routed::ADDRESS_CLASS,
    traffic::Flow,
};
use mooring_api::{
    Family,
    address::IPAddress,
    nat::{Datapath, NATMap},
    port::AUDIENCE,
};
use serde_json::{Value, json};

use crate::{OPEN, prometheus::Prometheus};

/// Each step echoes this many bytes, which is far over 0.1% of any total.
const STEP: usize = 400_000;
const SERVICE: &str = "--prometheus monitoring/prometheus:9090";

/// Bytes in and out, by tenant and address.
type Bill = BTreeMap<(String, IpAddr), [u64; 2]>;
/// Tenants, each with the byte of a tally from which on it is theirs.
type Holders = Vec<(&'static str, u64)>;

#[tokio::test(flavor = "multi_thread")]
async fn usage_equals_the_bytes_sent_with_ebpf() -> Result<()> {
    usage_equals_the_bytes_sent(Datapath::Ebpf).await
}

#[tokio::test(flavor = "multi_thread")]
async fn usage_equals_the_bytes_sent_with_nftables() -> Result<()> {
    usage_equals_the_bytes_sent(Datapath::Nftables).await
}

async fn usage_equals_the_bytes_sent(datapath: Datapath) -> Result<()> {
    let scraper = "monitoring.scrapers[0].namespace=monitoring,monitoring.scrapers[0].name=prometheus";
    let test = async |lab: &Lab| {
        let mut scene = Scene::new(lab).await?;
        scene.across_migrations_a_move_and_a_detach().await.context("a VM's addresses")?;
        scene.across_two_load_balanced_holders().await.context("a load-balanced address")?;
        scene.periods_add_up().await?;
        scene.as_a_user()
    };
    Lab::builder().nodes(2).without_default_class().datapath(datapath).set(scraper).run(test).await
}

struct Scene<'a> {
    lab: &'a Lab,
    prometheus: Prometheus,
    /// The only one of its class, so that each holder gets it in turn.
    address: IpAddr,
    /// What has arrived at the workloads, for each tenant and address.
    inbound: Vec<(&'static str, IpAddr, Sink)>,
    /// What has arrived at the client from each address.
    outbound: BTreeMap<IpAddr, (Sink, Holders)>,
    /// When `usage` was last found right.
    checked: Vec<Timestamp>,
}

impl<'a> Scene<'a> {
    async fn new(lab: &'a Lab) -> Result<Self> {
        lab.admin.namespace("monitoring").await?;
        lab.kubectl(&["create", "serviceaccount", "-n=monitoring", "prometheus"])?;
        let token = lab.admin.token("monitoring", "prometheus", json!({"audiences": [AUDIENCE]})).await?;
        let prometheus = Prometheus::start(lab, &token)?;
        Prometheus::publish(lab).await?;
        // Both ends send bursts, and receive what a wire would carry.
        lab.router().sh("ethtool -K outside tx off")?;
        let address = PUBLIC.host(7).v4;
        lab.add_routed_classes().await?;
        lab.admin.apply(class("single", &[address])).await?;
        lab.start(&Part::KubeProxy("node-1".into())).await?;
        Ok(Self {
            lab,
            prometheus,
            address,
            inbound: Vec::new(),
            outbound: BTreeMap::new(),
            checked: Vec::new(),
        })
    }

    /// From now on, the traffic of `address` is this tenant's and goes to `guest`.
    fn expect(&mut self, tenant: &'static str, address: IpAddr, guest: &Guest) -> Result<()> {
        self.lab.segment_bursts_to(guest)?;
        let ip = if address.is_ipv4() { "ip" } else { "ip6" };
        let from_client = format!("{ip} saddr {}", CLIENT.of(Family::of(address)));
        self.inbound.push((tenant, address, guest.tally_at_input(&from_client)?));
        if !self.outbound.contains_key(&address) {
            let tally = self.lab.client().tally("eth0", &format!("{ip} saddr {address}"))?;
            self.outbound.insert(address, (tally, Vec::new()));
        }
        let (tally, holders) = self.outbound.get_mut(&address).context("no tally")?;
        holders.push((tenant, tally.traffic()?.bytes));
        Ok(())
    }

    fn sent(&self) -> Result<Bill> {
        let mut bill = Bill::new();
        for &(tenant, address, ref tally) in &self.inbound {
            bill.entry((tenant.into(), address)).or_default()[0] += tally.traffic()?.bytes;
        }
        for (&address, (tally, holders)) in &self.outbound {
            let now = ("", tally.traffic()?.bytes);
            for (&(tenant, first), &(_, last)) in holders.iter().chain([&now]).tuple_windows() {
                bill.entry((tenant.into(), address)).or_default()[1] += last - first;
            }
        }
        Ok(bill)
    }

    fn plugin(&self, line: &str) -> Result<String> {
        self.lab.host("admin")?.sh(&format!("kubectl mooring {line}"))
    }

    fn usage(&self, period: &str) -> Result<Bill> {
        let report: Value =
            serde_json::from_str(&self.plugin(&format!("usage {SERVICE} {period} -o json"))?)?;
        ensure!(report["warnings"] == json!([]), "{report}");
        let row = |row: &Value| {
            let fields = json!([[row["namespace"], row["address"]], [row["bytesIn"], row["bytesOut"]]]);
            Ok(serde_json::from_value(fields)?)
        };
        report["usage"].as_array().context("it has no rows")?.iter().map(row).collect()
    }

    /// Waits until `usage` is right, by a scrape that began after the traffic.
    async fn is_billed(&mut self) -> Result<()> {
        self.prometheus.scrapes_every_agent().await?;
        eventually("usage is within 0.1% of the bytes sent", async || {
            let (billed, sent) = (self.usage("--since 1h")?, self.sent()?);
            let mut pairs = billed.values().flatten().zip(sent.values().flatten());
            let is_close = pairs.all(|(&billed, &sent)| billed.abs_diff(sent) <= sent / 1000);
            ensure!(is_close && billed.keys().eq(sent.keys()), "it is {billed:?}, and not {sent:?}");
            Ok(())
        })
        .await?;
        self.checked.push(Timestamp::now());
        Ok(())
    }

    /// Waits until a command on node-1 prints `words`, or no longer does.
    async fn node_shows(&self, command: &str, words: &str, wanted: bool) -> Result<()> {
        eventually(&format!("it is {wanted} that `{command}` shows {words}"), async || {
            ensure!(self.lab.node("node-1")?.sh(command)?.contains(words) == wanted);
            Ok(())
        })
        .await
    }

    async fn is_attracted(&self, wanted: bool) -> Result<()> {
        self.node_shows("nft list set ip mooring balanced", &self.address.to_string(), wanted).await
    }

    async fn is_balanced_to(&self, pod: &Guest) -> Result<()> {
        self.node_shows("nft list table ip kube-proxy", &format!("{}/udp/udp__", pod.name()), true).await?;
        self.is_attracted(true).await
    }

    async fn has_let_go(&self, node: &str) -> Result<()> {
        eventually(&format!("{node} has no address"), async || {
            let maps = self.lab.admin.list::<NATMap>().await?;
            ensure!(maps.iter().all(|map| map.spec.node_name != node));
            ensure!(self.lab.node(node)?.ip("route show table all proto 109")?.trim().is_empty());
            Ok(())
        })
        .await
    }

    /// Prometheus is paused, so each step's bytes can reach it only as final counts.
    async fn across_migrations_a_move_and_a_detach(&mut self) -> Result<()> {
        let (lab, address, agent) = (self.lab, self.address, Part::agent("node-1"));
        let web = lab.bridged_vm("tenant-a/web", "node-1").await?;
        let next = lab.vm("tenant-a/next", "node-1").await?;
        lab.admin.apply(claim("tenant-a/www", json!({"className": "single"}))).await?;
        let (_, routed) = tokio::try_join!(
            lab.admin.give_address(&web, "www", json!({"method": "WholeIP", "claimName": "www"})),
            lab.admin.give_address(
                &web,
                "own",
                json!({"method": "WholeIP", "className": ADDRESS_CLASS, "family": "IPv6"})
            ),
        )?;
        let ends = [web.end(Family::IPv4), web.hold(routed)?, next.end(Family::IPv4)];
        let _servers: Vec<_> = ends.iter().map(|end| end.serve(&[OPEN])).try_collect()?;
        self.expect("tenant-a", address, &web)?;
        self.expect("tenant-a", routed, &web)?;
        let mut flows =
            [lab.reaches((address, OPEN), web.name()).await?, lab.reaches((routed, OPEN), web.name()).await?];
        echo(&mut flows).await?;
        self.is_billed().await?;

        self.prometheus.pause()?;
        for (from, to) in [("node-1", "node-2"), ("node-2", "node-1")] {
            echo(&mut flows).await?;
            lab.migrate(web.name(), to).await?;
            self.has_let_go(from).await?;
        }
        lab.stop(&agent)?;
        echo(&mut flows).await?;
        lab.start(&agent).await?;
        echo(&mut flows).await?;
        drop(flows);

        self.plugin("move -n tenant-a www --to next")?;
        self.expect("tenant-a", address, &next)?;
        echo(&mut [lab.reaches((address, OPEN), next.name()).await?]).await?;
        self.plugin("detach -n tenant-a own --release")?;
        self.plugin("detach -n tenant-a www")?;
        self.has_let_go("node-1").await?;
        // The final counts outlast their agent.
        lab.stop(&agent)?;
        lab.start(&agent).await?;
        self.prometheus.resume()?;
        self.is_billed().await
    }

    async fn across_two_load_balanced_holders(&mut self) -> Result<()> {
        let (lab, address, agent) = (self.lab, self.address, Part::agent("node-1"));
        let ports = json!([{"name": "tcp", "port": OPEN}, {"name": "udp", "port": OPEN, "protocol": "UDP"}]);
        let service = |tenant| user_of("www", &format!("{tenant}/db")).with("spec.ports", ports.clone());
        let first = lab.pod("tenant-a/db", "node-1", &[("app", "web")]).await?;
        let second = lab.pod("tenant-b/db", "node-1", &[("app", "web")]).await?;
        let _servers = [first.end(Family::IPv4).serve(&[OPEN])?, second.end(Family::IPv4).serve(&[OPEN])?];
        let old = lab.admin.apply(service("tenant-a")).await?;
        self.is_balanced_to(&first).await?;
        self.expect("tenant-a", address, &first)?;
        let left_open = lab.reaches((address, OPEN), first.name()).await?;
        self.prometheus.pause()?;
        self.echo_from(&first).await?;

        lab.admin.delete(&old).await?;
        self.is_attracted(false).await?;
        self.plugin("release -n tenant-a www")?;
        let name = IPAddress::name_for(address);
        let kind = "ipaddresses.local.sdn.cozystack.io";
        lab.kubectl(&["wait", kind, &name, "--for=jsonpath={.status.phase}=Released"])?;
        lab.kubectl(&["patch", kind, &name, "--type=merge", r#"-p={"spec":{"claimRef":null}}"#])?;
        lab.admin.apply(claim("tenant-b/www", json!({"className": "single"}))).await?;
        lab.admin.apply(service("tenant-b")).await?;
        self.is_balanced_to(&second).await?;
        self.prometheus.resume()?;
        self.expect("tenant-b", address, &second)?;
        lab.reaches((address, OPEN), second.name()).await?;
        left_open.is_dead().await.context("the last holder's connection")?;
        self.echo_from(&second).await?;
        self.is_billed().await?;

        lab.node("node-1")?.nft("delete table ip mooring")?;
        self.is_attracted(true).await?;
        self.echo_from(&second).await?;
        self.is_billed().await.context("after the counters were deleted")?;

        // The kernel still has the bytes that have been billed.
        lab.stop(&agent)?;
        lab.node("node-1")?.sh("rm /run/mooring/*.json")?;
        lab.start(&agent).await?;
        self.node_shows("ls /run/mooring", "meter.json", true).await?;
        self.echo_from(&second).await?;
        self.is_billed().await
    }

    async fn echo_from(&self, pod: &Guest) -> Result<()> {
        echo(&mut [self.lab.reaches((self.address, OPEN), pod.name()).await?]).await
    }

    async fn periods_add_up(&self) -> Result<()> {
        // The plugin takes whole seconds.
        let last = self.checked.last().context("nothing was checked")?;
        let (middle, end) = (self.checked[0].as_second() + 1, last.as_second());
        let mut sum = self.usage(&format!("--since 2d --until {middle}"))?;
        let earlier = sum.clone();
        for (key, bytes) in self.usage(&format!("--since {middle} --until {end}"))? {
            sum.entry(key).or_default().iter_mut().zip(bytes).for_each(|(sum, bytes)| *sum += bytes);
        }
        let whole = self.usage(&format!("--since 1h --until {end}"))?;
        ensure!(
            sum == whole && earlier.len() == 2 && earlier != whole,
            "{earlier:?} and the rest are {sum:?}, not {whole:?}"
        );
        Ok(())
    }

    fn as_a_user(&self) -> Result<()> {
        for block in manual::section("docs/monitoring.md", "Billing")? {
            block.run(&self.lab.host("admin")?, "")?;
        }
        let [bytes_in, bytes_out] = self.usage("--since 1h")?[&("tenant-b".into(), self.address)];
        let csv = self.plugin("usage --since 1h -n tenant-b --prometheus http://127.0.0.1:9090/ -o csv")?;
        let cells = csv.lines().map(|line| line.split(',').skip(2).join(",")).collect_vec();
        let row = format!("tenant-b,{},{bytes_in},{bytes_out},db", self.address);
        ensure!(cells == ["namespace,address,bytes_in,bytes_out,workloads", &row], "{csv}");
        for (line, cause) in [
            (format!("usage --since 1h {SERVICE} --as nobody"), "services/proxy"),
            (format!("usage --since 1h {SERVICE}/elsewhere"), "404"),
            (format!("usage --since 3d --until 2d {SERVICE}"), "no sample of Mooring's agents"),
            (format!("usage --since 1h {SERVICE} --match 'job=\"other\"'"), "no sample of Mooring's agents"),
            (format!("usage --since 1h --until 2h {SERVICE}"), "must be before"),
            ("list -o csv".into(), "only usage"),
        ] {
            let error =
                format!("{:#}", self.plugin(&line).err().with_context(|| format!("{line} succeeded"))?);
            ensure!(error.contains(cause), "{line}: {error}");
        }
        Ok(())
    }
}

async fn echo(flows: &mut [Flow]) -> Result<()> {
    for flow in flows {
        flow.echo(STEP).await?;
    }
    Ok(())
}
