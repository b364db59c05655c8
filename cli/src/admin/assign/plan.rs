//! The writes that give an address to a namespace, less those that have been made.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use mooring_api::{
    Family,
    address::{AddressPhase, BOUND, ClaimRef, IPAddress, IPAddressSpec, Source},
    claim::{ClaimFamily, IPAddressClaim, IPAddressClaimSpec},
    condition,
    keys::annotation,
    nat::NATNode,
    range::Range,
    routed::Allocation,
};
use serde_json::{Value, json};

use crate::{
    admin::{classes::Class, explain::shown_by, path},
    change::{Action, Step},
    holding,
};

/// How the annotations start that say something of one holder's time with an address.
const HOLDERS_ANNOTATIONS: &str = "ipaddress.local.sdn.cozystack.io/";
/// The fields of an IPAddress's spec that are the address's own.
const LASTING_FIELDS: [&str; 3] = ["address", "className", "source"];

pub(super) struct Request {
    pub(super) address: Allocation,
    pub(super) origin: Origin,
    pub(super) namespace: String,
    pub(super) name: Option<String>,
}

pub(super) enum Origin {
    Free { may_be_excluded: bool },
    Tenant { namespace: String, whole_claim: bool, force: bool },
}

#[derive(Default)]
pub(super) struct Ledger {
    pub(super) classes: Vec<Class>,
    pub(super) addresses: Vec<IPAddress>,
    /// Those of the namespaces that the request names.
    pub(super) claims: Vec<IPAddressClaim>,
    /// Read only for an assignment.
    pub(super) services: Vec<Service>,
    pub(super) nodes: Vec<NATNode>,
}

#[derive(Debug)]
pub(super) struct Plan {
    pub(super) steps: Vec<Step>,
    /// The names of the IPAddress and of its new claim.
    pub(super) address: String,
    pub(super) claim: String,
}

impl Ledger {
    pub(super) fn plan(&self, request: &Request) -> Result<Plan> {
        let present = self.find(request.address)?;
        let given = present.and_then(|it| it.spec.claim_ref.as_ref()).filter(|holder| {
            holder.namespace == request.namespace && (holder.uid.is_empty() || self.live(holder).is_some())
        });
        let name = match (given, &request.name) {
            (Some(holder), Some(name)) if holder.name != *name => {
                bail!("{} belongs to claim {}/{} already", request.address, holder.namespace, holder.name)
            }
            (Some(ClaimRef { name, .. }), _) | (None, Some(name)) => name.clone(),
            (None, None) => IPAddress::name_for(request.address.first()),
        };
        let planner = Planner {
            ledger: self,
            address: request.address,
            address_name: present.map_or(IPAddress::name_for(request.address.first()), ResourceExt::name_any),
            target: ClaimRef { namespace: request.namespace.clone(), name, uid: String::new() },
            is_given: given.is_some(),
        };
        let steps = match &request.origin {
            Origin::Free { may_be_excluded } => planner.assign(present, *may_be_excluded)?,
            Origin::Tenant { namespace, whole_claim, force } => {
                planner.transfer(present, namespace, *whole_claim, *force)?
            }
        };
        Ok(Plan { steps, address: planner.address_name, claim: planner.target.name })
    }

    /// The IPAddress of just this address or prefix.
    fn find(&self, wanted: Allocation) -> Result<Option<&IPAddress>> {
        let readable = self.addresses.iter().filter_map(|address| Some((address.allocation()?, address)));
        let overlapping = readable.filter(|&(it, _)| it.holds(wanted) || wanted.holds(it));
        match overlapping.min_by_key(|(_, address)| phase(address) == Some(AddressPhase::Pending)) {
            Some((other, address)) if other != wanted => {
                bail!(
                    "{wanted} overlaps {other}, which is IPAddress {}; name that, or another",
                    address.name_any()
                )
            }
            found => Ok(found.map(|(_, address)| address)),
        }
    }

