//! Joins claims, attachments and Services into what a person calls "an address", and finds one by any of its names.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
};

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use k8s_openapi::{api::core::v1::Service, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{Resource, ResourceExt, api::ObjectMeta};
use mooring_api::{
    Reason,
    address::IPAddress,
    attachment::{ApplicationRef, EGRESS_PRIMARY, EndpointAttachment, PROGRAMMED},
    claim::{ASSOCIATED, IPAddressClaim},
    condition,
    gateway::Gateway,
    hostname::Hostname,
    keys::{annotation, label},
    range::parse_address,
    routed::Allocation,
};

use crate::{
    cluster::{self, Cluster, NotInstalled},
    progress::{self, Obstacle},
    selector::{Part, Selector},
};

/// The objects that tenants can read.
#[derive(Default)]
pub(crate) struct Inventory {
    pub(crate) claims: Vec<IPAddressClaim>,
    pub(crate) attachments: Vec<EndpointAttachment>,
    pub(crate) services: Vec<Service>,
    /// The plain VMs, pods and Services that a command's target may mean.
    pub(crate) plain: Vec<ApplicationRef>,
}

/// A kind whose stage is switched off has no objects.
pub(crate) fn if_installed<T>(listed: Result<Vec<T>>) -> Result<Vec<T>> {
    listed.or_else(|error| if error.is::<NotInstalled>() { Ok(Vec::new()) } else { Err(error) })
}

impl Inventory {
    /// Reads one namespace, or all.
    pub(crate) async fn read(cluster: &Cluster, namespace: Option<&str>) -> Result<Self> {
        let (claims, attachments, services) =
            tokio::join!(cluster.list_in(namespace), cluster.list_in(namespace), cluster.list_in(namespace));
        Ok(Self {
            claims: if_installed(claims)?,
            attachments: if_installed(attachments)?,
            services: services?,
            plain: Vec::new(),
        })
    }

    /// One for each attachment, each other Service with a claim or a delegated address, and each idle claim.
    pub(crate) fn holdings(&self) -> Vec<Holding<'_>> {
        let claims: HashMap<_, _> = self.claims.iter().map(|claim| (key(&claim.metadata), claim)).collect();
        let claim_named = |user: &ObjectMeta, name: &str| claims.get(&(key(user).0, name.into())).copied();
        let minted = self.claims.iter().into_group_map_by(|claim| attachment_of(&claim.metadata));
        let rendered = self.services.iter().into_group_map_by(|service| attachment_of(&service.metadata));

        let attached = self.attachments.iter().map(|attachment| {
            let owner = Some((key(&attachment.metadata).0, attachment.uid()));
            let status = attachment.status.as_ref();
            let claim = match attachment.spec.named_claim() {
                Some(name) => claim_named(&attachment.metadata, name),
                None => kept(minted.get(&owner), status.map(|status| &status.claim_name)),
            };
            let service = kept(rendered.get(&owner), status.map(|status| &status.service_name));
            Holding { claim, attachment: Some(attachment), service }
        });
        let by_address: HashMap<_, _> =
            self.claims.iter().flat_map(|claim| bound(claim).map(move |it| (it.first(), claim))).collect();
        let by_hand = rendered.get(&None).into_iter().flatten().filter_map(|&service| {
            // Tenants may be unable to read Gateways, so a Gateway's claim is found by what its Service was given.
            let given = shown(service)
                .into_iter()
                .filter(|_| gateway_of(service).is_some() && is_associated(service));
            let mut given = given.filter_map(|ip| by_address.get(&ip).copied());
            let claim = given
                .find(|claim| claim.namespace() == service.namespace())
                .or_else(|| claim_named(&service.metadata, &claim_name(service)?));
            let is_ours = claim.is_some() || claim_name(service).is_some() || is_delegated(service);
            is_ours.then_some(Holding { claim, attachment: None, service: Some(service) })
        });
        let mut holdings = attached.chain(by_hand).collect_vec();
        let used: HashSet<_> = holdings.iter().filter_map(|it| Some(key(&it.claim?.metadata))).collect();
        let idle = self.claims.iter().filter(|claim| !used.contains(&key(&claim.metadata)));
        holdings.extend(idle.map(|claim| Holding { claim: Some(claim), attachment: None, service: None }));
        holdings.sort_by_cached_key(|holding| key(holding.metadata()));
        holdings
    }

    /// The only holding that `selector` means in `namespace`.
    pub(crate) fn find(&self, selector: &Selector, namespace: &str) -> Result<Holding<'_>> {
        let holdings = self.holdings().into_iter().filter(|holding| key(holding.metadata()).0 == namespace);
        match holdings.filter(|holding| holding.answers_to(selector)).collect_vec()[..] {
            [only] => Ok(only),
            [] => bail!(
                "namespace {namespace} has no address {selector}; check --namespace, or see `kubectl mooring list`"
            ),
            ref several => {
                let titles = several.iter().map(Holding::title).join(" or ");
                bail!("{selector} could mean {titles}; name one of those")
            }
        }
    }
}

