//! Metrics, the dashboard and the alerts, through a real Prometheus.

use std::{collections::BTreeSet, fs, net::IpAddr, process::Command};

use anyhow::{Context, Result, ensure};
use lab::{Guest, Lab, Part, eventually, manual, network::addresses::CLIENT, paths, traffic::ANSWER};
use mooring_api::{Family, port::AUDIENCE};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::prometheus::{self, Prometheus};

const ECHO: u16 = 7;
/// Of an IPv4 and a UDP header.
const HEADERS: usize = 28;

pub(crate) async fn counts_are_exact(lab: &Lab, prometheus: &Prometheus) -> Result<()> {
    let listed = json!({"method": "PortList", "extraPorts": [{"protocol": "UDP", "port": ECHO}]});
    let vm = lab.vm("t/web", "node-1").await?;
    lab.admin.apply(claim()).await?;
    let mut by_claim = listed.clone();
    by_claim["claimName"] = "kept".into();
    let address = lab.admin.give_address(&vm, "web", by_claim.clone()).await?;
    let shows_exchanges = async |workload: &str, count: usize| {
        for (direction, payload) in [("in", 100), ("out", 700)] {
            let labels = format!(
                r#"{{address="{address}", namespace="t", workload="{workload}", direction="{direction}", scope="external"}}"#
            );
            prometheus.shows(&format!("mooring_address_packets_total{labels}"), count as f64).await?;
            let bytes = count * (HEADERS + payload);
            prometheus.shows(&format!("mooring_address_bytes_total{labels}"), bytes as f64).await?;
        }
        anyhow::Ok(())
    };

    exchange(lab, &vm, address, 20).await?;
    shows_exchanges("vm-instance-web", 20).await?;
    lab.stop(&Part::agent("node-1"))?;
    exchange(lab, &vm, address, 5).await?;
    lab.start(&Part::agent("node-1")).await?;
    exchange(lab, &vm, address, 5).await?;
    shows_exchanges("vm-instance-web", 30).await?;

    lab.kubectl(&["delete", "endpointattachment", "-n=t", "web"])?;
    let next = lab.vm("t/next", "node-1").await?;
    assert_eq!(lab.admin.give_address(&next, "next", by_claim).await?, address);
    exchange(lab, &next, address, 3).await?;
    shows_exchanges("vm-instance-next", 3).await?;

    let info =
        format!(r#"{{address="{address}", class="public", namespace="t", claim="kept", attached="true"}}"#);
    prometheus.shows(&format!("mooring_address_info{info}"), 1.0).await?;
    prometheus.shows(r#"mooring_class_free_addresses{class="public", family="IPv4"}"#, 253.0).await?;
    prometheus.shows(r#"mooring_natmaps{node="node-1", role="Active", programmed="true"}"#, 1.0).await
}

/// Needs an address that has dropped a packet.
pub(crate) async fn all_that_is_promised_has_data(lab: &Lab, prometheus: &Prometheus) -> Result<()> {
    // So that the panels on idle addresses and on problems have something to show.
    lab.admin.apply(lab::cluster::objects::claim("t/idle", json!({}))).await?;
    let wall = "table ip wall { chain forward { type filter hook forward priority 0; policy drop; }; }";
    lab.node("node-1")?.nft(wall)?;
    every_query_has_data(prometheus).await?;
    every_metric_is_documented(prometheus)
}

pub(crate) async fn start_as_documented(lab: &Lab) -> Result<Prometheus> {
    lab.admin.namespace("monitoring").await?;
    lab.kubectl(&["create", "serviceaccount", "-n=monitoring", "prometheus"])?;
    let prelude = format!("cd {}", lab::cluster::release::folder().display());
    for block in manual::section("docs/monitoring.md", "Let Prometheus in")? {
        block.run(&lab.host("admin")?, &prelude)?;
    }
    Prometheus::start(
        lab,
        &lab.admin.token("monitoring", "prometheus", json!({"audiences": [AUDIENCE]})).await?,
    )
}

fn claim() -> Value {
    lab::cluster::objects::claim("t/kept", json!({}))
}

/// Sends datagrams of 100 bytes from outside, and answers each with 700.
async fn exchange(lab: &Lab, vm: &Guest, address: IpAddr, count: usize) -> Result<()> {
    let (client, server) =
        (lab.client().udp((CLIENT.v4, 0).into())?, vm.udp((vm.end(Family::IPv4).ip, ECHO).into())?);
    let mut buffer = [0; 1000];
    for _ in 0..count {
        client.send_to(&[1; 100], (address, ECHO)).await?;
        let (_, peer) = timeout(ANSWER, server.recv_from(&mut buffer)).await??;
        server.send_to(&[2; 700], peer).await?;
        timeout(ANSWER, client.recv(&mut buffer)).await??;
    }
    Ok(())
}

fn chart_file(name: &str) -> Result<String> {
    Ok(fs::read_to_string(paths::chart().join("files").join(name))?)
}

/// The values of `field` in the objects of a list.
fn each<'a>(list: &'a Value, field: &'a str) -> impl Iterator<Item = &'a Value> {
    list.as_array().into_iter().flatten().map(move |item| &item[field])
}

/// With each selector at All, and without the zero that a total falls back to.
async fn every_query_has_data(prometheus: &Prometheus) -> Result<()> {
    let dashboard: Value = serde_json::from_str(&chart_file("dashboard.json")?)?;
    let variables = dashboard["templating"]["list"].as_array().into_iter().flatten();
    let selectors: Vec<_> =
        variables.filter_map(|it| it["name"].as_str().zip(it["query"].as_str())).skip(1).collect();
    let queries = each(&dashboard["panels"], "targets").flat_map(|targets| each(targets, "expr"));
    let queries: Vec<_> = queries.filter_map(Value::as_str).collect();
    assert!(queries.len() >= 10 && selectors.len() >= 4);
    let expand = |query: &str, unmatched: Option<&str>| {
        let query =
            query.replace("$__rate_interval", "5m").replace("$__range", "1h").replace(" or vector(0)", "");
        selectors.iter().fold(query, |query, &(name, _)| {
            query.replace(&format!("${name}"), if unmatched == Some(name) { "nothing" } else { ".*" })
        })
    };
    // The series that a selector takes its values from, less those that lack its label.
    let offers = selectors.iter().map(|(name, query)| {
        let series = query.strip_prefix("label_values(")?.strip_suffix(&format!(", {name})"))?;
        Some(format!("{series} unless on ({name}) vector(0)"))
    });
    let offers: Vec<_> =
        offers.collect::<Option<_>>().context("a selector does not list the label of its name")?;

    for query in queries.into_iter().chain(offers.iter().map(String::as_str)) {
        let for_all = expand(query, None);
        eventually(&format!("{for_all} has data"), async || {
            let samples = prometheus.query(&for_all)?;
            ensure!(samples.iter().any(|sample| sample.value().is_finite()), "it gives {samples:?}");
            Ok(())
        })
        .await?;
        for (name, _) in selectors.iter().filter(|(name, _)| query.contains(&format!("${name}"))) {
            let samples = prometheus.query(&expand(query, Some(name)))?;
            ensure!(samples.is_empty(), "the selector {name} does not narrow {query}");
        }
    }
    Ok(())
}

/// What is exported is exactly what the manual lists, and holds all that the alerts read.
fn every_metric_is_documented(prometheus: &Prometheus) -> Result<()> {
    let names_in = |text: &str| -> BTreeSet<String> {
        let words = text.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
        words.filter(|word| word.starts_with("mooring_")).map(Into::into).collect()
    };
    // Over time, because a scrape that times out on a busy machine makes all of its series stale.
    let series =
        prometheus.query(r#"last_over_time({__name__=~"mooring_.*", __name__!~".*_(sum|count)"}[1h])"#)?;
    let exported: String = series.iter().map(|sample| sample.metric["__name__"].to_string()).collect();
    let exported = names_in(&exported.replace("_bucket", ""));
    assert_eq!(exported, names_in(&fs::read_to_string(paths::checkout().join("docs/monitoring.md"))?));
    assert!(names_in(&chart_file("alerts.yaml")?).is_subset(&exported));
    Ok(())
}

#[test]
fn promtool_sees_each_alert_fire_and_stay_quiet() -> Result<()> {
    let cases = paths::checkout().join("tests/ops/alerts.yaml");
    let output =
        Command::new(prometheus::program("promtool")).args(["test", "rules"]).arg(&cases).output()?;
    let printed = String::from_utf8([output.stdout, output.stderr].concat())?;
    assert!(output.status.success(), "{printed}");

    let rules: Value = serde_saphyr::from_str(&chart_file("alerts.yaml")?)?;
    let cases: Value = serde_saphyr::from_str(&fs::read_to_string(cases)?)?;
    let checks = || each(&cases["tests"], "alert_rule_test").filter_map(Value::as_array).flatten();
    let manual = fs::read_to_string(paths::checkout().join("docs/monitoring.md"))?;
    for alert in each(&rules["groups"][0]["rules"], "alert") {
        let outcomes = checks().filter(|check| check["alertname"] == *alert);
        let outcomes: BTreeSet<_> = outcomes.map(|check| check["exp_alerts"].is_array()).collect();
        assert_eq!(outcomes.len(), 2, "{alert} needs a case that fires and one that does not");
        assert!(manual.contains(alert.as_str().unwrap_or_default()), "{alert} is not in the manual");
    }
    Ok(())
}
