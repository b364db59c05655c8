//! The tenants' commands, under a tenant's role. Traffic is sent as soon as a command returns, with no retry.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use lab::{
    Guest, Lab,
    cluster::objects::{Edit, class, object},
    eventually,
    network::addresses::CLIENT,
    traffic::Transport,
};
use mooring_api::{Family, address::IPAddress, attachment::EndpointAttachment, claim::IPAddressClaim};
use serde_json::json;

use crate::plugin::Plugin;

struct Scene<'a> {
    lab: &'a Lab,
    tenant: Plugin,
    web: Guest,
    spare: Guest,
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tenant_manages_addresses_and_loses_none() -> Result<()> {
    let test = async |lab: &Lab| {
        let (web, spare) = (lab.vm("t/web", "node-1").await?, lab.vm("t/spare", "node-2").await?);
        let ends = [web.end(Family::IPv4), web.end(Family::IPv6), spare.end(Family::IPv4)];
        let _servers = ends.iter().map(|end| end.serve(&[80, 81])).collect::<Result<Vec<_>>>()?;
        let scene = Scene { lab, tenant: Plugin::of_tenant(lab, "t").await?, web, spare };
        scene.dry_run_prints_what_kubectl_can_apply().await.context("dry run")?;
        scene.traffic_flows_when_attach_returns().await.context("attach")?;
        scene.primary_changes_the_outbound_address().await.context("primary")?;
        scene.a_minted_address_survives_move_and_detach().await.context("move and detach")?;
        scene.a_refused_move_is_undone().await.context("refused move")?;
        scene.release_takes_only_what_is_idle().await.context("release")?;
        scene.failures_name_their_cause().await.context("failures")?;
        scene.text_cannot_drive_the_terminal().await.context("terminal")?;
        scene.kubectl_completes_names().context("completion")
    };
    Lab::builder().nodes(2).run(test).await
}

