//! The command lines and credentials of the real Kubernetes programs.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use anyhow::Result;
use serde_json::json;

use crate::network::{
    addresses::{self, Families, PODS, SERVICES},
    sandbox::{SHARED, Sandbox},
};

pub(crate) const ETCD: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 2379);

pub(crate) fn api_address() -> SocketAddr {
    SocketAddr::new(addresses::admin().v4, 6443)
}

/// Writes keys and an admin's kubeconfig, all made for this lab alone, to the shared folder.
pub(crate) fn write_credentials(sandbox: &Sandbox) -> Result<()> {
    // Real pods dial the `kubernetes` Service.
    let names = [api_address().ip(), SERVICES.host(1).v4].map(|address| address.to_string());
    let serving = rcgen::generate_simple_self_signed(names)?;
    let accounts = rcgen::KeyPair::generate()?;
    let token = format!("{:032x}", rand::random::<u128>());
    let cluster =
        json!({"server": format!("https://{}", api_address()), "certificate-authority": "serving.crt"});
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin"}}],
        "current-context": "lab",
    });
    for (name, content) in [
        ("serving.crt", serving.cert.pem()),
        ("serving.key", serving.signing_key.serialize_pem()),
        ("accounts.key", accounts.serialize_pem()),
        ("accounts.pub", accounts.public_key_pem()),
        ("tokens.csv", format!("{token},admin,admin,system:masters\n")),
        ("kubeconfig", kubeconfig.to_string()),
    ] {
        fs::write(sandbox.file(name), content)?;
    }
    Ok(())
}

pub(crate) fn etcd() -> String {
    format!(
        "etcd --data-dir={SHARED}/etcd --unsafe-no-fsync --heartbeat-interval=10 --election-timeout=100
        --listen-client-urls=http://{ETCD} --advertise-client-urls=http://{ETCD}"
    )
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Options {
    /// Off unless a test is about it because, with this etcd, some watches fail with it.
    pub(crate) watch_cache: bool,
}

/// Nodes are not tainted, because no controller would lift the taint.
pub(crate) fn apiserver(Options { watch_cache }: Options, families: Families) -> String {
    let services = families.list(SERVICES);
    let (address, port) = (api_address().ip(), api_address().port());
    format!(
        "kube-apiserver --etcd-servers=http://{ETCD} --watch-cache={watch_cache}
        --advertise-address={address} --secure-port={port} --service-cluster-ip-range={services}
        --tls-cert-file={SHARED}/serving.crt --tls-private-key-file={SHARED}/serving.key
        --authorization-mode=RBAC --token-auth-file={SHARED}/tokens.csv
        --service-account-issuer=https://kubernetes.default.svc
        --service-account-key-file={SHARED}/accounts.pub
        --service-account-signing-key-file={SHARED}/accounts.key
        --disable-admission-plugins=TaintNodesByCondition --allow-privileged
        --enable-admission-plugins=OwnerReferencesPermissionEnforcement
        --enable-priority-and-fairness=false --kubelet-preferred-address-types=InternalIP"
    )
}

/// The node lifecycle controller is left out: it would mark nodes without a kubelet dead.
pub(crate) fn controller_manager() -> String {
    format!(
        "kube-controller-manager --kubeconfig={SHARED}/kubeconfig --leader-elect=false --secure-port=0
        --kube-api-qps=500 --kube-api-burst=1000
        --controllers=garbagecollector,resourcequota,endpointslice,serviceaccount,namespace,clusterrole-aggregation"
    )
}

/// The zeros keep kube-proxy from changing settings that the whole machine shares.
pub(crate) fn kube_proxy(families: Families) -> String {
    let pods = families.list(PODS);
    format!(
        "kube-proxy --kubeconfig={SHARED}/kubeconfig --proxy-mode=nftables --cluster-cidr={pods}
        --oom-score-adj=0 --conntrack-max-per-core=0
        --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0"
    )
}
