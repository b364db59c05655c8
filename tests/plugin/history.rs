//! `history`, by someone who has only the chart's admin role.

use std::{net::IpAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use lab::{Lab, Part, cluster::objects::*, eventually};
use mooring_api::history::IPAddressHistorySlice;
use serde_json::{Value, json};

use crate::plugin::Plugin;

/// Each record's namespace and kind.
fn holders(history: &Value) -> Vec<String> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let records = history["records"].as_array().into_iter().flatten();
    records.map(|it| text(&it["namespace"]) + " " + &text(&it["kind"])).collect()
}

pub(crate) async fn it_answers_for_a_deleted_address_after_a_restart(
    lab: &Lab,
    admin: &Plugin,
) -> Result<()> {
    let (api, ip): (_, IpAddr) = (&lab.admin, "198.19.7.1".parse()?);
    api.apply(class("single", &[ip]).with("spec.reclaimPolicy", "Delete")).await?;
    let claim_of = |tenant: &str| claim(&format!("{tenant}/ip"), json!({ "className": "single" }));
    let mut times = Vec::new();
    for tenant in ["first", "second", "third"] {
        api.namespace(tenant).await?;
        ensure!(api.bound(&api.apply(claim_of(tenant)).await?).await? == ip);
        if tenant == "second" {
            let vm = lab.vm("second/vm", "node-1").await?;
            let attachment =
                api.attach(&vm, "web", json!({ "claimName": "ip", "method": "WholeIP" })).await?;
            api.attached(&attachment).await?;
            api.delete(&attachment).await?;
        }
        times.push((tenant, Timestamp::now()));
        if tenant != "third" {
            api.delete(&claim_of(tenant)).await?;
            api.gone(&address(ip, "single")).await?;
        }
    }
    let all = [
        "first IPAddressClaim",
        "second IPAddressClaim",
        "second VirtualMachineInstance",
        "third IPAddressClaim",
    ];
    eventually("the third holder is recorded", async || {
        let history = admin.json(0, &format!("history {ip}"))?;
        ensure!(holders(&history) == all, "{history:#}");
        Ok(())
    })
    .await?;

    lab.stop(&Part::Controller)?;
    for object in ["-n third ipaddressclaim/ip", "ipaddresses.local.sdn.cozystack.io/ip-198-19-7-1"] {
        let unfinalize = r#"--type=merge -p '{"metadata": {"finalizers": null}}'"#;
        lab.host("admin")?.sh(&format!("kubectl patch {object} {unfinalize} && kubectl delete {object}"))?;
    }
    let deleted = Timestamp::now();
    // Two bounds within one second are shown as one time.
    tokio::time::sleep(Duration::from_secs(1)).await;
    lab.start(&Part::Controller).await?;
    let history = eventually("the deletion and the gap are recorded", async || {
        let history = admin.json(0, "history ::ffff:198.19.7.1")?;
        let recorded_until: Timestamp = serde_json::from_value(history["recordedUntil"].clone())?;
        ensure!(deleted < recorded_until, "{history:#}");
        Ok(history)
    })
    .await?;
    let bounds = |at: usize| {
        let time =
            |bound| serde_json::from_value::<Timestamp>(history["records"][at]["until"][bound].clone());
        anyhow::Ok(time("earliest")?..=time("latest")?)
    };
    ensure!(holders(&history) == all && bounds(0)?.start() == bounds(0)?.end(), "{history:#}");
    ensure!(bounds(3)?.contains(&deleted), "{history:#}");
    admin.says(0, &format!("history {ip}"), "   between 20")?;
    admin.says(0, &format!("history {ip} --at {deleted}"), "No controller recorded from")?;
    for (tenant, time) in times {
        let then = admin.json(0, &format!("history {ip} --at '{}'", time.strftime("%d/%b/%Y:%T +0000")))?;
        ensure!(holders(&then).contains(&format!("{tenant} IPAddressClaim")), "{then:#}");
    }
    admin.says(0, &format!("history {ip} --at '2d ago'"), "No holder of 198.19.7.1 is on record")?;
    admin.says(2, &format!("history {ip} --at 03/04/2026"), "could mean 2026-04-03 or 2026-03-04")?;
    admin.says(2, "history www", "not an IP address")?;

    let tenant = lab.tenant("first").await?;
    Plugin::of_user(lab, "tenant-of-first", "first")?.says(
        1,
        &format!("history {ip}"),
        "admin ClusterRole",
    )?;
    let slice = object(API_VERSION, "IPAddressHistorySlice", &IPAddressHistorySlice::name_for(ip), json!({}));
    ensure!(tenant.get(&slice).await.is_err_and(|error| error.to_string().contains("forbidden")));
    tenant.refuses(slice, "forbidden").await
}

/// Starts from a full slice, which real churn would take minutes to make.
pub(crate) async fn churn_stays_within_its_slice_and_shows(lab: &Lab, admin: &Plugin) -> Result<()> {
    let (api, ip): (_, IpAddr) = (&lab.admin, "198.19.7.2".parse()?);
    let name = IPAddressHistorySlice::name_for(ip);
    let now = Timestamp::now().as_second();
    let record = |namespace: &str, seconds_ago: i64| {
        let moment =
            Timestamp::from_second(now - seconds_ago).map(|it| json!({ "earliest": it, "latest": it }))?;
        anyhow::Ok(json!({
            "address": ip, "namespace": namespace, "kind": "IPAddressClaim", "name": "ip",
            "uid": seconds_ago.to_string(), "from": moment, "until": moment,
        }))
    };
    let most = IPAddressHistorySlice::MAX_ENDED_RECORDS;
    let churn = (1..most as i64).rev().map(|seconds_ago| record("churner", seconds_ago));
    let records = [record("expired", 91 * 86_400), record("victim", 3600)].into_iter().chain(churn);
    let spec = json!({ "records": records.collect::<Result<Vec<_>>>()? });
    api.apply(object(API_VERSION, "IPAddressHistorySlice", &name, spec)).await?;

    api.apply(class("churned", &[ip])).await?;
    api.namespace("churner").await?;
    let churned = claim("churner/ip", json!({ "className": "churned" }));
    for _ in 0..3 {
        api.bound(&api.apply(&churned).await?).await?;
        api.delete(&churned).await?;
        api.gone(&churned).await?;
    }
    let history = eventually("three records have made room", async || {
        let history = admin.json(0, &format!("history {ip}"))?;
        ensure!(history["dropped"][0]["count"] == 3, "{}", history["dropped"]);
        Ok(history)
    })
    .await?;
    let kept = holders(&history);
    ensure!(kept.len() == most && kept.first().context("no record")? == "victim IPAddressClaim", "{kept:?}");
    admin.says(0, &format!("history {ip}"), "3 records of namespace churner")
}
