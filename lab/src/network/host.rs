//! One machine of the lab: a network, a mount and a host name namespace.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::{Seek, Write},
    net::SocketAddr,
    process::{Child, Command, Output, Stdio},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use nix::{
    ifaddrs::getifaddrs,
    sched::{CloneFlags, setns, unshare},
    sys::socket::LinkAddr,
};
use socket2::{Domain, Protocol, Socket, Type};
use tokio::net::{TcpSocket, UdpSocket};

use crate::{
    network::sandbox::{
        NORTHBOUND_SOCKET, SHARED, SOUTHBOUND_SOCKET, Sandbox, bind, mount_new, on_own_thread, path_of,
    },
    paths,
};

/// A cheap handle. The host lasts until its last handle and its last socket are gone.
#[derive(Clone)]
pub struct Host(Arc<Namespaces>);

struct Namespaces {
    name: String,
    net: File,
    mounts: File,
    uts: File,
    sandbox: Arc<Sandbox>,
}

impl Host {
    /// A host with only a loopback interface, and its own `/run`, `/sys` and bpffs.
    pub(crate) fn new(sandbox: &Arc<Sandbox>, name: &str) -> Result<Self> {
        let host = on_own_thread(|| {
            unshare(CloneFlags::CLONE_FS)?;
            setns(&sandbox.mounts, CloneFlags::CLONE_NEWNS)?;
            unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWUTS)?;
            fs::write("/proc/sys/kernel/hostname", name.rsplit('/').next().unwrap_or(name))?;
            let shared = File::open(SHARED)?;
            mount_new("tmpfs", "/run")?;
            bind(path_of(&shared), SHARED)?;
            mount_new("sysfs", "/sys")?;
            mount_new("bpf", "/sys/fs/bpf")?;
            let own = |kind| File::open(format!("/proc/thread-self/ns/{kind}"));
            let (net, mounts, uts) = (own("net")?, own("mnt")?, own("uts")?);
            Ok(Self(Arc::new(Namespaces { name: name.into(), net, mounts, uts, sandbox: sandbox.clone() })))
        })
        .with_context(|| format!("making the host {name}"))?;
        // A new namespace inherits some of these from the machine, so none is left to chance.
        for scope in ["all", "default"] {
            for setting in ["ipv4/conf/*/rp_filter", "ipv4/conf/*/send_redirects", "ipv6/conf/*/accept_dad"] {
                host.sysctl(&setting.replace('*', scope), "0")?;
            }
        }
        host.sysctl("ipv4/ip_forward", "0")?;
        host.sysctl("ipv4/ping_group_range", "0 0")?;
        host.ip("link set lo up")?;
        Ok(host)
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Runs `work` inside the host, and waits for it. Sockets that it opens stay the host's.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_own_thread(|| {
            unshare(CloneFlags::CLONE_FS)?;
            setns(&self.0.net, CloneFlags::CLONE_NEWNET)?;
            setns(&self.0.uts, CloneFlags::CLONE_NEWUTS)?;
            setns(&self.0.mounts, CloneFlags::CLONE_NEWNS)?;
            work()
        })
    }

    /// Like [`Self::run`], for work that starts processes, which then end with the lab.
    pub(crate) fn launch<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        self.run(|| {
            setns(&self.0.sandbox.pids, CloneFlags::CLONE_NEWPID)?;
            work()
        })
    }

    /// A command with the hosts' environment, for [`Self::spawn`] or [`Self::output`].
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        // Given a full path, the standard library starts it without copying this large process.
        let found = env::split_paths(&paths::search_path())
            .map(|it| it.join(program.as_ref()))
            .find(|it| it.exists());
        let mut command = Command::new(found.unwrap_or_else(|| program.as_ref().into()));
        command.env_clear().envs(environment()).stdin(Stdio::null());
        command
    }

    pub fn spawn(&self, command: &mut Command) -> Result<Child> {
        self.launch(|| command.spawn().with_context(|| format!("starting {:?}", command.get_program())))
    }

    /// Runs a command to its end, whatever its exit status.
    pub fn output(&self, command: &mut Command) -> Result<Output> {
        Ok(self.spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped()))?.wait_with_output()?)
    }

    /// Runs a program that must succeed, and returns what it printed.
    pub fn exec(&self, arguments: &[&str]) -> Result<String> {
        self.feed(arguments, "")
    }

    /// Like [`Self::exec`], with `input` as the program's standard input.
    pub fn feed(&self, arguments: &[&str], input: &str) -> Result<String> {
        let (program, rest) = arguments.split_first().context("no program to run")?;
        let mut stdin = tempfile::tempfile()?;
        stdin.write_all(input.as_bytes())?;
        stdin.rewind()?;
        let output = self.output(self.command(program).args(rest).stdin(stdin))?;
        let (line, errors) = (arguments.join(" "), String::from_utf8_lossy(&output.stderr));
        ensure!(output.status.success(), "`{line}` on {}: {}\n{errors}{input}", self.name(), output.status);
        Ok(String::from_utf8(output.stdout)?)
    }

    pub fn sh(&self, script: &str) -> Result<String> {
        self.exec(&["sh", "-ec", script])
    }

    /// Runs `ip` commands, one a line.
    pub fn ip(&self, commands: &str) -> Result<String> {
        self.feed(&["ip", "-batch", "-"], commands)
    }

    /// Runs an nftables script as one transaction.
    pub fn nft(&self, script: &str) -> Result<String> {
        self.feed(&["nft", "-f", "-"], script)
    }

    /// Sets a sysctl, named by its path under `/proc/sys/net`.
    pub fn sysctl(&self, name: &str, value: &str) -> Result<()> {
        self.run(|| {
            fs::write(format!("/proc/sys/net/{name}"), value).with_context(|| format!("setting {name}"))
        })
    }

    /// The MAC address of an interface.
    pub fn mac(&self, interface: &str) -> Result<String> {
        self.run(|| Ok(fs::read_to_string(format!("/sys/class/net/{interface}/address"))?.trim().into()))
    }

    pub(crate) fn mtu(&self, interface: &str) -> Result<u16> {
        self.run(|| Ok(fs::read_to_string(format!("/sys/class/net/{interface}/mtu"))?.trim().parse()?))
    }

    /// What a packet socket names an interface by.
    pub fn link_address(&self, interface: &str) -> Result<LinkAddr> {
        let mut own = self.run(|| Ok(getifaddrs()?.collect::<Vec<_>>()))?;
        own.retain(|it| it.interface_name == interface);
        let link = own.iter().find_map(|it| it.address?.as_link_addr().copied());
        link.with_context(|| format!("{} has no interface {interface}", self.name()))
    }

    pub fn socket(&self, domain: Domain, kind: Type, protocol: Option<Protocol>) -> Result<Socket> {
        self.run(|| Ok(Socket::new(domain, kind, protocol)?))
    }

    /// A TCP socket bound to `local`, which other sockets may share, ready to connect or listen.
    pub fn tcp(&self, local: SocketAddr) -> Result<TcpSocket> {
        Ok(TcpSocket::from_std_stream(self.bound(local, Type::STREAM, None)?.into()))
    }

    pub fn udp(&self, local: SocketAddr) -> Result<UdpSocket> {
        Ok(UdpSocket::from_std(self.bound(local, Type::DGRAM, None)?.into())?)
    }

    pub fn bound(&self, local: SocketAddr, kind: Type, protocol: Option<Protocol>) -> Result<Socket> {
        let socket = self.socket(Domain::for_address(local), kind.nonblocking(), protocol)?;
        socket.set_reuse_address(local.port() != 0)?;
        if local.is_ipv6() {
            if protocol.is_none() {
                socket.set_only_v6(true)?;
            }
            socket.set_freebind_v6(true)?;
        }
        socket.bind(&local.into()).with_context(|| format!("binding {local} on {}", self.name()))?;
        Ok(socket)
    }

    /// The words that, put before a command, let another process run it on this host.
    pub fn entrance(&self, directory: &str) -> Vec<String> {
        let Namespaces { net, mounts, uts, sandbox, .. } = &*self.0;
        let namespaces = [("net", net), ("mount", mounts), ("uts", uts), ("pid", &sandbox.pids)];
        let mut words = vec!["nsenter".to_owned()];
        words.extend(namespaces.map(|(kind, file)| format!("--{kind}={}", path_of(file))));
        words.extend(["env".into(), format!("--chdir={directory}")]);
        words.extend(environment().map(|(name, value)| format!("{name}={}", value.display())));
        words
    }

    /// Joins this host's interface `here` to `peer`'s interface `there`, and brings both up.
    pub(crate) fn connect(&self, here: &str, peer: &Host, there: &str, mtu: u16) -> Result<()> {
        let netns = path_of(&peer.0.net);
        self.ip(&format!(
            "link add {here} mtu {mtu} up type veth peer name {there} mtu {mtu} netns {netns}"
        ))?;
        peer.ip(&format!("link set {there} up")).map(drop)
    }

    /// Hands all frames of an interface to `taker`, which sees it under the same name.
    /// The interface stays this host's, as a port of Open vSwitch does.
    pub(crate) fn lend(&self, interface: &str, taker: &Host) -> Result<()> {
        let netns = path_of(&taker.0.net);
        self.ip(&format!(
            "link add link {interface} name {interface} netns {netns} type macvlan mode passthru"
        ))?;
        taker.ip(&format!("link set {interface} up")).map(drop)
    }
}

fn environment() -> impl Iterator<Item = (&'static str, OsString)> {
    let shared = |name| format!("{SHARED}/{name}").into();
    [("PATH", paths::search_path()), ("HOME", shared("home")), ("KUBECONFIG", shared("kubeconfig"))]
        .into_iter()
        // Kubernetes and helm start much faster if Go collects its garbage less often.
        .chain([("GOGC", "400".into())])
        .chain([("LD_LIBRARY_PATH", paths::library_path())])
        .chain([("OVN_NB_DB", format!("unix:{NORTHBOUND_SOCKET}").into())])
        .chain([("OVN_SB_DB", format!("unix:{SOUTHBOUND_SOCKET}").into())])
}
