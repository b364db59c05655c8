//! The chart's values, and what its options grant.

use std::{
    fs,
    process::{Command, Output},
};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use lab::{Lab, NAMESPACE, Part, cluster::objects::object, eventually, paths};
use serde_json::{Value, json};

const TAINT: &str = "local.sdn.cozystack.io/agent-not-ready";
const ALL_MONITORING: &str =
    "monitoring.serviceMonitor.enabled=true,monitoring.rules.enabled=true,monitoring.dashboard.enabled=true";

#[test]
fn a_wrong_value_is_refused_by_name() -> Result<()> {
    for (setting, named) in [
        ("agent.maxAdresses=5", "maxAdresses"),
        ("agent.port=70000", "/agent/port"),
        ("agent.probePort=9733", "agent.probePort"),
        ("agent.announceEvery=100000", "/agent/announceEvery"),
        ("placement.internalRanges={pods}", "/placement/internalRanges/0"),
        ("history.retentionDays=0", "/history/retentionDays"),
        ("cleanup=yes", "/cleanup"),
        ("cleanup=true,placement.enabled=false", "placement.enabled"),
        ("datapath=iptables", "auto, ebpf or nftables"),
        ("uplinks[0].cidr=203.0.113.0/24", "gateway"),
        ("monitoring.scrapers[0].name=prometheus", "namespace"),
        ("admissionPolicy.validationActions={Block}", "Deny"),
        ("image.architectures={x86_64}", "amd64"),
        ("agent.seLinuxOptions.kind=spc_t", "kind"),
    ] {
        let output = render(setting)?;
        let error = String::from_utf8(output.stderr)?;
        assert!(!output.status.success() && error.contains(named), "{setting}: {error}");
    }
    Ok(())
}

#[test]
fn a_map_may_be_emptied_with_null() -> Result<()> {
    let emptied = [
        "agent.seLinuxOptions",
        "controller.nodeSelector",
        "controller.resources",
        "roles.editLabels",
        "roles.viewLabels",
        "monitoring.serviceMonitor.labels",
        "monitoring.rules.labels",
        "monitoring.dashboard.labels",
    ];
    let output = render(&format!("{ALL_MONITORING},{}", emptied.map(|key| format!("{key}=null")).join(",")))?;
    assert!(output.status.success(), "{}", String::from_utf8(output.stderr)?);
    assert!(!String::from_utf8(output.stdout)?.contains("aggregate-to"));
    Ok(())
}

