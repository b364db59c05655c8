//! Compiles the agent's nftables rules to the netlink batches that it embeds, by recording what `nft` sends.

use anyhow::{Context, Result, ensure};
use itertools::{Itertools, iproduct};
use mooring_api::{Family, nat::Datapath};
use mooring_ebpf::{
    EgressRule, FRAGMENTS_PER_SECOND, MAX_ADDRESSES, SNAP_LEN, TRACE_GROUP, ct_mark, mark, protocol,
};
use sha2::{Digest, Sha256};
use xshell::{Shell, cmd};

use crate::setup;

const SOURCES: &str = "agent/src/datapath/netfilter/rules";
const COMPILED: &str = "agent/src/datapath/netfilter/compiled";
/// Sets that a later one makes can crash this one, which kube-proxy and many hosts run.
const NFT_VERSION: &str = "v1.0.6";
/// The base chains of `by_source.nft`, which would cost every packet a little if left behind.
const BY_SOURCE_CHAINS: [&str; 3] = ["before_routing", "after_routing", "own_errors"];
/// The base chains that the nftables datapath may find left by the eBPF one, or by the last release.
const NOT_STANDALONE_CHAINS: [&str; 2] = ["arrive", "untranslated"];
/// How many flows may open through an address while its workload is over its share.
const NEW_FLOWS_PER_SECOND: u32 = 2000;

/// Needs `nft` only if the rules have changed, which a digest of their text shows.
pub(super) fn compile(sh: &Shell, check: bool) -> Result<()> {
    let mut scripts = Vec::new();
    for (datapath, by_source) in iproduct!([Datapath::Ebpf, Datapath::Nftables], [false, true]) {
        let name = format!("{datapath}{}", if by_source { "-by-source" } else { "" });
        let script = script(sh, datapath, by_source)?;
        scripts.push((format!("{name}-traced"), script.lines().map(with_log).join("\n") + "\n"));
        scripts.push((name, script));
    }
    let bridge = sh.read_file(format!("{SOURCES}/bridge.nft"))?;
    scripts.push((
        "bridge".into(),
        format!("add table bridge mooring\nflush table bridge mooring\n{}", for_each_family(&bridge)),
    ));
    for name in ["routed", "suspended"] {
        scripts.push((name.into(), for_each_family(&sh.read_file(format!("{SOURCES}/{name}.nft"))?)));
    }
    let digest = format!("{:x}\n", Sha256::digest(scripts.iter().map(|(_, script)| script).join("")));
    let digest_file = format!("{COMPILED}/rules.sha256");
    if sh.read_file(&digest_file).is_ok_and(|known| known == digest) {
        return Ok(());
    }
    ensure!(!check, "{COMPILED} is stale: run `cargo xtask generate`");
    setup::debian_packages(sh, &[("nft", "nftables"), ("strace", "strace")])?;
    let version = cmd!(sh, "nft --version").read()?;
    ensure!(
        version.contains(NFT_VERSION),
        "the rules need nft {NFT_VERSION}, as in Debian 12, not {version}"
    );
    for (name, script) in scripts {
        let batch = record(sh, &script).with_context(|| format!("compiling the rules for {name}"))?;
        sh.write_file(format!("{COMPILED}/{name}.batch"), batch)?;
    }
    Ok(sh.write_file(digest_file, digest)?)
}

/// Loads the script in an empty network namespace, and returns the bytes of its one `sendmsg`.
fn record(sh: &Shell, script: &str) -> Result<Vec<u8>> {
    let strace = "strace --quiet=all --output=/dev/stdout --trace=sendmsg --write=all".split(' ');
    let trace = cmd!(sh, "unshare --net {strace...} nft --file -").stdin(script).read()?;
    // A row of the dump is ` | OFFSET  `, then 49 columns of bytes, then the same as text.
    let rows = trace.lines().filter_map(|line| line.strip_prefix(" | ")?.split_once("  ")?.1.get(..49));
    let batch: Vec<_> =
        rows.flat_map(str::split_whitespace).map(|byte| u8::from_str_radix(byte, 16)).try_collect()?;
    ensure!(!batch.is_empty(), "strace showed no batch");
    Ok(batch)
}

