//! A bounded random run of changes and faults, under traffic.
//!
//! Two tenants share a class so small that its addresses keep changing hands. The seed fixes the
//! steps, but not how they fall against the cluster's own work.

mod settled;
mod witness;

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use mooring_api::{Family, nat::Datapath};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Value, json};
use tokio::time::sleep;
use witness::Witness;

use crate::{
    Guest, Lab, Part, Partition, PodIp,
    cluster::objects::{Edit, claim, class},
    network::addresses::PUBLIC,
    traffic::Server,
};

const CLASS: &str = "scarce";
/// How many addresses the class has of each family.
const SCARCITY: usize = 3;
const SERVED: u16 = 80;
/// Each tenant's VMs are neighbours here, so `vm ^ 1` is the tenant's other one.
const VMS: [&str; 4] = ["red/one", "red/two", "blue/one", "blue/two"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Attach,
    Detach,
    Move,
    Migrate,
    /// Kills an agent or the controller, or starts it again.
    Kill,
    /// Cuts a node off from the API server, or lets it back.
    Partition,
    ApiOutage,
}

const WEIGHTS: [(Action, u8); 7] = [
    (Action::Attach, 7),
    (Action::Detach, 4),
    (Action::Move, 4),
    (Action::Migrate, 5),
    (Action::Kill, 5),
    (Action::Partition, 3),
    (Action::ApiOutage, 1),
];

/// A claim, and the attachment that uses it.
struct Claim {
    name: String,
    family: Family,
    object: Value,
    attachment: Value,
    vm: usize,
    /// Known once the claim has shown it.
    address: Option<IpAddr>,
}

struct Run<'a> {
    lab: &'a Lab,
    random: StdRng,
    witness: Witness,
    vms: Vec<Guest>,
    claims: Vec<Claim>,
    dead: Vec<Part>,
    partitions: BTreeMap<String, Partition>,
    serial: u32,
}

/// Takes `steps` steps, giving `tell` a line for each, then repairs every fault and checks the cluster.
pub async fn run(seed: u64, steps: u32, datapath: Datapath, mut tell: impl FnMut(String)) -> Result<()> {
    let builder = Lab::builder().datapath(datapath).without_default_class();
    let outcome = builder.run(async |lab| {
        let (mut run, _servers) = Run::begin(lab, seed).await?;
        for step in 1..=steps {
            tell(format!("{step:3} {}", run.step().await?));
            run.witness.verdict()?;
        }
        run.repair().await?;
        run.check_settled().await?;
        // One that crashed after its last write would leave a settled cluster too.
        let agents = lab.nodes().iter().map(|node| Part::agent(node.name()));
        agents.chain([Part::Controller]).try_for_each(|part| lab.pid(&part).map(drop))?;
        let (inbound, outbound) = run.witness.verdict()?;
        ensure!(inbound > 0 && outbound > 0, "{inbound} packets came in and {outbound} went out");
        tell(format!("Settled. Of {inbound} packets in and {outbound} out, none was another tenant's."));
        Ok(())
    });
    outcome.await.with_context(|| format!("seed {seed}, {steps} steps, on {datapath}"))
}

impl<'a> Run<'a> {
    async fn begin(lab: &'a Lab, seed: u64) -> Result<(Self, Vec<Server>)> {
        let (first, last) = (PUBLIC.host(1), PUBLIC.host(SCARCITY as u32));
        let ranges = Family::ALL.map(|family| format!("{}-{}", first.of(family), last.of(family)));
        let class = class(CLASS, &ranges).with("spec.reclaimPolicy", "Delete");
        crate::eventually("classes are served", async || lab.admin.apply(&class).await).await?;

        let mut run = Self {
            lab,
            random: StdRng::seed_from_u64(seed),
            witness: Witness::new(lab.client())?,
            vms: Vec::new(),
            claims: Vec::new(),
            dead: Vec::new(),
            partitions: BTreeMap::new(),
            serial: 0,
        };
        let mut servers = Vec::new();
        for id in VMS {
            let vm = lab.vm(id, run.any_node()).await?;
            for family in Family::ALL {
                servers.push(vm.end(family).serve(&[SERVED])?);
            }
            run.witness.watch(&vm)?;
            run.vms.push(vm);
        }
        for _ in VMS {
            run.attach().await?;
        }
        run.check_settled().await?;
        Ok((run, servers))
    }

    async fn step(&mut self) -> Result<String> {
        let (action, _) = *WEIGHTS.choose_weighted(&mut self.random, |(_, weight)| *weight)?;
        let told = match action {
            Action::Detach | Action::Move if self.claims.is_empty() => self.attach().await,
            Action::Attach => self.attach().await,
            Action::Detach => self.detach().await,
            Action::Move => self.move_address().await,
            Action::Migrate => self.migrate().await,
            Action::Kill => self.kill().await,
            Action::Partition => self.partition(),
            Action::ApiOutage => self.api_outage().await,
        };
        let told = told.with_context(|| format!("{action:?}"))?;
        sleep(Duration::from_millis(self.random.random_range(0..300))).await;
        for index in 0..self.claims.len() {
            if self.claims[index].address.is_none() {
                let claim = self.lab.admin.get(&self.claims[index].object).await?;
                if let Some(address) = claim["status"]["addresses"][0]["address"].as_str() {
                    self.learn(index, address.parse()?);
                }
            }
        }
        Ok(told)
    }

