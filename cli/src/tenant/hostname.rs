//! `attach --hostname`: publishes an application through a shared Gateway.

use anyhow::{Context, Result, bail, ensure};
use clap::{
    builder::{PossibleValuesParser, TypedValueParser},
    value_parser,
};
use kube::ResourceExt;
use mooring_api::{
    attachment::{EndpointAttachment, EndpointAttachmentSpec, GatewayProtocol, GatewayRef, OnGateway},
    hostname::Hostname,
};

use super::{
    endpoint::{Target, title},
    settings,
};
use crate::{
    change::{Action, Step},
    cluster,
    holding::{Holding, Inventory},
    selector::{Part, Selector},
};

/// The options of `attach` that need an address of its own.
const FOR_ADDRESSES: [&str; 12] = [
    "ports",
    "whole_ip",
    "load_balance",
    "source_ranges",
    "no_ping",
    "egress",
    "egress_for",
    "no_egress_for",
    "failover",
    "new",
    "class",
    "family",
];

// Each lists its conflicts, because clap waives `requires` when the required option would conflict.
#[derive(clap::Args)]
pub(super) struct Publication {
    /// Publish it under this DNS name on a shared Gateway, with no address of its own
    #[arg(long, value_parser = hostname, value_name = "NAME", conflicts_with_all = FOR_ADDRESSES)]
    pub(super) hostname: Option<Hostname>,
    /// With --hostname: http, the default, ends TLS at the Gateway, tls passes it through, and tcp takes a whole port
    #[arg(long, ignore_case = true, value_parser = protocol())]
    #[arg(requires = "hostname", conflicts_with_all = FOR_ADDRESSES)]
    protocol: Option<GatewayProtocol>,
    /// With --hostname: the Gateway, if not the namespace's default one
    #[arg(long, value_parser = gateway, value_name = "[NAMESPACE/]NAME")]
    #[arg(requires = "hostname", conflicts_with_all = FOR_ADDRESSES)]
    gateway: Option<GatewayRef>,
    /// With --hostname: the Gateway's port, where several would do
    #[arg(long, value_parser = value_parser!(u16).range(1..), value_name = "PORT")]
    #[arg(requires = "hostname", conflicts_with_all = FOR_ADDRESSES)]
    gateway_port: Option<u16>,
    /// With --hostname: the application's port, if not its only one, 80 for http, 443 for tls, or the Gateway's for tcp
    #[arg(long, value_parser = value_parser!(u16).range(1..), value_name = "PORT")]
    #[arg(requires = "hostname", conflicts_with_all = FOR_ADDRESSES)]
    target_port: Option<u16>,
    /// With --hostname: serve the rules of this HTTPRoute of the application
    #[arg(long, value_parser = cluster::name, value_name = "NAME", conflicts_with_all = ["service", "target_port"])]
    #[arg(requires = "hostname", conflicts_with_all = FOR_ADDRESSES)]
    route: Option<String>,
}

fn hostname(text: &str) -> Result<Hostname, String> {
    let hostname = text.parse::<Hostname>().map_err(|error| error.to_string())?;
    let is_name = matches!(hostname.to_string().parse(), Ok(Selector::Name(..)));
    is_name.then_some(hostname).ok_or("write a DNS name such as shop.example.org, and no address".into())
}

fn protocol() -> impl TypedValueParser<Value = GatewayProtocol> {
    let tls = clap::builder::PossibleValue::new("tls").alias("TLSPassthrough");
    PossibleValuesParser::new(["http".into(), tls, "tcp".into()]).try_map(|word| {
        if word.eq_ignore_ascii_case("tls") { Ok(GatewayProtocol::TlsPassthrough) } else { word.parse() }
    })
}

fn gateway(text: &str) -> Result<GatewayRef, String> {
    let (namespace, name) = text.split_once('/').map_or((None, text), |(first, name)| (Some(first), name));
    Ok(GatewayRef { namespace: namespace.map(cluster::name).transpose()?, name: cluster::name(name)? })
}