pub(crate) fn key(metadata: &ObjectMeta) -> (String, String) {
    (metadata.namespace.clone().unwrap_or_default(), metadata.name.clone().unwrap_or_default())
}

/// The namespace and UID of the attachment that made an object.
pub(crate) fn attachment_of(metadata: &ObjectMeta) -> Option<(String, Option<String>)> {
    let controller =
        metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true))?;
    (controller.kind == EndpointAttachment::kind(&()))
        .then(|| (key(metadata).0, Some(controller.uid.clone())))
}

/// Of an attachment's duplicates, the one that its status records, else the oldest.
fn kept<'a, K: ResourceExt>(owned: Option<&Vec<&'a K>>, recorded: Option<&String>) -> Option<&'a K> {
    owned?.iter().copied().min_by_key(|it| (it.meta().name.as_ref() != recorded, it.creation_timestamp()))
}

fn bound(claim: &IPAddressClaim) -> impl Iterator<Item = Allocation> {
    claim.status.iter().flat_map(|status| &status.addresses).filter_map(|it| it.address.parse().ok())
}

/// A minted claim has a generated name, and is known by that of the attachment which it has outlived.
pub(crate) fn known_as(claim: &IPAddressClaim) -> String {
    let kept = claim.annotations().get(annotation::NAME).and_then(|name| cluster::name(name).ok());
    kept.unwrap_or_else(|| claim.name_any())
}

/// The Gateway that a Service was made for.
pub(crate) fn gateway_of(service: &Service) -> Option<&OwnerReference> {
    service.owner_references().iter().find(|owner| Gateway::is_controller(owner))
}

/// Whether the controller has given the Service a claim's addresses.
fn is_associated(service: &Service) -> bool {
    condition::is_true(progress::service_conditions(service), ASSOCIATED)
}

pub(crate) fn claim_name(user: &impl ResourceExt) -> Option<String> {
    Some(user.annotations().get(annotation::CLAIM)?.trim().to_lowercase()).filter(|name| !name.is_empty())
}

pub(crate) fn is_load_balancer(service: &Service) -> bool {
    service.spec.as_ref().is_some_and(|spec| spec.type_.as_deref() == Some("LoadBalancer"))
}

/// Whether it parks an idle address of MetalLB or Cilium.
pub(crate) fn is_placeholder(service: &Service) -> bool {
    [label::METALLB_PLACEHOLDER, label::CILIUM_PLACEHOLDER]
        .iter()
        .any(|&key| service.labels().contains_key(key))
}

/// The proxy's name is a setting of the chart, so placement's condition on a Service counts too.
pub(crate) fn is_delegated(service: &Service) -> bool {
    let is_placed = condition::find(progress::service_conditions(service), PROGRAMMED).is_some();
    let proxy = service.labels().get(label::SERVICE_PROXY_NAME);
    is_load_balancer(service) && proxy.is_some_and(|name| name == "cozy-proxy" || is_placed)
}

/// The addresses in a Service's status.
pub(crate) fn shown(service: &Service) -> Vec<IpAddr> {
    let ingress = service.status.iter().flat_map(|status| &status.load_balancer).flat_map(|it| &it.ingress);
    ingress.flatten().filter_map(|entry| parse_address(entry.ip.as_ref()?).ok()).collect()
}

/// An address or a dual-stack pair with one use of it, or a hostname on a shared Gateway. At least one part is present.
#[derive(Clone, Copy)]
pub(crate) struct Holding<'a> {
    pub(crate) claim: Option<&'a IPAddressClaim>,
    pub(crate) attachment: Option<&'a EndpointAttachment>,
    pub(crate) service: Option<&'a Service>,
}

