//! A node's software: its network, Open vSwitch, containerd, kube-proxy and the kubelet.

use std::fs;

use anyhow::{Result, ensure};
use lab::{
    Host, Lab, add_address,
    fakes::kube_ovn,
    network::{
        addresses::{LAN, PODS, in_subnet, pods_of},
        ovn::{self, Chassis, LogicalPort},
    },
    qemu::Root,
};
use mooring_api::Family;

use super::{
    machine::{Machine, Uplink},
    trunk::VLAN,
};

/// How many pods can run on a node, over its life.
const PODS_PER_NODE: u32 = 8;
const CNI_CONFIG: &str = r#"{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "lab"}]}"#;

/// Adds the settings and the credentials that all nodes share.
pub(super) fn add_files(initramfs: &Root, admin: &Host) -> Result<()> {
    for (path, content) in [
        ("usr/lib/cni/lab", include_str!("cni.sh")),
        ("etc/cni/net.d/lab.conflist", CNI_CONFIG),
        ("etc/containerd/config.toml", include_str!("containerd.toml")),
        ("etc/kubernetes/kubelet.yaml", include_str!("kubelet.yaml")),
    ] {
        initramfs.write(&format!("/files/{path}"), content)?;
    }
    ["kubeconfig", "serving.crt"].into_iter().try_for_each(|name| {
        let content = admin.run(|| Ok(fs::read_to_string(format!("/run/lab/{name}"))?))?;
        initramfs.write(&format!("/files/etc/kubernetes/{name}"), &content)
    })
}

impl Machine {
    /// Makes the node and its pods' ports known to OVN, as Kube-OVN's controller would.
    pub(super) fn register(&self, lab: &Lab) -> Result<()> {
        let central = lab.ovn()?;
        central.add_chassis(&self.chassis())?;
        self.pod_ports().try_for_each(|(port, _)| central.add_port(&port, &self.name))
    }

    /// Does what a node's own start-up would, and returns once the kubelet has been started.
    pub(super) async fn boot(&self, others: &[&Machine], jit_harden: u8) -> Result<()> {
        self.is_up().await?;
        self.sh(&format!(
            "mount --make-rshared /
            modprobe -a overlay nf_conntrack openvswitch
            sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 net.core.bpf_jit_harden={jit_harden}
            sysctl -qw net.ipv6.conf.default.accept_dad=0"
        ))
        .await?;
        self.daemon("containerd").await?;
        self.join_lan().await?;
        self.join_ovn(others).await?;
        let credentials = "--kubeconfig=/etc/kubernetes/kubeconfig";
        self.daemon(&format!("kube-proxy {credentials} --proxy-mode=nftables --cluster-cidr={PODS}")).await?;
        let settings = "--config=/etc/kubernetes/kubelet.yaml --housekeeping-interval=50s";
        self.daemon(&format!("kubelet {credentials} {settings} --node-ip={}", self.addresses())).await
    }

    /// The interface that has the node's addresses.
    fn uplink_name(&self) -> String {
        match self.uplink {
            Uplink::Plain => "eth1".into(),
            Uplink::VlanOnBond => format!("bond0.{VLAN}"),
        }
    }

    /// Deletes the routes on `ovn0` that Kube-OVN would at its next sweep.
    pub(super) async fn sweep_routes(&self) -> Result<()> {
        for (family, flag) in [(Family::IPv4, "-4"), (Family::IPv6, "-6")] {
            let routes = self.sh(&format!("ip {flag} -json route show dev ovn0")).await?;
            let repairs = kube_ovn::route_repairs(family, self.addresses().of(family), &routes)?;
            if !repairs.is_empty() {
                self.feed("ip -batch -", &repairs).await?;
            }
        }
        Ok(())
    }

    /// The ends of its daemons' logs, and its network.
    pub(super) async fn report(&self) -> String {
        let script = "tail -n 15 /var/log/*.log /var/log/pods/mooring-system_*/*/*.log || true
            ip -brief address; ip rule; ip -6 rule; ip neigh show proxy";
        let body = self.sh(script).await.unwrap_or_else(|error| format!("{error:#}"));
        format!("--- {}\n{body}\n", self.name)
    }