/// One transaction that replaces every rule and keeps every element.
fn script(sh: &Shell, datapath: Datapath, by_source: bool) -> Result<String> {
    let source = |name| sh.read_file(format!("{SOURCES}/{name}.nft"));
    let mut template = String::from("add table $ip mooring\nflush table $ip mooring\n");
    template += &source("base")?;
    template += &source(if datapath == Datapath::Ebpf { "beside_ebpf" } else { "standalone" })?;
    let mut unwanted = if datapath == Datapath::Ebpf { Vec::new() } else { NOT_STANDALONE_CHAINS.into() };
    // Their own files add them again where they are needed.
    unwanted.extend(["arrive_routed", "stop_suspended"]);
    if by_source {
        template += &source("by_source")?;
    } else {
        unwanted.extend(BY_SOURCE_CHAINS);
    }
    for chain in unwanted {
        template += &format!("add chain $ip mooring {chain}\ndelete chain $ip mooring {chain}\n");
    }
    // The eBPF programs mark the packets of a pod that has taken a backend's IP, and `standalone.nft` its flows.
    let marked = if datapath == Datapath::Ebpf { "meta" } else { "ct" };
    Ok(for_each_family(&template.replace("$from_backend", &format!("{marked} mark != $other_pod_mark"))))
}

/// A rule that ends in `add @SET { ADDRESS counter }` goes on to log the traced address's packets, under the set's name.
fn with_log(rule: &str) -> String {
    let counted = rule.strip_suffix(" counter }").and_then(|it| it.rsplit_once("add @")?.1.split_once(" { "));
    counted.map_or(rule.into(), |(set, address)| {
        format!("{rule} {address} @traced log prefix \"{set}\" group {TRACE_GROUP} snaplen {SNAP_LEN} queue-threshold 1")
    })
}

fn for_each_family(template: &str) -> String {
    let repeat = |line: &str| match line.trim_start().strip_prefix("$each_place") {
        Some(rule) => {
            let marks = (0..EgressRule::PLACES).map(ct_mark::egress_rule);
            marks.map(|mark| rule.replace("$place", &mark.to_string())).join("\n")
        }
        None => line.into(),
    };
    let statements =
        template.lines().filter(|line| !line.trim_start().starts_with('#')).map(repeat).join("\n") + "\n";
    Family::ALL.map(|family| fill(&statements, family)).concat()
}

fn fill(template: &str, family: Family) -> String {
    let (ip, addr, icmp, icmp_number, errors) = match family {
        Family::IPv4 => ("ip", "ipv4_addr", "icmp", protocol::ICMP, "3, 11, 12"),
        Family::IPv6 => ("ip6", "ipv6_addr", "icmpv6", protocol::ICMPV6, "0-127"),
    };
    let tracked = [protocol::TCP, protocol::UDP, icmp_number, protocol::SCTP, protocol::UDP_LITE];
    let portless = tracked.map(|number| format!("meta l4proto != {number}")).join(" ");
    let fragment = if family == Family::IPv4 { "ip frag-off & 0x3fff != 0" } else { "exthdr frag exists" };
    let rate = |per_second: u32| format!("{per_second}/second burst {} packets", per_second / 2);
    template
        .replace("$fragments", &rate(FRAGMENTS_PER_SECOND))
        .replace("$fragment", fragment)
        .replace("$new_flows", &rate(NEW_FLOWS_PER_SECOND))
        .replace("$by_rule", "ct mark & 1 == 1")
        .replace("$inbound_mark", &ct_mark::INBOUND.to_string())
        .replace("$outbound_mark", &ct_mark::OUTBOUND.to_string())
        .replace("$port_closed_mark", &ct_mark::PORT_CLOSED.to_string())
        .replace("$source_denied_mark", &ct_mark::SOURCE_DENIED.to_string())
        .replace("$ip", ip)
        .replace("$addresses", &MAX_ADDRESSES.to_string())
        .replace("$addr", addr)
        .replace("$icmp", icmp)
        .replace("$errors", errors)
        .replace("$portless", &portless)
        .replace("$dnat_mark", &mark::DNAT.to_string())
        .replace("$other_pod_mark", &mark::OTHER_POD.to_string())
}
