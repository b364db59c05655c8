//! Suspensions of a VM and of a tenant, as an admin makes them with the plugin.

use lab::cluster::objects::{self, Edit};
use mooring_api::Reason;

use crate::prelude::*;

pub(super) fn cases() -> Vec<Case> {
    cases![
        nothing_that_a_suspended_tenant_writes_gets_a_packet_out,
        a_suspended_vm_is_stopped_without_an_address
    ]
}

fn mooring(stage: &Stage<'_>, line: &str) -> Result<String> {
    stage.lab.kubectl(&["mooring"].into_iter().chain(line.split(' ')).collect::<Vec<_>>())
}

/// The tenant's `kubectl LINE` is refused with these words.
async fn is_refused(stage: &Stage<'_>, line: &str, words: &str) -> Result<()> {
    let line = format!("{line} --dry-run=server --as tenant-of-{}", stage.namespace);
    eventually("the policy refuses", async || {
        let refusal =
            stage.lab.kubectl(&line.split(' ').collect::<Vec<_>>()).err().context("it is allowed")?;
        ensure!(format!("{refusal:#}").contains(words), "{refusal:#}");
        Ok(())
    })
    .await
}

/// Even with the right to patch it.
async fn cannot_edit_namespace(stage: &Stage<'_>, verb: &str, change: &str) -> Result<()> {
    let Stage { lab, namespace, .. } = stage;
    let (role, user) = (format!("{namespace}-owner"), format!("--user=tenant-of-{namespace}"));
    let only = format!("--resource-name={namespace}");
    lab.kubectl(&["create", "clusterrole", &role, "--verb=get,patch", "--resource=namespaces", &only])?;
    lab.kubectl(&["create", "clusterrolebinding", &role, "--clusterrole", &role, &user])?;
    is_refused(stage, &format!("{verb} namespace {namespace} {change}"), "only an admin").await
}

async fn only_a_migration_starts_a_pod(stage: &Stage<'_>) -> Result<()> {
    let pod = objects::object(
        "v1",
        "Pod",
        &stage.id("target"),
        json!({"containers": [{"name": "main", "image": "none"}]}),
    );
    let target = pod.clone().with("metadata.labels", json!({"kubevirt.io/migrationJobUID": "1"}));
    for (home, pod, may) in
        [("kubevirt", &target, true), ("kubevirt", &pod, false), ("default", &target, false)]
    {
        let user = format!("system:serviceaccount:{home}:kubevirt-controller");
        let role = format!("{home}-{may}");
        stage.lab.kubectl(&[
            "-n",
            &stage.namespace,
            "create",
            "rolebinding",
            &role,
            "--clusterrole=cluster-admin",
            "--user",
            &user,
        ])?;
        eventually(&format!("{user} is judged"), async || {
            let outcome = stage.lab.admin.as_user(&user)?.try_create(pod).await;
            let is_refused = outcome.as_ref().is_err_and(|it| format!("{it:#}").contains("suspended"));
            ensure!(if may { outcome.is_ok() } else { is_refused }, "{outcome:?}");
            Ok(())
        })
        .await?;
    }
    Ok(())
}

/// Neither family of the workload gets a packet to the outside.
async fn is_silenced(stage: &Stage<'_>, guest: &lab::Guest) -> Result<()> {
    let [four, six] = Family::ALL.map(|family| async move {
        let outsider = stage.in_family(family).outsider()?;
        blocks_both(&guest.end(family), (outsider.ip, OPEN), &outsider).await
    });
    tokio::try_join!(four, six).map(drop)
}