impl<'a> Holding<'a> {
    /// That of the object which the holding is known by.
    pub(crate) fn metadata(&self) -> &'a ObjectMeta {
        let known_by = self.attachment.map(Resource::meta).or(self.service.map(Resource::meta));
        known_by.or(self.claim.map(Resource::meta)).expect("a holding has a part")
    }

    /// The name of the Gateway that its Service was made for.
    pub(crate) fn gateway(&self) -> Option<&'a String> {
        self.service.and_then(gateway_of).map(|owner| &owner.name)
    }

    /// What it has in place of an address, if it is attached to a shared Gateway.
    pub(crate) fn hostname(&self) -> Option<Hostname> {
        self.attachment?.spec.gateway.as_ref()?.hostname.parse().ok()
    }

    /// Fails for a hostname, with this advice.
    pub(crate) fn check_has_address(&self, advice: &str) -> Result<()> {
        ensure!(
            self.hostname().is_none(),
            "{} is a hostname on a shared Gateway, and has no address of its own; {advice}",
            self.name()
        );
        Ok(())
    }

    pub(crate) fn name(&self) -> String {
        match *self {
            Self { claim: Some(claim), attachment: None, service: None } => known_as(claim),
            _ => self.own_name(),
        }
    }

    fn own_name(&self) -> String {
        self.gateway().cloned().unwrap_or_else(|| key(self.metadata()).1)
    }

    pub(crate) fn answers_to(&self, selector: &Selector) -> bool {
        let (wanted, name) = match selector {
            Selector::Address(address) => return self.around(*address).is_some(),
            Selector::Name(wanted, name) => (wanted, name),
        };
        if wanted.is_none()
            && (self.addresses().into_iter().any(|it| IPAddress::name_for(it.first()) == *name)
                || self.hostname().is_some_and(|it| it.to_string() == *name))
        {
            return true;
        }
        let parts = [
            (Part::Claim, self.claim.map(ResourceExt::name_any)),
            (Part::Claim, self.claim.map(known_as)),
            (Part::Attachment, self.attachment.map(ResourceExt::name_any)),
            (Part::Service, self.service.map(ResourceExt::name_any)),
            (Part::Gateway, self.gateway().cloned()),
        ];
        parts
            .into_iter()
            .any(|(part, its)| wanted.is_none_or(|wanted| wanted == part) && its.as_ref() == Some(name))
    }

    /// A selector that means this holding alone.
    pub(crate) fn title(&self) -> String {
        let part = match (self.attachment, self.service) {
            (Some(_), _) => Part::Attachment,
            (None, Some(_)) if self.gateway().is_some() => Part::Gateway,
            (None, Some(_)) => Part::Service,
            (None, None) => Part::Claim,
        };
        format!("{part}/{}", self.own_name())
    }

    /// IPv4 first.
    pub(crate) fn addresses(&self) -> Vec<Allocation> {
        let bound = self.claim.into_iter().flat_map(bound);
        // A Service shows a prefix by its first address.
        let shown = self.service.into_iter().flat_map(shown).map(Allocation::from);
        bound.chain(shown).unique_by(|it| it.first()).sorted().collect()
    }

    /// Its address or prefix that holds `part`.
    pub(crate) fn around(&self, part: Allocation) -> Option<Allocation> {
        self.addresses().into_iter().find(|it| it.holds(part))
    }

    /// Whether it is in use, and its guest holds the addresses itself.
    pub(crate) fn is_routed(&self) -> bool {
        let status = self.attachment.and_then(|attachment| attachment.status.as_ref());
        let egress =
            self.service.and_then(|it| condition::find(progress::service_conditions(it), EGRESS_PRIMARY));
        status.is_some_and(|status| status.delivery.is_routed())
            || egress.is_some_and(|said| said.reason.parse() == Ok(Reason::Routed))
    }

    /// Why the claim says that nothing uses it.
    pub(crate) fn association_obstacle(&self) -> Option<Obstacle> {
        progress::first_failing(&self.claim?.status.as_ref()?.conditions, &[ASSOCIATED], None)
    }

    /// What a claim that seems idle says of a Gateway that names it and shows none of its addresses.
    pub(crate) fn waiting_gateway(&self) -> Option<Obstacle> {
        let claim = self.claim.filter(|_| self.attachment.is_none() && self.service.is_none())?;
        let said = condition::find(&claim.status.as_ref()?.conditions, ASSOCIATED)?;
        let obstacle = Obstacle { reason: said.reason.clone(), message: said.message.clone() };
        said.message.contains("Gateway ").then_some(obstacle)
    }

    /// Fails if a Gateway names a claim that seems idle.
    pub(crate) fn check_no_gateway_waits(&self) -> Result<()> {
        let Some(said) = self.waiting_gateway() else { return Ok(()) };
        bail!("a Gateway names {}; remove its annotation {} first ({said})", self.title(), annotation::CLAIM)
    }

    /// The claim, if it would be deleted with the attachment.
    pub(crate) fn minted_claim(&self) -> Option<&'a IPAddressClaim> {
        let uid = self.attachment?.uid()?;
        self.claim.filter(|claim| claim.owner_references().iter().any(|owner| owner.uid == uid))
    }

    /// The cause nearest the root, since an attachment only says that its claim is pending.
    pub(crate) fn obstacle(&self) -> Option<Obstacle> {
        let of_claim = self.claim.and_then(progress::of_claim);
        of_claim
            .or(self.attachment.and_then(progress::of_attachment))
            .or(self.service.and_then(progress::of_service))
            .or(self.waiting_gateway())
    }
}