impl Publication {
    pub(super) fn spec(
        &self,
        hostname: &Hostname,
        target: &Target,
        inventory: &Inventory,
    ) -> Result<EndpointAttachmentSpec> {
        let protocol = self.protocol.unwrap_or(GatewayProtocol::Http);
        let asked = OnGateway {
            hostname: hostname.to_string(),
            protocol,
            gateway_ref: self.gateway.clone(),
            port: self.gateway_port,
            target_port: self.target_port,
        };
        let bare = match &self.route {
            Some(_) if protocol != GatewayProtocol::Http => {
                bail!("--route names an HTTPRoute; leave out --protocol")
            }
            Some(route) => target.spec_of_route(route, inventory)?,
            None => target.find(inventory)?.bare_spec(),
        };
        Ok(EndpointAttachmentSpec { gateway: Some(asked), ..bare })
    }
}

/// The name of the attachment to write, and that attachment if it exists. With no name given it is the one
/// that has the hostname, or else is called after it.
pub(super) fn choose<'a>(
    given: Option<&Selector>,
    hostname: &Hostname,
    inventory: &'a Inventory,
) -> Result<(String, Option<&'a EndpointAttachment>)> {
    let name = match given {
        None => hostname.to_string(),
        Some(Selector::Name(None | Some(Part::Attachment), name)) => name.clone(),
        Some(other) => bail!("a hostname shares its Gateway's address; leave out {other}, or give a name"),
    };
    if let Some(named) =
        inventory.attachments.iter().find(|it| it.name_any() == name && it.spec.gateway.is_some())
    {
        return Ok((name, Some(named)));
    }
    let selector = Selector::Name(None, name.clone());
    let holdings = inventory.holdings();
    let meant: Vec<&Holding> = holdings.iter().filter(|it| it.answers_to(&selector)).collect();
    match meant[..] {
        [] => Ok((name, None)),
        [only @ &Holding { attachment: Some(present), .. }] if only.hostname().is_some() => {
            Ok((present.name_any(), Some(present)))
        }
        [first, ..] => bail!(
            "{name} means {} already; give this attachment another name, as in `attach NAME --hostname`",
            first.title()
        ),
    }
}

/// The same command again changes nothing, and another must say that it means to.
pub(super) fn amend(
    present: &EndpointAttachment,
    mut wanted: EndpointAttachmentSpec,
    overwrite: bool,
) -> Result<Vec<Step>> {
    let name = present.name_any();
    let both = present.spec.gateway.as_ref().zip(wanted.gateway.as_mut());
    let (old, new) = both.with_context(|| format!("{name} has an address of its own"))?;
    // A change of the application's port must not move the hostname to another Gateway.
    new.gateway_ref = new.gateway_ref.take().or(old.gateway_ref.clone());
    new.port = new.port.or(old.port);
    let has_moved = (&new.gateway_ref, new.port) != (&old.gateway_ref, old.port);
    let fixed = if old.hostname.parse::<Hostname>() != new.hostname.parse() {
        Some(format!("the hostname {}", old.hostname))
    } else if present.spec.application_ref != wanted.application_ref {
        Some(format!("the application {}", title(&present.spec.application_ref)))
    } else if old.protocol != new.protocol {
        Some(format!("the protocol {}", old.protocol))
    } else {
        (old.protocol == GatewayProtocol::Tcp && has_moved).then(|| "another Gateway or port".into())
    };
    if let Some(fixed) = fixed {
        bail!(
            "attachment {name} has {fixed}, which cannot change; detach it first, or make another with \
             `attach NAME --hostname`"
        );
    }
    new.hostname = old.hostname.clone();
    if wanted == present.spec {
        return Ok(Vec::new());
    }
    ensure!(overwrite, "{name} is attached with other settings; add --overwrite to replace them");
    Ok(vec![Step::new(Action::Patch(settings::patch(&present.spec, &wanted)), present)])
}

/// What is left for the tenant to do, once a Gateway has admitted the hostname.
pub(super) fn dns_advice(holding: &Holding) -> Option<String> {
    let hostname = holding.hostname()?;
    let gateway = holding.attachment?.status.as_ref()?.gateway.as_ref()?;
    Some(match &gateway.addresses[..] {
        [] => format!("The Gateway shows no address; ask its admin where {hostname} should point."),
        addresses => format!("In DNS, point {hostname} at {}.", addresses.join(" and ")),
    })
}