impl Scene<'_> {
    async fn answers(&self, vm: &Guest, transport: Transport, address: IpAddr, port: u16) -> Result<()> {
        self.lab.call(transport, (address, port), vm.name()).await.map(drop)
    }

    async fn ledger(&self) -> Result<Vec<String>> {
        Ok(self.lab.admin.list::<IPAddress>().await?.into_iter().map(|it| it.spec.address).collect())
    }

    async fn dry_run_prints_what_kubectl_can_apply(&self) -> Result<()> {
        self.tenant.says(0, "reserve www --family dual --dry-run", "kind: IPAddressClaim")?;
        self.tenant.says(0, "attach x --new --to web --whole-ip --dry-run=client", "method: WholeIP")?;
        let admin = &self.lab.admin;
        let written =
            admin.list::<IPAddressClaim>().await?.len() + admin.list::<EndpointAttachment>().await?.len();
        ensure!(written == 0, "a dry run wrote something");
        self.tenant.ok("reserve www --family dual --dry-run | kubectl apply -f -")?;
        self.tenant.says(0, "reserve WWW --family Dual", "Reserved")?;
        self.tenant.says(0, "reserve www --family Dual --class public", "Reserved")?;
        self.tenant.says(0, "list ip-203-0-113-1", "www")
    }

    async fn traffic_flows_when_attach_returns(&self) -> Result<()> {
        let row = self.tenant.json(0, "attach www --to vminstance/web --port 80,udp/81")?;
        let [v4, v6]: [IpAddr; 2] = serde_json::from_value(row[0]["addresses"].clone())?;
        self.answers(&self.web, Transport::Tcp, v4, 80).await?;
        self.answers(&self.web, Transport::Udp, v6, 81).await?;
        self.lab.client_end(Family::IPv4).unanswered(Transport::Tcp, (v4, 81)).await?;
        self.tenant.ok(&format!("attach {v6} --to web --whole-ip --overwrite"))?;
        self.answers(&self.web, Transport::Tcp, v4, 81).await
    }

    async fn primary_changes_the_outbound_address(&self) -> Result<()> {
        let _server = self.lab.client_end(Family::IPv4).serve(&[443])?;
        self.tenant.ok("attach mail --new --to web --port 80")?;
        for name in ["mail", "www"] {
            let primary = self.tenant.address(&format!("primary {name}"))?;
            let seen = self.web.end(Family::IPv4).call(Transport::Tcp, (CLIENT.v4, 443)).await?.seen;
            ensure!(seen.peer.ip() == primary, "the VM left from {seen:?}, not {primary}");
        }
        Ok(())
    }

    async fn a_minted_address_survives_move_and_detach(&self) -> Result<()> {
        let (moved, kept) = (
            self.tenant.address("list mail")?,
            self.tenant.address("attach kept --new --to web --whole-ip")?,
        );
        let (before, claims) = (self.ledger().await?, self.lab.admin.list::<IPAddressClaim>().await?.len());
        self.tenant.says(1, "attach mail --new --class other --to web --port 25", "those cannot change")?;
        self.tenant.says(0, "move mail --to spare --dry-run", "# would delete endpointattachment/mail")?;
        ensure!(self.tenant.address("move mail --to spare")? == moved, "the move changed the address");
        self.answers(&self.spare, Transport::Tcp, moved, 80).await?;
        self.lab.client_end(Family::IPv4).unanswered(Transport::Tcp, (moved, 81)).await?;

        self.tenant.says(0, "detach kept", "Reserved")?;
        self.lab.falls_silent((kept, 80)).await?;
        self.tenant.ok(&format!("attach {kept} --to spare --port 80"))?;
        self.answers(&self.spare, Transport::Tcp, kept, 80).await?;

        let now = self.lab.admin.list::<IPAddressClaim>().await?;
        ensure!(
            now.len() == claims && now.iter().all(|it| it.metadata.owner_references.is_none()),
            "{now:#?}"
        );
        ensure!(self.ledger().await? == before, "the ledger has changed from {before:?}");
        Ok(())
    }

    async fn a_refused_move_is_undone(&self) -> Result<()> {
        let address = self.tenant.address("list mail")?;
        self.lab.vm("t/ghost", "node-1").await?;
        self.lab.kubectl(&["delete", "-n", "t", "helmrelease", "vm-instance-ghost"])?;
        self.tenant.says(
            1,
            "move mail --to ghost",
            "mail is back on VMInstance/spare: ApplicationNotFound",
        )?;
        self.answers(&self.spare, Transport::Tcp, address, 80).await
    }

    async fn release_takes_only_what_is_idle(&self) -> Result<()> {
        let address = self.tenant.address("list mail")?;
        self.tenant.says(1, "release mail", "detach it first")?;
        self.tenant.ok("detach mail")?;
        self.tenant.says(0, &format!("release {address}"), "Released")?;
        self.tenant.says(1, &format!("list {address}"), "nothing holds")?;

        let brief = self.tenant.address("attach brief --new --to web --whole-ip")?.to_string();
        self.tenant.says(0, "detach brief --release", &brief)?;
        eventually("a minted address is freed", async || {
            (!self.ledger().await?.contains(&brief)).then_some(()).context("it is still in the ledger")
        })
        .await
    }

    async fn failures_name_their_cause(&self) -> Result<()> {
        self.lab.admin.apply(class("gold", &["198.19.2.0/24"]).with("spec.allowances", json!([]))).await?;
        self.tenant.says(1, "reserve shiny --class gold", "NotEntitled")?;
        self.tenant.says(0, "list shiny -o wide", "has no allowance for this namespace")?;
        self.tenant.says(2, "attach www --to web --port 70000", "from 1 to 65535")?;
        self.tenant.says(2, "attach www --to web --port 22 --from 192.0.2.7/24", "write 192.0.2.0/24")?;
        self.tenant.says(1, "list -n kube-system", "forbidden")?;
        self.tenant.says(1, "list --context elsewhere", "elsewhere")?;
        self.tenant.says(1, "doctor", "by default mooring-admin")?;

        let stopped = self.lab.vm("t/stopped", "node-1").await?;
        self.lab.admin.delete(&stopped.pod).await?;
        // The same command again only waits again.
        let line = "attach idle --new --to stopped --whole-ip --timeout 1500ms";
        eventually("the wait tells its cause", async || {
            self.tenant.says(3, line, "Waiting for attachment idle: no ")
        })
        .await
    }

    async fn text_cannot_drive_the_terminal(&self) -> Result<()> {
        let spec = json!({
            "applicationRef": {"kind": "\u{1b}[2J\u{9b}1m", "name": "x"},
            "endpoint": {"serviceName": "x"},
            "loadBalancer": {},
        });
        let odd = object(lab::API_VERSION, "EndpointAttachment", "t/odd", spec);
        // Server-side apply reads YAML, which refuses these characters; a plain create does not.
        let attachments = kube::Api::<EndpointAttachment>::namespaced(self.lab.admin.client(), "t");
        attachments.create(&Default::default(), &serde_json::from_value(odd)?).await?;
        for format in ["wide", "json", "yaml"] {
            let printed = self.tenant.ok(&format!("list -o {format}"))?;
            ensure!(printed.contains("[2J") && !printed.contains(['\u{1b}', '\u{9b}']), "{printed:?}");
        }
        Ok(())
    }

    fn kubectl_completes_names(&self) -> Result<()> {
        let install = "mkdir -p ~/bin; ln -sf $(command -v kubectl-mooring) ~/bin/kubectl_complete-mooring; PATH=~/bin:$PATH";
        for (typed, offered) in [
            ("det", "detach"),
            ("detach ww", "www"),
            ("move www --to sp", "spare"),
            ("list --al", "--all-namespaces"),
            ("list -o j", "json"),
        ] {
            let run = self.tenant.shell(&format!("{install}; kubectl __complete mooring {typed}"))?;
            ensure!(run.out == format!("{offered}\n:4\n"), "{typed}: {run:?}");
        }
        Ok(())
    }
}
