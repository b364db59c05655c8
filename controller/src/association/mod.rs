//! Gives a claim's addresses to the Service or Gateway that names it, for the classes of our provisioners.
//!
//! An address names its user before the user shows it, and until the user has stopped
//! showing it. So neither an attach nor a detach ever looks like a conflict.

pub(crate) mod address;
mod applicant;
mod auto_claim;
mod blank_pin;
pub(crate) mod claim;
pub(crate) mod gateway;
pub(crate) mod service;

use std::net::IpAddr;

pub(crate) use applicant::Applicant;
use itertools::Itertools;
use mooring_api::{Family, Reason};

use crate::{
    decision::{Context, Problem},
    index::{Address, Claim, Key, Link, Provisioner, Row, Service},
    ledger::claim::is_being_bound,
    neighbours::is_published,
    provisioners::is_placeholder,
};

/// A claim whose class one of our provisioners serves, with the addresses that it holds.
struct Holding<'a> {
    claim: &'a Row<Claim>,
    provisioner: Provisioner,
    addresses: Vec<(IpAddr, &'a Row<Address>)>,
    needs_no_family: bool,
}

impl<'a> Holding<'a> {
    fn of(cx: &Context<'a>, claim: &'a Row<Claim>) -> Option<Self> {
        let shown = claim.published().filter_map(|(key, ip)| Some((ip, cx.index.addresses.get(&key)?)));
        let mut addresses = shown
            .filter(|(_, address)| address.is_bound_to(claim))
            .sorted_by_key(|&(ip, _)| ip)
            .collect_vec();
        let provisioner = if addresses.is_empty() {
            Provisioner::of(cx, cx.index.classes.get(&claim.class()?)?)?
        } else {
            addresses.iter().find_map(|(_, address)| Provisioner::of_address(cx, address))?
        };
        addresses.retain(|(_, address)| Provisioner::of_address(cx, address) == Some(provisioner));
        let mut classes = addresses.iter().filter_map(|(_, address)| cx.index.classes.get(&address.class));
        let needs_no_family = classes.any(|class| class.needs_no_family());
        Some(Self { claim, provisioner, addresses, needs_no_family })
    }

    /// The addresses that suit the Service's families.
    fn offered(&self, service: &Service) -> impl Iterator<Item = (IpAddr, &'a Row<Address>)> {
        let suits = |family| match self.needs_no_family {
            true => self.claim.family.families().contains(&family),
            false => service.families.contains(&family),
        };
        self.addresses
            .iter()
            .copied()
            .filter(move |(ip, address)| suits(Family::of(*ip)) && !address.is_lost())
    }

    fn is_used_by(&self, cx: &Context, service: &Row<Service>) -> bool {
        self.addresses.iter().any(|(_, address)| cx.index.is_user(address, service))
    }

    fn applicants(&self, cx: &Context<'a>) -> Vec<Applicant<'a>> {
        Applicant::naming(cx, &self.claim.meta.key)
    }

    /// Who has the addresses, and on which Service: the one that has them already, else the oldest that may.
    fn user(&self, cx: &Context<'a>) -> Option<(Applicant<'a>, &'a Row<Service>)> {
        let fit = self.applicants(cx).into_iter().filter_map(|it| Some((it, self.check(cx, it).ok()?)));
        fit.min_by_key(|(applicant, service)| (!self.is_used_by(cx, service), applicant.meta().seniority()))
    }

    /// The Service through which an applicant has the addresses, or why it does not have them.
    fn allow(
        &self,
        cx: &Context<'a>,
        applicant: Applicant<'a>,
        user: Option<Applicant>,
    ) -> Result<&'a Row<Service>, Problem> {
        let service = self.check(cx, applicant)?;
        match user.filter(|user| user.meta().uid != applicant.meta().uid) {
            Some(user) => Err(Problem::new(
                Reason::AssociationRejected,
                format!("{user} uses the claim; detach it first"),
            )),
            None => Ok(service),
        }
    }

