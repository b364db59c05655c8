//! What the controller and the agent cost in a large cluster, beside one of a tenth of its size.

mod changes;
mod gauges;
mod population;
mod seeder;
pub(super) mod ui;

use std::time::Duration;

use anyhow::{Result, ensure};
use changes::Change;
use gauges::{cpu_time, peak_memory, settle, writes};
use lab::{Lab, Part, eventually, eventually_within};
use mooring_api::nat::NATNode;
use population::Population;
use strum::IntoEnumIterator;

use super::{Measurement, Outcome, Score, Series};

/// The larger cluster's Nodes. For each it has ten attached addresses and thirty other pods.
const NODES: u32 = 1000;
/// How long the controller may take to list everything.
const LIST_PATIENCE: Duration = Duration::from_secs(900);

/// What was found in one cluster. Each figure has a variant's name, and its samples.
#[derive(Default)]
struct Figures {
    controller: Variants,
    agent: Variants,
    writes: Variants,
    cpu: Variants,
    restart_writes: Variants,
    restart_cpu: Variants,
}

type Variants = Vec<(String, Vec<f64>)>;

fn note(variants: &mut Variants, variant: impl ToString, sample: f64) {
    let variant = variant.to_string();
    match variants.iter_mut().find(|(name, _)| *name == variant) {
        Some((_, samples)) => samples.push(sample),
        None => variants.push((variant, vec![sample])),
    }
}

pub(super) async fn run(rounds: usize) -> Result<Vec<Outcome>> {
    let mut sites = [Site::start(NODES).await?, Site::start(NODES / 10).await?];
    for _ in 0..rounds {
        for change in Change::iter() {
            for site in &mut sites {
                site.measure(change).await?;
            }
        }
    }
    for site in &mut sites {
        site.hand_over().await?;
        site.restart_agent().await?;
    }
    let [full, tenth] = sites.map(|site| site.figures);
    let outcome = |name, unit, is_baseline: bool, pick: fn(&Figures) -> &Variants| {
        let compared = pick(&full).iter().zip(pick(&tenth)).map(|((variant, ours), (_, tenth))| {
            let tenth = vec![Series { name: "a tenth of the size", samples: tenth.clone() }];
            let (baselines, references) = if is_baseline { (tenth, Vec::new()) } else { (Vec::new(), tenth) };
            Measurement {
                variant: variant.clone(),
                ours: ours.clone(),
                baselines,
                references,
                floor: Vec::new(),
            }
        });
        Outcome { name, unit, score: Score::Cost, measurements: compared.collect() }
    };
    Ok(vec![
        outcome("scale", "MB", false, |it| &it.controller),
        outcome("scale-agent", "MB", false, |it| &it.agent),
        outcome("scale-writes", "writes/change", true, |it| &it.writes),
        outcome("scale-cpu", "ms/change", true, |it| &it.cpu),
        outcome("scale-restart", "writes", false, |it| &it.restart_writes),
        outcome("scale-restart-cpu", "s", false, |it| &it.restart_cpu),
    ])
}

struct Site {
    lab: Lab,
    population: Population,
    figures: Figures,
}

impl Site {
    async fn start(nodes: u32) -> Result<Self> {
        let lab = Lab::builder().without_cni_daemon().start().await?;
        let population = Population::copy_into(&lab, nodes).await?;
        let mut site = Self { lab, population, figures: Figures::default() };
        let before = writes(&site.lab).await?;
        site.lab.start(&Part::Controller).await?;
        site.has_listed(&Part::Controller, 2).await?;
        let (written, spent) = (writes(&site.lab).await? - before, cpu_time(&site.lab, &Part::Controller)?);
        note(&mut site.figures.restart_writes, "controller", written);
        note(&mut site.figures.restart_cpu, "controller", spent.as_secs_f64());
        site.population.start_real_vms(&site.lab).await?;
        Ok(site)
    }

    /// Waits until a controller has listed everything so many times, and has nothing left to do.
    async fn has_listed(&self, controller: &Part, times: usize) -> Result<()> {
        eventually_within(LIST_PATIENCE, "the controller has listed every kind", async || {
            ensure!(
                self.lab.logs(controller)?.matches("every kind is listed;").count() >= times,
                "it has not"
            );
            Ok(())
        })
        .await?;
        settle(&self.lab, controller).await
    }

    async fn measure(&mut self, change: Change) -> Result<()> {
        let (lab, controller) = (&self.lab, &Part::Controller);
        let (written, spent) = (writes(lab).await?, cpu_time(lab, controller)?);
        change.make_batch(lab, &self.population).await?;
        settle(lab, controller).await?;
        let (spent, batch) = (cpu_time(lab, controller)? - spent, f64::from(changes::BATCH));
        note(&mut self.figures.cpu, change, spent.as_secs_f64() * 1e3 / batch);
        note(&mut self.figures.writes, change, (writes(lab).await? - written) / batch);
        Ok(())
    }

    /// A standby lists everything again when it comes to lead, while it still holds the old.
    async fn hand_over(&mut self) -> Result<()> {
        let (first, second) = (&Part::Controller, &Part::SecondController);
        self.weigh(first, "leader").await?;
        self.lab.start(second).await?;
        self.has_listed(second, 1).await?;
        let (before, spent) = (writes(&self.lab).await?, cpu_time(&self.lab, second)?);
        self.lab.stop(first)?;
        self.has_listed(second, 2).await?;
        note(&mut self.figures.restart_writes, "new leader", writes(&self.lab).await? - before);
        note(
            &mut self.figures.restart_cpu,
            "new leader",
            (cpu_time(&self.lab, second)? - spent).as_secs_f64(),
        );
        self.weigh(second, "new leader").await
    }

    /// Asks for metrics first, which is the most that a controller holds besides its index.
    async fn weigh(&mut self, controller: &Part, variant: &str) -> Result<()> {
        let metrics = gauges::controller_metrics(&self.lab, controller).await?;
        let attached = format!("mooring_attachments{{phase=\"Attached\"}} {}", self.population.addresses());
        ensure!(metrics.lines().any(|line| line == attached), "the controller's metrics lack {attached}");
        note(&mut self.figures.controller, variant, peak_memory(&self.lab, controller)?);
        Ok(())
    }

    async fn restart_agent(&mut self) -> Result<()> {
        let lab = &self.lab;
        for node in lab.nodes() {
            note(&mut self.figures.agent, node.name(), peak_memory(lab, &Part::agent(node.name()))?);
        }
        let (agent, reports) = (&Part::agent("node-1"), kube::Api::<NATNode>::all(lab.admin.client()));
        let (before, report) = (writes(lab).await?, reports.get("node-1").await?.status);
        lab.stop(agent)?;
        lab.start(agent).await?;
        eventually("the agent has reported anew", async || {
            ensure!(reports.get("node-1").await?.status != report, "it has not");
            Ok(())
        })
        .await?;
        settle(lab, agent).await?;
        note(&mut self.figures.restart_writes, "agent", writes(lab).await? - before);
        self.population.ping_real_vms(lab).await
    }
}
