//! Two replicas of the controller, and their Lease.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::{
    coordination::v1::{Lease, LeaseSpec},
    core::v1::Service,
};
use kube::{Api, ResourceExt};
use lab::{Lab, NAMESPACE, Part, eventually};
use mooring_api::{address::IPAddress, claim::IPAddressClaim, keys};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;

pub(crate) const FIRST: Part = Part::Controller;
pub(crate) const SECOND: Part = Part::SecondController;

pub(crate) async fn lease(lab: &Lab) -> Result<LeaseSpec> {
    let leases = Api::<Lease>::namespaced(lab.admin.client(), NAMESPACE);
    leases.get("mooring-controller").await?.spec.context("the Lease is empty")
}

pub(crate) async fn leads(lab: &Lab, part: &Part) -> Result<()> {
    eventually(&format!("{part} leads"), async || {
        let holder = lease(lab).await?.holder_identity;
        ensure!(holder == Some(format!("mooring-{part}")), "{holder:?} does");
        Ok(())
    })
    .await
}

pub(crate) async fn start_standby(lab: &Lab, part: &Part) -> Result<()> {
    let waits = || lab.logs(part).unwrap_or_default().matches("waiting to lead").count();
    let before = waits();
    lab.start(part).await?;
    eventually(&format!("{part} has listed everything"), async || {
        ensure!(waits() > before);
        Ok(())
    })
    .await
}

fn signal(lab: &Lab, part: &Part, signal: Signal) -> Result<()> {
    Ok(kill(Pid::from_raw(lab.pid(part)?.try_into()?), signal)?)
}

async fn exits(lab: &Lab, part: &Part, status: u8) -> Result<()> {
    let end = eventually(&format!("{part} ends"), async || lab.pid(part).err().context("it runs")).await?;
    ensure!(end.to_string().ends_with(&format!("exit status: {status}")), "{end}");
    Ok(())
}

pub(crate) async fn killing_the_leader_amid_100_attachments_loses_and_duplicates_none(
    lab: &Lab,
) -> Result<()> {
    const NAMESPACE: &str = "hundred";
    leads(lab, &FIRST).await?;
    start_standby(lab, &SECOND).await?;
    let vms = [lab.vm("hundred/one", "node-1").await?, lab.vm("hundred/two", "node-2").await?];
    let claims = Api::<IPAddressClaim>::namespaced(lab.admin.client(), NAMESPACE);
    let create = async |numbers: std::ops::Range<usize>| {
        let (vms, whole) = (&vms, || json!({"method": "WholeIP"}));
        let one = |n: usize| async move { lab.admin.attach(&vms[n % 2], &format!("a{n}"), whole()).await };
        futures::future::try_join_all(numbers.map(one)).await
    };
    let mut attachments = create(0..60).await?;
    eventually("the leader is in the thick of it", async || {
        ensure!(claims.list(&Default::default()).await?.items.len() >= 20);
        Ok(())
    })
    .await?;
    lab.stop(&FIRST)?;
    attachments.extend(create(60..100).await?);

    // They advance together, so the first may be done no sooner than the last.
    lab::eventually_within(6 * lab::PATIENCE, "the new leader has worked through them", async || {
        let all = lab.admin.list::<mooring_api::attachment::EndpointAttachment>().await?;
        let mut ours = all.iter().filter(|it| it.namespace().as_deref() == Some(NAMESPACE));
        ensure!(ours.all(|it| json!(it.status)["phase"] == "Attached"));
        Ok(())
    })
    .await?;
    let mut shown = BTreeSet::new();
    for attachment in &attachments {
        shown.insert(lab.admin.attached(attachment).await?);
    }
    leads(lab, &SECOND).await?;
    ensure!(shown.len() == 100, "the attachments show only {} addresses", shown.len());
    eventually("each attachment has one claim, one Service and one address", async || {
        let services =
            Api::<Service>::namespaced(lab.admin.client(), NAMESPACE).list(&Default::default()).await?;
        let rendered = services.iter().filter(|it| it.labels().contains_key(keys::label::ATTACHMENT)).count();
        let mut bound = lab.admin.list::<IPAddress>().await?;
        bound.retain(|it| it.spec.claim_ref.as_ref().is_some_and(|claim| claim.namespace == NAMESPACE));
        let counts = [claims.list(&Default::default()).await?.items.len(), rendered, bound.len()];
        ensure!(counts == [100; 3], "there are {counts:?}");
        Ok(())
    })
    .await?;
    let mut programmed = BTreeSet::<IpAddr>::new();
    for vm in &vms {
        let mappings = lab.node(&vm.node)?.map()?.addresses;
        programmed.extend(mappings.iter().filter(|it| it.backend == vm.addresses.v4).map(|it| it.address));
    }
    ensure!(programmed == shown, "the nodes have {programmed:?}");

    signal(lab, &SECOND, Signal::SIGTERM)?;
    exits(lab, &SECOND, 0).await?;
    ensure!(lease(lab).await?.holder_identity.is_none(), "a leader that was asked to stop kept the Lease");
    lab.start(&FIRST).await?;
    leads(lab, &FIRST).await
}

pub(crate) async fn a_restarted_leader_keeps_its_lease_and_a_deposed_one_exits(lab: &Lab) -> Result<()> {
    let vm = lab.vm("led/vm", "node-1").await?;
    leads(lab, &FIRST).await?;
    start_standby(lab, &SECOND).await?;
    let terms = lease(lab).await?.lease_transitions;
    // Its log goes back to earlier cases, in which it may have led.
    let records = || anyhow::Ok(lab.logs(&SECOND)?.matches("mooring.address/v1").count());
    let earlier = records()?;
    lab.stop(&FIRST)?;
    lab.start(&FIRST).await?;
    lab.admin.give_address(&vm, "after-restart", json!({"method": "WholeIP"})).await?;
    ensure!(lease(lab).await?.lease_transitions == terms, "the Lease changed hands");
    ensure!(records()? == earlier, "the standby wrote a record");

    signal(lab, &FIRST, Signal::SIGSTOP)?;
    let address = lab.admin.give_address(&vm, "while-frozen", json!({"method": "WholeIP"})).await?;
    leads(lab, &SECOND).await?;
    signal(lab, &FIRST, Signal::SIGCONT)?;
    exits(lab, &FIRST, 1).await?;
    ensure!(lab.logs(&FIRST)?.contains("another replica leads now"));
    ensure!(lab.logs(&SECOND)?.contains(&format!("\"{address}\"")), "the new leader wrote no record");
    leads(lab, &SECOND).await
}