    fn named(&self, claim: &ClaimRef) -> Option<&IPAddressClaim> {
        self.claims
            .iter()
            .find(|it| holding::key(&it.metadata) == (claim.namespace.clone(), claim.name.clone()))
    }

    fn live(&self, claim: &ClaimRef) -> Option<&IPAddressClaim> {
        self.named(claim)
            .filter(|it| it.uid().as_ref() == Some(&claim.uid) && it.metadata.deletion_timestamp.is_none())
    }

    fn class_of(&self, address: &IPAddress) -> Result<&Class> {
        let name = &address.spec.class_name;
        let class = self.classes.iter().find(|class| class.object.name_any() == *name);
        class.with_context(|| {
            format!("{}'s class {name} does not exist; create it first", address.spec.address)
        })
    }
}

struct Planner<'a> {
    ledger: &'a Ledger,
    address: Allocation,
    address_name: String,
    /// The new claim, with no UID.
    target: ClaimRef,
    /// Whether the IPAddress names it already.
    is_given: bool,
}

impl Planner<'_> {
    /// The address comes first, and is then kept for the claim.
    fn assign(&self, present: Option<&IPAddress>, may_be_excluded: bool) -> Result<Vec<Step>> {
        let address = self.address;
        let class = present.map_or_else(|| self.class_that_lists_it(), |it| self.ledger.class_of(it))?;
        let class_name = class.object.name_any();
        let claim = self.claim(&class_name, Family::of(address.first()).into())?;
        if self.is_given {
            return Ok(claim.into_iter().collect());
        }
        let holder = present.and_then(|it| it.spec.claim_ref.as_ref());
        if let Some(ClaimRef { namespace, name, .. }) =
            holder.filter(|it| it.namespace != self.target.namespace)
        {
            bail!(
                "{address} is kept for claim {namespace}/{name}; to take it from there, use transfer --from {namespace}"
            );
        }
        let is_excluded = class.excludes(address.first());
        ensure!(
            may_be_excluded || !is_excluded,
            "class {class_name} excludes {address}; if nothing else uses it, add --excluded"
        );
        self.check_no_service_has_it()?;
        self.check_nodes(address)?;
        let reservation = match present {
            None => {
                let spec = IPAddressSpec {
                    class_name,
                    address: address.to_string(),
                    reclaim_policy: class.object.spec.reclaim_policy,
                    claim_ref: Some(self.target.clone()),
                    source: Source::from_class(),
                    overrides: None,
                };
                Step::new(Action::Create, &IPAddress::new(&self.address_name, spec))
            }
            Some(present) => {
                if let Some(why) = restraint(present) {
                    bail!("{address} is {why}; end that first");
                }
                if phase(present) == Some(AddressPhase::Pending) && !is_excluded {
                    let said = present.status.as_ref().and_then(|it| condition::find(&it.conditions, BOUND));
                    bail!("{address} is not available: {}", said.map_or("it is Pending", |it| &it.message));
                }
                self.pre_bind(present, None)?
            }
        };
        Ok([reservation].into_iter().chain(claim).collect())
    }

    /// One write turns the address from the former claim to the new one, so it is never free. That
    /// write also notes the former claim, for as long as that is left to delete.
    fn transfer(
        &self,
        present: Option<&IPAddress>,
        from: &str,
        whole_claim: bool,
        force: bool,
    ) -> Result<Vec<Step>> {
        let address = self.address;
        let held = present.and_then(|it| Some((it, it.spec.claim_ref.as_ref()?)));
        let (present, holder) = held.with_context(|| format!("no namespace has {address}; use assign"))?;
        let former = match self.is_given {
            true => noted_claim(present),
            false => Some(holder.clone()),
        };
        if let Some(ClaimRef { namespace, name, .. }) = former.as_ref().filter(|it| it.namespace != from) {
            bail!(
                "{address} comes from claim {namespace}/{name}, and not from {from}; check the address and --from"
            );
        }
        let former = former.filter(|it| !it.uid.is_empty());
        let former_claim = former.as_ref().and_then(|it| self.ledger.live(it));
        let is_sibling = |it: &&IPAddress| {
            former.is_some() && it.spec.claim_ref == former && it.metadata.name != present.metadata.name
        };
        let sibling = self.ledger.addresses.iter().find(is_sibling);
        if let Some((claim, sibling)) = former_claim.zip(sibling).filter(|_| !whole_claim) {
            bail!(
                "claim {} also holds {}; add --whole-claim to transfer both",
                path(claim),
                sibling.spec.address
            );
        }
        let sibling = sibling.filter(|_| whole_claim);
        let family = if sibling.is_some() { ClaimFamily::Dual } else { Family::of(address.first()).into() };

        let mut steps = Vec::from_iter(self.claim(&present.spec.class_name, family)?);
        for (moving, note) in [(Some(present).filter(|_| !self.is_given), former.as_ref()), (sibling, None)] {
            let Some(moving) = moving else { continue };
            let owner = former_claim
                .and_then(|it| it.owner_references().iter().find(|it| it.controller == Some(true)));
            let in_use = owner.map(|owner| format!("in use by {} {from}/{}", owner.kind, owner.name));
            if let Some(why) = in_use.or(restraint(moving)).filter(|_| !force) {
                bail!("{} is {why}; end that first, or add --force", moving.spec.address);
            }
            self.check_nodes(moving.allocation().unwrap_or(address))?;
            steps.push(self.pre_bind(moving, note)?);
        }
        steps.extend(former_claim.map(|claim| Step::new(Action::Delete, claim)));
        if steps.is_empty() && former.is_some() {
            let done = json!({ "metadata": { "annotations": { annotation::FORMER_CLAIM: null } } });
            steps.push(Step::new(Action::Patch(done), present));
        }
        Ok(steps)
    }

    /// The step that makes the new claim, unless it exists.
    fn claim(&self, class: &str, family: ClaimFamily) -> Result<Option<Step>> {
        let ClaimRef { namespace, name, .. } = &self.target;
        // Naming an address keeps the provisioner from supplying another meanwhile.
        let spec =
            IPAddressClaimSpec { class_name: class.into(), family, address_name: self.address_name.clone() };
        let Some(present) = self.ledger.named(&self.target) else {
            let mut claim = IPAddressClaim::new(name, spec);
            claim.metadata.namespace = Some(namespace.clone());
            return Ok(Some(Step::new(Action::Create, &claim)));
        };
        ensure!(
            present.metadata.deletion_timestamp.is_none() && (self.is_given || present.spec == spec),
            "namespace {namespace} has another claim {name}; choose a different --name"
        );
        Ok(None)
    }

    /// Points the address at the new claim and wipes what was set for its last holder, if it is still as read.
    fn pre_bind(&self, address: &IPAddress, former: Option<&ClaimRef>) -> Result<Step> {
        let text = &address.spec.address;
        ensure!(
            address.metadata.deletion_timestamp.is_none(),
            "{text} is being deleted; assign it once it has gone"
        );
        ensure!(
            phase(address) != Some(AddressPhase::Lost),
            "{text} is Lost; see why with: kubectl mooring explain {text}"
        );
        let is_holders = |key: &&String| {
            *key == annotation::UID || key.starts_with(HOLDERS_ANNOTATIONS) && *key != annotation::ADDRESS_UID
        };
        let mut annotations = removal(address.annotations().keys().filter(is_holders));
        if let Some(former) = former {
            annotations[annotation::FORMER_CLAIM] = json!(former).to_string().into();
        }
        let old = json!(address.spec);
        let fields = old.as_object().into_iter().flat_map(|spec| spec.keys());
        let mut spec = removal(fields.filter(|field| !LASTING_FIELDS.contains(&field.as_str())));
        spec["reclaimPolicy"] = json!(self.ledger.class_of(address)?.object.spec.reclaim_policy);
        spec["claimRef"] =
            json!({ "namespace": self.target.namespace, "name": self.target.name, "uid": null });
        let metadata = json!({ "resourceVersion": address.resource_version(), "annotations": annotations });
        Ok(Step::new(Action::Patch(json!({ "metadata": metadata, "spec": spec })), address))
    }

    fn class_that_lists_it(&self) -> Result<&Class> {
        let (address, ip) = (self.address, self.address.first());
        let listing = self.ledger.classes.iter().filter(|class| class.holds(ip) || class.excludes(ip));
        let class = listing.min_by_key(|class| (class.obstacle().is_some(), !class.holds(ip)));
        let class =
            class.with_context(|| format!("no class's ranges hold {address}; add it to one first"))?;
        let name = class.object.name_any();
        if let Some(obstacle) = class.obstacle() {
            bail!("class {name} is not accepted: {}", obstacle.message);
        }
        ensure!(class.object.metadata.deletion_timestamp.is_none(), "class {name} is being deleted");
        let usual = class.allocation_around(ip);
        ensure!(usual == address, "class {name} gives out {usual} there; name that");
        ensure!(
            class.listed.iter().any(|block| block.gives(ip)),
            "{address} is the network, broadcast or router anycast address of a range; choose another"
        );
        Ok(class)
    }

    fn check_no_service_has_it(&self) -> Result<()> {
        let range = Range::from(self.address.net());
        for service in self.ledger.services.iter().filter(|it| !holding::is_placeholder(it)) {
            if let Some(ip) = shown_by(service).find(|&ip| range.contains(ip)) {
                bail!(
                    "Service {} has {ip}; take it from there, or reserve it for that Service with adopt",
                    path(service)
                );
            }
        }
        Ok(())
    }

    fn check_nodes(&self, address: Allocation) -> Result<()> {
        let is_part = |ip| address.net().contains(&ip);
        for (node, status) in
            self.ledger.nodes.iter().filter_map(|it| Some((it.name_any(), it.status.as_ref()?)))
        {
            if let Some(reserved) = status.reserved.iter().find(|it| is_part(it.address)) {
                bail!("{} is reserved on {node}: {}; choose another", reserved.address, reserved.reason);
            }
            let mut strangers = status.stranded.iter().filter(|it| it.namespace != self.target.namespace);
            if let Some(stranded) = strangers.find(|it| is_part(it.address)) {
                bail!("{node} still serves {address} for {}; see kubectl mooring doctor", stranded.namespace);
            }
        }
        Ok(())
    }
}

fn phase(address: &IPAddress) -> Option<AddressPhase> {
    address.status.as_ref()?.phase
}

/// What an admin should know of before the address changes hands.
fn restraint(address: &IPAddress) -> Option<String> {
    let user = address.status.as_ref().and_then(|status| status.associated_to.as_ref());
    let annotations = address.annotations();
    let hold = annotations.get(annotation::HELD).filter(|it| !it.trim().eq_ignore_ascii_case("false"));
    let restraints = [
        user.map(|user| format!("in use by {} {}/{}", user.kind, user.namespace, user.name)),
        annotations.get(annotation::SUSPENDED).map(|reason| format!("suspended ({reason})")),
        hold.map(|_| "held".into()),
    ];
    Some(restraints.into_iter().flatten().join(" and ")).filter(|text| !text.is_empty())
}

fn noted_claim(address: &IPAddress) -> Option<ClaimRef> {
    serde_json::from_str(address.annotations().get(annotation::FORMER_CLAIM)?).ok()
}

/// The merge patch that removes these members.
fn removal<'a>(names: impl Iterator<Item = &'a String>) -> Value {
    names.map(|name| (name, Value::Null)).collect()
}