    async fn join_lan(&self) -> Result<()> {
        let uplink = self.uplink_name();
        let mut lines = String::new();
        if self.uplink == Uplink::VlanOnBond {
            self.sh("modprobe bonding max_bonds=0").await?;
            lines += &format!(
                "link add bond0 type bond mode active-backup miimon 100
                link set eth1 master bond0
                link set eth2 master bond0
                link set bond0 up
                link add link bond0 name {uplink} type vlan id {VLAN}\n"
            );
        }
        lines += &format!("link set {uplink} up\n");
        for family in Family::ALL {
            let own = add_address(&uplink, in_subnet(self.addresses().of(family), LAN.of(family)));
            lines += &format!("{own}\nroute add default via {}\n", LAN.host(1).of(family));
        }
        self.feed("ip -batch -", &lines).await.map(drop)
    }

    /// On Open vSwitch's kernel datapath, with Geneve tunnels between the nodes' own addresses.
    async fn join_ovn(&self, others: &[&Machine]) -> Result<()> {
        let chassis = self.chassis();
        let detach = |name| {
            format!(
                "--pidfile --detach --no-chdir -vconsole:off --log-file=/var/log/{name}.log > /dev/null 2>&1"
            )
        };
        self.sh(&format!(
            "mkdir -p /run/openvswitch /run/ovn
            ovsdb-tool create /run/openvswitch/conf.db /usr/share/openvswitch/vswitch.ovsschema
            ovsdb-server /run/openvswitch/conf.db --remote=punix:/run/openvswitch/db.sock {}
            ovs-vsctl --no-wait init
            ovs-vsctl --no-wait {}
            ovs-vswitchd {}
            ovs-vsctl {}
            ovn-controller {}",
            detach("ovsdb-server"),
            chassis.settings(self.addresses().v4),
            detach("ovs-vswitchd"),
            chassis.add_ovn0(),
            detach("ovn-controller"),
        ))
        .await?;
        self.feed("ip -batch -", &chassis.configure_ovn0()).await?;
        let datapaths = self.sh("ovs-appctl dpctl/dump-dps").await?;
        ensure!(datapaths.trim() == "system@ovs-system", "{} has the datapaths {datapaths:?}", self.name);

        let others: Vec<_> = others.iter().map(|other| other.addresses()).collect();
        self.feed("ipset -exist restore", &kube_ovn::ipsets(&others)).await?;
        self.feed("iptables-nft-restore --noflush", &kube_ovn::iptables(Family::IPv4)).await?;
        self.feed("ip6tables-nft-restore --noflush", &kube_ovn::iptables(Family::IPv6)).await?;
        let ports: String = self.pod_ports().map(|(_, line)| line).collect();
        self.feed("cat > /etc/cni/ports", &ports).await.map(drop)
    }

    fn chassis(&self) -> Chassis {
        Chassis {
            name: self.name.clone(),
            number: self.number,
            addresses: self.addresses(),
            families: lab::network::addresses::Families::Both,
        }
    }

    /// Each with its line for `cni.sh`.
    fn pod_ports(&self) -> impl Iterator<Item = (LogicalPort, String)> {
        (2..2 + PODS_PER_NODE).map(|number| {
            let addresses = pods_of(self.number).host(number);
            let port = LogicalPort::new(addresses);
            let [v4, v6] = Family::ALL.map(|family| {
                let bits = PODS.of(family).prefix_len();
                format!("{}/{bits} {}", addresses.of(family), PODS.host(1).of(family))
            });
            let line = format!("{} {} {} {v4} {v6}\n", port.name(), port.mac(), ovn::MTU);
            (port, line)
        })
    }

    async fn daemon(&self, line: &str) -> Result<()> {
        let name = line.split(' ').next().unwrap_or_default();
        // Go's garbage collector and its preemption signals are costly under emulation.
        let environment = "GOGC=400 GODEBUG=asyncpreemptoff=1";
        self.sh(&format!("{environment} setsid --fork {line} >> /var/log/{name}.log 2>&1")).await.map(drop)
    }
}
