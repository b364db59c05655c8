//! `datapath: auto`, and what an agent reports about its node.

use aya::{
    Ebpf,
    programs::{SchedClassifier, TcAttachType},
};
use lab::{fakes::cozy_proxy, paths};
use mooring_api::{keys::label::TAKEOVER, nat::NATNodeStatus};

use super::{node_error, problem, report};
use crate::prelude::*;

pub(super) fn cases(datapath: Datapath) -> Vec<Case> {
    match datapath {
        Datapath::Ebpf => cases![
            auto_takes_ebpf_where_it_is_safe,
            a_leftover_cozy_proxy_table_is_reported,
            an_old_cozy_proxy_is_not_taken_over,
        ],
        Datapath::Nftables => cases![
            auto_takes_nftables_where_policy_is_in_netfilter,
            auto_notices_a_cni_that_starts_after_it,
            auto_heeds_any_program_that_drops_packets,
            auto_heeds_a_later_policy_and_keeps_open_flows,
            auto_falls_back_when_the_programs_do_not_load,
            calicos_ebpf_dataplane_is_refused,
        ],
    }
}

/// For a pod network whose pods' veths are hooked.
pub(super) fn cases_on_veths() -> Vec<Case> {
    cases![auto_heeds_a_tc_filter_on_a_pods_veth, auto_heeds_a_program_on_a_pods_veth]
}

/// Waits until the node is on the case's datapath, and returns its report.
async fn has_chosen(stage: &Stage<'_>) -> Result<NATNodeStatus> {
    eventually("the agent reports its datapath", async || {
        let status = report(stage).await?;
        ensure_eq!((status.datapath, stage.node.map()?.datapath), (stage.datapath, stage.datapath));
        Ok(status)
    })
    .await
}

async fn chooses_and_serves(stage: &Stage<'_>) -> Result<NATNodeStatus> {
    stage.start_agent().await?;
    let (vm, [address]) = stage.vm([whole().primary()]).await?;
    serves(&vm, address, &*stage.outsider()?).await?;
    has_chosen(stage).await
}

/// Beside Kube-OVN's rules, a rule against invalid packets, and a firewall for the node itself.
async fn auto_takes_ebpf_where_it_is_safe(stage: &Stage<'_>) -> Result<()> {
    stage.node.sh("iptables-nft -A FORWARD -m conntrack --ctstate INVALID -j DROP; iptables-legacy -L")?;
    stage.node.sink_at_input("tcp dport 23")?;
    chooses_and_serves(stage).await.map(drop)
}

async fn auto_takes_nftables_where_policy_is_in_netfilter(stage: &Stage<'_>) -> Result<()> {
    stage.node.nft("add table ip filter\nadd chain ip filter cali-FORWARD\n")?;
    let reason = chooses_and_serves(stage).await?.datapath_reason;
    ensure!(reason.contains("Calico"), "the reason given is: {reason}");
    Ok(())
}

async fn auto_notices_a_cni_that_starts_after_it(stage: &Stage<'_>) -> Result<()> {
    stage.start_agent().await?;
    eventually("the agent reports", async || report(stage).await).await?;
    stage.node.ip("link add cali0123 type veth peer far-end")?;
    let (vm, [address]) = stage.vm([whole().primary()]).await?;
    serves(&vm, address, &*stage.outsider()?).await?;
    ensure_eq!(stage.node.map()?.datapath, Datapath::Nftables);
    Ok(())
}

/// As kube-network-policies: a table of its own, with a chain named for its hook.
fn policy_engine(vm: &Workload, verdict: &str) -> String {
    let rule = format!("ip daddr {} tcp dport {verdict}", vm.ip);
    format!(
        "nft 'add table inet engine
        add chain inet engine postrouting {{ type filter hook postrouting priority 95; }}
        add rule inet engine postrouting {rule}'"
    )
}

async fn auto_heeds_any_program_that_drops_packets(stage: &Stage<'_>) -> Result<()> {
    let (mut vm, outsider) = (stage.pod().await?, stage.outsider()?);
    let address = vm.add(stage.address(), whole().primary());
    let in_iptables = |program: &str| {
        let rule = format!("-d {} -p tcp --dport {UNLISTED} -j DROP", vm.ip);
        (
            format!("{program} -N wall; {program} -A wall {rule}; {program} -I FORWARD -j wall"),
            format!("{program} -D FORWARD -j wall; {program} -F wall; {program} -X wall"),
        )
    };
    let in_nftables = |verdict: String| (policy_engine(&vm, &verdict), "nft delete table inet engine".into());
    let filters = [
        ("inet engine postrouting", in_nftables(format!("{UNLISTED} drop"))),
        ("inet engine postrouting", in_nftables(format!("vmap {{ {UNLISTED} : drop }}"))),
        ("ip filter wall", in_iptables("iptables-nft")),
        ("legacy iptables", in_iptables("iptables-legacy")),
    ];
    for (round, (name, (install, remove))) in filters.into_iter().enumerate() {
        stage.node.sh(&install)?;
        stage.start_agent().await?;
        vm.entries[0].digest = round.to_string();
        stage.program(&vm).await?;
        stage.forget(address)?;
        serves(&vm, address, &outsider).await?;
        blocks(&outsider, Transport::Tcp, (address, UNLISTED), &vm).await.context(install)?;
        eventually("the agent names the filter", async || {
            let reason = report(stage).await?.datapath_reason;
            ensure!(reason.contains(name), "the reason given is: {reason}");
            Ok(())
        })
        .await?;
        stage.lab.stop(&stage.agent())?;
        stage.node.sh(&format!("mooring-agent cleanup; {remove}"))?;
    }
    Ok(())
}