fn render(settings: &str) -> Result<Output> {
    let mut helm = Command::new(paths::kubernetes().join("bin/helm"));
    Ok(helm.args(["template", "--set", settings]).arg(paths::chart()).output()?)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_values_for_cozystack_work_with_every_option_on() -> Result<()> {
    let test = async |lab: &Lab| {
        install_with_all_monitoring(lab).await.context("monitoring")?;
        the_pods_suit_real_nodes(lab).context("the pods")?;
        an_agent_in_sync_removes_its_startup_taint_and_may_change_no_more(lab).await.context("the taint")
    };
    Lab::builder().nodes(2).without_chart().without_cozystack().without_controller_manager().run(test).await
}

async fn install_with_all_monitoring(lab: &Lab) -> Result<()> {
    for kind in ["ServiceMonitor", "PrometheusRule"] {
        lab.install_crd("monitoring.coreos.com", "v1", kind, "Namespaced").await?;
    }
    lab.admin.apply(cilium_policy_crd()).await?;
    lab.crds_established().await?;
    lab.host("admin")?.sh(&format!(
        "cd {}; helm install mooring . -n {NAMESPACE} --create-namespace -f values-cozystack.yaml \
             --set {ALL_MONITORING},agent.removeStartupTaint=true",
        paths::chart().display()
    ))?;
    let stored = |kind, name| {
        anyhow::Ok(serde_json::from_str::<Value>(
            &lab.kubectl(&["get", "-n", NAMESPACE, kind, name, "-ojson"])?,
        )?)
    };
    let file = |name| fs::read_to_string(paths::chart().join("files").join(name));
    assert_eq!(
        stored("prometheusrule", "mooring")?["spec"],
        serde_saphyr::from_str::<Value>(&file("alerts.yaml")?)?
    );
    assert_eq!(stored("configmap", "mooring-dashboard")?["data"]["mooring.json"], file("dashboard.json")?);
    let wanted = &stored("servicemonitor", "mooring")?["spec"]["selector"]["matchLabels"];
    let labels = &stored("service", "mooring-metrics")?["metadata"]["labels"];
    assert!(wanted.as_object().context("no selector")?.iter().all(|(key, value)| labels[key] == *value));
    Ok(())
}

fn cilium_policy_crd() -> Value {
    let plural = "ciliumclusterwidenetworkpolicies";
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let spec = json!({
        "group": "cilium.io",
        "scope": "Cluster",
        "names": {"kind": "CiliumClusterwideNetworkPolicy", "plural": plural},
        "versions": [{"name": "v2", "served": true, "storage": true, "schema": schema}],
    });
    object("apiextensions.k8s.io/v1", "CustomResourceDefinition", &format!("{plural}.cilium.io"), spec)
}

/// What only a scheduler, a kubelet or Cilium would act on, as the API server has stored it.
fn the_pods_suit_real_nodes(lab: &Lab) -> Result<()> {
    let spec = |id| {
        let stored = lab.kubectl(&["get", "-n", NAMESPACE, id, "-ojsonpath={.spec}"])?;
        anyhow::Ok(serde_json::from_str::<Value>(&stored)?)
    };
    let agent = spec("daemonset/mooring-agent")?;
    let controller = spec("deployment/mooring-controller")?;
    for pod in [&agent["template"]["spec"], &controller["template"]["spec"]] {
        let required = &pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        let architecture = json!({"key": "kubernetes.io/arch", "operator": "In", "values": ["amd64"]});
        assert_eq!(required["nodeSelectorTerms"], json!([{"matchExpressions": [architecture]}]));
        let container = &pod["containers"][0];
        assert!(container["resources"]["limits"]["memory"].is_string());
        assert_eq!(container["startupProbe"]["httpGet"], container["livenessProbe"]["httpGet"]);
    }
    assert_eq!(
        agent["template"]["spec"]["containers"][0]["securityContext"]["seLinuxOptions"]["type"],
        "spc_t"
    );
    assert_eq!(spec("poddisruptionbudget/mooring-controller")?["selector"], controller["selector"]);

    let policy = spec("ciliumclusterwidenetworkpolicy/mooring-agent")?;
    assert_eq!(policy["ingressDeny"][0]["toPorts"][0]["ports"][0]["port"], "9733");
    assert_eq!(policy["enableDefaultDeny"]["ingress"], false);
    Ok(())
}

async fn an_agent_in_sync_removes_its_startup_taint_and_may_change_no_more(lab: &Lab) -> Result<()> {
    let (agent, nodes) = (Part::agent("node-1"), Api::<Node>::all(lab.admin.client()));
    let taints = async || {
        let taints = nodes.get("node-1").await?.spec.and_then(|spec| spec.taints).unwrap_or_default();
        anyhow::Ok(taints.into_iter().map(|taint| taint.key).collect::<Vec<_>>())
    };
    lab.kubectl(&["taint", "nodes", "--all", &format!("{TAINT}:NoSchedule"), "theirs:NoSchedule"])?;
    lab.start(&agent).await?;
    eventually("the agent is live", async || lab.probe(&agent, "livenessProbe")).await?;
    assert!(lab.probe(&agent, "readinessProbe").is_err(), "there is no NATConfig yet");
    assert_eq!(taints().await?.len(), 2);

    lab.start(&Part::Controller).await?;
    eventually("the taint is gone", async || {
        ensure!(taints().await? == ["theirs"]);
        lab.probe(&agent, "readinessProbe")
    })
    .await?;

    let pod = json!({"apiVersion": "v1", "kind": "Pod", "name": "mooring-agent-node-1"});
    let token = lab.admin.token(NAMESPACE, "mooring-agent", json!({"boundObjectRef": pod})).await?;
    for change in [
        ["taint", "node", "node-1", "theirs-"],
        ["label", "node", "node-1", "a=b"],
        ["taint", "node", "node-2", &format!("{TAINT}-")],
    ] {
        let refusal = lab.kubectl(&[&["--token", &token], &change[..]].concat()).unwrap_err();
        assert!(refusal.to_string().contains("only remove the startup taint"), "{refusal}");
    }
    Ok(())
}
