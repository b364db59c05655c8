//! Gateways, and the Services that their controllers make for them.

use itertools::Itertools;
use jiff::Timestamp;
use mooring_api::{
    gateway::{self, GatewayStatus, Listener},
    keys::annotation,
};

use super::{Address, Index, Key, Link, Meta, Record, Row, Service, meta, word};

#[derive(PartialEq)]
pub(crate) struct Gateway {
    claim: Option<String>,
    /// The field in which it asks for an address without a claim.
    pub address_choice: Option<String>,
    pub listeners: Vec<Listener>,
    pub status: GatewayStatus,
}

impl Record for Gateway {
    type Object = gateway::Gateway;

    fn parse(mut gateway: gateway::Gateway) -> Self {
        let mut status = gateway.status.take().unwrap_or_default();
        // Traefik stamps every condition anew for each route, which would wake all the Gateway's attachments.
        let of_listeners = status.listeners.iter_mut().flat_map(|it| &mut it.conditions);
        for condition in of_listeners.chain(&mut status.conditions) {
            condition.last_transition_time.0 = Timestamp::UNIX_EPOCH;
        }
        Self {
            claim: word(meta::annotation(&gateway.metadata, annotation::CLAIM)),
            address_choice: gateway.address_choice(),
            listeners: gateway.spec.listeners,
            status,
        }
    }

    fn links(&self, meta: &Meta) -> Vec<Link> {
        self.claim.iter().map(|name| Link::Claim(meta.key.sibling(name))).collect()
    }
}

impl Row<Gateway> {
    /// The claim that the Gateway names.
    pub(crate) fn claim(&self) -> Option<Key> {
        self.claim.as_ref().map(|name| self.meta.key.sibling(name))
    }
}

impl Row<Service> {
    /// The name and UID of the Gateway that the Service says it was made for.
    pub(crate) fn made_for(&self) -> Option<(Key, &str)> {
        let owner = self.meta.maker().filter(|owner| gateway::Gateway::is_controller(owner))?;
        Some((self.meta.key.sibling(&owner.name), &owner.uid))
    }
}

impl Index {
    /// The Gateway that controls a Service. A label, or a namesake of another UID, proves nothing.
    pub(crate) fn gateway_of(&self, service: &Row<Service>) -> Option<&Row<Gateway>> {
        let (key, uid) = service.made_for()?;
        self.gateways.get(&key).filter(|gateway| gateway.meta.uid == uid)
    }

    /// The live LoadBalancer Services that a Gateway controls.
    pub(crate) fn services_of(&self, gateway: &Row<Gateway>) -> Vec<&Row<Service>> {
        let is_its =
            |service: &Row<Service>| service.made_for().is_some_and(|(key, _)| key == gateway.meta.key);
        let owned = self.services.linked(&Link::owner(&gateway.meta.uid));
        owned.filter(|service| service.is_live_load_balancer() && is_its(service)).collect()
    }

    /// The Service that a Gateway's addresses go to: its only one, or the one that has addresses already.
    pub(crate) fn service_of(&self, gateway: &Row<Gateway>) -> Option<&Row<Service>> {
        match self.services_of(gateway)[..] {
            [only] => Some(only),
            ref several => several.iter().copied().filter(|service| service.is_marked()).exactly_one().ok(),
        }
    }

    /// Whether `service` is the one that is to show the address.
    pub(crate) fn is_user(&self, address: &Address, service: &Row<Service>) -> bool {
        self.service_using(address).as_ref() == Some(&service.meta.key)
    }

    /// The Service that is to show an address: its user, or its user's if that is a Gateway.
    pub(crate) fn service_using(&self, address: &Address) -> Option<Key> {
        let user = address.user()?;
        if !address.is_for_gateway() {
            return Some(user);
        }
        Some(self.service_of(self.gateways.get(&user)?)?.meta.key.clone())
    }
}
