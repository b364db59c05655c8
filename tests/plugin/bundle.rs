//! `bundle`, on a cluster with secrets in every place that it reads.

use std::{fs, os::unix::fs::PermissionsExt};

use anyhow::{Context, Result, ensure};
use lab::{
    Lab, NAMESPACE, Part,
    cluster::objects::{Edit, class, load_balancer, named, object},
};
use mooring_api::keys::annotation;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::plugin::Plugin;

/// In every planted secret that has no shape of its own.
const WORD: &str = "marmalade";

/// Needs the attachment `t/busy` on node-1.
pub(crate) async fn holds_no_secret(lab: &Lab, admin: &Plugin) -> Result<()> {
    let host = lab.host("admin")?;
    let token = lab.admin.token("t", "default", json!({})).await?;
    let own_token = host.sh("jq -j '.users[0].user.token' $KUBECONFIG")?;
    let key = host.sh(r#"cat "$(dirname $KUBECONFIG)/serving.key""#)?;
    let planted = plant(lab, &token, &key).await?;
    let log = lab.logs(&Part::agent("node-1"))?;
    let leaks =
        format!("got {token}\nas {own_token}\nread {WORD}-env\npassword={WORD}\n{key}the last line\n");
    let _kubelet = lab.node("node-1")?.serve_log(format!("{log}{leaks}"))?;

    let folder = TempDir::new()?;
    let file = folder.path().join("bug.tar.gz");
    let command = format!("bundle {}", file.display());
    admin.says(1, &format!("{command} --node node-9"), "no agent has reported from a node named node-9")?;
    Plugin::of_tenant(lab, "other").await?.says(1, &command, "needs the chart's admin ClusterRole")?;
    let missing = admin.json(0, &command)?["missing"].take();
    admin.says(1, &command, "name a new file")?;
    ensure!(fs::metadata(&file)?.permissions().mode() & 0o77 == 0, "others may read it");

    let unpack = |name: &str| host.sh(&format!("tar -xzOf {} mooring-bundle/{name}", file.display()));
    let everything = unpack("")?;
    let key_line = key.lines().nth(1).context("the key is empty")?;
    let signature = token.rsplit('.').next().unwrap_or_default();
    // The last two are the start of any JWT, and the Secret's data as it is stored.
    for secret in [WORD, signature, &own_token, key_line, "PRIVATE KEY", "eyJhbGci", "bWFybWFsYWRl"] {
        let line = everything.lines().find(|line| line.contains(secret));
        ensure!(line.is_none(), "the bundle has {secret}: {line:?}");
    }
    for (name, words) in [
        ("versions.json", "gitVersion"),
        ("doctor.json", "2 agents answered"),
        ("objects/endpointattachments.json", "busy"),
        ("objects/ipaddressclasses.json", "apiAccount"),
        ("objects/services.json", "example.com/note"),
        ("objects/pods.json", "UPSTREAM"),
        ("kernels/node-1.json", "203.0.113.1"),
        ("logs/mooring-system/mooring-agent-node-1.log", log.lines().next().context("the log is empty")?),
        ("logs/mooring-system/leaky.previous.log", "REDACTED\nthe last line"),
        // No kubelet answers there.
        ("missing.json", "mooring-agent-node-2.log"),
    ] {
        ensure!(unpack(name)?.contains(words), "{name} lacks {words}; missing are {missing}");
    }

    fs::remove_file(&file)?;
    Plugin::of_cluster_admin(lab)?.ok(&format!("{command} --node node-2"))?;
    ensure!(
        unpack("kernels/node-2.json").is_ok() && unpack("kernels/node-1.json").is_err(),
        "--node is ignored"
    );
    ensure!(unpack("objects/events.json")?.contains("busy"), "the controller's events are missing");
    ensure!(!unpack("")?.contains(WORD), "a cluster admin's bundle has a secret");
    for object in planted {
        lab.admin.delete(&object).await?;
    }
    Ok(())
}

async fn plant(lab: &Lab, token: &str, key: &str) -> Result<Vec<Value>> {
    let secret = named("v1", "Secret", &format!("{NAMESPACE}/upstream")).with("stringData.word", WORD);
    let service = load_balancer("t/noted")
        .annotated("example.com/note", WORD)
        .annotated("kubectl.kubernetes.io/last-applied-configuration", &secret.to_string())
        .annotated(annotation::NAME, &format!("{token} {key}"))
        .labelled("pin", WORD);
    let foreign = class("cloud", &[""; 0])
        .with("spec.provisioner", "cloud.example.com")
        .with("spec.parameters.apiAccount", WORD);
    let container = json!({
        "name": "main",
        "image": "none",
        "args": ["run", format!("--password={WORD}"), "--pin", WORD],
        "env": [
            {"name": "UPSTREAM", "value": format!("{WORD}-env")},
            {"name": "WORD", "valueFrom": {"secretKeyRef": {"name": "upstream", "key": "word"}}},
        ],
    });
    let pod = object(
        "v1",
        "Pod",
        &format!("{NAMESPACE}/leaky"),
        json!({"nodeName": "node-1", "containers": [container]}),
    )
    .labelled("app.kubernetes.io/name", "mooring");
    let planted = vec![secret, service, foreign, pod.clone()];
    for object in &planted {
        lab.admin.apply(object).await?;
    }
    let ended = json!({"terminated": {"exitCode": 1, "message": format!("Bearer {WORD}")}});
    let restarted = json!({"name": "main", "image": "none", "imageID": "", "ready": false, "restartCount": 1, "lastState": ended});
    lab.admin.set_status(&pod, json!({"containerStatuses": [restarted]})).await?;
    Ok(planted)
}