async fn nothing_that_a_suspended_tenant_writes_gets_a_packet_out(stage: &Stage<'_>) -> Result<()> {
    let (lab, namespace, outsider) = (stage.lab, &stage.namespace, stage.outsider()?);
    let ((tenant, vm, guest), pod) = (stage.tenant_vm("web", "node-1").await?, stage.pod().await?);
    let stranger = lab.pod(&format!("{namespace}-next-door/pod"), "node-1", &[]).await?;
    let attachment = tenant.attach(&vm, "public", json!({"method": "WholeIP"})).await?;
    let address = tenant.attached(&attachment).await?;
    tenant.apply(stage.claim("spare")).await?;
    // Its traffic goes by another node, which masquerades the client.
    let node_port = pod.service().with("spec.type", "NodePort").with("spec.externalTrafficPolicy", "Cluster");
    let node_port =
        tenant.apply(node_port).await?["spec"]["ports"][0]["nodePort"].as_u64().context("no port")?;
    let by_node_port = (stage.on_other_node().node_ip(), u16::try_from(node_port)?);
    let mut open = flows(&outsider, address, &guest).await?;
    open.extend(flows(&guest, outsider.ip, &outsider).await?);
    open.extend(flows(&pod, outsider.ip, &outsider).await?);
    open.push(
        settles("the node port answers", async || outsider.call(Transport::Tcp, by_node_port).await).await?,
    );

    mooring(stage, &format!("suspend --tenant {namespace} --reason spam"))?;
    tokio::try_join!(all_dead(open), is_silenced(stage, &vm), is_silenced(stage, &pod.guest))?;
    ensure!(tenant.says(&attachment, "Ready", Reason::Suspended).await?.contains("spam"));
    tenant.event(&pod.guest.pod, Reason::Suspended).await?;
    flows(&stranger.end(stage.family), outsider.ip, &outsider).await?;
    flows(&guest, pod.ip, &pod).await?;

    let containers = json!({"containers": [{"name": "main", "image": "none"}]});
    let spare = json!({"method": "WholeIP", "claimName": "spare"});
    for new in [
        objects::object("v1", "Pod", &stage.id("new"), containers),
        stage.claim("new"),
        objects::attachment(namespace, "web", "new", spare),
    ] {
        eventually("the policy holds", async || {
            let refusal = tenant.try_create(&new).await.err().context("it may be created")?;
            ensure!(format!("{refusal:#}").contains("nothing new may start in it: spam"), "{refusal:#}");
            Ok(())
        })
        .await?;
    }
    // A Service of its own still gets it the spare address, and detaching frees it of the first.
    tenant.delete(&attachment).await?;
    tenant.gone(&attachment).await?;
    let claim = "metadata.annotations";
    let service = objects::delegated_to(&vm, "own").with(
        claim,
        json!({
            mooring_api::keys::annotation::CLAIM: "spare", mooring_api::keys::annotation::WHOLE_IP: "true",
        }),
    );
    let service = tenant.apply(service).await?;
    tenant.says(&service, "Programmed", Reason::Suspended).await?;
    let spare = tenant.bound(&stage.claim("spare")).await?;
    tokio::try_join!(is_silenced(stage, &vm), blocks_both(&outsider, (spare, OPEN), &guest))?;

    is_refused(
        stage,
        &format!("delete pod {} --force -n {namespace}", pod.guest.name),
        "not be deleted by force",
    )
    .await?;
    cannot_edit_namespace(stage, "label", "local.sdn.cozystack.io/suspended-").await?;
    only_a_migration_starts_a_pod(stage).await?;

    mooring(stage, &format!("resume --tenant {namespace}"))?;
    serves(&guest, spare, &outsider).await?;
    flows(&pod, outsider.ip, &outsider).await.map(drop)
}

async fn a_suspended_vm_is_stopped_without_an_address(stage: &Stage<'_>) -> Result<()> {
    let ((_, vm, guest), pod) = (stage.tenant_vm("scanner", "node-1").await?, stage.pod().await?);
    let (lab, namespace, outsider) = (stage.lab, &stage.namespace, stage.outsider()?);
    let refusal = mooring(stage, &format!("suspend --vm scaner -n {namespace} --reason scan")).err();
    ensure!(refusal.is_some_and(|it| format!("{it:#}").contains("has no VM scaner")));
    mooring(stage, &format!("suspend --vm Scanner -n {namespace} --reason scan"))?;
    is_silenced(stage, &vm).await?;
    flows(&pod, outsider.ip, &outsider).await?;
    let vm = lab.migrate(vm.name(), "node-2").await?;
    is_silenced(stage, &vm).await?;
    cannot_edit_namespace(stage, "annotate", "suspended-vm.local.sdn.cozystack.io/vm-instance-scanner-")
        .await?;
    mooring(stage, &format!("resume --vm scanner -n {namespace}"))?;
    flows(&guest, outsider.ip, &outsider).await.map(drop)
}
