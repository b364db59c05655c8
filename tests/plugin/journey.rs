//! From an empty cluster and back with the released files, by every block of the manual in a newcomer's order.

use std::{fs, path::Path, process::Command};

use anyhow::{Result, ensure};
use kube::{Api, ResourceExt};
use lab::{
    Guest, Lab, Part,
    cluster::release,
    eventually,
    manual::{self, Block},
    network::addresses::PUBLIC,
    paths,
    traffic::{Flow, Transport::Tcp},
};
use mooring_api::{Family, address::IPAddress, claim::IPAddressClaim};
use tempfile::TempDir;

use crate::{hostnames, plugin::Plugin};

/// The name that the older chart gives to a printer column.
const OLD_COLUMN: &str = "FORMERLY";
const TENANT: &str = "tenant-a";

struct Journey<'a>(&'a Lab);

#[tokio::test(flavor = "multi_thread")]
async fn the_manual_works_as_written_from_install_to_uninstall() -> Result<()> {
    let test = async |lab: &Lab| {
        let (journey, older, present) = (Journey(lab), older_chart()?, release::folder());
        let untouched = journey.footprint()?;

        journey.follow("Install the plugin", &present).await?;
        journey.follow("Check the cluster", &present).await?;
        journey.follow("Install the chart", older.path()).await?;
        journey.follow("Make a class", older.path()).await?;
        // Its garbage collector looks for new kinds only twice a minute, so it starts after them.
        lab.start(&Part::ControllerManager).await?;

        lab.vm("tenant-a/web", "node-1").await?;
        let standby = lab.vm("tenant-a/standby", "node-2").await?;
        let _server = standby.end(Family::IPv4).serve(&[443])?;
        let mut flow = journey.guides(&standby).await?;

        assert!(lab.kubectl(&["get", "natnodes"])?.contains(OLD_COLUMN));
        journey.follow("Upgrade", &present).await?;
        assert!(!lab.kubectl(&["get", "natnodes"])?.contains(OLD_COLUMN));
        flow.echo(1000).await?;
        journey.other_manifests().await?;

        assert_ne!(journey.footprint()?, untouched);
        journey.follow("Clean the nodes", &present).await?;
        assert_eq!(journey.footprint()?, untouched);
        flow.is_dead().await?;
        journey.uninstall(&present).await
    };
    Lab::builder().nodes(2).without_chart().without_controller_manager().with_image().run(test).await
}

/// The blocks of a page, but for a section that another test runs.
fn without(page: &str, heading: &str) -> Result<Vec<Block>> {
    Ok(manual::blocks(page)?.into_iter().filter(|block| block.heading != heading).collect())
}

impl Journey<'_> {
    /// Runs blocks with the plugin that the manual has installed.
    fn run(&self, blocks: &[Block], prelude: &str) -> Result<()> {
        let (host, prelude) = (self.0.host("admin")?, format!("PATH=~/.local/bin:$PATH\n{prelude}"));
        blocks.iter().try_for_each(|block| block.run(&host, &prelude))
    }

    /// Runs a section of the install page, and fakes the cluster's rollout before any block that waits for one.
    async fn follow(&self, heading: &str, folder: &Path) -> Result<()> {
        for block in manual::section("docs/install.md", heading)? {
            if block.text.contains("rollout status") {
                self.0.roll_out().await?;
            }
            self.run(&[block], &format!("cd {}; REPOSITORY=mooring", folder.display()))?;
        }
        Ok(())
    }

    /// Gives a connection that was open throughout the admin's guides.
    async fn guides(&self, standby: &Guest) -> Result<Flow> {
        let (first, rest): (Vec<_>, Vec<_>) =
            manual::blocks("docs/admin-guide.md")?.into_iter().partition(|it| it.heading == "Make a class");
        self.run(&first, "")?;
        let tenant = Plugin::of_tenant(self.0, TENANT).await?;
        self.run(&without("docs/tenant-guide.md", hostnames::TENANTS_SECTION)?, &tenant.prelude)?;

        // The tenant's guide has moved the first address, and the other guides show traffic through it.
        let www = PUBLIC.host(1).v4;
        let mut flow = self.0.call(Tcp, (www, 443), standby.name()).await?;
        flow.echo(1000).await?;
        self.0.client_end(Family::IPv4).unanswered(Tcp, (www, 22)).await?;
        self.run(&without("docs/troubleshooting.md", hostnames::TROUBLE_SECTION)?, "")?;
        self.run(&rest, "")?;
        Ok(flow)
    }

    async fn other_manifests(&self) -> Result<()> {
        // These reuse the guides' names, so the API server only validates them.
        for page in ["docs/addresses.md", "docs/attachments.md", "docs/abuse.md"] {
            self.run(&manual::blocks(page)?, r#"kubectl() { command kubectl "$@" --dry-run=server; }"#)?;
        }
        Ok(())
    }

    async fn uninstall(&self, folder: &Path) -> Result<()> {
        let (lab, name) = (self.0, IPAddress::name_for(PUBLIC.host(1).v4));
        let patch = |kind, patch| {
            lab.kubectl(&["patch", "ipaddresses.local.sdn.cozystack.io", &name, "--type", kind, "-p", patch])
        };
        self.follow("Remove the chart", folder).await?;
        lab.stop(&Part::Controller)?;
        assert_eq!(lab.admin.list::<IPAddressClaim>().await?.len(), 2);
        let admin = Plugin::of_cluster_admin(lab)?;
        admin.says(4, "doctor", "the chart is gone from mooring-system")?;

        patch("json", r#"[{"op": "add", "path": "/metadata/finalizers/-", "value": "example.com/theirs"}]"#)?;
        self.follow("Remove the finalizers", folder).await?;
        let kept = Api::<IPAddress>::all(lab.admin.client()).get(&name).await?;
        assert!(kept.spec.claim_ref.is_some());
        assert_eq!(kept.finalizers(), ["example.com/theirs"]);
        patch("merge", r#"{"metadata": {"finalizers": null}}"#)?;

        self.follow("Delete the data", folder).await?;
        eventually("the kinds are gone", async || admin.says(0, "list", "install Mooring's chart")).await
    }

    /// All that an agent may leave on each node.
    fn footprint(&self) -> Result<Vec<String>> {
        let script = "nft list tables; ls /sys/fs/bpf; ip rule; ip -6 rule; ip neigh show proxy
                      ip route show table all proto 109; cat /proc/sys/net/ipv4/neigh/eth0/proxy_delay";
        self.0.nodes().iter().map(|node| node.sh(script)).collect()
    }
}

/// A folder with the packaged chart as an earlier release might have had it.
fn older_chart() -> Result<TempDir> {
    let folder = release::unpack(&release::chart())?;
    let crd = folder.path().join("mooring/templates/crds/natnodes.yaml");
    fs::write(&crd, fs::read_to_string(&crd)?.replace("name: Datapath", &format!("name: {OLD_COLUMN}")))?;
    let mut helm = Command::new(paths::kubernetes().join("bin/helm"));
    let packed = helm.args(["package", "mooring", "--version=0.0.1"]).current_dir(&folder).output()?;
    ensure!(packed.status.success(), "{}", String::from_utf8_lossy(&packed.stderr));
    Ok(folder)
}