async fn auto_heeds_a_later_policy_and_keeps_open_flows(stage: &Stage<'_>) -> Result<()> {
    stage.start_agent().await?;
    let ((vm, [primary, secondary]), outsider) =
        (stage.vm([whole().primary(), listed()]).await?, stage.outsider()?);
    ensure_eq!(stage.node.map()?.datapath, Datapath::Ebpf);
    let mut open = flows(&outsider, secondary, &vm).await?;
    open.extend(flows(&vm, outsider.ip, &outsider).await?);

    stage.node.sh(&policy_engine(&vm, &format!("{UNLISTED} drop")))?;
    has_chosen(stage).await?;
    blocks(&outsider, Transport::Tcp, (primary, UNLISTED), &vm).await?;
    all_live(&mut open).await?;
    ensure_eq!(stage.node.sh("ls /sys/fs/bpf/mooring")?.trim(), mooring_ebpf::BURSTS_LAYOUT);
    Ok(())
}

async fn auto_falls_back_when_the_programs_do_not_load(stage: &Stage<'_>) -> Result<()> {
    stage.node.exec(&["mount", "-t", "tmpfs", "none", "/sys/fs/bpf"])?;
    let reason = chooses_and_serves(stage).await?.datapath_reason;
    ensure!(reason.contains("bpffs"), "the reason given is: {reason}");
    Ok(())
}

/// Serves one pod by eBPF, and then one whose veth `hook` has changed, which must end that.
async fn leaves_ebpf_for<T>(stage: &Stage<'_>, hook: impl FnOnce(&str) -> Result<T>) -> Result<()> {
    stage.start_agent().await?;
    let _plain = stage.vm([whole().primary()]).await?;
    ensure_eq!(stage.node.map()?.datapath, Datapath::Ebpf);
    let mut vm = stage.pod().await?;
    let _hook = hook(&vm.guest.port.name)?;
    let address = vm.add(stage.address(), whole().primary());
    stage.program(&vm).await?;
    ensure_eq!(stage.node.map()?.datapath, Datapath::Nftables);
    serves(&vm, address, &*stage.outsider()?).await
}

/// As the CNI plugin `bandwidth` has one.
async fn auto_heeds_a_tc_filter_on_a_pods_veth(stage: &Stage<'_>) -> Result<()> {
    leaves_ebpf_for(stage, |veth| stage.node.exec(&["tc", "qdisc", "add", "dev", veth, "ingress"])).await
}

async fn auto_heeds_a_program_on_a_pods_veth(stage: &Stage<'_>) -> Result<()> {
    let attach = |veth: &str| {
        let mut object = Ebpf::load_file(paths::test_object("bystander"))?;
        let program: &mut SchedClassifier = object.program_mut("count").context("no program")?.try_into()?;
        program.load()?;
        stage.node.run(|| Ok(program.attach(veth, TcAttachType::Ingress)?))?;
        Ok(object)
    };
    leaves_ebpf_for(stage, attach).await
}

async fn calicos_ebpf_dataplane_is_refused(stage: &Stage<'_>) -> Result<()> {
    stage.node.ip("link add bpfin.cali type veth peer bpfout.cali")?;
    stage.start_agent().await?;
    let mut vm = stage.pod().await?;
    vm.add(stage.address(), whole().primary());
    stage.lab.admin.apply(lab::fakes::placement::natmap(&vm.guest, &vm.entries)).await?;
    node_error(stage, &vm, "Calico's eBPF").await?;
    problem(stage, "UnsupportedCNI", "iptables or nftables").await?;
    leaves_from(&vm, stage.node_ip(), &*stage.outsider()?).await
}

async fn a_leftover_cozy_proxy_table_is_reported(stage: &Stage<'_>) -> Result<()> {
    stage.node.nft(&cozy_proxy::ruleset(Family::IPv4, &[]))?;
    stage.start_agent().await?;
    problem(stage, "CozyProxyTable", "cozy_proxy").await
}

async fn an_old_cozy_proxy_is_not_taken_over(stage: &Stage<'_>) -> Result<()> {
    let (mut vm, outsider) = (stage.pod().await?, stage.outsider()?);
    let address = vm.add(stage.address(), whole().primary());
    // To conntrack every reply under it is invalid, which the lab's nodes drop.
    stage.node.nft("delete table inet cni\n")?;
    stage.node.nft(&cozy_proxy::ruleset_of_0_2(address, vm.ip))?;
    stage.lab.router().ip(&format!("route add {address} via {}", stage.node_ip()))?;
    let mut open = flows(&outsider, address, &vm).await?;
    stage.lab.kubectl(&["label", "node", stage.node.name(), &format!("{TAKEOVER}=true")])?;
    stage.lab.admin.apply(lab::fakes::placement::natmap(&vm.guest, &vm.entries)).await?;
    stage.start_agent().await?;
    node_error(stage, &vm, "upgrade cozy-proxy").await?;
    problem(stage, "CozyProxyTooOld", "0.3").await?;
    all_live(&mut open).await
}