    fn check(&self, cx: &Context<'a>, applicant: Applicant<'a>) -> Result<&'a Row<Service>, Problem> {
        let service = applicant.service(cx)?;
        let rejected = |message: String| Err(Problem::new(Reason::AssociationRejected, message));
        // Trouble with the class, or with a claim's other address, does not take away one that works.
        let is_established = self.is_used_by(cx, service);
        let has_offer = self.offered(service).next().is_some();
        if self.claim.meta.deleting || !(self.claim.is_bound() || is_established && has_offer) {
            let message =
                format!("claim {} is not Bound; its conditions say why", self.claim.meta.key.name());
            return Err(Problem::new(Reason::ClaimNotBound, message));
        }
        if !service.is_load_balancer {
            return rejected("only a Service of type LoadBalancer can use a claim; change its type".into());
        }
        if !has_offer {
            let families = service.families.iter().join(" or ");
            let fix = applicant.advise("change the Service's ipFamilies");
            return rejected(format!("the claim has no {families} address; {fix}"));
        }
        for class in self.offered(service).filter_map(|(_, address)| cx.index.classes.get(&address.class)) {
            let name = &class.meta.key;
            let wanted = &class.status.load_balancer_class;
            if !class.is_accepted() && !is_established {
                return rejected(format!(
                    "class {name} is not accepted; an admin can read why in its status"
                ));
            }
            if class.delivery.is_routed() && !cx.settings.is_delegated(service) {
                return rejected(format!(
                    "class {name} is routed, so its addresses go to one workload and cannot be load-balanced; \
                     give the attachment a method, or use another class"
                ));
            }
            if !(class.suits(service) || is_established && class.keeps(service)) {
                let wanted = if wanted.is_empty() {
                    "no loadBalancerClass".into()
                } else {
                    format!("loadBalancerClass: {wanted}")
                };
                let fix = applicant.advise("recreate the Service so");
                return rejected(format!("class {name} serves Services with {wanted}; {fix}"));
            }
        }
        match stray_endpoint(cx, service) {
            Some(ip) => rejected(format!(
                "its EndpointSlices list {ip}, which is not a pod of this namespace; remove that"
            )),
            None => Ok(service),
        }
    }
}

/// The claim that an applicant has won, and its Service. Returns `None` if the claim is another
/// provisioner's, or is about to be bound.
fn apply<'a>(
    cx: &Context<'a>,
    applicant: Applicant<'a>,
    key: &Key,
) -> Result<Option<(Holding<'a>, &'a Row<Service>)>, Problem> {
    let claim = cx.index.claims.get(key).ok_or_else(|| {
        let message = format!(
            "there is no IPAddressClaim {:?} in this namespace; create it, or fix the annotation",
            key.name()
        );
        Problem::new(Reason::ClaimNotFound, message)
    })?;
    let Some(holding) = Holding::of(cx, claim) else {
        let has_class = claim.class().is_some_and(|class| cx.index.classes.get(&class).is_some());
        let message = format!("claim {} has no class; its conditions say why", key.name());
        return if has_class || claim.status.phase.is_none() {
            Ok(None)
        } else {
            Err(Problem::new(Reason::ClaimNotBound, message))
        };
    };
    match holding.allow(cx, applicant, holding.user(cx).map(|(user, _)| user)) {
        Err(problem) if problem.reason == Reason::ClaimNotBound && is_being_bound(cx, claim) => Ok(None),
        outcome => outcome.map(|service| Some((holding, service))),
    }
}

/// The addresses to serve for a Service: those that it shows, unless the built-in provisioner has given
/// it some. k3s's ServiceLB blanks the ingress of a Service of any class whenever its endpoints change,
/// and the moment until that is put right must not end connections.
pub(crate) fn addresses(cx: &Context, service: &Row<Service>) -> Vec<IpAddr> {
    let claim = service.is_marked().then(|| Applicant::of(cx, service).claim()).flatten();
    let holding = claim.and_then(|key| Holding::of(cx, cx.index.claims.get(&key)?));
    let built_in = holding.iter().filter(|holding| holding.provisioner == Provisioner::BuiltIn);
    let granted = built_in
        .flat_map(|holding| holding.offered(service))
        .filter(|(_, address)| cx.index.is_user(address, service) && is_published(cx, address, service))
        .map(|(ip, _)| ip)
        .collect_vec();
    if granted.is_empty() { service.ingress.clone() } else { granted }
}

/// An endpoint through which kube-proxy would send a public address's traffic to a node or another's pod.
fn stray_endpoint(cx: &Context, service: &Row<Service>) -> Option<IpAddr> {
    if cx.settings.is_delegated(service) {
        return None;
    }
    cx.index.written_endpoints(service).find(|&ip| {
        let mut pods = cx.index.pods.linked(&Link::Ip(ip)).peekable();
        match pods.peek() {
            Some(_) => pods.any(|pod| pod.meta.key.namespace() != service.meta.key.namespace()),
            None => ip.is_unspecified() || cx.is_internal(ip),
        }
    })
}

/// The Services that show a claimed address which is not theirs. kube-proxy serves one that is being deleted too.
fn offenders<'a>(cx: &Context<'a>, address: &Address, ip: IpAddr) -> Vec<&'a Row<Service>> {
    let services = &cx.index.services;
    let user = cx.index.service_using(address);
    // A marked Service's ingress is corrected, not reported.
    let showing =
        services.linked(&Link::Ip(ip)).filter(|service| !service.is_marked() && !is_placeholder(cx, service));
    // An attachment's Service is pinned from the start, so an allocator may be ahead of us.
    let showing = showing.filter(|service| !service.is_rendered() || service.claim() != address.claim);
    showing
        .chain(services.linked(&Link::ExternalIp(ip)))
        .filter(|service| address.claim.is_some() && user.as_ref() != Some(&service.meta.key))
        .unique_by(|service| &service.meta.key)
        .collect()
}
