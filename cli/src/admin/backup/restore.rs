//! Makes what a backup has and the cluster lacks, provided that the two do not disagree.

use std::{
    collections::{HashMap, HashSet},
    io::Read,
    net::IpAddr,
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use kube::ResourceExt;
use mooring_api::{
    Family,
    address::{AddressPhase, IPAddress},
    claim::IPAddressClaim,
    keys::{annotation, label},
    record,
    routed::Allocation,
};
use serde_json::json;

use super::file::{File, Ledger, title};
use crate::{
    admin::{count, path},
    change::{self, Action, Step, Writing},
    cluster::{Answer, Cluster, Kind},
    holding::if_installed,
    output::{self, Output},
    progress::{self, Obstacle},
};

const REFUSED: &str = "the backup is refused, and nothing was changed";
/// How many disagreements an error lists.
const LISTED: usize = 10;

#[derive(clap::Args)]
pub(crate) struct Restore {
    /// What `backup` wrote, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    writing: Writing,
}

impl Restore {
    pub(crate) async fn run(self, cluster: &Cluster, output: Output) -> Result<()> {
        let bytes = self.read().with_context(|| format!("cannot read {}", self.file.display()))?;
        let mut backup = File::read(&bytes).context(REFUSED)?;
        if let Some(namespace) = &cluster.chosen_namespace {
            backup.keep_only(namespace)?;
        }
        let (classes, addresses, claims, attachments) =
            tokio::try_join!(cluster.list(), cluster.list(), cluster.list(), async {
                if_installed(cluster.list().await)
            })?;
        let held = backup.held();
        let present = Ledger { classes, addresses, claims, attachments };
        backup.drop_claims_minted_again(&present);
        let steps = plan(&backup, &present).context(REFUSED)?;
        change::dry_run_on_server(cluster, &steps).await.context(REFUSED)?;
        if self.writing.is_dry_run() {
            return change::print(&steps, output);
        }
        // One namespace's quota must not keep the others waiting.
        let mut failures = Vec::new();
        for step in &steps {
            let outcome = change::apply(cluster, std::slice::from_ref(step)).await;
            match outcome {
                Err(error) if error.is::<Answer>() => {
                    failures.push(format!("{}: {}", step.full_title(), error.root_cause()))
                }
                other => other.context("the restore stopped; the same command goes on from there")?,
            }
        }
        ensure!(
            failures.is_empty(),
            "all is restored but {}; fix that and run the same command again: {}",
            count(failures.len(), "object"),
            failures.iter().take(LISTED).join("; ")
        );

        progress::wait("the restore", self.writing.timeout, async || {
            let claims: Vec<IPAddressClaim> = cluster.list().await?;
            let shown = claims.iter().flat_map(|claim| {
                let entries = claim.status.iter().flat_map(|status| &status.addresses);
                entries.filter_map(|entry| Some((entry.address.parse().ok()?, claim.namespace()?)))
            });
            let shown: HashSet<(Allocation, String)> = shown.collect();
            let missing = held.iter().find(|it| !shown.contains(it));
            Ok(missing
                .map(|(ip, namespace)| Obstacle::pending(format!("no claim of {namespace} has {ip} yet"))))
        })
        .await?;
        let said = format!("Restored {}.", count(steps.len(), "object"));
        output.show(&json!({ "restored": steps.iter().map(Step::full_title).collect_vec() }), || {
            output::line(&said)
        })
    }

    fn read(&self) -> std::io::Result<Vec<u8>> {
        if self.file.as_os_str() != "-" {
            return std::fs::read(&self.file);
        }
        let mut bytes = Vec::new();
        std::io::stdin().read_to_end(&mut bytes).map(|_| bytes)
    }
}

/// Of sorted addresses and prefixes, a neighbour of `own` that holds it or lies in it.
fn overlapping(in_order: &[Allocation], own: Allocation) -> Option<Allocation> {
    let (before, after) = in_order.split_at(in_order.partition_point(|other| *other < own));
    before
        .last()
        .into_iter()
        .chain(after.first())
        .copied()
        .find(|&other| other.holds(own) || own.holds(other))
}

impl Ledger {
    /// Each address that names a claim which records it, with that claim's namespace.
    fn held(&self) -> Vec<(Allocation, String)> {
        let claims: HashMap<_, _> = self.claims.iter().map(|claim| (path(claim), claim)).collect();
        let held = |address: &IPAddress| {
            let held = address.allocation()?;
            let holder = address.spec.claim_ref.as_ref()?;
            let claim = claims.get(&format!("{}/{}", holder.namespace, holder.name))?;
            record::read(&claim.metadata).contains(&held.first()).then(|| (held, holder.namespace.clone()))
        };
        self.addresses.iter().filter_map(held).collect()
    }

    /// An attachment that has minted another claim for the same addresses needs no second one.
    fn drop_claims_minted_again(&mut self, cluster: &Self) {
        let identity = |claim: &IPAddressClaim| {
            let attachment = claim.labels().get(label::ATTACHMENT)?.clone();
            Some((claim.namespace(), attachment, record::read(&claim.metadata)))
        };
        let present: HashMap<_, _> =
            cluster.claims.iter().filter_map(|it| Some((identity(it)?, it.name_any()))).collect();
        self.claims.retain(|claim| {
            identity(claim).and_then(|it| present.get(&it)).is_none_or(|name| *name == claim.name_any())
        });
    }

    /// Keeps one namespace's objects, and the classes of its addresses.
    fn keep_only(&mut self, namespace: &str) -> Result<()> {
        self.addresses
            .retain(|it| it.spec.claim_ref.as_ref().is_some_and(|claim| claim.namespace == namespace));
        self.classes.retain(|class| self.addresses.iter().any(|it| it.spec.class_name == class.name_any()));
        self.claims.retain(|it| it.metadata.namespace.as_deref() == Some(namespace));
        self.attachments.retain(|it| it.metadata.namespace.as_deref() == Some(namespace));
        let kept = self.addresses.len() + self.claims.len() + self.attachments.len();
        ensure!(kept > 0, "the backup has nothing of namespace {namespace}; check --namespace");
        Ok(())
    }
}

fn by_title<K: Kind>(objects: &[K]) -> HashMap<String, &K> {
    objects.iter().map(|object| (title(object), object)).collect()
}

/// The writes so far, and where the backup and the cluster disagree.
#[derive(Default)]
struct Comparison {
    steps: Vec<Step>,
    conflicts: Vec<String>,
}

impl Comparison {
    /// Creates the objects that are not present. `differs` says why one that is cannot stand for the saved one.
    fn add<K: Kind + serde::Serialize>(
        &mut self,
        saved: &[K],
        present: &[K],
        differs: fn(&K, &K) -> Option<String>,
    ) {
        let present = by_title(present);
        for object in saved {
            match present.get(&title(object)) {
                None => self.steps.push(Step::new(Action::Create, object)),
                Some(&present) => {
                    self.conflicts
                        .extend(differs(object, present).map(|why| format!("{} {why}", title(object))));
                    // One that was made again from its manifest would take any address.
                    let had = record::read(object.meta());
                    if !had.is_empty() && record::read(present.meta()).is_empty() {
                        let annotations = json!({ annotation::ADDRESSES: record::write(path(object), &had) });
                        let patch = json!({ "metadata": { "annotations": annotations } });
                        self.steps.push(Step::new(Action::Patch(patch), present));
                    }
                }
            }
        }
    }

    fn add_addresses(&mut self, backup: &Ledger, cluster: &Ledger) {
        let ip_of = |address: &IPAddress| address.allocation().map(Allocation::first);
        let by_ip: HashMap<IpAddr, _> =
            cluster.addresses.iter().filter_map(|it| Some((ip_of(it)?, it))).collect();
        let by_name = by_title(&cluster.addresses);
        let in_order = cluster.addresses.iter().filter_map(IPAddress::allocation).sorted().collect_vec();
        let recorded = backup
            .claims
            .iter()
            .flat_map(|claim| record::read(&claim.metadata).into_iter().map(|ip| (ip, path(claim))));
        let recorded: HashSet<_> = recorded.collect();
        for saved in &backup.addresses {
            let name = title(saved);
            let ip = ip_of(saved);
            let Some(&present) = by_name.get(&name).or_else(|| by_ip.get(&ip?)) else {
                match saved.allocation().and_then(|own| overlapping(&in_order, own)) {
                    Some(other) => self.conflicts.push(format!("{name} overlaps {other} here")),
                    None => self.steps.push(Step::new(Action::Create, saved)),
                }
                continue;
            };
            if present.allocation() != saved.allocation() {
                self.conflicts.push(format!("{name} stands for {} here", present.spec.address));
                continue;
            }
            // What has become of an address that no claim held is no concern of the backup's.
            let holder =
                saved.spec.claim_ref.as_ref().map(|it| (it, format!("{}/{}", it.namespace, it.name)));
            let is_held =
                |(_, claim): &(_, String)| ip.is_some_and(|ip| recorded.contains(&(ip, claim.clone())));
            let Some((holder, claim)) = holder.filter(is_held) else { continue };
            let is_released =
                present.status.as_ref().is_some_and(|it| it.phase == Some(AddressPhase::Released));
            match &present.spec.claim_ref {
                _ if present.metadata.deletion_timestamp.is_some() && is_released => {
                    self.conflicts.push(format!("{name} is being deleted; wait until it has gone"));
                }
                None => {
                    let metadata = json!({ "resourceVersion": present.resource_version() });
                    let patch = json!({ "metadata": metadata, "spec": { "claimRef": holder } });
                    self.steps.push(Step::new(Action::Patch(patch), present));
                }
                Some(now)
                    if now.namespace == holder.namespace && (now.name == holder.name || is_released) => {}
                Some(now) => self.conflicts.push(format!(
                    "{name} is claim {claim}'s in the backup, and claim {}/{}'s here",
                    now.namespace, now.name
                )),
            }
        }
    }
}

/// Addresses come first and classes last, so that no claim that is waiting is given another's meanwhile.
fn plan(backup: &Ledger, cluster: &Ledger) -> Result<Vec<Step>> {
    let mut comparison = Comparison::default();
    comparison.add_addresses(backup, cluster);
    comparison.add(&backup.claims, &cluster.claims, renumbered);
    comparison.add(&backup.attachments, &cluster.attachments, renumbered);
    comparison.add(&backup.classes, &cluster.classes, |saved, present| {
        let here = &present.spec.provisioner;
        (saved.spec.provisioner != *here).then(|| format!("has the provisioner {here} here"))
    });
    let Comparison { steps, conflicts } = comparison;
    ensure!(
        conflicts.is_empty(),
        "it disagrees with this cluster on {}: {}. Check --context, delete what is in the way, or choose one --namespace",
        count(conflicts.len(), "object"),
        conflicts.iter().take(LISTED).join("; ")
    );
    Ok(steps)
}

fn renumbered<K: Kind>(saved: &K, present: &K) -> Option<String> {
    if present.meta().deletion_timestamp.is_some() {
        return Some("is being deleted; wait until it has gone".into());
    }
    let mut pairs = record::read(saved.meta()).into_iter().cartesian_product(record::read(present.meta()));
    let (then, now) = pairs.find(|&(then, now)| Family::of(then) == Family::of(now) && then != now)?;
    Some(format!("has {then} in the backup, and {now} here"))
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;

    /// One claim, and one address with this holder.
    fn ledger(namespace: &str, ip: &str, holder: Option<&str>) -> Ledger {
        let claim_ref = holder.map(|namespace| json!({ "namespace": namespace, "name": "x", "uid": "old" }));
        let spec = json!({ "className": "public", "address": ip, "claimRef": claim_ref, "source": { "fromClass": {} } });
        let address =
            json!({ "metadata": { "name": IPAddress::name_for(ip.parse().unwrap()) }, "spec": spec });
        let metadata =
            json!({ "namespace": namespace, "name": "x", "annotations": { annotation::ADDRESSES: ip } });
        Ledger {
            addresses: vec![from_value(address).unwrap()],
            claims: vec![from_value(json!({ "metadata": metadata, "spec": {} })).unwrap()],
            ..Ledger::default()
        }
    }

    #[test]
    fn claims_made_again_are_told_their_addresses_before_a_class_can_serve_them() {
        let mut backup = ledger("a", "192.0.2.1", Some("a"));
        backup.classes.push(
            from_value(json!({ "metadata": { "name": "public" }, "spec": { "provisioner": "p" } })).unwrap(),
        );
        let mut cluster = Ledger { claims: backup.claims.clone(), ..Ledger::default() };
        cluster.claims[0].metadata.annotations = None;
        let steps = plan(&backup, &cluster).unwrap();
        let titles = steps.iter().map(Step::full_title).collect_vec();
        assert_eq!(titles, ["ipaddress/ip-192-0-2-1", "ipaddressclaim/x in a", "ipaddressclass/public"]);
        assert_eq!(
            steps[1].outcome().unwrap()["metadata"]["annotations"][annotation::ADDRESSES],
            "a/x=192.0.2.1"
        );
    }

    #[test]
    fn a_lost_claim_is_not_waited_for_and_one_minted_again_is_no_conflict() {
        assert_eq!(ledger("b", "192.0.2.1", Some("a")).held(), []);
        let [mut backup, mut cluster] = [(); 2].map(|()| ledger("a", "192.0.2.1", Some("a")));
        for ledger in [&mut backup, &mut cluster] {
            ledger.claims[0].labels_mut().insert(label::ATTACHMENT.into(), "web".into());
        }
        cluster.claims[0].metadata.name = Some("y".into());
        cluster.addresses[0].spec.claim_ref.as_mut().unwrap().name = "y".into();
        assert!(plan(&backup, &cluster).is_err() && backup.held().len() == 1);
        backup.drop_claims_minted_again(&cluster);
        assert!(plan(&backup, &cluster).unwrap().is_empty());
    }

    #[test]
    fn only_what_is_missing_is_written_and_nothing_is_taken_from_anyone() {
        let backup = ledger("a", "192.0.2.1", Some("a"));
        let titles = |cluster| plan(&backup, &cluster).unwrap().iter().map(Step::full_title).collect_vec();
        assert_eq!(titles(Ledger::default()), ["ipaddress/ip-192-0-2-1", "ipaddressclaim/x in a"]);
        assert_eq!(titles(ledger("a", "192.0.2.1", Some("a"))), [""; 0]);
        let freed = plan(&backup, &ledger("a", "192.0.2.1", None)).unwrap();
        assert_eq!(freed[0].outcome().unwrap()["spec"]["claimRef"]["namespace"], "a");

        for (cluster, words) in [
            (
                ledger("b", "192.0.2.1", Some("b")),
                "IPAddress ip-192-0-2-1 is claim a/x's in the backup, and claim b/x's",
            ),
            (
                ledger("a", "192.0.2.2", Some("a")),
                "IPAddressClaim a/x has 192.0.2.1 in the backup, and 192.0.2.2",
            ),
        ] {
            let error = plan(&backup, &cluster).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}
