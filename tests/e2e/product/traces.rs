//! `trace`. A node traces one address at a time, so there is one case.

use std::process::Stdio;

use lab::Process;

use crate::prelude::*;

pub(super) fn cases() -> Vec<Case> {
    cases![tshark_reads_each_verdict_and_the_node_is_left_as_it_was]
}

async fn tshark_reads_each_verdict_and_the_node_is_left_as_it_was(stage: &Stage<'_>) -> Result<()> {
    let ((tenant, vm, _guest), admin) =
        (stage.tenant_vm("traced", "node-1").await?, stage.lab.host("admin")?);
    let listed = |family| json!({"family": family, "method": "PortList", "ports": [OPEN]});
    let _other_family = Peer::new(vm.end(Family::IPv6))?;
    let untraced = tenant.give_address(&vm, "untraced", listed(Family::IPv4)).await?;
    let (node, bystander) = (stage.lab.node("node-1")?, stage.outsider()?);
    let logs = || anyhow::Ok(node.sh("nft list table ip mooring")?.contains(" log "));
    for family in Family::ALL {
        let address = tenant.give_address(&vm, &family.to_string().to_lowercase(), listed(family)).await?;
        let (outsider, folder) = (stage.in_family(family).outsider()?, tempfile::tempdir()?);
        let (file, notes) = (folder.path().join("trace.pcapng"), folder.path().join("notes"));
        let mut command = admin.command("kubectl");
        command.args(["mooring", "trace", &address.to_string(), "--pcap"]).arg(&file);
        command.stdin(Stdio::null()).stderr(std::fs::File::create(&notes)?);
        let mut trace = Process::from(admin.spawn(&mut command)?);
        eventually("the trace has begun", async || {
            let notes = std::fs::read_to_string(&notes)?;
            ensure!(notes.contains("Tracing"), "{notes}");
            Ok(())
        })
        .await?;
        ensure!(logs()?, "the rules log nothing");
        let second = stage.lab.kubectl(&["mooring", "trace", &untraced.to_string()]).err();
        ensure!(second.is_some_and(|it| format!("{it:#}").contains("for someone else")));

        bystander.call(Transport::Tcp, (untraced, OPEN)).await?;
        outsider.call(Transport::Tcp, (address, OPEN)).await?.echo(1000).await?;
        outsider.unanswered(Transport::Tcp, (address, UNLISTED)).await?;
        let fields =
            ["frame.comment", "tcp.srcport", "tcp.dstport", "_ws.col.Source"].map(|it| format!("-e {it}"));
        let tshark = format!("tshark -n -r {} -T fields -E separator=, {}", file.display(), fields.join(" "));
        eventually("the capture has each kind of packet", async || {
            let lines = admin.sh(&tshark)?;
            let has = |verdict: &str, end: String| {
                lines.lines().any(|it| it.starts_with(verdict) && it.ends_with(&end))
            };
            ensure!(
                has("forwarded,", format!(",{OPEN},{}", outsider.ip))
                    && has(&format!("forwarded,{OPEN},"), format!(",{address}"))
                    && has("dropped: PortClosed,", format!(",{UNLISTED},{}", outsider.ip))
                    && !has("", format!(",{}", bystander.ip)),
                "{lines}"
            );
            Ok(())
        })
        .await?;

        // One reader says that it has done, and the other just vanishes.
        let signal =
            if family == Family::IPv4 { nix::sys::signal::SIGINT } else { nix::sys::signal::SIGKILL };
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(trace.0.id().try_into()?), signal)?;
        ensure_eq!(trace.0.wait()?.success(), family == Family::IPv4);
        eventually("the trace has ended", async || (!logs()?).then_some(()).context("the rules still log"))
            .await?;
    }

    let output = tempfile::NamedTempFile::new()?;
    let mut command = admin.command("kubectl");
    command.args(["mooring", "trace", &untraced.to_string(), "--count=2", "--output=yaml"]);
    command.stdin(Stdio::null()).stdout(output.reopen()?).stderr(Stdio::null());
    let mut trace = Process::from(admin.spawn(&mut command)?);
    eventually("two packets are traced", async || {
        bystander.call(Transport::Tcp, (untraced, OPEN)).await?;
        trace.0.try_wait()?.context("the trace goes on")
    })
    .await?;
    let yaml = std::fs::read_to_string(output)?;
    ensure!(yaml.lines().filter(|line| *line == "---").count() == 2, "not two documents: {yaml}");
    Ok(())
}