    fn learn(&mut self, claim: usize, address: IpAddr) {
        let claim = &mut self.claims[claim];
        if claim.address.replace(address).is_none() {
            self.witness.grant(address, &self.vms[claim.vm].namespace);
        }
    }

    fn any_node(&mut self) -> &'a str {
        let nodes = self.lab.nodes();
        nodes[self.random.random_range(0..nodes.len())].name()
    }

    async fn attach(&mut self) -> Result<String> {
        let has_room =
            |family: &Family| self.claims.iter().filter(|it| it.family == *family).count() < SCARCITY;
        let families: Vec<_> = Family::ALL.into_iter().filter(has_room).collect();
        let Some(&family) = families.choose(&mut self.random) else { return self.detach().await };
        let (vm, name) = (self.random.random_range(0..VMS.len()), format!("claim-{}", self.serial));
        let id = format!("{}/{name}", self.vms[vm].namespace);
        let object = claim(&id, json!({"className": CLASS, "family": family}));
        self.lab.admin.apply(&object).await?;
        let attachment = self.attachment(vm, &name).await?;
        let told = format!("attach {name} ({family}) to {}", VMS[vm]);
        self.claims.push(Claim { name, family, object, attachment, vm, address: None });
        Ok(told)
    }

    async fn attachment(&mut self, vm: usize, claim: &str) -> Result<Value> {
        let mut spec = match self.random.random() {
            true => json!({"method": "WholeIP"}),
            false => json!({
                "method": "PortList",
                "ports": [SERVED],
                "extraPorts": [{"protocol": "UDP", "port": witness::PORT}],
            }),
        };
        spec["claimName"] = claim.into();
        self.serial += 1;
        self.lab.admin.attach(&self.vms[vm], &format!("attachment-{}", self.serial), spec).await
    }

    async fn detach(&mut self) -> Result<String> {
        let claim = self.claims.remove(self.random.random_range(0..self.claims.len()));
        if let Some(address) = claim.address {
            self.witness.release(address);
            // What waits for an answer to ARP would rightly go to the next holder.
            self.lab.router().ip(&format!("neigh flush to {address} nud incomplete"))?;
        }
        self.lab.admin.delete(&claim.attachment).await?;
        self.lab.admin.delete(&claim.object).await?;
        Ok(format!("detach and release {}", claim.name))
    }

    async fn move_address(&mut self) -> Result<String> {
        let mut claim = self.claims.remove(self.random.random_range(0..self.claims.len()));
        self.lab.admin.delete(&claim.attachment).await?;
        claim.vm ^= 1;
        claim.attachment = self.attachment(claim.vm, &claim.name).await?;
        let told = format!("move {} to {}", claim.name, VMS[claim.vm]);
        self.claims.push(claim);
        Ok(told)
    }

    async fn migrate(&mut self) -> Result<String> {
        let vm = self.random.random_range(0..VMS.len());
        let others: Vec<_> =
            self.lab.nodes().iter().filter(|node| node.name() != self.vms[vm].node).collect();
        let to = others.choose(&mut self.random).context("there is one node")?.name();
        let mut migration = self.lab.begin_migration(VMS[vm], to, PodIp::Kept).await?;
        let (is_early, fails) = (self.random.random_bool(0.4), self.random.random_bool(0.2));
        if is_early {
            migration.move_egress()?;
        }
        sleep(Duration::from_millis(self.random.random_range(0..400))).await;
        self.vms[vm] = if fails {
            migration.abort().await?
        } else {
            migration.cut_over().await?;
            migration.finish().await?
        };
        let how =
            [(is_early, ", egress first"), (fails, ", and abort")].map(|(is, how)| if is { how } else { "" });
        Ok(format!("migrate {} to {to}{}", VMS[vm], how.concat()))
    }

    async fn kill(&mut self) -> Result<String> {
        if let Some(part) = self.dead.pop_if(|_| self.random.random_bool(0.7)) {
            self.lab.start(&part).await?;
            return Ok(format!("start {part}"));
        }
        let part = if self.random.random_bool(0.3) { Part::Controller } else { Part::agent(self.any_node()) };
        if !self.dead.contains(&part) {
            // This fails if the part has ended by itself.
            self.lab.pid(&part)?;
            self.lab.stop(&part)?;
            self.dead.push(part.clone());
        }
        Ok(format!("kill {part}"))
    }

    fn partition(&mut self) -> Result<String> {
        if let Some((node, partition)) = self.partitions.pop_first() {
            return partition.heal().map(|()| format!("let {node} back"));
        }
        let node = self.any_node();
        self.partitions.insert(node.into(), self.lab.cut_off(node)?);
        Ok(format!("cut {node} off"))
    }

    async fn api_outage(&mut self) -> Result<String> {
        self.lab.stop(&Part::ApiServer)?;
        self.lab.start(&Part::ApiServer).await?;
        Ok("kill and start the API server".into())
    }

    async fn repair(&mut self) -> Result<()> {
        std::mem::take(&mut self.partitions).into_values().try_for_each(Partition::heal)?;
        while let Some(part) = self.dead.pop() {
            self.lab.start(&part).await?;
        }
        Ok(())
    }
}
