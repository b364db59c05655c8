//! The changes whose cost is measured, and the fake agents that answer them.

use std::net::IpAddr;

use anyhow::{Result, bail, ensure};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use kube::{
    Api, ResourceExt,
    api::{ListParams, Patch, WatchEvent, WatchParams},
};
use lab::{
    API_VERSION, Lab,
    cluster::objects::{attachment, named},
    eventually,
};
use mooring_api::{
    address::IPAddress,
    nat::{Entry, NATMap, Outcome},
};
use serde_json::{Value, json};

use super::population::{Population, add_node, is_internal, node_name, vm_id};

/// How many like changes make one sample.
pub(super) const BATCH: u32 = 10;

/// In this order they leave the cluster as it was.
#[derive(Clone, Copy, strum::Display, strum::EnumIter)]
pub(super) enum Change {
    #[strum(to_string = "attach")]
    Attach,
    #[strum(to_string = "change the ports")]
    Edit,
    #[strum(to_string = "detach")]
    Detach,
    #[strum(to_string = "another pod's readiness")]
    Readiness,
    #[strum(to_string = "a Node's heartbeat")]
    Heartbeat,
    #[strum(to_string = "a Node joins and leaves")]
    Visit,
}

impl Change {
    pub(super) async fn make_batch(self, lab: &Lab, population: &Population) -> Result<()> {
        let maps = Api::<NATMap>::all(lab.admin.client());
        let since = maps.list_metadata(&ListParams::default().limit(1)).await?.metadata.resource_version;
        let batch = async {
            for n in 0..BATCH {
                self.make(lab, population, n).await?;
            }
            Ok(())
        };
        tokio::select! {
            outcome = batch => outcome,
            outcome = fake_agents(lab, &maps, since.unwrap_or_default()) => outcome,
        }
    }

    /// Returns once the change has had its effect, if it has any.
    async fn make(self, lab: &Lab, population: &Population, n: u32) -> Result<()> {
        let (admin, (namespace, vm)) = (&lab.admin, vm_id(n));
        let second = |port| {
            attachment(
                &namespace,
                &vm,
                &format!("{vm}-second"),
                json!({"method": "PortList", "ports": [port]}),
            )
        };
        let node = |n| named("v1", "Node", &node_name(n));
        match self {
            Self::Attach => admin.attached(&admin.apply(second(22)).await?).await.map(drop),
            Self::Edit => admin.attached(&admin.apply(second(443)).await?).await.map(drop),
            Self::Detach => detach(lab, &admin.get(&second(443)).await?).await,
            Self::Readiness => {
                let ready =
                    json!({"type": "Ready", "status": if n.is_multiple_of(2) { "False" } else { "True" }});
                admin.set_status(&population.pod, json!({"conditions": [ready]})).await.map(drop)
            }
            Self::Heartbeat => {
                let ready = json!({"type": "Ready", "status": "True", "message": jiff::Timestamp::now()});
                admin
                    .set_status(&node(n % population.far_nodes()), json!({"conditions": [ready]}))
                    .await
                    .map(drop)
            }
            Self::Visit => {
                let visitor = population.far_nodes();
                add_node(lab, visitor).await?;
                is_internal(lab, visitor, true).await?;
                admin.delete(&node(visitor)).await?;
                is_internal(lab, visitor, false).await
            }
        }
    }
}

/// Fakes the garbage collector too.
async fn detach(lab: &Lab, attachment: &Value) -> Result<()> {
    let status = &attachment["status"];
    lab.admin.delete(attachment).await?;
    for (api_version, kind, name) in
        [("v1", "Service", "serviceName"), (API_VERSION, "IPAddressClaim", "claimName")]
    {
        let metadata = json!({"namespace": attachment["metadata"]["namespace"], "name": status[name]});
        lab.admin.delete(&json!({"apiVersion": api_version, "kind": kind, "metadata": metadata})).await?;
    }
    let address: IpAddr = serde_json::from_value(status["addresses"][0].clone())?;
    let addresses = Api::<IPAddress>::all(lab.admin.client());
    eventually("the address is gone", async || {
        ensure!(addresses.get_opt(&IPAddress::name_for(address)).await?.is_none(), "{address} is not");
        Ok(())
    })
    .await
}

/// Confirms each NATMap of a far node as soon as it changes.
async fn fake_agents(lab: &Lab, maps: &Api<NATMap>, since: String) -> Result<()> {
    let far = lab.nodes().iter().map(|node| format!("spec.nodeName!={}", node.name())).join(",");
    let mut events = maps.watch(&WatchParams::default().fields(&far), &since).await?.boxed();
    while let Some(event) = events.try_next().await? {
        let (WatchEvent::Added(map) | WatchEvent::Modified(map)) = event else { continue };
        if map.status.as_ref().and_then(|status| status.observed_generation) == map.metadata.generation {
            continue;
        }
        let outcome = |entry: &Entry| Outcome {
            address: entry.address,
            service_uid: entry.service.uid.clone(),
            digest: entry.digest.clone(),
            egress: entry.egress,
            over_share: false,
            unconfigured: false,
            failure: None,
        };
        let outcomes = map.spec.addresses.iter().map(outcome).collect_vec();
        let status =
            json!({"status": {"observedGeneration": map.metadata.generation, "addresses": outcomes}});
        maps.patch_status(&map.name_any(), &Default::default(), &Patch::Merge(status)).await?;
    }
    bail!("the watch of the fake agents has ended")
}
