//! A VM with a public address in each family.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use lab::{
    Guest, Lab,
    network::addresses::Dual,
    traffic::{Flow, Server, Transport},
};
use mooring_api::{Family, class::Delivery, routed::Allocation};
use serde_json::{Value, json};

pub(super) const PORT: u16 = 80;
/// Many full segments.
pub(super) const BYTES: usize = 100_000;

pub(super) fn class_of(delivery: Delivery) -> &'static str {
    match delivery {
        Delivery::Translated => "translated",
        Delivery::Routed => "routed",
    }
}

pub(super) struct Vm {
    guest: Guest,
    /// What the outside calls. Of a routed prefix, the address that the guest has made itself.
    pub(super) public: Dual<IpAddr>,
    /// What the guest's sockets bind.
    own: Dual<IpAddr>,
    attachments: [Value; 2],
    _servers: [Server; 2],
}

impl Vm {
    pub(super) async fn start(lab: &Lab, delivery: Delivery, node: &str) -> Result<Self> {
        let class = class_of(delivery);
        let guest = lab.bridged_vm(&format!("shop/{class}-{node}"), node).await?;
        let attach = async |family: Family| {
            let name = format!("{}-{family}", guest.name).to_lowercase();
            let wanted = json!({"method": "WholeIP", "family": family, "className": class});
            lab.admin.attach(&guest, &name, wanted).await
        };
        let attachments = [attach(Family::IPv4).await?, attach(Family::IPv6).await?];
        let v4 = lab.admin.attached(&attachments[0]).await?;
        let v6 = lab.admin.attached(&attachments[1]).await?;
        let (public, own) = match delivery {
            Delivery::Translated => (Dual { v4, v6 }, guest.addresses),
            Delivery::Routed => {
                guest.hold(v4)?;
                let prefix = Allocation::new(v6, Some(64)).net();
                let held = Dual { v4, v6: guest.autoconfigures(prefix).await?.ip };
                (held, held)
            }
        };
        let _servers = [guest.at(own.v4).serve(&[PORT])?, guest.at(own.v6).serve(&[PORT])?];
        Ok(Self { guest, public, own, attachments, _servers })
    }

    pub(super) fn name(&self) -> &str {
        self.guest.name()
    }

    /// Checks calls from and to the client, and returns the TCP connections.
    pub(super) async fn talks_to_the_outside(&self, lab: &Lab) -> Result<Vec<Flow>> {
        let mut connections = Vec::new();
        for family in Family::ALL {
            let to = (self.public.of(family), PORT);
            connections.push(lab.reaches(to, self.name()).await?);
            lab.call(Transport::Udp, to, self.name()).await?;
            connections.push(self.call(lab.client_end(family).ip, lab.client().name()).await?);
        }
        for connection in &mut connections {
            connection.echo(BYTES).await?;
        }
        Ok(connections)
    }

    pub(super) async fn calls(&self, other: &Self) -> Result<()> {
        for address in other.public.both() {
            self.call(address, other.name()).await?.echo(BYTES).await?;
        }
        Ok(())
    }

    /// Returns the addresses that it had.
    pub(super) async fn detach(self, lab: &Lab) -> Result<[IpAddr; 2]> {
        for attachment in &self.attachments {
            lab.admin.delete(attachment).await?;
        }
        Ok(self.public.both())
    }

    /// `host` must answer, and see this VM's public address.
    async fn call(&self, to: IpAddr, host: &str) -> Result<Flow> {
        let family = Family::of(to);
        let flow = self.guest.at(self.own.of(family)).call(Transport::Tcp, (to, PORT)).await?;
        let is_right = flow.seen.host == host && flow.seen.peer.ip() == self.public.of(family);
        ensure!(is_right, "{} called {to} of {host}, and was told {:?}", self.name(), flow.seen);
        Ok(flow)
    }
}
